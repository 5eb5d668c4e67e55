"""Watches, dumps and stops the work that a step runs in containers.

A runner's user may use the engine, but may neither read nor signal a container's processes from outside. So the guard
runs small scripts inside, through the engine's own client.
"""

from __future__ import annotations

import logging
import re
import time
from collections import defaultdict
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.command import KILL_SECONDS
from ci_matrix.agent.guard.containers import EngineCall
from ci_matrix.agent.guard.evidence import ContainerProcess, HangEvidence
from ci_matrix.agent.guard.procfs import Process, parse_stat, parse_variables, with_descendants
from ci_matrix.agent.guard.ranks import Rank, absences, own_ranks, rank_of, with_ranks
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.signs import ActivityMeter, Sample, Sign
from ci_matrix.agent.guard.stacks import (
    Stack,
    catch_dump,
    in_order_of_ending,
    parse_faulthandler,
    parse_py_spy,
    parse_traceback,
)
from ci_matrix.agent.guard.transfers import monitors_among
from ci_matrix.agent.guard.waits import Sleeps, Wakeups, parse_sleeps
from ci_matrix.agent.probe import run_bounded
from ci_matrix.core.findings import Finding, Verdict

_log = logging.getLogger(__name__)

_ENGINE_SECONDS = 10  # for one answer of the engine's

_SHORTEST_INTERVAL = 0.5  # each look starts a process in the container
_LOG_LINES = "500"

# Takes the step's mark, or nothing where every process is the step's. Each line is `PID/WHAT:VALUE`.
# Under `--pid=host` /proc lists the whole machine, and only its mounts tell that a process is the container's.
LOOK = r"""cd /proc || exit
grep -s '' [0-9]*/stat [0-9]*/io
grep -s -m 1 '' [0-9]*/mountinfo
for pid in $(grep -ls "$1" [0-9]*/environ); do
  pid=${pid%/*}; [ -n "$1" ] || [ "$pid/ns/mnt" -ef $$/ns/mnt ] || continue
  echo "$pid/marked:"
  stat -L -c "$pid/fd:%n %A %i %s" "$pid"/fd/* 2>/dev/null
  ls -l "$pid/fd" 2>/dev/null | sed -n "s|^l.w.* \([0-9][0-9]*\) -> .*|$pid/writes:\1|p"
  program=$(readlink "$pid/exe"); echo "$pid/program:${program##*/}"
  { echo "$pid/command:$(cksum <"$pid/cmdline")"
    tr '\0' '\n' <"$pid/environ" | sed -nE "s,^[A-Z_]*RANK=,$pid/variable:&,p"
    sed -nE "s,^(Name|Pid|voluntary_ctxt_switches):,$pid/thread:&,p" "$pid"/task/*/status; } 2>/dev/null
done; echo "$$/done:"
"""
# Takes pids.
DESCRIBE = r"""cd /proc; for pid; do
  echo "$pid/command:$(tr '\0\n' '  ' <"$pid/cmdline")"; echo "$pid/program:$(readlink "$pid/exe")"
  tr '\0\n' '\n ' <"$pid/environ" | sed "s|^|$pid/variable:|"
done 2>/dev/null
"""
# Takes a signal's name and a pid, and prints the ends of the files to which its stack may have gone.
# A rank's core would be many gigabytes.
END = r"""exec 2>/dev/null; name=$1 pid=$2; set --
for fd in /proc/$pid/fd/*; do [ ! -f "$fd" ] || set -- "$@" "$(readlink "$fd")"; done
echo 0 >/proc/$pid/coredump_filter; kill -s "$name" $pid; kill -CONT $pid; sleep 0.3
for file; do tail -c 65536 "$file"; done; true
"""
# Takes a signal's name, and pids.
SIGNAL = 'name=$1; shift; kill -s "$name" "$@" 2>/dev/null; true'

_Facts = Mapping[int, Mapping[str, Sequence[str]]]
_Opened = Mapping[Tuple[int, str], Tuple[str, str, int]]  # a kind, an inode and a size, by pid and descriptor


class WatchedContainer(NamedTuple):
    """Names a container in which the step has processes, and says how to reach it."""

    engine: tuple[str, ...]
    name: str
    user: str = ""
    is_own: bool = False  # this step started the container, and not only processes in it

    def __str__(self) -> str:
        """Returns a name for messages. The name that `exec` was given is an argument, and is not published."""
        return f"container {self.name[:12]}" if self.is_own else "a container that the step entered"

    def run(self, script: str, *arguments: object, seconds: float = _ENGINE_SECONDS) -> str:
        """Runs a script inside, and returns its output.

        It runs as the user of the step's processes, who can read and signal them with no added privilege.
        """
        user = ["--user", self.user] if self.user else []
        words = ["exec", *user, self.name, "sh", "-c", script, "sh", *map(str, arguments)]
        return run_bounded([*self.engine, *words], seconds).output


class ContainerActivity(NamedTuple):
    """Holds what the step's work in containers has done since the last sample."""

    clients: Collection[int] = ()  # the pids whose work this accounts for; any other client waits for unseen work
    signs: Sequence[Sign] = ()
    has_written: bool = False  # bytes that the guard cannot read, which are work unless `progress` is set


class ContainerWatch:
    """Finds the containers of the step's calls, and samples, dumps and stops the step's processes in them.

    The guard calls one method at a time, off its main thread. So each may run other programs, with a time limit.
    """

    def __init__(self, mark: str, output: Output, longest_turn: float) -> None:
        self._mark, self._output, self._longest_turn = mark, output, longest_turn
        self._calls: dict[int, EngineCall] = {}  # by the client's pid
        self._clients: list[int] = []  # those that lived at the last look
        self._started_by: dict[EngineCall, WatchedContainer] = {}
        self._views: dict[WatchedContainer, ContainerView] = {}
        self._meters: dict[WatchedContainer, tuple[ActivityMeter, Wakeups]] = {}
        self._activity, self._look_at = ContainerActivity(), 0.0

    def note(self, calls: Sequence[EngineCall]) -> None:
        self._calls.update((call.client, call) for call in calls)

    def sample(self, processes: Sequence[Process], is_quiet: bool) -> ContainerActivity:
        """Returns what has happened in the containers since the last look, and which clients that accounts for."""
        if not is_quiet:
            for meter, _ in self._meters.values():
                meter.start_again()
        if time.monotonic() < self._look_at:
            return self._activity._replace(has_written=False)
        alive = {process.pid for process in processes}
        clients = {call.client: self._container_of(call) for call in self._calls.values() if call.client in alive}
        self._clients = list(clients)
        earlier, self._views = self._views, self._look()
        self._forget_finished(alive)
        # A client whose container cannot be seen, as while its image is pulled, is left out as a remote one.
        compared = [container for container in self._views if container in earlier]
        seen = {pid for pid, container in clients.items() if container in compared}
        self._activity = ContainerActivity(
            clients=seen | {process.pid for process in processes if process.parent in seen},
            signs=list(self._signs()),
            has_written=any(has_written(earlier[each], self._views[each]) for each in compared),
        )
        _log.debug("in %s: %s", ", ".join(map(str, self._views)) or "no container", self._activity)
        self._look_at = time.monotonic() + _SHORTEST_INTERVAL
        return self._activity

    def evidence(self, seconds: float, may_harm: bool) -> HangEvidence:
        """Returns the step's processes in the containers, their stacks, and the ranks that are missing."""
        deadline, found = time.monotonic() + seconds, HangEvidence()
        for container, view in self._look().items():
            described = describe(str(container), view.own, container.run(DESCRIBE, *(p.pid for p in view.own)))
            found.in_containers += described
            pythons = {each.pid: rank_of(each.variables) for each in described if each.is_python}
            ranks = own_ranks(view.own, pythons)
            found.stacks += self._stacks(container, view.own, pythons, ranks, deadline, may_harm)
            # Where each rank has a container of its own, the others are not missing.
            if len(self._views) == 1:
                found.absences += absences(view.own, ranks, (), ())
        return found

    def stop(self, grace: float) -> list[Finding]:
        """Ends the step's processes and the containers that it started. Returns a finding on each that would not end.

        A container that an earlier step started lives on, for later steps to collect from and remove.
        """
        own = list(self._own_containers())
        self._signal_processes("TERM", "CONT")
        _stop_containers(own, grace)
        kill_at = time.monotonic() + (0 if own else grace)  # the engine's `stop` has spent the grace
        left = self._signal_processes()
        while left and time.monotonic() < kill_at + KILL_SECONDS:
            left = self._signal_processes("KILL") if time.monotonic() >= kill_at else self._signal_processes()
        fix = "a process that is stuck in a driver needs a reboot of the host; otherwise remove the container"
        return [
            Finding.of("container-left-running", Verdict.WARN, f"the step's work in {container} would not end", fix)
            for container in {*left, *self._own_containers()}
        ]

    def stop_attached(self, clients: Collection[int], grace: float) -> None:
        """Ends the containers that these clients have started, and that would outlive them."""
        calls = [call for call in self._calls.values() if call.client in clients and call.verb != "exec"]
        _stop_containers([each for each in map(self._container_of, calls) if each], grace)

    def _look(self) -> dict[WatchedContainer, ContainerView]:
        """Returns a view of each container in which the step has processes that can be seen."""
        entered = {self._container_of(call) for call in self._calls.values() if call.verb == "exec"}
        views = {}
        for container in {*self._own_containers(), *(each for each in entered if each)}:
            view = read_view(container.run(LOOK, "" if container.is_own else self._mark))
            if view and view.own:
                views[container] = view
        return views

    def _forget_finished(self, alive: set[int]) -> None:
        """Forgets each `exec` that has left nothing running, so that its container is not entered again."""
        for call in list(self._calls.values()):
            if call.verb == "exec" and call.client not in alive and self._container_of(call) not in self._views:
                del self._calls[call.client]

    def _own_containers(self) -> Iterator[WatchedContainer]:
        for engine in {call.engine for call in self._calls.values() if call.verb != "exec"}:
            yield from _labelled(engine, self._mark)

    def _container_of(self, call: EngineCall) -> WatchedContainer | None:
        if call.verb == "exec":
            return WatchedContainer(call.engine, call.container, call.user) if call.container else None
        if call not in self._started_by:
            for container in _labelled(call.engine, f"{self._mark}={call.client}"):
                self._started_by[call] = container
        return self._started_by.get(call)

    def _signs(self) -> Iterator[Sign]:
        self._meters = {
            each: self._meters.get(each) or (ActivityMeter(self._longest_turn), Wakeups()) for each in self._views
        }
        for container, view in self._views.items():
            meter, wakeups = self._meters[container]
            signs = wakeups.signs(view.own, view.sleeps, view.ranks)
            for sign in meter.signs(Sample(view.at, _without_monitors(view.processes), signs)):
                yield Sign(sign.activity, f"{sign.what}, in {container}")  # its pid means another process out here

    def _signal_processes(self, *names: str) -> list[WatchedContainer]:
        """Sends these signals to the step's processes, and returns the containers that still had some."""
        views = self._look()
        for container, view in views.items():
            for name in names:
                container.run(SIGNAL, name, *(process.pid for process in view.own))
        return list(views)

    def _stacks(
        self,
        container: WatchedContainer,
        processes: Sequence[Process],
        pythons: Collection[int],
        ranks: Mapping[int, Rank],
        deadline: float,
        may_harm: bool,
    ) -> list[Stack]:
        """Returns the Pythons' stacks: from py-spy, or else if they may be harmed, by ending them."""
        spy = f'exec py-spy dump --json --full-filenames --pid "$1" {"" if may_harm else "--nonblocking"} 2>/dev/null'
        found: dict[int, Stack | None] = {}
        for pid in pythons:
            found[pid] = parse_py_spy(pid, container.run(spy, pid, seconds=(deadline - time.monotonic()) / 2))
            if not found[pid]:  # py-spy is not there, or may not trace
                break
        lacking = {each.pid: each for each in processes if each.pid in pythons and not found.get(each.pid)}
        if lacking and may_harm:
            # Frozen first: as soon as one rank dies, its peers leave the places where they hung.
            container.run(SIGNAL, "STOP", *(process.pid for process in processes))
            for pid in in_order_of_ending(lacking.values(), ranks, deadline):
                if time.monotonic() < deadline:
                    found[pid] = self._end_for_stack(container, pid, lacking[pid].catches_abort)
        return with_ranks([stack for stack in found.values() if stack], ranks, processes)

    def _end_for_stack(self, container: WatchedContainer, pid: int, has_faulthandler: bool) -> Stack | None:
        """Has a Python print its stack as it ends: through a client, to a file inside, or to the container's log."""
        name, parse = ("ABRT", parse_faulthandler) if has_faulthandler else ("INT", parse_traceback)
        texts: list[str] = []
        caught = catch_dump(self._output, self._clients, lambda _: texts.append(container.run(END, name, pid)))
        stack = parse(pid, caught) or parse(pid, "".join(texts))
        if stack or not container.is_own:
            return stack
        logged = run_bounded([*container.engine, "logs", "--tail", _LOG_LINES, container.name], _ENGINE_SECONDS)
        return parse(pid, logged.output)


def _stop_containers(containers: Sequence[WatchedContainer], grace: float) -> None:
    for engine in {container.engine for container in containers}:
        names = [container.name for container in containers if container.engine == engine]
        run_bounded([*engine, "stop", "-t", str(int(grace)), *names], grace + KILL_SECONDS)


def _labelled(engine: tuple[str, ...], label: str) -> list[WatchedContainer]:
    """Returns the running containers that bear a label."""
    listed = run_bounded([*engine, "ps", "--quiet", "--no-trunc", "--filter", f"label={label}"], _ENGINE_SECONDS)
    return [WatchedContainer(engine, name, is_own=True) for name in re.findall(r"(?m)^[0-9a-f]{64}$", listed.output)]


# What the scripts print


class ContainerView(NamedTuple):
    """Holds what the LOOK script showed of a container at one moment."""

    at: float
    processes: Sequence[Process]  # all of the container's, since a step's client may be waiting for a server there
    own: Sequence[Process]  # those that this step started
    written: Mapping[str, int]  # counters of the step's output that does not reach the screen
    captured: Mapping[str, int]  # counters of that which a parent reads
    sleeps: Mapping[int, Sleeps]
    ranks: Collection[int]


def read_view(text: str) -> ContainerView | None:
    """Parses LOOK's output. Returns None if the script did not run to its end, as in an image with no shell."""
    facts = _facts(text)
    probe = {pid for pid in facts if "done" in facts[pid]}
    everyone = [process for pid in facts for process in _process(facts[pid]) if process.state not in "ZX"]
    if not probe or not everyone:
        return None
    mounts = {pid: lines.get("mountinfo") for pid, lines in facts.items()}
    within = {pid for pid in facts if mounts[pid] == mounts[min(probe)] or "marked" in facts[pid]}
    within = with_descendants(within, everyone) - with_descendants(probe, everyone)
    processes = [process for process in everyone if process.pid in within]
    own = with_descendants({process.pid for process in processes if "marked" in facts[process.pid]}, processes)
    of_step = [process for process in processes if process.pid in own]
    of_job = {process.pid: facts[process.pid] for process in _without_monitors(of_step)}
    opened = _opened(of_job)
    threaded = {pid: lines for pid, lines in of_job.items() if "thread" in lines}
    return ContainerView(
        time.monotonic(),
        processes,
        of_step,
        dict(_output_counters(of_job, opened)),
        dict(_captured_counters(of_job, opened)),
        {pid: parse_sleeps(pid, lines["program"][0], "\n".join(lines["thread"])) for pid, lines in threaded.items()},
        own_ranks(of_step, {pid: rank_of(parse_variables(facts[pid].get("variable", ()))) for pid in own}),
    )


def _without_monitors(processes: Sequence[Process]) -> list[Process]:
    monitors = monitors_among(processes)
    return [process for process in processes if process.pid not in monitors]


def has_written(before: ContainerView, after: ContainerView) -> bool:
    """Says whether output has grown off the screen. A newly captured program may be one turn of a poll."""
    has_captured = any(count > before.captured.get(name, count) for name, count in after.captured.items())
    return has_captured or any(count > before.written.get(name, 0) for name, count in after.written.items())


def describe(place: str, processes: Sequence[Process], text: str) -> list[ContainerProcess]:
    """Returns those of the processes that DESCRIBE's output tells of, with their commands and variables."""
    facts, described = _facts(text), []
    for process in (process for process in processes if process.pid in facts):
        command, program = ("".join(facts[process.pid].get(key, ())).strip() for key in ("command", "program"))
        is_python = bool(re.fullmatch(patterns.PYTHONS, (program or command).partition(" ")[0].rpartition("/")[2]))
        variables = parse_variables(facts[process.pid].get("variable", ()))
        described.append(ContainerProcess(place, process.pid, process.program, command, variables, is_python))
    return described


def _facts(text: str) -> _Facts:
    """Returns the VALUE of each `PID/WHAT:VALUE` line, by PID and WHAT."""
    facts: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for pid, what, value in re.findall(r"(?m)^([0-9]{1,9})/(\w+):(.*)$", text):
        facts[int(pid)].setdefault(what, []).append(value)
    return dict(facts)


def _counters(lines: Mapping[str, Sequence[str]]) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(\w+): ([0-9]+)", " ".join(lines.get("io", ())))}


def _process(lines: Mapping[str, Sequence[str]]) -> Iterable[Process]:
    process, io = parse_stat("".join(lines.get("stat", ())).encode()), _counters(lines)
    if process:
        yield process._replace(
            executable="".join(lines.get("program", ())),
            command=hash(tuple(lines.get("command") or [process.name])),
            is_runnable=process.state in "RD",
            new_input=io.get("rchar", 0),  # where it reads cannot be seen from here, and doubt spares
        )


def _opened(facts: _Facts) -> _Opened:
    """Returns the kind, the inode and the size of what each descriptor holds, by pid and descriptor."""
    return {
        (pid, number): (kind, inode, int(size))
        for pid, lines in facts.items()
        for number, kind, inode, size in re.findall(r"/(\d+) (.)\S* (\d+) (\d+)", " ".join(lines.get("fd", ())))
    }


def _captured_counters(facts: _Facts, opened: _Opened) -> Iterable[tuple[str, int]]:
    """Yields, for each process whose output another reads, what it has written and that one has not passed on."""
    pipes = {place: inode for place, (kind, inode, _) in opened.items() if kind == "p"}
    readers = {inode: pid for (pid, fd), inode in pipes.items() if fd not in ("0", *facts[pid].get("writes", ()))}
    for (pid, fd), inode in pipes.items():
        if fd in ("1", "2") and inode in readers:
            writer, reader = (_counters(facts[each]) for each in (pid, readers[inode]))
            yield f"{pid} {inode}", min(writer.get("wchar", 0) - reader.get("wchar", 0), reader.get("rchar", 0))


def _output_counters(facts: _Facts, opened: _Opened) -> Iterable[tuple[str, int]]:
    """Yields the size of each file being written, the bytes sent to disks, and those fed into a shell's pipeline."""
    read_pipes = {inode for (_, number), (kind, inode, _) in opened.items() if (number, kind) == ("0", "p")}
    for (pid, number), (kind, inode, size) in opened.items():
        if kind == "-" and number in facts[pid].get("writes", ()):
            yield f"file {inode}", size
        elif number == "1" and kind == "p" and inode in read_pipes:
            yield f"pipe of {pid}", _counters(facts[pid]).get("wchar", 0)
    for pid, lines in facts.items():
        yield f"disk of {pid}", _counters(lines).get("write_bytes", 0)
