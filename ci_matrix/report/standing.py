"""Decides where a cell stands today, and which broken cells share a cause. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from itertools import pairwise

from ci_matrix.collect.nightlies import UnreadRun
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.job_runs import JobRun

_GRACE = timedelta(hours=13)  # GitHub can start a nightly 12 hours late
_WEEK = timedelta(days=7)
_ENOUGH_PAUSES = 10  # among so many, a weekend shows twice, so the longest can be taken for an outage


class Standing(Enum):
    BROKEN = auto()
    STOPPED = auto()
    UNSETTLED = auto()  # its latest run was cancelled, was not read, or is its first and still going
    PASSING = auto()


def standing_of(runs: Sequence[JobRun], unread: Sequence[UnreadRun], now: datetime) -> Standing:
    """`runs` are one cell's, oldest first. `unread` are its workflow's, any of which may have held it."""
    starts = [run.started for run in runs if run.started]
    maybe = sorted([*starts, *(run.started for run in unread)])
    if now - maybe[-1] > _usual_pause(maybe) + _GRACE:
        return Standing.STOPPED
    result = last_result(runs)
    if result and result.went_wrong:  # a later run that was cancelled has mended nothing
        return Standing.BROKEN
    ended = [run for run in runs if run.verdict is not Verdict.RUNNING]
    return Standing.PASSING if ended and ended[-1].passed and maybe[-1] == starts[-1] else Standing.UNSETTLED


def last_result(runs: Sequence[JobRun]) -> JobRun | None:
    return next((run for run in reversed(runs) if run.passed or run.went_wrong), None)


def cause_key(run: JobRun) -> tuple[str, str]:
    """Narrows the diagnosis's key where that names only a rule, which unrelated jobs can meet."""
    diagnosis = run.diagnosis
    if diagnosis.cause or diagnosis.verdict is Verdict.RUNNER_FAULT:
        return diagnosis.key, ""
    return diagnosis.key, diagnosis.reason if diagnosis.verdict is Verdict.MISMATCH else run.workflow


def _usual_pause(starts: Sequence[datetime]) -> timedelta:
    """A cell that ran once may be weekly, and one that rests at weekends has not stopped on Sunday."""
    days = sorted({start.date() for start in starts})
    pauses = sorted(later - earlier for earlier, later in pairwise(days))
    if not pauses:
        return _WEEK
    return pauses[-2] if len(pauses) >= _ENOUGH_PAUSES else pauses[-1]
