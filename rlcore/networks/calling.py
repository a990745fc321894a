"""Runs a TensorDict module on a scope: by a short cut where one is known to agree, and else the ordinary way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn

from rlcore.batch.keys import Key, parts
from rlcore.networks.call import Call
from rlcore.networks.direct import wrappers
from rlcore.networks.scope import Scope


def run_module(module: Any, store: nn.Module | None, scope: Scope, call: Call, wanted: Key | None = None) -> None:
    """Run a module with the tensors of ``store``. ``wanted`` is the only output that will be read, if there is one."""
    if call.sharing is not None and call.shares(module) and not scope.fragments:
        return _run_shared(module, store, scope, call)
    # Noise is turned on member by member, so that it leaves exploration modules alone.
    members = wrappers.members(module, store) if call.direct or call.noisy else None
    if members is not None:
        for member, part in members:
            run_module(member, part, scope, call, wanted if member is members[-1][0] else None)
    elif not (call.direct and wrappers.run(module, store, scope, call, wanted)):
        scope.call(partial(call.ordinary, module, store), module.out_keys)


def _run_shared(module: Any, store: nn.Module | None, scope: Scope, call: Call) -> None:
    reads = [parts(key) for key in module.in_keys]
    keys = [key for key in scope.values if any(parts(key)[: len(read)] == read for read in reads)]
    keys.sort(key=parts)

    def run(inputs: Sequence[Any], terms: Call) -> dict[Key, Any]:
        alone = scope.with_values(dict(zip(keys, inputs, strict=True)))
        if inputs and isinstance(inputs[0], Tensor):  # They may be one part of a concatenated batch.
            alone.batch_size = inputs[0].shape[: len(scope.batch_size)]
        run_module(module, store, alone, terms)
        return alone.written

    for key, value in call.shared(module, store, [scope.values[key] for key in keys], run).items():
        scope.write(key, value)


def samplers(module: nn.Module) -> list[Any]:
    """Return a policy's probabilistic modules."""
    return [child for child in module.modules() if isinstance(child, ProbabilisticTensorDictModule)]


def find_sampler(module: nn.Module) -> Any:
    """Return the last probabilistic module in a policy, or ``None``."""
    found = samplers(module)
    return found[-1] if found else None


def state_keys(module: Any) -> list[Key]:
    """Return the inputs that the module writes back under "next": its recurrent state."""
    written = [parts(key) for key in module.out_keys]
    return [key for key in module.in_keys if ("next", *parts(key)) in written]


def marker_keys(module: Any) -> list[Key]:
    """Return the inputs that tell the module where an episode starts."""
    return [key for key in module.in_keys if parts(key)[-1] == "is_init"]
