"""Runs a TensorDict module on a scope: by a short cut where one is known to agree, and else the ordinary way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn

from rlcore.batch.keys import Key, is_under, join, parts
from rlcore.networks import stock
from rlcore.networks.call import Call
from rlcore.networks.direct import wrappers
from rlcore.networks.scope import Scope


def run_module(module: Any, store: nn.Module | None, scope: Scope, call: Call, wanted: Key | None = None) -> None:
    """Run a module with the tensors of ``store``. ``wanted`` is the only output that will be read, if there is one."""
    # Noise is turned on member by member, so that it leaves exploration modules alone.
    members = stock.members(module, store) if call.direct or call.noisy else None
    if members is not None:
        for member, part in members:
            run_module(member, part, scope, call, wanted if member is members[-1][0] else None)
    elif not (call.direct and wrappers.run(module, store, scope, call, wanted)):
        scope.call(partial(call.ordinary, module), module.out_keys)


def reads(*modules: nn.Module) -> list[Key]:
    """Return the keys that TensorDict modules read."""
    return [key for module in modules for key in cast("Sequence[Key]", module.in_keys)]


def writes(*modules: nn.Module) -> list[Key]:
    """Return the keys that TensorDict modules write."""
    return [key for module in modules for key in cast("Sequence[Key]", module.out_keys)]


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


def next_states(written: Mapping[Key, Tensor], states: Sequence[Key]) -> dict[Key, Tensor]:
    """Return the states among a module's outputs, under the keys by which it reads them."""
    ahead = [join("next", key) for key in states]
    return {join(parts(key)[1:]): x for key, x in written.items() if any(is_under(key, one) for one in ahead)}
