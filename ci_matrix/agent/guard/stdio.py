"""Reads what a program has printed and not yet flushed, which with no terminal can be hours of its output.

It is read from the process's memory, which neither pauses nor changes it. Two buffers are known, both on 64 bits:
glibc's `stdout`, and the text that CPython's files hold back. Where the layout is another, nothing is found.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
import time
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.files import FileChange

# Of `struct _IO_FILE`, which is part of glibc's ABI: the flags, the bounds of unwritten text, and the descriptor.
_FILE = struct.Struct("=I28xQQ64xi")
_MAGIC = 0xFBAD  # the flags' upper half
_LIBC_DATA = rb"(?m)^([0-9a-f]+)-([0-9a-f]+) rw-p .*/libc(?:\.so\.6|-[\d.]+\.so)$"

# Of `textio` in CPython's Modules/_io/textio.c: how an open one begins, and then `pending_bytes` and their count.
_TEXT_FILE_START = struct.pack("=iiq", 1, 0, 8192)  # ok, detached, chunk_size
_TEXT_FILE = struct.Struct("=120xQq")
_OBJECT = struct.Struct("=8xQqQ")  # its type, its length, and a list's items
_ASCII_HEADERS = (40, 48)  # before a string's text, since Python 3.12 and before it
_BYTES_HEADER = 32
_NAMELESS_MEMORY = rb"(?m)^([0-9a-f]+)-([0-9a-f]+) rw-p 0+ 00:00 0 *(?:\[anon:.*)?$"
_STANDARD_STREAMS, _BLOCK, _MOST_BLOCKS = 3, 1 << 20, 16

_MOST_BYTES = 1 << 16
_MOST_PROCESSES = 16
_START_UP_SECONDS = 5  # after which a buffer that was not found will not come

_Memory = Callable[[int, int], bytes]  # takes an address and a size


class _Buffer(NamedTuple):
    pid: int
    address: int
    read: Callable[[_Memory, int], bytes]


class StdoutBuffers:
    def __init__(self) -> None:
        self._buffers: dict[tuple[object, ...], list[_Buffer]] = {}  # by the process and its program
        self._held: dict[_Buffer, bytes] = {}

    def changes(self, processes: Sequence[Process]) -> Iterator[FileChange]:
        """Gives the text that each buffer has gained, as if it were a file."""
        readable = [process for process in processes if _may_hold_output(process)][:_MOST_PROCESSES]
        known, earlier = self._buffers, self._held
        self._buffers, self._held = {}, {}
        for process in readable:
            key = (*process.key, process.name)
            try:
                with _opened_memory(process.pid) as memory:
                    buffers = known[key] if key in known else list(_find_buffers(process.pid, memory))
                    self._held.update((buffer, buffer.read(memory, buffer.address)) for buffer in buffers)
            except (OSError, OverflowError, struct.error):  # it may not be traced, has ended, or is another program now
                continue
            if time.monotonic() - process.started > _START_UP_SECONDS:
                self._buffers[key] = buffers
            for buffer in buffers:
                held, before = self._held[buffer], earlier.get(buffer, b"")
                is_continued = held.startswith(before) and bool(before or not process.written)
                # A flush cuts a line anywhere, and its rest would read as something new.
                text = held[len(before) :] if is_continued else held[held.find(b"\n") + 1 :]
                if text:
                    source = (-buffer.address, process.pid)
                    yield FileChange(source, time.time(), len(text), text, is_rewritten=not is_continued)


def _may_hold_output(process: Process) -> bool:
    """Shells flush each line. The memory of one that is stuck in a driver may be locked."""
    return process.state in "RS" and process.name not in patterns.SHELLS


@contextlib.contextmanager
def _opened_memory(pid: int) -> Iterator[_Memory]:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as file:
        yield lambda address, size: os.pread(file.fileno(), min(size, _BLOCK), address) if size > 0 else b""


def _find_buffers(pid: int, memory: _Memory) -> Iterator[_Buffer]:
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    yield from (_Buffer(pid, address, _unflushed_in_c) for address in _find_stdout(maps, memory))
    if procfs.is_python(pid):
        yield from (_Buffer(pid, address, _unflushed_in_python) for address in _find_text_files(maps, memory))


def _areas(pattern: bytes, maps: bytes) -> list[range]:
    return [range(int(start, 16), int(end, 16)) for start, end in re.findall(pattern, maps)]


def _find_stdout(maps: bytes, memory: _Memory) -> Iterator[int]:
    for area in _areas(_LIBC_DATA, maps)[:1]:
        data = memory(area.start, min(len(area), _MOST_BYTES))
        for offset in range(0, len(data) - _FILE.size, 8):
            flags, _, _, descriptor = _FILE.unpack_from(data, offset)
            if (flags >> 16, descriptor) == (_MAGIC, 1):
                yield area.start + offset
                return


def _unflushed_in_c(memory: _Memory, address: int) -> bytes:
    _, start, end, _ = _FILE.unpack(memory(address, _FILE.size))
    return memory(start, min(end - start, _MOST_BYTES))


def _find_text_files(maps: bytes, memory: _Memory) -> list[int]:
    """Python makes its standard streams as it starts, in its first memory, which Linux places highest."""
    areas = reversed(_areas(_NAMELESS_MEMORY, maps))
    blocks = (
        range(max(end - _BLOCK, area.start), end) for area in areas for end in range(area.stop, area.start, -_BLOCK)
    )
    found: list[int] = []
    for block in itertools.islice(blocks, _MOST_BLOCKS):
        data = memory(block.start, len(block))
        found += [block.start + each.start() for each in re.finditer(re.escape(_TEXT_FILE_START), data)]
        if len(found) >= _STANDARD_STREAMS:
            break
    return found[: 2 * _STANDARD_STREAMS]


def _unflushed_in_python(memory: _Memory, address: int) -> bytes:
    """The pieces must add up to their count, which they do not where the layout is another, or while they change."""
    pending, count = _TEXT_FILE.unpack(memory(address, _TEXT_FILE.size))
    with contextlib.suppress(OSError, OverflowError, IndexError, RecursionError, struct.error):
        text = b"".join(_pieces(memory, pending, count)) if pending and 0 < count <= _MOST_BYTES else b""
        return text if len(text) == count else b""
    return b""


def _pieces(memory: _Memory, address: int, most: int) -> Iterator[bytes]:
    """Yields the text of a `bytes`, of a `str` in ASCII, or of a list of those."""
    kind, length, items = _OBJECT.unpack(memory(address, _OBJECT.size))
    name = memory(_OBJECT.unpack(memory(kind, _OBJECT.size))[2], 6).partition(b"\0")[0]  # a type's name lies there
    if not 0 < length <= most:
        return
    if name == b"list":
        for item in struct.unpack(f"={length}Q", memory(items, 8 * length)):
            yield from _pieces(memory, item, most)
    elif name == b"bytes":
        yield memory(address + _BYTES_HEADER, length)
    elif name == b"str":
        # The longer header ends in a pointer that is null.
        texts = (memory(address + header, length) for header in _ASCII_HEADERS)
        yield next((text for text in texts if text[0]), b"")
