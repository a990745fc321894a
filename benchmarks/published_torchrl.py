"""Runs ``examples/ppo.py`` as it is, with TorchRL's loss and estimator and a plain update loop.

python benchmarks/published_torchrl.py [the example's options]

``published.py`` calls it.
"""

from __future__ import annotations

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
import torchrl.objectives
from tensordict import TensorDictBase

import rlcore
import rlcore.objectives

SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "ppo.py"


class Loss(torchrl.objectives.ClipPPOLoss):
    def check(self, batch: TensorDictBase) -> None:
        """TorchRL has no such diagnosis, and spends no time on it."""


class PlainLearner:
    """What the example uses of ``rlcore.Learner``, with the same fused Adam. It is always eager."""

    def __init__(self, loss: Loss, lr: float, max_grad_norm: float, compile: bool) -> None:
        if compile:
            sys.exit("Error: compile is for rlcore's learner.")
        self.loss, self.max_grad_norm, self.parameters = loss, max_grad_norm, list(loss.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, lr, fused=True)

    def fit(self, batch: TensorDictBase, minibatch_size: int) -> TensorDictBase:
        for minibatch in batch[torch.randperm(len(batch))].split(minibatch_size):
            outputs = self.loss(minibatch)
            self.optimizer.zero_grad()
            (outputs["loss_objective"] + outputs["loss_critic"] + outputs["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
            self.optimizer.step()
        return outputs.detach()

    def save(self, path: Path, extra: Mapping[str, object]) -> None:
        torch.save({"loss": self.loss.state_dict(), "optimizer": self.optimizer.state_dict(), "extra": extra}, path)


if __name__ == "__main__":
    rlcore.objectives.ClipPPOLoss, rlcore.Learner = Loss, PlainLearner
    sys.path.insert(0, str(SCRIPT.parent))
    runpy.run_path(str(SCRIPT), run_name="__main__")
