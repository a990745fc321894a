"""The estimators that correct for the difference between the policy and the one that collected the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Required, Self, Unpack

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat import members
from rlcore.core.coefficients import Coefficient, Factor, FactorCoefficient, Number
from rlcore.functional import returns
from rlcore.functional.shapes import InputError
from rlcore.networks.calling import reads, writes
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.value.base import Estimate, EstimatorOptions, ValueEstimatorBase
from rlcore.objectives.value.critic import Params
from rlcore.objectives.value.standardize import standardized
from rlcore.objectives.value.trace import Trace


class _Options(EstimatorOptions, total=False):
    gamma: Required[Factor]
    actor_network: Required[TensorDictModuleBase | None]
    value_network: Required[TensorDictModuleBase | None]


class _ImportanceWeighted(ValueEstimatorBase):
    @dataclass
    class _AcceptedKeys(ValueEstimatorBase._AcceptedKeys):
        action: Key = "action"

    follows_time = True
    actor_network: TensorDictModuleBase | None

    def __init__(
        self,
        *,
        gamma: Factor,
        actor_network: TensorDictModuleBase | None,
        value_network: TensorDictModuleBase | None,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self.actor_network = actor_network
        self.batch_reader.keys.adopt(**policy_keys(actor_network, "sample_log_prob"))

    @classmethod
    def for_loss(cls, loss_module: nn.Module, **hyperparams: Any) -> Self:
        """Return an estimator on the actor and the critic of a loss."""
        return super().for_loss(loss_module, **{"actor_network": members.actor_of(loss_module), **hyperparams})

    def list_inputs(self) -> list[Key]:
        observed = [] if self.actor_network is None else reads(self.actor_network)
        return [*super().list_inputs(), *self.batch_reader.named("sample_log_prob", "action"), *observed]

    def _policy(self, step: Transitions, ahead: bool, like: Tensor | None) -> Policy:
        if self.actor_network is None:
            raise InputError(f"{type(self).__name__} needs a stochastic policy. Pass actor_network, or use TDLambda.")
        return self.held_networks["actor_network"].frozen.policy(step.next if ahead else step.now, like)

    def prepare(self, trace: Trace) -> None:
        step, like = trace.step, trace.next_value
        if trace.sources["log_ratio"] is None:
            trace.sources["log_ratio"] = lambda: self._policy(step, False, like).log_ratio(like.ndim)


class VTrace(_ImportanceWeighted):
    """V-trace: ``v = V + rho (r + gamma V' - V) + gamma c (v' - V')`` (Espeholt et al., 2018).

    ``rho`` and ``c`` are ``pi / mu`` of the stored action, capped at ``rho_thresh`` and ``c_thresh``. The
    advantage is ``rho (r + gamma v' - V)``. Also reads ``action`` and
    ``sample_log_prob``.

    >>> from rlcore import toy
    >>> estimator = VTrace(gamma=0.99, actor_network=toy.gaussian_actor(), value_network=toy.state_critic())
    >>> estimator(toy.batch())["advantage"].shape
    torch.Size([8, 1])

    Args:
        rho_thresh: the cap on ``rho``, which decides whose value is learnt.
        c_thresh: the cap on ``c``, which bounds the variance.
        average_adv: standardise the advantage.
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        actor_network: the present policy ``pi``, or ``None`` inside a loss, which supplies its own.
        value_network: the critic, or ``None`` to read values from the batch.
        differentiable: let gradients flow to the batch's entries. The critic's parameters get none.
        skip_existing: use values that the batch already has.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
        device: where the coefficients start. They follow the critic, or else the data.
        value_chunk_size: call the critic on parts of the batch that are this long.
        num_chunks: call the critic on this many parts of the batch.
        num_chunk: another name of ``num_chunks``.
        value_chunk_dim: the batch dimension that those parts divide.
        group_key: an entry of ids; normalisation is then done within each id.
        shifted: also inside a loss, reuse V(s) as the previous step's V(s'). A direct call always does.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        shifted_budget: accepted for TorchRL's sake; it changes nothing.
    """

    learns = "state"
    rho_thresh: Coefficient
    c_thresh: Coefficient

    def __init__(
        self,
        *,
        rho_thresh: Number = 1.0,
        c_thresh: Number = 1.0,
        average_adv: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(**options)
        self.add_coefficients(rho_thresh=rho_thresh, c_thresh=c_thresh)
        self.average_adv = average_adv

    def estimate(self, trace: Trace) -> Estimate:
        return returns.vtrace(trace.gamma, trace.log_ratio, trace.value, *trace.steps, self.rho_thresh, self.c_thresh)

    def finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        return standardized(step, advantage, 1e-5, self.group_key) if self.average_adv else advantage


class Retrace(_ImportanceWeighted):
    """Retrace, a target for Q(s, a): ``G = r + gamma (V' + c' (G' - Q'))`` (Munos et al., 2016).

    ``c = lambda min(1, pi / mu)`` of the stored action. ``V'`` is the policy's mean next Q: exact for a
    categorical policy, whose critic gives a value for each action, and else from ``num_samples`` actions.
    Also reads ``action`` and ``sample_log_prob``. With no critic it reads Q from ``value``, and ``V'`` from
    ``("next", value)``.

    >>> from rlcore import toy
    >>> estimator = Retrace(gamma=0.99, actor_network=toy.gaussian_actor(), value_network=toy.action_critic())
    >>> estimator(toy.batch())["value_target"].shape
    torch.Size([8, 1])

    Args:
        lmbda: the weight of longer returns, in [0, 1]. It takes the forms that ``gamma`` takes.
        num_samples: how many actions estimate ``V'`` where there is no exact sum.
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        actor_network: the present policy ``pi``, or ``None`` inside a loss, which supplies its own.
        value_network: Q(s, a), or ``None`` to read values from the batch.
        differentiable: let gradients flow to the batch's entries. The critic's parameters get none.
        skip_existing: use values that the batch already has.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
        device: where the coefficients start. They follow the critic, or else the data.
        value_chunk_size: call the critic on parts of the batch that are this long.
        num_chunks: call the critic on this many parts of the batch.
        num_chunk: another name of ``num_chunks``.
        value_chunk_dim: the batch dimension that those parts divide.
        group_key: an entry of ids; normalisation is then done within each id.
        shifted: also inside a loss, reuse V(s) as the previous step's V(s'). A direct call always does.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        shifted_budget: accepted for TorchRL's sake; it changes nothing.
    """

    @dataclass
    class _AcceptedKeys(_ImportanceWeighted._AcceptedKeys):
        value: Key = "state_action_value"

    learns = "action"
    lmbda: FactorCoefficient

    def __init__(self, *, lmbda: Factor = 1.0, num_samples: int = 8, **options: Unpack[_Options]) -> None:
        super().__init__(**options)
        self.add_coefficients(lmbda=lmbda)
        self.num_samples = num_samples
        if self.value_network is not None and len(writes(self.value_network)) == 1:
            self.batch_reader.keys.adopt(value=writes(self.value_network)[0])

    def estimate(self, trace: Trace) -> Estimate:
        return returns.retrace(trace.gamma, trace.factor(self.lmbda), trace.log_ratio, trace.value, *trace.steps)

    def critic_values(self, step: Transitions, ahead: bool, params: Params, current: Tensor | None = None) -> Tensor:
        if self.has_stored_values(step, ahead):
            return super().critic_values(step, ahead, params)
        critic, frame = self.held_networks["value_network"].frozen.holding(params), step.next if ahead else step.now
        with torch.set_grad_enabled(self.keeps_graph() and not ahead):
            if self.tensor_keys.action not in reads(critic.module):
                head, values = self._policy(step, ahead, None).discrete, critic(frame)
                if ahead:
                    return head.expectation(values).unsqueeze(-1)
                return head.pick(values, step.action_at(step.key("action"), step.acted), step.mask).unsqueeze(-1)
            if not ahead:
                return self._as_stored(step, critic.value(frame))
            actions, _ = self._policy(step, True, None).rsample(self.num_samples)
            return self._as_stored(step, critic.values_of(frame, actions).mean(0))

    @staticmethod
    def _as_stored(step: Transitions, value: Tensor) -> Tensor:
        return value if step.layout.streams else value.unsqueeze(-1)
