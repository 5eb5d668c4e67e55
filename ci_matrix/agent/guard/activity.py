"""Tells from the counters of a tree of processes whether it may be working. This module is pure.

Counters cannot tell a spin from a computation, so that is all that it can tell.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

# Shares of a core. A poll that starts Python each time takes about 0.2, all of it in short-lived children.
_OWN_CPU = 0.05  # enough to feed a device
_POOL_CPU, _POOL_MEMBER_CPU = 0.3, 0.03
_CHILDREN_CPU = 0.45
_TICK = 0.01  # seconds, by which a count of CPU time may be off
# Bytes a second. A poll reads a status file, or starts a program that answers in a few lines.
_READS = 500_000
_CHILDREN_WRITES = 100_000


class Process(NamedTuple):
    pid: int
    parent: int = 0
    name: str = ""  # as it calls itself, which may be with its arguments; for messages, see `program`
    state: str = "S"
    born: int = 0  # in the kernel's ticks; with the pid, it tells one process from any other
    started: float = 0.0  # on the samples' clock
    cpu: float = 0.0  # seconds
    children_cpu: float = 0.0  # of those that it has waited for
    children_faults: int = 0  # rises with each such child, however brief
    major_faults: int = 0
    threads: int = 1
    is_fork: bool = False  # it still runs the program of the process that forked it
    is_runnable: bool = False  # a thread has a core, waits for one or for a disk, or ran during the look
    read: int = 0  # bytes, its ended children's included
    written: int = 0
    written_itself: int = 0  # by its main thread
    stored: int = 0  # bytes of files that it has changed on a disk, its ended children's included
    is_opaque: bool = False  # those counters are not ours to read, as under `sudo`
    exit_status: int | None = None  # as `waitpid` gives it, while the process is a zombie
    executable: str = ""  # the name of a file that it is known to run

    @property
    def program(self) -> str:
        """Names it for a message. Its own `name` will not do, since a job can put anything there."""
        return self.executable or "a program"

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.born


class Waker(NamedTuple):
    """A Python that has woken since the last sample, and so may have printed into its buffer."""

    pid: int | None  # None in a container that the step has started
    name: str
    is_main_thread: bool


class Sample(NamedTuple):
    at: float
    processes: Sequence[Process] | None  # None where they could not be read
    work: str | None = None  # any sign since the last sample, such as traffic, in words that complete "although ..."
    wakers: Sequence[Waker] = ()


class Work(NamedTuple):
    what: str  # completes "although ..."
    spinners: tuple[int, ...] = ()  # the pids, where CPU use is the only sign and a stack could tell more


_BRIEF_WORK = Work("short-lived processes keep using the CPU")


def find_work(window: Sequence[Sample]) -> Work | None:
    """None if the processes were idle or only polling, from the first sample to the last."""
    first, last = window[0], window[-1]
    if first.processes is None or last.processes is None:
        return Work("its processes cannot be read")
    seconds = last.at - first.at
    earlier = {process.key: process for process in first.processes}
    lasting = [(earlier[now.key], now) for now in last.processes if now.key in earlier]
    moving = last.work or next(_moving_data(lasting, seconds), None)
    if moving:
        return Work(moving)

    # On a crowded machine a computation gets little CPU, but it never sleeps.
    runnable = [_runnable(sample) for sample in window]
    shares = {now: (now.cpu - before.cpu) / seconds for before, now in lasting}
    own = sum(shares.values())
    children = (_cpu(last.processes) - _cpu(first.processes)) / seconds - own
    brief = set.union(*runnable) - {now.key for now in shares}
    between = runnable[1:-1] or runnable
    if children >= _CHILDREN_CPU or all(keys & brief for keys in between):
        return _BRIEF_WORK
    least = _OWN_CPU + _TICK / seconds
    busy = [now for now, share in shares.items() if share >= least or all(now.key in keys for keys in runnable)]
    pool = [now for now, share in shares.items() if share >= _POOL_MEMBER_CPU]
    if sum(shares[now] for now in pool) >= _POOL_CPU and not busy:
        busy = pool
    if not busy:
        # A parent and its children may take turns, as `make` and a compiler do, so that none is always runnable.
        has_reaped = any(now.children_faults != before.children_faults for before, now in lasting)
        return _BRIEF_WORK if all(between) and (has_reaped or any(keys & brief for keys in between)) else None
    doing = "waits for a disk or a driver" if busy[0].state == "D" else "keeps using the CPU"
    return Work(f"{busy[0].program} {doing}", tuple(now.pid for now in busy))


def has_just_woken(window: Sequence[Sample]) -> bool:
    """Whether a process wanted a core in both of the last samples, which may be the start of work or of its exit."""
    return bool(_runnable(window[-1]) & _runnable(window[-2]))


def _runnable(sample: Sample) -> set[tuple[int, int]]:
    return {process.key for process in sample.processes or () if process.is_runnable}


def _cpu(processes: Sequence[Process]) -> float:
    return sum(process.cpu + process.children_cpu for process in processes)


def _moving_data(lasting: list[tuple[Process, Process]], seconds: float) -> Iterator[str]:
    for before, now in lasting:
        if before.is_opaque and now.is_opaque:
            yield f"{now.program} belongs to another user, so the guard cannot see what it writes"
        elif now.children_faults != before.children_faults:
            # Starting a program reads megabytes, so reads say nothing here.
            if now.written - before.written >= _CHILDREN_WRITES * seconds:
                yield "short-lived processes keep writing"
        elif now.read - before.read >= _READS * seconds or now.major_faults - before.major_faults >= 10 * seconds:
            yield f"{now.program} keeps reading"
