"""The format of a loss's state dict."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rlcore.compat import state_dict as torchrl_state
from rlcore.core.protocol import Loss, as_module

VERSION = 1
_MARKER = "_format"
_SWITCHED = ("_target_entropy", "clip_value", "max_importance_ratio", "min_log_alpha", "max_log_alpha")
TERM_WEIGHT = "weight_loss_"  # Starts the name of a single term's weight. One that is absent is 1.


def mark_format(loss: nn.Module) -> None:
    """Put the version into the loss's state dict."""
    loss.register_buffer(_MARKER, torch.tensor(VERSION))


def is_optional(loss: nn.Module, entry: str) -> bool:
    """Say whether two state dicts of a loss may differ in having this entry: a coefficient that can be off."""
    path, _, name = entry.rpartition(".")
    owner = dict(loss.named_modules()).get(path)
    return name.startswith(TERM_WEIGHT) or (name in _SWITCHED and hasattr(owner, "coefficient_set"))


def bring_up_to_date(loss: Loss, state: dict[str, Tensor], prefix: str, errors: list[str]) -> None:
    """Rewrite the entries under ``prefix`` in the present format, or refuse a newer one."""
    if torchrl_state.is_torchrl(state, prefix, _MARKER):
        networks, optional = loss.network_set.by_name.values(), [_MARKER, *loss.coefficient_set.names]
        torchrl_state.translate(as_module(loss), networks, state, prefix, optional, errors)
    elif int(state.get(prefix + _MARKER, VERSION)) > VERSION:
        raise ValueError(f"{type(loss).__name__}: this state dict comes from a newer rlcore. Upgrade rlcore.")
    elif prefix + _MARKER in state:
        for name in [name for name in _SWITCHED if name in loss.coefficient_set.names]:
            loss.coefficient_set.take(name, state.get(prefix + name))
    saved = [key[len(prefix) :] for key in state if key.startswith(prefix + TERM_WEIGHT)]
    loss.coefficient_set.add({name: 1.0 for name in saved if name not in loss.coefficient_set.names})
    for name in [name for name in loss.coefficient_set.names if name.startswith(TERM_WEIGHT) and name not in saved]:
        state[prefix + name] = torch.ones(1)
