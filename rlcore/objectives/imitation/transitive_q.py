"""Transitive RL: goal-conditioned values by divide and conquer (Park et al., 2025)."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import BatchKeys, Key, is_under, team_key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.terms import Outputs, Term, term
from rlcore.functional.host import refuse_if
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, expand, pair, widen
from rlcore.networks.calling import reads
from rlcore.networks.policies.distributions import Head
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.imitation import triplets
from rlcore.objectives.imitation.triplets import ANCHOR, GOAL, POLICY_GOAL, SUBGOAL

__all__ = ["TransitiveQLoss"]

ActorAction = Literal["mode", "rsample"]


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _mode(head: Head) -> Tensor:
    """The most likely action, which need not be the deterministic one; that one where there is no closed form."""
    with suppress(AttributeError, RuntimeError):
        mode: Tensor = head.distribution.mode
        return mode
    return head.mode()


class TransitiveQLoss(LossModule):
    """Learns ``Q(s, a, g) = discount^steps`` offline, from the two halves of each path (Park et al., 2025)::

        y           = Q'(s_i, a_i, s_k) Q'(s_k, a_k, s_j),    i <= k < j,    Q = sigmoid(logit)
        loss_qvalue = |expectile - 1(Q > y)| (1 + log_discount y)^-distance_weight BCE(Q(s_i, a_i, s_j), y)
        loss_actor  = -q / mean |q| - alpha log pi(a_i | s_i, g),    q = min logit(s_i, clip(pi(s_i, g), -1, 1), g)

    A half of ``n <= 1`` steps is exactly ``discount^n``. Each critic follows its own target, and ``loss_qvalue`` is
    their mean. With an oracle, ``loss_oracle_qvalue`` is its cross-entropy to ``Q``, and ``q`` is the oracle's.

    A batch has size ``[..., 4]``: the records ``i``, ``k``, ``j`` and that of ``g``. A flat one, as torchrl's
    ``SubgoalTriplet`` samples it, is read in fours. Reads the networks' inputs, ``action`` and ``step_offset``. The
    networks find their goal under the key ``goal``; it is a later record's ``achieved_goal`` for the critics, and its
    ``policy_goal`` for actor and oracle. Four records count in nothing if the first is false in "validity_mask", the
    default ``loss_mask_key``, or if any is padding. Writes no priority. Also returns ``q_mean``, ``q_min``, ``q_max``,
    ``target_mean``, the actor's two parts ``actor_q_loss`` and ``bc_loss``, and the mode's squared error ``bc_mse``.

    >>> from tensordict import TensorDict
    >>> from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
    >>> from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor
    >>> from rlcore.objectives import SoftUpdate
    >>> trunk = TensorDictSequential(
    ...     TensorDictModule(MLP(3 + 3, 4), ["observation", "goal"], ["hidden"]),
    ...     TensorDictModule(NormalParamExtractor(), ["hidden"], ["loc", "scale"]),
    ... )
    >>> actor = ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=IndependentNormal)
    >>> critic = TensorDictModule(MLP(3 + 3 + 2, 1), ["observation", "goal", "action"], ["state_action_value"])
    >>> loss = TransitiveQLoss(actor, critic)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> batch = TensorDict(observation=torch.randn(8, 4, 3), action=torch.rand(8, 4, 2), batch_size=[8, 4])
    >>> batch["step_offset"] = torch.tensor([0, 2, 5, 3]).expand(8, 4)
    >>> loss.total(loss(batch)).backward()

    Args:
        actor_network: a probabilistic policy with continuous actions in [-1, 1], which also reads ``goal``.
        qvalue_network: the logit of ``Q``, from state, ``goal`` and action: one module, or a list of all members.
        oracle_qvalue_network: the same for goals in the form of ``policy_goal``. It is needed where that key is not
            ``achieved_goal``.
        num_qvalue_nets: how many critics one module stands for.
        discount: the value of a goal that is one step away, in (0, 1).
        expectile: the weight of targets above ``Q``, in (0, 1). At 0.5 the values are those of the data's own paths.
        distance_weight: the power by which near goals count more. 0 weighs all alike.
        alpha: the weight of the cloning against the critic.
        actor_action: the critic values the policy's "mode", or an "rsample" of it.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        observation: Key = "observation"
        action: Key = "action"
        goal: Key = "goal"
        achieved_goal: Key = "observation"
        policy_goal: Key = "observation"
        value: Key = "state_action_value"
        step_offset: Key = team_key("step_offset")

    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    oracle_qvalue_network: TensorDictModuleBase | None
    discount: Coefficient
    expectile: Coefficient
    distance_weight: Coefficient
    alpha: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        oracle_qvalue_network: Ensemble | None = None,
        num_qvalue_nets: int = 2,
        discount: float = 0.99,
        expectile: float = 0.7,
        distance_weight: float = 0.0,
        alpha: float = 1.0,
        actor_action: ActorAction = "mode",
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        check_choice("actor_action", actor_action, get_args(ActorAction))
        if not (0 < discount < 1 and 0 < expectile < 1):
            raise InputError(f"discount is {discount} and expectile is {expectile}. Pass values in (0, 1).")
        is_listed = isinstance(qvalue_network, list | tuple | nn.ModuleList)
        count = len(qvalue_network) if is_listed and num_qvalue_nets == 2 else num_qvalue_nets  # type: ignore[arg-type]
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.critic = self.add_network("qvalue_network", qvalue_network, "value", copies=count, target=True)
        written = policy_keys(actor_network, None)
        if written.get("action") in reads(self.critic.module):
            self.adopt_keys(**written)
        if oracle_qvalue_network is None:
            self.oracle = self.add_optional_network("oracle_qvalue_network", None)
        else:
            self.oracle = self.add_network("oracle_qvalue_network", oracle_qvalue_network, "value", copies=count)
        self.network_set.choose_trainers(False, encoder_trained_by)
        self.add_coefficients(discount=discount, expectile=expectile, distance_weight=distance_weight, alpha=alpha)
        self.num_qvalue_nets = count
        self.use_oracle = self.oracle is not None
        self.actor_action = actor_action
        self.loss_mask_key = triplets.VALIDITY_MASK
        self.refuse_changes("num_qvalue_nets", "use_oracle")
        self.refuse_changes("burn_in", advice="The four records are no slice of an episode.")

    @property
    def log_discount(self) -> Tensor:
        """The logarithm of ``discount``."""
        return self.discount.log()

    def read_batch(self, batch: TensorDictBase) -> Transitions:
        """Return the records as a ``step`` of size ``[..., 4]``, in which the four have the same masks."""
        return super().read_batch(triplets.in_fours(batch, self.loss_mask_key, self.batch_reader.keys.group))

    def _towards(self, records: Transitions, start: int, end: int, role: str) -> Transitions:
        """Return the steps at one of the records, whose goal is the entry ``role`` of another."""
        keys = self.tensor_keys
        for network in self.network_set.by_name.values():
            if not any(is_under(key, keys.goal) or is_under(keys.goal, key) for key in reads(network.module)):
                raise InputError(
                    f"{network.name} does not read {show(keys.goal)}. Add it to in_keys, or call set_keys(goal=...)."
                )
        records.find("action")
        if "observation" in records.keys.chosen:  # The networks name their inputs, but a named key must be there.
            records.find("observation")
        return super().read_batch(triplets.towards(records, start, end, role))

    def compute(self, step: Transitions) -> Outputs:
        loss_qvalue, loss_oracle, statistics = self.qvalue_loss(step)
        loss_actor, actor_statistics = self.actor_loss(step)
        oracle = {} if loss_oracle is None else {"loss_oracle_qvalue": loss_oracle}
        return {"loss_qvalue": loss_qvalue, "loss_actor": loss_actor, **oracle, **statistics, **actor_statistics}

    @term
    def qvalue_loss(self, step: Transitions) -> tuple[Tensor, Tensor | None, Outputs]:
        """Return the critics' loss, the oracle's or ``None``, and the statistics of ``Q`` and ``y``."""
        refuse_if((self.discount <= 0) | (self.discount >= 1), "discount is outside (0, 1). Assign a value within.")
        whole = self._towards(step, ANCHOR, GOAL, "achieved_goal")
        logits, (first, second) = self.critic.value(whole.now), triplets.horizons(step)
        log_discount = self.log_discount.to(logits.dtype)

        def log_half(start: int, end: int, steps: Tensor) -> Tensor:
            learnt = F.logsigmoid(self.critic.target.value(self._towards(step, start, end, "achieved_goal").now))
            steps = expand(steps, learnt.shape[1:], "step_offset")
            return torch.where(steps <= 1, steps * log_discount, learnt)

        with torch.no_grad():  # In logarithms, the distance of a far goal stays finite.
            log_target = log_half(ANCHOR, SUBGOAL, first) + log_half(SUBGOAL, GOAL, second)
            value, target = logits.sigmoid(), log_target.exp()
            is_above = F.logsigmoid(logits) > log_target  # With k = i they may tie, which exp would round apart.
            weight = (self.expectile.to(value.dtype) - is_above.to(value.dtype)).abs()
            weight = weight * (1 + log_target / log_discount) ** -self.distance_weight.to(value.dtype)
        loss, loss_oracle = whole.reduce((weight * _cross_entropy(logits, target)).mean(0)), None
        if self.oracle is not None:
            distilled = self.oracle.value(self._towards(step, ANCHOR, GOAL, "policy_goal").now)
            loss_oracle = whole.reduce(_cross_entropy(distilled, value).mean(0))
        statistics = {"q_mean": whole.mean(value.mean(0)), "q_min": -whole.max(-value.amin(0))}
        statistics.update(q_max=whole.max(value.amax(0)), target_mean=whole.mean(target.mean(0)))
        return loss, loss_oracle, statistics

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, its two parts, and the squared error of its mode."""
        keys = self.tensor_keys
        check_choice("actor_action", self.actor_action, get_args(ActorAction))
        if self.oracle is None and keys.policy_goal != keys.achieved_goal:
            raise InputError(
                f"policy_goal is {show(keys.policy_goal)}, and the critics learn goals of {show(keys.achieved_goal)}. "
                "Give both the same key with set_keys, or pass an oracle_qvalue_network."
            )
        anchor = self._towards(step, ANCHOR, POLICY_GOAL, "policy_goal")
        policy = self.actor.policy(anchor.now)
        mode = _mode(policy.head)
        if not (policy.head.reparameterised and mode.is_floating_point()):
            raise InputError("no gradient passes through the policy's actions. Use a distribution such as TanhNormal.")
        action = mode if self.actor_action == "mode" else policy.head.rsample()[0]
        value = (self.oracle or self.critic).frozen.value(anchor.now.with_action(action.clamp(-1, 1))).amin(0)
        value, log_prob = pair(value, policy.log_prob(), "the critic's value")
        scale, cloning = anchor.reduce(value.detach().abs(), "mean") + 1e-6, -self.alpha.to(value.dtype) * log_prob
        statistics = {
            "actor_q_loss": anchor.reduce(-value.detach(), "mean") / scale,
            "bc_loss": anchor.reduce(cloning.detach(), "mean"),
            "bc_mse": anchor.mean((widen(mode.detach()) - widen(anchor.action).reshape(mode.shape)).square()),
        }
        return anchor.reduce(-value) / scale + anchor.reduce(cloning), statistics

    def list_inputs(self) -> list[Key]:
        named = self.batch_reader.named("observation", "action", "achieved_goal", "policy_goal", "step_offset")
        return named + [key for key in reads(*self.network_modules()) if not is_under(key, self.tensor_keys.goal)]

    def list_outputs(self) -> list[Key]:
        losses = ["loss_qvalue", "loss_actor", *(["loss_oracle_qvalue"] if self.use_oracle else [])]
        return [*losses, "q_mean", "q_min", "q_max", "target_mean", "actor_q_loss", "bc_loss", "bc_mse"]
