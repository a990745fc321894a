"""Exact tests, on a replica, of whether one call of some stages can stand for several."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import InteractionType
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.networks.exploration import interaction
from rlcore.networks.job import Job
from rlcore.networks.sequences.trials import copied, differs, redrawn
from rlcore.networks.side_effects import Traces, same_noise


def _outputs(job: Job, values: dict[Key, Any]) -> list[Tensor]:
    with torch.no_grad():
        return list(job.outputs({key: copied(x) for key, x in values.items()}).values())


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return not any(differs(a, b, 0) for a, b in zip(first, second, strict=True))


def is_steady(job: Job, values: dict[Key, Any]) -> bool:
    """Say whether a second call gives the same, in another exploration mode too, and neither has a side effect."""
    tensors = [x for x in values.values() if isinstance(x, Tensor)]
    job = replace(job, call=job.call.but(direct=False, is_apart=True))
    with same_noise(tensors), contextlib.suppress(Exception):  # Each network's own call will report an error.
        module, traces = job.call.replicated().of(job.member[0]), Traces((), tensors)
        before, outputs = [x.clone() for x in module.buffers()], []
        for mode in (InteractionType.DETERMINISTIC, InteractionType.RANDOM):
            with interaction(mode):
                outputs.append(_outputs(job, values))
        return traces.are_unchanged() and _are_equal([*before, *outputs[0]], [*module.buffers(), *outputs[1]])
    return False


def is_row_wise(job: Job, values: dict[Key, Any]) -> bool | None:
    """Say whether no row of the first dimension affects another; ``None`` if the rows are too alike to tell."""
    if not any(differs(x[0], x[-1], 0) for x in values.values() if isinstance(x, Tensor)):
        return None
    call = job.call.but(direct=False, is_apart=True, store=None, given=redrawn(job.whole))

    def outputs(rows: slice, kept: int) -> list[Tensor]:
        with same_noise(values.values()):
            given = {key: x[rows].expand_as(x).contiguous() for key, x in values.items()}
            return [x[kept] for x in _outputs(replace(job, member=(job.member[0], None), call=call.but()), given)]

    with contextlib.suppress(Exception):
        ends = ((slice(1), 0), (slice(-1, None), -1))
        return all(_are_equal(outputs(slice(None), kept), outputs(alone, kept)) for alone, kept in ends)
    return False
