"""SAC or TD3 on Pendulum.

python examples/sac_td3.py [algorithm=sac|td3 ...]
"""

from dataclasses import dataclass

from harness import Options, Run, episode_return, evaluate, launch, option, parts
from tensordict.nn import TensorDictSequential
from torchrl.modules import AdditiveGaussianModule

import rlcore
from rlcore.objectives import SACLoss, SoftUpdate, TD3Loss


@dataclass
class Config(Options):
    algorithm: str = option("sac", choices=("sac", "td3"))
    env: str = "Pendulum-v1"
    iterations: int = option(75, 1)
    frames_per_batch: int = option(200, 1)
    updates: int = option(200, 1)
    lr: float = option(1e-3, 0)


def train(config: Config) -> None:
    env, test_env = parts.gym_env(config.env, config.seed), parts.gym_env(config.env, config.seed + 1)
    critic = parts.action_critic(env, 64)
    if config.algorithm == "sac":
        actor = explorer = parts.squashed_gaussian_actor(env, 64)
        loss, actor_delay = SACLoss(actor, critic, loss_function="l2"), 1
    else:
        actor = parts.deterministic_actor(env, 64)
        explorer = TensorDictSequential(actor, AdditiveGaussianModule(env.action_spec, sigma_init=0.4, sigma_end=0.4))
        loss, actor_delay = TD3Loss(actor, critic, action_spec=env.action_spec, loss_function="l2"), 2
    loss.make_value_estimator(gamma=0.98)

    updater = SoftUpdate(loss, tau=0.01 * actor_delay)
    learner = rlcore.Learner(
        loss, lr=config.lr, target_updater=updater, actor_delay=actor_delay, compile=config.compile
    )
    buffer, run = parts.replay(100_000, 128), Run(config, learner, config.iterations)

    for batch in run.batches(parts.collect(env, explorer, config.frames_per_batch)):
        run.check(batch)
        buffer.extend(batch.select(*loss.in_keys))
        for _ in range(config.updates):
            metrics = learner.step(buffer.sample())
        score = evaluate(test_env, actor, 1000, episodes=10) if run.is_due(25) else None
        run.log(batch.numel(), metrics, episode_return(batch), eval_return=score)


if __name__ == "__main__":
    launch(Config, train)
