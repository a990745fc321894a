"""QMIX with a GRU for each agent, on whole padded episodes and with TD(lambda) targets.

python examples/multiagent/recurrent_qmix.py [loss.burn_in=5 ...]
"""

from dataclasses import dataclass, field

import team
import torch
from memory import add_memory
from team import Group, Run, Task, launch, option
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MultiAgentMLP, QMixer

import rlcore
from rlcore.objectives import QMixerLoss, SoftUpdate


@dataclass
class Loss(team.Bootstrapping):
    lmbda: float = option(low=0, high=1)
    burn_in: int = option(low=0)


@dataclass
class Model(team.Model):
    shared_memory: bool = option(False, earlier=True)  # One GRU for all, also without shared_parameters.


@dataclass
class Config(team.ExploringConfig):
    model: Model = field(default_factory=Model)
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, task: Task, group: Group) -> QMixerLoss:
    is_shared = config.model.shared_parameters or config.model.shared_memory
    add_memory(task.test_env, group.name, config.model.width)
    head = MultiAgentMLP(
        config.model.width,
        group.actions,
        group.agents,
        centralized=False,
        share_params=config.model.shared_parameters,
        num_cells=[config.model.width] * 2,
        device=config.train.device,
    )
    memory = add_memory(task.env, group.name, config.model.width, is_shared, group.observation)
    mixer = QMixer(group.state_shape, 32, group.agents, config.train.device)

    loss = QMixerLoss(
        group.greedy_policy(memory, group.module(head, "action_value", reads=("features",))),
        TensorDictModule(mixer, [(group.name, "chosen_action_value"), group.state], ["chosen_action_value"]),
        reward_aggregation="mean",
    )
    loss.set_group(group.name)
    loss.burn_in = config.loss.burn_in
    return loss.make_value_estimator("tdlambda", gamma=config.loss.gamma, lmbda=config.loss.lmbda)


def train(config: Config) -> None:
    task = Task(config, continuous=False)
    steps = task.steps
    if config.loss.burn_in >= steps:
        raise team.UsageError(f"loss.burn_in is {config.loss.burn_in}. Valid: below env.max_steps, {steps}.")
    losses = {group.name: make_loss(config, task, group) for group in task.groups}
    policies, loss = [one.local_value_network for one in losses.values()], team.together(losses)
    explorers = [group.epsilon_greedy() for group in task.groups]
    learner = rlcore.Learner(
        loss,
        lr=config.train.lr,
        max_grad_norm=config.train.max_grad_norm,
        target_updater=SoftUpdate(loss, tau=config.loss.tau),
        compile=config.compile,
    )

    buffer, behaviour = task.replay(steps), TensorDictSequential(*task.standardizers, *policies, *explorers)
    run = Run(config, learner, task.goal, task.trial(*policies), buffer)
    for _ in run:
        for explorer in explorers:
            explorer.eps.fill_(config.exploration.after(run.frames))
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = task.env.rollout(steps, behaviour, break_when_any_done=False)
        episodes, done = task.transitions(task.standardized(batch)), batch["next", "done"].squeeze(-1).long()
        episodes["collector", "mask"] = is_kept = done.cumsum(-1) == done  # Each row is one episode, then padding.
        run.check(episodes)
        buffer.extend(episodes)
        metrics = learner.replay(buffer, task.updates)
        task.observe(batch)
        run.log(int(is_kept.sum()), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
