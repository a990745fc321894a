"""Entries that pass between the networks of a loss: what one computes and another reads, and stored memories."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rlcore.batch.keys import Key, is_under, parts
from rlcore.batch.transitions import Frame
from rlcore.networks import stock
from rlcore.networks.calling import samplers, state_keys
from rlcore.networks.weights.members import NOT_ITS_OWN, Member, Members
from rlcore.networks.weights.slots import paired

if TYPE_CHECKING:
    from rlcore.networks.network import Network


def computed_keys(module: Any) -> list[Key]:
    """Return what a network makes of a state alone: no action, nothing made from one, and none of its inputs."""
    acted = [key for one in samplers(module) for key in (*one.dist_sample_keys, *(one.log_prob_keys or ()))]
    acted += [key for key in (*module.in_keys, *module.out_keys) if "action" in parts(key)]
    for stage, _ in stock.stages(module, None, opens_declared=True):
        acted += stage.out_keys if any(key in acted for key in stage.in_keys) else ()
    return [key for key in module.out_keys if key not in (*acted, *module.in_keys) and not is_under(key, "next")]


def features_of(module: nn.Module) -> list[Key]:
    """Return what one stage of a network reads and another writes, unless that is named an action."""
    stages = [stage for stage, _ in stock.stages(module, None, opens_declared=True)]
    return [
        key for stage in stages for key in stage.in_keys if key not in stage.out_keys and "action" not in parts(key)
    ]


def computed_by(supplier: Network, learns: bool, frame: Frame) -> dict[Key, Any]:
    """Return all that a network writes on a frame. A stored copy would be as old as the batch."""
    if frame.parts:
        pieces = [{**computed_by(supplier, learns, part), **part.written} for part in frame.parts]
        return {key: torch.cat([one[key] for one in pieces]) for key in computed_by(supplier, learns, frame.parts[0])}
    step, learns = frame.step, learns and torch.is_grad_enabled()
    name, cache = f"supplied {id(supplier), frame.is_next, learns}", step.cache if frame.source is None else {}
    if name not in cache:
        bare = Frame(step, frame.is_next, source=frame.source, batch_size=frame.batch_size)
        with torch.set_grad_enabled(learns):
            cache[name] = supplier.features(bare)
    written: dict[Key, Any] = cache[name]
    return written


def _memory_of(module: nn.Module, key: Key) -> list[nn.Module]:
    """Return the layers that a state belongs to: the recurrent ones of the stage that reads it, or else all its own."""
    for child in module.modules():
        if child is not module and key in getattr(child, "in_keys", ()):
            return _memory_of(child, key)
    recurrent: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase | nn.RNNCellBase)]
    return recurrent or [layer for layer in module.modules() if list(layer.parameters(recurse=False))]


def note_writers(modules: Sequence[nn.Module]) -> None:
    """Note whose memory a batch holds under each state key: that of the first of these modules which has the key."""
    writers: dict[Key, list[nn.Module]] = {}
    for module in modules:
        for key in state_keys(module):
            layers = _memory_of(module, key)
            if set(layers).isdisjoint(writers.setdefault(key, layers)):
                for layer in layers:
                    NOT_ITS_OWN.setdefault(layer, set()).add(key)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def withheld_states(members: Members, member: Member) -> list[Key]:
    """Return a member's state keys under which a batch holds the memory of another module, or of another twin."""
    module, twin = members.trained[members.followed.index(member)] if member in members.followed else member
    if twin is None and not NOT_ITS_OWN:
        return []
    copied = [] if twin is None else [layer for layer, store in paired(module, twin) if store is not None]
    layers = {key: _memory_of(module, key) for key in state_keys(module)}
    return [
        key
        for key, own in layers.items()
        if own and all(one in copied or key in NOT_ITS_OWN.get(one, ()) for one in own)
    ]
