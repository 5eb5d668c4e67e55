"""Bytes moved by the command's TCP connections. /proc/PID/io misses `recv`, and so a download to memory."""

from __future__ import annotations

import socket
import struct
from typing import Iterable, Iterator

from ci_matrix.agent.guard import procfs

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ESTABLISHED, _INET_DIAG_INFO = 1 << 1, 2
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 68, 72, 120
_MOST_DESCRIPTORS = 1024


def connections(pids: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Sent and received, by inode. Empty where the kernel does not tell."""
    links = (procfs.link(pid, f"fd/{name}") for pid in pids for name in procfs.entries(pid, "fd")[:_MOST_DESCRIPTORS])
    ours = {int(link[len("socket:[") : -1]) for link in links if link.startswith("socket:[")}
    try:
        families = (socket.AF_INET, socket.AF_INET6) if ours else ()
        return {inode: moved for family in families for inode, moved in _established(family) if inode in ours}
    except (OSError, struct.error):
        return {}


def _established(family: int) -> Iterator[tuple[int, tuple[int, int]]]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ESTABLISHED)
    header = struct.pack("=IHHII", _HEADER + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "=IH10x"):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                info = dict(_records(message[_ATTRIBUTES_AT:], "=HH")).get(_INET_DIAG_INFO, b"")
                sent, received = struct.unpack_from("=QQ", info, _BYTES_AT)
                yield struct.unpack_from("=I", message, _INODE_AT)[0], (sent, received)


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes both start with a length and a type."""
    position, size = 0, struct.calcsize(header)
    while position + size <= len(data):
        length, kind = struct.unpack_from(header, data, position)
        yield kind, data[position + size : position + length]
        position += max(size, (length + 3) & ~3)
