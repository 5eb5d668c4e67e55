"""Tells the monitors beside a job, such as `nvidia-smi -l`, from the job, so that what they write is no progress.

This module is pure.
"""

from __future__ import annotations

from collections import Counter
from typing import Collection, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Key, Process
from ci_matrix.agent.guard.descriptors import Descriptors
from ci_matrix.agent.guard.writes import Moved

_LOOP_PARTS = patterns.FILTERS | patterns.READERS | {"sleep", "date"}
_TURNS = 2  # a script that asks `nvidia-smi` once is no loop around it


class Split(NamedTuple):
    """One sample, taken apart."""

    monitors: Collection[int]  # their pids
    job: list[Moved]  # the other processes, without what a loop's monitors wrote
    monitors_bytes: int
    has_monitors: bool  # one runs now, or a loop runs one again and again


class Monitors:
    def __init__(self) -> None:
        self._runs: dict[Key, Counter[int]] = {}  # how often each shell has run each monitor's command
        self._seen: set[Key] = set()

    def split(self, moved: Sequence[Moved], held: Mapping[int, Descriptors]) -> Split:
        processes = [each.process for each in moved]
        loops = self._loops(processes)
        in_loops = loops | {process.pid for process in processes if process.parent in loops and _is_part(process)}
        monitors = monitors_among(processes)
        writers: dict[int | None, set[int]] = {}
        for pid, holds in held.items():
            for pipe in holds.written_pipes:
                writers.setdefault(pipe, set()).add(pid)
        for process in processes if monitors or loops else ():  # a pipeline comes in its order
            feeders = writers.get(held[process.pid].stdin) if process.pid in held else None
            if process.parent in monitors or (feeders and feeders <= monitors | in_loops):
                monitors.add(process.pid)
        job = [
            each._replace(written=each.written_itself, stored=0) if each.process.pid in loops else each
            for each in moved
            if each.process.pid not in monitors
        ]
        monitors_bytes = sum(each.written for each in moved) - sum(each.written for each in job)
        return Split(monitors, job, monitors_bytes, bool(monitors or loops))

    def _loops(self, processes: Sequence[Process]) -> set[int]:
        """Returns the shells that have run one monitor again and again, and no program of the job's in between."""
        shells = {process.pid: process for process in processes if process.name in patterns.SHELLS}
        self._runs = {shell.key: self._runs.get(shell.key) or Counter() for shell in shells.values()}
        started = [process for process in processes if not process.is_fork and process.key not in self._seen]
        self._seen = {process.key for process in processes if not process.is_fork}
        for child in (process for process in started if process.parent in shells):
            runs = self._runs[shells[child.parent].key]
            if child.names & patterns.MONITORS:
                runs[child.command] += 1
            elif not _is_part(child):
                runs.clear()
        return {pid for (pid, _), runs in self._runs.items() if max(runs.values(), default=0) >= _TURNS}


def monitors_among(processes: Sequence[Process]) -> set[int]:
    """Returns the pids of the monitors' own programs, and of their children."""
    found: set[int] = set()
    for process in sorted(processes, key=lambda process: (process.born, process.pid)):
        if process.names & patterns.MONITORS or process.parent in found:
            found.add(process.pid)
    return found


def _is_part(process: Process) -> bool:
    return process.name in _LOOP_PARTS or bool(process.names & patterns.MONITORS)
