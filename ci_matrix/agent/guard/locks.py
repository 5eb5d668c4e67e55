"""Finds the command's waits for a file lock that another process holds. Such a lock ends with its holder."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Collection, Mapping

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.descriptors import Descriptors, FileKey, held_files
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import job_identity

_EXCLUSIVE_LOCK = r"(?m)^\d+: \w+ +\w+ +WRITE +(-?\d+) ([0-9a-f]+):([0-9a-f]+):(\d+) "  # a line of /proc/locks
_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000  # from sys/inotify.h
_MOST_WATCHED = 32
_WHAT = "it waits for a lock that another process holds"


class Locks:
    def __init__(self) -> None:
        self._lock_files: dict[tuple[FileKey, int], str | None] = {}  # the path of each, by the file and its holder
        self._inotify: int | None = None

    def waits(self, held: Mapping[int, Descriptors], blocked: Collection[int], is_polling: bool) -> list[Sign]:
        """`blocked` are the pids that sleep in the kernel for a lock. Only they show those of other containers."""
        holders = _exclusive_locks()
        files = {pid: list(held_files(pid, holds.files)) for pid, holds in held.items()} if blocked or holders else {}
        ours = {file.key for each in files.values() for file in each if file.is_locked}
        others = {key: pid for key, pid in holders.items() if key not in ours}
        signs = []
        for pid, its_files in files.items():
            wanted = {file.key for file in its_files} - {file.key for file in its_files if file.is_locked}
            if wanted & others.keys() or (pid in blocked and wanted and not wanted & ours):
                signs.append(Sign(Activity.OUTSIDE_WAIT, _WHAT, pid))
        if self._was_tried(others) and is_polling:
            signs.append(Sign(Activity.OUTSIDE_WAIT, _WHAT))
        return signs

    def _was_tried(self, holders: Mapping[FileKey, int]) -> bool:
        """Says whether one of the lock files has been opened since the last call.

        filelock and `flock -n` open, try and close it, too briefly for a sample. The kernel does not say who did.
        """
        known = self._lock_files
        self._lock_files = {lock: known[lock] if lock in known else _lock_file(*lock) for lock in holders.items()}
        paths = [path for path in self._lock_files.values() if path][:_MOST_WATCHED]
        if not paths:
            return False
        was_opened = False
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import ctypes

            libc = ctypes.CDLL(None)
            if self._inotify is None:
                self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            for path in paths:
                libc.inotify_add_watch(self._inotify, os.fsencode(path), ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT))
            masks = memoryview(os.read(self._inotify, 1 << 12)).cast("I")[1::4]  # a file's events have no name
            was_opened = any(mask & _IN_OPEN for mask in masks)
        return was_opened


def _exclusive_locks() -> dict[FileKey, int]:
    """Returns the pid that took each."""
    with contextlib.suppress(OSError):
        rows = re.findall(_EXCLUSIVE_LOCK, Path("/proc/locks").read_text())
        return {(os.makedev(int(high, 16), int(low, 16)), int(inode)): int(pid) for pid, high, low, inode in rows}
    return {}


def _lock_file(key: FileKey, holder: int) -> str | None:
    """Returns a path to the file, if it is only a lock. A database or a daemon's pid file is opened for other ends."""
    job = job_identity(os.environ)
    if job and job == job_identity(initial_variables(holder)):  # an earlier step took it for this job
        return None
    for number in procfs.entries(holder, "fd"):
        path = Path(f"/proc/{holder}/fd/{number}")
        with contextlib.suppress(OSError):
            status = path.stat() if procfs.link(holder, f"fd/{number}").startswith("/") else None
            if status and (status.st_dev, status.st_ino) == key:
                return str(path) if not status.st_size or procfs.link(holder, f"fd/{number}").endswith("lock") else None
    return None
