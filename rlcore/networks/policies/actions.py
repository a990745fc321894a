"""Discrete action spaces: the value of a stored action, and the best action."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torchrl import data as specs
from torchrl.modules import QValueModule

from rlcore.batch.errors import nearest
from rlcore.batch.keys import parts
from rlcore.batch.transitions import Transitions
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, action_index


class Spec(Protocol):
    """A torchrl ``TensorSpec``. That class has no type information, and would let anything pass."""

    def is_in(self, value: Any, /) -> object: ...


SpaceName: TypeAlias = Literal[
    "categorical", "one_hot", "one-hot", "mult_one_hot", "mult-one-hot", "multi_one_hot", "multi-one-hot", "binary"
]
SpaceChoice: TypeAlias = SpaceName | Spec | None
_NAMES = {
    "one_hot": "one_hot",
    "mult_one_hot": "mult_one_hot",
    "multi_one_hot": "mult_one_hot",
    "binary": "binary",
    "categorical": "categorical",
}
_SPECS = {
    specs.OneHot: "one_hot",
    specs.MultiOneHot: "mult_one_hot",
    specs.Binary: "binary",
    specs.Categorical: "categorical",
}


def action_leaf(spec: Any) -> Any:
    """Return the spec named "action" in a composite spec, or ``None``; any other spec as it is."""
    if not isinstance(spec, specs.Composite):
        return spec
    return next((leaf for key, leaf in spec.items(True, True) if parts(key)[-1] == "action"), None)


class ActionSpace:
    """A discrete action space, from a name, a spec, or the network's ``QValueModule``.

    Attributes:
        name: "categorical", "one_hot", "mult_one_hot" or "binary".
        sizes: of a multi-one-hot space, how many choices each part has.
    """

    def __init__(self, space: SpaceChoice, network: nn.Module) -> None:
        heads = [module for module in network.modules() if isinstance(module, QValueModule)]
        space = action_leaf(space)
        spec = space if isinstance(space, specs.TensorSpec) else action_leaf(getattr(network, "spec", None))
        if space is None:  # The default reads one-hot actions and indices alike.
            space = heads[-1].action_space if heads else spec if type(spec) in _SPECS else "one_hot"
        name = _NAMES.get(space.replace("-", "_")) if isinstance(space, str) else _SPECS.get(type(space))
        if name is None:
            given = space if isinstance(space, str) else type(space).__name__
            raise InputError(f"action_space is {given!r}. {nearest(given, _NAMES)}")
        self.name = name
        sizes = heads[-1].var_nums if heads and heads[-1].var_nums is not None else getattr(spec, "nvec", None)
        self.sizes = [int(size) for size in sizes] if name == "mult_one_hot" and sizes is not None else []
        if name == "mult_one_hot" and not self.sizes:
            raise InputError("a multi-one-hot space needs its sizes. Pass the MultiOneHot spec as action_space.")

    def branches(self, x: Tensor) -> Sequence[Tensor]:
        """Split a multi-one-hot action, or a number for each of its choices, into its parts. Any other has one."""
        if self.sizes and x.shape[-1] != sum(self.sizes):
            raise InputError(
                f"an action or its values have shape {list(x.shape)}, and the multi-one-hot space has the sizes "
                f"{self.sizes}. Store a 0 or a 1 for each choice."
            )
        return torch.split(x, self.sizes, -1) if self.sizes else [x]

    def chosen(self, values: Tensor, step: Transitions, steps: Reducer, members: bool = False) -> Tensor:
        """Return the value of the stored action on ``steps``, and zero elsewhere.

        ``members`` says that the first dimension is an ensemble's.
        """
        step.masks.check_agents(values.ndim - members - 1)
        action = step.action_at(step.key("action"), steps)
        chosen = self._pick(values, action, None if steps is step else step.mask, members)
        return steps.keep_each(chosen) if members else steps.keep(chosen)

    def _pick(self, values: Tensor, action: Tensor, counted: Tensor | None, members: bool) -> Tensor:
        shape = values.shape[1:] if members else values.shape
        if self.name in ("categorical", "one_hot"):
            index = action_index(action, shape, self.name == "one_hot", counted)
            return values.gather(-1, index.expand(len(values), *index.shape) if members else index).squeeze(-1)
        if action.shape != shape:
            raise InputError(
                f"the action has shape {list(action.shape)}. In a {self.name} space it must have the shape of "
                f"the action values, {list(shape)}: store a 0 or a 1 for each."
            )
        return values.masked_fill(action == 0, 0).sum(-1)

    def best(self, values: Tensor, ranking: Tensor | None = None) -> Tensor:
        """Return the value of the action that ``ranking`` prefers, by default the best. Ties count once."""
        if self.name == "binary":
            return values.masked_fill((values if ranking is None else ranking) <= 0, 0).sum(-1)
        if self.name == "mult_one_hot":
            pairs = zip(
                *[x.split(self.sizes, -1) for x in (values, values if ranking is None else ranking)],
                strict=True,
            )
            return torch.cat([part.gather(-1, rank.argmax(-1, keepdim=True)) for part, rank in pairs], -1).sum(-1)
        return values.amax(-1) if ranking is None else values.gather(-1, ranking.argmax(-1, keepdim=True)).squeeze(-1)

    def soft_best(self, values: Tensor) -> Tensor:
        """Return the log-sum-exp of the values of all actions."""
        if self.name == "binary":
            return torch.logaddexp(values, torch.zeros_like(values)).sum(-1)
        segments = values.split(self.sizes or values.shape[-1], -1)
        return torch.stack([part.logsumexp(-1) for part in segments]).sum(0)
