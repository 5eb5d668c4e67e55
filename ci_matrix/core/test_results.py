"""Holds how each test of a job ended, whether a test runner's report or a log told it. Pure.

The record's reader takes its types from the annotations, so they are spelt as Python 3.8 can evaluate them.
"""

import zlib
from dataclasses import dataclass, field, replace
from typing import Dict, Iterable, Iterator, List, Mapping, Optional, Sequence, Set, Tuple

from ci_matrix.core.test_summaries import Counts

# A flaky test failed, and passed when its job ran it again.
OUTCOMES = SKIPPED, PASSED, FLAKY, FAILED = "skipped", "passed", "flaky", "failed"  # from best to worst
LONGEST_ID = 500

Seconds = Mapping[str, Optional[float]]  # by the tests' ids


@dataclass(frozen=True)
class TestResults:
    """The seconds that each test took, by its outcome and its id."""

    __test__ = False

    passed: Seconds = field(default_factory=dict)
    failed: Seconds = field(default_factory=dict)
    flaky: Seconds = field(default_factory=dict)
    skipped: Seconds = field(default_factory=dict)
    packages: Dict[str, List[str]] = field(default_factory=dict)  # those in the frames of a failure, by its test's id

    @classmethod
    def of(cls, tests: Iterable[Tuple[str, str, Optional[float]]]) -> "TestResults":
        """Takes each test's id, outcome and seconds. An id that comes more than once gets its worst outcome."""
        by_outcome: Dict[str, Dict[str, Optional[float]]] = {outcome: {} for outcome in OUTCOMES}
        for test, outcome, seconds in tests:
            by_outcome[outcome][test] = seconds
        for place, outcome in enumerate(OUTCOMES):
            for test in (test for worse in OUTCOMES[place + 1 :] for test in by_outcome[worse]):
                by_outcome[outcome].pop(test, None)
        return cls(by_outcome[PASSED], by_outcome[FAILED], by_outcome[FLAKY], by_outcome[SKIPPED])

    def __iter__(self) -> Iterator[Tuple[str, str, Optional[float]]]:
        return ((test, outcome, took) for outcome in OUTCOMES for test, took in getattr(self, outcome).items())

    @property
    def counts(self) -> Counts:
        return Counts(len(self.passed) + len(self.flaky), len(self.failed), len(self.skipped))

    def outcomes_of(self, wanted: Set[str]) -> Dict[str, str]:
        """Returns the outcome of each of these tests that it lists.

        pytest names a file that it skips whole, or cannot import. Such a file has passed once a test in it has.
        """
        found = {test: outcome for outcome in OUTCOMES for test in wanted.intersection(getattr(self, outcome))}
        files = {test for test in wanted if test.endswith(".py") and test not in found}
        if files:
            found.update(dict.fromkeys(files & {test.partition("::")[0] for test in self.passed}, PASSED))
        return found

    def packed(self) -> "TestResults":
        """Returns it without the times, in about a fiftieth of the memory."""
        passed, failed, flaky, skipped = map(_PackedIds, (self.passed, self.failed, self.flaky, self.skipped))
        return TestResults(passed, failed, flaky, skipped, self.packages)


def combined(runs: Sequence[TestResults], has_passed: bool) -> TestResults:
    """Joins the runs of tests of one step or job, given in their order. `has_passed` says how that ended.

    A test that fails and then passes is flaky if the later run was a retry: it left out what had passed, or all
    ended well. Otherwise the two runs may have had different settings, and the failure stands.
    """
    tests: List[Tuple[str, str, Optional[float]]] = []
    failed: Dict[str, Optional[float]] = {}
    for run in runs:
        has_only_failed_tests = all(test in failed for test in (*run.passed, *run.failed))
        is_retry = has_passed or (has_only_failed_tests and any(outcome == PASSED for _, outcome, _ in tests))
        for test in failed.keys() & run.passed.keys() if is_retry else ():
            tests.append((test, FLAKY, failed.pop(test)))
        failed.update(run.failed)
        tests += (each for each in run if each[1] != FAILED)
    tests += ((test, FAILED, seconds) for test, seconds in failed.items())
    packages = {test: names for run in runs for test, names in run.packages.items() if test in failed}
    return replace(TestResults.of(tests), packages=packages)


class _PackedIds(Seconds):
    """Keeps ids compressed. It is quick to go through, and slow to look one up in."""

    def __init__(self, tests: Seconds) -> None:
        self._count = len(tests)
        self._packed = zlib.compress("\0".join(tests).encode(errors="replace"), 1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(zlib.decompress(self._packed).decode().split("\0") if self._count else ())

    def __contains__(self, test: object) -> bool:
        return test in list(self)

    def __getitem__(self, test: str) -> None:
        """Returns the time of any test, which is unknown."""
