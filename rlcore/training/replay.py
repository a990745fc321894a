"""Several updates on samples of a replay buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

import torch
from tensordict import TensorDictBase
from torchrl.data import PrioritizedSampler, RandomSampler, ReplayBuffer, TensorDictReplayBuffer

from rlcore.batch.errors import show
from rlcore.core.terms import Outputs
from rlcore.internals import gives_rows_as_stored
from rlcore.training.minibatches import UpdateEach
from rlcore.training.rows import Rows, in_parts

_AT_ONCE = 32  # minibatches. Drawing one takes as long as a small compiled update, and drawing many little longer.


def _is_uniform(buffer: ReplayBuffer) -> bool:
    """Say whether one large sample is the same as many small ones."""
    is_stock = type(buffer) in (ReplayBuffer, TensorDictReplayBuffer) and type(buffer.sampler) is RandomSampler
    return is_stock and buffer.storage.ndim == 1 and gives_rows_as_stored(buffer)


def _checked(sample: object, device: torch.device) -> TensorDictBase:
    if not isinstance(sample, TensorDictBase):
        raise TypeError(f"Learner.replay: the buffer gave a {type(sample).__name__}. Fill it with TensorDicts.")
    return sample if sample.device == device else sample.to(device)


def _uniformly(
    update: UpdateEach, buffer: ReplayBuffer, updates: int, size: int, device: torch.device
) -> Iterator[Outputs]:
    for done in range(0, updates, _AT_ONCE):
        index, _ = buffer.sampler.sample(buffer.storage, min(_AT_ONCE, updates - done) * size)
        sample = _checked(buffer[index], device)
        if isinstance(buffer, TensorDictReplayBuffer):  # As its own ``sample`` does. It shows that rows are shuffled.
            sample = sample.copy().set("index", index.view(-1, *[1] * (sample.ndim - 1)).expand(sample.shape))
        yield from update(in_parts(sample, None, size))


def _one_by_one(
    update: UpdateEach, buffer: ReplayBuffer, updates: int, size: int, device: torch.device
) -> Iterator[Outputs]:
    is_prioritised = isinstance(buffer.sampler, PrioritizedSampler)
    if is_prioritised and not isinstance(buffer, TensorDictReplayBuffer):
        raise TypeError("Learner.replay: this buffer's samples lack their weights. Use a TensorDictReplayBuffer.")
    for _ in range(updates):
        sample = _checked(buffer.sample(size), device)
        (metrics,) = update([Rows(sample)])
        if is_prioritised and not metrics.get("skipped", False):
            stored = cast(TensorDictReplayBuffer, buffer)
            if sample.get(stored.priority_key, None) is None:
                raise KeyError(
                    f"Learner.replay: the buffer reads its priorities from {show(stored.priority_key)}, which the loss "
                    "did not write. Give the buffer the loss's key as priority_key."
                )
            stored.update_tensordict_priority(sample)
        yield metrics


def replay(
    update: UpdateEach, buffer: ReplayBuffer, updates: int, size: int | None, device: torch.device
) -> list[Outputs]:
    """Do the work of ``Learner.replay``, and return each update's metrics."""
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"Learner.replay: buffer is a {type(buffer).__name__}. Pass one of torchrl's replay buffers.")
    size = buffer.batch_size if size is None else size
    if not all(isinstance(number, int) and number >= 1 for number in (updates, size)):
        raise ValueError(f"Learner.replay: updates is {updates} and batch_size is {size}. Pass 1 or more.")
    if not len(buffer):
        raise ValueError("Learner.replay: the buffer is empty. Extend it first.")
    run = _uniformly if _is_uniform(buffer) else _one_by_one
    return list(run(update, buffer, updates, size, device))
