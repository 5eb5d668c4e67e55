"""Reads text as it is written, in pieces, and tells whether it shows progress and whether the tests have ended.

This module is pure: text goes in, and no clock is read.
"""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass
from typing import Iterable

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.lines import gist_of, is_wait, shorten, without_numbers
from ci_matrix.agent.guard.repeats import Recent, Repeats
from ci_matrix.core.escape import strip_ansi

# What ends a line, or sends the cursor back to draw over it.
_BREAKS = r"(\r{0,8}\n|\r|\x08+|\x1b\[[0-9;]{0,12}[AFGH])"
_MOST_SOURCES = 1000


@dataclass
class Heard:
    """What one piece of text showed."""

    is_progress: bool = False
    summary: str | None = None  # of the tests, if the text does not go on after it
    goes_on: bool = False  # it has more than the warnings that may follow a summary


@dataclass
class _Source:
    """A stream or a file."""

    open_line: str = ""  # its end, which no newline has closed yet
    is_redrawn: bool = False
    sessions: int = 0  # runs of tests that have begun there, and not ended
    summary: str | None = None  # if that was its last line


class Progress:
    def __init__(self, pattern: re.Pattern[str] | None = None) -> None:
        self._pattern = pattern
        self._repeats, self._names = Repeats(), Repeats()
        self._sources: dict[object, _Source] = {}
        self._beginnings: Recent[bool] = Recent()
        self._last_lines: deque[str] = deque(maxlen=50)
        self._is_in_epilogue = False

    @property
    def are_tests_running(self) -> bool:
        """Whether more runs have begun than ended, so that a summary was an inner run's, or one shard's."""
        return any(source.sessions for source in self._sources.values())

    def read(self, key: object, writes: Iterable[str]) -> Heard:
        """Reads what one source wrote since the last call. Writes stay apart, since a test's mark is one of its own."""
        source = self._sources[key] = self._sources.pop(key, _Source())
        if len(self._sources) > _MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        heard, was_open, added = Heard(), bool(source.open_line), ""
        for write in writes:
            *closed, rest = re.split(_BREAKS, write)
            for text, ending in zip(closed[::2], closed[1::2]):
                source.is_redrawn |= "\n" not in ending
                self._close_line(key, shorten(strip_ansi(source.open_line + text)), heard)
                source.open_line, source.is_redrawn, was_open, added = "", "\n" not in ending, False, ""
            rest = strip_ansi(rest)
            source.open_line, added = shorten(source.open_line + rest), shorten(added + rest)
        if added.strip():
            is_new = self._has_grown(source, added) if was_open else self._has_begun(source)
            self._note(heard, source.open_line, is_new, beyond=len(source.open_line) - len(added))
        return heard

    def is_new_name(self, path: str) -> bool:
        """Whether a new file shows progress by its name alone, as `case-17.done` does, and `beat-10:42:07` does not."""
        return self._names.is_new(path)

    def skip(self, key: object) -> None:
        """Forgets the open line of a source, since what followed it went unread."""
        if key in self._sources:
            self._sources[key] = _Source(sessions=self._sources[key].sessions)

    def forget(self, key: object) -> None:
        """Forgets all of a source, which starts again, or of which so much went unread that tests may have ended."""
        self._sources.pop(key, None)

    def _close_line(self, key: object, line: str, heard: Heard) -> None:
        if not line.strip():
            return
        source = self._sources[key]
        self._last_lines.append(without_numbers(line))
        source.sessions += bool(re.search(patterns.SESSION_STARTS, line))
        summary, result = None, re.search(patterns.SUMMARIES, line.strip())
        if result:
            summary, source.sessions = result[0].strip("= "), max(source.sessions - 1, 0)
        elif source.summary and re.search(patterns.SUMMARY_ENDINGS, line):
            summary = f"{source.summary}: {line}"
        is_row = not source.is_redrawn and re.fullmatch(patterns.FULL_ROW_OF_MARKS, line)
        self._note(heard, line, bool(summary or is_row) or self._repeats.is_new(line, key))
        source.summary = summary
        heard.summary = summary or heard.summary

    def _has_begun(self, source: _Source) -> bool:
        """A buffer may have cut the line anywhere, so its numbers are not judged until it is whole."""
        text = source.open_line
        if not source.is_redrawn and re.fullmatch(patterns.FIRST_MARKS, text):
            return True
        shape, start = without_numbers(gist_of(text).text), without_numbers(text).rstrip("~.,: ")
        is_known = self._beginnings.get(shape)
        self._beginnings.put(shape, True)
        return not is_known and not any(line.startswith(start) for line in self._last_lines)

    def _has_grown(self, source: _Source, added: str) -> bool:
        """Any row of marks that grows is progress, except for dots after a notice of waiting."""
        if source.is_redrawn:
            return self._repeats.is_new(source.open_line)
        if re.search(r"\d", added):
            return self._repeats.is_new(added)
        return bool(added.strip(". ")) or not is_wait(source.open_line)

    def _note(self, heard: Heard, line: str, is_new: bool, beyond: int = -1) -> None:
        if self._pattern:
            heard.is_progress |= any(found.end() > beyond for found in self._pattern.finditer(line))
        else:
            heard.is_progress |= is_new
        self._is_in_epilogue = bool(re.search(patterns.EPILOGUES, line) or (self._is_in_epilogue and line[0].isspace()))
        if not self._is_in_epilogue:
            heard.summary, heard.goes_on = None, True
