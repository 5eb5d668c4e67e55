"""Hands the command's output to `Progress`, at a cost that does not grow with a flood."""

from __future__ import annotations

import re

from ci_matrix.agent.guard.progress import Progress
from ci_matrix.agent.guard.relay import Stream

_READ_WHOLE = 6000  # bytes at a time
_END = 1500
_MOST_SHAPES = 150
_SHAPE_LENGTH = 60
_DIGITS = b"0123456789abcdef"


class Listener:
    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self.progress = Progress(pattern)
        self._pattern = pattern

    def hears_progress(self, stream: Stream, is_pressing: bool) -> bool:
        """Of a flood, only the end is read, until it is pressing to find news in it."""
        writes, has_gap = stream.take()
        if not has_gap and sum(map(len, writes)) <= _READ_WHOLE:
            return bool(writes) and self.progress.read(stream, map(_text, writes))
        self.progress.skip(stream)
        data = b"".join(writes if is_pressing else writes[-20:])
        if is_pressing and self._pattern and self._pattern.search(_text(data).replace("\r", "\n")):
            return True
        _, newline, end = data[-_END:].partition(b"\n")
        sampled = _one_of_each_shape(data[: len(data) - len(end)]) if is_pressing else b""
        return self.progress.read(stream, [_text(sampled), _text(end if newline else data[-_END:])])


def _one_of_each_shape(data: bytes) -> bytes:
    """A rare step counter must not drown among a thousand like warnings."""
    lines = data.replace(b"\r", b"\n").split(b"\n")[1:-1]
    by_shape = {line[: 2 * _SHAPE_LENGTH].translate(None, _DIGITS)[:_SHAPE_LENGTH]: line for line in lines}
    return b"".join(line + b"\n" for line in list(by_shape.values())[-_MOST_SHAPES:])


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
