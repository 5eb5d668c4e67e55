"""What the page says of each cell's nights, and of all of them together. Pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

from ci_matrix.agent.profile import METRIC_TITLES
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.history.job_runs import JobRun
from ci_matrix.history.plots import Plot, plot, x_of
from ci_matrix.watchdog.changes import headline, version_changes

NIGHTS = 30

_NEAR_LIMIT = 0.7


@dataclass(frozen=True)
class Night:
    day: date
    run: JobRun | None  # the last of that day
    changed: str | None = None  # since the last good one


@dataclass(frozen=True)
class CellView:
    title: str
    nights: list[Night]
    plots: list[Plot]
    changes: list[tuple[float, date, str]]  # of versions: where on the plots, when and what
    suggestions: list[str]

    @property
    def latest(self) -> JobRun:
        return next(night.run for night in reversed(self.nights) if night.run)

    @property
    def bad_nights(self) -> list[Night]:
        return [night for night in reversed(self.nights) if night.run and night.run.verdict is not Verdict.PASSED]


@dataclass(frozen=True)
class Loss:
    verdict: Verdict
    runs: int
    hours: float
    uncounted: int  # runs whose number of devices is unknown, and is taken as one


def last_nights(runs: Sequence[JobRun]) -> tuple[list[date], list[JobRun]]:
    """The days up to that of the latest run, and the runs within them."""
    end = max(run.started.date() for run in runs if run.started)
    days = [end - timedelta(days=back) for back in reversed(range(NIGHTS))]
    return days, [run for run in runs if run.started and run.started.date() >= days[0]]


def cell_views(days: Sequence[date], runs: Sequence[JobRun]) -> list[CellView]:
    """Those that are red now come first. `runs` are oldest first."""
    by_cell: dict[str, list[JobRun]] = {}
    for run in runs:
        by_cell.setdefault(run.cell, []).append(run)
    views = [_cell_view(days, own) for own in by_cell.values()]
    return sorted(views, key=lambda view: (not view.latest.went_wrong, view.title))


def losses(runs: Sequence[JobRun]) -> list[Loss]:
    counts: Counter[Verdict] = Counter()
    uncounted: Counter[Verdict] = Counter()
    hours: dict[Verdict, float] = {}
    for run in runs:
        if run.went_wrong:
            devices = max(run.record.host.devices or 0, 0) if run.record.host else 0
            counts[run.verdict] += 1
            uncounted[run.verdict] += bool(run.seconds and not devices)
            hours[run.verdict] = hours.get(run.verdict, 0) + (run.seconds or 0) / 3600 * (devices or 1)
    return sorted(
        (Loss(verdict, counts[verdict], hours[verdict], uncounted[verdict]) for verdict in counts),
        key=lambda loss: -loss.hours,
    )


def _cell_view(days: Sequence[date], runs: Sequence[JobRun]) -> CellView:
    by_day: dict[date, Night] = {}
    good = None
    for run in runs:
        assert run.started
        changed = headline(good.record, run.record) if good and run.went_wrong else None
        by_day[run.started.date()] = Night(run.started.date(), run, changed)
        good = run if run.passed else good
    nights = [by_day.get(day) or Night(day, None) for day in days]
    shown = [(number, night.day, night.run) for number, night in enumerate(nights) if night.run]
    recorded = [each for each in shown if each[2].record.host or each[2].record.software]
    changes = [
        (x_of(number, NIGHTS), day, "; ".join(map(str, found)))
        for (_, _, before), (number, day, after) in pairwise(recorded)
        if (found := version_changes(before.record, after.record))
    ]
    title = " / ".join(filter(None, (runs[-1].workflow, runs[-1].name)))
    return CellView(title, nights, list(_plots(shown)), changes, list(_suggestions(runs)))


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
    """Against the limits of each step's latest run. A gap past the stall limit was one in which it worked."""
    steps = [step for run in runs for step in run.record.steps]
    gaps: dict[str, float] = {}
    for step in steps:
        if step.verdict is Verdict.PASSED:
            gaps[step.name] = max(gaps.get(step.name, 0), step.longest_gap_seconds or 0)
    for name, step in {step.name: step for step in steps if step.name in gaps and step.seconds is not None}.items():
        gap, stall, busy = gaps[name], step.stall_timeout_seconds, step.busy_timeout_seconds
        key, limit = ("stall-timeout", stall) if stall and gap <= stall else ("busy-timeout", busy)
        if limit and limit > 0 and gap >= _NEAR_LIMIT * limit:
            better = format_duration(math.ceil(2 * gap / 300) * 300 if gap > 150 else math.ceil(2 * gap))
            yield (
                f"The step “{name}” has passed after {format_duration(gap)} without progress, "
                f"near its {key} of {format_duration(limit)}. Consider {key}: {better}."
            )
