"""rlcore has each public name of ``torchrl.objectives``, or says why not and where it is."""

import importlib
import inspect
import pkgutil
import sys

import pytest
import torchrl.objectives as peer
from peers import needs

import rlcore.objectives.value.functional  # noqa: F401
from rlcore import objectives
from rlcore.compat.left_out import LEFT_OUT

pytestmark = [pytest.mark.filterwarnings("ignore"), needs("torchrl 0.15", "the comparison of names")]


def public_names(module):
    """Return what a module lists, defines, or holds as a constant."""
    held = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "TYPE_CHECKING"}
    defined = {name for name, value in held.items() if getattr(value, "__module__", None) == module.__name__}
    constants = {name for name, value in held.items() if name.isupper() and not inspect.ismodule(value)}
    return {*getattr(module, "__all__", ()), *defined, *constants}


def lacking(theirs=peer, ours=objectives, path=""):
    """Yield the path of each module and name of TorchRL's that rlcore lacks."""
    yield from (path + name for name in public_names(theirs) if not hasattr(ours, name))
    for child in pkgutil.iter_modules(getattr(theirs, "__path__", [])):
        if f"{ours.__name__}.{child.name}" in sys.modules:
            both = [importlib.import_module(f"{parent.__name__}.{child.name}") for parent in (theirs, ours)]
            yield from lacking(*both, f"{path}{child.name}.")
        elif not child.name.startswith("_"):
            yield path + child.name


def test_exactly_what_is_lacking_is_listed_with_a_reason():
    assert set(lacking()) == set(LEFT_OUT)
    assert all(LEFT_OUT.values())


def test_each_name_at_the_top_is_exported():
    assert set(peer.__all__) <= set(objectives.__all__)


def test_a_loss_that_a_later_torchrl_adds_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["torchrl.objectives"], "__all__", ["NewLoss"])
    with pytest.raises(AttributeError, match="no NewLoss.*side by side"):
        objectives.NewLoss  # noqa: B018
    assert not hasattr(objectives, "nonsense")
