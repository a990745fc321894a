"""The one interface through which a loss calls a network, an ensemble, or their targets."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlcore.batch.entries import leaves
from rlcore.batch.errors import MissingEntryError, show
from rlcore.batch.frame import Frame
from rlcore.batch.keys import Key, is_under, join
from rlcore.functional.shapes import widen
from rlcore.networks import calling, copies, layers, recurrent
from rlcore.networks.batch_stats import has_batch_stats, on_live_rows
from rlcore.networks.calling import Scope
from rlcore.networks.failures import FAILURES, explained
from rlcore.networks.policy import Policy, build_heads, heads_of


class Network:
    """The user's module, or an ensemble that it leads, called on a ``Frame``.

    An ensemble's outputs are stacked along a new first dimension.

    Attributes:
        name: the attribute of the loss that holds the module.
        members: the modules.
        output: the accepted key that names the output.
        targets: the members' target copies, or ``None``.
    """

    def __init__(self, name: str, members: Sequence[Any], output: str | None = None, ensemble: bool = False) -> None:
        self.check_modules(name, members)
        self.name, self.members, self.output, self.ensemble = name, list(members), output, ensemble
        self.targets: list[Any] | None = None
        self.detached: list[Tensor] = []
        self._frozen = False
        self._views: dict[str, Network] = {}
        self._source: list[Network] = []  # The network that this one is a view of.
        self._inspect()

    @staticmethod
    def check_modules(name: str, members: Sequence[Any]) -> None:
        """Refuse what cannot read a TensorDict."""
        for member in members:
            if not isinstance(member, nn.Module) or not hasattr(member, "in_keys"):
                raise TypeError(
                    f"{name} is a {type(member).__name__}. Wrap it so that it reads a TensorDict: "
                    "TensorDictModule(module, in_keys=[...], out_keys=[...])."
                )

    def lead_with(self, module: Any) -> None:
        """Put another module in the place of the user's."""
        self.check_modules(self.name, [module])
        self.members[0] = module
        self._inspect()
        self.finish(self.targets, self.detached)

    def _inspect(self) -> None:
        members = self.members
        self.is_recurrent = any(recurrent.is_recurrent(member) for member in members)
        self.unbuilt = any(copies.is_unbuilt(member) for member in members)
        self.has_batch_stats = any(has_batch_stats(member) for member in members)
        self._reorders = self.is_recurrent or self.has_batch_stats

    def finish(self, targets: Sequence[Any] | None = None, detached: Sequence[Tensor] = ()) -> Network:
        """Set the targets and the parameters that this network must not train, and make the views."""
        self.targets, self.detached = None if targets is None else list(targets), list(detached)
        frozen = self._view(self.members, True)
        target = frozen if self.targets is None else self._view(self.targets, False)
        self._views = {"frozen": frozen, "target": target}
        return self

    def _view(self, members: list[Any], frozen: bool) -> Network:
        view = copy.copy(self)
        view.members, view._frozen, view._views, view.detached, view._source = members, frozen, {}, [], [self]
        return view

    @property
    def module(self) -> Any:
        """The user's module."""
        return self.members[0]

    @property
    def frozen(self) -> Network:
        """This network with no gradient into its parameters. Its inputs still get one."""
        return self._views["frozen"]

    @property
    def target(self) -> Network:
        """The target network; the frozen network if there is no target."""
        return self._views["target"]

    def __call__(self, frame: Frame, members: Sequence[int] | Tensor | None = None) -> Tensor:
        """Return the output. ``members`` picks some of an ensemble."""
        if isinstance(members, Tensor):
            if torch.compiler.is_compiling() or not members.is_cpu:  # The choice cannot be read for free.
                return self(frame)[members]
            members = members.tolist()
        key = getattr(frame.step.keys.names, self.output or "")
        if not self.ensemble:
            return widen(self._output(self.members[0], frame, key))
        chosen = self.members if members is None else [self.members[i] for i in members]
        stacked = self._together(chosen, frame, key)
        if stacked is None:
            stacked = torch.stack([self._output(member, frame, key) for member in chosen])
        return widen(stacked)

    def value(self, frame: Frame, members: Sequence[int] | Tensor | None = None) -> Tensor:
        """Return the output as one number for each step, or each step and agent."""
        return frame.step.layout.numbers(frame.step.key(self.output or ""), self(frame, members), self.ensemble)

    def values_of(self, frame: Frame, actions: Tensor) -> Tensor:
        """Return ``value`` for each of several actions, which lie along the first dimension of both."""
        if self.is_recurrent or not len(frame.batch_size):
            return torch.stack([self.value(frame.with_action(action)) for action in actions])
        tiled = Frame.concatenate([frame] * len(actions)).with_action(actions.flatten(0, 1))
        dim = int(self.ensemble)
        return torch.unflatten(self.value(tiled), dim, (len(actions), -1)).movedim(dim, 0)

    def run(self, frame: Frame, acts: bool = False) -> Frame:
        """Return the frame with all of the module's outputs. ``acts`` says that they are a new action."""
        written = self._run(self.module, partial(self._call, self.module, None), frame)
        return frame.with_entries(written, tuple(written) if acts else ())

    def written(self, frame: Frame, role: str) -> Any:
        """Return an output from a frame that ``run`` made."""
        return self._pick(frame.written, frame.step.key(role), role)

    def policy(self, frame: Frame, like: Tensor | None = None) -> Policy:
        """Return the distribution over actions. ``like`` has one number for each step and agent."""
        module = self.module
        split = calling.split_policy(module) if calling.direct_calls() else None
        if split is not None:
            trunk, sampler = split
            if self._reorders or self.unbuilt:
                written = self._run(module, partial(self._call_each, trunk), frame)
                scope = self._scope(sampler, frame.with_entries(written), written)
            else:
                scope = self._scope(module, frame)
                self._guarded(module, scope, partial(self._call_each, trunk), frame)
                written = scope.written
            heads = self._guarded(module, scope, partial(build_heads, sampler), frame)
            return Policy(heads, frame.with_entries(written), like)
        if not hasattr(module, "get_dist"):
            raise TypeError(f"{self.name} has no get_dist. Build it with ProbabilisticActor.")
        if self._reshapes(frame):
            frame = frame.with_entries(self._run(module, partial(self._ask, "get_dist_params"), frame))
            scope = self._scope(calling.find_sampler(module), frame, frame.written)
            return Policy(heads_of(module.build_dist_from_params(scope.tensordict())), frame, like)
        self.build(frame)
        scope = self._scope(module, frame)
        distribution = self._guarded(module, scope, partial(self._ask, "get_dist"), frame)
        return Policy(heads_of(distribution), frame.with_entries(scope.written), like)

    def exploring_policy(self, frame: Frame) -> Policy:
        """Return ``policy`` with random exploration on, for actors whose own layers draw noise."""
        with set_interaction_type(InteractionType.RANDOM):
            return self.policy(frame)

    def stored_policy(self, frame: Frame, like: Tensor | None = None) -> Policy:
        """Return the distribution whose parameters are stored in the batch."""
        sampler, values = calling.find_sampler(self.module), {}
        for key in sampler.in_keys:
            stored = frame.step.input(key)
            if stored is None:
                raise frame.step.missing(key, None, "Keep the policy's parameters in the batch that it collects.")
            for full, leaf in leaves(key, stored) if isinstance(stored, TensorDictBase) else [(key, stored)]:
                # One is a valid scale, probability and logit, where the zero of a masked step is not.
                values[full] = frame.step.keep(leaf.detach(), 1) if leaf.is_floating_point() else leaf
        return Policy(build_heads(sampler, Scope(values, frame.batch_size, frame.step.batch)), frame, like)

    def build(self, frame: Frame | None = None) -> None:
        """Bring lazy layers of the other members and of the targets into step with the user's module."""
        if not self.unbuilt:
            return
        if self._source:
            self._source[0].build(frame)
            self.unbuilt = self._source[0].unbuilt
            return
        self.unbuilt = False
        for index, member in enumerate(self.members):
            if frame is not None and copies.is_unbuilt(member):
                with torch.no_grad():
                    self._run(member, partial(self._call, member, None), frame)
            elif index and len(copies.slots(member)) == len(copies.slots(self.module)):
                copies.shuffle(member, skip=copies.fill_unbuilt(self.module, member))
        for member, target in zip(self.members, self.targets or (), strict=False):
            copies.fill_unbuilt(member, target)
        self.unbuilt = frame is None and any(copies.is_unbuilt(member) for member in self.members)

    def _call(self, member: Any, wanted: Key | None, scope: Scope) -> None:
        if self.detached and torch.is_grad_enabled():
            with layers.holding(member, self.stand_ins(member)):
                calling.call(member, scope, False, wanted)
        else:
            calling.call(member, scope, self._frozen and torch.is_grad_enabled(), wanted)

    def stand_ins(self, member: Any) -> Any:
        """Return a member's parameters and buffers as a TensorDict, with those it must not train detached."""
        own = TensorDict.from_module(member)
        if not self.detached:
            return own
        return own.apply(lambda x: x.detach() if any(x is other for other in self.detached) else x, filter_empty=False)

    def _call_each(self, modules: list[Any], scope: Scope) -> None:
        for module in modules:
            self._call(module, None, scope)

    def _ask(self, method: str, scope: Scope) -> Any:
        data = scope.tensordict()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen):
            result = getattr(self.module, method)(data)
        scope.absorb(data)
        return result

    def _is_direct(self) -> bool:
        return not (self._reorders or self.unbuilt or self.detached) and calling.direct_calls()

    def _output(self, member: Any, frame: Frame, key: Key) -> Any:
        wrapper = calling.sole_wrapper(member, key) if self._is_direct() else None
        inputs = None if wrapper is None else frame.tensors(wrapper._in_keys)
        if inputs is None:
            return self._pick(self._run(member, partial(self._call, member, key), frame), key, self.output)
        try:
            output = layers.run(calling.inner(wrapper), inputs, self._frozen and torch.is_grad_enabled())
        except FAILURES as error:
            raise explained(error, self.name, member, self._scope(member, frame), frame)  # noqa: B904
        if isinstance(output, Tensor):
            return output
        scope = Scope({}, frame.batch_size)
        calling.record(output, [key], scope)
        return self._pick(scope.written, key, self.output)

    def _pick(self, written: dict[Key, Any], key: Key, role: str | None) -> Any:
        if key not in written:
            raise MissingEntryError(
                f"{self.name} does not write {show(key)}. It writes {show(list(self.module.out_keys))}: "
                f"name the right one with set_keys({role}=...), or call set_group."
            )
        return written[key]

    def _together(self, members: list[Any], frame: Frame, key: Key) -> Tensor | None:
        wrappers = [calling.sole_wrapper(member, key) for member in members] if self._is_direct() else [None]
        reads = [None if wrapper is None else wrapper._in_keys for wrapper in wrappers]
        if reads[0] is None or any(keys != reads[0] for keys in reads):
            return None
        inputs = frame.tensors(reads[0])
        try:
            return (
                None
                if inputs is None
                else layers.run_ensemble(
                    list(map(calling.inner, wrappers)), inputs, self._frozen and torch.is_grad_enabled()
                )
            )
        except FAILURES as error:
            raise explained(error, self.name, members[0], self._scope(members[0], frame), frame)  # noqa: B904

    def _reshapes(self, frame: Frame) -> bool:
        """Say whether the module must see something other than the frame's own rows."""
        if not self._reorders or not frame.step.ndim:
            return False
        return self.is_recurrent or (
            self.has_batch_stats and frame.step.masks.real is not None and self.module.training
        )

    def _run(self, member: Any, run: Callable[[Scope], None], frame: Frame) -> dict[Key, Any]:
        """Return what ``run`` writes, given the member's inputs."""
        if self.unbuilt:
            self.build(frame)
        if self._reshapes(frame):
            guarded = partial(self._guarded, member, run=run, frame=frame)
            if self.is_recurrent:
                return dict(recurrent.unroll(member, guarded, frame))
            return on_live_rows(member, self._scope(member, frame), guarded, frame)
        scope = self._scope(member, frame)
        self._guarded(member, scope, run, frame)
        return scope.written

    def _scope(self, member: Any, frame: Frame, known: dict[Key, Any] | None = None) -> Scope:
        values = dict(known) if known else {}
        for key in member.in_keys:
            value = frame.get(key)
            if isinstance(value, Tensor):
                values[key] = value
            elif isinstance(value, TensorDictBase) or value is None:
                stored = [] if value is None else leaves(key, value)
                fresh = [(name, leaf) for name, leaf in frame.written.items() if is_under(name, key)]
                values.update(fresh or stored)
                is_own = any(is_under(name, key) for name in member.out_keys)
                if not (fresh or stored or is_own) and frame.is_next and frame.step.lookup(key) is not None:
                    raise frame.step.missing(join("next", key))
            else:
                values[key] = value
        return Scope(values, frame.batch_size, frame.step.batch)

    def _guarded(self, member: Any, scope: Scope, run: Callable[[Scope], Any], frame: Frame) -> Any:
        """Run the module, and turn a failure that the batch caused into an error that names the entry."""
        try:
            return run(scope)
        except FAILURES as error:
            raise explained(error, self.name, member, scope, frame)  # noqa: B904
