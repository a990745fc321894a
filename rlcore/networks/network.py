"""The one interface through which a loss calls a network, an ensemble, or their targets."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.entries import is_nested, leaves
from rlcore.batch.errors import MissingEntryError, show
from rlcore.batch.keys import Key, is_under, join
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.host import is_traced, note_one_off
from rlcore.functional.shapes import widen
from rlcore.networks import heads, recurrent
from rlcore.networks.batch_stats import evaluating, on_real_rows
from rlcore.networks.call import Call, has_noisy_weights
from rlcore.networks.calling import marker_keys, run_module, samplers, state_keys
from rlcore.networks.direct import layers, wrappers
from rlcore.networks.direct.known import has_batch_norm
from rlcore.networks.direct.settings import declines_reuse
from rlcore.networks.direct.slots import is_unbuilt
from rlcore.networks.direct.trust import direct_calls
from rlcore.networks.exploration import interaction
from rlcore.networks.failures import FAILURES, explained
from rlcore.networks.members import Member, Members
from rlcore.networks.origins import note_blanked_inputs
from rlcore.networks.policy import Policy
from rlcore.networks.probe import Behaviour, Use, form_of, known_behaviour, probe_behaviour, time_and_statistics_in_form
from rlcore.networks.scope import Scope
from rlcore.networks.sharing import sharing_of

T = TypeVar("T")
Work = Callable[[Call, Scope], Any]
_INDEPENDENT, _WITH_STATISTICS = Behaviour(), Behaviour(batch_statistics=True)


class _Facts:
    """What a network and its views know about their modules, until those change.

    Attributes:
        known: the behaviour of the modules, where it needs no probe.
        probed: the behaviour that a probe found, for each module, use and layout of the batch.
        splits: whether each shared module may run on the parts of concatenated frames.
        samplers: the first module's probabilistic modules.
        layers: all their parts, by id.
        detached: the ids of the parameters that this network must not train.
        shared: the modules that networks of the loss share.
        supplier: the network that writes what this one reads, for a batch that lacks it.
    """

    def __init__(self, members: Members) -> None:
        behaviours = [known_behaviour(module) for module in members.modules]
        self.known = behaviours[0] if all(one == behaviours[0] for one in behaviours) else None
        self.is_plain = self.known == _INDEPENDENT and not members.unbuilt
        self.probed: dict[Any, Behaviour] = {}
        self.splits: dict[Any, bool] = {}
        self.noisy = any(map(has_noisy_weights, members.modules))
        self.samplers = samplers(members.first)
        self.layers = {id(layer): layer for module in members.modules for layer in module.modules()}
        self.detached: Collection[int] = ()
        self.shared: Sequence[nn.Module] = ()
        self.supplier: Network | None = None


class Network:
    """The user's module, or an ensemble that it leads, called on a ``Frame``.

    An ensemble's outputs are stacked along a new first dimension.

    Attributes:
        name: the attribute of the loss that holds the module.
        members: the modules, their twins and their targets.
        output: the accepted key that names the output.
    """

    def __init__(self, name: str, members: Members, output: str | None = None, ensemble: bool = False) -> None:
        self.name, self.members, self.output, self.ensemble = name, members, output, ensemble
        self._view: Literal["trained", "frozen", "target"] = "trained"
        self._facts = [_Facts(members)]  # In a list, so that the views see it replaced.
        self._views: dict[str, Network] = {}
        for view in ("frozen", "target"):
            self._views[view] = copy.copy(self)
            self._views[view]._view = "frozen" if members.targets is None else view

    @staticmethod
    def checked_modules(name: str, modules: Sequence[object]) -> list[TensorDictModuleBase]:
        """Return the modules, or refuse what cannot read a TensorDict."""
        for module in modules:
            if not isinstance(module, nn.Module) or not hasattr(module, "in_keys"):
                raise TypeError(
                    f"{name} is a {type(module).__name__}. Wrap it so that it reads a TensorDict: "
                    "TensorDictModule(module, in_keys=[...], out_keys=[...])."
                )
        return cast("list[TensorDictModuleBase]", list(modules))

    @property
    def facts(self) -> _Facts:
        """What is known about the modules."""
        return self._facts[0]

    def renew(self) -> None:
        """Fit twins, targets and all that is known to the modules as they are now."""
        before = self.facts
        self.members.renew()
        facts = self._facts[0] = _Facts(self.members)
        facts.detached, facts.shared, facts.supplier = before.detached, before.shared, before.supplier

    @property
    def module(self) -> TensorDictModuleBase:
        """The user's module."""
        return cast(TensorDictModuleBase, self.members.first)

    @property
    def targets(self) -> nn.ModuleList | None:
        """The modules that hold the targets' tensors, or ``None``."""
        return self.members.targets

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
            if is_traced() or not members.is_cpu:  # The choice cannot be read for free.
                return self(frame)[members]
            members = members.tolist()
        key, every = getattr(frame.step.keys.names, self.output or ""), self._members(frame)
        if not self.ensemble:
            return widen(self._output(every[0], frame, key))
        chosen = every if members is None else [every[i] for i in members]
        stacked = self._together(chosen, frame, key)
        if stacked is None:
            stacked = torch.stack([self._output(member, frame, key) for member in chosen])
        return widen(stacked)

    def value(self, frame: Frame, members: Sequence[int] | Tensor | None = None) -> Tensor:
        """Return the output as one number for each step, or each step and agent."""
        return frame.step.layout.numbers(frame.step.key(self.output or ""), self(frame, members), self.ensemble)

    def values_of(self, frame: Frame, actions: Tensor) -> Tensor:
        """Return ``value`` for each of several actions, which lie along the first dimension of both."""
        if not len(frame.batch_size) or self.behaviour(frame.with_action(actions[0])).time != "none":
            return torch.stack([self.value(frame.with_action(action)) for action in actions])
        tiled = Frame.concatenate([frame] * len(actions)).with_action(actions.flatten(0, 1))
        dim = int(self.ensemble)
        return torch.unflatten(self.value(tiled), dim, (len(actions), -1)).movedim(dim, 0)

    def run(self, frame: Frame, acts: bool = False) -> Frame:
        """Return the frame with all of the module's outputs. ``acts`` says that they are a new action."""
        member = self._members(frame)[0]
        written = self._written(member, partial(_run, member, None), frame)
        return self._with_outputs(frame, written, tuple(written) if acts else ())

    def written(self, frame: Frame, role: str) -> Any:
        """Return an output from a frame that ``run`` made."""
        return self._pick(frame.written, frame.step.key(role), role)

    def policy(self, frame: Frame, like: Tensor | None = None, draws: bool = False) -> Policy:
        """Return the distribution over actions. ``like`` has one number for each step and agent.

        A head that reads another's sample is given the stored one, or with ``draws`` the one that ``rsample`` returns.
        """
        member, call = self._members(frame)[0], self._call(frame)
        walk = heads.Walk(*member, draws)
        walks = walk.heads and (call.direct or call.noisy or walk.read_samples or not hasattr(member[0], "get_dist"))
        plan = walk if walks else heads.Whole(self.name, *member)
        given = [] if draws else plan.read_samples
        values = self._values(member[0], frame, given)
        if isinstance(plan, heads.Whole) and not plan.has_parameters:
            behaviour = _INDEPENDENT
        else:
            behaviour = self._behaviour(member, frame, values, "draws" if draws and plan.read_samples else "policy")
        scope = Scope(values, frame.batch_size, frame.step)
        if self._reshapes(behaviour, frame):
            for key, value in self._reshaped(member, plan.run, frame, values, behaviour, call).items():
                scope.write(key, value)
        elif isinstance(plan, heads.Whole) and not plan.is_called:
            found = self._guarded(member, plan.ask, call, frame, scope)
            return Policy(found, self._with_outputs(frame, scope.written), like, self)
        else:
            self._guarded(member, plan.run, call, frame, scope)
        found, drawn = self._guarded(member, plan.build, call, frame, scope)
        written = heads.outputs_of(scope.written) if isinstance(found, dict) else scope.written
        return Policy(found, self._with_outputs(frame, written), like, self, drawn)

    def exploring_policy(self, frame: Frame) -> Policy:
        """Return a ``policy`` to draw from, with random exploration on for actors whose own layers draw noise."""
        with interaction(InteractionType.RANDOM):
            return self.policy(frame, draws=True)

    def stored_policy(self, frame: Frame, like: Tensor | None = None) -> Policy:
        """Return the distribution whose parameters are stored in the batch."""
        step, values = frame.step, {}
        for key in [key for sampler in self.facts.samplers for key in sampler.in_keys]:
            stored = step.input(key)
            if stored is None:
                raise step.missing(key, None, "Keep the policy's parameters in the batch that it collects.")
            for full, leaf in leaves(key, stored) if isinstance(stored, TensorDictBase) else [(key, stored)]:
                # One is a valid scale, probability and logit, where the zero of a masked step is not.
                values[full] = (
                    step.acted.keep(step.finite(leaf.detach(), fill=1), 1) if leaf.is_floating_point() else leaf
                )
        scope = Scope(values, frame.batch_size, step)
        return Policy(heads.stored_heads(self.module, None, scope, Call(_is_direct(step), frozen=True)), frame, like)

    def has_stored_policy(self, step: Transitions) -> bool:
        """Say whether the batch has what ``stored_policy`` needs."""
        keys = [key for sampler in self.facts.samplers for key in sampler.in_keys]
        return bool(keys) and len(set(keys)) == len(keys) and all(step.lookup(key) is not None for key in keys)

    def behaviour(self, frame: Frame) -> Behaviour:
        """Return how the output at a step depends on the other steps."""
        member = self._members(frame)[0]
        return self.facts.known or self._behaviour(member, frame, self._values(member[0], frame), "call")

    def _members(self, frame: Frame) -> list[Member]:
        if self.members.unbuilt:
            self._build(frame)
        return self.members.followed if self._view == "target" else self.members.trained

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _build(self, frame: Frame) -> None:
        """Show lazy layers their inputs, and give the twins and the targets tensors of those shapes."""
        for module in filter(is_unbuilt, self.members.modules):
            scope = Scope(self._values(module, frame), frame.batch_size, frame.step)
            with torch.no_grad(), evaluating([module]):
                self._guarded((module, None), partial(_run, (module, None), None), Call(False), frame, scope)
        self.renew()

    def _call(self, frame: Frame) -> Call:
        facts, step = self._facts[0], frame.step
        sharing = None if torch.compiler.is_compiling() else sharing_of(step, facts.shared)
        if sharing and (facts.layers.keys().isdisjoint(sharing.modules) or declines_reuse(facts.layers.values())):
            sharing = None
        holds = self._view != "target" and torch.is_grad_enabled()
        frozen, detached = holds and self._view == "frozen", facts.detached if holds else ()
        return Call(_is_direct(step), frozen, detached, facts.noisy, sharing, frame, facts.splits)

    def _with_outputs(self, frame: Frame, written: dict[Key, Any], acted: tuple[Key, ...] = ()) -> Frame:
        result = frame.with_entries(written, acted)
        result.revised += tuple([key for key in self.module.in_keys if key in written])
        return result

    def _takes_short_cuts(self, call: Call) -> bool:
        apart = self._view == "target" and self._is_set_apart()
        return self._facts[0].is_plain and call.direct and call.sharing is None and not apart

    def _is_set_apart(self) -> bool:
        """Say whether the user put the targets, and only them, in eval mode."""
        return self.members.mode and not self.members.followed[0][1].training  # type: ignore[union-attr]

    def _output(self, member: Member, frame: Frame, key: Key) -> Any:
        call = self._call(frame)
        wrapper = wrappers.sole_wrapper(*member, key) if self._takes_short_cuts(call) else None
        inputs = None if wrapper is None or frame.revised else frame.tensors(wrapper[0].in_keys)
        if wrapper is None or inputs is None:
            return self._pick(self._written(member, partial(_run, member, key), frame, call), key, self.output)
        try:
            output = layers.run(*wrappers.inner(*wrapper), inputs, call)
        except FAILURES as error:
            raise self._explained(error, member, frame)  # noqa: B904
        if isinstance(output, Tensor):
            return output
        scope = Scope({}, frame.batch_size)
        scope.record(output, [key])
        return self._pick(scope.written, key, self.output)

    def _together(self, members: list[Member], frame: Frame, key: Key) -> Tensor | None:
        call = self._call(frame)
        if not self._takes_short_cuts(call) or frame.revised:
            return None
        found = [wrappers.sole_wrapper(*member, key) for member in members]
        plain = [
            wrapper
            for wrapper in found
            if wrapper is not None and found[0] and wrapper[0].in_keys == found[0][0].in_keys
        ]
        inputs = frame.tensors(plain[0][0].in_keys) if len(plain) == len(found) else None
        try:
            return (
                None if inputs is None else layers.run_ensemble([wrappers.inner(*one) for one in plain], inputs, call)
            )
        except FAILURES as error:
            raise self._explained(error, members[0], frame)  # noqa: B904

    def _explained(self, error: Exception, member: Member, frame: Frame) -> Exception:
        scope = Scope(self._values(member[0], frame), frame.batch_size, frame.step)
        return explained(error, self.name, member[0], scope, frame)

    def _pick(self, written: dict[Key, Any], key: Key, role: str | None) -> Any:
        if key not in written:
            raise MissingEntryError(
                f"{self.name} does not write {show(key)}. It writes {show(list(self.module.out_keys))}: "
                f"name the right one with set_keys({role}=...), or call set_group."
            )
        return written[key]

    def _behaviour(self, member: Member, frame: Frame, values: dict[Key, Any], use: Use) -> Behaviour:
        facts, step = self._facts[0], frame.step
        if facts.known is not None or not step.ndim:
            return facts.known or _INDEPENDENT
        module = member[0]
        name = (
            0 if module is self.module else self.members.modules.index(module),
            use,
            step.ndim,
            step.time_dim,
            module.training,
        )
        if name in facts.probed:
            return facts.probed[name]
        if torch.compiler.is_compiling():
            time, statistics = time_and_statistics_in_form(module, use, facts.noisy, form_of(step, values))
            if time == "none":
                return _WITH_STATISTICS if statistics else _INDEPENDENT
        behaviour: Behaviour = self._probe(name, module, frame, values, use)
        return behaviour

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _probe(
        self, name: tuple[object, ...], module: Any, frame: Frame, values: dict[Key, Any], use: Use
    ) -> Behaviour:
        note_one_off()
        behaviour = probe_behaviour(module, use, self.facts.noisy, frame.step, values, frame.batch_size)
        self.facts.probed[name] = behaviour
        return behaviour

    def _reshapes(self, behaviour: Behaviour, frame: Frame) -> bool:
        """Say whether the module must see something other than the frame's own rows."""
        if behaviour is _INDEPENDENT or not frame.step.ndim:
            return False
        if behaviour.time in ("past", "whole episode"):
            return True
        has_statistics = behaviour.batch_statistics and self.module.training
        return frame.step.masks.real is not None and (behaviour.time == "set" or has_statistics)

    def _reshaped(
        self, member: Member, work: Work, frame: Frame, values: dict[Key, Any], behaviour: Behaviour, call: Call
    ) -> dict[Key, Any]:
        run = partial(self._guarded, member, work, call, frame)
        note_blanked_inputs(frame.step)  # Before anything is made from them.
        if behaviour.time == "none":
            return on_real_rows(member[0], values, frame.batch_size, run, frame.step)
        call.in_runs = True
        if behaviour.batch_statistics and member[0].training and has_batch_norm(member[0]):
            call.sharing = None  # The passes that collect its statistics give results that are not normalised.
        return dict(recurrent.unroll(member[0], run, frame, values, behaviour))

    def _written(self, member: Member, work: Work, frame: Frame, call: Call | None = None) -> dict[Key, Any]:
        """Return what ``work`` writes, given the member's inputs."""
        call, values = call or self._call(frame), self._values(member[0], frame)
        behaviour = self._behaviour(member, frame, values, "call")
        if self._reshapes(behaviour, frame):
            return self._reshaped(member, work, frame, values, behaviour, call)
        scope = Scope(values, frame.batch_size, frame.step)
        self._guarded(member, work, call, frame, scope)
        return scope.written

    def _values(self, module: Any, frame: Frame, also: Sequence[Key] = ()) -> dict[Key, Any]:
        """Return the entries that a module reads, flat."""
        step, values = frame.step, {}
        memory = marker_keys(module) + state_keys(module) if frame.is_next else ()
        for key in (*module.in_keys, *also):
            if key in memory and not step.entries.has(key, True):  # The history has it.
                continue
            # Where both networks encode an observation in place, each starts from the stored one.
            is_own = key in frame.revised and key in module.out_keys
            value = step.input(key, frame.is_next) if is_own else self._supplied(key, frame)
            if isinstance(value, Tensor) or not (value is None or is_nested(value)):
                values[key] = value
                continue
            values.update([] if value is None else leaves(key, value))
            fresh = {name: leaf for name, leaf in frame.written.items() if is_under(name, key)}
            values.update(fresh)
            is_observed = frame.is_next and step.entries.has(key) and not any(is_under(x, key) for x in module.out_keys)
            if value is None and not fresh and (key in also or is_observed):
                raise step.missing(join("next", key) if frame.is_next else key)
        return values

    def _supplied(self, key: Key, frame: Frame) -> Any:
        """Return an entry of the frame. One that the actor computes and the batch lacks, the actor supplies."""
        actor = self._facts[0].supplier
        if actor is None or key in frame.written or frame.source is not None and not frame.is_next:
            return frame.get(key)
        step = frame.step
        if key not in actor.module.out_keys or key in actor.module.in_keys or step.entries.has(key, frame.is_next):
            return frame.get(key)
        if any(is_under(key, action) for action in step.entries.declared.actions()):
            return frame.get(key)
        name = f"supplied {frame.is_next}"
        if name not in step.cache:
            whole = step.next if frame.is_next else step.now
            with torch.no_grad():
                step.cache[name] = (
                    actor.policy(whole, draws=True).frame if actor.facts.samplers else actor.run(whole)
                ).written
        return step.cache[name].get(key) if frame.batch_size == step.batch_size else frame.get(key)

    def _guarded(self, member: Member, work: Callable[[Call, Scope], T], call: Call, frame: Frame, scope: Scope) -> T:
        """Run the module, and turn a failure that the batch caused into an error that names the entry."""
        try:
            if self._view == "target" and self._is_set_apart():
                with evaluating([member[0]]):
                    return work(call, scope)
            return work(call, scope)
        except FAILURES as error:
            raise explained(error, self.name, member[0], scope, frame)  # noqa: B904


def _run(member: Member, wanted: Key | None, call: Call, scope: Scope) -> None:
    run_module(*member, scope, call, wanted)


def _is_direct(step: Transitions) -> bool:
    direct = step.cache.get("direct")
    if direct is None:
        direct = step.cache["direct"] = direct_calls()
    return bool(direct)
