"""Cancels runs, runs jobs again and quarantines runners. Each takes evidence, which the pure functions below weigh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial

from ci_matrix.core.findings import UNFIT, Verdict
from ci_matrix.diagnosis.judge import ENOUGH_PASSES
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.diagnosis.sampling import ended_just_after
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import Job, RegisteredRunner, Run
from ci_matrix.github.reader import RunReader
from ci_matrix.github.runners import Runners
from ci_matrix.watchdog import quarantine
from ci_matrix.watchdog.occurrences import Action, Occurrence
from ci_matrix.watchdog.recovery import awaits_runner
from ci_matrix.watchdog.watchlist import Watched
from ci_matrix.watchdog.writer import Writer

# After this the night is not worth saving, and the machine may have been mended.
_STILL_TONIGHT = timedelta(hours=24)


class Actor:
    """Takes each action, and notes it on the occurrences that it was for."""

    def __init__(
        self, reader: RunReader, writer: Writer, runners: Runners, found: Iterable[Occurrence], now: datetime
    ) -> None:
        """`found` are this sweep's occurrences, with what earlier sweeps did about them."""
        self.found = {each.execution: each for each in found}
        self.has_put_off = False  # a quarantine waits for what the next sweep reads
        self._reader, self._github, self._writer = reader, reader.github, writer
        self._runners, self._now = runners, now

    def cancel(self, watched: Watched) -> None:
        """Asks once to cancel each hung run, and if a later sweep finds that ignored, forces it once."""
        for run in (run for run in watched.listed if is_to_be_cancelled(run, watched)):
            going = [each for each in self.found.values() if each.run_id == run.id and not each.ended]
            done = {action for each in going for action in each.actions}
            force = Action.CANCEL in done
            what = f"{'force-cancel' if force else 'cancel'} run {run.id}"
            if Action.FORCE_CANCEL not in done and self._writer.write(what, partial(self._cancel, run, force)):
                self._note(going, Action.FORCE_CANCEL if force else Action.CANCEL)

    def retry(self, watched: Watched) -> None:
        """Runs the jobs of the newest run again that were lost to a runner's fault."""
        if not watched.runs or watched.runs[0] not in watched.listed:
            return
        run = watched.runs[0]
        jobs = jobs_to_retry(watched, list(self.found.values()), self._reader.jobs_of_all_attempts(run), self._now)
        if not jobs or not self._is_as_listed(run):
            return
        # GitHub refuses a second job while the first runs, so any others wait for a later sweep.
        if is_all_that_failed(jobs, watched):
            what, write = f"run the failed jobs of run {run.id} again", partial(self._github.rerun_failed_jobs, run)
        else:
            jobs = jobs[:1]
            what, write = f"run {jobs[0].name} of run {run.id} again", partial(self._github.rerun_job, jobs[0])
        if self._writer.write(what, write):
            self._note([self.found[job.execution] for job in jobs], Action.RETRY)

    def quarantine(self, every: Sequence[Watched], stored: Sequence[Occurrence]) -> None:
        """Takes faulty runners out of service. Those in `stored`, from open issues, do not count as healthy either."""
        trusted = {run.id for watched in every for run in watched.listed if self._reader.trusts(run)}
        due = [each for each in self.found.values() if calls_for_quarantine(each, each.run_id in trusted, self._now)]
        known = (*self.found.values(), *stored)
        faulty = {each.runner.lower() for each in known if awaits_runner(each, self._now) or each in due}
        in_doubt = runners_in_doubt(every, self._now)
        for name, runner_id in dict.fromkeys((each.runner, each.runner_id) for each in due if each.runner):
            with self._writer.attempt(f"quarantine {name}"):
                own = [each for each in due if (each.runner, each.runner_id) == (name, runner_id)]
                self._quarantine(own, faulty, in_doubt)

    def notice_releases(self, stored: Sequence[Occurrence]) -> None:
        """Notes each quarantined runner that a person has put back in service."""
        for each in stored:
            if Action.QUARANTINE in each.actions and Action.RELEASE not in each.actions:
                with self._writer.attempt(f"see whether {each.runner} is still in quarantine"):
                    if not any(map(quarantine.is_quarantined, self._runners.named(each.runner, each.runner_id))):
                        self._note([each], Action.RELEASE)

    def _quarantine(self, faults: Sequence[Occurrence], faulty: set[str], in_doubt: set[str] | None) -> None:
        """Takes the one runner of these faults out of service, or notes why it stays."""
        name, runner_id, asked = faults[0].runner, faults[0].runner_id, faults[0].labels
        named = self._runners.named(name, runner_id)
        if reason := quarantine.doubt_of_identity(named, runner_id):
            self._note(faults, Action.SPARE, reason)
            return
        (runner,) = named
        labels = quarantine.quarantined_labels(runner)
        if labels and labels == runner.custom_labels:
            self._note(faults, Action.QUARANTINE, ", ".join(labels))
        elif reason := self._reason_to_spare(runner, asked, faulty):
            self._note(faults, Action.SPARE, reason)
        elif in_doubt is None or self._reason_to_spare(runner, asked, faulty | in_doubt):
            cause, fix = "red jobs of the runners that would stand in have not been read", "the next sweep goes on"
            self._writer.failures.add("not-reached", f"quarantine {name}", cause, fix)
            self.has_put_off = True
        elif self._writer.write(f"quarantine {name}", partial(self._runners.relabel, runner, labels)):
            self._note(faults, Action.QUARANTINE, ", ".join(labels))

    def _reason_to_spare(self, runner: RegisteredRunner, asked: Sequence[str], faulty: set[str]) -> str:
        """Says why a runner must stay. Raises where an unanswered list may hold a stand-in, for a later sweep."""
        reason = quarantine.reason_to_spare(runner, self._runners.stand_ins(runner), faulty, asked)
        if not reason or not self._runners.gaps:
            return reason
        self._runners.require_answers()
        gap = self._runners.gaps[0]
        return f"{reason}, as far as the token can see ({gap.cause}; {gap.fix})"

    def _cancel(self, run: Run, force: bool) -> None:
        try:
            self._github.cancel(run, force=force)
        except RefusedError as error:
            if error.status != 409:  # it has just ended, or is of the kind that only force ends
                raise

    def _is_as_listed(self, run: Run) -> bool:
        """Says whether nobody has started the run again, which a stale list of runs would not show."""
        with self._writer.attempt(f"see whether run {run.id} was started again"):
            current = self._github.run(run.id)
            return current.finished and current.run_attempt == run.run_attempt
        return False

    def _note(self, occurrences: Iterable[Occurrence], action: Action, detail: str = "") -> None:
        for each in occurrences:
            known = self.found.get(each.execution, each)
            self.found[each.execution] = known.changed(actions=known.actions | {action: detail})


def is_to_be_cancelled(run: Run, watched: Watched) -> bool:
    """Says whether every job of a run that has not ended is surely hung, since GitHub cancels whole runs.

    Only a scheduled run is known to do what the earlier ones did: any other may have been given more to do.
    """
    unfinished = {job.id for job in watched.listed[run] if not job.finished}
    hung = {result.job_id for result in watched.results if _is_surely_hung(result)}
    return run.event == "schedule" and not run.finished and bool(unfinished) and unfinished <= hung


def _is_surely_hung(result: JobResult) -> bool:
    """Says whether a job is far past its usual time, and either unguarded or doomed by what preflight found.

    A guard sees progress that the clock cannot, so a job that is or may be guarded is otherwise left to it.
    """
    cause = result.cause
    has_known_cause = cause.sure and cause.verdict in UNFIT
    is_far_past_usual = cause.stalled and len(result.earlier) >= ENOUGH_PASSES
    return result.is_complete and is_far_past_usual and (has_known_cause or result.is_guarded is False)


def jobs_to_retry(watched: Watched, found: Sequence[Occurrence], attempts: Sequence[Job], now: datetime) -> list[Job]:
    """Returns the lost jobs of the newest run, of which `attempts` are all. An older run could displace a newer.

    A job that has been started a second time, by anyone, is not started a third. What someone else has cancelled
    stays cancelled.
    """
    run = watched.runs[0]
    faults = [each for each in found if each.verdict is Verdict.RUNNER_FAULT and _is_recent(each, now)]
    seen_to_fail = {each.runner for each in faults if not each.is_inferred}
    lost = {each.execution for each in faults if each.runner in seen_to_fail and Action.RETRY not in each.actions}
    cancelled_by_us = any(each.run_id == run.id and Action.CANCEL in each.actions for each in found)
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
    """Says whether the newest run has several jobs to run again, and each was lost or only fell with one that was.

    Fail-fast cancels the other rows of a matrix, and a job on GitHub's own runners that sums them up then fails too.
    """
    verdicts = {result.job_id: result.verdict for result in watched.results if result.is_complete}

    def fell_with(job: Job, other: Job) -> bool:
        if verdicts.get(job.id) is Verdict.CANCELLED:
            return ended_just_after(job, other)
        is_after = job.began and other.completed_at and job.began >= other.completed_at
        return job.is_hosted and bool(is_after)

    red = [job for job in watched.listed[watched.runs[0]] if job.conclusion not in ("success", "skipped")]
    is_several = sum(not job.is_hosted for job in red) > 1
    return is_several and all(job in lost or any(fell_with(job, other) for other in lost) for job in red)


def calls_for_quarantine(found: Occurrence, is_trusted_run: bool, now: datetime) -> bool:
    """Says whether an occurrence is a recent fault that was measured on the machine, and not yet dealt with.

    A log's text is never sure, and whoever opens a pull request can make a job say anything. A lost runner is no
    evidence against the machine either: a job that uses up its memory does the same to any runner.
    """
    is_measured = found.verdict is Verdict.RUNNER_FAULT and found.sure and not found.runner_went_away
    is_decided = Action.QUARANTINE in found.actions or Action.SPARE in found.actions
    return is_measured and is_trusted_run and _is_recent(found, now) and not is_decided and not found.runner_is_back


def runners_in_doubt(every: Sequence[Watched], now: datetime) -> set[str] | None:
    """Returns the runners that have passed no job since a red one that was not read, by name in lower case.

    Returns None where a red run's jobs could not be listed, so that any runner may be among them.
    """
    since = now - _STILL_TONIGHT
    if any(run.ended > since for watched in every for run in watched.unanswered):
        return None
    last_pass: dict[str, datetime] = {}
    for job in (job for watched in every for jobs in watched.listed.values() for job in jobs):
        if job.conclusion == "success" and job.began:
            last_pass[job.runner_name] = max(job.began, last_pass.get(job.runner_name, since))
    unread = (result for watched in every for result in watched.unread if result.has_left_queue)
    return {each.runner.lower() for each in unread if each.started and each.started > last_pass.get(each.runner, since)}


def _is_recent(occurrence: Occurrence, now: datetime) -> bool:
    return not occurrence.is_older_than(now - _STILL_TONIGHT)
