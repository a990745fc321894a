import copy
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from cases import CASES
from torch.testing import assert_close

import rlcore
from rlcore import objectives, toy
from rlcore.core.network_set import target_networks

STORED = Path(__file__).parents[1] / "data"


def sac(**options):
    return rlcore.Learner(objectives.SACLoss(toy.gaussian_actor(), toy.action_critic(), **options))


def state(learner):
    return copy.deepcopy((learner.loss.state_dict(), learner.optimizer.state_dict()["state"], learner.steps))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_resumed_learner_repeats_the_updates_bit_for_bit(case, tmp_path):
    def make():
        loss = rlcore.CombinedLoss({"only": case.build()})
        updater = objectives.HardUpdate(loss, value_network_update_interval=3) if target_networks(loss) else None
        return rlcore.Learner(loss, lr=0.01, target_updater=updater)

    batches, first, second = [case.batch() for _ in range(4)], make(), make()
    first.loss.weights["only"] = 0.5
    for batch in batches[:2]:
        first.step(batch)
    first.save(tmp_path / "run.pt", {"frames": 7})
    for learner in (first, second):
        if learner is second:
            assert second.load(tmp_path / "run.pt") == {"frames": 7}
        for batch in batches[2:]:
            learner.step(batch)
    assert_close(state(second), state(first), rtol=0, atol=0)
    assert torch.load(tmp_path / "run.pt", weights_only=True)["version"] == 2


def spoil(path, how):
    content = path.read_bytes()
    if how == "truncated":
        path.write_bytes(content[: len(content) // 2])
    elif how == "damaged":
        weights = torch.load(path)["loss"]["qvalue_network.module.0.weight"].numpy().tobytes()
        path.write_bytes(content.replace(weights, bytes(len(weights))))
    elif how == "foreign":
        torch.save({"model": torch.ones(1)}, path)
    elif how == "pickle":
        torch.save(torch.nn.Linear(1, 1), path)
    elif how == "newer":
        torch.save({**torch.load(path), "version": 99}, path)
    elif how == "incomplete":
        torch.save({**torch.load(path), "random": {}}, path)
    elif how == "other size":
        sac(num_qvalue_nets=3).save(path)
    else:
        rlcore.Learner(objectives.BCLoss(toy.gaussian_actor())).save(path)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("truncated", "truncated"),
        ("damaged", "damaged"),
        ("foreign", "not an rlcore checkpoint"),
        ("pickle", "not an rlcore checkpoint"),
        ("newer", "Upgrade rlcore"),
        ("incomplete", "does not match"),
        ("other size", "qvalue_network_others.1"),
        ("other loss", "BCLoss"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(how, message, tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    sac().save(path), spoil(path, how), learner.step(toy.batch())
    before = state(learner), torch.get_rng_state()
    with pytest.raises(rlcore.CheckpointError, match=message):
        learner.load(path)
    assert_close((state(learner), torch.get_rng_state()), before, rtol=0, atol=0)


def save_until_the_disk_is_full(learner, path, killed):
    # The kernel ends a write at the size limit: by a fatal signal, or by the error that a full disk gives.
    signal.signal(signal.SIGXFSZ, (lambda *_: os.kill(os.getpid(), signal.SIGKILL)) if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(OSError, match="earlier file is unchanged"):
        learner.save(path)


@pytest.mark.parametrize("killed", [True, False])
def test_a_kill_or_a_full_disk_during_a_save_leaves_the_previous_file_whole(killed, tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    learner.save(path)
    before = path.read_bytes()
    learner.step(toy.batch())
    process = multiprocessing.get_context("fork").Process(
        target=save_until_the_disk_is_full, args=(learner, path, killed)
    )
    process.start(), process.join(60)
    assert process.exitcode == (-signal.SIGKILL if killed else 0)
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 1 + killed
    learner.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match="loaded safely"):
        sac().save(tmp_path / "run.pt", {"folder": tmp_path})


def test_format_1_still_opens():
    learner = sac()
    extra = learner.load(STORED / "checkpoint_v1.pt")
    batch = toy.batch().update({tuple(name.split(".")): value for name, value in extra["batch"].items()})
    torch.manual_seed(0)
    assert_close(learner.step(batch)["loss_qvalue"], extra["next_loss_qvalue"])
    assert learner.steps == 3
    sac().loss.load_state_dict(torch.load(STORED / "checkpoint_v1.pt")["loss"])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_save_keeps_the_files_permissions(mode, tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    learner.save(path), path.chmod(mode), learner.save(path)
    assert path.stat().st_mode & 0o777 == mode


def test_two_processes_save_to_one_path(tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    savers = [
        multiprocessing.get_context("fork").Process(target=lambda: [learner.save(path) for _ in range(40)])
        for _ in range(2)
    ]
    [one.start() for one in savers], [one.join(100) for one in savers]
    assert [one.exitcode for one in savers] == [0, 0] and list(tmp_path.iterdir()) == [path]
    assert learner.load(path) == {}


@pytest.mark.parametrize("source", ["new", "format 1"])
def test_a_record_that_is_marked_as_a_folder_is_refused(source, tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    learner.save(path)
    content = bytearray((path if source == "new" else STORED / "checkpoint_v1.pt").read_bytes())
    content[content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/3")) + 38] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(rlcore.CheckpointError, match="damaged"):
        learner.load(path)


def test_a_tensor_that_is_not_what_was_saved_is_refused(tmp_path):
    path, learner = tmp_path / "run.pt", sac()
    learner.save(path)
    stored = torch.load(path)
    stored["loss"]["log_alpha"] += 1
    torch.save(stored, path)
    with pytest.raises(rlcore.CheckpointError, match="log_alpha.* is not what was saved"):
        learner.load(path)
