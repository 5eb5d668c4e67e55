"""One whole sweep: read, judge, mark."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePosixPath

from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.github.client import GitHub
from ci_matrix.project.model import Project
from ci_matrix.render.files import WATCHDOG_FILE
from ci_matrix.watchdog.archive import Archive
from ci_matrix.watchdog.gaps import Gaps
from ci_matrix.watchdog.marking import Marks
from ci_matrix.watchdog.problems import troubles_of
from ci_matrix.watchdog.sources import Sources
from ci_matrix.watchdog.sweep import Sweep, Watched

_READING_SECONDS = 12 * 60  # the rendered job has 20 minutes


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


@dataclass(frozen=True)
class Outcome:
    entries: list[Entry]  # the worst first
    problems: list[Finding]
    gaps: list[Finding]
    done: list[str]
    is_complete: bool

    @property
    def verdict(self) -> Verdict:
        return worst(each.verdict for group in (self.entries, self.gaps) for each in group)


def watch(
    github: GitHub, project: Project | None, now: datetime, *, own_path: str, cancel: bool, dry_run: bool
) -> Outcome:
    """Raises GitHubError if not even the workflows and their runs can be listed."""
    github.transport.deadline = time.monotonic() + _READING_SECONDS
    archive, gaps = Archive(github), Gaps()
    workflows = [each for each in github.workflows() if each.state != "deleted"]
    others = [
        each
        for each in workflows
        if each.path.startswith(".github/") and each.path != own_path and PurePosixPath(each.path).name != WATCHDOG_FILE
    ]
    marks = Marks(archive, gaps, dry_run)
    sweep = Sweep(archive, Sources(github, project, gaps), gaps, now)
    watched = sweep.read(others, marks.load_issues(), lambda run: marks.statuses(run.head_sha))
    github.transport.deadline += _READING_SECONDS / 3
    marks.mark(watched, {each.id for each in workflows}, cancel)
    entries = sorted(
        (entry for each in watched for entry in _entries(each)), key=lambda e: -list(Verdict).index(e.verdict)
    )
    problems = [finding for each in watched for finding in _findings(each)]
    return Outcome(entries, problems, gaps.findings(), marks.done, not gaps.unanswered)


def _entries(watched: Watched) -> Iterator[Entry]:
    name = watched.name
    if watched.schedule:
        yield Entry(
            name, None, None, name, watched.schedule.verdict, watched.schedule.reason, watched.workflow.html_url
        )
    for case in watched.cases:
        yield Entry(name, case.run.id, case.job.id, case.job.name, case.ruling.verdict, case.ruling.reason, case.url)
    for run in watched.unread:
        verdict, reason = (
            (Verdict.PASSED, "the run passed")
            if run.finished
            else (Verdict.RUNNING, "the run is within its usual time")
        )
        yield Entry(name, run.id, None, name, verdict, f"{reason}; its jobs were not listed", run.html_url)
    for run in watched.examined:
        if run.finished and run.conclusion != "success" and not any(case.run.id == run.id for case in watched.cases):
            verdict = Verdict.CANCELLED if run.conclusion == "cancelled" else Verdict.FAILED
            yield Entry(
                name, run.id, None, name, verdict, f"the run ended as {run.conclusion}, with no job", run.html_url
            )


def _findings(watched: Watched) -> Iterator[Finding]:
    for trouble in troubles_of(watched):
        said = [
            (f"{watched.name} / {case.job.name}", case.ruling, case.job.runner_name or None) for case in trouble.cases
        ]
        for subject, ruling, runner in said or [(watched.name, trouble.ruling, None)]:
            evidence = "; ".join(ruling.lines[:3])[:600] or None
            yield Finding(
                ruling.rule,
                Level.ERROR,
                ruling.verdict,
                f"{subject}: {ruling.reason}",
                ruling.fix,
                evidence,
                watched.workflow.path,
                runner=runner,
            )
