"""Tells which Pythons have woken between two samples.

With no terminal, Python keeps what it prints in buffers, which the guard cannot always read (see stdio.py). One that
sleeps between its lines then shows no other sign of life. One that is blocked for good never wakes.
"""

from __future__ import annotations

import os
import re
from itertools import takewhile
from typing import Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Process, Waker
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.ranks import own_ranks, rank_of

_THREAD = r"(?ms)^Name:\s*([^\n]*).*?^Pid:\s*(\d+).*?^voluntary_ctxt_switches:\s*(\d+)"
_UNBUFFERED_FLAG = r"-[bBdiOPqsSv]*u\w*"
_LEAVES_THREADS_UNNAMED = r"python3\.(?:[0-9]|1[0-3])[a-z]?"  # later ones give each thread its name in Python
_MOST_THREADS = 256


class Python(NamedTuple):
    """What /proc tells of one interpreter."""

    program: str
    arguments: Sequence[str]
    variables: Mapping[str, str]
    threads: str  # the `status` of each, one after the other

    @property
    def is_buffered(self) -> bool:
        flags = takewhile(lambda word: word.startswith("-"), self.arguments)
        return not (self.variables.get("PYTHONUNBUFFERED") or any(re.fullmatch(_UNBUFFERED_FLAG, f) for f in flags))


class Wakeups:
    def __init__(self) -> None:
        self._counts: dict[tuple[int, int], dict[int, int]] = {}

    def wakers(self, processes: Sequence[Process], pythons: Mapping[int, Python]) -> list[Waker]:
        """Lists those that have woken since the last call. A launcher such as torchrun only polls its ranks."""
        ranks = own_ranks(processes, {pid: rank_of(python.variables) for pid, python in pythons.items()})
        launchers = {process.parent for process in processes if process.pid in ranks}
        earlier, self._counts, wakers = self._counts, {}, []
        for process in processes:
            python = pythons.get(process.pid)
            if not python or not python.is_buffered or process.pid in launchers:
                continue
            counts = self._counts[process.key] = _sleeps_by_thread(process.pid, python)
            before = earlier.get(process.key, counts)
            # gVisor counts nothing, and doubt spares.
            woken = {thread for thread, count in counts.items() if count != before.get(thread) or not count}
            if woken or before.keys() - counts.keys():
                wakers.append(Waker(process.pid, process.program, is_main_thread=process.pid in woken))
        return wakers


def read_pythons(processes: Sequence[Process]) -> dict[int, Python]:
    """Reads the interpreters among the processes. The memory of one that is stuck in a driver may be locked."""
    return {p.pid: _read_python(p.pid) for p in processes if p.state in "RS" and procfs.is_python(p.pid)}


def _read_python(pid: int) -> Python:
    statuses = (procfs.read(pid, f"task/{thread}/status") for thread in procfs.entries(pid, "task")[:_MOST_THREADS])
    arguments = os.fsdecode(procfs.read(pid, "cmdline")).split("\0")[1:]
    return Python(procfs.interpreter_name(pid), arguments, initial_variables(pid), os.fsdecode(b"".join(statuses)))


def _sleeps_by_thread(pid: int, python: Python) -> dict[int, int]:
    """Counts how often each thread has gone to sleep. Those of CUDA, NCCL and gloo poll, but have names."""
    threads = {int(thread): (name, int(count)) for name, thread, count in re.findall(_THREAD, python.threads)}
    own_name = threads.get(pid, ("", 0))[0]
    may_be_named = not re.fullmatch(_LEAVES_THREADS_UNNAMED, python.program)
    return {thread: count for thread, (name, count) in threads.items() if may_be_named or name == own_name}
