"""Copies of a team's task as one of torchrl's environments.

torchrl's own wrappers hold one copy, and need every agent from the first step on.
"""

from __future__ import annotations

import numpy as np
import torch
from gymnasium import spaces
from harness import heads
from roster import FLAGS, Moves
from simulators import Simulators
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase


def _action_spec(members: list[Moves], team: tuple[int, int]) -> TensorSpec:
    """An agent with fewer choices has the others masked. One with a shorter vector ignores the rest."""
    if members[0].kind == "heads":
        return heads.spec_of(members[0].heads, team)
    if members[0].kind == "index":
        return Categorical(max(moves.choices for moves in members), team)
    high = torch.ones(len(members), max(moves.width for moves in members))
    low = -high
    for place, moves in enumerate(members):
        box = spaces.flatten_space(moves.space)
        low[place, : moves.width], high[place, : moves.width] = torch.tensor(box.low), torch.tensor(box.high)
    return Bounded(low, high, low.shape).expand(*team, low.shape[-1])


def first_actions(members: list[Moves], key: tuple[str, ...]) -> dict[NestedKey, Tensor]:
    """Return where a group's indices start in the task, if that is not at 0."""
    if members[0].kind == "heads":
        return heads.first_actions(members[0].heads, key)
    starts = [moves.space.start if isinstance(moves.space, spaces.Discrete) else 0 for moves in members]
    return {key: torch.tensor(starts)} if any(starts) else {}


class ParallelGames(EnvBase):
    """Each group has an observation and a reward for each agent. Where the task has them, there are a "state", and in
    each group an ``action_mask``, the ``mask`` of the agents that are present, and their own flags.
    """

    def __init__(self, games: Simulators, device: str) -> None:
        super().__init__(batch_size=[games.copies], device=device)
        roster, self.games, self.group_map = games.roster, games, games.roster.groups
        self.first_actions: dict[NestedKey, Tensor] = {}
        # For each entry, its array and the part of that.
        self._seen: dict[NestedKey, tuple[str, tuple[object, ...]]] = {name: (name, ()) for name in FLAGS}
        self._earned: dict[NestedKey, tuple[str, tuple[object, ...]]] = {}
        specs = seen, chosen, earned, ended = [Composite(shape=self.batch_size) for _ in range(4)]
        ended.update({name: Binary(shape=(games.copies, 1), dtype=torch.bool) for name in FLAGS})
        if roster.state:
            seen["state"], self._seen["state"] = Unbounded((games.copies, roster.state)), ("state", ())
        for group, places in roster.groups.items():
            team, members = (games.copies, len(places)), [roster.moves[place] for place in places]
            features, choices = max(roster.features[place] for place in places), max(one.choices for one in members)
            for spec in specs:
                spec[group] = Composite(shape=team)
            seen[group, "observation"] = Unbounded((*team, features))
            self._seen[group, "observation"] = "observation", (places, slice(features))
            if roster.has_masks and choices:
                seen[group, "action_mask"] = Binary(shape=(*team, choices), dtype=torch.bool)
                self._seen[group, "action_mask"] = "action_mask", (places, slice(choices))
            if roster.come_and_go:
                seen[group, "mask"] = Binary(shape=team, dtype=torch.bool)
                ended[group].update({name: Binary(shape=(*team, 1), dtype=torch.bool) for name in FLAGS})
                self._seen[group, "mask"] = "mask", (places,)
                self._seen.update({(group, name): (f"own_{name}", (places, None)) for name in FLAGS})
            chosen[group, "action"] = _action_spec(members, team)
            self.first_actions.update(first_actions(members, (group, "action")))
            earned[group, "reward"] = Unbounded((*team, 1))
            self._earned[group, "reward"] = "reward", (places, None)
        self.observation_spec, self.action_spec, self.reward_spec, self.done_spec = (x.to(device) for x in specs)

    def _set_seed(self, seed: int | None) -> None:
        raise NotImplementedError("The simulators have their seed.")

    def _shown(self, entries: dict[NestedKey, tuple[str, tuple[object, ...]]]) -> TensorDict:
        shown, now = self.observation_spec.zero(), self.games.now
        return shown.update({key: torch.tensor(now[name][:, *part]) for key, (name, part) in entries.items()})

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self.games.reset(None if chosen is None else chosen.nonzero()[:, 0].tolist())
        return self._shown(self._seen)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        roster = self.games.roster
        actions = np.zeros((self.games.copies, len(roster.moves), roster.width))
        for group, places in roster.groups.items():
            names, team = list(roster.moves[places[0]].heads), (self.games.copies, len(places))
            numbers = heads.as_numbers(tensordict[group, "action"], names, team)
            actions[:, places, : numbers.shape[-1]] = numbers
        self.games.step(actions)
        return self._shown(self._seen | self._earned)

    def render(self, mode: str) -> np.ndarray:
        return self.games.render()
