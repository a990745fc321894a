"""The examples that imitate a Minari dataset."""

import sys

import gymnasium
import minari
import numpy as np
import pytest
import torch
from examples.running import EXAMPLES, rows, run
from tensordict import TensorDict
from torchrl.data import Bounded

sys.path.append(str(EXAMPLES))

import decision_transformer as dt
import recordings
from harness import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author's name.


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Return a function that stores one episode of a task, under actions of zero, as a local dataset."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def stored(name, env):
        observations, actions = [env.reset(seed=0)[0]], np.stack([0 * env.action_space.sample()] * 3)
        after, *outcome, _ = zip(*map(env.step, actions), strict=True)
        columns = dict(zip(("rewards", "terminations", "truncations"), map(np.array, outcome), strict=True))
        episode = minari.data_collector.EpisodeBuffer(
            id=0, observations=np.stack([*observations, *after]), actions=actions, **columns
        )
        return minari.create_dataset_from_buffers(name, [episode], env=env)

    return stored


def test_gail_learns_the_same_whatever_the_task_pays(store, tmp_path):
    for name in ("plain", "flat"):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=3)
        store(f"{name}-v0", env if name == "plain" else gymnasium.wrappers.ClipReward(env, 5.0, 5.0))
    options = "-m dataset=plain-v0,flat-v0 envs=2 steps=6 iterations=2 epochs=1 eval_episodes=2 hydra.sweep.dir=out"
    run("gail", options, tmp_path, environment={"MINARI_DATASETS_PATH": str(tmp_path)})
    plain, flat = (rows(tmp_path / "out" / number)[-1] for number in "01")
    assert plain["train_return"] < 0 and flat["train_return"] == flat["eval_return"] == 3 * 5
    plain, flat = (torch.load(tmp_path / "out" / number / "checkpoint.pt")["loss"] for number in "01")
    torch.testing.assert_close(plain, flat, rtol=0, atol=0)


def test_discrete_actions_are_refused(store):
    with pytest.raises(UsageError, match="pole-v0, whose actions are Discrete"):
        recordings.copies(store("pole-v0", gymnasium.make("CartPole-v1")), 1, 0)


def episode(*rewards):
    count = len(rewards)
    steps = {"observation": torch.randn(count, 3), "action": torch.randn(count, 2)}
    return dt.with_returns(TensorDict({**steps, ("next", "reward"): torch.tensor(rewards)[:, None]}, [count]))


def test_a_window_ends_with_its_episode():
    batch = dt.windows(torch.cat([episode(1.0, 2.0, 4.0), episode(8.0), episode(16.0, 32.0)]), 100, context=3)
    found = {tuple(row["return_to_go"][row["collector", "mask"], 0].tolist()) for row in batch}
    assert found == {(7, 6, 4), (6, 4), (4,), (8,), (48, 32), (32,)}


@torch.no_grad()
def test_the_player_acts_as_the_transformer_predicts_in_training():
    steps, history = episode(1.0, 2.0, 3.0, 4.0, 5.0, 6.0), torch.zeros(1, 3, 1 + 1 + 3 + 2)
    transformer = dt.Transformer(steps, Bounded(-2.0, 2.0, (2,)), dt.Config(context=3))
    for t in range(6):
        action, history = dt.Player(transformer)(*[steps[key][t : t + 1] for key in dt.INPUTS], history)
        steps["action"][t] = action[0]
    # These windows hold each action and what followed it, which the player could not see.
    first, last = (transformer(*[part[key] for key in (*dt.INPUTS, "action")]) for part in (steps[:3], steps[3:]))
    torch.testing.assert_close(first, steps["action"][:3])
    torch.testing.assert_close(last[-1], steps["action"][-1])
