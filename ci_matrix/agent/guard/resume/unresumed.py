"""Notices each pytest of a step that could not have been resumed, so that the step can say so."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Collection, Iterator, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.resume import way_in
from ci_matrix.agent.pytest_plugin.journal import SETTINGS_VARIABLE, Session
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.test_summaries import is_pytests_summary

_INNER_GUARD = "inner-guard"  # a file by which a guard tells the one around it that it follows the sessions itself
_NOT_LOADED = (
    "it ran without the plug-in",
    "add to PYTHONPATH, as in `PYTHONPATH=lib${PYTHONPATH:+:$PYTHONPATH}`, or set it in the step's `env`; "
    "and use pytest 7 or later, on the step's own machine, without `python -I`",
)
_OBSTACLE_FIX = "run one plain `pytest` command, whose tests start what they need"
_STAYED_OUT = (
    "a script of the step acts on whether PYTHONPATH is set, so the plug-in was not put on it",
    "set PYTHONPATH in the step's `env`",
)


class Unresumed:
    """Gathers the signs of a pytest without the plug-in, which can tell nothing itself: its process and its summary."""

    def __init__(self, folder: Path, has_stayed_out: bool) -> None:
        """Takes the folder of this guard's journals, and whether it has left PYTHONPATH alone."""
        self._folder, self._has_stayed_out = folder, has_stayed_out
        self._summaries: set[str] = set()
        self._strays: dict[int, set[int]] = {}  # each such pytest's pid, with its ancestors'
        with contextlib.suppress(KeyError, OSError, ValueError):
            Path(os.environ[SETTINGS_VARIABLE]).with_name(_INNER_GUARD).touch()

    def saw_summary(self, text: str) -> None:
        """Notes a summary on the screen while no session was testing. One in a file may be a neighbour's."""
        if is_pytests_summary(text):
            self._summaries.add(text)

    def saw_processes(self, processes: Collection[Process]) -> None:
        parents = {process.pid: process.parent for process in processes}
        for process in processes:
            may_be_one = process.script in ("pytest", "py.test", "-m") and process.has_readable_memory
            if may_be_one and process.pid not in self._strays and _is_pytest_without_plugin(process):
                self._strays[process.pid] = {process.pid, *procfs.ancestors(process.pid, parents)}

    def findings(self, sessions: Sequence[Session]) -> Iterator[Finding]:
        """Yields a finding on each reason for which a pytest could not have been resumed, given those that joined."""
        known = {session.pid for session in sessions}
        has_stray = any(map(known.isdisjoint, self._strays.values()))  # one that a test has started is meant to be
        if (has_stray or len(self._summaries) > len(sessions)) and not (self._folder / _INNER_GUARD).exists():
            yield _not_resumed(*(_STAYED_OUT if self._has_stayed_out else _NOT_LOADED), Level.WARNING)
        for obstacle in dict.fromkeys(session.obstacle for session in sessions if session.obstacle):
            yield _not_resumed(obstacle, _OBSTACLE_FIX, Level.NOTE)


def _is_pytest_without_plugin(process: Process) -> bool:
    is_pytest = process.script != "-m" or procfs.arguments(process.pid)[2:3] == ["pytest"]
    variables = procfs.initial_variables(process.pid) if is_pytest else {}
    return bool(variables) and not way_in.has_plugin(variables)


def _not_resumed(reason: str, fix: str, level: Level) -> Finding:
    return Finding("not-resumed", level, Verdict.UNKNOWN, f"pytest could not be resumed, since {reason}", fix)
