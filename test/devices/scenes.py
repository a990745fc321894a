"""Losses whose networks are on a device while the loss itself was never moved, and batches for them."""

import torch
from cases import CentralQ
from devices.pretend import never_waiting, put
from flows import StandIn
from row import cast
from support import gradients, outputs

from rlcore import objectives
from rlcore.core.network_set import target_networks


def build(case, device, group=None, dtype=torch.float32, modules=None, **options):
    group = group or case.group
    modules = [
        (module.double() if dtype is torch.float64 else module).to(device) for module in modules or case.modules(group)
    ]
    loss = getattr(objectives, case.name)(*modules, **{**case.options, **case.own_options, **options})
    if group is not None:
        loss.set_group(group)
    if target_networks(loss):
        objectives.SoftUpdate(loss, tau=0.1)
    return loss


def data(case, device, group=None, dtype=torch.float32, size=(8,)):
    return put(cast(case.batch(size, group), dtype), device)


def update(loss, batch):
    """Return the outputs, the gradients and what the loss wrote into the batch."""
    torch.manual_seed(1)
    batch = batch.clone()
    out = outputs(loss(batch))
    return out, gradients(loss, loss.total(out)), batch


def steady(loss, batch):
    """The same, of a call that must not wait for the device."""
    if any(isinstance(part, CentralQ | StandIn) for part in loss.modules()):  # A module of the user's is probed once.
        update(loss, batch)
    with never_waiting():
        return update(loss, batch)
