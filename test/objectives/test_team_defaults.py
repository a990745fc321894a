"""Teams of any size, agents that die, and rivals."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn import TensorDictModule as Module
from torch.testing import assert_close
from torchrl import modules as rl

from rlcore import Learner, toy
from rlcore import objectives as O

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
OBSERVATION, ACTION, MASK, Q = (("agents", name) for name in ("observation", "action", "mask", "state_action_value"))


def team_batch(agents, size, discrete=True):
    flat = toy.batch(discrete=discrete, size=(agents, *size))
    members = flat.permute(*range(1, len(size) + 1), 0).clone()
    flags = {name: torch.zeros(*size, 1, dtype=torch.bool) for name in ("done", "terminated")}
    ahead = {"agents": members["next"].select("observation", "reward"), **flags}
    return TensorDict(agents=members.exclude("next"), next=ahead, batch_size=size)


def happo(agents, width=0, **options):
    team = rl.MultiAgentMLP(3, 4, agents, centralized=False, share_params=False, num_cells=[width] * 2 * bool(width))
    logits, kind = ("agents", "logits"), torch.distributions.Categorical
    actor = rl.ProbabilisticActor(
        Module(team, [OBSERVATION], [logits]), [logits], [ACTION], distribution_class=kind, return_log_prob=True
    )
    return O.HAPPOLoss(actor, toy.state_critic("agents"), **options)


@pytest.mark.parametrize("size", [(4, 6), (3, 3), (20_000,)])
@pytest.mark.parametrize("agents", [1, 2, 3, 5])
def test_a_round_of_happo(agents, size):
    loss, batch = happo(agents), team_batch(agents, size)
    with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
        batch = loss.actor_network(batch)
    metrics = Learner(loss, lr=0.0).step(batch)
    assert_close([metrics[name] for name in ("ESS", "mean_ratio", "max_ratio")], [torch.ones(())] * 3)


def test_happo_refuses_an_ordinary_training_loop():
    loss, batch = happo(3), team_batch(3, (8,))
    with pytest.raises(ValueError, match="take_turns"):
        loss(batch)
    with torch.no_grad():
        assert loss(batch)["loss_objective"].isfinite()
