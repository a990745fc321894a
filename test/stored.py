"""A checkpoint of every loss as a release wrote it, with the result of its next update.

``python test/stored.py FOLDER`` writes a set with the installed rlcore. A set that is committed never changes.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from cases import CASES
from peers import PopArtValueNorm
from tensordict import TensorDict

import rlcore
from rlcore import objectives, toy


def row(case, **options):
    return case.build(**options), case.batch()


def dreamer(kind):
    parts, batch = toy.dreamer(), toy.dreamer_batch()
    if kind == "Model":
        loss = objectives.DreamerModelLoss(parts.world_model, free_nats=0.01)
        loss.set_keys(pixels="observation", reco_pixels="reco_observation")
        return loss, batch
    if kind == "Actor":
        return objectives.DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=3), batch[0]
    return objectives.DreamerValueLoss(parts.critic), batch.set("lambda_target", torch.randn(2, 5, 1))


def combined():
    td3, batch = row(next(case for case in CASES if case.name == "TD3Loss"))
    return rlcore.CombinedLoss({"td3": td3, "bc": objectives.BCLoss(td3.actor_network)}, {"bc": 0.5}), batch


def makers():
    """Return, by file name, what builds a loss and a batch for it."""
    found, seen = {}, Counter()
    for case in CASES:
        seen[case.name] += 1
        found[f"{case.name}-{seen[case.name]}"] = partial(row, case)
    named = {case.name: case for case in CASES}
    return {
        **found,
        **{f"Dreamer{kind}Loss": partial(dreamer, kind) for kind in ("Model", "Actor", "Value")},
        "CombinedLoss": combined,
        "CQLLoss-lagrange": partial(row, named["CQLLoss"], with_lagrange=True),
        "MAPPOLoss-value_norm": lambda: row(named["MAPPOLoss"], value_norm=PopArtValueNorm()),
    }


def next_update(learner, batch):
    """Return an update's outputs, and every number of the state after it in the order of their names."""
    outputs = learner.step(batch).flatten_keys(".").to_dict()
    state = learner.loss.state_dict()
    return outputs, torch.cat([state[name].double().flatten() for name in sorted(state)])


def read_batch(extra):
    batch = TensorDict(extra["batch"], extra["batch_size"]).unflatten_keys(".")
    for group in ("agents", ("next", "agents")):
        if group in batch.keys(True):
            batch[group].batch_size = batch[group]["observation"].shape[:-1]
    return batch


def write(folder):
    for name, make in makers().items():
        torch.manual_seed(0)
        loss, batch = make()
        learner, path = rlcore.Learner(loss, lr=0.01), folder / f"{name}.pt"
        for _ in range(2):
            learner.step(batch.clone())
        learner.save(path)
        outputs, state = next_update(learner, batch.clone())
        learner.load(path)
        data = {"batch": batch.flatten_keys(".").clone().to_dict(), "batch_size": list(batch.batch_size)}
        learner.save(path, {**data, "outputs": outputs, "state": state})


if __name__ == "__main__":
    write(Path(sys.argv[1]))
