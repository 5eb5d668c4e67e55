"""Takes one look at all that the command's processes do besides printing."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Callable, Collection, NamedTuple, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Process, Sample
from ci_matrix.agent.guard.descriptors import DescriptorTable, FileKey, OpenFile, file_key
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.files import FileChange, Files
from ci_matrix.agent.guard.locks import Locks
from ci_matrix.agent.guard.monitors import Monitors, Split
from ci_matrix.agent.guard.outside import Outside
from ci_matrix.agent.guard.ranks import Roster, rank_of
from ci_matrix.agent.guard.reads import Reads
from ci_matrix.agent.guard.signs import REPEAT, Activity, Sign
from ci_matrix.agent.guard.sockets import Connections, read_connections
from ci_matrix.agent.guard.stdio import StdoutBuffers
from ci_matrix.agent.guard.waits import Waits, read_kernel_waits
from ci_matrix.agent.guard.wakeups import Wakeups, read_sleeps
from ci_matrix.agent.guard.writes import Moved, Unread, Writes, moved_between


class Screen(NamedTuple):
    """The guard's own pipes, through which the command prints."""

    inodes: Collection[int] = ()
    size: Callable[[], int] = lambda: 0  # of all that went through them


class Look(NamedTuple):
    sample: Sample
    changes: Sequence[FileChange]
    has_unread_output: bool  # bytes that could be counted but not read
    cost: float  # seconds of CPU
    has_monitors: bool = False  # so what is on the screen may be theirs
    has_job_written: bool = True  # a process other than a monitor has, in this interval or the last
    is_deadlocked: bool = False  # see Waits


class Sampler:
    def __init__(
        self, tree: procfs.Tree, screen: Screen, outside: Outside, started: float, longest_turn: float
    ) -> None:
        """`started` is a time.time(). See Limits for `longest_turn`."""
        self.roster = Roster(lambda pid: rank_of(initial_variables(pid)))
        self.files = Files(_own_files(), started)
        self._tree, self._screen, self._outside, self._longest_turn = tree, screen, outside, longest_turn
        self._descriptors = DescriptorTable(screen.inodes, started)
        self._writes, self._buffers, self._monitors = Writes(), StdoutBuffers(), Monitors()
        self._reads, self._wakeups, self._connections = Reads(), Wakeups(), Connections()
        self._locks = Locks()
        self._processes: Sequence[Process] = ()
        self._printed = self._job_bytes = self._monitors_bytes = 0  # the last two: in the last interval
        self._monitors_files: set[FileKey] = set()
        self._clients: Collection[int] = ()
        self._remote_waits: list[Sign] = []

    def look(self, is_quiet: bool, counts_captured_output: bool = True) -> Look:
        """What the processes read, wait for and hold in buffers matters only while there is no progress."""
        at, began = time.monotonic(), time.thread_time()
        everyone = self._tree.sample()
        before, self._processes = self._processes, everyone
        self.roster.update(everyone, self._tree.zombies(), at)
        moved = moved_between(before, everyone)
        printed, self._printed = self._screen.size() - self._printed, self._screen.size()
        open_files, changes = self._file_changes(moved, printed)
        split = self._monitors.split(moved, self._descriptors.by_pid)
        changes, has_job_written = self._without_monitors(changes, open_files, split)
        unread = self._writes.account(split.job, self._descriptors.by_pid, printed, changes, self._clients)
        processes = [each.process for each in split.job]
        signs = [*_signs_of(unread, counts_captured_output), *([REPEAT] if split.monitors_bytes else [])]
        is_deadlocked = False
        if is_quiet:
            changes += self._buffers.changes(processes)
            signs += self._traffic(processes)
            processes = self._reads.with_new_input(split.job, self._descriptors.by_pid, self._connections.moved)
            waiting, is_deadlocked = self._waiting([each for each in processes if each.pid not in self._clients], at)
            signs += waiting
        else:
            self._reads, self._wakeups = Reads(), Wakeups()
        cost = time.thread_time() - began
        outside = self._outside.sample(everyone, is_quiet)
        self._clients = outside.clients
        sample = Sample(at, processes if everyone else None, [*signs, *outside.signs])
        has_unread_output = unread.is_output or outside.has_written
        return Look(sample, changes, has_unread_output, cost, split.has_monitors, has_job_written, is_deadlocked)

    def _file_changes(self, moved: Sequence[Moved], printed: int) -> tuple[list[OpenFile], list[FileChange]]:
        writers = {each.process.pid for each in moved if each.written or each.stored or each.process.is_opaque}
        open_files = self._descriptors.refresh([each.process for each in moved], writers)
        folders = (procfs.link(pid, "cwd") or procfs.link(os.getpid(), "cwd") for pid in writers)
        written = sum(map(_most_written, moved))
        return open_files, self.files.changes(open_files, written - printed, folders)

    def _without_monitors(
        self, changes: Sequence[FileChange], open_files: Sequence[OpenFile], split: Split
    ) -> tuple[list[FileChange], bool]:
        """Leaves out the monitors' files, and says whether the job has written. Counters may be a sample off."""
        job_bytes = sum(map(_most_written, split.job))
        of_job, of_monitors = job_bytes + self._job_bytes, split.monitors_bytes + self._monitors_bytes
        self._job_bytes, self._monitors_bytes = job_bytes, split.monitors_bytes
        if not split.has_monitors and not of_monitors:
            return list(changes), True
        self._monitors_files.update(file.key for file in open_files if file.pid in split.monitors)
        self._monitors_files.difference_update(file.key for file in open_files if file.pid not in split.monitors)
        kept = [each for each in changes if each.key not in self._monitors_files and each.size <= 2 * of_job]
        return kept, of_job > 0

    def _traffic(self, processes: Sequence[Process]) -> list[Sign]:
        held = self._descriptors.by_pid
        sockets = {inode for process in processes if process.pid in held for inode in held[process.pid].sockets}
        before, self._connections = self._connections, read_connections(sockets)
        has_traffic = self._connections.marks - before.marks
        return [Sign(Activity.POLL, "data keeps moving over a socket")] if has_traffic else []

    def _waiting(self, processes: Sequence[Process], at: float) -> tuple[list[Sign], bool]:
        """Returns the signs of processes that sleep, and whether they are deadlocked."""
        sleeps = {process.pid: read_sleeps(process.pid) for process in processes}
        waits = Waits(
            {process.pid: process for process in processes},
            self._descriptors.by_pid,
            {pid: read_kernel_waits(pid, threads) for pid, threads in sleeps.items()},
        )
        before = self._remote_waits
        self._remote_waits = list(waits.on_remote_clients(self._tree.root, at - self._longest_turn))
        wakes = self._wakeups.signs(processes, sleeps, self.roster.ranks)
        woken = {sign.pid for sign in wakes if sign.pid}
        signs = [
            *wakes,
            *(sign for sign in self._remote_waits if sign in before),  # between two commands a shell waits for none
            *self._locks.waits(self._descriptors.by_pid, waits.blocked_on_locks(), woken),
            *waits.on_replies(self._connections.leading_out),
        ]
        return signs, waits.is_deadlocked()


def _signs_of(unread: Unread, counts_captured_output: bool) -> list[Sign]:
    signs = []
    if unread.talker:
        signs.append(Sign(Activity.POLL, f"{unread.talker.program} keeps writing to a pipe or a socket"))
    if unread.captured and counts_captured_output:
        what = f"the captured output of {unread.captured.program} keeps growing"
        signs.append(Sign(Activity.WORK, what, unread.captured.pid))
    return signs


def _most_written(moved: Moved) -> int:
    """A process that cannot be counted, as under `sudo`, may have written anything."""
    return sys.maxsize if moved.process.is_opaque else moved.written


def _own_files() -> set[FileKey]:
    """What the guard writes there was judged on its way."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found.add(file_key(os.fstat(descriptor)))
    return found
