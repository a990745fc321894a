"""The agents' networks, against loops over their steps and agents."""

import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.modules import QValueModule, VDNMixer, set_recurrent_mode

import rlcore
from rlcore.modules import AgentMLP, RecurrentAgent
from rlcore.objectives import DQNLoss, QMixerLoss, SoftUpdate

AGENTS, ACTIONS, WIDTH = 3, 4, 8
sharing = pytest.mark.parametrize("shared", [True, False])


def by_hand(network, observations, last_actions):
    """Return the outputs on one episode, ``[steps, agents, actions]``."""
    columns = []
    for i in range(AGENTS):
        own, memory, outputs = network.agents[i % len(network.agents)], torch.zeros(WIDTH), []
        for seen, last in zip(observations[:, i], last_actions[:, i], strict=True):
            x = own.encode(torch.cat([seen, last, torch.eye(AGENTS)[i]])).relu()
            memory = torch.gru_cell(x[None], memory[None], *own.gru.parameters())[0]
            outputs.append(own.head(memory))
        columns.append(torch.stack(outputs))
    return torch.stack(columns, 1)


def recurrent(shared):
    return RecurrentAgent(5, ACTIONS, AGENTS, width=WIDTH, last_action=True, share_params=shared)


def wrapped(network):
    reads = [("agents", name) for name in ("observation", "memory", "last_action")]
    return TensorDictModule(network, reads, [("agents", "action_value"), ("next", "agents", "memory")])


@sharing
def test_acting_and_whole_episodes_give_the_loops_numbers(shared):
    network, seen, last = recurrent(shared), torch.randn(3, 6, AGENTS, 5), torch.rand(3, 6, AGENTS, ACTIONS)
    expected = torch.stack([by_hand(network, *episode) for episode in zip(seen, last, strict=True)])
    memory = None
    for t in range(3):
        outputs, memory = network(seen[:, t], memory, last[:, t])
        assert_close(outputs, expected[:, t])
    with set_recurrent_mode(True):
        assert_close(network(seen, None, last)[0], expected)
        assert_close(network(seen[:, 3:], memory[:, None].expand(-1, 3, -1, -1), last[:, 3:])[0], expected[:, 3:])


@sharing
@pytest.mark.parametrize("join", [rlcore.pad_episodes, torch.cat])
def test_a_loss_keeps_each_episodes_memory_apart(shared, join):
    network, episodes, errors = recurrent(shared), [], []
    for steps in (5, 2, 3):
        seen, action = torch.randn(steps + 1, AGENTS, 5), torch.randint(ACTIONS, (steps, AGENTS))
        last, reward = F.pad(F.one_hot(action, ACTIONS).float(), (0, 0, 0, 0, 1, 0)), torch.randn(steps)
        sides = TensorDict(agents={"observation": seen, "last_action": last}, batch_size=[steps + 1])
        episode = sides[:-1].set(("agents", "action"), action).set("next", sides[1:])
        episodes.append(episode.update({"next": {"reward": reward, "truncated": torch.arange(steps) == steps - 1}}))
        values = by_hand(network, seen, last)
        taken = values[:-1].gather(-1, action[..., None]).sum((1, 2))
        errors.append(taken - reward - 0.99 * values[1:].amax(-1).sum(-1))
    loss = QMixerLoss(wrapped(network), VDNMixer(AGENTS, "cpu"), action_space="categorical", double_dqn=True)
    SoftUpdate(loss, tau=0.1)
    assert_close(loss(join(episodes))["loss"], torch.cat(errors).square().mean())


@sharing
def test_the_exported_agent_remembers(shared, tmp_path):
    network, seen, last = recurrent(shared), torch.randn(4, AGENTS, 5), torch.rand(4, AGENTS, ACTIONS)
    steps = TensorDict(agents={"observation": seen, "last_action": last}, batch_size=[4])
    rlcore.export_policy(wrapped(network), steps, tmp_path / "policy.pt2")
    policy = rlcore.load_policy(tmp_path / "policy.pt2")
    state = policy.initial_state(1)
    for step, expected in zip(steps.split(1), by_hand(network, seen, last), strict=True):
        outputs, state = policy(step, state)
        assert_close(outputs["agents.action_value"][0], expected)


@sharing
@pytest.mark.parametrize("centralized", [True, False])
def test_each_agents_mlp_reads_its_input_and_its_number(shared, centralized):
    network = AgentMLP(5, 2, AGENTS, share_params=shared, centralized=centralized)
    x = torch.randn(AGENTS, 5) if centralized else torch.randn(AGENTS, AGENTS, 5)
    assert len(network.agents) == (1 if shared else AGENTS)
    for row, outputs in zip(x, network(x), strict=True):
        for i, own in enumerate(outputs):
            inputs = torch.cat([row if centralized else row[i], torch.eye(AGENTS)[i]])
            assert_close(own, network.agents[0 if shared else i](inputs))


def test_wrong_inputs_are_named():
    seen = torch.zeros(2, AGENTS, 5)
    with pytest.raises(ValueError, match="no last action. Add its key"):
        recurrent(True)(seen)
    with pytest.raises(ValueError, match="one-hot"):
        recurrent(True)(seen, None, torch.zeros(2, AGENTS, dtype=torch.long))
    with pytest.raises(ValueError, match="last_action=True"):
        AgentMLP(5, ACTIONS, AGENTS)(seen, torch.zeros(2, AGENTS, ACTIONS))
    with pytest.raises(ValueError, match=r"must end in \[4, 5\]"):
        AgentMLP(5, ACTIONS, 4)(seen)


def next_differs(batch):
    batch["next", "agents", "observation"][:, 1] += 1


def mask_differs(batch):
    batch["next", "agents", "action_mask"][:, 1, :, 1:] = False


def ends_early(batch):
    batch["collector", "mask"] = torch.arange(6) < torch.tensor([[6], [3], [1]])
    batch["next", "terminated"][1, 2] = True
    batch["next", "agents", "observation"][1, 2:] = torch.nan


def starts_anew(batch):
    batch["next", "terminated"][1, 2] = True


@pytest.mark.parametrize(
    ("edit", "burn_in", "passes"),
    [
        (None, 0, 2),
        (ends_early, 0, 2),
        (mask_differs, 0, 3),
        (next_differs, 0, None),
        (starts_anew, 0, None),
        (None, 2, None),
    ],
)
def test_double_q_shares_one_pass_only_where_that_changes_no_number(edit, burn_in, passes, monkeypatch):
    seen, action = torch.randn(3, 7, AGENTS, 5), torch.zeros(3, 6, AGENTS, dtype=torch.long)
    legal = (torch.rand(3, 7, AGENTS, ACTIONS) < 0.7) | (torch.arange(ACTIONS) == 0)
    sides = TensorDict(agents={"observation": seen, "action_mask": legal}, batch_size=[3, 7])
    batch = sides[:, :-1].clone().set(("agents", "action"), action).set("next", sides[:, 1:].clone())
    batch["next"].update({"reward": torch.randn(3, 6), "terminated": torch.zeros(3, 6, dtype=torch.bool)})
    edit and edit(batch)

    class Own(RecurrentAgent):
        """A subclass is not known to be free of noise, so it gets a pass for each frame."""

    calls, gru, results = [], torch.gru, []
    monkeypatch.setattr(torch._VF, "gru", lambda *inputs: calls.append(0) or gru(*inputs), raising=False)
    for kind in (Own, RecurrentAgent):
        torch.manual_seed(0)
        network, keys = kind(5, ACTIONS, AGENTS), [("agents", name) for name in ("action", "action_value", "chosen")]
        agents = TensorDictModule(
            network, [("agents", "observation"), ("agents", "memory")], [keys[1], ("next", "agents", "memory")]
        )
        policy = TensorDictSequential(agents, QValueModule("categorical", keys[1], ("agents", "action_mask"), keys))
        loss = DQNLoss(policy, double_dqn=True)
        loss.set_group("agents")
        loss.burn_in = burn_in
        SoftUpdate(loss, tau=0.1)
        network.load_state_dict(kind(5, ACTIONS, AGENTS).state_dict())
        loss(batch.clone())
        calls.clear()
        value = loss(batch.clone())["loss"]
        results.append((value, torch.autograd.grad(value, list(network.parameters()))))
    assert_close(*results)
    assert passes in (None, len(calls))
