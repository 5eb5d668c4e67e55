"""Gathers evidence from a command before anything is killed, within a time limit."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Mapping

from ci_matrix.agent.guard import dumps, patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.environment import current_test, current_variables, initial_variables
from ci_matrix.agent.guard.errors import Task
from ci_matrix.agent.guard.flight import flight_dumps
from ci_matrix.agent.guard.outside import OutsideEvidence
from ci_matrix.agent.guard.ranks import Rank, absences, own_ranks, rank_of
from ci_matrix.agent.guard.stacks import Stack, group, with_ranks
from ci_matrix.agent.guard.stop import freeze
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.probe import probe
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import strip_ansi
from ci_matrix.core.files import read_text
from ci_matrix.vendors.reading import Reading

_CLOCK_SLACK = 5  # between a file's time and ours
_LARGEST_SOURCE = 2_000_000  # bytes
_NATIVE_GROUPS = 4  # reading native frames loads every library's symbols


@dataclass
class HangEvidence:
    output: str | None = None  # the last of it
    at: float = 0.0  # on the clock of the processes' starts
    processes: list[Process] = field(default_factory=list)
    commands: dict[int, str] = field(default_factory=dict)
    kernel_waits: dict[int, str] = field(default_factory=dict)
    variables: dict[int, dict[str, str]] = field(default_factory=dict)  # they are never saved
    files: dict[str, str] = field(default_factory=dict)  # the end of each log that the processes wrote, by its path
    test_sources: dict[str, str] = field(default_factory=dict)  # each running test's file, by its id; never saved
    pythons: list[int] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    absences: list[str] = field(default_factory=list)  # ranks that have died or never started, in words
    devices: Reading | None = None
    flight: dict[str, bytes] = field(default_factory=dict)
    outside: OutsideEvidence = field(default_factory=OutsideEvidence)

    @property
    def environments(self) -> list[Mapping[str, str]]:
        return [*self.variables.values(), *(process.variables for process in self.outside.processes)]

    @property
    def running_tests(self) -> list[str]:
        """Returns the ids of the running tests, from pytest if it says, or else from the stacks."""
        ids = [test for test in map(current_test, self.variables.values()) if test]
        return list(dict.fromkeys(ids or (stack.test.as_test_id() for stack in self.stacks if stack.test)))

    @property
    def last_named_test(self) -> str | None:
        """The output names a test only in verbose modes."""
        for line in reversed((self.output or "").splitlines()[-200:]):
            named = re.search(patterns.TEST_NAMES, line[:2000])
            if re.search(patterns.TEST_RESULTS, line[:2000]):
                return None
            if named:
                return next(filter(None, named.groups()))
        return None


def gather(supervisor: Supervisor, kind: str | None, seconds: float, may_harm: bool) -> HangEvidence:
    """Unless it may harm them, the processes are neither paused nor signalled."""
    began = time.monotonic()
    evidence = HangEvidence(strip_ansi(supervisor.output.tail()), began)
    since = supervisor.started_on_the_clock - _CLOCK_SLACK
    found: dict[int, Stack | None] = {}
    loops: list[int] = []
    outside = [OutsideEvidence()]

    def until(share: float, parts: Mapping[str, Callable[[], object]]) -> None:
        tasks = [Task(supervisor.errors, doing, part) for doing, part in parts.items()]
        for task in tasks:
            task.has_ended(began + seconds * share - time.monotonic())

    def read_processes() -> None:
        processes = evidence.processes = supervisor.tree.members()
        evidence.pythons = [process.pid for process in processes if procfs.is_python(process.pid)]
        loops.extend(filter(dumps.sleeps_in_an_event_loop, evidence.pythons))
        for pid in (process.pid for process in processes):
            evidence.kernel_waits[pid] = procfs.read(pid, "wchan").decode(errors="replace")
            evidence.commands[pid] = procfs.command_line(pid)
            evidence.variables[pid] = initial_variables(pid)
        if supervisor.sampler:
            supervisor.sampler.roster.update(processes, supervisor.tree.zombies(), began)
            evidence.files = {path: strip_ansi(text) for path, text in supervisor.sampler.files.log_tails().items()}
        # This is slow, and time may run out. No rank and no secret may then be taken for absent.
        for pid in (process.pid for process in processes):
            evidence.variables[pid] = current_variables(pid) or evidence.variables[pid]
            test = current_test(evidence.variables[pid])
            if test and "[" in test and not evidence.test_sources.get(test):
                evidence.test_sources[test] = _source_of(test, Path(procfs.link(pid, "cwd")))

    def read_stacks() -> None:
        found.update(dumps.spy_on(evidence.pythons, seconds * 0.3, *([] if may_harm else ["--nonblocking"])))
        firsts = [members[0].pid for members in group(_ranked(evidence, found))[:_NATIVE_GROUPS] if may_harm]
        native = dumps.spy_on(firsts, began + seconds * 0.55 - time.monotonic(), "--native")
        found.update((pid, stack) for pid, stack in native.items() if stack)

    def end_for_stacks() -> None:
        _end_for_stacks(supervisor, evidence, found, loops, began + seconds)

    until(0.25, {"reading the processes": read_processes})
    pids = [process.pid for process in evidence.processes]
    parts: dict[str, Callable[[], object]] = {
        "reading stacks": read_stacks,
        "asking the devices": lambda: setattr(evidence, "devices", probe(kind, seconds * 0.35)),
        "saving flight recorders": lambda: evidence.flight.update(flight_dumps(pids, since, may_ask=may_harm)),
    }
    until(0.6, parts)
    left = began + seconds * 0.8 - time.monotonic()
    until(0.9, {"looking into containers": lambda: outside.append(supervisor.outside.evidence(left, may_harm))})
    if may_harm:
        until(1.05, {"having stacks dumped": end_for_stacks})
    evidence = replace(evidence, variables=evidence.variables.copy())  # a part that was left behind may add to them
    evidence.stacks, evidence.outside = [*_ranked(evidence, found), *outside[-1].stacks], outside[-1]
    waiting = [stack.pid for stack in evidence.stacks if stack.waits_for_a_peer]
    ended = list(supervisor.sampler.roster.ended.values()) if supervisor.sampler else []
    evidence.absences = [*absences(evidence.processes, _ranks(evidence), ended, waiting), *evidence.outside.absences]
    return evidence


def _source_of(test: str, folder: Path) -> str:
    """Reads a test's file. Its id starts at pytest's root, which is seldom anywhere but the working folder or above."""
    for path in (root / test.partition("::")[0] for root in (folder, *folder.parents)):
        with contextlib.suppress(OSError, BadInputError):
            if path.is_file():
                return read_text(path, _LARGEST_SOURCE)
    return ""


def _end_for_stacks(
    supervisor: Supervisor, evidence: HangEvidence, found: dict[int, Stack | None], loops: list[int], deadline: float
) -> None:
    """pytest would swallow an interrupted task's traceback, and the test's id says as much."""
    loops = [pid for pid in loops if not current_test(evidence.variables.get(pid, {}))]
    wanted = [pid for pid in evidence.pythons if not found.get(pid) or pid in loops]
    if wanted:
        # As soon as one rank dies, its peers and their launcher would leave the places where they hung.
        freeze(supervisor.tree.members)
    processes = [process for process in evidence.processes if process.pid in wanted]
    for pid in dumps.in_order_of_ending(processes, _ranks(evidence), deadline, last=loops):
        task = dumps.interrupt_for_task(pid, supervisor.output, deadline) if pid in loops else None
        stack = found.get(pid) or dumps.abort_for_stack(pid, supervisor.output, deadline)
        found[pid] = stack.with_task_of(task) if stack and task else stack or task


def _ranks(evidence: HangEvidence) -> dict[int, Rank]:
    """A shell that starts a rank has the rank's variables too."""
    processes = [process for process in evidence.processes if process.name not in patterns.SHELLS]
    return own_ranks(processes, {p.pid: rank_of(evidence.variables.get(p.pid, {})) for p in processes})


def _ranked(evidence: HangEvidence, found: dict[int, Stack | None]) -> list[Stack]:
    parents = {process.pid: process.parent for process in evidence.processes}
    numbers = {pid: rank.number for pid, rank in _ranks(evidence).items()}
    return with_ranks([stack for stack in found.copy().values() if stack], numbers, parents)
