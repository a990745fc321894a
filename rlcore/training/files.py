"""Writes a file so that a kill or a full disk leaves the previous one whole."""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def replace_file(path: StrPath, content: bytes | memoryview) -> None:
    """Write beside ``path``, flush to the disk, and only then take its place."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    for stale in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):  # Left by a killed save.
        stale.unlink(missing_ok=True)
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(
            error.errno, f"could not save ({error.strerror}); any earlier file is unchanged", str(target)
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
