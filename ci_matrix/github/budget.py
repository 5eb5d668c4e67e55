"""Counts a command's requests and shares them out. GITHUB_TOKEN has 1,000 an hour, for all of a repository."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator

from ci_matrix.github.errors import QuotaError

# A sweep does what can wait only while it stays under so many requests. docs/benchmarks.md has its targets.
QUIET_NIGHT = 24  # for runs that look well, and workflows whose file may be gone
LATER_SWEEP = 50  # for going on with an earlier sweep's work: its marked runs, and the rows that it did not reach
BAD_NIGHT = 240  # for what is new: more rows, older runs, and comparisons with the last good run
STATUSES = 290  # for more than ten statuses, of jobs that an issue lists anyway
FIRST_SWEEP_TARGET, LATER_SWEEP_TARGET = 300, 60  # failing tests come last, and get what is left of these
SWEEP_LIMIT = 450  # for anything: two sweeps an hour leave some of the quota to the repository's other workflows

# Some reading that pauses after each step, so that other reading can have a turn.
Task = Iterator[None]


class Budget:
    """What a command has spent, and what its reads must leave."""

    def __init__(self) -> None:
        self.spent = 0
        self.remaining = math.inf  # of the hourly quota, as GitHub last said
        self.hold_back(0)

    def hold_back(self, reserve: int, *, limit: float = math.inf, margin: int = 0) -> None:
        """Makes reads stop `reserve` requests short of the quota's end and of `limit`. Writes never stop.

        Reads that can wait stop another `margin` short of the quota's end. With no reserve, nothing is held back.
        """
        self._reserve, self._limit, self._margin = reserve, limit, margin
        self._promised = 0

    def promise(self, writes: int) -> None:
        """Holds requests back for writes that are to come, and counts them as spent."""
        self._reserve += writes
        self._promised += writes

    @property
    def is_used_up(self) -> bool:
        return self.remaining <= self._reserve

    def check_read(self) -> None:
        """Raises QuotaError if another read would take what is held back."""
        if not self._reserve:
            return
        if self.is_used_up:
            raise QuotaError("the token's hourly requests are nearly spent", "wait for the quota to reset")
        if self.spent + self._reserve >= self._limit:
            raise QuotaError("one sweep's share of the hourly requests is spent", "the next sweep goes on")

    def allows(self, ceiling: float) -> bool:
        """Says whether there are requests to spare for work that must stay under this ceiling."""
        return self.spent + self._promised < ceiling and self.remaining > self._reserve + self._margin

    def take_turns(self, tasks: Iterable[Task], ceiling: float | None = None, finish_after: float = math.inf) -> None:
        """Runs a step of each task in turn, so that no large one crowds out the others.

        It stops when all are done, or at the ceiling. Once more than `finish_after` requests are spent it finishes
        one task at a time, which leaves fewer for whoever goes on with them.
        """
        waiting = deque(tasks)
        while waiting and (ceiling is None or self.allows(ceiling)):
            task = waiting.popleft()
            try:
                next(task)
            except StopIteration:
                continue
            if self.spent > finish_after:
                waiting.appendleft(task)
            else:
                waiting.append(task)
