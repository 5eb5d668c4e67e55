"""Fills a profile's folder, and keeps one run's files apart from another's."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import json
import re
import shutil
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator

from ci_matrix.agent.profiling.files import (
    DIFFS_FOLDER,
    EARLIER_FOLDER,
    TLPARSE_FOLDER,
    TRACE,
    profile_files,
    read_header,
)
from ci_matrix.agent.profiling.links import absolute
from ci_matrix.records.record import RECORD_FILE

LOG_FILE, METRICS_FILE = "output.log", "metrics.json"

_INDEX_FILE = ".ci-matrix-files"  # what the last run left, since the folder may also hold the user's own files
_OWN_NAMES = (LOG_FILE, METRICS_FILE, RECORD_FILE, DIFFS_FOLDER, TLPARSE_FOLDER)
_BLOCK = 1 << 20


def new_run_folder(profile: Path, step: str) -> Path:
    """Makes the folder for one step of a job, such as `run-2-train`."""
    profile.mkdir(parents=True, exist_ok=True)
    words = "-".join(re.findall("[a-z0-9]+", step.lower()))[:40]
    return _new_folder(profile, f"run-{{}}-{words}", len(list(profile.glob("run-*"))) + 1)


def originals(profile: Path, found: Iterable[Path]) -> dict[Path, Path]:
    """Finds the copies of the profile's traces. No two runs write a trace alike, since it names their process."""
    headers = {path: read_header(path) for path in found}
    traces = [path for path, header in headers.items() if header and header.pid]
    kept = [file.path for file in profile_files(profile) if file.kind == TRACE] if traces else []
    return {new: old for new in traces for old in kept if new.name == old.name and filecmp.cmp(new, old, shallow=False)}


def set_aside_last_run(folder: Path) -> None:
    """Moves what an earlier run left in a reused folder to `earlier/1`, `earlier/2` and so on."""
    paths = [path for path in _last_runs_files(folder) if path.exists()]
    if not paths:
        return
    (folder / EARLIER_FOLDER).mkdir(exist_ok=True)
    earlier = _new_folder(folder / EARLIER_FOLDER, "{}", 1)
    for path in paths:
        place = earlier / path.relative_to(folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)


def write_index(folder: Path, files: Iterable[Path]) -> None:
    (folder / _INDEX_FILE).write_text(json.dumps([str(path.relative_to(folder)) for path in files]))


def _last_runs_files(folder: Path) -> list[Path]:
    try:
        listed = [absolute(folder / name) for name in json.loads((folder / _INDEX_FILE).read_bytes())]
    except (OSError, ValueError, TypeError):
        # The first release wrote no index. A folder that holds the working folder is no profile's alone.
        if not (folder / LOG_FILE).exists() or folder in (Path.cwd(), *Path.cwd().parents):
            return [folder / RECORD_FILE]  # which this run would overwrite
        listed = [file.path for file in profile_files(folder)]
    return [*(folder / name for name in _OWN_NAMES), *(path for path in listed if folder in path.parents)]


def _new_folder(parent: Path, name: str, first: int) -> Path:
    """Steps that run side by side may race for a number."""
    for number in itertools.count(first):
        with contextlib.suppress(FileExistsError):
            (parent / name.format(number)).mkdir()
            break
    return parent / name.format(number)


def copy_file(source: Path, destination: Path, change: Callable[[str], str] | None) -> None:
    """Copies a file, and passes its text through `change` where that is given."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if change:
        staged = destination.with_name(f".{destination.name}")
        with source.open("rb") as reader, staged.open("w", encoding="utf-8", newline="") as writer:
            writer.writelines(map(change, blocks(reader)))
        staged.replace(destination)
    elif source != destination:
        shutil.copyfile(source, destination)


def blocks(file: IO[bytes]) -> Iterator[str]:
    """Yields whole lines, so that no secret is cut in two."""
    for block in iter(lambda: file.read(_BLOCK), b""):
        yield (block + file.readline(_BLOCK)).decode(errors="replace")
