"""Finds the culprit among a job's ranks: one that is missing, or one that stands elsewhere. This module is pure."""

from __future__ import annotations

import re
import signal
from typing import TYPE_CHECKING, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.procfs import Process, exit_code

if TYPE_CHECKING:
    from ci_matrix.agent.guard.stacks import Stack

_REMEMBERED = 512  # processes that have ended
_STARTED_TOGETHER = 5  # seconds
_LARGEST_WORLD = 1 << 16


class Rank(NamedTuple):
    """Holds a process's place in a distributed job."""

    number: int
    peers: range = range(0)  # the ranks that belong on this machine, as far as its launcher has said


def rank_of(variables: Mapping[str, str]) -> Rank | None:
    """Returns the rank that a process's variables give it, if any."""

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
    """Returns the ranks by pid, without a rank's own workers, which inherit its variables."""
    found = ((process, ranks.get(process.pid)) for process in processes)
    return {process.pid: rank for process, rank in found if rank and rank != ranks.get(process.parent)}


def with_ranks(stacks: Sequence[Stack], ranks: Mapping[int, Rank], processes: Sequence[Process]) -> list[Stack]:
    """Returns the stacks with their ranks. torch.multiprocessing sets no variable, but starts its ranks in order."""
    numbers = {pid: rank.number for pid, rank in ranks.items()}
    if len(numbers) <= 1:
        parents = {process.pid: process.parent for process in processes}
        spawned = {stack.pid for stack in stacks if _is_spawned(stack)}
        in_order = sorted(pid for pid in spawned if parents.get(pid) not in spawned)
        numbers.update((pid, number) for number, pid in enumerate(in_order))
    return [stack._replace(rank=numbers.get(stack.pid)) for stack in stacks]


def _is_spawned(stack: Stack) -> bool:
    return any(frame.matches(patterns.RANK_SPAWNERS) for frame in stack.threads[0].frames)


# Who stands elsewhere


def group_stacks(stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Groups the processes that stand at the same place, and returns the likeliest culprit's group first."""
    groups: dict[object, list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: (stack.rank or 0, stack.pid)):
        place = stack.wait if stack.wait and stack.thread.wait else stack.frames
        groups.setdefault((stack.rank is None, place), []).append(stack)
    return sorted(groups.values(), key=_innocence)


def _innocence(members: Sequence[Stack]) -> tuple[object, ...]:
    """Returns a sort key that is lowest for the likeliest culprit."""
    first = members[0]
    return (
        first.rank is None,  # a launcher or a helper
        not first.thread.own_frame,
        first.waits_for_a_child,
        first.waits_for_a_peer,
        len(members),
        not first.test,
        -first.pid,  # the youngest first
    )


def name_group(members: Sequence[Stack]) -> str:
    """Returns a name such as `rank 1`, `ranks 0, 2-7` or `processes 41, 42`."""
    if members[0].rank is None:
        noun = "processes" if len(members) > 1 else "process"
        return f"{noun} {_ranges([stack.pid for stack in members])}"
    return _name_ranks({stack.rank or 0 for stack in members})


def _name_ranks(ranks: Collection[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {_ranges(sorted(ranks))}"


def _ranges(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


# Who is missing


class EndedProcess(NamedTuple):
    """Holds what is known of a process that has ended, which need not have been a rank."""

    process: Process  # as it was last seen
    rank: Rank | None
    at: float
    is_unnoticed: bool = False  # it has stayed a zombie, so its parent does not know
    was_polled: bool = False  # its script had put it in the background, and gone on to poll


class Roster:
    """Remembers the processes that have ended, since a dead rank leaves nothing to look at."""

    def __init__(self, rank_of_process: Callable[[int], Rank | None]) -> None:
        self.ended: dict[tuple[int, int], EndedProcess] = {}
        self._rank_of = rank_of_process
        self._living: dict[tuple[int, int], tuple[Process, Rank | None]] = {}

    @property
    def ranks(self) -> dict[int, Rank]:
        """Returns the living ranks, by pid."""
        living = self._living.values()
        return own_ranks([process for process, _ in living], {process.pid: rank for process, rank in living})

    def update(self, processes: Sequence[Process], zombies: Sequence[Process], at: float) -> None:
        """Takes the processes of a new sample, and remembers those that have ended since the last."""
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
        polls = {each.parent: each.start_order for each, _ in before.values() if each.name in patterns.POLLERS}
        for process in [*gone, *zombies]:
            was_polled = polls.get(process.parent, (0, 0)) > process.start_order
            earlier = self.ended.get(process.key) or EndedProcess(
                process, owned.get(process.pid), at, was_polled=was_polled
            )
            self.ended[process.key] = earlier._replace(process=process)
        for key in list(self.ended)[:-_REMEMBERED]:
            del self.ended[key]


def absences(
    living: Sequence[Process], ranks: Mapping[int, Rank], ended: Collection[EndedProcess], waiting: Collection[int]
) -> Iterator[str]:
    """Yields a sentence on each rank or worker that is missing.

    `waiting` holds the pids whose stacks show a wait for another process.
    """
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
        yield f"rank {number} (pid {process.pid}) {_ending(process)}, while {_name_ranks(present)} did not"
    for process, siblings in workers:
        place = sum(sibling.start_order < process.start_order for sibling in siblings)
        who = f"worker {place} of {len(siblings) + 1} (pid {process.pid}, counted from 0 in the order of starting)"
        yield f"{who} {_ending(process)}, while the others did not"
    if not dead and not workers:
        yield from _lost_children(living, ended)
    if missing - dead.keys():
        yield f"{_name_ranks(missing - dead.keys())} never started on this machine, or ended before the guard looked"


def _dead_workers(
    living: Sequence[Process], ended: Collection[EndedProcess], waiting: Collection[int]
) -> Iterator[tuple[Process, list[Process]]]:
    """Yields each worker that has ended while a sibling lives, with its siblings.

    Siblings have one name and started together. A worker that may have ended well counts only if a sibling waits.
    """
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


def _lost_children(living: Sequence[Process], ended: Collection[EndedProcess]) -> Iterator[str]:
    """Yields a sentence on each child whose end has gone unnoticed.

    A test that terminates its server seldom waits for it, so SIGTERM is no crash.
    """
    plumbing = patterns.SHELLS | patterns.POLLERS | patterns.PIPELINE_TOOLS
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
    return describe_exit(None if process.exit_status is None else exit_code(process.exit_status))


def describe_exit(code: int | None) -> str:
    """Says how a process has ended, as in `has died, killed by SIGSEGV`. The code is negative for a signal."""
    if code is None:
        return "has died or ended"
    if code < 0:
        names = {int(each): each.name for each in signal.Signals}
        return f"has died, killed by {names.get(-code, f'signal {-code}')}"
    return f"has died with exit code {code}" if code else "has ended with exit code 0"
