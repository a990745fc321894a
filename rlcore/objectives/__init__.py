"""Losses, under the names that ``torchrl.objectives`` gives them."""

from typing import TYPE_CHECKING

from rlcore.compat.types import explain_failed_imports, missing_name
from rlcore.objectives.a2c import A2CLoss
from rlcore.objectives.act import ACTLoss
from rlcore.objectives.awac import AWACLoss
from rlcore.objectives.bc import BCLoss
from rlcore.objectives.combined import CombinedLoss
from rlcore.objectives.common import AUTO_LOSS_MASK_KEYS, LossModule
from rlcore.objectives.cql import CQLLoss, DiscreteCQLLoss
from rlcore.objectives.crossq import CrossQLoss
from rlcore.objectives.ddpg import DDPGLoss
from rlcore.objectives.decision_transformer import DTLoss, OnlineDTLoss
from rlcore.objectives.diffusion_bc import DiffusionBCLoss
from rlcore.objectives.dqn import DistributionalDQNLoss, DQNLoss
from rlcore.objectives.dreamer import DreamerActorLoss, DreamerModelLoss, DreamerValueLoss
from rlcore.objectives.fql import FQLLoss
from rlcore.objectives.gail import GAILLoss
from rlcore.objectives.iql import DiscreteIQLLoss, IQLLoss
from rlcore.objectives.mpo import MPOLoss
from rlcore.objectives.multiagent import (
    COMALoss,
    FACMACLoss,
    HAPPOLoss,
    IPPOLoss,
    MADDPGLoss,
    MAPPOLoss,
    QMixerLoss,
    QPLEXLoss,
    QTRANLoss,
    WeightedQMixerLoss,
)
from rlcore.objectives.munchausen import MunchausenDQNLoss
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from rlcore.objectives.quantile_dqn import QuantileDQNLoss
from rlcore.objectives.redq import REDQLoss
from rlcore.objectives.reinforce import ReinforceLoss
from rlcore.objectives.rnd import RNDLoss
from rlcore.objectives.sac import DiscreteSACLoss, SACLoss
from rlcore.objectives.td3 import TD3BCLoss, TD3Loss
from rlcore.objectives.tqc import TQCLoss
from rlcore.objectives.utils import (
    HardUpdate,
    KLAdaptiveLR,
    SoftUpdate,
    TargetNetUpdater,
    ValueEstimators,
    default_value_kwargs,
    distance_loss,
    group_optimizers,
    hold_out_net,
    hold_out_params,
    next_state_value,
)
from rlcore.objectives.value_loss import ValueLoss

__all__ = [
    "AUTO_LOSS_MASK_KEYS",
    "A2CLoss",
    "ACTLoss",
    "AWACLoss",
    "BCLoss",
    "COMALoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CombinedLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DTLoss",
    "DiffusionBCLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "DreamerActorLoss",
    "DreamerModelLoss",
    "DreamerValueLoss",
    "FACMACLoss",
    "FQLLoss",
    "GAILLoss",
    "HAPPOLoss",
    "HardUpdate",
    "IPPOLoss",
    "IQLLoss",
    "KLAdaptiveLR",
    "KLPENPPOLoss",
    "LossModule",
    "MADDPGLoss",
    "MAPPOLoss",
    "MPOLoss",
    "MunchausenDQNLoss",
    "OnlineDTLoss",
    "PPOLoss",
    "QMixerLoss",
    "QPLEXLoss",
    "QTRANLoss",
    "QuantileDQNLoss",
    "REDQLoss",
    "RNDLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TargetNetUpdater",
    "TransitionKeys",
    "ValueEstimators",
    "ValueLoss",
    "WeightedQMixerLoss",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
    "hold_out_net",
    "hold_out_params",
    "next_state_value",
]


explain_failed_imports(__name__)

if not TYPE_CHECKING:  # A type checker should go on refusing the names that it does not know.

    def __getattr__(name: str) -> object:
        raise missing_name(__name__, name)
