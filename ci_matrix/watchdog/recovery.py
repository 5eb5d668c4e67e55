"""Decides whether a hit is over, and whether an issue is. A night that was skipped or not read proves nothing. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from ci_matrix.collect.examine import Case
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED
from ci_matrix.github.model import Job, label_set
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.hits import Deed, Hit, Outcome
from ci_matrix.watchdog.schedules import is_meant
from ci_matrix.watchdog.watched import Dropped, Watched, attempt_began

# A faulty runner that has taken no job for this long has been removed or renamed.
_RUNNER_GONE = timedelta(days=7)
# These say that the job got as far as its own work, which a fault of the runner or the queue does not.
_OF_THE_JOB = (Verdict.HUNG, Verdict.MISMATCH)


class Recovery:
    def __init__(self, every: Sequence[Watched], *, knows_every_workflow: bool = True) -> None:
        """`every` has all the repository's workflows, watched or not, unless their list could not be read."""
        self._knows_every_workflow = knows_every_workflow
        self._watched = {each.workflow.id: each for each in every}
        self._cases: dict[tuple[int, str], list[Case]] = defaultdict(list)
        self._passes: dict[str, list[Job]] = defaultdict(list)  # by runner
        self._unfinished: set[tuple[int, str]] = set()  # by workflow and execution
        for each in every:
            listed = (job for jobs in each.listed.values() for job in jobs)
            self._unfinished.update((each.workflow.id, job.execution) for job in listed if not job.finished)
            for case in (case for case in each.cases if case.complete):
                self._cases[each.workflow.id, short_hash(case.job.name)].append(case)
                if case.diagnosis.verdict is Verdict.PASSED:
                    self._passes[case.job.runner_name].append(case.job)

    def updated(self, hit: Hit) -> Hit:
        """Gives the hit with what this sweep has seen of it since."""
        is_back = hit.runner_is_back or (hit.verdict is Verdict.RUNNER_FAULT and self._runner_is_back(hit))
        return hit.changed(outcome=hit.outcome or self._outcome(hit), runner_is_back=is_back)

    def _outcome(self, hit: Hit) -> Outcome | None:
        watched = self._watched.get(hit.workflow)
        if not self._knows_every_workflow and not (watched and hit.job_key):
            return None  # only their list shows that a workflow is gone, or that its schedule is on again
        if not watched or watched.dropped is Dropped.REMOVED or (not hit.job_key and watched.has_schedule is False):
            return Outcome.REMOVED
        if watched.dropped or is_meant(watched.workflow.state):
            return Outcome.UNWATCHED
        if hit.verdict is Verdict.DISABLED:
            return Outcome.STARTED if watched.workflow.state == "active" else None
        if hit.verdict is Verdict.MISSED:
            return Outcome.STARTED if watched.last_scheduled and watched.last_scheduled >= hit.at else None
        if (hit.workflow, hit.execution) in self._unfinished:
            return None  # it still holds its runner, or its place in the queue, whatever came after
        cases = self._cases[hit.workflow, hit.job_key]
        if hit.suspected and any(_is_own(case, hit) and refutes(case, hit.verdict) for case in cases):
            return Outcome.WITHDRAWN
        if hit.is_inferred and any(_is_own(case, hit) and case.diagnosis.verdict not in MARKED for case in cases):
            return Outcome.OTHER_CAUSE  # it has been read since, and is not like the rows that it ended like
        unread = _unread_nights(hit, watched)  # what came before one of these is not the latest news
        later = [case for case in cases if _is_later(case, hit) and all(at <= attempt_began(case) for at in unread)]
        found = (_outcome_by(case, hit) for case in later)
        return next(filter(None, found), Outcome.REMOVED if _is_removed(hit, watched) else None)

    def _runner_is_back(self, hit: Hit) -> bool:
        """Whether a job has passed on the hit's runner since. One that asks for other labels may not need the device.

        A runner of its name in another group is another machine. Its id will not tell: a mended one may get a new id.
        """
        there = (job for job in self._passes[hit.runner] if hit.runner_group in ("", job.runner_group_name))
        passes = (job for job in there if label_set(job.labels) >= label_set(hit.labels))
        return any(job.began and hit.ended and job.began >= hit.ended for job in passes)


def is_over(hits: Sequence[Hit], now: datetime) -> bool:
    """Whether an issue with these hits can be closed."""
    return all(hit.outcome and not awaits_runner(hit, now) for hit in hits)


def awaits_runner(hit: Hit, now: datetime) -> bool:
    """Whether the hit's runner may still be broken. That the job has passed on another does not mend it."""
    if hit.verdict is not Verdict.RUNNER_FAULT or Deed.RELEASE in hit.deeds:
        return False
    if Deed.QUARANTINE in hit.deeds:  # even if it passed a job that it had taken before, it is out of service
        return True
    is_suspect = hit.outcome in (Outcome.PASSED, None) and bool(hit.runner) and not hit.runner_went_away
    return is_suspect and not hit.runner_is_back and not hit.is_older_than(now - _RUNNER_GONE)


def refutes(case: Case, suspected: Verdict) -> bool:
    """Whether what has become of a job shows that to suspect it of this verdict was a false alarm."""
    if suspected is Verdict.STUCK_IN_QUEUE:
        return bool(case.job.began)
    # A job can be green around a step that hung, under continue-on-error.
    return case.job.conclusion == "success" and case.diagnosis.verdict is not Verdict.HUNG


def _is_own(case: Case, hit: Hit) -> bool:
    """Whether it is the hit's very job, which gets a new execution when it starts and a new id if carried over."""
    return case.job.execution == hit.execution or case.job.id == hit.job_id


def _is_later(case: Case, hit: Hit) -> bool:
    """Another job of the same name and attempt is no later, but the job itself is, once it has ended."""
    return attempt_began(case) > hit.at or (attempt_began(case) == hit.at and hit.ended is None)


def _unread_nights(hit: Hit, watched: Watched) -> list[datetime]:
    """Returns when each run began in which the hit's job may have gone wrong unseen."""
    unread = {job.id for job in watched.unread_jobs if short_hash(job.name) == hit.job_key}
    listed = (run for run, jobs in watched.listed.items() if unread and any(job.id in unread for job in jobs))
    return [run.began for run in (*watched.unlisted, *listed)]


def _outcome_by(case: Case, hit: Hit) -> Outcome | None:
    verdict = case.diagnosis.verdict
    if hit.verdict is Verdict.STUCK_IN_QUEUE:
        return Outcome.STARTED if case.job.began else None
    if verdict is Verdict.PASSED or (verdict is Verdict.DRIFT is not hit.verdict and case.job.conclusion == "success"):
        return Outcome.PASSED
    if verdict is Verdict.FAILED and case.job.execution == hit.execution and hit.verdict is Verdict.HUNG:
        return Outcome.OTHER_CAUSE  # only the clock had called it hung, and it has come to an end by itself
    is_unlike = verdict is not hit.verdict or (
        verdict is Verdict.MISMATCH and hit.cause not in ("", case.diagnosis.key)
    )
    if case.job.finished and is_unlike and verdict in _OF_THE_JOB and hit.verdict in _OF_THE_JOB:
        return Outcome.OTHER_CAUSE
    return None


def _is_removed(hit: Hit, watched: Watched) -> bool:
    """Whether the latest whole run of the same kind has neither the job, nor a skipped one that may stand for it."""
    whole = [
        run
        for run, jobs in watched.listed.items()
        if jobs and run.conclusion in ("success", "failure") and run.event in ("schedule", hit.event)
    ]
    latest = max(whole, key=lambda run: run.created_at, default=None)
    if not latest or latest.created_at <= hit.at:
        return False
    return not any(short_hash(job.name) == hit.job_key or _may_stand_for(job, hit) for job in watched.listed[latest])


def _may_stand_for(job: Job, hit: Hit) -> bool:
    """A matrix or a called workflow that never started is listed as one job, with its expressions unevaluated."""
    if job.began or job.conclusion == "success":
        return False
    literal = re.split(r"\$\{\{|matrix\.|inputs\.", job.name)[0]
    starts = (literal,) if literal != job.name else (f"{literal} (", f"{literal} / ")
    return not hit.job or hit.job.startswith(starts)
