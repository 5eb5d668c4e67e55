"""Accounts for the bytes that the processes wrote and the guard could not read. This module is pure.

Those that a shell's pipeline holds back, that a parent captures, or that went to a file that was not found, are output.
The rest went through inner pipes or sockets. Counters, pipes and files are not read at one instant, so one sample
proves nothing.
"""

from __future__ import annotations

from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.descriptors import Descriptors
from ci_matrix.agent.guard.files import FileChange

_IN_A_ROW = 2  # samples with such bytes
_PLAINLY_STORED = 1 << 20  # bytes, which the pages of no log line explain


class Moved(NamedTuple):
    """The bytes that one process moved between two samples."""

    process: Process
    read: int
    written: int  # its ended children's included
    written_itself: int  # none for a process that is new, and so may be one turn of a poll
    stored: int


class Unread(NamedTuple):
    is_output: bool  # in a pipeline or a file
    talker: Process | None  # the process that wrote most, if some bytes are not explained
    captured: Process | None = None  # one whose output its parent keeps


def moved_between(before: Sequence[Process], now: Sequence[Process]) -> list[Moved]:
    earlier = {process.key: process for process in before}
    # The counters of a child that has ended are added to those of the ancestor that waited for it.
    parents, heirs = {process.pid: process.parent for process in before}, {p.pid: [0, 0] for p in now}
    for key in earlier.keys() - {process.key for process in now}:
        heir = next((pid for pid in _ancestors(key[0], parents) if pid in heirs), None)
        if heir:
            heirs[heir] = [heirs[heir][0] + earlier[key].written, heirs[heir][1] + earlier[key].stored]
    moved = []
    for process in now:
        old, (counted, stored) = earlier.get(process.key) or Process(process.pid), heirs[process.pid]
        written = max(process.written - old.written - counted, 0)
        has_reaped = process.children_faults != old.children_faults
        itself = max(process.written_itself - old.written_itself, 0) if has_reaped else written
        stored = max(process.stored - old.stored - stored, 0)
        moved.append(Moved(process, process.read - old.read, written, itself * (process.key in earlier), stored))
    return moved


class Writes:
    def __init__(self) -> None:
        self._held_back: dict[int, int] = {}  # for each pipe, the samples in a row in which its reader did so
        self._captured: dict[object, int] = {}  # likewise for each pipe, socket or terminal that an ancestor reads
        self._unexplained = 0  # samples in a row
        self._had_changes = False

    def account(
        self,
        moved: Sequence[Moved],
        held: Mapping[int, Descriptors],
        screen: int,
        changes: Sequence[FileChange],
        clients: Collection[int] = (),
    ) -> Unread:
        """`screen` and `changes` are what the guard saw of the same bytes.

        The work of `clients` is watched where it runs, so their polling of an engine is no sign of it.
        """
        explained = screen + sum(change.size for change in changes)
        signs = [
            self._feeds_a_pipeline(moved, held),
            self._can_only_be_output(moved, held, explained, changes),
            self._has_reached_a_disk(moved, explained, changes),
        ]
        rest = [each for each in moved if each.process.pid not in clients]
        is_talking = sum(each.written_itself for each in rest) > explained
        talker = max(rest, key=lambda each: each.written_itself).process if is_talking else None
        return Unread(any(signs), talker, self._captured_writer(rest, held, explained))

    def _captured_writer(self, moved: Sequence[Moved], held: Mapping[int, Descriptors], seen: int) -> Process | None:
        """Finds a process whose standard output an ancestor reads. What is passed on is judged where it arrives."""
        by_pid = {each.process.pid: each for each in moved if each.process.pid in held}
        parents = {pid: each.process.parent for pid, each in by_pid.items()}
        outputs = {output for pid in by_pid for output in (*held[pid].standard_outputs, *held[pid].other_outputs)}
        self._captured, found = {output: self._captured.get(output, 0) for output in outputs}, None
        for pid, writer in by_pid.items():
            readers = [by_pid[each] for each in _ancestors(pid, parents) if each in by_pid] if writer.written else []
            for output in (*held[pid].standard_outputs, *held[pid].other_outputs) if readers else ():
                # Only a pipe has one name at both of its ends.
                ends = (r for r in readers if isinstance(output, str) or output in held[r.process.pid].read_pipes)
                if any(min(writer.written, end.read) > max(seen, end.written_itself) for end in ends):
                    self._captured[output] += 1
                    found = writer.process if self._captured[output] >= _IN_A_ROW else found
                elif seen:
                    self._captured[output] = 0
        return found

    def _feeds_a_pipeline(self, moved: Sequence[Moved], held: Mapping[int, Descriptors]) -> bool:
        """What a reader such as `tee` passes on is judged where it arrives."""
        before, self._held_back, is_fed = self._held_back, {}, False
        for pipe, reader, fed in _pipelines(moved, held):
            is_held_back = min(fed, reader.read) > reader.written
            self._held_back[pipe] = 0 if reader.written and not is_held_back else before.get(pipe, 0) + is_held_back
            is_fed |= is_held_back and self._held_back[pipe] >= _IN_A_ROW
        return is_fed

    def _can_only_be_output(
        self, moved: Sequence[Moved], held: Mapping[int, Descriptors], explained: int, changes: Sequence[FileChange]
    ) -> bool:
        """A process that has no one to talk to writes files. One that also reads may have had a brief connection."""
        written = sum(
            each.written_itself
            for each in moved
            for holds in filter(None, [held.get(each.process.pid)])
            if not holds.can_talk and (holds.discards_output or not each.read)
        )
        # A file may have been written anew many times since the last sample.
        is_unexplained = written > 2 * explained and not any(change.is_rewritten for change in changes)
        self._unexplained = self._unexplained + 1 if is_unexplained else 0 if explained else self._unexplained
        return is_unexplained and self._unexplained >= _IN_A_ROW

    def _has_reached_a_disk(self, moved: Sequence[Moved], explained: int, changes: Sequence[FileChange]) -> bool:
        stored, written = sum(each.stored for each in moved), sum(each.written for each in moved)
        is_in_known_file, self._had_changes = self._had_changes or bool(changes), bool(changes)
        return stored > _PLAINLY_STORED + 2 * explained or (stored > 0 and written > explained and not is_in_known_file)


def _pipelines(moved: Sequence[Moved], held: Mapping[int, Descriptors]) -> Iterator[tuple[int, Moved, int]]:
    """Gives each pipe into a stdin, or into a shell's `$(...)`, with its reader and all that its writers wrote.

    A pipe that a program keeps to its own child's stdin is an inner one.
    """
    parents = {each.process.pid: each.process.parent for each in moved}
    writers: dict[int, list[Moved]] = {}
    for each in moved:
        for pipe in held[each.process.pid].written_pipes if each.process.pid in held else ():
            writers.setdefault(pipe, []).append(each)
    for reader in moved:
        holds = held.get(reader.process.pid) or Descriptors()
        pipes = holds.read_pipes if reader.process.name in patterns.SHELLS else holds.read_pipes & {holds.stdin}
        for pipe in pipes & writers.keys():
            ancestors = {reader.process.pid, *_ancestors(reader.process.pid, parents)}
            feeders = (
                writer
                for writer in writers[pipe]
                if writer.process.pid not in ancestors or pipe in held[writer.process.pid].standard_outputs
            )
            yield pipe, reader, sum(writer.written for writer in feeders)


def _ancestors(pid: int, parents: Mapping[int, int]) -> Iterator[int]:
    for _ in parents:  # a pid that was used again could make a circle
        if pid not in parents:
            return
        pid = parents[pid]
        yield pid
