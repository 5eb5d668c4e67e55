"""Counts what each process has read for the first time. A poll that reads one file again and again gets no further."""

from __future__ import annotations

from typing import Mapping, Sequence

from ci_matrix.agent.guard.activity import Key, Process
from ci_matrix.agent.guard.descriptors import Descriptors, held_files
from ci_matrix.agent.guard.repeats import Recent
from ci_matrix.agent.guard.writes import Moved

_MOST_READERS = 8  # in each sample


class Reads:
    def __init__(self) -> None:
        self._counted: dict[Key, int] = {}
        self._furthest: Recent[int] = Recent()  # by process and file
        self._moved_by_socket: Mapping[int, int] = {}

    def with_new_input(
        self, moved: Sequence[Moved], held: Mapping[int, Descriptors], moved_by_socket: Mapping[int, int]
    ) -> list[Process]:
        """Returns the processes, with what came from the page cache or went over TCP added to what disks gave them."""
        earlier, self._moved_by_socket = self._moved_by_socket, moved_by_socket
        self._counted = {each.process.key: self._counted.get(each.process.key, 0) for each in moved}
        known = [each for each in moved if each.process.pid in held]
        for process in (each.process for each in known):
            sockets = held[process.pid].sockets & moved_by_socket.keys() & earlier.keys()
            self._counted[process.key] += sum(moved_by_socket[inode] - earlier[inode] for inode in sockets)
        for reader in sorted((each for each in known if each.read), key=lambda each: -each.read)[:_MOST_READERS]:
            self._counted[reader.process.key] += min(self._advance(reader, held[reader.process.pid]), reader.read)
        return [
            each.process._replace(new_input=each.process.new_input + self._counted[each.process.key]) for each in moved
        ]

    def _advance(self, reader: Moved, holds: Descriptors) -> int:
        """A process that has gone on to another file may have read many between two samples, so all of it counts."""
        advance = 0
        for file in held_files(reader.process.pid, holds):
            furthest = self._furthest.get((reader.process.key, file.key))
            advance += reader.read if furthest is None else max(file.position - furthest, 0)
            self._furthest.put((reader.process.key, file.key), max(file.position, furthest or 0))
        return advance
