"""The estimators of the TD family. Keys and the options that they share are in ``ValueEstimatorBase``."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.functional import returns
from rlcore.functional.shapes import resolve_dim
from rlcore.objectives.value.base import Estimate, Factor, ValueEstimatorBase
from rlcore.objectives.value.off_policy import Retrace, VTrace
from rlcore.objectives.value.trace import Trace

__all__ = [
    "GAE",
    "MultiAgentGAE",
    "Retrace",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "VTrace",
    "ValueEstimatorBase",
]


class _TemporalDifference(ValueEstimatorBase):
    _reward_eps: ClassVar[float] = 1e-5

    def __init__(self, *, gamma: Factor, value_network: Any, average_rewards: bool = False, **kwargs: Any) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **kwargs)
        self.average_rewards = average_rewards

    def _trace(self, step: Transitions, next_value: Tensor, value: Any, log_ratio: Any, reward: Any) -> Trace:
        if self.average_rewards:
            reward = step.reward if reward is None else reward
            reward = self._standardize(step, reward, self._reward_eps, steps=step.present)
        return Trace(step, self.gamma, next_value, value, log_ratio, reward)


class TD0Estimator(_TemporalDifference):
    """The one-step target ``r + gamma V'`` (Sutton, 1988). ``average_rewards`` standardises the rewards.

    >>> from rlcore import toy
    >>> TD0Estimator(gamma=0.99, value_network=toy.state_critic())(toy.batch())["value_target"].shape
    torch.Size([8, 1])
    """

    def estimate(self, trace: Trace) -> Estimate:
        return returns.td0(trace.gamma, trace.next_value, trace.reward, trace.terminated)


class TD1Estimator(_TemporalDifference):
    """The discounted rewards up to a cut, then a bootstrap: ``G = r + gamma G'`` (Sutton, 1988).

    >>> from rlcore import toy
    >>> TD1Estimator(gamma=0.99, value_network=toy.state_critic())(toy.batch())["value_target"].shape
    torch.Size([8, 1])
    """

    _follows_time = True

    def estimate(self, trace: Trace) -> Estimate:
        return returns.td_lambda(trace.gamma, 1.0, *trace.steps)


class TDLambdaEstimator(_TemporalDifference):
    """The lambda-return ``G = r + gamma ((1 - lambda) V' + lambda G')`` (Sutton, 1988).

    >>> from rlcore import toy
    >>> estimator = TDLambdaEstimator(gamma=0.99, lmbda=0.95, value_network=toy.state_critic())
    >>> estimator(toy.batch())["value_target"].shape
    torch.Size([8, 1])
    """

    _reward_eps, _follows_time = 1e-4, True
    lmbda: Tensor

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: Any,
        vectorized: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **kwargs)
        self.add_coefficients(lmbda=lmbda)

    def estimate(self, trace: Trace) -> Estimate:
        return returns.td_lambda(trace.gamma, trace.factor(self.lmbda), *trace.steps)


class GAE(ValueEstimatorBase):
    """Generalised advantage estimation: ``A = r + gamma V' - V + gamma lambda A'`` (Schulman et al., 2015).

    The value target is ``A + V``.

    >>> from rlcore import toy
    >>> GAE(gamma=0.99, lmbda=0.95, value_network=toy.state_critic())(toy.batch())["advantage"].shape
    torch.Size([8, 1])

    Args:
        average_gae: standardise the advantage.
        auto_reset_env: the next observation of a finished episode is already the new one's, so a time limit
            bootstraps from the current value.
        vectorized: accepted for TorchRL's sake.
    """

    _follows_time = True
    lmbda: Tensor

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: Any,
        average_gae: bool = False,
        auto_reset_env: bool = False,
        vectorized: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **kwargs)
        self.add_coefficients(lmbda=lmbda)
        self.average_gae, self.auto_reset_env = average_gae, auto_reset_env

    @classmethod
    def for_recurrent(cls, *, average_gae: bool = True, valid: Key | None = None, **kwargs: Any) -> Self:
        """Return a GAE that standardises and reads ``valid``. Every GAE handles a recurrent critic."""
        estimator = cls(average_gae=average_gae, **kwargs)
        estimator.set_keys(valid=valid)
        return estimator

    def estimate(self, trace: Trace) -> Estimate:
        next_value, *rest = trace.steps
        if self.auto_reset_env:
            next_value = trace.value.where(trace.flag(trace.step.flags.flagged, "done"), next_value)
        return returns.gae(trace.gamma, trace.factor(self.lmbda), trace.value, next_value, *rest)  # type: ignore[arg-type]

    def _finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        return self._standardize(step, advantage, 1e-4) if self.average_gae else advantage


class MultiAgentGAE(GAE):
    """GAE for a critic with a value for each agent; ``average_gae`` standardises each agent on its own.

    ``agent_dim`` is the agents' dimension in a value of shape ``[..., agents, 1]`` (Yu et al., 2021).

    >>> from rlcore import toy
    >>> estimator = MultiAgentGAE(gamma=0.99, lmbda=0.95, value_network=toy.state_critic("agents"))
    >>> estimator.set_group("agents")
    >>> estimator(toy.batch("agents"))["agents", "advantage"].shape
    torch.Size([8, 2, 1])
    """

    _expects_agents = True

    def __init__(self, *, agent_dim: int = -2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.agent_dim = agent_dim

    def _trace(self, step: Transitions, next_value: Tensor, value: Any, log_ratio: Any, reward: Any) -> Trace:
        trace, ndim = super()._trace(step, next_value, value, log_ratio, reward), step.ndim + 2
        if next_value.ndim == ndim and self.agent_dim in (-1, ndim - 1):  # Values are [..., streams, agents].
            trace.lift = lambda x: x.mT if x.ndim == ndim and x.shape[-2] == 1 else x
        return trace

    def _finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        if not self.average_gae:
            return advantage
        if advantage.ndim == step.ndim and self.agent_dim == -2 and step.time_dim == step.ndim - 1:
            return self._standardize(step, advantage, 1e-4)  # A team's advantage has no agents.
        ndim = advantage.ndim + (advantage.ndim <= step.ndim + 1)
        return self._standardize(step, advantage, 1e-4, resolve_dim(self.agent_dim, ndim, "agent_dim"))
