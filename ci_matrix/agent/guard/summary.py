"""Decides whether a test summary was the command's last word, so that only its exit is left. This module is pure."""

from __future__ import annotations

from typing import Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process

_CLOCK_SLACK = 0.05  # between a write and the guard's reading of it


class PrintedSummary:
    def __init__(self, text: str, at: float, before: Sequence[Process]) -> None:
        """`before` holds the processes of the last sample before it was printed."""
        self.text, self.at = text, at
        self._before = {process.key: process for process in before}

    def is_before(self, at: float) -> bool:
        return at > self.at + _CLOCK_SLACK

    def lingering_authors(self, processes: Sequence[Process]) -> list[Process]:
        """Gives those that may have printed it, unless the script has moved on, or its author may have ended."""
        authors = [process for process in processes if self._may_have_printed(process)]
        if not authors:
            return []
        youngest = max(author.born for author in authors)
        has_moved_on = any(each.born > youngest and each.started > self.at - _CLOCK_SLACK for each in processes)
        return [] if has_moved_on or self._has_a_peer_ended(processes, authors) else authors

    def _may_have_printed(self, process: Process) -> bool:
        before = self._before.get(process.key) or Process(process.pid)
        return process.written_itself > before.written_itself and process.started <= self.at and _can_test(process)

    def _has_a_peer_ended(self, processes: Sequence[Process], authors: Sequence[Process]) -> bool:
        """A shard that ran beside the others, and has gone, is the likelier author. A worker of theirs is not."""
        if not any(author.key in self._before for author in authors):
            return False
        ended = [self._before[key] for key in self._before.keys() - {process.key for process in processes}]
        families = {process.pid for process in (*authors, *ended) if _can_test(process)}
        return any(_can_test(process) and process.parent not in families for process in ended)


def _can_test(process: Process) -> bool:
    return process.name not in patterns.SHELLS | patterns.FILTERS
