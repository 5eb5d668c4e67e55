"""Turns samples, stacks and the devices' readings into signs for the judge, and says which to take next. It is pure."""

from __future__ import annotations

from collections import deque
from typing import Mapping, Sequence

from ci_matrix.agent.guard.activity import WINDOW, Meter, Sample
from ci_matrix.agent.guard.judge import Judge, ObservedPeriods, Period
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.guard.stacks import Peek, Stack, has_moved_on
from ci_matrix.agent.guard.summary import PrintedSummary
from ci_matrix.core.limits import Limits

_PEEKS = 3  # a stack has stayed in a wait only if it was seen there this often
_DEVICE_LOOKS = 3  # flat readings, before any limit may fire
_LONGEST_DEVICE_WAIT = 200  # seconds for which a limit waits for them, as when a look is stuck in a driver
_SHORTEST_DEVICE_PAUSE = 0.3  # seconds
_LONGEST_LOOK = 15  # seconds for which the busy limit waits for a last sample
_SAMPLE_LAG = 0.25  # seconds; on a crowded machine a sample may count writes that bear a time this much after its own
_RUNNING = (Activity.SPIN, Activity.WAKE, Activity.SIDE_WAKE)  # a stack can tell whether that is only a wait
_MAY_FOLLOW_THE_END = (Activity.WAKE, Activity.SIDE_WAKE, Activity.AWAITED_REPLY, Activity.REPEAT)


class Observer:
    def __init__(self, limits: Limits, now: float) -> None:
        self.judge = Judge(limits, now)
        self.shortest_limit = min(limits.stall, limits.busy, limits.exit)
        self.interval = min(max(self.shortest_limit / 4 / (WINDOW - 1), 0.1), 12)  # between samples
        self.summary: PrintedSummary | None = None  # of the tests, while nothing has been written or done since
        self._meter = Meter(limits.longest_turn)
        self._window: deque[Sample] = deque(maxlen=WINDOW)
        self._idle = Period(now, now)
        self._sampled_at = now
        self._running: dict[int, bool] = {}  # the pids that spin or wake, and whether they spin
        self._stacks: Mapping[int, Stack | None] = {}
        self._wait, self._peeks, self._peek_at = Period(now, now), 0, now  # how long, and how often, it was seen
        self._authors: tuple[int, ...] = ()  # of the summary, while they linger
        self._has_seen_authors = False  # a look at them has found no test still running
        self._device_looks: deque[float] = deque(maxlen=_DEVICE_LOOKS)
        self._ask_devices_at: float | None = now  # None where there are none to ask

    def observed(self, now: float) -> ObservedPeriods:
        """Says how far each state has been observed. Nothing has, until the devices have been seen not to work."""
        until = now if self._have_devices_been_flat() else max(self.judge.spared_at, now - _LONGEST_DEVICE_WAIT)
        idle = Period(self._idle.since, min(self._idle.until, until))
        return ObservedPeriods(
            idle,
            min(max(self._sampled_at, now - _LONGEST_LOOK), until),
            Period(self._wait.since, min(self._wait.until, idle.until)) if self._peeks >= _PEEKS else None,
            bool(self._authors) and self._has_seen_authors,
        )

    def has_been_quiet(self, now: float) -> bool:
        """Says whether there has been no progress for long enough to look beyond the command's own processes."""
        return self.judge.quiet_for(now) >= self._nearest_limit / 4

    def saw_summary(self, text: str, at: float) -> None:
        earlier = [sample.processes for sample in self._window if sample.at < at - _SAMPLE_LAG]
        self.summary = PrintedSummary(text, at, (earlier[-1] if earlier else None) or ())
        self._authors, self._has_seen_authors = (), False

    def saw_it_go_on(self, at: float) -> None:
        """Forgets a summary that came before something was written or done, since it was not the last word."""
        if self.summary and self.summary.is_before(at):
            self.summary, self._authors = None, ()

    def saw_sample(self, sample: Sample) -> None:
        if not self._window:  # on a crowded machine the first comes late, and nobody saw idleness before it
            self._idle = Period(sample.at, self._idle.until)
        elif self.judge.progress_at > self._window[-1].at:
            self._meter.start_again()
        self._window.append(sample)
        if self.summary and self.summary.is_before(sample.at):
            self._authors = tuple(author.pid for author in self.summary.lingering_authors(sample.processes or ()))
        signs = self._meter.signs(sample)
        for sign in signs:
            self.judge.saw(sign, sample.at)
        spinning = {sign.pid for sign in signs if sign.activity is Activity.SPIN}
        self._running = {sign.pid: sign.pid in spinning for sign in signs if sign.pid and sign.activity in _RUNNING}
        if len(self._window) < WINDOW:
            return
        self._sampled_at = sample.at
        if spinning or not self._meter.has_just_woken:
            self._idle = Period(self._idle.since, sample.at)
        if any(sign.activity not in _MAY_FOLLOW_THE_END for sign in signs):
            # An interpreter takes a moment to tear down.
            self.saw_it_go_on(self._window[0].at - self.judge.limits.exit / 2)

    def wants_stacks(self, now: float) -> tuple[int, ...]:
        """Returns the pids whose stacks could show that they only wait, that they get on, or that their tests do."""
        if not self._window or self._window[-1].at - self.judge.spared_at < 2 * self.interval:
            return ()
        if self._authors and not self._has_seen_authors:
            return self._authors
        spinning = tuple(pid for pid, spins in self._running.items() if spins)
        return spinning or tuple(self._running) if now >= self._peek_at else ()

    def saw_stacks(self, now: float, peek: Peek) -> None:
        earlier, self._stacks = self._stacks, peek.stacks
        if self._authors and peek.stacks.keys() >= set(self._authors):
            self._has_seen_authors = True
            if peek.is_in_a_test:
                self.summary, self._authors = None, ()
        if any(self._running.get(pid) and has_moved_on(earlier.get(pid), peek.stacks[pid]) for pid in peek.stacks):
            self.judge.saw(Sign(Activity.WORK, "its stacks move"), now)
        waits = _waits(peek.stacks)
        has_stayed = bool(waits) and waits == _waits(earlier)
        self._peeks = self._peeks + 1 if has_stayed else int(bool(waits))
        self._wait = Period(self._wait.since if has_stayed else now, now)
        self._peek_at = now + self.interval * (2 if waits else WINDOW)

    def wants_devices(self, now: float) -> bool:
        is_due = self._ask_devices_at is not None and now >= self._ask_devices_at
        return is_due and now - self.judge.spared_at >= self._nearest_limit / 4

    def saw_devices(self, began: float, now: float, signs: Sequence[Sign], has_answered: bool) -> None:
        """Notes a look at the devices. A tool that gave no answer is not waited for, and is asked again much later."""
        for sign in signs:
            self.judge.saw(sign, now)
        self._device_looks.extend([began] * (1 if has_answered else _DEVICE_LOOKS))
        pause = max(self._nearest_limit / 15, _SHORTEST_DEVICE_PAUSE)
        self._ask_devices_at = now + (pause if has_answered else max(pause, 2 * (now - began)))

    def saw_no_devices(self) -> None:
        self._ask_devices_at = None

    @property
    def _nearest_limit(self) -> float:
        limits = self.judge.limits
        return self.shortest_limit if self._authors else min(limits.stall, limits.busy)

    def _have_devices_been_flat(self) -> bool:
        looks = [at for at in self._device_looks if at > self.judge.spared_at]
        return self._ask_devices_at is None or len(looks) >= _DEVICE_LOOKS


def _waits(stacks: Mapping[int, Stack | None]) -> dict[int, object]:
    """Returns where each process waits, or nothing unless all of them do."""
    waits: dict[int, object] = {pid: stack and stack.wait for pid, stack in stacks.items()}
    return waits if all(waits.values()) else {}
