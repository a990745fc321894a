"""Target updaters, estimator names and small helpers, under the module name that TorchRL gives them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, WrapModule
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.core.kl_schedule import KLAdaptiveLR
from rlcore.core.updaters import HardUpdate, SoftUpdate, TargetNetUpdater
from rlcore.functional.value import distance_loss
from rlcore.networks.weights.slots import swapped_while_tracing
from rlcore.objectives.value import TD0Estimator
from rlcore.objectives.value.dispatch import build_value_estimator, dispatch_value_estimator
from rlcore.objectives.value.registry import (
    ValueEstimators,
    default_value_kwargs,
    get_value_estimator_entry,
    register_value_estimator,
)

__all__ = [
    "HardUpdate",
    "KLAdaptiveLR",
    "SoftUpdate",
    "TargetNetUpdater",
    "ValueEstimators",
    "build_value_estimator",
    "default_value_kwargs",
    "dispatch_value_estimator",
    "distance_loss",
    "get_value_estimator_entry",
    "group_optimizers",
    "hold_out_net",
    "hold_out_params",
    "next_state_value",
    "register_value_estimator",
]


def group_optimizers(*optimizers: torch.optim.Optimizer | None) -> torch.optim.Optimizer:
    """Join optimisers of one type into one, with their settings and state. ``None`` is skipped.

    A parameter that several of them have, as in a shared encoder, keeps the settings of the first.

    >>> first, second = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr) for lr in (0.1, 0.2))
    >>> [group["lr"] for group in group_optimizers(first, second).param_groups]
    [0.1, 0.2]
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    kinds = {type(optimizer) for optimizer in given}
    if len(kinds) != 1:
        names = sorted(kind.__name__ for kind in kinds)
        raise ValueError(f"group_optimizers: the types are {names}. Pass optimisers of exactly one type.")
    seen: set[int] = set()
    groups = []
    for group in [group for optimizer in given for group in optimizer.param_groups]:
        own = {id(p): index for index, p in enumerate(group["params"]) if id(p) not in seen}
        seen.update(own)
        lists: dict[str, list[object]] = {
            name: [group[name][index] for index in own.values()] for name in ("params", "param_names") if name in group
        }
        groups.append(group if len(own) == len(group["params"]) else {**group, **lists})
    joined = kinds.pop()(groups)  # type: ignore[call-arg]
    for optimizer in reversed(given):
        joined.state.update(optimizer.state)
    return joined


@contextlib.contextmanager
def _frozen(network: nn.Module) -> Iterator[None]:
    learning = [x for x in network.parameters() if x.requires_grad]
    try:
        for x in learning:
            x.requires_grad = False
        yield
    finally:
        for x in learning:
            x.requires_grad = True


class hold_out_net(contextlib.ContextDecorator):
    """Within the block no gradient reaches the network's parameters, while its inputs still get one.

    Afterwards each parameter's ``requires_grad`` is what it was, so a frozen one stays frozen.

    >>> critic, action = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    >>> with hold_out_net(critic):
    ...     value = critic(action)
    >>> value.backward()
    >>> critic.weight.grad is None, action.grad is None
    (True, False)

    Args:
        network: any module.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        # Compiled code cannot change `requires_grad`.
        block = (
            swapped_while_tracing(self.network, None, Tensor.detach)
            if torch.compiler.is_compiling()
            else _frozen(self.network)
        )
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().__exit__(None, None, None)


class hold_out_params(contextlib.ContextDecorator):
    """Give the block detached views of the parameters: a TensorDict of a TensorDict, and else a tuple.

    >>> with hold_out_params(torch.nn.Linear(2, 1).parameters()) as (weight, bias):
    ...     weight.requires_grad
    False

    Args:
        params: the parameters, which do not change.
    """

    def __init__(self, params: TensorDictBase | Iterable[Tensor]) -> None:
        self.params = params.detach() if isinstance(params, TensorDictBase) else tuple([x.detach() for x in params])

    def __enter__(self) -> TensorDictBase | tuple[Tensor, ...]:
        return self.params

    def __exit__(self, *_: object) -> None:
        pass


@torch.no_grad()
def next_state_value(
    tensordict: TensorDictBase,
    operator: TensorDictModuleBase | None = None,
    next_val_key: Key = "state_action_value",
    gamma: float = 0.99,
    pred_next_val: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """Return the one-step target ``r + gamma^n V(s')``, with no gradient and no last dimension of size 1.

    Reads reward and flags under "next", and ``steps_to_next_obs`` as ``n``. A time limit bootstraps. A policy in the
    operator explores as the caller's mode says.

    >>> from rlcore import toy
    >>> next_state_value(toy.batch(), toy.state_critic(), "state_value").shape
    torch.Size([8])

    Args:
        tensordict: the batch, which does not change.
        operator: the module that values the next state.
        next_val_key: where it writes that value.
        gamma: the discount.
        pred_next_val: the next values, in place of an operator.
        kwargs: passed to the operator.
    """
    if pred_next_val is None and operator is None:
        raise TypeError("next_state_value: there is no next value. Pass operator or pred_next_val.")
    if pred_next_val is None and operator is not None and kwargs:
        operator = WrapModule(
            functools.partial(operator, **kwargs), in_keys=operator.in_keys, out_keys=operator.out_keys
        )
    estimator = TD0Estimator(gamma=gamma, value_network=operator if pred_next_val is None else None)
    estimator.set_keys(value=next_val_key)
    estimator.deterministic_sampling_mode = cast(InteractionType, interaction_type())  # None leaves it to the policy.
    target = estimator.value_estimate(tensordict, next_value=pred_next_val)
    return target.squeeze(-1) if target.ndim > tensordict.ndim else target
