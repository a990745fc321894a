"""Averages over the ranks what a loss does not: the gradients, and the networks' running statistics."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from rlcore.core.across_ranks import with_gradients
from rlcore.functional import ranks
from rlcore.functional.exchange import Part, wait_for
from rlcore.functional.pending import eager
from rlcore.networks.direct.known import BATCH_NORMS
from rlcore.networks.direct.slots import buffers_of
from rlcore.networks.network import Network


def fits_one_collective(module: nn.Module) -> bool:
    """Say whether the gradients can be joined into one tensor: dense, real and on one device."""
    parameters = list(module.parameters())
    is_sparse = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse for layer in module.modules())
    return not is_sparse and len({p.device for p in parameters}) == 1 and not any(p.is_complex() for p in parameters)


def _dense_gradient(parameter: nn.Parameter) -> Tensor:
    grad = parameter.grad
    return torch.zeros_like(parameter) if grad is None else grad.to_dense() if grad.is_sparse else grad


@torch.no_grad()
def _average(parameters: Sequence[nn.Parameter], group: dist.ProcessGroup) -> None:
    """Average the gradients in one collective. One that no rank has stays ``None``, so that the optimiser skips it."""
    own = [p.grad for p in parameters]
    grads = [_dense_gradient(p) for p in parameters]
    has_one = grads[0].new_tensor([grad is not None for grad in own])
    flat = _flatten_dense_tensors([*grads, has_one]).div_(group.size())
    wait_for(dist.all_reduce(flat, group=group, async_op=True), flat.device)
    *means, anywhere = _unflatten_dense_tensors(flat, [*grads, has_one])
    torch._foreach_copy_(grads, means)
    if any(map(operator.is_not, grads, own)):
        for parameter, grad, is_used in zip(parameters, grads, anywhere.tolist(), strict=True):
            parameter.grad = grad if is_used else None


def _around_backward(out: object, start: Callable[[], Callable[[], None]]) -> bool:
    """Call ``start`` as a backward pass reaches ``out``, and its result as that ends. Say whether one can."""
    outputs, latest = [x for x in with_gradients(out) if x.grad_fn is not None], [-1]

    def on_backward(_: Tensor) -> None:
        if latest[0] != torch._C._current_graph_task_id():
            latest[0] = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(start())

    for output in outputs:  # None is a parameter, on which a hook would outlive the call.
        output.register_hook(on_backward)
    return bool(outputs)


@eager
def average_after_backward(out: object, trained: Callable[[], list[nn.Parameter]], group: dist.ProcessGroup) -> None:
    """Average the gradients at the end of each backward pass that goes through ``out``."""

    def start() -> Callable[[], None]:
        parameters = trained()
        before = [(p, p.grad, 0 if p.grad is None else p.grad._version) for p in parameters]

        def finish() -> None:
            # torch.autograd.grad changes no gradient, and one rank may call it alone.
            if any(p.grad is not old or (old is not None and old._version != seen) for p, old, seen in before):
                _average(parameters, group)

        return finish

    _around_backward(out, start)


def _pooled(values: Sequence[Tensor], weights: Sequence[int]) -> Tensor:
    """Return the weighted mean of a buffer's values; of a counter's, the largest."""
    base, stack = values[0], torch.stack(list(values))
    if not base.is_floating_point():
        return stack.amax(0)
    shares = base.new_tensor([weight / sum(weights) for weight in weights]).view(-1, *[1] * base.ndim)
    # As differences, so that a constant stays exactly what it is.
    return base + ((stack - base).masked_fill(stack == base, 0) * shares).sum(0)


def _buffers(layer: nn.Module) -> list[Tensor]:
    return [x for x in buffers_of(layer).values() if x is not None and x.layout is torch.strided]


def _layers(networks: Sequence[Network]) -> list[nn.Module]:
    """Return the layers with buffers, of the networks and of their targets. Each rank keeps its own noise."""
    modules = [module for network in networks for module in (*network.members.holders, *(network.targets or ()))]
    layers = [layer for module in modules for layer in module.modules() if _buffers(layer)]
    return [layer for layer in dict.fromkeys(layers) if not hasattr(type(layer), "reset_noise")]


def other_batch_norms(loss: nn.Module, networks: Sequence[Network]) -> list[nn.Module]:
    """Return the batch norms that a loss holds outside its networks."""
    inside = set(_layers(networks))
    return [one for one in loss.modules() if isinstance(one, BATCH_NORMS) and _buffers(one) and one not in inside]


def _takes_statistics(network: Network) -> bool:
    return any(one.batch_statistics for one in network.facts.behaviours)


class RunningStatistics:
    """Keeps equal, over one call, the buffers of networks that take statistics over their batch, and all that move.

    Each layer's are averaged over the ranks on which they moved, by those ranks' real steps.

    Args:
        others: layers outside the networks.
        late: holds the averages that wait for a backward pass, since that may read the buffers. Calls share it.
    """

    @eager
    def __init__(self, networks: Sequence[Network], others: list[nn.Module], late: list[tuple[Tensor, Tensor]]) -> None:
        self._networks, self._others, self._late, self._meeting = networks, others, late, ranks.present_meeting()
        watched = [one for one in networks if not one.facts.known or _takes_statistics(one)]
        self._before = {layer: [x.clone() for x in _buffers(layer)] for layer in _layers(watched) + others}
        late.clear()
        self._answer: list[Part] = []
        self._meeting.endings.append(lambda succeeded: self._pool() if succeeded else self._restore())

    def _has_moved(self, layer: nn.Module) -> Tensor:
        now, before = _buffers(layer), self._before.get(layer, [])
        if [x.shape for x in before] != [x.shape for x in now]:
            return now[0].new_ones((), dtype=torch.bool)
        return torch.stack([(x != old).any() for x, old in zip(now, before, strict=True)]).any()

    @eager
    def send(self) -> None:
        """Add the buffers to the call's last collective."""
        own, sent = _layers([network for network in self._networks if _takes_statistics(network)]), []
        # A layer may also learn from its batch after it has given its output, which no probe shows.
        own += [layer for layer in self._before if layer not in own and _buffers(layer) and self._has_moved(layer)]
        if own:  # A rank with no real step may not have found out which these are, so each says which it sends.
            every, steps = _layers(self._networks) + self._others, sum(self._meeting.real_steps)
            weights = torch.stack([self._has_moved(layer) * steps for layer in own])
            places = torch.tensor([every.index(layer) for layer in own])
            sent = [places, weights, *[x for layer in own for x in _buffers(layer)]]
        self._answer = self._meeting.ask("running statistics", sent)

    def _pool(self) -> None:
        sent = [part.tensors for part in self._answer if part.tensors]
        every = _layers(self._networks) + self._others if sent else []
        offers: dict[int, list[tuple[int, list[Tensor]]]] = {}
        for places, weights, *buffers in sent:
            remaining = iter(buffers)
            for place, weight in zip(places.tolist(), weights.tolist(), strict=True):
                offers.setdefault(place, []).append((weight, [next(remaining) for _ in _buffers(every[place])]))
        for place, offered in offers.items():
            # What moved on no rank may still differ, as after collecting in training mode.
            counted = [one for one in offered if one[0]] or [(1, values) for _, values in offered]
            for index, buffer in enumerate(_buffers(every[place])):
                values = [values[index].to(buffer.device) for _, values in counted]
                if any(one[index].shape != buffer.shape for _, one in offered):  # It holds something for each row.
                    continue
                pooled = _pooled(values, [weight for weight, _ in counted])
                if isinstance(every[place], BATCH_NORMS):
                    buffer.data.copy_(pooled)
                elif not torch.equal(buffer, pooled):
                    self._late.append((buffer, pooled))

    @eager
    def finish(self, out: object) -> None:
        """Write the remaining averages: after the backward pass through ``out``, or now if there can be none."""
        late = self._late

        def write() -> None:
            while late:
                buffer, pooled = late.pop()
                buffer.data.copy_(pooled)

        if late and not _around_backward(out, lambda: write):
            write()

    def _restore(self) -> None:
        for layer, before in self._before.items():
            for buffer, old in zip(_buffers(layer), before, strict=False):
                if buffer.shape == old.shape:
                    buffer.data.copy_(old)
