"""Reads a run's jobs, and only as much evidence about each as can change its verdict."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from ci_matrix.collect import sampling
from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.guards import Guards
from ci_matrix.collect.runner_activity import RunnerActivity
from ci_matrix.collect.sources import Sources
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis import timing
from ci_matrix.diagnosis.evidence import Evidence
from ci_matrix.diagnosis.judge import judge_job
from ci_matrix.diagnosis.logs import judge_log
from ci_matrix.diagnosis.model import MARKED, Diagnosis
from ci_matrix.github.model import Job, JobStep, Run
from ci_matrix.github.records import StoredRecord, records_by_job
from ci_matrix.records.record import PREFLIGHT, Record

_log = logging.getLogger(__name__)

_JOBS_ALWAYS_READ, _JOBS_READ_AT_MOST = 20, 60  # of one run
_RUNS_FOR_TIMES = 4
_DECISIVE = MARKED - {Verdict.DRIFT}  # a job can go wrong for another reason on a host that has drifted
_FAIL_FAST_ENDINGS = (sampling.FAIL_FAST, (sampling.FAIL_FAST, Verdict.DRIFT))

Misfit = Callable[[Run, Job], Finding | None]


@dataclass(frozen=True)
class Case:
    """A job, and what was made of it."""

    run: Run
    job: Job
    diagnosis: Diagnosis
    records: Sequence[StoredRecord] = ()  # the final one first
    complete: bool = True  # False where some of the evidence was not read
    earlier: Sequence[float] = ()  # the seconds that it took on nights when it passed, where those were read
    is_inferred: bool = False  # it was not read, but ended like jobs that were
    is_guarded: bool | None = None  # None where that was not asked, or cannot be told

    @property
    def url(self) -> str:
        return self.job.html_url or self.run.html_url


@dataclass(frozen=True)
class Recalled:
    """What an earlier sweep found out about a job, so that it need not be read again."""

    diagnosis: Diagnosis
    finished: bool
    earlier: Sequence[float]
    is_inferred: bool
    is_guarded: bool | None


@dataclass
class Examiner:
    archive: Archive
    failures: PartialFailures
    now: datetime
    misfit: Misfit | None = None
    recalled: Mapping[str, Recalled] = field(default_factory=dict)  # by the job's execution
    activity: RunnerActivity | None = None
    guards: Guards | None = None
    may_cancel: bool = False  # only then does it matter whether a scheduled job is guarded
    needs_enough_passes: bool = True  # False saves requests where one earlier pass already shows a hang

    def examine(self, run: Run, *, green_logs: bool = False, only: int | None = None) -> list[Case]:
        """Judges every job that was not skipped, or the one whose id is `only`. It raises if they cannot be listed.

        With `green_logs`, a pass that had no preflight is read too, since the device may never have started.
        """
        jobs = [job for job in self.archive.jobs(run) if only in (None, job.id)]
        examination = Examination(self, run, jobs, green_logs)
        while examination.read_next(alike_too=True):
            pass
        return examination.cases()

    def judge(self, run: Run, job: Job, records: Sequence[StoredRecord], ending: Hashable = None) -> Case:
        before = self.failures.unanswered
        drift = self._recalled_drift(job, records)
        evidence = Evidence(job, record=_named_preflight(records) if drift else self._record(job, records))
        if job.conclusion != "success" and self.misfit and job.runner_name:
            evidence = replace(evidence, misfit=self.misfit(run, job))
        if job.finished and not self._is_decided(replace(evidence, misfit=None)):
            evidence = self._with_ending(evidence, records, ending)
        if not job.finished and not job.began:
            evidence = self._with_runner_activity(run, evidence)
        elif not job.finished or (job.conclusion == "cancelled" and not self._is_decided(evidence)):
            evidence = self._with_earlier_passes(run, evidence)
        is_guarded = self._is_guarded(run, evidence, records)
        if is_guarded and run.event != "schedule":
            # Someone may have started it with other inputs, and its guard would have stopped a hang.
            evidence = replace(evidence, earlier=())
        diagnosis = judge_job(evidence, self.now)
        diagnosis = drift if drift and diagnosis.verdict is Verdict.DRIFT else diagnosis
        _log.debug("job %d (%s) is %s by the rule %s", job.id, job.name, diagnosis.verdict, diagnosis.rule)
        is_complete = self.failures.unanswered == before
        return Case(run, job, diagnosis, records, is_complete, evidence.earlier, is_guarded=is_guarded)

    def _is_guarded(self, run: Run, evidence: Evidence, records: Sequence[StoredRecord]) -> bool | None:
        """Finds out whether an overdue job is guarded, where that can spare it a mark or a cancel."""
        job, recalled = evidence.job, self.recalled.get(evidence.job.execution)
        if recalled and recalled.is_guarded is not None:
            return recalled.is_guarded
        may_be_cancelled = self.may_cancel and not job.finished and len(evidence.earlier) >= timing.ENOUGH_PASSES
        if not timing.overdue(evidence, self.now) or (run.event == "schedule" and not may_be_cancelled):
            return None
        archive, failures = self.archive, self.failures
        self.guards = self.guards or Guards(archive, Sources(archive.github, None, failures), failures)
        return self.guards.is_guarded(run, job, records)

    def _recalled_drift(self, job: Job, records: Sequence[StoredRecord]) -> Diagnosis | None:
        """Preflight's record does not change while its job runs, so the words of an earlier sweep stand for it."""
        recalled = self.recalled.get(job.execution)
        if job.finished or not recalled or any(stored.name.verdict in _DECISIVE for stored in records):
            return None
        return recalled.diagnosis if recalled.diagnosis.verdict is Verdict.DRIFT else None

    def _is_decided(self, evidence: Evidence) -> bool:
        return judge_job(evidence, self.now).verdict in _DECISIVE

    def _record(self, job: Job, records: Sequence[StoredRecord]) -> Record | None:
        if any(stored.name.verdict in MARKED for stored in records):
            return self._download(job, records)
        return _named_preflight(records)

    def _download(self, job: Job, records: Sequence[StoredRecord]) -> Record | None:
        for stored in records:
            with self.failures.attempt(f"read the run record of {job.name}", optional=True):
                return self.archive.download(stored)
        return None

    def _with_ending(self, evidence: Evidence, records: Sequence[StoredRecord], ending: Hashable) -> Evidence:
        job, github = evidence.job, self.archive.github
        with self.failures.attempt(f"read the annotations of {job.name}", optional=True):
            evidence = replace(evidence, annotations=github.annotations(job))
        so_far = judge_job(evidence, self.now)
        is_brief = ending in _FAIL_FAST_ENDINGS or (job.seconds(self.now) or 0) < timing.OVERRUN
        is_told = so_far.sure and so_far.verdict in _DECISIVE
        is_called_off = job.conclusion in ("cancelled", "stale") and so_far.verdict not in _DECISIVE
        if not job.began or job.is_hosted or is_told or (is_brief and is_called_off):
            return evidence
        with self.failures.attempt(f"read the log of {job.name}", optional=True):
            evidence = replace(evidence, log=judge_log(github.log(job), failed=job.conclusion != "success"))
        if evidence.log and evidence.log.unsettled:
            return replace(evidence, record=self._download(job, records) or evidence.record)
        return evidence

    def _with_runner_activity(self, run: Run, evidence: Evidence) -> Evidence:
        job = evidence.job
        if not timing.stuck_in_queue(evidence, self.now):
            return evidence
        activity = self.activity = self.activity or RunnerActivity(self.archive, self.failures, self.now)
        evidence = replace(evidence, runners=activity.runners_for(job))
        if job.execution in self.recalled:  # the search was made when it was marked
            return replace(evidence, served_at=activity.seen_at_work(job))
        with self.failures.attempt("see which runners are busy"):
            return replace(evidence, served_at=activity.search(run, job))
        return replace(evidence, served_at=self.now)

    def _with_earlier_passes(self, run: Run, evidence: Evidence) -> Evidence:
        job = evidence.job
        step_began = job.last_step and job.last_step.started_at
        has_moved_on = step_began and ((job.completed_at or self.now) - step_began).total_seconds() <= timing.OVERRUN
        if has_moved_on or (job.seconds(self.now) or 0) <= timing.OVERRUN:
            return evidence
        if (recalled := self.recalled.get(job.execution)) and self._are_enough(recalled.earlier, job):
            return replace(evidence, earlier=recalled.earlier)
        with self.failures.attempt(f"read the earlier runs of {job.name}", optional=True):
            return replace(evidence, earlier=self._earlier_passes(run, job))
        return evidence

    def _earlier_passes(self, run: Run, job: Job) -> list[float]:
        """Reads the longest good run first, so that a weekly soak under a nightly's name is known of."""
        ended = [
            other
            for other in self.archive.runs_of(run.workflow_id, run.event)
            if other.id != run.id and other.finished and other.conclusion != "skipped"
        ]
        good = [other for other in ended if other.conclusion == "success"]
        longest = sorted(good, key=lambda other: other.seconds(self.now))[-1:]
        passes: list[Job] = []
        times: list[float] = []
        for other in list({each.id: each for each in (*longest, *good[:2], *ended)}.values())[:_RUNS_FOR_TIMES]:
            jobs = None
            with self.failures.attempt(f"read the earlier runs of {job.name}", optional=True):
                jobs = self.archive.jobs(other)
            if jobs is None and other in longest and self._may_be_as_long_as(job, other):
                return []
            passes += [each for each in jobs or () if (each.name, each.conclusion) == (job.name, "success")]
            times = _comparable_times(passes, job, self.now)
            if self._are_enough(times, job) or (job.seconds(self.now) or 0) <= timing.least_patience(times):
                break
        return times

    def _may_be_as_long_as(self, job: Job, good: Run) -> bool:
        """Whether a good run whose jobs cannot be listed took so long that it may show the job's time to be usual."""
        return (job.seconds(self.now) or 0) <= timing.least_patience([good.seconds(self.now)])

    def _are_enough(self, passes: Sequence[float], job: Job) -> bool:
        is_overdue = bool(passes) and (job.seconds(self.now) or 0) > timing.patience(passes)
        return len(passes) >= timing.ENOUGH_PASSES or (is_overdue and not self.needs_enough_passes)


class Examination:
    """Reads one run's jobs a job at a time, so that a sweep can share its requests among many runs."""

    def __init__(self, examiner: Examiner, run: Run, jobs: Sequence[Job], green_logs: bool) -> None:
        self.newly_marked: list[Case] = []
        self.requests = self.requests_for_unmarked = 0  # spent on reading its jobs
        self._examiner, self._run, self._jobs = examiner, run, [job for job in jobs if job.conclusion != "skipped"]
        archive, failures = examiner.archive, examiner.failures
        before = failures.unanswered
        stored: list[StoredRecord] = []
        with failures.attempt(f"list the artifacts of run {run.id}", optional=True):
            stored = archive.records(run)
        self._has_records = failures.unanswered == before
        self._records = records_by_job([*archive.jobs(run), *self._jobs], stored)
        self._endings = {job.id: self._ending(job, archive.jobs_of_all_attempts(run)) for job in self._jobs}
        self._alike = {
            ending: sampling.AlikeRows([job for job in self._jobs if self._endings[job.id] == ending], ending)
            for ending in set(self._endings.values())
        }
        self._cases = {job.id: case for job in self._jobs if (case := self._without_reading(job, green_logs))}
        unread = [job for job in self._jobs if job.id not in self._cases]
        self._unread, self._jobs_read = sampling.reading_order(unread, self._endings, examiner.now), 0

    @property
    def is_read_only_once(self) -> bool:
        """A large run that is going on is read by every sweep, so it gets no more than its samples."""
        return self._run.finished or len(self._jobs) <= _JOBS_ALWAYS_READ

    @property
    def is_done(self) -> bool:
        return not any(self._is_worth_reading(job, alike_too=False) for job in self._unread)

    @property
    def leaves_jobs_out(self) -> bool:
        """Whether a job was skipped or called off, so that how it went before is still the latest news of it."""
        # A row that was not read says nothing, and its earlier nights would be sampled no better.
        told = {job.id for job in self._jobs if not (known := self._known(job)) or known.verdict in MARKED}
        jobs = self._examiner.archive.jobs(self._run)
        return not jobs or any(job.conclusion in ("skipped", "cancelled") and job.id not in told for job in jobs)

    def read_next(self, *, alike_too: bool = False) -> bool:
        """Reads one more job, and says whether there was one. With `alike_too`, agreeing samples do not stop it."""
        job = next((job for job in self._unread if self._is_worth_reading(job, alike_too)), None)
        if not job:
            return False
        examiner, ending = self._examiner, self._endings[job.id]
        before = examiner.archive.github.transport.requests
        self._unread.remove(job)
        self._jobs_read += job.finished
        case = self._cases[job.id] = examiner.judge(self._run, job, self._records[job.id], ending)
        if case.complete:
            self._alike[ending].add(job, case.diagnosis)
        spent = examiner.archive.github.transport.requests - before
        self.requests += spent
        if case.diagnosis.verdict not in MARKED:
            self.requests_for_unmarked += spent
        elif job.execution not in examiner.recalled:
            self.newly_marked.append(case)
        return True

    def cases(self) -> list[Case]:
        """Gives a case for every job, and notes among the failures those that were not read and had no samples."""
        cases = [self._cases.get(job.id) or self._unread_case(job) for job in self._jobs]
        return cases if self._has_records else [replace(case, complete=False) for case in cases]

    def _known(self, job: Job) -> Diagnosis | None:
        case = self._cases.get(job.id)
        return case.diagnosis if case else self._alike[self._endings[job.id]].inferred(job)

    def _ending(self, job: Job, jobs: Sequence[Job]) -> Hashable:
        named = [stored.name.verdict for stored in self._records[job.id] if stored.name.verdict in MARKED]
        ending = sampling.ending(job, jobs, self._examiner.now)
        return (ending, named[0]) if named else ending

    def _without_reading(self, job: Job, green_logs: bool) -> Case | None:
        records, recalled = self._records[job.id], self._examiner.recalled.get(job.execution)
        if job.finished and recalled and recalled.finished:
            return Case(self._run, job, recalled.diagnosis, records, is_inferred=recalled.is_inferred)
        is_doubted = any(stored.name.verdict in MARKED for stored in records) if records else green_logs
        if job.conclusion == "success" and (job.is_hosted or not is_doubted):
            return self._by_list_alone(job)
        return None

    def _is_worth_reading(self, job: Job, alike_too: bool) -> bool:
        ending = self._endings[job.id]
        if not job.finished:
            return True
        if self._jobs_read >= (_JOBS_READ_AT_MOST if alike_too else _JOBS_ALWAYS_READ):
            return False
        is_wanted_anyway = alike_too and self._jobs_read < _JOBS_ALWAYS_READ and ending != sampling.FAIL_FAST
        return is_wanted_anyway or not self._alike[ending].inferred(job)

    def _unread_case(self, job: Job) -> Case:
        ending, case = self._endings[job.id], self._by_list_alone(job)
        inferred = self._alike[ending].inferred(job) if job.finished else None
        if inferred and inferred.verdict in MARKED:
            return replace(case, diagnosis=inferred, is_inferred=True)
        if ending != sampling.FAIL_FAST and job.conclusion != "success":
            what, cause = f"read every job of run {self._run.id}", "only samples of a large run's jobs are read"
            self._examiner.failures.add("too-many-logs", what, cause, "run `ci-matrix explain JOB`")
        return replace(case, complete=inferred is not None)

    def _by_list_alone(self, job: Job) -> Case:
        now, records = self._examiner.now, self._records[job.id]
        evidence = Evidence(job, record=_named_preflight(records), served_at=now)
        return Case(self._run, job, judge_job(evidence, now), records)


def _comparable_times(passes: Sequence[Job], job: Job, now: datetime) -> list[float]:
    """A pass that skipped the job's present step, as on a night with no new commit, says nothing of its time.

    One that lacked the step counts, since it may only have been renamed, but such passes are never enough to cancel.
    """
    times, alike = [], 0
    for each in passes:
        ends = {step.conclusion for step in each.steps if job.last_step and _is_same_step(step, job.last_step)}
        if ends != {"skipped"} and (took := each.seconds(now)):
            times.append(took)
            alike += bool(ends) or not (job.last_step and each.steps)  # GitHub may list no steps
    return times if alike >= timing.ENOUGH_PASSES else sorted(times)[1 - timing.ENOUGH_PASSES :]


def _is_same_step(one: JobStep, other: JobStep) -> bool:
    """A step's name can hold a version, a date or a commit."""
    return len({re.sub(r"\w*\d\w*", "", step.name) for step in (one, other)}) == 1


def _named_preflight(records: Sequence[StoredRecord]) -> Record | None:
    """All that is wanted from the record of an ordinary night is preflight's verdict, which is in its name."""
    return next((Record(preflight=stored.name.verdict) for stored in records if stored.name.stage == PREFLIGHT), None)
