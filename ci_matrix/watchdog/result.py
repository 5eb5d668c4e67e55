"""What a sweep has to show for itself: the table of jobs, the findings, and what it did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from ci_matrix.collect.examine import Case
from ci_matrix.core.findings import Finding, Level, Verdict, rank, worst
from ci_matrix.github.model import Run
from ci_matrix.watchdog.hits import Hit
from ci_matrix.watchdog.issues import IssueEvent, Issues
from ci_matrix.watchdog.watched import Watched, attempt_began
from ci_matrix.watchdog.writer import Writer

_OF_CONCLUSION = {"success": Verdict.PASSED, "cancelled": Verdict.CANCELLED}


@dataclass(frozen=True)
class Entry:
    """A job, a schedule, or a run whose jobs were not listed."""

    workflow: str
    run_id: int | None
    job_id: int | None
    name: str
    verdict: Verdict
    reason: str
    url: str
    suspected: bool = False


@dataclass(frozen=True)
class SweepResult:
    verdict: Verdict
    entries: list[Entry]  # the worst first
    problems: list[Finding]
    failures: list[Finding]
    done: list[str]
    issues: list[IssueEvent]
    is_complete: bool


def result_of(
    every: Sequence[Watched], hits: Mapping[str, Hit], issues: Issues, writer: Writer, now: datetime
) -> SweepResult:
    """`hits` are this sweep's. Those of the runs that were not read again come from their issues."""
    failures, stored = writer.failures, {hit.execution: hit for hit in issues.hits(only_open=False)}
    current: list[Entry] = []
    past: list[Entry] = []
    problems = []
    for watched in every:
        settled = {run.id for run in watched.settled if run not in watched.listed}
        green = {run.id for run in watched.settled if run.conclusion == "success"}
        known = [hit for hit in stored.values() if hit.run_id in settled]
        # An issue that a person has closed is not told that its suspicion was withdrawn.
        known = [hit for hit in known if not (hit.may_be_withdrawn and hit.run_id in green)]
        known += [hit for hit in hits.values() if hit.workflow == watched.workflow.id and hit.run_id not in settled]
        shown = [hit for hit in _latest(known) if not hit.outcome or hit.was_run_again]
        for hit in shown:
            (current if hit.is_current(now) else past).append(_entry(watched, hit, now))
        problems += [_finding(watched, hit) for hit in shown if not hit.is_long_ago(now)]
        current += _unmarked(watched, hits, {hit.run_id for hit in shown})
        if watched.is_included and not watched.runs and not watched.is_only_called:
            cause, fix = "it has no run on the default branch", "start it there, or take it out of `watchdog.include`"
            failures.add("no-runs", f"watch {watched.name}", cause, fix)
    current.sort(key=lambda entry: -rank(entry.verdict))
    notes = failures.findings()
    verdict = worst([*(entry.verdict for entry in current), *(note.verdict for note in notes)])
    return SweepResult(verdict, current + past, problems, notes, writer.done, issues.events, not failures.unanswered)


def _latest(hits: Iterable[Hit]) -> list[Hit]:
    """Keeps each job's latest night, and every job that still holds a runner or a place in the queue."""
    hits = list(hits)
    latest = {hit.slot: hit.at for hit in sorted(hits, key=lambda hit: hit.at)}
    return [hit for hit in hits if hit.at == latest[hit.slot] or not hit.ended]


def _entry(watched: Watched, hit: Hit, now: datetime) -> Entry:
    reason = f"before it was run again, {hit.reason}" if hit.was_run_again else hit.reason
    reason += "; that is long ago, so no issue is opened" if hit.is_long_ago(now) else ""
    name = hit.job or watched.name
    return Entry(watched.name, hit.run_id, hit.job_id, name, hit.verdict, reason, hit.url, hit.suspected)


def _finding(watched: Watched, hit: Hit) -> Finding:
    subject = " / ".join(filter(None, (watched.name, hit.job)))
    return Finding(
        hit.rule,
        Level.WARNING if hit.outcome else Level.ERROR,
        hit.verdict,
        f"{subject}: {hit.reason}",
        hit.fix,
        "; ".join(hit.lines[:3])[:600] or None,
        watched.workflow.path,
        runner=hit.runner or None,
    )


def _unmarked(watched: Watched, hits: Mapping[str, Hit], marked_runs: set[int | None]) -> Iterator[Entry]:
    name, workflow = watched.name, watched.workflow
    if watched.schedule and not any(hit.workflow == workflow.id and not hit.run_id for hit in hits.values()):
        yield Entry(name, None, None, name, watched.schedule.verdict, watched.schedule.reason, workflow.html_url)
    for case in _latest_cases(watched):
        if case.job.execution not in hits:
            diagnosis = case.diagnosis
            yield Entry(name, case.run.id, case.job.id, case.job.name, diagnosis.verdict, diagnosis.reason, case.url)
    last = next((run for run in watched.runs if run.finished), None)
    judged = marked_runs | {case.run.id for case in watched.cases}
    for run in watched.runs:
        if (run is last or not run.finished) and run.id not in judged and (reason := _why_no_job(watched, run)):
            verdict = _OF_CONCLUSION.get(run.conclusion or "", Verdict.FAILED) if run.finished else Verdict.RUNNING
            yield Entry(name, run.id, None, name, verdict, reason, run.html_url)


def _latest_cases(watched: Watched) -> list[Case]:
    """Keeps the jobs of runs that are going on, and the last time that each job ran in a run that has ended."""
    cases = [case for case in watched.cases if not watched.was_run_again(case)]
    latest = {case.job.name: case.run for case in sorted(cases, key=attempt_began) if case.run.finished}
    return [case for case in cases if not case.run.finished or latest[case.job.name] == case.run]


def _why_no_job(watched: Watched, run: Run) -> str | None:
    state = f"the run ended as {run.conclusion}" if run.finished else "the run is going on"
    if run in watched.listed:
        return f"{state}, with no job"
    if run in watched.settled:
        return f"{state}; an earlier sweep has read its jobs"
    if run in watched.unread:
        return f"{'the run passed' if run.finished else 'the run is within its usual time'}; its jobs were not listed"
    return None
