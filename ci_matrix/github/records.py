"""Finds the run records among a run's artifacts, tells which job left each, and opens them."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from ci_matrix.agent.record import (
    PROFILE,
    RECORD_FILE,
    RECORD_LIMIT,
    ArtifactName,
    Record,
    parse_artifact_name,
    read_record,
    runner_key,
    without_job_words,
)
from ci_matrix.core.archives import Archive, BadArchiveError
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.github.model import Artifact, Job

ARTIFACT_LIMIT = 50 << 20  # bytes: the record, and the guard's evidence beside it
_CLOCK_SLACK = timedelta(minutes=1)


@dataclass(frozen=True)
class StoredRecord:
    """A record on GitHub, of which only what its artifact's name says is known."""

    artifact: Artifact
    name: ArtifactName


def stored_records(artifacts: Iterable[Artifact]) -> Iterator[StoredRecord]:
    """Yields the artifacts that hold a record and have not expired."""
    for artifact in artifacts:
        name = parse_artifact_name(artifact.name)
        if name and name.stage != PROFILE and not artifact.expired:
            yield StoredRecord(artifact, name)


def newest_first(stored: Iterable[StoredRecord]) -> list[StoredRecord]:
    def age(one: StoredRecord) -> tuple[float, int]:
        return (one.artifact.created_at.timestamp() if one.artifact.created_at else 0, one.artifact.id)

    return sorted(stored, key=age, reverse=True)


def records_by_job(jobs: Iterable[Job], stored: Iterable[StoredRecord]) -> dict[int, list[StoredRecord]]:
    """Shares a run's records out among its jobs, by their ids. Each job's final one comes first."""
    distinct = list({job.id: job for job in jobs}.values())
    records: dict[int, list[StoredRecord]] = {job.id: [] for job in distinct}
    for one in sorted(stored, key=lambda one: one.name.stage):
        if owner := _owner(one, distinct):
            records[owner.id].append(one)
    return records


def _owner(stored: StoredRecord, jobs: Sequence[Job]) -> Job | None:
    """Returns the job that left a record: the one that its name gives, or else the one that had its runner then."""
    name, created = stored.name, stored.artifact.created_at
    for job in jobs:
        if job.check_run_id == name.check_run_id:
            return job
    there = [job for job in jobs if job.began and runner_key(job.runner_name) == name.runner_key]
    alike = [] if name.check_run_id else [job for job in there if job.run_attempt == name.attempt]
    if len(alike) == 1:
        return alike[0]
    # A partial re-run lists the jobs that it carried over under new ids, with their old times.
    during = [
        job
        for job in there
        if created and job.began and job.began <= created <= (job.completed_at or created) + _CLOCK_SLACK
    ]
    return max(during, key=lambda job: (job.began, job.id), default=None)


def read_artifact(data: bytes, name: str) -> Record:
    """Reads what may be shown of a record, from a zip or from the bare file that upload-artifact can also store."""
    return without_job_words(read_record(_unzip(data, name) if data.startswith(b"PK") else data, name))


def _unzip(data: bytes, name: str) -> bytes:
    try:
        return Archive(io.BytesIO(data)).read(RECORD_FILE, RECORD_LIMIT + 1)
    except BadArchiveError:
        cause = f"the artifact is not a zip with a readable {RECORD_FILE}"
        raise BadInputError(Problem(cause, "check what uploaded it", name)) from None
