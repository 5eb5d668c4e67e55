"""Chooses which recent jobs of a repository to read, within a number of requests, and reads their records or logs.

Every job is read once before any is read twice. What is left goes to other rows, older runs and unseen runners.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Protocol

from ci_matrix.agent.record import short_hash
from ci_matrix.core.labels import is_github_hosted, label_set, pool_pattern
from ci_matrix.diagnosis.model import without_row
from ci_matrix.github.model import TRUSTED_EVENTS, Job, RegisteredWorkflow, Run
from ci_matrix.github.reader import RunReader, records_by_job
from ci_matrix.sync.job_log import read_log
from ci_matrix.sync.sighting import Sighting, read_record
from ci_matrix.vendors.model import Host

RECENT = timedelta(days=35)  # it reaches a monthly schedule

_RUNS = 5  # of one workflow
_TRIES = 3  # for one row, or one runner, whose logs have told nothing
_PODS = 6  # of one pool, to see whether its hosts differ
_FEWEST_REQUESTS, _REQUESTS_PER_WORKFLOW, _MOST_REQUESTS = 300, 6, 900
_LEFT_TO_OTHERS = 50  # requests of the hourly quota, which the repository's workflows share
# These run the code of the run's own branch. Others, such as pull_request_target, may check out a fork's.
_BRANCH_EVENTS = (*TRUSTED_EVENTS, "pull_request", "merge_group", "release")


@dataclass(eq=False)
class Execution:
    """One time that a job ran on one of the team's own runners."""

    run: Run
    job: Job
    workflow: str  # its path, after OWNER/NAME if it is not of this checkout
    job_id: str | None  # None where several jobs of the files could have its name
    labels: tuple[str, ...]  # those that it asked for, less any that were made for this run
    sighting: Sighting | None = None  # None until it is read

    @property
    def key(self) -> tuple[str, str | None]:
        return self.workflow, self.job_id

    @property
    def began(self) -> datetime:
        return self.job.began or self.run.began

    @property
    def has_passed(self) -> bool:
        return self.job.conclusion == "success"

    @property
    def host(self) -> Host | None:
        """Returns the host that its log or record shows, once that has been read."""
        return self.sighting.host if self.sighting else None

    @property
    def is_conclusive(self) -> bool:
        """Says whether it was read, and got so far that an older run would tell no more of its software."""
        return bool(self.sighting and (self.has_passed or self.sighting.has_wheels))

    @property
    def pool(self) -> tuple[str, frozenset[str]]:
        """Returns a value that is equal for one runner, or for the short-lived runners of one pool."""
        pattern = pool_pattern(self.job.runner_name, self.job.labels)
        return (pattern, label_set(self.labels)) if pattern else (self.job.runner_name.lower(), frozenset())


class JobFinder(Protocol):
    """Tells which of a repository's workflows to read, and which job of them GitHub lists under a name."""

    def is_worth_listing(self, path: str) -> bool: ...

    def jobs_expected(self, path: str) -> set[tuple[str, str]]:
        """Returns the accelerator jobs that a workflow is known to run."""

    def identify(self, run: Run, job: Job) -> tuple[str, str | None]:
        """Returns the workflow and the id under which a job is noted."""


class OtherRepository:
    """The `JobFinder` of a repository whose files are not here. It goes by GitHub's names alone."""

    def __init__(self, name: str) -> None:
        self._name = name

    def is_worth_listing(self, path: str) -> bool:
        return path.startswith(".github/workflows/")

    def jobs_expected(self, path: str) -> set[tuple[str, str]]:
        return set()

    def identify(self, run: Run, job: Job) -> tuple[str, str | None]:
        return f"{self._name}/{run.path}", without_row(job.name)


class RepositoryReading:
    """The reading of one repository."""

    def __init__(
        self, reader: RunReader, finder: JobFinder, known: Mapping[str, Mapping[str, object]], now: datetime
    ) -> None:
        """`known` has the jobs that an earlier sync has noted, by their workflows."""
        self.executions: list[Execution] = []
        self.is_cut_short = False  # the requests ran out before each row of each job was read
        self._reader, self._finder, self._known, self._now = reader, finder, known, now
        self._limit = _FEWEST_REQUESTS
        self._records = cache(lambda run: records_by_job(reader.jobs(run), reader.records(run)))
        self._runs_listed: dict[int, list[Run]] = {}  # by workflow: those whose jobs have been asked for
        self._of_row: dict[object, list[Execution]] = {}  # those that have been read, by each thing that they tell of
        self._of_pool: dict[object, list[Execution]] = {}

    def read(self) -> None:
        reader = self._reader
        workflows = [each for each in reader.github.workflows() if self._finder.is_worth_listing(each.path)]
        self._limit = min(max(_FEWEST_REQUESTS, _REQUESTS_PER_WORKFLOW * len(workflows)), _MOST_REQUESTS)
        reader.budget.hold_back(_LEFT_TO_OTHERS, limit=self._limit + _LEFT_TO_OTHERS)
        if not workflows:
            return
        # Three lists of the whole repository save most workflows their own. Only the last is sure to be fresh.
        for filters in ({"event": "schedule"}, {"branch": reader.default_branch}, {}):
            reader.list_runs(None, **filters)
        with reader.failures.attempt("list the run records", optional=True):
            reader.list_records(since=self._now - RECENT, pages=3)
        for depth in range(_RUNS):
            self._list_jobs([each for each in workflows if not depth or self._lacks_jobs(each)])
            self._read_wanted(every_row=False)
        self._read_wanted(every_row=True)
        self.is_cut_short = any(self._is_row_wanted(each, every_row=True) for each in self._in_turn())
        self.is_cut_short |= len(self._runs_listed) < len(workflows)
        for _ in range(1, _RUNS):
            self._list_jobs(workflows)
            self._read_wanted(every_row=True)

    @property
    def _may_go_on(self) -> bool:
        """Says whether there are requests for one more step, which may take several pages."""
        return self._reader.budget.allows(self._limit - 10)

    # Runs and their jobs

    def _list_jobs(self, workflows: Sequence[RegisteredWorkflow]) -> None:
        """Lists the jobs of one more run of each workflow."""
        for workflow in workflows:
            if not self._may_go_on:
                return
            listed = self._runs_listed.setdefault(workflow.id, [])
            if len(listed) == _RUNS:
                continue
            with self._reader.failures.attempt(f"list the runs of {workflow.path}", optional=True):
                run = next((each for each in self._runs(workflow) if each.id not in {one.id for one in listed}), None)
                if run:
                    listed.append(run)
                    self.executions += self._executions(run)

    def _runs(self, workflow: RegisteredWorkflow) -> Iterator[Run]:
        """Yields the default branch's recent runs, newest first, or else those of the repository's other branches."""
        reader = self._reader

        def known() -> list[Run]:
            ran = (
                run for run in reader.known_runs(workflow.id) if run.conclusion not in ("skipped", "startup_failure")
            )
            return [run for run in ran if run.began > self._now - RECENT]

        yield from filter(reader.trusts, known())
        reader.list_runs(workflow.id)
        yield from filter(reader.trusts, known())
        if len(reader.known_runs(workflow.id)) >= 100:  # pull requests may have filled the page
            reader.list_runs(workflow.id, branch=reader.default_branch)
            yield from filter(reader.trusts, known())
        if not any(map(reader.trusts, known())):
            yield from (run for run in known() if run.event in _BRANCH_EVENTS and run.is_of_own_branch)

    def _executions(self, run: Run) -> Iterator[Execution]:
        for job in self._reader.jobs(run):
            is_hosted = job.is_hosted or is_github_hosted(job.labels)
            # Another branch may be trying what will never be merged, so only what works there counts.
            counts = job.finished if self._reader.trusts(run) else job.conclusion == "success"
            if counts and job.runner_name and not is_hosted:
                labels = tuple(label.replace(str(run.id), "RUN_ID") for label in job.labels)
                yield Execution(run, job, *self._finder.identify(run, job), labels)

    def _lacks_jobs(self, workflow: RegisteredWorkflow) -> bool:
        """Says whether an older run may have a job that the newer ones skipped, or one that got further."""
        own = [each for each in self.executions if each.run.workflow_id == workflow.id]
        told = {each.key for each in own if each.is_conclusive}
        runs = self._runs_listed.get(workflow.id, [])
        expected = {each.key for each in own} | self._finder.jobs_expected(workflow.path)
        return bool(expected - told) or not any(run.conclusion == "success" for run in runs)

    # Logs and records

    def _in_turn(self) -> list[Execution]:
        """Returns the unread executions: newer runs first, and in each a row of every job before a second of any.

        Jobs that are not known yet come first. Jobs and rows change places daily, so that none is always left over.
        """
        turns: Counter[object] = Counter()
        today = str(self._now.date())
        shuffled = sorted(self.executions, key=lambda one: short_hash([today, one.key, one.job.name]))

        def order(one: Execution) -> tuple[object, ...]:
            turns[one.key, one.run.id] += 1
            is_known = one.job_id in self._known.get(one.workflow, {})
            age = [run.id for run in self._runs_listed[one.run.workflow_id]].index(one.run.id)
            return age, turns[one.key, one.run.id], is_known

        return [each for each in sorted(shuffled, key=order) if not each.sighting]

    def _read_wanted(self, *, every_row: bool) -> None:
        for one in self._in_turn():
            if self._may_go_on and (self._is_row_wanted(one, every_row) or (every_row and self._is_host_wanted(one))):
                one.sighting = self._sighting(one)
                for key in (_row_of(one, True), _row_of(one, False)):
                    self._of_row.setdefault(key, []).append(one)
                self._of_pool.setdefault(one.pool, []).append(one)

    def _is_row_wanted(self, one: Execution, every_row: bool) -> bool:
        """Says whether its row is unread, or has only failed before it installed anything."""
        read = self._of_row.get(_row_of(one, every_row), [])
        return not any(each.is_conclusive for each in read) and len(read) < _TRIES

    def _is_host_wanted(self, one: Execution) -> bool:
        """Says whether its log may tell of a host that no later one has told of."""
        of_job = self._of_row.get(_row_of(one, False), [])
        if any(each.has_passed for each in of_job) and not any(each.host for each in of_job):
            return False  # this job never prints its host
        read = self._of_pool.get(one.pool, [])
        names = {each.job.runner_name for each in read if each.host and each.began >= one.began}
        return one.job.runner_name not in names and len(names) < _PODS and len(read) < _PODS * _TRIES

    def _sighting(self, one: Execution) -> Sighting:
        """Reads the job's run record, and its log for what that leaves open."""
        reader, of_record, of_log = self._reader, Sighting(), Sighting()
        with reader.failures.attempt(f"list the run records of {one.workflow}", optional=True):
            has_any = reader.known_records() or reader.knows_records(one.run)
            stored = self._records(one.run)[one.job.id] if has_any else ()
            if record := reader.first_readable(stored, one.job.name):
                of_record = read_record(record)
        if not (of_record.host and of_record.has_wheels):
            with reader.failures.attempt(f"read the log of {one.job.name}", optional=True):
                of_log = read_log(reader.github.log(one.job))
        software = of_record.software
        if not software or of_log.has_wheels:
            images = [each for each in software if each.is_image] or [each for each in of_log.software if each.is_image]
            software = (*images, *(each for each in of_log.software if not each.is_image))
        doubts = (*of_record.doubts, *of_log.doubts)
        return replace(of_log, host=of_record.host or of_log.host, software=software, doubts=doubts)


def _row_of(one: Execution, by_name: bool) -> object:
    """Returns what stands for one row of a job, or for all of its rows that ask for the same labels."""
    return (one.key, one.job.name) if by_name else (one.key, label_set(one.labels))
