"""One loss across many processes."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlcore.core.network_set import network_sets
from rlcore.networks.direct.slots import is_unbuilt, slots, tensor_at
from rlcore.objectives.common import LossModule

_DDP_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
_BUFFER_OPTION = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


class DistributedLoss(DistributedDataParallel):
    """A loss under ``DistributedDataParallel``. ``module`` is the loss, whose attributes it also shows."""

    def __init__(self, loss: LossModule, **options: Any) -> None:
        loss.sync_networks()
        if is_unbuilt(loss):
            raise ValueError("distribute: a lazy layer has not been built. Call the loss on one batch first.")
        # DDP does not see the targets, and would not keep running statistics equal after a forward pass.
        for tensor in loss.state_dict().values():
            if isinstance(tensor, Tensor):
                shared = tensor.detach().clone().contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)
        unsynced = {} if "broadcast_buffers" in options else {_BUFFER_OPTION: False}
        super().__init__(loss, **{**unsynced, "find_unused_parameters": True, **options})
        self._networks = [network for one in network_sets(loss) for network in one.by_name.values()]
        for owner in loss.modules():
            if isinstance(owner, LossModule):
                owner.batch_reader.distributed = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss's outputs for the union of all ranks' batches."""
        results = []

        def as_tensors(_: nn.Module, __: Any, out: Any) -> list[Tensor]:
            results.append(out)  # DDP looks for the graph in the output, and cannot look into a TensorDict.
            values = out[0] if isinstance(out, tuple) and isinstance(out[0], TensorDictBase) else out
            if isinstance(values, TensorDictBase):
                return [value for value in values.values() if isinstance(value, Tensor)]
            return list(values) if isinstance(values, tuple) else [values]

        with self.module.register_forward_hook(as_tensors):
            super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        for statistic in self._statistics():
            if statistic.is_floating_point():
                dist.all_reduce(statistic.data.div_(dist.get_world_size()))
            else:
                dist.all_reduce(statistic.data, dist.ReduceOp.MAX)
        return results[0]

    def _statistics(self) -> list[Tensor]:
        """Return the buffers of the networks that take statistics over their batch, and of their targets."""
        found = {}
        for network in self._networks:
            if any(one.batch_statistics for one in (network.facts.known, *network.facts.probed.values()) if one):
                for module in (*network.members.holders, *(network.targets or ())):
                    found.update(
                        {id(tensor_at(slot)): tensor_at(slot) for slot in slots(module) if slot[1] == "_buffers"}
                    )
        return list(found.values())

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        loss = self.__dict__.get("_modules", {}).get("module")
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
    one of this process's ``LOCAL_RANK``. ``docs/training.md`` has an example.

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
