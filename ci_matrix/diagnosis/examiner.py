"""Reads as much evidence about one job as can change its verdict, and returns its result."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from ci_matrix.agent.record import PREFLIGHT, Record
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.judge import (
    ENOUGH_PASSES,
    OVERRUN,
    Evidence,
    judge_job,
    least_patience,
    overdue,
    patience,
    stuck_in_queue,
)
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.model import MARKED, Cause, JobResult, node_of, without_row
from ci_matrix.diagnosis.runner_activity import RunnerActivity
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github.model import Job, JobStep, Run
from ci_matrix.github.reader import RunReader, StoredRecord

_log = logging.getLogger(__name__)

_RUNS_FOR_TIMES = 4
_RECORDS_FOR_GUARDS = 10  # of one run
_LOG_DELAY = timedelta(minutes=15)  # for which the log of a job that has ended may not be there yet
_DECISIVE = MARKED - {Verdict.DRIFT}  # a job can go wrong for another reason on a host that has drifted


class Examiner:
    """Turns the jobs that a reader lists into results."""

    def __init__(
        self,
        reader: RunReader,
        files: WorkflowFiles,
        now: datetime,
        *,
        activity: RunnerActivity | None = None,
        recalled: Mapping[str, JobResult] | None = None,
        may_cancel: bool = False,
        needs_enough_passes: bool = True,
        puts_drift_first: bool = False,
    ) -> None:
        """`recalled` are the results that issues hold, by execution. What they tell is not read again.

        Whether a scheduled job is guarded matters only where the caller `may_cancel` it. Without `needs_enough_passes`,
        one earlier pass that shows a job to be overdue will do. The watchdog `puts_drift_first`, since it marks a
        drift and not the failure beside it.
        """
        self.reader, self.now, self.recalled, self.may_cancel = reader, now, recalled or {}, may_cancel
        self._files, self._failures, self._needs_enough_passes = files, reader.failures, needs_enough_passes
        self._puts_drift_first = puts_drift_first
        self._activity = activity or RunnerActivity(reader, files, now)
        self._guards_seen: dict[int, list[tuple[str, bool | None]]] = defaultdict(list)  # by run, with the job's name

    def examine(
        self, run: Run, job: Job, records: Sequence[StoredRecord] = (), *, is_fail_fast: bool = False
    ) -> JobResult:
        """Returns a job's result. `is_fail_fast` says that it ended as if another's failure had cancelled it."""
        unanswered = self._failures.unanswered
        drift = self._recalled_drift(job, records)
        if not drift and any(stored.name.verdict in MARKED for stored in records):
            evidence = Evidence(job, record=self.reader.first_readable(records, job.name))
        else:
            evidence = Evidence(job, record=_named_preflight(records))
        if job.conclusion != "success" and job.runner_name:
            evidence = replace(evidence, misfit=self._files.misfit(run, job))
        if job.finished and not self._is_decided(replace(evidence, misfit=None)):
            evidence = self._with_ending(evidence, records, is_fail_fast)
        if not job.finished and not job.began:
            evidence = self._with_runner_activity(run, evidence)
        elif not job.finished or (job.conclusion == "cancelled" and not self._is_decided(evidence)):
            evidence = self._with_earlier_passes(run, evidence)
        is_guarded = self._is_guarded(run, evidence, records)
        if is_guarded and run.event != "schedule":
            # Someone may have started it with other inputs, and its guard would have stopped a hang.
            evidence = replace(evidence, earlier=())
        cause = self._judge(evidence)
        if drift and cause.verdict is Verdict.DRIFT:
            cause = drift
        _log.debug("job %d (%s) is %s by the rule %s", job.id, job.name, cause.verdict, cause.rule)
        return replace(
            JobResult.of_job(run, job, cause, self.now, records),
            is_complete=self._failures.unanswered == unanswered,
            node=node_of(evidence.record, job.labels) if evidence.record else "",
            is_guarded=is_guarded,
            earlier=evidence.earlier,
        )

    def by_list_alone(self, run: Run, job: Job, records: Sequence[StoredRecord] = ()) -> JobResult:
        """Returns a job's result as far as the lists of jobs and artifacts tell it, which takes no request."""
        evidence = Evidence(job, record=_named_preflight(records), served_at=self.now)
        return JobResult.of_job(run, job, self._judge(evidence), self.now, records)

    def judge_log_of(self, job: Job) -> Cause:
        """Reads the log of a job that has ended."""
        failed_at = job.failed_step.completed_at if job.failed_step else None
        return judge_log(self.reader.github.log(job), job.conclusion != "success", failed_at)

    def _judge(self, evidence: Evidence) -> Cause:
        cause = judge_job(evidence, self.now)
        if not cause.drift or not self._puts_drift_first:
            return cause
        lines = (*cause.drift.lines, f"the job itself: {cause.verdict}: {cause.reason}")
        return replace(cause.drift, lines=lines, also=(replace(cause, drift=None),))

    def _recalled_drift(self, job: Job, records: Sequence[StoredRecord]) -> Cause | None:
        """Returns the drift that an issue holds of a running job, whose preflight's record does not change."""
        recalled = self.recalled.get(job.execution)
        if job.finished or not recalled or any(stored.name.verdict in _DECISIVE for stored in records):
            return None
        return recalled.cause if recalled.verdict is Verdict.DRIFT else None

    def _is_decided(self, evidence: Evidence) -> bool:
        return judge_job(evidence, self.now).verdict in _DECISIVE

    def _with_ending(self, evidence: Evidence, records: Sequence[StoredRecord], is_fail_fast: bool) -> Evidence:
        """Adds the annotations of a job that has ended, and its log where they leave the cause open."""
        job, github = evidence.job, self.reader.github
        with self._failures.attempt(f"read the annotations of {job.name}", optional=True):
            evidence = replace(evidence, annotations=github.annotations(job))
        so_far = judge_job(evidence, self.now)
        is_brief = is_fail_fast or self._seconds(job) < OVERRUN
        is_told = so_far.sure and so_far.verdict in _DECISIVE
        is_called_off = job.conclusion in ("cancelled", "stale") and so_far.verdict not in _DECISIVE
        if not job.began or job.is_hosted or is_told or (is_brief and is_called_off):
            return evidence
        may_yet_come = job.completed_at is not None and self.now - _LOG_DELAY < job.completed_at <= self.now
        with self._failures.attempt(f"read the log of {job.name}", optional=True, may_yet_come=may_yet_come):
            evidence = replace(evidence, log=self.judge_log_of(job))
        if evidence.log and evidence.log.unsettled:
            return replace(evidence, record=self.reader.first_readable(records, job.name) or evidence.record)
        return evidence

    def _with_runner_activity(self, run: Run, evidence: Evidence) -> Evidence:
        """Adds what is seen of the runners of a job that has long been queued."""
        job, activity = evidence.job, self._activity
        if not stuck_in_queue(evidence, self.now):
            return evidence
        served_at: datetime | None = self.now  # where it cannot be told, the job is not marked
        with self._failures.attempt("see which runners are busy"):
            is_marked = job.execution in self.recalled  # then the search was made when it was marked
            served_at = activity.seen_at_work(run, job) if is_marked else activity.search(run, job)
        evidence = replace(evidence, served_at=served_at)
        if stuck_in_queue(evidence, self.now):
            return replace(evidence, runners=activity.runners_for(run, job))
        return evidence

    def _with_earlier_passes(self, run: Run, evidence: Evidence) -> Evidence:
        """Adds the usual times of a job that has been in one step for long."""
        job = evidence.job
        step_began = job.last_step and job.last_step.started_at
        has_moved_on = step_began and ((job.completed_at or self.now) - step_began).total_seconds() <= OVERRUN
        if has_moved_on or self._seconds(job) <= OVERRUN:
            return evidence
        recalled = self.recalled.get(job.execution)
        if recalled and self._are_enough(recalled.earlier, job):
            return replace(evidence, earlier=recalled.earlier)
        with self._failures.attempt(f"read the earlier runs of {job.name}", optional=True):
            return replace(evidence, earlier=self._earlier_passes(run, job))
        return evidence

    def _earlier_passes(self, run: Run, job: Job) -> list[float]:
        """Returns the job's times on good nights. The longest run is read first, in case it is a weekly soak."""
        ended = [
            other
            for other in self.reader.runs_of(run.workflow_id, run.event)
            if other.id != run.id and other.finished and other.conclusion != "skipped"
        ]
        good = [other for other in ended if other.conclusion == "success"]
        longest = sorted(good, key=lambda other: other.seconds(self.now))[-1:]
        passes: list[Job] = []
        times: list[float] = []
        for other in list(dict.fromkeys([*longest, *good[:2], *ended]))[:_RUNS_FOR_TIMES]:
            jobs = None
            with self._failures.attempt(f"read the earlier runs of {job.name}", optional=True):
                jobs = self.reader.jobs(other)
            if jobs is None and other in longest and self._seconds(job) <= least_patience([other.seconds(self.now)]):
                return []  # the run that could not be read may show this time to be usual
            passes += [each for each in jobs or () if (each.name, each.conclusion) == (job.name, "success")]
            times = _comparable_times(passes, job, self.now)
            if self._are_enough(times, job) or self._seconds(job) <= least_patience(times):
                break
        return times

    def _are_enough(self, passes: Sequence[float], job: Job) -> bool:
        is_overdue = bool(passes) and self._seconds(job) > patience(passes)
        return len(passes) >= ENOUGH_PASSES or (is_overdue and not self._needs_enough_passes)

    def _seconds(self, job: Job) -> float:
        return job.seconds(self.now) or 0

    def _is_guarded(self, run: Run, evidence: Evidence, records: Sequence[StoredRecord]) -> bool | None:
        """Says whether an overdue job is guarded, where that can spare it a mark or a cancel. Otherwise None."""
        job, recalled = evidence.job, self.recalled.get(evidence.job.execution)
        if recalled and recalled.is_guarded is not None:
            return recalled.is_guarded
        may_be_cancelled = self.may_cancel and not job.finished and len(evidence.earlier) >= ENOUGH_PASSES
        if not overdue(evidence, self.now) or (run.event == "schedule" and not may_be_cancelled):
            return None
        if records:
            return self._is_guarded_by_record(run, job, records)
        has_our_step = any("ci-matrix" in step.name for step in job.steps)
        return self._files.is_guarded(run, job, is_older_action=False) if has_our_step else False

    def _is_guarded_by_record(self, run: Run, job: Job, records: Sequence[StoredRecord]) -> bool | None:
        """Asks the job's record, and then its workflow's file. Returns None where neither tells."""
        seen = self._guards_seen[run.id]
        if len(seen) >= _RECORDS_FOR_GUARDS:
            # The other rows of its matrix are enough to spare a job, but not to cancel it.
            of_other_rows = {answer for name, answer in seen if without_row(name) == without_row(job.name)}
            return True if of_other_rows == {True} else None
        record = self.reader.first_readable(records[-1:], job.name)  # preflight's holds no evidence, and so is small
        answer = record.guarded if record else None
        if answer is None:
            answer = self._files.is_guarded(run, job, is_older_action=record is not None)
        seen.append((job.name, answer))
        return answer


def _named_preflight(records: Sequence[StoredRecord]) -> Record | None:
    """Returns a record with only preflight's verdict, which its artifact's name gives without a download."""
    return next((Record(preflight=stored.name.verdict) for stored in records if stored.name.stage == PREFLIGHT), None)


def _comparable_times(passes: Sequence[Job], job: Job, now: datetime) -> list[float]:
    """Returns the times of the passes that did not skip the job's present step, as a night with no new commit may.

    One that lacked the step counts, since it may only have been renamed, but such passes are never enough to cancel.
    """
    times, alike = [], 0
    for each in passes:
        ends = {step.conclusion for step in each.steps if job.last_step and _is_same_step(step, job.last_step)}
        took = each.seconds(now)
        if took and ends != {"skipped"}:
            times.append(took)
            if ends or not job.last_step or not each.steps:  # GitHub may list no steps
                alike += 1
    return times if alike >= ENOUGH_PASSES else sorted(times)[1 - ENOUGH_PASSES :]


def _is_same_step(one: JobStep, other: JobStep) -> bool:
    """Compares steps' names without their words that have digits, such as a version, a date or a commit."""
    return re.sub(r"\w*\d\w*", "", one.name) == re.sub(r"\w*\d\w*", "", other.name)
