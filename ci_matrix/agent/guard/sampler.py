"""Samples all that processes do besides printing: the command's, and those that earlier steps have left running."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING, Callable, Collection, Iterator, Mapping, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.command import Heartbeat
from ci_matrix.agent.guard.descriptors import Connections, DescriptorTable, FileKey, file_key, read_connections
from ci_matrix.agent.guard.hidden_output import StdoutBuffers, WrittenFiles
from ci_matrix.agent.guard.procfs import Process, ancestors, initial_variables
from ci_matrix.agent.guard.progress import OutputReader
from ci_matrix.agent.guard.ranks import Roster, rank_of
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.signs import REPEAT, Activity, ActivityMeter, Sample, Sign
from ci_matrix.agent.guard.transfers import Monitors, Reads, Writes, transfers_between
from ci_matrix.agent.guard.waits import Locks, Waits, Wakeups, read_kernel_waits, read_sleeps
from ci_matrix.agent.job import job_identity

if TYPE_CHECKING:
    from ci_matrix.agent.guard.container_watch import ContainerWatch

_OUR_PROGRAM = "ci_matrix.agent"  # in the arguments of a guard and of its relay


class Sampler:
    """Looks at one tree of processes again and again, and says what they have done since the last look."""

    def __init__(
        self,
        tree: procfs.Tree,
        started: float,
        longest_turn: float,
        screen: Output | None = None,
        containers: Callable[[], ContainerWatch | None] = lambda: None,
    ) -> None:
        """Takes when the command `started`, as a time.time(). See `Limits` for `longest_turn`."""
        self.roster = Roster(lambda pid: rank_of(initial_variables(pid)))
        self.files = WrittenFiles(_own_files(), started)
        self._tree, self._screen, self._containers, self._longest_turn = tree, screen, containers, longest_turn
        self._descriptors = DescriptorTable(screen.inodes if screen else (), started)
        self._writes, self._buffers, self._monitors = Writes(), StdoutBuffers(), Monitors()
        self._reads, self._wakeups, self._connections = Reads(), Wakeups(), Connections()
        self._locks = Locks()
        self._processes: Sequence[Process] = ()
        self._screen_size = 0
        self._clients: Collection[int] = ()
        self._awaited_clients: Mapping[int, str] = {}  # the remote ones at the last look: their names, by pid

    def look(self, is_quiet: bool, counts_captured_output: bool = True) -> Sample:
        """Takes one sample. What the processes read, wait for and hold in buffers is read only while it `is_quiet`."""
        at, began = time.monotonic(), time.thread_time()
        everyone = self._tree.sample()
        before, self._processes = self._processes, everyone
        self.roster.update(everyone, self._tree.zombies(), at)
        transfers = transfers_between(before, everyone)
        screen_size = self._screen.size if self._screen else 0
        printed, self._screen_size = screen_size - self._screen_size, screen_size

        writers = {each.process.pid for each in transfers if each.most_written or each.stored}
        open_files, held = self._descriptors.refresh(everyone, writers), self._descriptors.by_pid
        folders = (procfs.link(pid, "cwd") or procfs.link(os.getpid(), "cwd") for pid in writers)
        changes = self.files.changes(open_files, sum(each.most_written for each in transfers) - printed, folders)
        job = self._monitors.leave_out(transfers, held, open_files, changes)
        changes, processes = job.changes, [each.process for each in job.transfers]
        unread = self._writes.account(job.transfers, held, printed, changes, self._clients)

        signs = []
        if unread.talker:
            signs.append(Sign(Activity.POLL, f"{unread.talker.program} keeps writing to a pipe or a socket"))
        if unread.captured and counts_captured_output:
            what = f"the captured output of {unread.captured.program} keeps growing"
            signs.append(Sign(Activity.WORK, what, unread.captured.pid))
        if job.have_monitors_written:
            signs.append(REPEAT)
        is_deadlocked = False
        if is_quiet:
            changes += self._buffers.changes(processes)
            signs += self._traffic(processes)
            processes = self._reads.with_new_input(job.transfers, held, self._connections.moved)
            waiting, is_deadlocked = self._waiting([each for each in processes if each.pid not in self._clients], at)
            signs += waiting
        else:
            self._reads, self._wakeups = Reads(), Wakeups()
        cost = time.thread_time() - began

        has_unread_output, containers = unread.is_output, self._containers()
        if containers:
            inside = containers.sample(everyone, is_quiet)
            self._clients = inside.clients
            signs += inside.signs
            has_unread_output |= inside.has_written
        found = processes if everyone else None
        return Sample(
            at, found, signs, changes, has_unread_output, job.has_monitors, job.has_written, is_deadlocked, cost
        )

    def _traffic(self, processes: Sequence[Process]) -> list[Sign]:
        """Returns a sign if data has moved over one of the processes' sockets."""
        held = self._descriptors.by_pid
        sockets = {inode for process in processes if process.pid in held for inode in held[process.pid].sockets}
        before, self._connections = self._connections, read_connections(sockets)
        has_traffic = self._connections.marks - before.marks
        return [Sign(Activity.POLL, "data keeps moving over a socket")] if has_traffic else []

    def _waiting(self, processes: Sequence[Process], at: float) -> tuple[list[Sign], bool]:
        """Returns the signs of processes that sleep, and whether they are deadlocked."""
        sleeps = {process.pid: read_sleeps(process.pid) for process in processes}
        waits = Waits(
            {process.pid: process for process in processes},
            self._descriptors.by_pid,
            {pid: read_kernel_waits(pid, threads) for pid, threads in sleeps.items()},
        )
        earlier = self._awaited_clients
        self._awaited_clients = waits.awaited_clients(self._tree.root, at - self._longest_turn)
        on_clients = [
            Sign(Activity.OUTSIDE_WAIT, f"it waits for {name}, whose work runs elsewhere", pid)
            for pid, name in self._awaited_clients.items()
            if earlier.get(pid) == name  # between two commands a shell waits for none
        ]
        wakes = self._wakeups.signs(processes, sleeps, self.roster.ranks)
        woken = {sign.pid for sign in wakes if sign.pid}
        signs = [
            *wakes,
            *on_clients,
            *self._locks.waits(self._descriptors.by_pid, waits.blocked_on_locks(), woken),
            *waits.on_replies(self._connections.leading_out),
        ]
        return signs, waits.is_deadlocked()


def _own_files() -> set[FileKey]:
    """Returns the guard's own stdout and stderr. What it writes there has been judged on its way."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found.add(file_key(os.fstat(descriptor)))
    return found


# Earlier steps


class EarlierSteps:
    """Watches what the job's other steps have left running, for which a quiet step may be waiting."""

    def __init__(self, heartbeat: Heartbeat | None, longest_turn: float) -> None:
        """Takes this step's heartbeat, if that lies in a folder which only the job's steps share."""
        self._heartbeat = heartbeat
        self._beats = heartbeat.others() if heartbeat else set()
        self._sampler = Sampler(OtherStepsTree(os.environ), time.time(), longest_turn)
        self._reader, self._meter = OutputReader(None), ActivityMeter(longest_turn)

    def look(self) -> list[Sign]:
        """Returns a sign if one of them has made progress or worked since the last call."""
        seen = self._sampler.look(is_quiet=True)
        before, self._beats = self._beats, self._heartbeat.others() if self._heartbeat else set()
        texts = [text for _, text in self._reader.read_files(seen.changes, seen.at, is_pressing=True)]
        has_printed = bool(self._beats - before) and seen.has_job_written
        has_progress = has_printed or seen.has_unread_output or any(not text or text.is_progress for text in texts)
        if has_progress:
            self._meter.start_again()
        works = any(sign.activity is Activity.WORK for sign in self._meter.signs(seen))
        what = "something that another step has started still gets on"
        return [Sign(Activity.OUTSIDE_WAIT, what)] if has_progress or works else []


class OtherStepsTree(procfs.Tree):
    """Finds the processes that carry this job's variables and belong to another step, and their children."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(None)
        self._job = job_identity(environ)
        self._is_the_jobs: dict[tuple[int, int], bool] = {}  # by pid and inode

    def _is_root(self, process: Process) -> bool:
        return True

    def _candidates(self) -> Iterator[Process]:
        processes = self._of_the_job() if self._job else {}
        parents = {pid: process.parent for pid, process in processes.items()}
        this_step = {os.getpid(), *ancestors(os.getpid(), parents)} & processes.keys()
        for pid, process in processes.items():
            if this_step.isdisjoint([pid, *ancestors(pid, parents)]) and not _is_a_guard(process):
                yield process

    def _of_the_job(self) -> dict[int, Process]:
        """Returns the job's processes by pid. Each is judged once, but not while it is stuck in a driver."""
        listed = procfs.list_processes()
        known = self._is_the_jobs = {key: self._is_the_jobs[key] for key in listed.items() & self._is_the_jobs.keys()}
        pids = {pid for (pid, _), is_the_jobs in known.items() if is_the_jobs}
        found = {}
        for key in sorted(listed.items()):
            process = procfs.stat(key[0]) if known.get(key, True) else None
            if process and key not in known and process.state != "D":
                known[key] = process.parent in pids or job_identity(initial_variables(process.pid)) == self._job
            if process and known.get(key):
                pids.add(process.pid)
                found[process.pid] = process
        return found


def _is_a_guard(process: Process) -> bool:
    return process.has_readable_memory and any(_OUR_PROGRAM in word for word in procfs.arguments(process.pid)[:4])
