"""Reads the command's processes from /proc. Any of them may end while it is being read."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import time
from typing import Collection, Iterable, Iterator

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_THREADS = 64
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags


class Tree:
    """Finds all that the command started, and nothing else. `helpers` are the guard's own children."""

    def __init__(self, root: int | None, helpers: Collection[int] = ()) -> None:
        self.root = root
        first = stat(root) if root else None
        self._birth = (first.born, first.pid) if first else (0, root or 0)
        self._helpers = helpers
        self._known: dict[tuple[int, int], Process] = {}
        self._sampled: dict[tuple[int, int], Process] = {}
        self._strangers: dict[int, int] = {}  # they need no second look

    def members(self) -> list[Process]:
        """Lists the living ones, parents first."""
        children: dict[int, list[Process]] = {}
        found = []
        for process in self._candidates():
            if process.key in self._known or self._is_root(process):
                found.append(process)
            else:
                children.setdefault(process.parent, []).append(process)
        for process in found:  # it grows
            found += children.pop(process.pid, ())
        found = [process._replace(executable=self._executable(process)) for process in found]
        self._known = {process.key: process for process in found}
        return sorted((p for p in found if p.exit_status is None), key=lambda p: (p.born, p.pid))

    def zombies(self) -> list[Process]:
        """Lists those that had ended at the last look, and that no parent had yet waited for."""
        return [process for process in self._known.values() if process.exit_status is not None]

    def sample(self) -> list[Process]:
        """Lists the living ones with their counters of input and output."""
        members = self.members()
        if not any(p.state in "RD" for p in members) and _marks(members) != _marks(self._sampled.values()):
            members = self._look_again(_marks(members))
        self._sampled = {
            p.key: _with_counters(_with_command(p, self._sampled.get(p.key)), self._sampled.get(p.key)) for p in members
        }
        return list(self._sampled.values())

    def _executable(self, process: Process) -> str:
        known = self._known.get(process.key)
        if known and known.executable and known.name == process.name:
            return known.executable
        return _executable_name(process.pid, process.name)

    def _look_again(self, first: set[object]) -> list[Process]:
        """While /proc is read, one child may end and the next begin, so that a busy tree seems asleep.

        Whatever has changed since the first look has run. Each process is read once more after the second,
        since a child that it listed may have ended after its parent was read.
        """
        return [p._replace(is_runnable=not _marks([stat(p.pid)]) <= first) for p in self.members()]

    def _is_root(self, process: Process) -> bool:
        return process.parent == os.getpid()

    def _candidates(self) -> Iterator[Process]:
        listed = list_processes()
        strangers = self._strangers = dict(self._strangers.items() & listed.items())
        guard, known = os.getpid(), {pid for pid, _ in self._known}
        for pid in sorted(listed.keys() - strangers.keys() - {guard, *self._helpers}):
            process = stat(pid)
            if not process:
                continue
            is_older = process.born < self._birth[0] or (process.parent == guard and (process.born, pid) < self._birth)
            is_engines = process.name in patterns.CONTAINER_KEEPERS
            if is_older or is_engines or (process.parent in strangers and pid not in known):
                strangers[pid] = listed[pid]
            else:
                yield process


def list_processes() -> dict[int, int]:
    """Returns the inode of each pid's folder, which tells when a pid has been used again."""
    with os.scandir("/proc") as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def _executable_name(pid: int, own_name: str) -> str:
    """Returns the name of the file that a process runs.

    It can give itself any name, so `own_name` counts only if a program has it, as `sh` and BusyBox's do.
    """
    folder, _, file = executable_path(pid).rpartition("/")
    paths = (f"{each}/{own_name}" for each in (folder, "/usr/bin", "/bin"))
    return own_name if any(map(os.path.isfile, paths)) else file


def executable_path(pid: int) -> str:
    return link(pid, "exe").replace(" (deleted)", "")


def _marks(processes: Iterable[Process | None]) -> set[object]:
    """Gives what changes when a process starts, wakes, ends or waits for a child."""
    return {process and (process.key, process.state, process.children_faults) for process in processes}


def _with_command(process: Process, before: Process | None) -> Process:
    """Adds what its arguments tell. They are in its memory, which may be locked while it is stuck in a driver."""
    if before and before.command and (before.name, before.is_fork) == (process.name, process.is_fork):
        return process._replace(script=before.script, command=before.command)
    words = arguments(process.pid) if process.state in "RS" else []
    is_interpreter = process.name in patterns.SHELLS or re.fullmatch(patterns.PYTHONS, process.name)
    script = words[1].rpartition("/")[2] if is_interpreter and words[1:] else ""
    return process._replace(script=script, command=hash(tuple(words)) if words else 0)


def _with_counters(process: Process, before: Process | None) -> Process:
    pid, is_runnable = process.pid, process.is_runnable or process.state in "RD"
    whole = [int(count) for count in read(pid, "io").split()[1::2]]
    if len(whole) < 7:
        # One that is ending has no counters either, and keeps those that it had.
        last = before if before and state(pid) in "ZX" else process
        return last._replace(is_runnable=is_runnable, is_opaque=state(pid) not in "ZX")
    is_alone = process.threads == 1 and not process.children_faults
    itself = whole[1] if is_alone else int(b"".join(read(pid, f"task/{pid}/io").split()[3:4]) or 0)
    has_run = before is not None and (before.cpu, before.children_faults) != (process.cpu, process.children_faults)
    return process._replace(
        is_runnable=is_runnable or (has_run and process.threads > 1 and _has_runnable_thread(pid)),
        read=whole[0],
        new_input=whole[4],
        written=whole[1],
        written_itself=itself,
        stored=whole[5] - whole[6],
    )


def read(pid: int, name: str) -> bytes:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 18 if name in ("environ", "cmdline") else 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def entries(pid: int, folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{pid}/{folder}")  # noqa: PTH208 - a Path for each of 1,000 descriptors is slow
    return []


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline")).split("\0")[:-1]


def first_argument(pid: int) -> str:
    return os.fsdecode(read(pid, "cmdline").partition(b"\0")[0])


def interpreter_name(pid: int) -> str:
    """Returns the name of the file that a process runs, or else of its first argument, so it is not for messages."""
    return (executable_path(pid) or first_argument(pid)).rpartition("/")[2]


def is_python(pid: int) -> bool:
    return bool(re.fullmatch(patterns.PYTHONS, interpreter_name(pid)))


def command_line(pid: int) -> str:
    words = read(pid, "cmdline").rstrip(b"\0").decode(errors="replace").split("\0")
    return shlex.join(words) if len(words) > 1 else words[0]  # a process that has renamed itself has one word


def state(pid: int) -> str:
    process = stat(pid)
    return process.state if process else "X"


def has_signal(pid: int, field: str, number: int) -> bool:
    """Whether a mask in the process's status, such as `SigCgt` for the caught ones, holds the signal."""
    mask = read(pid, "status").partition(f"\n{field}:".encode())[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def stat(pid: int) -> Process | None:
    return parse_stat(read(pid, "stat"))


def parse_stat(text: bytes) -> Process | None:
    """Reads the text of /proc/PID/stat, which is empty for a process that has gone."""
    head, _, rest = text.rpartition(b") ")
    fields = rest.split()
    if len(fields) < 31:
        return None
    born = int(fields[19])
    return Process(
        int(head.partition(b" ")[0]),
        parent=int(fields[1]),
        name=head.partition(b"(")[2].decode(errors="replace"),
        state=fields[0].decode(),
        born=born,
        started=born / _TICKS - (time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()),
        cpu=(int(fields[11]) + int(fields[12])) / _TICKS,
        children_faults=int(fields[8]),
        memory=int(fields[21]) * _PAGE,
        ignores_interrupt=bool(int(fields[30]) >> (signal.SIGINT - 1) & 1),
        threads=int(fields[17]),
        is_fork=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        # A process whose main thread alone has ended also reads as a zombie.
        exit_status=int(fields[-1]) if fields[0] in b"ZX" and int(fields[17]) <= 1 else None,
    )


def _has_runnable_thread(pid: int) -> bool:
    stats = (read(pid, f"task/{thread}/stat") for thread in entries(pid, "task")[:_MOST_THREADS])
    return any(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats)
