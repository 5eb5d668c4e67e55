"""Counts what each process has read for the first time. A poll that reads one file again and again gets no further."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Mapping, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Key, Process
from ci_matrix.agent.guard.descriptors import Descriptors, FileKey, HeldFile, held_files
from ci_matrix.agent.guard.repeats import Recent
from ci_matrix.agent.guard.writes import Moved

_MOST_READERS = 8  # in each sample
_POLLS_READS = 400_000  # bytes a second, which a poll's status files and a tracker's look at /proc stay under
_WATCH_SECONDS = 0.02  # for a file that is open only for a moment


@dataclass
class _Reader:
    counted: int = 0
    reads_again: bool = False  # it has gone back to a file that it had read, and to no new one since
    is_doubted: bool = False  # it has read much, and no file that it held showed where
    positions: Mapping[FileKey, int] = field(default_factory=dict)  # in the files that it last held
    furthest: Recent[int] = field(default_factory=Recent)  # by file

    def count(self, files: Sequence[HeldFile], read: int, seconds: float) -> None:
        """Adds the new bytes. Doubt spares one that reads much, until it is seen to read the same again."""
        advance, beyond_a_poll = self._advance(files, read), int(read - _POLLS_READS * seconds)
        self.counted += advance if self.reads_again else max(advance, beyond_a_poll)
        self.is_doubted = beyond_a_poll > advance if read else self.is_doubted

    def _advance(self, files: Sequence[HeldFile], read: int) -> int:
        """Returns how many of the bytes are known to be new. All are, where it has gone on to another file."""
        earlier, self.positions, advance = self.positions, {file.key: file.position for file in files}, 0
        for key, position in self.positions.items():
            furthest = self.furthest.get(key)
            if furthest is None or key not in earlier or position < earlier[key]:
                self.reads_again = furthest is not None
            advance += read if furthest is None else max(position - furthest, 0)
            self.furthest.put(key, max(position, furthest or 0))
        return min(advance, read)


class Reads:
    def __init__(self) -> None:
        self._readers: dict[Key, _Reader] = {}
        self._moved_by_socket: Mapping[int, int] = {}
        self._at = time.monotonic()

    def with_new_input(
        self, moved: Sequence[Moved], held: Mapping[int, Descriptors], moved_by_socket: Mapping[int, int]
    ) -> list[Process]:
        """Returns the processes, with what came from the page cache or went over TCP added to what disks gave them."""
        earlier, self._moved_by_socket = self._moved_by_socket, moved_by_socket
        then, self._at = self._at, time.monotonic()
        readers = self._readers = {m.process.key: self._readers.get(m.process.key) or _Reader() for m in moved}
        known = sorted((each for each in moved if each.process.pid in held), key=lambda each: -each.read)
        doubted = next((each.process for each in known if readers[each.process.key].is_doubted), None)
        for place, (process, read, *_) in enumerate(known):
            reader, holds = readers[process.key], held[process.pid]
            sockets = holds.sockets & moved_by_socket.keys() & earlier.keys()
            reader.counted += sum(moved_by_socket[inode] - earlier[inode] for inode in sockets)
            if (read and place < _MOST_READERS) or process is doubted:
                brief = _briefly_held(process.pid) if process is doubted else []
                reader.count([*held_files(process.pid, holds.files), *brief], read, self._at - then)
        return [p._replace(new_input=p.new_input + readers[p.key].counted) for p, *_ in moved]


def _briefly_held(pid: int) -> list[HeldFile]:
    """Watches a process for a moment, for a file that it opens."""
    before, until = set(procfs.entries(pid, "fd")), time.monotonic() + _WATCH_SECONDS
    files: list[HeldFile] = []
    while not files and time.monotonic() < until:
        files = list(held_files(pid, sorted(set(procfs.entries(pid, "fd")) - before)))
    return files
