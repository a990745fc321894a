"""Opens tensordict's and torchrl's own sequences and wrappers, where they do no more than run their members."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, cast

from torch import nn

from rlcore.internals import children, is_untouched, passes_keys_in_order, selects_outputs
from rlcore.networks.known import POLICIES, SEQUENCES, WRAPPERS
from rlcore.networks.weights.members import Member
from rlcore.networks.weights.slots import child_of
from rlcore.networks.weights.structure import DECLARATION


def is_simple_wrapper(module: Any) -> bool:
    """Say whether a module only hands some entries to the module that it wraps, and stores what that returns."""
    state = module.__dict__  # An option that has gone from there reads as one that is set.
    return (
        type(module) in WRAPPERS
        and is_untouched(module)
        and state.get("inplace") is True
        and passes_keys_in_order(module)
        and state.get("method", True) is None
        and not state.get("method_kwargs", True)
    )


def listed(module: Any, store: nn.Module | None) -> list[Member] | None:
    """Return the members of a sequence whose options leave it to run them in turn."""
    state = module.__dict__
    if state.get("partial_tolerant", True) or selects_outputs(module):
        return None
    if state.get("inplace", False) not in (None, True):
        return None
    holder = children(module)["module"]
    part = child_of(store, "module", holder)
    return [(member, child_of(part, name, member)) for name, member in children(holder).items()]


def members(module: Any, store: nn.Module | None) -> list[Member] | None:
    """Return the members of a module that does no more than run them in turn, or ``None``."""
    return listed(module, store) if type(module) in SEQUENCES and is_untouched(module) else None


def stages(module: Any, store: nn.Module | None, opens_declared: bool = False) -> list[Member]:
    """Return the modules that a network runs in turn, with nested sequences opened."""
    found = (
        listed(module, store)
        if acts_as_its_members(module) and (opens_declared or DECLARATION not in vars(module))
        else None
    )
    return (
        [(module, store)] if found is None else [stage for member in found for stage in stages(*member, opens_declared)]
    )


def essence(module: Any) -> Hashable:
    """Return all that decides what a stage does: the stage, or for a plain wrapper its keys and what it wraps."""
    if is_simple_wrapper(module) and "module" in children(module) and module.out_keys == module.out_keys_source:
        return children(module)["module"], tuple(module.in_keys), tuple(module.out_keys)
    return cast(Hashable, module)


def acts_as_its_members(module: Any) -> bool:
    """Say whether a policy, of any subclass, keeps the ways of the sequences that this file knows."""
    kind = type(module)
    if not isinstance(module, SEQUENCES) or not is_untouched(module) or "get_dist" in module.__dict__:
        return False
    if kind in SEQUENCES or kind in POLICIES:
        return True
    methods = ("forward", "get_dist", "get_dist_params", "build_dist_from_params")
    return any(
        all(getattr(kind, m, None) is getattr(known, m, None) for m in methods) for known in SEQUENCES + POLICIES
    )


def has_ways_of_its_own(policy: Any) -> bool:
    """Say whether a policy acts through hooks or a ``forward`` that the ``get_dist`` which it inherits would miss."""
    ask = getattr(type(policy), "get_dist", None)
    if "get_dist" in policy.__dict__ or ask not in (None, *[kind.get_dist for kind in POLICIES]):
        return False
    return not is_untouched(policy) or not any(type(policy).forward is kind.forward for kind in POLICIES)
