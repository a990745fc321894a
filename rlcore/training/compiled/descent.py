"""Clipping, refusal, Adam and the soft target update, as elementwise maths that a compiler fuses."""

from __future__ import annotations

import gc
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from rlcore.core.terms import Outputs
from rlcore.core.updaters import Pace, SoftUpdate
from rlcore.networks.direct.adam import is_plain_adam, step_hooks
from rlcore.training.gradients import CLIP_EPSILON, clipping_groups, limits_by_name, norm_metrics
from rlcore.training.update import Update

_MOMENTS = ("exp_avg", "exp_avg_sq")
_GROUP_SETTINGS = 7  # How many numbers ``_settings_of`` returns.


def _settings_of(group: Mapping[str, Any]) -> tuple[float | Tensor, ...]:
    decay, is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]
    penalty, shrinking = (0.0, decay) if is_decoupled else (decay, 0.0)
    return group["lr"], *group["betas"], group["eps"], penalty, shrinking, -1.0 if group["maximize"] else 1.0


class Descent:
    """The optimisers and the updater as they are now. Their state stays in their own objects.

    Attributes:
        key: equal for two under which ``apply`` does the same operators; ``None`` if they must step themselves.
        tensors: what ``apply`` reads and writes besides the loss's own tensors.
        moves_targets: whether it also does the updater's work.
    """

    def __init__(self, update: Update, positions: Mapping[int, int], is_wanted: bool) -> None:
        self._update = update
        trained = update.trained
        self._groups = [group for optimizer in trained.optimizers for group in optimizer.param_groups]
        self._parameters = [(p, index) for index, group in enumerate(self._groups) for p in group["params"]]
        self._states = [
            one.state.get(p, {}) for one in trained.optimizers for g in one.param_groups for p in g["params"]
        ]
        self._soft: list[tuple[SoftUpdate, list[tuple[Tensor, Tensor, Pace]]]] = []
        self._numbers: list[float] = []
        self.tensors: list[Tensor] = []
        self.key: Hashable = None
        self.moves_targets = False
        if is_wanted and self._fits():
            self._take_over(positions)
        self._containers: list[object] = [
            trained.optimizers,
            *self._states,
            *[group["params"] for group in self._groups],
        ]
        for optimizer in trained.optimizers:
            self._containers += [vars(optimizer), optimizer.param_groups, optimizer.state, *step_hooks(optimizer)]
        self._held = self._look()

    def _look(self) -> list[object]:
        held = gc.get_referents(*self._containers)
        held += [self._update.trained, self._update.target_updater, *[vars(one).get("step") for one, _ in self._soft]]
        for group in self._groups:
            held += [group["params"], group.get("amsgrad")]
        return held

    def is_current(self) -> bool:
        """Say whether optimisers and updater are the objects that they were, with the same tensors."""
        now = self._look()
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def _fits(self) -> bool:
        if not (self._parameters and all(map(is_plain_adam, self._update.trained.optimizers))):
            return False
        if any(is_lazy(p) for p, _ in self._parameters):
            return False
        device, stepped = self._parameters[0][0].device, {id(p) for p, _ in self._parameters}
        numbers = [number for group in self._groups for number in _settings_of(group)]
        return (
            all(id(p) in stepped or not p.requires_grad for p in self._update.trained.all)  # Others need their grad.
            and all(p.device == device and p.dtype in (torch.float32, torch.float64) for p, _ in self._parameters)
            and all(x.is_cpu for x in numbers if isinstance(x, Tensor))
            and all(
                not state
                or all(state[name].device == device for name in _MOMENTS)
                and state["exp_avg"].dtype is p.dtype
                for (p, _), state in zip(self._parameters, self._states, strict=True)
            )
        )

    def _take_over(self, positions: Mapping[int, int]) -> None:
        like = self._parameters[0][0]
        dtype = torch.float64 if like.is_cpu else like.dtype
        # One vector of step counts, of which each state holds a view, spares the graph an input for each parameter.
        # It is on the device also where torch keeps the counts on the host, which does not learn of a refusal.
        counted = [state["step"] for state in self._states if state]
        zero = like.new_zeros((), dtype=counted[0].dtype if counted else torch.float32)
        self._counts = torch.stack([state["step"].to(zero) if state else zero for state in self._states])
        for state, count in zip(self._states, self._counts.unbind(), strict=True):
            state.update({"step": count} if state else {})
        updaters = self._update.updaters
        found = [(one, one.pairs()) for one in updaters if type(one) is SoftUpdate and "step" not in vars(one)]
        self.moves_targets = len(found) == len(updaters) and all(pairs is not None for _, pairs in found)
        self._soft = [(one, pairs or []) for one, pairs in found if self.moves_targets]
        self._settings = like.new_zeros(len(self._present_numbers()), dtype=dtype)
        moments = [state[name] for state in self._states if state for name in _MOMENTS]
        self.tensors = [self._counts, self._settings, *moments]
        self.key = (
            tuple(
                (positions[id(p)], group, bool(state))
                for (p, group), state in zip(self._parameters, self._states, strict=True)
            ),
            tuple(
                tuple((positions.get(id(source)), positions.get(id(target))) for source, target, _ in pairs)
                for _, pairs in self._soft
            ),
            tuple(x.stride() for x in moments),
            (self._counts.dtype, self.moves_targets, len(self._groups)),
        )

    def _present_numbers(self) -> list[float]:
        numbers = [float(number) for group in self._groups for number in _settings_of(group)]
        numbers += [1 - updater.eps for updater, _ in self._soft]
        return numbers + [*limits_by_name(self._update.max_grad_norm).values()]

    def refresh_settings(self) -> None:
        """Put the learning rates and the other numbers that may be annealed where the graph reads them."""
        numbers = self._numbers if self.key is None else self._present_numbers()
        if numbers != self._numbers:
            self._numbers = numbers
            self._settings.copy_(torch.tensor(numbers, dtype=self._settings.dtype, device="cpu"))

    def has_state_for_the_gradients(self) -> bool:
        """Say whether each parameter with a gradient was stepped before."""
        return all(state or p.grad is None for (p, _), state in zip(self._parameters, self._states, strict=True))

    def measure(self) -> tuple[Outputs, dict[int, Tensor]]:
        """Return the gradient's norms, and by id the factor that clips each parameter's gradient."""
        limits, names = self._update.max_grad_norm, [*limits_by_name(self._update.max_grad_norm)]
        norms, scales = {}, {}
        for name, (held, _) in clipping_groups(self._update.trained, limits).items():
            squares = [p.grad.square().sum() for p in held if p.grad is not None]
            norm = norms[name] = sum(squares[1:], squares[0]).sqrt()
            limit = self._settings[names.index(name) - len(names)]
            scale = torch.where(norm > limit, limit / (norm + CLIP_EPSILON), 1.0)
            scales.update(dict.fromkeys(map(id, held), scale))
        return norm_metrics(norms), scales

    def apply(self, scales: Mapping[int, Tensor], is_usable: Tensor) -> None:
        """Step the parameters, and the targets if they are due. Unless ``is_usable``, every value stays."""

        values: dict[Tensor, Tensor] = {}

        def write(tensor: Tensor, value: Tensor) -> None:
            values[tensor] = torch.where(is_usable, value, tensor)

        settings, counts = self._settings, self._counts
        has_gradient = torch.tensor([p.grad is not None for p, _ in self._parameters], device=counts.device)
        groups = torch.tensor([group for _, group in self._parameters], device=counts.device)
        table = settings[: _GROUP_SETTINGS * len(self._groups)].view(-1, _GROUP_SETTINGS)[groups]
        lr, beta1, beta2, eps, penalty, shrinking, sign = table.unbind(1)
        count = counts + has_gradient
        scale = torch.stack([scales.get(id(p), settings[0]).to(settings.dtype) for p, _ in self._parameters])
        factors = [scale * sign, penalty, 1 - lr * shrinking, 1 - beta1, beta2, 1 - beta2, eps]
        factors += [lr / (1 - beta1**count), (1 - beta2**count).rsqrt()]
        # Stacked, they are computed once and not for each element.
        dtypes = dict.fromkeys(p.dtype for p, _ in self._parameters)
        by_dtype = {dtype: torch.stack([x.to(dtype) for x in factors]) for dtype in dtypes}
        for index, ((p, _), state) in enumerate(zip(self._parameters, self._states, strict=True)):
            if p.grad is not None:
                scale, penalty, kept, new1, old2, new2, eps, rate, correction = by_dtype[p.dtype][:, index].unbind()
                grad = p.grad * scale + penalty * p
                mean = state["exp_avg"] + (grad - state["exp_avg"]) * new1
                square = state["exp_avg_sq"] * old2 + grad * grad * new2
                write(p, p * kept - rate * mean / (square.sqrt() * correction + eps))
                write(state["exp_avg"], mean)
                write(state["exp_avg_sq"], square)
        write(counts, count)
        for index, (updater, pairs) in enumerate(self._soft if self._update.actor_is_due else ()):
            tau = settings[_GROUP_SETTINGS * len(self._groups) + index]
            for source, target, pace in pairs:
                write(target, updater.average(values.get(source, source), values.get(target, target), pace, tau))
        for tensor, value in values.items():  # Last, so that a failure before leaves every tensor as it was.
            tensor.copy_(value)

    def roles(self) -> dict[int, str]:
        """Return by id the name of each tensor of the optimisers' state."""
        if self.key is None:
            return {}
        named = {id(state[name]): name for state in self._states if state for name in _MOMENTS}
        return {**named, id(self._counts): "step"}

    def mean_gradients(self) -> dict[int, Tensor]:
        """Return Adam's first moment by the id of its parameter, and of that parameter's targets."""
        pairs = zip(self._parameters, self._states, strict=True)
        means = {id(p): state["exp_avg"] for (p, _), state in pairs if state and self.key is not None}
        followed = [pair for _, held in self._soft for pair in held]
        return means | {id(target): means[id(source)] for source, target, _ in followed if id(source) in means}


def return_counts(optimizers: Sequence[Optimizer]) -> None:
    """Put the step counts back on the host where an optimiser reads them there. On a device each would be a wait."""
    for one in filter(is_plain_adam, optimizers):
        groups = [group for group in one.param_groups if not (group["fused"] or group["capturable"])]
        states = [one.state[p] for group in groups for p in group["params"] if one.state.get(p)]
        moved = [state for state in states if not state["step"].is_cpu]
        for state, count in zip(moved, torch.stack([x["step"] for x in moved]).cpu() if moved else (), strict=True):
            state["step"] = count
