"""Compares each test of a job with its own past, and with the other jobs of its commit. Pure but for the commits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median
from typing import Any

from ci_matrix.core.findings import Verdict
from ci_matrix.core.test_results import FAILED, LONGEST_ID
from ci_matrix.diagnosis.model import NIGHTS, TESTS_FAILED, Cause, JobResult, failed_tests_cause
from ci_matrix.diagnosis.test_history.matrix import Matrix, Pattern
from ci_matrix.diagnosis.test_history.states import State, as_break, course_of, failed_tests, most_run, outcomes_in
from ci_matrix.diagnosis.test_history.suspects import CommitReader, Suspect, no_commits, suspects

BROKEN = (State.NEW, State.FAILING)

_TESTS_SET_AGAINST_OTHERS = 100  # of one job's failures, against the other jobs of its commit
_FEWEST_MISSED = 3  # tests; a smaller change is no sign of anything
_SUSPECTS_IN_JSON = 30
_ONLY_FLAKY = "run the job again, since only flaky tests failed; then mend those"


@dataclass(frozen=True, slots=True)
class TestHistory:
    """One test of interest, on its cell's latest night."""

    __test__ = False

    id: str
    state: State
    since: JobResult
    has_failed: bool  # on that night
    failures: int = 0  # since then
    runs: int = 0
    last_pass: JobResult | None = None  # before then, of a test that is broken
    pattern: Pattern | None = None
    suspects: Sequence[Suspect] = ()

    @property
    def heading(self) -> str:
        """Returns its state in words, such as `failing since 2026-03-05, in 3 runs`."""
        since = self.since.day if self.last_pass or self.state is not State.FAILING else f"{self.since.day} or before"
        return {
            State.NEW: "new" if self.last_pass else "new, with no earlier pass seen",
            State.FAILING: f"failing since {since}, in {self.failures} runs",
            State.FLAKY: f"flaky, failed in {self.failures} of {self.runs} runs since {since}",
            State.SKIPPED: f"skipped since {since}, and ran before",
            State.FIXED: "fixed",
        }[self.state]

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state,
            "since": self.since.run_id,
            "last_pass": self.last_pass and self.last_pass.run_id,
            "follows": self.pattern and {"kind": self.pattern.kind, "text": self.pattern.words},
            "suspects": [suspect._asdict() for suspect in self.suspects[:_SUSPECTS_IN_JSON]],
        }


def compare_tests(
    cells: Mapping[JobResult, Sequence[JobResult]], others: Iterable[JobResult], read_commits: CommitReader = no_commits
) -> Iterator[list[TestHistory]]:
    """Yields the tests of interest of each result in `cells`, which has its earlier nights, oldest first.

    `others` are results among which some may be of the same commit.
    """
    wanted: dict[str, set[str]] = defaultdict(set)
    for result in cells:
        wanted[result.commit].update(failed_tests(result)[:_TESTS_SET_AGAINST_OTHERS])
    matrix = Matrix([*others, *(night for result, earlier in cells.items() for night in (*earlier, result))], wanted)
    read_once = cache(read_commits)
    for result, earlier in cells.items():
        tests = _tests_of_cell([*earlier, result], matrix, read_once)
        yield sorted(tests, key=lambda test: (list(State).index(test.state), not test.has_failed, test.since.order))


def _tests_of_cell(nights: Sequence[JobResult], matrix: Matrix, read_commits: CommitReader) -> Iterator[TestHistory]:
    latest, wanted = nights[-1], _of_interest(nights)
    if not wanted:
        return
    most, recent = most_run(nights), tuple(nights[-NIGHTS:])
    ids, by_night = sorted(wanted), [outcomes_in(night, wanted, most) for night in nights]
    # Tests that break together have the same outcomes, so each course and each list of suspects is worked out once.
    course_by_outcomes = cache(partial(course_of, conditions=[night.conditions for night in nights]))
    suspects_between = cache(partial(suspects, read_commits=read_commits))
    for test, outcomes in zip(ids, zip(*(map(found.get, ids) for found in by_night), strict=True), strict=True):
        course, has_failed, pattern = course_by_outcomes(outcomes), outcomes[-1] == FAILED, None
        if not course:
            continue
        if has_failed and (course.passes or matrix.has_passed(test, latest.commit)):
            failures, passes = ([nights[at] for at in own] for own in (course.failures, course.passes))
            pattern = matrix.pattern(test, failures, passes, recent)
        if pattern and course.state is State.FLAKY:
            course = as_break(outcomes, course.failures, course.passes)
        since, runs = nights[course.since], len(course.failures) + len(course.passes)
        history = TestHistory(test[:LONGEST_ID], course.state, since, has_failed, len(course.failures), runs)
        if course.state in BROKEN:
            # A test that was added has no pass of its own.
            good = nights[course.last_pass] if course.last_pass is not None else None
            before = good or next((night for night in reversed(nights[: course.since]) if night.passed), None)
            in_frames = tuple(latest.record.tests.packages.get(test, ())) if latest.record.tests else ()
            found = suspects_between(before, since, in_frames) if before else []
            is_one_run = since.run_id is not None and since.run_id == latest.run_id  # and its attempts
            state = State.NEW if is_one_run else course.state
            history = replace(history, state=state, last_pass=good, pattern=pattern, suspects=found)
        yield history


def _of_interest(nights: Sequence[JobResult]) -> set[str]:
    """Returns the tests that have failed of late, and those that are skipped now."""
    wanted = set(nights[-1].record.tests.skipped if nights[-1].record.tests and nights[:-1] else ())
    for night in nights[-NIGHTS - 1 :]:
        wanted.update(failed_tests(night), night.record.tests.flaky if night.record.tests else ())
    return wanted


def alike(tests: Iterable[TestHistory]) -> list[list[TestHistory]]:
    """Groups the tests of which all the same is to be said."""
    groups: dict[object, list[TestHistory]] = defaultdict(list)
    for test in tests:
        groups[test.heading, test.has_failed, test.pattern, tuple(test.suspects)].append(test)
    return list(groups.values())


def is_explained_by_tests(result: JobResult, tests: Iterable[TestHistory]) -> bool:
    """Says whether a job's tests tell more than its own last pass would: each has its suspects, or is flaky."""
    told = (test.suspects or test.state is State.FLAKY for test in tests if test.has_failed)
    return result.verdict is Verdict.FAILED and any(told)


def with_tests_in_order(cause: Cause, tests: Sequence[TestHistory]) -> Cause:
    """Returns a cause of failed tests that names the new ones first, and does not send anyone after a flaky one."""
    failed = [test for test in tests if test.has_failed]
    if cause.rule != TESTS_FAILED or not failed:
        return cause
    broken = [test.id for test in failed if test.state in BROKEN]
    ordered = failed_tests_cause([test.id for test in failed], cause.counts)
    key = failed_tests_cause(broken).detail if broken else ordered.detail
    return replace(cause, reason=ordered.reason, fix=ordered.fix if broken else _ONLY_FLAKY, detail=key)


def too_few_tests(result: JobResult, passes: Sequence[JobResult]) -> str | None:
    """Says so if a job that passed ran less than half as many tests as on its earlier `passes`."""
    earlier = [each.test_counts.ran for each in passes[-NIGHTS:] if each.test_counts]
    if not earlier or not result.passed or not (result.test_counts or result.record.steps):
        return None
    ran, usual = result.test_counts.ran if result.test_counts else 0, round(median(earlier))
    if ran >= usual / 2 or usual - ran < _FEWEST_MISSED:
        return None
    skipped = (
        f", and skipped {result.test_counts.skipped:,}" if result.test_counts and result.test_counts.skipped else ""
    )
    return f"far fewer tests ran than usual: it ran {ran:,}{skipped}, and usually runs {usual:,}"
