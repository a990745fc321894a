"""Dreamer or DreamerV3 on a small task with vector observations: the model's loss falls, and the return rises.

python examples/dreamer.py
python examples/dreamer.py algorithm=dreamer_v3
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Options, Run, Trial, UsageError, launch, option, parts
from harness.tasks import Reach
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl import modules as rl
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import DreamerEnv, ExplorationType, set_exploration_type

import rlcore
from rlcore import toy
from rlcore.objectives import (
    DreamerActorLoss,
    DreamerModelLoss,
    DreamerV3ActorLoss,
    DreamerV3Loss,
    DreamerV3ModelLoss,
    DreamerV3ValueLoss,
    DreamerValueLoss,
    SoftUpdate,
)

WIDTH, LATENT, STEPS = 32, 4, 15
VARIABLES, CLASSES, BINS = 4, 8, 255  # DreamerV3's state is categorical, and so are its reward and its value.
STORED = ("observation", "reward", "terminated")


@dataclass
class Config(Options):
    algorithm: str = option("dreamer", choices=("dreamer", "dreamer_v3"))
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


class Agent(NamedTuple):
    """``observe`` writes the state and the belief after a step. The state has ``latent`` features."""

    loss: rlcore.LossModule
    actor: TensorDictModuleBase
    observe: TensorDictModuleBase
    latent: int


def dreamer() -> Agent:
    networks = toy.dreamer(observations=2, actions=2, width=WIDTH, latent=LATENT)
    encoder, rollout, _ = networks.world_model[0]
    model = DreamerModelLoss(networks.world_model, lambda_kl=0.05, lambda_reco=5.0, lambda_reward=5.0, free_nats=1.0)
    model.set_keys(pixels="observation", reco_pixels="reco_observation")
    actor = DreamerActorLoss(networks.actor, networks.critic, networks.env, imagination_horizon=5)
    actor.make_value_estimator(gamma=0.9, lmbda=0.95)
    loss = Dreamer({"model": model, "actor": actor, "value": DreamerValueLoss(networks.critic, gamma=0.9)})
    return Agent(
        loss, networks.actor, TensorDictSequential(encoder, rollout.rssm_prior, rollout.rssm_posterior), LATENT
    )


def dreamer_v3() -> Agent:
    latent, now, ahead = VARIABLES * CLASSES, ["state", "belief"], [("next", "state"), ("next", "belief")]
    sizes = {"hidden_dim": WIDTH, "rnn_hidden_dim": WIDTH, "num_categoricals": VARIABLES, "num_classes": CLASSES}

    def head(outputs: int, outscale: float = 1.0) -> torch.nn.Module:
        return rl.DreamerV3MLP(latent + WIDTH, outputs, depth=1, num_cells=2 * WIDTH, outscale=outscale)

    def with_mean(net: torch.nn.Module, name: str) -> TensorDictSequential:
        logits = f"{name}_logits"
        mean = TensorDictModule(rl.SymExpTwoHot(BINS), [logits], [name])
        return TensorDictSequential(TensorDictModule(net, now, [logits]), mean)

    # The heads with bins start at zero: any other logits would predict millions.
    dynamics, reward, goes_on = rl.RSSMPriorV3(action_dim=2, unimix=0.01, **sizes), head(BINS, outscale=0.0), head(1)
    encoded = ("next", "encoded_latents")
    encoder = TensorDictModule(rl.MLP(2, WIDTH, num_cells=[WIDTH]), [("next", "observation")], [encoded])
    prior = TensorDictModule(dynamics, [*now, "action"], [("next", "prior_logits"), *ahead])
    posterior = TensorDictModule(
        rl.RSSMPosteriorV3(obs_embed_dim=WIDTH, unimix=0.01, **sizes),
        [ahead[1], encoded],
        [("next", "posterior_logits"), ahead[0]],
    )
    world_model = TensorDictSequential(
        encoder,
        rl.RSSMRolloutV3(prior, posterior),
        TensorDictModule(head(2), ahead, [("next", "reco_observation")]),
        TensorDictModule(reward, ahead, [("next", "reward_logits")]),
        TensorDictModule(goes_on, ahead, [("next", "continue_pred")]),
    )
    imagination = rl.WorldModelWrapper(
        TensorDictModule(dynamics, [*now, "action"], ["_", *now]), with_mean(reward, "reward")
    )
    env = DreamerEnv(imagination, (latent,), (WIDTH,))
    env.observation_spec = Composite(state=Unbounded(latent), belief=Unbounded(WIDTH))
    env.state_spec, env.action_spec, env.reward_spec = env.observation_spec.clone(), Bounded(-1, 1, 2), Unbounded(1)
    continuation = TensorDictSequential(
        TensorDictModule(goes_on, now, ["continue_pred"]),
        TensorDictModule(torch.nn.Sigmoid(), ["continue_pred"], ["continuation"]),
    )
    trunk = TensorDictSequential(
        TensorDictModule(head(4, outscale=0.01), now, ["moments"]),
        TensorDictModule(NormalParamExtractor(scale_lb=0.1), ["moments"], ["loc", "scale"]),
    )
    policy = rl.ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=rl.TanhNormal)
    critic = with_mean(head(BINS, outscale=0.0), "state_value")

    model = DreamerV3ModelLoss(
        world_model, kl_mode="separate", unimix=0.01, lambda_continue=1.0, lambda_reco=10.0, detach_output=False
    )
    model.set_keys(pixels="observation", reco_pixels="reco_observation")
    actor = DreamerV3ActorLoss(
        policy, critic, env, continuation_model=continuation, imagination_horizon=5, use_reinforce=True
    )
    actor.make_value_estimator(gamma=0.9)
    value = DreamerV3ValueLoss(critic, "two_hot", actor_loss=actor, slow_critic_regularization=1.0)
    loss = DreamerV3Loss(model, actor, value, continuation_horizon=10.0)
    SoftUpdate(loss, tau=0.02)
    return Agent(loss, policy, TensorDictSequential(encoder, prior, posterior), latent)


def train(config: Config) -> None:
    env, agent = Reach(16), dreamer_v3() if config.algorithm == "dreamer_v3" else dreamer()

    @torch.no_grad()
    def play(mode: ExplorationType = ExplorationType.RANDOM) -> TensorDictBase:
        """Collect one episode in each environment, filtering the latent state as it goes."""
        data, steps = (
            env.reset().update({"state": torch.zeros(16, agent.latent), "belief": torch.zeros(16, WIDTH)}),
            [],
        )
        for _ in range(STEPS):
            with set_exploration_type(mode):
                data = env.step(agent.actor(data))
            steps.append(data.select("state", "belief", "action", *[("next", name) for name in STORED]))
            data = agent.observe(data)["next"].select("observation", "state", "belief")
        return torch.stack(steps, 1)

    class Filtered(Trial):
        def outcomes(self) -> dict[str, list[float]]:
            return {"eval_return": play(ExplorationType.DETERMINISTIC)["next", "reward"].sum(1).flatten().tolist()}

        def export(self, path: Path) -> None:
            raise UsageError("Dreamer's actor reads the world model's state, and is no policy alone. Valid: evaluate.")

    learner, buffer = (
        rlcore.Learner(agent.loss, lr=config.lr, max_grad_norm=100.0, compile=config.compile),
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
