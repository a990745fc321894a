"""Regression of a one-step world model on real transitions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlcore.batch.errors import MissingEntryError, check_choice, show
from rlcore.batch.keys import BatchKeys, Key, is_under, join, parts
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Outputs
from rlcore.functional.shapes import InputError, expand, per_step, widen
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.failures import FAILURES
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.parts.predictions import (
    do_without_flags,
    keys_ahead,
    leading_dims,
    on_real_sequences,
    predict,
    sees_padding,
    with_known_next,
)

__all__ = ["WorldModelLoss"]

Part = Literal["reward", "done", "reconstruction", "latent"]
Call = tuple[TensorDictBase, TensorDictBase]  # What the model was given, and that with all that it wrote.
_HIDDEN = {"reward": ("reward",), "done": ("done", "terminated")}  # What a term's truth is, and the model must not see.
_COMPARED = {
    "reconstruction": ("reconstructed_observation", "observation"),
    "latent": ("predicted_latent", "target_latent"),
}


class WorldModelLoss(LossModule):
    """Fits a deterministic one-step model, such as torchrl's ``WorldModel``, by regression::

        loss_reward         = reward_weight d(predicted reward, reward)
        loss_done           = done_weight d(predicted done, done)
        loss_reconstruction = reconstruction_weight d(reconstructed_observation, observation)
        loss_latent         = latent_weight d(predicted_latent, target_latent)

    Each is a mean over steps and features. The model runs once, on a copy of the batch, and writes ``reward`` and
    ``done`` under "next". The stored ones that a term needs are moved to ``true_reward``, ``true_done`` and
    ``true_terminated`` there. The other four keys are whole paths, in the batch or among the model's outputs. A
    target that the model computes keeps its gradient, unless the model detaches it. ``set_keys(done="terminated")``
    learns terminations alone.

    A step with no true next observation, as at the cut of a compact batch, is left out of ``loss_latent``, and of
    ``loss_reconstruction`` if that is about the next observation.

    >>> from tensordict.nn import TensorDictModule
    >>> from torchrl.modules import MLP
    >>> from rlcore import toy
    >>> model = TensorDictModule(MLP(5, 1, num_cells=[8]), ["observation", "action"], [("next", "reward")])
    >>> list(WorldModelLoss(model)(toy.batch()).keys())
    ['loss_reward']

    Args:
        world_model: a module that takes a TensorDict and writes the predictions.
        losses: the terms, from "reward" (the default), "done", "reconstruction" and "latent".
        reward_loss: that term's ``d``: "l1", "l2" or "smooth_l1".
        done_loss: that term's ``d``: "l1", "l2" or "smooth_l1".
        reconstruction_loss: that term's ``d``: "l1", "l2" or "smooth_l1".
        latent_loss: that term's ``d``: "l1", "l2" or "smooth_l1".
        reward_weight: that term's weight.
        done_weight: that term's weight.
        reconstruction_weight: that term's weight.
        latent_weight: that term's weight.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        reward: Key = "reward"
        true_reward: Key = "true_reward"
        done: Key = "done"
        true_done: Key = "true_done"
        terminated: Key = "terminated"
        true_terminated: Key = "true_terminated"
        observation: Key = "observation"
        reconstructed_observation: Key = "reconstructed_observation"
        predicted_latent: Key = "predicted_latent"
        target_latent: Key = "target_latent"

    world_model: nn.Module
    reward_weight: Coefficient
    done_weight: Coefficient
    reconstruction_weight: Coefficient
    latent_weight: Coefficient

    def __init__(
        self,
        world_model: nn.Module,
        *,
        losses: Sequence[Part] | None = None,
        reward_loss: Distance = "l2",
        done_loss: Distance = "l2",
        reconstruction_loss: Distance = "l2",
        latent_loss: Distance = "l2",
        reward_weight: float = 1.0,
        done_weight: float = 1.0,
        reconstruction_weight: float = 1.0,
        latent_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.losses = ["reward"] if losses is None else [losses] if isinstance(losses, str) else list(losses)
        self._parts()
        self.reward_loss = checked_distance("reward_loss", reward_loss)
        self.done_loss = checked_distance("done_loss", done_loss)
        self.reconstruction_loss = checked_distance("reconstruction_loss", reconstruction_loss)
        self.latent_loss = checked_distance("latent_loss", latent_loss)
        if hasattr(world_model, "in_keys"):
            self.add_network("world_model", world_model, role="model")  # type: ignore[arg-type]
        else:  # It gets the whole batch, so it need not say what it reads.
            self.world_model = world_model
        self.add_coefficients(reward_weight=reward_weight, done_weight=done_weight)
        self.add_coefficients(reconstruction_weight=reconstruction_weight, latent_weight=latent_weight)

    def _parts(self) -> list[str]:
        for name in self.losses:
            check_choice("an entry of losses", name, get_args(Part))
        if not self.losses:
            raise InputError(f"losses is empty. Pass some of {get_args(Part)}.")
        return [name for name in get_args(Part) if name in self.losses]

    def compute(self, step: Transitions) -> Outputs:
        if "done" not in self.losses:
            do_without_flags(step)
        truths = {name: self._truth(step, name) for name in self._parts() if name in _HIDDEN}
        data, outputs = self._modelled(step), {}
        for name in self._parts():
            loss = (
                self._of_number(step, data, name, truths[name])
                if name in truths
                else self._of_features(step, data, name)
            )
            outputs[f"loss_{name}"] = getattr(self, f"{name}_weight").to(loss.dtype) * loss
        return outputs

    def _truth(self, step: Transitions, name: str) -> Tensor:
        if name == "reward":
            return step.reward
        # Either of the other flags implies "done", but not a flag that the user has put in its place.
        is_done = parts(step.key("done") or "done")[-1] == "done"
        return widen(step.flags.flagged) if is_done else widen(step.scalar("done", ahead=True) != 0)

    def _modelled(self, step: Transitions) -> Call:
        data, model, real = step.blanked(), self.world_model, step.masks.real
        for key in self._inputs():
            own = (keys_ahead([key]) or [key])[0]
            value = step.input(own, ahead=own != key)
            if value is not None and not any(is_under(one, own) for one in step.inputs.irregular):
                data.set(key, value)
        for role in [role for name in self.losses for role in _HIDDEN.get(name, ())]:
            true = step.key(f"true_{role}")
            for key in [key for key in step.keys.candidates(role) if join("next", key) in data.keys(True)]:
                is_teams = step.keys.group is not None and not is_under(key, step.keys.group)
                data.set(join("next", parts(true)[-1] if is_teams else true), data.pop(join("next", key)))
        try:
            if sees_padding(model, real) and not self._is_stepwise(step):
                return data, on_real_sequences(model, data.copy(), step)
            return data, data.copy().update(predict(model, data.copy(), real))  # type: ignore[arg-type]
        except FAILURES as error:
            for key in [key for key in self._declared("in_keys") if key not in data.keys(True)][:1]:
                raise step.missing(key) from error
            raise

    def _is_stepwise(self, step: Transitions) -> bool:
        """Say whether the real steps can be set side by side: where that joins no two sequences."""
        model = self.network_set.by_name.get("world_model")
        return model is not None and (step.ndim < 2 or model.behaviour(step.now).time == "none")

    def _declared(self, name: str) -> list[Key]:
        return list(getattr(self.world_model, name, ()))

    def _entry(self, step: Transitions, data: Call, role: str, is_target: bool = False) -> Tensor:
        """Return a prediction, or the target of one."""
        keys = [join("next", key) if role in _HIDDEN else key for key in step.keys.candidates(role)]
        for key in keys:
            before, value = (one.get(key, None) for one in data)
            writes = self._declared("out_keys")
            is_stored = before is not None and key not in writes if writes else value is before
            if isinstance(value, Tensor) and (is_target or not is_stored):
                return widen(step.entries.result(value) if is_stored else value)
        if is_target:
            raise step.missing(keys[0], role)
        written = [key for key, x in data[1].items(True, True) if x is not data[0].get(key, None)]
        raise MissingEntryError(
            f"world_model does not write {show((*keys, role)[0])}. It writes {show(written)}: "
            f"name the right one with set_keys({role}=...), or leave that term out of losses."
        )

    def _of_number(self, step: Transitions, data: Call, name: str, truth: Tensor) -> Tensor:
        predicted = step.layout.numbers(step.key(name), self._entry(step, data, name))
        if truth.ndim < predicted.ndim <= step.ndim + step.layout.agent_dims:
            truth = expand(truth, predicted.shape, f"the team's {name}")
        return step.reduce(self._distance(name, predicted, truth))

    def _of_features(self, step: Transitions, data: Call, name: str) -> Tensor:
        (role, target), is_latent = _COMPARED[name], name == "latent"
        pair = self._entry(step, data, role), self._entry(step, data, target, is_target=True)
        errors, key = self._distance(name, *[per_step(x, step.ndim) for x in pair]), step.key(target)
        ahead = keys_ahead(self._inputs() if is_latent else [one for one in self._inputs() if one == key])
        steps = with_known_next(step, step if is_latent else step.states, ahead)
        ndim = leading_dims(step, steps, key, errors)
        return steps.reduce(errors.flatten(ndim).mean(-1) if errors.ndim > ndim else errors)

    def _distance(self, name: str, predicted: Tensor, target: Tensor) -> Tensor:
        if predicted.shape != target.shape:
            raise InputError(
                f"in loss_{name}, the prediction has shape {list(predicted.shape)} and its target has shape "
                f"{list(target.shape)}. Make world_model give one number for each of the target's."
            )
        return distance_loss(predicted, target, getattr(self, f"{name}_loss"))

    def _inputs(self) -> list[Key]:
        """Return what the model reads, and the targets that it does not write."""
        targets = self.batch_reader.named(*[_COMPARED[name][1] for name in self.losses if name in _COMPARED])
        return self._declared("in_keys") + [key for key in targets if key not in self._declared("out_keys")]

    def list_inputs(self) -> list[Key]:
        return self._inputs() + self.batch_reader.named_ahead(*[name for name in self._parts() if name in _HIDDEN])

    def list_actions(self) -> list[Key]:
        return [key for key in self._declared("in_keys") if "action" in parts(key)]

    def list_outputs(self) -> list[Key]:
        return [f"loss_{name}" for name in self._parts()]
