"""Dreamer on a small task with vector observations: the model's loss falls, and the return rises.

python examples/dreamer.py
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from harness import Options, Run, Trial, UsageError, launch, option, parts
from harness.tasks import Reach
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

import rlcore
from rlcore import toy
from rlcore.objectives import DreamerActorLoss, DreamerModelLoss, DreamerValueLoss

WIDTH, LATENT, STEPS = 32, 4, 15


@dataclass
class Config(Options):
    iterations: int = option(30, 1)
    updates: int = option(30, 1)
    lr: float = option(3e-3, 0)


class Dreamer(rlcore.CombinedLoss):
    """The three losses in turn, each on what the one before returned."""

    def forward(self, batch: TensorDictBase) -> TensorDict:
        model, posterior = self["model"](batch)
        actor, imagined = self["actor"](posterior["next"].reshape(-1))
        value, _ = self["value"](imagined)
        return model.update(actor).update(value)

    def check(self, batch: TensorDictBase, *, verbose: bool = True) -> list[rlcore.Finding]:
        return self["model"].check(batch, verbose=verbose)


def train(config: Config) -> None:
    env, networks = Reach(16), toy.dreamer(observations=2, actions=2, width=WIDTH, latent=LATENT)
    encoder, rollout, _ = networks.world_model[0]

    @torch.no_grad()
    def play(mode: ExplorationType = ExplorationType.RANDOM) -> TensorDictBase:
        """Collect one episode in each environment, filtering the latent state as it goes."""
        data, steps = (
            env.reset().update({"state": torch.zeros(16, LATENT), "belief": torch.zeros(16, WIDTH)}),
            [],
        )
        for _ in range(STEPS):
            with set_exploration_type(mode):
                data = env.step(networks.actor(data))
            steps.append(data.select("state", "belief", "action", ("next", "observation"), ("next", "reward")))
            data = rollout.rssm_posterior(rollout.rssm_prior(encoder(data)))["next"].select(
                "observation", "state", "belief"
            )
        return torch.stack(steps, 1)

    class Filtered(Trial):
        def scores(self) -> dict[str, float]:
            return {"eval_return": float(play(ExplorationType.DETERMINISTIC)["next", "reward"].sum(1).mean())}

        def export(self, path: Path) -> None:
            raise UsageError("Dreamer's actor reads the world model's state, and is no policy alone. Valid: evaluate.")

    model = DreamerModelLoss(networks.world_model, lambda_kl=0.05, lambda_reco=5.0, lambda_reward=5.0, free_nats=1.0)
    model.set_keys(pixels="observation", reco_pixels="reco_observation")
    actor = DreamerActorLoss(networks.actor, networks.critic, networks.env, imagination_horizon=5)
    actor.make_value_estimator(gamma=0.9, lmbda=0.95)
    loss = Dreamer({"model": model, "actor": actor, "value": DreamerValueLoss(networks.critic, gamma=0.9)})
    learner, buffer = (
        rlcore.Learner(loss, lr=config.lr, max_grad_norm=100.0, compile=config.compile),
        parts.replay(1000, 16),
    )

    run = Run(config, learner, config.iterations, Filtered(env, None, STEPS), buffer)
    for _ in run:
        batch = play()
        run.check(batch)
        buffer.extend(batch)
        for _ in range(config.updates):
            metrics = learner.step(buffer.sample())
        run.log(batch.numel(), metrics, float(batch["next", "reward"].sum(1).mean()))


if __name__ == "__main__":
    launch(Config, train)
