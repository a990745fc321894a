import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import onnxruntime
import pytest
import torch
from peers import needs
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.data import Bounded, Composite

import rlcore
from rlcore import toy

ALONE = """
import json, sys, torch
for path in sys.argv[1:]:
    extra = {"rlcore.json": ""}
    step = torch.export.load(path, extra_files=extra).module()
    for episode in torch.load(path + ".expected"):
        size = len(next(iter(episode[0][0].values())))
        specs = json.loads(extra["rlcore.json"])["state"]
        state = {name: torch.zeros(size, *spec["shape"]) for name, spec in specs.items()}
        for inputs, expected in episode:
            actions, state = step(inputs, state)
            torch.testing.assert_close(actions, expected)
assert not {"rlcore", "tensordict", "torchrl"} & set(sys.modules)
"""


def recurrent(kind, **options):
    trunk = TensorDictSequential(
        kind(3, 5, in_key="observation", out_key="x", **options),
        TensorDictModule(nn.Sequential(nn.Linear(5, 4), NormalParamExtractor()), ["x"], ["loc", "scale"]),
    )
    return rl.ProbabilisticActor(
        trunk,
        ["loc", "scale"],
        distribution_class=rl.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 3.0},
    )


def team(shared):
    network = rl.MultiAgentMLP(3, 4, 2, centralized=not shared, share_params=shared, num_cells=[8])
    trunk = TensorDictModule(network, [("agents", "observation")], [("agents", "logits")])
    return rl.ProbabilisticActor(
        trunk,
        [("agents", "logits")],
        [("agents", "action")],
        distribution_class=torch.distributions.Categorical,
    )


POLICIES = {
    "mlp": toy.gaussian_actor,
    "greedy": toy.q_network,
    "delta": lambda: rl.ProbabilisticActor(
        TensorDictModule(nn.Linear(3, 2), ["observation"], ["param"]),
        ["param"],
        distribution_class=rl.TanhDelta,
        distribution_kwargs={"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 1.0])},
    ),
    "lstm": lambda: recurrent(rl.LSTMModule, num_layers=2),
    "gru": lambda: recurrent(rl.GRUModule),
    "shared team": lambda: team(True),
    "separate team": lambda: team(False),
}


@torch.no_grad()
def episode(policy, group, size):
    """Three steps of the original policy, as (inputs, actions) under their exported names."""
    carried, steps = TensorDict(batch_size=[size]), []
    observation, action = ((group, name) if group else name for name in ("observation", "action"))
    for t in range(3):
        data = (
            toy.batch(group, size=(size,))
            .select(observation)
            .update(carried)
            .set("is_init", torch.full((size, 1), t == 0))
        )
        out = policy(data)
        carried = out.get("next", carried)
        steps.append(tuple(dict(out.select(key).flatten_keys(".").items()) for key in (observation, action)))
    return steps


def test_each_kind_of_policy_runs_at_any_batch_size_with_rlcore_and_with_torch_alone(tmp_path):
    for name, make in POLICIES.items():
        policy, path, group = make(), tmp_path / f"{name}.pt2", "agents" if "team" in name else None
        rlcore.export_policy(policy, toy.batch(group)[0], path)
        loaded, episodes = rlcore.load_policy(path), [episode(policy, group, size) for size in (1, 7, 64)]
        for size, steps in zip((1, 7, 64), episodes, strict=True):
            state = loaded.initial_state(size)
            for inputs, expected in steps:
                actions, state = loaded(inputs, state)
                assert_close(actions, expected)
        torch.save(episodes, f"{path}.expected")
    subprocess.run([sys.executable, "-c", ALONE, *map(str, tmp_path.glob("*.pt2"))], check=True)


def test_mistakes(tmp_path):
    with pytest.raises(KeyError, match="observation"):
        rlcore.export_policy(toy.gaussian_actor(), toy.batch("agents"), tmp_path / "policy.pt2")
    torch.save({}, tmp_path / "other.pt2")
    with pytest.raises(rlcore.CheckpointError, match="not an exported policy"):
        rlcore.load_policy(tmp_path / "other.pt2")


def far_out(outputs=2):
    layer = nn.Linear(3, outputs)
    layer.weight.data *= 100
    return layer


def safe_normal(spec):
    trunk = TensorDictModule(nn.Sequential(far_out(4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return rl.ProbabilisticActor(trunk, ["loc", "scale"], spec=spec, safe=True, distribution_class=rl.IndependentNormal)


def hooked(spec):
    actor = rl.Actor(far_out(), spec=spec, safe=True)
    actor.register_forward_pre_hook(lambda *_: None)
    return actor


SAFE = {
    "actor": lambda spec: rl.Actor(far_out(), spec=spec, safe=True),
    "sampler": safe_normal,
    "in a sequence": lambda spec: rl.SafeSequential(
        rl.SafeModule(far_out(), ["observation"], ["action"], spec=Composite(action=spec), safe=True)
    ),
    "hooked": hooked,
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_policy_keeps_its_bounds_beyond_the_example(name, tmp_path):
    policy, example = SAFE[name](Bounded(torch.tensor([-1.0, -2.0]), torch.tensor([1.0, 0.5]))), toy.batch()
    rlcore.export_policy(policy, example.set("observation", example["observation"] * 0), tmp_path / "policy.pt2")
    batch = toy.batch(size=(64,))
    action = rlcore.load_policy(tmp_path / "policy.pt2")(batch)[0]["action"]
    assert (action.amin(0).tolist(), action.amax(0).tolist()) == ([-1, -2], [1, 0.5])
    with set_interaction_type(InteractionType.DETERMINISTIC):
        assert_close(action, policy(batch)["action"])


def rewritten(source, path, ending, content):
    """Copy an archive with one member changed, and with checksums that are right."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        assert any(name.endswith(ending) for name in old.namelist())
        for name in old.namelist():
            new.writestr(name, content if name.endswith(ending) else old.read(name))
    return path


@pytest.mark.parametrize(
    ("ending", "content"),
    [("model.json", "{}"), ("archive_version", "99"), ("rlcore.json", "[]"), ("rlcore.json", '{"version": 1}')],
)
def test_a_policy_that_this_torch_cannot_read(ending, content, tmp_path):
    path = rewritten(Path(__file__).parents[1] / "data/policy_v1.pt2", tmp_path / "policy.pt2", ending, content)
    with pytest.raises(rlcore.CheckpointError, match=r"policy\.pt2"):
        rlcore.load_policy(path)


@pytest.mark.parametrize(
    ("ending", "content"),
    [("data.pkl", b""), ("data.pkl", b"\x80\x02."), ("data.pkl", b"\x80\x02J"), ("byteorder", "?"), ("/version", "99")],
)
def test_a_checkpoint_that_this_torch_cannot_read(ending, content, tmp_path):
    learner = rlcore.Learner(rlcore.objectives.BCLoss(toy.gaussian_actor()))
    learner.save(tmp_path / "whole.pt")
    with pytest.raises(rlcore.CheckpointError, match=r"other\.pt"):
        learner.load(rewritten(tmp_path / "whole.pt", tmp_path / "other.pt", ending, content))


@needs("torch 2.13", "a file that it exported")
def test_format_1_still_opens():
    stored = Path(__file__).parents[1] / "data"
    policy = rlcore.load_policy(stored / "policy_v1.pt2")
    state = policy.initial_state(7)
    for inputs, expected in torch.load(stored / "policy_v1_episode.pt"):
        actions, state = policy(inputs, state)
        assert_close(actions, expected)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.last = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        self.last.copy_(x[0])
        return super().forward(x)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=needs("torch 2.13", "ONNX"))])
def test_none_of_the_example_is_in_the_file(suffix, tmp_path):
    batch, path = toy.batch(), tmp_path / f"policy.{suffix}"
    network = Remembering() if suffix == "pt2" else nn.Linear(3, 2)
    rlcore.export_policy(TensorDictModule(network, ["observation"], ["action"]), batch, path)
    assert not any(row.numpy().tobytes() in path.read_bytes() for row in batch["observation"])
    assert str(Path(rlcore.__file__).parent).encode() not in path.read_bytes()


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("record", ["sample_inputs/model.pt", "weights/weight_0", "constants/tensor_0"])
def test_a_foreign_pickle_is_refused_and_does_not_run(record, tmp_path):
    source, planted = Path(__file__).parents[1] / "data/policy_v1.pt2", io.BytesIO()
    torch.save((Planted(tmp_path / "ran"),), planted)
    path = rewritten(source, tmp_path / "first.pt2", record, planted.getvalue())
    kind = record.partition("/")[0]
    if kind != "sample_inputs":
        name = f"archive/data/{kind}/model_{kind}_config.json"
        config = zipfile.ZipFile(source).read(name).replace(b'"use_pickle": false', b'"use_pickle": true', 1)
        path = rewritten(path, tmp_path / "second.pt2", name, config)
    with pytest.raises(rlcore.CheckpointError, match="could run code"):
        rlcore.load_policy(path)
    assert not (tmp_path / "ran").exists()


def test_a_sequences_own_forward_is_exported(tmp_path):
    class Clamping(TensorDictSequential):
        def forward(self, batch):
            batch = super().forward(batch)
            return batch.set("action", batch["action"].clamp(-1, 1))

    policy, example = Clamping(TensorDictModule(far_out(), ["observation"], ["action"])), toy.batch()
    rlcore.export_policy(policy, example.set("observation", example["observation"] * 0), tmp_path / "policy.pt2")
    assert rlcore.load_policy(tmp_path / "policy.pt2")(toy.batch(size=(64,)))[0]["action"].abs().max() == 1


class TeamCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 5), nn.Linear(5, 4)

    def forward(self, x, memory):
        memory = self.cell(x.reshape(-1, 3), memory.reshape(-1, 5)).view(memory.shape)
        return self.head(memory), memory


def gru_team():
    names = [("agents", name) for name in ("observation", "memory", "action", "action_value", "best", "legal")]
    cell = TensorDictModule(TeamCell(), names[:2], [names[3], ("next", *names[1])])
    return TensorDictSequential(cell, rl.QValueModule("categorical", names[3], names[5], out_keys=names[2:5]))


def masked():
    trunk = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    return rl.ProbabilisticActor(trunk, {"logits": "logits", "mask": "legal"}, distribution_class=rl.MaskedCategorical)


def cnn():
    network = nn.Sequential(rl.ConvNet(2, num_cells=[3], kernel_sizes=3), nn.Linear(27, 4))
    return rl.QValueActor(network, in_keys=["pixels"], action_space="categorical")


def seen(size):
    def legal(*shape):
        return torch.rand(*shape, 4).argsort(-1) < 2

    agents = {"observation": torch.randn(size, 3, 3), "memory": torch.zeros(size, 3, 5), "legal": legal(size, 3)}
    entries = {"observation": torch.randn(size, 3), "pixels": torch.randn(size, 2, 5, 5), "legal": legal(size)}
    return TensorDict({**entries, "agents": agents, "is_init": torch.zeros(size, 1, dtype=torch.bool)}, [size])


@needs("torch 2.13", "ONNX")
@pytest.mark.parametrize("make", [toy.gaussian_actor, cnn, gru_team, masked, POLICIES["lstm"], POLICIES["gru"]])
def test_onnx_acts_as_the_policy_does_at_any_batch_size(make, tmp_path):
    policy = make()
    rlcore.export_policy(policy, seen(2), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    described = json.loads(session.get_modelmeta().custom_metadata_map["rlcore.json"])
    outputs = [one.name for one in session.get_outputs()]
    for size in (1, 9):
        state = {name: torch.zeros(size, *spec["shape"]).numpy() for name, spec in described["state"].items()}
        carried = TensorDict(batch_size=[size])
        for _ in range(3):
            batch = seen(size).update(carried)
            inputs = {name: batch[tuple(name.split("."))].numpy() for name in described["inputs"]}
            found = dict(zip(outputs, session.run(None, {**inputs, **state}), strict=True))
            with torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
                expected = policy(batch)
            for name, value in found.items():
                assert_close(torch.from_numpy(value), expected[tuple(name.split("."))])
            state, carried = {name: found[f"next.{name}"] for name in state}, expected.get("next", carried)
    assert outputs[0].endswith("action") and len(outputs) == 1 + len(state)
