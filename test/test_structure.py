"""What keeps the core readable: one place for assignments, and documented arguments."""

import inspect
import re

import pytest

import rlcore
from rlcore import objectives, toy
from rlcore.objectives import value

LOSSES = [getattr(objectives, name) for name in objectives.__all__ if name.endswith("Loss")]
ESTIMATORS = [one for one in map(vars(value).get, value.__all__) if isinstance(one, type) and hasattr(one, "estimate")]
OTHERS = [rlcore.LossModule, rlcore.Learner, objectives.SoftUpdate, objectives.HardUpdate, objectives.TargetNetUpdater]


@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_has_one_setattr(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("rlcore.")]
    assert [base for base in own if "__setattr__" in vars(base)] == [rlcore.LossModule]


@pytest.mark.parametrize("kind", LOSSES + ESTIMATORS + OTHERS)
def test_help_describes_every_argument(kind):
    described = re.findall(r"^    (\w+): \S", inspect.getdoc(kind).partition("Args:")[2], re.MULTILINE)
    assert not set(list(inspect.signature(kind.__init__).parameters)[1:]) - set(described)


def test_building_a_loss_leaves_its_class_alone():
    before = dict(vars(objectives.SACLoss))
    objectives.SACLoss(toy.gaussian_actor(), toy.action_critic()).add_coefficients(extra=1.0)
    assert vars(objectives.SACLoss) == before
