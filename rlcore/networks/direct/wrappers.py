"""Does what tensordict's and torchrl's own modules do, on a plain dict of tensors.

Only exactly known types are run here. A subclass, a hook, a safe spec or an option that is not known rules it out.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchrl import modules as rl

from rlcore.batch.keys import Key
from rlcore.networks.call import Call
from rlcore.networks.direct import layers
from rlcore.networks.known import MEMORIES, POLICIES, Q_HEADS, SEQUENCES, WRAPPERS
from rlcore.networks.scope import Scope
from rlcore.networks.weights.members import Member
from rlcore.networks.weights.slots import child_of
from rlcore.networks.weights.structure import DECLARATION


def _is_simple_wrapper(module: Any) -> bool:
    state = module.__dict__  # An option that has gone from there reads as one that is set.
    return (
        type(module) in WRAPPERS
        and layers.is_untouched(module)
        and state.get("inplace") is True
        and state.get("_kwargs", True) is None
        and state.get("method", True) is None
        and not state.get("method_kwargs", True)
        and not state.get("_get_kwargs", True)
    )


def listed(module: Any, store: nn.Module | None) -> list[Member] | None:
    """Return the members of a sequence whose options leave it to run them in turn."""
    state = module.__dict__
    if state.get("partial_tolerant", True) or getattr(module, "_select_before_return", True):
        return None
    if state.get("inplace", False) not in (None, True):
        return None
    holder = module._modules["module"]
    part = child_of(store, "module", holder)
    return [(member, child_of(part, name, member)) for name, member in holder._modules.items()]


def members(module: Any, store: nn.Module | None) -> list[Member] | None:
    """Return the members of a module that does no more than run them in turn, or ``None``."""
    return listed(module, store) if type(module) in SEQUENCES and layers.is_untouched(module) else None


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
    if _is_simple_wrapper(module) and "module" in module._modules and module.out_keys == module.out_keys_source:
        return module._modules["module"], tuple(module.in_keys), tuple(module.out_keys)
    return cast(Hashable, module)


def inner(module: Any, store: nn.Module | None) -> Member:
    """Return what a wrapper wraps."""
    wrapped = module._modules.get("module")
    return (module.module, None) if wrapped is None else (wrapped, child_of(store, "module", wrapped))


def run(module: Any, store: nn.Module | None, scope: Scope, call: Call, wanted: Key | None) -> bool:
    """Run a known module on the scope, and say whether it was one."""
    kind, values = type(module), scope.values
    if kind in WRAPPERS:
        inputs = [values.get(key) for key in module.in_keys]
        if not _is_simple_wrapper(module) or not all(isinstance(value, Tensor) for value in inputs):
            return False
        if module.out_keys != module.out_keys_source:
            return False
        scope.record(layers.run(*inner(module, store), inputs, call), module.out_keys)
        return True
    if kind in Q_HEADS and wanted == module.in_keys[0] and layers.is_untouched(module):
        return _mask_values(module, scope)
    return kind in MEMORIES and call.in_runs and layers.is_untouched(module) and _remember(module, scope, call)


def _mask_values(module: Any, scope: Scope) -> bool:
    """The loss picks actions itself, so of a Q head's work only the action mask is left to apply."""
    if not all(key in scope.values for key in module.in_keys):
        return False
    q = scope.values[module.in_keys[0]]
    if module.action_mask_key is not None:
        legal = scope.values[module.in_keys[1]]
        legal = legal.unsqueeze(-2) if type(module) is rl.DistributionalQValueModule and legal.ndim < q.ndim else legal
        q = torch.where(legal, q, torch.finfo(q.dtype).min)
    scope.write(module.in_keys[0], q)
    return True


def _remember(module: Any, scope: Scope, call: Call) -> bool:
    """Run torchrl's LSTM or GRU over runs that need no splitting. Its state is ``[runs, steps, layers, size]``."""
    name = "lstm" if type(module) is rl.LSTMModule else "gru"
    rnn, (x, *state) = module._modules.get(name), [scope.values.get(key) for key in module.in_keys[:-1]]
    is_plain = type(rnn) in (nn.LSTM, nn.GRU) and rnn.batch_first and len(module.out_keys) == 1 + len(state)
    is_plain = is_plain and not rnn.bidirectional and getattr(module, "recurrent_backend", "pad") in ("pad", "auto")
    is_plain = is_plain and getattr(module, "recurrent_recompute", "none") == "none"
    given = [one for one in state if one is not None]
    if not is_plain or x is None or x.ndim != 3 or len(scope.batch_size) != 2 or len(given) not in (0, len(state)):
        return False
    first = tuple(one[:, 0].transpose(0, 1).contiguous() for one in given)
    y, last = call.ordinary(rnn, x, (first if name == "lstm" else first[0]) if first else None)
    states = [
        one.transpose(0, 1)[:, None].expand(-1, x.shape[1], -1, -1) for one in (last if name == "lstm" else [last])
    ]
    scope.record((y, *states), module.out_keys)
    return True


def sole_wrapper(module: Any, store: nn.Module | None, wanted: Key) -> Member | None:
    """Return the one wrapper that makes ``wanted`` and is all there is to run, or ``None``."""
    if type(module) in SEQUENCES:
        found = members(module, store)
        if found is None or len(found) != 2 or type(found[1][0]) is not rl.QValueModule:
            return None
        if found[1][0].in_keys != [wanted] or not layers.is_untouched(found[1][0]):
            return None
        module, store = found[0]
    is_sole = _is_simple_wrapper(module) and module.out_keys == [wanted] == module.out_keys_source
    return (module, store) if is_sole else None


def acts_as_its_members(module: Any) -> bool:
    """Say whether a policy, of any subclass, keeps the ways of the sequences that this file knows."""
    kind = type(module)
    if not isinstance(module, SEQUENCES):
        return False
    if kind in SEQUENCES or kind in POLICIES:
        return layers.is_untouched(module) and "get_dist" not in module.__dict__
    methods = ("forward", "get_dist", "get_dist_params", "build_dist_from_params")
    kept = any(
        all(getattr(kind, m, None) is getattr(known, m, None) for m in methods) for known in SEQUENCES + POLICIES
    )
    return kept and layers.is_untouched(module) and "get_dist" not in module.__dict__


def has_ways_of_its_own(policy: Any) -> bool:
    """Say whether a policy acts through hooks or a ``forward`` that the ``get_dist`` which it inherits would miss."""
    ask = getattr(type(policy), "get_dist", None)
    if "get_dist" in policy.__dict__ or ask not in (None, *[kind.get_dist for kind in POLICIES]):
        return False
    return not layers.is_untouched(policy) or not any(type(policy).forward is kind.forward for kind in POLICIES)
