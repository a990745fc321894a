"""A learner's checkpoint: one ``torch.save`` file of plain data, described in ``docs/training.md``."""

from __future__ import annotations

import copy
import io
import pickle
import random
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlcore.core.stored import has_free_shape, is_optional
from rlcore.internals import pytree
from rlcore.objectives.common import LossModule
from rlcore.training import turn_states
from rlcore.training.files import StrPath, replace_file
from rlcore.training.update import Update

FORMAT = "rlcore.Learner"
VERSION = 2
# The entries that a file may lack, and what that means.
_OPTIONAL: Mapping[str, object] = {"more_optimizers": [], "schedulers": [], "accumulated": None}
_FOLDER_BIT = 0x10
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


class CheckpointError(ValueError):
    """A checkpoint or an exported policy cannot be used. Nothing was changed."""


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _random_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {
        "rank": _rank(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
    }


def _restore_random(state: dict[str, Any]) -> None:
    if state["rank"] != _rank():  # The ranks must not all draw the same noise.
        return
    torch.set_rng_state(state["torch"])
    if len(state["cuda"]) == torch.cuda.device_count() > 0:
        torch.cuda.set_rng_state_all(state["cuda"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def _snapshot(learner: Update) -> dict[str, Any]:
    updater, optimizers, accumulator = learner.target_updater, learner.trained.optimizers, learner.accumulator
    return {
        "format": FORMAT,
        "version": VERSION,
        "kinds": {
            "loss": type(learner.loss).__name__,
            "optimizer": ", ".join(type(one).__name__ for one in optimizers),
            "updater": type(updater).__name__,
            **(
                {"scheduler": ", ".join(type(one).__name__ for one in learner.schedulers)} if learner.schedulers else {}
            ),
        },
        "loss": learner.loss.state_dict(),
        "optimizer": turn_states.with_packed_turns(optimizers[0].state_dict()),
        "more_optimizers": [turn_states.with_packed_turns(one.state_dict()) for one in optimizers[1:]],
        "schedulers": [one.state_dict() for one in learner.schedulers],
        "accumulated": [accumulator.saved(learner.trained.stepped()), accumulator.count] if accumulator.count else None,
        "updater": None if updater is None else updater.state_dict(),
        "steps": learner.steps,
        "random": _random_state(),
    }


def _optimizers_in(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [state["optimizer"], *state["more_optimizers"]]


def _restore_optimizers(learner: Update, states: Sequence[Mapping[str, Any]]) -> None:
    for optimizer, saved in zip(learner.trained.optimizers, states, strict=True):
        # Which kernel does the step belongs to this machine's device, not to the run.
        groups = [
            {**group, **{name: own[name] for name in _KERNEL_OPTIONS if name in own}}
            for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        ]
        optimizer.load_state_dict({**saved, "param_groups": groups})


def _restore(learner: Update, state: Mapping[str, Any]) -> None:
    learner.loss.load_state_dict(state["loss"])
    _restore_optimizers(learner, _optimizers_in(state))
    for scheduler, saved in zip(learner.schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    means, count = state["accumulated"] or ([], 0)
    learner.accumulator.restore(learner.trained.stepped() if count else [], means, count)
    if learner.target_updater is not None:
        learner.target_updater.load_state_dict(state["updater"])
    learner.steps = int(state["steps"])
    _restore_random(state["random"])


def _checksums(state: Mapping[str, object]) -> dict[str, int]:
    """Return the CRC-32 of each dense tensor, by its place in the checkpoint."""
    sums = {}
    for place, x in pytree.tree_flatten_with_path(state)[0]:
        if (
            isinstance(x, Tensor)
            and not is_lazy(x)
            and x.layout is torch.strided
            and not (x.is_quantized or x.is_nested)
        ):
            values = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
            sums[pytree.keystr(place)] = zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)
    return sums


def save(learner: Update, path: StrPath, extra: Mapping[str, Any] | None) -> None:
    """Write the learner's checkpoint."""
    learner.loss.sync_networks()
    learner.trained.follow_the_loss()
    content = io.BytesIO()
    state = _snapshot(learner)
    for name in ("optimizer", "more_optimizers", "schedulers"):  # A schedule may be computed with NumPy.
        state[name] = pytree.tree_map_only(np.generic, lambda x: x.item(), state[name])
    state["extra"] = dict(extra or {})
    torch.save({**state, "checksums": _checksums(state)}, content)
    content.seek(0)
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(content)
    if unsafe:
        raise TypeError(
            f"Learner.save: {unsafe} could not be loaded safely. Save tensors, numbers, strings, lists and dicts."
        )
    replace_file(path, content.getbuffer())


def check_archive(path: StrPath, what: str) -> None:
    """Refuse a file that is not a whole zip archive. torch itself does not verify the checksums."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            # torch takes a record that is marked as a folder for an empty one, and leaves its tensor unfilled.
            is_marked = any(one.external_attr & _FOLDER_BIT and one.file_size for one in archive.infolist())
            intact = not is_marked and archive.testzip() is None
        except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
            intact = False
    if not intact:
        raise CheckpointError(f"{path} is truncated, damaged, or not {what}. Use an earlier copy.")


def _read(path: StrPath) -> dict[str, Any]:
    check_archive(path, "an rlcore checkpoint")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        state = None
    except (EOFError, ValueError, LookupError, TypeError, AttributeError, AssertionError, struct.error) as error:
        raise CheckpointError(
            f"{path} cannot be read by torch {torch.__version__} ({type(error).__name__}: {error}). Use an earlier "
            "copy, or load it with the torch that saved it."
        ) from error
    if not isinstance(state, dict) or state.get("format") != FORMAT or not isinstance(state.get("version"), int):
        raise CheckpointError(f"{path} is not an rlcore checkpoint. Pass a file that Learner.save wrote.")
    if state["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {state['version']}, newer than this rlcore's {VERSION}. Upgrade rlcore."
        )
    stored = state.pop("checksums", {})
    for place, found in _checksums(state).items() if stored else ():
        if stored.get(place, found) != found:
            raise CheckpointError(
                f"{path} is damaged: {place} is not what was saved. Use an earlier copy. If you changed it on "
                'purpose, delete the entry "checksums".'
            )
    return {**_OPTIONAL, **state}


def _move_turns_into_optimizers(state: dict[str, Any]) -> None:
    """Version 1 has each turn's whole optimiser states in an entry of their own."""
    for name, states in state.pop("turns", {}).items():
        for optimizer, own in zip(_optimizers_in(state), states, strict=True):
            optimizer["state"].setdefault(turn_states.TURNS, {})[name] = turn_states.packed(own)


def _mismatch(loss: LossModule, saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    for part in {**own["kinds"], **saved["kinds"]}:
        kinds = [state["kinds"].get(part, "none") for state in (saved, own)]
        if kinds[0] != kinds[1]:
            return f"its {part} is {kinds[0]} and this learner's is {kinds[1]}"
    for name in sorted(name for name in saved["loss"].keys() ^ own["loss"].keys() if not is_optional(loss, name)):
        return f"only {'the file' if name in saved['loss'] else 'this loss'} has the entry {name}"
    for name, value in own["loss"].items():
        built = isinstance(value, Tensor) and not is_lazy(value)
        if (
            built
            and name in saved["loss"]
            and saved["loss"][name].shape != value.shape
            and not has_free_shape(loss, name)
        ):
            return f"{name} has shape {list(saved['loss'][name].shape)} in the file and {list(value.shape)} here"
    sizes = [
        [len(group["params"]) for one in _optimizers_in(state) for group in one["param_groups"]]
        for state in (saved, own)
    ]
    return (
        None
        if sizes[0] == sizes[1]
        else f"its optimiser has groups of {sizes[0]} parameters and this one has {sizes[1]}"
    )


def load(learner: Update, path: StrPath) -> dict[str, Any]:
    """Restore the learner, wholly or not at all, and return the checkpoint's ``extra``."""
    learner.loss.sync_networks()
    learner.trained.follow_the_loss()
    saved, before = _read(path), copy.deepcopy(_snapshot(learner))
    try:
        problem = _mismatch(learner.loss, saved, before)
        if problem is None:
            extra = dict(saved["extra"])
            _move_turns_into_optimizers(saved)
            _restore(learner, saved)
            return extra
    except (KeyError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        _restore(learner, before)
        problem = f"{type(error).__name__}: {error}"
    raise CheckpointError(
        f"{path} does not match this learner: {problem}. Build the learner as it was when it was saved."
    )
