"""TorchRL's layout for the unreduced output of SAC and its kin."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase

from rlcore.batch.errors import check_choice
from rlcore.objectives.common import Outputs
from rlcore.objectives.parts.bellman import OffPolicyLoss

_SUMMARIES = ("alpha", "entropy")


class SummarisingLoss(OffPolicyLoss):
    """With ``reduction="none"`` the output has the batch's size, and so no room for ``alpha`` and ``entropy``.

    ``scalar_output_mode`` leaves them out ("exclude", the default) or keeps them as non-tensor data.
    """

    _output_has_batch_size = True

    def __init__(self, scalar_output_mode: str | None, *options: Any) -> None:
        super().__init__(*options)
        check_choice("scalar_output_mode", scalar_output_mode, (None, "exclude", "non_tensor"))
        self.scalar_output_mode = scalar_output_mode

    def _pack(self, outputs: Outputs, batch: TensorDictBase) -> TensorDict:
        if self.reduction != "none":
            return super()._pack(outputs, batch)
        steps = {name: value for name, value in outputs.items() if name not in _SUMMARIES}
        packed = TensorDict(steps, batch_size=batch.batch_size if self._output_has_batch_size else [])
        for name in _SUMMARIES:
            if name in outputs and self.scalar_output_mode == "non_tensor":
                packed.set_non_tensor(name, outputs[name])
        return packed
