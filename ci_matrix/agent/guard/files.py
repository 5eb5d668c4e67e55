"""Follows the files that the command's processes write, and reads what is new in them.

A file that a writer holds open is the command's. One that is opened for each write is looked for in the processes'
folders, and is the command's only as far as their counters show bytes that nothing else explains.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard.descriptors import FileKey, OpenFile, file_key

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


class FileChange(NamedTuple):
    key: FileKey
    at: float  # as time.time()
    size: int  # the bytes written
    text: bytes | None  # the last of them, or None where they are not text
    is_rewritten: bool = False
    new_name: str | None = None  # where this is the first that is heard of the file


@dataclass
class _Followed:
    name: str
    size: int = 0
    changed_ns: int = 0
    anchor: bytes = b""
    doubts: int = 0  # in a shared folder, how many more times in a row its growth must match the command's bytes
    is_heard_of: bool = False
    is_log: bool = False  # it is a process's stdout or stderr, and has a log's name


class Files:
    def __init__(self, ignored: Collection[FileKey], started: float) -> None:
        """`ignored` holds the files that the guard writes itself, and `started` is a time.time()."""
        self._ignored = ignored
        self._followed: dict[FileKey, _Followed] = {}
        self._searched_at = started
        self._room = 0

    def changes(self, held: Sequence[OpenFile], written: int, folders: Iterable[str]) -> list[FileChange]:
        """`written` is what the processes have written since the last call, to anything but the screen."""
        self._room = _READ_EACH_SAMPLE
        found: list[FileChange] = []
        for file in held:
            is_fresh = file.status.st_size and file.status.st_mtime >= file.since - _COARSE_CLOCK
            if is_fresh or file.key in self._followed:
                found += self._change(file.path, file.name, file.status, None)
        spare = written - sum(change.size for change in found)
        for name, status, is_shared in self._closed_files(folders) if spare > 0 else ():
            for change in self._change(name, name, status, spare, is_shared):
                found.append(change)
                spare -= change.size
            if spare <= 0:
                break
        return found

    def log_tails(self) -> dict[str, str]:
        """Gives the end of each file that output was last redirected to, by name."""
        tails = {}
        for file in [file for file in self._followed.values() if file.is_log][-_MOST_TAILS:]:
            data = _read(file.name, file.size, min(file.size, _READ_EACH_FILE))
            if _is_text(data):
                # A secret that was cut in two could not be recognised.
                whole_lines = data if len(data) == file.size else data.partition(b"\n")[2]
                tails[file.name] = whole_lines.decode(errors="replace")
        return tails

    def _closed_files(self, folders: Iterable[str]) -> Iterator[tuple[str, os.stat_result, bool]]:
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
        """Gives the file's change if it is the command's. `spare` is None for a file that a writer holds."""
        key = file_key(status)
        before = self._followed.get(key) or _Followed(name, doubts=_MATCHES_TO_TRUST * is_shared)
        if key in self._ignored or (status.st_size, status.st_mtime_ns) == (before.size, before.changed_ns):
            return
        if before.name != name and spare is not None:  # moved into place, or a new file with an old inode
            before = _Followed(name, doubts=before.doubts)
        is_rewritten = status.st_size <= before.size or _read(path, before.size, len(before.anchor)) != before.anchor
        size = status.st_size if is_rewritten else status.st_size - before.size
        fits = spare is None or _fits(size, spare, is_rewritten, bool(before.doubts))
        doubts = 0 if spare is None or not before.doubts else before.doubts - 1 if fits else _MATCHES_TO_TRUST
        is_ours = fits and not doubts
        data = _read(path, status.st_size, min(size, max(min(self._room, _READ_EACH_FILE), _SMALL) * is_ours))
        self._room -= len(data)
        self._followed.pop(key, None)
        self._followed[key] = _Followed(
            name,
            status.st_size,
            status.st_mtime_ns,
            _read(path, status.st_size, min(status.st_size, _ANCHOR)),
            doubts,
            before.is_heard_of or bool(is_ours and size),
            before.is_log or (path.endswith(("/fd/1", "/fd/2")) and name.endswith(_LOG_NAMES)),
        )
        if len(self._followed) > _MOST_FOLLOWED:
            del self._followed[next(iter(self._followed))]
        if is_ours and size:
            new_name = name if status.st_nlink and not before.is_heard_of else None
            ending = b"\n" * (is_rewritten or (spare is not None and size == status.st_size))  # it was written whole
            yield FileChange(
                key, status.st_mtime, size, data + ending if _is_text(data) else None, is_rewritten, new_name
            )


def _fits(size: int, spare: int, is_rewritten: bool, must_match: bool) -> bool:
    """Counters are read a moment before files are, so a file may have grown by more than they show."""
    if must_match:
        return size == spare or (is_rewritten and size > 0 and spare % size == 0)
    return size <= 2 * spare


def _search(roots: Collection[str], since: float) -> Iterator[tuple[str, os.stat_result]]:
    """Finds files changed since then. The newest folders come first, since a run makes the folders for its output."""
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


def _read(path: str, end: int, size: int) -> bytes:
    """Reads the bytes before `end`, or none if the file cannot be read."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return os.pread(descriptor, size, end - size)
        finally:
            os.close(descriptor)
    return b""


def _is_text(data: bytes) -> bool:
    """Text has lines, and few bytes that are no characters."""
    end = data[-_SMALL:]
    has_lines = len(end) < _SMALL or b"\n" in end or b"\r" in end
    return (
        bool(end) and has_lines and b"\0" not in end and end.decode(errors="replace").count("\ufffd") <= len(end) / 20
    )
