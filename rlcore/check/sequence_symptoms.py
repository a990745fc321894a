"""The faults that ``loss.check`` looks for in how a batch's steps and turns fit together."""

from __future__ import annotations

from collections.abc import Iterator

from rlcore.batch.entries import Read
from rlcore.batch.errors import show
from rlcore.batch.keys import join, parts
from rlcore.batch.transitions import Transitions
from rlcore.check.findings import Finding
from rlcore.core.protocol import Loss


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


IN_THE_DATA = (stand_ins,)
