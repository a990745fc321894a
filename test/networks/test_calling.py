"""The direct and the ordinary way of calling a module agree, whatever is done to the module."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, evaluate
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded
from torchrl.modules import MLP, IndependentNormal, MultiAgentMLP, ProbabilisticActor, SafeModule, TanhNormal

import rlcore
from rlcore import objectives, toy


class Doubled(TensorDictModule):
    def forward(self, data):
        data = super().forward(data)
        return data.set(self.out_keys[-1], data[self.out_keys[-1]] * 2)


def last_stack(module):
    return [layer for layer in module.modules() if isinstance(layer, MLP)][-1]


CHANGES = {
    "none": lambda module: None,
    "subclass": lambda module: setattr(module, "__class__", Doubled),
    "hook on the wrapper": lambda module: module.register_forward_hook(
        lambda m, _, out: out.set(m.out_keys[0], out[m.out_keys[0]] + 1)
    ),
    "hook on the network": lambda module: module.module.register_forward_pre_hook(
        lambda _, xs: tuple(x * 2 for x in xs)
    ),
    "hook on a layer": lambda module: last_stack(module)[1].register_forward_hook(lambda _, __, out: out * 2),
    "backward hook": lambda module: last_stack(module)[1].register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 2,)
    ),
    "other activation": lambda module: last_stack(module).__setitem__(1, nn.ELU()),
    "patched forward": lambda module: setattr(last_stack(module)[1], "forward", torch.sin),
}
DISTRIBUTIONS = [
    (TanhNormal, {}),
    (TanhNormal, {"low": torch.tensor([-2.0, -1.0]), "high": torch.tensor([1.0, 3.0])}),
    (TanhNormal, {"tanh_loc": True}),
    (IndependentNormal, {}),
    (torch.distributions.Normal, {}),
    (torch.distributions.Laplace, {}),
]


@given(
    name=st.sampled_from(["SACLoss", "ClipPPOLoss"]),
    changes=st.tuples(*[st.sampled_from(list(CHANGES))] * 2),
    distribution=st.sampled_from(DISTRIBUTIONS),
    team=st.none() | st.tuples(st.booleans(), st.booleans()),
    critics=st.integers(1, 4),
    safe=st.booleans(),
)
def test_both_ways_agree(name, changes, distribution, team, critics, safe):
    def network(inputs, outputs):
        if team is None:
            return MLP(inputs, outputs, num_cells=[8])
        return MultiAgentMLP(inputs, outputs, 2, centralized=team[0], share_params=team[1], num_cells=[8])

    def keys(*names):
        return [("agents", name) for name in names]

    trunk = TensorDictModule(
        nn.Sequential(network(3, 4), NormalParamExtractor()), keys("observation"), keys("loc", "scale")
    )
    kind, options = distribution
    actor = ProbabilisticActor(
        trunk, keys("loc", "scale"), keys("action"), distribution_class=kind, distribution_kwargs=options
    )
    reads, writes = (
        (keys("observation", "action"), keys("state_action_value"))
        if name == "SACLoss"
        else (keys("observation"), keys("state_value"))
    )
    critic = TensorDictModule(network(1 + 2 * len(reads), 1), reads, writes)
    if safe and changes[1] != "subclass" and name != "SACLoss":
        critic = SafeModule(critic.module, reads, writes, spec=Bounded(-0.1, 0.1, (1,), dtype=torch.float64), safe=True)
    loss = getattr(objectives, name)(
        actor, critic, **({"num_qvalue_nets": critics} if name == "SACLoss" else {})
    ).double()
    loss.set_group("agents")
    rlcore.Learner(loss)
    batch = toy.batch("agents").apply(lambda x: x.double() if x.is_floating_point() else x)
    evaluate(loss, batch)  # Whatever the loss might remember of its modules, it has seen by now.
    for module, change in zip((trunk, critic), changes, strict=True):
        CHANGES[change](module)
    with rlcore.set_direct_calls(False):
        expected = evaluate(loss, batch)
    assert_same(evaluate(loss, batch), expected, 1e-6)


def test_modes_inside_a_loss():
    from tensordict.nn.probabilistic import InteractionType, interaction_type
    from torchrl.modules import recurrent_mode

    critic, seen = toy.state_critic(), set()
    critic.module.register_forward_hook(lambda *_: seen.add((interaction_type(), recurrent_mode())))
    objectives.A2CLoss(toy.gaussian_actor(), critic)(toy.batch())
    assert seen == {(InteractionType.DETERMINISTIC, True)}


def test_a_network_assigned_later_is_the_one_used():
    actor, critic, batch = toy.categorical_actor(), toy.state_critic(), toy.batch(discrete=True)
    loss = objectives.A2CLoss(actor, toy.state_critic())
    loss.critic_network = critic
    assert_same(evaluate(loss, batch), evaluate(objectives.A2CLoss(actor, critic), batch))


def test_members_differ_and_keep_their_initialisation():
    critic = toy.action_critic()
    nn.init.orthogonal_(critic.module[0].weight), nn.init.zeros_(critic.module[0].bias)
    before = copy.deepcopy(critic.state_dict())
    loss = objectives.SACLoss(toy.gaussian_actor(), critic)
    other = loss.qvalue_network_others[0].module[0]
    assert loss.qvalue_network is critic and not torch.equal(other.weight, critic.module[0].weight)
    assert_close(
        (critic.state_dict(), other.weight.T @ other.weight, other.bias),
        (before, torch.eye(5), torch.zeros(16)),
    )


@pytest.mark.parametrize("separate", [False, True])
def test_a_shared_trunk_stays_tied(separate):
    from tensordict.nn import TensorDictSequential

    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["observation"])
    actor, critic = (TensorDictSequential(trunk, head) for head in (toy.deterministic_actor(), toy.action_critic()))
    loss = objectives.TD3Loss(actor, critic, bounds=(-1, 1), separate_losses=separate)
    rlcore.Learner(loss)
    assert loss.qvalue_network_others[0][0].module.weight is trunk.module.weight
    loss(toy.batch())["loss_qvalue"].backward()
    assert (trunk.module.weight.grad is None) == separate
    leaves = list(loss.qvalue_network_params.flatten_keys().values())
    assert sum(leaf is trunk.module.weight for leaf in leaves) == (not separate)


def test_targets_follow_buffers_and_survive_a_change_of_dtype():
    network = TensorDictModule(nn.Sequential(nn.BatchNorm1d(3), nn.LazyLinear(4)), ["observation"], ["action_value"])
    loss = objectives.DQNLoss(network, action_space="categorical")
    soft = objectives.SoftUpdate(loss, tau=0.25)
    network(toy.batch())  # Builds the lazy layer, as a collector would.
    soft.step(), loss.double()
    target = loss.target_value_network[0]
    assert_close(target.module[1].weight, network.module[1].weight)
    with torch.no_grad():
        for tensor in network.state_dict().values():
            tensor.fill_(8)
    before = target.module[0].running_mean.clone()
    soft.step()
    assert_close(target.module[0].running_mean, 0.75 * before + 2)
    assert target.module[0].num_batches_tracked == 8
    hard = objectives.HardUpdate(loss, value_network_update_interval=2)
    network.module[1].bias.data.fill_(1)
    for expected in (8, 1):
        hard.step()
        assert target.module[1].bias[0] == expected
    assert not {id(p) for p in loss.parameters()} & {id(p) for p in target.parameters()}


@pytest.mark.parametrize("shared", [True, False])
def test_a_lazy_multi_agent_network_and_its_copies(shared):
    network = MultiAgentMLP(None, 1, 2, centralized=False, share_params=shared, num_cells=[8])
    critic = TensorDictModule(
        network, [("agents", "observation"), ("agents", "action")], [("agents", "state_action_value")]
    )
    if not shared:
        with pytest.raises(ValueError, match="TD3Loss.*Call it on one batch first"):
            objectives.TD3Loss(toy.deterministic_actor("agents"), critic, bounds=(-1, 1))
        critic(toy.batch("agents"))
    loss = objectives.TD3Loss(toy.deterministic_actor("agents"), critic, bounds=(-1, 1))
    loss.set_group("agents")
    objectives.HardUpdate(loss, value_network_update_interval=1)
    rlcore.Learner(loss).step(toy.batch("agents"))
    members = [critic, *loss.qvalue_network_others]
    assert_close(
        *[[list(module.parameters()) for module in modules] for modules in (loss.target_qvalue_network, members)]
    )
    assert not torch.equal(*[next(member.parameters()) for member in members])
