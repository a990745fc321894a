"""QR-DQN and IQN learn the quantiles of a reward whose distribution is known."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import QValueModule

import rlcore
from rlcore import modules, toy
from rlcore.objectives import QuantileDQNLoss

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
REWARDS = torch.distributions.Exponential(torch.tensor([1.0, 2.0]))  # one for each action


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_quantiles_of_a_skewed_reward(is_sampled):
    if is_sampled:
        head, outputs = modules.ImplicitQuantiles(16, 2, 8, 8, [32]), ["quantiles", "fractions", "action_value"]
    else:
        head, outputs = nn.Sequential(nn.Linear(16, 10), nn.Unflatten(-1, (5, 2))), ["quantiles"]
    network = TensorDictModule(head, ["observation"], outputs)
    learner = rlcore.Learner(
        QuantileDQNLoss(network, kappa=0.0, delay_value=False),
        lr=0.02,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 400),
    )
    seen, action = torch.full((128, 16), 0.5), torch.arange(128) % 2
    for _ in range(400):
        ahead = {"observation": seen, "reward": REWARDS.sample((64,)).view(128, 1), "terminated": torch.ones(128, 1)}
        learner.step(TensorDict(observation=seen, action=action, next=ahead, batch_size=[128]))
    out = network(TensorDict(observation=seen, batch_size=[128])).detach()
    fractions = out["fractions"] if is_sampled else torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    # Measured as a fraction, because the tail's quantiles have no bound.
    assert (REWARDS.cdf(out["quantiles"].clamp_min(0)) - fractions[..., None]).abs().mean() < 0.02


def test_the_policys_own_values_choose_the_next_action_under_any_name():
    """The mean prefers action 0, which the mask forbids."""
    table = torch.tensor([[9.0, 1, 0, 0], [9, 3, 0, 0]])
    trunk = TensorDictModule(
        lambda x: modules.QuantileMean()(table.expand(len(x), 2, 4)), ["observation"], ["quantiles", "q"]
    )
    network = TensorDictSequential(trunk, QValueModule("categorical", "q", "legal"))
    batch = (
        toy.batch(discrete=True, size=(1,)).set("action", torch.tensor([2])).set(("next", "reward"), torch.zeros(1, 1))
    )
    batch["legal"] = batch["next", "legal"] = torch.tensor([[False, True, True, True]])
    loss = QuantileDQNLoss(network, kappa=0.0).make_value_estimator(gamma=1.0)
    assert_close(loss(batch)["loss"], torch.tensor((0.25 + 0.75) * (1 + 3) / 2))


@pytest.mark.parametrize(("other", "shape"), [("fractions", (8, 1)), ("action_value", (8, 5))])
def test_outputs_whose_shapes_disagree_are_refused(other, shape):
    network = TensorDictModule(
        lambda x: (x.new_zeros(8, 5, 4), x.new_zeros(shape)), ["observation"], ["quantiles", other]
    )
    with pytest.raises(ValueError, match=rf'{other}" has shape.*\[\.\.\., N, actions\]'):
        QuantileDQNLoss(network)(toy.batch(discrete=True))


def test_agents_are_not_taken_for_quantiles():
    loss = QuantileDQNLoss(TensorDictModule(nn.Linear(3, 2), [("agents", "observation")], [("agents", "quantiles")]))
    loss.set_group("agents")
    with pytest.raises(ValueError, match="For each step and agent"):
        loss(toy.batch("agents", discrete=True))


@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        (modules.ImplicitQuantiles(3, 4), ["quantiles", "taus", "action_value"]),
        (lambda x: (x.new_zeros(8, 3, 4), x.sigmoid()), [("z", "quantiles"), ("z", "fractions")]),
    ],
)
def test_fractions_under_another_key_are_not_replaced_by_even_ones(head, outputs):
    loss = QuantileDQNLoss(TensorDictModule(head, ["observation"], outputs))
    loss.set_keys(quantiles=outputs[0])
    with pytest.raises(KeyError, match=r"set_keys\(fractions="):
        loss(toy.batch(discrete=True))


@pytest.mark.parametrize("space", ["mult_one_hot", "binary"])
def test_actions_of_several_parts_are_refused(space):
    with pytest.raises(ValueError, match=space):
        QuantileDQNLoss(TensorDictSequential(toy.quantile_network()[0], QValueModule(space, var_nums=[2, 2])))
