"""TD-MPC2: a latent model, Q-functions and a policy prior, learnt on short rollouts (Hansen et al., 2023)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import BatchKeys, Key, join
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Outputs, term
from rlcore.functional.host import is_readable
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, any_to, check_unit_interval, expand, widen
from rlcore.functional.two_hot import symlog_two_hot, symlog_two_hot_cross_entropy
from rlcore.functional.value import distance_loss
from rlcore.networks.call import while_frozen
from rlcore.networks.calling import reads, writes
from rlcore.networks.exploration import interaction
from rlcore.networks.tensordicts import of_scalars
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.predictions import predict, with_known_next
from rlcore.objectives.world_models.rollouts import Rollouts, at_time
from rlcore.objectives.world_models.running_scale import RunningScale

if TYPE_CHECKING:
    from torchrl.modules import TdMpc2QEnsemble, WorldModel

__all__ = ["TdMpc2Loss", "symlog_two_hot", "symlog_two_hot_cross_entropy"]

_TERMS = {"loss_consistency": "consistency_coef", "loss_reward": "reward_coef", "loss_value": "value_coef"}
_NEEDED = {
    "world_model": ("encoder", "dynamics", "reward_head", "encode", "step"),
    "q_ensemble": ("reduce", "q_params", "target_q_params", "vmin", "vmax", "num_bins"),
}


def _check_networks(**networks: TensorDictModuleBase) -> None:
    for name, needed in _NEEDED.items():
        lacking = [one for one in needed if not hasattr(networks[name], one)]
        if lacking:
            raise TypeError(
                f"TdMpc2Loss: {name} has no {', '.join(lacking)}. Pass torchrl's WorldModel and TdMpc2QEnsemble."
            )
    if len(reads(networks["world_model"].dynamics)) != 2:  # type: ignore[arg-type]
        raise InputError("world_model.dynamics does not have two in_keys. Give it the latent and then the action.")
    if len(writes(networks["policy_prior"])) < 5:
        raise InputError(
            f"policy_prior writes {writes(networks['policy_prior'])}. Make it write the action, its mean, its log "
            "standard deviation, the entropy and the scaled entropy, in that order."
        )


class TdMpc2Loss(LossModule):
    """TD-MPC2 (Hansen et al., 2023), on sequences of ``horizon`` steps::

        z_0 = h(s_0),    z_t+1 = d(z_t, a_t)
        y_t              = r_t + discount min_2 Q'(h(s_t+1), pi(h(s_t+1)))
        loss_consistency = consistency_coef mean_t rho^t mean (z_t+1 - h(s_t+1))^2
        loss_reward      = reward_coef mean_t rho^t CE(R(z_t, a_t), r_t)
        loss_value       = value_coef mean_t rho^t mean_i CE(Q_i(z_t, a_t), y_t)
        loss_actor       = -mean_t rho^t (mean_2 Q(z_t, pi(z_t)) / pi_scale + entropy_coef scaled_entropy)

    ``CE`` is ``symlog_two_hot_cross_entropy`` on the ensemble's bins, and ``min_2`` and ``mean_2`` are over two random
    members. ``pi_scale`` follows the range from the 5th to the 95th percentile of the actor's values at ``z_0``.

    Reads ``observation`` and ``action``, and under "next" ``observation``, ``reward`` and the flags. After an
    episode's end or padding a new rollout begins, from the encoder and with ``t = 0``.

    A call returns the three terms of the model. A loop of your own steps ``model_loss``, then
    ``actor_loss_from_latents``, and then calls ``q_ensemble.soft_update_target``. A ``Learner`` does all three: it
    turns on ``with_actor``, and the ensemble's targets follow its updater, or a ``SoftUpdate`` made for this loss.

    It needs the networks of torchrl 0.15:

    >>> from hydra.utils import instantiate
    >>> from rlcore import Learner, toy
    >>> from rlcore.objectives import SoftUpdate
    >>> from torchrl.trainers.algorithms import configs
    >>> sizes = {"action_dim": 2, "latent_dim": 8, "mlp_dim": 16}
    >>> loss = TdMpc2Loss(
    ...     instantiate(configs.TdMpc2WorldModelConfig(observation_dim=3, **sizes)),
    ...     instantiate(configs.TdMpc2PolicyPriorConfig(**sizes)),
    ...     instantiate(configs.TdMpc2QEnsembleConfig(**sizes)),
    ... )
    >>> learner = Learner(loss, target_updater=SoftUpdate(loss, tau=0.01), max_grad_norm=20.0)
    >>> "loss_actor" in learner.step(toy.batch(size=(4, 3)))
    True

    Args:
        world_model: torchrl's ``WorldModel``. Its ``encoder`` is ``h``; ``dynamics`` is ``d``, and reads the latent and
            then the action; ``reward_head`` is ``R``, and writes logits. Other heads are not trained.
        policy_prior: reads the latent, and writes a drawn action, its mean, its log standard deviation, the entropy and
            the scaled entropy, in that order.
        q_ensemble: torchrl's ``TdMpc2QEnsemble``, which holds its own targets.
        horizon: the number of steps in a sequence.
        discount: gamma, in [0, 1].
        rho: the factor by which each further step of a rollout counts less, in [0, 1].
        consistency_coef: that term's weight.
        reward_coef: that term's weight.
        value_coef: that term's weight.
        entropy_coef: the weight of the entropy in the actor's term.
        scale_tau: the share of a batch in ``pi_scale``, in (0, 1].
        observation_key: that key, as ``set_keys`` takes it.
        action_key: that key, as ``set_keys`` takes it.
        reward_key: that key, as ``set_keys`` takes it.
        terminated_key: that key, as ``set_keys`` takes it.
        with_actor: a call also returns ``loss_actor``, ``pi_entropy``, ``pi_scaled_entropy`` and ``pi_scale``.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        observation: Key = "observation"
        action: Key = "action"
        reward: Key = "reward"
        terminated: Key = "terminated"
        done: Key = "done"
        steps_to_next_obs: Key = "steps_to_next_obs"

    torchrl_unused = ("scale.percentiles",)
    world_model: WorldModel
    policy_prior: TensorDictModuleBase
    q_ensemble: TdMpc2QEnsemble
    discount: Coefficient
    rho: Coefficient
    consistency_coef: Coefficient
    reward_coef: Coefficient
    value_coef: Coefficient
    entropy_coef: Coefficient
    pi_scale: Coefficient
    scale_tau: Coefficient

    def __init__(
        self,
        world_model: TensorDictModuleBase,
        policy_prior: TensorDictModuleBase,
        q_ensemble: TdMpc2QEnsemble,
        *,
        horizon: int = 3,
        discount: float = 0.99,
        rho: float = 0.5,
        consistency_coef: float = 20.0,
        reward_coef: float = 0.1,
        value_coef: float = 0.1,
        entropy_coef: float = 1e-4,
        scale_tau: float = 0.01,
        observation_key: Key = "observation",
        action_key: Key = "action",
        reward_key: Key = "reward",
        terminated_key: Key = "terminated",
        with_actor: bool = False,
    ) -> None:
        super().__init__()
        weights = dict(
            zip(
                [*_TERMS.values(), "entropy_coef"],
                [consistency_coef, reward_coef, value_coef, entropy_coef],
                strict=True,
            )
        )
        for name, value in [(name, value) for name, value in weights.items() if not value >= 0]:
            raise InputError(f"{name} is {value}. Pass 0 or more.")
        if not isinstance(horizon, int) or horizon < 1:
            raise InputError(f"horizon is {horizon!r}. Pass a number of steps, 1 or more.")
        check_unit_interval(discount, "discount")
        check_unit_interval(rho, "rho")
        self.add_network("world_model", world_model, role="model")
        self.add_network("policy_prior", policy_prior, role="actor")
        self.add_network("q_ensemble", q_ensemble).members.holds_targets("q_params", "target_q_params")
        _check_networks(world_model=world_model, policy_prior=policy_prior, q_ensemble=q_ensemble)
        self.add_coefficients(discount=discount, rho=rho, **weights)
        self.horizon = horizon
        self.with_actor = with_actor
        self.scale = RunningScale(self, scale_tau)
        self.warn_of_assigning("gamma", advice="Assign discount.")
        self.warn_of_assigning("observation_key", "action_key", "reward_key", "terminated_key", advice="Call set_keys.")
        given = {
            "observation": observation_key,
            "action": action_key,
            "reward": reward_key,
            "terminated": terminated_key,
        }
        self.set_keys(**{role: key for role, key in given.items() if key != role})

        model = self.world_model
        self.world_model_observation_key = reads(model.encoder)[0]
        self.latent_key = writes(model.encoder)[0]
        self.world_model_action_key = reads(model.dynamics)[1]
        self.next_latent_key = writes(model.dynamics)[0]
        self.reward_logits_key = self.next_reward_logits_key = writes(model.reward_head)[0]
        self.policy_latent_key = reads(policy_prior)[0]
        self.q_logits_key = writes(q_ensemble)[0]
        self.policy_action_key, _, _, self.policy_entropy_key, self.policy_scaled_entropy_key = writes(policy_prior)[:5]

    def compute(self, step: Transitions) -> Outputs:
        _, parts = self.model_loss(step)
        outputs = self._weighted(parts)
        if self.with_actor:
            latents = parts["actor_latents"]
            outputs["loss_actor"], said = self.actor_loss_from_latents(latents, parts.get("actor_weights", None))
            steps = self._steps_of(latents)
            outputs.update({name: steps.mean(said[name]) for name in ("pi_entropy", "pi_scaled_entropy")})
            outputs["pi_scale"] = said["pi_scale"][0]
        return outputs

    def _weighted(self, parts: Outputs | TensorDictBase) -> Outputs:
        return {name: getattr(self, weight).to(parts[name].dtype) * parts[name] for name, weight in _TERMS.items()}

    @term
    def model_loss(self, step: Transitions) -> tuple[Tensor, TensorDictBase]:
        """Return the sum of the model's terms; and each before its coefficient, with the detached ``actor_latents``.

        Those have ``horizon + 1`` places in time, and are infinite at a place that does not count. A batch with a
        ``loss_weight`` also gives ``actor_weights``.
        """
        if not step.ndim or step.batch_size[step.time_dim] != self.horizon:
            raise InputError(
                f"the batch has shape {list(step.batch_size)} and horizon is {self.horizon}. Sample sequences of that "
                f"many steps; reshape(-1, {self.horizon}) gives a SliceSampler's flat sample this form."
            )
        real, action = step.masks.real, step.action_at(step.key("action"), step.acted)
        with torch.no_grad():
            encoded = self._encoded(self._observed(step.next), real)
            target = self._target(step, encoded)
        rollouts = Rollouts(step, target)
        latents, predicted, reward_logits = self._rolled_out(step, rollouts, action)
        logits = self.q_ensemble(self._q_inputs(latents, action, step.batch_size)).get(self.q_logits_key)

        weight, bins = (self.rho**rollouts.depth).to(target.dtype), self.q_ensemble
        support = bins.vmin, bins.vmax, bins.num_bins
        reward = expand(step.reward, target.shape, "the reward")
        consistency = distance_loss(widen(predicted), widen(encoded), "l2").mean(-1)
        reward_error = symlog_two_hot_cross_entropy(reward_logits, reward, *support).squeeze(-1)
        value_error = symlog_two_hot_cross_entropy(logits, target[..., None].expand(logits.shape[:-1]), *support)
        parts = {
            "loss_consistency": with_known_next(step, step, self._observations()).reduce(weight * consistency),
            "loss_reward": step.reduce(weight * reward_error),
            "loss_value": step.reduce(weight * value_error.mean((-2, -1))),
        }
        total = torch.stack(list(self._weighted(parts).values())).sum(0)
        visited, shares = rollouts.visited(latents.detach(), predicted.detach())
        parts["actor_latents"] = visited.movedim(step.time_dim, self._time_of_latents)
        if step.loss_weights is not None:
            parts["actor_weights"] = shares.movedim(step.time_dim, self._time_of_latents + 1)
        return total, of_scalars(parts)

    def _target(self, step: Transitions, encoded: Tensor) -> Tensor:
        size, spans = step.batch_size, step.steps_to_next()
        acted = predict(self.policy_prior, TensorDict({self.policy_latent_key: encoded}, size), step.masks.real)
        inputs = self._q_inputs(encoded, acted.get(self.policy_action_key), size)
        value = self._value(self.q_ensemble.reduce(inputs, reduction="min", source="target"))
        discount = self.discount if spans is None else self.discount ** expand(spans, value.shape, "steps_to_next_obs")
        ahead = value.masked_fill(expand(step.terminated, value.shape, "terminated"), 0)
        return expand(step.reward, value.shape, "the reward") + discount.to(value.dtype) * ahead

    def _rolled_out(self, step: Transitions, rollouts: Rollouts, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each step's latent, the prediction of the next, and the reward's logits."""
        dim, observed = step.time_dim, self._observed(step.now)
        real, starts = step.masks.real, rollouts.starts
        latent, fresh = self._encoded(at_time(observed, dim, 0), None if real is None else real.select(dim, 0)), None
        later = starts.narrow(dim, 1, self.horizon - 1)
        if self.horizon > 1 and not (is_readable(later) and not later.any()):
            rest = slice(1, None)
            fresh = self._encoded(at_time(observed, dim, rest), None if real is None else at_time(real, dim, rest))
        size, steps = observed.batch_size[:dim] + observed.batch_size[dim + 1 :], []
        for t in range(self.horizon):
            if t and fresh is not None:
                latent = torch.where(starts.select(dim, t)[..., None], fresh.select(dim, t - 1), latent)
            data = TensorDict({self.latent_key: latent, self.world_model_action_key: action.select(dim, t)}, size)
            data = predict(self.world_model, data, None if real is None else real.select(dim, t), "step")
            steps.append((latent, data.get(self.next_latent_key), data.get(self.reward_logits_key)))
            latent = steps[-1][1]
        latents, predicted, logits = (torch.stack(column, dim) for column in zip(*steps, strict=True))
        return latents, predicted, logits

    def actor_loss_from_latents(
        self, latent_sequence: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, TensorDictBase]:
        """Return ``loss_actor``; and ``pi_entropy`` and ``pi_scaled_entropy`` for each latent, with ``pi_scale``.

        Args:
            latent_sequence: the ``actor_latents`` of ``model_loss``: ``[..., time, latent]``, or after ``set_group``
                ``[..., time, agents, latent]``.
            weights: its ``actor_weights``, if it has those.
        """
        return self.run_in_loss_modes(lambda: self._actor_loss(latent_sequence, weights))

    def _actor_loss(self, latent_sequence: Tensor, weights: Tensor | None) -> tuple[Tensor, TensorDictBase]:
        dim = self._time_of_latents + 1  # In a number for each latent.
        if latent_sequence.ndim < 1 - dim or not latent_sequence.numel():
            raise InputError(f"the latents have shape {list(latent_sequence.shape)}. Pass those of model_loss.")
        steps, size = self._steps_of(latent_sequence, weights), latent_sequence.shape[:dim]
        latents, live = steps.keep(latent_sequence.detach()), steps.live(latent_sequence[..., 0])
        with interaction(InteractionType.RANDOM):
            acted = predict(
                self.policy_prior, TensorDict({self.policy_latent_key: latents}, size), any_to(live, len(size))
            )
        inputs = self._q_inputs(latents, acted.get(self.policy_action_key), size)
        # Its own "detached" weights are cached, and go stale when it is converted.
        value = self._value(while_frozen(self.q_ensemble, lambda q, x: q.reduce(x, reduction="avg"), inputs))
        self.scale.update(value.select(dim, 0), steps.over(live.select(dim, 0), weighted=False))
        keys = self.policy_entropy_key, self.policy_scaled_entropy_key
        entropy, scaled = (widen(acted.get(key)).reshape(value.shape) for key in keys)
        time = torch.arange(value.shape[dim], device=value.device).view(-1, *[1] * (-1 - dim))
        objective = self.scale(value) + self.entropy_coef.to(value.dtype) * scaled
        said = {"pi_entropy": entropy, "pi_scaled_entropy": scaled}
        said = {name: steps.keep(x.detach()).unsqueeze(-1) for name, x in said.items()}
        loss = steps.reduce(-(self.rho**time).to(value.dtype) * objective)
        return loss, of_scalars({**said, "pi_scale": self.scale.value.to(value.dtype, copy=True)})

    @property
    def _time_of_latents(self) -> int:
        return -2 if self.batch_reader.keys.group is None else -3

    def _steps_of(self, latents: Tensor, weights: Tensor | None = None) -> Reducer:
        return self.batch_reader.steps(~latents.isposinf().all(-1), weights)

    def _observations(self) -> list[Key]:
        """Return the entries of the batch that are the encoder's inputs."""
        return [self.tensor_keys.observation, *reads(self.world_model.encoder)[1:]]

    def _observed(self, frame: Frame) -> TensorDictBase:
        if frame.step.input(self.tensor_keys.observation) is None:
            raise frame.step.missing(self.tensor_keys.observation, "observation")
        names = [self.world_model_observation_key, *reads(self.world_model.encoder)[1:]]
        return TensorDict(
            {name: frame[key] for name, key in zip(names, self._observations(), strict=True)}, frame.batch_size
        )

    def _encoded(self, observed: TensorDictBase, real: Tensor | None) -> Tensor:
        latent: Tensor = predict(self.world_model, observed, real, "encode").get(self.latent_key)
        return latent

    def _q_inputs(self, latent: Tensor, action: Tensor, size: torch.Size) -> TensorDictBase:
        return TensorDict(dict(zip(reads(self.q_ensemble), (latent, action), strict=True)), size)

    def _value(self, reduced: TensorDictBase) -> Tensor:
        return widen(reduced.get(self.q_ensemble.q_value_key)).squeeze(-1)

    def make_value_estimator(self, value_type: object = None, **hyperparams: object) -> NoReturn:
        """Refuse an estimator, which would have no effect."""
        raise NotImplementedError("TdMpc2Loss: its target always spans one transition. For gamma, assign discount.")

    def return_all_terms(self) -> None:
        """Turn on ``with_actor``."""
        self.with_actor = True

    def list_inputs(self) -> list[Key]:
        ahead = [join("next", key) for key in self._observations()]
        return [
            *self._observations(),
            self.tensor_keys.action,
            *ahead,
            *self.batch_reader.named_ahead("reward", "terminated"),
        ]

    def list_outputs(self) -> list[Key]:
        return [*_TERMS, *(("loss_actor", "pi_entropy", "pi_scaled_entropy", "pi_scale") if self.with_actor else ())]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if prefix + "scale.value" in state:  # TorchRL's name.
            state[prefix + "pi_scale"] = state.pop(prefix + "scale.value")
        super()._load_from_state_dict(state, prefix, *rest)
