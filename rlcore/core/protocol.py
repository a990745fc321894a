"""What the layers below ``LossModule`` may ask of a loss. ``LossModule`` documents each member."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar, cast

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import CoefficientSet
from rlcore.core.key_lists import KeyLists, Returned
from rlcore.core.network_set import NetworkSet
from rlcore.core.placement import Placement
from rlcore.core.reader import BatchReader

T = TypeVar("T")
Learns: TypeAlias = Literal["state", "action"]  # V(s), or Q(s, a)


class Estimator(Protocol):
    """A value estimator."""

    batch_reader: BatchReader

    @property
    def learns(self) -> Learns | None: ...


class Loss(Protocol):
    """A loss."""

    batch_reader: BatchReader
    network_set: NetworkSet
    tensor_placement: Placement
    key_lists: KeyLists
    coefficient_set: CoefficientSet

    @property
    def learns(self) -> Learns: ...

    @property
    def value_role(self) -> str: ...

    @property
    def value_estimator(self) -> Estimator | None: ...

    def __call__(self, batch: TensorDictBase, /) -> TensorDictBase | tuple[TensorDictBase, TensorDictBase]: ...

    def total(self, out: Returned, /) -> Tensor: ...

    def read_batch(self, batch: TensorDictBase, /) -> Transitions: ...

    def run_in_loss_modes(self, work: Callable[[], T], /) -> T: ...

    def return_all_terms(self) -> None: ...

    def sync_networks(self) -> None: ...

    def network_modules(self) -> Sequence[TensorDictModuleBase]: ...

    def critic_for_estimator(self) -> nn.Module | None: ...

    def list_actions(self) -> list[Key]: ...

    def visit_losses(self, visit: Visit, batch: TensorDictBase, /) -> TensorDictBase | None: ...


# Gets the name of a loss, the loss and its batch, and returns the data that the loss hands on.
Visit: TypeAlias = Callable[[str, Loss, TensorDictBase], TensorDictBase | None]


def as_module(loss: Loss) -> nn.Module:
    """Every loss is a module, which a protocol cannot say."""
    return cast(nn.Module, loss)
