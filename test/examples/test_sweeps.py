"""A paper's protocol: sweeps that go on after a kill, their reports, the best checkpoint, and W&B."""

import json
import os
import shutil
import signal
import struct
import sys

import numpy as np
import pytest
import torch
from examples.running import EPISODES, EXAMPLES, rows, run, running, wait_for
from wandb.proto.wandb_internal_pb2 import Record

sys.path.append(str(EXAMPLES))

from harness import curves, stored

TASK = f"env.scenario_name=examples.squad:Squad-v0 {EPISODES} model.recurrent=false compile=false"
SWEEP = f"sweep out --algorithms mappo --seeds 0 1 {TASK} collector.frames=3000 eval.frames=1000"
TESTS = {"PYTHONPATH": str(EXAMPLES.parent / "test")}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The sweep is killed during its second run. Returns its folder, that run's rows then, and what the rerun said."""
    folder = tmp_path_factory.mktemp("sweep")
    second = folder / "out/mappo/seed_1"
    with running("runs", SWEEP, folder, environment=TESTS) as process:
        wait_for((second / "checkpoint.pt").exists, process)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    before = stored.extra_of(second / "checkpoint.pt")["rows"]
    shutil.copytree(folder / "out", folder / "killed")
    return folder, before, run("runs", SWEEP, folder, environment=TESTS)


def test_the_same_command_finishes_what_a_kill_left(swept):
    folder, before, printed = swept
    after = rows(folder / "out/mappo/seed_1")
    assert "1 of 2 runs are done" in printed and before[-1]["frames"] < 3000 <= after[-1]["frames"]
    assert after[: len(before)] == before and "| mappo (2 runs) |" in printed
    assert "2 of 2 runs are done" in run("runs", SWEEP, folder) and not list(folder.rglob("earlier"))


def test_other_options_are_refused_in_the_same_folder(swept):
    assert "differ in: train.lr=0.1" in run("runs", f"{SWEEP} train.lr=0.1", swept[0], code=1)
    assert "Did you mean mappo?" in run("runs", "sweep new --algorithms mapo", swept[0], code=1)


def test_a_killed_run_is_named_and_left_out(swept):
    printed = run("runs", "table killed --metric eval_return", swept[0])
    last = rows(swept[0] / "killed/mappo/seed_0")[-1]
    assert "Left out" in printed and f"{last['frames']:,.0f}" in printed
    assert f"(1 run) | {last['eval_return']:.2f} " in printed


def test_marl_evals_json_has_each_episode(swept):
    content = json.loads((swept[0] / "out/marl_eval.json").read_text())
    runs = content["tasks"]["examples.squad:Squad-v0"]["mappo"]
    assert list(runs) == ["run_1", "run_2"] and list(runs["run_2"]) == [
        "step_1",
        "step_2",
        "step_3",
        "absolute_metrics",
    ]
    for row, step in zip(rows(swept[0] / "out/mappo/seed_1"), runs["run_2"].values(), strict=False):
        assert step["step_count"] == row["frames"] and len(step["return"]) == len(step["win_rate"]) == 3
        assert np.mean(step["return"]) == pytest.approx(row["eval_return"])
    assert len(runs["run_2"]["absolute_metrics"]["return"]) == 30


def test_the_best_checkpoint_is_kept_and_follows_a_resume(swept, tmp_path):
    first = swept[0] / "out/mappo/seed_0"
    best = max(rows(first), key=lambda row: (row["eval_return"], row["frames"]))
    assert stored.extra_of(first / "best.pt")["frames"] == best["frames"]
    last = torch.load(first / "checkpoint.pt")
    assert last["extra"]["frames"] == rows(first)[-1]["frames"] and last["extra"]["finished"]
    run("multiagent/episodic_ppo", f"resume={first} collector.frames=3100 eval.frames=0 hydra.run.dir=.", tmp_path)
    assert (tmp_path / "best.pt").read_bytes() == (first / "best.pt").read_bytes()


def test_a_run_stops_once_it_holds_a_return(tmp_path):
    run("multiagent/episodic_ppo", f"{TASK} collector.frames=9999 eval.stop_at=0.1 hydra.run.dir=.", tmp_path)
    assert len(rows(tmp_path)) == 2


def test_two_processes_cannot_train_in_one_folder(tmp_path):
    held = stored.lock(tmp_path)
    assert "Another process" in run("ppo_lstm", "iterations=1 hydra.run.dir=.", tmp_path, code=1)
    held.release()


def test_runs_are_compared_at_equal_frames_by_their_middle_half():
    runs = [[{"frames": x, "score": slope * x} for x in (0, 10 + slope, 20 + slope)] for slope in (0, 1, 3, 100)]
    places, scores = curves.aligned(runs, "score", "frames")
    middle, low, high = curves.summary(scores)
    assert places.tolist() == [0, 10, 20] and middle.tolist() == [0, 20, 40] and low[2] < 40 < high[2] <= 2000


def records_of(path):
    """Read W&B's log: after 7 bytes, blocks of 32 kB that hold pieces, each with 7 bytes of check, length and kind."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, place + 4)
        pieces += data[place + 7 : place + 7 + length]
        place += 7 + length
        place += (left := -place % 32768) * (left < 7)
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


def test_each_seed_is_a_wandb_run_of_its_own(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    options = f"{TASK} logger.backend=wandb hydra.sweep.dir=sweep -m seed=0,1"
    run("multiagent/episodic_ppo", options, tmp_path, environment=offline)
    names = set()
    for folder in (tmp_path / "sweep/0", tmp_path / "sweep/1"):
        (path,) = folder.glob("wandb/offline-*/*.wandb")
        records = list(records_of(path))
        names |= {record.run.run_id for record in records if record.HasField("run")}
        items = [item for record in records for item in record.history.item]
        logged = [float(item.value_json) for item in items if "eval_return" in (item.key, *item.nested_key)]
        assert logged == [row["eval_return"] for row in rows(folder)]
    assert len(names) == 2
