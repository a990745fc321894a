"""Hands the layers of options to Hydra: the defaults, a resumed run's, the user's file and the command line."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import hydra
import torch
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException

import rlcore
from harness.options import Options, UsageError, check_values, earlier_values, layered
from harness.stored import RANK, find_checkpoint, origin

Config = TypeVar("Config", bound=Options)
Settings = dict[str, Any]


def read_yaml(path: Path) -> Settings:
    try:
        content = OmegaConf.to_container(OmegaConf.create(path.read_text(encoding="utf-8-sig")))
    except (yaml.YAMLError, UnicodeError, OmegaConfBaseException, AssertionError) as error:
        raise UsageError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must map option names to values.")
    return content


def _users_file(script: Path, folder: str | None, name: str | None) -> Path | None:
    if folder is None and name is None:
        return None
    places, name = [Path(folder or "."), script.parent / (folder or ".")], name or script.stem
    for path in [place / f"{name}{ending}" for place in places for ending in ("", ".yaml", ".yml")]:
        if path.is_file():
            return path.resolve()
    raise UsageError(f"There is no {name}.yaml or .yml in {places[0].resolve()} or {places[1]}.")


def _for_hydra(argument: str, known: DictConfig, folder: Path | None) -> tuple[str, Settings]:
    """Return an override as Hydra's grammar needs it, and what it sets, unless that is Hydra's own matter."""
    key, _, value = argument.partition("=")
    if not value.isascii() and value[0] not in "'\"[{":
        value = ",".join(json.dumps(one, ensure_ascii=False) for one in value.split(","))
    name = key.lstrip("+")
    if name.startswith(("hydra", "~")) or (folder and (folder / name).is_dir()):
        return f"{key}={value}" if value else argument, {}
    try:
        override = OverridesParser.create().parse_override(f"{name}={value}")
    except HydraException:
        raise UsageError(f"Cannot read {argument}. Write name=value, and quote a value with signs in it.") from None
    if override.is_sweep_override() and name in ("resume", "command"):
        raise UsageError(f"{name} takes one value. Start a command for each, or quote a value with commas.")
    setting = None if override.is_sweep_override() else override.value()
    for part in reversed(name.split(".")):
        setting = {part: setting}
    is_new = OmegaConf.select(known, name, default=known) is known  # A scenario's own argument, for one.
    return f"{'++' * is_new}{name}={value}", {} if override.is_sweep_override() else setting


def _prepare(schema: type, script: Path) -> Path | None:
    """Store the layers for Hydra, rewrite ``sys.argv`` for it, and return the folder of the configuration."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", dest="folder")
    parser.add_argument("--config-name", "-cn", dest="name")
    chosen, rest = parser.parse_known_args()
    file, shipped = _users_file(script, chosen.folder, chosen.name), script.with_suffix(".yaml")
    base, own = [read_yaml(shipped)] if shipped.exists() else [], read_yaml(file) if file else {}
    folder, known = (file or script).parent, layered(schema, *base)
    typed = [one for one in rest if one.startswith("~") or ("=" in one and not one.startswith("-"))]
    values = {name for name, default in vars(schema()).items() if not dataclasses.is_dataclass(default)}
    if any((folder / name).is_dir() for name in values & {one.partition("=")[0].lstrip("+") for one in typed}):
        folder = None  # Beside a folder called env, Hydra would take env=Acrobot-v1 for a choice among its files.
    overrides = [_for_hydra(one, known, folder) for one in typed]
    given = layered(schema, *base, own, *[setting for _, setting in overrides])

    # All ranks of a job, and its restarts, are children of one torchrun.
    job = f"_job{os.getppid()}" if torch.distributed.is_torchelastic_launched() else f"_%H-%M-%S_{os.getpid()}"
    output = {"run": {"dir": f"runs/{script.stem}/{time.strftime('%Y-%m-%d' + job)}"}}
    if given.resume is not None:
        _, options = origin(checkpoint := find_checkpoint(given.resume))
        with contextlib.suppress(UsageError):  # They are another script's. Learner.load says whether the rest fits.
            base = [OmegaConf.to_container(layered(schema, *base, earlier_values(schema()), options))]
        if given.command != "train":
            output["run"]["dir"] = str(checkpoint.parent)
    elif given.command != "train":
        raise UsageError(f"command={given.command} needs resume=<a run's folder>.")
    output["output_subdir"] = None  # Hydra would write it before the run is accepted. Run does that.
    store = ConfigStore.instance().store
    store("_base", {**OmegaConf.to_container(layered(schema, *base)), "hydra": output})
    store("_own", own)
    store("_example", {"defaults": ["_base", "_own", {"override hydra/job_logging": "disabled"}]})
    store(script.stem, {})  # A file may list it among its defaults. It is in the base.
    # Hydra takes its overrides as one run of arguments.
    sys.argv[1:] = [text for text, _ in overrides] + [one for one in rest if one not in typed]
    return folder


def launch(schema: type[Config], train: Callable[[Config], None]) -> None:
    """Call ``train`` with the options, or once with each set of them under ``-m``."""
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sys.stdout.reconfigure(errors="backslashreplace")

    def task(config: DictConfig) -> None:
        try:
            options = OmegaConf.to_object(layered(schema, OmegaConf.to_container(config, resolve=True)))
            check_values(options)
            torch.set_num_threads(options.threads)
            torch.manual_seed(options.seed + 1000 * RANK)
            train(options)
        except (UsageError, rlcore.CheckpointError) as error:
            sys.exit(f"Error: {error}")
        except (InterpolationResolutionError, MissingMandatoryValue) as error:
            sys.exit(f"Error: {error.full_key}: {str(error).splitlines()[0]}")
        except SystemExit as stop:
            if stop.code:  # Otherwise a command is done, and a sweep goes on.
                raise

    task.__module__ = train.__module__
    try:
        folder = _prepare(schema, Path(sys.modules[train.__module__].__file__ or "").resolve())
    except UsageError as error:
        sys.exit(f"Error: {error}")
    hydra.main(folder and str(folder), "_example", version_base="1.3")(task)()
