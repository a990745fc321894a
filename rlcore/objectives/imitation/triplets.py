"""Reads the batches of torchrl's ``SubgoalTriplet``: four records of one episode for each sampled step."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.episodes import PADDING_MASK, check_rectangular
from rlcore.batch.errors import show
from rlcore.batch.keys import Key, each, join
from rlcore.batch.transitions import Transitions
from rlcore.functional.host import refuse_if
from rlcore.functional.shapes import InputError, any_to, as_flag, per_step

ANCHOR, SUBGOAL, GOAL, POLICY_GOAL = range(4)
VALIDITY_MASK = "validity_mask"
_LAYOUT = "Sample with SubgoalTriplet, and keep each anchor, subgoal, goal and policy goal together and in that order."


def in_fours(batch: TensorDictBase, mask_key: Key | None, group: Key | None) -> TensorDictBase:
    """Return a shallow copy of size ``[..., 4]``, whose masks say the same of all four records.

    The mask ``mask_key`` is about the anchor. Padding and an agent's absence spoil the four wherever they are.
    """
    check_rectangular(batch)
    size = batch.batch_size
    if not size or (size[0] % 4 if len(size) == 1 else size[-1] != 4):
        raise InputError(f"the batch has size {list(size)}, and not [..., 4] or [4 * anchors]. {_LAYOUT}")
    records: TensorDictBase = batch.reshape(size[0] // 4, 4) if len(size) == 1 else batch.copy()
    dim = records.ndim - 1
    if mask_key is not None and (named := records.get(mask_key, None)) is not None:
        records.set(mask_key, as_flag(named).narrow(dim, ANCHOR, 1).expand(named.shape))
    for key in [PADDING_MASK, *([] if group is None else [join(group, "mask")])]:
        stored = batch.get(key, None)
        if stored is not None:
            stored = as_flag(stored).reshape(*records.batch_size, *stored.shape[len(size) :])
            records.set(key, stored.all(dim, keepdim=True).expand(stored.shape))
    if mask_key == VALIDITY_MASK:  # As the default it may be absent, and does not replace the collector's mask.
        device = next((x.device for x in records.values(True, True) if isinstance(x, Tensor)), None)
        real = torch.ones(records.batch_size, dtype=torch.bool, device=device)
        for key in (VALIDITY_MASK, PADDING_MASK):
            stored = records.get(key, None)
            real = real if stored is None else real & any_to(stored, records.ndim)
        records.set(VALIDITY_MASK, real)
    return records


def towards(records: Transitions, start: int, end: int, role: str) -> TensorDictBase:
    """Return one of the records, with the entry ``role`` of another as its goal."""
    key, _ = records.find(role)
    first, ids = records.batch[..., start].copy(), records.key("traj_ids")
    first.set(records.key("goal"), records.batch.select(key)[..., end].get(key))
    # Neighbours were sampled apart, so a network that remembers must not take one for the other's past.
    for one in each(ids):
        size = first.batch_size
        first.set(one, torch.arange(size.numel(), device=records.entries.device).view(size))
    return first


def horizons(records: Transitions) -> tuple[Tensor, Tensor]:
    """Return the number of steps from anchor to subgoal, and from there to the goal."""
    key, stored = records.find("step_offset")
    offsets = per_step(stored, records.ndim)
    if offsets.shape != records.batch_size:
        raise InputError(f"{show(key)} has shape {list(stored.shape)}. Store one number for each record.")
    anchor, subgoal, goal, _ = records.keep(offsets).unbind(-1)
    refuse_if(
        ((anchor != 0) | (subgoal < 0) | (goal < subgoal)).any(),
        f"{show(key)} does not rise from 0 at the anchor over the subgoal to the goal. {_LAYOUT}",
    )
    return subgoal, goal - subgoal
