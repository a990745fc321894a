"""Records the operators that real tensors go through, as a graph that can be run on others."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from rlcore.functional.host import CallOut, recording
from rlcore.internals import unobserved
from rlcore.training.compiled.call_outs import Sequel
from rlcore.training.compiled.forms import form_of
from rlcore.training.compiled.host_reads import HostReads
from rlcore.training.compiled.loops import rolled
from rlcore.training.compiled.lstm import make_opaque
from rlcore.training.compiled.merging import merge_collectives
from rlcore.training.compiled.operators import (
    FILLS,
    INDEXING,
    LIKES,
    RESHAPES,
    WRITABLE,
    flat,
    tensors_in,
    traits_of,
    written_by,
)

aten = torch.ops.aten


@dataclass
class Recording:
    """A graph. Its inputs are ``tensors``, or others like them, and then the result of each of ``draws``.

    Attributes:
        draws: they make the graph's noise in the order in which an eager step does, which a compiler would not keep.
        assumes_values: whether some Python branch or shape came from a tensor's values.
        written: the places of the ``tensors`` that it writes into.
        call_outs: the Python that it calls, such as its loops.
        collectives: the size of each sum over the ranks, in order.
    """

    graph: fx.GraphModule
    tensors: list[Tensor]
    draws: list[Draw]
    assumes_values: bool
    written: list[int]
    call_outs: list[CallOut]
    collectives: list[int]


@dataclass
class Draw:
    """One draw of noise, into a tensor of this size, strides, dtype and device.

    Attributes:
        takes: the dtype of the tensor that the operator is given first, if it is given one.
    """

    op: Callable[..., Tensor]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    like: tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]
    takes: torch.dtype | None

    def example(self, as_dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor like the result, and draw nothing."""
        size, strides, dtype, device = self.like
        return torch.empty_strided(size, strides, dtype=as_dtype or dtype, device=device)

    def __call__(self) -> Tensor:
        return self.op(*([self.example(self.takes)] if self.takes else ()), *self.args, **self.kwargs)


def _dropout_mask(x: Tensor, share: float, is_training: bool | None) -> Tensor:
    return torch.native_dropout(x, share, is_training)[1]


def _noise_state() -> list[Tensor]:
    with _disable_current_modes():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def _has_effects(node: fx.Node) -> bool:
    return bool(node.meta.get("writes")) or node.is_impure()


class _Known(NamedTuple):
    """A tensor's node. ``whole`` is the input that it is, or is a view of."""

    tensor: weakref.ref[Tensor]
    node: fx.Node
    whole: Tensor | None


class Recorder(TorchDispatchMode):
    """Lets every operator run, and notes it.

    Wherever a value reaches Python or decides a shape, the graph checks that it is the same again.

    Attributes:
        problem: why no graph can stand for this run, if so.
        is_one_off: whether this run did something that later ones will not.
        differentiated: the ids of the inputs that a gradient may flow into.
        precision: the spacing of the coarsest floating-point numbers that were computed so far.
    """

    supports_higher_order_operators = True  # It gives up on them, and lets them run.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problem: str | None = None
        self.is_one_off = False
        self.differentiated: set[int] = set()
        self.precision = 0.0
        self._graph = fx.Graph()
        self._written: set[fx.Node] = set()
        self._raw = WeakTensorKeyDictionary()  # What was laid over a storage, and its views.
        self._known: dict[int, _Known] = {}
        self._call_outs: list[CallOut] = []
        self._is_past_gradients = False
        self._keeps_shapes = True
        self._inputs: list[tuple[fx.Node, Tensor]] = []
        self._draws: list[tuple[fx.Node, Draw]] = []
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._assumptions: list[Tensor] = []
        self._keeps_originals = True
        self._noise_state = _noise_state()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Record the block. A compiled part of it runs as plain operators, or they would be missed."""
        with (
            torch.compiler.set_stance("force_eager"),
            recording(self),
            HostReads(self.assume_unchanged, self.give_up, self.is_stored),
            self,
        ):
            yield
        self._check_noise_runs_on()

    def _check_noise_runs_on(self) -> None:
        with _disable_current_modes():
            if not all(map(torch.equal, self._noise_state, _noise_state())):
                self.give_up("it sets the state of torch's random numbers, as a checkpoint around dropout does")

    def call_off(self) -> None:
        """Drop this recording, and leave it to a later run."""
        self.is_one_off = True

    def call_out(self, function: CallOut, given: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's results, and note the call in place of its operators."""
        with unobserved():
            results = [x.contiguous() for x in function(given)]
            nodes = Sequel(self._graph, self._call_outs).add(
                function, self._as_argument(given), [*map(form_of, results)]
            )
            for tensor, node in zip(results, nodes, strict=True):
                self._note(tensor, node)
        return results

    def give_up(self, reason: str) -> None:
        """Let the run go on unrecorded."""
        self.problem = self.problem or reason

    def _find(self, tensor: Tensor) -> _Known | None:
        known = self._known.get(id(tensor))
        return known if known is not None and known.tensor() is tensor else None

    def _note(self, tensor: Tensor, node: fx.Node, whole: Tensor | None = None) -> None:
        self._known[id(tensor)] = _Known(weakref.ref(tensor), node, whole)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return self.give_up("a tensor is sparse or nested")
        node.meta["form"] = form_of(tensor)

    def has_made(self, tensor: Tensor) -> bool:
        """Say whether a tensor is a result with memory of its own."""
        known = self._find(tensor)
        return known is not None and known.whole is None

    def stand_in(self, tensor: Tensor, twin: Tensor) -> None:
        """Make an equal tensor take the place of an input, if that is one."""
        for index, (node, known) in enumerate(self._inputs):
            if known is tensor:
                self._inputs[index] = node, twin
                self._note(twin, node, twin)

    @property
    def length(self) -> int:
        """How many nodes there are so far."""
        return len(self._graph.nodes)

    def pass_the_gradients(self) -> None:
        """Say that the optimiser's work follows. Alike parameters are no reason to make a loop of that."""
        self._is_past_gradients = True

    def assume_unchanged(self, tensor: Tensor) -> None:
        """Make the graph check that a tensor has its present values. Call it while recording."""
        with _disable_current_modes():
            values = tensor.detach().clone()
        self._assumptions.append((tensor.detach() == values).all())

    def assumptions_hold(self) -> Tensor | None:
        """Return whether all values were as assumed; ``None`` if none is."""
        return (
            torch.stack([one.to(self._assumptions[-1].device) for one in self._assumptions]).all()
            if self._assumptions
            else None
        )

    def keep_writes_if(self, condition: Tensor) -> None:
        """Take back the writes to inputs so far unless ``condition``. Later writes must see to that themselves."""
        self._keeps_originals = False
        for tensor, original in self._originals.values():
            tensor.copy_(torch.where(condition.to(tensor.device), tensor, original))

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        with torch._C.DisableTorchFunction():  # A backward pass would show each look at a tensor to HostReads.
            return self._handle(op, args, kwargs or {})

    def _handle(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if not isinstance(op, OpOverload):
            self.give_up(f"it uses the control-flow operator {op.name()}")
        if self.problem is not None or self.is_one_off or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.overloadpacket is aten._cudnn_rnn:  # With no buffer of all weights, cuDNN copies them into one.
            args = (*args[:3], None, *args[4:])
        leaves, traits = flat((*args, *kwargs.values())), traits_of(op)
        if not all(isinstance(x, WRITABLE) for x in leaves) or (self._raw and any(map(self._is_raw, leaves))):
            return self._unrecorded(op, args, kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            self.give_up("the loss takes statistics across ranks")
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...) has just made it, and the caller may write into it.
            return self._emit(aten.clone.default, args, {})
        if op.overloadpacket in INDEXING and any(x is not None and x.dtype is torch.bool for x in args[1]):
            return self._with_positions(op, args, kwargs)
        if op is aten.equal.default and args[0].shape == args[1].shape:
            with self:
                return bool((args[0] == args[1]).all())
        if traits.reads_values:
            return self._as_constant(op, args, kwargs)
        if traits.reshapes:
            return self._reshape(op, args, kwargs)
        for tensor in written_by(op, args, kwargs):
            self._keep_original(tensor)
        if traits.draws:
            if kwargs.get("generator") is not None:
                self.give_up("it draws random numbers with a torch.Generator of its own")
            self._check_noise_runs_on()
            drawn = self._noise(op, args, kwargs)
            self._noise_state = _noise_state()
            return drawn
        return self._emit(op, args, kwargs)

    def _unrecorded(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Run an operator that no graph can hold. A look at a storage, as cuDNN's layers take, does no harm."""
        result = op(*args, **kwargs)
        if (op.overloadpacket is aten.set_ and self.has_made(args[0])) or op.is_view:
            for tensor in tensors_in(result):
                self._raw[tensor] = True
        else:
            self.give_up(f"{op.overloadpacket} is given a storage, or an object that is no tensor")
        return result

    def _is_raw(self, x: object) -> bool:
        return isinstance(x, Tensor) and x in self._raw

    def is_stored(self, tensor: Tensor) -> bool:
        """Say whether a tensor's memory was there before the step."""
        return tensor in self._raw or not self.has_made(tensor)

    def _know(self, tensor: Tensor) -> _Known:
        """Return what is known of a tensor. One that no operator has made becomes an input."""
        if (known := self._find(tensor)) is not None:
            return known
        with self._graph.inserting_before(None):
            node = self._graph.placeholder(f"input_{len(self._inputs)}")
        self._inputs.append((node, tensor))
        self._note(tensor, node, tensor)
        return self._known[id(tensor)]

    def _as_argument(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._as_argument(one) for one in value]
        return self._know(value).node if isinstance(value, Tensor) else value

    def _add_node(self, op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> fx.Node:
        node = self._graph.create_node("call_function", op, name="step")  # It would spend long on checking arguments.
        node.args = tuple(self._as_argument(args))
        if kwargs:
            node.kwargs = {name: self._as_argument(value) for name, value in kwargs.items()}
        node.meta["final"] = self._is_past_gradients
        return node

    def _emit(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        node, given = self._add_node(op, args, kwargs), tensors_in(*args, *kwargs.values())
        result = op(*args, **kwargs)
        make_opaque(node, result)
        if self.problem is not None:
            return result
        known, written = [self._known[id(x)] for x in given], written_by(op, args, kwargs)
        node.meta["given"] = [one.node.meta["form"] for one in known]
        node.meta["writes"] = [at for at, x in enumerate(given) if any(x is one for one in written)] if written else ()
        if torch.is_grad_enabled() and op is not aten.detach.default:
            self.differentiated.update(
                [id(x) for x, one in zip(given, known, strict=True) if one.whole is x and x.requires_grad]
            )
        whole = known[0].whole if traits_of(op).aliases else None
        for index, tensor in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(tensor, Tensor) and id(tensor) not in map(id, given):
                self._note(
                    tensor, node if tensor is result else self._add_node(operator.getitem, (node, index), {}), whole
                )
                if tensor.is_floating_point():
                    self.precision = max(self.precision, torch.finfo(tensor.dtype).eps)
        return result

    def _reshape(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Run an operator that changes a tensor's shape in place. In the graph, the tensor goes on as a view."""
        tensor, whole = args[0], self._know(args[0]).whole
        if whole is tensor and op is not aten.detach_.default:
            self.give_up("the shape of a stored tensor changes")
        if op not in RESHAPES:
            self._keeps_shapes = False
            self._keep_original(tensor)
            return self._emit(op, args, kwargs)
        node, result = self._add_node(RESHAPES[op], args, kwargs), op(*args, **kwargs)
        if whole is not tensor:
            self._note(tensor, node, whole)
        return result

    def _keep_original(self, written: Tensor) -> None:
        whole = self._know(written).whole
        if whole is not None:
            self._written.add(self._know(whole).node)
        if self._keeps_originals and whole is not None and id(whole) not in self._originals:
            self._originals[id(whole)] = (whole, self._emit(aten.clone.default, [whole], {}))

    def _as_constant(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Run an operator whose result is a Python number or has a shape that depends on values. It is no node."""
        given = tensors_in(*args, *kwargs.values())
        if any(x.requires_grad for x in given) and torch.Tag.dynamic_output_shape in op.tags:
            self.give_up(f"the shape of the result of {op.overloadpacket} depends on the data")
        with self:
            for tensor in given:
                self.assume_unchanged(tensor)
        result = op(*args, **kwargs)
        return pytree.tree_map_only(Tensor, lambda x: self._emit(aten.clone.default, [x], {}), result)

    def _with_positions(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Index by the positions that a mask has now."""
        with self:
            indices = [
                one
                for x in args[1]
                for one in (x.nonzero().unbind(1) if x is not None and x.dtype is torch.bool else [x])
            ]
            if any(x is not None and x.dtype is torch.bool and not x.ndim for x in args[1]):
                self.give_up("a tensor is indexed by a single flag")
                indices = args[1]
            return op(args[0], indices, *args[2:], **kwargs)

    def _noise(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        given = tensors_in(*args, *kwargs.values())
        if op.overloadpacket is aten.normal and given:
            with self:  # This is how torch draws it, with the noise apart from the moments.
                shape = torch.broadcast_shapes(*[x.shape for x in given])
                noise = given[0].new_empty(shape).normal_(**kwargs)
                return noise * (args[1] if len(args) > 1 else 1.0) + args[0]
        if op is aten.multinomial.default and args[1] == 1:
            with self:
                return (args[0] / torch.empty_like(args[0]).exponential_(**kwargs)).argmax(-1, keepdim=True)
        if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            mask = self._drawn(_dropout_mask, args, {}, args[0])  # An accelerator's dropout, drawn before the graph.
            with self:
                return args[0] * mask * (1 / (1 - args[1])), mask
        # Under vmap, dropout is bernoulli.p, which reads only its tensor's shape.
        if given and not (len(given) == 1 and (op.overloadpacket in FILLS + LIKES or op is aten.bernoulli.p)):
            return self._emit(op, args, kwargs)
        return self._drawn(op, args, kwargs, given[0] if given else None)

    def _drawn(
        self, op: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], given: Tensor | None
    ) -> Tensor:
        """Draw noise that depends on no tensor's values, and make it an input of the graph."""
        result = op(*args, **kwargs)
        with self._graph.inserting_before(None):
            node = self._graph.placeholder(f"noise_{len(self._draws)}")
        like = (result.shape, result.stride(), result.dtype, result.device)
        self._draws.append(
            (node, Draw(op, args[given is not None :], kwargs, like, None if given is None else given.dtype))
        )
        node.meta["form"] = form_of(result)
        if given is not None and result is given:
            self._add_node(aten.copy_.default, (result, node), {}).meta["writes"] = [0]
        else:
            self._note(result, self._add_node(aten.clone.default, (node,), {}))
        return result

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        """Return the graph that computes these tensors and does all recorded writes."""
        graph = self._graph
        graph.output(self._as_argument(outputs))
        for node in graph.find_nodes(op="call_function", target=aten.detach.default) if self._keeps_shapes else ():
            node.replace_all_uses_with(node.args[0])
        for node in reversed(graph.nodes):
            if node.op == "call_function" and not (node.users or _has_effects(node)):
                graph.erase_node(node)
        collectives = merge_collectives(graph, self._call_outs)
        inputs = [(node, tensor) for node, tensor in self._inputs if node.users]
        for node in [node for node, _ in self._inputs if not node.users]:
            graph.erase_node(node)
        for node, _ in reversed([*inputs, *self._draws]):
            next(iter(graph.nodes)).prepend(node)
        module = fx.GraphModule(nn.Module(), rolled(graph, self._call_outs) if self._keeps_shapes else graph)
        written = [place for place, (node, _) in enumerate(inputs) if node in self._written]
        tensors, draws = [tensor for _, tensor in inputs], [draw for _, draw in self._draws]
        return Recording(module, tensors, draws, bool(self._assumptions), written, self._call_outs, collectives)
