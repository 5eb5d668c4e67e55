"""Reads a repository's runs, jobs and run records, for every command that looks at them.

Each thing is asked for once, and from a list of the whole repository where one reaches it. A method whose name starts
with `known_` or `knows_` sends no request.
"""

from __future__ import annotations

import contextlib
import io
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from ci_matrix.agent.record import (
    FINAL,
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
from ci_matrix.core.findings import Verdict
from ci_matrix.github.errors import PartialFailures, RefusedError, UnreachableError
from ci_matrix.github.model import TRUSTED_EVENTS, Artifact, Job, Run

if TYPE_CHECKING:  # it loads PyGithub, which a saved record does not need
    from ci_matrix.github.client import GitHub

_PAGES = 4  # of a list of runs
_ARTIFACT_PAGES = 8  # the records of one full matrix fill five
_LONGEST_LIST = 1000  # GitHub ends a filtered list there
_RUNS_OF_AN_EVENT = 20
_RUNS_FOR_LAST_GOOD = 3

ARTIFACT_LIMIT = 50 << 20  # bytes: the record, and the guard's evidence beside it
_CLOCK_SLACK = timedelta(minutes=1)


@dataclass(frozen=True)
class StoredRecord:
    """A record on GitHub, of which only what its artifact's name says is known."""

    artifact: Artifact
    name: ArtifactName


class RunReader:
    """All that one command has read of a repository's runs, what that cost, and what it could not read."""

    def __init__(self, github: GitHub) -> None:
        self.github, self.budget = github, github.budget
        self.failures = PartialFailures()
        self.run = cache(github.run)
        self._runs: dict[int, dict[int, Run]] = defaultdict(dict)  # by workflow, then by id
        self._lists_read: set[tuple[int | None, tuple[tuple[str, str], ...]]] = set()  # by workflow and filters
        self._jobs: dict[tuple[int, int], list[Job]] = {}  # by run and attempt
        self._unanswered_jobs: dict[tuple[int, int], UnreachableError] = {}
        self._records: dict[int, list[StoredRecord]] = defaultdict(list)  # by run
        self._runs_with_records_listed: set[int] = set()
        self._all_records_since = math.inf  # a timestamp
        self._downloads: dict[int, Record] = {}  # by artifact

    @property
    def default_branch(self) -> str:
        return self.github.repository.default_branch

    def trusts(self, run: Run) -> bool:
        return run.is_trusted(self.default_branch)

    # Runs

    def known_runs(self, workflow_id: int | None = None) -> list[Run]:
        """Returns the runs that have been listed, of one workflow or of all, newest first."""
        lists = [self._runs[workflow_id]] if workflow_id else self._runs.values()
        runs = (run for each in lists for run in each.values())
        return sorted(runs, key=lambda run: run.order, reverse=True)

    def list_runs(self, workflow_id: int | None = None, **filters: str) -> None:
        """Lists the latest page of runs that match, once. A filtered list can be stale, so it replaces no known run."""
        which = workflow_id, tuple(filters.items())
        if which not in self._lists_read:
            for run in self.github.runs(workflow_id, pages=1, **filters):
                if not filters or run.id not in self._runs[run.workflow_id]:
                    self._keep([run])
            self._lists_read.add(which)

    def list_recent_runs(self, scheduled: Collection[int], *, of_every_event: bool = False) -> bool:
        """Lists the recent runs of every workflow, and says whether each list was answered.

        `scheduled` are the ids of the workflows that should have some.
        """
        github, branch = self.github, self.default_branch
        lists = {  # each is lazy, and sends its request when it is read
            "scheduled": self._scheduled_runs(scheduled),
            "dispatched": github.runs(event="workflow_dispatch", branch=branch),
            "default branch's": github.runs(branch=branch) if of_every_event else iter(()),
            "running": github.runs(status="in_progress"),  # a hung run can be older than the other lists reach
            "latest": github.runs(),  # last, since only a list with no filter is sure to be fresh
        }
        unanswered = self.failures.unanswered
        for which, runs in lists.items():
            # A workflow of which no run shows up here is asked for its own list.
            with self.failures.attempt(f"list the {which} runs"), contextlib.suppress(RefusedError):
                self._keep(runs)
        return self.failures.unanswered == unanswered

    def _scheduled_runs(self, workflows: Collection[int]) -> Iterator[Run]:
        """Yields the repository's scheduled runs, and pages on until each of these workflows has shown up."""
        unseen = set(workflows)
        for count, run in enumerate(self.github.runs(event="schedule", pages=_PAGES), 1):
            yield run
            unseen.discard(run.workflow_id)
            if count % 100 == 0 and not unseen:
                return

    def list_runs_between(self, workflow_id: int | None, since: datetime, until: datetime, **filters: str) -> bool:
        """Lists the runs that were created between two times, and says whether that is all of them.

        GitHub cuts a long list off. For one workflow it then asks for another that ends where that one did.
        """
        while True:
            created = f"{since:%Y-%m-%dT%H:%M:%SZ}..{until:%Y-%m-%dT%H:%M:%SZ}"
            runs = self.github.runs(workflow_id, pages=_LONGEST_LIST // 100, created=created, **filters)
            listed = list(takewhile(lambda run: run.created_at >= since, runs))
            self._keep(listed)
            if len(listed) < _LONGEST_LIST:
                return True
            if not workflow_id or listed[-1].created_at >= until:
                return False
            until = listed[-1].created_at

    def confirm_runs_since(self, workflow_id: int, since: datetime) -> bool:
        """Lists a workflow's runs with no filter, which alone is sure to be fresh. Says whether it got back so far."""
        count = 0
        for count, run in enumerate(self.github.runs(workflow_id, pages=_PAGES), 1):
            self._keep([run])
            if run.created_at < since and count % 100 == 0:
                return True
        return count < _PAGES * 100

    def runs_of(self, workflow_id: int, event: str) -> list[Run]:
        """Returns the workflow's scheduled runs, and those of `event` on the default branch, newest first."""
        self.list_runs(workflow_id, event="schedule")
        self.list_runs(workflow_id, event=event)
        runs = self.known_runs(workflow_id)
        return [
            run for run in runs if run.event == "schedule" or (run.event == event and run.is_on(self.default_branch))
        ]

    def trusted_runs(self) -> list[Run]:
        """Returns the latest runs of each event that only the repository's own people can cause, newest first."""
        runs: list[Run] = []
        for event in TRUSTED_EVENTS:
            self.list_runs(event=event, branch=self.default_branch)
            runs += [run for run in self.known_runs() if run.event == event and self.trusts(run)][:_RUNS_OF_AN_EVENT]
        return sorted(runs, key=lambda run: run.began, reverse=True)

    def _keep(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._runs[run.workflow_id][run.id] = run

    # Jobs

    def jobs(self, run: Run) -> list[Job]:
        """Returns each job of the run as it last ran, with those that a partial re-run carried over."""
        jobs = self.jobs_of_all_attempts(run)
        last_attempt = {job.name: job.run_attempt for job in jobs}
        return [job for job in jobs if job.run_attempt == last_attempt[job.name]]

    def jobs_of_all_attempts(self, run: Run) -> list[Job]:
        """Returns every job of the run. A list that failed at every page size fails again, without a request."""
        key = run.id, run.run_attempt
        if key in self._unanswered_jobs:
            raise self._unanswered_jobs[key].with_traceback(None)
        if key not in self._jobs:
            try:
                self._jobs[key] = self.github.jobs(run)
            except UnreachableError as error:
                self._unanswered_jobs[key] = error
                raise
        return self._jobs[key]

    def knows_jobs(self, run: Run) -> bool:
        return (run.id, run.run_attempt) in self._jobs

    def known_jobs(self) -> Iterator[Job]:
        return (job for jobs in self._jobs.values() for job in jobs)

    # Records

    def list_records(self, since: datetime | None = None, pages: int = _ARTIFACT_PAGES) -> bool:
        """Lists the whole repository's records, back to `since` if the pages reach it. Says whether that is all."""
        artifacts, oldest = [], since
        with contextlib.suppress(RefusedError):
            for artifact in self.github.artifacts(pages=pages):
                artifacts.append(artifact)
                oldest = artifact.created_at or oldest
                if len(artifacts) % 100 == 0 and since and oldest and oldest < since:
                    break
            if all(artifact.run_id for artifact in artifacts):
                for stored in _stored_records(artifacts):
                    self._records[stored.artifact.run_id or 0].append(stored)
                if not artifacts or len(artifacts) % 100:  # the last page was not full
                    self._all_records_since = 0
                elif oldest:
                    self._all_records_since = oldest.timestamp()
        return self._all_records_since == 0

    def known_records(self) -> list[StoredRecord]:
        """Returns every record that has been listed, newest first. Those of forks' runs are among them."""
        return newest_first(stored for records in self._records.values() for stored in records)

    def knows_records(self, run: Run) -> bool:
        return run.id in self._runs_with_records_listed or run.created_at.timestamp() > self._all_records_since

    def records(self, run: Run) -> list[StoredRecord]:
        """Returns the run's records. A run that could have forged them is taken to have none."""
        if not self.trusts(run):
            return []
        if not self.knows_records(run):
            self._records[run.id] = list(_stored_records(self.github.artifacts(run.id, pages=_ARTIFACT_PAGES)))
            self._runs_with_records_listed.add(run.id)
        return self._records[run.id]

    def download(self, stored: StoredRecord) -> Record:
        """Returns what a record holds. Raises GitHubError, or BadInputError for what is too large or is no record."""
        artifact = stored.artifact
        if artifact.size_in_bytes > ARTIFACT_LIMIT:
            cause = f"the artifact is larger than the limit of {ARTIFACT_LIMIT:,} bytes"
            raise BadInputError(Problem(cause, "download it from the run's page", artifact.name))
        if artifact.id not in self._downloads:
            self._downloads[artifact.id] = read_artifact(self.github.artifact(artifact, ARTIFACT_LIMIT), artifact.name)
        return self._downloads[artifact.id]

    def first_readable(self, records: Sequence[StoredRecord], job_name: str) -> Record | None:
        """Returns the first of a job's records that can be downloaded, and notes the failure of any before it."""
        for stored in records:
            with self.failures.attempt(f"read the run record of {job_name}", optional=True):
                return self.download(stored)
        return None

    def record_of_pass(self, run: Run, cell: str) -> StoredRecord | None:
        """Returns the final record of a cell in this run, if the cell passed."""
        for stored in newest_first(self.records(run)):
            if (stored.name.cell, stored.name.stage, stored.name.verdict) == (cell, FINAL, Verdict.PASSED):
                return stored
        return None

    def last_good(self, run: Run, cell: str) -> tuple[Run, Record] | None:
        """Returns the last run before this one in which the cell passed, and the cell's record."""
        for earlier in self._runs_that_may_have_passed(run):
            if stored := self.record_of_pass(earlier, cell):
                return earlier, self.download(stored)
        return None

    def _runs_that_may_have_passed(self, run: Run) -> Iterator[Run]:
        """Yields the earlier runs that cost no request, then the nearest few that do, then the last green one."""
        known = [other for other in self.known_runs(run.workflow_id) if other.order < run.order]
        yield from filter(self.knows_records, known)
        earlier = [other for other in self.runs_of(run.workflow_id, run.event) if other.order < run.order]
        yield from earlier[:_RUNS_FOR_LAST_GOOD]
        yield from islice((other for other in earlier if other.conclusion == "success"), 1)


# The records among a run's artifacts


def _stored_records(artifacts: Iterable[Artifact]) -> Iterator[StoredRecord]:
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
    record = without_job_words(read_record(_unzip(data, name) if data.startswith(b"PK") else data, name))
    return replace(record, tests=record.tests and record.tests.packed())


def _unzip(data: bytes, name: str) -> bytes:
    try:
        return Archive(io.BytesIO(data)).read(RECORD_FILE, RECORD_LIMIT + 1)
    except BadArchiveError:
        cause = f"the artifact is not a zip with a readable {RECORD_FILE}"
        raise BadInputError(Problem(cause, "check what uploaded it", name)) from None
