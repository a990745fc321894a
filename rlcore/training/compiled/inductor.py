"""Hands a recorded graph to Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor, fx

from rlcore.training.compiled.rewrites import rewritten

Runnable: TypeAlias = Callable[..., Sequence[Tensor]]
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


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Runnable:
    """Return the graph as compiled code, from Inductor's cache if it is there. The inputs are not changed."""
    import torch._inductor

    if not all(type(x) is Tensor or isinstance(x, torch.nn.Parameter) and type(x.data) is Tensor for x in inputs):
        raise TypeError("its tensors are of a subclass of Tensor")
    examples, faster = [x.detach() for x in inputs], rewritten(graph)

    def compiled(**options: object) -> Runnable:
        patches = {"config_patches": {**_OPTIONS, **options}}
        with torch.random.fork_rng(devices=[]):
            return torch._inductor.standalone_compile(
                faster, [*examples], dynamic_shapes="from_example_inputs", options=patches
            )

    if all(x.is_cpu for x in inputs) and all(map(_is_ordinary, graph.graph.nodes)):
        with contextlib.suppress(Exception):  # C++ calls the kernels sooner than Python, and takes fewer graphs.
            return compiled(cpp_wrapper=True)
    return compiled()


def _is_ordinary(node: fx.Node) -> bool:
    """Say whether a node is one of torch's own operators, other than a fused recurrent layer."""
    return getattr(node.target, "namespace", "aten") == "aten" and "rnn" not in str(node.target)
