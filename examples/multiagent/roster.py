"""Who plays in a task, and how what they see and do is written as arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from gymnasium import Space, spaces
from harness import heads
from harness.options import UsageError

Arrays = dict[str, np.ndarray]
FLAGS = ("done", "terminated", "truncated")
MOST_CHOICES = 100_000


def flat(space: Space, seen: object) -> np.ndarray:
    """Return an observation as a vector, with indices one-hot and pictures from 0 to 1."""
    if type(seen) is np.ndarray and seen.dtype == np.float32 and seen.ndim == 1 and type(space) is spaces.Box:
        return seen  # The usual case, without the slower checks below.
    if isinstance(space, spaces.Dict):
        return np.concatenate([flat(part, seen[key]) for key, part in space.items() if key != "action_mask"])
    if isinstance(seen, Mapping):  # As in PettingZoo's tutorial, the space may leave out the action mask.
        seen = seen["observation"]
    if not isinstance(space, spaces.Box):
        return spaces.flatten(space, seen)
    return np.ravel(seen) / 255 if space.dtype == np.uint8 and space.high.flat[0] == 255 else np.ravel(seen)


def _joined_mask(space: Space, mask: object) -> np.ndarray:
    """Return a mask in the order of the space's heads. Its parts are named, listed or joined. None allows all."""
    if mask is None:
        return np.ones(sum(getattr(head, "n", 0) for head in heads.heads_of(space).values()), bool)
    if isinstance(mask, Mapping):
        if not isinstance(space, spaces.Dict) or mask.keys() - space.keys():
            raise UsageError(f"An action_mask has the parts {list(mask)}. Valid: those of {space}.")
        parts = [(part, mask.get(name)) for name, part in space.items()]
    elif isinstance(mask, tuple | list) and any(one is None or not np.isscalar(one) for one in mask):
        own = space if isinstance(space, spaces.Tuple) else heads.heads_of(space).values()
        if isinstance(space, spaces.Dict) or len(own) != len(mask):
            raise UsageError(f"An action_mask lists {len(mask)} parts. Valid: those of {space}, named as there.")
        parts = list(zip(own, mask, strict=True))
    else:
        return np.ravel(mask).astype(bool)
    return np.concatenate([_joined_mask(*part) for part in parts])


class Moves:
    """One agent's actions. With ``separate``, an action that has parts keeps a head for each.

    Attributes:
        kind: "index", for one choice among all combinations; "vector"; or "heads".
        choices: the length of its action mask.
        width: how many numbers an action has.
    """

    def __init__(self, space: Space, separate: bool) -> None:
        self.space, self.heads = space, heads.heads_of(space)
        self.sizes = [int(head.n) for head in self.heads.values() if isinstance(head, spaces.Discrete)]
        self.width, self.choices = sum(map(heads.width, self.heads.values())), sum(self.sizes)
        if separate and "" not in self.heads:
            self.kind = "heads"
        elif len(self.sizes) == len(self.heads) and math.prod(self.sizes) <= MOST_CHOICES:
            self.kind, self.width, self.choices = "index", 1, math.prod(self.sizes)
        elif not self.sizes and all(head.is_bounded() for head in self.heads.values()):
            self.kind = "vector"
        else:
            raise UsageError(
                f"The action space is {space}. Valid: up to {MOST_CHOICES:,} combinations of choices, or bounded "
                "floats. mappo_ippo.py and happo.py take a head for each part."
            )

    def action(self, numbers: list[float]) -> object:
        """Return the task's action. The numbers may have padding at their end."""
        if self.kind == "index" and len(self.sizes) > 1:
            numbers = np.unravel_index(int(numbers[0]), self.sizes)
        return heads.assembled(self.space, iter(numbers))

    def legal(self, mask: object) -> np.ndarray:
        """Return which choices a game's mask allows. If it allows none, or there is no mask, all are allowed."""
        if mask is None or not self.sizes:
            return np.ones(self.choices, bool)
        joined = _joined_mask(self.space, mask)
        if len(joined) != sum(self.sizes):
            raise UsageError(f"An action_mask has {len(joined)} entries. Valid for {self.space}: {sum(self.sizes)}.")
        parts = [part | ~part.any() for part in np.split(joined, np.cumsum(self.sizes)[:-1])]
        return np.concatenate(parts) if self.kind == "heads" else reduce(np.logical_and.outer, parts).ravel()


@dataclass
class Roster:
    """All agents of a task, in one order. Their arrays are padded with zeros to the longest agent's.

    Attributes:
        groups: the places of each group's agents.
        features: the size of each agent's observation.
        state: the size of the task's own global state, or 0.
        has_masks: whether an action can be illegal.
        come_and_go: whether an agent can be absent.
        has_one_reward: whether the task gives the team a reward, and not each agent.
    """

    groups: dict[str, list[int]]
    features: list[int]
    moves: list[Moves]
    state: int = 0
    has_masks: bool = False
    come_and_go: bool = False
    has_one_reward: bool = False

    def __post_init__(self) -> None:
        for places in self.groups.values():
            first, *others = (self.moves[place] for place in places)
            for other in others:
                if other.kind != first.kind or (first.kind == "heads" and other.space != first.space):
                    raise UsageError(
                        f"One team cannot have both {first.space} and {other.space} as actions. Valid: choices for "
                        "all, vectors for all, or the same parts for all."
                    )
                self.has_masks |= other.choices != first.choices
        self.width = max(moves.width for moves in self.moves)
        self.choices = max(moves.choices for moves in self.moves)

    def arrays(self, copies: int) -> Arrays:
        """Return zeros for all that these copies of the task show after a step. The flags of "own" are each agent's."""
        team = (copies, len(self.moves))
        return {
            "observation": np.zeros((*team, max(self.features)), np.float32),
            "state": np.zeros((copies, self.state), np.float32),
            "mask": np.zeros(team, bool),
            "action_mask": np.zeros((*team, self.choices), bool),
            "reward": np.zeros(team, np.float32),
            **{flag: np.zeros((copies, 1), bool) for flag in FLAGS},
            **{f"own_{flag}": np.zeros(team, bool) for flag in FLAGS},
        }
