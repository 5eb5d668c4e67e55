"""Reads the last nights from GitHub for the fleet page, what matters most first, since the quota may end early."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timezone

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.examine import Case, Examination, Examiner
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.nightlies import Nightlies, UnreadRun, nights_until, not_reached
from ci_matrix.collect.nightly_runs import nightly_runs
from ci_matrix.core.escape import web_address
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.job_runs import JobRun, from_github, with_record, workflow_of
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord, records_by_job
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.records.record import Record

_log = logging.getLogger(__name__)

_RESERVE = 100  # of the hour's requests, left for the watchdog
_RUNS_A_DAY = 4  # of one workflow, which may have several schedules

# A stage yields before each piece of work that takes requests, and skips what has been done already.
Stage = Callable[[], Iterator[None]]
_NEVER_STARTED = Cause(
    Verdict.FAILED, "failed", "the run failed before any job started", "read what GitHub says on the run's page"
)

Turn = tuple[Stage, float]  # with the share of the remaining quota that it may spend


def read_nights(
    github: GitHub, keys: WatchdogKeys, now: datetime, progress: Callable[[list[Turn]], Iterable[Turn]]
) -> Nightlies:
    failures, transport = PartialFailures(), github.transport
    since = datetime.combine(nights_until(now)[0], time(), timezone.utc)
    runs, frequent = _thinned(nightly_runs(github, keys, failures, since, now))
    transport.reserve = _RESERVE
    archive = Archive(github)
    with failures.attempt("list the artifacts", optional=True):
        archive.load_records(since)
    reader = _Reader(Examiner(archive, failures, now), runs)
    turns: list[Turn] = [
        (reader.latest_jobs, 1),
        (reader.latest_causes, 0.4),
        (reader.latest_records, 0.15),
        (reader.telling_jobs, 0.8),
        (reader.all_causes, 0.5),
        (reader.all_jobs, 0.7),
        (reader.all_records, 1),
    ]
    # What one stage did not need goes to those that were cut short.
    for stage, share in progress([*turns, *((stage, 1) for stage, _ in turns), (reader.latest_green_logs, 1)]):
        limit = transport.requests + share * (transport.remaining - _RESERVE)
        for _ in stage():
            if transport.requests >= limit:
                break
        _log.debug("%d requests after reading %s", transport.requests, stage.__name__)
    return reader.result(github.name, frequent)


def _thinned(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Keeps each workflow's last few runs of a day. The last of every day come first, and newer before older."""
    seen: Counter[tuple[int, date]] = Counter()
    places = {}
    for run in runs:
        seen[run.workflow_id, run.created_at.date()] += 1
        places[run.id] = seen[run.workflow_id, run.created_at.date()]
    kept = sorted((run for run in runs if places[run.id] <= _RUNS_A_DAY), key=lambda run: places[run.id])
    return kept, sorted({workflow_of(run) for run in runs if places[run.id] > _RUNS_A_DAY})


class _Reader:
    def __init__(self, examiner: Examiner, runs: Sequence[Run]) -> None:
        self._examiner, self._archive, self._failures = examiner, examiner.archive, examiner.failures
        self._runs = [run for run in runs if run.conclusion != "skipped"]
        self._by_workflow: dict[int, list[Run]] = defaultdict(list)  # newest first
        for run in sorted(self._runs, key=lambda run: run.created_at, reverse=True):
            self._by_workflow[run.workflow_id].append(run)
        self._asked: set[int] = set()
        self._jobs: dict[int, list[Job]] = {}  # by run
        self._examinations: dict[int, Examination] = {}  # by run
        self._passes: dict[int, Case] = {}  # by job, where the log was read
        self._stored: dict[int, list[StoredRecord]] = {}  # by job
        self._records: dict[int, Record | None] = {}  # by job; None where it has none that can be read

    def latest_jobs(self) -> Iterator[None]:
        """Lists each workflow's runs back to the latest that came to a result."""
        for runs in self._by_workflow.values():
            ended = next((n for n, run in enumerate(runs) if run.conclusion in ("success", "failure")), 0)
            yield from self._list(dict.fromkeys([runs[0], runs[ended]]))

    def latest_causes(self) -> Iterator[None]:
        latest = dict.fromkeys(run for history in self._histories() for run, _ in _back_to_one_ended(history))
        yield from self._examine(latest, alike_too=False, green_too=True)  # a green job's host may have drifted

    def latest_records(self) -> Iterator[None]:
        """Reads each runner's latest record, and for each red cell its latest and the last that passed."""
        by_runner = {job.runner_name: (run, job) for run, job in reversed(list(self._listed()))}
        yield from self._read_records(by_runner.values())
        for history in self._histories():
            passes = [(run, job) for run, job in history if job.conclusion == "success"]
            yield from self._read_records([] if history[0] in passes else [history[0], *passes[:1]])

    def telling_jobs(self) -> Iterator[None]:
        """Lists the runs whose own conclusion does not tell: red ones, and those among which a cell came or went."""
        yield from self._list(runs[-1] for runs in self._by_workflow.values())
        changed = {key for key, runs in self._by_workflow.items() if self._names(runs[0]) != self._names(runs[-1])}
        yield from self._list(run for run in self._runs if run.conclusion != "success" or run.workflow_id in changed)

    def all_causes(self) -> Iterator[None]:
        yield from self.latest_causes()
        for run in self._runs:
            yield from self._examine([run], alike_too=True)

    def all_jobs(self) -> Iterator[None]:
        yield from self._list(self._runs)

    def all_records(self) -> Iterator[None]:
        for run in self._runs:
            yield from self._examine([run], alike_too=False, green_too=True)
            yield from self._read_records((run, job) for job in self._jobs.get(run.id, ()))

    def latest_green_logs(self) -> Iterator[None]:
        """Where no record says that the device worked, the log of a cell's latest pass may show that it did not."""
        for run, job in (_back_to_one_ended(history)[-1] for history in self._histories()):
            is_unrecorded = job.id in self._records and not self._stored.get(job.id)
            if job.conclusion == "success" and is_unrecorded and not job.is_hosted:
                yield
                self._passes[job.id] = self._examiner.judge(run, job, ())

    def _list(self, runs: Iterable[Run]) -> Iterator[None]:
        for run in (run for run in runs if run.id not in self._asked):
            yield
            self._asked.add(run.id)
            with self._failures.attempt(f"list the jobs of the runs of {run.created_at:%Y-%m-%d}"):
                self._jobs[run.id] = [job for job in self._archive.jobs(run) if job.conclusion != "skipped"]

    def _examine(self, runs: Iterable[Run], *, alike_too: bool, green_too: bool = False) -> Iterator[None]:
        """Reads a job of each run in turn, so that one large matrix does not crowd out the others."""
        jobs = self._jobs
        waiting = deque(r for r in runs if any(green_too or j.conclusion != "success" for j in jobs.get(r.id, ())))
        while waiting:
            yield
            run = waiting.popleft()
            if run.id not in self._examinations:
                self._examinations[run.id] = Examination(self._examiner, run, jobs[run.id], green_logs=False)
            if self._examinations[run.id].read_next(alike_too=alike_too):
                waiting.append(run)

    def _read_records(self, jobs: Iterable[tuple[Run, Job]]) -> Iterator[None]:
        for run, job in (each for each in jobs if each[1].id not in self._records):
            yield
            unanswered, record = self._failures.unanswered, None
            with self._failures.attempt(f"read the run record of {job.name}", optional=True):
                if job.id not in self._stored:
                    self._stored |= records_by_job(self._jobs[run.id], self._archive.records(run))
                record = next(map(self._archive.download, self._stored[job.id]), None)
            if self._failures.unanswered == unanswered:
                self._records[job.id] = record

    def _listed(self) -> Iterator[tuple[Run, Job]]:
        """Gives the jobs that are known so far, newest first."""
        runs = sorted(self._runs, key=lambda run: run.created_at, reverse=True)
        return ((run, job) for run in runs for job in self._jobs.get(run.id, ()))

    def _histories(self) -> Iterable[list[tuple[Run, Job]]]:
        cells = defaultdict(list)
        for run, job in self._listed():
            cells[run.workflow_id, job.name].append((run, job))
        return cells.values()

    def _names(self, run: Run) -> set[str]:
        return {job.name for job in self._jobs.get(run.id, ())}

    def result(self, title: str, frequent: Sequence[str]) -> Nightlies:
        cases = {case.job.id: case for each in self._examinations.values() for case in each.cases()} | self._passes
        listed = list(self._listed())
        explained = {job.id for _, job in listed if job.conclusion == "success"}
        explained |= {number for number, case in cases.items() if case.complete}
        jobs = [self._job_run(run, job, cases.get(job.id), job.id in explained) for run, job in listed]
        jobs += self._never_started()
        unread = [
            UnreadRun(workflow_of(run), run.began, run.conclusion == "success", web_address(run.html_url))
            for run in self._runs
            if run.id not in self._jobs
        ]
        is_out_of_quota = self._archive.github.transport.remaining <= _RESERVE
        failures = not_reached(
            unread,
            {workflow_of(run) for run in self._runs if run.id in self._jobs},
            unexplained=[run.began for run, job in listed if job.id not in explained],
            unrecorded=[run.began for run, job in listed if job.id not in self._records],
            is_out_of_quota=is_out_of_quota,
        )
        failures += self._failures.findings()
        return Nightlies(title, jobs, self._examiner.now, failures, unread, frequent)

    def _never_started(self) -> Iterator[JobRun]:
        """A run that failed with no job, as for a slip in its file, is a red night for the cells of the one before."""
        for runs in self._by_workflow.values():
            names = {workflow_of(runs[0])}
            for run in reversed(runs):
                names = self._names(run) or names
                if run.conclusion in ("failure", "startup_failure") and self._jobs.get(run.id) == []:
                    jobs = (Job(id=run.id, name=name, conclusion="failure") for name in sorted(names))
                    yield from (from_github(run, job, self._examiner.now, _NEVER_STARTED) for job in jobs)

    def _job_run(self, run: Run, job: Job, case: Case | None, is_explained: bool) -> JobRun:
        found = from_github(run, job, self._examiner.now, case.diagnosis if case else None)
        if not is_explained and found.verdict in (Verdict.FAILED, Verdict.CANCELLED):
            reason = f"{found.diagnosis.reason}, and the cause was not read"
            found = replace(found, diagnosis=replace(found.diagnosis, reason=reason))
        record = self._records.get(job.id)
        return with_record(found, record) if record else found


def _back_to_one_ended(history: Sequence[tuple[Run, Job]]) -> Sequence[tuple[Run, Job]]:
    return history[: next((n for n, (_, job) in enumerate(history, 1) if job.finished), len(history))]
