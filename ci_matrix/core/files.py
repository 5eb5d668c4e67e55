"""Reads files within a size limit, and writes several files so that all or none change."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from pathlib import Path
from typing import IO, Mapping

from ci_matrix.core.errors import BadInputError, Problem

_log = logging.getLogger(__name__)
_STAGED_SUFFIX = ".ci-matrix-tmp"


def read_bytes(path: Path, limit: int, name: str | None = None) -> bytes:
    """Returns a file's content, and refuses a file over the limit. `name` is what errors call it."""
    name = name or str(path)
    _log.debug("reading %s", name)
    try:
        with path.open("rb") as file:
            return read_stream(file, limit, name)
    except OSError as error:
        cause = f"cannot read it: {error.strerror}"
        raise BadInputError(Problem(cause, "check the path and its permissions", name)) from None


def read_stream(file: IO[bytes], limit: int, name: str) -> bytes:
    """Reads an open file to its end, and refuses one that is larger than the limit."""
    data = file.read(limit + 1)
    if len(data) > limit:
        cause = f"it is larger than the limit of {limit:,} bytes"
        raise BadInputError(Problem(cause, "check that it is the right file, or split it", name))
    return data


def decode(data: bytes, name: str) -> str:
    """Decodes UTF-8, with or without a BOM, and makes every line end `\\n`."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(Problem("this is not UTF-8 text", "save the file as UTF-8", name, line)) from None


def read_text(path: Path, limit: int, name: str | None = None) -> str:
    return decode(read_bytes(path, limit, name), name or str(path))


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Writes the files, so that a full disk or a kill leaves none half written.

    Every file is first staged beside its place, and then all are renamed.
    """
    staged: dict[Path, Path] = {}
    new_folders: list[Path] = []
    try:
        for path, data in contents.items():
            place = Path(os.path.realpath(path))  # a symbolic link stays one
            for folder in reversed([parent for parent in place.parents if not parent.exists()]):
                folder.mkdir()
                new_folders.append(folder)
            staged[place] = place.with_name(f".{place.name}{_STAGED_SUFFIX}")
            _stage(data, staged[place], place)
        for place, temporary in staged.items():
            path = place
            _log.debug("writing %s", place)
            temporary.replace(place)
    except BaseException as error:
        _discard(list(staged.values()), new_folders)
        if not isinstance(error, OSError):
            raise
        cause = f"cannot write it: {error.strerror}"
        raise BadInputError(Problem(cause, "check the free space and permissions", str(path))) from None


def _stage(data: bytes, temporary: Path, place: Path) -> None:
    temporary.unlink(missing_ok=True)  # left by a run that was killed
    with temporary.open("xb") as file:
        file.write(data)
    if place.is_dir():
        raise IsADirectoryError(0, "a folder has that name")
    if place.exists():
        shutil.copymode(place, temporary)


def _discard(temporaries: list[Path], folders: list[Path]) -> None:
    for temporary in temporaries:
        with contextlib.suppress(OSError):
            temporary.unlink()
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            folder.rmdir()
