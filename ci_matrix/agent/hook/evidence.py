"""Keeps jobs' evidence on the machine, within a bound."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Iterator

STORE = "evidence"
STORE_LIMIT, JOB_LIMIT = 200_000_000, 20_000_000  # bytes
MOST_JOBS, MOST_FILES = 100, 2_000


def keep(source: Path, place: Path) -> bool:
    """Copies a job's evidence, its smallest files first, and says whether there was any.

    A job could have put anything there, so links are not followed.
    """
    room = JOB_LIMIT
    for size, path in sorted(_files(source))[:MOST_FILES]:
        if size > room:
            break
        room -= size
        copy = place / path.relative_to(source)
        with contextlib.suppress(OSError), path.open("rb") as file:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read(size))
    return place.exists()


def prune(store: Path) -> None:
    """Removes the oldest jobs' folders, whose names begin with their time."""
    total = 0
    for number, folder in enumerate(sorted(store.glob("*"), reverse=True), 1):
        total += sum(size for size, _ in _files(folder))
        if total > STORE_LIMIT or number > MOST_JOBS:
            shutil.rmtree(folder, ignore_errors=True)


def _files(folder: Path) -> Iterator[tuple[int, Path]]:
    for parent, _, names in () if folder.is_symlink() or folder.parent.is_symlink() else os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode):
                    yield status.st_size, path
