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
        if not self._job:
            return
        known = self._is_the_jobs
        listed = {key: known.get(key) for key in sorted(procfs.list_processes().items())}
        living = {
            pid: stat for (pid, _), is_ours in listed.items() if is_ours is not False and (stat := procfs.stat(pid))
        }
        ours = {pid for (pid, _), is_ours in listed.items() if is_ours}
        self._is_the_jobs = {key: False for key, is_ours in listed.items() if is_ours is False}
        for key in (key for key in listed if key[0] in living and living[key[0]].state != "D"):
            pid = key[0]
            if pid in ours or living[pid].parent in ours or job_identity(initial_variables(pid)) == self._job:
                ours.add(pid)
            self._is_the_jobs[key] = pid in ours
        self._is_the_jobs.update((key, True) for key in listed if key[0] in ours)
        this_step = _line_of(os.getpid(), living, ours)
        for pid in ours & living.keys():
            if not this_step & _line_of(pid, living, ours) and not _is_a_guard(living[pid]):
                yield living[pid]


class EarlierSteps:
    def __init__(self, heartbeat: Heartbeat | None, longest_turn: float) -> None:
        """`heartbeat` is this step's, if it lies in a folder that only the job's steps share."""
        self.tree = OtherStepsTree(os.environ)
        self._heartbeat = heartbeat
        self._beats = heartbeat.others() if heartbeat else set()
        self._sampler = Sampler(self.tree, Screen(), Outside(), time.time(), longest_turn)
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


def _line_of(pid: int, living: Mapping[int, Process], ours: set[int]) -> set[int]:
    """Returns a process and those of its ancestors that are the job's."""
    line: set[int] = set()
    while pid in living and pid in ours and pid not in line:
        line.add(pid)
        pid = living[pid].parent
    return line


def _is_a_guard(process: Process) -> bool:
    return process.state in "RS" and any(_OUR_PROGRAM in word for word in procfs.arguments(process.pid)[:4])
