"""The file that a command can touch to show progress."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

VARIABLE = "CI_MATRIX_HEARTBEAT"


class Heartbeat:
    def __init__(self, folder: str | None) -> None:
        self._outer = os.environ.get(VARIABLE)
        self.path = Path(folder or os.environ.get("TMPDIR") or "/tmp", f"ci-matrix-heartbeat-{os.urandom(8).hex()}")
        self.path = self.path.absolute()
        with contextlib.suppress(OSError):
            self.path.touch(exist_ok=False)
        self._touched = self._changed_at()

    def was_touched(self) -> bool:
        """Whether it was touched since the last call."""
        before, self._touched = self._touched, self._changed_at()
        return self._touched not in (before, None)

    def touch_outer(self) -> None:
        """Makes a guard around this one stand down, since the inner limits are the ones that were meant."""
        if self._outer:
            with contextlib.suppress(OSError):
                os.utime(self._outer)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _changed_at(self) -> int | None:
        try:
            return self.path.stat().st_ctime_ns
        except OSError:
            return None
