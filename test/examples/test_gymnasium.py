"""The examples for Gymnasium's tasks, and what they share."""

import sys

import gymnasium
import numpy as np
import pytest
import torch
from examples.running import EXAMPLES, rows, run
from gymnasium import spaces
from PIL import Image
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper

import rlcore

sys.path.append(str(EXAMPLES))

from harness import UsageError, parts
from harness.gym_tasks import Copies, GymTrial

PPO = "envs=2 steps=16 epochs=1 iterations=2 eval_episodes=2 eval_steps=5 hydra.run.dir=run"
OFF_POLICY = "frames_per_batch=20 updates=3 eval_episodes=2 eval_steps=5 hydra.run.dir=run"


class Count(gymnasium.Env):
    """Observes its step count, in one float64 array that it overwrites, and earns the sum of its action."""

    def __init__(self, ends_at=None, observations=None, actions=None):
        self.ends_at, self.count = ends_at, np.zeros(1)
        self.observation_space = observations or spaces.Box(0, 9, (1,), np.float64)
        self.action_space = actions or spaces.Box(1, 2, (2, 1))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return self.observe(), float(np.sum(action)), bool(self.count[0] == self.ends_at), False, {}

    def observe(self):
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return {"count": int(self.count[0]), "twice": 2 * self.count} if is_dict else self.count


gymnasium.register("Count-v0", Count, max_episode_steps=3, disable_env_checker=True)


def always(*action):
    chosen = torch.tensor(action).squeeze(0)
    return TensorDictModule(lambda x: chosen.expand(len(x), *chosen.shape), ["observation"], ["action"])


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


@pytest.mark.parametrize(
    ("ends_at", "flag", "other"), [(None, "truncated", "terminated"), (2, "terminated", "truncated")]
)
def test_an_episode_ends_on_its_own_last_observation(ends_at, flag, other):
    batches = Copies("Count-v0", 2, 0, {"ends_at": ends_at}).collect(always(1.0, 1.5), 4)
    batch, length = torch.cat([next(batches), next(batches)], 1), ends_at or 3
    counts = (torch.arange(8.0) % length).expand(2, 8).unsqueeze(-1)
    assert batch["observation"].dtype == torch.float32 and batch["observation"].equal(counts)
    assert batch["next", "observation"].equal(counts + 1) and batch["next", "episode_reward"].equal(2.5 * (counts + 1))
    assert batch["next", flag].equal(counts == length - 1) and batch["next", "done"].equal(counts == length - 1)
    assert not batch["next", other].any()


def test_the_task_gets_a_clipped_action_and_the_batch_the_drawn_one():
    batch = next(Copies("Count-v0", 1, 0).collect(always(-5.0, 5.0), 1))
    assert batch["action"].tolist() == [[[-5, 5]]] and batch["next", "reward"].item() == 1 + 2


def test_a_dict_is_flattened_and_indices_start_at_the_tasks_first():
    observations = spaces.Dict(count=spaces.Discrete(4), twice=spaces.Box(0, 9, (1,), np.float64))
    env = Copies("Count-v0", 1, 0, {"observations": observations, "actions": spaces.Discrete(3, start=-1)})
    batch = next(env.collect(always(0), 2))
    assert batch["next", "observation"].tolist() == [[[0, 1, 0, 0, 2], [0, 0, 1, 0, 4]]]
    assert batch["next", "reward"].flatten().tolist() == [-1, -1]


def test_copies_and_seeds_have_episodes_of_their_own():
    first, again, other = (Copies("CartPole-v1", 3, seed).reset()["observation"] for seed in (0, 0, 1))
    assert first.equal(again) and len(torch.cat([first, other]).unique(dim=0)) == 6


@pytest.mark.parametrize(("steps", "expected"), [(2, 5.0), (100, 7.5)])
def test_a_trial_counts_one_episode_of_each_copy(steps, expected):
    assert GymTrial(Copies("Count-v0", 2, 0), always(1.0, 1.5), steps).evaluate() == expected


def test_a_trial_runs_to_the_tasks_own_time_limit():
    assert GymTrial(Copies("Count-v0", 1, 0, {"max_episode_steps": 1002}), always(1.0, 1.0), None).evaluate() == 2004


def test_a_task_may_lie_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [one for one in sys.path if one])
    assert Copies("my_tasks:Count-v0", 1, 0).time_limit == 3


@pytest.mark.parametrize(
    ("name", "arguments", "pixels", "message"),
    [
        ("CartPol-v1", {}, False, "Did you mean: `CartPole`"),
        ("CartPole-v1", {"colour": 1}, False, "colour"),
        ("FrozenLake-v1", {"map_name": "9x9"}, False, "9x9"),
        ("CartPole-v1", {}, True, "Valid: images"),
        ("Count-v0", {"actions": spaces.MultiBinary(2)}, False, "actions are MultiBinary"),
        ("Count-v0", {"observations": spaces.Sequence(spaces.Discrete(2))}, False, "observes Sequence"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(name, arguments, pixels, message):
    with pytest.raises(UsageError, match=message):
        Copies(name, 1, 0, arguments, pixels)


@pytest.mark.parametrize("actions", [spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(1, 2, (2, 1))])
def test_a_squashed_actor_needs_a_bounded_vector(actions):
    with pytest.raises(UsageError, match="a vector with bounds"):
        parts.squashed_gaussian_actor(GymWrapper(Count(actions=actions)), 4)


def assert_ratios_of_one(folder):
    """Each iteration made one update, on its whole batch."""
    ratios = [row[name] for row in rows(folder) for name in ("mean_ratio", "max_ratio")]
    assert len(ratios) >= 4 and ratios == pytest.approx([1] * len(ratios), abs=1e-4)


def test_ppo_starts_each_batch_at_a_ratio_of_one(tmp_path):
    assert "No findings." in run("ppo", f"{PPO} env=Blackjack-v1 env_arguments.natural=true", tmp_path)
    assert_ratios_of_one(tmp_path / "run")


def test_ppo_learns_cartpole(tmp_path):
    run("ppo", "iterations=8 steps=64 epochs=5 final_lr=3e-3 lr=3e-3 eval_steps=200 hydra.run.dir=run", tmp_path)
    assert rows(tmp_path / "run")[-1]["eval_return"] > 100  # Random actions get 22.


def test_ppo_resumes_and_exports_its_statistics(tmp_path):
    run("ppo", f"{PPO} env=Pendulum-v1 lr=0.1", tmp_path)
    run("ppo", "resume=run iterations=3 hydra.run.dir=run", tmp_path)
    run("runs", "export run", tmp_path)
    assert_ratios_of_one(tmp_path / "run")
    saved = checkpoint(tmp_path / "run")
    own = {name.partition(".module.0.module.")[2]: x for name, x in saved["loss"].items() if name.startswith("actor")}
    assert own["0.moments"][0].tolist() == [96] * 3 and saved["extra"]["state"]["moments"][0] == 96

    observation = 3 * torch.randn(200, 3)
    x = ((observation - own["0.mean"]) / own["0.scale"]).clamp(-10, 10)
    for layer in (0, 2, 4):
        x = (x.tanh() if layer else x) @ own[f"1.{layer}.weight"].T + own[f"1.{layer}.bias"]
    actions, _ = rlcore.load_policy(tmp_path / "run" / "policy.pt2")({"observation": observation})
    assert x.abs().max() > 1
    torch.testing.assert_close(actions["action"], 2 * x.clamp(-1, 1), atol=1e-4, rtol=0)


def test_td3_learns_after_its_random_steps_and_exports_its_statistics(tmp_path):
    run("sac_td3", f"{OFF_POLICY} algorithm=td3 iterations=3 random_steps=40 normalize_observations=true", tmp_path)
    run("runs", "export run", tmp_path)
    saved = checkpoint(tmp_path / "run")
    assert saved["steps"] == 3 and ["loss_qvalue" in row for row in rows(tmp_path / "run")] == [False, False, True]

    seen = saved["extra"]["buffer"]["entries"]["observation"]
    assert seen[:, :2].norm(dim=-1).tolist() == pytest.approx([1] * 60)  # A cosine and a sine, as the task gave them.
    layers = [x for name, x in saved["loss"].items() if name.startswith("actor") and name.endswith(("weight", "bias"))]
    x = (seen - seen.mean(0)) / seen.std(0, correction=0)
    for index in (0, 2, 4):
        x = (x.relu() if index else x) @ layers[index].T + layers[index + 1]
    actions, _ = rlcore.load_policy(tmp_path / "run" / "policy.pt2")({"observation": seen})
    torch.testing.assert_close(actions["action"], 2 * x.tanh(), atol=1e-3, rtol=0)


def test_sac_runs_with_the_mujoco_settings(tmp_path):
    run("sac_td3", f"--config-name sac_mujoco env=Pendulum-v1 {OFF_POLICY} iterations=2 random_steps=20", tmp_path)
    assert rows(tmp_path / "run")[-1]["alpha"] == pytest.approx(0.2)


def test_a_pixel_agent_is_rendered(tmp_path):
    assert "No findings." in run("ppo_pixels", PPO, tmp_path)
    assert_ratios_of_one(tmp_path / "run")
    run("runs", "render run", tmp_path)
    film = Image.open(tmp_path / "run" / "policy.gif")
    assert film.size == (240, 240) and film.n_frames > 1


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("sac_td3", "random_steps=15000", "no update would follow"),
        ("sac_td3", "env=CartPole-v1", "needs continuous actions"),
        ("ppo", "envs=1000000000", "envs is 1000000000"),
    ],
)
def test_a_mistake_is_named(script, options, message, tmp_path):
    assert message in run(script, options, tmp_path, code=1)


def test_a_resumed_run_takes_a_new_seed_and_drops_another_tasks_steps(tmp_path):
    run("sac_td3", f"{OFF_POLICY} iterations=1", tmp_path)
    printed = run("sac_td3", "-m resume=run seed=0,1 env_arguments.g=2 hydra.sweep.dir=on", tmp_path)
    assert printed.count("with 0 rows in the replay buffer") == 2
    first, second = (checkpoint(tmp_path / "on" / seed)["random"]["torch"] for seed in "01")
    assert not first.equal(second)


SIGNS = """
import gymnasium

class Signs(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(int(action))
        return self.observation_space.sample(), float(action == -1), True, False, {}

gymnasium.register("Signs-v0", Signs)
"""


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("dqn", "iterations=1 frames_per_batch=100 updates=60 lr=0.01 hydra.run.dir=run"),
        ("ppo", f"{PPO} epochs=20 lr=0.01"),
    ],
)
def test_actions_that_do_not_count_from_zero(script, options, tmp_path):
    (tmp_path / "signs.py").write_text(SIGNS)
    run(script, f"{options} env=signs:Signs-v0", tmp_path)
    run("runs", "export run", tmp_path)
    actions, _ = rlcore.load_policy(tmp_path / "run/policy.pt2")({"observation": torch.zeros(4, 2)})
    assert actions["action"].tolist() == [-1] * 4
