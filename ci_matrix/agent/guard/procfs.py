"""The command's processes, from /proc. Any of them may end while it is being read."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Collection, Iterator

from ci_matrix.agent.guard.activity import Process

_TICKS = os.sysconf("SC_CLK_TCK")
_MOST_THREADS = 64


class Tree:
    """All that the command started, and nothing else."""

    def __init__(self, root: int, own_pipes: Collection[int]) -> None:
        first = _stat(root)
        self._birth = (first.born, first.pid) if first else (0, root)
        self._own_pipes = {f"pipe:[{inode}]" for inode in own_pipes}
        self._known: dict[tuple[int, int], Process] = {}
        self._previous = self._known
        self._older: set[tuple[str, int]] = set()  # than the command: they need no second look

    def members(self) -> list[Process]:
        """The living ones, parents first."""
        children: dict[int, list[Process]] = {}
        found = []
        for process in self._younger():
            if process.key in self._known or process.parent == os.getpid():
                found.append(process)
            else:
                children.setdefault(process.parent, []).append(process)
        for process in found:  # it grows
            found += children.pop(process.pid, ())
        self._previous, self._known = self._known, {process.key: process for process in found}
        # A process whose main thread alone has ended also reads as a zombie.
        return sorted((p for p in found if p.state not in "ZX" or p.threads > 1), key=lambda p: (p.born, p.pid))

    def sample(self) -> list[Process]:
        """With their counters of input and output."""
        return [self._with_counters(process) for process in self.members()]

    def _younger(self) -> Iterator[Process]:
        with os.scandir("/proc") as entries:
            listed = {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
        self._older &= listed
        for name, inode in listed - self._older:
            process = _stat(int(name))
            if process and process.born < self._birth[0]:
                self._older.add((name, inode))
            elif process and (process.parent != os.getpid() or (process.born, process.pid) >= self._birth):
                yield process

    def _with_counters(self, process: Process) -> Process:
        pid, before = process.pid, self._previous.get(process.key)
        whole, itself = read(pid, "io").split(), read(pid, f"task/{pid}/io").split()
        stdout = link(pid, "fd/1")
        has_run = before is not None and before.cpu != process.cpu
        return process._replace(
            is_runnable=process.state in "RD" or (has_run and process.threads > 1 and _has_runnable_thread(pid)),
            read=int(whole[1]) if whole else 0,
            written=int(whole[3]) if whole else 0,
            written_itself=int(itself[3]) if itself else 0,
            is_piped=stdout.startswith("pipe:") and stdout not in self._own_pipes,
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
        return [path.name for path in Path(f"/proc/{pid}/{folder}").iterdir()]
    return []


def variables(pid: int, names: Collection[str]) -> dict[str, str]:
    """Only the named ones, as the process started with them."""
    pairs = (os.fsdecode(entry).partition("=") for entry in read(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in pairs if name in names}


def command_line(pid: int) -> str:
    return read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()


def state(pid: int) -> str:
    process = _stat(pid)
    return process.state if process else "X"


def _stat(pid: int) -> Process | None:
    head, _, rest = read(pid, "stat").rpartition(b") ")
    fields = rest.split()
    if len(fields) < 20:
        return None
    born = int(fields[19])
    return Process(
        pid,
        parent=int(fields[1]),
        group=int(fields[2]),
        name=head.partition(b"(")[2].decode(errors="replace"),
        state=fields[0].decode(),
        born=born,
        started=born / _TICKS - (time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()),
        cpu=(int(fields[11]) + int(fields[12])) / _TICKS,
        children_cpu=(int(fields[13]) + int(fields[14])) / _TICKS,
        children_faults=int(fields[8]),
        major_faults=int(fields[9]),
        threads=int(fields[17]),
    )


def _has_runnable_thread(pid: int) -> bool:
    stats = (read(pid, f"task/{thread}/stat") for thread in entries(pid, "task")[:_MOST_THREADS])
    return any(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats)
