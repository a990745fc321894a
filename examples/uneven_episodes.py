"""Recurrent PPO on five episodes of different lengths: padded or flat, the loss and its gradient are the same.

python examples/uneven_episodes.py
"""

import torch
from harness import parts
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import LSTMModule, set_recurrent_mode

import rlcore
from rlcore.objectives import ClipPPOLoss

torch.set_num_threads(1)
torch.manual_seed(0)
memory = TensorDictSequential(
    TensorDictModule(nn.Flatten(-2), ["observation"], ["entities"]),
    LSTMModule(7, 16, in_key="entities", out_key="features"),
)
actor = parts.categorical_actor(memory, TensorDictModule(nn.Linear(16, 2), ["features"], ["logits"]))
critic = TensorDictSequential(memory, TensorDictModule(nn.Linear(16, 1), ["features"], ["state_value"]))


@torch.no_grad()
def episode(steps: int) -> TensorDict:
    """Observations are [time, entities, features]. The reward is for naming the sign of the first feature."""
    seen, time = torch.randn(steps + 1, 1, 7), torch.arange(steps)[:, None]
    with set_recurrent_mode(True), set_exploration_type(ExplorationType.RANDOM):
        data = actor(TensorDict(observation=seen[:-1], is_init=time == 0, batch_size=[steps]))
    reward = (data["action"] == (seen[:-1, 0, 0] > 0)).float()[:, None]
    data["next"] = {"observation": seen[1:], "reward": reward, "done": time == steps - 1}
    return data.select("observation", "is_init", "action", "action_log_prob", "next")


loss = ClipPPOLoss(actor, critic, normalize_advantage=True).make_value_estimator(gamma=0.5)
learner = rlcore.Learner(loss, lr=0.01)
for iteration in range(61):
    episodes = [episode(steps) for steps in (58, 35, 41, 38, 57)]
    padded, flat = rlcore.pad_episodes(episodes), torch.cat(episodes)
    if iteration == 0:
        loss.check(padded)
    if iteration % 20 == 0:
        totals = [loss.total(loss(batch)) for batch in (padded, flat)]
        torch.testing.assert_close(*[torch.autograd.grad(total, list(loss.parameters())) for total in totals])
        print(f"loss padded {totals[0]:.5f}, flat {totals[1]:.5f}; mean reward {flat['next', 'reward'].mean():.2f}")
    learner.step(padded if iteration % 2 else flat)
