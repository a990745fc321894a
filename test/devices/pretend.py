"""A pretend accelerator, on which CUDA's and MPS's rules can be tested with no GPU.

Its tensors say "meta" and hold real CPU values, so results compare with the CPU's. Plain meta tensors have no values
and mix freely with the CPU's, and FakeTensorMode with "cuda" aborts a CPU build of torch under autograd.
"""

import contextlib
import functools
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torchgen
from tensordict import TensorDictBase
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_ROOT = str(Path(__file__).parents[2] / "rlcore")
# Their answer, or its shape, depends on values.
_READS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "bincount", "masked_select", "is_nonzero"}
_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_SUBSCRIPTS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ASSERTED = re.compile(r"out of (bounds|range)|probability tensor|invalid multinomial")


class Fault(NamedTuple):
    kind: str  # "mixed" devices, a "read" of the host, "float64", or a device-side "assert".
    operator: str
    place: str


_faults: list[Fault] = []


def _record(kind, operator):
    frame = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_ROOT):
        frame = frame.f_back
    place = "" if frame is None else f"{frame.f_code.co_filename.removeprefix(_ROOT)[1:]}:{frame.f_lineno}"
    _faults.append(Fault(kind, operator, place))


@functools.cache
def _one_device_only():
    """The operators whose CUDA wrapper wants every tensor on one device, even a tensor with no dimension."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    return {re.match(r"[\w.]+", f)[0] for f in text.split("\n- func: ")[1:] if "device_check: NoCheck" not in f}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    def __repr__(self):
        return f"Remote({self.host})"

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Remote(inner["host"])

    def tolist(self):
        _record("read", "tolist")
        return self.host.tolist()

    def __deepcopy__(self, memo):
        twin = Remote(self.host.clone()).requires_grad_(self.requires_grad)
        twin = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)  # What map_location="cpu" makes of a device's tensor.

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _mixes(func, name, args, kwargs, local):
    """Say whether CUDA would refuse these CPU tensors beside its own."""
    if kwargs.get("device") is not None or name in ("copy_", "_foreach_copy_") or name.startswith("_has_compatible"):
        return False
    if name in _SUBSCRIPTS:  # Indices may come from the CPU, and so may one number to store.
        return not isinstance(args[0], Remote) or any(t is value and t.ndim for t in local for value in args[2:3])
    written = tree_leaves(args[0]) if name.endswith("_") else [kwargs.get("out")]
    is_strict = func.name().removeprefix("aten::") in _one_device_only()
    return is_strict or any(t.ndim or any(t is one for one in written) for t in local)


def _reads_values(func, name, args, kwargs):
    if name in _SUBSCRIPTS:
        masks = [t for t in args[1] if isinstance(t, Remote) and t.dtype is torch.bool]
        fills = name != "index" and len(args[1]) == 1 and not isinstance(args[2], Remote)  # That is masked_fill_.
        return bool(masks) and not fills
    return name in _READS or (func is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None)


def _run(func, args, kwargs):
    name, target = func._schema.name.removeprefix("aten::"), kwargs.get("device")
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    local = [t for t in tensors if not isinstance(t, Remote)]
    takes = len(local) < len(tensors)
    gives = isinstance(args[0], Remote) if name == "copy_" else takes if target is None else target == DEVICE
    if (not takes and not gives) or any(t.is_meta for t in local):  # Modules keep plain meta tensors as templates.
        return func(*args, **kwargs) if not takes else _with_template(func, name, args, kwargs)
    if takes and local and _mixes(func, name, args, kwargs, local):
        _record("mixed", name)
    if takes and (_reads_values(func, name, args, kwargs) or (not gives and name in ("copy_", "_to_copy"))):
        _record("read", name)
    if name == "set_":  # It only serves to compare addresses.
        return args[0]
    if name == "_assert_async":
        return None if args[0].host else _record("assert", name)
    plain, options = tree_map(lambda t: t.host if isinstance(t, Remote) else t, (args, kwargs))
    try:
        out = func(*plain, **{**options, **({} if target is None else {"device": CPU})})
    except (IndexError, RuntimeError) as error:
        if tensors[1:] or name == "multinomial":  # A kernel finds these, where nothing can be raised.
            _record("assert", name) if _ASSERTED.search(str(error)) else None
        raise
    if not gives or out is None:
        return out
    if any(getattr(t, "dtype", None) is torch.float64 for t in tree_leaves(out)):
        _record("float64", name)
    out = tree_map(lambda t: Remote(t) if isinstance(t, torch.Tensor) else t, out)
    return return_and_correct_aliasing(func, args, kwargs, out) if takes else out


def _with_template(func, name, args, kwargs):
    if name.startswith("_has_compatible"):
        return False
    raise RuntimeError(f"{name} got a meta tensor, which has no values, beside one of the pretend device.")


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _literal(make):
    """torch.tensor and torch.as_tensor hide from dispatch modes."""

    def made(data, *args, device=None, **kwargs):
        if device is None or torch.device(device) != DEVICE or isinstance(data, torch.Tensor):
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, **kwargs).to(DEVICE)

    return made


def _new_tensor(self, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


Remote.new_tensor = _new_tensor


def _like_cudnn(forward):
    """CUDA's recurrent layers look at where their weights lie, in each call."""

    def looking(layer, *args, **kwargs):
        weights = [getattr(layer, name) for name in layer._flat_weights_names]
        if isinstance(weights[0], Remote):
            [weight.data_ptr() for weight in weights]
            weights[0].new_empty(0).set_(weights[0].untyped_storage()).narrow(0, 0, 0).data_ptr()
        return forward(layer, *args, **kwargs)

    return looking


@contextlib.contextmanager
def pretend():
    """Make ``DEVICE`` work within the block, and yield the list that its faults go to."""
    _faults.clear()
    autocast = torch.amp.autocast  # Dreamer's cell turns it off for its device, and "meta" has none.
    with (
        _Factories(),
        mock.patch.multiple(torch, tensor=_literal(torch.tensor), as_tensor=_literal(torch.as_tensor)),
        mock.patch.object(torch.amp, "autocast", lambda device_type, **options: autocast("cpu", **options)),
        mock.patch.object(nn.LSTM, "forward", _like_cudnn(nn.LSTM.forward)),
        mock.patch.object(nn.GRU, "forward", _like_cudnn(nn.GRU.forward)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # Here the copy does happen.
        yield _faults


@contextlib.contextmanager
def never_waiting():
    """Fail if the block reads a value of the device."""
    start = len(_faults)
    yield
    reads = {fault for fault in _faults[start:] if fault.kind == "read"}
    assert not reads, sorted(reads)


def put(data, device):
    """Move a batch's tensors, and leave its own ``device`` unset."""
    return data.apply(lambda x: x.to(device))


def _to_host(result):
    def leaf(x):
        if isinstance(x, TensorDictBase):
            return _to_host(dict(x.items(True, True)))
        if isinstance(x, torch.Tensor):
            assert isinstance(x, Remote), f"a result of shape {list(x.shape)} is on the CPU"
            return x.host
        return x

    return tree_map(leaf, result, is_leaf=lambda x: isinstance(x, TensorDictBase))


def on_both(scenario, float64=False):
    """Run ``scenario(device)`` on the CPU and on the device. It must break no rule, and return the same numbers."""
    torch.manual_seed(0)
    expected = tree_map(
        lambda x: dict(x.items(True, True)) if isinstance(x, TensorDictBase) else x,
        scenario(CPU),
        is_leaf=lambda x: isinstance(x, TensorDictBase),
    )
    torch.manual_seed(0)
    with pretend() as faults:
        found = scenario(DEVICE)
    broken = {fault for fault in faults if fault.kind != "read" and not (float64 and fault.kind == "float64")}
    assert not broken, sorted(broken)
    tolerance = 1e-9 if float64 else 1e-4
    assert_close(_to_host(found), expected, rtol=tolerance, atol=tolerance, check_dtype=False)
