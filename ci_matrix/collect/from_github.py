"""Reads a run from GitHub, with the earlier runs and records that `explain` compares it with."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.examine import Case, Examiner, Misfit
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.explain import explain_run
from ci_matrix.diagnosis.explanation import Explanation
from ci_matrix.diagnosis.job_runs import JobRun, from_github, with_record
from ci_matrix.diagnosis.metric_shifts import NIGHTS
from ci_matrix.diagnosis.model import MARKED
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord, newest_first, records_of_job
from ci_matrix.records.record import FINAL, Record

_URL = re.compile(
    r"https?://[^/]+/([^/]+/[^/]+)/actions/runs/([0-9]{1,18})(?:/attempts/([0-9]{1,4}))?(?:/jobs?/([0-9]{1,18}))?/?(?:[?#].*)?"
)
_EARLIER_RUNS = 6
_PASSES_READ = 30  # of one run; only its record tells whether a job has metrics, and each costs a request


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
    def __init__(
        self, archive: Archive, failures: PartialFailures, now: datetime, misfit: Misfit | None = None
    ) -> None:
        self._archive, self._github, self._failures, self._now = archive, archive.github, failures, now
        self._examiner = Examiner(archive, failures, now, misfit)
        self._passes_read = 0

    def explain(self, name: RunName) -> list[Explanation]:
        attempt = self._github.job(name.job_id).run_attempt if name.job_id else name.attempt
        run = self._github.run(name.run_id)
        run = self._github.run(name.run_id, attempt) if attempt and attempt != run.run_attempt else run
        cases = self._examiner.examine(run, green_logs=True, only=name.job_id)
        known = [(run, job) for job in self._archive.jobs(run)]
        if any(case.job.conclusion != "success" or case.diagnosis.verdict in MARKED for case in cases):
            with self._failures.attempt("read the earlier runs"):
                for earlier in self._earlier(run):
                    with self._failures.attempt(f"read the earlier run {earlier.id}"):
                        known += [(earlier, job) for job in self._archive.jobs(earlier)]
        others = [from_github(*pair, self._now) for pair in known]
        return [self._explain_case(case, known, others) for case in cases]

    def _earlier(self, run: Run) -> Iterator[Run]:
        """The nearest few, and the last green one."""
        runs = self._runs_before(run)
        yield from runs[:_EARLIER_RUNS]
        if not any(other.conclusion == "success" for other in runs[:_EARLIER_RUNS]):
            yield from [other for other in runs if other.conclusion == "success"][:1]

    def _runs_before(self, run: Run) -> list[Run]:
        event = run.event if run.event in ("push", "workflow_dispatch") else "schedule"
        runs = self._archive.runs_of(run.workflow_id, event)
        return [other for other in runs if (other.created_at, other.id) < (run.created_at, run.id)]

    def _explain_case(self, case: Case, known: Sequence[tuple[Run, Job]], others: Sequence[JobRun]) -> Explanation:
        own = from_github(case.run, case.job, self._now, case.diagnosis)
        if own.passed:
            self._passes_read += bool(case.records)
            own = self._with_record(own, case.records if self._passes_read <= _PASSES_READ else ())
            return explain_run(own, self._passes_with_records(case) if own.record.metrics else ())
        own = self._with_record(own, case.records)
        passes = self._passes_with_records(case) if own.record.metrics else []
        passes = passes or list(filter(None, [self._last_good(case, known)]))
        return explain_run(own, passes, [other for other in others if other.job_id != own.job_id])

    def _passes_with_records(self, case: Case) -> list[JobRun]:
        """The nights on which the job's cell passed, oldest first."""
        wanted, passes = (case.records[0].name.cell, FINAL, Verdict.PASSED), []
        with self._failures.attempt(f"read the earlier nights of {case.job.name}", optional=True):
            for run in self._runs_before(case.run)[:NIGHTS]:
                stored = newest_first(self._archive.records(run))
                found = [one for one in stored if (one.name.cell, one.name.stage, one.name.verdict) == wanted]
                passed = from_github(run, Job(id=0, conclusion="success"), self._now)
                passes += [self._with_record(replace(passed, name=case.job.name), found)] if found else []
        return passes[::-1]

    def _last_good(self, case: Case, known: Sequence[tuple[Run, Job]]) -> JobRun | None:
        passes = (
            (run, job)
            for run, job in known
            if job.name == case.job.name and job.conclusion == "success" and run.id != case.run.id
        )
        good = None
        with self._failures.attempt(f"read the last good run of {case.job.name}", optional=True):
            if last := next(passes, None):
                good = from_github(*last, self._now)
                good = self._with_record(
                    good, records_of_job(last[1], self._archive.jobs(last[0]), self._archive.records(last[0]))
                )
            # A job's name can hold what changed, such as its image; a record's cell does not.
            elif case.records and (pair := self._archive.last_good(case.run, case.records[0].name.cell)):
                good = with_record(from_github(pair[0], Job(id=0, conclusion="success"), self._now), pair[1])
        return good

    def _with_record(self, run: JobRun, stored: Sequence[StoredRecord]) -> JobRun:
        record: Record | None = None
        with self._failures.attempt(f"read the run record of {run.name}", optional=True):
            record = self._archive.download(stored[0]) if stored else None
        return with_record(run, record) if record else run
