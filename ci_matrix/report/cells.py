"""Works out what the page says of each cell: where it stands today, its nights and its plots. Pure."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from ci_matrix.agent.record import METRIC_TITLES
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.differences import headline, version_changes
from ci_matrix.diagnosis.metric_shifts import not_finite
from ci_matrix.diagnosis.model import NO_TEST_RAN, JobResult
from ci_matrix.diagnosis.test_history.comparing import (
    TestHistory,
    alike,
    compare_tests,
    too_few_tests,
    with_tests_in_order,
)
from ci_matrix.diagnosis.test_history.states import State
from ci_matrix.diagnosis.test_history.suspects import CommitReader
from ci_matrix.github.model import LATEST_START, Run
from ci_matrix.report.nights import NIGHTS, Nightlies, nights_until

# A plot's size and its axes, which the templates use too.
WIDTH, HEIGHT = 360, 130
LEFT, RIGHT, TOP, BOTTOM = 52, 352, 18, 110

_NEAR_LIMIT = 0.7
_GROUPS_SHOWN, _TESTS_SHOWN = 10, 20  # of a cell's alike tests, and of each such group
_OWN_METRICS_PLOTTED = 20
_WEEK = timedelta(days=7)
_ENOUGH_PAUSES = 10  # among so many, a weekend shows twice, so the longest can be taken for an outage


class Standing(Enum):
    """The section of the page that a cell is in."""

    BROKEN = auto()
    STOPPED = auto()
    UNSETTLED = auto()  # its latest run was cancelled, was not read, or is its first and still going
    WARNED = auto()  # it passes, with a doubt or a suggestion
    PASSING = auto()


@dataclass(frozen=True)
class Night:
    """One day of one cell."""

    day: date
    result: JobResult | None = None  # the last of that day
    changed: str | None = None  # since the last good one
    unread: Run | None = None  # it may have held the cell


class Point(NamedTuple):
    x: float
    y: float
    label: str
    is_good: bool


class Plot(NamedTuple):
    title: str
    points: list[Point]
    low: str
    high: str


class AlikeTests(NamedTuple):
    """Tests of one cell of which all the same is to be said."""

    first: TestHistory
    ids: list[str]  # those that are shown
    total: int


@dataclass(frozen=True)
class CellView:
    """All that the page shows of one job, or one row of a matrix."""

    title: str
    standing: Standing
    latest: Night
    deciding: Night | None  # the latest in which it passed or went wrong
    last_passed: date | None
    nights: list[Night]
    plots: list[Plot]
    changes: list[tuple[float, date, str]]  # of versions: where on the plots, when and what
    doubts: list[str]  # about its deciding night
    suggestions: list[str]  # of longer limits
    tests: list[AlikeTests]  # on its deciding night, the most pressing first
    states: Counter[State]  # of all its tests of interest

    @property
    def bad_nights(self) -> list[Night]:
        return [night for night in reversed(self.nights) if night.result and night.result.verdict is not Verdict.PASSED]


def cell_views(nightlies: Nightlies, results: Sequence[JobResult], read_commits: CommitReader) -> list[CellView]:
    """Returns a view of each cell, by title. `results` are those of the nights that are shown, oldest first."""
    by_cell: dict[str, list[JobResult]] = defaultdict(list)
    unread: dict[str, list[Run]] = defaultdict(list)
    for result in results:
        by_cell[result.cell].append(result)
    for run in sorted(nightlies.unread, key=lambda run: run.began):
        unread[run.workflow].append(run)
    judged = [(_deciding(own) or own[-1], own) for own in by_cell.values()]
    tests = compare_tests({result: own[: own.index(result)] for result, own in judged}, results, read_commits)
    views = (
        _cell_view(own, own_tests, unread[own[-1].workflow], nightlies.until)
        for (_, own), own_tests in zip(judged, tests, strict=True)
    )
    return sorted(views, key=lambda view: view.title)


def _cell_view(
    results: Sequence[JobResult], tests: Sequence[TestHistory], unread: Sequence[Run], until: datetime
) -> CellView:
    judged = _deciding(results)
    results = [
        replace(each, cause=with_tests_in_order(each.cause, tests)) if each is judged else each for each in results
    ]
    own = dict(zip(results, _nights_of(results), strict=True))
    by_day = {run.began.date(): Night(run.began.date(), unread=run) for run in unread}
    by_day |= {night.day: night for night in own.values()}
    nights = [by_day.get(day) or Night(day) for day in nights_until(until)]
    last, deciding = results[-1], _deciding(results)
    doubts, suggestions = list(_doubts_about(deciding, results, tests)) if deciding else [], list(_suggestions(results))
    standing = standing_of(results, unread, until)
    if standing is Standing.PASSING and (doubts or suggestions):
        standing = Standing.WARNED
    return CellView(
        title=f"{last.workflow} / {last.name}" if last.workflow else last.name,
        standing=standing,
        latest=own[last],
        deciding=own[deciding] if deciding else None,
        last_passed=max((night.day for result, night in own.items() if result.passed), default=None),
        nights=nights,
        plots=_plots(nights),
        changes=list(_version_changes(nights)),
        doubts=doubts,
        suggestions=suggestions,
        tests=[
            AlikeTests(each[0], [test.id for test in each[:_TESTS_SHOWN]], len(each))
            for each in alike(tests)[:_GROUPS_SHOWN]
        ],
        states=Counter(test.state for test in tests),
    )


def standing_of(results: Sequence[JobResult], unread: Sequence[Run], now: datetime) -> Standing:
    """Returns where a cell stands by its results, oldest first. Any of its workflow's `unread` may have held it."""
    starts = [result.started for result in results if result.started]
    maybe = sorted([*starts, *(run.began for run in unread)])
    if now - maybe[-1] > _usual_pause(maybe) + LATEST_START:
        return Standing.STOPPED
    deciding = _deciding(results)
    if deciding and deciding.went_wrong:  # a later run that was cancelled has mended nothing
        return Standing.BROKEN
    ended = [result for result in results if result.verdict is not Verdict.RUNNING]
    return Standing.PASSING if ended and _is_green(ended[-1]) and maybe[-1] == starts[-1] else Standing.UNSETTLED


def _deciding(results: Sequence[JobResult]) -> JobResult | None:
    return next((result for result in reversed(results) if _is_green(result) or result.went_wrong), None)


def _is_green(result: JobResult) -> bool:
    return result.passed or result.cause.rule == NO_TEST_RAN


def _usual_pause(starts: Sequence[datetime]) -> timedelta:
    """Returns a cell's usual pause between runs. One that ran once may be weekly, and one may rest at weekends."""
    days = sorted({start.date() for start in starts})
    pauses = sorted(later - earlier for earlier, later in pairwise(days))
    if not pauses:
        return _WEEK
    return pauses[-2] if len(pauses) >= _ENOUGH_PAUSES else pauses[-1]


def _nights_of(results: Sequence[JobResult]) -> Iterator[Night]:
    good = None
    for result in results:
        assert result.started
        changed = headline(good.record, result.record) if good and result.went_wrong else None
        yield Night(result.started.date(), result, changed)
        if result.passed:
            good = result


def _version_changes(nights: Sequence[Night]) -> Iterator[tuple[float, date, str]]:
    before = None
    for number, night in enumerate(nights):
        record = night.result and night.result.record
        if record and (record.host or record.software):
            if before and (found := version_changes(before, record)):
                yield _x_of(number), night.day, "; ".join(map(str, found))
            before = record


def _doubts_about(result: JobResult, results: Sequence[JobResult], tests: Sequence[TestHistory]) -> Iterator[str]:
    """Names what a result must not hide. `results` are all of its cell's, and `tests` its own."""
    for name, value in not_finite(result.record).items():
        yield f"The {name} ended as {value}."
    if drift := result.cause if result.passed and result.verdict is Verdict.DRIFT else result.cause.drift:
        yield f"The host has drifted: {drift.reason}."
    passes = [each for each in results[: results.index(result)] if each.passed]
    if few := result.cause.reason if result.cause.rule == NO_TEST_RAN else too_few_tests(result, passes):
        yield f"{few[0].upper()}{few[1:]}."
    if result.passed and any(test.has_failed for test in tests):
        yield "The job passed, though tests of it failed."


def _suggestions(results: Sequence[JobResult]) -> Iterator[str]:
    """Suggests a longer limit for each step whose longest healthy gap is near the limit of its latest run."""
    steps = [step for result in results for step in result.record.steps]
    longest: dict[str, float] = {}
    for step in steps:
        if step.verdict is Verdict.PASSED:
            longest[step.name] = max(longest.get(step.name, 0), step.longest_gap_seconds or 0)
    for name, step in {step.name: step for step in steps if step.name in longest and step.seconds is not None}.items():
        gap, stall, busy = longest[name], step.stall_timeout_seconds, step.busy_timeout_seconds
        # A gap past the stall limit was one in which it worked.
        key, limit = ("stall-timeout", stall) if stall and gap <= stall else ("busy-timeout", busy)
        if limit and limit > 0 and gap >= _NEAR_LIMIT * limit:
            better = format_duration(math.ceil(2 * gap / 300) * 300 if gap > 150 else math.ceil(2 * gap))
            yield (
                f"The step “{name}” has passed after {format_duration(gap)} without progress, "
                f"near its {key} of {format_duration(limit)}. Consider {key}: {better}."
            )


def _plots(nights: Sequence[Night]) -> list[Plot]:
    """Returns a plot of the cell's durations, and one of each metric that it has."""
    results = {number: night.result for number, night in enumerate(nights) if night.result}
    plots = []
    if durations := {number: each.seconds for number, each in results.items() if each.seconds is not None}:
        plots.append(_plot("Duration", nights, durations, format_duration, low=0))
    if counts := {number: each.test_counts.ran for number, each in results.items() if each.test_counts}:
        plots.append(_plot("Tests that ran", nights, counts, _format_metric, low=0))
    own = (name for each in reversed(results.values()) for name in each.record.metrics if name not in METRIC_TITLES)
    titles = METRIC_TITLES | {name: name for name in list(dict.fromkeys(own))[:_OWN_METRICS_PLOTTED]}
    for name, title in titles.items():
        values = {number: each.record.metrics[name] for number, each in results.items() if name in each.record.metrics}
        if values and name != "step":
            plots.append(_plot(title, nights, values, _format_metric, low=min(values.values())))
    return plots


def _plot(
    title: str, nights: Sequence[Night], values: Mapping[int, float], show: Callable[[float], str], low: float
) -> Plot:
    """Returns the plot of values by their nights' numbers."""
    high, points = max(values.values()), []
    for number, value in values.items():
        night, height = nights[number], (value - low) / (high - low) if high > low else 0.5
        y, is_good = round(BOTTOM - (BOTTOM - TOP) * height, 1), bool(night.result and night.result.passed)
        points.append(Point(_x_of(number), y, f"{night.day}: {show(value)}", is_good))
    return Plot(title, points, show(low), show(high))


def _x_of(night: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (night + 0.5) / NIGHTS, 1)


def _format_metric(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
