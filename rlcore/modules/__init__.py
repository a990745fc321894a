"""Agents, mixers, critics and heads that torchrl lacks. Each takes plain tensors: wrap it in a ``TensorDictModule``."""

from rlcore.modules.agents import AgentMLP, RecurrentAgent
from rlcore.modules.critics import COMACritic, JointCritic
from rlcore.modules.heads import ImplicitQuantiles, QuantileMean
from rlcore.modules.mixers import QMIXMixer, QPLEXMixer
from rlcore.modules.normalizers import NormalizedValueHead, Standardizer

__all__ = [
    "AgentMLP",
    "COMACritic",
    "ImplicitQuantiles",
    "JointCritic",
    "NormalizedValueHead",
    "QMIXMixer",
    "QPLEXMixer",
    "QuantileMean",
    "RecurrentAgent",
    "Standardizer",
]
