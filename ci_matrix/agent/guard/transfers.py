"""Accounts for the bytes that the processes read and write: which are output, new input, or only a monitor's."""

from __future__ import annotations

import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.descriptors import Descriptors, FileKey, HeldFile, OpenFile, held_files
from ci_matrix.agent.guard.hidden_output import FileChange
from ci_matrix.agent.guard.procfs import Process, ProcessKey, ancestors, with_descendants
from ci_matrix.agent.guard.progress import RecentMap

_IN_A_ROW = 2  # samples with such bytes
_PLAINLY_STORED = 1 << 20  # bytes, which the pages of no log line explain

_MOST_READERS = 8  # in each sample
_POLLS_READS = 400_000  # bytes a second, which a poll's status files and a tracker's look at /proc stay under
_WATCH_SECONDS = 0.02  # for a file that is open only for a moment

_LOOP_PARTS = patterns.PIPELINE_TOOLS | {"sleep", "date"}
_TURNS = 2  # a script that asks `nvidia-smi` once is no loop around it


class Transfer(NamedTuple):
    """Holds the bytes that one process read and wrote between two samples."""

    process: Process
    read: int
    written: int  # its ended children's included
    written_itself: int  # none for a process that is new, and so may be one turn of a poll
    stored: int

    @property
    def most_written(self) -> int:
        """Returns how much it may have written: anything, if that cannot be counted, as under `sudo`."""
        return sys.maxsize if self.process.is_opaque else self.written


def transfers_between(before: Sequence[Process], now: Sequence[Process]) -> list[Transfer]:
    """Returns what each process of a sample has read and written since the sample before."""
    earlier = {process.key: process for process in before}
    parents = {process.pid: process.parent for process in before}
    # The counters of a child that has ended are added to those of the ancestor that waited for it.
    ended_children: dict[int, list[Process]] = {process.pid: [] for process in now}
    for key in earlier.keys() - {process.key for process in now}:
        heir = next((pid for pid in ancestors(earlier[key].pid, parents) if pid in ended_children), None)
        if heir:
            ended_children[heir].append(earlier[key])
    transfers = []
    for process in now:
        old, ended = earlier.get(process.key) or Process(process.pid), ended_children[process.pid]
        written = max(process.written - old.written - sum(child.written for child in ended), 0)
        stored = max(process.stored - old.stored - sum(child.stored for child in ended), 0)
        if process.key not in earlier:
            itself = 0
        elif process.children_faults != old.children_faults:
            itself = max(process.written_itself - old.written_itself, 0)
        else:
            itself = written
        transfers.append(Transfer(process, process.read - old.read, written, itself, stored))
    return transfers


# Writes


class UnreadWrites(NamedTuple):
    """Says what became of the bytes that the guard could count, but not read."""

    is_output: bool  # in a pipeline or a file
    talker: Process | None  # the process that wrote most, if some bytes are not explained
    captured: Process | None = None  # one whose output its parent keeps


class Writes:
    """Accounts for the bytes that the processes wrote and the guard could not read.

    Those that a shell's pipeline holds back, that a parent captures, or that went to a file that was not found, are
    output. The rest went through inner pipes or sockets. Counters, pipes and files are not read at one instant, so
    one sample proves nothing.
    """

    def __init__(self) -> None:
        self._held_back: dict[int, int] = {}  # for each pipe, the samples in a row in which its reader did so
        self._captured: dict[object, int] = {}  # likewise for each pipe, socket or terminal that an ancestor reads
        self._unexplained = 0  # samples in a row
        self._had_changes = False

    def account(
        self,
        transfers: Sequence[Transfer],
        held: Mapping[int, Descriptors],
        screen: int,
        changes: Sequence[FileChange],
        clients: Collection[int] = (),
    ) -> UnreadWrites:
        """Returns what became of one sample's bytes. `screen` and `changes` are what the guard saw of them.

        The work of `clients` is watched where it runs, so their polling of an engine is no sign of it.
        """
        explained = screen + sum(change.size for change in changes)
        signs = [
            self._feeds_a_pipeline(transfers, held),
            self._can_only_be_output(transfers, held, explained, changes),
            self._has_reached_a_disk(transfers, explained, changes),
        ]
        rest = [each for each in transfers if each.process.pid not in clients]
        is_talking = sum(each.written_itself for each in rest) > explained
        talker = max(rest, key=lambda each: each.written_itself).process if is_talking else None
        return UnreadWrites(any(signs), talker, self._captured_writer(rest, held, explained))

    def _captured_writer(
        self, transfers: Sequence[Transfer], held: Mapping[int, Descriptors], seen: int
    ) -> Process | None:
        """Finds a process whose standard output an ancestor reads. What is passed on is judged where it arrives."""
        by_pid = {each.process.pid: each for each in transfers if each.process.pid in held}
        parents = {pid: each.process.parent for pid, each in by_pid.items()}
        outputs = {pid: (*held[pid].standard_outputs, *held[pid].other_outputs) for pid in by_pid}
        self._captured = {output: self._captured.get(output, 0) for pid in by_pid for output in outputs[pid]}
        found = None
        for pid, writer in by_pid.items():
            readers = [by_pid[each] for each in ancestors(pid, parents) if each in by_pid] if writer.written else []
            if not readers:
                continue
            for output in outputs[pid]:
                # Only a pipe has one name at both of its ends.
                ends = (r for r in readers if isinstance(output, str) or output in held[r.process.pid].read_pipes)
                if any(min(writer.written, end.read) > max(seen, end.written_itself) for end in ends):
                    self._captured[output] += 1
                    if self._captured[output] >= _IN_A_ROW:
                        found = writer.process
                elif seen:
                    self._captured[output] = 0
        return found

    def _feeds_a_pipeline(self, transfers: Sequence[Transfer], held: Mapping[int, Descriptors]) -> bool:
        """Says whether a pipeline keeps holding output back. What it passes on is judged where it arrives."""
        before, self._held_back, is_fed = self._held_back, {}, False
        for pipe, reader, fed in _pipelines(transfers, held):
            if min(fed, reader.read) > reader.written:
                self._held_back[pipe] = before.get(pipe, 0) + 1
                is_fed |= self._held_back[pipe] >= _IN_A_ROW
            else:
                self._held_back[pipe] = 0 if reader.written else before.get(pipe, 0)
        return is_fed

    def _can_only_be_output(
        self,
        transfers: Sequence[Transfer],
        held: Mapping[int, Descriptors],
        explained: int,
        changes: Sequence[FileChange],
    ) -> bool:
        """Says whether processes that have no one to talk to keep writing more than the guard has seen."""
        written = 0
        for each in transfers:
            holds = held.get(each.process.pid)
            # One that also reads may have had a brief connection.
            if holds and not holds.can_talk and (holds.discards_output or not each.read):
                written += each.written_itself
        # A file may have been written anew many times since the last sample.
        if written > 2 * explained and not any(change.is_rewritten for change in changes):
            self._unexplained += 1
            return self._unexplained >= _IN_A_ROW
        if explained:
            self._unexplained = 0
        return False

    def _has_reached_a_disk(self, transfers: Sequence[Transfer], explained: int, changes: Sequence[FileChange]) -> bool:
        """Says whether bytes have gone to a disk in no file that the guard follows."""
        stored, written = sum(each.stored for each in transfers), sum(each.written for each in transfers)
        is_in_known_file, self._had_changes = self._had_changes or bool(changes), bool(changes)
        return stored > _PLAINLY_STORED + 2 * explained or (stored > 0 and written > explained and not is_in_known_file)


def _pipelines(transfers: Sequence[Transfer], held: Mapping[int, Descriptors]) -> Iterator[tuple[int, Transfer, int]]:
    """Yields each pipe into a stdin, or into a shell's `$(...)`, with its reader and all that its writers wrote.

    A pipe that a program keeps to its own child's stdin is an inner one.
    """
    parents = {each.process.pid: each.process.parent for each in transfers}
    writers: dict[int, list[Transfer]] = {}
    for each in transfers:
        for pipe in held[each.process.pid].written_pipes if each.process.pid in held else ():
            writers.setdefault(pipe, []).append(each)
    for reader in transfers:
        holds = held.get(reader.process.pid) or Descriptors()
        pipes = holds.read_pipes if reader.process.name in patterns.SHELLS else holds.read_pipes & {holds.stdin}
        for pipe in pipes & writers.keys():
            lineage = {reader.process.pid, *ancestors(reader.process.pid, parents)}
            feeders = (
                writer
                for writer in writers[pipe]
                if writer.process.pid not in lineage or pipe in held[writer.process.pid].standard_outputs
            )
            yield pipe, reader, sum(writer.written for writer in feeders)


# Reads


class Reads:
    """Counts what each process reads for the first time. A poll that reads one file again and again gets no further."""

    def __init__(self) -> None:
        self._readers: dict[ProcessKey, _Reader] = {}
        self._moved_by_socket: Mapping[int, int] = {}
        self._at = time.monotonic()

    def with_new_input(
        self, transfers: Sequence[Transfer], held: Mapping[int, Descriptors], moved_by_socket: Mapping[int, int]
    ) -> list[Process]:
        """Returns the processes, with what came from the page cache or went over TCP added to what disks gave them."""
        earlier, self._moved_by_socket = self._moved_by_socket, moved_by_socket
        then, self._at = self._at, time.monotonic()
        processes = [each.process for each in transfers]
        readers = self._readers = {p.key: self._readers.get(p.key) or _Reader() for p in processes}
        known = sorted((each for each in transfers if each.process.pid in held), key=lambda each: -each.read)
        doubted = next((each.process for each in known if readers[each.process.key].is_doubted), None)
        for place, (process, read, *_) in enumerate(known):
            reader, holds = readers[process.key], held[process.pid]
            sockets = holds.sockets & moved_by_socket.keys() & earlier.keys()
            reader.counted += sum(moved_by_socket[inode] - earlier[inode] for inode in sockets)
            if (read and place < _MOST_READERS) or process is doubted:
                brief = _briefly_held(process.pid) if process is doubted else []
                reader.count([*held_files(process.pid, holds.files), *brief], read, self._at - then)
        return [p._replace(new_input=p.new_input + readers[p.key].counted) for p in processes]


@dataclass
class _Reader:
    """Counts the new input of one process."""

    counted: int = 0
    reads_again: bool = False  # it has gone back to a file that it had read, and to no new one since
    is_doubted: bool = False  # it has read much, and no file that it held showed where
    positions: Mapping[FileKey, int] = field(default_factory=dict)  # in the files that it last held
    furthest: RecentMap[int] = field(default_factory=RecentMap)  # by file

    def count(self, files: Sequence[HeldFile], read: int, seconds: float) -> None:
        """Adds the new bytes. All of a heavy reader's count as new, until it is seen to read the same again."""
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


def _briefly_held(pid: int) -> list[HeldFile]:
    """Watches a process for a moment, and returns the first files that it opens."""
    before, until = set(procfs.entries(pid, "fd")), time.monotonic() + _WATCH_SECONDS
    files: list[HeldFile] = []
    while not files and time.monotonic() < until:
        files = list(held_files(pid, sorted(set(procfs.entries(pid, "fd")) - before)))
    return files


# Monitors


class JobsPart(NamedTuple):
    """Holds what is left of one sample without the monitors."""

    transfers: list[Transfer]
    changes: list[FileChange]
    has_written: bool  # in this sample or the last; with no monitor about, it is taken for granted
    has_monitors: bool  # one runs now, or a loop runs one again and again
    have_monitors_written: bool


class Monitors:
    """Tells the monitors beside a job, such as `nvidia-smi -l`, from the job, so that their output is no progress."""

    def __init__(self) -> None:
        self._runs: dict[ProcessKey, Counter[int]] = {}  # how often each shell has run each monitor's command
        self._seen: set[ProcessKey] = set()
        self._files: set[FileKey] = set()  # those that only monitors write
        self._job_bytes = self._monitors_bytes = 0  # in the last sample

    def leave_out(
        self,
        transfers: Sequence[Transfer],
        held: Mapping[int, Descriptors],
        open_files: Sequence[OpenFile],
        changes: list[FileChange],
    ) -> JobsPart:
        """Returns the job's part of a sample. What a monitor starts or feeds through a pipe is a monitor too."""
        processes = [each.process for each in transfers]
        loops = self._loops(processes)
        in_loops = loops | {
            process.pid for process in processes if process.parent in loops and _is_part_of_a_loop(process)
        }
        monitors = monitors_among(processes)
        writers: dict[int | None, set[int]] = {}
        for pid, holds in held.items():
            for pipe in holds.written_pipes:
                writers.setdefault(pipe, set()).add(pid)
        has_monitors = bool(monitors or loops)
        for process in processes if has_monitors else ():  # a pipeline comes in its order
            feeders = writers.get(held[process.pid].stdin) if process.pid in held else None
            if process.parent in monitors or (feeders and feeders <= monitors | in_loops):
                monitors.add(process.pid)
        job = [
            each._replace(written=each.written_itself, stored=0) if each.process.pid in loops else each
            for each in transfers
            if each.process.pid not in monitors
        ]
        job_bytes = sum(each.most_written for each in job)
        monitors_bytes = sum(each.written for each in transfers) - sum(each.written for each in job)
        of_job, of_monitors = job_bytes + self._job_bytes, monitors_bytes + self._monitors_bytes
        self._job_bytes, self._monitors_bytes = job_bytes, monitors_bytes
        if not has_monitors and not of_monitors:
            return JobsPart(job, changes, has_written=True, has_monitors=False, have_monitors_written=False)
        self._files.update(file.key for file in open_files if file.pid in monitors)
        self._files.difference_update(file.key for file in open_files if file.pid not in monitors)
        kept = [each for each in changes if each.key not in self._files and each.size <= 2 * of_job]
        return JobsPart(job, kept, of_job > 0, has_monitors, bool(monitors_bytes))

    def _loops(self, processes: Sequence[Process]) -> set[int]:
        """Returns the shells that have run one monitor again and again, and no program of the job's in between."""
        shells = {process.pid: process for process in processes if process.name in patterns.SHELLS}
        self._runs = {shell.key: self._runs.get(shell.key) or Counter() for shell in shells.values()}
        started = [process for process in processes if not process.is_fork and process.key not in self._seen]
        self._seen = {process.key for process in processes if not process.is_fork}
        for child in (process for process in started if process.parent in shells):
            runs = self._runs[shells[child.parent].key]
            if child.names & patterns.MONITORS:
                runs[child.command] += 1
            elif not _is_part_of_a_loop(child):
                runs.clear()
        return {pid for (pid, _), runs in self._runs.items() if max(runs.values(), default=0) >= _TURNS}


def monitors_among(processes: Sequence[Process]) -> set[int]:
    """Returns the pids of the monitors' own programs, and of their children."""
    return with_descendants({process.pid for process in processes if process.names & patterns.MONITORS}, processes)


def _is_part_of_a_loop(process: Process) -> bool:
    return process.name in _LOOP_PARTS or bool(process.names & patterns.MONITORS)
