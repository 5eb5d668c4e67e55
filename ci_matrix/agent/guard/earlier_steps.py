"""Watches what the job's other steps have left running, for which a quiet step may be waiting."""

from __future__ import annotations

import os
import time
from typing import Iterator, Mapping

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Meter, Process
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.heartbeat import Heartbeat
from ci_matrix.agent.guard.listener import Listener
from ci_matrix.agent.guard.outside import Outside
from ci_matrix.agent.guard.sampler import Sampler, Screen
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import job_identity

_OUR_PROGRAM = "ci_matrix.agent"  # in the arguments of a guard and of its relay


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
        this_step = _line_of(os.getpid(), processes)
        for pid, process in processes.items():
            if not this_step & _line_of(pid, processes) and not _is_a_guard(process):
                yield process

    def _of_the_job(self) -> dict[int, Process]:
        """Returns the job's processes by pid. Each is judged once, but not in a driver, where its memory is locked."""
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


class EarlierSteps:
    def __init__(self, heartbeat: Heartbeat | None, longest_turn: float) -> None:
        """`heartbeat` is this step's, if it lies in a folder that only the job's steps share."""
        self._heartbeat = heartbeat
        self._beats = heartbeat.others() if heartbeat else set()
        self._sampler = Sampler(OtherStepsTree(os.environ), Screen(), Outside(), time.time(), longest_turn)
        self._listener, self._meter = Listener(None), Meter(longest_turn)

    def look(self) -> list[Sign]:
        """Returns a sign if one of them has made progress or worked since the last call."""
        look = self._sampler.look(is_quiet=True)
        before, self._beats = self._beats, self._heartbeat.others() if self._heartbeat else set()
        heard = [each for _, each in self._listener.hear_files(look.changes, look.sample.at, is_pressing=True)]
        has_printed = bool(self._beats - before) and look.has_job_written
        has_progress = has_printed or look.has_unread_output or any(not each or each.is_progress for each in heard)
        if has_progress:
            self._meter.start_again()
        works = any(sign.activity is Activity.WORK for sign in self._meter.signs(look.sample))
        what = "something that another step has started still gets on"
        return [Sign(Activity.OUTSIDE_WAIT, what)] if has_progress or works else []


def _line_of(pid: int, of_the_job: Mapping[int, Process]) -> set[int]:
    """Returns a process and those of its ancestors that are the job's."""
    line: set[int] = set()
    while pid in of_the_job and pid not in line:
        line.add(pid)
        pid = of_the_job[pid].parent
    return line


def _is_a_guard(process: Process) -> bool:
    return process.state in "RS" and any(_OUR_PROGRAM in word for word in procfs.arguments(process.pid)[:4])
