"""Value decomposition for cooperative teams."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import Key, join, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.arguments import with_all_arguments
from rlcore.core.forwarded import Forwarded
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    InputError,
    align,
    as_flag,
    sum_to,
)
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.actions import SpaceChoice
from rlcore.networks.calling import reads
from rlcore.networks.network import Network
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance
from rlcore.objectives.parts.greedy import GreedyQ
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["QMixerLoss"]


@with_all_arguments
class QMixerLoss(LossModule):
    """QMIX (Rashid et al., 2018) and VDN (Sunehag et al., 2017)::

        loss = d(mix(Q_1(s, a_1), ..., Q_n(s, a_n)), r + gamma mix'(max Q'_1(s'), ..., max Q'_n(s')))

    Reads the networks' inputs, ``action``, and the team's reward and flags. Writes ``td_error``. Returns ``loss``.
    An agent that does not act adds zero to the mixer's input. For TD(lambda) targets call
    ``make_value_estimator("tdlambda")``.

    >>> from torchrl.modules import VDNMixer
    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = QMixerLoss(toy.q_network("agents"), VDNMixer(2, "cpu"), reward_aggregation="mean")
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch("agents", discrete=True))["loss"].backward()

    Args:
        local_value_network: writes each agent's ``action_value``.
        mixer_network: reads ``local_value``, of shape ``[..., agents, 1]``, and writes ``global_value``.
        delay_value: bootstrap from targets of both networks.
        reward_aggregation: "sum" or "mean" makes the team's reward from its agents'. The mean is over those that act
            or are rewarded.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        local_value: Key = ("agents", "chosen_action_value")
        global_value: Key = "chosen_action_value"
        action_value: Key = ("agents", "action_value")
        action: Key = ("agents", "action")

    default_value_estimator = ValueEstimators.TD0
    value_role = "global_value"
    local_value_network: TensorDictModuleBase
    mixer_network: TensorDictModuleBase
    double_dqn = Forwarded[bool, bool]("greedy_q", "Whether the trained network picks the next action.")

    def __init__(
        self,
        local_value_network: nn.Module,
        mixer_network: nn.Module,
        *,
        loss_function: Distance = "l2",
        delay_value: bool = True,
        action_space: SpaceChoice = None,
        use_prioritized_weights: Prioritized = "auto",
        double_dqn: bool = False,
        reward_aggregation: Literal["sum", "mean"] | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        check_choice("reward_aggregation", reward_aggregation, (None, "sum", "mean"))
        self.reward_aggregation, keys = reward_aggregation, self.tensor_keys
        self.greedy_q = GreedyQ(
            self, "local_value_network", local_value_network, action_space, delay_value, double_dqn, "local_value"
        )
        self.critic, self.action_space, self.delay_value = self.greedy_q.network, self.greedy_q.space.name, delay_value
        self.refuse_changes("action_space", "delay_value")
        if isinstance(mixer_network, nn.Module) and not hasattr(mixer_network, "in_keys"):
            mixer_network = TensorDictModule(mixer_network, [keys.local_value], [keys.global_value])
        mixer = cast(TensorDictModuleBase, mixer_network)
        self.mixer = self.add_network("mixer_network", mixer, "global_value", target=delay_value)

    def compute(self, step: Transitions) -> Outputs:
        def taken(critic: Network, mixer: Network) -> Tensor:
            return self._mix(mixer, step.now, self.greedy_q.space.chosen(critic(step.now), step, step.acted))

        value = taken(self.critic, self.mixer)
        with torch.no_grad():
            next_value = self._mix(
                self.mixer.target, step.next, self._of_survivors(step, self.greedy_q.best_next(step))
            )
        current = partial(taken, self.critic.target, self.mixer.target)
        target = self.value_estimator.target(step, next_value, current, reward=self._team_reward(step, value))
        self.write_priority(step, (value.detach() - target).square().unsqueeze(-1))
        return {"loss": step.reduce(distance_loss(value, target, self.loss_function))}

    def _mix(self, mixer: Network, frame: Frame, utilities: Tensor) -> Tensor:
        key = self.tensor_keys.local_value
        if key not in reads(mixer.module):
            raise InputError(
                f"mixer_network reads {show(reads(mixer.module))} and not {show(key)}. "
                "Name the agents' values with set_keys(local_value=...), or call set_group."
            )
        if frame.step.inputs.half_precision is not None:
            utilities = utilities.to(frame.step.inputs.half_precision)
        return mixer.value(frame.with_entries({key: utilities.unsqueeze(-1).contiguous()}, (key,)))

    def _of_survivors(self, step: Transitions, utilities: Tensor) -> Tensor:
        """Zero the next utilities of agents that are not there after the step."""
        utilities = step.acting_next.keep(utilities)
        if step.keys.group is not None:
            own = step.lookup(join("next", step.keys.group, "terminated"))
            if own is not None:
                utilities = utilities.masked_fill(align(as_flag(own), utilities.shape, "terminated"), 0)
        if step.terminated.ndim > step.ndim:
            utilities = utilities.masked_fill(align(step.terminated, utilities.shape, "terminated"), 0)
        return utilities

    def _team_reward(self, step: Transitions, value: Tensor) -> Tensor:
        own_key = join(parts(self.tensor_keys.action)[:-1], "reward")
        own, team = step.lookup(own_key, ahead=True), step.lookup(self.tensor_keys.reward, ahead=True)
        use_own = own is not None and (self.reward_aggregation is not None or team is None)
        use_own = use_own and not step.flow_keys.is_required("reward")
        key, stored = (own_key, own) if use_own else step.find("reward", ahead=True)
        reward = step.numbers(key, stored)
        if reward.ndim <= value.ndim:
            return reward
        if reward.ndim > step.ndim + 1:
            raise step.layout.ambiguous(key, stored)
        if self.reward_aggregation is None:
            raise InputError(
                f'the "reward" has shape {list(reward.shape)}, one for each agent, and the mixer gives the team '
                f"a value of shape {list(value.shape)}. Pass reward_aggregation='sum' or 'mean'."
            )
        reward = step.present.keep(reward)
        total = sum_to(reward, value.ndim)
        if self.reward_aggregation == "sum":
            return total
        earning = (step.acted.live(reward) & step.present.live(reward)) | (reward != 0)
        return total / sum_to(earning, value.ndim).clamp_min(1)

    def critic_for_estimator(self) -> nn.Module | None:
        modules = self.network_modules()[:2]
        return TensorDictSequential(*modules) if len(modules) == 2 else None

    def list_inputs(self) -> list[Key]:
        inputs = reads(TensorDictSequential(self.local_value_network, self.mixer_network))
        flow = self.batch_reader.named_ahead("reward", "done", "terminated")
        return [self.tensor_keys.action, *flow, *inputs, *[join("next", key) for key in inputs]]

    def list_outputs(self) -> list[Key]:
        return ["loss"]
