"""MAPPO or IPPO on VMAS.

python examples/multiagent/mappo_ippo.py [model.centralised_critic=false env.scenario_name=balance ...]
torchrun --nproc-per-node 2 examples/multiagent/mappo_ippo.py

The options and their defaults are in mappo_ippo.yaml, and `--cfg job` prints them all.
"""

from dataclasses import dataclass, field

import team
from team import Run, Team, launch, option, parts

import rlcore
from rlcore.objectives import IPPOLoss, MAPPOLoss


@dataclass
class Loss:
    gamma: float = option(0.99, 0, 1)
    lmbda: float = option(0.9, 0, 1)
    entropy_eps: float = option(1e-3, 0)
    clip_epsilon: float = option(0.2, 0, 1)


@dataclass
class Config(team.Config):
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)
    loss: Loss = field(default_factory=Loss)


def train(config: Config) -> None:
    task = Team(config, continuous=True, launcher_ok=True)
    central = config.model.centralised_critic
    actor, critic = task.gaussian_actor(), task.module(1, "state_value", centralised=central)

    loss = (MAPPOLoss if central else IPPOLoss)(
        actor, critic, clip_epsilon=config.loss.clip_epsilon, entropy_coeff=config.loss.entropy_eps
    )
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma, lmbda=config.loss.lmbda)
    trained = rlcore.distribute(loss) if team.RANKS > 1 else loss
    learner = rlcore.Learner(
        trained, lr=config.train.lr, max_grad_norm=config.train.max_grad_norm, compile=config.compile
    )

    run = Run(config, learner, config.collector.n_iters)
    for batch in run.batches(parts.collect(task.env, actor, task.frames)):
        run.check(batch)
        loss.value_estimator(batch)  # Advantages need the steps in order, so they come before the shuffle.
        steps = batch.select("agents").reshape(-1)
        metrics = learner.fit(steps, epochs=config.train.num_epochs, minibatch_size=task.minibatch)
        task.finish_iteration(run, actor, batch, metrics)


if __name__ == "__main__":
    launch(Config, train)
