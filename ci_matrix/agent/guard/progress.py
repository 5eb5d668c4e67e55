"""Whether output says something new. Pure: text goes in, and no clock is read."""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Generic, Iterable, TypeVar

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.lines import gist_of, is_wait, shorten, without_numbers
from ci_matrix.core.escape import strip_ansi

T = TypeVar("T")

_REMEMBERED = 10_000  # lines
# What ends a line, or sends the cursor back to draw over it.
_BREAKS = r"(\r{0,8}\n|\r|\x08+|\x1b\[[0-9;]{0,12}[AFGH])"


class _Recent(Generic[T]):
    """A value for each of the texts that came last."""

    def __init__(self) -> None:
        self._values: OrderedDict[int, T] = OrderedDict()

    def swap(self, text: str, value: T) -> T | None:
        before = self._values.pop(hash(text), None)
        self._values[hash(text)] = value
        if len(self._values) > _REMEMBERED:
            self._values.popitem(last=False)
        return before

    def get(self, text: str) -> T | None:
        return self._values.get(hash(text))


@dataclass
class _OpenLine:
    """The end of a stream, which no newline has closed yet."""

    text: str = ""
    is_redrawn: bool = False


class Progress:
    """Reads what each stream wrote since the last call, and remembers what has been said."""

    def __init__(self, pattern: re.Pattern[str] | None = None) -> None:
        self.summary: str | None = None  # the last test summary
        self.summaries = 0
        self.is_summary_last = False  # no new work has shown since
        self._pattern = pattern
        self._matched = False
        self._open: dict[object, _OpenLine] = {}
        self._novelties = 0
        self._seen: _Recent[int] = _Recent()  # the count of novelties when a gist last came
        self._positions: _Recent[tuple[list[int], int]] = _Recent()  # and how often in a row they rose
        self._last_lines: deque[str] = deque(maxlen=50)
        self._monitor_columns: set[int] = set()

    def read(self, stream: object, writes: Iterable[str]) -> bool:
        """Whether there was progress. Writes stay apart, since a test's dot is a write of its own."""
        line = self._open.setdefault(stream, _OpenLine())
        self._matched = False
        news, was_open, added = False, bool(line.text), ""
        for write in writes:
            *closed, rest = re.split(_BREAKS, write)
            for text, ending in zip(closed[::2], closed[1::2]):
                news |= self._closed(shorten(strip_ansi(line.text + text)), line.is_redrawn or "\n" not in ending)
                line.text, line.is_redrawn, was_open, added = "", "\n" not in ending, False, ""
            rest = strip_ansi(rest)
            line.text, added = shorten(line.text + rest), shorten(added + rest)
            if rest and not line.is_redrawn and re.fullmatch(patterns.TEST_DOTS, line.text):
                news |= self._work()
        if added:
            self._match(line.text, beyond=len(line.text) - len(added))
            news |= self._grown(line, added) if was_open else self._begun(line.text)
        return self._matched if self._pattern else news

    def skip(self, stream: object) -> None:
        """Some of the stream went unread."""
        self._open.pop(stream, None)
        self.is_summary_last = False

    def _closed(self, line: str, is_redrawn: bool) -> bool:
        if not line.strip():
            return False
        self._match(line)
        self._last_lines.append(line)
        if re.search(patterns.SUMMARIES, line.strip()):
            self.summary, self.is_summary_last = line.strip("= "), True
            self.summaries += 1
            return True
        if self.is_summary_last and re.search(patterns.SUMMARY_ENDINGS, line):
            self.summary = f"{self.summary}: {line}"
            return True
        if re.search(patterns.TEST_RESULTS, line) or (not is_redrawn and re.fullmatch(patterns.TEST_DOTS, line)):
            return self._work(line)
        return self._is_news(line)

    def _begun(self, text: str) -> bool:
        """A buffer may have cut the line anywhere, so its numbers are not judged until it is whole."""
        self._forget_summary_unless_notice(text)
        shape = without_numbers(gist_of(text).text)
        if self._seen.swap(f"\n{shape}", 0) is not None:
            return False
        start = without_numbers(text).rstrip("~.,: ")
        return not any(without_numbers(line).startswith(start) for line in self._last_lines)

    def _grown(self, line: _OpenLine, added: str) -> bool:
        if line.is_redrawn:
            return self._is_news(line.text)
        if is_wait(line.text):
            return False
        return self._work() if re.fullmatch(patterns.GROWING_BAR, added) else self._is_news(added)

    def _is_news(self, line: str) -> bool:
        if self._is_monitor_row(line):
            return False
        text, is_notice = gist_of(line)
        if self._seen.get(text) is None:
            self._novelties += not is_notice
        before = self._seen.swap(text, self._novelties)
        if is_notice:
            return before is None
        # A known line is news once more after something new: the same phases, for the next model.
        return (self._has_advanced(text) or before != self._novelties) and self._work(line)

    def _has_advanced(self, gist: str) -> bool:
        """Two rises in a row: bars that are stuck at different places also differ from line to line."""
        numbers = [int(re.sub(r"\D", "", found)[:18]) for found in re.findall(patterns.POSITIONS, gist)]
        if not numbers:
            return False
        stem = re.sub(patterns.POSITIONS, "", gist)
        if "%" in stem:
            stem = re.sub(patterns.BARS, "", stem)
        before, rises = self._positions.get(stem) or (numbers, 0)
        if numbers != before:
            rises = rises + 1 if numbers > before else 0
        self._positions.swap(stem, (numbers, rises))
        return numbers > before and rises >= 2

    def _is_monitor_row(self, line: str) -> bool:
        fields = line.replace(" [", "[").replace(",", " ").lstrip("# ").split()
        if re.search(patterns.MONITOR_HEADERS, line):
            self._monitor_columns.add(len(fields))
            return False
        if len(fields) not in self._monitor_columns or re.search(patterns.COUNTERS, line):
            return False
        return 2 * sum(field[0].isdigit() or field == "-" for field in fields) >= len(fields)

    def _work(self, line: str = "") -> bool:
        if self.is_summary_last and not re.search(patterns.EPILOGUES, line):
            self.is_summary_last = False
        return True

    def _forget_summary_unless_notice(self, text: str) -> None:
        if self.is_summary_last and not gist_of(text).is_notice and not re.search(patterns.SUMMARY_ENDINGS, text):
            self._work(text)

    def _match(self, line: str, beyond: int = -1) -> None:
        if self._pattern and not self._matched:
            self._matched = any(found.end() > beyond for found in self._pattern.finditer(line))
