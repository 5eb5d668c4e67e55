"""Reads from GitHub what a job tells of its tests, and the commits between two nights."""

from __future__ import annotations

from dataclasses import replace

from ci_matrix.core.findings import UNFIT, Verdict
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.judge import judge_record
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.diagnosis.test_history.suspects import Commits
from ci_matrix.github.model import Job, Run
from ci_matrix.github.reader import RunReader, StoredRecord, records_by_job


class TestReader:
    """Reads each job's tests at the least cost: from its record, or else from its log."""

    __test__ = False

    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._reader, self._failures = examiner, examiner.reader, examiner.reader.failures
        self._stored: dict[int, dict[int, list[StoredRecord]]] = {}  # by run, then by job

    def ended_jobs(self, run: Run) -> list[Job]:
        """Returns each time that a job of the run came to an end on a runner, the earliest attempt first."""
        jobs = {job.execution: job for job in reversed(self._reader.jobs_of_all_attempts(run))}
        return [job for job in reversed(jobs.values()) if job.finished and job.began and job.conclusion != "skipped"]

    def stored(self, run: Run, job: Job) -> list[StoredRecord]:
        """Returns a job's records, the final one first."""
        if run.id not in self._stored:
            with self._failures.attempt(f"list the artifacts of run {run.id}", optional=True):
                self._stored[run.id] = records_by_job(self._reader.jobs_of_all_attempts(run), self._reader.records(run))
        return self._stored.get(run.id, {}).get(job.id, [])

    def read(self, run: Run, job: Job, examined: JobResult | None = None, *, green_log: bool = False) -> JobResult:
        """Returns the job's result with its tests. The log of one that has been `examined` is not read again."""
        unanswered, stored = self._failures.unanswered, self.stored(run, job)
        record = self._reader.first_readable(stored[:1], job.name)
        result = examined or self._examiner.by_list_alone(run, job, stored)
        wants_log = job.conclusion == "failure" or (green_log and not record)
        record_suffices = record and record.tests and (record.tests.failed or result.passed)
        if record and not examined and record.verdict in UNFIT:
            result = replace(result, cause=judge_record(record), passed=False)
        elif not examined and wants_log and not record_suffices:
            result = self._with_log(result, job)
        return replace(result.with_record(record), is_complete=self._failures.unanswered == unanswered)

    def _with_log(self, result: JobResult, job: Job) -> JobResult:
        with self._failures.attempt(f"read the log of {job.name}", optional=True):
            cause = self._examiner.judge_log_of(job)
            return replace(result, cause=cause, passed=cause.verdict is Verdict.PASSED)
        return result


def commits_on_github(reader: RunReader, old: str, new: str) -> Commits:
    """Returns the commits after `old` up to `new`, or none if GitHub does not list them."""
    with reader.failures.attempt(f"list the commits in {old[:7]}..{new[:7]}", optional=True):
        comparison = reader.github.compare(old, new)
        listed = [
            (each.sha, (each.message or "").partition("\n")[0], each.author_name or "someone")
            for each in comparison.commits
        ]
        return Commits(listed[::-1], max(comparison.total_commits, len(listed)))
    return Commits()
