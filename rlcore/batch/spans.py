"""Makes transitions that span several steps: n-step returns, and a player's turn with the wait that follows it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import Declarations, Entries
from rlcore.batch.errors import MissingEntryError, name_owner, show
from rlcore.batch.inputs import over
from rlcore.batch.keys import FLAGS, TRAJECTORY_IDS, BatchKeys, Key, KeyMap, is_under, join, normalise, parts
from rlcore.batch.n_step_flags import NOT_SPANNED, STEPS
from rlcore.batch.transitions import Transitions
from rlcore.functional.host import refuse_if
from rlcore.functional.shapes import InputError, align, any_to, as_flag, check_unit_interval, per_step, widen

__all__ = ["join_turns", "n_step"]

_NOT_STATE = (*FLAGS, "reward", "index", "action", "collector")
_STATES = ("recurrent_state", "hidden")
_NOT_OBSERVED = ("is_init", "step_count", *_STATES)
_ALWAYS_STATE = ("observation", "pixels", "mask", "action_mask")


@dataclass
class _Keys(BatchKeys):
    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"


@contextmanager
def _signed(owner: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MissingEntryError) as error:
        name_owner(error, owner)
        raise


def _listed(keys: Sequence[Key], what: str) -> list[Key]:
    return [normalise(key, what) for key in ([keys] if isinstance(keys, str) else keys)]


class _Steps:
    """A batch in time order, whose "next" entries can be moved between its steps.

    Attributes:
        rewards: the keys, under "next", of what adds up.
        flags: the keys, under "next", of the flags.
        continues: the steps whose successor in the batch is their episode's next.
        stops: the steps at which one of the user's own flags is raised.
    """

    def __init__(
        self,
        batch: TensorDictBase,
        reward_keys: Sequence[Key] | None,
        done_keys: Sequence[Key],
        traj_key: Key | None,
        time_dim: int | None,
        group: Key | None = None,
    ) -> None:
        keys = KeyMap(_Keys, "")
        if group is not None:
            keys.set_group(group, (), team_value=False)
        if traj_key is not None:
            keys.set(traj_ids=traj_key)
        self.step = step = Transitions(batch, keys, keys, "auto", time_dim=time_dim, in_sequence=True)
        self.batch = batch
        self.dim = step.time_dim
        if step.lookup(STEPS) is not None:
            raise InputError(f"the batch has {show(STEPS)}, so its transitions span steps already. Pass single steps.")
        stored = [] if step.lookup("next") is None else step.entries.names(ahead=True)
        self.flags: list[Key] = [key for key in stored if parts(key)[-1] in FLAGS]
        self.rewards: list[Key] = [key for key in stored if parts(key)[-1] == "reward"]
        if reward_keys is not None:
            self.rewards = _listed(reward_keys, "a reward key")
        for key in self.rewards or ["reward"]:
            if step.lookup(key, ahead=True) is None:
                raise step.missing(join("next", key), None, "Add it, or name the rewards with reward_keys=[...].")
        if not self.flags:
            raise step.missing(("next", "done"), None, "Add it, so that episodes can be told apart.")
        refuse_if(step.timeline.lost_order, "the batch is shuffled. Pass steps in time order, before they are sampled.")
        self.stops = step.entries.never()
        self._own_flags = _listed(done_keys, "a done key")
        for key in self._own_flags:
            if step.lookup(key, ahead=True) is None:
                raise step.missing(join("next", key), None, "Add it, or leave it out of done_keys.")
            self.stops = self.stops | any_to(as_flag(self.ahead(key)), step.ndim)
        self._states = [key for key in stored if key not in self.flags + self.rewards]
        self.continues = step.timeline.continues & ~step.timeline.cuts
        self.times = step.timeline.positions(self.continues).expand(batch.batch_size)

    def ahead(self, key: Key) -> Tensor:
        """Return an entry under "next"."""
        entry: Tensor = self.step.lookup(key, ahead=True)
        return entry

    def could_be_read(self) -> list[Key]:
        """Return the other entries under "next" that a loss might take for its reward or a flag."""
        entries, others = self.step.entries, [key for key in self._states if key not in self._own_flags]
        others = [key for key in others if parts(key)[-1] not in (*_ALWAYS_STATE, "is_init", "step_count")]
        found = {key: entries.dense(key, ahead=True) for key in others}
        return [
            key
            for key, x in found.items()
            if x is not None and (not entries.has(key) or x.ndim == self.step.ndim or x.shape[-1] == 1)
        ]

    def at(self, x: Tensor, times: Tensor) -> Tensor:
        """Return for each step the entry at another time of its row."""
        return x.gather(self.dim, over(times, x).expand(x.shape))

    def next_at(self, times: Tensor) -> TensorDictBase:
        """Return the "next" entries from other times. Those that a compact batch leaves out are filled in."""
        ahead, inputs = self.batch["next"].copy(), self.step.inputs
        entries = self.step.entries
        is_compact = not any(entries.has(key) and not parts(key)[-1].startswith(_NOT_OBSERVED) for key in self._states)
        for key in entries.names():
            now, stored = entries.dense(key), entries.dense(key, ahead=True)
            if now is None or parts(key)[0] == "next" or any(part in _NOT_STATE for part in parts(key)):
                continue
            # A compact collector leaves zeros in the place of the next recurrent state.
            if stored is not None and not (is_compact and parts(key)[-1].startswith(_STATES) and not stored.any()):
                ahead.set(key, inputs.completed(key, stored))
            elif is_compact or any(part in _ALWAYS_STATE for part in parts(key)):
                holder = parts(key)[:-1]
                if holder and ahead.get(holder, None) is None:
                    ahead.set(holder, self.batch[holder].empty())
                ahead.set(key, torch.where(over(self.continues, now), self.step.timeline.following(now), now))
        places = torch.arange(times.numel(), device=times.device).view(times.shape)
        found: TensorDictBase = ahead.reshape(-1)[self.at(places, times).flatten()].reshape(times.shape)
        return found

    def with_next(self, ahead: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of the batch with other "next" entries, and one id for each trajectory."""
        result, ids = self.batch.copy().set("next", ahead), self.step.timeline.first_ids()
        key = self.step.keys.names.traj_ids or TRAJECTORY_IDS
        return result if ids is None else result.set(key, ids.view(self.batch[key].shape))


class _Ending:
    """Finds, window by window, where each agent of one group ends its own episode.

    Attributes:
        ended: the agents that have, within the window so far.
        flags: their flags at that step.
    """

    def __init__(self, steps: _Steps, group: tuple[str, ...]) -> None:
        self.steps = steps
        self.group = group
        ndim = steps.step.ndim
        self.stored = {key: as_flag(steps.ahead(key)) for key in steps.flags if parts(key)[:-1] == group}
        named = {parts(key)[-1]: per_step(flag, ndim) for key, flag in self.stored.items()}
        self.done = torch.stack(list(named.values())).any(0)
        never = torch.zeros_like(self.done)
        terminated = named.get("terminated", self.done & ~named.get("truncated", never))
        # After a time limit an agent needs its own next state, and a team's reward would go on without it.
        has_reward = any(is_under(key, group) for key in steps.rewards)
        self.stops = self.done & ~terminated if has_reward else self.done
        mask = steps.step.lookup(join(group, "mask"))
        fits = isinstance(mask, Tensor) and mask.numel() == never.numel()
        self.acting = as_flag(mask).reshape(never.shape) if fits else ~never
        self.returns = self._returns() if fits else never
        self.has_acted = never
        self.ended = never
        self.flags = {key: torch.zeros_like(flag) for key, flag in self.stored.items()}

    def _returns(self) -> Tensor:
        """Flag the agents that act in a step's next state, or in the one after that."""
        steps, following = self.steps, self.steps.step.timeline.following
        goes_on, stored = over(steps.continues, self.acting), steps.step.lookup(join(self.group, "mask"), ahead=True)
        later = following(self.acting, 0) & goes_on if stored is None else as_flag(stored).reshape(self.acting.shape)
        return (following(self.acting, 0) | following(later, 0)) & goes_on

    def advance(self, times: Tensor, inside: Tensor) -> Tensor:
        """Take in one more step of each window, and flag the windows that must stop there."""
        at = self.steps.at
        # PettingZoo flags an agent as done before it has joined, so only one that has acted can end.
        self.has_acted = self.has_acted | at(self.acting, times)
        is_open = ~self.ended & over(inside, self.ended)
        for key, flag in self.stored.items():
            self.flags[key] = torch.where(is_open.reshape(flag.shape), at(flag, times), self.flags[key])
        ending = is_open & self.has_acted & at(self.done, times)
        self.ended = self.ended | ending
        # One that acts again counts for its team again, which a window that has dropped it would miss.
        return any_to((ending & at(self.stops, times)) | (self.ended & at(self.returns, times)), inside.ndim)


def _discounts(gamma: float | Sequence[float], reward: Tensor, key: Key, ndim: int) -> Tensor:
    gammas = (
        list(gamma) if isinstance(gamma, Sequence) else torch.as_tensor(gamma, dtype=torch.float64).flatten().tolist()
    )
    for one in gammas:
        check_unit_interval(one, "gamma")
    if len(gammas) != 1 and (reward.ndim == ndim or reward.shape[-1] != len(gammas)):
        raise InputError(
            f"gamma has {len(gammas)} values and {show(join('next', key))} has shape {list(reward.shape)}. Pass one "
            "number, or one for each stream."
        )
    return torch.tensor(gammas, dtype=reward.dtype, device=reward.device)


def n_step(
    batch: TensorDictBase,
    n: int,
    gamma: float | Sequence[float],
    *,
    reward_keys: Sequence[Key] | None = None,
    done_keys: Sequence[Key] = (),
    traj_key: Key | None = None,
    time_dim: int | None = None,
) -> TensorDictBase:
    """Return a batch in which each transition spans up to ``n`` steps (Sutton and Barto, 2018, chapter 7)::

        reward = r_t + gamma r_{t+1} + ... + gamma^(k-1) r_{t+k-1},    next = s_{t+k},    steps_to_next_obs = k

    ``k`` is less than ``n`` where the episode or the batch ends first. The flags are those of the last of the
    ``k`` steps, or of the step at which an agent's own episode ends. Reads the rewards and flags under "next",
    trajectory ids and masks. Writes all of "next", and ``steps_to_next_obs``, into a shallow copy. A loss's own
    ``n_step`` calls this with its keys and gamma. Other entries that could serve as a reward or a flag are listed under
    "not_spanned", and a loss that reads one of those refuses the batch.

    >>> from tensordict import TensorDict
    >>> ahead = {"observation": [1, 2, 3], "reward": torch.ones(3), "terminated": [False, False, True]}
    >>> spanned = n_step(TensorDict(observation=[0, 1, 2], next=ahead, batch_size=[3]), 2, 0.5)
    >>> [spanned["next", name].tolist() for name in ("observation", "reward", "terminated")]
    [[2, 3, 3], [1.5, 1.5, 1.0], [False, True, True]]

    Args:
        batch: steps in time order. A compact batch gets its next observations.
        n: the most steps that a transition spans.
        gamma: the loss's discount, or a tuple with one for each reward stream.
        reward_keys: the entries under "next" that add up; by default all that are named "reward".
        done_keys: further flags under "next" at which a transition ends, such as "end-of-life".
        traj_key: the trajectory ids, if they are not the collector's.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
    """
    with _signed("n_step"):
        if isinstance(n, bool) or not isinstance(n, int) or n < 1:
            raise InputError(f"n is {n!r}. Pass a number of steps, 1 or more.")
        steps = _Steps(batch, reward_keys, done_keys, traj_key, time_dim)
        rewards = {key: widen(steps.ahead(key)) for key in steps.rewards}
        discounts = {key: _discounts(gamma, reward, key, batch.ndim) for key, reward in rewards.items()}
        groups = dict.fromkeys(parts(key)[:-1] for key in steps.flags if len(parts(key)) > 1)
        endings = [_Ending(steps, group) for group in groups]
        totals = {key: torch.zeros_like(reward) for key, reward in rewards.items()}
        times, inside = steps.times, torch.ones_like(steps.continues)
        for power in range(min(n, batch.batch_size[steps.dim])):
            times = times + inside if power else times
            for key, reward in rewards.items():
                earning = over(inside, reward)
                for ending in endings:
                    if is_under(key, ending.group):
                        earning = earning & ~align(ending.ended, reward.shape, "done")
                totals[key] = torch.where(
                    earning, totals[key] + discounts[key] ** power * steps.at(reward, times), totals[key]
                )
            stops = [ending.advance(times, inside) for ending in endings]
            inside = inside & steps.at(steps.continues & ~steps.stops, times)
            for stop in stops:
                inside = inside & ~stop
        ahead = steps.next_at(times)
        for key, total in totals.items():
            ahead.set(key, total)
        for key, flag in [item for ending in endings for item in ending.flags.items()]:
            ahead.set(key, flag.to(steps.ahead(key).dtype))
        spanned = steps.with_next(ahead).set(STEPS, times - steps.times + 1)
        for key in steps.could_be_read():
            spanned.set(join(NOT_SPANNED, key), torch.ones_like(inside))
        return spanned


def n_step_for(batch: TensorDictBase, n: int, gamma: Tensor, keys: KeyMap, time_dim: int | None) -> TensorDictBase:
    """Return ``n_step`` with the reward, the flags and the ids that a reader with these keys reads."""
    stored = Entries(batch, keys, keys, Declarations(), None).names(ahead=True) if "next" in batch.keys() else []
    own = [key for key in keys.candidates("reward") if key in stored] or keys.candidates("reward")[:1]
    rewards = dict.fromkeys([*own, *[key for key in stored if parts(key)[-1] == "reward"]])
    flags = [
        key for role in FLAGS if not keys.is_off(role) for key in keys.candidates(role) if parts(key)[-1] not in FLAGS
    ]
    ids = keys.names.traj_ids if keys.is_required("traj_ids") else None
    return n_step(
        batch, n, gamma.flatten().tolist(), reward_keys=list(rewards), done_keys=flags, traj_key=ids, time_dim=time_dim
    )


def join_turns(
    batch: TensorDictBase,
    group: Key,
    *,
    reward_keys: Sequence[Key] | None = None,
    done_keys: Sequence[Key] = (),
    traj_key: Key | None = None,
    time_dim: int | None = None,
) -> TensorDictBase:
    """Return one transition for each move of a group's players, from that move to the same player's next::

        reward = the sum of the player's rewards from its move until its next,    next = the state before that move

    So a one-step loss such as ``DQNLoss`` learns a turn-based game, with one discount for each move. A game that
    ends while the player waits ends the transition, with its flags. A move whose sequel is not in the batch is left
    out. Reads ``(group, "mask")``, which says whose turn it is, the rewards and flags under "next", and trajectory
    ids. Returns a flat batch of the moves, in their order. Its ``shifted_valid`` leaves out the players who wait.

    >>> from tensordict import TensorDict
    >>> player = TensorDict(mask=[[True], [False], [True], [False]], batch_size=[4, 1])
    >>> ahead = {"player": {"reward": [[0.0], [0.0], [0.0], [-1.0]]}, "done": [False, False, False, True]}
    >>> moves = join_turns(TensorDict(player=player, next=ahead, batch_size=[4]), "player")
    >>> moves["next", "player", "reward"].flatten().tolist(), moves["next", "done"].tolist()
    ([0.0, -1.0], [False, True])

    Args:
        batch: steps in time order. A compact batch gets its next observations.
        group: the players' group. Players of one group who move together must move together next, too.
        reward_keys: the entries under "next" that add up; by default all that are named "reward".
        done_keys: further flags under "next" at which a transition ends, such as "end-of-life".
        traj_key: the trajectory ids, if they are not the collector's.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
    """
    with _signed("join_turns"):
        group = normalise(group, "join_turns: the group")
        steps = _Steps(batch, reward_keys, done_keys, traj_key, time_dim, group)
        step, dim = steps.step, steps.dim
        acting, turn_next = step.masks.acted, step.masks.acting_next
        if step.masks.acting is None or acting is None or turn_next is None:
            raise step.missing(join(group, "mask"), None, "It must say whose turn it is: pass use_mask=True.")
        unknown = step.masks.next_mask_is_unknown
        shape = (*batch.batch_size, -1)
        acting, turn_next, done = (x.reshape(shape) for x in (acting, turn_next, step.flags.flagged))
        complete = (
            done | steps.stops.unsqueeze(-1) | (turn_next if unknown is None else turn_next & ~unknown.unsqueeze(-1))
        )
        # Each player's transition closes at the first step, from its move on, that completes it or has no successor.
        closes = complete | ~steps.continues.unsqueeze(-1)
        times = steps.times.unsqueeze(-1).expand(closes.shape)
        closing = times.masked_fill(~closes, times.shape[dim]).flip(dim).cummin(dim).values.flip(dim)
        last, first = closing.masked_fill(~acting, -1).amax(-1), closing.masked_fill(~acting, times.shape[dim]).amin(-1)
        moved = acting.any(-1)
        refuse_if(
            (moved & (first != last)).any(),
            f"players of {show(group)} move together and then apart. Give each of them a group of its own.",
        )
        last = torch.where(moved, last, steps.times)
        kept = moved & (steps.at(complete.expand(acting.shape), last) | ~acting).all(-1)
        ahead = steps.next_at(last)
        for key in steps.rewards:
            reward = widen(steps.ahead(key))
            total = reward
            for later in range(1, int((last - steps.times).max()) + 1):
                earned = steps.at(reward, torch.minimum(steps.times + later, last))
                total = torch.where(over(steps.times + later <= last, reward), total + earned, total)
            ahead.set(key, total)
        joined = steps.with_next(ahead)
        if acting.shape[-1] > 1:  # The span is no transition of those who wait, and no bootstrap reads them.
            joined.set("shifted_valid", acting)
        if step.timeline.ids is None:  # Flattening must not let a return run from one row into the next.
            starts = step.timeline.preceding(~steps.continues, True).movedim(dim, -1)
            joined.set(TRAJECTORY_IDS, (starts.flatten().cumsum(0) - 1).view(starts.shape).movedim(-1, dim))
        places = torch.arange(kept.numel(), device=kept.device).view(kept.shape)
        return joined.reshape(-1)[places.movedim(dim, -1)[kept.movedim(dim, -1)]]
