"""Public members of TorchRL's losses and estimators that rlcore itself has no use for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Literal, Protocol, Self, TypeVar, cast, overload

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from rlcore.batch.errors import check_choice
from rlcore.batch.keys import Key, Setting
from rlcore.internals import buffers_of, children, parameters_of
from rlcore.networks.calling import reads, writes

T = TypeVar("T")
OLDER_SPELLINGS = {
    "entropy_coef": "entropy_coeff",
    "critic_coef": "critic_coeff",
    "target_entropy_buffer": "target_entropy",
}
NO_UPDATER = (
    "has target networks and no updater, so they never move. Create SoftUpdate(loss, tau=...) or HardUpdate(loss) "
    "and step it, or train with rlcore.Learner."
)


_BATCH_NAMES = ("tensordict", "input_tensordict", "sample", "fake_data")


def pop_batch(keywords: MutableMapping[str, T]) -> TensorDictBase | None:
    """Take out a batch that was passed by the name that it has in one of TorchRL's methods."""
    name = next((name for name in _BATCH_NAMES if isinstance(keywords.get(name), TensorDictBase)), None)
    return None if name is None else cast(TensorDictBase, keywords.pop(name))


class _Loss(Protocol):
    def add_network(
        self,
        name: str,
        module: TensorDictModuleBase,
        *,
        copies: int | None,
        target: bool,
        separate_from: Iterable[Tensor],
    ) -> object: ...

    def add_coefficients(self, **values: float | Tensor | None) -> None: ...


class _Keyed(Protocol):
    @property
    def tensor_keys(self) -> object: ...

    def set_keys(self, **keys: Setting) -> None: ...


def actor_and_critic(
    loss: nn.Module, *given: TensorDictModuleBase | None
) -> tuple[TensorDictModuleBase, TensorDictModuleBase | None]:
    """Return the two networks, from ``actor_network, actor, critic_network, critic``: each has an older name."""
    actors, critics = ({one: None for one in names if one is not None} for names in (given[:2], given[2:]))
    if len(actors) != 1 or len(critics) > 1:
        raise TypeError(f"{type(loss).__name__}: pass one actor_network, and at most one critic_network.")
    return next(iter(actors)), next(iter(critics), None)


def _plain_critic_of(loss: nn.Module) -> nn.Module | None:
    """Return the critic that a subclass of rlcore's ``LossModule`` holds as a plain attribute, as in TorchRL."""
    added = getattr(getattr(loss, "network_set", None), "by_name", ())
    held = [children(loss).get(name) for name in ("critic_network", "value_network") if name not in added]
    return next((module for module in held if hasattr(module, "in_keys")), None)


def critic_of(loss: nn.Module) -> nn.Module | None:
    """Return the network that gives an estimator its values, in a loss of either library."""
    ask: Callable[[], nn.Module | None] | None = getattr(loss, "critic_for_estimator", None)
    if ask is not None:
        critic = ask()
        return _plain_critic_of(loss) if critic is None else critic
    critic = getattr(loss, "critic_network", None)
    return getattr(loss, "value_network", None) if critic is None else critic


def actor_of(loss: nn.Module) -> nn.Module | None:
    """Return the policy of a loss of either library."""
    actor = getattr(getattr(loss, "network_set", None), "actor", None)
    return getattr(loss, "actor_network", None) if actor is None else cast(nn.Module, actor.module)


def convert_to_functional(
    self: _Loss,
    module: TensorDictModuleBase,
    module_name: str,
    expand_dim: int | None = None,
    create_target_params: bool = False,
    compare_against: Sequence[Tensor] | None = None,
) -> None:
    """TorchRL's name for ``add_network``. Its views of a single network work with ``to_module``."""
    if isinstance(module, nn.Module) and not hasattr(module, "in_keys"):
        vars(module).update(in_keys=[], out_keys=[])
    self.add_network(
        module_name, module, copies=expand_dim, target=create_target_params, separate_from=compare_against or ()
    )


def register_coeff_buffer(
    self: _Loss,
    name: str,
    value: float | Tensor | None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """TorchRL's name for ``add_coefficients``. It follows the networks, whatever ``device`` and ``dtype`` say."""
    self.add_coefficients(**{name: value})


def get_stateful_net(self: nn.Module, network_name: str, copy: bool | None = None) -> nn.Module:
    """Return a copy of a network, or with ``copy=False`` the module itself. Of an ensemble it is the first member."""
    module = self.get_submodule(network_name)
    return module if copy is False else _copied(module)


def _copied(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module)


def from_stateful_net(self: nn.Module, network_name: str, stateful_net: nn.Module) -> None:
    """Copy a module's tensors into a network; into every member of an ensemble."""
    given = TensorDict.from_module(stateful_net)
    others = getattr(self, network_name + "_others", ())
    for holder in (self.get_submodule(network_name), *others):
        own = TensorDict.from_module(holder)
        if set(own.keys(True, True)) != set(given.keys(True, True)):
            raise ValueError(
                f"from_stateful_net: that module has other tensors than {network_name}. Pass a copy of it."
            )
        own.data.update_(given.data)


def set_vmap_randomness(self: nn.Module, value: Literal["error", "same", "different"]) -> None:
    """Accept TorchRL's setting. rlcore uses no vmap, so each member of an ensemble draws its own noise."""
    check_choice("vmap_randomness", value, ("error", "same", "different"))
    vars(self)["vmap_randomness"] = value


def add_random_module(module: type[nn.Module]) -> None:
    """Accept TorchRL's declaration that a kind of layer draws random numbers. rlcore needs none.

    Each member of an ensemble draws its own noise in any layer.

    >>> add_random_module(torch.nn.RReLU)
    """


def _chained(loss: nn.Module, *names: str) -> TensorDictSequential:
    return TensorDictSequential(*[getattr(loss, name) for name in names])


def _device(module: nn.Module) -> torch.device:
    return next(module.parameters(), next(module.buffers())).device


def _sac_alpha_loss(loss: nn.Module) -> Callable[[Tensor], Tensor]:
    log_alpha, target = cast("tuple[Tensor, Tensor]", (loss.log_alpha, loss.target_entropy))
    return lambda log_prob: -log_alpha * (log_prob.detach() + target)


def _read_by_the_critic_alone(loss: nn.Module) -> set[Key]:
    actor, critic = (getattr(loss, f"{name}_network") for name in ("actor", "value"))
    return set(reads(critic)) - set(reads(actor) + writes(actor))


# Looked up only where the object has nothing of that name, so a subclass may use any of them for its own ends.
_COMPUTED: dict[str, Callable[[nn.Module], object]] = {
    "SEP": lambda _: ".",
    "TARGET_NET_WARNING": lambda _: NO_UPDATER,
    "device": _device,
    "out_keys_source": lambda module: module.list_outputs(),  # type: ignore[operator]
    "vmap_randomness": lambda _: "different",
    "deactivate_vmap": lambda _: False,
    "vectorized": lambda _: True,
    "is_functional": lambda _: False,
    "is_stateless": lambda _: False,
    "target_entropy_buffer": lambda loss: loss.target_entropy,
    "alpha_loss": _sac_alpha_loss,
    "_alpha": lambda loss: loss.alpha,
    "actor_critic": lambda loss: _chained(loss, "actor_network", "value_network"),
    "actor_in_keys": lambda loss: loss.get_submodule("actor_network").in_keys,
    "value_exclusive_keys": _read_by_the_critic_alone,
    "value_network_in_keys": lambda loss: loss.get_submodule("value_network").in_keys,
    "global_value_network": lambda loss: _chained(loss, "local_value_network", "mixer_network"),
    "global_value_network_in_keys": lambda loss: _chained(loss, "local_value_network", "mixer_network").in_keys,
}


def member(module: nn.Module, name: str) -> object:
    """Return a module's tensor or child; failing that, an attribute that TorchRL's class of this kind has."""
    if name in _COMPUTED and not any(
        name in held for held in (children(module), buffers_of(module), parameters_of(module))
    ):
        return _COMPUTED[name](module)
    return nn.Module.__getattr__(module, name)


class RoleKey:
    """An estimator's ``<role>_key``, which is short for ``tensor_keys.<role>``."""

    def __set_name__(self, _: type, name: str) -> None:
        self._role = name.removesuffix("_key")
        self.__doc__ = f"The key ``{self._role}``. Assigning it calls ``set_keys``."

    @overload
    def __get__(self, owner: None, kind: type | None = None) -> Self: ...

    @overload
    def __get__(self, owner: _Keyed, kind: type | None = None) -> Key: ...

    def __get__(self, owner: _Keyed | None, kind: type | None = None) -> Key | Self:
        return self if owner is None else getattr(owner.tensor_keys, self._role)

    def __set__(self, owner: _Keyed, key: Setting) -> None:
        owner.set_keys(**{self._role: key})
