"""Cuts a log of any size into overlapping windows, so that memory stays bounded even on one endless line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile

from ci_matrix.core.escape import one_line

BLOCK = 1 << 20
MARGIN = 48 << 10  # what can be seen on either side of any place: more than GitHub's longest script
ECHO_COLOUR = b"\x1b[36;1m"  # GitHub paints the script that it echoes, so this one colour is kept

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # a log that was copied from a page has these
_LINE_REACH = 1000
_SHOWN_WIDTH = 300
_COLOUR = re.compile(rb"\x1b\[(?!36;1m)[0-?]{0,40}[@-~]")
# `gh run view --log` puts the job and the step before the stamp.
_STAMP = re.compile(
    rb"(?:[^\t\n]{0,200}\t[^\t\n]{0,200}\t)?(?:\xef\xbb\xbf)?"
    rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d{1,9})?Z ?"
)


@dataclass
class Window:
    """A stretch of a log, without colours or no-break spaces. A place is an offset into its `text`.

    Each place in the log lies from `start` to `end` of exactly one window. The rest of the text is its surroundings.
    """

    text: bytes
    start: int
    end: int
    _line: int  # the number of the line at `_counted`
    _counted: int = 0

    def line_number(self, place: int) -> int:
        """Returns the number in the whole log of this place's line. It is cheap when asked in order."""
        self._line += self.text.count(b"\n", self._counted, place) - self.text.count(b"\n", place, self._counted)
        self._counted = place
        return self._line

    def place_of(self, line: int) -> int:
        """Returns where the line with this number ends. It must be in this window."""
        place = len(self.text)
        for _ in range(self.line_number(place) - line):
            place = max(self.text.rfind(b"\n", 0, place), 0)
        return place

    def find(self, pattern: re.Pattern[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
        """Returns the matches that are this window's own, in its text or in a copy with another case."""
        return takewhile(lambda match: match.start() < self.end, pattern.finditer(text, self.start))

    def line_start(self, place: int) -> int:
        reach = max(place - _LINE_REACH, 0)
        return self.text.rfind(b"\n", reach, place) + 1 or reach

    def line(self, place: int) -> bytes:
        """Returns this place's line, without the stamp."""
        return self.before(place) + self.after(place)

    def before(self, place: int) -> bytes:
        """Returns this place's line up to there, without the stamp."""
        return unstamped(self.text[self.line_start(place) : place]).rpartition(b"\r")[2]

    def after(self, place: int) -> bytes:
        """Returns this place's line from there on."""
        return self.text[place : place + _LINE_REACH].partition(b"\n")[0].partition(b"\r")[0]

    def quote(self, start: int, end: int) -> tuple[str, ...]:
        """Returns the lines that hold this stretch, cut so that its start shows."""
        before = self.before(start).lstrip()
        if len(before) > _SHOWN_WIDTH // 2:
            before = b"..." + before[-_SHOWN_WIDTH // 2 :]
        lines = (before + self.text[start:end] + self.after(end)).split(b"\n")
        return tuple(text for text in map(shown, lines) if text)

    def lines_before(self, place: int) -> Iterator[bytes]:
        """Yields the start of each line above this place's line, nearest first."""
        end = self.text.rfind(b"\n", 0, place)
        while end >= 0:
            start = self.text.rfind(b"\n", 0, end) + 1
            if start or not self.start:  # else the window begins inside this line
                yield self.text[start : min(end, start + _LINE_REACH)]
            end = start - 1

    def step_lines_before(self, place: int) -> Iterator[bytes]:
        """Returns `lines_before`, as far up as the step's own output goes."""
        return takewhile(lambda line: not unstamped(line).startswith(b"##[end"), self.lines_before(place))


def windows(chunks: Iterable[bytes]) -> Iterator[Window]:
    """Yields the windows of a log in order. There is always at least one."""
    text, start, line = b"", 0, 1
    for block in _blocks(chunks):
        if len(text) - start > 2 * MARGIN:
            window = Window(text, start, len(text) - MARGIN, line)
            yield window
            text, start, line = text[window.end - MARGIN :], MARGIN, window.line_number(window.end - MARGIN)
        text += b"".join(_COLOUR.split(block))
        if _NO_BREAK_SPACE[:1] in text:  # one byte is found far faster than two
            text = text.replace(_NO_BREAK_SPACE, b" ")
    yield Window(text, start, len(text), line)


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the bytes in even blocks, none of which ends inside a colour code."""
    pending = bytearray()
    for chunk in chunks:
        if not pending and len(chunk) == BLOCK and b"\x1b" not in chunk[-48:]:
            yield chunk
            continue
        for offset in range(0, len(chunk), BLOCK):
            pending += chunk[offset : offset + BLOCK]
            while len(pending) >= BLOCK:
                escape = pending.rfind(b"\x1b", BLOCK - 48, BLOCK)
                size = escape if escape > 0 else BLOCK
                yield bytes(pending[:size])
                del pending[:size]
    yield bytes(pending)


def unstamped(line: bytes) -> bytes:
    """Returns a line without the time that GitHub put before it."""
    stamp = _STAMP.match(line)
    return line[stamp.end() :] if stamp else line.removeprefix(b"\xef\xbb\xbf")


def time_of(line: bytes) -> datetime | None:
    """Returns the time that GitHub put before a line, if it has one."""
    stamp = _STAMP.match(line)
    try:
        return datetime.fromisoformat(stamp[1].decode()) if stamp else None
    except ValueError:
        return None


def shown(line: bytes, width: int = _SHOWN_WIDTH) -> str:
    """Returns a line as a terminal would leave it, cut to a width that can be read."""
    last_drawn = unstamped(line).rstrip().rpartition(b"\r")[2].removeprefix(b"##[error]")
    text = one_line(last_drawn.decode(errors="replace")).strip()
    return text if len(text) <= width else text[:width] + "..."
