"""How the examples read files and the command line, and what they refuse."""

import pytest
import yaml
from examples.running import EXAMPLES, MAPPO, TEAM, rows, run, run_fresh


def options(script, arguments, folder):
    return yaml.safe_load(run(script, f"{arguments} --cfg job", folder))


def test_a_config_means_the_same_however_it_is_typed(tmp_path):
    original = (EXAMPLES / f"{MAPPO}.yaml").read_text()
    retyped = f"defaults: [_self_]\n{original}".replace("1e-3", "0.001").replace("true", "True")
    (tmp_path / "mine.yaml").write_bytes(retyped.replace("\n", "\r\n").encode("utf-8-sig"))
    assert options(MAPPO, f"--config-path {tmp_path} --config-name mine", tmp_path) == options(MAPPO, "", tmp_path)


@pytest.mark.parametrize(("script", "file"), [(MAPPO, "mine.yml"), ("multiagent/recurrent_qmix", "mine.yaml")])
def test_a_partial_file_changes_only_what_it_names(script, file, tmp_path):
    (tmp_path / file).write_text("seed: 5\ntrain:\n  lr: 0.5\n")
    expected = options(script, "", tmp_path)
    expected["seed"], expected["train"]["lr"] = 7, 0.5
    assert options(script, "-cn mine seed=7", tmp_path) == expected


def test_an_option_may_have_the_name_of_a_folder(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "mine.yaml").write_text("lr: 0.5\n")
    assert options("ppo", "-cn mine env=Acrobot-v1", tmp_path).items() >= {"env": "Acrobot-v1", "lr": 0.5}.items()


def test_a_sweep_gives_the_single_runs_wherever_it_stands(tmp_path):
    run(MAPPO, f"{TEAM} seed=1 hydra.run.dir=alone", tmp_path)
    run(MAPPO, f"hydra.sweep.dir=sweep -m seed=0,1 {TEAM}", tmp_path)
    first, second, alone = (
        [{**row, "seconds": 0, "cpu_seconds": 0} for row in rows(tmp_path / x)] for x in ("sweep/0", "sweep/1", "alone")
    )
    assert second == alone != first

    printed = run("runs", "plot sweep --metric eval_return", tmp_path)
    low, high = sorted([first[-1]["eval_return"], second[-1]["eval_return"]])
    assert f"(2 runs) | {(low + high) / 2:.2f} ({low:.2f} to {high:.2f}) |" in printed
    assert (tmp_path / "curves.png").exists()


def test_other_letters_work_under_an_ascii_locale(tmp_path):
    (tmp_path / "größe.yml").write_text("# Größe\nlogger: {project: 日本}\n", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = run_fresh("ppo_lstm", "-cn größe iterations=1 hydra.run.dir=läufe", tmp_path, environment=ascii_only)
    assert "läufe" in printed and "日本" in (tmp_path / "läufe/.hydra/config.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("train.lrr=1", "Did you mean train.lr?"),
        ("train.lr=fast", "train.lr"),
        ("train=1", "train is a section"),
        ("train.lr=${rate}", "train.lr: Interpolation key 'rate'"),
        ("loss.gamma=2", "0 to 1"),
        ("-cn nowhere", "no nowhere.yaml"),
        ("env.scenario_name=navigaton", "Did you mean navigation?"),
        ("env.scenario_name=no.such_module", "cannot be imported"),
        ("env.scenario_name=mpe2.simple_tag_v4.env", "Valid: PettingZoo's ParallelEnv"),
        ("env.scenario_name=mpe2.simple_tag_v4 env.scenario.goods=2", "goods"),
        ("env.scenario_name=transport env.scenario.n_pakages=2", "env.scenario.n_pakages is no argument"),
        ("env.scenario.max_steps=5", "Set env.max_steps"),
        ("env.scenario.terminated_truncated=true", "a setting of VMAS"),
        ("env.scenario_name=mpe2.simple_tag_v4 env.scenario.continuous_actions=true", "no discrete actions"),
        ("env.scenario_name=examples.relay eval.render=true", "no picture"),
        ("env.continuous_actions=true", "must be false"),
        ("eval.render=true", "xvfb-run"),
        ("resume=nowhere", "no checkpoint"),
        ("command=evaluate", "needs resume"),
        ("env.scenario.n_agents=500", "env.scenario.n_agents is 500"),
        ("env.scenario.n_agents=100 env.build_seconds=1", "env.scenario.n_agents=100 took over 1 s"),
        *[
            (f"{name}=1000000000000", f"{name} is 1000000000000")
            for name in ("collector.frames_per_batch", "buffer.memory_size", "model.width", "eval.evaluation_episodes")
        ],
    ],
)
def test_a_mistake_gets_a_short_message(option, hint, tmp_path):
    printed = run("multiagent/iql", f"{TEAM} {option}", tmp_path, code=1)
    assert hint in printed and len(printed.splitlines()) == 1
