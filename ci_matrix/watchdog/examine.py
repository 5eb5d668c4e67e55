"""Reads a run's jobs, and only as much evidence about each as can change its verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ci_matrix.agent.record import PREFLIGHT, Record
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord, records_of_job
from ci_matrix.watchdog import judge
from ci_matrix.watchdog.archive import Archive
from ci_matrix.watchdog.gaps import Gaps
from ci_matrix.watchdog.judge import MARKED, Evidence, Ruling, judge_job
from ci_matrix.watchdog.logs import judge_log

_LOGS_PER_RUN = 20  # a matrix that fails in every cell must not spend the repository's quota
_RUNS_FOR_TIMES = 4
_RUNS_FOR_RUNNERS = 5

Misfit = Callable[[Run, Job], Finding | None]


@dataclass(frozen=True)
class Case:
    """A job, and what was made of it."""

    run: Run
    job: Job
    ruling: Ruling
    records: Sequence[StoredRecord] = ()  # the final one first
    sure: bool = True  # False where GitHub withheld some of the evidence

    @property
    def url(self) -> str:
        return self.job.html_url or self.run.html_url


class Examiner:
    def __init__(self, archive: Archive, gaps: Gaps, now: datetime, misfit: Misfit | None = None) -> None:
        self._archive, self._github = archive, archive.github
        self._gaps, self._now, self._misfit = gaps, now, misfit
        self._logs_left = 0

    def examine(self, run: Run, *, green_logs: bool = False, only: int | None = None) -> list[Case]:
        """Every job that was not skipped, or the one whose id is `only`. Raises if they cannot be listed.

        With `green_logs`, the log of a pass with no preflight is read too: the device may never have started.
        """
        jobs = self._archive.jobs(run)
        self._logs_left = _LOGS_PER_RUN
        before = self._gaps.unanswered
        stored: list[StoredRecord] = []
        with self._gaps.attempt(f"list the artifacts of run {run.id}", optional=True):
            stored = self._archive.records(run)
        cases = []
        for job in jobs:
            if job.conclusion != "skipped" and only in (None, job.id):
                records = records_of_job(job, jobs, stored)
                ruling = judge_job(self._gather(run, job, records, green_logs), self._now)
                cases.append(Case(run, job, ruling, records, sure=self._gaps.unanswered == before))
        return cases

    def _gather(self, run: Run, job: Job, records: Sequence[StoredRecord], green_logs: bool) -> Evidence:
        evidence = Evidence(job, record=self._record(job, records))
        passed = job.conclusion == "success"
        if not passed and self._misfit and job.runner_name:
            evidence = replace(evidence, misfit=self._misfit(run, job))
        if job.finished:
            if judge_job(Evidence(job, record=evidence.record), self._now).verdict in MARKED - {Verdict.DRIFT}:
                return evidence
            evidence = self._with_ending(evidence, green_logs and not records)
        elif job.status == "queued" and not job.began:
            return self._with_runner_activity(run, evidence)
        explained = job.finished and judge_job(evidence, self._now).verdict in MARKED - {Verdict.DRIFT}
        if job.conclusion in (None, "cancelled") and not explained:
            with self._gaps.attempt(f"read the earlier runs of {job.name}", optional=True):
                evidence = replace(evidence, earlier=self._earlier_passes(run, job))
        return evidence

    def _record(self, job: Job, records: Sequence[StoredRecord]) -> Record | None:
        if not any(stored.name.verdict in MARKED for stored in records):
            # All that is wanted from a record of no trouble is in its name.
            checks = (stored.name.verdict for stored in records if stored.name.stage == PREFLIGHT)
            return next((Record(preflight=verdict) for verdict in checks), None)
        for stored in records:
            with self._gaps.attempt(f"read the run record of {job.name}", optional=True):
                return self._archive.download(stored)
        return None

    def _with_ending(self, evidence: Evidence, green_log: bool) -> Evidence:
        job = evidence.job
        passed = job.conclusion == "success"
        if not passed:
            with self._gaps.attempt(f"read the annotations of {job.name}", optional=True):
                evidence = replace(evidence, annotations=self._github.annotations(job))
        if not job.began or job.runner_name.startswith("GitHub Actions") or (passed and not green_log):
            return evidence  # no machine of the team's own has anything to tell
        briefly = (job.seconds(self._now) or 0) < judge.OVERRUN
        if briefly and judge_job(evidence, self._now).verdict is Verdict.CANCELLED:
            return evidence
        self._logs_left -= 1
        if self._logs_left < 0:
            cause = f"only {_LOGS_PER_RUN} logs of a run are read"
            self._gaps.add("too-many-logs", f"read the log of {job.name}", cause, "run `ci-matrix explain JOB`")
            return evidence
        with self._gaps.attempt(f"read the log of {job.name}", optional=True):
            return replace(evidence, log=judge_log(self._github.log(job), failed=not passed))
        return evidence

    def _earlier_passes(self, run: Run, job: Job) -> list[float]:
        """The longest good run comes first, so that a weekly soak under a nightly's name is known of."""
        seconds = job.seconds(self._now) or 0
        if seconds <= judge.OVERRUN:
            return []
        ended = [
            other
            for other in self._archive.runs_of(run.workflow_id, run.event)
            if other.id != run.id and other.finished and other.conclusion != "skipped"
        ]
        good = [other for other in ended if other.conclusion == "success"]
        longest = sorted(good, key=lambda other: other.seconds(self._now))[-1:]
        times: list[float] = []
        for other in list({each.id: each for each in (*longest, *good[:2], *ended)}.values())[:_RUNS_FOR_TIMES]:
            passes = (each for each in self._archive.jobs(other) if each.conclusion == "success")
            times += [took for each in passes if each.name == job.name and (took := each.seconds(self._now))]
            if len(times) >= judge.ENOUGH_PASSES or seconds <= judge.least_patience(times):
                break
        return times

    def _with_runner_activity(self, run: Run, evidence: Evidence) -> Evidence:
        """GITHUB_TOKEN cannot list runners, so look for one at work: in this run, then in those going on."""
        wanted = {label.lower() for label in evidence.job.labels}
        with self._gaps.attempt("see which runners are busy", optional=True):
            for other in [run, *self._archive.others_going_on(run)[:_RUNS_FOR_RUNNERS]]:
                if judge.seconds_unserved(evidence, self._now) < judge.QUEUE_LIMIT:
                    break
                seen = [
                    job.completed_at or self._now
                    for job in self._archive.jobs(other)
                    if job.began and wanted and wanted <= {label.lower() for label in job.labels}
                ]
                evidence = replace(evidence, served_at=max(filter(None, [evidence.served_at, *seen]), default=None))
        return evidence
