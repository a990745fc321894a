"""Makes sure that a transition of several steps has the flags and the reward that a loss reads."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import Entries
from rlcore.batch.errors import show
from rlcore.batch.inputs import over
from rlcore.batch.keys import FLAGS, join, parts
from rlcore.batch.timeline import equal
from rlcore.functional.host import refuse_if
from rlcore.functional.shapes import InputError

STEPS = "steps_to_next_obs"
NOT_SPANNED = "not_spanned"  # Under it, ``n_step`` lists the entries of "next" that are those of the last step alone.
_UNMOVED = (
    "torchrl's MultiStep left each transition the flags of its first step, and this batch lacks the steps that have "
    "the right ones. Make the transitions with loss.n_step(batch, n), or rlcore.n_step."
)


def with_moved_flags(batch: TensorDictBase) -> TensorDictBase:
    """Give the transitions of torchrl's ``MultiStep``, which leaves "nonterminal", the flags of their last steps."""
    spans = batch.get(STEPS, None) if batch.get("nonterminal", None) is not None else None
    if spans is None or not batch.ndim:
        return batch
    dim, spans = batch.ndim - 1, spans.reshape(batch.shape).long()
    wanted = torch.arange(batch.shape[-1], device=spans.device) + spans - 1
    last, beyond = (x.clamp(0, batch.shape[-1] - 1) for x in (wanted, wanted + 1))

    def at(x: Tensor, places: Tensor) -> Tensor:
        return x.gather(dim, over(places, x).expand(x.shape))

    # The last step's own transition ends where this one does, or the step after it begins there.
    ends_alike, leads_on = at(spans, last) == 1, wanted + 1 == beyond
    for key, ahead in batch["next"].items(True, True):
        now = batch.get(key, None)
        if (
            isinstance(now, Tensor)
            and now.is_floating_point()
            and now.shape == ahead.shape
            and "reward" not in parts(key)[-1]
        ):
            ends_alike = ends_alike & equal(ahead, at(ahead, last), batch.ndim)
            leads_on = leads_on & (equal(ahead, at(now, beyond), batch.ndim) | ("state" in parts(key)[-1]))
    refuse_if(((spans > 1) & ~((wanted == last) & (ends_alike | leads_on))).any(), _UNMOVED)
    moved = batch.copy()
    for name in [name for name in FLAGS if batch.get(("next", name), None) is not None]:
        moved.set(("next", name), at(batch["next", name], last))
    return moved


def check_spanned(entries: Entries) -> None:
    """Refuse a batch from ``n_step`` in which the reward or a flag that is read covers only one step."""
    for role in ("reward", *FLAGS) if entries.lookup(NOT_SPANNED) is not None else ():
        found = entries.peek(role, ahead=True)
        if found is not None and entries.lookup(join(NOT_SPANNED, found[0])) is not None:
            raise InputError(
                f"the transitions span several steps, and {show(join('next', found[0]))} is that of the last alone. "
                "Make them with loss.n_step(batch, n), which takes the loss's own keys and gamma."
            )
