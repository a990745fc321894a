"""One call for a whole update."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlcore.core.updaters import SoftUpdate, TargetNetUpdater, UpdaterGroup
from rlcore.networks.direct.adam import step_optimizer
from rlcore.networks.direct.slots import Slot, paired, tensor_at
from rlcore.networks.sharing import one_backward_pass
from rlcore.objectives.common import LossModule
from rlcore.training import checkpoint
from rlcore.training.distributed import DistributedLoss
from rlcore.training.files import StrPath

_DEFAULT_LR = 3e-4
_DEFAULT_TAU = 0.005


class NonFiniteGradientError(FloatingPointError, RuntimeError, ValueError):
    """An update was refused because its gradient has a NaN or an infinity."""


class Learner:
    """Does the loss, backward, gradient clipping, optimiser step and target update. Everything works without it.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SACLoss
    >>> learner = Learner(SACLoss(toy.gaussian_actor(), toy.action_critic()), lr=1e-3, max_grad_norm=10.0)
    >>> metrics = learner.step(toy.batch())
    >>> learner.steps, metrics["loss_actor"].requires_grad
    (1, False)

    Args:
        loss: an rlcore loss, or what ``distribute`` made of one.
        optimizer: by default fused Adam on all of the loss's parameters.
        lr: that Adam's learning rate, by default 3e-4.
        max_grad_norm: the largest norm of the whole gradient.
        target_updater: by default the one that was made for the loss, else ``SoftUpdate(loss, tau=0.005)``.
        actor_delay: step the actor and the targets only once in this many updates, as TD3 does.
        compile: run the loss through ``torch.compile``.

    Attributes:
        steps: the number of updates so far.
    """

    def __init__(
        self,
        loss: LossModule | DistributedLoss,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        lr: float | None = None,
        max_grad_norm: float | None = None,
        target_updater: TargetNetUpdater | None = None,
        actor_delay: int = 1,
        compile: bool = False,
    ) -> None:
        self.loss: LossModule = loss.module if isinstance(loss, DistributedLoss) else loss
        if not isinstance(self.loss, LossModule):
            raise TypeError(f"Learner: {type(loss).__name__} is not an rlcore loss. Import it from rlcore.objectives.")
        if optimizer is not None and lr is not None:
            raise TypeError("Learner: lr is for the default optimiser. Set it in the optimiser that you pass.")
        if actor_delay < 1 or (actor_delay > 1 and not self.loss._actor_terms()):
            raise ValueError(f"Learner: actor_delay is {actor_delay}. Pass 1, or more for a loss with a loss_actor.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Learner: max_grad_norm is {max_grad_norm}. Pass a positive number, or None.")
        self.loss._keep_up()
        self._parameters = list(self.loss.parameters())
        fused = all(p.device.type in ("cpu", "cuda", "mps", "xpu") for p in self._parameters)
        self.optimizer = optimizer or torch.optim.Adam(
            self._parameters, lr=_DEFAULT_LR if lr is None else lr, fused=fused or None
        )
        self.target_updater = target_updater or self._find_updater()
        self.max_grad_norm, self.actor_delay, self.steps = max_grad_norm, actor_delay, 0
        # All losses share one forward method, and must not share its limit on recompiles.
        options: dict[str, Any] = {"isolate_recompiles": True}
        self._forward: Any = torch.compile(loss, **options) if compile else loss
        self._distributed = loss is not self.loss
        self._compiled = compile
        self._networks = [
            network
            for owner in self.loss.modules()
            if isinstance(owner, LossModule)
            for network in owner._networks.values()
        ]
        self._fitted: list[Any] | None = None
        self._adaptive: list[Slot] = []

    def _running_state(self) -> list[Tensor]:
        """Return what a forward pass may move: BatchNorm's statistics, a value normaliser, the KL coefficient."""
        fitted = [network.members.trained for network in self._networks]
        if self._fitted is None or not all(map(operator.is_, fitted, self._fitted)):
            self._fitted = fitted
            self._adaptive = [
                (owner, "_buffers", name)
                for owner in dict.fromkeys(
                    owner for owner, _ in paired(self.loss, None) if not isinstance(owner, TensorDictBase)
                )
                for name, buffer in owner._buffers.items()
                if buffer is not None and name != "_format"
                if name == "beta" or name not in owner.__dict__.get("_coefficients", ())
            ]
        return [tensor_at(slot) for slot in self._adaptive]

    def _find_updater(self) -> TargetNetUpdater | None:
        if self.loss._updater is not None or not self.loss._target_networks():
            found: TargetNetUpdater | None = self.loss._updater
            return found
        owners = [module for module in self.loss.modules() if isinstance(module, LossModule)]
        if all(owner._updater is None for owner in owners):
            return SoftUpdate(self.loss, tau=_DEFAULT_TAU)
        # Parts of a combined loss have updaters of their own, and keep them.
        for owner in owners:
            if owner._updater is None and any(network.targets for network in owner._networks.values()):
                SoftUpdate(owner, tau=_DEFAULT_TAU)
        return UpdaterGroup(list({id(owner._updater): owner._updater for owner in owners if owner._updater}.values()))

    def step(self, batch: TensorDictBase) -> TensorDict:
        """Do one update, and return the loss's outputs and ``grad_norm``, detached.

        Raises:
            NonFiniteGradientError: before anything has changed. It names the loss term.
        """
        actor_is_due = (self.steps + 1) % self.actor_delay == 0
        if self._compiled:  # Compiled code does not look whether a network has changed.
            self.loss._keep_up()
        buffers = self._running_state()
        before = [None if torch.nn.parameter.is_lazy(buffer) else buffer.clone() for buffer in buffers]
        noise = torch.get_rng_state()
        self._clear_gradients()
        with one_backward_pass():
            out = self._forward(batch)
        out = out[0] if isinstance(out, tuple) else out
        self._backward(out, actor_is_due)

        grads = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not grads:
            raise ValueError("Learner: no parameter of the optimiser got a gradient. Build it from loss.parameters().")
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        size = float(norm)
        if not math.isfinite(size):
            largest = torch.stack([grad.abs().max().float() for grad in grads]).max()  # The squares may overflow.
            relative = torch.stack([(grad / largest).norm() for grad in grads]).norm()
            norm, size = relative * largest, float(relative) * float(largest)
        if not math.isfinite(size):
            self._refuse(batch, noise, before)
        if self.max_grad_norm is not None and size > self.max_grad_norm:
            torch._foreach_mul_(grads, self.max_grad_norm / (size + 1e-6))
        step_optimizer(self.optimizer)
        self.steps += 1
        if self.target_updater is not None and actor_is_due:
            self.target_updater.step()
        metrics = {name: value.detach() for name, value in out.items()}
        return LossModule._pack(self.loss, {**metrics, "grad_norm": norm}, batch)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _backward(self, out: TensorDictBase, actor_is_due: bool) -> None:
        if actor_is_due:
            self.loss.total(out).backward()
            return
        terms = self.loss._terms(out)
        delayed = [terms.pop(name) for name in self.loss._actor_terms() if name in terms]
        total = torch.stack(list(terms.values())).sum()
        # DDP waits for every gradient, and a compiled graph returns zeros for those that were not asked for.
        # Adam would move the actor on a zero, by momentum.
        (total + 0 * torch.stack(delayed).sum() if self._distributed else total).backward()
        for owner in self.loss.modules():
            actor = owner._networks.get("actor_network") if isinstance(owner, LossModule) else None
            for parameter in () if actor is None else actor.module.parameters():
                if parameter.grad is not None and not parameter.grad.any():
                    parameter.grad = None

    def _refuse(self, batch: TensorDictBase, noise: Tensor, before: list[Tensor | None]) -> None:
        """Find the terms at fault by doing the pass again, undo both passes, and raise."""

        def undo() -> None:
            torch.set_rng_state(noise)
            for slot, old in zip(self._adaptive, before, strict=True):
                if old is not None:
                    tensor_at(slot).data.copy_(old)

        after = torch.get_rng_state()
        undo()
        trained, faulty = [p for p in self._parameters if p.requires_grad], []
        for name, value in self.loss._terms(self.loss(batch)).items():
            grads = (
                torch.autograd.grad(value, trained, retain_graph=True, allow_unused=True) if value.requires_grad else ()
            )
            if not all(x is None or x.isfinite().all() for x in (value, *grads)):
                faulty.append(name)
        undo()
        torch.set_rng_state(after)
        self._clear_gradients()
        raise NonFiniteGradientError(
            f"{type(self.loss).__name__}: the gradient of {' and '.join(faulty) or 'the total'} is not finite at step "
            f"{self.steps + 1}. The weights are unchanged. Call loss.check(batch) to find the cause."
        )

    def save(self, path: StrPath, extra: Mapping[str, Any] | None = None) -> None:
        """Write loss, targets, optimiser, updater, step count, random state and ``extra``, which is plain data.

        A kill or a full disk during the save leaves the previous file whole.
        """
        checkpoint.save(self, path, extra)

    def load(self, path: StrPath) -> dict[str, Any]:
        """Restore what ``save`` wrote, and return its ``extra``.

        Raises:
            CheckpointError: the file is truncated, foreign, newer or mismatched. The learner is unchanged.
        """
        return checkpoint.load(self, path)
