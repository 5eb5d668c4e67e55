"""Finds the command's waits for a file lock that another process holds. Such a lock ends with its holder."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections import deque
from pathlib import Path
from typing import Collection, Mapping

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.descriptors import Descriptors, FileKey, file_key, held_files
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import job_identity

_EXCLUSIVE_LOCK = r"(?m)^\d+: \w+ +\w+ +WRITE +(-?\d+) ([0-9a-f]+):([0-9a-f]+):(\d+) "  # a line of /proc/locks
_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000  # from sys/inotify.h
_EVENT = "iI8x"  # its watch and its mask; a file's events have no name
_MOST_WATCHED = 32
_WAKES, _TRIES = 6, 3  # a process waits for a lock if that was tried with so many of its last wakes


class Locks:
    def __init__(self) -> None:
        self._opens, self._retries = _Opens(), Retries()

    def waits(self, held: Mapping[int, Descriptors], blocked: Collection[int], woken: Collection[int]) -> list[Sign]:
        """`blocked` are the pids that sleep in the kernel for a lock. Only they show those of other containers."""
        holders = _exclusive_locks()
        files = {pid: list(held_files(pid, holds.files)) for pid, holds in held.items()} if blocked or holders else {}
        ours = {file.key for each in files.values() for file in each if file.is_locked}
        others = {key: pid for key, pid in holders.items() if key not in ours}
        signs = []
        for pid, its_files in files.items():
            wanted = {file.key for file in its_files} - {file.key for file in its_files if file.is_locked}
            if wanted & others.keys() or (pid in blocked and wanted and not wanted & ours):
                signs.append(Sign(Activity.OUTSIDE_WAIT, "it waits for a lock that another process holds", pid))
        if self._retries.keep_step(held.keys(), woken, self._opens.since_last_call(others)):
            signs.append(Sign(Activity.OUTSIDE_WAIT, "it seems to try again for a lock that another process holds"))
        return signs


class Retries:
    """Tells a process that tries for a lock each time that it wakes, as filelock and a loop of `flock -n` do.

    They open, try and close the file too briefly for a sample. The kernel says that it was opened, but not by whom.
    """

    def __init__(self) -> None:
        self._tried: dict[int, deque[Collection[FileKey]]] = {}  # by pid, the locks tried with each of its last wakes

    def keep_step(self, living: Collection[int], woken: Collection[int], tried: Collection[FileKey]) -> bool:
        """Notes one sample, and says whether a lock that was tried in it keeps step with a process's wakes."""
        self._tried = {pid: history for pid, history in self._tried.items() if pid in living}
        for pid in woken:
            self._tried.setdefault(pid, deque(maxlen=_WAKES)).append(tried)
        return any(sum(lock in each for each in self._tried[pid]) >= _TRIES for pid in woken for lock in tried)


class _Opens:
    """Watches lock files through inotify."""

    def __init__(self) -> None:
        self._paths: dict[tuple[FileKey, int], str | None] = {}  # by the file and its holder
        self._watches: dict[int, FileKey] = {}
        self._inotify: int | None = None

    def since_last_call(self, holders: Mapping[FileKey, int]) -> set[FileKey]:
        """Returns those of the lock files that anybody has opened."""
        known = self._paths
        self._paths = {lock: known[lock] if lock in known else _lock_file(*lock) for lock in holders.items()}
        watched = [(key, path) for (key, _), path in self._paths.items() if path][:_MOST_WATCHED]
        if not watched:
            return set()
        opened: set[FileKey | None] = set()
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import ctypes

            libc, mask = ctypes.CDLL(None), ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
            if self._inotify is None:
                self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            for key, path in watched:
                self._watches[libc.inotify_add_watch(self._inotify, os.fsencode(path), mask)] = key
            for watch, event in struct.iter_unpack(_EVENT, os.read(self._inotify, 1 << 12)):
                file = self._watches.pop(watch, None)  # a watch ends with its first event
                opened.add(file if event & _IN_OPEN else None)
        return {key for key, _ in watched if key in opened}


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
            if status and file_key(status) == key:
                return str(path) if not status.st_size or procfs.link(holder, f"fd/{number}").endswith("lock") else None
    return None
