"""Calls torchrl's flow policies in other ways than they act: for a velocity, or on noise that the loss has drawn."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import cast

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame
from rlcore.networks.calling import reads
from rlcore.networks.known import projects_only
from rlcore.networks.network import Network
from rlcore.networks.weights.members import Members


def _members(sequence: nn.Module) -> list[nn.Module]:
    holder = sequence.get_submodule("module")
    return list(holder.values() if isinstance(holder, nn.ModuleDict) else cast(nn.ModuleList, holder))


def unnested(policy: nn.Module) -> list[nn.Module]:
    """Return the sequences around a policy's last module, from the outside in, and then that module."""
    if isinstance(policy, TensorDictSequential) and len(policy):
        return [policy, *unnested(_members(policy)[-1])]
    return [policy]


def model_of(policy: nn.Module) -> nn.Module:
    """Return the module on plain tensors with which a policy ends."""
    return unnested(policy)[-1].get_submodule("module")


def observations_of(policy: nn.Module) -> list[Key]:
    """Return what a policy reads, less its noise."""
    noise = reads(unnested(policy)[-1])[1:]
    return [key for key in reads(policy) if key not in noise]


def check_policy(name: str, policy: nn.Module, is_flow: bool) -> None:
    """Refuse a policy whose last module cannot be called as the loss must call it."""
    *sequences, head = unnested(policy)
    model = head.module if isinstance(head, TensorDictModule) else None
    needed = ("action_dim", "velocity") if is_flow else ("action_dim", "low", "high")
    fits = isinstance(model, nn.Module) and all(hasattr(model, one) for one in needed)
    if not (fits and (is_flow or "clamp" in inspect.signature(model_of(policy).forward).parameters)):
        raise TypeError(
            f"{name} ends in a {type(head).__name__}. Pass a {'FlowMatchingPolicy' if is_flow else 'OneStepPolicy'} "
            "of torchrl.modules, or a TensorDictSequential of encoders that ends in one."
        )
    for part in (*sequences, head):
        if type(part).forward not in (TensorDictSequential.forward, TensorDictModule.forward) or not projects_only(
            part
        ):
            raise TypeError(
                f"{name} has a {type(part).__name__} with hooks or a forward of its own, which the loss does not run. "
                "Move that code into an encoder in front of the policy, or into the policy's network."
            )


def with_other_head(
    policy: nn.Module, inputs: Sequence[Key], output: Key, method: str | None, options: dict[str, object] | None
) -> TensorDictModuleBase:
    """Return the policy's encoders, followed by a method of its model on the observation and ``inputs``."""
    *sequences, head = unnested(policy)
    encoders = [one for outer in sequences for one in _members(outer)[:-1]]
    last = TensorDictModule(model_of(policy), [reads(head)[0], *inputs], [output], method=method, method_kwargs=options)
    return TensorDictSequential(*encoders, last) if encoders else last


class Rearranged:
    """A module that is made of a network's parts, and that is called under that network's terms."""

    def __init__(self, network: Network, module: TensorDictModuleBase) -> None:
        self._whole = network
        self._own = Network(network.name, Members([module], 1, False))

    def __call__(self, frame: Frame, entries: dict[Key, Tensor]) -> Frame:
        """Return the frame with ``entries`` and the module's outputs."""
        whole, own = self._whole, self._own
        if own.module.training != whole.module.training:
            own.module.training = whole.module.training
        own.facts.shared = whole.facts.shared
        own.facts.detached = whole.facts.detached
        return own.run(frame.with_entries(entries))
