"""Finds what sleeping processes wait for: a remote client, a reply, a lock, or only their next turn."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Iterator, Mapping, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.descriptors import Descriptors, FileKey, file_key, held_files
from ci_matrix.agent.guard.procfs import Process, ProcessKey, initial_variables
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import job_identity

_MOST_KERNEL_WAITS = 32

_THREAD_STATUS = r"(?ms)^Name:\s*([^\n]*).*?^Pid:\s*(\d+).*?^voluntary_ctxt_switches:\s*(\d+)"
_LEAVES_THREADS_UNNAMED = r"python3\.(?:[0-9]|1[0-3])[a-z]?"  # later ones give each thread its name in Python
_MOST_THREADS = 256
_PLUMBING = patterns.PIPELINE_TOOLS | patterns.INITS


Sleeps = Mapping[int, int]  # how often each of one process's threads has slept, by its id

_EXCLUSIVE_LOCK = r"(?m)^\d+: \w+ +\w+ +WRITE +(-?\d+) ([0-9a-f]+):([0-9a-f]+):(\d+) "  # a line of /proc/locks
_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000  # from sys/inotify.h
_EVENT = "iI8x"  # its watch and its mask; a file's events have no name
_MOST_WATCHED = 32
_WAKES, _TRIES = 6, 3  # a process waits for a lock if that was tried with so many of its last wakes


@dataclass
class Waits:
    """Tells what the command's processes wait for at one moment. Each mapping is by pid."""

    processes: Mapping[int, Process]
    held: Mapping[int, Descriptors]
    sleeping_in: Mapping[int, Collection[bytes]]  # the kernel's function for each thread

    def is_deadlocked(self) -> bool:
        """Says whether all of the programs only wait for their own threads, so that nothing outside can wake them."""
        plumbing = patterns.SHELLS | patterns.PIPELINE_TOOLS
        programs = [process for process in self.processes.values() if process.name not in plumbing]
        return bool(programs) and all(self._only_sleeps_in(patterns.THREAD_WAITS, process) for process in programs)

    def awaited_clients(self, root: int | None, turns_since: float) -> dict[int, str]:
        """Returns the name of each remote client that the command waits for, by pid. A tunnel or a daemon is none.

        What started after `turns_since` may be one turn of a poll that waits for a client in the background.
        """
        awaited = {}
        for client in self.processes.values():
            name = min(client.names & patterns.REMOTE_CLIENTS, default=None)
            if not name:
                continue
            words = set(procfs.arguments(client.pid)) if client.has_readable_memory else set()
            if name in patterns.TUNNELS and any(re.fullmatch(patterns.TUNNELS[name], word) for word in words):
                continue
            child, since = client, float("inf") if words & patterns.FOLLOWERS else turns_since
            while child.parent in self.processes and self._is_awaited(child, since):
                child = self.processes[child.parent]
            if child.pid == root:
                awaited[client.pid] = name
        return awaited

    def blocked_on_locks(self) -> set[int]:
        """Returns the pids that sleep in the kernel for a file lock."""
        return {pid for pid, waits in self.sleeping_in.items() if re.search(patterns.LOCK_WAITS, b" ".join(waits))}

    def on_replies(self, leading_out: frozenset[int]) -> Iterator[Sign]:
        """Yields a sign for each process that may be waiting on one of the sockets that lead out of the step."""
        for pid, process in self.processes.items():
            if self._holds(pid).sockets & leading_out and not self._only_sleeps_in(patterns.DEAF_WAITS, process):
                yield Sign(Activity.AWAITED_REPLY, f"{process.program} waits on a connection", pid)

    def _is_awaited(self, child: Process, turns_since: float) -> bool:
        """Says whether a parent waits for its child. A shell does not, once a later command is in the foreground."""
        parent = self.processes[child.parent]
        if parent.name not in patterns.SHELLS:
            return not self._only_sleeps_in(patterns.THREAD_WAITS, parent)
        for sibling in self.processes.values():
            is_later = sibling.parent == parent.pid and sibling.start_order > child.start_order
            is_in_background = sibling.ignores_interrupt and not parent.ignores_interrupt
            is_in_a_pipeline = self._holds(sibling.pid).stdin not in (None, self._holds(parent.pid).stdin)
            shows_output = is_in_a_pipeline or sibling.name in patterns.PIPELINE_TOOLS
            if is_later and not (is_in_background or shows_output) and sibling.started < turns_since:
                return False
        return True

    def _holds(self, pid: int) -> Descriptors:
        return self.held.get(pid) or Descriptors()

    def _only_sleeps_in(self, pattern: bytes, process: Process) -> bool:
        return all(re.search(pattern, wait) for wait in self.sleeping_in.get(process.pid) or [b""])


def read_kernel_waits(pid: int, threads: Collection[int]) -> list[bytes]:
    """Returns the kernel's function in which each of a process's first threads sleeps."""
    return [procfs.read(pid, f"task/{thread}/wchan") for thread in sorted(threads)[:_MOST_KERNEL_WAITS]]


# Waking


class Wakeups:
    """Tells which processes have woken between two samples.

    One that sleeps and wakes polls, or does light work that no other counter shows. One that is blocked never wakes.
    """

    def __init__(self) -> None:
        self._counts: dict[ProcessKey, Sleeps] = {}

    def signs(self, processes: Sequence[Process], sleeps: Mapping[int, Sleeps], ranks: Collection[int]) -> list[Sign]:
        """Returns a sign for each process that has woken since the last call. A launcher only polls its ranks."""
        launchers = {process.parent for process in processes if process.pid in ranks}
        watched = [p for p in processes if p.pid in sleeps and p.pid not in launchers and p.name not in _PLUMBING]
        earlier, self._counts = self._counts, {p.key: sleeps[p.pid] for p in watched}
        return [sign for p in watched for sign in _wake(p, earlier.get(p.key), self._counts[p.key])]


def read_sleeps(pid: int) -> Sleeps:
    statuses = (procfs.read(pid, f"task/{thread}/status") for thread in procfs.entries(pid, "task")[:_MOST_THREADS])
    return parse_sleeps(pid, procfs.executable_path(pid).rpartition("/")[2], os.fsdecode(b"".join(statuses)))


def parse_sleeps(pid: int, program: str, statuses: str) -> Sleeps:
    """Parses each thread's `status`. The threads of CUDA, NCCL and gloo poll, and are left out by their names."""
    found = {int(thread): (name, int(count)) for name, thread, count in re.findall(_THREAD_STATUS, statuses)}
    own_name = found.get(pid, ("", 0))[0]
    may_be_named = not re.fullmatch(_LEAVES_THREADS_UNNAMED, program)
    return {thread: count for thread, (name, count) in found.items() if may_be_named or name == own_name}


def _wake(process: Process, before: Sleeps | None, counts: Sleeps) -> Iterator[Sign]:
    """Yields a sign if one of the process's threads has woken, begun or ended."""
    before = counts if before is None else before
    # gVisor counts nothing, and doubt spares.
    woken = {thread for thread, count in counts.items() if count != before.get(thread) or not count}
    if woken or before.keys() - counts.keys():
        activity = Activity.WAKE if process.pid in woken else Activity.SIDE_WAKE
        yield Sign(activity, f"{process.program} keeps waking", process.pid)


# File locks


class Locks:
    """Finds the command's waits for a file lock that another process holds. Such a lock ends with its holder."""

    def __init__(self) -> None:
        self._opens, self._retries = _LockOpens(), LockRetries()

    def waits(self, held: Mapping[int, Descriptors], blocked: Collection[int], woken: Collection[int]) -> list[Sign]:
        """Returns a sign for each such wait.

        `blocked` are the pids that sleep in the kernel for a lock. Only they show the locks of other containers.
        """
        holders = _exclusive_locks()
        files = {pid: list(held_files(pid, holds.files)) for pid, holds in held.items()} if blocked or holders else {}
        ours = {file.key for each in files.values() for file in each if file.is_locked}
        others = {key: pid for key, pid in holders.items() if key not in ours}
        signs = []
        for pid, its_files in files.items():
            wanted = {file.key for file in its_files} - {file.key for file in its_files if file.is_locked}
            if wanted & others.keys() or (pid in blocked and wanted and not wanted & ours):
                signs.append(Sign(Activity.OUTSIDE_WAIT, "it waits for a lock that another process holds", pid))
        if self._retries.are_in_step(held.keys(), woken, self._opens.since_last_call(others)):
            signs.append(Sign(Activity.OUTSIDE_WAIT, "it seems to try again for a lock that another process holds"))
        return signs


class LockRetries:
    """Tells a process that tries for a lock each time that it wakes, as filelock and a loop of `flock -n` do.

    They open, try and close the file too briefly for a sample. The kernel says that it was opened, but not by whom.
    """

    def __init__(self) -> None:
        self._tried: dict[int, deque[Collection[FileKey]]] = {}  # by pid, the locks tried with each of its last wakes

    def are_in_step(self, living: Collection[int], woken: Collection[int], tried: Collection[FileKey]) -> bool:
        """Notes one sample, and says whether a lock that was tried in it keeps step with a process's wakes."""
        self._tried = {pid: history for pid, history in self._tried.items() if pid in living}
        for pid in woken:
            self._tried.setdefault(pid, deque(maxlen=_WAKES)).append(tried)
        return any(sum(lock in each for each in self._tried[pid]) >= _TRIES for pid in woken for lock in tried)


class _LockOpens:
    """Watches through inotify whether anybody opens a lock file."""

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
        if self._inotify is None:
            self._inotify = procfs.c_function("inotify_init1")(os.O_NONBLOCK | os.O_CLOEXEC)
        add_watch = procfs.c_function("inotify_add_watch")
        for key, path in watched:
            self._watches[add_watch(self._inotify, os.fsencode(path), _IN_OPEN | _IN_ONESHOT)] = key
        with contextlib.suppress(OSError):
            for watch, event in struct.iter_unpack(_EVENT, os.read(self._inotify, 1 << 12)):
                file = self._watches.pop(watch, None)  # a watch ends with its first event
                opened.add(file if event & _IN_OPEN else None)
        return {key for key, _ in watched if key in opened}


def _exclusive_locks() -> dict[FileKey, int]:
    """Returns the pid that holds each exclusive lock on this machine."""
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
