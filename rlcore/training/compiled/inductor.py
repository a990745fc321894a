"""Hands a recorded graph to Inductor."""

from __future__ import annotations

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
    examples, options = [x.detach() for x in inputs], {"config_patches": dict(_OPTIONS)}
    with torch.random.fork_rng(devices=[]):
        run: Runnable = torch._inductor.standalone_compile(
            rewritten(graph), [*examples], dynamic_shapes="from_example_inputs", options=options
        )
    return run
