"""Decides when a command has hung. This module is pure: it is told what was seen, and when.

`Judge` holds the rules: which sign starts which limit again. `Observer` feeds it, and keeps track of how far each state
has been observed, since time in which nobody looked proves nothing.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.signs import WINDOW, Activity, ActivityMeter, Sample, Sign
from ci_matrix.core.durations import OFF, format_duration
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import Limits

if TYPE_CHECKING:
    from ci_matrix.agent.guard.stacks import Stack, StackSample

# Each limit counts from the last of these signs. Progress, work and outside waits start every one again.
_SPARING = (Activity.PROGRESS, Activity.WORK, Activity.OUTSIDE_WAIT)
_ENDS_A_KNOWN_WAIT = (*_SPARING, Activity.REPEAT, Activity.POLL)
_ENDS_A_STALL = (*_ENDS_A_KNOWN_WAIT, Activity.SPIN, Activity.WAKE, Activity.SIDE_WAKE)
# A thread that goes on waking is the usual cause of a hang at exit, so only the main one counts.
_DELAYS_AN_EXIT = (*_ENDS_A_KNOWN_WAIT, Activity.SPIN, Activity.WAKE, Activity.AWAITED_REPLY)

_TIMES_IN_WAIT = 3  # a stack has stayed in a wait only if it was seen there this often
_DEVICE_LOOKS = 3  # flat readings, before any limit may fire
_LONGEST_DEVICE_WAIT = 200  # seconds for which a limit waits for them, as when a look is stuck in a driver
_SHORTEST_DEVICE_PAUSE = 0.3  # seconds
_LONGEST_LOOK = 15  # seconds for which the busy limit waits for a last sample
_SAMPLE_LAG = 0.25  # seconds; on a crowded machine a sample may count writes that bear a time this much after its own
_RUNNING = (Activity.SPIN, Activity.WAKE, Activity.SIDE_WAKE)  # a stack can tell whether that is only a wait
_MAY_FOLLOW_THE_END = (Activity.WAKE, Activity.SIDE_WAKE, Activity.AWAITED_REPLY, Activity.REPEAT)
_CLOCK_SLACK = 0.05  # between a write and the guard's reading of it


class Period(NamedTuple):
    since: float
    until: float


class ObservedPeriods(NamedTuple):
    """Says how far each state has been observed. Time in which nobody looked counts toward no limit."""

    idle: Period  # in which any sign would have been seen
    busy_until: float
    known_wait: Period | None = None  # in which the stacks have stayed in one
    have_tests_ended: bool = False


class _Countdown(NamedTuple):
    """Holds one limit, and the period that has so far counted toward it."""

    limit: str
    seconds: float
    period: Period
    reason: str

    @property
    def left(self) -> float:
        return self.period.since + self.seconds - self.period.until


class Judge:
    """Remembers when each kind of sign last came, and says when a limit has run out."""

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
        """Returns when the command last made progress, worked, or waited for something outside."""
        return self._last_of(_SPARING)

    def quiet_for(self, now: float) -> float:
        """Returns the seconds since the last progress."""
        return now - self.progress_at

    def longest_gap(self, now: float) -> float:
        """Returns the longest time without a sign that spares the command, which is what `busy-timeout` must exceed."""
        return max(self._longest_gap, now - self.spared_at)

    def saw(self, sign: Sign, at: float) -> None:
        if sign.activity in _SPARING:
            self._longest_gap, self._has_reported_hang = self.longest_gap(at), False
        if sign.activity is Activity.PROGRESS:
            self._noticed = set()
        if sign.activity not in self._last or at > self._last[sign.activity][0]:
            self._last[sign.activity] = at, sign.what

    def restart_limits(self, at: float) -> None:
        """Starts the limits again, since the command was suspended, nobody read its output, or the guard failed."""
        self._last[Activity.PROGRESS] = max(self.progress_at, at), ""

    def verdict(self, now: float, observed: ObservedPeriods) -> Finding | None:
        """Returns a hang if a limit has run out. Its rule is the name of that limit.

        Each hang is returned once, and the overall limit once, since the command may be left to go on.
        """
        due = next((each for each in self._countdowns(now, observed) if each.left <= 0), None)
        if due and not self._has_reported_hang:
            self._has_reported_hang, self._hung_at = True, now
            return Finding.of(due.limit, Verdict.HUNG, due.reason)
        if now - self._started >= self.limits.timeout and not self._has_reported_timeout:
            self._has_reported_timeout = True
            ran, quiet = format_duration(now - self._started), format_duration(self.quiet_for(now))
            reason = f"still running after {ran}, the overall limit; the last progress was {quiet} ago"
            return Finding.of("timeout", Verdict.HUNG, reason)
        return None

    def notice(self, now: float, observed: ObservedPeriods, stops: str = "the command") -> str | None:
        """Says what the guard sees and when it will act, once, when half of a limit has gone."""
        running = (each for each in self._countdowns(now, observed) if each.seconds != OFF)
        half_gone = (each for each in running if each.left <= each.seconds / 2)
        nearest = min(half_gone, key=lambda each: each.left, default=None)
        if not nearest or nearest.limit in self._noticed or self._has_reported_hang:
            return None
        self._noticed.add(nearest.limit)
        act = f"stop {stops}" if self.limits.on_hang == "stop" else "report a hang"
        left = format_duration(max(nearest.period.since + nearest.seconds - now, 0))
        return f"{nearest.reason}; unless that changes, {nearest.limit} will {act} in {left}"

    def long_silence(self, now: float) -> str | None:
        """Says why a command that has made no progress for a whole busy limit is left to go on, if it is."""
        at, what = max(self._last.get(activity, (0.0, "")) for activity in _SPARING)
        if at - max(self.progress_at, self._hung_at) < self.limits.busy:
            return None
        return f"no progress for {format_duration(self.quiet_for(now))}, but {what}, so it is left to go on"

    def _countdowns(self, now: float, observed: ObservedPeriods) -> Iterator[_Countdown]:
        """Yields the countdown of each limit that applies. Of two that run out together, the first is reported."""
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
        """Returns the part of a period that came after the last sign of these activities."""
        return Period(max(period.since, self._last_of(activities)), period.until)

    def _last_of(self, activities: Sequence[Activity]) -> float:
        return max(self._last[activity][0] for activity in activities if activity in self._last)


class Observer:
    """Turns samples, stacks and the devices' readings into signs for the judge, and says which to take next."""

    def __init__(self, limits: Limits, now: float) -> None:
        self.judge = Judge(limits, now)
        self.shortest_limit = min(limits.stall, limits.busy, limits.exit)
        self.interval = min(max(self.shortest_limit / 4 / (WINDOW - 1), 0.1), 12)  # between samples
        self.summary: PrintedSummary | None = None  # of the tests, while nothing has been written or done since
        self.exiting_after: str | None = None  # the result of a pytest that has said that it ended, and still lives
        self._meter = ActivityMeter(limits.longest_turn)
        self._window: deque[Sample] = deque(maxlen=WINDOW)
        self._idle = Period(now, now)
        self._sampled_at = now
        self._running: dict[int, bool] = {}  # the pids that spin or wake, and whether they spin
        self._stacks: Mapping[int, Stack | None] = {}
        self._stacks_due_at = now
        self._wait, self._times_in_wait = Period(now, now), 0  # how long, and how often, the same wait was seen
        self._authors: tuple[int, ...] = ()  # of the summary, while they linger
        self._has_seen_authors = False  # a look at them has found no test still running
        self._device_looks: deque[float] = deque(maxlen=_DEVICE_LOOKS)
        self._ask_devices_at: float | None = now  # None where there are none to ask

    def observed(self, now: float) -> ObservedPeriods:
        """Returns how far each state has been observed. None has, until the devices have been seen not to work."""
        until = now if self._have_devices_been_flat() else max(self.judge.spared_at, now - _LONGEST_DEVICE_WAIT)
        idle = Period(self._idle.since, min(self._idle.until, until))
        wait = Period(self._wait.since, min(self._wait.until, idle.until))
        return ObservedPeriods(
            idle,
            busy_until=min(max(self._sampled_at, now - _LONGEST_LOOK), until),
            known_wait=wait if self._times_in_wait >= _TIMES_IN_WAIT else None,
            have_tests_ended=bool(self.exiting_after or (self._authors and self._has_seen_authors)),
        )

    @property
    def tests_result(self) -> str | None:
        """Returns how the tests have ended, if that was the command's last word."""
        return self.exiting_after or (self.summary.text if self.summary else None)

    def has_been_quiet(self, now: float) -> bool:
        """Says whether there has been no progress for long enough to look beyond the command's own processes."""
        return self.judge.quiet_for(now) >= self._nearest_limit / 4

    def saw_summary(self, text: str, at: float) -> None:
        """Notes that a summary of the tests was printed, which may turn out to be the command's last word."""
        earlier = [sample for sample in self._window if sample.at < at - _SAMPLE_LAG]
        before = earlier[-1].processes if earlier else None
        self.summary = PrintedSummary(text, at, before or ())
        self._authors, self._has_seen_authors = (), False

    def saw_it_go_on(self, at: float) -> None:
        """Forgets a summary that came before something was written or done, since it was not the last word."""
        if self.summary and self.summary.is_before(at):
            self.summary, self._authors = None, ()

    def saw_sample(self, sample: Sample) -> None:
        """Gives the judge the signs of a sample, and extends the period in which idleness would have been seen."""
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
        if now < self._stacks_due_at:
            return ()
        spinning = tuple(pid for pid, spins in self._running.items() if spins)
        return spinning or tuple(self._running)

    def saw_stacks(self, now: float, sample: StackSample) -> None:
        """Notes whether the tests still run, whether the stacks move, and how long they have stayed in a wait."""
        earlier, self._stacks = self._stacks, sample.stacks
        if self._authors and sample.stacks.keys() >= set(self._authors):
            self._has_seen_authors = True
            if sample.is_in_a_test:
                self.summary, self._authors = None, ()
        spinning = {pid: stack for pid, stack in sample.stacks.items() if stack and self._running.get(pid)}
        if any(stack.has_moved_on_from(earlier.get(pid)) for pid, stack in spinning.items()):
            self.judge.saw(Sign(Activity.WORK, "its stacks move"), now)
        waits = _waits(sample.stacks)
        if waits and waits == _waits(earlier):
            self._wait, self._times_in_wait = Period(self._wait.since, now), self._times_in_wait + 1
        else:
            self._wait, self._times_in_wait = Period(now, now), 1 if waits else 0
        self._stacks_due_at = now + self.interval * (2 if waits else WINDOW)

    def wants_devices(self, now: float) -> bool:
        """Says whether it is time to ask the devices if they work."""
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
        return self.shortest_limit if self._authors or self.exiting_after else min(limits.stall, limits.busy)

    def _have_devices_been_flat(self) -> bool:
        looks = [at for at in self._device_looks if at > self.judge.spared_at]
        return self._ask_devices_at is None or len(looks) >= _DEVICE_LOOKS


def _waits(stacks: Mapping[int, Stack | None]) -> dict[int, object]:
    """Returns where each process waits, or nothing unless all of them do."""
    waits: dict[int, object] = {pid: stack and stack.wait for pid, stack in stacks.items()}
    return waits if all(waits.values()) else {}


class PrintedSummary:
    """Decides whether a test summary was the command's last word, so that only its exit is left."""

    def __init__(self, text: str, at: float, before: Sequence[Process]) -> None:
        """Takes the summary, when it was printed, and the processes of the last sample before that."""
        self.text, self.at = text, at
        self._before = {process.key: process for process in before}

    def is_before(self, at: float) -> bool:
        return at > self.at + _CLOCK_SLACK

    def lingering_authors(self, processes: Sequence[Process]) -> list[Process]:
        """Returns the processes that may have printed it, unless the script has moved on or its author has ended."""
        authors = [process for process in processes if self._may_have_printed(process)]
        if not authors:
            return []
        youngest = max(author.born for author in authors)
        has_moved_on = any(each.born > youngest and each.started > self.at - _CLOCK_SLACK for each in processes)
        return [] if has_moved_on or self._has_a_peer_ended(processes, authors) else authors

    def _may_have_printed(self, process: Process) -> bool:
        before = self._before.get(process.key) or Process(process.pid)
        return process.written_itself > before.written_itself and process.started <= self.at and _can_test(process)

    def _has_a_peer_ended(self, processes: Sequence[Process], authors: Sequence[Process]) -> bool:
        """Says whether a shard that ran beside the authors has gone, and so is the likelier author. No worker is."""
        if not any(author.key in self._before for author in authors):
            return False
        ended = [self._before[key] for key in self._before.keys() - {process.key for process in processes}]
        families = {process.pid for process in (*authors, *ended) if _can_test(process)}
        return any(_can_test(process) and process.parent not in families for process in ended)


def _can_test(process: Process) -> bool:
    return process.name not in patterns.SHELLS | patterns.FILTERS
