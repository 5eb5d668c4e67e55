"""Reads what a C program has printed and not yet flushed, which with no terminal can be 4 kB, or hours of its output.

It is read from the process's memory, which neither pauses nor changes it. Only 64-bit glibc's layout is known.
"""

from __future__ import annotations

import os
import re
import struct
import time
from pathlib import Path
from typing import Iterator, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.files import FileChange

# Of `struct _IO_FILE`, which is part of glibc's ABI: the flags, the bounds of unwritten text, and the descriptor.
_FILE = struct.Struct("=I28xQQ64xi")
_MAGIC = 0xFBAD  # the flags' upper half
_LIBC_DATA = rb"(?m)^([0-9a-f]+)-([0-9a-f]+) rw-p .*/libc(?:\.so\.6|-[\d.]+\.so)$"
_MOST_BYTES = 1 << 16
_MOST_PROCESSES = 16


class StdoutBuffers:
    def __init__(self) -> None:
        self._addresses: dict[tuple[int, int], int] = {}
        self._held: dict[tuple[int, int], bytes] = {}

    def changes(self, processes: Sequence[Process]) -> Iterator[FileChange]:
        """Gives the text that each buffer has gained, as if it were a file."""
        readable = [process for process in processes if _may_hold_output(process)][:_MOST_PROCESSES]
        addresses, earlier = self._addresses, self._held
        self._addresses, self._held = {}, {}
        for process in readable:
            try:
                address = self._addresses[process.key] = addresses.get(process.key) or _find_stdout(process.pid)
                held = self._held[process.key] = _unflushed(process.pid, address) if address else b""
            except (OSError, OverflowError, struct.error):  # it may not be traced, has ended, or is another program now
                self._addresses.pop(process.key, None)
                continue
            before = earlier.get(process.key, b"")
            is_continued = held.startswith(before) and bool(before or not process.written)
            # A flush cuts a line anywhere, and its rest would read as something new.
            text = held[len(before) :] if is_continued else held[held.find(b"\n") + 1 :]
            if text:
                yield FileChange((-1, process.pid), time.time(), len(text), text, is_rewritten=not is_continued)


def _may_hold_output(process: Process) -> bool:
    """Shells flush each line, and Python is made to. The memory of one that is stuck in a driver may be locked."""
    return process.state in "RS" and not (process.name in patterns.SHELLS or re.match(patterns.PYTHONS, process.name))


def _find_stdout(pid: int) -> int:
    """Gives 0 where there is none to be found."""
    segment = re.search(_LIBC_DATA, Path(f"/proc/{pid}/maps").read_bytes())
    start, end = (int(segment[1], 16), int(segment[2], 16)) if segment else (0, 0)
    data = _memory(pid, start, end)
    for offset in range(0, len(data) - _FILE.size, 8):
        flags, _, _, descriptor = _FILE.unpack_from(data, offset)
        if (flags >> 16, descriptor) == (_MAGIC, 1):
            return start + offset
    return 0


def _unflushed(pid: int, address: int) -> bytes:
    _, start, end, _ = _FILE.unpack(_memory(pid, address, address + _FILE.size))
    return _memory(pid, start, end)


def _memory(pid: int, start: int, end: int) -> bytes:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), min(max(end - start, 0), _MOST_BYTES), start)
