"""The summaries with which test runners end a run.

The guard asks whether a line is one, to learn that the tests are over. `explain` searches a whole log for them, behind
whatever a launcher put before each line, and counts the tests. Patterns are text, so each is compiled only if used.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Callable, NamedTuple


@dataclass(frozen=True)
class Counts:
    """How many tests ended in each way."""

    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.passed + other.passed, self.failed + other.failed, self.skipped + other.skipped)

    def __str__(self) -> str:
        counts = {"failed": self.failed, "passed": self.passed, "skipped": self.skipped}
        return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count) or "0 collected"

    @property
    def ran(self) -> int:
        return self.passed + self.failed

    @property
    def all_skipped(self) -> bool:
        return bool(self.skipped) and not self.ran


class SummaryForm(NamedTuple):
    """How one test runner writes its summary. The line is `before`, `marker` and `after`, in that order.

    The guard publishes what those three match, so they must match nothing that a test could have put there.
    """

    marker: str  # starts with fixed text, so that a large log is searched fast
    word: str  # a text that lacks this word need not be searched
    read_counts: Callable[[str], Counts | None]  # is given the line up to the end of `marker` and `below`
    before: str = ""
    after: str = ""
    below: str = ""  # further lines that `read_counts` needs


def _count_outcomes(text: str) -> Counts | None:
    """Reads a list such as `1 failed, 8 passed`. Returns None if it counts no tests, as `2 warnings` does not."""
    counts = {word: int(count) for count, word in re.findall(r"\b(\d{1,9}) (x?passed|x?failed|error|skipped)", text)}
    if not counts:
        return Counts() if re.search("no tests ran|deselected", text) else None
    passed = sum(counts.get(word, 0) for word in ("passed", "xpassed", "xfailed"))  # an expected failure has run
    return Counts(passed, counts.get("failed", 0) + counts.get("error", 0), counts.get("skipped", 0))


def _count_googletest(text: str) -> Counts:
    counts = {
        word.lower(): int(count) for word, count in re.findall(r"(PASSED|FAILED|SKIPPED) +\] (\d{1,9}) test", text)
    }
    return Counts(**counts)


def _count_ctest(text: str) -> Counts:
    failed, total = map(int, re.findall(r"\d+", text)[-2:])
    return Counts(total - failed, failed)


def _count_unittest(text: str) -> Counts | None:
    *_, total_text, result = re.split(r"Ran (\d{1,9}) tests? in [0-9.]+s", text)
    total = int(total_text)
    if not result:  # which is on a later line
        return None
    counts = dict(re.findall(r"(?:\(|, )(failures|errors|skipped)=(\d{1,9})", result))
    skipped = int(counts.pop("skipped", 0))
    failed = max(sum(map(int, counts.values())), 1) if "FAILED" in result else 0
    return Counts(total - failed - skipped, failed, skipped)


_OUTCOME = r"\d+ (?:subtests? )?(?:passed|failed|skipped|deselected|xfailed|xpassed|warnings?|errors?|rerun)"
_LAST_OUTCOMES = "passed|failed|skipped|selected|warning|warnings|error|errors|rerun|no tests ran"

FORMS = {
    "pytest": SummaryForm(
        before=rf"=* ?(?:{_OUTCOME}(?:, {_OUTCOME})*|no tests ran)",
        marker=" in (?:" + "|".join(f"(?<={word} in )" for word in _LAST_OUTCOMES.split("|")) + ")[0-9.]+ ?s",
        after=r"(?:econds)?(?: \([\d:]+\))? ?=*$",
        word="in",
        read_counts=_count_outcomes,
    ),
    "unittest": SummaryForm(
        marker=r"Ran \d{1,9} tests? in [0-9.]+s",
        after="$",
        below=r"\r?\n[^\n]{0,99}\n[^\n]{0,99}?(?:OK|FAILED)\b[^\r\n]{0,200}",
        word="ran",
        read_counts=_count_unittest,
    ),
    "ctest": SummaryForm(
        before=r"\d+",
        marker=r"% tests passed, \d{1,9} tests? failed out of \d{1,9}",
        word="out",
        read_counts=_count_ctest,
    ),
    "cargo": SummaryForm(
        marker=r"test result: (?:ok|FAILED)\. \d{1,9} passed(?:; \d{1,9} failed)?",
        word="measured",
        read_counts=_count_outcomes,
    ),
    "GoogleTest": SummaryForm(
        marker=r"\[  (?:PASSED|FAILED)  \] \d{1,9} tests?\b\.?",
        # A run that fails prints PASSED too, and then the tests that it skipped.
        below=r"(?:\r?\n[^\n]{0,99}?\[  SKIPPED \][^\n]{0,500})*(?:\r?\n[^\n]{0,99}?\[  FAILED  \] \d{1,9} test)?",
        word="passed",
        read_counts=_count_googletest,
    ),
}

_SUMMARY_LINE = "|".join(form.before + form.marker + form.after for form in FORMS.values())


def summary_in(line: str) -> str | None:
    """Returns the summary with which a line starts, without the rest of the line. It is safe to publish."""
    match = re.match(_SUMMARY_LINE, line.strip())
    return match[0].strip("= ") if match else None


def counts_in(summary: str) -> Counts | None:
    """Returns the counts in a text that `summary_in` has returned. unittest's needs its result line after it."""
    form = next((form for form in FORMS.values() if re.match(form.before + form.marker, summary)), None)
    return form.read_counts(summary) if form else None


def is_pytests_summary(summary: str) -> bool:
    """Says whether a text that `summary_in` has returned is pytest's."""
    return bool(re.match(FORMS["pytest"].before + FORMS["pytest"].marker, summary))


def is_result_line(line: str) -> bool:
    """Says whether a line is the `OK` or `FAILED (errors=1)` that unittest prints below its summary."""
    return bool(re.match(r"(?:OK|FAILED)(?: \([a-z ]+=\d+(?:, [a-z ]+=\d+)*\))?$", line))


def is_session_start(line: str) -> bool:
    """Says whether pytest begins a run with this line."""
    return bool(re.match(r"=+ test session starts =+$", line))
