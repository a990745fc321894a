"""Dreamer's three losses."""

import torch

from rlcore import toy
from rows import Row

FLOAT32 = "torchrl's prior casts its input to float32"


def parts(*names):
    return lambda: [getattr(made, name) for made in [toy.dreamer()] for name in names]


def imagined(size):
    return toy.dreamer_batch(size).set("lambda_target", torch.randn(*size, 1))


ROWS = [
    Row(
        "dreamer.DreamerModelLoss",
        parts("world_model"),
        toy.dreamer_batch,
        {"free_nats": 0.01},
        {"pixels": "observation", "reco_pixels": "reco_observation"},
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
        "dreamer.DreamerActorLoss",
        parts("actor", "critic", "env"),
        toy.dreamer_batch,
        {"imagination_horizon": 2},
        inputs=("belief",),
        dtype=torch.float32,
        apart={
            "peer": "TorchRL takes flat batches only; see test_dreamer.py",
            "host": "it steps an environment",
            "half": FLOAT32,
        },
    ),
    Row(
        "dreamer.DreamerValueLoss",
        parts("critic"),
        imagined,
        variants=({"gamma": 0.5}, {"discount_loss": False, "value_loss": "l1"}),
        inputs=("belief", "lambda_target"),
    ),
]
