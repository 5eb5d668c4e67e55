"""When to stop a command. Pure: it is told of output, samples and stacks, each with its time."""

from __future__ import annotations

from collections import deque
from typing import Mapping, NamedTuple

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process, Sample, Work, find_work
from ci_matrix.agent.guard.limits import Limits
from ci_matrix.agent.guard.stacks import Stack
from ci_matrix.core.durations import format_duration

_WINDOW = 6  # samples over which work is judged: a quarter of the shortest limit, or up to a minute
_PEEKS = 3  # a stack has stayed in a wait only if it was seen there this often
_CLOCK_SLACK = 0.05  # between a write and the guard's reading of it


class Stop(NamedTuple):
    limit: str  # the one that fired, as its flag spells it
    reason: str


class Judge:
    def __init__(self, limits: Limits, now: float) -> None:
        shortest = min(limits.stall, limits.busy, limits.exit)
        self.interval = min(max(shortest / 4 / (_WINDOW - 1), 0.1), 12)  # between samples
        self._limits = limits
        self._started = self._progress_at = now
        self._longest_gap = 0.0
        self._window: deque[Sample] = deque(maxlen=_WINDOW)
        self._work: Work | None = None
        self._what = "the processes may be working"  # the last sign of it
        self._worked_at = self._spun_at = now  # the second: when CPU use was the only sign
        # Where the spinners' stacks have stayed, since when, and in how many peeks.
        self._waits: object = None
        self._waiting_since, self._peeks = now, 0
        self._peek_at = now
        self._are_exiting = False
        self._summary_at: float | None = None
        self._before_summary: dict[tuple[int, int], int] = {}  # what each process had written by then
        self._lingering_since: float | None = None

    def longest_gap(self, now: float) -> float:
        return max(self._longest_gap, now - self._progress_at)

    def quiet_for(self, now: float) -> float:
        return now - self._progress_at

    def saw_progress(self, now: float) -> None:
        self._longest_gap = self.longest_gap(now)
        self._progress_at = now

    def excuse(self, now: float) -> None:
        """The silence was not the command's doing: it was suspended, or nobody read its output."""
        self._progress_at = now

    def saw_summary(self, at: float) -> None:
        earlier = [sample for sample in self._window if sample.at < at]
        processes = earlier[-1].processes if earlier else None
        self._before_summary = {process.key: process.written_itself for process in processes or ()}
        self._summary_at, self._lingering_since = at, None

    def saw_new_work(self) -> None:
        self._summary_at = self._lingering_since = None

    def saw_sample(self, sample: Sample) -> None:
        self._window.append(sample)
        if not self._are_the_same_processes(sample):
            self._lingering_since = None
        elif self._lingering_since is None:
            self._lingering_since = sample.at
        if len(self._window) < _WINDOW:
            return
        self._work = find_work(self._window)
        if self._work:
            self._what = self._work.what
            if self._work.spinners:
                self._spun_at = sample.at
            else:
                self._worked_at = sample.at

    def wants_stacks(self, now: float) -> tuple[int, ...]:
        """The pids whose stacks could show that their CPU use is only a wait."""
        is_due = now >= self._peek_at and now - self._progress_at >= 2 * self.interval
        return self._work.spinners if self._work and is_due else ()

    def saw_stacks(self, now: float, stacks: Mapping[int, Stack | None]) -> None:
        waits = {pid: stack and stack.wait for pid, stack in stacks.items()}
        if waits != self._waits:
            self._waiting_since, self._peeks = now, 0
        self._waits = waits if all(waits.values()) else None
        self._peeks += bool(self._waits)
        self._are_exiting = all(stack and stack.is_exiting for stack in stacks.values())
        self._peek_at = now + self.interval * (2 if self._waits else _WINDOW)

    def verdict(self, now: float) -> Stop | None:
        limits, quiet = self._limits, now - self._progress_at
        lasted = format_duration(quiet)
        if self._lingering_since is not None:
            spun_at = self._started if self._are_exiting else self._spun_at
            if now - max(self._lingering_since, self._progress_at, self._worked_at, spun_at) >= limits.exit:
                return Stop("exit-timeout", f"hang at exit: the tests ended {lasted} ago, but the process did not")
        if min(quiet, now - self._worked_at) >= limits.stall and len(self._window) == _WINDOW:
            if now - self._spun_at >= limits.stall:
                return Stop("stall-timeout", f"no progress for {lasted}, and the processes are idle or only polling")
            if self._peeks >= _PEEKS and now - self._waiting_since >= limits.stall:
                return Stop("stall-timeout", f"no progress for {lasted}, and the stacks stay in a known wait")
        if quiet >= limits.busy:
            worked = max(self._worked_at, self._spun_at) > self._progress_at
            return Stop("busy-timeout", f"no progress for {lasted}" + (f", although {self._what}" if worked else ""))
        if now - self._started >= limits.timeout:
            ran = format_duration(now - self._started)
            return Stop("timeout", f"still running after {ran}, the overall limit; the last progress was {lasted} ago")
        return None

    def _are_the_same_processes(self, sample: Sample) -> bool:
        """Whether the process that printed the summary is still there, and nothing has started since."""
        at = self._summary_at
        if at is None or not sample.processes:
            return False
        authors = [process for process in sample.processes if self._may_have_printed(process, at)]
        if not authors:
            return False
        return max(process.started for process in sample.processes) <= max(
            at - _CLOCK_SLACK, *(author.started for author in authors)
        )

    def _may_have_printed(self, process: Process, at: float) -> bool:
        has_written = process.written_itself > self._before_summary.get(process.key, 0)
        return has_written and process.started <= at and process.name not in patterns.SHELLS | patterns.FILTERS
