"""What is done with a policy besides training it: evaluating, rendering and exporting."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

import rlcore
from harness.options import UsageError

Outcomes = dict[str, list[float]]  # a number for each episode


def episode_return(batch: TensorDictBase, key: NestedKey = "episode_reward") -> float:
    """Return the mean return, by ``RewardSum``, of the episodes that ended in the batch; NaN if none did."""
    return float(batch["next", key][batch["next", "done"].squeeze(-1)].mean())


def named_returns(name: str, by_group: Mapping[str, Tensor]) -> Outcomes:
    """Return the means over all agents' returns, ``[episodes, agents]``, and each group's if there are several."""
    each = {f"{name}_{group}": x.mean(-1).tolist() for group, x in by_group.items()} if len(by_group) > 1 else {}
    return {name: torch.cat(list(by_group.values()), -1).mean(-1).tolist(), **each}


def named_numbers(prefix: str, endings: Sequence[Mapping[str, float]]) -> Outcomes:
    """Return the numbers with which episodes ended. One that an episode lacks is 0, as in EPyMARL."""
    names = dict.fromkeys(name for one in endings for name in one)
    return {
        prefix + "info_" * name.startswith("return") + name: [one.get(name, 0.0) for one in endings] for name in names
    }


def means(outcomes: Outcomes) -> dict[str, float]:
    return {name: float(torch.tensor(values, dtype=torch.float64).mean()) for name, values in outcomes.items()}


@dataclass
class Trial:
    """A policy, acting deterministically, in the first episode of each copy of an environment.

    Attributes:
        policy: None acts at random.
        steps: the most that an episode may have.
        episodes: how often that is repeated.
        film: the name of the GIF in the run's folder.
        films_at_end: whether training ends with rendering.
        statistics: what the policy has learnt outside the loss. The run saves it.
    """

    env: EnvBase
    policy: TensorDictModuleBase | None
    steps: int
    episodes: int = 1
    film: str = "policy.gif"
    films_at_end: bool = False
    statistics: torch.nn.Module | None = None

    @torch.no_grad()
    def play(self, callback: Callable[[EnvBase, TensorDictBase], None] | None = None) -> TensorDictBase:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return self.env.rollout(self.steps, self.policy, callback, break_when_any_done=not self.env.batch_size)

    def outcomes(self) -> Outcomes:
        """Play, and return "eval_return" and any other numbers."""
        returns: dict[str, list[Tensor]] = {}
        with torch.random.fork_rng(devices=[]):
            for data in (self.play() for _ in range(self.episodes)):
                done = data["next", "done"].long()
                for key in self.env.reward_keys:
                    first = data["next", key].reshape(*data.shape, -1) * (done.cumsum(-2) == done)
                    returns.setdefault(key[0], []).append(first.sum(-2).reshape(-1, first.shape[-1]))
        return named_returns("eval_return", {group: torch.cat(each) for group, each in returns.items()})

    def evaluate(self) -> float:
        return means(self.outcomes())["eval_return"]

    def picture(self) -> Image.Image:
        if not hasattr(self.env, "render"):
            raise UsageError("This example's task cannot be drawn. Valid: evaluate, export.")
        if "mode" in inspect.signature(self.env.render).parameters:
            return Image.fromarray(self.env.render(mode="rgb_array"))
        self.env.unwrapped.render_mode = "rgb_array"  # Gymnasium's way.
        return Image.fromarray(self.env.unwrapped.render())

    def render(self, path: Path) -> None:
        pictures: list[Image.Image] = []

        def snap(*_: object) -> None:
            pictures.append(self.picture())
            pictures[-1].thumbnail((280, 280), Image.LANCZOS)

        self.play(snap)
        snap()
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=50, loop=0, optimize=True)

    def export(self, path: Path, example: TensorDictBase | None = None) -> None:
        """Write the policy, with the task's own actions: they count from its ``first_actions``, if it has those."""
        firsts = getattr(self.env, "first_actions", {})
        shifts = [TensorDictModule(partial(torch.add, other=first), [key], [key]) for key, first in firsts.items()]
        policy = TensorDictSequential(self.policy, *shifts) if shifts else self.policy
        rlcore.export_policy(policy, self.env.reset() if example is None else example, path)
