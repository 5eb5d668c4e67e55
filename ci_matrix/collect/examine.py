"""Reads a run's jobs, and only as much evidence about each as can change its verdict."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from ci_matrix.collect import sampling
from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.guards import Guards
from ci_matrix.collect.runner_activity import RunnerActivity
from ci_matrix.collect.sampling import RowState
from ci_matrix.collect.sources import Sources
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis import timing
from ci_matrix.diagnosis.evidence import Evidence
from ci_matrix.diagnosis.judge import judge_job
from ci_matrix.diagnosis.logs import judge_log
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.github.model import Job, JobStep, Run
from ci_matrix.github.records import StoredRecord, records_by_job
from ci_matrix.records.record import PREFLIGHT, Record

_log = logging.getLogger(__name__)

_JOBS_ALWAYS_READ, _JOBS_READ_AT_MOST = 20, 60  # of one run
_JOBS_ALWAYS_READ_AGAIN = 5  # more of them, by each later sweep
_RUNS_FOR_TIMES = 4
_LOG_DELAY = timedelta(minutes=15)  # for which the log of a job that has ended may not be there yet
_DECISIVE = MARKED - {Verdict.DRIFT}  # a job can go wrong for another reason on a host that has drifted
_FAIL_FAST_ENDINGS = (sampling.FAIL_FAST, (sampling.FAIL_FAST, Verdict.DRIFT))

Misfit = Callable[[Run, Job], Finding | None]


@dataclass(frozen=True)
class Case:
    """A job, and what was made of it."""

    run: Run
    job: Job
    diagnosis: Cause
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

    diagnosis: Cause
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
        if any(not case.is_inferred and case.job.conclusion != "success" for case in examination.unread_cases()):
            cause, fix = "only samples of a large run's jobs are read", "run `ci-matrix explain JOB`"
            self.failures.add("too-many-logs", f"read every job of run {run.id}", cause, fix)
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

    def _recalled_drift(self, job: Job, records: Sequence[StoredRecord]) -> Cause | None:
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
        may_yet_come = job.completed_at is not None and self.now - _LOG_DELAY < job.completed_at <= self.now
        with self.failures.attempt(f"read the log of {job.name}", optional=True, may_yet_come=may_yet_come):
            evidence = replace(evidence, log=judge_log(github.log(job), failed=job.conclusion != "success"))
        if evidence.log and evidence.log.unsettled:
            return replace(evidence, record=self._download(job, records) or evidence.record)
        return evidence

    def _with_runner_activity(self, run: Run, evidence: Evidence) -> Evidence:
        job = evidence.job
        if not timing.stuck_in_queue(evidence, self.now):
            return evidence
        activity = self.activity = self.activity or RunnerActivity(self.archive, self.failures, self.now)
        served_at: datetime | None = self.now  # where it cannot be told, the job is not marked
        with self.failures.attempt("see which runners are busy"):
            is_marked = job.execution in self.recalled  # then the search was made when it was marked
            served_at = activity.seen_at_work(run, job) if is_marked else activity.search(run, job)
        evidence = replace(evidence, served_at=served_at)
        is_stuck = timing.stuck_in_queue(evidence, self.now)
        return replace(evidence, runners=activity.runners_for(run, job)) if is_stuck else evidence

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

    def __init__(
        self,
        examiner: Examiner,
        run: Run,
        jobs: Sequence[Job],
        green_logs: bool,
        read_before: Mapping[int, RowState] | None = None,
    ) -> None:
        """`read_before` is what earlier sweeps made of the run's jobs, by id, if they began to read it."""
        self.newly_marked: list[Case] = []
        self.requests = self.requests_for_unmarked = 0  # spent on reading its jobs
        self.states = dict(read_before or {})
        self.is_resumed = read_before is not None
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
        self._cases: dict[int, Case] = {}
        self._unread: list[Job] = []
        self._jobs_read = 0
        self._take_up_what_is_known(green_logs)

    def _take_up_what_is_known(self, green_logs: bool) -> None:
        """Gives a case to each job that needs no reading or has had it, and puts the others in their order."""
        doubted = []
        for job in self._jobs:
            if self._is_plain_pass(job, green_logs):
                self._cases[job.id] = self._by_list_alone(job)
            else:
                doubted.append(job)
        for job in sampling.reading_order(doubted, self._endings, self._examiner.now):
            if case := self._as_read_before(job):
                self._keep(case)
            else:
                self._unread.append(job)
        # A job that was marked while it ran comes first, and one that could not be read must not hold up the rest.
        self._unread.sort(key=lambda job: (job.id in self.states, not self._was_marked_while_running(job)))

    @property
    def is_worth_remembering(self) -> bool:
        """Whether later sweeps need to know which of its jobs have been read, since reading them again is costly."""
        is_costly = len(self.states) > _JOBS_ALWAYS_READ or bool(self.unread_cases())
        return self.is_resumed or (is_large(self._jobs) and is_costly)

    @property
    def has_untried_jobs(self) -> bool:
        return any(self._must_be_read(job) and job.id not in self.states for job in self._unread)

    @property
    def leaves_jobs_out(self) -> bool:
        """Whether a job was skipped or called off, so that how it went before is still the latest news of it."""
        # A row that was not read says nothing, and its earlier nights would be sampled no better.
        told = {job.id for job in self._jobs if not (known := self._known(job)) or known.verdict in MARKED}
        jobs = self._examiner.archive.jobs(self._run)
        return not jobs or any(job.conclusion in ("skipped", "cancelled") and job.id not in told for job in jobs)

    def read_next(self, *, alike_too: bool = False) -> bool:
        """Reads one more sample, and says whether there was one. With `alike_too`, agreeing samples do not stop it."""
        return self._read(next((job for job in self._unread if self._is_worth_reading(job, alike_too)), None))

    def read_beyond_samples(self) -> bool:
        """Reads one more of the jobs that may hide a cause of their own, and says whether there was one."""
        return self._read(next(filter(self._must_be_read, self._unread), None))

    def cases(self) -> list[Case]:
        """Gives a case for every job, read or not."""
        cases = [self._cases.get(job.id) or self._unread_case(job) for job in self._jobs]
        if self.unread_cases():
            cases = list(map(self._as_its_issue_has_it, cases))
        return cases if self._has_records else [replace(case, complete=False) for case in cases]

    def unread_cases(self) -> list[Case]:
        """Gives the cases of the jobs that have yet to be read."""
        return [self._unread_case(job) for job in self._unread if self._must_be_read(job)]

    def _read(self, job: Job | None) -> bool:
        if not job:
            return False
        examiner, transport = self._examiner, self._examiner.archive.github.transport
        requests, setbacks = transport.requests, examiner.failures.setbacks
        self._unread.remove(job)
        self._jobs_read += job.finished
        case = examiner.judge(self._run, job, self._records[job.id], self._endings[job.id])
        self._keep(case)
        if job.finished:
            is_whole = self._has_records and examiner.failures.setbacks == setbacks
            self.states[job.id] = self._state_of(case) if is_whole else RowState.UNANSWERED
        spent = transport.requests - requests
        self.requests += spent
        if case.diagnosis.verdict not in MARKED:
            self.requests_for_unmarked += spent
        elif job.execution not in examiner.recalled:
            self.newly_marked.append(case)
        return True

    def _keep(self, case: Case) -> None:
        self._cases[case.job.id] = case
        if case.complete:
            self._alike[self._endings[case.job.id]].add(case.job, case.diagnosis)

    def _state_of(self, case: Case) -> RowState:
        verdict = case.diagnosis.verdict
        is_as_listed = verdict not in MARKED and verdict is self._by_list_alone(case.job).diagnosis.verdict
        return RowState.AS_LISTED if is_as_listed else RowState.NEWS

    def _known(self, job: Job) -> Cause | None:
        case = self._cases.get(job.id)
        return case.diagnosis if case else self._inferred(job)

    def _inferred(self, job: Job) -> Cause | None:
        """Gives what an unread job is taken to have: by an earlier sweep's samples, or else by this one's."""
        if not job.finished:
            return None
        recalled = self._recalled(job)
        return recalled.diagnosis if recalled else self._alike[self._endings[job.id]].inferred(job)

    def _recalled(self, job: Job) -> Recalled | None:
        """Gives what an issue holds of how the job ended."""
        recalled = self._examiner.recalled.get(job.execution)
        return recalled if job.finished and recalled and recalled.finished else None

    def _was_marked_while_running(self, job: Job) -> bool:
        return job.execution in self._examiner.recalled and not self._recalled(job)

    def _ending(self, job: Job, jobs: Sequence[Job]) -> Hashable:
        named = [stored.name.verdict for stored in self._records[job.id] if stored.name.verdict in MARKED]
        ending = sampling.ending(job, jobs, self._examiner.now)
        return (ending, named[0]) if named else ending

    def _is_plain_pass(self, job: Job, green_logs: bool) -> bool:
        records = self._records[job.id]
        is_doubted = any(stored.name.verdict in MARKED for stored in records) if records else green_logs
        return job.conclusion == "success" and (job.is_hosted or not is_doubted) and not self._recalled(job)

    def _as_read_before(self, job: Job) -> Case | None:
        """Gives the case of a job that an earlier sweep has read."""
        state, recalled = self.states.get(job.id), self._recalled(job)
        if recalled and (not recalled.is_inferred or state is RowState.NEWS):
            return Case(self._run, job, recalled.diagnosis, self._records[job.id])
        if state is RowState.AS_LISTED:
            return self._by_list_alone(job)
        if state is RowState.NEWS:  # no issue that was read holds it, so nothing may be concluded of it now
            return replace(self._by_list_alone(job), complete=False)
        return None

    def _as_its_issue_has_it(self, case: Case) -> Case:
        """Keeps a job as inferred if reading has only borne that out, so that its issue is edited once, at the end."""
        recalled = self._recalled(case.job)
        is_borne_out = recalled and recalled.is_inferred and recalled.diagnosis.key == case.diagnosis.key
        return replace(case, is_inferred=True) if is_borne_out else case

    def _is_worth_reading(self, job: Job, alike_too: bool) -> bool:
        if not job.finished:
            return True
        if self.is_resumed:
            return self._jobs_read < _JOBS_ALWAYS_READ_AGAIN and self._must_be_read(job)
        if self._jobs_read >= (_JOBS_READ_AT_MOST if alike_too else _JOBS_ALWAYS_READ):
            return False
        is_fail_fast = self._endings[job.id] == sampling.FAIL_FAST
        is_wanted_anyway = alike_too and self._jobs_read < _JOBS_ALWAYS_READ and not is_fail_fast
        return is_wanted_anyway or not self._inferred(job)

    def _must_be_read(self, job: Job) -> bool:
        """Samples stand for good only for passes and for rows that fail-fast cancelled, and only if none is marked."""
        if job.conclusion != "success" and self._endings[job.id] != sampling.FAIL_FAST:
            return True
        inferred = self._inferred(job)
        return not inferred or inferred.verdict in MARKED

    def _unread_case(self, job: Job) -> Case:
        case, inferred = self._by_list_alone(job), self._inferred(job)
        if inferred and inferred.verdict in MARKED:
            return replace(case, diagnosis=inferred, is_inferred=True)
        # Other rows' samples are not enough to lift this one's own mark.
        return replace(case, complete=inferred is not None and not self._was_marked_while_running(job))

    def _by_list_alone(self, job: Job) -> Case:
        now, records = self._examiner.now, self._records[job.id]
        evidence = Evidence(job, record=_named_preflight(records), served_at=now)
        return Case(self._run, job, judge_job(evidence, now), records)


def is_large(jobs: Sequence[Job]) -> bool:
    """Whether a run has so many jobs that a sweep may have to leave some of them unread."""
    return len(jobs) > _JOBS_ALWAYS_READ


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
