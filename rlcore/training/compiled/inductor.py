"""Hands a recorded graph to Inductor."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from torch import Tensor, fx

from rlcore.training.compiled.rewrites import rewritten

Runnable: TypeAlias = Callable[..., Sequence[Tensor]]
Body: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]
_OPTIONS = {
    "size_asserts": False,  # The step has checked its inputs.
    "fallback_random": True,
    "pattern_matcher": False,  # It would undo the rewrites.
    "cpp.enable_floating_point_contract_flag": "fast",
}


@functools.cache
def lacks_compiler() -> bool:
    """Say whether this machine has no C++ compiler, which Inductor needs."""
    from torch._inductor import cpp_builder, exc  # It takes a second to import.

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError, RuntimeError):
        return True
    return False


def _compile(graph: fx.GraphModule, inputs: Sequence[Tensor], **options: object) -> Runnable:
    import torch._inductor

    if not all(type(x) is Tensor or isinstance(x, torch.nn.Parameter) and type(x.data) is Tensor for x in inputs):
        raise TypeError("its tensors are of a subclass of Tensor")
    examples, faster = [x.detach() for x in inputs], rewritten(graph)

    def compiled(**patches: object) -> Runnable:
        with torch.random.fork_rng(devices=[]):
            return torch._inductor.standalone_compile(
                faster,
                [*examples],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": {**_OPTIONS, **patches}, **options},
            )

    if all(x.is_cpu for x in inputs) and all(map(_is_ordinary, graph.graph.nodes)):
        with contextlib.suppress(Exception):  # C++ calls the kernels sooner than Python, and takes fewer graphs.
            return compiled(cpp_wrapper=True)
    return compiled()


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Runnable:
    """Return the graph as compiled code, from Inductor's cache if it is there. The inputs are not changed."""
    return _compile(graph, inputs)


def compile_body(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Body:
    """``compile_graph`` for one that writes into no input and returns no view.

    That needs none of the layers around Inductor's code, which take as long as a small body.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx_inner

    inner = []

    def keep(*args: Any, **kwargs: Any) -> object:
        inner.append(compile_fx_inner(*args, **kwargs))
        return inner[-1]

    with config.patch(enable_autograd_cache=False):  # That cache holds the layers too. Inductor's own is still used.
        _compile(graph, inputs, inner_compile=keep)
    return cast(Body, getattr(inner[-1], "current_callable", inner[-1]))


def _is_ordinary(node: fx.Node) -> bool:
    """Say whether a node is one of torch's own operators, other than a fused recurrent layer."""
    return getattr(node.target, "namespace", "aten") in ("aten", "rlcore") and not re.search(
        "rnn|lstm", str(node.target)
    )
