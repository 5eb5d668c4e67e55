"""Finds the schedules that have stopped firing. Each doubt costs a request, so each is settled only when it must be."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.sources import Sources
from ci_matrix.core.findings import Verdict
from ci_matrix.github.errors import RefusedError
from ci_matrix.watchdog import schedules
from ci_matrix.watchdog.watched import Dropped, Watched
from ci_matrix.watchdog.watchlist import Watchlist

_FILES_FETCHED = 60
_CHEAP_SWEEP = 20  # requests; past them, a workflow that is gone is noticed only once its next night is missing
_LONGEST_RUN = timedelta(days=35)


class ScheduleCheck:
    def __init__(
        self, archive: Archive, sources: Sources, watchlist: Watchlist, failures: PartialFailures, now: datetime
    ) -> None:
        self._archive, self._github, self._sources, self._watchlist = archive, archive.github, sources, watchlist
        self._failures, self._now = failures, now
        self._files_left = _FILES_FETCHED

    def check(self, every: Sequence[Watched]) -> None:
        has_checkout = any(each.file for each in every)
        for watched in (each for each in every if not each.dropped):
            starts = self._scheduled_starts(watched)
            is_punctual = watched.workflow.state == "active" and schedules.looks_punctual(starts, self._now)
            # GitHub goes on listing workflows whose file is gone, and those of other branches.
            may_be_gone = bool(watched.stored) and self._github.transport.requests < _CHEAP_SWEEP
            is_needed = bool(starts or watched.stored) if has_checkout else may_be_gone or not is_punctual
            if watched.file or is_needed:
                with self._failures.attempt(f"check the schedule of {watched.name}"):
                    self._check(watched, self._crons(watched))

    def _crons(self, watched: Watched) -> list[schedules.Cron]:
        if watched.file:
            return schedules.crons_of(watched.file)
        what = f"read the schedule of {watched.name}"
        self._files_left -= 1
        if self._files_left < 0:
            fix = "run the watchdog in a checkout of the repository"
            self._failures.add("no-checkout", what, "too many files to fetch", fix)
        elif file := self._sources.workflow(watched.workflow.path):
            self._watchlist.judge_file(watched, file)
            return [] if watched.dropped else schedules.crons_of(file)
        elif (watched.last_scheduled or watched.stored) and self._is_gone(watched.workflow.path):
            watched.dropped = Dropped.REMOVED
        elif watched.last_scheduled:
            fix = "check the file, and that the token has the permission `contents: read`"
            self._failures.add("unreadable", what, "its file cannot be read", fix)
        return []

    def _is_gone(self, path: str) -> bool:
        try:
            self._github.file(path, self._github.repository.default_branch)
        except RefusedError as error:
            return error.gone
        return False

    def _check(self, watched: Watched, crons: Sequence[schedules.Cron]) -> None:
        workflow = watched.workflow
        if crons and workflow.state != "active":
            watched.schedule = schedules.disabled(workflow.state)
            watched.due = max(filter(None, (workflow.updated_at, watched.last_scheduled)), default=None)
        elif tick := self._missed_tick(watched, crons):
            watched.schedule, watched.due = schedules.missed(tick, watched.last_scheduled, self._now), tick

    def _missed_tick(self, watched: Watched, crons: Sequence[schedules.Cron]) -> datetime | None:
        workflow, now = watched.workflow, self._now

        def overdue(crons: Sequence[schedules.Cron], changed: datetime | None = None) -> datetime | None:
            known = (*self._scheduled_starts(watched)[:1], workflow.created_at, workflow.updated_at, changed)
            return schedules.missed_tick(crons, max(filter(None, known), default=now), now)

        tick = overdue(crons)
        if not tick:
            return None
        marked = [hit.at for hit in watched.stored if hit.verdict is Verdict.MISSED and not hit.outcome]
        if watched.last_scheduled and marked and tick <= max(marked):
            return max(marked)
        is_confirmed = self._archive.confirm_runs_since(workflow.id, max(tick, now - _LONGEST_RUN))
        if overdue(crons) and not is_confirmed:
            self._archive.ask_for_runs(workflow.id, "schedule")
        if not overdue(crons):
            return None
        changed, unanswered = None, self._failures.unanswered
        with self._failures.attempt(f"read when {workflow.path} last changed", optional=True):
            changed = self._github.last_changed(workflow.path)
        if self._failures.unanswered > unanswered:
            return None  # its cron may be newer than the tick
        current = self._sources.workflow(workflow.path)  # the checkout may be of another branch
        return overdue(schedules.crons_of(current) if current else crons, changed)

    def _scheduled_starts(self, watched: Watched) -> list[datetime]:
        starts = [run.created_at for run in self._archive.known_runs(watched.workflow.id) if run.event == "schedule"]
        watched.last_scheduled = starts[0] if starts else None
        return starts
