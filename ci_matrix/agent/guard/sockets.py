"""Asks the kernel about the command's connections, since /proc/PID/io counts neither `send` nor `recv`."""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import Collection, Iterator, NamedTuple

# From linux/sock_diag.h, inet_diag.h, unix_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_UDIAG_SHOW_PEER, _UNIX_DIAG_PEER = 4, 2
_ESTABLISHED, _TIME_WAIT, _LISTEN = 1, 6, 10
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 68, 72, 120
_UNIX_INODE_AT, _UNIX_ATTRIBUTES_AT = 4, 16


class _TcpSocket(NamedTuple):
    state: int
    ports: tuple[int, ...]  # its own and its peer's
    inode: int
    moved: int  # bytes, both ways


class Connections(NamedTuple):
    """Sockets are known by their inodes."""

    marks: frozenset[object] = frozenset()  # one that the last look did not give means traffic since then
    moved: dict[int, int] = {}  # bytes, by TCP socket  # noqa: RUF012
    leading_out: frozenset[int] = frozenset()  # those whose other end is not the command's


def read_connections(ours: Collection[int]) -> Connections:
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
    for message in _dump(struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)):
        info = dict(_records(message[_ATTRIBUTES_AT:], "=HH")).get(_INET_DIAG_INFO, b"")
        moved = sum(struct.unpack_from("=QQ", info.ljust(_BYTES_AT + 16, b"\0"), _BYTES_AT))
        (inode,) = struct.unpack_from("=I", message, _INODE_AT)
        yield _TcpSocket(message[1], struct.unpack_from("!HH", message, 4), inode, moved)


def _unix_peers() -> Iterator[tuple[int, int]]:
    for message in _dump(struct.pack("=B3xIII8x", socket.AF_UNIX, 1 << _ESTABLISHED, 0, _UDIAG_SHOW_PEER)):
        peer = dict(_records(message[_UNIX_ATTRIBUTES_AT:], "=HH")).get(_UNIX_DIAG_PEER, bytes(4))
        yield struct.unpack_from("=I", message, _UNIX_INODE_AT)[0], struct.unpack("=I", peer)[0]


def _dump(request: bytes) -> Iterator[bytes]:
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
    """Netlink's messages and attributes both start with a length and a type."""
    position, size = 0, struct.calcsize(header)
    while position + size <= len(data):
        length, kind = struct.unpack_from(header, data, position)
        yield kind, data[position + size : position + length]
        position += max(size, (length + 3) & ~3)
