"""Knows which processes are ranks, and finds one that has died or never started while others wait. It is pure."""

from __future__ import annotations

import os
import re
import signal
from typing import Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.stacks import name_ranks

_REMEMBERED = 512  # processes that have ended
_STARTED_TOGETHER = 5  # seconds
_LARGEST_WORLD = 1 << 16


class Rank(NamedTuple):
    number: int
    peers: range = range(0)  # the ranks that belong on this machine, as far as its launcher has said


class EndedRank(NamedTuple):
    process: Process  # as it was last seen
    rank: Rank | None
    at: float
    is_unnoticed: bool = False  # it has stayed a zombie, so its parent does not know
    was_polled: bool = False  # its script had put it in the background, and gone on to poll


def rank_of(variables: Mapping[str, str]) -> Rank | None:
    def first(*names: str) -> int | None:
        return next((int(variables[n]) for n in names if re.fullmatch("[0-9]{1,9}", variables.get(n, ""))), None)

    number, local = first(*patterns.RANK_VARIABLES), first(*patterns.LOCAL_RANK_VARIABLES)
    if number is None:
        return None
    local_size = first(*patterns.LOCAL_SIZE_VARIABLES)
    if local is not None and local_size:
        return Rank(number, range(number - local, number - local + min(local_size, _LARGEST_WORLD)))
    return Rank(number, range(min(first(*patterns.SIZE_VARIABLES) or 0, _LARGEST_WORLD)))


def own_ranks(processes: Sequence[Process], ranks: Mapping[int, Rank | None]) -> dict[int, Rank]:
    """Leaves out a rank's own workers, which inherit its variables."""
    found = ((process, ranks.get(process.pid)) for process in processes)
    return {process.pid: rank for process, rank in found if rank and rank != ranks.get(process.parent)}


class Roster:
    """Remembers the processes that have ended, since a dead rank leaves nothing to look at."""

    def __init__(self, rank_of_process: Callable[[int], Rank | None]) -> None:
        self.ended: dict[tuple[int, int], EndedRank] = {}
        self._rank_of = rank_of_process
        self._living: dict[tuple[int, int], tuple[Process, Rank | None]] = {}

    @property
    def ranks(self) -> dict[int, Rank]:
        """The living ranks, by pid."""
        living = self._living.values()
        return own_ranks([process for process, _ in living], {process.pid: rank for process, rank in living})

    def update(self, processes: Sequence[Process], zombies: Sequence[Process], at: float) -> None:
        before, self._living = self._living, {}
        for process in processes:
            known = before.get(process.key)
            is_same = known and known[0].name == process.name  # a program that it starts has other variables
            self._living[process.key] = process, known[1] if known and is_same else self._rank_of(process.pid)
        ranks = {process.pid: rank for process, rank in before.values()}
        gone = [process for key, (process, _) in before.items() if key not in self._living]
        owned = own_ranks(gone, ranks)
        unnoticed = {process.key for process in zombies} & self.ended.keys()
        self.ended = {key: each._replace(is_unnoticed=key in unnoticed) for key, each in self.ended.items()}
        polls = {each.parent: (each.born, each.pid) for each, _ in before.values() if each.name in patterns.POLLERS}
        for process in [*gone, *zombies]:
            was_polled = polls.get(process.parent, (0, 0)) > (process.born, process.pid)
            earlier = self.ended.get(process.key) or EndedRank(
                process, owned.get(process.pid), at, was_polled=was_polled
            )
            self.ended[process.key] = earlier._replace(process=process)
        for key in list(self.ended)[:-_REMEMBERED]:
            del self.ended[key]


def absences(
    living: Sequence[Process], ranks: Mapping[int, Rank], ended: Collection[EndedRank], waiting: Collection[int]
) -> Iterator[str]:
    """Says who is missing, in words. `waiting` holds the pids whose stacks show a wait for another process."""
    present = {rank.number for rank in ranks.values()}
    missing = {number for rank in ranks.values() for number in rank.peers} - present
    began = min((process.started for process in living if process.pid in ranks), default=float("inf"))
    dead = {
        each.rank.number: each.process
        for each in ended
        if each.rank and each.rank.number not in present and each.at >= began
    }
    workers = [] if dead else list(_dead_workers(living, ended, {*waiting, *ranks}))
    if len(missing) == len(workers) == 1:  # it set its rank after it had started
        dead, workers = {min(missing): workers[0][0]}, []
    for number, process in sorted(dead.items()):
        yield f"rank {number} (pid {process.pid}) {_ending(process)}, while {name_ranks(present)} did not"
    for process, siblings in workers:
        place = sum((sibling.born, sibling.pid) < (process.born, process.pid) for sibling in siblings)
        who = f"worker {place} of {len(siblings) + 1} (pid {process.pid}, counted from 0 in the order of starting)"
        yield f"{who} {_ending(process)}, while the others did not"
    if not dead and not workers:
        yield from _lost_children(living, ended)
    if missing - dead.keys():
        yield f"{name_ranks(missing - dead.keys())} never started on this machine, or ended before the guard looked"


def _dead_workers(
    living: Sequence[Process], ended: Collection[EndedRank], waiting: Collection[int]
) -> Iterator[tuple[Process, list[Process]]]:
    """A worker has siblings of its name that started with it. One that may have ended well counts if those wait."""
    everyone = [*living, *(each.process for each in ended)]
    for process in (each.process for each in ended if each.process.name not in patterns.SHELLS):
        siblings = [
            other
            for other in everyone
            if (other.parent, other.name) == (process.parent, process.name)
            and other.key != process.key
            and abs(other.started - process.started) <= _STARTED_TOGETHER
        ]
        alive = [sibling for sibling in siblings if sibling in living]
        if any(process.exit_status or sibling.pid in waiting for sibling in alive):
            yield process, siblings


def _lost_children(living: Sequence[Process], ended: Collection[EndedRank]) -> Iterator[str]:
    """A test that terminates its server seldom waits for it, so SIGTERM is no crash."""
    plumbing = patterns.SHELLS | patterns.POLLERS | patterns.FILTERS | patterns.READERS
    only_polls = all(process.name in plumbing for process in living)
    for each in reversed(list(ended)):
        process = each.process
        what = f"process {process.pid} ({process.program}) {_ending(process)}"
        if each.is_unnoticed and process.exit_status not in (0, signal.SIGTERM):
            yield f"{what}, and its parent has not noticed"
        elif each.was_polled and only_polls and process.name not in plumbing:
            yield f"{what} in the background, and the script goes on waiting"
            return


def _ending(process: Process) -> str:
    status = process.exit_status
    if status is None:
        return "has died or ended"
    if os.WIFSIGNALED(status):
        names = {int(each): each.name for each in signal.Signals}
        return f"has died, killed by {names.get(os.WTERMSIG(status), f'signal {os.WTERMSIG(status)}')}"
    return f"has died with exit code {os.WEXITSTATUS(status)}" if status else "has ended with exit code 0"
