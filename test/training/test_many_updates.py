"""Several updates in one call give what single steps give."""

import copy

import pytest
import torch
from row import cast
from torch.optim.lr_scheduler import LambdaLR, LinearLR
from torch.testing import assert_close
from torchrl import data
from torchrl.envs import ExplorationType, set_exploration_type
from training.twins import traced  # noqa: F401

import rlcore
from rlcore import objectives, toy
from rlcore.training import replay
from rlcore.training.compiled.snapshot import Snapshot

pytestmark = pytest.mark.filterwarnings("error:.*compile=True")


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    if request.param:
        request.getfixturevalue("traced")
    return request.param


def td3():
    return objectives.TD3Loss(toy.deterministic_actor(), toy.action_critic(), bounds=(-1, 1)).double()


def steps(count=50):
    return cast(toy.batch(size=(count,)), torch.float64)


def filled(batch, kind=data.TensorDictReplayBuffer, **options):
    """Its own generator draws the same rows whenever the loss draws its noise."""
    buffer = kind(
        storage=data.LazyTensorStorage(100), batch_size=8, generator=torch.Generator().manual_seed(1), **options
    )
    buffer.extend(batch.clone())
    return buffer


def changing_the_loss(learner):
    """A schedule that also changes the loss, which a graph must notice between two minibatches."""

    def rate(step):
        learner.loss.loss_function = "l1" if step > 20 else "l2"
        return 1.0

    learner.schedulers = [LambdaLR(learner.optimizer, rate)]


OPTIONS = {
    "plain": {},
    "a scheduler": {"scheduler": lambda one: LinearLR(one, 1.0, 0.1, 30)},
    "a delayed actor": {"actor_delay": 3},
    "accumulation": {"accumulate": 2},
    "clipping": {"max_grad_norm": 0.1},
    "hard updates": lambda learner: setattr(
        learner, "target_updater", objectives.HardUpdate(learner.loss, value_network_update_interval=7)
    ),
    "a schedule that changes the loss": changing_the_loss,
}


def learners(loss, compile, options):
    """Return one for the call under test, and an eager one for single steps."""
    made = [
        rlcore.Learner(copy.deepcopy(loss), compile=one, **({} if callable(options) else options))
        for one in (compile, False)
    ]
    for learner in made if callable(options) else ():
        options(learner)
    return made


def assert_alike(first, second):
    assert first.steps == second.steps and first.lr == second.lr
    assert_close(first.loss.state_dict(), second.loss.state_dict(), rtol=1e-7, atol=1e-7)


@pytest.mark.filterwarnings("ignore:.*updater")
@pytest.mark.parametrize("options", OPTIONS)
def test_replay_is_a_loop_of_steps(options, compile):
    (ours, single), batch = learners(td3(), compile, OPTIONS[options]), steps()
    buffers = filled(batch), filled(batch)
    torch.manual_seed(0)
    means = ours.replay(buffers[0], 40)
    torch.manual_seed(0)
    history = [single.step(buffers[1].sample()) for _ in range(40)]
    assert_alike(ours, single)
    assert means["minibatches"] == 40
    assert_close(means["loss_qvalue"], torch.stack([one["loss_qvalue"] for one in history]).mean())
    assert not compile or ours._compiled.counts["compiled"] > 25


@pytest.mark.filterwarnings("ignore:.*updater")
@pytest.mark.parametrize("options", OPTIONS)
def test_fit_is_a_loop_of_steps_and_writes_their_priorities(options, compile):
    (ours, single), batch = learners(td3(), compile, OPTIONS[options]), steps(84)
    torch.manual_seed(0)
    ours.fit(batch, epochs=4, minibatch_size=8)
    torch.manual_seed(0)
    priorities = torch.zeros(84, dtype=torch.float64)
    for _ in range(4):
        for rows in torch.randperm(84).split(8):
            single.step(minibatch := batch[rows])
            priorities[rows] = minibatch["td_error"].flatten()
    assert_alike(ours, single)
    assert_close(batch["td_error"].flatten(), priorities)


def test_max_kl_stops_after_the_same_update(compile):
    actor = toy.gaussian_actor().double()
    loss = objectives.ClipPPOLoss(actor, toy.state_critic()).double()
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = loss.value_estimator(actor(steps(320)))
    found = []
    for learner in learners(loss, compile, {"lr": 3e-3}):
        torch.manual_seed(0)
        found.append(int(learner.fit(batch.clone(), epochs=20, minibatch_size=32, max_kl=0.05)["minibatches"]))
    assert 6 < found[0] == found[1] < 200


@pytest.mark.parametrize("skip", [False, True])
def test_one_bad_gradient_among_many(skip, compile):
    (ours, single), batch = learners(td3(), compile, {"skip_non_finite": skip}), steps(96)
    torch.manual_seed(0)
    order = torch.randperm(96)
    batch["next", "reward"][order[70]] = torch.nan

    def one_by_one():
        for rows in torch.randperm(96).split(8):
            single.step(batch[rows])

    for call in (lambda: ours.fit(batch.clone(), minibatch_size=8), one_by_one):
        torch.manual_seed(0)
        call() if skip else pytest.raises(rlcore.NonFiniteGradientError, call)
    assert_alike(ours, single)
    assert ours.steps == (12 if skip else 8)


@pytest.mark.usefixtures("traced")
def test_the_loss_is_looked_at_once_an_epoch(monkeypatch):
    learner, batch, looks, look = rlcore.Learner(td3(), compile=True), steps(80), [], Snapshot.is_current
    learner.fit(batch.clone(), minibatch_size=8)
    monkeypatch.setattr(Snapshot, "is_current", lambda self: looks.append(1) or look(self))
    learner.fit(batch.clone(), epochs=2, minibatch_size=8)
    assert len(looks) == 2


class Greedy(data.RandomSampler):
    """Draws the rows with the highest priorities, so each sample depends on the update before it."""

    def __init__(self):
        super().__init__()
        self.priorities = torch.arange(50.0, dtype=torch.float64) + 100

    def sample(self, storage, batch_size):
        return self.priorities.topk(batch_size).indices, {}


class Prioritised(data.TensorDictReplayBuffer):
    def update_tensordict_priority(self, sample):
        self.sampler.priorities[sample["index"]] = sample[self.priority_key].flatten()


def test_each_update_writes_its_priorities_before_the_next_sample(compile, monkeypatch):
    monkeypatch.setattr(replay, "PrioritizedSampler", Greedy)  # torchrl's own needs an extension that may not load.
    (ours, single), batch = learners(td3(), compile, {}), steps()
    first, second = (filled(batch, Prioritised, sampler=Greedy()) for _ in range(2))
    torch.manual_seed(0)
    ours.replay(first, 12)
    torch.manual_seed(0)
    for _ in range(12):
        single.step(sample := second.sample())
        second.update_tensordict_priority(sample)
    assert_alike(ours, single)
    assert_close(first.sampler.priorities, second.sampler.priorities)
    with pytest.raises(KeyError, match="'surprise'|\"surprise\""):
        ours.replay(filled(batch, Prioritised, sampler=Greedy(), priority_key="surprise"), 1)


BUFFERS = {
    "a transform": {
        "transform": lambda batch: batch.set(
            ("next", "reward"), batch["next", "reward"] - batch["next", "reward"].mean()
        )
    },
    "a collate_fn": {"kind": data.ReplayBuffer, "collate_fn": lambda batch: batch[:5]},
    "no index": {"kind": data.ReplayBuffer},
}


@pytest.mark.parametrize("options", BUFFERS)
def test_a_buffers_own_work_is_done_for_each_sample(options):
    (ours, single), batch = learners(td3(), False, {}), steps()
    first, second = (filled(batch, **BUFFERS[options]) for _ in range(2))
    torch.manual_seed(0)
    ours.replay(first, 5)
    torch.manual_seed(0)
    for _ in range(5):
        single.step(second.sample())
    assert_alike(ours, single)


def test_a_multi_step_estimator_still_refuses_a_shuffled_sample():
    learner = rlcore.Learner(td3().make_value_estimator("tdlambda"))
    with pytest.raises(ValueError, match="shuffled"):
        learner.replay(filled(steps()), 3)


@pytest.mark.parametrize(
    ("buffer", "updates", "message"),
    [
        (lambda: [steps()], 1, "torchrl's replay buffers"),
        (lambda: filled(steps()), 0, "updates is 0"),
        (lambda: data.ReplayBuffer(storage=data.LazyTensorStorage(9)), 1, "batch_size is None"),
        (lambda: data.ReplayBuffer(storage=data.LazyTensorStorage(9), batch_size=2), 1, "empty"),
        (lambda: filled(torch.ones(9, 2), data.ReplayBuffer), 1, "gave a Tensor"),
    ],
)
def test_bad_arguments(buffer, updates, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rlcore.Learner(td3()).replay(buffer(), updates)
