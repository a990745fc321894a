"""How a loss holds its networks: ensembles, targets, TorchRL's ``*_params`` views, and the state dict."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, get_args

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlcore.batch.errors import check_choice
from rlcore.batch.keys import parts
from rlcore.compat import state_dict as torchrl_state
from rlcore.core.reader import KeyedModule
from rlcore.functional.shapes import InputError
from rlcore.networks.calling import samplers
from rlcore.networks.members import Members
from rlcore.networks.network import Network
from rlcore.networks.sharing import shared_modules

Trainers = Literal["actor", "critics", "both"]
STATE_FORMAT = 1
_FORMAT_KEY = "_format"


def _is_accessory(value: Any) -> bool:
    """Say whether it is a module, such as a value normaliser, that has no networks of its own to follow."""
    return isinstance(value, nn.Module) and not isinstance(value, KeyedModule | nn.ModuleList | nn.ModuleDict)


def _has_cpu_tensors(module: nn.Module) -> bool:
    return any(x.is_cpu for x in (*module.parameters(), *module.buffers()))


class _ParamsView:
    """``loss.<name>_params`` or ``loss.target_<name>_params``: the real tensors, gathered on each access."""

    def __init__(self, name: str, target: bool) -> None:
        self.name, self.target = name, target

    def __get__(self, owner: NetworkOwner | None, _: type | None = None) -> Any:
        if owner is None:
            return self
        network = owner._networks.get(self.name)
        if network is None:
            return None
        owner._keep_up()
        holders = network.targets if self.target and network.targets else network.members.holders
        views = [TensorDict.from_module(holder) for holder in holders]
        if self.target and not network.targets:
            views = [view.data for view in views]
        elif not self.target and network.facts.detached:
            held = network.facts.detached
            views = [view.apply(lambda x: x.detach() if id(x) in held else x, filter_empty=False) for view in views]
        if not network.ensemble:
            return views[0]
        seen: set[int] = set()  # An optimiser must get a tied trunk once.
        for index, view in enumerate(views):
            leaves = dict(view.items(True, True))
            repeated = [key for key, leaf in leaves.items() if id(leaf) in seen]
            views[index] = view.exclude(*repeated) if repeated else view
            seen.update(map(id, leaves.values()))
        return TensorDict({str(index): view for index, view in enumerate(views)})


class NetworkOwner(KeyedModule):
    """The part of a loss that holds networks."""

    _unused_by_torchrl: tuple[str, ...] = ()  # Entries that it saves and that have no effect on its numbers.

    def __init__(self) -> None:
        super().__init__()
        self._networks: dict[str, Network] = {}
        self._separate_from: dict[str, list[Tensor]] = {}
        self._encoder_trained_by: Trainers = "both"
        self._updater: Any = None
        self.register_buffer(_FORMAT_KEY, torch.tensor(STATE_FORMAT))

    def add_network(
        self,
        name: str,
        module: Any,
        output: str | None = None,
        *,
        copies: int | None = None,
        target: bool = False,
        separate_from: Iterable[Tensor] = (),
    ) -> Network:
        """Hold ``module`` as the attribute ``name``, and return the ``Network`` that calls it.

        Args:
            output: the accepted key that names its output.
            copies: the size of an ensemble. One module leads twins of itself; a list is taken as it is.
            target: keep a target, which a ``SoftUpdate`` or ``HardUpdate`` moves.
            separate_from: parameters that this network shares and must not train.
        """
        listed = isinstance(module, list | tuple | nn.ModuleList)
        members = list(module) if listed else [module]
        if (listed and len(members) != (copies or 1)) or (copies is not None and copies < 1):
            raise InputError(f"{name} has {len(members)} module(s) and num_qvalue_nets is {copies}. Make them agree.")
        Network.check_modules(name, members)
        earlier = [network.members for other, network in self._networks.items() if other != name]
        network = Network(name, Members(members, copies or 1, target, earlier), output, ensemble=copies is not None)
        self._modules[name] = members[0]
        if network.members.others:
            self._modules[name + "_others"] = network.members.others
        if target:
            self._modules["target_" + name] = network.targets
        self._networks[name], self._separate_from[name] = network, list(separate_from)
        self._relate()
        self._add_views(name)
        return network

    @property
    def encoder_trained_by(self) -> Trainers:
        """Whose losses train the parameters that actor and critics share: "actor", "critics" or "both"."""
        return self._encoder_trained_by

    @encoder_trained_by.setter
    def encoder_trained_by(self, trainers: Trainers) -> None:
        check_choice("encoder_trained_by", trainers, get_args(Trainers))
        if trainers == "critics" and not self._held_back("actor_network", trainers):
            raise InputError(
                "encoder_trained_by is 'critics', and no critic has any of the actor's parameters. Put the encoder in "
                "front of the critic's head too."
            )
        self._encoder_trained_by = trainers
        self._relate()

    @property
    def separate_losses(self) -> bool:
        """TorchRL's name for ``encoder_trained_by == "actor"``."""
        return self._encoder_trained_by == "actor"

    @separate_losses.setter
    def separate_losses(self, separate: bool) -> None:
        self.encoder_trained_by = "actor" if separate else "both"

    def _choose_trainers(self, separate_losses: bool, trainers: Trainers | None) -> None:
        if separate_losses and trainers not in (None, "actor"):
            raise InputError(f"separate_losses means encoder_trained_by='actor', and that is {trainers!r}. Pass one.")
        self.encoder_trained_by = trainers or ("actor" if separate_losses else "both")

    def _held_back(self, name: str, trainers: Trainers) -> frozenset[int]:
        """Return the ids of the parameters that a network shares and must not train."""
        if name not in self._networks:
            return frozenset()
        members = self._networks[name].members
        others = members.earlier if trainers == "actor" else []
        if trainers == "critics" and name == "actor_network":
            others = [network.members for other, network in self._networks.items() if other != name]
        foreign = [p for other in others for module in other.modules for p in module.parameters()]
        own = [p for module in members.modules for p in module.parameters()]
        return frozenset(map(id, own)) & frozenset(map(id, foreign + self._separate_from[name]))

    def _relate(self) -> None:
        """Work out what the networks share, who trains it, and where they are."""
        shared = shared_modules([module for network in self._networks.values() for module in network.members.modules])
        actor = self._networks.get("actor_network")
        drawn = [] if actor is None else [key for one in samplers(actor.module) for key in one.dist_sample_keys]
        for name, network in self._networks.items():
            facts = network.facts
            facts.shared, facts.detached, facts.supplier = shared, self._held_back(name, self._encoder_trained_by), None
            if actor is not None and network is not actor:
                computed = [key for key in actor.module.out_keys if key not in drawn and "action" not in parts(key)]
                facts.supplier = actor if any(key in computed for key in network.module.in_keys) else None
        self._follow_the_networks()

    def _keep_up(self) -> None:
        if not all(network.members.is_current() for network in self._networks.values()):
            self._renew()

    def _renew(self) -> None:
        for network in self._networks.values():
            network.renew()
        self._relate()

    def _follow(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Also move what else the loss has of its own, such as ``log_alpha`` or a value normaliser."""
        moved = super()._follow(device, dtype)
        if moved:
            nn.Module._apply(self, lambda x: x if x.device == device else x.to(device), recurse=False)
            held = [part for network in self._networks.values() for part in (network.module, network.members.others)]
            for child in self.children():
                if _is_accessory(child) and not any(child is part for part in held):
                    child.to(device)
        return moved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._renew()
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the networks, which their targets have too."""
        super().train(mode)
        for network in self._networks.values():
            network.members.mode = mode
        return self

    def convert_to_functional(
        self,
        module: Any,
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Sequence[Tensor] | None = None,
    ) -> None:
        """TorchRL's name for ``add_network``. Its views of a single network work with ``to_module``."""
        if not hasattr(module, "in_keys") and isinstance(module, nn.Module):
            module.in_keys, module.out_keys = [], []  # type: ignore[assignment]
        self.add_network(
            module_name,
            module,
            copies=expand_dim,
            target=create_target_params,
            separate_from=compare_against or (),
        )

    @classmethod
    def _add_views(cls, name: str) -> None:
        for attribute, target in ((f"{name}_params", False), (f"target_{name}_params", True)):
            if not hasattr(cls, attribute):
                setattr(cls, attribute, _ParamsView(name, target))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self._networks:  # Another process has not run the constructor that adds them.
            self._add_views(name)

    def __setattr__(self, name: str, value: Any) -> None:
        network = self.__dict__.get("_networks", {}).get(name)
        if network is not None:
            Network.check_modules(name, [value])
        super().__setattr__(name, value)
        if network is not None:
            network.members.first = value
            self._renew()
        elif _is_accessory(value) and self._place[0].type != "cpu" and _has_cpu_tensors(value):
            value.to(self._place[0])

    def _modules_in_use(self) -> list[Any]:
        return [network.module for network in self._networks.values()]

    def _target_networks(self) -> list[Network]:
        """The networks that have targets, in this loss and in the losses inside it."""
        owners = [module for module in self.modules() if isinstance(module, NetworkOwner)]
        return [network for owner in owners for network in owner._networks.values() if network.targets]

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._keep_up()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._keep_up()
        errors: list[str] = rest[-1]
        if torchrl_state.is_torchrl(state, prefix, _FORMAT_KEY):
            own = self.state_dict()
            for name in self._unused_by_torchrl:
                state.pop(prefix + name, None)
            kept = [
                key
                for key in own
                if key == _FORMAT_KEY
                or key in self._coefficients
                or key.startswith(("_value_estimator.", "_others.0."))
            ]
            torchrl_state.translate(state, prefix, own, self._homes(), kept, errors)
        elif int(state.get(prefix + _FORMAT_KEY, STATE_FORMAT)) > STATE_FORMAT:
            raise ValueError(f"{type(self).__name__}: this state dict comes from a newer rlcore. Upgrade rlcore.")
        super()._load_from_state_dict(state, prefix, *rest)

    def _homes(self) -> dict[str, list[str]]:
        """For each of TorchRL's stacks of parameters, where its members are in this loss's state dict."""
        homes = {}
        for name, network in self._networks.items():
            homes[f"{name}_params"] = [name, *[f"{name}_others.{i}" for i in range(network.members.count - 1)]]
            if network.targets:
                homes[f"target_{name}_params"] = [f"target_{name}.{i}" for i in range(len(network.targets))]
        return homes
