"""Run records, from the artifacts that hold them. Ask `Run.is_trusted` first: a fork can forge one."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Artifact, Job
from ci_matrix.records.artifacts import PROFILE, ArtifactName, parse_artifact_name, runner_key
from ci_matrix.records.record import RECORD_FILE, RECORD_LIMIT, Record, read_record, without_job_words

ARTIFACT_LIMIT = 50 << 20  # bytes: the record, and the guard's evidence beside it
_CLOCK_SLACK = timedelta(minutes=1)


@dataclass(frozen=True)
class StoredRecord:
    """A record that has not been downloaded."""

    artifact: Artifact
    name: ArtifactName


def stored_records(artifacts: Iterable[Artifact]) -> Iterator[StoredRecord]:
    for artifact in artifacts:
        name = parse_artifact_name(artifact.name)
        if name and name.stage != PROFILE and not artifact.expired:
            yield StoredRecord(artifact, name)


def newest_first(stored: Iterable[StoredRecord]) -> list[StoredRecord]:
    def age(one: StoredRecord) -> tuple[float, int]:
        return (one.artifact.created_at.timestamp() if one.artifact.created_at else 0, one.artifact.id)

    return sorted(stored, key=age, reverse=True)


def records_of_job(job: Job, jobs: Sequence[Job], stored: Iterable[StoredRecord]) -> list[StoredRecord]:
    """Those of a run's records that this one of its jobs left, the final one first."""
    return records_by_job(jobs, stored).get(job.id, [])


def records_by_job(jobs: Iterable[Job], stored: Iterable[StoredRecord]) -> dict[int, list[StoredRecord]]:
    """Shares a run's records out among its jobs, by their ids. Each job's final one comes first."""
    distinct = list({job.id: job for job in jobs}.values())
    records: dict[int, list[StoredRecord]] = {job.id: [] for job in distinct}
    for one in sorted(stored, key=lambda one: one.name.stage):
        if owner := _owner(one, distinct):
            records[owner.id].append(one)
    return records


def _owner(stored: StoredRecord, jobs: Sequence[Job]) -> Job | None:
    """The name has the job's id where GitHub told it. Otherwise: a runner takes one job at a time."""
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


def download_record(github: GitHub, stored: StoredRecord) -> Record:
    """Raises BadInputError for what is too large or is no record, and GitHubError."""
    artifact = stored.artifact
    if artifact.size_in_bytes > ARTIFACT_LIMIT:
        cause = f"the artifact is larger than the limit of {ARTIFACT_LIMIT:,} bytes"
        raise BadInputError(Problem(cause, "download it from the run's page", artifact.name))
    data = b"".join(github.download(f"/actions/artifacts/{artifact.id}/zip", "actions: read", ARTIFACT_LIMIT))
    return read_artifact(data, artifact.name)


def read_artifact(data: bytes, name: str) -> Record:
    """Reads what may be shown of a record, from a zip or from the bare file that upload-artifact can also store."""
    return without_job_words(read_record(_unzip(data, name) if data.startswith(b"PK") else data, name))


def _unzip(data: bytes, name: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # zipfile bounds the output of no other method.
            if archive.getinfo(RECORD_FILE).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with archive.open(RECORD_FILE) as file:
                return file.read(RECORD_LIMIT + 1)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError, OverflowError):
        cause = f"the artifact is not a zip with a readable {RECORD_FILE}"
        raise BadInputError(Problem(cause, "check what uploaded it", name)) from None
