"""The private names of torch, tensordict and torchrl that rlcore needs, under names of its own.

Only this file, ``networks/direct/`` and ``training/compiled/`` may use such names. ``test/test_internals.py`` checks
what each does, so a new version of a library fails there first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Final, Literal, TypeAlias, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributions import Distribution
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

# Where a module's ``__dict__`` keeps its parts.

Kind: TypeAlias = Literal["_parameters", "_buffers"]
PARAMETERS: Final = "_parameters"
BUFFERS: Final = "_buffers"
CHILDREN: Final = "_modules"
CALL_HOOKS: Final = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL: Final = "_compiled_call_impl"  # Set by ``module.compile()``.
UNCOMPILED: Final = "_orig_mod"  # The module inside what ``torch.compile`` returns.
TEAM_TEMPLATE: Final = "_empty_net"  # The layers into which a ``MultiAgentMLP`` puts its weights as it runs.
PARAMS_ENTRIES: Final = "_param_td"  # The TensorDict inside a ``TensorDictParams``.
RNN_REFERENCES: Final = "_flat_weight_refs"
PROJECTING_HOOK: Final = "_forward_hook_safe_action"  # The name of the hook of torchrl's ``safe=True``.

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd


def children(module: nn.Module) -> dict[str, Any]:
    """Return a module's children by name. Unlike ``named_children``, it lists a repeated one each time."""
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def parameters_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own parameters."""
    return module._parameters  # type: ignore[return-value]


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return the hooks that run before and after a module's ``forward``."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    """Say whether each call of the module sets up a hook for its own backward pass."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_untouched(module: nn.Module) -> bool:
    """Say whether calling the module does nothing but run its class's ``forward``."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
    )


def convert_tensors(
    module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True, as_overridden: bool = False
) -> None:
    """Do to a module's tensors what ``.to()`` does: by torch's own code, or ``as_overridden`` by its class's."""
    (type(module) if as_overridden else nn.Module)._apply(module, function, recurse)


def caches_weights() -> bool:
    """Say whether ``parametrize.cached()`` is in force."""
    return bool(parametrize._cache_enabled)


def shallow_script_copy(module: nn.Module) -> nn.Module:
    """Return a copy of a scripted module, which takes other tensors and children by assignment."""
    return cast(nn.Module, module._replicate_for_data_parallel())


def relist_rnn_weights(layer: nn.Module) -> None:
    """Make a copy of an RNN list its present weights, so that on CUDA it does not move them into a new buffer."""
    state = layer.__dict__
    state["_flat_weight_refs"] = [None] * len(state["_flat_weight_refs"])
    state["_flat_weights"] = [getattr(layer, name, None) for name in state["_flat_weights_names"]]


def own_lazy_loading(layer: Any) -> None:
    """Make a copy of a lazy layer take its shapes from a state dict, in place of its original."""
    layer._load_state_dict_pre_hooks.clear()
    layer._register_load_state_dict_pre_hook(layer._lazy_load_hook)


def spectral_vectors(parametrization: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Return the two singular vectors that a spectral norm keeps, or ``None`` for any other module."""
    held = cast(dict[str, Tensor], parametrization._buffers)
    return (held["_u"], held["_v"]) if "_u" in held else None


# Tensors and autograd.

copy_all = torch._foreach_copy_
lerp_all = torch._foreach_lerp_
multiply_all = torch._foreach_mul_
assert_on_device = torch._assert_async
# Their wrappers in torch.nn.functional cost twice as much at a minibatch's size.
mse_kernel = torch._C._nn.mse_loss
smooth_l1_kernel = torch._C._nn.smooth_l1_loss
is_autocasting = torch._C._is_any_autocast_enabled
is_under_functorch = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
DispatchMode = _python_dispatch.TorchDispatchMode


def has_tangents() -> bool:
    """Say whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Within the block no dispatch mode or function mode sees torch's operators."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor was changed in place, as far as torch counts that."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def memory_of(tensor: Tensor) -> int:
    """Return a number that the tensors which use one block of memory have in common."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Say whether ``register_hook`` is in force on a tensor."""
    return bool(tensor._backward_hooks)


def after_this_backward(work: Callable[[], None]) -> None:
    """From within a backward pass, have ``work`` called when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(work)


# tensordict and torchrl.


def entries_of(data: TensorDict) -> MutableMapping[str, Any]:
    """Return the dict inside a plain TensorDict. Reading it is several times faster than ``get``."""
    return data._tensordict


def dimension_names(data: TensorDict) -> tuple[str | None, ...] | None:
    """Return the names of a plain TensorDict's batch dimensions, if they have any."""
    return tuple(data._td_dim_names) if data._td_dim_names else None


def has_names(data: TensorDictBase) -> bool:
    """Say whether any batch dimension has a name. ``names`` would build a list."""
    return bool(data._has_names())


def unchecked_tensordict(
    entries: Mapping[str, object],
    size: torch.Size,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """Return a TensorDict of entries that are known to fit."""
    return TensorDict._new_unsafe(entries, size, device, names, nested=False)  # type: ignore[arg-type]


def passes_keys_in_order(wrapper: nn.Module) -> bool:
    """Say whether a ``TensorDictModule`` gives its module the entries by position, and gets each with no options."""
    state = wrapper.__dict__  # An option that has gone from there reads as one that is set.
    return state.get("_kwargs", True) is None and not state.get("_get_kwargs", True)


def selects_outputs(sequence: nn.Module) -> bool:
    """Say whether a ``TensorDictSequential`` drops some of what its members write."""
    return bool(getattr(sequence, "_select_before_return", True))


def listed_legal_actions(distribution: Distribution) -> Tensor | None:
    """Return the indices that a ``MaskedCategorical`` was given in place of a mask."""
    return cast(Tensor, vars(distribution)["_mask"]) if getattr(distribution, "_sparse_mask", False) else None


def gives_rows_as_stored(buffer: Any) -> bool:
    """Say whether a replay buffer has no transform, no prefetching and no ``collate_fn`` of the user's."""
    is_stock = getattr(buffer._collate_fn, "__module__", "").startswith("torchrl.")
    return is_stock and not (buffer._prefetch or len(buffer._transform or ()))
