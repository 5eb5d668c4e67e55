"""Watches, dumps and stops the work that a step runs in containers, through the engine's own client."""

from __future__ import annotations

import logging
import re
import time
from typing import Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard.activity import Meter, Process, Sample
from ci_matrix.agent.guard.containers import inside
from ci_matrix.agent.guard.containers.shim import Call, Shim
from ci_matrix.agent.guard.dumps import catch_dump, in_order_of_ending
from ci_matrix.agent.guard.outside import OutsideActivity, OutsideEvidence, OutsideProcess
from ci_matrix.agent.guard.ranks import Rank, absences, own_ranks, rank_of
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.signs import Sign
from ci_matrix.agent.guard.stacks import Stack, parse_faulthandler, parse_py_spy, parse_traceback, with_ranks
from ci_matrix.agent.guard.wakeups import Wakeups
from ci_matrix.agent.probe import run_bounded
from ci_matrix.core.findings import Finding, Verdict

_log = logging.getLogger(__name__)

_ENGINE_SECONDS = 10  # for one answer of the engine's
_KILL_SECONDS = 10  # freeing a device's memory takes a few
_SHORTEST_INTERVAL = 0.5  # each look starts a process in the container
_LOG_LINES = "500"


class WatchedContainer(NamedTuple):
    engine: tuple[str, ...]
    name: str
    user: str = ""
    is_own: bool = False  # this step started the container, and not only processes in it

    def __str__(self) -> str:
        """Names it by its id. The name that `exec` was given is an argument, and is not published."""
        return f"container {self.name[:12]}" if self.is_own else "a container that the step entered"

    def run(self, script: str, *arguments: object, seconds: float = _ENGINE_SECONDS) -> str:
        """Runs sh as the user of the step's processes, who can read and signal them with no added privilege."""
        user = ["--user", self.user] if self.user else []
        words = ["exec", *user, self.name, "sh", "-c", script, "sh", *map(str, arguments)]
        return run_bounded([*self.engine, *words], seconds).output


class ContainerWatch:
    def __init__(self, shim: Shim, output: Output, longest_turn: float) -> None:
        self._shim, self._output, self._longest_turn = shim, output, longest_turn
        self._calls: dict[int, Call] = {}  # by the client's pid
        self._clients: list[int] = []  # those that lived at the last look
        self._started_by: dict[Call, WatchedContainer] = {}
        self._views: dict[WatchedContainer, tuple[float, inside.View]] = {}
        self._meters: dict[WatchedContainer, tuple[Meter, Wakeups]] = {}
        self._activity, self._look_at = OutsideActivity(), 0.0

    def note(self, calls: Sequence[Call]) -> None:
        self._calls.update((call.client, call) for call in calls)

    def sample(self, processes: Sequence[Process], is_quiet: bool) -> OutsideActivity:
        if not is_quiet:
            for meter, _ in self._meters.values():
                meter.start_again()
        if time.monotonic() < self._look_at:
            return self._activity._replace(has_written=False)
        alive = {process.pid for process in processes}
        clients = {call.client: self._container_of(call) for call in self._calls.values() if call.client in alive}
        self._clients = list(clients)
        earlier, self._views = self._views, dict(self._look())
        self._forget_finished(alive)
        # A client whose container cannot be seen, as while its image is pulled, is left out as a remote one.
        compared = [container for container in self._views if container in earlier]
        seen = {pid for pid, container in clients.items() if container in compared}
        self._activity = OutsideActivity(
            clients=seen | {process.pid for process in processes if process.parent in seen},
            signs=list(self._signs()),
            has_written=any(inside.has_written(earlier[each][1], self._views[each][1]) for each in compared),
        )
        _log.debug("in %s: %s", ", ".join(map(str, self._views)) or "no container", self._activity)
        self._look_at = time.monotonic() + _SHORTEST_INTERVAL
        return self._activity

    def evidence(self, seconds: float, may_harm: bool) -> OutsideEvidence:
        deadline = time.monotonic() + seconds
        stacks: list[Stack] = []
        missing: list[str] = []
        listing: list[OutsideProcess] = []
        for container, (_, view) in self._look():
            described = inside.read_descriptions(container.run(inside.DESCRIBE, *(p.pid for p in view.own)))
            listing += [
                OutsideProcess(str(container), p.pid, p.program, described[p.pid].command, described[p.pid].variables)
                for p in view.own
                if p.pid in described
            ]
            pythons = [process for process in view.own if process.pid in described and described[process.pid].is_python]
            ranks = own_ranks(pythons, {process.pid: rank_of(described[process.pid].variables) for process in pythons})
            stacks += self._stacks(container, view, [process.pid for process in pythons], ranks, deadline, may_harm)
            # Where each rank has a container of its own, the others are not missing.
            missing += absences(view.own, ranks, (), ()) if len(self._views) == 1 else ()
        return OutsideEvidence(stacks, listing, missing)

    def stop(self, grace: float) -> list[Finding]:
        """A container that an earlier step started lives on, for later steps to collect from and remove."""
        own = list(self._own_containers())
        self._signal_processes("TERM", "CONT")
        for engine in {container.engine for container in own}:
            names = [container.name for container in own if container.engine == engine]
            run_bounded([*engine, "stop", "-t", str(int(grace)), *names], grace + _KILL_SECONDS)
        kill_at = time.monotonic() + grace * (not own)
        left = self._signal_processes()
        while left and time.monotonic() < kill_at + _KILL_SECONDS:
            left = self._signal_processes(*["KILL"] * (time.monotonic() >= kill_at))
        fix = "a process that is stuck in a driver needs a reboot of the host; otherwise remove the container"
        return [
            Finding.of("container-left-running", Verdict.WARN, f"the step's work in {container} would not end", fix)
            for container in {*left, *self._own_containers()}
        ]

    def _look(self) -> Iterator[tuple[WatchedContainer, tuple[float, inside.View]]]:
        """Yields each container in which the step has processes that can be seen."""
        entered = {self._container_of(call) for call in self._calls.values() if call.verb == "exec"}
        for container in {*self._own_containers(), *filter(None, entered)}:
            view = inside.read_view(container.run(inside.LOOK, "" if container.is_own else self._shim.mark))
            if view and view.own:
                yield container, (time.monotonic(), view)

    def _forget_finished(self, alive: set[int]) -> None:
        """So that a container which the step has left is not entered again."""
        for call in list(self._calls.values()):
            if call.verb == "exec" and call.client not in alive and self._container_of(call) not in self._views:
                del self._calls[call.client]

    def _own_containers(self) -> Iterator[WatchedContainer]:
        for engine in {call.engine for call in self._calls.values() if call.verb != "exec"}:
            yield from _labelled(engine, self._shim.mark)

    def _container_of(self, call: Call) -> WatchedContainer | None:
        if call.verb == "exec":
            return WatchedContainer(call.engine, call.container, call.user) if call.container else None
        if call not in self._started_by:
            for container in _labelled(call.engine, f"{self._shim.mark}={call.client}"):
                self._started_by[call] = container
        return self._started_by.get(call)

    def _signs(self) -> Iterator[Sign]:
        self._meters = {each: self._meters.get(each) or (Meter(self._longest_turn), Wakeups()) for each in self._views}
        for container, (at, view) in self._views.items():
            meter, wakeups = self._meters[container]
            signs = wakeups.signs(view.own, view.sleeps, view.ranks)
            for sign in meter.signs(Sample(at, inside.without_monitors(view.processes), signs)):
                yield Sign(sign.activity, f"{sign.what}, in {container}")  # its pid means another process out here

    def _signal_processes(self, *names: str) -> list[WatchedContainer]:
        """Returns the containers that still had processes of the step's."""
        views = dict(self._look())
        for container, (_, view) in views.items():
            for name in names:
                container.run(inside.SIGNAL, name, *(process.pid for process in view.own))
        return list(views)

    def _stacks(
        self,
        container: WatchedContainer,
        view: inside.View,
        pythons: Sequence[int],
        ranks: Mapping[int, Rank],
        deadline: float,
        may_harm: bool,
    ) -> list[Stack]:
        spy = f'exec py-spy dump --json --full-filenames --pid "$1" {"" if may_harm else "--nonblocking"} 2>/dev/null'
        found: dict[int, Stack | None] = {}
        for pid in pythons:
            found[pid] = parse_py_spy(pid, container.run(spy, pid, seconds=(deadline - time.monotonic()) / 2))
            if not found[pid]:  # py-spy is not there, or may not trace
                break
        lacking = [pid for pid in pythons if not found.get(pid)]
        if lacking and may_harm:
            # Frozen first: as soon as one rank dies, its peers leave the places where they hung.
            container.run(inside.SIGNAL, "STOP", *(process.pid for process in view.own))
            for pid in in_order_of_ending([each for each in view.own if each.pid in lacking], ranks, deadline):
                if time.monotonic() < deadline:
                    found[pid] = self._end_for_stack(container, pid, pid in view.catch_abort)
        parents = {process.pid: process.parent for process in view.own}
        numbers = {pid: rank.number for pid, rank in ranks.items()}
        return with_ranks([stack for stack in found.values() if stack], numbers, parents)

    def _end_for_stack(self, container: WatchedContainer, pid: int, has_faulthandler: bool) -> Stack | None:
        """Has a Python print its stack as it ends: through a client, to a file inside, or to the container's log."""
        name, parse = ("ABRT", parse_faulthandler) if has_faulthandler else ("INT", parse_traceback)
        texts: list[str] = []
        caught = catch_dump(self._output, self._clients, lambda _: texts.append(container.run(inside.END, name, pid)))
        stack = parse(pid, caught) or parse(pid, "".join(texts))
        if stack or not container.is_own:
            return stack
        logged = run_bounded([*container.engine, "logs", "--tail", _LOG_LINES, container.name], _ENGINE_SECONDS)
        return parse(pid, logged.output)


def _labelled(engine: tuple[str, ...], label: str) -> list[WatchedContainer]:
    listed = run_bounded([*engine, "ps", "--quiet", "--no-trunc", "--filter", f"label={label}"], _ENGINE_SECONDS)
    return [WatchedContainer(engine, name, is_own=True) for name in re.findall(r"(?m)^[0-9a-f]{64}$", listed.output)]
