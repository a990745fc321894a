"""Typed options through Hydra. A wrong name or value gets a short message with the valid ones."""

from __future__ import annotations

import dataclasses
import difflib
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
import torch
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import rlcore


class UsageError(Exception):
    """A mistake in the options, shown without a traceback."""


def option(default: Any, low: float | None = None, high: float | None = None, choices: Iterable[Any] = ()) -> Any:
    """Return a dataclass field whose value must lie in a range, or be one of some choices."""
    return field(default=default, metadata={"low": low, "high": high, "choices": tuple(choices)})


@dataclass
class Logger:
    backend: str | None = option("csv", choices=("csv", "tensorboard", "wandb", None))
    project: str = "rlcore"


@dataclass
class Options:
    """What every example takes. ``resume`` is a checkpoint, or the folder of an earlier run."""

    seed: int = option(0, 0)
    resume: str | None = None
    compile: bool = False
    threads: int = option(1, 1)
    logger: Logger = field(default_factory=Logger)


def choose_from(name: str, valid: Iterable[Any]) -> str:
    names = [str(one) for one in valid]
    close = difflib.get_close_matches(name, names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Valid: {', '.join(names)}."


def _check_names(given: Mapping[str, Any], options: Any, prefix: str = "") -> None:
    known = {one.name: getattr(options, one.name) for one in dataclasses.fields(options)}
    for name, value in given.items():
        if name not in known:
            raise UsageError(
                f"There is no option {prefix}{name}. {choose_from(f'{prefix}{name}', [prefix + one for one in known])}"
            )
        if dataclasses.is_dataclass(known[name]):
            if not isinstance(value, Mapping):
                raise UsageError(
                    f"{prefix}{name} is a section. Set one of "
                    f"{', '.join(f'{prefix}{name}.{one}' for one in vars(known[name]))}."
                )
            _check_names(value, known[name], f"{prefix}{name}.")


def _check_values(options: Any, prefix: str = "") -> None:
    for one in dataclasses.fields(options):
        name, value = prefix + one.name, getattr(options, one.name)
        low, high, choices = (one.metadata.get(key) for key in ("low", "high", "choices"))
        if dataclasses.is_dataclass(value):
            _check_values(value, name + ".")
        elif choices and value not in choices:
            raise UsageError(
                f"{name} is {value}. {choose_from(str(value), ['null' if c is None else c for c in choices])}"
            )
        elif low is not None and not (math.isfinite(value) and low <= value <= (math.inf if high is None else high)):
            raise UsageError(
                f"{name} is {value}. Valid: " + (f"{low} or more." if high is None else f"{low} to {high}.")
            )


def _typed(schema: type, *layers: Any) -> Any:
    """Return the schema's instance with each layer of settings over it."""
    merged = OmegaConf.structured(schema)
    for layer in layers:
        layer = {name: value for name, value in layer.items() if name not in ("defaults", "hydra")}
        _check_names(layer, schema())
        try:
            merged = OmegaConf.merge(merged, layer)
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise UsageError(f"{error.full_key}: {reason}." + " Valid: true, false." * ("bool" in reason)) from None
    return OmegaConf.to_object(merged)


def _flag(arguments: list[str], *names: str) -> str | None:
    for index, argument in enumerate(arguments):
        name, _, value = argument.partition("=")
        if name in names:
            return value or "".join(arguments[index + 1 : index + 2])
    return None


def _precheck(schema: type, script: Path, arguments: list[str]) -> None:
    """Read the file and the overrides before Hydra does, whose own errors list no valid names."""
    folder = _flag(arguments, "--config-path", "-cp", "--config-dir", "-cd") or "."
    name = (_flag(arguments, "--config-name", "-cn") or script.stem).removesuffix(".yaml") + ".yaml"
    for path in (path for path in {script.parent / folder / name, Path(folder) / name} if path.is_file()):
        try:
            content = OmegaConf.to_container(OmegaConf.create(path.read_text(encoding="utf-8-sig")))
        except (yaml.YAMLError, UnicodeError, OmegaConfBaseException, AssertionError) as error:
            raise UsageError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{path} must map option names to values.")
        _typed(schema, content)
    for argument in arguments:
        if "=" in argument and not argument.startswith(("-", "~")) and not argument.lstrip("+").startswith("hydra"):
            try:
                override = OverridesParser.create().parse_override(argument)
            except HydraException:
                raise UsageError(
                    f"Cannot read {argument}. Write name=value, and quote a value with spaces or commas."
                ) from None
            if not override.is_sweep_override():
                setting = override.value()
                for name in reversed(override.key_or_group.split(".")):
                    setting = {name: setting}
                _typed(schema, setting)


def _folder_overrides(script: Path, arguments: list[str]) -> list[str]:
    # All ranks of a job, and its restarts, are children of one torchrun.
    job = os.getppid() if torch.distributed.is_torchelastic_launched() else None
    name = time.strftime(f"%Y-%m-%d_%H-%M-%S_{os.getpid()}") if job is None else time.strftime(f"%Y-%m-%d_job{job}")
    extra = [] if _flag(arguments, "hydra.run.dir") else [f"hydra.run.dir=runs/{script.stem}/{name}"]
    extra += ["hydra.output_subdir=null"] if int(os.environ.get("RANK", 0)) else []
    return [*extra, "hydra/job_logging=disabled"]


def launch(schema: type, train: Callable[[Any], None]) -> None:
    """Call ``train`` with the schema's defaults, then the script's YAML file if it has one, then the command line."""
    script = Path(sys.modules[train.__module__].__file__ or "").resolve()
    has_file = script.with_suffix(".yaml").exists()
    ConfigStore.instance().store("schema" if has_file else script.stem, schema)
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torchrl").setLevel(logging.WARNING)

    def task(config: DictConfig) -> None:
        try:
            options = _typed(schema, OmegaConf.to_container(config, resolve=True))
            _check_values(options)
            torch.set_num_threads(options.threads)
            torch.manual_seed(options.seed + 1000 * int(os.environ.get("RANK", 0)))
            train(options)
        except (UsageError, rlcore.CheckpointError) as error:
            sys.exit(f"Error: {error}")

    try:
        _precheck(schema, script, sys.argv[1:])
    except UsageError as error:
        sys.exit(f"Error: {error}")
    # Hydra takes its overrides as one run of arguments.
    flagged = {index + 1 for index, argument in enumerate(sys.argv) if argument.startswith("-") and "=" not in argument}
    overrides = [
        i
        for i, argument in enumerate(sys.argv)
        if i and "=" in argument and not argument.startswith("-") and i not in flagged
    ]
    place = overrides[0] if overrides else 1
    sys.argv[place:place] = _folder_overrides(script, sys.argv[1:])
    task.__module__ = train.__module__
    hydra.main(str(script.parent) if has_file else None, script.stem, version_base="1.3")(task)()
