"""The compiled step checks itself, and whatever fails in it leaves the eager update."""

import subprocess
import sys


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
