"""Decides when a command has hung, from the signs that it has shown and their times. This module is pure."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.core.durations import format_duration
from ci_matrix.core.limits import Limits

# Each limit counts from the last of these signs. Progress, work and outside waits start every one again.
_SPARING = (Activity.PROGRESS, Activity.WORK, Activity.OUTSIDE_WAIT)
_ENDS_A_KNOWN_WAIT = (*_SPARING, Activity.REPEAT, Activity.POLL)
_ENDS_A_STALL = (*_ENDS_A_KNOWN_WAIT, Activity.SPIN, Activity.WAKE, Activity.SIDE_WAKE)
# A thread that goes on waking is the usual cause of a hang at exit, so only the main one counts.
_DELAYS_AN_EXIT = (*_ENDS_A_KNOWN_WAIT, Activity.SPIN, Activity.WAKE, Activity.AWAITED_REPLY)


class Stop(NamedTuple):
    limit: str  # the one that fired, as its flag spells it
    reason: str


class Period(NamedTuple):
    since: float
    until: float


class ObservedPeriods(NamedTuple):
    """How far each state has been observed. Time in which nobody looked counts toward no limit."""

    idle: Period  # in which any sign would have been seen
    busy_until: float
    known_wait: Period | None = None  # in which the stacks have stayed in one
    have_tests_ended: bool = False


class _Countdown(NamedTuple):
    limit: str
    seconds: float
    period: Period
    reason: str

    @property
    def left(self) -> float:
        return self.period.since + self.seconds - self.period.until


class Judge:
    def __init__(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self._started, self._longest_gap = now, 0.0
        self._last = {Activity.PROGRESS: (now, "")}  # the time and the words of each activity's last sign
        self._noticed: set[str] = set()  # the limits of which the user has been told since the last progress
        self._has_reported_hang = self._has_reported_timeout = False
        self._hung_at = -1.0  # of the last hang that was reported

    @property
    def progress_at(self) -> float:
        return self._last[Activity.PROGRESS][0]

    @property
    def spared_at(self) -> float:
        """When the command last made progress, worked, or waited for something outside."""
        return self._last_of(_SPARING)

    def quiet_for(self, now: float) -> float:
        return now - self.progress_at

    def longest_gap(self, now: float) -> float:
        """The longest time without a sign that spares the command, which is what `busy-timeout` must exceed."""
        return max(self._longest_gap, now - self.spared_at)

    def saw(self, sign: Sign, at: float) -> None:
        if sign.activity in _SPARING:
            self._longest_gap, self._has_reported_hang = self.longest_gap(at), False
        if sign.activity is Activity.PROGRESS:
            self._noticed = set()
        if sign.activity not in self._last or at > self._last[sign.activity][0]:
            self._last[sign.activity] = at, sign.what

    def excuse(self, at: float) -> None:
        """Starts the limits again, since the command was suspended, nobody read its output, or the guard failed."""
        self._last[Activity.PROGRESS] = max(self.progress_at, at), ""

    def verdict(self, now: float, observed: ObservedPeriods) -> Stop | None:
        """Returns each hang once, and the overall limit once, since the command may be left to go on."""
        due = next((each for each in self._countdowns(now, observed) if each.left <= 0), None)
        if due and not self._has_reported_hang:
            self._has_reported_hang, self._hung_at = True, now
            return Stop(due.limit, due.reason)
        if now - self._started >= self.limits.timeout and not self._has_reported_timeout:
            self._has_reported_timeout = True
            ran, quiet = format_duration(now - self._started), format_duration(self.quiet_for(now))
            return Stop("timeout", f"still running after {ran}, the overall limit; the last progress was {quiet} ago")
        return None

    def notice(self, now: float, observed: ObservedPeriods) -> str | None:
        """Says what the guard sees and when it will act, once, when half of a limit has gone."""
        half_gone = (each for each in self._countdowns(now, observed) if each.left <= each.seconds / 2 < float("inf"))
        nearest = min(half_gone, key=lambda each: each.left, default=None)
        if not nearest or nearest.limit in self._noticed or self._has_reported_hang:
            return None
        self._noticed.add(nearest.limit)
        act = "stop the command" if self.limits.on_hang == "stop" else "report a hang"
        left = format_duration(max(nearest.period.since + nearest.seconds - now, 0))
        return f"{nearest.reason}; unless that changes, {nearest.limit} will {act} in {left}"

    def long_silence(self, now: float) -> str | None:
        """Says why a command that has made no progress for a whole busy limit is left to go on, if it is."""
        at, what = max(self._last.get(activity, (0.0, "")) for activity in _SPARING)
        if at - max(self.progress_at, self._hung_at) < self.limits.busy:
            return None
        return f"no progress for {format_duration(self.quiet_for(now))}, but {what}, so it is left to go on"

    def _countdowns(self, now: float, observed: ObservedPeriods) -> Iterator[_Countdown]:
        limits, idle, wait = self.limits, observed.idle, observed.known_wait
        lasted = format_duration(self.quiet_for(now))
        quiet = f"no progress for {lasted}"
        if observed.have_tests_ended:
            reason = f"hang at exit: the tests ended {lasted} ago, but the process did not"
            yield _Countdown("exit-timeout", limits.exit, self._after(_DELAYS_AN_EXIT, idle), reason)
        reason = f"{quiet}, and the processes are idle"
        yield _Countdown("stall-timeout", limits.stall, self._after(_ENDS_A_STALL, idle), reason)
        if wait:
            reason = f"{quiet}, and the stacks stay in a known wait"
            yield _Countdown("stall-timeout", limits.stall, self._after(_ENDS_A_KNOWN_WAIT, wait), reason)
        lately = max(self.spared_at, observed.busy_until - limits.longest_turn)
        seen = (self._last[activity] for activity in _ENDS_A_STALL if activity in self._last)
        doing = next((what for at, what in seen if at > lately), None)
        reason = f"{quiet}, and {doing}" if doing else quiet
        yield _Countdown("busy-timeout", limits.busy, Period(self.spared_at, observed.busy_until), reason)

    def _after(self, activities: Sequence[Activity], period: Period) -> Period:
        return Period(max(period.since, self._last_of(activities)), period.until)

    def _last_of(self, activities: Sequence[Activity]) -> float:
        return max(self._last[activity][0] for activity in activities if activity in self._last)
