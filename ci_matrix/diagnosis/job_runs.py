"""One job on one night, in the same shape whether a record or GitHub tells of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import PurePosixPath

from ci_matrix.core.escape import web_address
from ci_matrix.core.findings import Level, Verdict
from ci_matrix.diagnosis.evidence import Evidence
from ci_matrix.diagnosis.judge import judge_job
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github import model
from ci_matrix.records.record import FINAL, JobFacts, Record

_LONG_AGO = datetime(1970, 1, 1, tzinfo=timezone.utc)
_CONCLUSIONS = {Verdict.PASSED: "success", Verdict.CANCELLED: "cancelled"}


@dataclass(frozen=True, eq=False)
class JobRun:
    cell: str  # the same from night to night
    workflow: str
    name: str
    diagnosis: Cause
    passed: bool  # a job can pass on a host that has drifted
    record: Record  # where the job left none, only what GitHub's lists tell
    started: datetime | None
    seconds: float | None = None
    url: str | None = None
    job_id: int | None = None

    @property
    def verdict(self) -> Verdict:
        return self.diagnosis.verdict

    @property
    def went_wrong(self) -> bool:
        """Whether it ran into something, which a job that was cancelled or has not ended did not."""
        return not self.passed and self.verdict not in (Verdict.RUNNING, Verdict.CANCELLED, Verdict.UNKNOWN)

    @property
    def order(self) -> tuple[datetime, int, int]:
        return self.started or _LONG_AGO, self.record.job.run_id or 0, self.record.job.attempt or 1


def from_records(records: Iterable[Record]) -> list[JobRun]:
    """Oldest first. A job's final record replaces the one from its preflight."""
    latest: dict[object, Record] = {}
    for record in records:
        job = record.job
        # act gives every run the id 1, so the time is needed too.
        key = (job.repository, record.cell, job.run_id, job.attempt, record.runner, record.started_at)
        if record.stage == FINAL or key not in latest:
            latest[key] = record
    return sorted(map(from_record, latest.values()), key=lambda run: run.order)


def from_record(record: Record) -> JobRun:
    job, start, end = record.job, record.started_at, record.recorded_at
    return JobRun(
        cell=f"{(job.repository or '').lower()} {record.cell}",
        workflow=job.workflow or PurePosixPath(job.workflow_file or "").stem,
        name=record.label,
        diagnosis=_judge_record(record),
        passed=record.verdict is Verdict.PASSED,
        record=record,
        started=start or end,
        seconds=(end - start).total_seconds() if start and end and end >= start and _ended(record) else None,
        url=_job_url(job),
        job_id=job.check_run_id,
    )


def workflow_of(run: model.Run) -> str:
    return PurePosixPath(run.path).stem or run.name  # a run's name can be new each night


def from_github(run: model.Run, job: model.Job, now: datetime, diagnosis: Cause | None = None) -> JobRun:
    """Without a diagnosis, the job is judged by GitHub's list of jobs alone."""
    diagnosis = diagnosis or judge_job(Evidence(job), now)
    facts = JobFacts(run_id=run.id, attempt=job.run_attempt, event=run.event, commit=run.head_sha)
    seconds = job.seconds(now)
    return JobRun(
        cell=f"{run.workflow_id} {job.name}",
        workflow=workflow_of(run),
        name=job.name,
        diagnosis=diagnosis,
        passed=job.conclusion == "success" and diagnosis.verdict in (Verdict.PASSED, Verdict.DRIFT),
        record=Record(verdict=diagnosis.verdict, job=facts, runner=job.runner_name or None),
        started=job.began or job.created_at or run.created_at,
        seconds=seconds if seconds is not None and seconds >= 0 else None,
        url=web_address(job.html_url) or web_address(run.html_url),
        job_id=job.id,
    )


def with_record(run: JobRun, record: Record) -> JobRun:
    """Adds the record's facts to what GitHub told. GitHub's word on which run it is stands."""
    told = run.record.job
    job = replace(record.job, run_id=told.run_id, attempt=told.attempt, commit=record.job.commit or told.commit)
    return replace(run, record=replace(record, job=job, runner=run.record.runner or record.runner))


def trusted(runs: Iterable[JobRun]) -> list[JobRun]:
    """Without those whose records say that they are from a pull request or from a side branch.

    A schedule runs only on the default branch, which is how that is known with no network.
    """
    runs = [run for run in runs if run.record.job.event in (None, *model.TRUSTED_EVENTS)]
    jobs = [run.record.job for run in runs]
    defaults = Counter((job.repository, job.branch) for job in jobs if job.event == "schedule" and job.branch)
    known = {repository for repository, _ in defaults}
    return [
        run
        for run, job in zip(runs, jobs, strict=True)
        if not job.branch or job.repository not in known or (job.repository, job.branch) in defaults
    ]


def _job_url(job: JobFacts) -> str | None:
    if not job.repository or not job.run_id:
        return None
    server = (job.server_url or "https://github.com").rstrip("/")
    attempt = f"/attempts/{job.attempt}" if (job.attempt or 1) > 1 else ""
    place = f"/job/{job.check_run_id}" if job.check_run_id else attempt
    return web_address(f"{server}/{job.repository}/actions/runs/{job.run_id}{place}")


def _ended(record: Record) -> bool:
    return record.stage == FINAL


def _judge_record(record: Record) -> Cause:
    """As the watchdog would judge the job that the record describes."""
    failed = [step for step in record.steps if step.verdict is Verdict.FAILED]
    steps = tuple(model.JobStep(name=step.name, conclusion="failure") for step in failed)
    job = model.Job(id=0, status="completed", conclusion=_CONCLUSIONS.get(record.verdict, "failure"), steps=steps)
    diagnosis = judge_job(Evidence(job, record=record), record.recorded_at or _LONG_AGO)
    if diagnosis.verdict is not Verdict.FAILED:
        return diagnosis
    if record.verdict is Verdict.FAILED:
        return replace(diagnosis, lines=(*diagnosis.lines, *(failed[0].lines if failed else ())))
    if _ended(record):
        return Cause(Verdict.UNKNOWN, "no-ending", "its record does not say how the job ended", "read its log")
    reason = "there is only the record from its preflight, which does not show how the job ended"
    return Cause(Verdict.UNKNOWN, "no-ending", reason, "give the run's URL to `ci-matrix explain`")


def doubts(run: JobRun) -> list[str]:
    """What preflight warned of and let through, which matters once the job has gone wrong."""
    told = " ".join((run.diagnosis.reason, *run.diagnosis.lines))
    warned = (finding for finding in run.record.findings if finding.level is not Level.NOTE)
    return [
        "; ".join(filter(None, (finding.message, finding.fix))) for finding in warned if finding.message not in told
    ]
