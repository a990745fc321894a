"""Dreamer's three losses."""

import torch
from row import Row

from rlcore import toy

FLOAT32 = "torchrl's prior casts its input to float32"


def parts(*names):
    return lambda: [getattr(made, name) for made in [toy.dreamer()] for name in names]


def imagined(size):
    return toy.dreamer_batch(size).set("lambda_target", torch.randn(*size, 1))


ROWS = [
    Row(
        "DreamerModelLoss",
        parts("world_model"),
        module="dreamer",
        data=toy.dreamer_batch,
        options={"free_nats": 0.01},
        keys={"pixels": "observation", "reco_pixels": "reco_observation"},
        inputs=(("next", "observation"), ("next", "reward")),
        steps=3,
        dtype=torch.float32,
        apart={
            "peer": "TorchRL takes pictures only; see test_dreamer.py",
            "host": "the model is recurrent",
            "half": FLOAT32,
        },
    ),
    Row(
        "DreamerActorLoss",
        parts("actor", "critic", "env"),
        module="dreamer",
        data=toy.dreamer_batch,
        options={"imagination_horizon": 2},
        inputs=("belief",),
        dtype=torch.float32,
        apart={
            "peer": "TorchRL takes flat batches only; see test_dreamer.py",
            "host": "it steps an environment",
            "half": FLOAT32,
        },
    ),
    Row(
        "DreamerValueLoss",
        parts("critic"),
        module="dreamer",
        data=imagined,
        variants=({"gamma": 0.5}, {"discount_loss": False, "value_loss": "l1"}),
        inputs=("belief", "lambda_target"),
    ),
]
