"""The advantage of a policy-gradient loss: stored or estimated, scaled, and standardised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.core.reader import default_log_prob_key
from rlcore.functional.shapes import expand
from rlcore.networks.network import Network
from rlcore.networks.normalizers import scaled, update_normalizer
from rlcore.objectives.common import LossModule
from rlcore.objectives.value.base import ValueEstimatorBase
from rlcore.objectives.value.critic import next_values


@dataclass
class AdvantageKeys(BatchKeys):
    """The accepted keys of a loss that follows the policy gradient."""

    advantage: Key = "advantage"
    value_target: Key = "value_target"
    value: Key = "state_value"
    sample_log_prob: Key = field(default_factory=default_log_prob_key)
    action: Key = "action"
    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"


def with_estimates(step: Transitions, estimator: ValueEstimatorBase, own_critic: Network | None) -> Transitions:
    """Return the steps with an estimated ``advantage``, ``value_target`` and ``value``."""
    critic, key = estimator.held_networks.get("value_network"), step.key("value")
    if critic is None:
        raise step.missing(step.key("advantage"), "advantage", "Estimate it first, or give the loss a critic.")
    if own_critic is not None and critic.module is own_critic.module:
        critic = own_critic
    if type(estimator).forward is not ValueEstimatorBase.forward:
        return _by_its_own_forward(step, estimator, critic)
    with torch.set_grad_enabled(estimator.keeps_graph()):
        value = critic.frozen(step.now)
    with torch.no_grad():
        reuse = estimator.shifted and not critic.targets
        ahead = next_values(critic, critic.target, step, value) if reuse else critic.target(step.next)
    step.layout.check_advantage(key, value)
    value, ahead = (step.layout.numbers(key, x) for x in (value, ahead))
    advantage, target = estimator.advantage(step, value, ahead)
    return step.with_results(advantage=advantage, value_target=target, value=value.detach())


def _by_its_own_forward(step: Transitions, estimator: ValueEstimatorBase, critic: Network) -> Transitions:
    delayed = {"target_params": TensorDict.from_module(critic.targets[0])} if critic.targets else {}
    batch, keys = estimator(step.batch.copy(), **delayed), estimator.tensor_keys
    found = {role: batch.get(getattr(keys, role), None) for role in ("advantage", "value_target", "value")}
    return step.with_results(
        None, **{role: step.numbers(step.key(role), x) for role, x in found.items() if x is not None}
    )


def with_advantage(
    loss: LossModule, step: Transitions, critic: Network | None, norm: nn.Module | None = None
) -> Transitions:
    """Return the steps with an ``advantage``: the batch's or an estimate, divided by the scale of ``norm``."""
    stored = step.lookup(step.key("advantage"))
    if stored is None:
        step = with_estimates(step, loss.value_estimator, critic)
    else:
        step.layout.check_advantage(step.key("advantage"), stored)
    if norm is None:
        return step
    if stored is None and loss.is_adapting():
        update_normalizer(norm, step.scalar("value_target"), step.states)
    return step.with_results(advantage=scaled(step.keep(step.scalar("advantage")), norm))


def standardized_advantage(step: Transitions, advantage: Tensor, log_prob: Tensor, excluded: Sequence[int]) -> Tensor:
    """Standardise, separately along dimensions that are counted as in a stored advantage, ``[..., agents, 1]``."""
    has_streams = advantage.ndim > max(log_prob.ndim, step.ndim + step.layout.agent_dims)
    if has_streams and (-1 in excluded or advantage.ndim > step.ndim + 1):
        return step.standardize(advantage, 1e-6, excluded)
    if -2 in excluded and log_prob.ndim > advantage.ndim:
        advantage = expand(advantage, log_prob.shape, "the advantage")
    elif advantage.ndim == 1:
        excluded = ()  # There are no agents to keep apart.
    return step.standardize(advantage.unsqueeze(-1), 1e-6, excluded).squeeze(-1)
