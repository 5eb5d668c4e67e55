"""What a tree of processes is doing, told from its counters. Pure.

Counters cannot tell a spin from a computation, so the answer is only whether it may be working.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns

# Shares of a core. A poll that starts Python each time takes about 0.2, all of it in short-lived children.
_OWN_CPU = 0.1
_POOL_CPU, _POOL_MEMBER_CPU = 0.3, 0.03
_CHILDREN_CPU = 0.45
# Bytes a second. A poll reads a status file, writes a log line, or asks and is answered.
_WRITES = 2_000
_READS = 500_000
_CHILDREN_WRITES = 100_000
_ONE_WAY = 200
_BOTH_WAYS = 100_000


class Process(NamedTuple):
    pid: int
    parent: int = 0
    group: int = 0
    name: str = ""
    state: str = "S"
    born: int = 0  # in the kernel's ticks; with the pid, it tells one process from any other
    started: float = 0.0  # on the samples' clock
    cpu: float = 0.0  # seconds
    children_cpu: float = 0.0  # of those that it has waited for
    children_faults: int = 0  # rises with each such child, however brief
    major_faults: int = 0
    threads: int = 1
    is_runnable: bool = False  # a thread has a core, or waits for one or for a disk
    read: int = 0  # bytes, its ended children's included
    written: int = 0
    written_itself: int = 0  # by its main thread
    is_piped: bool = False  # its stdout is a pipe to another process, which may hold lines back

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.born


@dataclass(frozen=True)
class Sample:
    at: float
    processes: Sequence[Process] | None  # None where they could not be read
    output: int = 0  # bytes that the guard has seen so far
    connections: dict[int, tuple[int, int]] = field(default_factory=dict)  # bytes sent and received


class Work(NamedTuple):
    what: str  # completes "although ..."
    spinners: tuple[int, ...] = ()  # the pids, where CPU use is the only sign and a stack could tell more


def find_work(window: Sequence[Sample]) -> Work | None:
    """None if the processes were idle or only polling, from the first sample to the last."""
    first, last = window[0], window[-1]
    if first.processes is None or last.processes is None:
        return Work("its processes cannot be read")
    seconds = last.at - first.at
    earlier = {process.key: process for process in first.processes}
    lasting = [(earlier[now.key], now) for now in last.processes if now.key in earlier]
    for _, now in lasting:
        if re.fullmatch(patterns.REMOTE_CLIENTS, now.name):
            return Work(f"{now.name} may be running work that the guard cannot see")
    moving = next(_moving_data(first, last, lasting), None)
    if moving:
        return Work(moving)

    # On a crowded machine a computation gets little CPU, but it never sleeps.
    runnable = [{process.key for process in sample.processes or () if process.is_runnable} for sample in window]
    shares = {now: (now.cpu - before.cpu) / seconds for before, now in lasting}
    own = sum(shares.values())
    children = (_cpu(last.processes) - _cpu(first.processes)) / seconds - own
    brief = set.union(*runnable) - {now.key for now in shares}
    if children >= _CHILDREN_CPU or all(keys & brief for keys in runnable[1:-1] or runnable):
        return Work("short-lived processes keep using the CPU")
    busy = [now for now, share in shares.items() if share >= _OWN_CPU or all(now.key in keys for keys in runnable)]
    pool = [now for now, share in shares.items() if share >= _POOL_MEMBER_CPU]
    if sum(shares[now] for now in pool) >= _POOL_CPU and not busy:
        busy = pool
    if not busy:
        return None
    doing = "waits for a disk or a driver" if busy[0].state == "D" else "keeps using the CPU"
    return Work(f"{busy[0].name} {doing}", tuple(now.pid for now in busy))


def _cpu(processes: Sequence[Process]) -> float:
    return sum(process.cpu + process.children_cpu for process in processes)


def _moving_data(first: Sample, last: Sample, lasting: list[tuple[Process, Process]]) -> Iterator[str]:
    seconds, output = last.at - first.at, last.output - first.output
    for before, now in lasting:
        written = now.written - before.written - 2 * output  # tee writes each line twice
        if now.is_piped and written > 0:
            yield f"{now.name} writes to a pipe that holds its output back"
        if now.children_faults != before.children_faults:
            # Starting a program reads megabytes, so reads say nothing here.
            if written >= _CHILDREN_WRITES * seconds:
                yield "short-lived processes keep writing"
        elif written >= _WRITES * seconds:
            yield f"{now.name} keeps writing"
        elif now.read - before.read >= _READS * seconds or now.major_faults - before.major_faults >= 10 * seconds:
            yield f"{now.name} keeps reading"
    for connection in first.connections.keys() & last.connections.keys():
        less, more = sorted(b - a for a, b in zip(first.connections[connection], last.connections[connection]))
        if more >= (_BOTH_WAYS if less else _ONE_WAY) * seconds:
            yield "data keeps moving over the network"
