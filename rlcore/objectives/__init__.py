"""Losses, under the names that ``torchrl.objectives`` gives them."""

from typing import TYPE_CHECKING

from rlcore.compat.left_out import explain_failed_imports, missing_name
from rlcore.objectives.a2c import A2CLoss
from rlcore.objectives.act import ACTLoss
from rlcore.objectives.awac import AWACLoss
from rlcore.objectives.bc import BCLoss
from rlcore.objectives.combined import CombinedLoss
from rlcore.objectives.common import AUTO_LOSS_MASK_KEYS, LossModule, add_random_module
from rlcore.objectives.cql import CQLLoss, DiscreteCQLLoss
from rlcore.objectives.crossq import CrossQLoss
from rlcore.objectives.ddpg import DDPGLoss
from rlcore.objectives.decision_transformer import DTLoss, OnlineDTLoss
from rlcore.objectives.diffusion_bc import DiffusionBCLoss
from rlcore.objectives.dqn import DistributionalDQNLoss, DQNLoss
from rlcore.objectives.dreamer import DreamerActorLoss, DreamerModelLoss, DreamerValueLoss
from rlcore.objectives.dreamer_v3 import (
    DreamerV3ActorLoss,
    DreamerV3Loss,
    DreamerV3ModelLoss,
    DreamerV3ValueLoss,
    categorical_kl_balanced,
    categorical_kl_terms,
    symexp,
    symlog,
    two_hot_cross_entropy,
    two_hot_decode,
    two_hot_encode,
)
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
from rlcore.objectives.pilco import ExponentialQuadraticCost
from rlcore.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from rlcore.objectives.quantile_dqn import QuantileDQNLoss
from rlcore.objectives.redq import REDQLoss
from rlcore.objectives.reinforce import ReinforceLoss
from rlcore.objectives.rnd import RNDLoss
from rlcore.objectives.sac import DiscreteSACLoss, SACLoss
from rlcore.objectives.td3 import TD3BCLoss, TD3Loss
from rlcore.objectives.tdmpc2 import TdMpc2Loss
from rlcore.objectives.tqc import TQCLoss
from rlcore.objectives.transitive_q import TransitiveQLoss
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
from rlcore.objectives.world_model_loss import WorldModelLoss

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
    "DreamerV3ActorLoss",
    "DreamerV3Loss",
    "DreamerV3ModelLoss",
    "DreamerV3ValueLoss",
    "DreamerValueLoss",
    "ExponentialQuadraticCost",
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
    "TdMpc2Loss",
    "TransitionKeys",
    "TransitiveQLoss",
    "ValueEstimators",
    "ValueLoss",
    "WeightedQMixerLoss",
    "WorldModelLoss",
    "add_random_module",
    "categorical_kl_balanced",
    "categorical_kl_terms",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
    "hold_out_net",
    "hold_out_params",
    "next_state_value",
    "symexp",
    "symlog",
    "two_hot_cross_entropy",
    "two_hot_decode",
    "two_hot_encode",
]


explain_failed_imports()

if not TYPE_CHECKING:  # A type checker should go on refusing the names that it does not know.

    def __getattr__(name: str) -> object:
        raise missing_name(name)
