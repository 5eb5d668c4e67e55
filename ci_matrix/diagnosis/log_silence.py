"""How long a stamped log went without progress before its job was cancelled.

A job's time limit looks like any other cancel in its log, so only the silence before it tells of a hang.
"""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice

from ci_matrix.agent.guard.repeats import Repeats
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.log_windows import MARGIN, Window, shown, time_of, unstamped
from ci_matrix.diagnosis.model import Cause

_SILENCE_OF_A_HANG = 3600  # seconds; healthy compiles are silent for half an hour
_SILENCE_WORTH_TELLING = 300
_DYING = timedelta(seconds=30)  # what is printed this close to a cancel is the answer to its signals
_LINES_READ_FIRST, _LINES_READ = 2000, 50_000
_WINDOWS_KEPT = 5  # a silence that holds more repeats than these is measured too short


class Silence:
    def __init__(self) -> None:
        self._earlier: deque[Window] = deque(maxlen=_WINDOWS_KEPT)

    def leave(self, window: Window) -> None:
        self._earlier.appendleft(window)

    def judge_cancel(self, cancel: Cause, window: Window, place: int) -> Cause:
        seconds, last_lines = self._before(window, place)
        if seconds < _SILENCE_WORTH_TELLING:
            return cancel
        reason = f"it was cancelled, or timed out, after {format_duration(seconds)} without progress"
        cancel = replace(cancel, reason=reason, lines=(*last_lines, *cancel.lines))
        if seconds < _SILENCE_OF_A_HANG:
            return cancel
        fix = "compare host and image with `ci-matrix check-firmware`; `ci-matrix guard` shows where it waits"
        return replace(cancel, rule="silent-until-cancelled", verdict=Verdict.HUNG, fix=fix)

    def _before(self, window: Window, place: int) -> tuple[float, list[str]]:
        """Gives the seconds since the last new line, and the last two. A log without stamps has no silences."""
        now = time_of(window.text[window.line_start(place) : place])
        if not now:
            return 0, []
        earlier = (old.lines_before(old.end - MARGIN) for old in self._earlier)
        nearest_first = (
            line for line in chain(window.lines_before(place), *earlier) if now - (time_of(line) or now) > _DYING
        )
        lines = list(islice(nearest_first, _LINES_READ_FIRST))
        new = _last_new(lines)
        if new and new[-1] in lines[-_LINES_READ_FIRST // 2 :]:  # it may seem new only because reading began there
            new = _last_new([*lines, *islice(nearest_first, _LINES_READ)])
        return (now - (time_of(new[-1]) or now)).total_seconds() if new else 0, list(map(shown, new))


def _last_new(nearest_first: list[bytes]) -> list[bytes]:
    """Two are kept, since the last is often the first of the notices that then repeat."""
    repeats = Repeats()
    new = (
        line for line in reversed(nearest_first) if repeats.is_new(unstamped(line).decode(errors="replace").rstrip())
    )
    return list(deque(new, maxlen=2))
