"""What is known of a repository's last nights, and what is not. The fleet page is made from this."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.job_runs import JobRun
from ci_matrix.workflows.runners import name_some

NIGHTS = 30


@dataclass(frozen=True)
class UnreadRun:
    """A run whose jobs were not listed, so that only its own conclusion is known."""

    workflow: str
    started: datetime
    passed: bool
    url: str | None


@dataclass(frozen=True)
class Nightlies:
    title: str
    jobs: Sequence[JobRun]
    until: datetime  # when GitHub was read, or when the latest saved record's job started
    failures: Sequence[Finding] = ()
    unread: Sequence[UnreadRun] = ()
    frequent: Sequence[str] = ()  # the workflows of which only each day's last few runs were taken


def nights_until(end: datetime) -> list[date]:
    return [end.date() - timedelta(days=back) for back in reversed(range(NIGHTS))]


def not_reached(
    unread: Sequence[UnreadRun],
    read_workflows: Collection[str],
    unexplained: Sequence[datetime],
    unrecorded: Sequence[datetime],
    is_out_of_quota: bool,
) -> list[Finding]:
    """Sums up what was left out. Jobs are given by the starts of their runs."""
    green = sum(run.passed for run in unread)
    absent = sorted({run.workflow for run in unread if run.workflow not in read_workflows})
    parts = [f"any job of {name_some(absent, 10)}"] if absent else []
    parts += [
        f"{what.format(len(starts), 's' * (len(starts) > 1))}, from {min(starts):%Y-%m-%d} to {max(starts):%Y-%m-%d}"
        for what, starts in (
            (f"the jobs of {{:,}} run{{}}, of which {green:,} passed", [run.started for run in unread]),
            ("why {:,} job{} did not pass", unexplained),
            ("the versions and metrics of {:,} job{}", unrecorded),
        )
        if starts
    ]
    rule, fix = (
        ("rate-limit", "the hour's requests ran out, so use a token with a larger quota, or give --records")
        if is_out_of_quota
        else ("not-reached", "run `ci-matrix explain JOB` for one job's cause")
    )
    return [Finding(rule, Level.WARNING, Verdict.UNKNOWN, f"not reached: {'; '.join(parts)}", fix)] if parts else []
