"""``distribute``: a loss under ``DistributedDataParallel``."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rlcore.distributed.buffers import SharedBuffers
from rlcore.internals import CHILDREN, after_this_backward, pytree
from rlcore.networks.weights.slots import is_unbuilt
from rlcore.objectives.common import LossModule

_DDP_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
_BUFFER_OPTION = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"

# These change how DDP gets the mean gradient, and nothing else.
_USUAL_OPTIONS = {"find_unused_parameters", "bucket_cap_mb", "device_ids", "output_device"}


def _after_backward(outputs: list[Tensor], work: Callable[[], None]) -> None:
    """Call ``work`` when a backward pass through any of the outputs has ended."""
    waiting = [work]

    def on_gradient(_: Tensor) -> None:
        while waiting:
            after_this_backward(waiting.pop())

    for output in outputs:
        output.register_hook(on_gradient)


class DistributedLoss(DistributedDataParallel):
    """A loss under ``DistributedDataParallel``. ``module`` is the loss, whose attributes it also shows."""

    def __init__(self, loss: LossModule, **options: Any) -> None:
        loss.sync_networks()
        if is_unbuilt(loss):
            raise ValueError("distribute: a lazy layer has not been built. Call the loss on one batch first.")
        group, mesh = options.get("process_group"), options.get("device_mesh")
        if any(one is not None and one.size() != dist.get_world_size() for one in (group, mesh)):
            raise ValueError("distribute: a loss's statistics span all ranks. Pass no group that has only some.")
        for tensor in loss.state_dict().values():  # DDP does not see the targets.
            if isinstance(tensor, Tensor):
                shared = tensor.detach().clone().contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)
        # DDP's own way with buffers would discard what all ranks but the first have seen.
        unsynced = {} if "broadcast_buffers" in options else {_BUFFER_OPTION: False}
        super().__init__(loss, **{**unsynced, "find_unused_parameters": True, **options})
        self._shared_buffers = SharedBuffers(loss)
        self.has_usual_options = options.keys() <= _USUAL_OPTIONS
        self._averaged = {p for p in loss.parameters() if p.requires_grad}
        self._readers = [owner.batch_reader for owner in loss.modules() if isinstance(owner, LossModule)]
        self._calls: list[Callable[..., list[object]]] = []
        for reader in self._readers:
            reader.distributed = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss's outputs for the union of all ranks' batches."""
        return self._through_ddp(self.module, *args, **kwargs)

    def _run_ddp_forward(self, *args: object, **kwargs: object) -> list[object]:
        return self._calls.pop()(*args, **kwargs)

    def _through_ddp(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self._refuse_new_parameters()
        layouts = []

        def flattened(*args: object, **kwargs: object) -> list[object]:
            leaves, layout = pytree.tree_flatten(method(*args, **kwargs))  # DDP cannot look into a TensorDict.
            layouts.append(layout)
            return leaves

        self._calls[:] = [flattened]
        leaves = super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._shared_buffers:
            average = self.buffer_averaging()
            outputs = [x for x in leaves if isinstance(x, Tensor) and x.grad_fn is not None]
            _after_backward(outputs, average) if outputs else average()  # That pass may read the buffers.
        return pytree.tree_unflatten(leaves, layouts[0])

    def buffer_averaging(self) -> Callable[[], None]:
        """Return what makes the buffers equal on all ranks, after the backward pass of the latest call."""
        if not self._shared_buffers:
            return lambda: None
        steps = sum(
            (reader.real_steps for reader in self._readers), torch.zeros((), dtype=torch.long, device=self.device)
        )
        return functools.partial(self._shared_buffers.average, cast(Tensor, steps))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_new_parameters(self) -> None:
        self.module.sync_networks()
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter not in self._averaged:
                raise ValueError(
                    f"distribute: {name} was added or unfrozen since, so its gradient would not be averaged. Call "
                    "distribute on the loss again."
                )

    def join_hook(self, **kwargs: Any) -> NoReturn:
        """Refuse ``join``: a rank that has joined would not send its statistics."""
        raise RuntimeError("distribute: join is not supported. Give a rank that has run out a batch of padding.")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            is_term = any(getattr(vars(kind).get(name), "takes_step", False) for kind in type(self.module).__mro__)
            found = getattr(self.module, name)
            return functools.partial(self._through_ddp, found) if is_term else found

    def __setattr__(self, name: str, value: Any) -> None:
        loss = self.__dict__.get(CHILDREN, {}).get("module")
        is_setting = loss is not None and not name.startswith("_") and name not in self.__dict__ and hasattr(loss, name)
        if is_setting and name != "training":  # Else an annealed coefficient would land on the wrapper.
            setattr(loss, name, value)
        else:
            super().__setattr__(name, value)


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
    one of this process's ``LOCAL_RANK``. A rank that fails ends the job.

    Args:
        loss: an rlcore loss.
        options: arguments of ``DistributedDataParallel``.
    """
    if not isinstance(loss, LossModule):
        raise TypeError(f"distribute: {type(loss).__name__} is not an rlcore loss. Import it from rlcore.objectives.")
    if not dist.is_initialized():
        if not dist.is_torchelastic_launched():
            raise RuntimeError("distribute: there is no process group. Run under torchrun, or call init_process_group.")
        _join(loss)
    return DistributedLoss(loss, **options)
