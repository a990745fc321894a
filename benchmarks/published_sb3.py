"""Trains Stable-Baselines3 with the settings of the examples' MuJoCo files, as far as it has them.

python benchmarks/published_sb3.py ppo|sac|td3 SEED FOLDER

It writes FOLDER/metrics.csv, as the examples do. ``published.py`` calls it.
"""

from __future__ import annotations

import csv
import sys
import time
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

TASK, EPISODES = "HalfCheetah-v4", 10


def ppo(seed: int) -> tuple[BaseAlgorithm, VecEnv, list[int]]:
    """Return the model, its test environments, and the steps between one evaluation and the next."""
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(TASK, 64, seed)),
        learning_rate=3e-4,
        n_steps=32,
        batch_size=64,
        n_epochs=10,
        normalize_advantage=False,
        vf_coef=0.25,
        policy_kwargs={"net_arch": [64, 64], "log_std_init": -0.5},
        seed=seed,
    )
    # The published run anneals over ten times as many steps as are compared.
    model.lr_schedule = lambda _: 3e-4 * (1 - model.num_timesteps / 3_072_000)
    test_env = VecNormalize(make_vec_env(TASK, EPISODES, seed + 1000), training=False, norm_reward=False)
    return model, test_env, [30_720] * 10


def off_policy(algorithm: str, seed: int) -> tuple[BaseAlgorithm, VecEnv, list[int]]:
    env = make_vec_env(TASK, 1, seed)
    shared = {"train_freq": 100, "gradient_steps": 100, "policy_kwargs": {"net_arch": [256, 256]}, "seed": seed}
    if algorithm == "sac":
        model = SAC("MlpPolicy", env, learning_rate=1e-3, learning_starts=10_000, ent_coef=0.2, **shared)
    else:
        noise = NormalActionNoise(np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.1))
        model = TD3("MlpPolicy", env, learning_rate=3e-4, learning_starts=25_000, action_noise=noise, **shared)
    return model, make_vec_env(TASK, EPISODES, seed + 1000), [model.learning_starts + 5000] + [5000] * 5


def main(algorithm: str, seed: int, folder: Path) -> None:
    torch.set_num_threads(1)
    model, test_env, stretches = ppo(seed) if algorithm == "ppo" else off_policy(algorithm, seed)
    rows, start = [], time.perf_counter()
    for steps in stretches:
        model.learn(steps, reset_num_timesteps=False)
        if isinstance(test_env, VecNormalize):
            sync_envs_normalization(model.get_env(), test_env)
        score, _ = evaluate_policy(model, test_env, EPISODES, deterministic=algorithm != "ppo")
        rows.append((model.num_timesteps, time.perf_counter() - start, score))
        print(*rows[-1], flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "metrics.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("frames", "seconds", "eval_return"), *rows])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
