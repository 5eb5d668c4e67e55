"""Hands text from the screen and from files to `Progress`, at a cost that does not grow with a flood."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Iterator, Sequence

from ci_matrix.agent.guard.progress import Heard, Progress

if TYPE_CHECKING:
    from ci_matrix.agent.guard.files import FileChange

_READ_WHOLE, _READ_WHOLE_IF_PRESSING = 1500, 6000  # bytes at a time
_END = 800
_SEARCHED_FOR_TESTS = 1 << 16
_TEST_EDGES = rb"test session starts| in \d+\.\d+s"
_FILES_READ = 16  # in each sample
_MOST_SHAPES = 150
_SHAPE_LENGTH = 60
_DIGITS = b"0123456789abcdef"


class Listener:
    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self.progress = Progress(pattern)
        self._pattern = pattern

    def hear(self, source: object, writes: Sequence[bytes], has_gap: bool, is_pressing: bool) -> Heard:
        """Of a flood, only the end is read, until it is pressing to find something new in it."""
        size = sum(map(len, writes))
        if not has_gap and size <= (_READ_WHOLE_IF_PRESSING if is_pressing else _READ_WHOLE):
            return self.progress.read(source, map(_text, writes))
        is_flood = has_gap or size > _SEARCHED_FOR_TESTS
        (self.progress.forget if is_flood else self.progress.skip)(source)
        data = b"".join(writes[-200:] if is_flood and not is_pressing else writes)
        if is_pressing and self._pattern and self._pattern.search(_text(data).replace("\r", "\n")):
            return Heard(is_progress=True, goes_on=True)
        _, newline, end = data[-_END:].replace(b"\r", b"\n").partition(b"\n")
        end = data[-len(end) :] if newline and end.strip() else data[-_END:]
        lines = data[: -len(end)].replace(b"\r", b"\n").split(b"\n") if is_pressing or not is_flood else []
        edges = [] if is_flood else [line for line in lines if re.search(_TEST_EDGES, line)]
        sampled = [line for line in _one_of_each_shape(lines[1:-1]) if line not in edges] if is_pressing else []
        heard = self.progress.read(source, [_text(b"\n".join([*edges[-_MOST_SHAPES:], *sampled, end]))])
        heard.goes_on = True
        return heard

    def hear_files(
        self, changes: Sequence[FileChange], now: float, is_pressing: bool
    ) -> Iterator[tuple[FileChange, Heard | None]]:
        """Judges text in files as text on the screen. Yields None for a binary file, and for a file of a new name.

        Of many files, a few are read, in turn. Once one has shown progress, no flood is worth reading.
        """
        has_progress = False
        for index, change in enumerate(sorted(changes, key=lambda change: hash((change.key, now)))):
            has_gap = change.size > len(change.text or b"")
            is_skipped = index >= _FILES_READ or (has_gap and has_progress)
            if change.is_rewritten or is_skipped:
                self.progress.forget(change.key)
            if change.text is None or (change.new_name and self.progress.is_new_name(change.new_name)):
                yield change, None
            if change.text is not None and not is_skipped:
                heard = self.hear(change.key, [change.text], has_gap, is_pressing)
                has_progress |= heard.is_progress
                yield change, heard


def _one_of_each_shape(lines: Sequence[bytes]) -> list[bytes]:
    """A rare step counter must not drown among a thousand like warnings, so the rarest shapes are kept."""
    by_shape: dict[bytes, list[bytes]] = {}
    for line in lines:
        by_shape.setdefault(line[: 2 * _SHAPE_LENGTH].translate(None, _DIGITS)[:_SHAPE_LENGTH], []).append(line)
    return [alike[-1] for alike in sorted(by_shape.values(), key=len)[:_MOST_SHAPES]]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
