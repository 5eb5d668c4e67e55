"""The summaries with which test runners end a run.

The guard asks whether a line is one, to learn that the tests are over. `explain` searches a whole log for them, behind
whatever a launcher put before each line, and counts the tests. Patterns are text, so each is compiled only if used.
"""

from __future__ import annotations

import re
from typing import Callable, NamedTuple


class Counts(NamedTuple):
    """How many tests of one run ended in each way."""

    passed: int
    failed: int
    skipped: int = 0


class SummaryForm(NamedTuple):
    """How one test runner writes its summary. The line is `before`, `marker` and `after`, in that order.

    The guard publishes what those three match, so they must match nothing that a test could have put there.
    """

    marker: str  # starts with fixed text, so that a large log is searched fast
    word: str  # a text that lacks this word need not be searched
    read_counts: Callable[[str], Counts | None] | None  # is given the line up to the end of `marker` and `below`
    before: str = ""
    after: str = ""
    below: str = ""  # further lines that `read_counts` needs


def _count_outcomes(text: str) -> Counts | None:
    """Reads a list such as `1 failed, 8 passed`. Returns None if it counts no tests, as `2 warnings` does not."""
    counts = {word: int(count) for count, word in re.findall(r"\b(\d{1,9}) (passed|failed|error|skipped)", text)}
    if not counts:
        return None
    return Counts(counts.get("passed", 0), counts.get("failed", 0) + counts.get("error", 0), counts.get("skipped", 0))


def _count_ctest(text: str) -> Counts:
    failed, total = map(int, re.findall(r"\d+", text)[-2:])
    return Counts(total - failed, failed)


def _count_unittest(text: str) -> Counts:
    first_line, _, result = text.split("\n")
    total = int(re.findall(r"Ran (\d{1,9})", first_line)[-1])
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
    # Its tests are not counted: a run that fails prints PASSED too, on an earlier line.
    "GoogleTest": SummaryForm(marker=r"\[  (?:PASSED|FAILED)  \] \d+ tests?\b\.?", word="passed", read_counts=None),
}

_SUMMARY_LINE = "|".join(form.before + form.marker + form.after for form in FORMS.values())


def summary_in(line: str) -> str | None:
    """Returns the summary with which a line starts, without the rest of the line. It is safe to publish."""
    match = re.match(_SUMMARY_LINE, line.strip())
    return match[0].strip("= ") if match else None


def is_pytests_summary(summary: str) -> bool:
    """Says whether a text that `summary_in` has returned is pytest's."""
    return bool(re.match(FORMS["pytest"].before + FORMS["pytest"].marker, summary))


def is_result_line(line: str) -> bool:
    """Says whether a line is the `OK` or `FAILED (errors=1)` that unittest prints below its summary."""
    return bool(re.match(r"(?:OK|FAILED)(?: \([a-z ]+=\d+(?:, [a-z ]+=\d+)*\))?$", line))


def is_session_start(line: str) -> bool:
    """Says whether pytest begins a run with this line."""
    return bool(re.match(r"=+ test session starts =+$", line))
