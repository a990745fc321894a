"""Value estimators."""

from rlcore.objectives.value.advantages import (
    GAE,
    MultiAgentGAE,
    NStepEstimator,
    Retrace,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    ValueEstimatorBase,
    VTrace,
)
from rlcore.objectives.value.registry import register_value_estimator
from rlcore.objectives.value.trace import Trace

__all__ = [
    "GAE",
    "MultiAgentGAE",
    "NStepEstimator",
    "Retrace",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "Trace",
    "VTrace",
    "ValueEstimatorBase",
    "register_value_estimator",
]
