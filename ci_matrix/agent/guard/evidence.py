"""What is gathered from a hung command before anything is killed, within a time limit."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from dataclasses import dataclass, field
from typing import Callable

from ci_matrix.agent.guard import dumps, patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.flight import flight_dumps
from ci_matrix.agent.guard.stacks import Stack, with_ranks
from ci_matrix.agent.guard.stop import freeze
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.probe import probe
from ci_matrix.core.escape import strip_ansi
from ci_matrix.vendors.reading import Reading

_CLOCK_SLACK = 5  # between a file's time and ours


@dataclass
class Evidence:
    output: str = ""
    processes: list[Process] = field(default_factory=list)
    commands: dict[int, str] = field(default_factory=dict)
    kernel_waits: dict[int, str] = field(default_factory=dict)
    pythons: list[int] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    devices: Reading | None = None
    flight: dict[str, bytes] = field(default_factory=dict)

    @property
    def test(self) -> str | None:
        """A stack knows best. The output names a test only in verbose modes, and may name one that has ended."""
        frames = dict.fromkeys(f"{s.test.file}::{s.test.function}" for s in self.stacks if s.test)
        if frames:
            return ", ".join(list(frames)[:3])
        for line in reversed(self.output.splitlines()[-200:]):
            named = re.search(patterns.TEST_NAMES, line[:2000])
            if re.search(patterns.TEST_RESULTS, line[:2000]):
                return None
            if named:
                return next(filter(None, named.groups()))
        return None


def gather(supervisor: Supervisor, kind: str | None, seconds: float) -> Evidence:
    """Each part runs in a thread that can be left behind: even reading /proc blocks on a stuck driver."""
    began, evidence = time.monotonic(), Evidence(strip_ansi(supervisor.output.tail()))
    since = time.time() - (began - supervisor.started) - _CLOCK_SLACK
    ranks: dict[int, int] = {}
    found: dict[int, Stack | None] = {}

    def read_processes() -> None:
        evidence.processes = supervisor.tree.members()
        pythons = [process for process in evidence.processes if dumps.is_python(process.pid)]
        evidence.pythons = [process.pid for process in pythons]
        for process in evidence.processes:
            evidence.kernel_waits[process.pid] = procfs.read(process.pid, "wchan").decode(errors="replace")
            evidence.commands[process.pid] = procfs.command_line(process.pid)
        ranks.update(dumps.launcher_ranks(pythons))

    _within(began + seconds * 0.2, read_processes)
    _within(
        began + seconds * 0.6,
        lambda: found.update(dumps.spy_on(evidence.pythons, seconds * 0.35)),
        lambda: setattr(evidence, "devices", probe(kind, seconds * 0.35)),
        lambda: evidence.flight.update(flight_dumps([p.pid for p in evidence.processes], since)),
    )
    lacking = [pid for pid in evidence.pythons if not found.get(pid)]
    if lacking:
        # Frozen first: as soon as one rank dies, its peers and their launcher leave the places where they hung.
        freeze(supervisor.tree.members)
        for pid in sorted(lacking, key=lambda pid: pid not in ranks):
            if time.monotonic() < began + seconds:
                found[pid] = dumps.abort_for_stack(pid, supervisor.output, began + seconds)
    parents = {process.pid: process.parent for process in evidence.processes}
    evidence.stacks = with_ranks([stack for stack in found.copy().values() if stack], ranks, parents)
    return evidence


def _within(deadline: float, *parts: Callable[[], object]) -> None:
    def attempt(part: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):  # the other parts are still worth having
            part()

    threads = [threading.Thread(target=attempt, args=(part,), daemon=True) for part in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
