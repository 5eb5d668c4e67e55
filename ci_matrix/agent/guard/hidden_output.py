"""Reads the output that does not reach the screen: what goes to files, and what waits in a buffer."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import re
import stat
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection, Iterable, Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.descriptors import FileKey, OpenFile, file_key
from ci_matrix.agent.guard.procfs import Process

_MOST_FOLLOWED = 256
_READ_EACH_SAMPLE, _READ_EACH_FILE = 1 << 19, 1 << 16  # bytes
_ANCHOR = 64  # bytes before a file's old end, which tell whether it has grown or been written anew
_SMALL = 4096
_SEARCHED, _SEARCHED_EACH_FOLDER = 1500, 1000  # entries
_NOT_SEARCHED = ("/proc", "/sys", "/dev", "/.git")
# Other jobs write there too.
_SHARED = {*(os.environ.get(name) or "/" for name in ("TMPDIR", "RUNNER_TEMP")), "/tmp", "/dev/shm", "/"}
_COARSE_CLOCK = 0.02  # by which a file's time may lag
_MATCHES_TO_TRUST = 3
_MOST_TAILS = 8
_LOG_NAMES = (".log", ".out", ".err")  # other output may be a key or a configuration, which must not be uploaded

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


class FileChange(NamedTuple):
    """Describes what has been written to one file, or to one buffer, since the last sample."""

    key: FileKey
    at: float  # as time.time()
    size: int  # the bytes written
    text: bytes | None  # the last of them, or None where they are not text
    is_rewritten: bool = False
    new_name: str | None = None  # where this is the first that is heard of the file


@dataclass
class _Followed:
    """Holds a file's state at the last sample."""

    name: str
    size: int = 0
    changed_ns: int = 0
    anchor: bytes = b""
    doubts: int = 0  # in a shared folder, how many more times in a row its growth must match the command's bytes
    is_reported: bool = False
    is_log: bool = False  # it is a process's stdout or stderr, and has a log's name


class WrittenFiles:
    """Follows the files that the command's processes write, and reads what is new in them.

    A file that a writer holds open is the command's. One that is opened for each write is looked for in the
    processes' folders, and is the command's only as far as their counters show bytes that nothing else explains.
    """

    def __init__(self, ignored: Collection[FileKey], started: float) -> None:
        """Takes the files that the guard writes itself, and when the command `started`, as a time.time()."""
        self._ignored = ignored
        self._followed: dict[FileKey, _Followed] = {}
        self._searched_at = started
        self._room = 0

    def changes(self, held: Sequence[OpenFile], written: int, folders: Iterable[str]) -> list[FileChange]:
        """Returns what is new in the command's files: in those that are `held` open, and in others within `folders`.

        `written` is what the processes have written since the last call, to anything but the screen.
        """
        self._room = _READ_EACH_SAMPLE
        found: list[FileChange] = []
        for file in held:
            is_fresh = file.status.st_size and file.status.st_mtime >= file.since - _COARSE_CLOCK
            if is_fresh or file.key in self._followed:
                found += self._change(file.path, file.name, file.status, None)
        spare = written - sum(change.size for change in found)
        if spare <= 0:
            return found
        for name, status, is_shared in self._closed_files(folders):
            for change in self._change(name, name, status, spare, is_shared):
                found.append(change)
                spare -= change.size
            if spare <= 0:
                break
        return found

    def log_tails(self) -> dict[str, str]:
        """Returns the end of each file that output was last redirected to, by name."""
        tails = {}
        for file in [file for file in self._followed.values() if file.is_log][-_MOST_TAILS:]:
            data = _read_before(file.name, file.size, min(file.size, _READ_EACH_FILE))
            if _is_text(data):
                # A secret that was cut in two could not be recognised.
                whole_lines = data if len(data) == file.size else data.partition(b"\n")[2]
                tails[file.name] = whole_lines.decode(errors="replace")
        return tails

    def _closed_files(self, folders: Iterable[str]) -> Iterator[tuple[str, os.stat_result, bool]]:
        """Yields the files that may explain some bytes, the likeliest first, and whether their folder is shared."""
        for key, file in reversed(list(self._followed.items())):
            with contextlib.suppress(OSError):
                status = Path(file.name).stat()
                if file_key(status) == key:
                    yield file.name, status, False
        since, now = self._searched_at - _COARSE_CLOCK, time.time()
        yield from ((name, status, False) for name, status in _search(set(folders) - _SHARED, since))
        yield from ((name, status, True) for name, status in _search(_SHARED - {"/"}, since))
        self._searched_at = now

    def _change(
        self, path: str, name: str, status: os.stat_result, spare: int | None, is_shared: bool = False
    ) -> Iterator[FileChange]:
        """Yields the file's change, if it is the command's.

        `spare` is the number of bytes that nothing has explained yet, or None for a file that a writer holds.
        """
        key = file_key(status)
        before = self._followed.get(key) or _Followed(name, doubts=_MATCHES_TO_TRUST if is_shared else 0)
        if key in self._ignored or (status.st_size, status.st_mtime_ns) == (before.size, before.changed_ns):
            return
        if before.name != name and spare is not None:  # moved into place, or a new file with an old inode
            before = _Followed(name, doubts=before.doubts)
        is_rewritten = (
            status.st_size <= before.size or _read_before(path, before.size, len(before.anchor)) != before.anchor
        )
        size = status.st_size if is_rewritten else status.st_size - before.size
        fits = spare is None or _fits(size, spare, is_rewritten, bool(before.doubts))
        doubts = 0
        if spare is not None and before.doubts:
            doubts = before.doubts - 1 if fits else _MATCHES_TO_TRUST
        is_ours = fits and not doubts
        most = max(min(self._room, _READ_EACH_FILE), _SMALL)
        data = _read_before(path, status.st_size, min(size, most)) if is_ours else b""
        self._room -= len(data)
        self._followed.pop(key, None)
        self._followed[key] = _Followed(
            name,
            status.st_size,
            status.st_mtime_ns,
            _read_before(path, status.st_size, min(status.st_size, _ANCHOR)),
            doubts,
            before.is_reported or bool(is_ours and size),
            before.is_log or (path.endswith(("/fd/1", "/fd/2")) and name.endswith(_LOG_NAMES)),
        )
        if len(self._followed) > _MOST_FOLLOWED:
            del self._followed[next(iter(self._followed))]
        if is_ours and size:
            new_name = name if status.st_nlink and not before.is_reported else None
            was_written_whole = is_rewritten or (spare is not None and size == status.st_size)
            text = data + b"\n" if was_written_whole else data
            yield FileChange(key, status.st_mtime, size, text if _is_text(data) else None, is_rewritten, new_name)


def _fits(size: int, spare: int, is_rewritten: bool, must_match: bool) -> bool:
    """Says whether the unexplained bytes account for a file's growth.

    Counters are read a moment before files are, so a file may have grown by more than they show.
    """
    if must_match:
        return size == spare or (is_rewritten and size > 0 and spare % size == 0)
    return size <= 2 * spare


def _search(roots: Collection[str], since: float) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files changed since then. The newest folders come first, since a run makes those for its output."""
    folders, room = [(-float("inf"), root) for root in sorted(roots)], _SEARCHED
    while folders and room > 0:
        with contextlib.suppress(OSError), os.scandir(heapq.heappop(folders)[1]) as entries:
            for entry in itertools.islice(entries, _SEARCHED_EACH_FOLDER):
                room -= 1
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode) and not entry.path.endswith(_NOT_SEARCHED):
                        heapq.heappush(folders, (-status.st_mtime, entry.path))
                    elif stat.S_ISREG(status.st_mode) and status.st_ctime >= since:
                        yield entry.path, status


def _read_before(path: str, end: int, size: int) -> bytes:
    """Returns the bytes before `end`, or none if the file cannot be read."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return os.pread(descriptor, size, end - size)
        finally:
            os.close(descriptor)
    return b""


def _is_text(data: bytes) -> bool:
    """Says whether the data has lines, and few bytes that are no characters."""
    end = data[-_SMALL:]
    if not end or b"\0" in end:
        return False
    has_lines = len(end) < _SMALL or b"\n" in end or b"\r" in end
    return has_lines and end.decode(errors="replace").count("\ufffd") <= len(end) / 20


# Buffers


class _Buffer(NamedTuple):
    """Says where a buffer lies in a process's memory, and how to read it."""

    pid: int
    address: int
    read: Callable[[_Memory, int], bytes]


class StdoutBuffers:
    """Reads what a program has printed and not yet flushed, which with no terminal can be hours of its output.

    It is read from the process's memory, which neither pauses nor changes it. Two buffers are known, both on 64 bits:
    glibc's `stdout`, and the text that CPython's files hold back. Where the layout is another, nothing is found.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[object, ...], list[_Buffer]] = {}  # by the process and its program
        self._held: dict[_Buffer, bytes] = {}

    def changes(self, processes: Sequence[Process]) -> Iterator[FileChange]:
        """Yields the text that each buffer has gained, as if it were a file."""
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
    return process.has_readable_memory and process.name not in patterns.SHELLS  # a shell flushes each line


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
    """Yields the address of glibc's `stdout`, if it is found."""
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
    """Returns the addresses of Python's standard streams. They are in its first memory, which Linux places highest."""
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
    """Returns the text that a Python file holds back.

    Its pieces must add up to their count, which they do not where the layout is another, or while they change.
    """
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
