"""The one reader of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from rlcore.batch import masks
from rlcore.batch.episodes import (
    TRAJECTORY_IDS,
    check_rectangular,
    is_ragged,
    ragged_error,
    time_dim_of,
    trajectory_ends,
)
from rlcore.batch.errors import MissingEntryError, missing_entry, show
from rlcore.batch.frame import Frame
from rlcore.batch.keys import Key, KeyMap, join, parts
from rlcore.batch.segments import burn_in_steps
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, align, as_flag, per_step, widen

_HALF = (torch.float16, torch.bfloat16)
TIME_ROLE = "trajectory ids"  # Read only by estimates that follow the steps through time.
Read = tuple[str, Key | None, Any, str]  # role, key, value, the fallback that was used


class Transitions(Reducer):
    """A batch as aligned plain tensors, read on demand. The batch itself is never changed.

    Scalars have no trailing dimension of size 1, are float32 or wider, and are zero at masked steps. The
    methods of ``Reducer`` (``reduce``, ``mean``, ``keep``) leave those steps out.

    Args:
        batch: the TensorDict.
        keys: the reader's accepted keys.
        flow_keys: the keys of reward, flags and n-step counts; the estimator's, where there is one.
        optional_masks: masks that apply when the batch has them.
        required_masks: masks that the user named, each with the name of its setting.
        group_mask: whether the mask of the agent group applies.
        log: a list that receives everything that is read.
    """

    def __init__(
        self,
        batch: TensorDictBase,
        keys: KeyMap,
        flow_keys: KeyMap,
        optional_masks: Sequence[Key] = (),
        required_masks: Sequence[tuple[Key, str]] = (),
        *,
        group_mask: bool = True,
        reduction: str = "mean",
        distributed: bool = False,
        time_dim: int | None = None,
        burn_in: int = 0,
        log: list[Read] | None = None,
    ) -> None:
        super().__init__(None, None, reduction, distributed)
        check_rectangular(batch)
        self.batch = batch
        self.batch_size = batch.batch_size
        self.ndim = len(self.batch_size)
        self._ahead = self.lookup("next")
        self.keys, self.flow_keys = keys, flow_keys
        self.burn_in, self.log, self._time_dim = burn_in, log, time_dim
        self._inputs: tuple[dict[Key, Any], dict[Key, Any]] = ({}, {})
        self._flags: dict[str, Tensor | None] = {}
        self._flag_group: tuple[str, ...] = ()
        self.half_precision: torch.dtype | None = None  # The networks' inputs', if that is theirs.
        self.notes: dict[str, Any] = {}  # What one term of a loss leaves for the next.
        self.input_mask: Tensor | None = None
        self._mask_group: tuple[str, ...] = ()
        self._blanks: dict[int, Tensor] = {}
        found = [(key, self.lookup(key)) for key in optional_masks]
        found = [pair for pair in found if pair[1] is not None]
        if group_mask and flow_keys.group is not None:
            found += self._alive(flow_keys.group)
        for key, setting in required_masks:
            found.append((key, self.lookup(key)))
            if found[-1][1] is None:
                raise missing_entry(batch, key, None, f"Add it, or change {setting}.")
        if found:
            self.input_mask, self._mask_group = masks.combine(found, self.ndim)
            self.mask = self.input_mask
            if log is not None:
                log.extend(("mask", key, mask, "") for key, mask in found)
        if burn_in:  # These steps reach the networks and count in nothing, so only one mask drops them.
            counted = ~burn_in_steps(self)
            self.mask = counted if self.mask is None else masks.both(self.mask, counted, "the mask")

    def _alive(self, group: Key) -> list[tuple[Key, Tensor]]:
        key = join(group, "mask")
        mask = self.lookup(key)
        # With more dimensions than the agents have, the entry of that name is an action mask.
        if mask is None or per_step(mask, self.ndim).ndim > max(self.ndim + 1, self.lookup(group).ndim):
            return []
        return [(key, mask)]

    # Frames are made on access: a stored one would keep the batch alive in a reference cycle.
    @property
    def now(self) -> Frame:
        """The networks' inputs before the step."""
        return Frame(self, False)

    @property
    def next(self) -> Frame:
        """The networks' inputs after the step."""
        return Frame(self, True)

    @property
    def next_or_now(self) -> Frame:
        """``next``, with the current inputs where the step terminated, for uses other than a bootstrap."""

        def source(key: Key) -> Any:
            ahead, current = self.input(key, True), self.input(key, False)
            if not isinstance(ahead, Tensor) or current is None:
                return ahead
            return torch.where(self._terminal(key, ahead), current, ahead)

        return Frame(self, True, source=source)

    @property
    def time_dim(self) -> int:
        """The batch dimension along which steps follow each other."""
        return time_dim_of(self.batch, self._time_dim)

    def once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return a tensor that several terms of a loss need, computing it for the first."""
        if name not in self.notes:
            self.notes[name] = compute()
        value: Tensor = self.notes[name]
        return value

    def key(self, role: str) -> Any:
        """Return the key that plays ``role``."""
        return getattr(self.keys.names, role)

    def lookup(self, key: Key, ahead: bool = False) -> Any:
        """Return an entry just as it is stored, or ``None``. ``ahead`` looks under "next"."""
        node: Any = self._ahead if ahead else self.batch
        for name in (key,) if type(key) is str else key:
            if type(node) is TensorDict:
                node = node._tensordict.get(name)  # Several times faster than TensorDict.get.
            elif node is None or not is_tensor_collection(node):
                return None
            elif is_ragged(node, name):
                raise ragged_error(show(key))
            else:
                node = node.get(name, None)
        if type(node) is Tensor and node.is_nested:
            raise ragged_error(show(key))
        return node

    def missing(self, key: Key, role: str | None = None, fix: str = "") -> MissingEntryError:
        """Return the error for an entry that the batch lacks."""
        return missing_entry(self.batch, key, role, fix)

    def find(self, role: str, ahead: bool = False, required: bool = True) -> tuple[Key, Any]:
        """Return the key and the stored entry of a role; ``None`` if it is absent and may be."""
        flows = role in self.flow_keys.defaults and (ahead or role not in self.keys.defaults)
        keys = self.flow_keys if flows else self.keys
        candidates = keys.candidates(role)
        for key in candidates:
            value = self.lookup(key, ahead)
            if value is not None:
                if self.log is not None:
                    fallback = "" if key == candidates[0] else f"no {show(candidates[0])}"
                    self.log.append((role, join("next", key) if ahead else key, value, fallback))
                return key, value
        if required or keys.is_required(role):
            raise self.missing(join("next", candidates[0]) if ahead else candidates[0], role)
        if self.log is not None:
            self.log.append((role, None, None, "absent"))
        return candidates[0], None

    def weigh(self, required: bool) -> None:
        """Make ``reduce`` weigh steps by the batch's ``priority_weight``."""
        weights = self.find("priority_weight", required=required)[1]
        self.weights = None if weights is None else per_step(weights, self.ndim)

    def exclude(self, padding: Tensor, key: Key) -> None:
        """Also leave out ``padding``, which lies within the entry ``key`` and concerns no other input."""
        stored = self.input(key)
        if stored is not None:
            self._inputs[False][key] = masks.blank(stored, align(padding, stored.shape, "pad_mask"))
        self.mask = ~padding if self.mask is None else masks.both(self.mask, ~padding, "pad_mask")
        self._drops, self._shares = {}, {}

    def scalar(self, role: str, ahead: bool = False) -> Tensor:
        """Return a number for each step, or for each step and agent."""
        return self.tidy(self.find(role, ahead)[1])

    def tidy(self, x: Tensor) -> Tensor:
        """Give a tensor the form of ``scalar``."""
        return self.keep(widen(per_step(x, self.ndim)))

    def input(self, key: Key, ahead: bool = False) -> Any:
        """Return an entry as a network may see it: blank at masked steps, and finite in terminal states."""
        cache = self._inputs[ahead]
        if key not in cache:
            value = self.lookup(key, ahead)
            if self.log is not None and value is not None:
                self.log.append(("input", join("next", key) if ahead else key, value, ""))
            if isinstance(value, Tensor):
                if value.dtype in _HALF:
                    self.half_precision = value.dtype
                value = self._clean(key, value, ahead).contiguous()  # Some modules call view on it.
            elif isinstance(value, TensorDictBase) and (ahead or self.input_mask is not None):
                value = value.copy()
                for full, leaf in masks.leaves(key, value):
                    value.set(full[len(parts(key)) :], self._clean(full, leaf, ahead))
            cache[key] = value
        return cache[key]

    def blanked(self) -> TensorDictBase:
        """Return a shallow copy of the batch, blank at masked steps, for a module that needs all of it."""
        data = self.batch.copy()
        if self.input_mask is not None:
            for key, value in self.batch.items(True, True):
                if isinstance(value, Tensor) and value.dtype is not torch.bool:
                    data.set(key, self._clean(key, value, False))
        return data

    def _clean(self, key: Key, value: Tensor, ahead: bool) -> Tensor:
        if ahead:
            terminal = self._terminal(key, value)
            value = masks.defuse(value, terminal)
            alive = self.next_alive if self._mask_group else None
            if alive is not None:  # An agent that just died must look as it will on the following step.
                gone = masks.spread(~alive, key, value, self._mask_group, self.ndim)
                value = masks.blank(value, gone & terminal) if gone.shape[: alive.ndim] == alive.shape else value
        mask = self.input_mask
        if mask is None:
            return value
        if mask.ndim > self.ndim:
            return masks.blank(value, masks.spread(~mask, key, value, self._mask_group, self.ndim))
        if value.ndim not in self._blanks:
            dropped = self._dropped_from(mask, mask) if mask is self.mask else ~mask
            self._blanks[value.ndim] = masks.spread(dropped, key, value, (), self.ndim)
        return masks.blank(value, self._blanks[value.ndim])

    def _terminal(self, key: Key, value: Tensor) -> Tensor:
        return masks.spread(self.terminated, key, value, self._flag_group, self.ndim)

    @property
    def next_alive(self) -> Tensor | None:
        """The group's mask after the step, if the batch has one."""
        alive = self.lookup(join("next", self._mask_group, "mask")) if self._mask_group else None
        return None if alive is None else per_step(as_flag(alive), self.ndim)

    @property
    def action(self) -> Any:
        """The stored action: a tensor, or a TensorDict when the key holds several."""
        key = self.key("action")
        action = self.input(key)
        if action is None:
            raise self.missing(key, "action")
        if self.log is not None:
            self.log.append(("action", key, self.lookup(key), ""))
        return action

    @property
    def reward(self) -> Tensor:
        """The reward of each step."""
        return self.scalar("reward", ahead=True)

    def flag(self, role: str) -> Tensor | None:
        """Return "done", "terminated" or "truncated" as stored, or ``None``."""
        if role not in self._flags:
            if role == "truncated":  # It has no accepted key, and lies beside done.
                beside = [join(parts(key)[:-1], role) for key in self.flow_keys.candidates("done")]
                stored = [(key, self.lookup(join("next", key))) for key in beside]
                key, flag = ([one for one in stored if one[1] is not None] or stored)[0]
            else:
                key, flag = self.find(role, ahead=True, required=False)
            if flag is not None:
                flag = per_step(as_flag(flag), self.ndim)
                if flag.ndim > self.ndim:
                    self._flag_group = parts(key)[:-1]
            self._flags[role] = flag
        return self._flags[role]

    @property
    def terminated(self) -> Tensor:
        """The steps that do not bootstrap. Without that flag: done and not truncated."""
        terminated = self._flags.get("ended")
        if terminated is None:
            terminated = self.flag("terminated")
            if terminated is None:
                done, truncated = self.flag("done"), self.flag("truncated")
                if done is None and truncated is None:
                    self.find("done", ahead=True)
                terminated = truncated if done is None else done
                assert terminated is not None
                if truncated is not None:
                    terminated = masks.both(terminated, ~truncated, "truncated")
            elif self.flow_keys.is_required("done"):
                self.flag("done")  # A wrong key is an error even where its entry is not needed.
            self._flags["ended"] = terminated
        return terminated

    @property
    def flagged(self) -> Tensor:
        """The steps that are done, terminated or truncated."""
        flagged = self.terminated
        for role in ("done", "truncated"):
            flag = self.flag(role)
            if flag is not None:
                flagged = masks.either(flagged, flag, role)
        return flagged

    @property
    def done(self) -> Tensor:
        """The steps after which the trace is cut: any of the flags, or a change of trajectory."""
        done, ids = self.flagged, self.lookup(TRAJECTORY_IDS)
        if self.log is not None:
            self.log.append((TIME_ROLE, None if ids is None else TRAJECTORY_IDS, ids, "absent" if ids is None else ""))
        if ids is not None:
            done = masks.either(done, trajectory_ends(per_step(ids, self.ndim), self.time_dim), "traj_ids")
        return done

    def factor(self, gamma: Tensor) -> Tensor:
        """Return gamma or lambda as one number, or as one for each step."""
        if gamma.numel() > 1:
            if gamma.ndim < self.ndim or any(
                a not in (1, b) for a, b in zip(gamma.shape, self.batch_size, strict=False)
            ):
                raise InputError(
                    f"gamma or lmbda has shape {list(gamma.shape)} and the batch has size {list(self.batch_size)}. "
                    "Pass a number, or a tensor with a value for each step."
                )
            gamma = per_step(gamma.expand(self.batch_size + gamma.shape[self.ndim :]), self.ndim)
        return gamma

    def steps_to_next(self) -> Tensor | None:
        """How many environment steps each transition spans, if the batch says so."""
        steps = self.find("steps_to_next_obs", required=False)[1]
        return None if steps is None else self.keep(per_step(steps, self.ndim))
