"""What the dimensions after the batch's mean: agents, or streams of reward.

Two sizes being equal decides nothing. An entry lists agents if it lies in a group, or if it has another dimension
after theirs. Otherwise its one further dimension lists streams.
"""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import Entries
from rlcore.batch.errors import show
from rlcore.batch.keys import Key, each, is_under, join, parts
from rlcore.batch.once import once
from rlcore.functional.shapes import InputError, per_step

_VALUE_ROLES = ("value", "state_action_value", "action_value", "value_target")


class Layout:
    """The agents and the reward streams of a batch.

    Attributes:
        expects_agents: whether the estimator is one for teams, which settles what nothing else does.
    """

    def __init__(self, entries: Entries, expects_agents: bool = False) -> None:
        self.entries = entries
        self.ndim = entries.ndim
        self.expects_agents = expects_agents
        self._shown = 0  # The most dimensions of agents that a value or an advantage has had.

    def declared_dims(self, key: Key) -> int:
        """Return how many dimensions of agents an entry has by the place where it lies."""
        path = parts(key)
        for depth in range(len(path) - 1, 0, -1):
            holder = self.entries.lookup(path[:depth])
            holder = self.entries.lookup(path[:depth], ahead=True) if holder is None else holder
            if isinstance(holder, TensorDictBase) and holder.ndim > self.ndim:
                return int(holder.ndim - self.ndim)
        group = self.entries.flow_keys.group
        return int(group is not None and is_under(key, group) and self._group_lists_agents)

    @once
    def _group_lists_agents(self) -> bool:
        """A group with no batch dimension for agents has them first, unless its entries are one player's."""
        group = self.entries.flow_keys.group or ()
        if not isinstance(self.entries.lookup(group), TensorDictBase):
            return True
        action = self._action()
        agents = None if action is None else action.shape[self.ndim : self.ndim + 1]
        return any(
            x.ndim >= self.ndim + 2 and (agents is None or x.shape[self.ndim : self.ndim + 1] == agents)
            for x in map(self.entries.dense, self.entries.names(group))
            if x is not None
        )

    def _action(self) -> Tensor | None:
        found = [self.entries.lookup(key) for key in self.entries.declared.actions()]
        return next((action for action in found if isinstance(action, Tensor)), None)

    def dims_of(self, key: Key, x: Tensor) -> int:
        """Return how many dimensions of agents a stored reward, flag, mask or value has."""
        extra = x.ndim - self.ndim
        return max(min(self.declared_dims(key), extra), extra - 1) if extra > 0 else 0

    def _stored_dims(self, role: str, ahead: bool = False) -> int:
        found = self.entries.peek(role, ahead)
        return self.dims_of(*found) if found is not None and isinstance(found[1], Tensor) else 0

    @once
    def _declared(self) -> int:
        keys = self.entries.keys
        named = [key for role in _VALUE_ROLES if role in keys.defaults for key in each(getattr(keys.names, role))]
        named += self.entries.declared.actions() + ([] if keys.group is None else [join(keys.group, "reward")])
        stored = [self._stored_dims(role) for role in ("value", "value_target")]
        stored += [self._stored_dims(role, ahead=True) for role in ("reward", "done", "terminated")]
        return max([*stored, *[self.declared_dims(key) for key in named]])

    @property
    def agent_dims(self) -> int:
        """How many dimensions of agents the batch is known to have."""
        return self._shown or self._declared

    @once
    def _reward(self) -> tuple[int, int]:
        found = self.entries.peek("reward", ahead=True)
        if found is None or not isinstance(found[1], Tensor):
            return 0, 0
        agents, reward = self.dims_of(*found), found[1]
        return agents, reward.shape[-1] if reward.ndim > self.ndim + agents and reward.shape[-1] > 1 else 0

    @property
    def streams(self) -> int:
        """How many streams the reward has; 0 if it is one number."""
        return self._reward[1]

    @property
    def has_team_streams(self) -> bool:
        """Whether there are agents, and the reward is a vector that they share."""
        return bool(self.streams and not self._reward[0] and self.agent_dims)

    def lists_streams(self, value: Tensor) -> bool:
        """Say whether a value in the form of ``numbers`` has a dimension that is not one of steps or agents."""
        return value.ndim > self.ndim and value.ndim > self.ndim + self.agent_dims

    def observe_mask(self, key: Key, mask: Tensor) -> bool:
        """Learn from a mask or a weight, and say whether its place or its rank shows it to list agents."""
        dims = self.dims_of(key, mask)
        self._shown = max(self._shown, dims)
        return bool(dims)

    def observe(self, x: Tensor, lead: int = 0) -> None:
        """Learn from a critic's output, whose last dimension is never one of agents if there is another."""
        self._shown = max(self._shown, x.ndim - lead - self.ndim - 1)

    def numbers(self, key: Key, x: Tensor, lead: int = 0) -> Tensor:
        """Return a reward or a value with no last dimension of size 1, and a team's streams as ``[..., 1, streams]``.

        ``lead`` dimensions, such as an ensemble's, come before the batch's.
        """
        extra = x.ndim - lead - self.ndim
        if extra > 1:
            self.observe(x, lead)
        elif extra == 1 and x.shape[-1] > 1 and self.has_team_streams and not self.declared_dims(key):
            return x.unsqueeze(-2)
        return per_step(x, self.ndim + lead)

    def check_advantage(self, key: Key, x: Tensor) -> None:
        """Refuse an advantage outside the group whose last dimension may be the agents or the team's streams."""
        if x.ndim != self.ndim + 1 or x.shape[-1] == 1 or self.declared_dims(key):
            return
        action, value = self._action(), self.entries.keys.names.value
        grouped = any(self.declared_dims(one) for one in self.entries.declared.actions())
        if action is None or not grouped or action.shape[self.ndim : self.ndim + 1] != x.shape[-1:]:
            return
        like_the_value = not self.declared_dims(value) and (self._reward[0] or self._stored_dims("value"))
        if self.has_team_streams or not like_the_value:
            raise self.ambiguous(key, x)

    def ambiguous(self, key: Key, x: Tensor) -> InputError:
        """Return the error for an entry whose last dimension cannot be told."""
        *steps, last = x.shape
        return InputError(
            f"{show(key)} has shape {list(x.shape)}, and its last dimension may list agents or streams. For agents, "
            f"store it under their group or as {[*steps, last, 1]}. For streams that a team shares, store it as "
            f"{[*steps, 1, last]}."
        )

    def for_agents(self, flag: Tensor, group: Key, key: Key, entry: Tensor) -> bool:
        """Say whether a flag for each agent of ``group`` applies to an entry agent by agent."""
        belongs = is_under(key, group) if group else entry.ndim > flag.ndim or not entry.is_floating_point()
        return belongs and entry.shape[: flag.ndim] == flag.shape
