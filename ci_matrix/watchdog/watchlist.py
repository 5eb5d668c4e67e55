"""Decides which workflows are watched, lists their nightly runs, and finds the schedules that have stopped firing."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone, tzinfo
from enum import Enum
from pathlib import PurePosixPath
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from ci_matrix.agent.record import short_hash
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github import budget
from ci_matrix.github.errors import RefusedError, UnreachableError
from ci_matrix.github.model import LATEST_START, LONGEST_RUN, Job, RegisteredWorkflow, RepositorySettings, Run
from ci_matrix.github.reader import RunReader
from ci_matrix.project.model import Images
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.project.workflow_syntax import triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.output import WATCHDOG_FILE
from ci_matrix.watchdog.occurrences import Occurrence
from ci_matrix.workflows.analyser import Analyser
from ci_matrix.workflows.runners import Fleet
from ci_matrix.workflows.scopes import DEEPEST_CALL

_log = logging.getLogger(__name__)

_NIGHTLY_EVENTS = ("schedule", "workflow_dispatch")
_RECORDS_REACH, _ONE_NIGHT = timedelta(days=2), timedelta(days=1)

_FILES_FETCHED = 60
_IDLE_DAYS_WARNED_OF = 50
_DISABLED = {
    "disabled_inactivity": "GitHub disabled it after 60 days without activity in the repository",
    "disabled_manually": "someone has disabled it, which is taken to be meant",
    "disabled_fork": "it is disabled, as schedules are in a fork",
}

Cron = tuple[str, str | None]  # with its time zone


class Dropped(Enum):
    """Why a workflow is not watched. It closes the workflow's issues, so it is set only on evidence."""

    EXCLUDED = "it is excluded"
    NO_SCHEDULE = "it has no schedule"
    HOSTED = "all its jobs run on GitHub's own runners"
    REMOVED = "its file is gone"


@dataclass(eq=False)
class Watched:
    """What a sweep has learnt about one workflow."""

    workflow: RegisteredWorkflow
    file: Node | None = None  # in the checkout
    stored: list[Occurrence] = field(default_factory=list)  # in open issues
    is_included: bool = False  # by `watchdog.include`, so it needs no schedule and no runner of the team's own
    has_schedule: bool | None = None  # None until its file has been read
    dropped: Dropped | None = None
    last_scheduled: datetime | None = None
    schedule: JobResult | None = None  # where it is missed or disabled

    runs: list[Run] = field(default_factory=list)  # its nightly runs, newest first
    listed: dict[Run, list[Job]] = field(default_factory=dict)  # the runs that were read, with each job as it last ran
    unanswered: list[Run] = field(default_factory=list)  # they did not pass, and their jobs could not be listed
    looking_well: list[Run] = field(default_factory=list)  # their jobs need not be listed
    settled: list[Run] = field(default_factory=list)  # an earlier sweep has dealt with them
    results: list[JobResult] = field(default_factory=list)  # of the listed runs
    unread: list[JobResult] = field(default_factory=list)  # they did not pass, and some evidence was not read

    @property
    def name(self) -> str:
        return self.workflow.name or PurePosixPath(self.workflow.path).stem

    @property
    def is_only_called(self) -> bool:
        """Says whether it has no runs of its own, since its jobs are listed in those of its callers."""
        return self.file is not None and set(triggers_of(self.file)) == {"workflow_call"}

    @property
    def is_meant_to_be_off(self) -> bool:
        return self.workflow.state in ("disabled_manually", "disabled_fork")


class Watchlist:
    """The repository's workflows, each with the reason why it is not watched, if it is not."""

    def __init__(self, reader: RunReader, files: WorkflowFiles, settings: WatchdogKeys | None, own_path: str) -> None:
        """`settings` is None where they cannot be read. `own_path` is the watchdog's own workflow."""
        self.workflows: list[Watched] = []
        self.knows_every_workflow = self.knows_every_run = False
        self._reader, self._files, self._settings, self._own_path = reader, files, settings, own_path
        self._failures = reader.failures
        self._analyser = Analyser(Fleet(()), Images({}), files.text)

    @property
    def watched(self) -> list[Watched]:
        return [each for each in self.workflows if not each.dropped]

    def list_workflows(self, now: datetime) -> None:
        """Lists the repository's workflows, or where that fails, those of its last night's runs."""
        github = self._reader.github
        try:
            listed = [each for each in github.workflows() if each.state != "deleted"]
            self.knows_every_workflow = True
        except UnreachableError as error:
            # A workflow that has not run lately may have been turned off.
            runs = [run for run in github.runs(event="schedule") if run.created_at > now - _ONE_NIGHT]
            self._failures.add_unanswered("list the workflows, and so check their schedules", error)
            paths = {run.workflow_id: run.path for run in runs}
            listed = [
                RegisteredWorkflow(id=key, name=self._files.name_of(path), path=path) for key, path in paths.items()
            ]
        self.workflows = [Watched(each, self._files.checked_out(each.path)) for each in listed]

    def choose(self, stored: Iterable[Occurrence]) -> None:
        """Drops the workflows that the settings and the checkout rule out. `stored` is what open issues hold."""
        by_id = {each.workflow.id: each for each in self.workflows}
        for occurrence in stored:
            if occurrence.workflow in by_id:
                by_id[occurrence.workflow].stored.append(occurrence)
        for watched in self.workflows:
            watched.is_included = self._is_included(watched)
            if self._is_excluded(watched.workflow.path):
                watched.dropped = Dropped.EXCLUDED
            elif watched.file:
                self.judge_file(watched, watched.file)

    def list_runs(self, now: datetime) -> None:
        """Lists the recent runs of the watched workflows, and the names of their records."""
        reader, included = self._reader, [each for each in self.watched if each.is_included]
        scheduled = [each.workflow.id for each in self.watched if each.has_schedule and each.workflow.state == "active"]
        self.knows_every_run = reader.list_recent_runs(scheduled, of_every_event=bool(included))
        with self._failures.attempt("list the repository's artifacts", optional=True):
            reader.list_records(now - _RECORDS_REACH)
        for each in included:
            if not each.is_only_called and not any(run.finished for run in self.nightly_runs(each)):
                with self._failures.attempt(f"list the runs of {each.name}"):
                    reader.list_runs(each.workflow.id, branch=reader.default_branch)

    def nightly_runs(self, watched: Watched) -> list[Run]:
        """Returns the workflow's nightlies among the runs that have been listed, newest first."""
        runs = self._reader.known_runs(watched.workflow.id)
        if watched.is_included:
            runs = [run for run in runs if not run.event.startswith("pull_request")]
        elif watched.has_schedule or any(run.event == "schedule" for run in runs):
            runs = [run for run in runs if run.event in _NIGHTLY_EVENTS]
        else:
            return []
        runs = [run for run in runs if run.is_on(self._reader.default_branch) and run.conclusion != "skipped"]
        return sorted(runs, key=lambda run: run.began, reverse=True)

    def judge_file(self, watched: Watched, file: Node) -> None:
        """Drops a workflow whose file has no schedule, or no job on the team's own runners."""
        watched.has_schedule = bool(_crons_of(file))
        if watched.is_included:
            return
        if not watched.has_schedule:
            watched.dropped = Dropped.NO_SCHEDULE
        elif not self._may_use_own_runners(watched, file):
            watched.dropped = Dropped.HOSTED
        _log.debug("%s: %s", watched.workflow.path, watched.dropped.value if watched.dropped else "it is watched")

    def judge_remote_file(self, watched: Watched, jobs: Sequence[Job]) -> None:
        """Fetches and judges a file that is not checked out, if all of a run's jobs may be on GitHub's runners."""
        is_doubted = watched.has_schedule is None and all(job.may_be_hosted for job in jobs)
        if is_doubted and (file := self._files.workflow(watched.workflow.path)):
            self.judge_file(watched, file)

    def _may_use_own_runners(self, watched: Watched, file: Node) -> bool:
        with self._failures.attempt(f"read the workflows that {watched.name} calls"):
            return self._analyser.uses_own_runners(file)
        return True

    def _is_excluded(self, path: str) -> bool:
        is_watchdog = path == self._own_path or PurePosixPath(path).name == WATCHDOG_FILE
        return is_watchdog or not path.startswith(".github/") or bool(self._settings and self._settings.excludes(path))

    def _is_included(self, watched: Watched) -> bool:
        """Says whether `include` names it. Where that is not at hand, an open issue shows that it had."""
        if not self._settings:
            return bool(watched.stored)
        if not watched.file and any(each.event != "schedule" for each in watched.stored):
            return True
        return any(map(self._settings.includes, self._with_called(watched.workflow.path, DEEPEST_CALL)))

    def _with_called(self, path: str, depth: int) -> set[str]:
        """Returns a workflow's path and those that it calls, since including one of those includes its callers."""
        file = self._files.checked_out(path) if depth else None
        uses = {job.text_at("uses") or "" for _, job in file.entries_at("jobs").values()} if file else set()
        called = (each[2:] for each in uses if each.startswith(("./", "$/")))
        return {path}.union(*(self._with_called(each, depth - 1) for each in called))


def _crons_of(workflow: Node) -> list[Cron]:
    entries = workflow.items_at("on", "schedule")
    return [(cron, entry.text_at("timezone")) for entry in entries if (cron := entry.text_at("cron"))]


# Schedules


class ScheduleCheck:
    """Sets the `schedule` of each watched workflow that is missed or disabled.

    Each doubt costs a request, so each is settled only when it must be.
    """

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
            return _crons_of(watched.file)
        what = f"read the schedule of {watched.name}"
        self._files_left -= 1
        if self._files_left < 0:
            fix = "run the watchdog in a checkout of the repository"
            self._failures.add("no-checkout", what, "too many files to fetch", fix)
        elif file := self._files.workflow(watched.workflow.path):
            self._watchlist.judge_file(watched, file)
            return [] if watched.dropped else _crons_of(file)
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
        return overdue(_crons_of(current) if current else crons, changed)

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
    if not due:
        return result
    return replace(result, execution=short_hash([workflow.id, cause.verdict, str(due)]), attempt_began=due)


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
