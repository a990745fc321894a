"""The compiled step checks itself, and whatever fails in it leaves the eager update."""

import subprocess
import sys
from types import SimpleNamespace

import torch

from rlcore import Learner, toy
from rlcore import objectives as O


def in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_torch_without_a_private_name_still_imports_and_trains():
    said = in_a_new_process(
        "import sys, torchrl.modules, torch\n"
        "forward = torchrl.modules.MLP.forward\n"
        "torchrl.modules.MLP.forward = lambda self, *x: 1 + forward(self, *x)\n"
        "import rlcore\n"
        "from rlcore import objectives, toy\n"
        "assert not [name for name in sys.modules if name.startswith('rlcore.training.compiled')]\n"
        "del torch._C._dynamo.guards.TensorGuards\n"
        "learner = rlcore.Learner(objectives.BCLoss(toy.gaussian_actor()), compile=True)\n"
        "[learner.step(toy.batch()) for _ in range(3)]\n"
        "assert learner.steps == 3"
    )
    assert "it updates eagerly, because" in said and "short cuts do not give" in said


def test_a_pass_that_is_taken_back_rewinds_the_devices_noise(monkeypatch):
    learner, device = Learner(O.BCLoss(toy.gaussian_actor())), torch.device("cuda", 1)
    states = {device: "before"}
    generators = SimpleNamespace(get_rng_state=states.get, set_rng_state=lambda x, where: states.update({where: x}))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: generators)
    monkeypatch.setattr(type(learner.loss.tensor_placement), "device", property(lambda _: device), raising=False)
    restore = learner._update.remember()
    states[device] = "after"
    restore()
    assert states[device] == "before"
