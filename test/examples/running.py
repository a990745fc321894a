"""Runs an example's script in a process of its own."""

import contextlib
import csv
import gc
import multiprocessing
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
MAPPO = "multiagent/mappo_ippo"
TEAM = (
    "env.max_steps=10 collector.frames_per_batch=40 collector.n_iters=2 train.num_epochs=1 "
    "train.minibatch_size=20 eval.evaluation_episodes=2"
)
EPISODES = "collector.frames=200 eval.frames=100 eval.evaluation_episodes=3"
# Importing these takes most of a short run's time, so one server does it and forks.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        *("rlcore.objectives", "rlcore.functional.kernel", "torch._dynamo", "torchrl.collectors", "torchrl.envs"),
        *("torchrl.record.loggers", "hydra", "matplotlib.figure", "matplotlib.backends.backend_agg", "vmas"),
        *(
            "gymnasium",
            "pettingzoo",
            "minari",
            "networkx",
            "scipy.stats",
            "lbforaging",
            "torch._inductor.compile_fx",
            "torch.export.pt2_archive._package",
        ),
    ]
)


def _arguments(script, options):
    """A short run would spend most of its time compiling."""
    is_compiled = script in ("dqn", "mpo", "sac_td3", "offline") or "episodic" in script or "ppo_mujoco" in options
    return shlex.split(options) + ["compile=false"] * (
        is_compiled and "compile" not in options and "--cfg" not in options
    )


def _as_main(script, arguments, folder, log, environment):
    gc.freeze()  # A full collection would walk through all that the server imported, and copy its pages.
    os.chdir(folder)
    os.environ.pop("DISPLAY", None)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv, sys.path = [script, *arguments], [str(Path(script).parent), *filter(None, sys.path)]
    runpy.run_path(script, run_name="__main__")


def run(script, options, folder, code=0, environment=()):
    """Return what the script printed. It must end with this exit code."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        arguments = (str(EXAMPLES / f"{script}.py"), _arguments(script, options), folder, log.name, environment)
        process = SERVER.Process(target=_as_main, args=arguments)
        process.start()
        process.join(200)
        process.kill()
        printed = log.read()
    assert process.exitcode == code, printed[-3000:]
    return printed


@contextlib.contextmanager
def running(script, options, folder, launcher=(), prefix=(), environment=()):
    """Start a fresh interpreter, for what a fork would not show: launchers, signals and locales."""
    command = [*prefix, sys.executable, *launcher, str(EXAMPLES / f"{script}.py"), *_arguments(script, options)]
    inherited = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    process = subprocess.Popen(
        command,
        cwd=folder,
        env={**inherited, "GLOO_SOCKET_IFNAME": "lo", **dict(environment)},
        encoding="utf-8",
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.communicate(timeout=60)


def run_fresh(*arguments, **how):
    with running(*arguments, **how) as process:
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0, printed[-3000:]
    return printed


def rows(folder):
    with open(folder / "metrics.csv") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
