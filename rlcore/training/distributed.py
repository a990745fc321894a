"""One loss across many processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlcore.core.across_ranks import map_tensors, with_gradients, with_plain_tensors
from rlcore.core.network_set import network_sets
from rlcore.functional import ranks
from rlcore.networks.direct.slots import is_unbuilt
from rlcore.objectives.common import LossModule
from rlcore.training.averaging import RunningStatistics, average_after_backward, fits_one_collective, other_batch_norms

_DDP_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
_BUFFER_OPTION = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"
# Any other option is about DDP's own way of averaging, and so selects it.
_WITHOUT_BUCKETS = {"device_ids", "output_device", "dim", "process_group", "init_sync", "find_unused_parameters"}


class DistributedLoss(DistributedDataParallel):
    """A loss under ``DistributedDataParallel``. ``module`` is the loss, whose attributes it also shows."""

    def __init__(self, loss: LossModule, **options: Any) -> None:
        loss.sync_networks()
        if is_unbuilt(loss):
            raise ValueError("distribute: a lazy layer has not been built. Call the loss on one batch first.")
        group, mesh = options.get("process_group"), options.get("device_mesh")
        if any(one is not None and one.size() != dist.get_world_size() for one in (group, mesh)):
            raise ValueError("distribute: a loss's statistics span all ranks. Pass no group that has only some.")
        # DDP does not see the targets, and would not keep running statistics equal after a forward pass.
        for tensor in loss.state_dict().values():
            if isinstance(tensor, Tensor):
                shared = tensor.detach().clone().contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)
        unsynced = {} if "broadcast_buffers" in options else {_BUFFER_OPTION: False}
        super().__init__(loss, **{**unsynced, "find_unused_parameters": True, **options})
        _calm_gloo()
        self._networks = [network for one in network_sets(loss) for network in one.by_name.values()]
        self._listed: tuple[Sequence[object], list[nn.Parameter]] | None = None
        self._batch_norms = other_batch_norms(loss, self._networks)
        self._late: list[tuple[Tensor, Tensor]] = []
        given = {name for name, value in options.items() if value is not None and value is not False}
        needs_buckets = given - _WITHOUT_BUCKETS or getattr(self, _BUFFER_OPTION)
        self._fits_one_collective = not needs_buckets and fits_one_collective(loss)
        for owner in loss.modules():
            if isinstance(owner, LossModule):
                owner.batch_reader.distributed = True

    @property
    def in_buckets(self) -> bool:
        """Whether DDP itself averages the gradients."""
        return bool(not self._fits_one_collective or self._comm_hooks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss's outputs for the union of all ranks' batches."""

        def call() -> Any:
            if self.in_buckets:
                return self._with_buckets(args, kwargs)
            if not self.device_ids:
                return self.module(*args, **kwargs)
            with self.no_sync():  # DDP moves the inputs.
                return self._with_buckets(args, kwargs)

        return self._on_all_ranks(call)

    def _term(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_buckets and torch.is_grad_enabled():
            raise RuntimeError(f"distribute: DDP's buckets do not average {name} alone. Call the whole loss.")
        return self._on_all_ranks(lambda: getattr(self.module, name)(*args, **kwargs))

    def _on_all_ranks(self, call: Callable[[], Any]) -> Any:
        made: list[RunningStatistics] = []

        def work() -> Any:
            made.append(RunningStatistics(self._networks, self._batch_norms, self._late))
            out = call()
            made[0].send()
            return out

        out = ranks.together(work, self.device, with_plain_tensors)
        made[0].finish(out)
        if not self.in_buckets and self.require_backward_grad_sync:
            average_after_backward(out, self._trained_parameters, self.process_group)
        return out

    def join_hook(self, **kwargs: Any) -> NoReturn:
        """Refuse ``join``: a rank that has joined would not send its statistics."""
        raise RuntimeError("distribute: join is not supported. Give a rank that has run out a batch of padding.")

    def _with_buckets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        results = []

        def as_tensors(_: nn.Module, __: Any, out: Any) -> list[Tensor]:
            results.append(out)  # DDP looks for the graph in the output, and cannot look into a TensorDict.
            return with_gradients(out)

        with self.module.register_forward_hook(as_tensors):
            passed = iter(super().forward(*args, **kwargs))  # type: ignore[no-untyped-call]
        # With static_graph, the first backward pass is averaged only if it goes through what DDP returned.
        return map_tensors(results[0], lambda x: next(passed) if x.requires_grad else x)

    def _trained_parameters(self) -> list[nn.Parameter]:
        facts = [network.facts for network in self._networks]  # A network gets new ones when a layer is replaced.
        if self._listed is None or not all(map(operator.is_, facts, self._listed[0])):
            named = self.module.named_parameters()
            self._listed = (facts, [p for name, p in named if name not in self.parameters_to_ignore])
        return [p for p in self._listed[1] if p.requires_grad]

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self._fits_one_collective = False
        super()._register_builtin_comm_hook(comm_hook_type)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            is_term = any(getattr(vars(kind).get(name), "takes_step", False) for kind in type(self.module).__mro__)
            return functools.partial(self._term, name) if is_term else getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        loss = self.__dict__.get("_modules", {}).get("module")
        is_setting = loss is not None and not name.startswith("_") and name not in self.__dict__ and hasattr(loss, name)
        if is_setting and name != "training":  # Else an annealed coefficient would land on the wrapper.
            setattr(loss, name, value)
        else:
            super().__setattr__(name, value)


def _let_gloo_finish() -> None:
    """Give gloo's threads time to drop their last tensors. That takes the GIL, and aborts once Python has shut down."""
    time.sleep(0.1)


def _calm_gloo() -> None:
    """Let gloo's threads in this process wait for a core when they wake, instead of taking one.

    Its socket thread spins for a lock that the sending thread holds. If it has taken that thread's core, as it does
    where every core has a rank, the collective lasts a whole time slice.
    """
    for name in Path("/proc/self/task").glob("*/comm"):  # Only Linux has these.
        with contextlib.suppress(OSError):  # A thread may have ended, and a sandbox may refuse.
            thread = int(name.parent.name)
            if b"gloo" in name.read_bytes() and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                atexit.unregister(_let_gloo_finish)
                atexit.register(_let_gloo_finish)


def _join(loss: LossModule) -> None:
    loss.sync_networks()
    device = next(loss.parameters(), torch.empty(0)).device
    if device.type == getattr(torch.accelerator.current_accelerator(), "type", None) and "LOCAL_RANK" in os.environ:
        # A launcher may show each process only its own accelerator.
        index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        loss.to(torch.device(device.type, index))
    dist.init_process_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"))


def distribute(loss: LossModule, **options: Any) -> DistributedLoss:
    """Return the loss under ``DistributedDataParallel``, with statistics that span all ranks.

    Each rank passes its own batch, and gets the loss and the gradient of all batches together, however unevenly
    they are masked. Every rank must make the same calls in the same order, those of ``loss.value_estimator``
    included. It starts from rank 0's weights and targets. Under ``torchrun`` it joins the default process group if
    the program has not, with the backend of the loss's device, and puts a loss that is on an accelerator on the
    one of this process's ``LOCAL_RANK``. An update takes two or three collectives, and a call that fails on one rank
    raises on all. ``docs/training.md`` has an example.

    Args:
        loss: an rlcore loss.
        options: arguments of ``DistributedDataParallel``. One about its buckets, such as ``bucket_cap_mb``, has it
            average the gradients in those, during the backward pass.
    """
    if not isinstance(loss, LossModule):
        raise TypeError(f"distribute: {type(loss).__name__} is not an rlcore loss. Import it from rlcore.objectives.")
    if not dist.is_initialized():
        if not dist.is_torchelastic_launched():
            raise RuntimeError("distribute: there is no process group. Run under torchrun, or call init_process_group.")
        _join(loss)
    return DistributedLoss(loss, **options)
