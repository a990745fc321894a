"""Mixers and central critics, in their authors' shapes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchrl.modules import QMixer

from rlcore import toy
from rlcore.modules import COMACritic, JointCritic, QMIXMixer, QPLEXMixer
from rlcore.objectives import QMixerLoss

STATE, AGENTS, ACTIONS = 7, 3, 4


def size(*widths):
    """The number of weights in an MLP."""
    return sum((inputs + 1) * outputs for inputs, outputs in zip(widths, widths[1:], strict=False))


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (lambda: QMIXMixer([7], 3), size(7, 64, 96) + size(7, 32) + size(7, 64, 32) + size(7, 32, 1)),
        (
            lambda: QPLEXMixer([7], 3, 4, scale=1, separate=True),
            2 * size(7, 64, 3) + 10 * (size(7, 64, 64, 1) + size(7, 64, 64, 3) + size(19, 64, 64, 3)),
        ),
        (lambda: JointCritic([7], 3, 4, reads="features", agent_features=64), size(75, 64, 64, 1) + size(68, 68, 68)),
        (lambda: JointCritic([7], 3, 4, [256] * 3, reads="values"), size(10, 256, 256, 256, 1) + size(7, 256, 1)),
        (
            lambda: COMACritic(5, 3, 4, 7, [128, 128], all_observations=False, last_actions=True),
            size(7 + 5 + 12 + 12 + 3, 128, 128, 4),
        ),
        (lambda: COMACritic(5, 3, 4, 7, all_observations=False, own_observation=False), size(7 + 12 + 3, 64, 64, 4)),
    ],
)
def test_it_has_as_many_weights_as_its_authors_network(network, expected):
    assert sum(one.numel() for one in network().parameters()) == expected


def test_qmix_is_its_equation():
    mixer, values, states = QMIXMixer([STATE], AGENTS, 5), torch.randn(6, AGENTS, 1), torch.randn(6, STATE)
    for mixed, q, s in zip(mixer(values, states), values, states, strict=True):
        hidden = F.elu(q[:, 0] @ mixer.first_weights(s).abs().view(AGENTS, 5) + mixer.first_bias(s))
        assert_close(mixed, hidden @ mixer.second_weights(s).abs() + mixer.second_bias(s))


def test_qplex_with_separate_networks_is_its_equation():
    mixer, s = QPLEXMixer([STATE], AGENTS, ACTIONS, 2, scale=1, separate=True), torch.randn(STATE)
    q, advantage, action = torch.randn(AGENTS), -torch.rand(AGENTS), torch.eye(AGENTS, ACTIONS)
    w, b, g0, g1, h0, h1 = (one(s) for one in mixer.of_state)
    f0, f1 = (one(torch.cat([s, action.flatten()])) for one in mixer.of_actions)
    lmbda = f0.sigmoid() * g0.sigmoid() * h0.abs() + f1.sigmoid() * g1.sigmoid() * h1.abs()
    expected = (w.abs() * q + b + (lmbda - 1) * w.abs() * advantage).sum()
    assert_close(mixer(q[:, None], advantage[:, None], action, s)[0], expected)


def test_a_joint_critic_reads_nothing_of_an_absent_agent_or_an_illegal_action():
    s, action, of_agents = torch.randn(STATE), torch.eye(AGENTS, ACTIONS), torch.randn(AGENTS, ACTIONS)
    action[2] = 0
    qtran = JointCritic([STATE], AGENTS, ACTIONS, reads="features", agent_features=ACTIONS)
    encoded = sum(qtran.encode(torch.cat([of_agents[i], action[i]])) for i in (0, 1))
    assert_close(qtran(s, action, of_agents), qtran.layers(torch.cat([s, encoded])))
    weighted, taken = JointCritic([STATE], AGENTS, ACTIONS, reads="values"), of_agents.diagonal() * action.sum(-1)
    expected = weighted.layers(torch.cat([s, taken])) + weighted.state_value(s)
    assert_close(weighted(s, action, of_agents.masked_fill(action == 0, -torch.inf)), expected)
    with pytest.raises(ValueError, match="third input"):
        weighted(s, action)


def test_comas_critic_reads_the_parts_that_it_was_built_for():
    critic = COMACritic(5, AGENTS, ACTIONS, STATE, all_observations=False, last_actions=True)
    seen, others, s, last = (torch.randn(shape) for shape in ((3, 5), (3, 12), (STATE,), (3, 4)))
    for i, values in enumerate(critic(seen, others, s, last)):
        assert_close(values, critic.layers(torch.cat([s, seen[i], torch.eye(3)[i], others[i], last.flatten()])))


@pytest.mark.parametrize("mixer", [lambda: QMixer((6,), 8, 2, "cpu"), lambda: QMIXMixer((6,), 2)])
def test_a_bare_mixer_that_needs_the_state_is_refused_with_the_line_to_write(mixer):
    line = r'TensorDictModule\(mixer, \[\("agents", "chosen_action_value"\), "state"\], \["chosen_action_value"\]\)'
    with pytest.raises(ValueError, match=line):
        QMixerLoss(toy.q_network("agents"), mixer())
