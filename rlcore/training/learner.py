"""One call for a whole update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlcore.core.adaptive import AdaptiveState
from rlcore.core.network_set import network_sets, target_networks
from rlcore.core.terms import without_data
from rlcore.core.updaters import SoftUpdate, TargetNetUpdater, UpdaterGroup
from rlcore.networks.direct.adam import step_optimizer
from rlcore.networks.direct.tensordicts import of_scalars
from rlcore.networks.sharing import one_backward_pass
from rlcore.objectives.common import LossModule
from rlcore.training import checkpoint
from rlcore.training.distributed import DistributedLoss
from rlcore.training.files import StrPath
from rlcore.training.trained import TrainedParameters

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
        optimizer: by default fused Adam on all of the loss's parameters, also those of a layer that is replaced later.
            A warning names the parameters that another lacks.
        lr: that Adam's learning rate, by default 3e-4.
        max_grad_norm: the largest norm of the whole gradient.
        target_updater: by default the one that was made for the loss, else ``SoftUpdate(loss, tau=0.005)``.
        actor_delay: step the actor and the targets only once in this many updates, as TD3 does.
        compile: run the loss through ``torch.compile``.

    Attributes:
        steps: the number of updates so far.
        handed_on: the data that the loss handed on in the latest update, as Dreamer's do; else ``None``.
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
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Learner: max_grad_norm is {max_grad_norm}. Pass a positive number, or None.")
        self.loss.sync_networks()
        self._trained = TrainedParameters(self.loss, optimizer, _DEFAULT_LR if lr is None else lr)
        if actor_delay < 1 or (actor_delay > 1 and not self._trained.can_hold_the_actor()):
            raise ValueError(
                f"Learner: actor_delay is {actor_delay}. Pass 1, or more for a loss with an actor and a critic."
            )
        self.target_updater = target_updater or self._find_updater()
        self.max_grad_norm, self.actor_delay, self.steps = max_grad_norm, actor_delay, 0
        self.handed_on: TensorDictBase | None = None
        # All losses share one forward method, and must not share its limit on recompiles.
        options: dict[str, Any] = {"isolate_recompiles": True}
        self._forward = torch.compile(loss, **options) if compile else loss
        self._distributed, self._compiled = loss is not self.loss, compile
        self._adaptive = AdaptiveState(self.loss)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimiser."""
        return self._trained.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._trained = TrainedParameters(self.loss, optimizer, _DEFAULT_LR)

    def _find_updater(self) -> TargetNetUpdater | None:
        if self.loss.network_set.updater is not None or not target_networks(self.loss):
            return cast("TargetNetUpdater | None", self.loss.network_set.updater)
        if all(one.updater is None for one in network_sets(self.loss)):
            return SoftUpdate(self.loss, tau=_DEFAULT_TAU)
        # Parts of a combined loss have updaters of their own, and keep them.
        for owner in self.loss.modules():
            if isinstance(owner, LossModule) and owner.network_set.updater is None and owner.network_set.with_targets:
                SoftUpdate(owner, tau=_DEFAULT_TAU)
        updaters = [one.updater for one in network_sets(self.loss) if isinstance(one.updater, TargetNetUpdater)]
        return UpdaterGroup(list(dict.fromkeys(updaters)))

    def step(self, batch: TensorDictBase) -> TensorDict:
        """Do one update, and return the loss's outputs and ``grad_norm``, detached.

        Raises:
            NonFiniteGradientError: before anything has changed. It names the loss term.
        """
        actor_is_due, trained = (self.steps + 1) % self.actor_delay == 0, self._trained
        if self._compiled:  # Compiled code does not look whether a network has changed.
            self.loss.sync_networks()
        restore, noise = self._adaptive.remember(), torch.get_rng_state()
        trained.clear_gradients()
        with one_backward_pass():
            returned = self._forward(batch)
        out = without_data(returned)
        trained.follow_the_loss()
        if actor_is_due:
            self.loss.total(returned).backward()
        else:
            trained.backward_without_the_actor(self.loss.terms_of(out), self._distributed)

        grads = trained.gradients()
        if not grads:
            raise ValueError("Learner: no parameter of the optimiser got a gradient. Build it from loss.parameters().")
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        size = float(norm)
        if not math.isfinite(size):
            largest = torch.stack([grad.abs().max().float() for grad in grads]).max()  # The squares may overflow.
            relative = torch.stack([(grad / largest).norm() for grad in grads]).norm()
            norm, size = relative * largest, float(relative) * float(largest)
        if not math.isfinite(size):
            self._refuse(batch, noise, restore)
        if self.max_grad_norm is not None and size > self.max_grad_norm:
            torch._foreach_mul_(grads, self.max_grad_norm / (size + 1e-6))
        step_optimizer(trained.optimizer)
        self.steps += 1
        if self.target_updater is not None and actor_is_due:
            self.target_updater.step()
        self.handed_on = returned[1] if isinstance(returned, tuple) else None
        return of_scalars({**{name: value.detach() for name, value in out.items()}, "grad_norm": norm})

    def _refuse(self, batch: TensorDictBase, noise: Tensor, restore: Callable[[], None]) -> None:
        """Find the terms at fault by doing the pass again, undo both passes, and raise."""
        after = torch.get_rng_state()
        restore()
        torch.set_rng_state(noise)
        trained, faulty = [p for p in self._trained.all if p.requires_grad], []
        for name, value in self.loss.terms_of(self.loss(batch)).items():
            grads = (
                torch.autograd.grad(value, trained, retain_graph=True, allow_unused=True) if value.requires_grad else ()
            )
            if not all(x is None or x.to_dense().isfinite().all() for x in (value, *grads)):
                faulty.append(name)
        restore()
        torch.set_rng_state(after)
        self._trained.clear_gradients()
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
