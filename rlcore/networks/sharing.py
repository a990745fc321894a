"""An encoder that several networks of a loss share runs once for each input and set of weights."""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.host import is_readable, is_traced, note_one_off
from rlcore.networks.direct.settings import Settings, layers_of, must_run, trained_weights
from rlcore.networks.origins import note_blanked_inputs, origin
from rlcore.networks.rows import works_in_parts

_ONE_BACKWARD = contextvars.ContextVar("rlcore_one_backward", default=False)
_SURROUNDING: contextvars.ContextVar[Sharing | None] = contextvars.ContextVar("rlcore_sharing", default=None)
# Runs the shared module on some inputs: with its weights open to gradients, or as the caller has them.
Run = Callable[[Sequence[Any], bool], Any]


@contextlib.contextmanager
def one_backward_pass() -> Iterator[None]:
    """Promise that the terms of the losses called within the block are backpropagated together."""
    token = _ONE_BACKWARD.set(True)
    try:
        yield
    finally:
        _ONE_BACKWARD.reset(token)


@contextlib.contextmanager
def sharing_between_losses(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Let the losses that are called within the block take these modules' results from each other."""
    token = _SURROUNDING.set(_SURROUNDING.get() or (Sharing(modules) if modules else None))
    try:
        yield
    finally:
        _SURROUNDING.reset(token)


def sharing_of(step: Transitions, modules: Sequence[nn.Module]) -> Sharing | None:
    """Return the results so far on a batch, if these modules or any others are shared."""
    sharing: Sharing | None = step.cache.get("sharing") or _SURROUNDING.get()
    if modules:
        sharing = step.cache["sharing"] = sharing or Sharing(())
        sharing.modules.update({id(module): module for module in modules})
    return sharing


def shared_modules(networks: Sequence[nn.Module], finer: Collection[nn.Module] = ()) -> list[nn.Module]:
    """Return the largest callable parts that are in more than one of the networks, and hold none of ``finer``."""
    counts = Counter(id(part) for network in networks for part in network.modules())
    found: dict[int, nn.Module] = {}

    def descend(module: nn.Module) -> None:
        holds_others = isinstance(module, TensorDictSequential | nn.ModuleList | nn.ModuleDict | TensorDictBase)
        draws = any(isinstance(part, ProbabilisticTensorDictModule) for part in module.modules())
        holds_others = holds_others or any(part in finer for part in module.modules() if part is not module)
        if counts[id(module)] > 1 and not holds_others and not draws:
            found.update({} if _is_plain_function(module) else {id(module): module})
        else:
            for child in module.children():
                descend(child)

    for network in networks:
        descend(network)
    return list(found.values())


def _is_plain_function(module: nn.Module) -> bool:
    """Say whether a module is a weightless layer of torch's or tensordict's, such as an activation, and no encoder."""
    is_stock = type(module).__module__.startswith(("torch.nn.", "tensordict.")) and not hasattr(module, "in_keys")
    return is_stock and not any(True for _ in module.parameters()) and all(map(_is_plain_function, module.children()))


class _Reusable(torch.autograd.Function):
    """Stands for a graph that it keeps, so that each term of a loss can be backpropagated through it in turn."""

    @staticmethod
    def forward(ctx: Any, graph: tuple[list[Tensor], list[Tensor]], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in graph[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, sources = ctx.graph
        asked = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        if not asked:
            return (None,) * (1 + len(sources))
        outputs, given = zip(*asked, strict=True)
        options = {"retain_graph": True, "allow_unused": True, "create_graph": torch.is_grad_enabled()}
        return (None, *torch.autograd.grad(outputs, sources, given, **options))


def _leaves(outputs: Sequence[Tensor], stops: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the trained tensors that the outputs depend on other than through ``stops``, if the graph shows them."""
    pending, seen, found = [x.grad_fn for x in outputs], {x.grad_fn for x in stops}, []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return None
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def _reusable(run: Run, inputs: Sequence[Any]) -> tuple[Any, bool]:
    """Return the module's outputs, and whether their graph survives a backward pass."""
    wanted = [x for x in inputs if _has_graph(x)]
    inputs = [x.view_as(x) if _has_graph(x) else x for x in inputs]
    aliases, (flat, layout) = [x for x in inputs if _has_graph(x)], pytree.tree_flatten(run(inputs, True))
    outputs = [x for x in flat if _has_graph(x)]
    leaves = _leaves(outputs, aliases)
    # A hook on a weight would be called twice.
    if not outputs or leaves is None or any(leaf._backward_hooks for leaf in leaves):
        return pytree.tree_unflatten(flat, layout), False
    results = iter(_Reusable.apply((outputs, aliases + leaves), *wanted, *leaves))  # type: ignore[no-untyped-call]
    return pytree.tree_unflatten([next(results) if _has_graph(x) else x for x in flat], layout), True


def _has_graph(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _may_hide_a_graph(x: Any) -> bool:
    return not (x is None or isinstance(x, Tensor | str | int | float))


def _precision(inputs: Sequence[Any]) -> tuple[torch.dtype, ...]:
    """Return the dtypes of the autocast that is on: one network may call the module under it, and another not."""
    devices = [x.device.type for x in inputs if isinstance(x, Tensor)]
    active = [one for one in devices if torch.amp.is_autocast_available(one) and torch.is_autocast_enabled(one)]
    return tuple(map(torch.get_autocast_dtype, active))


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return isinstance(first, str | int | float) and type(first) is type(second) and first == second
    alike = first.shape == second.shape and first.dtype is second.dtype and first.device == second.device
    if not (alike and first.layout is second.layout is torch.strided) or first.requires_grad or second.requires_grad:
        return False
    if not (is_readable(first) and is_readable(second)):
        # A recording on the CPU checks its answer anew for each batch, and so shares what an eager call shares.
        return origin(first) == origin(second) or (is_traced() and first.is_cpu and torch.equal(first, second))
    if _repeats(first) and first.stride() == second.stride():
        once = tuple(slice(None) if stride else slice(1) for stride in first.stride())
        first, second = first[once], second[once]
    return torch.equal(first, second)


def _repeats(x: Tensor) -> bool:
    return (
        x.layout is torch.strided
        and not x.is_nested
        and any(n > 1 and not s for n, s in zip(x.shape, x.stride(), strict=True))
    )


@dataclass(eq=False)
class _Result:
    key: Hashable
    inputs: Sequence[Any]
    versions: list[int]
    settings: Settings
    outputs: list[Any]
    layout: pytree.TreeSpec
    has_graph: bool
    is_reusable: bool


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [x._version for x in inputs if isinstance(x, Tensor) and not x.is_inference()]


@dataclass
class Consumer:
    """One call of one network.

    Attributes:
        trains: says whether this call's gradient may reach a parameter.
        frame: what it is called on. On next states a later call seldom needs a graph.
        used: the results that it has had. A network that runs its encoder twice means to.
        splits: what the network has found out about running its shared modules on the parts of concatenated frames.
    """

    trains: Callable[[Tensor], bool]
    frame: Frame
    used: list[_Result]
    splits: dict[Hashable, bool]


class Sharing:
    """The results of the shared modules during one call of a loss.

    Attributes:
        trains_on_next: whether a later call will need the graph of a result on next states.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = {id(module): module for module in modules}
        self.trains_on_next = False
        self._results: list[_Result] = []
        self._unshared: set[int] = set()
        self._handed: dict[int, tuple[Tensor, list[int], Tensor]] = {}

    def _original(self, x: Any) -> Any:
        """Return the result that a tensor is an unchanged copy of, or else that tensor."""
        _, versions, original = self._handed.get(id(x), (x, None, x))
        return original if versions == _versions([x]) else x

    def _hand_out(self, result: Any, trains: bool) -> Any:
        if not isinstance(result, Tensor):
            return result
        copy = result if trains else result.detach()
        # A head may work in place. On a state that is repeated along time torch refuses that anyway.
        layout = torch.contiguous_format if copy.ndim == 3 else torch.preserve_format  # An RNN's output is transposed.
        copy = copy.view_as(copy) if _repeats(copy) else copy.clone(memory_format=layout)
        self._handed[id(copy)] = (copy, _versions([copy]), result)
        return copy

    def run(
        self,
        module: nn.Module,
        store: nn.Module | None,
        inputs: Sequence[Any],
        run: Run,
        consumer: Consumer,
        form: Hashable = None,
    ) -> Any:
        """Return ``run``'s result for these inputs, computing it only if no network has before."""
        # A container hides the graphs and the changes of what it holds. Inference mode counts no change at all.
        is_opaque = any(map(_may_hide_a_graph, inputs)) or torch.is_inference_mode_enabled()
        layers = layers_of(module)
        if id(module) in self._unshared or is_opaque or must_run(layers):
            return run(inputs, False)
        note_blanked_inputs(consumer.frame.step)
        parts = self._parts(module, store, inputs, run, consumer, form)
        if parts is not None:
            results = [self.run(module, store, part, run, replace(consumer, used=[]), form) for part in parts]
            if id(module) in self._unshared:
                return run(inputs, False)
            return pytree.tree_map(partial(self._join, consumer.frame.step), *results)
        weights = trained_weights(layers if store is None else layers_of(store))
        originals = [self._original(x) for x in inputs]
        opened = [consumer.trains(p) for p in weights] + [
            _has_graph(x) for x, y in zip(inputs, originals, strict=True) if _has_graph(y)
        ]
        trains = torch.is_grad_enabled() and any(opened)
        is_private = any(_has_graph(x) and x is y for x, y in zip(inputs, originals, strict=True))
        if torch.is_grad_enabled() and (is_private or (trains and not all(opened))):
            return run(inputs, False)  # This network's gradient differs from the others'.
        has_tensors = store is not None and any(layer._parameters or layer._buffers for layer in layers)
        # A loss's own code may have put other weights in.
        key = (id(module), id(store) if has_tensors else 0, form, _precision(inputs), *map(id, weights))
        result = next((one for one in self._results if self._serves(one, key, originals, trains, consumer)), None)
        if result is None:
            foreseen = consumer.frame.step.records and (self.trains_on_next or not consumer.frame.is_next)
            result = self._compute(key, Settings(module, store), inputs, originals, run, trains, foreseen)
            if result not in self._results:
                self._unshared.add(id(module))
        if result is None:
            return run(inputs, False)
        result.has_graph = result.has_graph and (result.is_reusable or not trains)
        consumer.used.append(result)
        return result.layout.unflatten([self._hand_out(x, trains) for x in result.outputs])

    @staticmethod
    def _serves(result: _Result, key: Hashable, inputs: Sequence[Any], trains: bool, consumer: Consumer) -> bool:
        fits = result.key == key and len(result.inputs) == len(inputs) and (result.has_graph or not trains)
        fits = fits and result not in consumer.used and result.versions == _versions(result.inputs)
        return fits and all(map(_same, result.inputs, inputs)) and result.settings.are_current()

    def _compute(
        self,
        key: Hashable,
        settings: Settings,
        inputs: Sequence[Any],
        originals: Sequence[Any],
        run: Run,
        trains: bool,
        foreseen: bool,
    ) -> _Result | None:
        """Run the module, and keep the result if another call would do no more than give it again.

        There is no result if this run cannot stand for the caller's own either.
        """
        if settings.has_graph:
            return None
        versions, records = _versions(originals), trains or foreseen
        with torch.set_grad_enabled(records):
            given = [x if x is y else y.clone() for x, y in zip(inputs, originals, strict=True)]
            copies = [x for x, y in zip(given, originals, strict=True) if x is not y]
            before = _versions(copies)
            outputs, reusable = (
                _reusable(run, given) if records and not _ONE_BACKWARD.get() else (run(given, True), True)
            )
        flat, layout = pytree.tree_flatten(outputs)
        result = _Result(key, originals, versions, settings, flat, layout, records, reusable)
        if before == _versions(copies):
            if not any(map(_may_hide_a_graph, flat)) and settings.excuse_records():
                self._results.append(result)
                return result
            if records == trains:
                return result
        settings.restore()
        return None

    @staticmethod
    def _parts(
        module: nn.Module, store: nn.Module | None, inputs: Sequence[Any], run: Run, consumer: Consumer, form: Hashable
    ) -> list[Sequence[Any]] | None:
        """Split inputs that were concatenated from frames, if the module's results on them can be joined again."""
        found = [consumer.frame.step.joined.get(id(x), (x, []))[1] for x in inputs]
        if not found or not all(found):
            return None
        repeats = all(part is parts[0] for parts in found for part in parts)
        name = (id(module), form, repeats, *[x.ndim for x in inputs], *[layer.training for layer in module.modules()])
        if name not in consumer.splits:
            note_one_off()
            consumer.splits[name] = works_in_parts(module, store, lambda given: run(given, False), inputs, repeats)
        return list(zip(*found, strict=True)) if consumer.splits[name] else None

    @staticmethod
    def _join(step: Transitions, *parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        joined = torch.cat(parts)
        step.joined[id(joined)] = (joined, list(parts))
        return joined
