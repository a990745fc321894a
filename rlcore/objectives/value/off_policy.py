"""The estimators that correct for the difference between the policy and the one that collected the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key, each
from rlcore.batch.transitions import Transitions
from rlcore.functional import returns
from rlcore.functional.shapes import InputError
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.value.base import Estimate, Factor, ValueEstimatorBase
from rlcore.objectives.value.trace import Trace


class _ImportanceWeighted(ValueEstimatorBase):
    @dataclass
    class _AcceptedKeys(ValueEstimatorBase._AcceptedKeys):
        action: Key = "action"

    _follows_time = True

    def __init__(self, *, gamma: Factor, actor_network: Any, value_network: Any, **kwargs: Any) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **kwargs)
        self.actor_network = actor_network
        self._keys.adopt(**policy_keys(actor_network, "sample_log_prob"))

    def _input_keys(self) -> list[Key]:
        keys = [
            *super()._input_keys(),
            *each(self.tensor_keys.sample_log_prob),
            *each(self.tensor_keys.action),
        ]
        return keys + ([] if self.actor_network is None else list(self.actor_network.in_keys))

    def _policy(self, step: Transitions, ahead: bool, like: Tensor | None) -> Policy:
        if self.actor_network is None:
            raise InputError(f"{type(self).__name__} needs a stochastic policy. Pass actor_network, or use TDLambda.")
        return self._networks["actor_network"].frozen.policy(step.next if ahead else step.now, like)

    def _trace(self, step: Transitions, next_value: Tensor, value: Any, log_ratio: Any, reward: Any) -> Trace:
        def own_log_ratio() -> Tensor:
            return self._policy(step, False, next_value).log_ratio(next_value.ndim)

        return Trace(step, self.gamma, next_value, value, log_ratio or own_log_ratio, reward)


class VTrace(_ImportanceWeighted):
    """V-trace: ``v = V + rho (r + gamma V' - V) + gamma c (v' - V')`` (Espeholt et al., 2018).

    ``rho`` and ``c`` are ``pi / mu`` of the stored action, capped at ``rho_thresh`` and ``c_thresh``. The
    advantage is ``rho (r + gamma v' - V)``; ``average_adv`` standardises it. Also reads ``action`` and
    ``sample_log_prob``.

    >>> from rlcore import toy
    >>> estimator = VTrace(gamma=0.99, actor_network=toy.gaussian_actor(), value_network=toy.state_critic())
    >>> estimator(toy.batch())["advantage"].shape
    torch.Size([8, 1])
    """

    learns = "state"
    rho_thresh: Tensor
    c_thresh: Tensor

    def __init__(
        self,
        *,
        rho_thresh: float | Tensor = 1.0,
        c_thresh: float | Tensor = 1.0,
        average_adv: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.add_coefficients(rho_thresh=rho_thresh, c_thresh=c_thresh)
        self.average_adv = average_adv

    def estimate(self, trace: Trace) -> Estimate:
        return returns.vtrace(trace.gamma, trace.log_ratio, trace.value, *trace.steps, self.rho_thresh, self.c_thresh)

    def _finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        return self._standardize(step, advantage, 1e-5) if self.average_adv else advantage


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
    """

    @dataclass
    class _AcceptedKeys(_ImportanceWeighted._AcceptedKeys):
        value: Key = "state_action_value"

    learns = "action"
    lmbda: Tensor

    def __init__(self, *, lmbda: Factor = 1.0, num_samples: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_coefficients(lmbda=lmbda)
        self.num_samples = num_samples
        if self.value_network is not None and len(self.value_network.out_keys) == 1:
            self._keys.adopt(value=self.value_network.out_keys[0])

    def estimate(self, trace: Trace) -> Estimate:
        return returns.retrace(trace.gamma, trace.factor(self.lmbda), trace.log_ratio, trace.value, *trace.steps)

    def _value(self, step: Transitions, ahead: bool, params: Any, current: Tensor | None = None) -> Tensor:
        if self._is_stored(step, ahead):
            return super()._value(step, ahead, params)
        critic, frame = self._networks["value_network"].frozen, step.next if ahead else step.now
        with self._using(params), torch.set_grad_enabled(self._records() and not ahead):
            if self.tensor_keys.action not in self.value_network.in_keys:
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
