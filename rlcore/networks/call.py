"""How one call of a network treats its weights, and the ordinary call of any module under those terms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor, nn

from rlcore.batch.transitions import Frame
from rlcore.networks.direct.slots import caches_weights, intercepting, paired, standing_in
from rlcore.networks.exploration import interaction
from rlcore.networks.sharing import Consumer, Sharing


def has_noisy_weights(module: nn.Module) -> bool:
    """Say whether a layer declares, as ``NoisyLinear`` does, that it has noise to reset."""
    return any(hasattr(type(layer), "reset_noise") for layer in module.modules())


class Call:
    """The terms of one call of a network.

    Attributes:
        direct: whether short cuts may be taken.
        frozen: no gradient reaches the parameters.
        detached: the ids of parameters that no gradient reaches.
        holds: whether either of those applies.
        noisy: whether some layer has noisy weights.
        sharing: the results of shared encoders, or ``None``.
        in_runs: whether the entries are ``[runs, steps, ...]``, with no episode's start after the first step.
    """

    def __init__(
        self,
        direct: bool,
        frozen: bool = False,
        detached: Collection[int] = (),
        noisy: bool = False,
        sharing: Sharing | None = None,
        frame: Frame | None = None,
        splits: dict[Hashable, bool] | None = None,
    ) -> None:
        self.direct, self.frozen, self.detached, self.noisy, self.sharing = direct, frozen, detached, noisy, sharing
        self.holds, self.in_runs = frozen or bool(detached), False
        if sharing is not None:
            self._originals: dict[int, tuple[Tensor, Tensor]] = {}
            self._frame, self._used = frame, []  # type: ignore[var-annotated]
            self._splits = {} if splits is None else splits

    def weight(self, parameter: Tensor) -> Tensor:
        """Return a parameter as this call may use it."""
        return parameter.detach() if self.frozen or id(parameter) in self.detached else parameter

    def shares(self, module: Any) -> bool:
        """Say whether another network of the loss has this module too."""
        return self.sharing is not None and id(module) in self.sharing.modules

    def shared(
        self,
        module: nn.Module,
        store: nn.Module | None,
        inputs: Sequence[Any],
        run: Callable[[Sequence[Any], Call], Any],
        form: Hashable = None,
    ) -> Any:
        """Return what ``run`` gives for a shared module, or what it gave another network in a call of this form."""
        assert self.sharing is not None and self._frame is not None

        def alone(given: Sequence[Any], opened: bool) -> Any:
            call = Call(self.direct, *((False, ()) if opened else (self.frozen, self.detached)), self.noisy)
            call.in_runs = self.in_runs
            return run(given, call)

        consumer = Consumer(
            lambda p: not (self.frozen or id(p) in self.detached), self._frame, self._used, self._splits
        )
        return self.sharing.run(module, store, inputs, alone, consumer, form)

    def ordinary(self, module: Any, store: nn.Module | None, *args: Any, method: str | None = None) -> Any:
        """Call a module, or one of its methods, just as its user would."""
        function = module if method is None else getattr(module, method)
        stands_in = store is not None or self.holds or caches_weights()
        if not (stands_in or self.noisy or self.sharing) or not isinstance(module, nn.Module):
            return function(*args)
        if not (self.noisy or self.sharing):
            with standing_in(module, store, self.weight if self.holds else None):
                return function(*args)
        with contextlib.ExitStack() as stack:
            if self.sharing is not None:
                parts = {id(part): (part, own) for part, own in paired(module, store)[1:] if self.shares(part)}
                for part, own in parts.values():
                    stack.enter_context(intercepting(part, partial(self._intercepted, part, own)))
            if stands_in:
                choose = self.weight if self.sharing is None else self._remembered
                stack.enter_context(standing_in(module, store, choose if self.holds else None))
            if self.noisy and has_noisy_weights(module):  # Their noise is on while they act, and is trained.
                stack.enter_context(interaction(InteractionType.RANDOM))
            return function(*args)

    def _remembered(self, parameter: Tensor) -> Tensor:
        stand_in = self.weight(parameter)
        self._originals[id(stand_in)] = (stand_in, parameter)
        return stand_in

    def _intercepted(
        self, module: Any, store: nn.Module | None, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Share a module that the user's own code calls, while the stand-ins of this call are in it."""
        data = args[0] if len(args) == 1 and not kwargs and isinstance(args[0], TensorDictBase) else None
        if data is not None and not hasattr(module, "in_keys"):
            return call(data)

        def run(inputs: Sequence[Any], terms: Call) -> Any:
            with standing_in(module, None, terms.weight) if terms.holds else contextlib.nullcontext():
                if data is None:
                    return call(*inputs[: len(args)], **dict(zip(kwargs, inputs[len(args) :], strict=True)))
                given = {key: x for key, x in zip(module.in_keys, inputs, strict=True) if x is not None}
                size = next(iter(given.values())).shape[:1] + data.batch_size[1:] if given else data.batch_size
                result = call(
                    data.copy().update(given) if size[: data.ndim] == data.batch_size else _resized(data, given, size)
                )
                return {key: result.get(key) for key in module.out_keys if key != "_"}

        def original(x: Tensor) -> Tensor:
            return self._originals.get(id(x), (x, x))[1]

        inputs = [*args, *kwargs.values()] if data is None else [data.get(key, None) for key in module.in_keys]
        with standing_in(module, None, original) if self.holds or caches_weights() else contextlib.nullcontext():
            outputs = self.shared(module, store, inputs, run, (data is None, *kwargs))
        return outputs if data is None else data.update(outputs)


def _resized(data: TensorDictBase, entries: dict[Any, Any], size: torch.Size) -> TensorDictBase:
    """Return entries that are one part of a concatenated batch, in a TensorDict with that batch's groups."""
    return data.select(*entries)[: size[0]].update(entries)


def frozen(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Within the block, the module's inputs get gradients and its parameters do not."""
    return standing_in(module, None, torch.Tensor.detach)
