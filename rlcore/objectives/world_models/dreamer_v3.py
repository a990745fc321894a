"""DreamerV3: its three losses, their sum on a batch of real sequences, and its maths (Hafner et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self, cast

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.keys import BatchKeys, Key, Setting, join, team_key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.protocol import Visit
from rlcore.core.terms import Outputs, without_data
from rlcore.functional.categorical import categorical_kl_balanced, categorical_kl_terms
from rlcore.functional.shapes import InputError, both
from rlcore.functional.two_hot import symexp, symlog, two_hot_cross_entropy, two_hot_decode, two_hot_encode
from rlcore.objectives.common import LossModule
from rlcore.objectives.value.registry import EstimatorChoice
from rlcore.objectives.world_models.dreamer_v3_actor import DreamerV3ActorLoss
from rlcore.objectives.world_models.dreamer_v3_model import DreamerV3ModelLoss
from rlcore.objectives.world_models.dreamer_v3_value import DreamerV3ValueLoss
from rlcore.objectives.world_models.imagination import LEFT_IN

__all__ = [
    "DreamerV3ActorLoss",
    "DreamerV3Loss",
    "DreamerV3ModelLoss",
    "DreamerV3ValueLoss",
    "categorical_kl_balanced",
    "categorical_kl_terms",
    "symexp",
    "symlog",
    "two_hot_cross_entropy",
    "two_hot_decode",
    "two_hot_encode",
]


class DreamerV3Loss(LossModule):
    """All of DreamerV3 (Hafner et al., 2023) on a batch of real sequences.

    The world model filters the batch, the actor imagines from each posterior state, and the critic learns the
    imagined returns. It also learns the returns of the real rewards, which bootstrap from the imagined ones, and
    that term trains the world model's states too::

        total = the three losses' terms + loss_replay_value
        loss_replay_value = replay_value_loss_weight replay_value    # of DreamerV3ValueLoss.replay_value_loss

    Reads what the model's loss reads, the flags, and ``is_init`` if the batch has it. Returns the outputs of the
    three losses, those two, and under ``replay_context`` the detached ``state`` and ``belief`` after each step.

    >>> from rlcore import Learner, toy
    >>> parts = toy.dreamer_v3()
    >>> model = DreamerV3ModelLoss(parts.world_model, lambda_continue=1.0, detach_output=False)
    >>> model.set_keys(pixels="observation", reco_pixels="reco_observation")
    >>> actor = DreamerV3ActorLoss(parts.actor, parts.critic, parts.env, continuation_model=parts.continuation)
    >>> value = DreamerV3ValueLoss(parts.critic, "two_hot", slow_critic_regularization=1.0)
    >>> Learner(DreamerV3Loss(model, actor, value)).step(toy.dreamer_batch())["replay_context"]["state"].shape
    torch.Size([2, 5, 4])

    Args:
        model_loss: the world model's loss. The replay term needs it to have ``detach_output=False``.
        actor_loss: the actor's loss.
        value_loss: the critic's loss.
        replay_value_loss_weight: the weight of the replay term. With 0 it is not computed.
        continuation_horizon: the replay term's discount is ``1 - 1 / continuation_horizon``.
        lmbda: the replay term's lambda.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        state: Key = "state"
        belief: Key = "belief"
        is_init: Key = team_key("is_init")
        replay_context: Key = team_key("replay_context")

    replay_value_loss_weight: Coefficient
    continuation_horizon: Coefficient

    def __init__(
        self,
        model_loss: DreamerV3ModelLoss,
        actor_loss: DreamerV3ActorLoss,
        value_loss: DreamerV3ValueLoss,
        *,
        replay_value_loss_weight: float = 0.3,
        continuation_horizon: float = 333.0,
        lmbda: float = 0.95,
    ) -> None:
        super().__init__()
        kinds = (DreamerV3ModelLoss, DreamerV3ActorLoss, DreamerV3ValueLoss)
        for given, kind in zip((model_loss, actor_loss, value_loss), kinds, strict=True):
            if not isinstance(given, kind):
                found = f"{type(given).__module__}.{type(given).__name__}"
                raise TypeError(f"DreamerV3Loss: got a {found}. Pass rlcore's {kind.__name__} in its place.")
        if replay_value_loss_weight < 0:
            raise InputError(f"replay_value_loss_weight is {replay_value_loss_weight}. Pass 0 or more.")
        if continuation_horizon < 1:
            raise InputError(f"continuation_horizon is {continuation_horizon}. Pass 1 or more.")
        self.model_loss = model_loss
        self.actor_loss = actor_loss
        self.value_loss = value_loss
        self._replays = bool(replay_value_loss_weight)
        self._check_that_states_keep_their_graph()
        self.add_coefficients(
            replay_value_loss_weight=replay_value_loss_weight, continuation_horizon=continuation_horizon, lmbda=lmbda
        )
        self.sync_networks()
        if not self._replays:
            self.refuse_changes("replay_value_loss_weight")
        self.refuse_changes("burn_in", advice="Give the first steps a loss_weight of 0.")
        settings = [name for loss in self._losses() for name in loss.coefficient_set.names]
        self.warn_of_assigning(*settings, advice="Assign it on model_loss, actor_loss or value_loss.")

    def _losses(self) -> Sequence[LossModule]:
        return self.model_loss, self.actor_loss, self.value_loss

    def _check_that_states_keep_their_graph(self) -> None:
        if self._replays and self.model_loss.detach_output:
            raise InputError(
                "the replay term trains the world model, and model_loss detaches its output. Build that with "
                "detach_output=False, or pass replay_value_loss_weight=0."
            )

    def compute(self, step: Transitions) -> Outputs:
        self._check_that_states_keep_their_graph()
        model, posterior = self.model_loss(step.batch)
        states = self._posterior_states(step.batch, posterior)
        actor, imagined = self.actor_loss(states)
        outputs = {name: loss.squeeze(0) for name, loss in without_data(model).items()}
        value = without_data(self.value_loss(self._with_named_mask(imagined)))
        # Unreduced, they have a row for each start.
        outputs |= without_data(actor) | {
            name: x.flatten(0, step.ndim - 1) if x.ndim else x for name, x in value.items()
        }
        replay = imagined["lambda_target"].new_zeros(())
        if self._replays:
            states.set(self.value_loss.tensor_keys.bootstrap, imagined["lambda_target"].select(step.ndim, 0))
            resets = step.find("is_init", required=False)[1]
            states.update({} if resets is None else {"is_init": resets})
            terms = self.value_loss.replay_value_loss(states, horizon=self.continuation_horizon, lmbda=self.lmbda)
            replay = cast(Tensor, terms["loss_replay_value"])
        outputs["loss_replay_value"] = self.replay_value_loss_weight.to(replay.dtype) * replay
        outputs["replay_value"] = replay.detach()
        context = {key: posterior.get(join("next", key)).detach() for key in self.batch_reader.named("state", "belief")}
        return outputs | {self.tensor_keys.replay_context: cast(Tensor, TensorDict(context, step.batch_size))}

    def _posterior_states(self, batch: TensorDictBase, posterior: TensorDictBase) -> TensorDictBase:
        """Return the batch, which has the masks and the real rewards, with the state after each step as its own."""
        states, modelled = batch.copy(), self.read_batch(posterior)
        for role in ("state", "belief"):
            states.set(getattr(self.actor_loss.tensor_keys, role), modelled.find(role, ahead=True)[1])
        return states

    def _with_named_mask(self, imagined: TensorDictBase) -> TensorDictBase:
        """Put the imagined steps' mask where the critic's loss looks for one."""
        key, real = self.value_loss.loss_mask_key, imagined.get(PADDING_MASK)
        if key is None or key == "auto":
            return imagined
        return imagined.set(key, both(real, imagined.get(LEFT_IN, real), "a mask"))

    def read_batch(self, batch: TensorDictBase) -> Transitions:
        """Return the batch with no mask: each loss reads its own."""
        return Transitions(batch, self.batch_reader.keys, self.batch_reader.keys)

    def set_keys(self, **keys: Setting) -> None:
        """Set this loss's keys. Those that every loss accepts, such as ``loss_weight``, reach the three too."""
        super().set_keys(**keys)
        for loss in self._losses():
            loss.set_keys(**{field.name: keys[field.name] for field in fields(BatchKeys) if field.name in keys})

    def set_group(self, group: Key) -> None:
        """Set the group of every loss."""
        super().set_group(group)
        for loss in self._losses():
            loss.set_group(group)

    def make_value_estimator(self, value_type: EstimatorChoice | None = None, **hyperparams: object) -> Self:
        """Replace the estimator of the actor's loss."""
        self.actor_loss.make_value_estimator(value_type, **hyperparams)
        return self

    def sync_networks(self) -> None:
        for loss in self._losses():
            loss.sync_networks()
        self.batch_reader.followers = [loss.batch_reader for loss in self._losses()]
        self.tensor_placement.follow_weights()

    def network_modules(self) -> list[TensorDictModuleBase]:
        return [module for loss in self._losses() for module in loss.network_modules()]

    def visit_losses(self, visit: Visit, batch: TensorDictBase) -> None:
        posterior = visit("model_loss", self.model_loss, batch)
        if posterior is not None:
            states = self.run_in_loss_modes(lambda: self._posterior_states(batch, posterior))
            imagined = visit("actor_loss", self.actor_loss, states)
            if imagined is not None:
                visit("value_loss", self.value_loss, self._with_named_mask(imagined))

    def list_inputs(self) -> list[Key]:
        flow = self.value_loss.batch_reader.named_ahead("reward", "done", "terminated")
        return [*self.model_loss.in_keys, self.tensor_keys.is_init, *flow]

    def list_outputs(self) -> list[Key]:
        own = ["loss_replay_value", "replay_value", self.tensor_keys.replay_context]
        return [*[key for loss in self._losses() for key in loss.out_keys], *own]
