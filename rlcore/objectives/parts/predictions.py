"""What the losses share that fit a model of the environment: calling it, and the targets that a batch lacks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.entries import leaves, tensors_of
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.keys import FLAGS, BatchKeys, Key, KeyMap, join, parts
from rlcore.batch.masks import meet
from rlcore.batch.transitions import Transitions
from rlcore.functional.host import is_known_finite
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import all_to
from rlcore.networks.call import Call
from rlcore.networks.known import has_batch_norm
from rlcore.networks.sequences.batch_stats import on_real_rows, with_joint_statistics
from rlcore.networks.sequences.memory import declarations
from rlcore.networks.sequences.sequence_call import Arrangement, Work


def keys_ahead(keys: Iterable[Key]) -> list[Key]:
    """Return those keys that lie under "next", without it."""
    return [join(parts(key)[1:]) for key in keys if parts(key)[0] == "next"]


def sees_padding(module: nn.Module, real: Tensor | None) -> bool:
    """Say whether an ordinary call would take statistics over padding."""
    if real is None or not module.training:
        return False
    return has_batch_norm(module) or any(memory == "batch" for memory, _ in declarations(module))


def do_without_flags(step: Transitions) -> None:
    """Let a batch with no flags mean that nothing terminated, for a loss in which no term is about them."""
    if all(step.flags.stored(role) is None for role in FLAGS):
        step.flags.terminated = step.entries.never()


def predict(
    module: TensorDictModuleBase, data: TensorDictBase, real: Tensor | None, method: str = ""
) -> TensorDictBase:
    """Call a module that treats each step alone, or a method of it. Only ``real`` steps enter its batch statistics."""
    if not (data.ndim and sees_padding(module, real)):
        return cast(TensorDictBase, (getattr(module, method) if method else module)(data))
    keys = KeyMap(BatchKeys, "")
    rows = Transitions(TensorDict({PADDING_MASK: real}, data.batch_size), keys, keys, "auto")
    written = on_real_rows(Call(False, module), tensors_of(data), data.batch_size, _calling(module, method), rows)
    for key, value in written.items():
        data.set(key, value)
    return data


def _calling(module: nn.Module, method: str = "") -> Work:
    return lambda call, scope: scope.call(
        partial(call.ordinary, module, method=method or None), getattr(module, "out_keys", ())
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_real_sequences(module: nn.Module, data: TensorDictBase, step: Transitions) -> TensorDictBase:
    """Call a model that unrolls its own recurrence on each row's real steps. Its batch norms see all rows at once."""
    assert step.masks.real is not None
    arrangement, flat = (
        Arrangement(step.ndim, step.time_dim),
        {key: x.flatten(0, step.ndim - 1) for key, x in tensors_of(data).items()},
    )
    places = torch.arange(data.numel(), device=step.masks.real.device).view(data.shape)
    places, real = (
        x.movedim(step.time_dim, -1).reshape(-1, data.shape[step.time_dim]) for x in (places, step.masks.real)
    )
    lengths = real.sum(1)
    groups = [places[real & (lengths == n)[:, None]].view(-1, n) for n in lengths.unique().tolist() if n] or [
        places[:1, :1]
    ]

    def calls(call: Call, work: Work) -> list[dict[Key, Tensor]]:
        return [
            arrangement.call(partial(work, call), step, {key: x[rows] for key, x in flat.items()}, {})
            for rows in groups
        ]

    pieces = with_joint_statistics(module, Call(False, module), _calling(module), calls)
    order = torch.cat([rows.flatten() for rows in groups])
    source = order.new_zeros(data.numel()).index_copy(0, order, torch.arange(len(order), device=order.device))
    for key in pieces[0]:
        data.set(key, torch.cat([piece[key].flatten(0, 1) for piece in pieces])[source].unflatten(0, data.shape))
    return data


def with_finite_end(step: Transitions, steps: Reducer, key: Key) -> Reducer:
    """Return ``steps`` without those whose next entry is a terminal state that is not finite."""
    stored = step.entries.dense(key, ahead=True)
    if stored is None or not stored.is_floating_point() or is_known_finite(stored):
        return steps
    usable = stored.isfinite() | ~step.inputs.terminal(key, stored)
    return _within(steps, all_to(usable, step.ndim + step.layout.declared_dims(key)))


def _within(steps: Reducer, mask: Tensor) -> Reducer:
    return steps.over(meet(steps.mask, mask))


def with_known_next(step: Transitions, steps: Reducer, keys: Iterable[Key]) -> Reducer:
    """Return ``steps`` without those that have no true next value of these inputs.

    The reader puts something in its place at the cut of a compact batch, and where a terminal state is not finite.
    That serves a bootstrap, but is nothing to predict.
    """
    for key in keys:
        seen = step.input(key, ahead=True)
        for leaf, _ in leaves(key, seen) if isinstance(seen, TensorDictBase) else [(key, seen)]:
            unknown = step.inputs.stand_ins.get(leaf)
            steps = with_finite_end(step, steps if unknown is None else _within(steps, ~unknown), leaf)
    return steps


def leading_dims(step: Transitions, steps: Reducer, key: Key, x: Tensor) -> int:
    """Return how many leading dimensions of an entry are steps and agents. The rest are its features."""
    ndim = step.ndim + step.layout.declared_dims(key)
    if steps.mask is not None and step.layout.for_agents(steps.mask, step.masks.group, key, x):
        return max(ndim, steps.mask.ndim)
    return ndim
