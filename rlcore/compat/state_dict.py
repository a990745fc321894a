"""Translates a state dict that the same TorchRL loss saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from rlcore.networks.network import Network

# TorchRL's entries that rlcore keeps under another name, or derives and does not keep.
_RENAMED = {
    "target_entropy": "_target_entropy",
    "target_entropy_buffer": "_target_entropy",
    "gamma": "_value_estimator.gamma",
}
_DERIVED = ("_target_entropy", "alpha_init", "_value_estimator.")
_NO_BOUND = 20.0  # Beside a min_alpha, TorchRL saves log(1e9) where no max_alpha was given.
_UNSAVED = ("_value_estimator.", "_others.0.")


def is_torchrl(state: Mapping[str, Tensor], prefix: str, marker: str) -> bool:
    """Say whether the entries under ``prefix`` are TorchRL's, which lack rlcore's format ``marker``."""
    return prefix + marker not in state and any(key.startswith(prefix) for key in state)


def _homes(networks: Iterable[Network]) -> dict[str, list[str]]:
    """For each of TorchRL's stacks of parameters, return where its members are in rlcore's state dict."""
    homes = {}
    for network in networks:
        name = network.name
        homes[f"{name}_params"] = [name, *[f"{name}_others.{i}" for i in range(network.members.count - 1)]]
        if network.targets:
            homes[f"target_{name}_params"] = [f"target_{name}.{i}" for i in range(len(network.targets))]
    return homes


def translate(
    loss: nn.Module,
    networks: Iterable[Network],
    state: dict[str, Tensor],
    prefix: str,
    optional: Sequence[str],
    errors: list[str],
) -> None:
    """Rewrite the entries under ``prefix`` in place.

    A loss may have ``torchrl_homes``, in place of where its networks are, and ``torchrl_unused``: entries that
    TorchRL saves and that have no effect on its numbers.

    Args:
        optional: entries that TorchRL may not have saved; they keep their present value.
        errors: receives a message for each entry that does not fit.
    """
    own, homes = loss.state_dict(), getattr(loss, "torchrl_homes", None) or _homes(networks)
    for name in getattr(loss, "torchrl_unused", ()):
        state.pop(prefix + name, None)
    theirs = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
    if "max_log_alpha" not in own and theirs.get("max_log_alpha", 0) > _NO_BOUND:
        del theirs["max_log_alpha"]
    unsaved = dict(loss.named_buffers(remove_duplicate=False))  # TorchRL saves those that are not persistent too.
    mine: dict[str, Tensor] = {}
    for key, value in theirs.items():
        holder, _, rest = key.partition(".")
        if rest.endswith(("__batch_size", "__device")):
            continue
        if holder not in homes:
            name = key if key in own else _RENAMED.get(key, key)
            if name in own and own[name].ndim > value.ndim and (name.endswith("_action") or own[name].numel() == 1):
                value = value.expand_as(own[name])
            if name in own or not name.startswith(_DERIVED):
                mine[name] = value
            continue
        names = [f"{home}.{rest}" for home in homes[holder]]
        if names[0] not in own:
            if names[0] not in unsaved:
                mine[key] = value  # Reported as unexpected, under the name that the user's file has.
            continue
        expected = None if torch.nn.parameter.is_lazy(own[names[0]]) else own[names[0]].shape
        members: Sequence[Tensor] = (
            [value] if len(names) == 1 and expected in (None, value.shape) else value.unbind(0) if value.ndim else []
        )
        if len(members) != len(names) or expected not in (None, members[0].shape):
            errors.append(
                f"{prefix}{key} has shape {list(value.shape)}, and this loss has {len(names)} network(s) in which "
                f"it has shape {list(expected or ())}. Build the loss with the same networks and num_qvalue_nets."
            )
            members = [own[name] for name in names]
        mine.update(zip(names, members, strict=True))
    for name in [name for name in own if name in optional or name.startswith(_UNSAVED)]:
        mine.setdefault(name, own[name])
    state.update({prefix + key: value for key, value in mine.items()})
