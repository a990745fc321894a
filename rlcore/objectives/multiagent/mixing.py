"""What the losses share that give a team one value: its mixer, its reward, and who is left after a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias, cast

from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import join, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.reader import Prioritized
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, align, as_flag, sum_to
from rlcore.functional.value import Distance
from rlcore.networks.calling import reads
from rlcore.networks.network import Network
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.value.registry import ValueEstimators

Aggregation: TypeAlias = Literal["sum", "mean"] | None


class TeamValueLoss(LossModule):
    """The base of the losses that fit one value for the whole team to the team's reward."""

    default_value_estimator = ValueEstimators.TD0

    def __init__(
        self,
        loss_function: Distance,
        reward_aggregation: Aggregation,
        reduction: Reduction | None,
        use_prioritized_weights: Prioritized,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        check_choice("reward_aggregation", reward_aggregation, (None, "sum", "mean"))
        self.loss_function = checked_distance("loss_function", loss_function)
        self.reward_aggregation = reward_aggregation

    def team_target(
        self, step: Transitions, value: Tensor, next_value: Tensor, target_value: Callable[[], Tensor]
    ) -> Tensor:
        """Return the target for the team's ``value``. Multi-step estimators also call ``target_value``."""
        reward = team_reward(step, value, self.reward_aggregation)
        return self.value_estimator.target(step, next_value, target_value, reward=reward)


def add_mixer(loss: LossModule, module: nn.Module, target: bool) -> Network:
    """Add ``mixer_network`` to a loss. A plain module is given ``local_value`` alone."""
    if isinstance(module, nn.Module) and not hasattr(module, "in_keys"):
        module = TensorDictModule(module, [loss.tensor_keys.local_value], [loss.tensor_keys.global_value])
    return loss.add_network("mixer_network", cast(TensorDictModuleBase, module), "global_value", target=target)


def mix(mixer: Network, frame: Frame, **by_role: Tensor) -> Tensor:
    """Return the mixer's value, given a number for each agent under each of these accepted keys."""
    step, entries = frame.step, {}
    for role, numbers in by_role.items():
        if step.key(role) not in reads(mixer.module):
            raise InputError(
                f"mixer_network reads {show(reads(mixer.module))} and not {show(step.key(role))}. "
                f"Name the agents' values with set_keys({role}=...), or call set_group. A plain module "
                "keeps its first keys: wrap it in a TensorDictModule that has yours."
            )
        numbers = numbers if step.inputs.half_precision is None else numbers.to(step.inputs.half_precision)
        entries[step.key(role)] = numbers.unsqueeze(-1).contiguous()
    return mixer.value(frame.with_entries(entries, tuple(entries)))


def of_survivors(step: Transitions, utilities: Tensor) -> Tensor:
    """Zero the next utilities, or actions, of agents that are not there after the step."""
    utilities = step.acting_next.keep(utilities)
    if step.keys.group is not None:
        own = step.lookup(join("next", step.keys.group, "terminated"))
        if own is not None:
            utilities = utilities.masked_fill(align(as_flag(own), utilities.shape, "terminated"), 0)
    if step.terminated.ndim > step.ndim:
        utilities = utilities.masked_fill(align(step.terminated, utilities.shape, "terminated"), 0)
    return utilities


def team_reward(step: Transitions, value: Tensor, aggregation: Aggregation) -> Tensor:
    """Return the reward that goes with the team's ``value``: its own, or the sum or mean of its agents'."""
    own_key = join(parts(step.key("action"))[:-1], "reward")
    own, team = step.lookup(own_key, ahead=True), step.lookup(step.key("reward"), ahead=True)
    use_own = own is not None and (aggregation is not None or team is None)
    use_own = use_own and not step.flow_keys.is_required("reward")
    key, stored = (own_key, own) if use_own else step.find("reward", ahead=True)
    reward = step.numbers(key, stored)
    if reward.ndim <= value.ndim:
        return reward
    if reward.ndim > step.ndim + 1:
        raise step.layout.ambiguous(key, stored)
    if aggregation is None:
        raise InputError(
            f'the "reward" has shape {list(reward.shape)}, one for each agent, and the mixer gives the team '
            f"a value of shape {list(value.shape)}. Pass reward_aggregation='sum' or 'mean'."
        )
    reward = step.present.keep(reward)
    total = sum_to(reward, value.ndim)
    if aggregation == "sum":
        return total
    earning = (step.acted.live(reward) & step.present.live(reward)) | (reward != 0)
    return total / sum_to(earning, value.ndim).clamp_min(1)
