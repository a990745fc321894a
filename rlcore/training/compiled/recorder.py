"""Records the operators that real tensors go through, as a graph that can be run on others."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from rlcore.functional.host import recording
from rlcore.training.compiled.host_reads import HostReads
from rlcore.training.compiled.lstm import make_opaque

aten = torch.ops.aten
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)  # They write, and do not say so.
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FILLS = (aten.normal_, aten.uniform_, aten.bernoulli_, aten.exponential_, aten.random_, aten.cauchy_, aten.geometric_)
_WRITABLE = (
    type(None),
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Generator,
)
_LIKES = (aten.randn_like, aten.rand_like, aten.randint_like)


class Form(NamedTuple):
    """What ``meta["given"]`` of a node says about each of its tensors."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool


@dataclass
class Recording:
    """A graph. Its inputs are ``tensors``, or others like them, and then the result of each of ``draws``.

    Attributes:
        draws: they make the graph's noise in the order in which an eager step does, which a compiler would not keep.
        assumes_values: whether some Python branch or shape came from a tensor's values.
        written: the places of the ``tensors`` that it writes into.
    """

    graph: fx.GraphModule
    tensors: list[Tensor]
    draws: list[Draw]
    assumes_values: bool
    written: list[int]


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


def _tensors_in(values: object) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _noise_state() -> list[Tensor]:
    with _disable_current_modes():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def _written_by(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    if op.overloadpacket in _BATCH_NORMS:
        return _tensors_in(args[3:5]) if args[5] else []
    writes = [(i, one.name) for i, one in enumerate(op._schema.arguments) if one.alias_info and one.alias_info.is_write]
    return _tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in writes])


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
        self._nodes = WeakTensorKeyDictionary()
        self._views_of = WeakTensorKeyDictionary()  # For an input or a view of one, that input.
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
            recording(self._call_off),
            HostReads(self.assume_unchanged, self.give_up, self.is_stored),
            self,
        ):
            yield
        self._check_noise_runs_on()

    def _check_noise_runs_on(self) -> None:
        with _disable_current_modes():
            if not all(map(torch.equal, self._noise_state, _noise_state())):
                self.give_up("it sets the state of torch's random numbers, as a checkpoint around dropout does")

    def _call_off(self) -> None:
        self.is_one_off = True

    def give_up(self, reason: str) -> None:
        """Let the run go on unrecorded."""
        self.problem = self.problem or reason

    def has_made(self, tensor: Tensor) -> bool:
        """Say whether a tensor is a result with memory of its own."""
        return tensor in self._nodes and tensor not in self._views_of

    def stand_in(self, tensor: Tensor, twin: Tensor) -> None:
        """Make an equal tensor take the place of an input, if that is one."""
        for index, (node, known) in enumerate(self._inputs):
            if known is tensor:
                self._inputs[index], self._nodes[twin], self._views_of[twin] = (node, twin), node, twin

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
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            self.give_up(f"it uses the control-flow operator {op.name()}")
        if self.problem is not None or self.is_one_off or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.overloadpacket is aten._cudnn_rnn:  # With no buffer of all weights, cuDNN copies them into one.
            args = (*args[:3], None, *args[4:])
        leaves = pytree.tree_leaves((args, kwargs))
        if not all(x not in self._raw if isinstance(x, Tensor) else isinstance(x, _WRITABLE) for x in leaves):
            return self._unrecorded(op, args, kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            self.give_up("the loss takes statistics across ranks")
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...) has just made it, and the caller may write into it.
            return self._emit(aten.clone.default, args, {})
        if op.overloadpacket in _INDEXING and any(x is not None and x.dtype is torch.bool for x in args[1]):
            return self._with_positions(op, args, kwargs)
        if op is aten.equal.default and args[0].shape == args[1].shape:
            with self:
                return bool((args[0] == args[1]).all())
        if torch.Tag.data_dependent_output in op.tags or (
            torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket not in _INDEXING
        ):
            return self._as_constant(op, args, kwargs)
        for tensor in _written_by(op, args, kwargs):
            self._keep_original(tensor)
        if torch.Tag.nondeterministic_seeded in op.tags:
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
            for tensor in _tensors_in(result):
                self._raw[tensor] = True
        else:
            self.give_up(f"{op.overloadpacket} is given a storage, or an object that is no tensor")
        return result

    def is_stored(self, tensor: Tensor) -> bool:
        """Say whether a tensor's memory was there before the step."""
        return tensor in self._raw or not self.has_made(tensor)

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            with self._graph.inserting_before(None):
                self._nodes[tensor] = self._graph.placeholder(f"input_{len(self._inputs)}")
            self._inputs.append((self._nodes[tensor], tensor))
            self._views_of[tensor] = tensor
        node: fx.Node = self._nodes[tensor]
        return node

    def _emit(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = _tensors_in((args, kwargs))
        node = self._graph.call_function(op, *pytree.tree_map_only(Tensor, self._node_of, (tuple(args), dict(kwargs))))
        result = op(*args, **kwargs)
        make_opaque(node, result)
        node.meta["given"] = [Form(x.shape, x.dtype, x.is_cpu) for x in given]
        if torch.is_grad_enabled() and op is not aten.detach.default:
            self.differentiated.update(id(x) for x in given if x.requires_grad and self._views_of.get(x) is x)
        is_view = any(one.alias_info is not None for one in op._schema.returns) and given[0] in self._views_of
        for index, tensor in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(tensor, Tensor) and not any(tensor is one for one in given):
                self._nodes[tensor] = (
                    node if tensor is result else self._graph.call_function(operator.getitem, (node, index))
                )
                if tensor.is_floating_point():
                    self.precision = max(self.precision, torch.finfo(tensor.dtype).eps)
                if is_view:
                    self._views_of[tensor] = self._views_of[given[0]]
        if any(x.layout is not torch.strided or x.is_nested for x in given + _tensors_in(result)):
            self.give_up("a tensor is sparse or nested")
        if (
            torch.Tag.inplace_view in op.tags
            and op is not aten.detach_.default
            and self._views_of.get(given[0]) is given[0]
        ):
            self.give_up("the shape of a stored tensor changes")
        return result

    def _keep_original(self, written: Tensor) -> None:
        self._node_of(written)
        whole = self._views_of.get(written)
        if whole is not None:
            self._written.add(self._nodes[whole])
        if self._keeps_originals and whole is not None and id(whole) not in self._originals:
            self._originals[id(whole)] = (whole, self._emit(aten.clone.default, [whole], {}))

    def _as_constant(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Run an operator whose result is a Python number or has a shape that depends on values. It is no node."""
        given = _tensors_in((args, kwargs))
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
        given = _tensors_in((args, kwargs))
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
        if given and not (len(given) == 1 and (op.overloadpacket in _FILLS + _LIKES or op is aten.bernoulli.p)):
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
        if given is not None and result is given:
            self._graph.call_function(aten.copy_.default, (self._node_of(result), node))
        else:
            self._nodes[result] = self._graph.call_function(aten.clone.default, (node,))
        return result

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        """Return the graph that computes these tensors and does all recorded writes."""
        graph = self._graph
        graph.output([self._node_of(x) for x in outputs])
        for node in graph.find_nodes(op="call_function", target=aten.detach.default):
            tags = [tag for user in (*node.users, *node.args[0].users) for tag in getattr(user.target, "tags", ())]
            if torch.Tag.inplace_view not in tags:
                node.replace_all_uses_with(node.args[0])
        graph.eliminate_dead_code(
            lambda node: node.is_impure() or getattr(node.target, "overloadpacket", None) in _BATCH_NORMS
        )
        inputs = [(node, tensor) for node, tensor in self._inputs if node.users]
        for node in [node for node, _ in self._inputs if not node.users]:
            graph.erase_node(node)
        for node, _ in reversed([*inputs, *self._draws]):
            next(iter(graph.nodes)).prepend(node)
        module = fx.GraphModule(nn.Module(), graph)
        written = [place for place, (node, _) in enumerate(inputs) if node in self._written]
        tensors, draws = [tensor for _, tensor in inputs], [draw for _, draw in self._draws]
        return Recording(module, tensors, draws, bool(self._assumptions), written)
