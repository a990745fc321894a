"""The estimators of the TD family. Keys and the options that they share are in ``ValueEstimatorBase``."""

from __future__ import annotations

from typing import ClassVar, Required, Self, Unpack

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Factor, FactorCoefficient
from rlcore.functional import returns
from rlcore.functional.shapes import InputError, resolve_dim
from rlcore.objectives.value.base import Estimate, EstimatorOptions, ValueEstimatorBase
from rlcore.objectives.value.off_policy import Retrace, VTrace
from rlcore.objectives.value.standardize import standardized
from rlcore.objectives.value.trace import Trace

__all__ = [
    "GAE",
    "MultiAgentGAE",
    "NStepEstimator",
    "Retrace",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "VTrace",
    "ValueEstimatorBase",
]


class _RecurrentOptions(EstimatorOptions, total=False):
    gamma: Required[Factor]
    lmbda: Required[Factor]
    value_network: Required[TensorDictModuleBase | None]
    auto_reset_env: bool
    vectorized: bool | None


class GAEOptions(_RecurrentOptions, total=False):
    """The arguments of ``GAE``."""

    average_gae: bool


class _TemporalDifference(ValueEstimatorBase):
    _reward_eps: ClassVar[float] = 1e-5

    def __init__(
        self,
        *,
        gamma: Factor,
        value_network: TensorDictModuleBase | None,
        average_rewards: bool = False,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self.average_rewards = average_rewards

    def prepare(self, trace: Trace) -> None:
        if self.average_rewards:
            step = trace.step
            reward = step.reward if trace.own_reward is None else trace.own_reward
            trace.own_reward = standardized(step, reward, self._reward_eps, self.group_key, steps=step.present)


class TD0Estimator(_TemporalDifference):
    """The one-step target ``r + gamma V'`` (Sutton, 1988). ``average_rewards`` standardises the rewards.

    >>> from rlcore import toy
    >>> TD0Estimator(gamma=0.99, value_network=toy.state_critic())(toy.batch())["value_target"].shape
    torch.Size([8, 1])

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        value_network: the critic, or ``None`` to read values from the batch.
        average_rewards: standardise the rewards in each batch.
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

    def estimate(self, trace: Trace) -> Estimate:
        return returns.td0(trace.gamma, trace.next_value, trace.reward, trace.terminated)


class TD1Estimator(_TemporalDifference):
    """The discounted rewards up to a cut, then a bootstrap: ``G = r + gamma G'`` (Sutton, 1988).

    >>> from rlcore import toy
    >>> TD1Estimator(gamma=0.99, value_network=toy.state_critic())(toy.batch())["value_target"].shape
    torch.Size([8, 1])

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        value_network: the critic, or ``None`` to read values from the batch.
        average_rewards: standardise the rewards in each batch.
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

    follows_time = True

    def estimate(self, trace: Trace) -> Estimate:
        return returns.td_lambda(trace.gamma, 1.0, *trace.steps)


class NStepEstimator(_TemporalDifference):
    """The n-step return of steps in time order, which a cut shortens (Sutton and Barto, 2018)::

        G_t = r_t + gamma r_(t+1) + ... + gamma^(n-1) r_(t+n-1) + gamma^n V(s_(t+n))

    It is the critic's target in EPyMARL's PPO. For transitions that will be shuffled, see ``rlcore.n_step``.

    >>> from rlcore import toy
    >>> NStepEstimator(gamma=0.99, n=3, value_network=toy.state_critic())(toy.batch())["value_target"].shape
    torch.Size([8, 1])

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        n: how many rewards come before the bootstrap.
        value_network: the critic, or ``None`` to read values from the batch.
        average_rewards: standardise the rewards in each batch.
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

    follows_time = True

    def __init__(
        self,
        *,
        gamma: Factor,
        value_network: TensorDictModuleBase | None,
        n: int = 5,
        average_rewards: bool = False,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, average_rewards=average_rewards, **options)
        if type(n) is not int or n < 1:
            raise InputError(f"n is {n!r}. Pass a number of steps, 1 or more.")
        self.n = n

    def estimate(self, trace: Trace) -> Estimate:
        return returns.n_step(trace.gamma, self.n, *trace.steps)


class TDLambdaEstimator(_TemporalDifference):
    """The lambda-return ``G = r + gamma ((1 - lambda) V' + lambda G')`` (Sutton, 1988).

    >>> from rlcore import toy
    >>> estimator = TDLambdaEstimator(gamma=0.99, lmbda=0.95, value_network=toy.state_critic())
    >>> estimator(toy.batch())["value_target"].shape
    torch.Size([8, 1])

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        lmbda: the weight of longer returns, in [0, 1]. It takes the forms that ``gamma`` takes.
        value_network: the critic, or ``None`` to read values from the batch.
        vectorized: accepted for TorchRL's sake; it changes nothing.
        average_rewards: standardise the rewards in each batch.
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

    _reward_eps, follows_time = 1e-4, True
    lmbda: FactorCoefficient

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: TensorDictModuleBase | None,
        vectorized: bool = True,
        average_rewards: bool = False,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, average_rewards=average_rewards, **options)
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
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        lmbda: the weight of longer returns, in [0, 1]. It takes the forms that ``gamma`` takes.
        value_network: the critic, or ``None`` to read values from the batch.
        average_gae: standardise the advantage.
        auto_reset_env: the next observation of a finished episode is already the new one's, so a time limit bootstraps
            from the current value.
        vectorized: accepted for TorchRL's sake; it changes nothing.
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

    follows_time = True
    lmbda: FactorCoefficient

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: TensorDictModuleBase | None,
        average_gae: bool = False,
        auto_reset_env: bool = False,
        vectorized: bool | None = None,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self.add_coefficients(lmbda=lmbda)
        self.average_gae = average_gae
        self.auto_reset_env = auto_reset_env

    @classmethod
    def for_recurrent(
        cls, *, average_gae: bool = True, valid: Key | None = None, **options: Unpack[_RecurrentOptions]
    ) -> Self:
        """Return a GAE that standardises and reads ``valid``. Every GAE handles a recurrent critic."""
        estimator = cls(average_gae=average_gae, **options)
        estimator.set_keys(valid=valid)
        return estimator

    def estimate(self, trace: Trace) -> Estimate:
        next_value, reward, done, terminated, time_dim = trace.steps
        if self.auto_reset_env:
            next_value = trace.value.where(trace.flag(trace.step.flags.flagged, "done"), next_value)
        return returns.gae(
            trace.gamma, trace.factor(self.lmbda), trace.value, next_value, reward, done, terminated, time_dim
        )

    def finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        return standardized(step, advantage, 1e-4, self.group_key) if self.average_gae else advantage


class MultiAgentGAE(GAE):
    """GAE for a critic with a value for each agent; ``average_gae`` standardises each agent on its own.

    It is MAPPO's estimator (Yu et al., 2021).

    >>> from rlcore import toy
    >>> estimator = MultiAgentGAE(gamma=0.99, lmbda=0.95, value_network=toy.state_critic("agents"))
    >>> estimator.set_group("agents")
    >>> estimator(toy.batch("agents"))["agents", "advantage"].shape
    torch.Size([8, 2, 1])

    Args:
        agent_dim: the agents' dimension in a value of shape ``[..., agents, 1]``.
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        lmbda: the weight of longer returns, in [0, 1]. It takes the forms that ``gamma`` takes.
        value_network: the critic, or ``None`` to read values from the batch.
        average_gae: standardise the advantage.
        auto_reset_env: the next observation of a finished episode is already the new one's, so a time limit bootstraps
            from the current value.
        vectorized: accepted for TorchRL's sake; it changes nothing.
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

    expects_agents = True

    def __init__(self, *, agent_dim: int = -2, **options: Unpack[GAEOptions]) -> None:
        super().__init__(**options)
        self.agent_dim = agent_dim

    def prepare(self, trace: Trace) -> None:
        ndim = trace.step.ndim + 2
        if trace.next_value.ndim == ndim and self.agent_dim in (-1, ndim - 1):  # Values are [..., streams, agents].
            trace.lift = lambda x: x.mT if x.ndim == ndim and x.shape[-2] == 1 else x

    def finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        if not self.average_gae:
            return advantage
        if advantage.ndim == step.ndim and self.agent_dim == -2 and step.time_dim == step.ndim - 1:
            return standardized(step, advantage, 1e-4, self.group_key)  # A team's advantage has no agents.
        ndim = advantage.ndim + (advantage.ndim <= step.ndim + 1)
        return standardized(step, advantage, 1e-4, self.group_key, resolve_dim(self.agent_dim, ndim, "agent_dim"))
