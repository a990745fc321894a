"""Epochs of shuffled minibatches over one batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import replace_entry, tensors_of
from rlcore.batch.errors import show
from rlcore.batch.keys import Key, join, parts
from rlcore.core.terms import Outputs
from rlcore.distributed import collectives
from rlcore.functional.shapes import InputError
from rlcore.networks.sequences.recurrent import refusing_memory
from rlcore.networks.tensordicts import put_together, take_apart
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.ppo import KLPENPPOLoss, PPOLoss

_UNEVEN = (
    "Learner.fit: the ranks would make different numbers of updates: {}. Give each rank a "
    "minibatch_size that cuts its rows into the same number of minibatches."
)


def _mixing(subject: str, fix: str = "Pass") -> str:
    return (
        f"Learner.fit: {subject} follows steps through time, and shuffling the batch's first dimension would mix "
        f"them. {fix} a batch of shape [sequences, steps]."
    )


def _losing_their_order(loss: LossModule, batch: TensorDictBase) -> list[LossModule]:
    """Return the losses for which the batch's first dimension is time."""
    losses = [module for module in loss.modules() if isinstance(module, LossModule) and module.network_set.by_name]
    if batch.ndim == 1 or batch.names[0] == "time":
        return losses
    return [
        one for one in losses if one.value_estimator is not None and one.value_estimator.time_dim in (0, -batch.ndim)
    ]


def _check_order_is_not_needed(loss: LossModule, batch: TensorDictBase) -> None:
    """Refuse to shuffle steps that a loss would then take for a sequence, as far as that is known before a call."""
    for one in _losing_their_order(loss, batch):
        estimator = one.value_estimator
        estimated = one.batch_reader.named("value_target") if one.learns == "state" else []
        if estimator is not None and estimator.follows_time and all(batch.get(key, None) is None for key in estimated):
            fix = "Estimate first, with loss.value_estimator(batch), or pass" if estimated else "Pass"
            raise ValueError(_mixing(f"{type(one).__name__}", fix))
        if any(
            found.time != "none" for network in one.network_set.by_name.values() for found in network.facts.behaviours
        ):
            raise ValueError(_mixing(f"{type(one).__name__}"))


def _with_next_entries(loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
    """Return the batch with all that its losses take from a step's neighbours, which shuffling is about to part."""
    whole = batch.copy()
    for one in _losing_their_order(loss, batch):
        if one.learns == "state" and any(
            batch.get(key, None) is not None for key in one.batch_reader.named("value_target")
        ):
            continue
        whole.update(one.run_in_loss_modes(partial(_from_neighbours, one, batch)))
    return whole


def _from_neighbours(loss: LossModule, batch: TensorDictBase) -> dict[Key, Tensor]:
    step, found = loss.read_batch(batch), {}
    for key in [join(parts(key)[1:]) for key in loss.in_keys if parts(key)[0] == "next"]:
        step.input(key, ahead=True)
    for key, unknown in step.inputs.stand_ins.items():
        if loss.value_estimator is None and unknown.any():
            raise InputError(
                f"Learner.fit cannot shuffle a batch that lacks some of {show(join('next', key))}, which this loss "
                "predicts. Store it, or pass a batch of shape [sequences, steps]."
            )
        found[join("next", key)] = step.input(key, ahead=True)
    masks = step.masks
    if masks.acting is not None and masks.acting_next is not None and loss.value_estimator is not None:
        mask = batch[join(masks.group, "mask")]
        found[join("next", masks.group, "mask")] = masks.acting_next.reshape(mask.shape).to(mask.dtype)
        if step.flags.group is not None and step.flags.before is None:
            found[join(step.flags.group, "done")] = masks.has_ended(masks.acting).unsqueeze(-1)
    return found


def _minibatches(batch: TensorDictBase, order: Tensor, size: int) -> Iterator[TensorDictBase]:
    """Yield the rows in this order. Each entry is gathered once, and a minibatch holds views of that."""
    leaves: list[Tensor] = []
    layout = take_apart(batch, leaves)
    if layout is None or any(x.requires_grad for x in leaves):
        yield from (batch[rows] for rows in order.split(size))
        return
    shuffled = [x.index_select(0, order.to(x.device)).split(size) for x in leaves]
    for pieces in zip(*shuffled, strict=True):
        yield put_together(layout, iter(pieces), rows=len(pieces[0]))


class _Priorities:
    """Collects the priorities that updates write into minibatches, and writes them into the whole batch."""

    def __init__(self) -> None:
        self._keys: list[Key] | None = None
        self._written: list[tuple[Tensor, list[Tensor]]] = []

    def run(self, update: Callable[[TensorDictBase], Outputs], minibatch: TensorDictBase, rows: Tensor) -> Outputs:
        before = tensors_of(minibatch) if self._keys is None else {}
        metrics = update(minibatch)
        if self._keys is None:
            self._keys = [key for key, x in tensors_of(minibatch).items() if x is not before.get(key)]
        if self._keys:
            self._written.append((rows, [minibatch.get(key) for key in self._keys]))
        return metrics

    def write(self, batch: TensorDictBase) -> None:
        """Write those of one epoch. Rows that it did not reach keep their priority, or get zero."""
        written = self._written
        self._written = []
        for index, key in enumerate(self._keys or ()):
            values, old = torch.cat([found[index] for _, found in written]), batch.get(key, None)
            shape = (len(batch), *values.shape[1:])
            whole = (
                old.reshape(shape).to(values)
                if old is not None and old.numel() == torch.Size(shape).numel()
                else values.new_zeros(shape)
            )
            replace_entry(
                batch, key, whole.index_copy(0, torch.cat([rows for rows, _ in written]).to(values.device), values)
            )


def _exceeds(metrics: Outputs, max_kl: float) -> bool:
    divergences = [value for name, value in metrics.items() if name == "kl_approx" or name.endswith("_kl_approx")]
    return any(float(value) > max_kl for value in divergences)


def means(history: Sequence[Outputs]) -> Outputs:
    """Return each metric's mean over the updates that have it."""
    names = {name: None for metrics in history for name, value in metrics.items() if isinstance(value, Tensor)}
    found = {name: [metrics[name] for metrics in history if name in metrics] for name in names}
    joined = {
        name: torch.cat([x.flatten() for x in xs]) if xs[0].ndim else torch.stack(xs) for name, xs in found.items()
    }
    return {name: (x if x.is_floating_point() else x.float()).mean() for name, x in joined.items()}


def _check(loss: LossModule, batch: TensorDictBase, epochs: int, size: int | None, max_kl: float | None) -> None:
    if epochs < 1 or (size is not None and size < 1):
        raise ValueError(f"Learner.fit: epochs is {epochs} and minibatch_size is {size}. Pass 1 or more.")
    if not isinstance(batch, TensorDictBase) or not batch.ndim or not len(batch):
        raise ValueError("Learner.fit: the batch has no rows to shuffle. Pass a TensorDict with a batch dimension.")
    if (
        max_kl is not None
        and not any(isinstance(module, PPOLoss) for module in loss.modules())
        and not any(str(key).endswith("kl_approx") for key in loss.out_keys)
    ):
        raise ValueError(f"Learner.fit: max_kl reads kl_approx, which is not among {loss.out_keys}. Leave max_kl out.")
    _check_order_is_not_needed(loss, batch)


def fit(
    loss: LossModule,
    update: Callable[[TensorDictBase], Outputs],
    batch: TensorDictBase,
    epochs: int,
    size: int | None,
    max_kl: float | None,
) -> Outputs:
    """Do the work of ``Learner.fit``."""
    _check(loss, batch, epochs, size, max_kl)
    size = size or len(batch)
    if loss.batch_reader.distributed:
        own = torch.tensor(epochs * math.ceil(len(batch) / size), device=loss.tensor_placement.device)
        counts = collectives.of_each_rank(own).tolist()
        if len(set(counts)) > 1:
            raise ValueError(_UNEVEN.format(counts))
    with contextlib.ExitStack() as terms:
        for penalised in [one for one in loss.modules() if isinstance(one, KLPENPPOLoss)]:
            terms.enter_context(penalised.adapting_once(batch))
        if _losing_their_order(loss, batch):
            terms.enter_context(refusing_memory(_mixing))
        return _run_epochs(update, batch, _with_next_entries(loss, batch), epochs, size, max_kl)


def _run_epochs(
    update: Callable[[TensorDictBase], Outputs],
    batch: TensorDictBase,
    whole: TensorDictBase,
    epochs: int,
    size: int,
    max_kl: float | None,
) -> Outputs:
    history: list[Outputs] = []
    priorities, is_stopped = _Priorities(), False
    for _ in range(epochs):
        order = torch.randperm(len(batch), device="cpu")
        for rows, minibatch in zip(order.split(size), _minibatches(whole, order, size), strict=True):
            history.append(priorities.run(update, minibatch, rows))
            is_stopped = max_kl is not None and _exceeds(history[-1], max_kl)
            if is_stopped:
                break
        priorities.write(batch)
        if is_stopped:
            break
    return {**means(history), "minibatches": torch.tensor(len(history), device="cpu")}
