"""The examples on Gymnasium's tasks for teams, and the scripts that learn from whole episodes."""

import importlib

import pytest
import torch
from examples.running import EPISODES, EXAMPLES, TEAM, rows, run
from omegaconf import OmegaConf
from torch.testing import assert_close

import rlcore

SQUAD = "env.scenario_name=examples.squad:Squad-v0"
Q, PPO = "multiagent/episodic_q", "multiagent/episodic_ppo"


@pytest.fixture
def team(monkeypatch):
    """Return a function that builds what episodic_ppo.py does, with these options."""
    for folder in (EXAMPLES, EXAMPLES / "multiagent"):
        monkeypatch.syspath_prepend(folder)
    script, episodes = importlib.import_module("episodic_ppo"), importlib.import_module("episodes")

    def build(options):
        layers = [OmegaConf.load(EXAMPLES / f"{PPO}.yaml"), OmegaConf.from_dotlist(f"{SQUAD} {options}".split())]
        return episodes.Team(OmegaConf.to_object(OmegaConf.merge(script.Config, *layers, {"compile": False})))

    build.sampled = episodes.sampled
    return build


def played(team, options):
    torch.manual_seed(0)
    one = team(options)
    return one.batch(one.play(one.games, team.sampled)), one


def test_a_batch_has_what_the_task_showed(team):
    batch, one = played(team, "model.last_action=true")
    real, length, time = batch["collector", "mask"], batch["state"][:, :1, 1], torch.arange(3.0)
    assert batch.shape == (10, 3) and real.equal(time < length) and not real.all()
    steps, agents = batch[real], batch[real]["agents"]
    assert steps["next", "state"][:, 0].equal(steps["state"][:, 0] + 1)
    assert steps["next", "terminated"][:, 0].equal((time == length - 1)[real])

    seen, action = agents["observation"], agents["action"]
    cues = torch.stack([seen[:, 0].argmax(-1), seen[:, 1, :3].argmax(-1), seen[:, 2, 0].long()], -1)
    assert seen[:, 1, 3:].eq(1).all() and not seen[:, 0, 3:].any() and not seen[:, 2, 1:].any()
    assert steps["next", "reward"][:, 0].equal((action == cues).sum(-1).float())
    assert agents["action_mask"].sum(-1).unique(dim=0).tolist() == [[2, 3, 2]] and (action[:, 0] == 2).any()
    assert steps["next", "agents", "last_action"].argmax(-1).equal(action)
    assert not batch["agents", "last_action"][:, 0].any()
    won = (action == cues).all(-1)[steps["next", "done"][:, 0]]
    assert one.games.take_endings() == [[{"battle_won": float(x)}] for x in won]


def test_the_teams_reward_is_a_sum_or_a_mean(team):
    own, total, mean = (
        played(team, f"env.scenario.own_rewards=true env.team_reward={how}")[0] for how in ("own", "sum", "mean")
    )
    assert total["next", "reward"].equal(own["next", "agents", "reward"].sum(-2))
    assert total["next", "reward"].equal(played(team, "env.team_reward=mean")[0]["next", "reward"])
    assert_close(mean["next", "reward"], total["next", "reward"] / 3)


@pytest.mark.parametrize("bootstraps", [False, True])
def test_the_limit_is_no_termination_unless_the_task_says_so(team, bootstraps):
    batch, _ = played(team, f"env.max_steps=2 env.bootstrap_at_limit={bootstraps}")
    assert batch["next", "done"][:, :, 0].unique(dim=0).tolist() == [[False, True]]
    assert batch["next", "terminated"][:, 1, 0].equal((batch["state"][:, 0, 1] == 2) & (not bootstraps))


def test_processes_play_the_same_episodes(team):
    (alone, one), (shared, other) = (played(team, f"env.processes={count}") for count in (1, 3))
    assert (alone == shared).all() and one.games.take_endings() == other.games.take_endings()


def test_without_a_state_the_observations_are_joined(team):
    batch, _ = played(team, "env.global_state=false")
    assert batch["state"].equal(batch["agents", "observation"].flatten(-2))


@pytest.mark.parametrize(
    "options",
    [
        "model.last_action=true model.shared_parameters=false model.standardize_observations=true",
        "model.recurrent=false model.centralised_critic=false env.scenario_name=examples.relay env.team_reward=own",
        "env.scenario_name=simple_speaker_listener env.max_steps=5 loss.standardize_returns=true",
    ],
)
def test_the_loss_sees_the_policy_that_played(options, tmp_path):
    run(PPO, f"{EPISODES} {SQUAD} {options} train.num_epochs=1 hydra.run.dir=.", tmp_path)
    assert all(row["max_ratio"] == pytest.approx(1, abs=1e-5) == row["mean_ratio"] for row in rows(tmp_path))


@pytest.mark.parametrize(
    ("script", "options", "seed"),
    [(Q, f"loss.algorithm={name} exploration.frames=300", seed) for seed, name in enumerate(["iql", "vdn", "qmix"])]
    + [(PPO, f"model.centralised_critic={central}", seed) for seed, central in enumerate([False, True])],
)
def test_each_baseline_wins_the_battle(script, options, seed, tmp_path):
    budget = "collector.frames=1200 eval.frames=1200 eval.evaluation_episodes=20 eval.policy=greedy train.lr=5e-3"
    small = "model.recurrent=false model.width=32 loss.gamma=0.5 loss.target_update=0.05"
    run(script, f"{SQUAD} {budget} {small} {options} seed={seed} hydra.run.dir=.", tmp_path)
    assert rows(tmp_path)[-1]["eval_battle_won"] == 1 and rows(tmp_path)[-1]["eval_return"] > 6


@pytest.mark.parametrize(
    "options",
    [
        "qmix_vdn model.standardize_observations=true eval.policy=epsilon_greedy",
        "recurrent_qmix model.shared_parameters=false model.standardize_observations=true",
        "coma model.standardize_observations=true eval.policy=sampled",
        "qplex_wqmix_qtran loss.algorithm=ow_qmix",
        "maddpg_facmac loss.algorithm=facmac loss.action_penalty=1e-3",
        "happo env.processes=2",
    ],
)
def test_the_other_scripts_take_such_a_task(options, tmp_path):
    script, _, options = options.partition(" ")
    run(f"multiagent/{script}", f"{TEAM} {SQUAD} {options} hydra.run.dir=.", tmp_path)
    last, state = rows(tmp_path)[-1], torch.load(tmp_path / "checkpoint.pt")
    assert 0 <= last["eval_battle_won"] <= 1 and 0 <= last["train_battle_won"] <= 1 and 0 < last["train_return"] <= 9
    if script == "recurrent_qmix":
        kept = state["extra"]["buffer"]["entries"]["collector"]["mask"]
        assert last["frames"] == kept.sum() < kept.numel()
        assert sum(name.startswith("local") and "weight_hh" in name for name in state["loss"]) == 3


@pytest.mark.parametrize("task", ["mpe2.simple_speaker_listener_v4", "simple_speaker_listener"])
def test_speaker_and_listener_have_one_mixer(task, tmp_path):
    run("multiagent/qmix_vdn", f"{TEAM} env.scenario_name={task} env.one_team=true hydra.run.dir=.", tmp_path)
    agents = torch.load(tmp_path / "checkpoint.pt")["extra"]["buffer"]["entries"]["agents"]
    legal = agents["action_mask"].gather(-1, agents["action"][..., None])
    assert agents["observation"].shape[1:] == (2, 11) and legal.all() and not agents["action_mask"].all()


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("ppo", "env=examples.squad:Crane-v0 envs=8 steps=16 iterations=15 epochs=3 minibatch_size=128 lr=0.01"),
        (
            "multiagent/mappo_ippo",
            "env.scenario_name=examples.squad:Crane-v0 env.scenario.agents=3 env.team_reward=own env.max_steps=2 "
            "collector.frames_per_batch=60 collector.n_iters=15 train.num_epochs=3 train.lr=0.01 "
            "eval.evaluation_interval=15 eval.evaluation_episodes=10",
        ),
    ],
)
def test_each_part_of_an_action_has_a_head_that_learns(script, options, tmp_path):
    run(script, f"{options} hydra.run.dir=.", tmp_path)
    assert rows(tmp_path)[-1]["eval_return"] > 4.6
    run("runs", "export .", tmp_path)
    policy, group = rlcore.load_policy(tmp_path / "policy.pt2"), "agents." * (script != "ppo")
    seen = torch.tensor([[0.0, 1, 0]])
    actions, _ = policy({f"{group}observation": seen.expand(1, 3, 3) if group else seen})
    assert [actions[f"{group}action.{name}"].unique().item() for name in ("arm_0", "arm_1", "on")] == [-1, 6, 1]


def test_the_statistics_are_saved_and_exported(tmp_path):
    run(Q, f"{EPISODES} {SQUAD} model.standardize_observations=true model.recurrent=true hydra.run.dir=.", tmp_path)
    run(Q, "resume=. collector.frames=300 hydra.run.dir=.", tmp_path)
    saved = torch.load(tmp_path / "checkpoint.pt")["extra"]
    entries, state = saved["buffer"]["entries"], saved["state"]
    rewards, seen = entries["reward"][:, 1:, 0][entries["real"][:, :-1]], entries["observation"][entries["real"]]
    assert len(rewards) == saved["frames"]
    assert_close((state["rewards.mean"][0], state["rewards.scale"][0]), (rewards.mean(), rewards.std(correction=0)))
    assert_close(state["observations.mean"], seen.mean((0, 1)))

    run("runs", "export .", tmp_path)
    agent = rlcore.modules.RecurrentAgent(5, 4, 3)
    weights = torch.load(tmp_path / "checkpoint.pt")["loss"]
    agent.load_state_dict({name: weights[f"local_value_network.module.0.module.{name}"] for name in agent.state_dict()})
    policy = rlcore.load_policy(tmp_path / "policy.pt2")
    inputs = {"agents.observation": seen, "agents.action_mask": torch.ones(len(seen), 3, 4, dtype=torch.bool)}
    _, after = policy(inputs, policy.initial_state(len(seen)))
    assert_close(after["agents.memory"], agent((seen - state["observations.mean"]) / state["observations.scale"])[1])


def test_a_stored_run_keeps_the_networks_that_it_was_built_with(tmp_path):
    """Its options lack those that came later, and their defaults would give other networks."""
    earlier = "model.shared_memory=true env.global_state=false"
    run(
        "multiagent/recurrent_qmix", f"{TEAM} {SQUAD} model.shared_parameters=false {earlier} hydra.run.dir=.", tmp_path
    )
    state = torch.load(tmp_path / "checkpoint.pt")
    del state["extra"]["options"]["model"]["shared_memory"], state["extra"]["options"]["env"]["global_state"]
    torch.save(state, tmp_path / "checkpoint.pt")
    printed = run("multiagent/recurrent_qmix", "resume=. collector.n_iters=3 hydra.run.dir=.", tmp_path)
    assert "with 8 rows in the replay buffer" in printed


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("env.scenario_name=Foraging-8x8-2p-2f-v9", "v9"),
        ("env.scenario_name=nowhere:Task-v0", "cannot be imported"),
        ("env.scenario_name=CartPole-v1", "run ppo.py"),
        ("env.scenario_name=examples.squad:Crane-v0 env.scenario.agents=2", "a head for each part"),
        ("env.scenario.colour=1", "colour"),
        ("env.team_reward=own", "Valid: sum, mean"),
        ("eval.policy=sampled", "Valid: greedy, epsilon_greedy"),
        ("train.buffer_size=1000000000000", "train.buffer_size is"),
        ("env.max_steps=1000000000000", "env.max_steps is"),
    ],
)
def test_a_mistake_gets_a_short_message(option, hint, tmp_path):
    printed = run(Q, option, tmp_path, code=1)
    assert hint in printed and len(printed.splitlines()) == 1
