"""Work that a guarded step runs through `docker run`, `docker exec` or their Podman twins.

shim marks what the step starts, inside reads a container from within, and watch acts through the engine's client.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Mapping, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.containers.shim import Shim, install_shim
from ci_matrix.agent.guard.outside import Outside, OutsideActivity, OutsideEvidence
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.job import JobState
from ci_matrix.agent.programs import ENGINES
from ci_matrix.core.findings import Finding, Verdict

if TYPE_CHECKING:
    from ci_matrix.agent.guard.containers.watch import ContainerWatch

_STARTING_VERBS = frozenset(("run", "exec", "up"))


class Containers(Outside):
    """Costs a step nothing more than the shim, until the step calls an engine."""

    def __init__(self, output: Output, longest_turn: float) -> None:
        self._output, self._longest_turn = output, longest_turn
        self._shim: Shim | None = None
        self._watch: ContainerWatch | None = None
        self._clients: list[Process] = []

    def prepare(self, environ: Mapping[str, str], job: JobState | None) -> dict[str, str]:
        """Is called before the command starts, and gives the environment that the command gets."""
        with contextlib.suppress(OSError):  # without the shim, an engine's client counts as a remote one
            installed = install_shim(environ, job)
            if installed:
                self._shim, variables = installed
                return {**environ, **variables}
        return dict(environ)

    def sample(self, processes: Sequence[Process], is_quiet: bool) -> OutsideActivity:
        self._clients = [process for process in processes if process.name in ENGINES]
        return self._current().sample(processes, is_quiet)

    def evidence(self, seconds: float, may_harm: bool) -> OutsideEvidence:
        return self._current().evidence(seconds, may_harm)

    def stop(self, grace: float) -> list[Finding]:
        return [*self._unmarked(), *self._current().stop(grace)]

    def _current(self) -> ContainerWatch | Outside:
        calls = self._shim.new_calls() if self._shim else []
        if self._shim and calls:
            from ci_matrix.agent.guard.containers.watch import ContainerWatch

            self._watch = self._watch or ContainerWatch(self._shim, self._output, self._longest_turn)
            self._watch.note(calls)
        return self._watch or Outside()

    def _unmarked(self) -> list[Finding]:
        for client in self._clients:
            line = procfs.command_line(client.pid)
            if _STARTING_VERBS.intersection(line.split()) and not (self._shim and self._shim.mark in line):
                message = f"the guard cannot tell which container is this step's, so {client.name} may have left it"
                fix = f"use `{client.name} run` or `exec` with no sudo or full path, or remove it in a last step"
                return [Finding.of("unwatched-container", Verdict.WARN, f"{message} running", fix)]
        return []
