"""Finds what the command waits for outside its own processes: a remote client's work, or a reply."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Collection, Iterator, Mapping

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.descriptors import Descriptors
from ci_matrix.agent.guard.signs import Activity, Sign

_MOST_THREADS = 32


@dataclass
class Waits:
    """The command's processes at one moment. Each mapping is by pid."""

    processes: Mapping[int, Process]
    held: Mapping[int, Descriptors]
    sleeping_in: Mapping[int, Collection[bytes]]  # the kernel's function for each thread

    def is_deadlocked(self) -> bool:
        """Says whether all of the programs only wait for their own threads, so that nothing outside can wake them."""
        plumbing = patterns.SHELLS | patterns.FILTERS | patterns.READERS
        programs = [process for process in self.processes.values() if process.name not in plumbing]
        return bool(programs) and all(self._only_sleeps_in(patterns.THREAD_WAITS, process) for process in programs)

    def on_remote_clients(self, root: int | None, turns_since: float) -> Iterator[Sign]:
        """Yields a sign for each client that the command waits for. A tunnel or a daemon beside it is none.

        What started after `turns_since` may be one turn of a poll that waits for a client in the background.
        """
        for client in self.processes.values():
            name = min(client.names & patterns.REMOTE_CLIENTS, default=None)
            words = set(procfs.arguments(client.pid)) if name and client.state in "RS" else set()
            if not name or any(re.fullmatch(patterns.TUNNELS.get(name, "(?!)"), word) for word in words):
                continue
            child, since = client, float("inf") if words & patterns.FOLLOWERS else turns_since
            while child.parent in self.processes and self._is_awaited(child, since):
                child = self.processes[child.parent]
            if child.pid == root:
                yield Sign(Activity.OUTSIDE_WAIT, f"it waits for {name}, whose work runs elsewhere", client.pid)

    def blocked_on_locks(self) -> set[int]:
        return {pid for pid, waits in self.sleeping_in.items() if re.search(patterns.LOCK_WAITS, b" ".join(waits))}

    def on_replies(self, leading_out: frozenset[int]) -> Iterator[Sign]:
        for pid, process in self.processes.items():
            if self._holds(pid).sockets & leading_out and not self._only_sleeps_in(patterns.DEAF_WAITS, process):
                yield Sign(Activity.AWAITED_REPLY, f"{process.program} waits on a connection", pid)

    def _is_awaited(self, child: Process, turns_since: float) -> bool:
        """A shell has left a child behind once it runs a later command in the foreground."""
        parent = self.processes[child.parent]
        if parent.name not in patterns.SHELLS:
            return not self._only_sleeps_in(patterns.THREAD_WAITS, parent)
        for sibling in self.processes.values():
            is_later = sibling.parent == parent.pid and (sibling.born, sibling.pid) > (child.born, child.pid)
            is_in_background = sibling.ignores_interrupt and not parent.ignores_interrupt
            is_in_a_pipeline = self._holds(sibling.pid).stdin not in (None, self._holds(parent.pid).stdin)
            shows_output = is_in_a_pipeline or sibling.name in patterns.FILTERS | patterns.READERS
            if is_later and not (is_in_background or shows_output) and sibling.started < turns_since:
                return False
        return True

    def _holds(self, pid: int) -> Descriptors:
        return self.held.get(pid) or Descriptors()

    def _only_sleeps_in(self, pattern: bytes, process: Process) -> bool:
        return all(re.search(pattern, wait) for wait in self.sleeping_in.get(process.pid) or [b""])


def read_kernel_waits(pid: int, threads: Collection[int]) -> list[bytes]:
    return [procfs.read(pid, f"task/{thread}/wchan") for thread in sorted(threads)[:_MOST_THREADS]]
