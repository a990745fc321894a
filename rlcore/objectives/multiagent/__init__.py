"""Losses that are about teams. Every other loss reads a group too, after ``set_group``."""

from rlcore.objectives.multiagent.mappo import IPPOLoss, MAPPOLoss
from rlcore.objectives.multiagent.qmixer import QMixerLoss

__all__ = ["IPPOLoss", "MAPPOLoss", "QMixerLoss"]
