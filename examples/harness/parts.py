"""Environments, networks and collectors that several examples build in the same way."""

from __future__ import annotations

import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction
from tensordict import NestedKey
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer
from torchrl.envs import DoubleToFloat, EnvBase, GymWrapper, RewardSum, TransformedEnv
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor, TanhNormal, ValueOperator

from harness.gym_tasks import make_task
from harness.heads import heads_of
from harness.options import UsageError


def gym_env(name: str, seed: int) -> EnvBase:
    """Return one copy of a task, for torchrl's collector."""
    task = make_task(name, {})
    space = task.action_space
    if "" not in heads_of(space):
        raise UsageError(f"env is {name}, whose actions are {space}. Valid: Discrete, or a Box. Run ppo.py.")
    if isinstance(space, Discrete) and space.start:
        task = TransformAction(task, lambda index: index + space.start, Discrete(space.n))
        task.first_actions = {"action": torch.tensor(space.start)}
    env = TransformedEnv(GymWrapper(task, categorical_action_encoding=True), RewardSum()).append_transform(
        DoubleToFloat()
    )
    env.set_seed(seed)
    return env


def collect(env: EnvBase, policy: TensorDictModuleBase, frames: int) -> Collector:
    """Return an endless collector of batches of ``frames`` steps."""
    return Collector(env, policy, frames_per_batch=frames, total_frames=-1, auto_register_policy_transforms=False)


def replay(capacity: int, batch_size: int, device: str = "cpu") -> ReplayBuffer:
    return ReplayBuffer(storage=LazyTensorStorage(capacity, device=device), batch_size=batch_size)


def mlp(inputs: int, outputs: int, width: int) -> nn.Module:
    return MLP(inputs, outputs, num_cells=[width, width], activation_class=nn.ReLU)


def _sizes(env: EnvBase) -> tuple[int, int]:
    spec = env.action_spec
    is_bounded = isinstance(spec, Bounded) and (spec.space.high - spec.space.low).isfinite().all()
    if not (spec.dtype.is_floating_point and is_bounded and spec.ndim == 1):
        raise UsageError("This example needs continuous actions, as a vector with bounds. Valid: Pendulum-v1, for one.")
    return env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]


def squashed_gaussian_actor(env: EnvBase, width: int) -> ProbabilisticActor:
    (observations, actions), space = _sizes(env), env.action_spec.space
    trunk = nn.Sequential(mlp(observations, 2 * actions, width), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(trunk, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": space.low, "high": space.high},
        return_log_prob=True,
    )


def action_critic(env: EnvBase, width: int) -> ValueOperator:
    return ValueOperator(mlp(sum(_sizes(env)), 1, width), ["observation", "action"])


def categorical_actor(
    *trunk: TensorDictModuleBase, group: tuple[str, ...] = (), legal: NestedKey | None = None
) -> ProbabilisticActor:
    """Return a policy that samples an index from the "logits" that the trunk writes, among the ``legal`` ones."""
    return ProbabilisticActor(
        TensorDictSequential(*trunk),
        in_keys={"logits": (*group, "logits"), **({"mask": legal} if legal else {})},
        out_keys=[(*group, "action")],
        distribution_class=MaskedCategorical if legal else torch.distributions.Categorical,
        return_log_prob=True,
    )


def annealed(start: float, end: float, frames: int, over: int) -> float:
    """Return a linear schedule's value. It depends on the frame count alone, so a resumed run continues it."""
    return start + (end - start) * min(frames / over, 1.0)
