"""Decides when a command has hung. It is pure: it is told of writes, samples and stacks, each with its time."""

from __future__ import annotations

from collections import deque
from typing import Iterator, NamedTuple

from ci_matrix.agent.guard.activity import Sample, find_work, has_just_woken
from ci_matrix.agent.guard.limits import Limits
from ci_matrix.agent.guard.stacks import Peek
from ci_matrix.agent.guard.summary import PrintedSummary
from ci_matrix.core.durations import format_duration

_WINDOW = 6  # samples over which work is judged: a quarter of the shortest limit, or up to a minute
_PEEKS = 3  # a stack has stayed in a wait only if it was seen there this often
_LONGEST_LOOK = 15  # seconds for which the busy limit waits for a last sample
_SAMPLE_LAG = 0.25  # seconds; on a crowded machine a sample may count writes that bear a time this much after its own


class Stop(NamedTuple):
    limit: str  # the one that fired, as its flag spells it
    reason: str


class _Countdown(NamedTuple):
    limit: str
    seconds: float
    since: float
    seen_until: float  # what was not seen does not count
    reason: str

    @property
    def left(self) -> float:
        return self.since + self.seconds - self.seen_until


class Judge:
    def __init__(self, limits: Limits, now: float) -> None:
        self.shortest_limit = min(limits.stall, limits.busy, limits.exit)
        self.interval = min(max(self.shortest_limit / 4 / (_WINDOW - 1), 0.1), 12)  # between samples
        self.summary: PrintedSummary | None = None  # of the tests, while nothing has been written or done since
        self._limits = limits
        self._started = self._watched_since = self._progress_at = now
        self._longest_gap = 0.0
        self._window: deque[Sample] = deque(maxlen=_WINDOW)
        self._sampled_at = self._settled_at = now  # the last: of a sample that showed whether they are idle
        self._repeated_at = self._worked_at = self._spun_at = now  # the last: when CPU use was the only sign
        self._woke_at = self._main_woke_at = now  # of a Python, whose lines may be in its buffer
        self._waker = ""
        self._work = "the processes may be working"  # the last sign of it
        self._spinners: tuple[int, ...] = ()
        # Where the spinners' stacks have stayed, since when, and in how many peeks.
        self._waits: object = None
        self._waiting_since, self._peeks = now, 0
        self._peeked_at = self._peek_at = now
        self._authors: tuple[int, ...] = ()  # of the summary, while they linger
        self._has_seen_authors = False  # a look at them has found no test still running
        self._noted: set[str] = set()  # the limits of which the user has been told since the last progress
        self._has_reported_hang = self._has_reported_timeout = False

    def longest_gap(self, now: float) -> float:
        return max(self._longest_gap, now - self._progress_at)

    def quiet_for(self, now: float) -> float:
        return now - self._progress_at

    def saw_progress(self, at: float) -> None:
        self._longest_gap = self.longest_gap(at)
        self._noted, self._has_reported_hang = set(), False
        self.excuse(at)

    def excuse(self, at: float) -> None:
        """The silence was not the command's doing: it was suspended, nobody read its output, or the guard failed."""
        self._progress_at = max(self._progress_at, at)

    def saw_repeat(self, at: float) -> None:
        self._repeated_at = max(self._repeated_at, at)

    def saw_summary(self, text: str, at: float) -> None:
        earlier = [sample.processes for sample in self._window if sample.at < at - _SAMPLE_LAG]
        self.summary = PrintedSummary(text, at, (earlier[-1] if earlier else None) or ())
        self._authors, self._has_seen_authors = (), False

    def saw_it_go_on(self, at: float) -> None:
        """Something was written or done then, so no earlier summary was the last word."""
        if self.summary and self.summary.is_before(at):
            self.summary, self._authors = None, ()

    def saw_sample(self, sample: Sample) -> None:
        if not self._window:  # on a crowded machine the first comes late, and nobody saw idleness before it
            self._watched_since = sample.at
        self._window.append(sample)
        if self.summary and self.summary.is_before(sample.at):
            self._authors = tuple(author.pid for author in self.summary.lingering_authors(sample.processes or ()))
        for waker in sample.wakers:
            self._woke_at, self._waker = sample.at, waker.name
            self._main_woke_at = sample.at if waker.is_main_thread else self._main_woke_at
        if len(self._window) < _WINDOW:
            self._worked_at = sample.at if sample.work else self._worked_at
            return
        self._sampled_at = sample.at
        work = find_work(self._window)
        self._spinners = work.spinners if work else tuple(waker.pid for waker in sample.wakers if waker.pid)
        if work or not has_just_woken(self._window):
            self._settled_at = sample.at
        if not work:
            return
        self._work = work.what
        if work.spinners:
            self._spun_at = sample.at
        else:
            self._worked_at = sample.at
        self.saw_it_go_on(self._window[0].at - self._limits.exit / 2)  # an interpreter takes a moment to tear down

    def wants_stacks(self, now: float) -> tuple[int, ...]:
        """Gives the pids whose stacks could show that they only wait, though they run, or that their tests go on."""
        if now - self._progress_at < 2 * self.interval:
            return ()
        if self._authors and not self._has_seen_authors:
            return self._authors
        return self._spinners if now >= self._peek_at else ()

    def saw_stacks(self, now: float, peek: Peek) -> None:
        stacks = peek.stacks
        if self._authors and stacks.keys() >= set(self._authors):
            self._has_seen_authors = True
            if peek.is_in_a_test:
                self.summary, self._authors = None, ()
        waits = {pid: stack and stack.wait for pid, stack in stacks.items()}
        if waits != self._waits:
            self._waiting_since, self._peeks = now, 0
        self._waits = waits if all(waits.values()) else None
        self._peeks += bool(self._waits)
        self._peeked_at, self._peek_at = now, now + self.interval * (2 if self._waits else _WINDOW)

    def verdict(self, now: float) -> Stop | None:
        """Gives each hang once, and the overall limit once, since the command may be left to go on."""
        due = next((each for each in self._countdowns(now) if each.left <= 0), None)
        if due and not self._has_reported_hang:
            self._has_reported_hang = True
            return Stop(due.limit, due.reason)
        if now - self._started >= self._limits.timeout and not self._has_reported_timeout:
            self._has_reported_timeout = True
            ran, quiet = format_duration(now - self._started), format_duration(self.quiet_for(now))
            return Stop("timeout", f"still running after {ran}, the overall limit; the last progress was {quiet} ago")
        return None

    def notice(self, now: float) -> str | None:
        """Says what the guard sees and when it will act, once, when half of a limit has gone."""
        half_gone = (each for each in self._countdowns(now) if each.left <= each.seconds / 2 < float("inf"))
        nearest = min(half_gone, key=lambda each: each.left, default=None)
        if not nearest or nearest.limit in self._noted or self._has_reported_hang:
            return None
        self._noted.add(nearest.limit)
        act = "stop the command" if self._limits.on_hang == "stop" else "report a hang"
        left = format_duration(max(nearest.since + nearest.seconds - now, 0))
        return f"{nearest.reason}; unless that changes, {nearest.limit} will {act} in {left}"

    def _countdowns(self, now: float) -> Iterator[_Countdown]:
        limits, seen = self._limits, self._settled_at
        lasted = format_duration(self.quiet_for(now))
        active_at = max(self._progress_at, self._repeated_at, self._worked_at)
        idle_since = max(active_at, self._spun_at)
        if self._authors and self._has_seen_authors:
            reason = f"hang at exit: the tests ended {lasted} ago, but the process did not"
            # A thread that goes on waking is the usual cause of a hang at exit, so only the main one counts.
            yield _Countdown("exit-timeout", limits.exit, max(idle_since, self._main_woke_at), seen, reason)
        quiet = f"no progress for {lasted}"
        reason = f"{quiet}, and the processes are idle or only polling"
        yield _Countdown(
            "stall-timeout", limits.stall, max(idle_since, self._woke_at, self._watched_since), seen, reason
        )
        if self._peeks >= _PEEKS:
            since, reason = max(active_at, self._waiting_since), f"{quiet}, and the stacks stay in a known wait"
            yield _Countdown("stall-timeout", limits.stall, since, min(seen, self._peeked_at), reason)
        if self._repeated_at > self._progress_at:
            quiet += ", and the output only repeats itself"
        elif idle_since > self._progress_at:
            quiet += f", although {self._work}"
        elif self._woke_at > self._progress_at:
            quiet += f", although {self._waker} keeps waking, and may have lines in its buffer"
        seen = max(self._sampled_at, now - _LONGEST_LOOK)
        yield _Countdown("busy-timeout", limits.busy, self._progress_at, seen, quiet)
