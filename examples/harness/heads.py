"""An action space with several parts, as a head for each: MultiDiscrete, MultiBinary, Tuple and Dict, also nested."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import NestedKey
from tensordict.nn import CompositeDistribution, TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, TensorSpec
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal

from harness.options import UsageError

Head = spaces.Discrete | spaces.Box


def _leaves(space: Space, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Head]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, name))
    elif isinstance(space, spaces.MultiDiscrete):
        for index, (size, start) in enumerate(zip(space.nvec.flat, space.start.flat, strict=True)):
            yield (*path, index), spaces.Discrete(int(size), start=int(start))
    elif isinstance(space, spaces.MultiBinary):
        yield from (((*path, index), spaces.Discrete(2)) for index in range(int(np.prod(space.shape))))
    elif isinstance(space, spaces.Discrete) or (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        yield path, space
    else:
        raise UsageError(
            f"The actions are {space}. Valid: Discrete, MultiDiscrete, MultiBinary, a Box of floats, and a Tuple or a "
            "Dict of those."
        )


def heads_of(space: Space) -> dict[str, Head]:
    """Return each choice and each vector in an action, by a name such as "arm_0". A plain action's name is empty."""
    heads: dict[str, Head] = {}
    for path, head in _leaves(space, ()):
        name = re.sub(r"\W", "_", "_".join(map(str, path)))
        while name in heads:
            name += "_"
        heads[name] = head
    return heads


def width(head: Head) -> int:
    """Return how many numbers a head's action has."""
    return 1 if isinstance(head, spaces.Discrete) else head.low.size


def assembled(space: Space, numbers: Iterator[float]) -> object:
    """Return the task's action, from its heads' numbers in order. Indices count from 0, and vectors are clipped."""
    if isinstance(space, spaces.Discrete):
        return int(space.start) + int(next(numbers))
    if isinstance(space, spaces.Dict):
        return {name: assembled(part, numbers) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assembled(part, numbers) for part in space)
    array = np.fromiter(numbers, space.dtype, int(np.prod(space.shape))).reshape(space.shape)
    return array.clip(space.low, space.high) if isinstance(space, spaces.Box) else array + getattr(space, "start", 0)


def spec_of(heads: Mapping[str, Head], shape: Sequence[int]) -> TensorSpec:
    """Return the spec of the heads' actions, in a batch of this shape."""
    specs = {}
    for name, head in heads.items():
        if isinstance(head, spaces.Discrete):
            specs[name] = Categorical(int(head.n), shape)
        else:
            low, high = (torch.tensor(x).float().flatten() for x in (head.low, head.high))
            specs[name] = Bounded(low, high, low.shape).expand(*shape, len(low))
    return specs[""] if "" in specs else Composite(specs, shape=shape)


def first_actions(heads: Mapping[str, Head], key: tuple[str, ...]) -> dict[NestedKey, Tensor]:
    """Return where those of the task's indices start that do not start at 0."""
    starts = {name: head.start for name, head in heads.items() if isinstance(head, spaces.Discrete) and head.start}
    return {(*key, name) if name else key: torch.tensor(start) for name, start in starts.items()}


def as_numbers(action: Tensor | Mapping[str, Tensor], names: Sequence[str], shape: Sequence[int]) -> np.ndarray:
    """Join the heads' actions, whose batch has this shape, along one more dimension."""
    parts = [action] if isinstance(action, Tensor) else [action[name] for name in names]
    return np.concatenate([x.numpy(force=True).reshape(*shape, -1) for x in parts], -1, dtype=np.float64)


class _Parameters(nn.Module):
    """Splits a network's output into each head's logits, or means and deviations."""

    def __init__(self, network: nn.Module, spec: Composite) -> None:
        super().__init__()
        self.network = network
        self.is_discrete = [isinstance(head, Categorical) for head in spec.values()]
        self.sizes = [_outputs(head) for head in spec.values()]

    def forward(self, observation: Tensor, legal: Tensor | None = None) -> tuple[Tensor, ...]:
        results, seen = [], 0
        for x, is_discrete in zip(self.network(observation).split(self.sizes, -1), self.is_discrete, strict=True):
            if is_discrete:
                results.append(x if legal is None else x.masked_fill(~legal.narrow(-1, seen, x.shape[-1]), -torch.inf))
                seen += x.shape[-1]
            else:
                loc, spread = x.chunk(2, -1)
                results += [loc, nn.functional.softplus(spread) + 1e-4]
        return tuple(results)


def _outputs(head: TensorSpec) -> int:
    return head.n if isinstance(head, Categorical) else 2 * head.shape[-1]


def outputs(spec: Composite) -> int:
    """Return how many numbers the network of ``actor`` must give."""
    return sum(map(_outputs, spec.values()))


def actor(
    network: nn.Module, spec: Composite, reads: Sequence[NestedKey], group: tuple[str, ...] = ()
) -> ProbabilisticActor:
    """Return a policy that draws each head on its own. It ``reads`` an observation, and perhaps the choices' masks."""
    kinds, options, parameters = {}, {}, []
    for name, head in spec.items():
        if isinstance(head, Categorical):
            kinds[name], names = torch.distributions.Categorical, ["logits"]
        elif (head.space.high - head.space.low).isfinite().all():
            kinds[name], names = TanhNormal, ["loc", "scale"]
            options[name] = {"low": head.space.low, "high": head.space.high}
        else:
            kinds[name], names = IndependentNormal, ["loc", "scale"]
        parameters += [(*group, "params", name, one) for one in names]
    actions = {name: (*group, "action", name) for name in kinds}
    return ProbabilisticActor(
        TensorDictModule(_Parameters(network, spec), list(reads), parameters),
        in_keys={"params": (*group, "params")},
        out_keys=list(actions.values()),
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds, "name_map": actions, "extra_kwargs": options},
        return_log_prob=True,
    )
