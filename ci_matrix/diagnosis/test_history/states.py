"""Tells a test's state from its outcomes on one cell's nights. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import groupby
from typing import NamedTuple

from ci_matrix.core.findings import UNFIT
from ci_matrix.core.test_results import FAILED, FLAKY, PASSED, SKIPPED
from ci_matrix.diagnosis.model import NIGHTS, JobResult

PRESUMED = "presumed"  # to have passed: its job passed, or ran all its tests and did not name it among the failures

_NO_CHANCE = 3  # so many failures in a row are a break, even of a flaky test
_NEARLY_ALL = 0.9
_PASSES = (PASSED, PRESUMED)


class State(str, Enum):
    """How a test stands on its latest night, the most pressing first."""

    NEW = "new"
    FAILING = "failing"
    FLAKY = "flaky"
    SKIPPED = "skipped"
    FIXED = "fixed"

    def __str__(self) -> str:
        return self.value


class Course(NamedTuple):
    """How a test has come to its state. The numbers are places among its cell's nights."""

    state: State
    since: int
    failures: tuple[int, ...] = ()  # those that belong to this state
    passes: tuple[int, ...] = ()  # since the first of those
    last_pass: int | None = None  # before `since`


def failed_tests(result: JobResult) -> list[str]:
    """Returns the ids of a job's failed tests, from its record or else from its log."""
    if not _tells_of_tests(result):
        return []
    recorded = result.record.tests
    return list(recorded.failed if recorded and recorded.failed else result.cause.tests)


def outcomes_in(result: JobResult, wanted: set[str], most: int = 0) -> dict[str, str]:
    """Returns the outcome of each of these tests on one night, as far as that is known.

    `most` is the most tests that its cell runs. A failure among fewer may have kept later steps from running.
    """
    if not _tells_of_tests(result):
        return {}
    recorded = result.record.tests
    if recorded:
        found = recorded.outcomes_of(wanted)
    else:
        counts = result.cause.counts
        ran_all = result.cause.names_every_failure and counts and counts.ran >= _NEARLY_ALL * most
        found = dict.fromkeys(wanted if result.passed or ran_all else (), PRESUMED)
    if not recorded or not recorded.failed:  # a step that wrote no report may have failed
        found |= dict.fromkeys(wanted.intersection(result.cause.tests), FAILED)
    return found


def most_run(nights: Sequence[JobResult]) -> int:
    """Returns the most tests that a cell has run of late."""
    return max((night.test_counts.ran for night in nights[-NIGHTS:] if night.test_counts), default=0)


def _tells_of_tests(result: JobResult) -> bool:
    """Says whether a night tells anything of the tests. Where the machine was broken or did not fit, it does not."""
    return result.verdict not in UNFIT


def course_of(outcomes: Sequence[str | None], conditions: Sequence[str]) -> Course | None:
    """Returns how a test stands on the last of these nights, or None if that is not worth a word.

    Nights with equal `conditions` tested the same commit, and nothing else is known to have changed.
    """
    latest, recent = outcomes[-1], len(outcomes) - 1 - NIGHTS
    if latest == SKIPPED:
        return _skipped(outcomes, recent)
    ran = [night for night, outcome in enumerate(outcomes) if outcome not in (None, SKIPPED)]
    streaks = [list(own) for is_red, own in groupby(ran, lambda night: outcomes[night] == FAILED) if is_red]
    passes = [night for night in ran if outcomes[night] in _PASSES]
    # The streak that goes on, or that has just ended.
    last = streaks[-1] if latest and streaks and streaks[-1][-1] in ran[-2:] else []
    # A break that was mended says nothing of how the test behaves since.
    start = max([recent, *(streak[-1] + 1 for streak in streaks if len(streak) >= _NO_CHANCE)])
    brief = [streak for streak in streaks if streak[-1] >= start]
    retried = [night for night in ran if outcomes[night] == FLAKY and night >= start]
    failures = sorted([*retried, *(night for streak in brief for night in streak)])
    passed_under = {conditions[night] for night in passes if night >= start}
    had_both = any(conditions[night] in passed_under for night in failures)
    # One earlier failure may have been a break too, so it does not excuse two in a row.
    is_surely_flaky = retried or had_both or len(brief) > 2
    is_break = len(last) >= (_NO_CHANCE if is_surely_flaky else 2) and latest != FLAKY
    if latest and not is_break and (retried or had_both or len(brief) > 1):
        since = failures[0]
        return Course(State.FLAKY, since, tuple(failures), tuple(night for night in passes if night > since))
    if not last:
        return None
    if latest != FAILED:
        return Course(State.FIXED, ran[-1], tuple(last))
    return as_break(outcomes, tuple(last))


def as_break(outcomes: Sequence[str | None], failures: tuple[int, ...], passes: tuple[int, ...] = ()) -> Course:
    """Returns the course of a test whose failures are no matter of chance."""
    earlier = (night for night in reversed(range(failures[0])) if outcomes[night] in (*_PASSES, FLAKY))
    state = State.NEW if len(failures) == 1 else State.FAILING
    return Course(state, failures[0], failures, passes, next(earlier, None))


def _skipped(outcomes: Sequence[str | None], recent: int) -> Course | None:
    """Returns the course of a skipped test if it was seen to run. A job that passed may have skipped it too."""
    ran = [night for night, outcome in enumerate(outcomes) if outcome in (PASSED, FLAKY, FAILED)]
    return Course(State.SKIPPED, outcomes.index(SKIPPED, ran[-1])) if ran and ran[-1] >= recent else None
