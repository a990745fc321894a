"""PPO on CartPole, with the update loop written out.

python examples/quickstart.py [number of batches]
"""

import sys

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RewardSum, TransformedEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator

from rlcore.objectives import ClipPPOLoss
from rlcore.objectives.value import GAE

BATCHES = int(sys.argv[1]) if len(sys.argv) > 1 else 30
torch.set_num_threads(1)
torch.manual_seed(0)
env = TransformedEnv(GymEnv("CartPole-v1"), RewardSum())
env.set_seed(0)

actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))

loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_coeff=0.001)
advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
collector = Collector(
    env, actor, frames_per_batch=1000, total_frames=1000 * BATCHES, auto_register_policy_transforms=False
)

for index, batch in enumerate(collector):
    advantage(batch)  # Before shuffling: it needs the steps in order.
    if index == 0:
        loss.check(batch)
    for _ in range(8):
        for rows in torch.randperm(len(batch)).split(250):
            out = loss(batch[rows])
            optimizer.zero_grad()
            (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()
    returns = batch["next", "episode_reward"][batch["next", "done"]]
    print(f"frames {1000 * (index + 1):6d}  return {returns.mean():6.1f}")
collector.shutdown()
