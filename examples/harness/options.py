"""Typed options. A wrong name, value or size gets a short message with the valid ones."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException


class UsageError(Exception):
    """A mistake in the options, shown without a traceback."""


def option(
    default: object = MISSING,
    low: float | None = None,
    high: float = math.inf,
    choices: Iterable[object] = (),
    earlier: object = MISSING,
) -> Any:
    """Return a field whose value must lie in a range, or be one of some choices. The default may be left to YAML.

    ``earlier`` is its value in a stored run that lacks it, whose networks were built that way.
    """
    return field(default=default, metadata={"low": low, "high": high, "choices": tuple(choices), "earlier": earlier})


@dataclass
class Logger:
    backend: str | None = option("csv", choices=("csv", "tensorboard", "wandb", None))
    project: str = "rlcore"


@dataclass
class Options:
    """What every example takes. ``resume`` is a checkpoint or a run's folder, and runs.py sets ``command``."""

    seed: int = option(0, 0, 2**31)
    resume: str | None = None
    command: str = option("train", choices=("train", "evaluate", "render", "export"))
    compile: bool = False
    threads: int = option(1, 1, 1024)
    logger: Logger = field(default_factory=Logger)


def choose_from(name: str, valid: Iterable[object]) -> str:
    names = ["null" if one is None else str(one) for one in valid]
    close = difflib.get_close_matches(name, names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Valid: {', '.join(names)}."


def _check_names(given: Mapping[str, object], options: object, prefix: str = "") -> None:
    known = vars(options)
    for name, value in given.items():
        path = f"{prefix}{name}"
        if name not in known:
            raise UsageError(f"There is no option {path}. {choose_from(path, [prefix + one for one in known])}")
        if isinstance(known[name], dict) or dataclasses.is_dataclass(known[name]):
            if not isinstance(value, Mapping):
                raise UsageError(f"{path} is a section. Set its options as {path}.<name>=<value>; --cfg job has them.")
            if not isinstance(known[name], dict):
                _check_names(value, known[name], f"{path}.")


def check_values(options: Any, prefix: str = "") -> None:
    for one in dataclasses.fields(options):
        name, value = prefix + one.name, getattr(options, one.name)
        low, high, choices = (one.metadata.get(key) for key in ("low", "high", "choices"))
        if dataclasses.is_dataclass(value):
            check_values(value, name + ".")
        elif choices and value not in choices:
            raise UsageError(f"{name} is {value}. {choose_from(str(value), choices)}")
        elif None not in (low, value) and not (math.isfinite(value) and low <= value <= high):
            raise UsageError(f"{name} is {value}. Valid: {low} {'or more' if high == math.inf else f'to {high}'}.")


def earlier_values(options: object) -> dict[str, object]:
    """Return the layer of settings that lies under those of a stored run."""
    values = {one.name: one.metadata.get("earlier", MISSING) for one in dataclasses.fields(options)}
    values |= {name: earlier_values(x) for name, x in vars(options).items() if dataclasses.is_dataclass(x)}
    return {name: value for name, value in values.items() if value != MISSING}


def layered(schema: type, *layers: Mapping[str, object]) -> DictConfig:
    """Return the schema's defaults with each layer of settings over them."""
    merged = OmegaConf.structured(schema)
    for layer in layers:
        layer = {name: value for name, value in layer.items() if name not in ("defaults", "hydra")}
        _check_names(layer, schema())
        try:
            merged = OmegaConf.merge(merged, layer)
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise UsageError(f"{error.full_key}: {reason}." + " Valid: true, false." * ("bool" in reason)) from None
    return merged


def check_fits(name: str, value: object, size: float) -> None:
    """Refuse the option that would take ``size`` bytes, if the machine has fewer."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if size > memory:
        raise UsageError(f"{name} is {value}, which takes about {size / 1e9:,.0f} GB of {memory / 1e9:.0f}. Lower it.")


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"train.device is {device}. Valid: cpu{', cuda' * torch.cuda.is_available()}.") from None
