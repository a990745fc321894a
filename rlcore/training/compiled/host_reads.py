"""Sees the ways in which a tensor's values reach Python with no operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from rlcore.training.compiled.lstm import as_cells

_LEAVE_TORCH = ("numpy", "__array__", "__dlpack__", "data_ptr")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
_TO_NUMBERS = ("__float__", "__int__", "__index__", "__bool__", "__complex__", "item")


class HostReads(TorchFunctionMode):
    """Calls ``on_read`` with a tensor whose values are read, and ``on_unseen`` where that cannot be followed."""

    def __init__(
        self, on_read: Callable[[Tensor], None], on_unseen: Callable[[str], None], is_stored: Callable[[Tensor], bool]
    ) -> None:
        super().__init__()
        self._on_read = on_read
        self._on_unseen = on_unseen
        self._is_stored = is_stored

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in (
            "backward",
            "grad",
        ):  # A mode is off within the call that it handles, and these run the user's code.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is torch.lstm and not kwargs and (stepped := as_cells(*cast(Any, args))) is not None:
            return stepped
        lists = (
            [one for one in (*args, *kwargs.values()) if isinstance(one, list | tuple)] if name in _FROM_LISTS else []
        )
        for tensor in pytree.tree_leaves(args[0] if name == "tolist" else lists) if lists or name == "tolist" else ():
            if isinstance(tensor, Tensor):
                self._on_read(tensor)
        is_hidden = name in _TO_NUMBERS and torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
        # A recurrent layer on CUDA compares its weights' addresses. A kernel would also need that of a new result.
        is_look = name == "data_ptr" and self._is_stored(cast(Tensor, args[0]))
        if (name in _LEAVE_TORCH and not is_look) or is_hidden:
            self._on_unseen(f"a network or the loss calls Tensor.{name}, and so computes outside torch")
        return func(*args, **kwargs)
