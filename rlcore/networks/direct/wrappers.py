"""Does what tensordict's and torchrl's own modules do, on a plain dict of tensors.

Only exactly known types are run here. A subclass, a hook, a safe spec or an option that is not known rules it out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torchrl import modules as rl

from rlcore.batch.keys import Key
from rlcore.internals import is_untouched
from rlcore.networks.call import Call
from rlcore.networks.direct import layers
from rlcore.networks.known import MEMORIES, Q_HEADS, SEQUENCES, WRAPPERS
from rlcore.networks.scope import Scope
from rlcore.networks.stock import is_simple_wrapper, members
from rlcore.networks.weights.members import Member
from rlcore.networks.weights.slots import child_of


def inner(module: Any, store: nn.Module | None) -> Member:
    """Return what a wrapper wraps."""
    wrapped = module._modules.get("module")
    return (module.module, None) if wrapped is None else (wrapped, child_of(store, "module", wrapped))


def run(module: Any, store: nn.Module | None, scope: Scope, call: Call, wanted: Key | None) -> bool:
    """Run a known module on the scope, and say whether it was one."""
    kind, values = type(module), scope.values
    if kind in WRAPPERS:
        inputs = [values.get(key) for key in module.in_keys]
        if not is_simple_wrapper(module) or not all(isinstance(value, Tensor) for value in inputs):
            return False
        if module.out_keys != module.out_keys_source:
            return False
        scope.record(layers.run(*inner(module, store), inputs, call), module.out_keys)
        return True
    if kind in Q_HEADS and wanted == module.in_keys[0] and is_untouched(module):
        return _mask_values(module, scope)
    return kind in MEMORIES and call.in_runs and is_untouched(module) and _remember(module, scope, call)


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
        if found[1][0].in_keys != [wanted] or not is_untouched(found[1][0]):
            return None
        module, store = found[0]
    is_sole = is_simple_wrapper(module) and module.out_keys == [wanted] == module.out_keys_source
    return (module, store) if is_sole else None
