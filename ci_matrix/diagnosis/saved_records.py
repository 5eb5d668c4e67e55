"""Reads run records from disk, and makes results of them.

They can be bare, in an artifact's zip, or in folders as `gh run download` leaves them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from ci_matrix.agent.record import FINAL, PROFILE, RECORD_FILE, JobFacts, Record, parse_artifact_name
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.judge import judge_record
from ci_matrix.diagnosis.model import JobResult, node_of
from ci_matrix.github.model import TRUSTED_EVENTS
from ci_matrix.github.reader import ARTIFACT_LIMIT, read_artifact

_SUFFIXES = (".json", ".zip")
_NEIGHBOURS = 2000  # files; a record can lie in a folder as full as Downloads
_SKIPPED_NAMED = 10


def read_saved(path: Path) -> Record:
    """Reads one record: its file, its artifact's zip, or the folder that the zip unpacks to."""
    file = path / RECORD_FILE if path.is_dir() else path
    return read_artifact(read_bytes(file, ARTIFACT_LIMIT), str(file))


def read_folder(folder: Path) -> tuple[list[Record], list[Finding]]:
    """Returns every record at any depth, and a warning for the files that turn out to be none."""
    return _read_each(_files_under(folder))


def read_neighbours(path: Path) -> list[Record]:
    """Returns the records beside a file, or in the folders beside an artifact's folder."""
    file = path.absolute() / RECORD_FILE if path.is_dir() else path.absolute()
    beside = [other for other in _listed(file.parent) if other.suffix.lower() in _SUFFIXES]
    if file.name == RECORD_FILE:
        beside += [folder / RECORD_FILE for folder in _listed(file.parent.parent)]
    # os.path, since a folder that may not be entered is no error here.
    return _read_each(other for other in beside if other != file and os.path.isfile(other))[0]  # noqa: PTH113


def results_of(records: Iterable[Record]) -> list[JobResult]:
    """Returns a result for each job, oldest first. A job's final record replaces the one from its preflight."""
    latest: dict[object, Record] = {}
    for record in records:
        job = record.job
        # act gives every run the id 1, so the time is needed too.
        key = (job.repository, record.cell, job.run_id, job.attempt, record.runner, record.started_at)
        if record.stage == FINAL or key not in latest:
            latest[key] = record
    return sorted(map(result_of, latest.values()), key=lambda result: result.order)


def result_of(record: Record) -> JobResult:
    """Returns what a record alone tells of its job."""
    job, start, end = record.job, record.started_at, record.recorded_at
    return JobResult(
        record.label,
        judge_record(record),
        passed=record.verdict is Verdict.PASSED,
        record=record,
        workflow=job.workflow or PurePosixPath(job.workflow_file or "").stem,
        cell=f"{(job.repository or '').lower()} {record.cell}",
        run_id=job.run_id,
        attempt=job.attempt or 1,
        job_id=job.check_run_id,
        commit=job.commit or "",
        url=_url(job),
        runner=record.runner or "",
        node=node_of(record, ()),
        started=start or end,
        seconds=(end - start).total_seconds() if record.stage == FINAL and start and end and end >= start else None,
    ).by_its_tests()


def trusted(results: Iterable[JobResult]) -> list[JobResult]:
    """Leaves out the results whose records say that they are from a pull request or from a side branch.

    A schedule runs only on the default branch, which is how that is known with no network.
    """
    results = [result for result in results if result.record.job.event in (None, *TRUSTED_EVENTS)]
    default_branches: dict[str | None, set[str]] = {}  # by repository
    for job in (result.record.job for result in results):
        if job.event == "schedule" and job.branch:
            default_branches.setdefault(job.repository, set()).add(job.branch)

    def is_on_side_branch(job: JobFacts) -> bool:
        known = default_branches.get(job.repository)
        return bool(known and job.branch and job.branch not in known)

    return [result for result in results if not is_on_side_branch(result.record.job)]


def _url(job: JobFacts) -> str:
    if not job.repository or not job.run_id:
        return ""
    server = (job.server_url or "https://github.com").rstrip("/")
    attempt = f"/attempts/{job.attempt}" if (job.attempt or 1) > 1 else ""
    place = f"/job/{job.check_run_id}" if job.check_run_id else attempt
    return f"{server}/{job.repository}/actions/runs/{job.run_id}{place}"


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
