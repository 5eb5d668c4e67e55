"""What test runners print: their summaries, and the ids of the tests that failed."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from ci_matrix.diagnosis.log_windows import Window, shown

_COUNT = re.compile(rb"\b(\d{1,9}) (passed|failed|error|skipped)")
_TEST_ID = rb"[^\s:]{1,300}::[^\s\[]{1,300}(?:\[.{0,300}?\](?= |$))?"


@dataclass(frozen=True)
class Tally:
    passed: int
    failed: int
    skipped: int = 0


def _pytest(window: Window, match: re.Match[bytes]) -> Tally | None:
    counts = {word: int(count) for count, word in _COUNT.findall(window.before(match.start()))}
    failed = counts.get(b"failed", 0) + counts.get(b"error", 0)
    return Tally(counts.get(b"passed", 0), failed, counts.get(b"skipped", 0)) if counts else None


def _ctest(_: Window, match: re.Match[bytes]) -> Tally:
    return Tally(int(match[2]) - int(match[1]), int(match[1]))


def _unittest(window: Window, match: re.Match[bytes]) -> Tally:
    counts = dict(re.findall(rb"(?:\(|, )(failures|errors|skipped)=(\d{1,9})", window.after(match.end())))
    skipped = int(counts.pop(b"skipped", 0))
    failed = max(sum(map(int, counts.values())), 1) if match[2] == b"FAILED" else 0
    return Tally(int(match[1]) - failed - skipped, failed, skipped)


def _cargo(_: Window, match: re.Match[bytes]) -> Tally:
    return Tally(int(match[1]), int(match[2]))


ReadSummary = Callable[[Window, re.Match[bytes]], Tally | None]
# Each has a word that the text must hold for the pattern to be worth a search, and what reads a match.
SUMMARIES: tuple[tuple[bytes, re.Pattern[bytes], ReadSummary], ...] = (
    (
        b"in",
        re.compile(
            rb" in (?:(?<=passed in )|(?<=failed in )|(?<=skipped in )|(?<=selected in )|(?<=warning in )"
            rb"|(?<=warnings in )|(?<=error in )|(?<=errors in )|(?<=rerun in ))[0-9.]+ ?s"
        ),
        _pytest,
    ),
    (b"out", re.compile(rb"% tests passed, (\d{1,9}) tests? failed out of (\d{1,9})"), _ctest),
    (b"ran", re.compile(rb"Ran (\d{1,9}) tests? in [0-9.]+s\r?\n[^\n]{0,99}\n[^\n]{0,99}?(OK|FAILED)\b"), _unittest),
    (b"measured", re.compile(rb"test result: \w{2,6}\. (\d{1,9}) passed; (\d{1,9}) failed"), _cargo),
)

# Where a line may name a failed test, and the forms of such a line.
FAILURE_WORDS = {
    b"failed": re.compile(rb"FAILED"),
    b"fail": re.compile(rb"FAIL: "),
    b"error": re.compile(rb"ERROR(?: \S{1,300}::|: test)"),
    b"*": re.compile(rb"\*\*\*(?:Failed|Exception|Timeout)"),
}
_FAILED_TEST = re.compile(
    b"|".join(
        [
            rb"(?:^|\] )(?:FAILED|ERROR) (?:\[[\d.]+s\] )?(%s)" % _TEST_ID,  # pytest's summary, and xdist
            rb"^(%s) (?:FAILED|ERROR)" % _TEST_ID,
            rb"^(?:FAIL|ERROR): test\w* \(([\w.]+\.test\w*)\)",  # unittest
            rb"^(?:FAIL|ERROR): (test\w* \([\w.]+\))",
            rb"^(?:\d+: )?\[  FAILED  \] ([\w/]+\.[\w/]+)",  # GoogleTest
            rb"^ *(?:\d+/\d+ )?Test +#\d+: (\S+) \.* *\*\*\*",  # CTest
            rb"^test (\S+) \.\.\. FAILED",  # Cargo
            rb"^ *--- FAIL: (\S+)",  # Go
        ]
    )
)


def failed_test(line: bytes) -> str | None:
    """The id of the test that this line says has failed."""
    match = _FAILED_TEST.search(line)
    return shown(match[match.lastindex or 0]) if match else None
