"""How one call of a network treats its weights, and the ordinary call of any module under those terms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from tensordict.nn import InteractionType
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.internals import buffers_of, caches_weights, parameters_of
from rlcore.networks.exploration import interaction
from rlcore.networks.weights import strays
from rlcore.networks.weights.replicas import Changes, Forward, Replica
from rlcore.networks.weights.slots import Choice, swapped_while_tracing

T = TypeVar("T")


def has_noisy_weights(module: nn.Module) -> bool:
    """Say whether a layer declares, as ``NoisyLinear`` does, that it has noise to reset."""
    return any(hasattr(type(layer), "reset_noise") for layer in module.modules())


@dataclass(slots=True)
class Call:
    """The terms of one call of a network.

    Attributes:
        direct: whether short cuts may be taken.
        network, store: the user's module, and the mirror whose tensors it computes with.
        frozen: no gradient reaches the parameters.
        detached: the ids of parameters that no gradient reaches.
        noisy: whether some layer has noisy weights.
        evaluates: the ids of the layers that are in eval mode for this call.
        given: by the id of one of the network's tensors, another to compute with.
        forwards: what some layers run in place of their own ``forward``.
        writes_itself: a layer puts tensors into itself while it runs, which another thread must not see.
        is_stock: all of the network's layers are known, so one with no tensors is the same in every copy.
        moves_objects: it may keep statistics in objects that are no modules, which a target's call must leave alone.
        withheld: its state keys under which a batch holds another module's memory.
        in_runs: whether the entries are ``[runs, steps, ...]``, with no episode's start after the first step.
        of_now: a call on the next frame puts the current frame's outputs here, if its pass goes through them. Only
            those need a gradient.
        can_swap: whether compiled code may put other tensors into the network, where eager code calls a replica.
        is_apart: the call is only a test, and leaves no trace in the network.
        is_checked: whether to make sure that a replica reads none of the network's own tensors.
        replica: what is called in the network's place, once that is needed.
    """

    direct: bool
    network: nn.Module | None = None
    store: nn.Module | None = None
    frozen: bool = False
    detached: Collection[int] = ()
    noisy: bool = False
    evaluates: Collection[int] = ()
    given: Mapping[int, Tensor] | None = None
    forwards: Mapping[nn.Module, Forward] = field(default_factory=dict)
    writes_itself: bool = False
    is_stock: bool = False
    moves_objects: bool = False
    withheld: Collection[Key] = ()
    in_runs: bool = False
    of_now: dict[Key, Tensor] | None = None
    can_swap: bool = True
    is_apart: bool = False
    is_checked: bool = True
    replica: Replica | None = None

    @property
    def holds(self) -> bool:
        """Whether ``weight`` changes any parameter."""
        return self.frozen or bool(self.detached) or self.given is not None

    def but(self, **terms: Any) -> Call:
        """Return a call on other terms."""
        return replace(self, replica=None, **terms)

    def trains(self, parameter: Tensor) -> bool:
        """Say whether this call's gradient may reach a parameter."""
        return torch.is_grad_enabled() and not (self.frozen or id(parameter) in self.detached)

    def weight(self, parameter: Tensor) -> Tensor:
        """Return a parameter as this call may use it."""
        if self.given is not None:
            return self.given.get(id(parameter), parameter)
        return parameter.detach() if self.frozen or id(parameter) in self.detached else parameter

    def replicated(self) -> Replica:
        """Return what is called in the network's place."""
        if self.replica is None:
            assert self.network is not None
            weight, buffer = self._choices()
            self.replica = Replica(
                self.network,
                Changes(
                    self.store,
                    weight,
                    buffer,
                    self.evaluates,
                    self.forwards,
                    self.is_apart,
                    self.moves_objects and self.store is not None,
                ),
            )
        return self.replica

    def _choices(self) -> tuple[Choice | None, Choice | None]:
        return self.weight if self.holds else None, None if self.given is None else self.weight

    def ordinary(self, module: Any, *args: Any, method: str | None = None) -> Any:
        """Call a part of the network, or one of its methods, just as its user would."""
        if self.noisy and isinstance(module, nn.Module) and has_noisy_weights(module):
            with interaction(InteractionType.RANDOM):  # Their noise is on while they act, and is trained.
                return self._called(module, method, args)
        return self._called(module, method, args)

    def _called(self, module: Any, method: str | None, args: tuple[Any, ...]) -> Any:
        differs = self.store is not None or self.holds or bool(self.evaluates)
        if self.network is None or (self.is_stock and not self.evaluates and not _has_tensors(module)):
            return _bound(module, method)(*args)
        if not torch.compiler.is_compiling():
            if differs or self.forwards or self.writes_itself or self.is_apart or self.replica or caches_weights():
                return self._on_replica(module, method, args)
        elif differs and not self.can_swap:
            return _eagerly(self, module, method, args)
        elif differs:
            with swapped_while_tracing(self.network, self.store, *self._choices(), self.evaluates):
                return _bound(module, method)(*args)
        return _bound(module, method)(*args)

    def _on_replica(self, module: Any, method: str | None, args: tuple[Any, ...]) -> Any:
        def use(replica: Replica, *given: Any) -> Any:
            return _bound(replica.of(module), method)(*given)

        return (
            strays.run(self.replicated(), (id(module), method), use, *args)
            if self.is_checked
            else use(self.replicated(), *args)
        )


_eagerly = torch.compiler.disable(Call._on_replica)


def _has_tensors(module: nn.Module) -> bool:
    return bool(parameters_of(module) or buffers_of(module)) or any(map(_has_tensors, module.children()))


def _bound(module: Any, method: str | None) -> Callable[..., Any]:
    function: Callable[..., Any] = module if method is None else getattr(module, method)
    return function


def while_frozen(module: nn.Module, work: Callable[..., T], *args: Any, beside: nn.Module | None = None) -> T:
    """Return ``work(module, *args)``, in which the module's inputs get gradients and its parameters do not.

    ``beside`` is a second module that the work calls, and trains. It is passed after the first.
    """
    modules = (module,) if beside is None else (module, beside)
    if torch.compiler.is_compiling():
        with swapped_while_tracing(module, None, Tensor.detach):
            return work(*modules, *args)
    replica = Replica(module, Changes(weight=Tensor.detach))

    def use(replica: Replica, *given: Any) -> T:
        others = modules[1:]
        if beside is not None and replica.changes.is_apart:  # It is only being tried.
            others = (Replica(beside, Changes(is_apart=True)).of(beside),)
        return work(replica.of(module), *others, *given)

    return strays.run(replica, work.__code__, use, *args)
