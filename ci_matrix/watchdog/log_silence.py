"""How long a stamped log went without progress before its job was cancelled."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta

from ci_matrix.watchdog.log_windows import MARGIN, Window, shown, time_of, unstamped
from ci_matrix.watchdog.messages import WAITING

_DYING = timedelta(seconds=30)  # what is printed this close to a cancel is the answer to its signals


class Silence:
    def __init__(self) -> None:
        self._progress = b""  # the last in earlier windows

    def leave(self, window: Window) -> None:
        seen_again = max(window.end - MARGIN // 2, 0)
        self._progress = _last_progress(window.lines_before(seen_again)) or self._progress

    def before(self, window: Window, cancel: int) -> tuple[float, str]:
        """Seconds, and the last line of progress. A log without stamps has no silences."""
        now = time_of(window.text[window.text.rfind(b"\n", 0, cancel) + 1 : cancel])
        if not now:
            return 0, ""
        earlier = (line for line in window.lines_before(cancel) if now - (time_of(line) or now) > _DYING)
        last = _last_progress(earlier) or self._progress
        return (now - (time_of(last) or now)).total_seconds(), shown(last)


def _last_progress(lines: Iterable[bytes]) -> bytes:
    """Of lines given last first, the first that is more than a notice of waiting."""
    repeated = None
    for line in lines:
        notice = WAITING.search(line)
        if not notice and unstamped(line).strip():
            return line
        if notice and notice["repeated"]:
            repeated = repeated or notice["repeated"]
            if notice["repeated"] != repeated:
                return line
    return b""
