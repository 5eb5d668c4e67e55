"""Makes one whole sweep: reads the nightlies, acts on what went wrong, tells of it, and sums it up."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial

from ci_matrix import __version__
from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Finding, Level, Verdict, rank, worst
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.judge import OVERRUN
from ci_matrix.diagnosis.model import MARKED, Cause, JobResult
from ci_matrix.diagnosis.runner_activity import RunnerActivity
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github import budget
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Run
from ci_matrix.github.reader import RunReader
from ci_matrix.github.runners import Runners
from ci_matrix.project.model import Project
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.watchdog import slack, wording
from ci_matrix.watchdog.actions import Actor
from ci_matrix.watchdog.failing_tests.tracker import TestsEvent, TestTracker
from ci_matrix.watchdog.issues import IssueEvent, Issues, plan
from ci_matrix.watchdog.occurrences import Occurrence
from ci_matrix.watchdog.reading import SweepReading
from ci_matrix.watchdog.recovery import Recovery
from ci_matrix.watchdog.statuses import Ledger, Statuses
from ci_matrix.watchdog.watchlist import Dropped, ScheduleCheck, Watched, Watchlist, idle_warnings
from ci_matrix.watchdog.writer import Writer

_SECONDS_FOR_READING, _SECONDS_IN_ALL = 12 * 60, 18 * 60  # the rendered job has 20 minutes
_QUOTA_FOR_COMPARISONS = 100  # requests left this hour, below which no job is compared with its last good run

_OF_CONCLUSION = {"success": Verdict.PASSED, "cancelled": Verdict.CANCELLED}


@dataclass(frozen=True)
class SweepSummary:
    """What a sweep has to show for itself."""

    verdict: Verdict
    results: list[JobResult]  # of jobs, schedules and runs whose jobs were not listed; the worst first
    problems: list[Finding]
    failures: list[Finding]
    done: list[str]
    issues: list[IssueEvent | TestsEvent]
    is_complete: bool


class Sweep:
    """One run of the watchdog."""

    def __init__(
        self,
        github: GitHub,
        project: Project | None,
        settings: WatchdogKeys | None,
        now: datetime,
        *,
        own_path: str,
        cancel: bool,
        dry_run: bool,
    ) -> None:
        """`project` and `settings` are None where their files cannot be read. `own_path` is the watchdog's workflow."""
        self._github, self._now, self._began = github, now, time.monotonic()
        # Without the settings nobody knows what they exclude, so nothing is cancelled.
        self._may_cancel = settings is not None and (cancel or settings.cancel)
        self._may_retry = settings is not None and settings.retry
        self._may_quarantine = settings is not None and settings.quarantine
        self._follows_tests = settings is not None and settings.tests
        self._reader = RunReader(github)
        self._failures = self._reader.failures
        self._files = WorkflowFiles(self._reader, project)
        self._watchlist = Watchlist(self._reader, self._files, settings, own_path)
        self._runners = Runners(github.name, self._began + _SECONDS_IN_ALL)
        self._writer = Writer(self._failures, dry_run)
        self._issues, self._statuses = Issues(github, self._writer), Statuses(github, self._writer)

    def run(self) -> SweepSummary:
        """Sweeps. Raises GitHubError if the repository cannot be read, or neither its workflows nor its runs can."""
        watchlist, writer, pace = self._watchlist, self._writer, self._github.transport.pace
        pace.allow_until(self._began + _SECONDS_FOR_READING)
        ledger, tests = self._read()
        pace.allow_until(self._began + _SECONDS_IN_ALL)
        recovery = Recovery(watchlist.workflows, knows_every_workflow=watchlist.knows_every_workflow)
        actor = Actor(self._reader, writer, self._runners, map(recovery.updated, self._occurrences()), self._now)
        self._act(actor, recovery)
        self._publish(actor.found, recovery)
        if tests:
            tests.run(_webhook())
        ledger.save_rows(are_marks_made=not writer.has_failed)
        if not writer.has_failed and not actor.has_put_off:
            ledger.save_runs()
        return self._summary(actor.found, tests.events if tests else [])

    def _read(self) -> tuple[Ledger, TestTracker | None]:
        """Gives each watched workflow its results. Returns the ledger of what has been read, and the tests' tracker."""
        reader, files, watchlist, now = self._reader, self._files, self._watchlist, self._now
        watchlist.list_workflows(now)
        self._issues.load()
        watchlist.choose(self._issues.still_open)
        watchlist.list_runs(now)
        watched = watchlist.watched
        settings = [__version__, self._may_cancel, self._may_retry, self._may_quarantine]
        ledger = Ledger(self._statuses, settings, (run for each in watched for run in watchlist.nightly_runs(each)))
        hosted = {each.workflow.id for each in watchlist.workflows if each.dropped is Dropped.HOSTED}
        examiner = Examiner(
            reader,
            files,
            now,
            activity=RunnerActivity(reader, files, now, hosted, self._runners),
            recalled={execution: each.result for execution, each in self._issues.stored.items()},
            may_cancel=self._may_cancel,
            needs_enough_passes=self._may_cancel,
            puts_drift_first=True,
        )
        reading = SweepReading(examiner, watchlist, ledger, cache(self._has_suspicion))
        reading.read(watched)
        if watchlist.knows_every_workflow:  # only their list says whether a schedule is turned off, and since when
            ScheduleCheck(reader, files, watchlist, now).check()
        reading.read([each for each in watched if not each.runs])
        tests = TestTracker(examiner, watchlist, self._issues, ledger, self._writer) if self._follows_tests else None
        if tests:
            tests.keep_requests()
        reading.read_more(watched, lambda run: self._statuses.of_commit(run.head_sha))
        reading.finish()
        return ledger, tests

    def _has_suspicion(self, run: Run) -> bool:
        """Says whether a job of the run is suspected. Where no open issue says so, a commit status may."""
        if not self._issues.is_readable:
            return run.seconds(self._now) > OVERRUN and self._statuses.has_suspicion(run)
        holders = [
            tracked
            for tracked in self._issues.tracked
            if any(each.run_id == run.id and each.may_be_withdrawn for each in tracked.marker.occurrences)
        ]
        return any(tracked.is_open or self._statuses.has_suspicion(run) for tracked in holders)

    def _occurrences(self) -> list[Occurrence]:
        """Returns what this sweep has found wrong, with what earlier sweeps did about it."""
        stored, found = self._issues.stored, []
        for watched in self._watchlist.watched:
            schedule = [watched.schedule] if watched.schedule and watched.schedule.execution else []
            for result in (*schedule, *(result for result in watched.results if result.verdict in MARKED)):
                occurrence = Occurrence.of(result)
                if result.execution in stored:
                    occurrence = occurrence.with_history(stored[result.execution])
                elif result.job_id and (self._may_cancel or self._may_quarantine):
                    occurrence = occurrence.changed(actions=self._statuses.actions(result))
                found.append(occurrence)
        return found

    def _act(self, actor: Actor, recovery: Recovery) -> None:
        """Cancels, quarantines and retries, as far as the settings allow."""
        watched = self._watchlist.watched
        still_open = list(map(recovery.updated, self._issues.still_open))
        if self._may_cancel:
            for each in watched:
                actor.cancel(each)
        actor.notice_releases(still_open)
        unanswered = self._failures.unanswered
        if self._may_quarantine and self._issues.is_unanswered:  # they tell which runners are faulty, or released
            cause, fix = "the issues could not be read", "the next sweep goes on"
            self._failures.add("not-reached", "quarantine a runner or run a job again, if one calls for it", cause, fix)
            return
        if self._may_quarantine:
            actor.quarantine(watched, still_open)
        # A faulty runner that is still in service could take the job again.
        if self._may_retry and self._failures.unanswered == unanswered and not actor.has_put_off:
            for each in watched:
                actor.retry(each)

    def _publish(self, found: dict[str, Occurrence], recovery: Recovery) -> None:
        """Writes the issues, the message to Slack and the commit statuses."""
        issues, watched, now = self._issues, self._watchlist.watched, self._now
        results = {result.execution: result for each in watched for result in each.results}
        changes = plan(issues.tracked, list(found.values()), recovery.updated, now)
        issues.apply(changes, partial(self._comparison, results), now)
        if address := _webhook():
            slack.announce(address, self._github.name, issues, self._writer)
        to_mark = {execution: each for execution, each in found.items() if each.is_current(now)}
        stored = list(map(recovery.updated, issues.stored.values()))
        mended = {(each.workflow, each.job_key) for each in stored}
        mended -= {(each.workflow, each.job_key) for each in stored if each.is_current(now)}

        def was_marked(result: JobResult) -> bool:
            return not issues.is_readable or (result.workflow_id, short_hash(result.name)) in mended

        has_issues = issues.is_readable and not self._writer.has_failed
        self._statuses.keep(watched, to_mark, was_marked, has_issues, {each.url for each in stored if each.suspected})

    def _comparison(self, results: dict[str, JobResult], occurrence: Occurrence) -> str:
        """Returns an issue's section on what changed since the job's last good run, if requests can be spared."""
        reader, result = self._reader, results.get(occurrence.execution)
        can_spare = reader.budget.remaining > _QUOTA_FOR_COMPARISONS and reader.budget.spent < budget.BAD_NIGHT
        if result and result.stored_records and can_spare:
            run = next(run for run in reader.known_runs(result.workflow_id) if run.id == result.run_id)
            with self._failures.attempt(f"compare {result.name} with its last good run", optional=True):
                if good := reader.last_good(run, result.stored_records[0].name.cell):
                    return wording.comparison(*good, reader.download(result.stored_records[0]))
        return ""

    def _summary(self, found: Mapping[str, Occurrence], of_tests: list[TestsEvent]) -> SweepSummary:
        """Returns the summary. `found` are this sweep's occurrences; those of settled runs come from their issues."""
        failures, now = self._failures, self._now
        current: list[JobResult] = []
        past: list[JobResult] = []
        problems = []
        for watched in self._watchlist.watched:
            settled = {run.id for run in watched.settled if run not in watched.listed}
            green = {run.id for run in watched.settled if run.conclusion == "success"}
            known = [each for each in self._issues.stored.values() if each.run_id in settled]
            # An issue that a person has closed is not told that its suspicion was withdrawn.
            known = [each for each in known if not (each.may_be_withdrawn and each.run_id in green)]
            known += [
                each for each in found.values() if each.workflow == watched.workflow.id and each.run_id not in settled
            ]
            shown = [each for each in _latest(known) if not each.outcome or each.was_run_again]
            for each in shown:
                (current if each.is_current(now) else past).append(_marked(watched, each, now))
            problems += [_finding(watched, each) for each in shown if not each.is_long_ago(now)]
            current += _unmarked(watched, found, {each.run_id for each in shown})
            if watched.is_included and not watched.runs and not watched.is_only_called:
                fix = "start it there, or take it out of `watchdog.include`"
                failures.add("no-runs", f"watch {watched.name}", "it has no run on the default branch", fix)
        current.sort(key=lambda result: -rank(result.verdict))
        notes = failures.findings()
        verdict = worst([*(result.verdict for result in current), *(note.verdict for note in notes)])
        notes += idle_warnings(self._github.repository, now)
        events: list[IssueEvent | TestsEvent] = [*self._issues.events, *of_tests]
        return SweepSummary(
            verdict, current + past, problems, notes, self._writer.done, events, not failures.unanswered
        )


def _webhook() -> str:
    return os.environ.get(slack.WEBHOOK, "").strip()


# The summary's rows


def _latest(occurrences: Iterable[Occurrence]) -> list[Occurrence]:
    """Keeps each job's latest night, and every job that still holds a runner or a place in the queue."""
    occurrences = list(occurrences)
    latest = {each.slot: each.at for each in sorted(occurrences, key=lambda each: each.at)}
    return [each for each in occurrences if each.at == latest[each.slot] or not each.ended]


def _marked(watched: Watched, occurrence: Occurrence, now: datetime) -> JobResult:
    reason = f"before it was run again, {occurrence.reason}" if occurrence.was_run_again else occurrence.reason
    if occurrence.is_long_ago(now):
        reason += "; that is long ago, so no issue is opened"
    verdict = occurrence.verdict
    if occurrence.ending:  # a drift has its issue, and hides no failure
        verdict, reason = occurrence.ending[0], f"{occurrence.ending[1]}; also, the host has drifted: {reason}"
    names = {"job": occurrence.job or watched.name, "workflow_name": watched.name}
    return occurrence.changed(verdict=verdict, reason=reason, **names).result


def _finding(watched: Watched, occurrence: Occurrence) -> Finding:
    subject = f"{watched.name} / {occurrence.job}" if occurrence.job else watched.name
    evidence = "; ".join(occurrence.lines[:3])[:600] or None
    finding = occurrence.cause.finding(
        subject, evidence=evidence, file=watched.workflow.path, runner=occurrence.runner or None
    )
    return replace(finding, level=Level.WARNING if occurrence.outcome else Level.ERROR)


def _unmarked(watched: Watched, found: Mapping[str, Occurrence], marked_runs: set[int | None]) -> Iterator[JobResult]:
    if watched.schedule and watched.schedule.execution not in found:
        yield replace(watched.schedule, name=watched.name)
    yield from (result for result in _latest_results(watched) if result.execution not in found)
    last = next((run for run in watched.runs if run.finished), None)
    judged = marked_runs | {result.run_id for result in watched.results}
    for run in watched.runs:
        if (run is last or not run.finished) and run.id not in judged and (reason := _why_no_job(watched, run)):
            verdict = _OF_CONCLUSION.get(run.conclusion or "", Verdict.FAILED) if run.finished else Verdict.RUNNING
            result = JobResult.of_run(run, watched.name, Cause(verdict, verdict.value, reason))
            yield replace(result, workflow=watched.name)


def _latest_results(watched: Watched) -> list[JobResult]:
    """Keeps the jobs of runs that are going on, and the last time that each job ran in a run that has ended."""
    going = {run.id for run in watched.listed if not run.finished}
    results = [result for result in watched.results if not result.was_run_again]
    if settled := [run.began for run in watched.settled if run.finished and run not in watched.listed]:
        # A job that was only listed says less than the later night that an earlier sweep has read.
        results = [each for each in results if each.is_complete or not each.ended or each.attempt_began > max(settled)]
    oldest_first = sorted(results, key=lambda result: result.attempt_began)
    last_run = {result.name: result.run_id for result in oldest_first if result.run_id not in going}
    return [result for result in results if result.run_id in going or last_run[result.name] == result.run_id]


def _why_no_job(watched: Watched, run: Run) -> str | None:
    state = f"the run ended as {run.conclusion}" if run.finished else "the run is going on"
    if run in watched.listed:
        return f"{state}, with no job"
    if run in watched.settled:
        return f"{state}; an earlier sweep has read its jobs"
    if run in watched.looking_well:
        return f"{'the run passed' if run.finished else 'the run is within its usual time'}; its jobs were not listed"
    return None
