"""Finds the schedules that have stopped firing. Each doubt costs a request, so each is settled only when it must be."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from ci_matrix.agent.record import short_hash
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github import budget
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import LATEST_START, LONGEST_RUN, RepositorySettings
from ci_matrix.github.reader import RunReader
from ci_matrix.watchdog.watchlist import Cron, Dropped, Watched, Watchlist, crons_of

_FILES_FETCHED = 60
_IDLE_DAYS_WARNED_OF = 50
_DISABLED = {
    "disabled_inactivity": "GitHub disabled it after 60 days without activity in the repository",
    "disabled_manually": "someone has disabled it, which is taken to be meant",
    "disabled_fork": "it is disabled, as schedules are in a fork",
}


class ScheduleCheck:
    """Sets the `schedule` of each watched workflow that is missed or disabled."""

    def __init__(self, reader: RunReader, files: WorkflowFiles, watchlist: Watchlist, now: datetime) -> None:
        self._reader, self._files, self._watchlist, self._now = reader, files, watchlist, now
        self._failures = reader.failures
        self._files_left = _FILES_FETCHED

    def check(self) -> None:
        has_checkout = any(each.file for each in self._watchlist.workflows)
        for watched in self._watchlist.watched:
            starts = self._scheduled_starts(watched)
            is_punctual = watched.workflow.state == "active" and _looks_punctual(starts, self._now)
            # GitHub goes on listing workflows whose file is gone, and those of other branches.
            may_be_gone = bool(watched.stored) and self._reader.budget.spent < budget.QUIET_NIGHT
            is_needed = bool(starts or watched.stored) if has_checkout else may_be_gone or not is_punctual
            if watched.file or is_needed:
                with self._failures.attempt(f"check the schedule of {watched.name}"):
                    self._check(watched, self._crons(watched))

    def _check(self, watched: Watched, crons: Sequence[Cron]) -> None:
        workflow = watched.workflow
        if crons and workflow.state != "active":
            reason = _DISABLED.get(workflow.state, f"GitHub says that it is {workflow.state}")
            cause = Cause(Verdict.DISABLED, "schedule-disabled", reason, "enable it in the repository's Actions tab")
            since = max((time for time in (workflow.updated_at, watched.last_scheduled) if time), default=None)
            watched.schedule = _result(watched, cause, None if watched.is_meant_to_be_off else since)
        elif tick := self._missed_tick(watched, crons):
            watched.schedule = _result(watched, _missed(tick, watched.last_scheduled, self._now), tick)

    def _crons(self, watched: Watched) -> list[Cron]:
        """Returns the workflow's schedule. A file that has to be fetched may show that the workflow is not watched."""
        if watched.file:
            return crons_of(watched.file)
        what = f"read the schedule of {watched.name}"
        self._files_left -= 1
        if self._files_left < 0:
            fix = "run the watchdog in a checkout of the repository"
            self._failures.add("no-checkout", what, "too many files to fetch", fix)
        elif file := self._files.workflow(watched.workflow.path):
            self._watchlist.judge_file(watched, file)
            return [] if watched.dropped else crons_of(file)
        elif (watched.last_scheduled or watched.stored) and self._is_gone(watched.workflow.path):
            watched.dropped = Dropped.REMOVED
        elif watched.last_scheduled:
            fix = "check the file, and that the token has the permission `contents: read`"
            self._failures.add("unreadable", what, "its file cannot be read", fix)
        return []

    def _is_gone(self, path: str) -> bool:
        try:
            self._reader.github.file(path, self._reader.default_branch)
        except RefusedError as error:
            return error.gone
        return False

    def _missed_tick(self, watched: Watched, crons: Sequence[Cron]) -> datetime | None:
        """Returns the tick at which no run started, once a fresh list of runs and the file's history bear that out."""
        workflow, now = watched.workflow, self._now

        def overdue(crons: Sequence[Cron], changed: datetime | None = None) -> datetime | None:
            known = (*self._scheduled_starts(watched)[:1], workflow.created_at, workflow.updated_at, changed)
            tick = _next_tick(crons, max((time for time in known if time), default=now))
            return tick if tick and now - tick > LATEST_START else None

        tick = overdue(crons)
        if not tick:
            return None
        marked = [each.at for each in watched.stored if each.verdict is Verdict.MISSED and not each.outcome]
        if watched.last_scheduled and marked and tick <= max(marked):
            return max(marked)
        is_confirmed = self._reader.confirm_runs_since(workflow.id, max(tick, now - LONGEST_RUN))
        if overdue(crons) and not is_confirmed:
            self._reader.list_runs(workflow.id, event="schedule")
        if not overdue(crons):
            return None
        changed, unanswered = None, self._failures.unanswered
        with self._failures.attempt(f"read when {workflow.path} last changed", optional=True):
            changed = self._reader.github.last_changed(workflow.path)
        if self._failures.unanswered > unanswered:
            return None  # its cron may be newer than the tick
        current = self._files.workflow(workflow.path)  # the checkout may be of another branch
        return overdue(crons_of(current) if current else crons, changed)

    def _scheduled_starts(self, watched: Watched) -> list[datetime]:
        """Returns when its known scheduled runs started, newest first, and notes the latest."""
        starts = [run.created_at for run in self._reader.known_runs(watched.workflow.id) if run.event == "schedule"]
        watched.last_scheduled = starts[0] if starts else None
        return starts


def idle_warnings(repository: RepositorySettings, now: datetime) -> list[Finding]:
    """Warns before GitHub disables an idle repository's schedules, since the watchdog's own will go with them."""
    days = (now - (repository.pushed_at or now)).days
    if repository.private or days < _IDLE_DAYS_WARNED_OF:
        return []
    message = f"nothing was pushed for {days} days; after 60, GitHub disables all schedules, the watchdog's too"
    return [Finding("schedules-ending", Level.WARNING, Verdict.WARN, message, "push any commit")]


def _result(watched: Watched, cause: Cause, due: datetime | None) -> JobResult:
    """Returns a schedule's result. Without a time since when it is `due`, it has no execution, and is not marked."""
    workflow = watched.workflow
    result = JobResult("", cause, workflow=watched.name, workflow_id=workflow.id, url=workflow.html_url)
    return (
        replace(result, execution=short_hash([workflow.id, cause.verdict, str(due)]), attempt_began=due)
        if due
        else result
    )


def _missed(tick: datetime, last_run: datetime | None, now: datetime) -> Cause:
    late = format_duration((now - tick).total_seconds())
    last = f"its last scheduled run was on {last_run:%Y-%m-%d %H:%M} UTC" if last_run else "it has no scheduled run"
    reason = f"its schedule was due on {tick:%Y-%m-%d %H:%M} UTC, {late} ago, and no run has started"
    fix = "run it by hand; if it stays silent, commit a change to its cron, which gives the schedule a new owner"
    return Cause(Verdict.MISSED, "schedule-missed", reason, fix, (last,))


def _looks_punctual(starts: Sequence[datetime], now: datetime) -> bool:
    """Says whether the latest runs, newest first, keep their rhythm, so that the file need not be fetched."""
    usual = starts[0] - starts[1] if len(starts) > 1 else timedelta(days=1)
    return bool(starts) and now - starts[0] <= max(LATEST_START, min(usual, timedelta(days=1)) + timedelta(hours=1))


def _next_tick(crons: Sequence[Cron], since: datetime) -> datetime | None:
    ticks = []
    for cron, zone_name in crons:
        # What cannot be read here is not called missed.
        with contextlib.suppress(CronSimError, StopIteration, KeyError, ValueError, OSError):
            zone: tzinfo = ZoneInfo(zone_name) if zone_name else timezone.utc
            ticks.append(next(CronSim(cron, since.astimezone(zone))).astimezone(timezone.utc))
    return min(ticks, default=None)
