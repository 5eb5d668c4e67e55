"""Decides whether an occurrence is over, and whether an issue is. A night that was not read proves nothing. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.core.labels import label_set
from ci_matrix.diagnosis.model import MARKED, JobResult
from ci_matrix.github.model import Job
from ci_matrix.watchdog.occurrences import Action, Occurrence, Outcome
from ci_matrix.watchdog.watchlist import Dropped, Watched

# A faulty runner that has taken no job for this long has been removed or renamed.
_RUNNER_GONE = timedelta(days=7)
# These say that the job got as far as its own work, which a fault of the runner or the queue does not.
_OF_THE_JOB = (Verdict.HUNG, Verdict.MISMATCH)


class Recovery:
    """Tells what has become of an occurrence, from the results that a sweep has read."""

    def __init__(self, every: Sequence[Watched], *, knows_every_workflow: bool = True) -> None:
        """`every` has all the repository's workflows, watched or not, unless their list could not be read."""
        self._knows_every_workflow = knows_every_workflow
        self._watched = {each.workflow.id: each for each in every}
        self._results: dict[tuple[int, str], list[JobResult]] = defaultdict(list)  # by workflow and job's key
        self._passes: dict[str, list[JobResult]] = defaultdict(list)  # by runner
        self._unfinished: set[tuple[int, str]] = set()  # by workflow and execution
        for each in every:
            listed = (job for jobs in each.listed.values() for job in jobs)
            self._unfinished.update((each.workflow.id, job.execution) for job in listed if not job.finished)
            for result in (result for result in each.results if result.is_complete):
                self._results[each.workflow.id, short_hash(result.name)].append(result)
                if result.verdict is Verdict.PASSED and result.has_left_queue:
                    self._passes[result.runner].append(result)

    def updated(self, old: Occurrence) -> Occurrence:
        """Returns the occurrence with what this sweep has seen of it since."""
        is_back = old.runner_is_back or (old.verdict is Verdict.RUNNER_FAULT and self._runner_is_back(old))
        return old.changed(outcome=old.outcome or self._outcome(old), runner_is_back=is_back)

    def _outcome(self, old: Occurrence) -> Outcome | None:
        watched = self._watched.get(old.workflow)
        if not self._knows_every_workflow and not (watched and old.job_key):
            return None  # only their list shows that a workflow is gone, or that its schedule is on again
        if not watched or watched.dropped is Dropped.REMOVED or (not old.job_key and watched.has_schedule is False):
            return Outcome.REMOVED
        if watched.dropped or watched.is_meant_to_be_off:
            return Outcome.UNWATCHED
        if old.verdict is Verdict.DISABLED:
            return Outcome.STARTED if watched.workflow.state == "active" else None
        if old.verdict is Verdict.MISSED:
            return Outcome.STARTED if watched.last_scheduled and watched.last_scheduled >= old.at else None
        if (old.workflow, old.execution) in self._unfinished:
            return None  # it still holds its runner, or its place in the queue, whatever came after
        results = self._results[old.workflow, old.job_key]
        # Its very job gets a new execution when it starts, and a new id if it is carried over.
        own = [each for each in results if each.execution == old.execution or each.job_id == old.job_id]
        if old.suspected and any(refutes(each, old.verdict) for each in own):
            return Outcome.WITHDRAWN
        if old.is_inferred and any(each.verdict not in MARKED for each in own):
            return Outcome.OTHER_CAUSE  # it has been read since, and is not like the rows that it ended like
        unread = _unread_nights(old, watched)
        for result in results:
            is_latest_news = _is_later(result, old) and all(began <= result.attempt_began for began in unread)
            if is_latest_news and (outcome := _outcome_by(result, old)):
                return outcome
        return Outcome.REMOVED if _is_removed(old, watched) else None

    def _runner_is_back(self, old: Occurrence) -> bool:
        """Says whether a job has passed on its runner since. One that asks for other labels may not need the device.

        A runner of its name in another group is another machine. Its id will not tell: a mended one may get a new id.
        """
        there = (each for each in self._passes[old.runner] if old.runner_group in ("", each.runner_group))
        passes = (each for each in there if label_set(each.labels) >= label_set(old.labels))
        return any(each.started and old.ended and each.started >= old.ended for each in passes)


def is_over(occurrences: Sequence[Occurrence], now: datetime) -> bool:
    """Says whether an issue with these occurrences can be closed."""
    return all(each.outcome and not awaits_runner(each, now) for each in occurrences)


def awaits_runner(old: Occurrence, now: datetime) -> bool:
    """Says whether its runner may still be broken. That the job has passed on another does not mend it."""
    if old.verdict is not Verdict.RUNNER_FAULT or Action.RELEASE in old.actions:
        return False
    if Action.QUARANTINE in old.actions:  # even if it passed a job that it had taken before, it is out of service
        return True
    is_suspect = old.outcome in (Outcome.PASSED, None) and bool(old.runner) and not old.runner_went_away
    return is_suspect and not old.runner_is_back and not old.is_older_than(now - _RUNNER_GONE)


def refutes(result: JobResult, suspected: Verdict) -> bool:
    """Says whether a job's result shows that to suspect it of this verdict was a false alarm."""
    if suspected is Verdict.STUCK_IN_QUEUE:
        return result.has_left_queue
    # A job can be green around a step that hung, under continue-on-error.
    return result.conclusion == "success" and result.verdict is not Verdict.HUNG


def _is_later(result: JobResult, old: Occurrence) -> bool:
    """Says whether a result came after. Another job of its name and attempt did not, but the job's own end did."""
    return result.attempt_began > old.at or (result.attempt_began == old.at and old.ended is None)


def _unread_nights(old: Occurrence, watched: Watched) -> list[datetime]:
    """Returns when each run began in which the job may have gone wrong unseen."""
    run_ids = {
        each.run_id for each in watched.unread if short_hash(each.name) == old.job_key and not each.was_run_again
    }
    return [run.began for run in (*watched.unanswered, *(run for run in watched.listed if run.id in run_ids))]


def _outcome_by(later: JobResult, old: Occurrence) -> Outcome | None:
    """Returns how a later result of the same job ends an occurrence, if it does."""
    if old.verdict is Verdict.STUCK_IN_QUEUE:
        return Outcome.STARTED if later.has_left_queue else None
    passed_despite_drift = later.verdict is Verdict.DRIFT and later.conclusion == "success"
    if later.verdict is Verdict.PASSED or (passed_despite_drift and old.verdict is not Verdict.DRIFT):
        return Outcome.PASSED
    if later.verdict is Verdict.FAILED and later.execution == old.execution and old.verdict is Verdict.HUNG:
        return Outcome.OTHER_CAUSE  # only the clock had called it hung, and it has come to an end by itself
    if not later.ended or later.verdict not in _OF_THE_JOB or old.verdict not in _OF_THE_JOB:
        return None
    hangs_again = later.verdict is Verdict.HUNG and old.verdict is Verdict.HUNG
    return None if hangs_again or old.cause.key == later.cause.key else Outcome.OTHER_CAUSE


def _is_removed(old: Occurrence, watched: Watched) -> bool:
    """Says whether the latest whole run of its kind has neither the job, nor a skipped one that may stand for it."""
    whole = [
        run
        for run, jobs in watched.listed.items()
        if jobs and run.conclusion in ("success", "failure") and run.event in ("schedule", old.event)
    ]
    latest = max(whole, key=lambda run: run.created_at, default=None)
    if not latest or latest.created_at <= old.at:
        return False
    return not any(short_hash(job.name) == old.job_key or may_stand_for(job, old.job) for job in watched.listed[latest])


def may_stand_for(job: Job, name: str) -> bool:
    """Says whether a job may be a matrix or a called workflow that never started. GitHub lists that as one job."""
    if job.began or job.conclusion == "success":
        return False
    literal = re.split(r"\$\{\{|matrix\.|inputs\.", job.name)[0]  # its expressions are not evaluated
    starts = (literal,) if literal != job.name else (f"{literal} (", f"{literal} / ")
    return not name or name.startswith(starts)
