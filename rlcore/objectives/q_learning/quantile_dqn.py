"""Q-learning of quantiles, fixed (Dabney et al., 2017) or sampled (Dabney et al., 2018)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import QValueModule

from rlcore.batch.errors import show
from rlcore.batch.keys import Key, join, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs
from rlcore.functional.distributional import quantile_huber
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import InputError, action_index, widen
from rlcore.modules import ImplicitQuantiles
from rlcore.networks.network import Network
from rlcore.networks.policies.actions import ActionSpace
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, or_idle
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["QuantileDQNLoss"]


def _checked(kappa: float) -> float:
    if not kappa >= 0:
        raise InputError(f"kappa is {kappa}. Pass 0 or more.")
    return kappa


def _of_action(quantiles: Tensor, index: Tensor) -> Tensor:
    return quantiles.gather(-1, index.unsqueeze(-2).expand(*quantiles.shape[:-1], 1)).squeeze(-1)


def _optional(network: Network, result: Frame, role: str, writer: type[object]) -> Tensor | None:
    """Return an output that may be absent, unless it is there to be named: beside the quantiles, or by ``writer``."""
    step = result.step
    is_due = (
        step.key(role) in result.written
        or role in step.keys.chosen
        or join(parts(step.key("quantiles"))[:-1], role) in result.written
        or any(isinstance(layer, writer) for layer in network.module.modules())
    )
    return network.written(result, role) if is_due else None


class QuantileDQNLoss(LossModule):
    """QR-DQN (Dabney et al., 2017), or with sampled fractions IQN (Dabney et al., 2018)::

        u_ij = r + gamma Z'_j(s', b) - Z_i(s, a),    b = argmax Q'(s', .)
        loss = sum_i mean_j |tau_i - 1(u_ij < 0)| huber_kappa(u_ij) / kappa

    ``tau_i`` is ``(i + 1/2) / N``, unless the network writes its own as ``fractions``, as
    ``rlcore.modules.ImplicitQuantiles`` does. ``Q`` is the network's ``action_value``, so its action mask or its
    attitude to risk holds; without one it is the quantiles' mean. Reads the network's inputs, ``action``, reward and
    flags. Writes the mean ``|u|`` as ``td_error``. Returns ``loss``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = QuantileDQNLoss(toy.quantile_network())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch(discrete=True))["loss"].backward()

    Args:
        value_network: writes ``quantiles`` of shape ``[..., N, actions]``, and perhaps ``fractions``, ``[..., N]``.
        kappa: where Huber's loss turns linear. With 0 it is ``|u|``, which alone has the true quantiles as its optimum.
        delay_value: bootstrap from a target of the value network.
        double_dqn: the trained network picks the next action, and the target values it (van Hasselt et al., 2015).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        quantiles: Key = "quantiles"
        fractions: Key = "fractions"
        action_value: Key = "action_value"
        action: Key = "action"

    default_value_estimator = ValueEstimators.TD0
    value_role = "quantiles"
    value_network: TensorDictModuleBase

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        *,
        kappa: float = 1.0,
        delay_value: bool = True,
        double_dqn: bool = False,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        if double_dqn and not delay_value:
            raise InputError("double_dqn needs a target network. Pass delay_value=True.")
        self.critic = self.add_network("value_network", value_network, "quantiles", target=delay_value)
        if (space := ActionSpace(None, value_network).name) not in ("categorical", "one_hot"):
            raise InputError(f"the network's actions are {space!r}. Use categorical or one-hot ones, or DQNLoss.")
        for head in [layer for layer in value_network.modules() if isinstance(layer, QValueModule)][-1:]:
            self.adopt_keys(action_value=head.out_keys[1])  # These have its action mask in them.
        self.kappa = _checked(kappa)
        self.double_dqn = double_dqn
        self.delay_value = delay_value
        self.refuse_changes("delay_value", *([] if delay_value else ["double_dqn"]))

    def compute(self, step: Transitions) -> Outputs:
        quantiles, fractions, values = self._run(self.critic, step.now)
        with torch.no_grad():
            ahead, _, ranking = self._run(self.critic.target, step.next)
            ranking = self._run(self.critic, step.next)[2] if self.double_dqn else ranking
            best = _of_action(ahead, ranking.argmax(-1, keepdim=True))
        stored = torch.no_grad()(lambda: self._taken(step, self._run(self.critic.target, step.now)[0], step.acted))
        target = self.value_estimator.target(step, best, stored, outcomes=True)
        taken = or_idle(
            step, self._taken(step, quantiles, step), lambda: _of_action(quantiles, values.argmax(-1, True))
        )
        loss, error = quantile_huber(taken, target, fractions, _checked(self.kappa))
        self.write_priority(step, error.unsqueeze(-1))
        return {"loss": step.states.reduce(loss * quantiles.shape[-2])}

    def _run(self, network: Network, frame: Frame) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the quantiles, their fractions and the action values, all of one call."""
        step, result = frame.step, network.run(frame)
        quantiles = widen(network.written(result, "quantiles"))
        fractions = _optional(network, result, "fractions", ImplicitQuantiles)
        values = _optional(network, result, "action_value", QValueModule)
        if (
            quantiles.ndim < step.ndim + step.layout.declared_dims(step.key("quantiles")) + 2
            or (fractions is not None and fractions.shape != quantiles.shape[:-1])
            or (values is not None and values.shape != quantiles[..., 0, :].shape)
        ):
            found = {"quantiles": quantiles, "fractions": fractions, "action_value": values}
            shapes = [f"{show(step.key(role))} has shape {list(x.shape)}" for role, x in found.items() if x is not None]
            raise InputError(
                f"{', '.join(shapes)}. For each step and agent, give quantiles the shape [..., N, actions], any "
                "fractions [..., N] and any action values [..., actions]."
            )
        return quantiles, fractions, quantiles.mean(-2) if values is None else values

    def _taken(self, step: Transitions, quantiles: Tensor, steps: Reducer) -> Tensor:
        step.masks.check_agents(quantiles.ndim - 2)
        action, shape = step.action_at(step.key("action"), steps), quantiles[..., 0, :].shape
        return steps.keep(
            _of_action(quantiles, action_index(action, shape, True, None if steps is step else step.mask))
        )

    def critic_for_estimator(self) -> None:
        return None

    def list_outputs(self) -> list[Key]:
        return ["loss"]
