"""Reads a repository's scheduled workflows, with few requests where all is well."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from ci_matrix.github.model import Run, Workflow
from ci_matrix.watchdog import schedules
from ci_matrix.watchdog.archive import Archive
from ci_matrix.watchdog.examine import Case, Examiner
from ci_matrix.watchdog.gaps import Gaps
from ci_matrix.watchdog.judge import MARKED, OVERRUN, QUEUE_LIMIT, Ruling
from ci_matrix.watchdog.sources import Sources

_EVENTS = ("schedule", "workflow_dispatch")
_UNFINISHED_RUNS, _FINISHED_RUNS = 4, 3  # of one workflow
_RECORDS_REACH = timedelta(days=2)
_FILES_FETCHED = 60
# What looks well is read only while the sweep has made fewer requests than this.
_QUIET_REQUESTS = 24
_RESERVE, _RESERVE_PER_JOB = 4, 3  # requests kept back for marking


@dataclass
class Watched:
    """One scheduled workflow."""

    workflow: Workflow
    cases: list[Case] = field(default_factory=list)
    examined: list[Run] = field(default_factory=list)  # newest first
    unread: list[Run] = field(default_factory=list)  # they look well, and their jobs were not listed
    schedule: Ruling | None = None  # missed or disabled
    due: datetime | None = None  # since when
    last_scheduled: datetime | None = None

    @property
    def name(self) -> str:
        return self.workflow.name or PurePosixPath(self.workflow.path).stem


class Sweep:
    def __init__(self, archive: Archive, sources: Sources, gaps: Gaps, now: datetime) -> None:
        self._archive, self._github, self._sources = archive, archive.github, sources
        self._gaps, self._now = gaps, now
        self._examiner = Examiner(archive, gaps, now, sources.misfit)
        self._files_left = _FILES_FETCHED

    def read(
        self, workflows: Sequence[Workflow], troubled: Collection[int], prepare: Callable[[Run], object]
    ) -> list[Watched]:
        """`troubled` are the workflows with an open issue. `prepare` reads what marking a run will need."""
        archive = self._archive
        checked_out = {each.id: self._sources.checked_out(each.path) for each in workflows}
        archive.load_runs([number for number, node in checked_out.items() if node and schedules.crons_of(node)])
        with self._gaps.attempt("list the repository's artifacts", optional=True):
            archive.load_records(self._now - _RECORDS_REACH)
        self._github.transport.reserve = _RESERVE
        watched = {each.id: Watched(each) for each in workflows if self._has_scheduled_runs(each)}
        for each in list(watched.values()):
            self._read_runs(each, each.workflow.id in troubled)
        for workflow in workflows:
            with self._gaps.attempt(f"check the schedule of {workflow.name}"):
                known = watched.get(workflow.id) or Watched(workflow)
                if self._check_schedule(known) and not known.examined and not known.unread:
                    watched[workflow.id] = known
                    self._read_runs(known, workflow.id in troubled)
        self._read_what_looks_well(watched.values(), prepare)
        self._github.transport.reserve = 0
        return list(watched.values())

    def _has_scheduled_runs(self, workflow: Workflow) -> bool:
        return any(run.event == "schedule" for run in self._archive.known_runs(workflow.id))

    def _read_runs(self, watched: Watched, is_troubled: bool) -> None:
        if watched.workflow.state != "active" and not is_troubled:
            return
        runs = self._nightly_runs(watched.workflow)
        for run in _recent(runs):
            if is_troubled or self._may_have_gone_wrong(run, runs):
                self._examine(watched, run, green_logs=is_troubled)
            else:
                watched.unread.append(run)

    def _nightly_runs(self, workflow: Workflow) -> list[Run]:
        runs = self._archive.known_runs(workflow.id)
        runs = [
            run for run in runs if run.event in _EVENTS and self._archive.trusts(run) and run.conclusion != "skipped"
        ]
        return sorted(runs, key=lambda run: run.began, reverse=True)

    def _may_have_gone_wrong(self, run: Run, runs: Sequence[Run]) -> bool:
        archive, seconds = self._archive, run.seconds(self._now)
        if archive.knows_records(run) and any(stored.name.verdict in MARKED for stored in archive.records(run)):
            return True
        usual = max((o.seconds(self._now) for o in runs if o.conclusion == "success" and o is not run), default=0)
        if run.finished:  # it can be green around a job that hung under continue-on-error
            return run.conclusion != "success" or 0 < usual < seconds - OVERRUN
        return seconds > max(OVERRUN, min(usual, QUEUE_LIMIT))

    def _examine(self, watched: Watched, run: Run, green_logs: bool) -> None:
        with self._gaps.attempt(f"read run {run.id} of {watched.name}"):
            cases = self._examiner.examine(run, green_logs=green_logs)
            watched.cases += cases
            watched.examined = sorted([*watched.examined, run], key=lambda each: each.began, reverse=True)
            self._github.transport.reserve += _RESERVE_PER_JOB * sum(case.ruling.verdict in MARKED for case in cases)

    def _read_what_looks_well(self, watched: Collection[Watched], prepare: Callable[[Run], object]) -> None:
        transport = self._github.transport
        for each, run in sorted(
            ((w, run) for w in watched for run in w.unread), key=lambda pair: pair[1].began, reverse=True
        ):
            if transport.requests >= _QUIET_REQUESTS or transport.remaining <= transport.reserve + _QUIET_REQUESTS:
                return
            each.unread.remove(run)
            with self._gaps.attempt(f"read run {run.id} of {each.name}"):
                jobs = self._archive.jobs(run)
                self._examine(each, run, green_logs=transport.requests + 2 * len(jobs) < _QUIET_REQUESTS - 6)
                prepare(run)

    def _check_schedule(self, watched: Watched) -> bool:
        """Whether the workflow has a schedule."""
        workflow = watched.workflow
        starts = self._scheduled_starts(watched)
        node = self._sources.checked_out(workflow.path)
        if not node and workflow.state == "active" and schedules.looks_punctual(starts, self._now):
            return True
        if not node:
            self._files_left -= 1
            if self._files_left < 0:
                fix = "run the watchdog in a checkout of the repository"
                self._gaps.add("no-checkout", f"read the schedule of {workflow.name}", "too many files to fetch", fix)
                return bool(starts)
            node = self._sources.workflow(workflow.path)
        if not node and starts:
            fix = "give the token the permission `contents: read`"
            self._gaps.add("unreadable", f"read the schedule of {workflow.name}", "its file was not to be had", fix)
        crons = schedules.crons_of(node) if node else []
        if crons and workflow.state != "active":
            watched.schedule, watched.due = schedules.disabled(workflow.state), workflow.updated_at
        elif crons:
            self._check_ticks(watched, crons)
        return bool(crons)

    def _check_ticks(self, watched: Watched, crons: Sequence[schedules.Cron]) -> None:
        """Each step of doubt costs a request, and is taken only while the schedule still looks missed."""
        workflow, now = watched.workflow, self._now

        def overdue(*more: datetime | None) -> datetime | None:
            known = (*self._scheduled_starts(watched)[:1], workflow.created_at, workflow.updated_at, *more)
            return schedules.missed_tick(crons, max(filter(None, known), default=now), now)

        tick = overdue()
        if not tick:
            return
        is_confirmed = self._archive.confirm_runs_since(workflow.id, max(tick, now - timedelta(days=35)))
        if overdue() and not is_confirmed:
            self._archive.ask_for_runs(workflow.id, "schedule")
        if not overdue():
            return
        changed = None
        with self._gaps.attempt(f"read when {workflow.path} last changed", optional=True):
            changed = self._github.last_changed(workflow.path)
        current = self._sources.workflow(workflow.path)  # the checkout may be of another branch
        crons = schedules.crons_of(current) if current else crons
        if tick := overdue(changed):
            watched.schedule, watched.due = schedules.missed(tick, watched.last_scheduled, now), tick

    def _scheduled_starts(self, watched: Watched) -> list[datetime]:
        starts = [run.created_at for run in self._archive.known_runs(watched.workflow.id) if run.event == "schedule"]
        watched.last_scheduled = starts[0] if starts else None
        return starts


def _recent(runs: Sequence[Run]) -> Iterator[Run]:
    """Those that are going on, and the last that ended. A cancelled one may say nothing, so then the one before."""
    going = [run for run in runs if not run.finished]
    yield from going[:1] + going[1:][-_UNFINISHED_RUNS + 1 :]
    for run in [run for run in runs if run.finished][:_FINISHED_RUNS]:
        yield run
        if run.conclusion != "cancelled":
            return
