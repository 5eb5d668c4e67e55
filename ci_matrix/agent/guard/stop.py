"""Ends all that the command started, and says what would not go."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Iterable, Sequence

from ci_matrix.agent.guard.activity import Process

_KILL_SECONDS = 10  # freeing a device's memory takes a few
_FREEZE_SECONDS = 1
_TICK = 0.05


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)


def freeze(members: Callable[[], Sequence[Process]]) -> None:
    deadline = time.monotonic() + _FREEZE_SECONDS
    while time.monotonic() < deadline:
        moving = [process for process in members() if process.state not in "TtDZ"]
        if not moving:
            return
        send(moving, signal.SIGSTOP)
        time.sleep(_TICK / 5)


def stop_all(
    members: Callable[[], Sequence[Process]],
    wait: Callable[[float], None],
    grace: float,
    patience: float = _KILL_SECONDS,
) -> Sequence[Process]:
    """Asks, and then kills. Gives the survivors. `members` is asked anew each time: they may still be forking."""
    living = members()
    send(living, signal.SIGTERM)
    send(living, signal.SIGCONT)
    kill_at = time.monotonic() + grace
    while living and time.monotonic() < kill_at + patience:
        if time.monotonic() >= kill_at:
            send(living, signal.SIGKILL)
        wait(_TICK)
        living = members()
    return living
