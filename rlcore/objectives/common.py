"""``LossModule``, which connects the reader, the networks and the maths."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlcore.batch.errors import check_choice
from rlcore.batch.keys import Key, Setting, each, join
from rlcore.batch.masks import AUTO_LOSS_MASK_KEYS
from rlcore.batch.transitions import Transitions
from rlcore.check.diagnosis import diagnose
from rlcore.compat.types import register_loss
from rlcore.core.arguments import OLDER_SPELLINGS
from rlcore.core.network_set import NetworkOwner
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError
from rlcore.networks.network import Network
from rlcore.networks.policy import policy_keys
from rlcore.objectives.value import registry
from rlcore.objectives.value.base import ValueEstimatorBase

if TYPE_CHECKING:
    from rlcore.check.symptoms import Finding

__all__ = ["AUTO_LOSS_MASK_KEYS", "LossModule"]

P = ParamSpec("P")
T = TypeVar("T")
Outputs = dict[str, Any]
Term = tuple[Tensor, Outputs]
_NO_BATCH = torch.Size([])
_RESULT_ROLES = ("advantage", "value_target", "value", "loss_weight", "priority_weight")
SHARED_SETTINGS = ("loss_mask_key", "burn_in", "_distributed", "_log")


def term(method: Callable[Concatenate[Any, Transitions, P], T]) -> Callable[Concatenate[Any, Any, P], T]:
    """Let users call a part of a loss, such as ``actor_loss``, on a TensorDict of their own."""

    @functools.wraps(method)
    def on_any_batch(self: LossModule, batch: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if isinstance(batch, Transitions):
            return method(self, batch, *args, **kwargs)
        return self._evaluate(lambda: method(self, self._read(batch), *args, **kwargs))

    on_any_batch.is_term = True  # type: ignore[attr-defined]
    return on_any_batch


def _on_tensordict(method: Callable[..., T]) -> Callable[..., T]:
    """Give a user's override of ``forward`` or of a term the TensorDict and the modes that it expects."""

    @functools.wraps(method)
    def override(self: LossModule, *args: Any, **kwargs: Any) -> T:
        batches = [arg.batch if isinstance(arg, Transitions) else arg for arg in args]
        return self._evaluate(lambda: method(self, *batches, **kwargs))

    return override


class LossModule(NetworkOwner):
    """The base of every loss.

    A subclass declares ``_AcceptedKeys``, adds its networks, and writes ``compute``.

    >>> from dataclasses import dataclass
    >>> from rlcore import toy
    >>> class RewardModelLoss(LossModule):
    ...     @dataclass
    ...     class _AcceptedKeys:
    ...         value: str = "state_value"
    ...         reward: str = "reward"
    ...
    ...     def __init__(self, network):
    ...         super().__init__()
    ...         self.model = self.add_network("network", network, "value")
    ...
    ...     def compute(self, step):
    ...         return {"loss": step.reduce((self.model.value(step.now) - step.reward).square())}
    >>> loss = RewardModelLoss(toy.state_critic())
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        reduction: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by ``priority_weight``: "auto" if the batch has it, or a bool.
    """

    default_value_estimator: ClassVar[Any] = None
    functional = True  # Programs written for TorchRL ask this before they use the ``*_params`` views.
    # The role of the value that the estimator's targets are for, and whether that is V(s) or Q(s, a).
    _value_role: ClassVar[str] = "value"
    _learns: ClassVar[str] = "action"
    _not_in_total: tuple[str, ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("rlcore."):
            return
        for name, method in list(vars(cls).items()):
            replaces_term = any(getattr(getattr(base, name, None), "is_term", False) for base in cls.__mro__[1:])
            if name == "forward" or (replaces_term and not getattr(method, "is_term", False)):
                setattr(cls, name, _on_tensordict(method))

    def __init__(self, *, reduction: str | None = None, use_prioritized_weights: str | bool = "auto") -> None:
        super().__init__()
        check_choice("reduction", reduction, (None, "mean", "sum", "none"))
        check_choice("use_prioritized_weights", use_prioritized_weights, ("auto", True, False))
        self.reduction = reduction or "mean"
        self.use_prioritized_weights = use_prioritized_weights
        self.value_type = self.default_value_estimator
        self._lent: list[str] = []  # The estimator's networks that this loss supplies.
        self._needs_updater = False
        if self.default_value_estimator is not None:
            LossModule.make_value_estimator(self)

    def compute(self, step: Transitions) -> Outputs:
        """Return the outputs by name. Those whose name starts with "loss" are minimised."""
        raise NotImplementedError(f"{type(self).__name__}: write compute(self, step).")

    def forward(self, tensordict: Any = None, *args: Tensor, **tensors: Tensor) -> Any:
        """Return the outputs as a TensorDict; given tensors as keywords, as a tuple in ``out_keys`` order."""
        if tensordict is None or isinstance(tensordict, Tensor):
            batch = self._from_keywords(() if tensordict is None else (tensordict, *args), tensors)
            return self._as_tuple(LossModule.forward(self, batch))
        if args or tensors:
            raise TypeError(f"{type(self).__name__}: pass a TensorDict or tensors as keywords, not both.")
        outputs = self._evaluate(lambda: self.compute(self._read(tensordict)))
        return self._pack(self._select(outputs), tensordict)

    def _select(self, outputs: Outputs) -> Outputs:
        return outputs if self._selected is None else {key: outputs[key] for key in outputs if key in self._selected}

    def _pack(self, outputs: Outputs, batch: TensorDictBase) -> TensorDict:
        if torch.compiler.is_compiling() or not hasattr(TensorDict, "_new_unsafe"):
            return TensorDict(outputs, batch_size=[])
        return TensorDict._new_unsafe(outputs, batch_size=_NO_BATCH)  # Skips checks that cannot fail here.

    def total(self, out: Any) -> Tensor:
        """Return the scalar to minimise: the sum of the ``loss*`` outputs."""
        terms = list(self._terms(out).values())
        if not terms:
            raise ValueError(f"{type(self).__name__}: the output has no loss in it. Pass what the loss returned.")
        return sum(terms[1:], terms[0])

    def _terms(self, out: Any) -> dict[str, Tensor]:
        if isinstance(out, tuple):
            out = out[0] if isinstance(out[0], TensorDictBase) else dict(zip(self.out_keys, out, strict=True))
        return {
            name: value.mean() if value.ndim else value
            for name, value in out.items()
            if (name == "loss" or name.startswith("loss_")) and name not in self._not_in_total
        }

    def check(self, batch: TensorDictBase, *, verbose: bool = True) -> list[Finding]:
        """Look for reasons why training on such batches would not work, and change nothing.

        Prints the entries that the loss reads and each finding. Pass a batch that is fresh from the collector.

        >>> from rlcore import toy
        >>> from rlcore.objectives import BCLoss
        >>> batch = toy.batch()
        >>> batch["observation"][3] = torch.nan
        >>> [finding.kind for finding in BCLoss(toy.gaussian_actor()).check(batch, verbose=False)]
        ['non_finite']
        """
        return diagnose(self, batch, verbose)

    def _read(self, batch: TensorDictBase) -> Transitions:
        if not torch.compiler.is_compiling() and self._needs_updater and self._updater is None:
            self._needs_updater = False
            warnings.warn(
                f"{type(self).__name__} has target networks and no updater, so they never move. Create "
                "SoftUpdate(loss, tau=...) or HardUpdate(loss) and step it, or train with rlcore.Learner.",
                stacklevel=2,
            )
        flow = self._modules.get("_value_estimator")
        time_dim = None if flow is None else flow.time_dim
        step = self._transitions(batch, self if flow is None else flow, reduction=self.reduction, time_dim=time_dim)
        if self.use_prioritized_weights and "priority_weight" in self._keys:
            step.weigh(required=self.use_prioritized_weights is True)
        return step

    def _reducer(self, batch: TensorDictBase | None) -> Reducer:
        return Reducer(reduction=self.reduction, distributed=self._distributed) if batch is None else self._read(batch)

    def write_priority(self, step: Transitions, error: Tensor) -> None:
        """Replace the batch's ``priority`` entry, the one change that a loss may make to it."""
        self._write(step.batch, self.tensor_keys.priority, step.keep(error.detach()))

    @staticmethod
    def _write(batch: TensorDictBase, key: Key, value: Tensor) -> None:
        if batch.is_locked:
            with batch.unlock_():
                batch.set(key, value)
        else:
            batch.set(key, value)

    def _priority_keys(self) -> list[Key]:
        return each(getattr(self.tensor_keys, "priority", None))

    def _result_keys(self) -> list[Key]:
        """The entries that something computed and that the loss takes as data: actions, rewards, targets, weights."""
        flow = self._keys if self.value_estimator is None else self.value_estimator._keys
        roles = [role for role in _RESULT_ROLES if role in self._keys]
        rewards = [join("next", key) for key in flow.candidates("reward")] if "reward" in flow else []
        return [*self._action_keys(), *rewards, *[key for role in roles for key in self._keys.candidates(role)]]

    def _actor_terms(self) -> list[str]:
        """The terms that a ``Learner`` with ``actor_delay`` skips."""
        return [key for key in self._output_keys() if key == "loss_actor"]

    def _roles(self) -> list[str]:
        return list(self._keys)

    def add_network(self, name: str, module: Any, output: str | None = None, **options: Any) -> Network:
        network = super().add_network(name, module, output, **options)
        self._needs_updater = self._needs_updater or bool(network.targets)
        self._lend_networks()
        return network

    add_network.__doc__ = NetworkOwner.add_network.__doc__
    add_network.__wrapped__ = NetworkOwner.add_network  # type: ignore[attr-defined]

    def _input_keys(self) -> list[Key]:
        modules = self._modules_in_use()
        flow = self._next_keys("reward", "done", "terminated")
        ahead = [join("next", key) for key in modules[0].in_keys] if modules and flow else []
        reads = [key for module in modules for key in module.in_keys]
        return [*each(getattr(self.tensor_keys, "action", None)), *flow, *reads, *ahead]

    def _output_keys(self) -> list[Key]:
        return ["loss"]

    def set_keys(self, **keys: Setting) -> None:
        """Say which entries play which roles. Reward and flags omit "next".

        ``None`` restores a default. ``False`` turns off a flag, ``traj_ids`` or ``loss_weight``.
        """
        super().set_keys(**keys)
        self._share_keys(list(keys), insist=True)

    def set_group(self, group: Key) -> None:
        super().set_group(group)
        self._share_keys(list(self._keys), insist=False)

    set_group.__doc__ = NetworkOwner.set_group.__doc__

    def _adopt_keys(self, **keys: Any) -> None:
        """Take the keys that the networks use as this loss's starting point."""
        self._keys.adopt(**keys)
        self._share_keys(list(self._keys), insist=False)

    def _share_keys(self, roles: list[str], insist: bool) -> None:
        estimator = self._modules.get("_value_estimator")
        if estimator is not None:
            shared = {role: role for role in roles if role in estimator._keys and role != "value"}
            shared.update({self._value_role: "value"} if self._value_role in roles else {})
            estimator._keys.follow(self._keys, shared, insist)

    @property
    def value_estimator(self) -> ValueEstimatorBase:
        """The estimator that makes this loss's targets."""
        estimator: ValueEstimatorBase = self._modules.get("_value_estimator")
        return estimator

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Replace the estimator: by a ``ValueEstimators`` member, a registered name, a class or an instance."""
        value_type = self.default_value_estimator if value_type is None else value_type
        estimator = registry.build(value_type, hyperparams)
        if estimator.learns not in (None, self._learns):
            wanted = {"state": "V(s)", "action": "Q(s, a)"}
            raise InputError(
                f"{type(self).__name__}: {type(estimator).__name__} makes targets for {wanted[estimator.learns]}, "
                f"and this loss learns {wanted[self._learns]}. Use TD0, TD1, TDLambda or GAE."
            )
        self._modules["_value_estimator"] = estimator
        self.value_type = type(estimator) if value_type is estimator else value_type
        self._lent = [name for name in ("value_network", "actor_network") if getattr(estimator, name, 0) is None]
        for name in SHARED_SETTINGS:
            if getattr(self, name) not in ("auto", 0):
                setattr(estimator, name, getattr(self, name))
        estimator.training = self.training
        self._lend_networks()
        estimator._follow(self._place[0], self._place[1])
        self._share_keys(list(self._keys), insist=False)
        return self

    def _estimator_critic(self) -> Any:
        """The module that gives the estimator its values when it is called directly."""
        return self._modules.get("critic_network", self._modules.get("value_network"))

    def _keep_up(self) -> None:
        super()._keep_up()
        estimator = self._modules.get("_value_estimator")
        if estimator is not None and ("value_network" not in self._lent or "actor_network" in estimator._networks):
            estimator._keep_up()

    def _follow(self, device: torch.device, dtype: torch.dtype) -> bool:
        estimator = self._modules.get("_value_estimator")
        if estimator is not None:
            estimator._follow(device, dtype)
        return super()._follow(device, dtype)

    def _lend_networks(self) -> None:
        for name in self._lent:
            module = self._estimator_critic() if name == "value_network" else self._modules.get(name)
            setattr(self.value_estimator, name, module)
            keys, role = self.value_estimator._keys, "sample_log_prob"
            if name == "actor_network" and role not in self._keys and role not in keys.chosen:
                keys.adopt(**{role: policy_keys(module, role).get(role, keys.defaults[role])})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value_estimator":
            self.make_value_estimator(value)
            return
        newer = OLDER_SPELLINGS.get(name, name)
        super().__setattr__(newer if newer in self.__dict__.get("_coefficients", ()) else name, value)
        estimator = self.__dict__.get("_modules", {}).get("_value_estimator")
        is_factor = name in ("gamma", "lmbda") and value is not None and hasattr(estimator, name)
        if estimator is not None and (name in SHARED_SETTINGS or is_factor):
            setattr(estimator, name, value)
        elif estimator is not None and name in self._networks:
            self._lend_networks()

    def reset(self) -> None:
        """Return adaptive state, if the loss has any, to its initial value."""


register_loss(LossModule)
