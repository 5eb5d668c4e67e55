"""Reads the last nights from GitHub for the fleet page, what matters most first, since the quota may end early."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, timezone

from ci_matrix.agent.record import Record
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.words import count, name_some
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.diagnosis.sampling import Examination
from ci_matrix.github.budget import Task
from ci_matrix.github.errors import UnreachableError
from ci_matrix.github.model import Job, Run
from ci_matrix.github.reader import RunReader, StoredRecord, records_by_job
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.render.output import WATCHDOG_FILE

NIGHTS = 30

_LEFT_FOR_THE_WATCHDOG = 100  # of the hour's requests
_RUNS_A_DAY = 4  # of one workflow, which may have several schedules
_PUNCTUAL = timedelta(days=1)
_NEVER_STARTED = Cause(
    Verdict.FAILED, "failed", "the run failed before any job started", "read what GitHub says on the run's page"
)

Stage = Callable[[], None]  # some reading, which skips what has been done and stops when the quota does


@dataclass(frozen=True)
class Nightlies:
    """What is known of a repository's last nights, and what is not. The page is made from this."""

    title: str
    jobs: Sequence[JobResult]
    until: datetime  # when GitHub was read, or when the latest saved record's job started
    failures: Sequence[Finding] = ()
    unread: Sequence[Run] = ()  # their jobs were not listed, so only their own conclusion is known
    frequent: Sequence[str] = ()  # the workflows of which only each day's last few runs were taken


def nights_until(end: datetime) -> list[date]:
    return [end.date() - timedelta(days=back) for back in reversed(range(NIGHTS))]


def read_nights(
    examiner: Examiner, keys: WatchdogKeys, progress: Callable[[list[Stage]], Iterable[Stage]]
) -> Nightlies:
    """Lists the runs of every night, and reads as much about their jobs as the quota allows."""
    reader, now = examiner.reader, examiner.now
    since = datetime.combine(nights_until(now)[0], time(), timezone.utc)
    runs, frequent = _thinned(_nightly_runs(reader, keys, since, now))
    reader.budget.hold_back(_LEFT_FOR_THE_WATCHDOG)
    with reader.failures.attempt("list the artifacts", optional=True):
        reader.list_records(since)
    reading = _PageReading(examiner, runs)
    reading.read(progress)
    return Nightlies(reader.github.name, reading.results(), now, reading.failures(), reading.unread_runs(), frequent)


def _nightly_runs(reader: RunReader, keys: WatchdogKeys, since: datetime, now: datetime) -> list[Run]:
    """Returns the scheduled runs, and those of `watchdog.include` on the default branch, newest first."""

    def is_shown(path: str) -> bool:
        return not path.endswith(f"/{WATCHDOG_FILE}") and not keys.excludes(path)

    def is_nightly(run: Run) -> bool:
        is_included = keys.includes(run.path) and reader.trusts(run)
        return run.created_at >= since and is_shown(run.path) and (run.event == "schedule" or is_included)

    until = now + timedelta(days=1)  # this machine's clock may be behind
    try:
        is_whole = reader.list_runs_between(None, since, until, event="schedule")
    except UnreachableError:  # each workflow's own list holds the same
        is_whole = False
    workflows = []
    if keys.include or not is_whole:
        with reader.failures.attempt("list the workflows, and so find all their nightly runs"):
            workflows = [each for each in reader.github.workflows() if is_shown(each.path)]
    # A workflow that runs every few minutes comes last, so that it cannot use up the others' requests.
    for workflow in sorted(workflows, key=lambda each: len(reader.known_runs(each.id))):
        with reader.failures.attempt(f"list the runs of {workflow.path}"):
            if keys.includes(workflow.path):
                reader.list_runs_between(workflow.id, since, until, branch=reader.default_branch)
            elif not is_whole:
                reader.list_runs_between(workflow.id, since, until, event="schedule")
    latest = {run.workflow_id: run for run in reversed(reader.known_runs()) if is_nightly(run)}
    # Filtered lists can be days out of date, so only one with no filter can show that a workflow has stopped.
    for run in (run for run in latest.values() if now - run.created_at > _PUNCTUAL):
        with reader.failures.attempt(f"list the runs of {run.path}"):
            reader.list_runs(run.workflow_id)
    return [run for run in reader.known_runs() if is_nightly(run)]


def _thinned(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Returns each workflow's last few runs of a day, the last of every day first, and the workflows that had more."""
    seen: Counter[tuple[int, date]] = Counter()
    places = {}
    for run in runs:
        seen[run.workflow_id, run.created_at.date()] += 1
        places[run.id] = seen[run.workflow_id, run.created_at.date()]
    kept = sorted((run for run in runs if places[run.id] <= _RUNS_A_DAY), key=lambda run: places[run.id])
    return kept, sorted({run.workflow for run in runs if places[run.id] > _RUNS_A_DAY})


class _PageReading:
    """Reads the jobs, causes and records of the nightly runs in one order, for as long as the quota lasts."""

    def __init__(self, examiner: Examiner, runs: Sequence[Run]) -> None:
        self._examiner, self._reader = examiner, examiner.reader
        self._failures, self._budget = self._reader.failures, self._reader.budget
        self._runs = [run for run in runs if run.conclusion != "skipped"]
        self._newest_first = sorted(self._runs, key=lambda run: run.created_at, reverse=True)
        self._by_workflow: dict[int, list[Run]] = defaultdict(list)  # newest first
        for run in self._newest_first:
            self._by_workflow[run.workflow_id].append(run)
        self._asked: set[int] = set()  # the runs whose jobs were asked for, whatever came of it
        self._jobs: dict[int, list[Job]] = {}  # by run
        self._examinations: dict[int, Examination] = {}  # by run
        self._passes: dict[int, JobResult] = {}  # by job, where the log was read
        self._stored: dict[int, list[StoredRecord]] = {}  # by job
        self._records: dict[int, Record | None] = {}  # by job; None where it has none that can be read

    def read(self, progress: Callable[[list[Stage]], Iterable[Stage]]) -> None:
        latest: list[Stage] = [self._latest_jobs, self._latest_causes, self._latest_records]
        earlier: list[Stage] = [self._telling_jobs, self._all_causes, self._all_jobs, self._all_records]
        for stage in progress([*latest, *earlier, self._latest_green_logs]):
            stage()

    def _latest_jobs(self) -> None:
        """Lists each workflow's latest run, and its latest that came to a result."""
        for runs in self._by_workflow.values():
            self._list([runs[0], next((run for run in runs if run.conclusion in ("success", "failure")), runs[0])])

    def _latest_causes(self) -> None:
        latest = dict.fromkeys(run for history in self._histories() for run, _ in _back_to_one_ended(history))
        self._examine(latest, alike_too=False, green_too=True)  # a green job's host may have drifted

    def _latest_records(self) -> None:
        """Reads each runner's latest record, and for each red cell its latest and the last that passed."""
        self._read_records({job.runner_name: (run, job) for run, job in reversed(list(self._listed()))}.values())
        for history in self._histories():
            passes = [(run, job) for run, job in history if job.conclusion == "success"]
            if history[0] not in passes:
                self._read_records([history[0], *passes[:1]])

    def _telling_jobs(self) -> None:
        """Lists the runs whose own conclusion does not tell: red ones, and those among which a cell came or went."""
        self._list(runs[-1] for runs in self._by_workflow.values())
        changed = {key for key, runs in self._by_workflow.items() if self._names(runs[0]) != self._names(runs[-1])}
        self._list(run for run in self._runs if run.conclusion != "success" or run.workflow_id in changed)

    def _all_causes(self) -> None:
        self._latest_causes()  # of the cells that have only now shown up
        for run in self._runs:
            self._examine([run], alike_too=True)

    def _all_jobs(self) -> None:
        self._list(self._runs)

    def _all_records(self) -> None:
        for run in self._runs:
            self._examine([run], alike_too=False, green_too=True)
            self._read_records((run, job) for job in self._jobs.get(run.id, ()))

    def _latest_green_logs(self) -> None:
        """Reads the log of each cell's latest pass that has no record, since it may show that no device was used."""
        for run, job in (_back_to_one_ended(history)[-1] for history in self._histories()):
            is_unrecorded = job.id in self._records and not self._stored.get(job.id)
            if job.conclusion == "success" and is_unrecorded and not job.is_hosted and not self._budget.is_used_up:
                self._passes[job.id] = self._examiner.examine(run, job)

    def _list(self, runs: Iterable[Run]) -> None:
        for run in runs:
            if run.id not in self._asked and not self._budget.is_used_up:
                self._asked.add(run.id)
                with self._failures.attempt(f"list the jobs of the runs of {run.created_at:%Y-%m-%d}"):
                    self._jobs[run.id] = [job for job in self._reader.jobs(run) if job.conclusion != "skipped"]

    def _examine(self, runs: Iterable[Run], *, alike_too: bool, green_too: bool = False) -> None:
        def samples(run: Run) -> Task:
            if run.id not in self._examinations:
                self._examinations[run.id] = Examination(self._examiner, run, self._jobs[run.id])
            while self._examinations[run.id].read_sample(alike_too=alike_too):
                yield

        def is_wanted(run: Run) -> bool:
            return any(green_too or job.conclusion != "success" for job in self._jobs.get(run.id, ()))

        self._budget.take_turns(map(samples, filter(is_wanted, runs)), math.inf)

    def _read_records(self, jobs: Iterable[tuple[Run, Job]]) -> None:
        for run, job in jobs:
            if job.id not in self._records and not self._budget.is_used_up:
                unanswered = self._failures.unanswered
                if job.id not in self._stored:
                    with self._failures.attempt(f"read the run record of {job.name}", optional=True):
                        self._stored |= records_by_job(self._jobs[run.id], self._reader.records(run))
                record = self._reader.first_readable(self._stored.get(job.id, [])[:1], job.name)
                if self._failures.unanswered == unanswered:
                    self._records[job.id] = record

    def _listed(self) -> Iterator[tuple[Run, Job]]:
        """Yields the jobs that are known so far, newest first."""
        return ((run, job) for run in self._newest_first for job in self._jobs.get(run.id, ()))

    def _histories(self) -> Iterable[list[tuple[Run, Job]]]:
        """Returns each cell's known jobs, newest first."""
        cells = defaultdict(list)
        for run, job in self._listed():
            cells[run.workflow_id, job.name].append((run, job))
        return cells.values()

    def _names(self, run: Run) -> set[str]:
        return {job.name for job in self._jobs.get(run.id, ())}

    # What came of it

    def results(self) -> list[JobResult]:
        examined, results = self._examined(), []
        for run, job in self._listed():
            result = examined.get(job.id) or self._examiner.by_list_alone(run, job)
            is_explained = job.id in examined and result.is_complete
            if not is_explained and result.verdict in (Verdict.FAILED, Verdict.CANCELLED):
                reason = f"{result.cause.reason}, and the cause was not read"
                result = replace(result, cause=replace(result.cause, reason=reason))
            results.append(result.with_record(self._records.get(job.id)))
        return [*results, *self._never_started()]

    def _examined(self) -> dict[int | None, JobResult]:
        results = (result for each in self._examinations.values() for result in each.results())
        return {result.job_id: result for result in (*results, *self._passes.values())}

    def _never_started(self) -> Iterator[JobResult]:
        """Yields a red night for each cell where a run failed with no job, as it does for a slip in its file."""
        for runs in self._by_workflow.values():
            names = {runs[0].workflow}
            for run in reversed(runs):
                names = self._names(run) or names
                if run.conclusion in ("failure", "startup_failure") and self._jobs.get(run.id) == []:
                    yield from (JobResult.of_run(run, name, _NEVER_STARTED) for name in sorted(names))

    def unread_runs(self) -> list[Run]:
        return [run for run in self._runs if run.id not in self._jobs]

    def failures(self) -> list[Finding]:
        """Returns a warning that sums up what was left out, if anything was, and then those for what failed."""
        unread = self.unread_runs()
        explained = {job_id for job_id, result in self._examined().items() if result.is_complete}
        unexplained = [
            run.began for run, job in self._listed() if job.conclusion != "success" and job.id not in explained
        ]
        unrecorded = [run.began for run, job in self._listed() if job.id not in self._records]
        parts = []
        if absent := {run.workflow for run in unread} - {run.workflow for run in self._runs if run.id in self._jobs}:
            parts.append(f"any job of {name_some(sorted(absent), 10)}")
        if unread:
            green, days = sum(run.conclusion == "success" for run in unread), _days([run.began for run in unread])
            parts.append(f"the jobs of {count(len(unread), 'run')}, of which {green:,} passed, {days}")
        if unexplained:
            parts.append(f"why {count(len(unexplained), 'job')} did not pass, {_days(unexplained)}")
        if unrecorded:
            parts.append(f"the versions and metrics of {count(len(unrecorded), 'job')}, {_days(unrecorded)}")
        if not parts:
            return self._failures.findings()
        rule, fix = "not-reached", "run `ci-matrix explain JOB` for one job's cause"
        if self._budget.is_used_up:
            rule = "rate-limit"
            fix = "the hour's requests ran out, so use a token with a larger quota, or give --records"
        left_out = Finding(rule, Level.WARNING, Verdict.UNKNOWN, f"not reached: {'; '.join(parts)}", fix)
        return [left_out, *self._failures.findings()]


def _back_to_one_ended(history: Sequence[tuple[Run, Job]]) -> Sequence[tuple[Run, Job]]:
    """Returns a cell's jobs that are going on, and its latest that has ended."""
    for nights, (_, job) in enumerate(history, 1):
        if job.finished:
            return history[:nights]
    return history


def _days(starts: Sequence[datetime]) -> str:
    return f"from {min(starts):%Y-%m-%d} to {max(starts):%Y-%m-%d}"
