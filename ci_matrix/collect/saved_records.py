"""Run records on disk: bare, in an artifact's zip, or in folders as `gh run download` leaves them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.github.records import ARTIFACT_LIMIT, read_artifact
from ci_matrix.records.artifacts import PROFILE, parse_artifact_name
from ci_matrix.records.record import RECORD_FILE, Record

_SUFFIXES = (".json", ".zip")
_NEIGHBOURS = 2000  # files; a record can lie in a folder as full as Downloads
_SKIPPED_NAMED = 10


def read_saved(path: Path) -> Record:
    """One record: its file, its artifact's zip, or the folder that the zip unpacks to."""
    file = path / RECORD_FILE if path.is_dir() else path
    return read_artifact(read_bytes(file, ARTIFACT_LIMIT), str(file))


def read_folder(folder: Path) -> tuple[list[Record], list[Finding]]:
    """Every record at any depth, and a warning for the files that turn out to be none."""
    return _read_each(_files_under(folder))


def read_neighbours(path: Path) -> list[Record]:
    """The records beside a file, or in the folders beside an artifact's folder."""
    file = path.absolute() / RECORD_FILE if path.is_dir() else path.absolute()
    beside = [other for other in _listed(file.parent) if other.suffix.lower() in _SUFFIXES]
    if file.name == RECORD_FILE:
        beside += [folder / RECORD_FILE for folder in _listed(file.parent.parent)]
    # os.path, since a folder that may not be entered is no error here.
    return _read_each(other for other in beside if other != file and os.path.isfile(other))[0]  # noqa: PTH113


def _listed(folder: Path) -> list[Path]:
    return sorted(islice(folder.glob("*"), _NEIGHBOURS))


def _files_under(top: Path) -> Iterator[Path]:
    in_artifact: set[str] = set()  # the guard's evidence lies below a record
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if _may_hold_a_record(name))
        is_evidence = folder in in_artifact
        if is_evidence or RECORD_FILE in names:
            in_artifact.update(os.path.join(folder, name) for name in folders)  # noqa: PTH118
        for name in sorted(filter(_may_hold_a_record, names)):
            if name == RECORD_FILE or (name.lower().endswith(_SUFFIXES) and not is_evidence):
                yield Path(folder, name)


def _may_hold_a_record(name: str) -> bool:
    artifact = parse_artifact_name(name.removesuffix(".zip"))
    return not name.startswith(".") and not (artifact and artifact.stage == PROFILE)


def _read_each(files: Iterable[Path]) -> tuple[list[Record], list[Finding]]:
    records, skipped = [], []
    lists: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
    for file in files:
        try:
            if file.is_fifo():  # opening one waits for ever
                continue
            record = read_saved(file)
        except BadInputError as error:
            problem = error.problems[0]
            skipped.append(_warning(f"skipped: {problem.cause}", problem.fix, problem.file))
        else:
            # Packages are the bulk of a record, and most nights have the same ones.
            packages = lists.setdefault(tuple(record.packages.items()), record.packages)
            records.append(replace(record, packages=packages))
    if len(skipped) > _SKIPPED_NAMED:
        rest = f"skipped {len(skipped) - _SKIPPED_NAMED:,} more files that are not readable run records"
        skipped[_SKIPPED_NAMED:] = [_warning(rest, "keep records in a folder of their own", None)]
    return records, skipped


def _warning(message: str, fix: str, file: str | None) -> Finding:
    return Finding("unreadable-record", Level.WARNING, Verdict.UNKNOWN, message, fix, file=file)
