"""``loss.<name>_params`` and ``loss.target_<name>_params``: the real tensors, gathered on each access."""

from __future__ import annotations

from collections.abc import Container

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor

from rlcore.batch.entries import tensors_of
from rlcore.batch.errors import show
from rlcore.networks.network import Network


def viewed(attribute: str, names: Container[str]) -> tuple[str, bool] | None:
    """Return the network that an attribute is the view of, and whether of its target; or ``None``."""
    name = attribute.removesuffix("_params")
    if name != attribute and name in names:
        return name, False
    name = name.removeprefix("target_")
    return (name, True) if attribute.endswith("_params") and name in names else None


def _tensors(network: Network, target: bool) -> TensorDictBase:
    holders = network.targets if target and network.targets else network.members.holders
    views = [TensorDict.from_module(holder) for holder in holders]
    if target and not network.targets:
        views = [view.data for view in views]
    elif not target and network.facts.detached:
        held = network.facts.detached
        views = [view.apply(lambda x: x.detach() if id(x) in held else x, filter_empty=False) for view in views]
    if not network.ensemble:
        only: TensorDictBase = views[0]
        return only
    seen: set[int] = set()  # An optimiser must get a tied trunk once.
    for index, view in enumerate(views):
        leaves = dict(view.items(True, True))
        repeated = [key for key, leaf in leaves.items() if id(leaf) in seen]
        views[index] = view.exclude(*repeated) if repeated else view
        seen.update(map(id, leaves.values()))
    return TensorDict({str(index): view for index, view in enumerate(views)})


def view_of(network: Network, target: bool) -> TensorDictParams:
    """Return the view. It is locked, because putting another tensor into it would not reach the network."""
    return TensorDictParams(_tensors(network, target).copy(), no_convert="skip", lock=True)


@torch.no_grad()
def assign_to_view(network: Network, target: bool, attribute: str, given: object) -> None:
    """Copy the values of a TensorDict with the view's layout into the real tensors."""
    if target and not network.targets:
        raise AttributeError(
            f"{attribute} cannot be assigned: {network.name} has no target. Turn on its delay_* option."
        )
    if not isinstance(given, TensorDictBase):
        raise TypeError(f"{attribute} is a view of the network's tensors. Assign a TensorDict with the same entries.")
    own, values = (tensors_of(side) for side in (_tensors(network, target), given))
    for key in (*own, *values):
        shapes = [list(side[key].shape) if isinstance(side.get(key), Tensor) else None for side in (values, own)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{attribute}: {show(key)} has shape {shapes[0]} in what was assigned and {shapes[1]} in the network. "
                "Assign a TensorDict with the view's entries."
            )
    for key, value in [(key, value.clone()) for key, value in values.items()]:  # They may be each other's.
        own[key].copy_(value)
    network.members.has_loaded_targets = network.members.has_loaded_targets or target
