"""PPO with LSTMs, on a task that cannot be solved without memory.

python examples/ppo_lstm.py [memory=false ...]

Only the actor runs during collection. The loss and the estimator unroll the critic themselves.
"""

from dataclasses import dataclass

from harness import Options, Run, Trial, episode_return, launch, option, parts
from harness.tasks import Recall
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import Compose, InitTracker, RewardSum, TransformedEnv
from torchrl.modules import MLP, LSTMModule

import rlcore
from rlcore.objectives import ClipPPOLoss


@dataclass
class Config(Options):
    memory: bool = True
    iterations: int = option(30, 1)
    lr: float = option(3e-3, 0)


def trunk(name: str, memory: bool) -> nn.Module:
    """Each network keeps its state under keys of its own."""
    if not memory:
        return TensorDictModule(MLP(2, 32, num_cells=[32]), ["observation"], [f"{name}_features"])
    state = [f"{name}_h", f"{name}_c"]
    return LSTMModule(
        2,
        32,
        in_keys=["observation", *state],
        out_keys=[f"{name}_features", *[("next", key) for key in state]],
    )


def train(config: Config) -> None:
    actor_trunk = trunk("actor", config.memory)
    actor = parts.categorical_actor(actor_trunk, TensorDictModule(nn.Linear(32, 2), ["actor_features"], ["logits"]))
    critic = TensorDictSequential(
        trunk("critic", config.memory),
        TensorDictModule(nn.Linear(32, 1), ["critic_features"], ["state_value"]),
    )
    env, test_env = (TransformedEnv(Recall(count), Compose(InitTracker(), RewardSum())) for count in (64, 1000))
    for one in (env, test_env) if config.memory else ():
        one.append_transform(actor_trunk.make_tensordict_primer())

    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=1.0, compile=config.compile)

    run = Run(config, learner, config.iterations, Trial(test_env, actor, steps=9))
    for batch in run.batches(parts.collect(env, actor, 64 * 32)):
        run.check(batch)
        loss.value_estimator(batch)
        metrics = learner.fit(batch, epochs=4, minibatch_size=16)  # Whole rows, so that time stays in order.
        run.log(batch.numel(), metrics, episode_return(batch))


if __name__ == "__main__":
    launch(Config, train)
