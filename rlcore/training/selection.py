"""The names under which a learning rate or a clipping norm is given for a part of a loss."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.core.network_set import NetworkSet

REST = "default"


def _parameters_by_name(loss: nn.Module) -> dict[str, list[Tensor]]:
    by_role: dict[str, list[Tensor]] = {}
    named: dict[str, list[Tensor]] = {}
    for path, owner in loss.named_modules():
        networks = vars(owner).get("network_set")
        if not isinstance(networks, NetworkSet):
            continue
        part = ".".join(name for name in path.split(".") if name != "losses")
        own: dict[str, list[Tensor]] = {name: [p] for name, p in owner.named_parameters(recurse=False)}
        for name, network in networks.by_name.items():
            own[name] = [p for holder in network.members.holders for p in holder.parameters()]
            by_role.setdefault(networks.roles[name], []).extend(own[name])
        for name, parameters in own.items():
            named.setdefault(name, []).extend(parameters)
            named.update({f"{part}.{name}": parameters} if part else {})
        named.update({part: list(owner.parameters())} if part else {})
    return {**by_role, **named}


def divide(loss: nn.Module, parameters: Iterable[Tensor], names: Iterable[str], what: str) -> dict[str, list[Tensor]]:
    """Give each parameter to the first of ``names`` that has it, and the others to "default"."""
    known = _parameters_by_name(loss)
    owners: dict[int, str] = {}
    groups: dict[str, list[Tensor]] = {name: [] for name in (*names, REST)}
    for name in [name for name in groups if name != REST]:
        if name not in known:
            raise UnknownNameError(
                f"Learner: {what} names {name!r}, which the loss lacks. {nearest(name, [*known, REST])}"
            )
        owners.update({id(p): name for p in known[name] if id(p) not in owners})
    for parameter in parameters:
        groups[owners.get(id(parameter), REST)].append(parameter)
    return groups
