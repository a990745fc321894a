"""QMIX with a GRU for each agent, on whole padded episodes and with TD(lambda) targets.

python examples/multiagent/recurrent_qmix.py [loss.burn_in=5 ...]
"""

import itertools
from dataclasses import dataclass, field

import team
import torch
from memory import add_memory
from team import Run, Team, launch, option, parts
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

from rlcore.objectives import QMixerLoss


@dataclass
class Loss(team.Bootstrapping):
    lmbda: float = option(0.3, 0, 1)
    burn_in: int = option(0, 0)


@dataclass
class Config(team.ExploringConfig):
    loss: Loss = field(default_factory=Loss)


def train(config: Config) -> None:
    task, width, steps = Team(config, continuous=False), config.model.width, config.env.max_steps
    add_memory(task.test_env, "agents", width)
    head = TensorDictModule(task.network(width, task.actions), [("agents", "features")], [("agents", "action_value")])
    policy, explorer = task.greedy(add_memory(task.env, "agents", width), head), task.epsilon_greedy()

    loss = QMixerLoss(policy, task.mixer("qmix"), reward_aggregation="mean")
    loss.set_group("agents")
    loss.make_value_estimator("tdlambda", gamma=config.loss.gamma, lmbda=config.loss.lmbda)
    loss.burn_in = config.loss.burn_in
    learner = task.learner_with_targets(loss)
    buffer = parts.replay(max(config.buffer.memory_size // steps, 1), max(task.minibatch // steps, 1), task.device)

    run = Run(config, learner, config.collector.n_iters)
    for _ in run.batches(itertools.count()):
        explorer.eps.fill_(task.exploration(run))
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = task.env.rollout(steps, TensorDictSequential(policy, explorer), break_when_any_done=False)
        done = batch["next", "done"].squeeze(-1).long()
        batch["collector", "mask"] = done.cumsum(-1) == done  # Each row is one episode, then padding.
        run.check(batch)
        buffer.extend(batch.select(*team.TRANSITION, ("agents", "memory"), "collector"))
        for _ in range(task.updates):
            metrics = learner.step(buffer.sample())
        task.finish_iteration(run, policy, batch, metrics)


if __name__ == "__main__":
    launch(Config, train)
