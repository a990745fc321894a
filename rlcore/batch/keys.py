"""Accepted keys: which entry of the batch plays which role."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Literal, TypeAlias

from rlcore.batch.errors import UnknownNameError, nearest

Key: TypeAlias = str | tuple[str, ...]
Setting: TypeAlias = Key | list[Key] | Literal[False] | None  # what set_keys takes for a role

TRAJECTORY_IDS = ("collector", "traj_ids")
FLAGS = ("done", "terminated", "truncated")
_DEFAULT_GROUP = "agents"  # The mixers' default keys lie in it, and another group takes its place.
# Entries that a team may share among its agents, and those that only a team has.
SHARED_ROLES = frozenset({"reward", "done", "terminated", "loss_weight"})
TEAM_ROLES = frozenset({"priority_weight", "steps_to_next_obs", "global_value", "valid", "pad_mask", "traj_ids"})
OPTIONAL_ROLES = (*FLAGS, "traj_ids", "loss_weight")  # False turns these off.
# Entries that have the shape of the critic's value, and so belong to the team when that does.
VALUE_ROLES = frozenset({"value", "state_action_value", "advantage", "value_target", "priority"})


@dataclasses.dataclass(kw_only=True)
class BatchKeys:
    """The keys that every loss and estimator accepts, whether or not it lists them."""

    loss_weight: Key = "loss_weight"
    truncated: Key = "truncated"
    traj_ids: Key = TRAJECTORY_IDS


def team_key(default: Key) -> Key:
    """Declare an accepted key that ``set_group`` leaves with the team."""
    return dataclasses.field(default=default, metadata={"is_teams": True})


def parts(key: Key) -> tuple[str, ...]:
    """Return a key as a tuple."""
    return (key,) if isinstance(key, str) else key


def join(*keys: Key) -> Key:
    """Return one flat key; a single name is a string."""
    flat: tuple[str, ...] = ()
    for key in keys:
        flat += parts(key)
    return flat[0] if len(flat) == 1 else flat


def is_under(key: Key, prefix: Key) -> bool:
    """Say whether ``key`` is ``prefix`` or lies below it."""
    return parts(key)[: len(parts(prefix))] == parts(prefix)


def normalise(key: Any, what: str) -> Key:
    """Flatten a key that the user gave, or refuse what is not one."""
    if isinstance(key, str) and key:
        return key
    if isinstance(key, tuple) and key:
        return join(*[normalise(part, what) for part in key])
    raise TypeError(f"{what} is {key!r}. Pass a string or a tuple of strings.")


def each(keys: Setting) -> list[Key]:
    """Return the keys of a role, which has several when actions are composite."""
    return [] if keys is None or keys is False else keys if isinstance(keys, list) else [keys]


class KeyMap:
    """The accepted keys of one loss or estimator, and how each got its value.

    Attributes:
        names: the ``_AcceptedKeys`` instance that users see as ``tensor_keys``.
        chosen: the keys that the user set, by role.
        group: the agent group, if any.
        team_value: whether the critic values the team although there is a group.
    """

    def __init__(self, accepted: Any, owner: str) -> None:
        self.names = accepted()
        self.defaults: dict[str, Any] = {f.name: getattr(self.names, f.name) for f in dataclasses.fields(accepted)}
        for role, key in vars(BatchKeys()).items():
            setattr(self.names, role, self.defaults.setdefault(role, key))
        self.chosen: dict[str, Any] = {}
        self.group: Key | None = None
        self.team_value = False
        # The roles that were placed and not named, with the keys to try. A batch may lack all of them.
        self._shared: dict[str, tuple[Key, ...]] = {"truncated": (self.defaults["truncated"],)}
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        return iter(self.defaults)

    def __contains__(self, role: str) -> bool:
        return role in self.defaults

    def set(self, **keys: Any) -> None:
        """Apply ``set_keys``. Nothing changes unless every name and key is valid."""
        checked: dict[str, Any] = {}
        for role, key in keys.items():
            what = f"{self._owner}: set_keys({role}=...)"
            if role not in self:
                raise UnknownNameError(f"{what} is not an accepted key. {nearest(role, self.defaults)}")
            if isinstance(key, list):
                checked[role] = [normalise(one, what) for one in key]
            elif key is False and role in OPTIONAL_ROLES:
                checked[role] = False
            else:
                checked[role] = None if key is None else normalise(key, what)
        for role, key in checked.items():
            self._shared.pop(role, None)
            self.chosen.pop(role, None)
            if key is not None:
                self.chosen[role] = key
            setattr(self.names, role, self.defaults[role] if key is None else key)
            if key is None and role == "truncated":
                self._shared[role] = ()
        self._place_truncated()

    def _place_truncated(self) -> None:
        """Keep ``truncated`` beside ``done``, unless the user named it."""
        if "truncated" in self._shared:
            name = self.defaults["truncated"]
            done = self.candidates("done") if "done" in self else ()
            self._shared["truncated"] = tuple([join(parts(key)[:-1], name) for key in done]) or (name,)
            self.names.truncated = self._shared["truncated"][0]

    def adopt(self, **keys: Any) -> None:
        """Use the keys that the networks use, without counting them as the user's choice."""
        for role, key in keys.items():
            if role in self:
                setattr(self.names, role, key)

    def set_group(self, group: Key, written: Collection[Key], team_value: bool) -> None:
        """Move the per-agent roles under ``group``. ``written`` holds the networks' output keys."""
        # Keys that an earlier call moved into a part of this group only seem to be in place.
        is_wider = self.group is not None and self.group != group and is_under(self.group, group)
        self.group = group
        self.team_value = team_value
        teams = TEAM_ROLES | {f.name for f in dataclasses.fields(self.names) if f.metadata.get("is_teams")}
        for role, default in self.defaults.items():
            if role in teams or default is None or (team_value and role in VALUE_ROLES):
                continue
            key, leaf = getattr(self.names, role), parts(default)[-1]
            if role == "truncated" or key is False:
                continue
            placed = all(is_under(one, group) for one in each(key)) and (role in self.chosen or not is_wider)
            if role in self.chosen and (placed or isinstance(key, list) or parts(key)[-1] != leaf):
                continue  # The user named this entry, rather than only placing it.
            self.chosen.pop(role, None)
            if role in SHARED_ROLES:
                own = join(group, leaf)
                self._shared[role] = (default, own) if team_value else (own, default)
                setattr(self.names, role, self._shared[role][0])
            elif not isinstance(default, str) and parts(default)[0] == "next":
                setattr(self.names, role, join("next", group, default[1:]))
            elif not (placed or isinstance(default, str) or default[0] == _DEFAULT_GROUP):
                setattr(self.names, role, join(group, default))
            elif not placed:
                moved = [self._moved(one, group, written) for one in each(key)]
                setattr(self.names, role, moved if isinstance(key, list) else moved[0])
        self._place_truncated()

    @staticmethod
    def _moved(key: Key, group: Key, written: Collection[Key]) -> Key:
        leaf = parts(key)[-1]
        found = [one for one in written if is_under(one, group) and parts(one)[-1] == leaf]
        return found[0] if found else join(group, leaf)

    def follow(self, leader: KeyMap, roles: dict[str, str], insist: bool) -> None:
        """Take over a loss's keys. ``roles`` maps its roles to these; own choices stay unless ``insist``."""
        own_group = self.group is not None and leader.group is None
        for theirs, mine in roles.items():
            if insist or theirs in leader.chosen or not (mine in self.chosen or own_group):
                setattr(self.names, mine, getattr(leader.names, theirs))
                self.chosen.pop(mine, None)
                self._shared.pop(mine, None)
                if theirs in leader._shared:
                    self._shared[mine] = leader._shared[theirs]
        if leader.group is not None:
            self.group = leader.group
            self.team_value = leader.team_value
        self._place_truncated()

    def candidates(self, role: str) -> tuple[Key, ...]:
        """Return where to look for a role, in order: a group's reward and flags may be the team's."""
        key = getattr(self.names, role)
        shared = self._shared.get(role)
        return shared if shared is not None and shared[0] == key else (key,) if key else ()

    def is_off(self, role: str) -> bool:
        """Say whether the user turned a role off."""
        return getattr(self.names, role, None) is False

    def is_required(self, role: str) -> bool:
        """Say whether the user moved a role, so that a batch without it is a mistake."""
        key = getattr(self.names, role)
        return key is not False and role not in self._shared and key != self.defaults[role]
