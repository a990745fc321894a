"""Mixers, critics and heads that torchrl lacks. Each works on plain tensors: wrap it in a ``TensorDictModule``."""

from rlcore.modules.critics import COMACritic, JointCritic
from rlcore.modules.heads import ImplicitQuantiles, QuantileMean
from rlcore.modules.mixers import QPLEXMixer

__all__ = ["COMACritic", "ImplicitQuantiles", "JointCritic", "QPLEXMixer", "QuantileMean"]
