"""Sums a sweep up: the table of jobs, the findings, and what it did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ci_matrix.core.findings import Finding, Level, Verdict, rank, worst
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.github.model import Run
from ci_matrix.watchdog.issues import IssueEvent, Issues
from ci_matrix.watchdog.occurrences import Occurrence
from ci_matrix.watchdog.watchlist import Watched
from ci_matrix.watchdog.writer import Writer

_OF_CONCLUSION = {"success": Verdict.PASSED, "cancelled": Verdict.CANCELLED}


@dataclass(frozen=True)
class SweepSummary:
    """What a sweep has to show for itself."""

    verdict: Verdict
    results: list[JobResult]  # of jobs, schedules and runs whose jobs were not listed; the worst first
    problems: list[Finding]
    failures: list[Finding]
    done: list[str]
    issues: list[IssueEvent]
    is_complete: bool


def summarise(
    every: Sequence[Watched], found: Mapping[str, Occurrence], issues: Issues, writer: Writer, now: datetime
) -> SweepSummary:
    """Returns the summary. `found` are this sweep's occurrences; those of settled runs come from their issues."""
    failures, stored = writer.failures, {each.execution: each for each in issues.occurrences(only_open=False)}
    current: list[JobResult] = []
    past: list[JobResult] = []
    problems = []
    for watched in every:
        settled = {run.id for run in watched.settled if run not in watched.listed}
        green = {run.id for run in watched.settled if run.conclusion == "success"}
        known = [each for each in stored.values() if each.run_id in settled]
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
            cause, fix = "it has no run on the default branch", "start it there, or take it out of `watchdog.include`"
            failures.add("no-runs", f"watch {watched.name}", cause, fix)
    current.sort(key=lambda result: -rank(result.verdict))
    notes = failures.findings()
    verdict = worst([*(result.verdict for result in current), *(note.verdict for note in notes)])
    return SweepSummary(verdict, current + past, problems, notes, writer.done, issues.events, not failures.unanswered)


def _latest(occurrences: Iterable[Occurrence]) -> list[Occurrence]:
    """Keeps each job's latest night, and every job that still holds a runner or a place in the queue."""
    occurrences = list(occurrences)
    latest = {each.slot: each.at for each in sorted(occurrences, key=lambda each: each.at)}
    return [each for each in occurrences if each.at == latest[each.slot] or not each.ended]


def _marked(watched: Watched, occurrence: Occurrence, now: datetime) -> JobResult:
    reason = f"before it was run again, {occurrence.reason}" if occurrence.was_run_again else occurrence.reason
    if occurrence.is_long_ago(now):
        reason += "; that is long ago, so no issue is opened"
    return occurrence.changed(job=occurrence.job or watched.name, workflow_name=watched.name, reason=reason).result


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
