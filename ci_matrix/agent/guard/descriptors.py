"""Reads what the command's processes hold open: their files, pipes and sockets."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import time
from dataclasses import dataclass, field
from typing import Collection, Iterator, NamedTuple, Sequence, Tuple

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process

_EACH_SAMPLE = 1000  # descriptors
_EACH_PROCESS = 4096
_MOST_FILES = 64  # of one process, whose positions and locks are read
_NO_FILES = ("/proc/", "/sys/")

FileKey = Tuple[int, int]  # the device and the inode

# From linux/sock_diag.h, inet_diag.h, unix_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_UDIAG_SHOW_PEER, _UNIX_DIAG_PEER = 4, 2
_ESTABLISHED, _TIME_WAIT, _LISTEN = 1, 6, 10
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 68, 72, 120
_UNIX_INODE_AT, _UNIX_ATTRIBUTES_AT = 4, 16


def file_key(status: os.stat_result) -> FileKey:
    return status.st_dev, status.st_ino


class OpenFile(NamedTuple):
    """Describes a regular file that a process holds open for writing."""

    path: str  # through /proc, which also reaches a file that has no name
    name: str
    status: os.stat_result
    since: float  # when its process was last looked at, as time.time()
    pid: int = 0

    @property
    def key(self) -> FileKey:
        return file_key(self.status)


class HeldFile(NamedTuple):
    """Describes where a process stands in a regular file that it holds open."""

    key: FileKey
    position: int
    is_locked: bool  # through this descriptor


@dataclass
class Descriptors:
    """Holds what one process has open. Pipes and sockets are known by their inodes."""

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
        """Says whether its writes may have gone to another process, or to itself."""
        return bool(self.written_pipes or self.sockets or self.has_other_channels)


def held_files(pid: int, numbers: Sequence[str]) -> Iterator[HeldFile]:
    """Yields the state of each regular file among the last of these descriptors."""
    for number in numbers[-_MOST_FILES:]:
        with contextlib.suppress(OSError, IndexError):
            status, info = os.stat(f"/proc/{pid}/fd/{number}"), procfs.read(pid, f"fdinfo/{number}")  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                yield HeldFile(file_key(status), int(info.split()[1]), b"\nlock:" in info)


class DescriptorTable:
    """Keeps the descriptors of each process, at a cost that does not grow with their number."""

    def __init__(self, screen: Collection[int], started: float) -> None:
        """Takes the inodes of the guard's own pipes, and when the command `started`, as a time.time()."""
        self.by_pid: dict[int, Descriptors] = {}
        self._screen, self._started = screen, started
        self._read_at: dict[tuple[int, int], float] = {}

    def refresh(self, processes: Sequence[Process], writers: Collection[int]) -> list[OpenFile]:
        """Reads as many processes as it can afford, writers first and then in turn. Returns the writers' open files."""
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
        """Adds one descriptor to `held`. With `since`, its process has written, and a file goes to `files` too."""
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


# Sockets


class _TcpSocket(NamedTuple):
    state: int
    ports: tuple[int, ...]  # its own and its peer's
    inode: int
    moved: int  # bytes, both ways


class Connections(NamedTuple):
    """Holds the state of the command's connections. Sockets are known by their inodes."""

    marks: frozenset[object] = frozenset()  # one that the last look did not give means traffic since then
    moved: dict[int, int] = {}  # bytes, by TCP socket  # noqa: RUF012
    leading_out: frozenset[int] = frozenset()  # those whose other end is not the command's


def read_connections(ours: Collection[int]) -> Connections:
    """Asks the kernel about the sockets with these inodes, since /proc/PID/io counts neither `send` nor `recv`."""
    if not ours:
        return Connections()
    listed = [each for family in (socket.AF_INET, socket.AF_INET6) for each in _tcp_sockets(family)]
    served = {each.ports[0] for each in listed if each.state == _LISTEN and each.inode in ours}
    connected = [each for each in listed if each.state == _ESTABLISHED and each.inode in ours]
    # A request that came and went between two samples leaves its connection behind for a minute.
    closed = (each for each in listed if each.state == _TIME_WAIT and served.intersection(each.ports))
    own_ends = {each.ports for each in connected}
    leading_out = {each.inode for each in connected if each.ports[::-1] not in own_ends}
    leading_out.update(inode for inode, peer in _unix_peers() if inode in ours and peer and peer not in ours)
    return Connections(
        frozenset([*(each for each in connected if each.moved), *closed]),
        {each.inode: each.moved for each in connected},
        frozenset(leading_out),
    )


def _tcp_sockets(family: int) -> Iterator[_TcpSocket]:
    states = 1 << _ESTABLISHED | 1 << _TIME_WAIT | 1 << _LISTEN
    for message in _ask_kernel(
        struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    ):
        info = dict(_records(message[_ATTRIBUTES_AT:], "=HH")).get(_INET_DIAG_INFO, b"")
        moved = sum(struct.unpack_from("=QQ", info.ljust(_BYTES_AT + 16, b"\0"), _BYTES_AT))
        (inode,) = struct.unpack_from("=I", message, _INODE_AT)
        yield _TcpSocket(message[1], struct.unpack_from("!HH", message, 4), inode, moved)


def _unix_peers() -> Iterator[tuple[int, int]]:
    """Yields the inode of each connected Unix socket, and its peer's."""
    for message in _ask_kernel(struct.pack("=B3xIII8x", socket.AF_UNIX, 1 << _ESTABLISHED, 0, _UDIAG_SHOW_PEER)):
        peer = dict(_records(message[_UNIX_ATTRIBUTES_AT:], "=HH")).get(_UNIX_DIAG_PEER, bytes(4))
        yield struct.unpack_from("=I", message, _UNIX_INODE_AT)[0], struct.unpack("=I", peer)[0]


def _ask_kernel(request: bytes) -> Iterator[bytes]:
    """Yields the kernel's message on each socket, or none where it will not tell."""
    header = struct.pack("=IHHII", _HEADER + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "=IH10x"):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield message


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Yields the type and the body of each netlink message or attribute. Both start with a length and a type."""
    position, size = 0, struct.calcsize(header)
    while position + size <= len(data):
        length, kind = struct.unpack_from(header, data, position)
        yield kind, data[position + size : position + length]
        position += max(size, (length + 3) & ~3)
