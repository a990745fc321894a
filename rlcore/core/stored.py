"""The format of a loss's state dict."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rlcore.compat import state_dict as torchrl_state
from rlcore.core.protocol import Loss, as_module

VERSION = 1
_MARKER = "_format"
TERM_WEIGHT = "weight_loss_"  # Starts the name of a single term's weight. One that is absent is 1.


def mark_format(loss: nn.Module) -> None:
    """Put the version into the loss's state dict."""
    loss.register_buffer(_MARKER, torch.tensor(VERSION))


def is_optional(entry: str) -> bool:
    """Say whether two state dicts of one loss may differ in having this entry."""
    return entry.rpartition(".")[2].startswith(TERM_WEIGHT)


def bring_up_to_date(loss: Loss, state: dict[str, Tensor], prefix: str, errors: list[str]) -> None:
    """Rewrite the entries under ``prefix`` in the present format, or refuse a newer one."""
    if torchrl_state.is_torchrl(state, prefix, _MARKER):
        networks, optional = loss.network_set.by_name.values(), [_MARKER, *loss.coefficient_set.names]
        torchrl_state.translate(as_module(loss), networks, state, prefix, optional, errors)
    elif int(state.get(prefix + _MARKER, VERSION)) > VERSION:
        raise ValueError(f"{type(loss).__name__}: this state dict comes from a newer rlcore. Upgrade rlcore.")
    saved = [key[len(prefix) :] for key in state if key.startswith(prefix + TERM_WEIGHT)]
    loss.coefficient_set.add({name: 1.0 for name in saved if name not in loss.coefficient_set.names})
    for name in [name for name in loss.coefficient_set.names if name.startswith(TERM_WEIGHT) and name not in saved]:
        state[prefix + name] = torch.ones(1)
