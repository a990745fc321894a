"""The format of a loss's state dict."""

from __future__ import annotations

import torch
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from rlcore.compat import state_dict as torchrl_state
from rlcore.core.protocol import Loss, as_module
from rlcore.internals import children
from rlcore.versions import PLAIN_STATE_DICT

VERSION = 1
_MARKER = "_format"
_SWITCHED = (
    "_target_entropy",
    "action_penalty",
    "clip_value",
    "max_importance_ratio",
    "min_log_alpha",
    "max_log_alpha",
)
TERM_WEIGHT = "weight_loss_"  # Starts the name of a single term's weight. One that is absent is 1.
_AGENTS, _AGENTS_TARGET = "local_value_network.", "target_local_value_network.0."
_LAYOUT = (".__batch_size", ".__device")


def mark_format(loss: nn.Module) -> None:
    """Put the version into the loss's state dict."""
    loss.register_buffer(_MARKER, torch.tensor(VERSION))
    if not PLAIN_STATE_DICT.is_present:
        loss.register_state_dict_post_hook(_save_as_torch_does)


def _collected(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return what each ``TensorDictParams`` in the module saves, targets included."""
    if isinstance(module, TensorDictParams):
        return dict(module.state_dict(prefix=prefix, keep_vars=True))
    below = [_collected(child, f"{prefix}{name}.") for name, child in children(module).items() if child is not None]
    return {key: value for entries in below for key, value in entries.items()}


def _save_as_torch_does(loss: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """An old tensordict saves copies of the tensors, and their layout. With this, all versions save the same."""
    for key, own in _collected(loss, prefix).items():
        if key.endswith(_LAYOUT):
            state.pop(key, None)
        elif state.get(key, own) is not own:
            state[key] = own.detach()


def _may_lack_agents_target(loss: nn.Module) -> bool:
    """Weighted QMIX and QTRAN could be stored with no target of their agents. That one then starts as they are."""
    return hasattr(loss, "joint_value_network")


def is_optional(loss: nn.Module, entry: str) -> bool:
    """Say whether two state dicts of a loss may differ in having this entry: a coefficient that can be off, for one."""
    if _AGENTS_TARGET in entry and _may_lack_agents_target(loss.get_submodule(entry.partition(_AGENTS_TARGET)[0][:-1])):
        return True
    path, _, name = entry.rpartition(".")
    owner = dict(loss.named_modules()).get(path)
    return name.startswith(TERM_WEIGHT) or (name in _SWITCHED and hasattr(owner, "coefficient_set"))


def has_free_shape(loss: nn.Module, entry: str) -> bool:
    """Say whether an entry is a coefficient that may be one number in one state dict, and several in another."""
    path, _, name = entry.rpartition(".")
    held = getattr(dict(loss.named_modules()).get(path), "coefficient_set", None)
    return held is not None and name in held.shaped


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
        if _may_lack_agents_target(as_module(loss)) and not any(
            key.startswith(prefix + _AGENTS_TARGET) for key in state
        ):
            for key in [key for key in state if key.startswith(prefix + _AGENTS)]:
                state[prefix + _AGENTS_TARGET + key.removeprefix(prefix + _AGENTS)] = state[key]
    for name in [name for name in loss.coefficient_set.shaped if prefix + name in state]:
        loss.coefficient_set.take(name, state[prefix + name])
    saved = [key[len(prefix) :] for key in state if key.startswith(prefix + TERM_WEIGHT)]
    loss.coefficient_set.add({name: 1.0 for name in saved if name not in loss.coefficient_set.names})
    for name in [name for name in loss.coefficient_set.names if name.startswith(TERM_WEIGHT) and name not in saved]:
        state[prefix + name] = torch.ones(1)
    if not PLAIN_STATE_DICT.is_present:
        state.update({key: x for key, x in _collected(as_module(loss), prefix).items() if key.endswith(_LAYOUT)})
