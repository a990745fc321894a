"""Turns a policy module into the distributions of its actions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from torch import Tensor, nn

from rlcore.batch.errors import show
from rlcore.batch.keys import Key, is_under, join, normalise, parts
from rlcore.functional.shapes import InputError
from rlcore.networks import stock
from rlcore.networks.call import Call
from rlcore.networks.calling import run_module, samplers
from rlcore.networks.direct import closed_forms
from rlcore.networks.policies import distributions
from rlcore.networks.policies.distributions import Head
from rlcore.networks.scope import Scope

Heads = Head | dict[Key, Head]  # one head, or one for each key of a composite action
_KEPT = "#kept"  # Under this prefix lies what a later head needs of an earlier one. It is no network's output.


def heads_of(distribution: Any) -> Heads:
    """Return a distribution's head, or for a composite one the head of each action key."""
    if not isinstance(distribution, CompositeDistribution):
        return distributions.wrap(distribution)
    found: dict[Key, Head] = {}
    for key, part in distribution.dists.items():
        heads = heads_of(part)
        found.update(heads if isinstance(heads, dict) else {normalise(key, "a head"): heads})
    return found


def build_heads(sampler: Any, scope: Scope, call: Call) -> Heads:
    """Return the heads that a probabilistic module makes of the parameters in ``scope``."""
    head = closed_forms.head_of(sampler, scope) if call.direct else None
    if head is None and scope.step is not None and scope.step.mask is not None:
        scope = _with_room(sampler, scope)
    return head or heads_of(call.ordinary(sampler, scope.tensordict(), method="get_dist"))


def _with_room(sampler: Any, scope: Scope) -> Scope:
    """Part the equal bounds of a blank step, which a distribution refuses."""
    keys = dict(zip(sampler.dist_keys, sampler.in_keys, strict=False))
    low, high = (scope.values.get(keys.get(name, "")) for name in ("low", "high"))
    if not (isinstance(low, Tensor) and isinstance(high, Tensor)):
        return scope
    return scope.with_values({**scope.values, keys["high"]: high + (high == low)})


def _by_key(sampler: Any, heads: Heads) -> dict[Key, Head]:
    return heads if isinstance(heads, dict) else {sampler.dist_sample_keys[0]: heads}


class Walk:
    """A policy as the modules that it runs in turn, up to the last one that samples.

    A module that reads an earlier head's sample gets the stored action, or else with ``draws`` a new one.

    Attributes:
        heads: the modules that sample; none if the policy cannot be taken apart.
        read_samples: the actions that a later module reads.
    """

    def __init__(self, module: Any, store: nn.Module | None, draws: bool) -> None:
        self.draws = draws
        self.steps = stock.stages(module, store, opens_declared=True)
        while self.steps and not isinstance(self.steps[-1][0], ProbabilisticTensorDictModule):
            if samplers(self.steps.pop()[0]):
                self.steps = []
        self.heads = [step for step in self.steps if isinstance(step[0], ProbabilisticTensorDictModule)]
        self.read_samples: list[Key] = []
        for index, (sampler, _) in enumerate(self.steps[:-1] if len(self.heads) > 1 else ()):
            if isinstance(sampler, ProbabilisticTensorDictModule):
                reads = [key for later, _ in self.steps[index + 1 :] for key in later.in_keys]
                keys = [normalise(key, "an action") for key in sampler.dist_sample_keys]
                self.read_samples += [a for a in keys if any(is_under(a, b) or is_under(b, a) for b in reads)]

    def run(self, call: Call, scope: Scope) -> None:
        """Write the parameters of every head."""
        for index, (module, store) in enumerate(self.steps[:-1]):
            if not isinstance(module, ProbabilisticTensorDictModule):
                run_module(module, store, scope, call)
                continue
            for key, value in list(scope.values.items()):  # A later head may write its parameters over these.
                if any(is_under(key, read) for read in module.in_keys):
                    scope.write(join(_KEPT, str(index), key), value)
            if self.draws and any(key in self.read_samples for key in module.dist_sample_keys):
                for key, head in _by_key(module, build_heads(module, scope, call)).items():
                    action, log_prob = head.rsample()
                    scope.write(key, action)
                    scope.write(join(_KEPT, "drawn", key), log_prob)

    def build(self, call: Call, scope: Scope) -> tuple[Heads, dict[Key, tuple[Tensor, Tensor]]]:
        """Return the heads from what ``run`` wrote, and the actions that it drew with their log-probabilities."""
        last = build_heads(self.steps[-1][0], scope, call)
        if len(self.heads) == 1:
            return last, {}
        heads: dict[Key, Head] = {}
        for index, (module, _) in enumerate(self.steps[:-1]):
            if isinstance(module, ProbabilisticTensorDictModule):
                own = scope.with_values(_kept(scope, str(index)))
                heads.update(_by_key(module, build_heads(module, own, call)))
        drawn = {key: (scope.values[key], log_prob) for key, log_prob in _kept(scope, "drawn").items()}
        return {**heads, **_by_key(self.steps[-1][0], last)}, drawn


def _kept(scope: Scope, name: str) -> dict[Key, Tensor]:
    return {join(parts(key)[2:]): value for key, value in scope.values.items() if is_under(key, (_KEPT, name))}


def outputs_of(written: dict[Key, Any]) -> dict[Key, Any]:
    """Return what a walk wrote, less what it kept for itself."""
    return {key: value for key, value in written.items() if key[0] != _KEPT}


class Whole:
    """A policy that cannot be taken apart, with the interface of ``Walk``.

    Its own ``get_dist`` is asked. Only its call runs its hooks and its own ``forward``, so a policy that has
    those is called, and its distribution is made of the parameters that it wrote.
    """

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self.samplers = samplers(module)
        self.read_samples: list[Key] = []
        self.is_called = bool(self.samplers) and stock.has_ways_of_its_own(module)
        self.has_parameters = self.is_called or hasattr(module, "get_dist_params")
        if not (self.is_called or hasattr(module, "get_dist")):
            raise TypeError(f"{name} has no get_dist. Build it with ProbabilisticActor.")
        reads = [key for part in module.modules() if part is not module for key in getattr(part, "in_keys", ())]
        if len(self.samplers) > 1 and any(key in reads for one in self.samplers for key in one.dist_sample_keys):
            raise InputError(
                f"a head of {name} reads another head's sample, inside a module with hooks or code of its own. Put the "
                "heads in a plain ProbabilisticTensorDictSequential, so that the stored action can take its place."
            )

    def _ask(self, method: str, call: Call, scope: Scope) -> Any:
        function: Callable[..., Any] = partial(call.ordinary, self.module, method=method)
        return scope.call(function, self.module.out_keys)

    def run(self, call: Call, scope: Scope) -> None:
        """Write the distribution's parameters."""
        if self.is_called:
            scope.call(partial(call.ordinary, self.module), self.module.out_keys)
            sampled = [key for one in self.samplers for key in (*one.dist_sample_keys, *(one.log_prob_keys or ()))]
            for key in [key for key in scope.written if any(is_under(key, one) for one in sampled)]:
                del scope.written[key], scope.values[key]
        elif not self.has_parameters:
            raise InputError(
                f"{self.name} carries information between steps, and has no get_dist_params to unroll. Build it with "
                "ProbabilisticActor."
            )
        else:
            self._ask("get_dist_params", call, scope)

    def ask(self, call: Call, scope: Scope) -> Heads:
        """Return the heads in one call."""
        return heads_of(self._ask("get_dist", call, scope))

    def build(self, call: Call, scope: Scope) -> tuple[Heads, dict[Key, tuple[Tensor, Tensor]]]:
        """Return the heads from what ``run`` wrote."""
        if not self.is_called:
            return heads_of(self._ask("build_dist_from_params", call, scope)), {}
        return stored_heads(self.module, scope, call), {}


def _refuse_overwritten(module: nn.Module, reads: list[Key]) -> None:
    writers: list[Any] = [part for part in module.modules() if hasattr(part, "out_keys")]
    innermost = [one.out_keys for one in writers if sum([hasattr(p, "out_keys") for p in one.modules()]) == 1]
    for key in reads:
        if reads.count(key) > 1 and sum([key in written for written in innermost]) > 1:
            raise InputError(
                f"two heads of the policy write their parameters to {show(key)}, so the first one's are lost. Give "
                "each head keys of its own."
            )


def stored_heads(module: Any, scope: Scope, call: Call) -> Heads:
    """Return the heads whose parameters are in the scope."""
    found = samplers(module)
    if len(found) > 1:
        _refuse_overwritten(module, [key for sampler in found for key in sampler.in_keys])
    built = [build_heads(sampler, scope, call) for sampler in found]
    if len(built) == 1:
        return built[0]
    return {key: head for sampler, one in zip(found, built, strict=True) for key, head in _by_key(sampler, one).items()}
