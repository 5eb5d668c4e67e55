"""Cancels runs, runs jobs again and quarantines runners, and notes each deed on the hits that it was for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial

from ci_matrix.collect.archive import Archive
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import RegisteredRunner, Run
from ci_matrix.github.runners import Runners
from ci_matrix.watchdog import decisions, quarantine
from ci_matrix.watchdog.hits import Deed, Hit
from ci_matrix.watchdog.recovery import awaits_runner
from ci_matrix.watchdog.watched import Watched
from ci_matrix.watchdog.writer import Writer


class Actor:
    def __init__(self, archive: Archive, writer: Writer, runners: Runners, hits: Iterable[Hit], now: datetime) -> None:
        """`hits` are this sweep's, with what earlier sweeps did about them."""
        self.hits = {hit.execution: hit for hit in hits}
        self.has_put_off = False  # a quarantine waits for what the next sweep reads
        self._archive, self._github, self._writer = archive, archive.github, writer
        self._runners, self._now = runners, now

    def cancel(self, watched: Watched) -> None:
        """Asks once, and if a later sweep finds that ignored, forces it once."""
        for run in (run for run in watched.listed if decisions.is_to_be_cancelled(run, watched)):
            hits = [hit for hit in self.hits.values() if hit.run_id == run.id and not hit.ended]
            done = {deed for hit in hits for deed in hit.deeds}
            force = Deed.CANCEL in done
            what = f"{'force-cancel' if force else 'cancel'} run {run.id}"
            if Deed.FORCE_CANCEL not in done and self._writer.write(what, partial(self._cancel, run, force)):
                self._note(hits, Deed.FORCE_CANCEL if force else Deed.CANCEL)

    def retry(self, watched: Watched) -> None:
        if not watched.runs or (run := watched.runs[0]) not in watched.listed:
            return
        attempts = self._archive.jobs_of_all_attempts(run)
        jobs = decisions.jobs_to_retry(watched, list(self.hits.values()), attempts, self._now)
        if not jobs or not self._is_as_listed(run):
            return
        # GitHub refuses a second job while the first runs, so any others wait for a later sweep.
        if decisions.is_all_that_failed(jobs, watched):
            what, write = f"run the failed jobs of run {run.id} again", partial(self._github.rerun_failed_jobs, run)
        else:
            jobs = jobs[:1]
            what, write = f"run {jobs[0].name} of run {run.id} again", partial(self._github.rerun_job, jobs[0])
        if self._writer.write(what, write):
            self._note([self.hits[job.execution] for job in jobs], Deed.RETRY)

    def quarantine(self, every: Sequence[Watched], stored: Sequence[Hit]) -> None:
        """`stored` are the hits in open issues, whose runners do not count as healthy either."""
        trusted = {run.id for watched in every for run in watched.listed if self._archive.trusts(run)}
        due = [h for h in self.hits.values() if decisions.calls_for_quarantine(h, h.run_id in trusted, self._now)]
        known = (*self.hits.values(), *stored)
        faulty = {hit.runner.lower() for hit in known if awaits_runner(hit, self._now) or hit in due}
        in_doubt = decisions.runners_in_doubt(every, self._now)
        for name, runner_id in dict.fromkeys((hit.runner, hit.runner_id) for hit in due if hit.runner):
            with self._writer.attempt(f"quarantine {name}"):
                own = [hit for hit in due if (hit.runner, hit.runner_id) == (name, runner_id)]
                self._quarantine(own, faulty, in_doubt)

    def notice_releases(self, stored: Sequence[Hit]) -> None:
        for hit in stored:
            if Deed.QUARANTINE in hit.deeds and Deed.RELEASE not in hit.deeds:
                with self._writer.attempt(f"see whether {hit.runner} is still in quarantine"):
                    if not any(map(quarantine.is_quarantined, self._runners.named(hit.runner, hit.runner_id))):
                        self._note([hit], Deed.RELEASE)

    def _quarantine(self, hits: Sequence[Hit], faulty: set[str], in_doubt: set[str] | None) -> None:
        """Takes the one runner of these hits out of service, or notes why it stays."""
        name, runner_id = hits[0].runner, hits[0].runner_id
        found = self._runners.named(name, runner_id)
        if reason := quarantine.doubt_of_identity(found, runner_id):
            self._note(hits, Deed.SPARE, reason)
            return
        (runner,) = found
        if runner.custom_labels and quarantine.quarantined_labels(runner) == runner.custom_labels:
            self._note(hits, Deed.QUARANTINE, _renamed(runner))
        elif reason := self._reason_to_spare(runner, hits, faulty):
            self._note(hits, Deed.SPARE, reason)
        elif in_doubt is None or self._reason_to_spare(runner, hits, faulty | in_doubt):
            cause, fix = "red jobs of the runners that would stand in have not been read", "the next sweep goes on"
            self._writer.failures.add("not-reached", f"quarantine {name}", cause, fix)
            self.has_put_off = True
        else:
            relabel = partial(self._runners.relabel, runner, quarantine.quarantined_labels(runner))
            if self._writer.write(f"quarantine {name}", relabel):
                self._note(hits, Deed.QUARANTINE, _renamed(runner))

    def _reason_to_spare(self, runner: RegisteredRunner, hits: Sequence[Hit], faulty: set[str]) -> str:
        """Raises where a list that got no answer may hold a runner to stand in, so that the next sweep decides."""
        reason = quarantine.reason_to_spare(runner, self._runners.stand_ins(runner), faulty, hits[0].labels)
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
        """A list of runs can be stale, and then the run may have been started again already."""
        with self._writer.attempt(f"see whether run {run.id} was started again"):
            current = self._github.run(run.id)
            return current.finished and current.run_attempt == run.run_attempt
        return False

    def _note(self, hits: Iterable[Hit], deed: Deed, detail: str = "") -> None:
        for hit in hits:
            known = self.hits.get(hit.execution, hit)
            self.hits[hit.execution] = known.changed(deeds=known.deeds | {deed: detail})


def _renamed(runner: RegisteredRunner) -> str:
    return ", ".join(quarantine.quarantined_labels(runner))
