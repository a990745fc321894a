"""A round of a loss whose agents learn in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from rlcore.core.terms import Outputs
from rlcore.objectives.multiagent.happo import groups_of, take_turns
from rlcore.training.minibatches import means
from rlcore.training.update import Update


def _check(update: Update) -> None:
    if update.accumulate > 1 or update.actor_delay > 1:
        raise ValueError(
            f"Learner: accumulate is {update.accumulate} and actor_delay is {update.actor_delay}, which would carry "
            "over from one agent's turn into the next. Pass 1 for HAPPOLoss."
        )
    groups = [group for optimizer in update.trained.optimizers for group in optimizer.param_groups]
    decayed = {p for group in groups if group.get("weight_decay") or group.get("lambd") for p in group["params"]}
    actors = [loss.actor_network for loss in groups_of(update.loss).values()] if decayed else []
    if any(not decayed.isdisjoint(actor.parameters()) for actor in actors):
        raise ValueError(
            "Learner: weight_decay, or ASGD's lambd, would move the agents that wait. Give the actors none."
        )


def run_round(update: Update, train: Callable[[TensorDictBase], Outputs], batch: TensorDictBase) -> Outputs:
    """Train in each turn, with that turn's own optimiser state, and return the metrics' means."""
    _check(update)
    update.loss.sync_networks()
    update.trained.follow_the_loss()  # Within a turn, the other turns' states are out of its reach.
    history = []
    with contextlib.closing(take_turns(update.loss, batch)) as turns:

        def next_turn() -> tuple[str, TensorDictBase] | None:
            with update.precision():  # The networks run between the turns too.
                return next(turns, None)

        for name, data in iter(next_turn, None):
            with update.trained.in_turn(name):
                history.append(train(data))
    counts = [metrics.pop("minibatches") for metrics in history if "minibatches" in metrics]
    return {**means(history), **({"minibatches": torch.stack(counts).sum()} if counts else {})}
