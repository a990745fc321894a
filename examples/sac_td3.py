"""SAC or TD3 on any Gymnasium task with bounded continuous actions.

python examples/sac_td3.py [algorithm=sac|td3 env=MountainCarContinuous-v0 ...]
python examples/sac_td3.py --config-name sac_mujoco|td3_mujoco [env=Hopper-v5 ...]
"""

from dataclasses import dataclass, field
from typing import Any

from harness import Options, Run, UsageError, episode_return, launch, option, parts
from harness.gym_tasks import Copies, GymTrial
from harness.options import check_fits
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, AdditiveGaussianModule, ProbabilisticActor, TanhModule, TanhNormal, ValueOperator

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import SACLoss, SoftUpdate, TD3Loss


@dataclass
class Config(Options):
    compile: bool = True  # The default run then ends sooner, also from an empty cache.
    algorithm: str = option("sac", choices=("sac", "td3"))
    env: str = "Pendulum-v1"
    env_arguments: dict[str, Any] = field(default_factory=dict)
    iterations: int = option(75, 1, 10**7)
    frames_per_batch: int = option(200, 1, 10**6)
    updates: int = option(200, 1, 10**6)
    random_steps: int = option(0, 0, 10**7)  # The first iterations act at random and make no updates.
    width: int = option(64, 1, 4096)
    batch_size: int = option(128, 1, 10**5)
    buffer_size: int = option(100_000, 1, 10**7)
    lr: float = option(1e-3, 0)
    gamma: float = option(0.98, 0, 1)
    tau: float = option(0.01, 1e-6, 0.5)  # TD3 moves its targets by twice this, at every second update.
    alpha: float = option(1.0, 1e-6)  # SAC's temperature at the start
    learn_alpha: bool = True
    exploration_share: float = option(0.2, 0)  # The deviation of TD3's noise, as a share of half the action's range
    exploration_noise: float | None = option(None, 0)  # The deviation in the action's units, in place of that share
    normalize_observations: bool = False
    eval_interval: int = option(25, 0)
    eval_episodes: int = option(10, 1, 1024)
    eval_steps: int | None = option(None, 1, 10**6)  # By default the task's time limit, or else 1,000.


def train(config: Config) -> None:
    if config.random_steps > (latest := (config.iterations - 1) * config.frames_per_batch):
        raise UsageError(f"random_steps is {config.random_steps}, so no update would follow. Valid: 0 to {latest}.")
    env = Copies(config.env, 1, config.seed, config.env_arguments)
    test_env = Copies(config.env, config.eval_episodes, config.seed + 1000, config.env_arguments)
    spec = env.action_spec_unbatched
    if not spec.dtype.is_floating_point or not (spec.space.high - spec.space.low).isfinite().all():
        raise UsageError(f"env is {config.env}. This example needs continuous actions with bounds; ppo.py does not.")
    inputs, actions = env.observation_spec["observation"].shape[-1], spec.shape[-1]

    def mlp(inputs: int, outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=[config.width] * 2, activation_class=nn.ReLU)

    critic = ValueOperator(mlp(inputs + actions, 1), ["observation", "action"])
    if config.algorithm == "sac":
        trunk = nn.Sequential(mlp(inputs, 2 * actions), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(trunk, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            spec=spec,
            distribution_class=TanhNormal,
            distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        )
        loss = SACLoss(actor, critic, loss_function="l2", alpha_init=config.alpha, fixed_alpha=not config.learn_alpha)
        noise, actor_delay = nn.Identity(), 1
    else:
        trunk = TensorDictModule(mlp(inputs, actions), ["observation"], ["action"])
        actor = TensorDictSequential(trunk, TanhModule(["action"], spec=spec))
        loss = TD3Loss(actor, critic, action_spec=spec, loss_function="l2")
        noise, actor_delay = AdditiveGaussianModule(spec, sigma_init=1.0, sigma_end=1.0), 2
        noise.std = config.exploration_share * (spec.space.high - spec.space.low) / 2
        if config.exploration_noise is not None:
            noise.std.fill_(config.exploration_noise)
    loss.make_value_estimator(gamma=config.gamma)

    # The buffer keeps raw observations. Outside the loss, the statistics have no target copies to lag behind.
    normalizer = Standardizer(inputs) if config.normalize_observations else None
    policy = actor
    if normalizer is not None:
        policy = TensorDictSequential(TensorDictModule(normalizer, ["observation"], ["observation"]), actor)

    updater = SoftUpdate(loss, tau=config.tau * actor_delay)
    learner = rlcore.Learner(
        loss, lr=config.lr, target_updater=updater, actor_delay=actor_delay, compile=config.compile
    )
    check_fits("buffer_size", config.buffer_size, 4 * config.buffer_size * (2 * inputs + actions + 2))
    buffer = parts.replay(config.buffer_size, config.batch_size)
    run = Run(config, learner, config.iterations, GymTrial(test_env, policy, config.eval_steps), buffer, normalizer)

    def explore(step: TensorDictBase) -> TensorDictBase:
        return env.rand_action(step) if run.frames < config.random_steps else noise(policy(step))

    def sample() -> TensorDictBase:
        steps = buffer.sample()
        for key in ("observation", ("next", "observation")) if normalizer is not None else ():
            steps[key] = normalizer(steps[key])
        return steps

    for batch in run.batches(env.collect(explore, config.frames_per_batch)):
        run.check(batch)
        buffer.extend(batch.select(*loss.in_keys).reshape(-1))
        if normalizer is not None:
            normalizer.update(batch["observation"])
        metrics, scores = {}, {}
        if run.frames >= config.random_steps:
            for _ in range(config.updates):
                metrics = learner.step(sample())
            scores = run.evaluate(config.eval_interval)
        run.log(batch.numel(), metrics, episode_return(batch), **scores)


if __name__ == "__main__":
    launch(Config, train)
