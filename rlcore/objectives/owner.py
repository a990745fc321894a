"""How a loss holds its networks: ensembles, targets, TorchRL's ``*_params`` views, and the state dict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlcore.compat import state_dict as torchrl_state
from rlcore.functional.shapes import InputError
from rlcore.networks import copies as copying
from rlcore.networks.network import Network
from rlcore.objectives.keyed import KeyedModule

STATE_FORMAT = 1
_FORMAT_KEY = "_format"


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
        network.build()
        if self.target:
            views = [TensorDict.from_module(member) for member in network.targets or network.members]
            views = views if network.targets else [view.data for view in views]
        else:
            views = [network.stand_ins(member) for member in network.members]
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
            copies: the size of an ensemble. One module leads copies of itself; a list is taken as it is.
            target: keep a target copy, which a ``SoftUpdate`` or ``HardUpdate`` moves.
            separate_from: parameters that this network shares and must not train.
        """
        listed = isinstance(module, list | tuple | nn.ModuleList)
        members = list(module) if listed else [module]
        if (listed and len(members) != (copies or 1)) or (copies is not None and copies < 1):
            raise InputError(f"{name} has {len(members)} module(s) and num_qvalue_nets is {copies}. Make them agree.")
        Network.check_modules(name, members)
        shared = list(self.parameters())
        members += [copying.make_member(module, shared) for _ in range((copies or 1) - len(members))]
        network = Network(name, members, output, ensemble=copies is not None)
        self._modules[name] = members[0]
        if len(members) > 1:
            self._modules[name + "_others"] = nn.ModuleList(members[1:])
        if target:
            self._modules["target_" + name] = copying.make_target(members)
        foreign = {id(parameter) for parameter in separate_from}
        detached = [p for member in members for p in member.parameters() if id(p) in foreign]
        self._networks[name] = network.finish(self._modules.get("target_" + name), detached)
        self._add_views(name)
        return network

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
        super().__setattr__(name, value)
        network = self.__dict__.get("_networks", {}).get(name)
        if network is not None:
            network.lead_with(value)

    def _modules_in_use(self) -> list[Any]:
        return [network.module for network in self._networks.values()]

    def _target_networks(self) -> list[Network]:
        """The networks that have targets, in this loss and in the losses inside it."""
        owners = [module for module in self.modules() if isinstance(module, NetworkOwner)]
        return [network for owner in owners for network in owner._networks.values() if network.targets]

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for network in self._networks.values():
            network.build()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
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
            homes[f"{name}_params"] = [name, *[f"{name}_others.{i}" for i in range(len(network.members) - 1)]]
            if network.targets:
                homes[f"target_{name}_params"] = [f"target_{name}.{i}" for i in range(len(network.targets))]
        return homes
