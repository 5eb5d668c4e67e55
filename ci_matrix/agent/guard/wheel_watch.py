"""Watches which Pythons a step starts, and finds tests or a training that start on a wheel which cannot run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping, Sequence

from ci_matrix.agent.baseline import Baseline
from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.guard.ranks import rank_of
from ci_matrix.agent.pythons import PythonUse, Wheels, interpreter_path
from ci_matrix.agent.recheck import judge_wheels_in_use
from ci_matrix.core.findings import Finding

_DRIVER_SECONDS = 20
_MOST_USES = 32


class WheelWatch:
    def __init__(self, baseline: Baseline) -> None:
        self.uses: dict[object, PythonUse] = {}  # by all that can change the verdict on them
        self._baseline = baseline
        self._seen: set[tuple[object, ...]] = set()
        self._judged: set[tuple[object, Wheels]] = set()

    def look(self, processes: Sequence[Process]) -> Finding | None:
        """Returns the mismatch of a wheel on which tests or a training have started since the last call."""
        # The memory of a process that is stuck in a driver may be locked. A fork is as its parent was.
        current = {(p.key, p.name): p for p in processes if p.state in "RS" and not p.is_fork}
        new = [process for key, process in current.items() if key not in self._seen]
        self._seen = set(current)
        for use in filter(None, (_use_by(process.pid) for process in new)):
            key = use.python, use.is_tests_or_training, *use.settings
            if len(self.uses) < _MOST_USES:
                self.uses[key] = use
            wheels = use.wheels(self._baseline.python_folders) if use.is_tests_or_training else ()
            if wheels and (key, wheels) not in self._judged:
                self._judged.add((key, wheels))
                for mismatch in judge_wheels_in_use(self._baseline, wheels, use.environ, _DRIVER_SECONDS):
                    return mismatch
        return None


def is_tests_or_training(arguments: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Says whether a Python with these arguments and variables runs tests or trains."""
    if not patterns.ONLY_ASKS.isdisjoint(arguments):
        return False
    modules = [word for flag, word in zip(arguments, arguments[1:]) if flag == "-m"]
    operands = (word for flag, word in zip(("", *arguments), arguments) if word[:1] != "-" and flag not in ("-W", "-X"))
    script = [] if "-c" in arguments[:2] else [Path(next(operands, "")).name]
    is_a_rank = rank_of(environ) not in (None, rank_of(os.environ))
    return is_a_rank or any(re.fullmatch(patterns.TESTS_AND_TRAININGS, name) for name in (*script, *modules[:2]))


def _use_by(pid: int) -> PythonUse | None:
    if not procfs.is_python(pid):
        return None
    program, *arguments = procfs.arguments(pid) or [""]
    environ, folder = initial_variables(pid), procfs.link(pid, "cwd")
    python = interpreter_path(program, folder, environ)
    return PythonUse(python, folder, environ, is_tests_or_training(arguments, environ)) if python else None
