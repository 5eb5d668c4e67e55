"""What the page says of each cell's nights. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

from ci_matrix.collect.nightlies import NIGHTS, Nightlies, UnreadRun, nights_until
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.changes import headline, version_changes
from ci_matrix.diagnosis.job_runs import JobRun
from ci_matrix.records.record import METRIC_TITLES
from ci_matrix.report.plots import Plot, plot, x_of
from ci_matrix.report.standing import Standing, last_result, standing_of

_NEAR_LIMIT = 0.7


@dataclass(frozen=True)
class Night:
    day: date
    run: JobRun | None = None  # the last of that day
    changed: str | None = None  # since the last good one
    unread: UnreadRun | None = None  # it may have held the cell


@dataclass(frozen=True)
class CellView:
    title: str
    standing: Standing
    latest: Night
    result: Night | None  # the latest in which it passed or went wrong
    last_passed: date | None
    nights: list[Night]
    plots: list[Plot]
    changes: list[tuple[float, date, str]]  # of versions: where on the plots, when and what
    doubts: list[str]  # about its latest result
    suggestions: list[str]  # of longer limits

    @property
    def bad_nights(self) -> list[Night]:
        return [night for night in reversed(self.nights) if night.run and night.run.verdict is not Verdict.PASSED]


def cell_views(nightlies: Nightlies, runs: Sequence[JobRun]) -> list[CellView]:
    """`runs` are the jobs within the nights that are shown, oldest first."""
    by_cell: dict[str, list[JobRun]] = defaultdict(list)
    unread: dict[str, list[UnreadRun]] = defaultdict(list)
    for run in runs:
        by_cell[run.cell].append(run)
    for each in sorted(nightlies.unread, key=lambda each: each.started):
        unread[each.workflow].append(each)
    views = (_cell_view(own, unread[own[-1].workflow], nightlies) for own in by_cell.values())
    return sorted(views, key=lambda view: view.title)


def _cell_view(runs: Sequence[JobRun], unread: Sequence[UnreadRun], nightlies: Nightlies) -> CellView:
    own = dict(zip(runs, _nights_of(runs), strict=True))
    by_day = {each.started.date(): Night(each.started.date(), unread=each) for each in unread}
    by_day |= {night.day: night for night in own.values()}
    nights = [by_day.get(day) or Night(day) for day in nights_until(nightlies.until)]
    shown = [(number, night.day, night.run) for number, night in enumerate(nights) if night.run]
    recorded = [each for each in shown if each[2].record.host or each[2].record.software]
    result = last_result(runs)
    return CellView(
        title=" / ".join(filter(None, (runs[-1].workflow, runs[-1].name))),
        standing=standing_of(runs, unread, nightlies.until),
        latest=own[runs[-1]],
        result=own[result] if result else None,
        last_passed=max((night.day for run, night in own.items() if run.passed), default=None),
        nights=nights,
        plots=list(_plots(shown)),
        changes=[
            (x_of(number, NIGHTS), day, "; ".join(map(str, found)))
            for (_, _, before), (number, day, after) in pairwise(recorded)
            if (found := version_changes(before.record, after.record))
        ],
        doubts=list(_doubts_about(result)) if result else [],
        suggestions=list(_suggestions(runs)),
    )


def _nights_of(runs: Sequence[JobRun]) -> Iterator[Night]:
    good = None
    for run in runs:
        assert run.started
        yield Night(run.started.date(), run, headline(good.record, run.record) if good and run.went_wrong else None)
        good = run if run.passed else good


def _doubts_about(run: JobRun) -> Iterator[str]:
    """Names what a green job must not hide."""
    if loss := run.record.non_finite_metrics.get("loss"):
        yield f"The loss ended as {loss}."
    if run.passed and run.verdict is Verdict.DRIFT:
        yield f"The host has drifted: {run.diagnosis.reason}."


def _plots(shown: Sequence[tuple[int, date, JobRun]]) -> Iterator[Plot]:
    if durations := [
        (number, run.seconds, str(day), run.passed) for number, day, run in shown if run.seconds is not None
    ]:
        yield plot("Duration", durations, NIGHTS, format_duration, from_zero=True)
    for name, title in METRIC_TITLES.items():
        values = [
            (number, run.record.metrics[name], str(day), run.passed)
            for number, day, run in shown
            if name in run.record.metrics
        ]
        if values and name != "step":
            yield plot(
                title, values, NIGHTS, lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
            )


def _suggestions(runs: Sequence[JobRun]) -> Iterator[str]:
    """Compares with the limits of each step's latest run. A gap past the stall limit was one in which it worked."""
    steps = [step for run in runs for step in run.record.steps]
    longest: dict[str, float] = {}
    for step in steps:
        if step.verdict is Verdict.PASSED:
            longest[step.name] = max(longest.get(step.name, 0), step.longest_gap_seconds or 0)
    for name, step in {step.name: step for step in steps if step.name in longest and step.seconds is not None}.items():
        gap, stall, busy = longest[name], step.stall_timeout_seconds, step.busy_timeout_seconds
        key, limit = ("stall-timeout", stall) if stall and gap <= stall else ("busy-timeout", busy)
        if limit and limit > 0 and gap >= _NEAR_LIMIT * limit:
            better = format_duration(math.ceil(2 * gap / 300) * 300 if gap > 150 else math.ceil(2 * gap))
            yield (
                f"The step “{name}” has passed after {format_duration(gap)} without progress, "
                f"near its {key} of {format_duration(limit)}. Consider {key}: {better}."
            )
