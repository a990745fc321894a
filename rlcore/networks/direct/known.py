"""What is known of torch's, torchrl's and rlcore's own classes without asking them. Anything else is probed."""

from __future__ import annotations

from typing import Any

from tensordict import nn as td
from tensordict.nn.utils import biased_softplus
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchrl import modules as rl
from torchrl.modules.models.utils import SquashDims, Squeeze2dLayer
from torchrl.modules.tensordict_module.probabilistic import (
    SafeProbabilisticModule,
    SafeProbabilisticTensorDictSequential,
)

from rlcore import modules
from rlcore.batch.keys import Key, is_under

WRAPPERS = (td.TensorDictModule, rl.SafeModule, rl.ValueOperator, rl.Actor)
SEQUENCES = (td.TensorDictSequential, rl.SafeSequential, rl.QValueActor, rl.DistributionalQValueActor)
POLICIES = (td.ProbabilisticTensorDictSequential, SafeProbabilisticTensorDictSequential, rl.ProbabilisticActor)
SAMPLERS = (td.ProbabilisticTensorDictModule, SafeProbabilisticModule)
Q_HEADS = (rl.QValueModule, rl.DistributionalQValueModule)
MEMORIES = (rl.LSTMModule, rl.GRUModule)
BATCH_NORMS = (_BatchNorm, rl.BatchRenorm1d)
_LIBRARIES = ("torch", "tensordict", "torchrl", "rlcore")
_SINCE_0_15 = ("FlowMatchingModel", "FlowMatchingPolicy", "OneStepModel", "OneStepPolicy")
# In eval mode each of these computes a step from that step alone.
_STEP_BY_STEP = frozenset(
    (
        *(*WRAPPERS, *SEQUENCES, *POLICIES, *SAMPLERS, *Q_HEADS, td.TensorDictParams),
        *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Linear, nn.LazyLinear, nn.Embedding),
        *(nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.Sigmoid, nn.Softplus, nn.Mish, nn.Dropout),
        *(
            nn.Conv2d,
            nn.MaxPool2d,
            nn.AvgPool2d,
            nn.Flatten,
            nn.Unflatten,
            nn.LayerNorm,
            nn.BatchNorm1d,
            nn.BatchNorm2d,
        ),
        *(rl.MLP, rl.ConvNet, rl.MultiAgentMLP, rl.MultiAgentConvNet, rl.NoisyLinear, rl.QMixer, rl.VDNMixer),
        *(rl.TanhModule, rl.DistributionalDQNnet, SquashDims, Squeeze2dLayer, td.NormalParamExtractor, biased_softplus),
        *(modules.COMACritic, modules.ImplicitQuantiles, modules.JointCritic, modules.QPLEXMixer, modules.QuantileMean),
        *[getattr(rl, name) for name in _SINCE_0_15 if hasattr(rl, name)],
    )
)


def has_batch_norm(module: nn.Module) -> bool:
    """Say whether the module has one of the layers that are known to take statistics over their batch."""
    return any(isinstance(layer, BATCH_NORMS) for layer in module.modules())


def _has_foreign_code(layer: nn.Module) -> bool:
    """Say whether a ``forward`` that the libraries did not write runs in the layer.

    A hook does not count. Most only record, and a probe would show them made-up steps.
    """
    forward = type(layer).forward
    source = getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)
    return "forward" in vars(layer) or str(source).partition(".")[0] not in _LIBRARIES


def _is_known(layer: Any, kinds: Any) -> bool:
    wraps_a_function = type(layer) in WRAPPERS and not isinstance(layer.module, nn.Module)
    return type(layer) in kinds and not _has_foreign_code(layer) and not wraps_a_function


def works_step_by_step(module: nn.Module) -> bool:
    """Say whether the module is made of layers that never let one step affect another, batch norms aside."""
    return all(_is_known(layer, _STEP_BY_STEP) for layer in module.modules())


def remembered_inputs(module: Any) -> set[Key] | None:
    """Return the inputs that enter the memory of a plain sequence with torchrl's recurrent modules, or ``None``."""
    remembered: set[Key] = set()
    for member in reversed(_members(module)):
        if _is_known(member, MEMORIES) and not any(getattr(rnn, "bidirectional", False) for rnn in member.children()):
            remembered |= set(member.in_keys)
        elif not works_step_by_step(member):
            return None
        elif any(is_under(a, b) or is_under(b, a) for a in remembered for b in member.out_keys):
            remembered |= set(member.in_keys)
    return remembered


def _members(module: Any) -> list[Any]:
    if _is_known(module, SEQUENCES + POLICIES):
        return [member for child in module.module._modules.values() for member in _members(child)]
    return [module]
