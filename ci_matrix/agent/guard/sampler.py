"""Takes one look at all that the command's processes do besides printing."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from typing import Collection, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process, Sample
from ci_matrix.agent.guard.descriptors import DescriptorTable
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.files import FileChange, Files
from ci_matrix.agent.guard.outside import Outside
from ci_matrix.agent.guard.ranks import Roster, rank_of
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.sockets import traffic_marks
from ci_matrix.agent.guard.stdio import StdoutBuffers
from ci_matrix.agent.guard.wakeups import Wakeups, read_pythons
from ci_matrix.agent.guard.writes import Writes, moved_between


class Look(NamedTuple):
    sample: Sample
    changes: Sequence[FileChange]
    has_unread_output: bool  # bytes that could be counted but not read
    cost: float  # seconds of CPU


class Sampler:
    def __init__(self, tree: procfs.Tree, output: Output, outside: Outside, started: float) -> None:
        """`started` is a time.time()."""
        self.roster = Roster(lambda pid: rank_of(initial_variables(pid)))
        self._tree, self._output, self._outside = tree, output, outside
        self._descriptors = DescriptorTable(output.inodes, started)
        self.files = Files(_own_files(), started)
        self._writes, self._buffers, self._wakeups = Writes(), StdoutBuffers(), Wakeups()
        self._processes: Sequence[Process] = ()
        self._screen = 0
        self._clients: Collection[int] = ()
        self._marks: set[object] = set()

    def look(self, is_quiet: bool) -> Look:
        """Sockets and unflushed output matter only while there is no progress."""
        at, began = time.monotonic(), time.thread_time()
        processes = self._tree.sample()
        before, self._processes = self._processes, processes
        self.roster.update(processes, self._tree.zombies(), at)
        moved = moved_between(before, processes)
        writers = {each.process.pid for each in moved if each.written or each.stored or each.process.is_opaque}
        open_files = self._descriptors.refresh(processes, writers)
        screen, self._screen = self._output.size - self._screen, self._output.size
        folders = (procfs.link(pid, "cwd") or procfs.link(os.getpid(), "cwd") for pid in writers)
        # A process that cannot be counted, as under `sudo`, may have written anything.
        written = sum(sys.maxsize if each.process.is_opaque else each.written for each in moved)
        changes = self.files.changes(open_files, written - screen, folders)
        unread = self._writes.account(moved, self._descriptors.by_pid, screen, changes, self._clients)
        has_traffic = is_quiet and self._has_traffic()
        changes = [*changes, *(self._buffers.changes(processes) if is_quiet else ())]
        wakers = self._wakeups.wakers(processes, read_pythons(processes) if is_quiet else {})
        cost = time.thread_time() - began
        outside = self._outside.sample(processes)
        self._clients = outside.clients
        unseen = (p for p in processes if p.pid not in self._clients)
        client = next((p for p in unseen if re.fullmatch(patterns.REMOTE_CLIENTS, p.name)), None)
        signs = (
            outside.work,
            client and f"{client.program} may be running work that the guard cannot see",
            has_traffic and "data keeps moving over a socket",
            unread.talker and f"{unread.talker.program} keeps writing to a pipe or a socket",
        )
        work = next((str(sign) for sign in signs if sign), None)
        sample = Sample(at, processes or None, work, [*wakers, *outside.wakers])
        return Look(sample, changes, unread.is_progress or outside.has_written, cost)

    def _has_traffic(self) -> bool:
        before = self._marks
        self._marks = traffic_marks({pid: held.sockets for pid, held in self._descriptors.by_pid.items()})
        return bool(self._marks - before)


def _own_files() -> set[tuple[int, int]]:
    """What the guard writes there was judged on its way."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            found.add((status.st_dev, status.st_ino))
    return found
