"""Which parameters an update trains: those of the optimiser, and on some updates not the actor's."""

from __future__ import annotations

import operator
import warnings

import torch
from torch import Tensor, nn

from rlcore.core.network_set import network_sets
from rlcore.core.terms import Outputs
from rlcore.objectives.common import LossModule

_NAMED_AT_MOST = 8


class TrainedParameters:
    """A loss's parameters as they are now, and the optimiser that is meant to have them.

    Args:
        optimizer: the user's, or ``None`` for an Adam that follows the loss when a layer is replaced.

    Attributes:
        all: the loss's parameters.
    """

    def __init__(self, loss: LossModule, optimizer: torch.optim.Optimizer | None, lr: float) -> None:
        self._loss, self._sets = loss, network_sets(loss)
        self.all, self._facts = list(loss.parameters()), self._present_facts()
        fused = all(p.device.type in ("cpu", "cuda", "mps", "xpu") and p.is_floating_point() for p in self.all)
        self.optimizer = optimizer or torch.optim.Adam(self.all, lr=lr, fused=fused or None)
        self._default = None if optimizer else self.optimizer
        self._reported: set[str] = set()
        self._report_missing()

    def _present_facts(self) -> list[object]:
        return [network.facts for one in self._sets for network in one.by_name.values()]

    def follow_the_loss(self) -> None:
        """Take in what has changed since the networks were last seen. Call it after they were synced."""
        facts = self._present_facts()
        if len(facts) == len(self._facts) and all(map(operator.is_, facts, self._facts)):
            return
        before, self.all, self._facts = {id(p) for p in self.all}, list(self._loss.parameters()), facts
        self.clear_gradients()
        groups, present = self.optimizer.param_groups, {id(p) for p in self.all}
        if self.optimizer is self._default and present != before:
            elsewhere = {id(p) for group in groups[1:] for p in group["params"]}
            for parameter in [p for p in groups[0]["params"] if id(p) not in present]:
                self.optimizer.state.pop(parameter, None)
            groups[0]["params"] = [p for p in self.all if id(p) not in elsewhere]
        self._report_missing()

    def _report_missing(self) -> None:
        held = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        names = [name for name, p in self._loss.named_parameters() if p.requires_grad and id(p) not in held]
        if not self._reported.issuperset(names):
            self._reported.update(names)
            # One name from each network first, so that a long list hides none of them.
            first = list({name.partition(".")[0]: name for name in reversed(names)}.values())[::-1]
            listed = list(dict.fromkeys(first + names))[: max(_NAMED_AT_MOST, len(first))]
            more = f" and {len(names) - len(listed)} more" if len(names) > len(listed) else ""
            warnings.warn(
                f"Learner: the optimiser lacks {', '.join(listed)}{more}, which will not learn. Build it from "
                "loss.parameters(), or freeze them with requires_grad_(False).",
                stacklevel=4,
            )

    def clear_gradients(self) -> None:
        """Set every gradient to ``None``."""
        for parameter in self.all:
            parameter.grad = None
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """Return the optimiser's gradients; of a sparse one, its values."""
        found = []
        for parameter in [p for group in self.optimizer.param_groups for p in group["params"]]:
            grad = parameter.grad
            if grad is not None and grad.is_sparse:
                grad = parameter.grad = grad.coalesce()
                grad = grad.values()
            if grad is not None:
                found.append(grad)
        return found

    def _of_roles(self, *roles: str) -> set[nn.Parameter]:
        networks = [network for one in self._sets for name, network in one.by_name.items() if one.roles[name] in roles]
        return {p for network in networks for module in network.members.modules for p in module.parameters()}

    def can_hold_the_actor(self) -> bool:
        """Say whether the loss has an actor to delay, as far as that is known before a call."""
        loss, declared = self._loss, self._loss.key_lists.declared
        is_open = any(isinstance(one, LossModule) and not one.key_lists.declared for one in loss.modules())
        by_role = self._of_roles("actor") and self._of_roles("critic", "model")
        return bool(is_open or by_role or set(loss.actor_terms) & set(declared))

    def backward_without_the_actor(self, terms: Outputs, distributed: bool) -> None:
        """Backpropagate all but ``actor_terms``. If there are none, drop the gradients of the networks that act."""
        delayed = [terms.pop(name) for name in self._loss.actor_terms if name in terms]
        actors = self._of_roles("actor")
        if not terms or not (delayed or (actors and actors.isdisjoint(self._of_roles("critic", "model")))):
            raise ValueError(
                f"Learner: actor_delay cannot tell the actor's terms of {type(self._loss).__name__} from its others. "
                "List them in its actor_terms, or pass actor_delay=1."
            )
        total = torch.stack(list(terms.values())).sum()
        # DDP waits for every gradient, and a compiled graph returns zeros for those that were not asked for.
        # Adam would move the actor on a zero, by momentum.
        (total + 0 * torch.stack(delayed).sum() if distributed and delayed else total).backward()
        for parameter in actors:
            if parameter.grad is not None and not (delayed and parameter.grad.any()):
                parameter.grad = None
