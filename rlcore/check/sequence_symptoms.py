"""The faults that ``loss.check`` looks for in how a batch's steps and turns fit together."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from rlcore.batch.entries import Read
from rlcore.batch.errors import show
from rlcore.batch.keys import join, parts
from rlcore.batch.timeline import equal
from rlcore.batch.transitions import Transitions
from rlcore.check.findings import Finding
from rlcore.check.symptoms import follows_time
from rlcore.core.protocol import Loss
from rlcore.functional.shapes import all_to, any_to


def _bootstraps(reads: list[Read]) -> bool:
    return any(role == "terminated" for role, _, _, _ in reads)


def unmoved_flags(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    spans = step.timeline.spans
    if spans is None or not _bootstraps(reads):
        return
    ended, dim = all_to(step.terminated, step.ndim), step.time_dim
    last = (step.timeline.positions(spans) + spans - 1).clamp_max(spans.shape[dim] - 1)
    stale = step.inputs.bootstraps((spans > 1) & (ended & (spans == 1)).gather(dim, last))
    for key in step.entries.declared.inputs():
        ahead = step.entries.dense(key, ahead=True)
        if isinstance(ahead, Tensor):
            rows = ahead.reshape(*step.batch_size, -1)
            stale = stale & equal(rows, rows.gather(dim, last.unsqueeze(-1).expand(rows.shape)), step.ndim)
    # A sample from a buffer has lost its order, but still has the entries that torchrl's MultiStep leaves.
    by_torchrl = step.lookup("nonterminal") is not None and not (step.flags.ends & (spans > 1)).any()
    if stale.any() or (by_torchrl and (spans > 1).any()):
        yield Finding(
            "unmoved_flags",
            join("next", step.flow_keys.candidates("terminated")[0]),
            "The transitions span several steps and their flags are still those of the first, as torchrl's MultiStep "
            "leaves them. So the steps before an episode's end bootstrap from its terminal state.",
            "Make the transitions with rlcore.n_step(batch, n, gamma).",
        )


def overlapping_steps(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    timeline = step.timeline
    chained = timeline.chained(step.entries.declared.inputs())
    if timeline.spans is None or chained is None or not follows_time(reads):
        return
    spanning = timeline.continues & (timeline.spans > 1)
    if 2 * (spanning & ~chained).sum() > spanning.sum():
        yield Finding(
            "overlapping_steps",
            "steps_to_next_obs",
            "The transitions span several steps and overlap, so a multi-step estimate counts rewards more than once.",
            "Use the TD(0) estimator on n-step transitions, or a multi-step estimator on single steps.",
        )


def unflagged_cuts(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    timeline = step.timeline
    if not follows_time(reads):
        return
    inside = timeline.pairs & ~any_to(step.done, step.ndim) & ~timeline.ends
    keys = step.entries.declared.inputs()
    chained = None if timeline.spans is not None else timeline.chained(keys)
    for now, ahead in [(step.entries.dense(key), step.entries.dense(key, ahead=True)) for key in keys]:
        if chained is not None and isinstance(now, Tensor) and isinstance(ahead, Tensor):  # A NaN is another fault.
            chained = chained | any_to(timeline.following(now).isnan(), step.ndim) | any_to(ahead.isnan(), step.ndim)
    broken = inside & (timeline.jumps if chained is None else timeline.jumps | ~chained)
    if timeline.id_changes is not None:  # A change of id is a cut, unless the user asked to cross it.
        broken = broken & ~any_to(timeline.id_changes, step.ndim)
    # Where most neighbours do not fit, the batch is shuffled, or its next observations are of another kind.
    if 0 < 2 * broken.sum() <= inside.sum():
        yield Finding(
            "unflagged_cut",
            join("next", "done"),
            f"At {int(broken.sum())} place(s), first at {broken.nonzero()[0].tolist()}, a step does not lead to the "
            "following one and no flag says so. Returns run across them.",
            "Sample slices with TensorDictReplayBuffer, which flags their ends, or reshape them to [slices, steps].",
        )


def stand_ins(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    ahead = [key for role, key, _, _ in reads if key and role == "next input"]
    ahead += [join(parts(key)[1:]) for role, key, _, _ in reads if key and role == "input" and parts(key)[0] == "next"]
    if not ahead:
        return
    for key in ahead:
        step.input(key, ahead=True)
    unknown = dict(step.inputs.stand_ins)
    if step.masks.next_mask_is_unknown is not None and step.keys.team_value:
        unknown[join(step.masks.group, "mask")] = step.masks.next_mask_is_unknown
    for key, steps in unknown.items():
        count = int(step.inputs.bootstraps(steps).sum())
        if count:
            yield Finding(
                "stand_in",
                join("next", key),
                f"{show(join('next', key))} is unknown at {count} of {steps.numel()} steps that need it, so the "
                "step's own stands in. That approximates the bootstrap.",
                "Store it if those steps are many: collect without compact_obs, or sample longer slices.",
            )
            return


IN_THE_DATA = (unmoved_flags, overlapping_steps, unflagged_cuts, stand_ins)
