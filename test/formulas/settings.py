"""Settings that several formulas are tried in.

A setting holds options for the constructor, and any of these:

    edit        a function that changes the batch
    networks    what makes the modules, in place of the row's
    estimator   the arguments of ``make_value_estimator``
    without     options of the row to leave at their defaults
    state       values for entries of the state dict
    shared      whether all networks have a layer in common
    size, group the batch's
    training    the loss's mode
"""

import torch
import torch.nn.functional as F


def prioritised(data, now):
    data["priority_weight"] = torch.rand(data.shape) + 0.2


def several_steps(data, now):
    data["steps_to_next_obs"] = torch.randint(1, 4, data.shape)


def one_hot(data, now):
    now["action"] = F.one_hot(now["action"], 4).bool()


REDUCTIONS = ({"reduction": "sum"}, {"reduction": "none"})
SHAPES = ({"size": (3, 6)}, {"group": "agents"})
WEIGHTS = (
    {"edit": prioritised, "size": (3, 6)},
    {"edit": prioritised, "group": "agents", "reduction": "sum", "use_prioritized_weights": True},
    {"edit": prioritised, "use_prioritized_weights": False, "reduction": "none"},
)
ONE_STEP = (*WEIGHTS, {"edit": several_steps, "estimator": {"gamma": 0.8}})
# GAE is the estimator that also reads the target critic's value of the stored action.
REPLAY = (*ONE_STEP, {"estimator": {"value_type": "gae", "gamma": 0.9, "lmbda": 0.7}})
L1, L2, SMOOTH_L1 = DISTANCES = tuple({"loss_function": kind} for kind in ("l1", "l2", "smooth_l1"))
BESIDES_L2, BESIDES_SMOOTH_L1 = (L1, SMOOTH_L1), (L1, L2)
ENCODER = ({"shared": True}, *({"shared": True, "encoder_trained_by": who} for who in ("actor", "critics")))
SEPARATE = (*ENCODER, {"shared": True, "separate_losses": True})
ONE_HOT = {"edit": one_hot, "action_space": "one_hot"}
