"""The estimator protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import skip_existing as skip_existing_mode
from torch import Tensor

from rlcore.batch.keys import BatchKeys, Key, each, join
from rlcore.batch.transitions import Transitions
from rlcore.core.reader import KeyedModule, default_log_prob_key
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, align, per_step, widen
from rlcore.networks.direct.slots import holding
from rlcore.networks.members import Members
from rlcore.networks.network import Network
from rlcore.objectives.value.critic import in_chunks, next_values
from rlcore.objectives.value.trace import Trace

Factor = float | Sequence[float] | Tensor
Estimate = Tensor | tuple[Tensor, Tensor]


class ValueEstimatorBase(KeyedModule):
    """Turns rewards and values into value targets and advantages.

    A subclass writes ``estimate``. Keys, groups, masks, episode boundaries and critic calls are done for it.

    Reads the critic's inputs, now and under "next", and ``("next", reward)``, ``done`` and ``terminated``.
    Writes ``advantage``, ``value_target``, and the critic's ``value`` now and under "next".

    >>> from rlcore import toy
    >>> class Myopic(ValueEstimatorBase):
    ...     def estimate(self, trace):
    ...         return trace.reward
    >>> batch = Myopic(value_network=toy.state_critic())(toy.batch())
    >>> torch.equal(batch["value_target"], batch["next", "reward"])
    True

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        value_network: the critic, or ``None`` to read values from the batch.
        differentiable: let gradients flow to the batch's entries. The critic's parameters get none.
        skip_existing: use values that the batch already has.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
        value_chunk_size, num_chunks, num_chunk, value_chunk_dim: call the critic on parts of the batch.
        group_key: an entry of ids; normalisation is then done within each id.
        shifted: also inside a loss, reuse V(s) as the previous step's V(s'). A direct call always does.
        deactivate_vmap, shifted_budget: accepted for TorchRL's sake.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        steps_to_next_obs: Key = "steps_to_next_obs"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        valid: Key | None = None

    # "state" or "action" if the estimate only makes sense for V(s), or for Q(s, a).
    learns: ClassVar[str | None] = None
    gamma: Tensor

    def __init__(
        self,
        *,
        gamma: Factor = 0.99,
        value_network: Any = None,
        differentiable: bool = False,
        skip_existing: bool | None = None,
        time_dim: int | None = None,
        device: torch.device | str | None = None,
        value_chunk_size: int | None = None,
        num_chunks: int | None = None,
        num_chunk: int | None = None,
        value_chunk_dim: int = 0,
        group_key: Key | None = None,
        shifted: bool = False,
        deactivate_vmap: bool = False,
        shifted_budget: int = 1,
    ) -> None:
        super().__init__()
        given = [size for size in (value_chunk_size, *{num_chunks, num_chunk}) if size is not None]
        if len(given) > 1 or any(size < 1 for size in given):
            raise InputError(f"the chunk settings are {given}. Pass one of value_chunk_size and num_chunks, 1 or more.")
        self.differentiable, self.skip_existing, self.shifted = differentiable, skip_existing, shifted
        self.time_dim, self.group_key = time_dim, group_key
        self.value_chunk_size, self.num_chunks = value_chunk_size, num_chunks or num_chunk
        self.value_chunk_dim = value_chunk_dim
        self._networks: dict[str, Network] = {}
        self.add_coefficients(gamma=gamma)
        if device is not None:
            self.to(device)
        self.value_network = value_network

    def estimate(self, trace: Trace) -> Estimate:
        """Return the value target, or ``(advantage, target)`` if the advantage is not target less value."""
        if type(self).value_estimate is ValueEstimatorBase.value_estimate:
            raise NotImplementedError(f"{type(self).__name__}: write estimate(self, trace).")
        # A subclass in TorchRL's style, which works on the TensorDict.
        target = self.value_estimate(trace.step.batch.copy(), next_value=trace.next_value.unsqueeze(-1))
        return target.reshape(trace.next_value.shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("value_network", "actor_network"):
            return super().__setattr__(name, value)
        # Not submodules: a loss that holds this estimator would list their parameters a second time.
        self.__dict__[name] = value
        self._networks.pop(name, None)
        if value is not None:
            Network.check_modules(name, [value])
            self._networks[name] = Network(name, Members([value], 1, target=False), "value")
        self._follow_the_networks()

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the estimator and of its networks."""
        for module in self._modules_in_use():
            module.train(mode)
        super().train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for module in self._modules_in_use():
            module._apply(fn)
        return super()._apply(fn, recurse)

    def _keep_up(self) -> None:
        for network in self._networks.values():
            if not network.members.is_current():
                network.renew()
                self._follow_the_networks()

    def _modules_in_use(self) -> list[Any]:
        return [network.module for network in self._networks.values()]

    def _input_keys(self) -> list[Key]:
        keys = self.tensor_keys
        inputs = [keys.value] if self.value_network is None else list(self.value_network.in_keys)
        flow = self._next_keys("reward", "done", "terminated")
        return [
            *inputs,
            *flow,
            *[join("next", key) for key in inputs],
            *each(self.group_key),
            *each(keys.valid),
        ]

    def _output_keys(self) -> list[Key]:
        return [self.tensor_keys.advantage, self.tensor_keys.value_target]

    def forward(
        self,
        tensordict: Any = None,
        *args: Tensor,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
        **tensors: Tensor,
    ) -> Any:
        """Write advantage and value target into the batch, and return it.

        ``params`` and ``target_params`` stand in for the critic's own, on current and next states.
        """
        if tensordict is None or isinstance(tensordict, Tensor):
            batch = self._from_keywords(() if tensordict is None else (tensordict, *args), tensors)
            return self._as_tuple(self.forward(batch, params=params, target_params=target_params, time_dim=time_dim))
        outputs = self._evaluate(partial(self._outputs, tensordict, params, target_params, time_dim))
        dropped = [key for key in self._output_keys() if key not in self.out_keys]
        for key, value in outputs.items():
            if key not in dropped:
                tensordict.set(key, value)
        return tensordict

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        *,
        params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """Return the value target, and leave the batch as it is."""

        def run() -> Tensor:
            step = self._read(tensordict, time_dim)
            ahead = next_value
            if ahead is None:
                ahead = self._value(step, True, params if target_params is None else target_params)
            numbers = partial(step.layout.numbers, self.tensor_keys.value)
            with torch.set_grad_enabled(self._records()):
                trace = self._prepared(step, numbers(widen(ahead)), lambda: numbers(self._value(step, False, params)))
                result = self.estimate(trace)
            return step.flowing.keep(result[1] if isinstance(result, tuple) else result).reshape(ahead.shape)

        return self._evaluate(run)

    def _read(self, batch: TensorDictBase, time_dim: int | None) -> Transitions:
        return self._transitions(batch, self, time_dim=self.time_dim if time_dim is None else time_dim)

    def _outputs(
        self, batch: TensorDictBase, params: Any, target_params: Any, time_dim: int | None
    ) -> dict[Key, Tensor]:
        step, keys = self._read(batch, time_dim), self.tensor_keys
        value, ahead = self._values(step, params, params if target_params is None else target_params)
        advantage, target = self.advantage(step, *[step.layout.numbers(keys.value, x) for x in (value, ahead)])
        # The outputs look like the values, with the last dimension of size 1 that a TensorDict entry has.
        shape = value.shape if value.ndim > step.ndim else (*value.shape, 1)
        outputs = {keys.advantage: advantage.reshape(shape), keys.value_target: target.reshape(shape)}
        if self.value_network is None:
            return outputs
        return {keys.value: value, join("next", keys.value): ahead, **outputs}

    def _values(self, step: Transitions, params: Any, next_params: Any) -> tuple[Tensor, Tensor]:
        value = self._value(step, False, params)
        # Telling which next states are known already reads values, which makes a device wait.
        same = (
            (value.is_cpu or self.shifted) and not self._is_stored(step, False) and _same_tensors(params, next_params)
        )
        return value, self._value(step, True, next_params, value if same else None)

    def _is_stored(self, step: Transitions, ahead: bool) -> bool:
        if self.value_network is None:
            return True
        skip = skip_existing_mode() if self.skip_existing is None else self.skip_existing
        key = self.tensor_keys.value
        return bool(skip) and step.lookup(join("next", key) if ahead else key) is not None

    def _value(self, step: Transitions, ahead: bool, params: Any, current: Tensor | None = None) -> Tensor:
        if self._is_stored(step, ahead):
            return widen(step.entries.result(step.find("value", ahead)[1]))
        network = self._networks["value_network"].frozen
        evaluate = in_chunks(network, self.value_chunk_size, self.num_chunks, self.value_chunk_dim)
        with self._using(params), torch.set_grad_enabled(self._records() and not ahead):
            if current is not None:
                return next_values(network, evaluate, step, current)
            return evaluate(step.next if ahead else step.now)

    def _using(self, params: Any) -> AbstractContextManager[None]:
        return nullcontext() if params is None else holding(self.value_network, params)

    def _records(self) -> bool:
        return self.differentiable and torch.is_grad_enabled()

    def target(
        self,
        step: Transitions,
        next_value: Tensor,
        value: Callable[[], Tensor] | None = None,
        log_ratio: Callable[[], Tensor] | None = None,
        reward: Tensor | None = None,
        outcomes: bool = False,
    ) -> Tensor:
        """Return the value target for a loss, which supplies the values. The callables run only if needed.

        ``outcomes`` says that the values' last dimension lists a distribution's atoms or quantiles.
        """
        if outcomes:
            step.layout.observe(next_value)
            if step.layout.streams:
                raise step.layout.ambiguous(*step.find("reward", ahead=True))
            if next_value.ndim == step.ndim + 1 and step.layout.agent_dims:  # A team's, not one for each agent.
                lifted = None if value is None else lambda: value().unsqueeze(-2)
                return self.target(step, next_value.unsqueeze(-2), lifted, log_ratio, reward).squeeze(-2)
        with torch.set_grad_enabled(self._records()):
            trace = self._prepared(step, next_value, value, log_ratio, reward)
            trace.of_actions = self.learns != "state"
            result = self.estimate(trace)
        return result[1] if isinstance(result, tuple) else result

    def advantage(self, step: Transitions, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        """Return advantage and value target for a loss, which supplies the values."""
        with torch.set_grad_enabled(self._records()):
            trace = self._prepared(step, next_value, lambda: value)
            result = self.estimate(trace)
            advantage, target = result if isinstance(result, tuple) else (result - trace.value, result)
            if not self._records():  # An estimate may hand back one of its inputs.
                advantage, target = advantage.detach(), target.detach()
            return step.flowing.keep(self._finish_advantage(step, advantage)), step.flowing.keep(target)

    def _prepared(
        self,
        step: Transitions,
        next_value: Tensor,
        value: Callable[[], Tensor] | None,
        log_ratio: Callable[[], Tensor] | None = None,
        reward: Tensor | None = None,
    ) -> Trace:
        trace = self._trace(step, next_value, value, log_ratio, reward)
        trace.of_actions = self.learns == "action"
        trace.for_each_stream = [getattr(self, name) for name in self._for_each_stream]
        return trace

    def _trace(self, step: Transitions, next_value: Tensor, value: Any, log_ratio: Any, reward: Any) -> Trace:
        return Trace(step, self.gamma, next_value, value, log_ratio, reward)

    def _finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        return advantage

    def _standardize(
        self, step: Transitions, x: Tensor, eps: float, agent_dim: int | None = None, steps: Reducer | None = None
    ) -> Tensor:
        """Standardise over ``steps``, by default those that count, within each id of ``group_key`` and each agent."""
        steps = steps or step
        if self.group_key is None:
            return steps.standardize(x, eps, () if agent_dim is None else (agent_dim,))
        ids = step.lookup(self.group_key)
        if ids is None:
            raise step.missing(self.group_key, None, "Add it, or change group_key.")
        ids = align(per_step(ids, step.ndim), x.shape, "group_key").long()
        if agent_dim is not None:
            agents = torch.arange(x.shape[agent_dim], device=x.device)
            ids = ids * len(agents) + agents.view(-1, *[1] * (x.ndim - agent_dim - 1))
        return steps.standardize_groups(x, ids, eps)


def _same_tensors(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if first is None or second is None or torch.compiler.is_compiling():
        return False
    return all(tensor.is_set_to(second.get(key)) for key, tensor in first.items(True, True))
