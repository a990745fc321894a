"""Several losses as one."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlcore.batch.entries import without_stale_graph
from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.batch.keys import Key, Setting, is_under, join, parts
from rlcore.functional.shapes import InputError
from rlcore.networks.declared import NetworkDeclarations
from rlcore.networks.network import Network
from rlcore.networks.sharing import shared_modules, sharing_between_losses
from rlcore.objectives.common import SHARED_SETTINGS, LossModule, Outputs

__all__ = ["CombinedLoss"]


class _Weights(Mapping[str, Tensor]):
    """A combined loss's weights, by name. Assigning one changes it in place."""

    def __init__(self, owner: CombinedLoss) -> None:
        self._owner = owner

    def _attribute(self, name: str) -> str:
        if name not in self._owner.losses:
            raise UnknownNameError(f"CombinedLoss: no loss is named {name!r}. {nearest(name, self._owner.losses)}")
        return f"weight_{name}"

    def __getitem__(self, name: str) -> Tensor:
        weight: Tensor = getattr(self._owner, self._attribute(name))
        return weight

    def __setitem__(self, name: str, value: float | Tensor) -> None:
        setattr(self._owner, self._attribute(name), value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner.losses)

    def __len__(self) -> int:
        return len(self._owner.losses)


def _is_reserved(name: str) -> bool:
    # Under a name that starts like a loss's output, diagnostics would be minimised.
    return not name.isidentifier() or hasattr(nn.ModuleDict(), name) or f"{name}_".startswith("loss_")


def _renamed(name: str, key: str) -> str:
    return f"loss_{name}{key[4:]}" if key == "loss" or key.startswith("loss_") else f"{name}_{key}"


class CombinedLoss(LossModule):
    """``sum_k weight_k loss_k``, of named losses that read the same batch.

    The loss named "bc" returns its ``loss_x``, weighted, as ``loss_bc_x``, and any other ``y`` as ``bc_y``. Where
    losses write the same priority entry, each one's goes to ``<name>_td_error``, and the entry gets each step's
    largest.

    >>> from rlcore import toy
    >>> from rlcore.objectives import BCLoss, ClipPPOLoss
    >>> actor = toy.gaussian_actor()
    >>> loss = CombinedLoss({"ppo": ClipPPOLoss(actor, toy.state_critic()), "bc": BCLoss(actor)}, {"bc": 0.5})
    >>> loss.weights["bc"] = 0.1
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        losses: the losses by name.
        weights: a weight for some of them; the others have 1.
    """

    def __init__(self, losses: Mapping[str, LossModule], weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        if not isinstance(losses, Mapping) or not losses:
            raise TypeError("CombinedLoss: pass the losses by name, such as {'ppo': ppo_loss, 'bc': bc_loss}.")
        for name, loss in losses.items():
            if not isinstance(loss, LossModule) or _is_reserved(name):
                raise TypeError(
                    f"CombinedLoss: {name!r} is a {type(loss).__name__}. Pass rlcore losses under plain, "
                    "unreserved names."
                )
        self.losses = nn.ModuleDict(losses)
        self._shared: tuple[Sequence[object], list[nn.Module]] = ([], [])
        self.add_coefficients(**{f"weight_{name}": 1.0 for name in losses})
        self._follow_the_networks()
        self.weights = weights or {}
        self._not_in_total = tuple(_renamed(name, key) for name, loss in losses.items() for key in loss._not_in_total)
        self._merge([(name, dict.fromkeys(map(str, loss.out_keys))) for name, loss in losses.items()])

    @property
    def weights(self) -> _Weights:
        """The weights by name, which may be assigned during training."""
        return _Weights(self)

    @weights.setter
    def weights(self, weights: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            self.weights[name] = weight

    def __getitem__(self, name: str) -> Any:
        self.weights[name]
        return self.losses[name]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in SHARED_SETTINGS and "losses" in self._modules:
            for loss in self._parts().values():
                setattr(loss, name, value)

    def _keep_up(self) -> None:
        for loss in self._parts().values():
            loss._keep_up()
        self._follow_the_networks()

    def _parts(self) -> dict[str, Any]:
        return dict(self.losses.items())

    def forward(self, tensordict: Any = None, *args: Tensor, **tensors: Tensor) -> Any:
        """Return every loss's outputs under flat names."""
        if tensordict is None or isinstance(tensordict, Tensor):
            return self._as_tuple(
                self.forward(self._from_keywords(() if tensordict is None else (tensordict, *args), tensors))
            )
        if torch.compiler.is_compiling():
            return self._call_each(tensordict)
        self._follow_the_networks()
        with sharing_between_losses(self._shared_modules()):
            return self._call_each(tensordict)

    def _shared_modules(self) -> list[nn.Module]:
        networks = self._all_networks()
        facts = [network.facts for network in networks]
        if len(facts) != len(self._shared[0]) or not all(map(operator.is_, facts, self._shared[0])):
            modules = [module for network in networks for module in network.members.modules]
            self._shared = (facts, shared_modules(modules, [module for one in facts for module in one.shared]))
        return self._shared[1]

    def _all_networks(self) -> list[Network]:
        held = [
            one._all_networks() if isinstance(one, CombinedLoss) else one._networks.values()
            for one in self._parts().values()
        ]
        return [network for networks in held for network in networks]

    def _call_each(self, tensordict: TensorDictBase) -> TensorDictBase:
        results, priorities = [], {}  # type: ignore[var-annotated]
        source = self._without_stale_graphs(tensordict)
        for name, loss in self._parts().items():
            # Each loss writes into a copy, and so cannot see or overwrite what another wrote.
            keys = loss._priority_keys()
            batch = source.copy() if keys else source
            out = loss(batch)
            out = out[0] if isinstance(out, tuple) else out
            weight = getattr(self, f"weight_{name}")
            weighted = {
                key: value * weight.to(value.dtype)
                for key, value in out.items()
                if _renamed("", key).startswith("loss")
            }
            results.append((name, {**dict(out.items()), **weighted}))
            for key in keys:
                written = batch.get(key, None)
                if written is not None and written is not tensordict.get(key, None):
                    priorities.setdefault(key, {})[name] = written
        for key, errors in priorities.items():
            self._write_priorities(tensordict, key, errors)
        return self._pack(self._select(self._merge(results)), tensordict)

    def _without_stale_graphs(self, batch: TensorDictBase) -> TensorDictBase:
        """Detach stored results that reach any of the losses' networks. Each loss alone knows only its own."""
        if not isinstance(batch, TensorDictBase) or not batch.requires_grad:
            return batch
        declared = NetworkDeclarations(self._modules_in_use, self._action_keys, self.parameters)
        batch, results = batch.copy(), self._result_keys()
        for key, value in list(batch.items(True, True)):
            if value.requires_grad and any(is_under(key, result) for result in results):
                batch.set(key, without_stale_graph(value, declared))
        return batch

    def _result_keys(self) -> list[Key]:
        return [key for loss in self._parts().values() for key in loss._result_keys()]

    def _write_priorities(self, batch: TensorDictBase, key: Key, errors: dict[str, Tensor]) -> None:
        largest = next(iter(errors.values()))
        if len(errors) > 1:
            holder = batch.get(parts(key)[:-1]) if len(parts(key)) > 1 else batch
            largest = torch.stack([error.reshape(*holder.batch_size, -1).amax(-1) for error in errors.values()]).amax(0)
            for name, error in errors.items():
                self._write(batch, join(parts(key)[:-1], f"{name}_{parts(key)[-1]}"), error)
        self._write(batch, key, largest)

    @staticmethod
    def _merge(results: list[tuple[str, Outputs]]) -> Outputs:
        merged: Outputs = {}
        for name, outputs in results:
            for key, value in outputs.items():
                if _renamed(name, key) in merged:
                    raise InputError(f"two outputs would be named {_renamed(name, key)!r}. Rename the loss {name!r}.")
                merged[_renamed(name, key)] = value
        return merged

    def _priority_keys(self) -> list[Key]:
        keys = [(name, key) for name, loss in self._parts().items() for key in loss._priority_keys()]
        own = [join(parts(key)[:-1], f"{name}_{parts(key)[-1]}") for name, key in keys]
        return list(dict.fromkeys([key for _, key in keys] + own))

    def _actor_terms(self) -> list[str]:
        return [_renamed(name, key) for name, loss in self._parts().items() for key in loss._actor_terms()]

    def _roles(self) -> list[str]:
        return [role for loss in self._parts().values() for role in loss._roles()]

    def set_keys(self, **keys: Setting) -> None:
        """Set each key in every loss that accepts it."""
        for role in keys:
            if role not in self._roles():
                raise UnknownNameError(
                    f"CombinedLoss: no loss accepts the key {role!r}. {nearest(role, set(self._roles()))}"
                )
        for loss in self._parts().values():
            loss.set_keys(**{role: key for role, key in keys.items() if role in loss._roles()})

    def set_group(self, group: Key) -> None:
        """Set the group of every loss."""
        for loss in self._parts().values():
            loss.set_group(group)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        """Replace the estimator of every loss that has one."""
        if isinstance(value_type, nn.Module):
            raise TypeError("CombinedLoss: losses cannot share one estimator. Pass its name or its class.")
        for loss in self._parts().values():
            if loss.value_estimator is not None or isinstance(loss, CombinedLoss):
                loss.make_value_estimator(value_type, **hyperparams)
        return self

    def reset(self) -> None:
        """Reset every loss."""
        for loss in self._parts().values():
            loss.reset()

    def _modules_in_use(self) -> list[Any]:
        return [module for loss in self._parts().values() for module in loss._modules_in_use()]

    def _input_keys(self) -> list[Key]:
        return [key for loss in self._parts().values() for key in loss.in_keys]

    def _output_keys(self) -> list[Key]:
        return [_renamed(name, key) for name, loss in self._parts().items() for key in loss.out_keys]
