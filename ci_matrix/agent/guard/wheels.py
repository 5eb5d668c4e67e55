"""Watches which Pythons a step starts, and finds tests or a training that start on a wheel which cannot run."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.procfs import Process, ProcessKey, initial_variables
from ci_matrix.agent.guard.ranks import rank_of
from ci_matrix.agent.guard.sampler import OtherStepsTree
from ci_matrix.agent.pythons import PythonUse, Wheels, interpreter_path
from ci_matrix.agent.recheck import Baseline, judge_wheels_in_use
from ci_matrix.core.findings import Finding

_DRIVER_SECONDS = 20
_MOST_USES = 32


class WheelWatch:
    """Follows the Pythons that the job's processes start, and judges the wheels of those that test or train."""

    def __init__(self, baseline: Baseline) -> None:
        self.uses: dict[object, PythonUse] = {}  # the step's own, by all that can change the verdict on them
        self.other_steps = OtherStepsTree(os.environ)  # one may have ended as soon as it had started a training
        self._baseline = baseline
        self._seen: set[tuple[ProcessKey, str]] = set()
        self._undecided: dict[int, tuple[PythonUse, Wheels]] = {}  # by pid: scripts that are only named like a training
        self._judged: set[tuple[object, Wheels]] = set()

    def look(self, own: Sequence[Process], of_other_steps: Sequence[Process]) -> Finding | None:
        """Returns the mismatch of a wheel on which tests or a training have started since the last call."""
        # A fork is as its parent was.
        current = {(p.key, p.name): p for p in (*own, *of_other_steps) if p.has_readable_memory and not p.is_fork}
        new = [process for key, process in current.items() if key not in self._seen]
        self._seen = set(current)
        started = [found for process in new for found in self._started_by(process.pid, is_own=process in own)]
        for pid in self._undecided.keys() & {process.pid for process in current.values()}:
            if _has_loaded(pid, self._undecided[pid][1]):
                started.append(self._undecided.pop(pid))
        return next((mismatch for use, wheels in started for mismatch in self._mismatches(use, wheels)), None)

    def _started_by(self, pid: int, is_own: bool) -> Iterator[tuple[PythonUse, Wheels]]:
        """Notes a new process if it is a Python, and yields it with its wheels if it runs tests or trains."""
        words = procfs.arguments(pid) if procfs.is_python(pid) else []
        program, *arguments = words or [""]
        environ, folder = initial_variables(pid) if program else {}, procfs.link(pid, "cwd")
        python = interpreter_path(program, folder, environ)
        if not python:
            return
        use = PythonUse(python, folder, environ, is_tests_or_training(arguments, environ))
        if is_own and len(self.uses) < _MOST_USES:
            self.uses[use.python, use.is_tests_or_training, use.settings] = use
        if use.is_tests_or_training:
            yield use, use.wheels(self._baseline.python_folders)
        elif any(re.fullmatch(patterns.LIKE_TRAININGS, name) for name in _programs(arguments)):
            self._undecided[pid] = use, use.wheels(self._baseline.python_folders)

    def _mismatches(self, use: PythonUse, wheels: Wheels) -> Iterator[Finding]:
        if (use.settings, wheels) in self._judged:
            return
        self._judged.add((use.settings, wheels))
        for found in judge_wheels_in_use(self._baseline, wheels, use.environ, _DRIVER_SECONDS):
            yield replace(found, message=f"{found.message}; tests or a training started on it, so the step is stopped")


def is_tests_or_training(arguments: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Says whether a Python with these arguments and variables runs tests or trains."""
    is_a_rank = rank_of(environ) not in (None, rank_of(os.environ))
    return is_a_rank or any(re.fullmatch(patterns.TESTS_AND_TRAININGS, name) for name in _programs(arguments))


def _programs(arguments: Sequence[str]) -> list[str]:
    """Returns the names of the script and the modules that a Python is told to run."""
    if not patterns.ONLY_ASKS.isdisjoint(arguments):
        return []
    modules = [word for flag, word in zip(arguments, arguments[1:]) if flag == "-m"]
    operands = (word for flag, word in zip(("", *arguments), arguments) if word[:1] != "-" and flag not in ("-W", "-X"))
    scripts = [] if "-c" in arguments[:2] else [Path(next(operands, "")).name]
    return [*scripts, *modules[:2]]


def _has_loaded(pid: int, wheels: Wheels) -> bool:
    """Says whether a process has mapped a library of one of the wheels."""
    with contextlib.suppress(OSError):
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()) if wheels else ""
        return any(f"{os.path.realpath(wheel.folder)}/{wheel.name.partition('-')[0]}" in maps for wheel in wheels)
    return False
