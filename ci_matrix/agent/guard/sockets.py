"""Notices traffic on the command's sockets, since /proc/PID/io counts neither `send` nor `recv`."""

from __future__ import annotations

import contextlib
import re
import socket
import struct
from typing import Collection, Iterator, Mapping, NamedTuple

from ci_matrix.agent.guard import patterns, procfs

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_ESTABLISHED, _TIME_WAIT, _LISTEN = 1, 6, 10
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 68, 72, 120
_MOST_THREADS = 16


class _TcpSocket(NamedTuple):
    state: int
    ports: tuple[int, ...]  # its own and its peer's
    inode: int
    moved: int  # bytes, both ways


def traffic_marks(sockets: Mapping[int, Collection[int]]) -> set[object]:
    """Is given each process's sockets by inode. A mark that the last call did not give means traffic since then."""
    ours = {inode for inodes in sockets.values() for inode in inodes}
    listed: list[_TcpSocket] = []
    for family in (socket.AF_INET, socket.AF_INET6) if ours else ():
        with contextlib.suppress(OSError):  # the kernel need not tell
            listed += _tcp_sockets(family)
    served = {each.ports[0] for each in listed if each.state == _LISTEN and each.inode in ours}
    marks: set[object] = {each for each in listed if each.state == _ESTABLISHED and each.inode in ours and each.moved}
    # A request that came and went between two samples leaves its connection behind for a minute.
    marks.update(each for each in listed if each.state == _TIME_WAIT and served.intersection(each.ports))
    counted = {each.inode for each in listed}
    marks.update(mark for pid, inodes in sockets.items() for mark in _receivers(pid, len(set(inodes) - counted)))
    return marks


def _receivers(pid: int, sockets: int) -> Iterator[object]:
    """Other sockets have no counters. But a thread that sleeps on one, and has run meanwhile, has received.

    So may an event loop in the main thread, if it has more sockets than the pair with which it wakes itself.
    """
    for thread in procfs.entries(pid, "task")[:_MOST_THREADS] if sockets else ():
        wait = procfs.read(pid, f"task/{thread}/wchan")
        is_listening = thread == str(pid) and sockets > 2 and re.search(patterns.EVENT_WAITS, wait)
        if is_listening or re.search(patterns.SOCKET_WAITS, wait):
            yield thread, procfs.read(pid, f"task/{thread}/schedstat")


def _tcp_sockets(family: int) -> Iterator[_TcpSocket]:
    states = 1 << _ESTABLISHED | 1 << _TIME_WAIT | 1 << _LISTEN
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    header = struct.pack("=IHHII", _HEADER + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "=IH10x"):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                info = dict(_records(message[_ATTRIBUTES_AT:], "=HH")).get(_INET_DIAG_INFO, b"")
                moved = sum(struct.unpack_from("=QQ", info.ljust(_BYTES_AT + 16, b"\0"), _BYTES_AT))
                (inode,) = struct.unpack_from("=I", message, _INODE_AT)
                yield _TcpSocket(message[1], struct.unpack_from("!HH", message, 4), inode, moved)


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes both start with a length and a type."""
    position, size = 0, struct.calcsize(header)
    while position + size <= len(data):
        length, kind = struct.unpack_from(header, data, position)
        yield kind, data[position + size : position + length]
        position += max(size, (length + 3) & ~3)
