"""mypy finds the mistakes in a user's program, and only those."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import torch
from tensordict.nn import TensorDictModule

from rlcore import Coefficient, CombinedLoss, Learner, LossModule, Transitions, term
from rlcore.objectives import ClipPPOLoss, DQNLoss, MAPPOLoss, SACLoss, SoftUpdate, TQCLoss
from rlcore.objectives.value import GAE

net = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["state_value"])
ppo = ClipPPOLoss(net, net, clip_epsilon=(0.1, 0.3), loss_critic_type="l2", reduction="sum")
ppo.entropy_coeff = 0.001
ppo.critic_coeff = None
ppo.value_estimator.gamma = 0.9
ppo.burn_in = 2
ppo.lmbda = ppo.value_estimator.lmbda = 0.9
ppo.actor_network_params.flatten_keys()
halved: torch.Tensor = ppo.entropy_coeff / 2
sac = SACLoss(net, [net, net], target_entropy="auto", encoder_trained_by="critics").make_value_estimator("td0")
sac.alpha = 0.2
both = CombinedLoss({"ppo": ppo, "sac": sac}, {"sac": 0.5})
both.weights["ppo"] = 2.0
Learner(both, target_updater=SoftUpdate(sac, tau=0.1))
GAE(gamma=0.9, lmbda=0.9, value_network=ppo.critic_network, time_dim=0)

SACLoss("a", 3)  # mistake
SACLoss(net, net, loss_function="l3")  # mistake
SACLoss(net, net, target_entropy="automatic")  # mistake
DQNLoss(net, action_space="onehot")  # mistake
ClipPPOLoss(net, net, reduction="average")  # mistake
MAPPOLoss(net, net, critic_coef_=1.0)  # mistake
TQCLoss(net, net, alpha_init="high")  # mistake
GAE(gamma=0.9, lmbda=0.9, value_network=net, time_dim="time")  # mistake
ppo.entropy_coeff = "small"  # mistake
ppo.reduction = "average"  # mistake
sac.encoder_trained_by = "critic"  # mistake
name: str = ppo.clip_epsilon  # mistake
Learner(net)  # mistake


class Mine(LossModule):
    weight: Coefficient

    def __init__(self) -> None:
        super().__init__()
        self.critic = self.add_network("critic", net, "value", role="critic")
        self.add_network("other", net, role="judge")  # mistake
        self.add_coefficients(weight=1.0)

    def compute(self, step: Transitions) -> dict[str, torch.Tensor]:
        self.no_such_method()  # mistake
        self.critic.no_such_method(step.now)  # mistake
        self.fit(3)  # mistake
        return {"loss": self.weight * self.fit(step)}

    @term
    def fit(self, step: Transitions) -> torch.Tensor:
        step.rewards  # mistake
        return step.reduce(self.critic.value(step.now) - step.reward)
"""


def test_mypy_finds_the_planted_mistakes(tmp_path):
    root, program = Path(__file__).parents[1], tmp_path / "program.py"
    program.write_text(PROGRAM)
    # With the project's settings, mypy reuses the cache of its run on the source.
    result = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True, check=False
    )
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", result.stdout)}
    planted = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# mistake")}
    assert found == planted, result.stdout + result.stderr
