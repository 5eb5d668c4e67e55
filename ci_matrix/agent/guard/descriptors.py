"""Reads what the command's processes hold open, at a cost that does not grow with the number of their files."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from dataclasses import dataclass, field
from typing import Collection, Iterator, NamedTuple, Sequence, Tuple

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Process

_EACH_SAMPLE = 1000  # descriptors
_EACH_PROCESS = 4096
_MOST_FILES = 64  # of one process, whose positions and locks are read
_NO_FILES = ("/proc/", "/sys/")

FileKey = Tuple[int, int]  # the device and the inode


def file_key(status: os.stat_result) -> FileKey:
    return status.st_dev, status.st_ino


class OpenFile(NamedTuple):
    path: str  # through /proc, which also reaches a file that has no name
    name: str
    status: os.stat_result
    since: float  # when its process was last looked at, as time.time()
    pid: int = 0

    @property
    def key(self) -> FileKey:
        return file_key(self.status)


class HeldFile(NamedTuple):
    key: FileKey
    position: int
    is_locked: bool  # through this descriptor


@dataclass
class Descriptors:
    """What one process holds. Pipes and sockets are known by their inodes."""

    stdin: int | None = None  # if that is a pipe
    standard_outputs: set[int] = field(default_factory=set)  # the pipes among stdout and stderr
    other_outputs: set[str] = field(default_factory=set)  # the sockets and terminals among them, by name
    read_pipes: set[int] = field(default_factory=set)
    written_pipes: set[int] = field(default_factory=set)
    sockets: set[int] = field(default_factory=set)
    files: list[str] = field(default_factory=list)  # the numbers of those that may be regular files
    has_other_channels: bool = False  # such as an eventfd or a terminal
    discards_output: bool = False  # its stdout or stderr is /dev/null

    @property
    def can_talk(self) -> bool:
        """Whether its writes may have gone to another process, or to itself."""
        return bool(self.written_pipes or self.sockets or self.has_other_channels)


def held_files(pid: int, numbers: Sequence[str]) -> Iterator[HeldFile]:
    """Reads the state of the regular files among the last of these descriptors."""
    for number in numbers[-_MOST_FILES:]:
        with contextlib.suppress(OSError, IndexError):
            status, info = os.stat(f"/proc/{pid}/fd/{number}"), procfs.read(pid, f"fdinfo/{number}")  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                yield HeldFile(file_key(status), int(info.split()[1]), b"\nlock:" in info)


class DescriptorTable:
    def __init__(self, screen: Collection[int], started: float) -> None:
        """`screen` holds the guard's own pipes, and `started` is a time.time()."""
        self.by_pid: dict[int, Descriptors] = {}
        self._screen, self._started = screen, started
        self._read_at: dict[tuple[int, int], float] = {}

    def refresh(self, processes: Sequence[Process], writers: Collection[int]) -> list[OpenFile]:
        """Reads as many as it can afford, writers first and then in turn. Gives the files that those writers hold."""
        self._read_at = {p.key: self._read_at.get(p.key, self._started) for p in processes}
        self.by_pid = {p.pid: self.by_pid[p.pid] for p in processes if p.pid in self.by_pid}
        files: list[OpenFile] = []
        room = _EACH_SAMPLE
        for process in sorted(processes, key=lambda p: (p.pid not in writers, self._read_at[p.key])):
            if room <= 0:
                break
            since, self._read_at[process.key] = self._read_at[process.key], time.time()
            names = procfs.entries(process.pid, "fd")[:_EACH_PROCESS]
            room -= len(names)
            held = self.by_pid[process.pid] = Descriptors()
            for name in names:
                with contextlib.suppress(OSError):
                    self._add(held, files, process.pid, name, since if process.pid in writers else None)
        return files

    def _add(self, held: Descriptors, files: list[OpenFile], pid: int, name: str, since: float | None) -> None:
        path, target = f"/proc/{pid}/fd/{name}", procfs.link(pid, f"fd/{name}")
        if target.startswith("/") and not target.startswith((*_NO_FILES, os.devnull)):
            held.files.append(name)
        if name in ("1", "2") and target.startswith(("socket:[", "/dev/pts/")):
            held.other_outputs.add(target)
        if target.startswith("socket:["):
            held.sockets.add(int(target[len("socket:[") : -1]))
        elif target.startswith("anon_inode:"):
            held.has_other_channels |= "eventfd" in target
        elif target == os.devnull:
            held.discards_output |= name in ("1", "2")
        elif target.startswith("pipe:[") or (since and not target.startswith(_NO_FILES)):
            is_written = bool(os.lstat(path).st_mode & stat.S_IWUSR)
            if not is_written and target.startswith("/"):
                return
            status = os.stat(path)  # noqa: PTH116 - a Path for each of 1,000 descriptors is slow
            if stat.S_ISFIFO(status.st_mode):
                self._add_pipe(held, name, status.st_ino, is_written)
            elif stat.S_ISREG(status.st_mode) and since:
                files.append(OpenFile(path, target, status, since, pid))
            else:
                held.has_other_channels = True

    def _add_pipe(self, held: Descriptors, name: str, inode: int, is_written: bool) -> None:
        if inode in self._screen:
            return
        (held.written_pipes if is_written else held.read_pipes).add(inode)
        if name == "0":
            held.stdin = inode
        elif name in ("1", "2"):
            held.standard_outputs.add(inode)
