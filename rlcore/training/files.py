"""Writes a file so that a kill or a full disk leaves the previous one whole."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import uuid
from pathlib import Path

StrPath = str | os.PathLike[str]


def _write_beside(target: Path, content: bytes | memoryview) -> bool:
    """Say whether the file took the target's place. Another process's save may have cleared it away."""
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    try:
        partial.touch(0o666 if mode is None else 0o600)
        with contextlib.suppress(FileNotFoundError), open(partial, "r+b") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            if mode is not None:
                partial.chmod(mode)
            os.replace(partial, target)
            return True
        return False
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: StrPath, content: bytes | memoryview) -> None:
    """Write beside ``path``, flush to the disk, and only then take its place. The file keeps its permissions."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    for stale in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):  # Left by a killed save.
        stale.unlink(missing_ok=True)
    try:
        while not _write_beside(target, content):
            pass
    except OSError as error:
        raise OSError(
            error.errno, f"could not save ({error.strerror}); any earlier file is unchanged", str(target)
        ) from error
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
