"""TorchRL's module name for ``TD3BCLoss``."""

from rlcore.objectives.td3 import TD3BCLoss

__all__ = ["TD3BCLoss"]
