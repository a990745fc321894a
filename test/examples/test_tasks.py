"""The examples on a user's own task."""

import importlib
import re
import shutil
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from examples.relay import Relay
from examples.running import EXAMPLES, TEAM, rows, run
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from tensordict import TensorDict


@pytest.fixture
def games(monkeypatch):
    for folder in (EXAMPLES, EXAMPLES / "multiagent"):
        monkeypatch.syspath_prepend(folder)
    return importlib.import_module("games")


def in_one_batch(games, copies, groups):
    players, simulators = importlib.import_module("players"), importlib.import_module("simulators")
    roster, each = players.ZooGame.describe(copies[0], groups, False), iter(copies)
    made = simulators.InTurn(
        lambda *rest: players.ZooGame(next(each), *rest), roster, games.Rules(9, "own"), len(copies), 0
    )
    return importlib.import_module("parallel_games").ParallelGames(made, "cpu")


class Loose:
    """Its space leaves out the mask, and its agent stays listed after it has terminated at the first step."""

    agents = possible_agents = ["one"]

    def __init__(self, actions, mask):
        self.action_space, self.observation_space = lambda _: actions, lambda _: Discrete(2)
        self.seen = {"one": {"observation": 1, "action_mask": mask}}

    def reset(self, seed):
        return self.seen, {}

    def step(self, actions):
        return self.seen, {"one": 1.0}, {"one": True}, {"one": False}, {}


@pytest.mark.parametrize(
    ("actions", "mask", "legal"),
    [
        (Discrete(3), (0, 1, 1), [0, 1, 1]),
        (Discrete(3), None, [1, 1, 1]),
        (MultiDiscrete([2, 2]), np.array([0, 1, 1, 1]), [0, 0, 1, 1]),
        (MultiDiscrete([2, 3]), (np.array([1, 1]), np.array([0, 1, 0])), [0, 1, 0, 0, 1, 0]),
        (MultiDiscrete([2, 3]), [[0, 1], [1, 1, 0]], [0, 0, 0, 1, 1, 0]),
        (MultiDiscrete([2, 2]), (None, [0, 1]), [0, 1, 0, 1]),
        (Dict(attack=Discrete(2), move=Discrete(2)), {"move": [1, 0], "attack": [0, 1]}, [0, 0, 1, 0]),
        (Dict(attack=Discrete(2), move=Discrete(2)), {"move": [1, 0], "attack": None}, [1, 0, 1, 0]),
    ],
)
def test_a_loosely_written_game_is_read_rightly(games, actions, mask, legal):
    batch = in_one_batch(games, [Loose(actions, mask)], {"agents": ["one"]}).rollout(3)
    assert batch["agents", "action_mask"].flatten().tolist() == legal
    assert batch["agents", "observation"].flatten().tolist() == [0, 1] and batch["next", "terminated"].all()


def test_a_group_takes_no_name_that_the_batch_or_a_module_uses(games):
    names = games.grouped(dict.fromkeys(["collector_0", "train", "1st", "bank_0"], (Discrete(2), Discrete(2))))
    assert list(names) == ["group_collector", "group_train", "group_1st", "bank"]


def test_a_batch_of_games_says_who_is_present_and_why_an_episode_ended(games):
    env = in_one_batch(games, [Relay(4), Relay(3)], {"runner": ["runner_0", "runner_1"], "coach": ["coach"]})

    def best(step: TensorDict):
        step["runner", "action"] = step["runner", "observation"].argmax(-1)
        return step.set(("coach", "action"), torch.full((2, 1), 3))

    batch = env.rollout(5, best, break_when_any_done=False)
    now, ahead = batch[0], batch[0]["next"]
    assert now["runner", "mask"].T.tolist() == [[1, 1, 0, 0, 1], [0, 1, 1, 1, 0]]
    assert ahead["runner", "mask"].T.tolist() == [[1, 0, 0, 0, 1], [1, 1, 1, 1, 1]]
    assert ahead["runner", "terminated"][..., 0].T.tolist() == [[0, 1, 1, 1, 0], [0, 0, 0, 0, 0]]
    assert torch.equal(ahead["runner", "reward"][..., 0], now["runner", "mask"].float())
    assert batch["next", "truncated"][..., 0].tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 0, 0]]
    assert not batch["next", "terminated"].any() and (batch["next", "coach", "reward"] == 1).all()
    assert ahead["coach", "observation"][:, 0, 0].tolist() == pytest.approx([0.2, 0.4, 0.6, 0.8, 0.2])


@pytest.mark.parametrize("script", ["mappo_ippo", "iql", "qmix_vdn", "sac"])
def test_a_game_of_the_users_is_learnt_with_legal_actions_only(script, tmp_path):
    shutil.copy(Path(__file__).with_name("relay.py"), tmp_path)
    budget = "collector.frames_per_batch=200 collector.n_iters=6 train.minibatch_size=50 train.num_epochs=3"
    options = f"{TEAM} {budget} train.lr=0.01 env.scenario_name=relay hydra.run.dir=out"
    assert "No findings." in run(f"multiagent/{script}", options, tmp_path)
    printed = run("runs", "evaluate out", tmp_path)
    # The runners act in 2 and 3 of the 4 steps.
    assert "eval_return_coach=4.00" in printed and "eval_return_runner=2.50" in printed


def test_a_scenario_gets_its_arguments(tmp_path):
    run("multiagent/iql", f"{TEAM} env.scenario_name=transport env.scenario.n_packages=2 hydra.run.dir=.", tmp_path)
    seen = torch.load(tmp_path / "checkpoint.pt")["extra"]["buffer"]["entries"]["agents"]["observation"]
    assert seen.shape[1:] == (3, 4 + 2 * 7)  # Position and velocity, and seven numbers for each package.


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_offline_evaluates_in_the_datasets_own_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make("Pendulum-v1", max_episode_steps=3, g=1e9)
    env.reset(seed=0)
    steps = {"actions": torch.zeros(3, 1), "rewards": torch.arange(3.0), "observations": torch.zeros(4, 3)}
    flags = {"terminations": [False] * 3, "truncations": [False, False, True]}
    episode = minari.data_collector.EpisodeBuffer(id=0, **{name: x.numpy() for name, x in steps.items()}, **flags)
    minari.create_dataset_from_buffers("heavy/short-v0", [episode], env=env)
    options = "dataset=heavy/short-v0 iterations=1 updates=1 hydra.run.dir=out"
    printed = run("offline", options, tmp_path, environment={"MINARI_DATASETS_PATH": str(tmp_path)})
    # A step costs at most 16.3. With that gravity the speed is at its limit after one step, which costs 6.4.
    assert re.search("3 steps", printed) and -3 * 16.3 < rows(tmp_path / "out")[0]["eval_return"] < -2 * 6.4
