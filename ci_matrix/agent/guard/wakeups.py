"""Tells which processes have woken between two samples.

One that sleeps and wakes polls, or does light work that no other counter shows. One that is blocked never wakes.
"""

from __future__ import annotations

import os
import re
from typing import Collection, Iterator, Mapping, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Key, Process
from ci_matrix.agent.guard.signs import Activity, Sign

_THREAD = r"(?ms)^Name:\s*([^\n]*).*?^Pid:\s*(\d+).*?^voluntary_ctxt_switches:\s*(\d+)"
_LEAVES_THREADS_UNNAMED = r"python3\.(?:[0-9]|1[0-3])[a-z]?"  # later ones give each thread its name in Python
_MOST_THREADS = 256
_PLUMBING = patterns.FILTERS | patterns.READERS | patterns.INITS


Sleeps = Mapping[int, int]  # how often each of one process's threads has slept, by its id


class Wakeups:
    def __init__(self) -> None:
        self._counts: dict[Key, Sleeps] = {}

    def signs(self, processes: Sequence[Process], sleeps: Mapping[int, Sleeps], ranks: Collection[int]) -> list[Sign]:
        """Returns one for each process that has woken since the last call. A launcher only polls its ranks."""
        launchers = {process.parent for process in processes if process.pid in ranks}
        watched = [p for p in processes if p.pid in sleeps and p.pid not in launchers and p.name not in _PLUMBING]
        earlier, self._counts = self._counts, {p.key: sleeps[p.pid] for p in watched}
        return [sign for p in watched for sign in _wake(p, earlier.get(p.key), self._counts[p.key])]


def read_sleeps(pid: int) -> Sleeps:
    statuses = (procfs.read(pid, f"task/{thread}/status") for thread in procfs.entries(pid, "task")[:_MOST_THREADS])
    return parse_sleeps(pid, procfs.executable_path(pid).rpartition("/")[2], os.fsdecode(b"".join(statuses)))


def parse_sleeps(pid: int, program: str, statuses: str) -> Sleeps:
    """Reads each thread's `status`. Those of CUDA, NCCL and gloo poll, and are left out by their names."""
    found = {int(thread): (name, int(count)) for name, thread, count in re.findall(_THREAD, statuses)}
    own_name = found.get(pid, ("", 0))[0]
    may_be_named = not re.fullmatch(_LEAVES_THREADS_UNNAMED, program)
    return {thread: count for thread, (name, count) in found.items() if may_be_named or name == own_name}


def _wake(process: Process, before: Sleeps | None, counts: Sleeps) -> Iterator[Sign]:
    before = counts if before is None else before
    # gVisor counts nothing, and doubt spares.
    woken = {thread for thread, count in counts.items() if count != before.get(thread) or not count}
    if woken or before.keys() - counts.keys():
        activity = Activity.WAKE if process.pid in woken else Activity.SIDE_WAKE
        yield Sign(activity, f"{process.program} keeps waking", process.pid)
