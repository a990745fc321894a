"""What the losses share that fit a model of the environment: calling it, and the targets that a batch lacks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.entries import leaves, tensors_of
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.keys import BatchKeys, Key, KeyMap
from rlcore.batch.masks import meet
from rlcore.batch.transitions import Transitions
from rlcore.functional.host import is_known_finite
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import all_to
from rlcore.networks.batch_stats import on_real_rows
from rlcore.networks.direct.known import has_batch_norm


def sees_padding(module: TensorDictModuleBase, real: Tensor | None) -> bool:
    """Say whether an ordinary call would take statistics over padding."""
    return real is not None and module.training and has_batch_norm(module)


def predict(
    module: TensorDictModuleBase, data: TensorDictBase, real: Tensor | None, method: str = ""
) -> TensorDictBase:
    """Call a module that treats each step alone, or a method of it. Only ``real`` steps enter its batch statistics."""
    call = getattr(module, method) if method else module
    if not (data.ndim and sees_padding(module, real)):
        return cast(TensorDictBase, call(data))
    keys = KeyMap(BatchKeys, "")
    rows = Transitions(TensorDict({PADDING_MASK: real}, data.batch_size), keys, keys, "auto")
    written = on_real_rows(module, tensors_of(data), data.batch_size, lambda x: x.call(call, module.out_keys), rows)
    for key, value in written.items():
        data.set(key, value)
    return data


def with_known_next(step: Transitions, steps: Reducer, keys: Iterable[Key]) -> Reducer:
    """Return ``steps`` without those that have no true next value of these inputs.

    The reader puts something in its place at the cut of a compact batch, and where a terminal state is not finite.
    That serves a bootstrap, but is nothing to predict.
    """
    known = None
    for key in keys:
        seen = step.input(key, ahead=True)
        for leaf, _ in leaves(key, seen) if isinstance(seen, TensorDictBase) else [(key, seen)]:
            stored, unknown = step.entries.dense(leaf, ahead=True), step.inputs.stand_ins.get(leaf)
            known = meet(known, None if unknown is None else ~unknown)
            if stored is not None and stored.is_floating_point() and not is_known_finite(stored):
                usable = stored.isfinite() | ~step.inputs.terminal(leaf, stored)
                known = meet(known, all_to(usable, step.ndim + step.layout.declared_dims(leaf)))
    if known is None:
        return steps
    return Reducer(meet(steps.mask, known), steps.weights, steps.reduction, steps.distributed, steps.loss_weights)
