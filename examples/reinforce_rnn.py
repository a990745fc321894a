"""REINFORCE with a GRU on the memory task; the policy is then exported, loaded and evaluated.

python examples/reinforce_rnn.py
"""

from dataclasses import dataclass

import torch
from harness import Options, Run, Trial, episode_return, launch, option, parts
from harness.tasks import Recall
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import (
    Compose,
    ExplorationType,
    InitTracker,
    RewardSum,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import GRUModule

import rlcore
from rlcore.objectives import ReinforceLoss


@dataclass
class Config(Options):
    iterations: int = option(120, 1)
    lr: float = option(1e-2, 0)


def score(path: str, count: int) -> float:
    """Play ``count`` episodes at once with the exported policy, which carries its state explicitly."""
    policy, env = rlcore.load_policy(path), Recall(count)
    data, state, total = env.reset(), policy.initial_state(count), 0.0
    for _ in range(9):
        actions, state = policy(data, state)
        data = env.step(data.update(actions))["next"]
        total += float(data.pop("reward").sum())  # Each episode is asked once.
    return total / count


def train(config: Config) -> None:
    memory = GRUModule(2, 32, in_key="observation", out_key="features")
    actor = parts.categorical_actor(memory, TensorDictModule(nn.Linear(32, 2), ["features"], ["logits"]))
    critic = TensorDictSequential(memory, TensorDictModule(nn.Linear(32, 1), ["features"], ["state_value"]))
    env = TransformedEnv(Recall(64), Compose(InitTracker(), RewardSum(), memory.make_tensordict_primer()))

    loss = ReinforceLoss(actor, critic).make_value_estimator("td1", gamma=1.0)
    learner = rlcore.Learner(loss, lr=config.lr, compile=config.compile)

    run = Run(config, learner, config.iterations, Trial(env, actor, steps=9))
    for _ in run:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = env.rollout(18, actor, break_when_any_done=False)
        run.check(batch)
        run.log(batch.numel(), learner.step(batch), episode_return(batch))

    path = str(run.folder / "policy.pt2")
    rlcore.export_policy(actor, env.reset(), path)
    for count in (1, 7, 64):
        print(f"Exported policy, batch size {count}: mean return {score(path, count):.2f}")


if __name__ == "__main__":
    launch(Config, train)
