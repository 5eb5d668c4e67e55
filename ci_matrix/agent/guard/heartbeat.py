"""The file that a command can touch to show progress."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

VARIABLE = "CI_MATRIX_HEARTBEAT"

_PREFIX = "ci-matrix-heartbeat-"


class Heartbeat:
    def __init__(self, folder: str | None) -> None:
        self._outer = os.environ.get(VARIABLE)
        self.path = Path(folder or os.environ.get("TMPDIR") or "/tmp", f"{_PREFIX}{os.urandom(8).hex()}")
        self.path = self.path.absolute()
        self.touch()
        self._touched = _changed_at(self.path)

    def was_touched(self) -> bool:
        """Whether it was touched since the last call."""
        before, self._touched = self._touched, _changed_at(self.path)
        return self._touched not in (before, None)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            self.path.touch()

    def others(self) -> set[tuple[str, int | None]]:
        """Returns the name and the time of each heartbeat that another step of the job has in the same folder."""
        paths = set(self.path.parent.glob(f"{_PREFIX}*")) - {self.path, Path(self._outer or self.path)}
        return {(path.name, _changed_at(path)) for path in paths}

    def touch_outer(self) -> None:
        """Makes a guard around this one stand down, since the inner limits are the ones that were meant."""
        if self._outer:
            with contextlib.suppress(OSError):
                os.utime(self._outer)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None
