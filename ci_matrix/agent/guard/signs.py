"""Names what a step can be seen to do, and reads those signs from its processes' counters. This module is pure.

CPU use alone cannot tell a spin from a computation. Work is what a hang does not do: it grows, reads on, or goes from
one computing program to the next.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard.procfs import Process, ProcessKey
from ci_matrix.agent.guard.progress import RecentMap

if TYPE_CHECKING:
    from ci_matrix.agent.guard.hidden_output import FileChange

WINDOW = 6  # samples over which CPU use is judged: a quarter of the shortest limit, or up to a minute

_SPINNING = 0.05  # of a core, which is enough to feed a device
_TICK = 0.01  # seconds, by which a count of CPU time may be off
# A hang leaks a little and reads a little, so growth must outrun these bytes a second, by a whole step.
_MEMORY_CREEP, _INPUT_CREEP, _GROWTH_STEP = 20_000, 60_000, 500_000
# Seconds of CPU. One turn of a poll starts a program that answers at once.
_COMPUTED, _COMPUTED_LONG = 0.1, 0.5
_WITHOUT_REST = 0.75  # of the samples


class Activity(Enum):
    """Names the kinds of thing that a step can be seen to do. `judge.py` says which limit each one earns."""

    PROGRESS = auto()  # new output, another test, the heartbeat
    WORK = auto()  # something that a hang does not do, such as reading further or making its device's readings move
    OUTSIDE_WAIT = auto()  # for a remote client, a lock that another holds, or an earlier step that gets on
    POLL = auto()  # starts programs or talks, with nothing to show for it
    REPEAT = auto()  # writes what it has written before
    SPIN = auto()  # uses the CPU
    WAKE = auto()  # a main thread sleeps and wakes
    SIDE_WAKE = auto()  # another thread does
    AWAITED_REPLY = auto()  # is blocked on a connection that leads out of the step, to a peer that may be dead


class Sign(NamedTuple):
    """Holds one thing that a step was seen to do."""

    activity: Activity
    what: str = ""  # a clause for a message; it is published, so it holds none of the job's own words
    pid: int | None = None  # of the process that shows it, if that is one of the command's tree


PROGRESS = Sign(Activity.PROGRESS)
REPEAT = Sign(Activity.REPEAT, "the output only repeats itself")


class Sample(NamedTuple):
    """Holds all that one look at a tree of processes found."""

    at: float
    processes: Sequence[Process] | None  # None where they could not be read
    signs: Sequence[Sign] = ()  # seen since the last sample by other means than their counters
    changes: Sequence[FileChange] = ()
    has_unread_output: bool = False  # bytes that could be counted but not read
    has_monitors: bool = False  # so what is on the screen may be theirs
    has_job_written: bool = True  # a process other than a monitor has, in this interval or the last
    is_deadlocked: bool = False  # see Waits.is_deadlocked
    cost: float = 0  # the guard's own seconds of CPU


class ActivityMeter:
    """Turns the samples of one tree of processes, given in order, into signs of work, polling and spinning."""

    def __init__(self, longest_turn: float) -> None:
        """Takes the age in seconds after which a command that is run again is no turn of a poll."""
        self._longest_turn = longest_turn
        self._window: deque[Sample] = deque(maxlen=WINDOW)
        self._runnable: deque[tuple[float, set[ProcessKey]]] = deque()  # in each sample of the last `longest_turn`
        self._runs: dict[tuple[ProcessKey, int], _Run] = {}
        self._ended_commands: RecentMap[bool] = RecentMap()

    @property
    def has_just_woken(self) -> bool:
        """Says whether one process wanted a core in both of the last samples, as when it starts to work or exit."""
        return len(self._window) > 1 and bool(_runnable(self._window[-1]) & _runnable(self._window[-2]))

    def start_again(self) -> None:
        """Forgets the highest values and the commands that have run, since progress begins a new piece of work."""
        self._runs, self._ended_commands = {}, RecentMap()

    def signs(self, sample: Sample) -> list[Sign]:
        """Returns the signs that a sample shows or carries. One turn of a poll gives no sign of work or of a wait."""
        if sample.processes is None:
            return [*sample.signs, Sign(Activity.POLL, "its processes cannot be read")]
        self._window.append(sample)
        self._runnable.append((sample.at, _runnable(sample)))
        while self._runnable[0][0] < sample.at - self._longest_turn:
            self._runnable.popleft()
        signs = [*sample.signs, *self._follow_runs(sample.at, sample.processes), *self._polls(), *self._spins()]
        turns = {run.process.pid for run in self._runs.values() if self._is_turn(run, sample.at)}
        proofs = (Activity.WORK, Activity.OUTSIDE_WAIT)
        return [sign for sign in signs if not (sign.activity in proofs and sign.pid in turns)]

    def _is_turn(self, run: _Run, now: float) -> bool:
        return run.is_repeat and now - run.process.started < self._longest_turn

    def _follow_runs(self, at: float, processes: Sequence[Process]) -> Iterator[Sign]:
        """Yields the signs of work: programs that compute one after another, growing memory, and new input."""
        living = {process.key for process in processes}
        ended = [run for run in self._runs.values() if run.process.key not in living]
        is_without_rest = bool(ended) and self._has_had_no_rest(living)
        if any(_has_computed(run, is_without_rest) for run in ended):
            yield Sign(Activity.WORK, "its programs compute one after another")
        for run in ended:
            self._ended_commands.put(run.process.command, True)
        earlier, self._runs = self._runs, {}
        for process in processes:
            is_repeat = bool(self._ended_commands.get(process.command))
            new = _Run(process, is_repeat, _MemoryGauge(self._longest_turn), _Gauge(_INPUT_CREEP))
            run = self._runs[process.key, process.command] = earlier.get((process.key, process.command), new)
            if process.children_faults != run.process.children_faults:  # it has inherited what a child read
                run.input = new.input
            run.process = process
            if run.memory.has_grown(at, process.memory):
                yield Sign(Activity.WORK, f"the memory of {process.program} keeps growing", process.pid)
            if run.input.has_grown(at, process.new_input):
                yield Sign(Activity.WORK, f"{process.program} keeps reading", process.pid)

    def _has_had_no_rest(self, living: set[ProcessKey]) -> bool:
        """Says whether programs that have ended wanted a core in most samples. On a crowded machine they get little."""
        busy = sum(bool(keys - living) for _, keys in self._runnable)
        return busy >= _WITHOUT_REST * (len(self._runnable) - 1)

    def _polls(self) -> Iterator[Sign]:
        """Yields a sign if a program has started or ended since the sample before, however brief it was."""
        last_two = list(self._window)[-2:]
        marks = [{(p.key, p.children_faults) for p in sample.processes or ()} for sample in last_two]
        if marks[0] != marks[-1]:
            yield Sign(Activity.POLL, "it only polls, with short-lived programs")

    def _spins(self) -> Iterator[Sign]:
        """Yields a sign for each process that has used the CPU, or wanted it, throughout the window."""
        first, last = self._window[0], self._window[-1]
        earlier = {process.key: process for process in first.processes or ()} if last.at > first.at else {}
        never_slept = set.intersection(*map(_runnable, self._window))
        for process in (process for process in last.processes or () if process.key in earlier):
            has_used_cpu = process.cpu - earlier[process.key].cpu >= _SPINNING * (last.at - first.at) + _TICK
            if has_used_cpu or process.key in never_slept:
                doing = "waits for a disk or a driver" if process.state == "D" else "keeps using the CPU"
                yield Sign(Activity.SPIN, f"{process.program} {doing}", process.pid)


@dataclass
class _Run:
    """Holds what is known of one process, for as long as it runs one command."""

    process: Process  # as it was last seen
    is_repeat: bool  # the same command has ended before, since the last progress
    memory: _MemoryGauge
    input: _Gauge


class _Gauge:
    """Notices when a number has grown past its highest value by more than a slow creep explains."""

    def __init__(self, creep: float) -> None:
        self._creep = creep
        self._mark: tuple[float, float] | None = None  # a time, and the highest value that was explained by then

    def has_grown(self, at: float, value: float) -> bool:
        then, high = self._mark or (at, value)
        explained = min(high + self._creep * (at - then), max(high, value))
        has_grown = value - explained >= _GROWTH_STEP
        self._mark = at, value if has_grown else explained
        return has_grown


class _MemoryGauge:
    """Notices growth as a `_Gauge` does, and also below an earlier peak, once memory has not fallen for a turn."""

    def __init__(self, longest_turn: float) -> None:
        self._longest_turn = longest_turn
        self._overall = _Gauge(_MEMORY_CREEP)
        self._since_fall, self._fell_at, self._high = _Gauge(_MEMORY_CREEP), 0.0, 0.0

    def has_grown(self, at: float, value: float) -> bool:
        if value <= self._high - _GROWTH_STEP:
            self._since_fall, self._fell_at, self._high = _Gauge(_MEMORY_CREEP), at, value
        self._high = max(self._high, value)
        has_grown_again = self._since_fall.has_grown(at, value) and at - self._fell_at >= self._longest_turn
        return self._overall.has_grown(at, value) or has_grown_again


def _has_computed(ended: _Run, is_without_rest: bool) -> bool:
    """Says whether a program did a piece of work. One turn of a poll repeats its command, and is brief or rests."""
    process = ended.process
    is_new = bool(process.command) and not ended.is_repeat and not process.is_fork
    if is_without_rest:
        return is_new or process.cpu >= _COMPUTED
    return is_new and process.cpu >= _COMPUTED_LONG


def _runnable(sample: Sample) -> set[ProcessKey]:
    return {process.key for process in sample.processes or () if process.is_runnable}
