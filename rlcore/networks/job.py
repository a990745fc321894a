"""One call of one network on one frame: the entries that it gets, and the rows on which it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from rlcore.batch.entries import is_nested, leaves
from rlcore.batch.keys import Key, is_under, join
from rlcore.batch.transitions import Frame
from rlcore.networks.call import Call
from rlcore.networks.calling import marker_keys, run_module, state_keys
from rlcore.networks.failures import FAILURES, explained
from rlcore.networks.scope import Scope
from rlcore.networks.sequences import recurrent
from rlcore.networks.sequences.batch_stats import on_real_rows, on_single_steps
from rlcore.networks.sequences.memory import Behaviour
from rlcore.networks.sequences.sequence_call import Work
from rlcore.networks.weights.members import Member

T = TypeVar("T")


@dataclass(slots=True)
class Job:
    """What is to be run, on what, and on which terms.

    Attributes:
        name: the attribute of the loss that holds the network.
        whole: the user's module.
        member: that module or some of its stages, and the store of its tensors.
        supply: for each entry that another network computes, what returns that network's outputs on a frame.
        done: what the stages before these wrote.
    """

    name: str
    whole: Any
    member: Member
    frame: Frame
    call: Call
    supply: Mapping[Key, Callable[[Frame], dict[Key, Any]]]
    behaviour: Behaviour
    done: dict[Key, Any] = field(default_factory=dict)

    def values(self, also: Sequence[Key] = ()) -> dict[Key, Any]:
        """Return the entries that the member reads, flat."""
        module, frame = self.member[0], self.frame
        step, values = frame.step, {}
        memory = marker_keys(module) + state_keys(module) if frame.is_next else ()
        for key in (*module.in_keys, *also):
            if key in memory and not step.entries.has(key, True):  # The history has it.
                continue
            if key in self.supply and not any(is_under(name, key) for name in frame.written):
                values.update(self._supplied(key, frame))
                continue
            # Where both networks encode an observation in place, each starts from the stored one.
            is_own = key in frame.revised and key in self.whole.out_keys and key not in self.done
            value = step.input(key, frame.is_next) if is_own else frame.get(key)
            if isinstance(value, Tensor) or not (value is None or is_nested(value)):
                values[key] = value
                continue
            values.update([] if value is None else leaves(key, value))
            fresh = {name: leaf for name, leaf in frame.written.items() if is_under(name, key)}
            values.update(fresh)
            is_observed = frame.is_next and step.entries.has(key)
            is_observed = is_observed and not any(is_under(x, key) for x in self.whole.out_keys)
            if value is None and not fresh and (key in also or is_observed):
                raise step.missing(join("next", key) if frame.is_next else key)
        return values

    def _supplied(self, key: Key, frame: Frame) -> dict[Key, Any]:
        return {name: x for name, x in self.supply[key](frame).items() if is_under(name, key)}

    def scope(self, values: dict[Key, Any]) -> Scope:
        """Return the entries in the frame's own shape."""
        return Scope(values, self.frame.batch_size, self.frame.step)

    @property
    def reshapes(self) -> bool:
        """Whether the member must see something other than the frame's own rows."""
        behaviour, step = self.behaviour, self.frame.step
        if behaviour.time != "none" or behaviour.one_step:
            return bool(step.ndim)
        return self.takes_statistics and bool(step.ndim) and step.masks.real is not None

    @property
    def takes_statistics(self) -> bool:
        """Whether a row's output depends on the other rows of this call."""
        return self.behaviour.batch_statistics and self.whole.training

    def outputs(self, values: dict[Key, Any], wanted: Key | None = None) -> dict[Key, Any]:
        """Return what the member writes. ``wanted`` is the only output that will be read, if there is one."""
        module, store = self.member
        return self.written(lambda call, scope: run_module(module, store, scope, call, wanted), values)

    def written(self, work: Work, values: dict[Key, Any]) -> dict[Key, Any]:
        """Return what ``work`` writes at each step of the frame."""
        self.call.moves_objects = self.behaviour.batch_statistics and not self.call.is_stock
        if not self.reshapes:
            scope = self.scope(values)
            self.guarded(work, scope)
            return scope.written
        run, frame, behaviour = self._runner(work), self.frame, self.behaviour
        if behaviour.time == "none" and behaviour.one_step:
            return dict(
                on_single_steps(
                    values, partial(run, self.call), frame.step, behaviour.arrangement, self.takes_statistics
                )
            )
        if behaviour.time == "none":
            return on_real_rows(self.call, values, frame.batch_size, run, frame.step)
        self.call.in_runs = True
        supplied = [key for key in self.member[0].in_keys if key in self.supply]
        if supplied:
            frame = frame.with_entries(
                {name: x for name, x in values.items() if any(is_under(name, k) for k in supplied)}
            )
            now, apart = Frame(frame.step, False), [key for key in supplied if frame.is_next or key in frame.acted]
            frame.past = {name: x for key in apart for name, x in self._supplied(key, now).items()}
        return dict(recurrent.unroll(self.name, self.member[0], self.call, run, frame, values, behaviour))

    def _runner(self, work: Work) -> Work:
        return lambda call, scope: self.guarded(work, scope, call)

    def guarded(self, work: Callable[[Call, Scope], T], scope: Scope, call: Call | None = None) -> T:
        """Do the work, and turn a failure that the batch caused into an error that names the entry."""
        try:
            return work(call or self.call, scope)
        except FAILURES as error:
            raise self.explained(error, scope)  # noqa: B904

    def explained(self, error: Exception, scope: Scope) -> Exception:
        """Return the error to raise for a failed call."""
        return explained(error, self.name, self.member[0], scope, self.frame)
