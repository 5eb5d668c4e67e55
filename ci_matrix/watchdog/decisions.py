"""Decides whether to cancel a run, run a job again or quarantine a runner. Each takes evidence. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

from ci_matrix.collect.examine import Case
from ci_matrix.collect.sampling import ended_just_after
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.timing import ENOUGH_PASSES
from ci_matrix.github.model import Job, Run
from ci_matrix.watchdog.hits import Deed, Hit
from ci_matrix.watchdog.watched import Watched

# After this the night is not worth saving, and the machine may have been mended.
_STILL_TONIGHT = timedelta(hours=24)


def is_to_be_cancelled(run: Run, watched: Watched) -> bool:
    """GitHub cancels whole runs, so every job that has not ended must surely be hung.

    Only a scheduled run is known to do what the earlier ones did: any other may have been given more to do.
    """
    unfinished = {job.id for job in watched.listed[run] if not job.finished}
    hung = {case.job.id for case in watched.cases if _is_surely_hung(case)}
    return run.event == "schedule" and not run.finished and bool(unfinished) and unfinished <= hung


def _is_surely_hung(case: Case) -> bool:
    """A guard sees progress that the clock cannot, so its job is left to it unless preflight found the cause.

    So is a job that may be guarded, since a cancel takes evidence.
    """
    diagnosis = case.diagnosis
    has_known_cause = diagnosis.sure and diagnosis.verdict in (Verdict.MISMATCH, Verdict.RUNNER_FAULT)
    is_far_past_usual = diagnosis.stalled and len(case.earlier) >= ENOUGH_PASSES
    return case.complete and is_far_past_usual and (has_known_cause or case.is_guarded is False)


def jobs_to_retry(watched: Watched, hits: Sequence[Hit], attempts: Sequence[Job], now: datetime) -> list[Job]:
    """Chooses among the jobs of the newest run, of which `attempts` are all. An older run could displace a newer.

    A job that has been started a second time, by anyone, is not started a third. What someone else has cancelled
    stays cancelled.
    """
    run = watched.runs[0]
    faults = [hit for hit in hits if hit.verdict is Verdict.RUNNER_FAULT and _is_recent(hit, now)]
    seen_to_fail = {hit.runner for hit in faults if not hit.is_inferred}
    lost = {hit.execution for hit in faults if hit.runner in seen_to_fail and Deed.RETRY not in hit.deeds}
    cancelled_by_us = any(hit.run_id == run.id and Deed.CANCEL in hit.deeds for hit in hits)
    if not run.finished or (run.conclusion == "cancelled" and not cancelled_by_us):
        return []
    return [
        job
        for job in watched.listed[run]
        if job.execution in lost
        and job.conclusion != "success"
        and len({each.execution for each in attempts if each.name == job.name and each.began}) == 1
    ]


def is_all_that_failed(lost: Sequence[Job], watched: Watched) -> bool:
    """Whether the newest run has several jobs to run again, and each was lost or only fell with one that was.

    Fail-fast cancels the other rows of a matrix, and a job on GitHub's own runners that sums them up then fails too.
    """
    verdicts = {case.job.id: case.diagnosis.verdict for case in watched.cases if case.complete}

    def fell_with(job: Job, other: Job) -> bool:
        if verdicts.get(job.id) is Verdict.CANCELLED:
            return ended_just_after(job, other)
        is_after = job.began and other.completed_at and job.began >= other.completed_at
        return job.is_hosted and bool(is_after)

    red = [job for job in watched.listed[watched.runs[0]] if job.conclusion not in ("success", "skipped")]
    is_several = sum(not job.is_hosted for job in red) > 1
    return is_several and all(job in lost or any(fell_with(job, other) for other in lost) for job in red)


def calls_for_quarantine(hit: Hit, is_trusted_run: bool, now: datetime) -> bool:
    """A log's text is never sure, and whoever opens a pull request can make a job say anything.

    A lost runner is no evidence against the machine: a job that uses up its memory does the same to any runner.
    """
    is_sure_fault = hit.verdict is Verdict.RUNNER_FAULT and hit.sure and is_trusted_run and not hit.runner_went_away
    is_decided = Deed.QUARANTINE in hit.deeds or Deed.SPARE in hit.deeds
    return is_sure_fault and _is_recent(hit, now) and not is_decided and not hit.runner_is_back


def runners_in_doubt(every: Sequence[Watched], now: datetime) -> set[str] | None:
    """Returns the runners that have passed no job since a red one that was not read, by name in lower case.

    Returns None where a red run's jobs could not be listed, so that any runner may be among them.
    """
    since = now - _STILL_TONIGHT
    if any(run.ended > since for watched in every for run in watched.unlisted):
        return None
    last_pass: dict[str, datetime] = {}
    for job in (job for watched in every for jobs in watched.listed.values() for job in jobs):
        if job.conclusion == "success" and job.began:
            last_pass[job.runner_name] = max(job.began, last_pass.get(job.runner_name, since))
    unread = (job for watched in every for job in watched.unread_jobs)
    return {job.runner_name.lower() for job in unread if (job.began or since) > last_pass.get(job.runner_name, since)}


def _is_recent(hit: Hit, now: datetime) -> bool:
    return not hit.is_older_than(now - _STILL_TONIGHT)
