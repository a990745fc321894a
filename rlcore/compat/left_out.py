"""What ``torchrl.objectives`` has and rlcore lacks, and the error that says where to find it."""

from __future__ import annotations

import importlib.util
import sys

_OURS, _THEIRS = "rlcore.objectives", "torchrl.objectives"
_DEPRECATED, _INTERNAL = "TorchRL has deprecated it", "it serves TorchRL's internals"

#: The reason for each module or name, by its path below ``objectives``. A module stands for all that is in it.
LEFT_OUT = {
    "llm": "its losses are for control, and these are for language models",
    "deprecated": _DEPRECATED,
    **{
        f"{module}.{name}Estimate": f"{_DEPRECATED} in favour of {name}Estimator"
        for module in ("value", "value.advantages")
        for name in ("TD0", "TD1", "TDLambda")
    },
    "act.ACTION_CHUNK_KEY": "it belongs to torchrl.data",
    "sac.compute_rsample_log_prob": _INTERNAL,
    "utils.RANDOM_MODULE_LIST": _INTERNAL,
    "utils.TensorLike": _INTERNAL,
    "value.functional.SHAPE_ERR": _INTERNAL,
    "value.utils": _INTERNAL,
}


def _advice(path: str) -> str | None:
    """Say where TorchRL has this module or name, if it does."""
    parent, _, name = f"{_THEIRS}.{path}".rpartition(".")
    module = sys.modules.get(parent)
    if module is None or name.startswith("_") or not name.isidentifier():
        return None
    if name not in getattr(module, "__all__", ()) and importlib.util.find_spec(f"{parent}.{name}") is None:
        return None
    reason = f": {LEFT_OUT[path]}" if path in LEFT_OUT else ""
    return f"rlcore has no {path}{reason}. Import {parent}.{name}: the two libraries can be used side by side."


def missing_name(name: str) -> AttributeError:
    """Return the error for a name that ``rlcore.objectives`` lacks."""
    return AttributeError(_advice(name) or f"module {_OURS!r} has no attribute {name!r}")
