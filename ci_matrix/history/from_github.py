"""Runs and their history as GitHub tells them, with their records where they left any."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from ci_matrix.agent.record import Record
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord, records_of_job
from ci_matrix.history.explain import Explanation, explain_run
from ci_matrix.history.job_runs import JobRun, from_github, with_record
from ci_matrix.watchdog.archive import Archive
from ci_matrix.watchdog.examine import Case, Examiner, Misfit
from ci_matrix.watchdog.gaps import Gaps
from ci_matrix.watchdog.judge import MARKED

_URL = re.compile(
    r"https?://[^/]+/([^/]+/[^/]+)/actions/runs/([0-9]{1,18})(?:/attempts/([0-9]{1,4}))?(?:/jobs?/([0-9]{1,18}))?/?(?:[?#].*)?"
)
_EARLIER_RUNS = 6
_RESERVE = 100  # of the hour's requests, left for the watchdog


@dataclass(frozen=True)
class RunName:
    repository: str | None
    run_id: int
    attempt: int | None = None
    job_id: int | None = None

    @classmethod
    def parse(cls, text: str) -> RunName | None:
        """An id, or the address of a run or of a job."""
        if re.fullmatch("[0-9]{1,18}", text):
            return cls(None, int(text))
        url = _URL.fullmatch(text)
        return url and cls(url[1], int(url[2]), int(url[3]) if url[3] else None, int(url[4]) if url[4] else None)


class History:
    def __init__(self, archive: Archive, gaps: Gaps, now: datetime, misfit: Misfit | None = None) -> None:
        self._archive, self._github, self._gaps, self._now = archive, archive.github, gaps, now
        self._examiner = Examiner(archive, gaps, now, misfit)

    def explain(self, name: RunName) -> list[Explanation]:
        attempt = self._github.job(name.job_id).run_attempt if name.job_id else name.attempt
        run = self._github.run(name.run_id)
        run = self._github.run(name.run_id, attempt) if attempt and attempt != run.run_attempt else run
        cases = self._examiner.examine(run, green_logs=True, only=name.job_id)
        if all(case.job.conclusion == "success" and case.ruling.verdict not in MARKED for case in cases):
            return [explain_run(from_github(run, case.job, self._now, case.ruling), None) for case in cases]
        known = [(run, job) for job in self._archive.jobs(run)]
        with self._gaps.attempt("read the earlier runs"):
            known += [(earlier, job) for earlier in self._earlier(run) for job in self._archive.jobs(earlier)]
        others = [from_github(*pair, self._now) for pair in known]
        return [self._explain_case(case, known, others) for case in cases]

    def nights(self, days: int, show_progress: Callable[[list[Run]], Iterable[Run]]) -> list[JobRun]:
        """Of the scheduled runs. Newest first, since the quota may not reach them all."""
        since = self._now - timedelta(days=days + 1)
        listed = takewhile(lambda run: run.created_at >= since, self._github.runs(event="schedule", pages=10))
        seen: list[Run] = list(listed)
        if len(seen) == 1000:  # a filtered list ends there, and a frequent schedule fills it
            frequent = max({run.workflow_id for run in seen}, key=[run.workflow_id for run in seen].count)
            others = (each for each in self._github.workflows() if each.id != frequent)
            seen = [
                run
                for each in others
                for run in self._github.runs(each.id, event="schedule")
                if run.created_at >= since
            ]
        runs = sorted(
            (run for run in seen if "ci-matrix-watchdog" not in run.path), key=lambda run: run.began, reverse=True
        )
        self._github.transport.reserve = _RESERVE
        found: list[JobRun] = []
        for run in show_progress(runs):
            with self._gaps.attempt(f"read the runs of {run.created_at:%Y-%m-%d}"):
                cases = self._examiner.examine(run)
                found += [self._with_record(from_github(run, c.job, self._now, c.ruling), c.records) for c in cases]
        return found

    def _earlier(self, run: Run) -> Iterator[Run]:
        """The nearest few, and the last green one."""
        event = run.event if run.event in ("push", "workflow_dispatch") else "schedule"
        runs = [
            other
            for other in self._archive.runs_of(run.workflow_id, event)
            if (other.created_at, other.id) < (run.created_at, run.id)
        ]
        yield from runs[:_EARLIER_RUNS]
        if not any(other.conclusion == "success" for other in runs[:_EARLIER_RUNS]):
            yield from [other for other in runs if other.conclusion == "success"][:1]

    def _explain_case(self, case: Case, known: Sequence[tuple[Run, Job]], others: Sequence[JobRun]) -> Explanation:
        own = from_github(case.run, case.job, self._now, case.ruling)
        if own.passed:
            return explain_run(own, None)
        own = self._with_record(own, case.records)
        passes = (
            (run, job)
            for run, job in known
            if job.name == case.job.name and job.conclusion == "success" and run.id != case.run.id
        )
        good = None
        with self._gaps.attempt(f"read the last good run of {case.job.name}", optional=True):
            if last := next(passes, None):
                good = from_github(*last, self._now)
                good = self._with_record(
                    good, records_of_job(last[1], self._archive.jobs(last[0]), self._archive.records(last[0]))
                )
            # A job's name can hold what changed, such as its image; a record's cell does not.
            elif case.records and (pair := self._archive.last_good(case.run, case.records[0].name.cell)):
                good = with_record(from_github(pair[0], Job(id=0, conclusion="success"), self._now), pair[1])
        return explain_run(own, good, [other for other in others if other.job_id != own.job_id])

    def _with_record(self, run: JobRun, stored: Sequence[StoredRecord]) -> JobRun:
        record: Record | None = None
        with self._gaps.attempt(f"read the run record of {run.name}", optional=True):
            record = self._archive.download(stored[0]) if stored else None
        return with_record(run, record) if record else run
