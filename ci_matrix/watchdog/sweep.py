"""One whole sweep: read, judge, act, and tell."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache

from ci_matrix import __version__
from ci_matrix.collect.archive import Archive
from ci_matrix.collect.examine import Case, Examiner
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.guards import Guards
from ci_matrix.collect.runner_activity import RunnerActivity
from ci_matrix.collect.sources import Sources
from ci_matrix.diagnosis.timing import OVERRUN
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import UnreachableError
from ci_matrix.github.model import RegisteredWorkflow, Run
from ci_matrix.github.runners import Runners
from ci_matrix.project.model import Project
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog import issue_plan, schedules, slack, wording
from ci_matrix.watchdog.acting import Actor
from ci_matrix.watchdog.hits import Hit
from ci_matrix.watchdog.issues import Issues
from ci_matrix.watchdog.ledger import Ledger
from ci_matrix.watchdog.reading import RunReader
from ci_matrix.watchdog.recovery import Recovery
from ci_matrix.watchdog.result import SweepResult, result_of
from ci_matrix.watchdog.rows_read import RowsRead
from ci_matrix.watchdog.schedule_check import ScheduleCheck
from ci_matrix.watchdog.statuses import Statuses
from ci_matrix.watchdog.watched import Dropped, Watched
from ci_matrix.watchdog.watchlist import Watchlist
from ci_matrix.watchdog.writer import Writer

_SECONDS_FOR_READING, _SECONDS_IN_ALL = 12 * 60, 18 * 60  # the rendered job has 20 minutes
_MOST_REQUESTS = 450  # two sweeps an hour leave some of the quota to the repository's other workflows
_REQUESTS_FOR_COMPARISONS = 220  # a sweep that has made more compares no job with its last good run
_RECORDS_REACH, _ONE_NIGHT = timedelta(days=2), timedelta(days=1)


class Sweep:
    def __init__(
        self, github: GitHub, project: Project | None, settings: WatchdogKeys | None, now: datetime, *, dry_run: bool
    ) -> None:
        """`project` and `settings` are None where their files cannot be read."""
        self._github, self._project, self._settings, self._now = github, project, settings, now
        self._archive, self._failures = Archive(github), PartialFailures()
        self._writer = Writer(self._failures, dry_run)
        self._issues, self._statuses = Issues(github, self._writer), Statuses(github, self._writer)
        self._rows_read = RowsRead(self._statuses)
        self._knows_every_workflow = False
        self._began = time.monotonic()
        self._runners = Runners(github.name, self._began + _SECONDS_IN_ALL)

    def run(self, *, own_path: str, cancel: bool) -> SweepResult:
        """Raises GitHubError if the repository cannot be read, or neither its workflows nor its scheduled runs can."""
        # Without the settings nobody knows what they exclude, so nothing is cancelled.
        acts = self._settings or WatchdogKeys.model_construct()
        acts = acts.model_copy(update={"cancel": bool(self._settings) and (cancel or acts.cancel)})
        ledger = Ledger(self._statuses, [__version__, acts.cancel, acts.retry, acts.quarantine])
        every = self._read(ledger, own_path, acts.cancel)
        watched = [each for each in every if not each.dropped]
        recovery = Recovery(every, knows_every_workflow=self._knows_every_workflow)
        actor = self._act(watched, recovery, acts)
        self._tell(watched, actor.hits, recovery)
        self._rows_read.save(are_marks_made=not self._writer.has_failed)
        if not self._writer.has_failed and not actor.has_put_off:
            ledger.save()
        result = result_of(watched, actor.hits, self._issues, self._writer, self._now)
        return replace(result, failures=result.failures + schedules.idle_warnings(self._github.repository, self._now))

    def _read(self, ledger: Ledger, own_path: str, may_cancel: bool) -> list[Watched]:
        github, archive, failures, now = self._github, self._archive, self._failures, self._now
        github.transport.pace.allow_until(self._began + _SECONDS_FOR_READING)
        github.transport.allowance = _MOST_REQUESTS
        sources = Sources(github, self._project, failures)
        watchlist = Watchlist(archive, sources, failures, self._settings, own_path)
        workflows = self._workflows(sources)
        self._issues.load()
        every = watchlist.of(workflows, self._issues.hits(only_open=True))
        watched = [each for each in every if not each.dropped]
        self._list_runs(watched, watchlist)
        ledger.look_at(run for each in watched for run in watchlist.nightly_runs(each))
        activity = RunnerActivity(
            archive,
            failures,
            now,
            hosted_workflows={each.workflow.id for each in every if each.dropped is Dropped.HOSTED},
            project=self._project,
            runners=self._runners,
            sources=sources,
        )
        recalled = {hit.execution: hit.recalled for hit in self._issues.hits(only_open=False)}
        guards = Guards(archive, sources, failures)
        examiner = Examiner(
            archive,
            failures,
            now,
            sources.misfit,
            recalled,
            activity,
            guards,
            may_cancel,
            needs_enough_passes=may_cancel,
        )
        reader = RunReader(examiner, watchlist, ledger, self._rows_read, cache(self._has_suspicion))
        reader.read(watched)
        if self._knows_every_workflow:  # only their list says whether a schedule is turned off, and since when
            ScheduleCheck(archive, sources, watchlist, failures, now).check(every)
        reader.read([each for each in watched if not each.runs])
        reader.read_more(watched, lambda run: self._statuses.of_commit(run.head_sha))
        reader.finish()
        github.transport.pace.allow_until(self._began + _SECONDS_IN_ALL)
        return every

    def _workflows(self, sources: Sources) -> list[RegisteredWorkflow]:
        """Lists the repository's workflows, or where that fails, those of its last night's runs."""
        try:
            listed = self._github.workflows()
        except UnreachableError as error:
            # A workflow that has not run lately may have been turned off.
            runs = [run for run in self._github.runs(event="schedule") if run.created_at > self._now - _ONE_NIGHT]
            self._failures.add_unanswered("list the workflows, and so check their schedules", error)
            paths = {run.workflow_id: run.path for run in runs}
            return [RegisteredWorkflow(id=key, name=sources.name_of(path), path=path) for key, path in paths.items()]
        self._knows_every_workflow = True
        return [each for each in listed if each.state != "deleted"]

    def _has_suspicion(self, run: Run) -> bool:
        """Whether a job of the run is suspected. Where no open issue says so, a commit status may."""
        issues = self._issues
        if not issues.is_readable:
            return run.seconds(self._now) > OVERRUN and self._statuses.has_suspicion(run)
        holders = [
            each
            for each in issues.tracked
            if any(hit.run_id == run.id and hit.may_be_withdrawn for hit in each.marker.hits)
        ]
        return any(each.is_open or self._statuses.has_suspicion(run) for each in holders)

    def _list_runs(self, watched: Sequence[Watched], watchlist: Watchlist) -> None:
        archive, included = self._archive, [each for each in watched if each.is_included]
        scheduled = [each.workflow.id for each in watched if each.has_schedule and each.workflow.state == "active"]
        archive.load_runs(scheduled, self._failures, of_every_event=bool(included))
        with self._failures.attempt("list the repository's artifacts", optional=True):
            archive.load_records(self._now - _RECORDS_REACH)
        for each in included:
            if not each.is_only_called and not any(run.finished for run in watchlist.nightly_runs(each)):
                with self._failures.attempt(f"list the runs of {each.name}"):
                    archive.ask_for_runs_on_default_branch(each.workflow.id)

    def _act(self, watched: Sequence[Watched], recovery: Recovery, acts: WatchdogKeys) -> Actor:
        """Cancels, quarantines and retries. The actor's hits are this sweep's, and the stored ones that have news."""
        stored = {hit.execution: hit for hit in self._issues.hits(only_open=False)}
        found = []
        for each in watched:
            cases = {case.job.execution: case for case in each.cases}
            for hit in each.hits():
                case = cases.get(hit.execution) if acts.cancel or acts.quarantine else None
                known = hit.with_history(stored[hit.execution]) if hit.execution in stored else hit
                deeds = self._statuses.deeds(each, case) if case and hit.execution not in stored else {}
                found.append(recovery.updated(known.changed(deeds=deeds | known.deeds)))
        actor = Actor(self._archive, self._writer, self._runners, found, self._now)
        still_open = list(map(recovery.updated, self._issues.hits(only_open=True)))
        for each in watched if acts.cancel else ():
            actor.cancel(each)
        actor.notice_releases(still_open)
        unanswered = self._failures.unanswered
        if acts.quarantine and self._issues.is_unanswered:  # they tell which other runners are faulty, or released
            cause, fix = "the issues could not be read", "the next sweep goes on"
            self._failures.add("not-reached", "quarantine a runner or run a job again, if one calls for it", cause, fix)
            return actor
        if acts.quarantine:
            actor.quarantine(watched, still_open)
        # A faulty runner that is still in service could take the job again.
        if acts.retry and self._failures.unanswered == unanswered and not actor.has_put_off:
            for each in watched:
                actor.retry(each)
        return actor

    def _tell(self, watched: Sequence[Watched], hits: dict[str, Hit], recovery: Recovery) -> None:
        issues, now = self._issues, self._now
        cases = {case.job.execution: case for each in watched for case in each.cases}
        changes = issue_plan.plan(issues.tracked, list(hits.values()), recovery.updated, now)
        issues.apply(changes, lambda hit: self._comparison(cases.get(hit.execution)), now)
        if address := os.environ.get(slack.WEBHOOK, "").strip():
            slack.announce(address, self._github.name, issues, self._writer)
        to_mark = {execution: hit for execution, hit in hits.items() if hit.is_current(now)}
        stored = list(map(recovery.updated, issues.hits(only_open=False)))
        mended = {hit.slot[:2] for hit in stored} - {hit.slot[:2] for hit in stored if hit.is_current(now)}

        def was_marked(case: Case) -> bool:
            return not issues.is_readable or (case.run.workflow_id, short_hash(case.job.name)) in mended

        has_issues = issues.is_readable and not self._writer.has_failed
        self._statuses.keep(watched, to_mark, was_marked, has_issues, {hit.url for hit in stored if hit.suspected})

    def _comparison(self, case: Case | None) -> str:
        transport = self._github.transport
        if case and case.records and transport.remaining > 100 and transport.requests < _REQUESTS_FOR_COMPARISONS:
            with self._failures.attempt(f"compare {case.job.name} with its last good run", optional=True):
                if good := self._archive.last_good(case.run, case.records[0].name.cell):
                    return wording.comparison(*good, self._archive.download(case.records[0]))
        return ""
