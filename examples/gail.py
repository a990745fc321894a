"""GAIL (Ho and Ermon, 2016): PPO whose only reward is to be mistaken for the expert by a discriminator.

python examples/gail.py [dataset=<id of a local Minari dataset> ...]

With no dataset it records one into the run folder: Pendulum, under a scripted expert.
"""

from dataclasses import dataclass

import recordings
import torch
from harness import Options, Run, episode_return, launch, option, parts
from harness.gym_tasks import GymTrial
from ppo import networks
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import ClipPPOLoss, CombinedLoss, GAILLoss


@dataclass
class Config(Options):
    dataset: str | None = None
    episodes: int = option(20, 1, 10_000)  # to record, where there is no dataset
    envs: int = option(16, 1, 1024)
    # Of each environment in an iteration. With less than an episode, the discriminator sees one phase of it at a time.
    steps: int = option(200, 1, 10_000)
    iterations: int = option(80, 1, 10**7)
    width: int = option(64, 1, 4096)
    epochs: int = option(5, 1, 1000)
    minibatch_size: int = option(256, 1, 10**6)
    lr: float = option(1e-3, 0)
    gamma: float = option(0.98, 0, 1)
    gp_lambda: float = option(0.0, 0)  # the weight of a penalty on the discriminator's gradient
    eval_interval: int = option(10, 0)
    eval_episodes: int = option(100, 1, 1024)


class Discriminator(nn.Module):
    """Gives the probability that a step is the expert's."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.logit = parts.mlp(inputs, 1, width)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.logit(torch.cat([observation, action], -1)).sigmoid()


def train(config: Config) -> None:
    dataset, episodes = recordings.load(config.dataset, config.episodes, config.seed, expert=True)
    expert = torch.cat(episodes).select("observation", "action")
    env = recordings.copies(dataset, config.envs, config.seed)
    test_env = recordings.copies(dataset, config.eval_episodes, config.seed + 1000)
    bounds = env.action_spec_unbatched.space

    observations = Standardizer(expert["observation"].shape[-1])
    observations.update(expert["observation"])
    actor, policy, critic = networks(env, observations, config.width)
    discriminator = Discriminator(sum(x.shape[-1] for x in expert.values()), config.width)

    ppo = ClipPPOLoss(actor, critic, entropy_coeff=0.0, critic_coeff=0.25, normalize_advantage=True)
    ppo.make_value_estimator(gamma=config.gamma, lmbda=0.9)
    gail = GAILLoss(
        TensorDictModule(discriminator, ["expert_observation", "expert_action"], ["d_logits"]),
        use_grad_penalty=config.gp_lambda > 0,
        gp_lambda=config.gp_lambda,
    )
    gail.set_keys(
        expert_observation="expert_observation", expert_action="expert_action", collector_observation="observation"
    )
    learner = rlcore.Learner(
        CombinedLoss({"ppo": ppo, "gail": gail}), lr=config.lr, max_grad_norm=1.0, compile=config.compile
    )
    run = Run(config, learner, config.iterations, GymTrial(test_env, policy, None))

    for batch in run.batches(env.collect(actor, config.steps)):
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(config.lr, 0.0, run.iteration, config.iterations)
        train_return, shown = episode_return(batch), expert[torch.randint(len(expert), batch.shape)]
        batch["expert_observation"], batch["expert_action"] = shown["observation"], shown["action"]
        # The task clips an action, so one beyond its bounds must not give the policy away.
        batch["collector_action"] = batch["action"].clamp(bounds.low, bounds.high)
        with torch.no_grad():
            is_expert = discriminator(batch["observation"], batch["collector_action"])
            batch["next", "reward"] = -(1 - is_expert).clamp_min(1e-6).log()  # In place of the task's.
            run.check(batch)
            ppo.value_estimator(batch)
        steps = batch.exclude("next").reshape(-1)
        metrics = learner.fit(steps, epochs=config.epochs, minibatch_size=config.minibatch_size)
        run.log(batch.numel(), metrics, train_return, **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
