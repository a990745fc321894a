"""Turns a network's failure into an error that names the entry, when the batch is what caused it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlcore.batch.episodes import ragged_error
from rlcore.batch.errors import MissingEntryError, show
from rlcore.batch.keys import is_under, join, parts
from rlcore.batch.transitions import Frame
from rlcore.functional.shapes import InputError
from rlcore.networks import calling
from rlcore.networks.scope import Scope

FAILURES = (KeyError, TypeError, AttributeError, RuntimeError, ValueError)


def explained(error: Exception, name: str, member: Any, scope: Scope, frame: Frame) -> Exception:
    """Return the error to raise for a failed call: a clearer one, or else the same."""
    known = isinstance(error, InputError | MissingEntryError)
    clearer = None if known else _explain(error, name, member, scope, frame)
    if clearer is None:
        return error
    clearer.__cause__ = error
    return clearer


def _explain(error: Exception, name: str, member: Any, scope: Scope, frame: Frame) -> Exception | None:
    optional = calling.state_keys(member)
    ragged = [key for key in scope.fragments if frame.step.entries.is_ragged(key)]
    if ragged:
        return InputError(f"{name} cannot read it ({error}): {ragged_error(show(ragged[0]))}")
    for key in member.in_keys:
        present = any(is_under(one, key) for one in scope.values) or frame.get(key) is not None
        if not present and key not in optional and parts(key)[-1] != "is_init":
            return frame.step.missing(join("next", key) if frame.is_next else key)
    if not any(word in str(error) for word in ("shape", "size", "Size")):
        return None
    found = {key: scope.values[key].shape for key in member.in_keys if isinstance(scope.values.get(key), Tensor)}
    sizes = [getattr(layer, "in_features", None) or getattr(layer, "input_size", None) for layer in member.modules()]
    agents = [layer.n_agents for layer in member.modules() if hasattr(layer, "n_agents")]
    features = [size for size in sizes if size][:1]
    leading = [*scope.batch_size, *agents[:1]] if agents or not found else list(next(iter(found.values()))[:-1])
    given = " and ".join(f"{show(key)} of shape {list(shape)}" for key, shape in found.items())
    takes = f"It takes inputs of shape {leading + features}. " if features else ""
    return InputError(f"{name} cannot read {given}. {takes}Check that the data is this network's. ({error})")
