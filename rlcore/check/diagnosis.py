"""``loss.check``: runs the loss on a batch without leaving a trace, and reports what it read and what looks wrong."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from rlcore.batch.entries import Read
from rlcore.batch.errors import show
from rlcore.check import sequence_symptoms, symptoms
from rlcore.check.symptoms import Finding
from rlcore.core.network_set import NetworkOwner
from rlcore.functional.host import waiting_for_devices
from rlcore.networks.direct.slots import is_unbuilt, standing_in, untraced

_SYMPTOMS = (*symptoms.IN_THE_DATA, *sequence_symptoms.IN_THE_DATA)
_REFUSALS = (KeyError, ValueError, TypeError, RuntimeError, IndexError)


@contextlib.contextmanager
def _without_a_trace(loss: Any) -> Iterator[Any]:
    """Yield the loss, and take back what calling it changes. Not every network could be copied instead."""
    loss = copy.deepcopy(loss) if is_unbuilt(loss) else loss
    loss._keep_up()
    own = [p for owner in loss.modules() if isinstance(owner, NetworkOwner) for p in owner.parameters(recurse=False)]
    before = [p.detach().clone() for p in own]
    kind = getattr(torch.accelerator.current_accelerator(), "type", None)
    devices = sorted({p.device.index or 0 for p in loss.parameters() if p.device.type == kind})
    same_noise = torch.random.fork_rng(devices, device_type=str(kind) if devices else "cpu")
    try:
        with same_noise, untraced(loss), standing_in(loss, None, buffer=torch.clone):
            yield loss
    finally:
        for parameter, value in zip(own, before, strict=True):
            parameter.data.copy_(value)


def diagnose(loss: Any, batch: TensorDictBase, verbose: bool) -> list[Finding]:
    """Return the findings, and print them under a table of the entries read if ``verbose``."""
    with _without_a_trace(loss) as twin, torch.enable_grad(), waiting_for_devices():
        twin._distributed = False  # One rank may check alone.
        findings: list[Finding] = []
        totals = []
        for name, part in _leaves(twin, ""):
            reads: list[Read] = []
            found = list(_without_updater(part))
            # On a device an index out of range is an assertion, which nothing can catch.
            fatal = part._place[0].type != "cpu" and _inspect(part, batch, reads, [symptoms.illegal_actions])
            try:
                totals += [] if fatal else [_run(part, batch, reads)]
            except _REFUSALS as error:
                kind = "shuffled" if "is shuffled" in str(error) else "error"
                found.append(Finding(kind, None, str(error), "Training would stop with this error."))
            explained = _inspect(part, batch, reads, _SYMPTOMS)
            found = explained + [one for one in found if one.kind not in {other.kind for other in explained}]
            findings += found
            if verbose:
                print(f"{name}{type(part).__name__} reads:\n{_table(reads)}")
        if totals and not any(
            finding.kind in ("error", "shuffled", "non_finite", "all_masked") for finding in findings
        ):
            findings += symptoms.without_gradient(twin, torch.stack(totals).sum())
    findings = list(dict.fromkeys(findings))
    if verbose:
        print("\n".join(map(str, findings)) or "No findings.")
    return findings


def _leaves(loss: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(loss, "_parts"):
        yield prefix, loss
        return
    for name, part in loss._parts().items():
        yield from _leaves(part, f"{prefix}{name}: ")


def _without_updater(loss: Any) -> Iterator[Finding]:
    loss._needs_updater = False  # The finding stands in for the warning.
    if loss._updater is None and loss._target_networks():
        yield Finding(
            "no_updater",
            None,
            f"{type(loss).__name__} has target networks and no updater, so its targets never move.",
            "Create SoftUpdate(loss, tau=...) or HardUpdate(loss) and step it, or train with rlcore.Learner.",
        )


def _run(loss: Any, batch: TensorDictBase, reads: list[Read]) -> torch.Tensor:
    loss.reset_out_keys()
    loss._log = reads
    try:
        total: torch.Tensor = loss.total(loss(batch.copy() if isinstance(batch, TensorDictBase) else batch))
    finally:
        loss._log = None
    return total


def _inspect(loss: Any, batch: TensorDictBase, reads: list[Read], looks: Sequence[Any]) -> list[Finding]:
    findings: list[Finding] = []
    for symptom in looks:
        try:
            with torch.no_grad():
                findings += loss._evaluate(lambda look=symptom: list(look(loss, loss._read(batch), reads)))
        except _REFUSALS:
            continue  # The batch lacks what this symptom is about, or the run has reported why it cannot be read.
    return findings


def _table(reads: list[Read]) -> str:
    rows = {("role", "key", "shape", "dtype", "fallback"): None}
    named = {key for role, key, _, _ in reads if role != "input"}
    for role, key, value, fallback in reads:
        if value is None:
            rows[role, "-", "-", "-", fallback] = None
        elif role != "input" or key not in named:
            dtype = str(getattr(value, "dtype", "-")).removeprefix("torch.")
            rows[role, show(key), str(list(getattr(value, "shape", ()))), dtype, fallback] = None
    widths = [max(len(row[column]) for row in rows) for column in range(5)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
