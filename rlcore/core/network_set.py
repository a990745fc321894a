"""The networks of a loss: their roles, their twins and targets, and what they share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias, get_args

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.errors import check_choice
from rlcore.batch.transitions import Frame
from rlcore.core.placement import Placement
from rlcore.functional.host import note_one_off
from rlcore.functional.shapes import InputError
from rlcore.internals import children
from rlcore.networks.calling import reads
from rlcore.networks.network import Network
from rlcore.networks.sequences.memory import POINTWISE
from rlcore.networks.stages import common_beginnings
from rlcore.networks.supply import computed_keys, note_writers
from rlcore.networks.weights.members import Members

Role: TypeAlias = Literal["actor", "critic", "model"]
Trainers: TypeAlias = Literal["actor", "critics", "both"]
Ensemble: TypeAlias = TensorDictModuleBase | Sequence[TensorDictModuleBase] | nn.ModuleList
MOST_MEMBERS = 10_000  # of an ensemble


class NetworkSet:
    """Holds networks as submodules of ``owner``, and follows whatever the user does to them.

    Attributes:
        by_name: each network, under the owner's attribute that holds its module.
        roles: the role of each.
        absent: the names of networks that the owner can have, and was not given.
        updater: what moves the targets, or ``None``.
        awaits_updater: whether there are targets, and the user has not been told that they need an updater.
    """

    def __init__(self, owner: nn.Module, placement: Placement) -> None:
        self._owner = owner
        self._placement = placement
        self.by_name: dict[str, Network] = {}
        self.roles: dict[str, Role] = {}
        self.absent: list[str] = []
        self.updater: object | None = None
        self.awaits_updater = False
        self._separate_from: dict[str, list[Tensor]] = {}
        self._trainers: Trainers = "both"
        self._reach_is_unknown = False

    def add(
        self,
        name: str,
        module: Ensemble,
        output: str | None,
        role: Role,
        copies: int | None,
        target: bool,
        separate_from: Iterable[Tensor],
    ) -> Network:
        """Do the work of ``LossModule.add_network``."""
        check_choice("role", role, get_args(Role))
        given = list(module) if isinstance(module, list | tuple | nn.ModuleList) else [module]
        if (given[:1] != [module] and len(given) != (copies or 1)) or (copies is not None and copies < 1):
            raise InputError(f"{name} has {len(given)} module(s) and num_qvalue_nets is {copies}. Make them agree.")
        earlier = [network.members for other, network in self.by_name.items() if other != name]
        if (copies or 1) > MOST_MEMBERS:
            raise InputError(f"{name} would have {copies} members. Pass a num_qvalue_nets of at most {MOST_MEMBERS}.")
        members = Members(Network.checked_modules(name, given), copies or 1, target, earlier)
        self.by_name[name] = Network(name, members, output, ensemble=copies is not None)
        self.roles[name], self._separate_from[name] = role, list(separate_from)
        vars(self._owner).pop(name, None)
        held = children(self._owner)
        held[name] = members.first
        if members.others:
            held[name + "_others"] = members.others
        if target:
            held["target_" + name] = members.targets
            self.awaits_updater = True
        self._relate()
        return self.by_name[name]

    def replace(self, name: str, module: object) -> None:
        """Put another module in a network's place."""
        if name not in self.by_name:
            raise AttributeError(f"{type(self._owner).__name__} was built with no {name}. Pass it to the constructor.")
        children(self._owner)[name] = self.by_name[name].members.first = Network.checked_modules(name, [module])[0]
        self.renew()

    def with_role(self, role: Role) -> list[Network]:
        """Return the networks that have a role, in the order in which they were added."""
        return [network for name, network in self.by_name.items() if self.roles[name] == role]

    @property
    def actor(self) -> Network | None:
        """The first network that acts."""
        return next(iter(self.with_role("actor")), None)

    @property
    def with_targets(self) -> list[Network]:
        """The networks that have targets."""
        return [network for network in self.by_name.values() if network.targets or network.members.own_targets]

    @property
    def encoder_trained_by(self) -> Trainers:
        """Whose losses train the parameters that actor and critics share."""
        return self._trainers

    @encoder_trained_by.setter
    def encoder_trained_by(self, trainers: Trainers) -> None:
        check_choice("encoder_trained_by", trainers, get_args(Trainers))
        if trainers == "critics" and not any(self._held_back(actor, trainers) for actor in self.with_role("actor")):
            raise InputError(
                "encoder_trained_by is 'critics', and no critic has any of the actor's parameters. Put the encoder in "
                "front of the critic's head too."
            )
        self._trainers = trainers
        self._relate()

    @property
    def separate_losses(self) -> bool:
        """TorchRL's name for ``encoder_trained_by == "actor"``."""
        return self._trainers == "actor"

    @separate_losses.setter
    def separate_losses(self, separate: bool) -> None:
        self.encoder_trained_by = "actor" if separate else "both"

    def choose_trainers(self, separate_losses: bool, trainers: Trainers | None) -> None:
        """Apply a constructor's two ways to say who trains a shared encoder."""
        if separate_losses and trainers not in (None, "actor"):
            raise InputError(f"separate_losses means encoder_trained_by='actor', and that is {trainers!r}. Pass one.")
        self.encoder_trained_by = trainers or ("actor" if separate_losses else "both")

    def _held_back(self, network: Network, trainers: Trainers) -> frozenset[int]:
        """Return the ids of the parameters that a network shares and must not train."""
        actors, others = [actor.members for actor in self.with_role("actor")], []
        if trainers == "actor" and network.members not in actors:  # Among critics, the first trains what they share.
            others = [*actors, *network.members.earlier]
        elif trainers == "critics" and network.members in actors:
            others = [other.members for other in self.by_name.values() if other.members not in actors]
        foreign = [p for other in others for module in other.modules for p in module.parameters()]
        own = [p for module in network.members.modules for p in module.parameters()]
        return frozenset(map(id, own)) & frozenset(map(id, [*foreign, *self._separate_from[network.name]]))

    def _relate(self) -> None:
        """Work out what the networks share, who trains it, and where they are."""
        shared = common_beginnings([module for network in self.by_name.values() for module in network.members.modules])
        networks = sorted(self.by_name.values(), key=lambda network: self.roles[network.name] != "actor")
        note_writers([module for network in networks for module in network.members.modules])
        for network in networks:
            network.facts.shared = shared
            network.facts.detached = self._held_back(network, self._trainers)
            network.facts.suppliers.clear()
        for supplier in [network for network in networks if self.roles[network.name] != "model"]:
            for key, reader in itertools.product(computed_keys(supplier.module), networks):
                if key in reads(reader.module) and not _depends_on(supplier, reader):
                    learns = "actor" not in (self.roles[supplier.name], self.roles[reader.name])
                    reader.facts.suppliers.setdefault(key, (supplier, learns))
        self._reach_is_unknown = self._trainers == "actor" and any(network.facts.detached for network in networks)
        self._placement.follow_weights()

    def release_what_the_actor_detaches(self, frame: Frame) -> None:
        """Let the critics train those shared parameters that the actor's gradient does not reach."""
        actor = self.actor
        if self._reach_is_unknown and actor is not None and actor.facts.known != POINTWISE:  # No stock layer detaches.
            self._release(actor, frame)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _release(self, actor: Network, frame: Frame) -> None:
        note_one_off()
        unreached = set(map(id, actor.module.parameters())) - actor.reached_weights(frame)
        for network in self.with_role("critic"):
            network.facts.detached = frozenset(network.facts.detached) - unreached
        self._reach_is_unknown = False

    def refresh(self) -> None:
        """Follow whatever was done to the user's modules since the last look."""
        for network in self.by_name.values():
            if not network.members.is_current():
                return self.renew()

    def renew(self) -> None:
        """Fit twins, targets and all that is known to the modules as they are now."""
        for network in self.by_name.values():
            network.renew()
        self._relate()


def _depends_on(network: Network, other: Network) -> bool:
    return network is other or any(_depends_on(supplier, other) for supplier, _ in network.facts.suppliers.values())


def network_sets(loss: nn.Module) -> list[NetworkSet]:
    """Return the set of a loss, and those of all losses inside it."""
    held = [vars(module).get("network_set") for module in loss.modules()]
    return [one for one in held if isinstance(one, NetworkSet)]


def target_networks(loss: nn.Module) -> list[Network]:
    """Return the networks that have targets, in a loss and in the losses inside it."""
    return [network for one in network_sets(loss) for network in one.with_targets]
