"""Gathers evidence from a command before it is stopped, within a time limit."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.command import freeze
from ci_matrix.agent.guard.errors import Task
from ci_matrix.agent.guard.procfs import Process, initial_variables
from ci_matrix.agent.guard.ranks import Rank, absences, group_stacks, own_ranks, rank_of, with_ranks
from ci_matrix.agent.guard.stacks import (
    Stack,
    abort_for_stack,
    current_test,
    current_variables,
    in_order_of_ending,
    interrupt_for_task,
    read_with_py_spy,
)
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.probe import probe
from ci_matrix.agent.test_reports.sources import Sources
from ci_matrix.core.escape import strip_ansi
from ci_matrix.vendors.model import Reading

if TYPE_CHECKING:
    from ci_matrix.agent.guard.resume.sessions import SessionTest

_CLOCK_SLACK = 5  # between a file's time and ours
_NATIVE_GROUPS = 4  # reading native frames loads every library's symbols

# Where PyTorch writes a flight recorder's dump, and where it is asked to.
_FILE_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_PIPE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_USUAL_PREFIXES = ("/tmp/nccl_trace_rank_", "~/.cache/torch/nccl_trace_rank_", "~/.cache/torch/comm_lib_trace_rank_")
_TORCHTITAN = ("comm_trace*/*", "*/comm_trace*/*", "*/*/comm_trace*/*")
_DUMP_SECONDS = 3
_MOST_DUMP_BYTES = 30_000_000


class ContainerProcess(NamedTuple):
    """Describes one of the step's processes in a container."""

    place: str
    pid: int
    program: str
    command: str = ""
    variables: Mapping[str, str] = {}  # they are never saved
    is_python: bool = False


@dataclass
class HangEvidence:
    """Holds all that was gathered of a command. `report.py` decides what of it may leave the machine."""

    output: str | None = None  # the last of it
    at: float = 0.0  # on the clock of the processes' starts
    processes: list[Process] = field(default_factory=list)
    commands: dict[int, str] = field(default_factory=dict)
    kernel_waits: dict[int, str] = field(default_factory=dict)
    variables: dict[int, dict[str, str]] = field(default_factory=dict)  # they are never saved
    files: dict[str, str] = field(default_factory=dict)  # the end of each log that the processes wrote, by its path
    told_tests: list[str] = field(default_factory=list)  # the ids of the running tests, by the plug-in
    test_sources: dict[str, str] = field(default_factory=dict)  # each running test's file, by its id; never saved
    pythons: list[int] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    absences: list[str] = field(default_factory=list)  # ranks that have died or never started, in words
    devices: Reading | None = None
    flight: dict[str, bytes] = field(default_factory=dict)
    in_containers: list[ContainerProcess] = field(default_factory=list)

    @property
    def environments(self) -> list[Mapping[str, str]]:
        return [*self.variables.values(), *(process.variables for process in self.in_containers)]

    @property
    def running_tests(self) -> list[str]:
        """Returns the ids of the running tests, from pytest if it says, or else from the stacks."""
        ids = self.told_tests or [test for test in map(current_test, self.variables.values()) if test]
        return list(dict.fromkeys(ids or (stack.test.as_test_id() for stack in self.stacks if stack.test)))

    @property
    def is_in_one_pytest(self) -> bool:
        """Says whether a test of pytest's runs, other than in ranks that each run a pytest."""
        tests = [pid for pid, variables in self.variables.items() if current_test(variables)]
        firsts = [process.pid for process in self.processes if process.pid in tests and process.parent not in tests]
        return any(not rank_of(self.variables[pid]) for pid in firsts)

    @property
    def last_named_test(self) -> str | None:
        """Returns the test that the output last named and did not end. Only verbose modes name one."""
        for line in reversed((self.output or "").splitlines()[-200:]):
            named = re.search(patterns.TEST_NAMES, line[:2000])
            if re.search(patterns.TEST_RESULTS, line[:2000]):
                return None
            if named:
                return next(name for name in named.groups() if name)
        return None


def gather(
    supervisor: Supervisor, kind: str | None, seconds: float, may_harm: bool, only: SessionTest | None = None
) -> HangEvidence:
    """Collects a hang's evidence within about `seconds`, of the whole command or `only` of one test's processes.

    Without `may_harm`, no process is paused or signalled.
    """
    return _Gathering(supervisor, kind, seconds, may_harm, only).run()


class _Gathering:
    """Collects the evidence in parts. Each has a share of the time, and is left behind if it blocks."""

    def __init__(
        self, supervisor: Supervisor, kind: str | None, seconds: float, may_harm: bool, only: SessionTest | None
    ) -> None:
        self._only, self._sessions = only, supervisor.sessions
        self._supervisor, self._kind, self._seconds, self._may_harm = supervisor, kind, seconds, may_harm
        self._began = time.monotonic()
        self._evidence = HangEvidence(strip_ansi(supervisor.output.tail()), self._began)
        self._stacks: dict[int, Stack | None] = {}
        self._of_containers = HangEvidence()

    def run(self) -> HangEvidence:
        self._run_until(0.25, {"reading the processes": self._read_processes})
        side_by_side = {
            "reading stacks": self._read_stacks,
            "asking the devices": self._ask_devices,
            "saving flight recorders": self._save_flight_recorders,
        }
        self._run_until(0.6, side_by_side)
        if not self._only:
            self._run_until(0.9, {"looking into containers": self._look_into_containers})
        if self._may_harm:
            self._run_until(1.05, {"having stacks dumped": self._end_for_stacks})

        evidence, inside, sampler = self._evidence, self._of_containers, self._supervisor.sampler
        evidence.in_containers = inside.in_containers
        evidence.stacks = [*self._ranked_stacks(), *inside.stacks]
        waiting = [stack.pid for stack in evidence.stacks if stack.waits_for_a_peer]
        lost = self._sessions.ended_pids if self._sessions else ()
        ended = [each for each in sampler.roster.ended.values() if each.process.pid not in lost] if sampler else []
        evidence.absences = [*absences(evidence.processes, self._ranks(), ended, waiting), *inside.absences]
        return evidence

    def _run_until(self, share: float, parts: Mapping[str, Callable[[], None]]) -> None:
        tasks = [Task(self._supervisor.errors, doing, part) for doing, part in parts.items()]
        for task in tasks:
            task.has_ended(self._seconds_until(share))

    def _seconds_until(self, share: float) -> float:
        """Returns how long it is until that share of the time has gone."""
        return self._began + self._seconds * share - time.monotonic()

    def _read_processes(self) -> None:
        """Reads the processes with their commands and variables, the ends of their logs, and the running tests."""
        evidence, tree, sampler = self._evidence, self._supervisor.tree, self._supervisor.sampler
        everyone = tree.members()
        evidence.processes = self._of_interest(everyone)
        evidence.pythons = [process.pid for process in evidence.processes if procfs.is_python(process.pid)]
        pids = [process.pid for process in everyone]  # any of them may have given a test a secret
        evidence.kernel_waits = {pid: procfs.read(pid, "wchan").decode(errors="replace") for pid in pids}
        for pid in pids:
            evidence.commands[pid] = procfs.command_line(pid)
            evidence.variables[pid] = initial_variables(pid)
        if sampler:
            sampler.roster.update(everyone, tree.zombies(), self._began)
            evidence.files = {path: strip_ansi(text) for path, text in sampler.files.log_tails().items()}
        running = self._sessions.running() if self._sessions else []
        for each in [self._only] if self._only else running:
            evidence.told_tests.append(each.test.id)
            evidence.test_sources[each.test.id] = _source_of(each.test.id, Path(each.session.root))
        # This is slow, and time may run out. No rank and no secret may then be taken for absent.
        for pid in pids:
            evidence.variables[pid] = current_variables(pid) or evidence.variables[pid]
            test = current_test(evidence.variables[pid])
            if test and "[" in test and not evidence.test_sources.get(test):
                evidence.test_sources[test] = _source_of(test, Path(procfs.link(pid, "cwd")))

    def _of_interest(self, everyone: list[Process]) -> list[Process]:
        """Returns the one test's processes, or else all but those that the pytest plug-in has added."""
        if not self._sessions:
            return everyone
        if self._only:
            return self._sessions.processes_of(self._only, everyone)
        return [process for process in everyone if process.pid not in self._sessions.helpers]

    def _read_stacks(self) -> None:
        """Asks py-spy for each Python's stack, and if they may be paused, for the first groups' native frames."""
        flags = [] if self._may_harm else ["--nonblocking"]
        self._stacks.update(read_with_py_spy(self._evidence.pythons, self._seconds * 0.3, *flags))
        if self._may_harm:
            firsts = [members[0].pid for members in group_stacks(self._ranked_stacks())[:_NATIVE_GROUPS]]
            native = read_with_py_spy(firsts, self._seconds_until(0.55), "--native")
            self._stacks.update((pid, stack) for pid, stack in native.items() if stack)

    def _ask_devices(self) -> None:
        self._evidence.devices = probe(self._kind, self._seconds * 0.35)

    def _save_flight_recorders(self) -> None:
        pids = [process.pid for process in self._evidence.processes]
        since = self._supervisor.started_on_the_clock - _CLOCK_SLACK
        self._evidence.flight.update(flight_dumps(pids, since, may_ask=self._may_harm))

    def _look_into_containers(self) -> None:
        containers = self._supervisor.containers()
        if containers:
            self._of_containers = containers.evidence(self._seconds_until(0.8), self._may_harm)

    def _end_for_stacks(self) -> None:
        """Ends each Python of which py-spy gave no stack, and each event loop, so that it prints where it stood."""
        evidence, output, deadline = self._evidence, self._supervisor.output, self._began + self._seconds
        loops = [pid for pid in evidence.pythons if re.search(patterns.EVENT_WAITS, evidence.kernel_waits.get(pid, ""))]
        # pytest would swallow an interrupted task's traceback, and the test's id says as much.
        loops = [pid for pid in loops if not current_test(evidence.variables.get(pid, {}))]
        wanted = [pid for pid in evidence.pythons if not self._stacks.get(pid) or pid in loops]
        if wanted:
            # As soon as one rank dies, its peers and their launcher would leave the places where they hung.
            freeze(self._supervisor.tree.members)
        processes = [process for process in evidence.processes if process.pid in wanted]
        for pid in in_order_of_ending(processes, self._ranks(), deadline, last=loops):
            task = interrupt_for_task(pid, output, deadline) if pid in loops else None
            stack = self._stacks.get(pid) or abort_for_stack(pid, output, deadline)
            self._stacks[pid] = stack.with_task_of(task) if stack and task else stack or task

    def _ranks(self) -> dict[int, Rank]:
        """Returns the ranks by pid. A shell that starts a rank has the rank's variables too, and is left out."""
        programs = [process for process in self._evidence.processes if process.name not in patterns.SHELLS]
        return own_ranks(programs, {p.pid: rank_of(self._evidence.variables.get(p.pid, {})) for p in programs})

    def _ranked_stacks(self) -> list[Stack]:
        found = [stack for stack in self._stacks.copy().values() if stack]  # a part that was left behind may add more
        return with_ranks(found, self._ranks(), self._evidence.processes)


def _source_of(test: str, folder: Path) -> str:
    """Returns the text of a test's file. Its id starts at pytest's root, which is the working folder or above."""
    return Sources(map(str, (folder, *folder.parents))).text_around(test.partition("::")[0])


def flight_dumps(pids: Sequence[int], since: float, may_ask: bool) -> dict[str, bytes]:
    """Returns NCCL's flight-recorder dumps by file name. They are pickles, which are copied and never loaded.

    `since` keeps out an earlier run's. With `may_ask`, a PyTorch that has been set up for it is asked to write one.
    """
    places: set[tuple[Path, str]] = {_per_rank(Path(os.path.expanduser(prefix))) for prefix in _USUAL_PREFIXES}  # noqa: PTH111
    pipes = set()
    for pid in pids:
        folder = Path(procfs.link(pid, "cwd") or ".")
        found = initial_variables(pid)
        places |= {(folder, pattern) for pattern in _TORCHTITAN if folder.parent != folder}
        places |= {_per_rank(folder / found[name]) for name in _FILE_VARIABLES if found.get(name)}
        if found.get(_PIPE_VARIABLE):
            pipes.add(_per_rank(folder / found[_PIPE_VARIABLE]))
    if may_ask and sum(map(_ask_for_dump, _matches(pipes))):
        time.sleep(_DUMP_SECONDS)
    dumps: dict[str, bytes] = {}
    for path in _matches(places):
        with contextlib.suppress(OSError):
            facts, room = path.stat(), _MOST_DUMP_BYTES - sum(map(len, dumps.values()))
            if stat.S_ISREG(facts.st_mode) and facts.st_mtime >= since and facts.st_size <= room:
                dumps[path.name] = path.read_bytes()
    return dumps


def _per_rank(prefix: Path) -> tuple[Path, str]:
    """Returns the folder and the pattern of the files that are named by a prefix and a rank."""
    return prefix.parent, f"{prefix.name}[0-9]*"


def _matches(places: set[tuple[Path, str]]) -> Iterator[Path]:
    for folder, pattern in sorted(places):
        with contextlib.suppress(OSError, ValueError):
            yield from sorted(folder.glob(pattern))


def _ask_for_dump(pipe: Path) -> bool:
    with contextlib.suppress(OSError):
        if pipe.is_fifo():
            with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
                return bool(file.write(b"1\n"))
    return False
