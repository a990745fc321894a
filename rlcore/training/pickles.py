"""``torch.export.load`` unpickles some records with no limits, which runs whatever code they name."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import PurePosixPath

import torch

from rlcore.training.checkpoint import CheckpointError
from rlcore.training.files import StrPath

# Older versions of torch keep pickles under the last two names.
_PICKLED = ("sample_inputs/", "aotinductor/", "custom_obj_", "opaque_obj_", ".pt", "state_dict.json", "constants.json")


def _pickled(records: Mapping[str, bytes]) -> list[str]:
    listed = [json.loads(content)["config"] for name, content in records.items() if name.endswith("_config.json")]
    marked = {
        PurePosixPath(one["path_name"].lower()).name for each in listed for one in each.values() if one["use_pickle"]
    }
    inner = {name: name.split("/", 1)[-1] for name in records}  # The first folder is named after the file.
    return [name for name, own in inner.items() if PurePosixPath(own).name in marked or any(x in own for x in _PICKLED)]


def without_foreign_pickles(path: StrPath) -> io.BytesIO:
    """Return the archive written anew from its checked records, so that torch can read no others."""
    with zipfile.ZipFile(path) as archive:
        spellings = {name.lower(): name for name in archive.namelist()}  # torch's reader ignores case.
        records = {name: archive.read(spelt) for name, spelt in spellings.items()}
    for name in _pickled(records):
        try:
            if records[name]:
                torch.load(io.BytesIO(records[name]), map_location="cpu", weights_only=True)
        except Exception:  # A pickle may fail in any way.
            raise CheckpointError(
                f"{path} is refused: its record {name} holds more than tensors, and could run code. Export the policy "
                "again, with only plain tensors in it."
            ) from None
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as checked:
        for name, record in records.items():
            checked.writestr(spellings[name], record)
    content.seek(0)
    return content
