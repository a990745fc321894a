"""MADDPG or independent DDPG on VMAS.

python examples/multiagent/maddpg_iddpg.py [model.centralised_critic=false ...]
"""

from dataclasses import dataclass, field

import team
from team import Run, Team, launch, parts
from tensordict.nn import TensorDictSequential
from torchrl.modules import AdditiveGaussianModule, TanhModule

import rlcore
from rlcore.objectives import DDPGLoss, SoftUpdate


@dataclass
class Config(team.ExploringConfig):
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)


def train(config: Config) -> None:
    task = Team(config, continuous=True)
    bounds = task.action_spec.space
    policy = TensorDictSequential(
        task.module(task.actions, "action"), TanhModule([team.ACTION], low=bounds.low, high=bounds.high)
    )
    explorer = AdditiveGaussianModule(task.env.full_action_spec_unbatched, action_key=team.ACTION, device=task.device)
    critic = task.module(1, "state_action_value", centralised=config.model.centralised_critic, with_action=True)

    loss = DDPGLoss(policy, critic, delay_actor=True)
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma)
    updater = SoftUpdate(loss, tau=config.loss.tau)
    learner = rlcore.Learner(loss, lr=config.train.lr, max_grad_norm=config.train.max_grad_norm, target_updater=updater)
    buffer = parts.replay(config.buffer.memory_size, task.minibatch, task.device)

    run = Run(config, learner, config.collector.n_iters)
    explorer.sigma.fill_(task.exploration(run))
    for batch in run.batches(parts.collect(task.env, TensorDictSequential(policy, explorer), task.frames)):
        run.check(batch)
        buffer.extend(batch.select(*team.TRANSITION).reshape(-1))
        for _ in range(task.updates):
            metrics = learner.step(buffer.sample())
        task.finish_iteration(run, policy, batch, metrics)
        explorer.sigma.fill_(task.exploration(run))


if __name__ == "__main__":
    launch(Config, train)
