"""The entropy temperature of SAC and its kin (Haarnoja et al., 2018b)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, sum_to
from rlcore.networks.network import Network
from rlcore.networks.policy import Policy
from rlcore.networks.specs import action_size
from rlcore.objectives.common import Outputs
from rlcore.objectives.summaries import SummarisingLoss


class EntropyLoss(SummarisingLoss):
    """A loss that rewards entropy by ``alpha``, and learns ``alpha`` so that the entropy meets a target."""

    actor: Network
    log_alpha: Tensor
    min_log_alpha: Tensor | None
    max_log_alpha: Tensor | None
    _target_entropy: Tensor | None

    def _add_temperature(
        self, initial: float, lowest: float | None, highest: float | None, fixed: bool, target: Any, spec: Any
    ) -> None:
        if initial <= 0 or highest == 0 or (lowest or 0) > (highest or math.inf):
            raise InputError(f"alpha_init is {initial}, in [{lowest}, {highest}]. Pass positive numbers, in order.")
        if isinstance(target, str) and target != "auto":
            raise InputError(f"target_entropy is {target!r}. Pass a number or 'auto'.")
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        dtype = torch.promote_types(like.dtype, torch.float32)
        log_alpha = torch.tensor(math.log(initial), dtype=dtype, device=like.device)
        if fixed:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self.fixed_alpha, self._action_spec = fixed, spec
        self.add_coefficients(
            alpha_init=initial,
            min_log_alpha=math.log(lowest) if lowest else None,
            max_log_alpha=math.log(highest) if highest else None,
            _target_entropy=None if isinstance(target, str) else target,
        )

    @property
    def target_entropy(self) -> Tensor:
        """The entropy that ``alpha`` steers to. "auto" is minus the size of one agent's action."""
        if self._target_entropy is not None:
            return self._target_entropy
        spec = getattr(self.actor_network, "spec", None) if self._action_spec is None else self._action_spec
        size = action_size(spec, self.tensor_keys.action)
        if size is None:
            raise InputError(
                f"{type(self).__name__}: the action's size is unknown. Pass action_spec or target_entropy."
            )
        return self.log_alpha.new_full((), -float(size))

    @target_entropy.setter
    def target_entropy(self, value: float | Tensor) -> None:
        self._target_entropy = value  # type: ignore[assignment]

    @property
    def alpha(self) -> Tensor:
        """The temperature, detached and within its bounds."""
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            log_alpha = log_alpha.clamp(self.min_log_alpha, self.max_log_alpha).to(log_alpha.dtype)
        return log_alpha.exp()

    _alpha = alpha

    def _project_alpha(self) -> None:
        """Put ``log_alpha`` back within its bounds, so that it does not wind up beyond them."""
        bounded = self.min_log_alpha is not None or self.max_log_alpha is not None
        if bounded and self.training and torch.is_grad_enabled():
            self.log_alpha.data.clamp_(self.min_log_alpha, self.max_log_alpha)

    def _explore(self, frame: Frame, actor: Network | None = None) -> tuple[Frame, Tensor]:
        """Return the frame with an action drawn from the policy, and that action's log-probability."""
        policy = (actor or self.actor).exploring_policy(frame)
        return self._act(policy)

    def _act(self, policy: Policy) -> tuple[Frame, Tensor]:
        action, log_prob = policy.rsample()
        parts = action.values() if isinstance(action, dict) else [action]
        policy.step.cache["action_numel"] = sum([part.numel() for part in parts])
        return policy.frame.with_action(action), log_prob

    def _soft_value(self, frame: Frame, actor: Network, critic: Network) -> tuple[Tensor, Tensor]:
        """Return ``min Q(s, a~) - alpha log pi(a~ | s)``, and the log-probability."""
        value, log_prob = self._drawn_value(frame, actor, lambda acted: critic.value(acted).min(0).values)
        return torch.addcmul(value, log_prob, self.alpha, value=-1), log_prob

    def _drawn_value(
        self, frame: Frame, actor: Network, value_of: Callable[[Frame], Tensor], lead: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the value of an action drawn from the policy, and its log-probability for each value.

        No gradient passes through a drawn index. Such a head gets the score function's, with a second draw as the
        baseline; that adds nothing to the value. ``lead`` dimensions of an ensemble come first in the value.
        """

        def draw() -> tuple[Policy, Tensor, Tensor]:
            policy = actor.exploring_policy(frame)
            acted, log_prob = self._act(policy)
            value = value_of(acted)
            return policy, value, self._per_value(frame, log_prob, value[0] if lead else value)

        policy, value, log_prob = draw()
        if policy.score is None or not policy.score.requires_grad:
            return value, log_prob
        with torch.no_grad():
            _, other_value, other_log_prob = draw()
            gain = frame.step.keep_each(
                (value - other_value - self.alpha * (log_prob - other_log_prob)).view(-1, *log_prob.shape)
            )
        score = self._per_value(frame, policy.score, log_prob)
        return value + (score - score.detach()) * gain.view(value.shape), log_prob

    @staticmethod
    def _per_value(frame: Frame, log_prob: Tensor, value: Tensor) -> Tensor:
        """Return one log-probability for each value: a team's critic goes with the joint action."""
        if log_prob.ndim > value.ndim:
            log_prob = sum_to(frame.actors.keep(log_prob), value.ndim)
        if log_prob.shape != value.shape or frame.step.layout.lists_streams(value):
            raise InputError(
                f"the policy's log-probability has shape {list(log_prob.shape)} and the critic's value has shape "
                f"{list(value.shape)}. Make the critic give one value for each step, [..., 1], or each step and "
                "agent, [..., agents, 1]."
            )
        return log_prob

    def _entropy_gap(self, step: Transitions, log_prob: Tensor, actors: Reducer | None = None) -> Tensor:
        """Return the sampled entropy's shortfall. The automatic target is taken from the sampled action."""
        if self._target_entropy is not None or "action_numel" not in step.cache:
            return log_prob + self.target_entropy
        size, acting = step.cache["action_numel"] // log_prob.numel(), (actors or step.acted).mask
        if acting is not None and acting.ndim > log_prob.ndim:  # A joint action is that of the agents who act.
            size = size * acting.flatten(log_prob.ndim).to(log_prob.dtype).mean(-1)
        return torch.sub(log_prob, size)

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return ``-log alpha (log pi + target entropy)`` for each step."""
        return -self.log_alpha * (log_prob.detach() + self.target_entropy)

    def _temperature_terms(self, step: Transitions, log_prob: Tensor) -> Outputs:
        loss = step.reduce(self._entropy_gap(step, log_prob).neg() * self.log_alpha)
        return {"loss_alpha": loss, "alpha": self.alpha, "entropy": step.mean(log_prob).neg()}
