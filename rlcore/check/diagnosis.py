"""``loss.check``: runs the loss on a batch without leaving a trace, and reports what it read and what looks wrong."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import Read
from rlcore.batch.errors import show
from rlcore.batch.transitions import Transitions
from rlcore.check import network_symptoms, sequence_symptoms, symptoms
from rlcore.check.findings import Finding
from rlcore.core.network_set import target_networks
from rlcore.core.plain_state import remember_attributes
from rlcore.core.protocol import Loss, as_module
from rlcore.functional.host import waiting_for_devices
from rlcore.internals import BUFFERS
from rlcore.networks.side_effects import same_noise
from rlcore.networks.weights.slots import is_unbuilt, put, slots, tensor_at

Symptom = Callable[[Loss, Transitions, list[Read]], Iterator[Finding]]
_SYMPTOMS = (*symptoms.IN_THE_DATA, *sequence_symptoms.IN_THE_DATA, *network_symptoms.IN_THE_NETWORKS)
_REFUSALS = (KeyError, ValueError, TypeError, RuntimeError, IndexError)


@contextlib.contextmanager
def _without_a_trace(loss: Loss) -> Iterator[Loss]:
    """Yield the loss, and take back what calling it changes. Not every network could be copied instead."""
    loss = copy.deepcopy(loss) if is_unbuilt(as_module(loss)) else loss
    loss.sync_networks()
    module = as_module(loss)
    owners = [owner for owner in module.modules() if hasattr(owner, "batch_reader")]
    held = [vars(owner).get(name) for owner in owners for name in ("batch_reader", "key_lists", "network_set")]
    own = [p for owner in owners for p in owner.parameters(recurse=False)]
    states = [(vars(one), dict(vars(one))) for one in (*module.modules(), *filter(None, held))]
    slots_before = [(slot, tensor_at(slot)) for slot in slots(module) if slot[1] == BUFFERS]
    values = [(x, x.detach().clone()) for x in (*own, *[x for _, x in slots_before])]
    restore_attributes = remember_attributes(module.modules())
    try:
        with same_noise(module.parameters()):
            yield loss
    finally:
        restore_attributes()
        for state, before in states:
            for name in state.keys() - before.keys():
                del state[name]
            state.update(before)
        for slot, tensor in slots_before:
            put(slot, tensor)
        for tensor, value in values:
            tensor.data.copy_(value)


def diagnose(loss: Loss, batch: TensorDictBase, verbose: bool) -> list[Finding]:
    """Return the findings, and print them under a table of the entries read if ``verbose``."""
    with _without_a_trace(loss) as twin, torch.enable_grad(), waiting_for_devices():
        twin.batch_reader.distributed = False  # One rank may check alone.
        findings: list[Finding] = []
        totals: list[Tensor] = []

        def examine(name: str, part: Loss, data: TensorDictBase) -> TensorDictBase | None:
            reads: list[Read] = []
            part.return_all_terms()
            found, handed_on = list(_without_updater(part)), None
            # On a device an index out of range is an assertion, which nothing can catch.
            fatal = part.tensor_placement.device.type != "cpu" and _inspect(
                part, data, reads, [symptoms.illegal_actions]
            )
            try:
                if not fatal:
                    total, handed_on = _run(part, data, reads)
                    totals.append(total)
            except _REFUSALS as error:
                kind = "shuffled" if "is shuffled" in str(error) else "error"
                found.append(Finding(kind, None, str(error), "Training would stop with this error."))
            explained = _inspect(part, data, reads, _SYMPTOMS)
            findings.extend(explained + [one for one in found if one.kind not in {other.kind for other in explained}])
            if verbose:
                print(f"{name}{name and ': '}{type(part).__name__} reads:\n{_table(reads)}")
            return handed_on

        twin.visit_losses(examine, batch)
        if totals and not any(
            finding.kind in ("error", "shuffled", "non_finite", "all_masked") for finding in findings
        ):
            findings += symptoms.without_gradient(twin, torch.stack(totals).sum())
    findings = list(dict.fromkeys(findings))
    if verbose:
        print("\n".join(map(str, findings)) or "No findings.")
    return findings


def _without_updater(loss: Loss) -> Iterator[Finding]:
    loss.network_set.awaits_updater = False  # The finding stands in for the warning.
    # A module that holds its own targets may move them itself.
    if loss.network_set.updater is None and any(network.targets for network in target_networks(as_module(loss))):
        yield Finding(
            "no_updater",
            None,
            f"{type(loss).__name__} has target networks and no updater, so its targets never move.",
            "Create SoftUpdate(loss, tau=...) or HardUpdate(loss) and step it, or train with rlcore.Learner.",
        )


def _run(loss: Loss, batch: TensorDictBase, reads: list[Read]) -> tuple[Tensor, TensorDictBase | None]:
    """Return the loss's total, and the data that it hands on."""
    loss.key_lists.selected = None
    loss.batch_reader.log = reads
    try:
        out = loss(batch.copy() if isinstance(batch, TensorDictBase) else batch)
    finally:
        loss.batch_reader.log = None
    return loss.total(out), out[1] if isinstance(out, tuple) else None


def _inspect(loss: Loss, batch: TensorDictBase, reads: list[Read], looks: Sequence[Symptom]) -> list[Finding]:
    def look_for(symptom: Symptom) -> list[Finding]:
        return list(symptom(loss, loss.read_batch(batch), reads))

    findings: list[Finding] = []
    for symptom in looks:
        try:
            with torch.no_grad():
                findings += loss.run_in_loss_modes(partial(look_for, symptom))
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
