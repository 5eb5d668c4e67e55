"""A repository's runs, jobs and records, each read once, from repository-wide lists where those reach."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from itertools import islice

from ci_matrix.collect.failures import PartialFailures
from ci_matrix.core.findings import Verdict
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import RefusedError, UnreachableError
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord, download_record, stored_records
from ci_matrix.records.record import FINAL, Record

_PAGES = 4  # of a repository-wide list
_ARTIFACT_PAGES = 8  # the records of one full matrix fill five
_RUNS_FOR_LAST_GOOD = 3


class Archive:
    def __init__(self, github: GitHub) -> None:
        self.github = github
        self.has_all_lists = True  # False where a list of runs failed, so that some may not be known
        self._jobs: dict[tuple[int, int], list[Job]] = {}  # by run and attempt
        self._unanswered_jobs: dict[tuple[int, int], UnreachableError] = {}
        self._runs: dict[int, dict[int, Run]] = defaultdict(dict)  # by workflow, then by id
        self._asked: set[tuple[int, str]] = set()
        self._knows_queued_runs = False
        self._records: dict[int, list[StoredRecord]] = defaultdict(list)  # by run
        self._records_listed: set[int] = set()
        self._all_records_since: float | None = None
        self._downloads: dict[int, Record] = {}

    def jobs(self, run: Run) -> list[Job]:
        """Gives each job as it last ran, with those that a partial re-run carried over."""
        jobs = self.jobs_of_all_attempts(run)
        last = {job.name: job.run_attempt for job in jobs}
        return [job for job in jobs if job.run_attempt == last[job.name]]

    def jobs_of_all_attempts(self, run: Run) -> list[Job]:
        """Lists the run's jobs once. A list that fails at every page size is not asked for again, but fails alike."""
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
        """Gives every job that has been listed so far, with no request."""
        return (job for jobs in self._jobs.values() for job in jobs)

    def load_runs(self, scheduled: Collection[int], failures: PartialFailures, *, of_every_event: bool = False) -> None:
        """Lists the recent runs of every workflow. `scheduled` are the ids of those that should have some."""
        github, branch = self.github, self.github.repository.default_branch
        lists = {  # each is lazy, and sends its request when it is read
            "scheduled": self._scheduled_runs(scheduled),
            "dispatched": github.runs(event="workflow_dispatch", branch=branch),
            "default branch's": github.runs(branch=branch) if of_every_event else iter(()),
            "running": github.runs(status="in_progress"),  # a hung run can be older than the other lists reach
            "latest": github.runs(),  # last, since only a list with no filter is sure to be fresh
        }
        before = failures.unanswered
        for which, runs in lists.items():
            # A workflow of which no run shows up here is asked for its own list.
            with failures.attempt(f"list the {which} runs"), contextlib.suppress(RefusedError):
                self._keep(runs)
        self.has_all_lists = failures.unanswered == before

    def _scheduled_runs(self, workflows: Collection[int]) -> Iterator[Run]:
        """Yields the repository's scheduled runs, and pages on until each of these workflows has shown up."""
        unseen = set(workflows)
        for count, run in enumerate(self.github.runs(event="schedule", pages=_PAGES), 1):
            yield run
            unseen.discard(run.workflow_id)
            if count % 100 == 0 and not unseen:
                return

    def known_runs(self, workflow_id: int | None = None) -> list[Run]:
        """Gives the runs that have been listed, of one workflow or of all, newest first and with no request."""
        lists = [self._runs[workflow_id]] if workflow_id else self._runs.values()
        runs = (run for each in lists for run in each.values())
        return sorted(runs, key=lambda run: (run.created_at, run.id), reverse=True)

    def ask_for_runs(self, workflow_id: int, event: str) -> None:
        if (workflow_id, event) not in self._asked:
            listed = self.github.runs(workflow_id, event=event)
            self._keep(run for run in listed if run.id not in self._runs[workflow_id])
            self._asked.add((workflow_id, event))

    def ask_for_runs_on_default_branch(self, workflow_id: int) -> None:
        listed = self.github.runs(workflow_id, branch=self.github.repository.default_branch)
        self._keep(run for run in listed if run.id not in self._runs[workflow_id])

    def ask_for_queued_runs(self) -> None:
        """A run reads `queued` while some of its jobs execute, and can be older than the other lists reach."""
        if not self._knows_queued_runs:
            self._keep(run for run in self.github.runs(status="queued") if run.id not in self._runs[run.workflow_id])
            self._knows_queued_runs = True

    def confirm_runs_since(self, workflow_id: int, since: datetime) -> bool:
        """Reads the list with no filter, which alone is sure to be fresh. False if it does not reach that far."""
        count = 0
        for count, run in enumerate(self.github.runs(workflow_id, pages=_PAGES), 1):
            self._keep([run])
            if run.created_at < since and count % 100 == 0:
                return True
        return count < _PAGES * 100

    def runs_of(self, workflow_id: int, event: str) -> list[Run]:
        """Lists the workflow's scheduled runs, and those of `event` on the default branch, newest first."""
        self.ask_for_runs(workflow_id, "schedule")
        if event != "schedule":
            self.ask_for_runs(workflow_id, event)
        runs = self.known_runs(workflow_id)
        branch = self.github.repository.default_branch
        return [run for run in runs if run.event == "schedule" or (run.event == event and run.is_on(branch))]

    def trusts(self, run: Run) -> bool:
        return run.is_trusted(self.github.repository.default_branch)

    def _keep(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._runs[run.workflow_id][run.id] = run

    def load_records(self, since: datetime) -> None:
        """Lists the names of the whole repository's records, as far back as `since` if a few pages reach it."""
        found, count, oldest = [], 0, since
        with contextlib.suppress(RefusedError):
            for count, artifact in enumerate(self.github.artifacts(pages=_ARTIFACT_PAGES), 1):
                found.append(artifact)
                oldest = artifact.created_at or oldest
                if count % 100 == 0 and oldest < since:
                    break
            if all(artifact.run_id for artifact in found):
                self._all_records_since = 0 if count % 100 or not count else oldest.timestamp()
                for stored in stored_records(found):
                    self._records[stored.artifact.run_id or 0].append(stored)

    def knows_records(self, run: Run) -> bool:
        since = self._all_records_since
        return run.id in self._records_listed or (since is not None and run.created_at.timestamp() > since)

    def records(self, run: Run) -> list[StoredRecord]:
        """Lists the run's records. A run that could have forged them is taken to have none."""
        if not self.trusts(run):
            return []
        if not self.knows_records(run):
            self._records[run.id] = list(stored_records(self.github.artifacts(run.id, pages=_ARTIFACT_PAGES)))
            self._records_listed.add(run.id)
        return self._records[run.id]

    def download(self, stored: StoredRecord) -> Record:
        if stored.artifact.id not in self._downloads:
            self._downloads[stored.artifact.id] = download_record(self.github, stored)
        return self._downloads[stored.artifact.id]

    def last_good(self, run: Run, cell: str) -> tuple[Run, Record] | None:
        """Finds the last run before this one in which the cell passed, and its record."""
        for earlier in self._earlier(run):
            for stored in self.records(earlier):
                if (stored.name.cell, stored.name.stage, stored.name.verdict) == (cell, FINAL, Verdict.PASSED):
                    return earlier, self.download(stored)
        return None

    def _earlier(self, run: Run) -> Iterator[Run]:
        """Gives the earlier runs that cost no request, then the nearest few that do, then the last green one."""

        def before(runs: Iterable[Run]) -> list[Run]:
            return [other for other in runs if (other.created_at, other.id) < (run.created_at, run.id)]

        yield from filter(self.knows_records, before(self.known_runs(run.workflow_id)))
        runs = before(self.runs_of(run.workflow_id, run.event))
        green = next((other for other in runs if other.conclusion == "success"), None)
        yield from islice(runs, _RUNS_FOR_LAST_GOOD)
        yield from filter(None, [green])
