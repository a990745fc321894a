"""Heterogeneous-agent PPO (Kuba et al., 2022)."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, Unpack

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key, team_key
from rlcore.batch.masks import meet
from rlcore.batch.transitions import Transitions
from rlcore.core.terms import Outputs
from rlcore.functional.policy import ratio_of
from rlcore.functional.shapes import InputError, align, any_to, sum_to
from rlcore.networks.network import Network
from rlcore.networks.normalizers import update_normalizer
from rlcore.networks.policy import Policy
from rlcore.objectives.combined import CombinedLoss
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.advantages import AdvantageKeys, with_estimates
from rlcore.objectives.on_policy.ppo import ClipPPOLoss
from rlcore.objectives.parts.joint_actions import enter_group
from rlcore.objectives.parts.options import HAPPOOptions

__all__ = ["HAPPOLoss", "take_turns"]

Turn = Literal["agent", "critic", "another group"] | None


class HAPPOLoss(ClipPPOLoss):
    """Agents improve one after the other, each knowing how those before it have changed (Kuba et al., 2022)::

        loss_objective = -min(r_i M, clip(r_i, 1 - eps, 1 + eps) M),    M = A prod_j r_j

    ``i`` is the agent whose turn it is, and ``j`` runs over those that have had theirs. ``Learner.step`` and
    ``Learner.fit`` do a whole round: every agent in random order, then the critic. ``take_turns`` does that for your
    own loop. Agents with different spaces get one loss for each group, in a ``CombinedLoss``. Has ``ClipPPOLoss``'s
    keys, options and outputs, and reads the product as ``happo_factor``. Outside a round it refuses a
    training call, unless you store that factor yourself.

    >>> import rlcore
    >>> from rlcore import toy
    >>> learner = rlcore.Learner(HAPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents")))
    >>> int(learner.fit(toy.batch("agents"), epochs=5)["minibatches"])  # for two agents and the critic
    15

    Args:
        actor_network: the policy of one group, or of one agent. The paper's agents share no weights.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        fixed_order: agents go in the order of their indices, and groups in the order of their losses.
        normalize_advantage: standardise the advantage in each batch.
        clip_epsilon: ``eps``: one number, or a pair that becomes ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: keep the value this close to the stored one; ``True`` means ``clip_epsilon``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
    """

    @dataclass
    class _AcceptedKeys(AdvantageKeys):
        happo_factor: Key = team_key("happo_factor")

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        fixed_order: bool = False,
        normalize_advantage: bool = True,
        **options: Unpack[HAPPOOptions],
    ) -> None:
        super().__init__(actor_network, critic_network, normalize_advantage=normalize_advantage, **options)
        self.fixed_order = fixed_order
        self._turn: Turn = None
        self._agent: Tensor | None = None  # One-hot, so that a compiled step serves all agents.
        enter_group(self, self.actor_network, "action", otherwise=None)

    def compute(self, step: Transitions) -> Outputs:
        if self._turn == "another group":
            return {}
        if self._turn == "critic":
            return self.critic_terms(step, self.actor.policy(step.now, like=step.scalar("advantage")))
        if self._agent is not None:
            step.restrict(meet(step.mask, self._agent.expand(*step.batch_size, *self._agent.shape)))
        is_plain_call = self._turn is None and self.is_adapting() and self.batch_reader.log is None
        if is_plain_call and step.lookup(step.key("happo_factor")) is None:
            raise InputError(
                "outside a round all agents would learn at once. Train it with a Learner, or loop over "
                "rlcore.take_turns(loss, batch). For all agents at once, use MAPPOLoss."
            )
        return super().compute(step)

    def surrogate_terms(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        key, factor = step.find("happo_factor", required=self._turn is not None)
        if factor is not None:
            advantage = advantage * align(step.numbers(key, factor), advantage.shape, "happo_factor")
        return super().surrogate_terms(step, log_ratio, advantage, policy, proximal)

    def ratio_statistics(self, step: Transitions, log_weight: Tensor) -> Outputs:
        if self._agent is None or step.mask is None:
            return super().ratio_statistics(step, log_weight)
        own = step.with_results()
        own.restrict(any_to(step.mask, step.ndim))
        return super().ratio_statistics(own, sum_to(step.keep(log_weight), step.ndim))

    def critic_terms(self, step: Transitions, policy: Policy) -> Outputs:
        return {} if self._turn == "agent" else super().critic_terms(step, policy)


def _estimates(loss: HAPPOLoss, batch: TensorDictBase) -> dict[Key, Tensor]:
    """Return the entries that a call of the loss would estimate, which must not change during the round."""

    def work() -> dict[Key, Tensor]:
        with torch.no_grad():
            step = with_estimates(loss.read_batch(batch), loss.value_estimator, loss.critic)
        if loss.advantage_norm is not None and loss.is_adapting():
            update_normalizer(loss.advantage_norm, step.scalar("value_target"), step.states)
        return step.result_entries()

    return loss.run_in_loss_modes(work) if batch.get(loss.tensor_keys.advantage, None) is None else {}


@torch.no_grad()
def _log_ratios(loss: HAPPOLoss, batch: TensorDictBase) -> Tensor:
    """Return ``log r`` for each step and agent, which is zero where the agent did not act."""

    def work() -> Tensor:
        step = loss.read_batch(batch)
        policy = loss.actor.policy(step.now, like=step.scalar("advantage"))
        return policy.log_ratio(policy.ndim)

    return loss.run_in_loss_modes(work)


def _learns(network: Network | None) -> bool:
    """Say whether a term of this network trains anything: itself, or the actor whose features it reads."""
    if network is None:
        return False
    suppliers = [supplier for supplier, _ in network.facts.suppliers.values()]
    return any(p.requires_grad for p in network.module.parameters()) or any(map(_learns, suppliers))


def groups_of(loss: nn.Module) -> dict[str, HAPPOLoss]:
    """Return the ``HAPPOLoss`` of each group, under the prefix of its turns' names."""
    losses = [one for one in loss.modules() if isinstance(one, LossModule)]
    found = {path: one for path, one in losses[0].named_modules() if isinstance(one, HAPPOLoss)} if losses else {}
    others = [type(one).__name__ for one in losses if not isinstance(one, HAPPOLoss | CombinedLoss)]
    if found and others:
        raise ValueError(f"HAPPOLoss: {others[0]} would learn in every agent's turn. Give it a Learner of its own.")
    if len({one.fixed_order for one in found.values()}) > 1:
        raise ValueError("HAPPOLoss: the groups have one order. Give them all the same fixed_order.")
    return {"".join(f"{name}/" for name in path.split(".")[1::2]): one for path, one in found.items()}


@contextlib.contextmanager
def _turn_of(groups: dict[str, HAPPOLoss], own: HAPPOLoss, turn: Turn, agent: Tensor | None) -> Iterator[None]:
    for loss in groups.values():
        loss._turn, loss._agent = (turn, agent) if loss is own else ("another group", None)
    try:
        yield
    finally:
        for loss in groups.values():
            loss._turn = loss._agent = None


def take_turns(loss: nn.Module, batch: TensorDictBase) -> Generator[tuple[str, TensorDictBase], None, None]:
    """Yield the name and the batch of each turn in a round of HAPPO. Meanwhile the loss gives that turn's terms only.

    Give each turn an optimiser of its own, or else momentum moves the agents that wait. A ``Learner`` does all this.
    A frozen network has no turn.

    >>> from collections import defaultdict
    >>> from rlcore import toy
    >>> loss = HAPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"), fixed_order=True)
    >>> optimizers = defaultdict(lambda: torch.optim.Adam(loss.parameters()))
    >>> for name, data in take_turns(loss, toy.batch("agents")):
    ...     optimizers[name].zero_grad()
    ...     loss.total(loss(data)).backward()
    ...     optimizers[name].step()
    >>> list(optimizers)
    ['0', '1', 'critic']

    Args:
        loss: a ``HAPPOLoss``, a ``CombinedLoss`` of them, or what ``distribute`` made of either.
        batch: fresh from the policy. Each turn gets a copy with ``happo_factor``, and with advantages if it has none.
    """
    groups = groups_of(loss)
    if not groups:
        raise TypeError(f"take_turns: {type(loss).__name__} is no HAPPOLoss. Pass one, or a CombinedLoss of them.")
    estimates = {name: _estimates(one, batch) for name, one in groups.items()}
    # A turn's batch shows that every group has its estimates, and so may be shuffled.
    added = {key: x for own in estimates.values() for key, x in own.items() if batch.get(key, None) is None}
    data = {name: batch.copy().update({**added, **own}) for name, own in estimates.items()}
    ratios = {name: _log_ratios(one, data[name]) for name, one in groups.items()}
    learning = [name for name, one in groups.items() if _learns(one.actor)]
    agents = [(name, i) for name in learning for i in range(ratios[name].shape[batch.ndim :].numel())]
    name, first = next(iter(groups.items()))
    steps, device = first.batch_reader.steps(), first.tensor_placement.device
    order = range(len(agents)) if first.fixed_order else steps.order(len(agents), device)

    log_factor = torch.zeros_like(sum_to(ratios[name], batch.ndim))
    for name, index in [agents[position] for position in order]:
        own, shape = groups[name], ratios[name].shape[batch.ndim :]
        agent = (torch.arange(shape.numel(), device=log_factor.device) == index).view(shape)
        with _turn_of(groups, own, "agent", agent if shape.numel() > 1 else None):
            yield f"{name}{index}", data[name].copy().set(own.tensor_keys.happo_factor, ratio_of(log_factor)[..., None])
        log_factor = log_factor + _log_ratios(own, data[name]).reshape(*batch.batch_size, -1)[..., index]
    for name, own in groups.items():
        if own.critic_coeff is not None and _learns(own.critic):
            with _turn_of(groups, own, "critic", None):
                yield f"{name}critic", data[name].copy()
