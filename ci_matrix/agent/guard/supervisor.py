"""Watches a running command until it ends or hangs."""

from __future__ import annotations

import functools
import logging
import os
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ci_matrix.agent import steps
from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.command import GuardedCommand, Heartbeat
from ci_matrix.agent.guard.containers import Shim
from ci_matrix.agent.guard.errors import Task
from ci_matrix.agent.guard.judge import Observer
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.progress import OutputReader, TextSigns
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.signs import PROGRESS, REPEAT, Activity, Sample, Sign
from ci_matrix.agent.job import JobState, job_identity
from ci_matrix.core.durations import format_duration
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import HANG_LIMITS, Limits
from ci_matrix.core.test_summaries import Counts

if TYPE_CHECKING:
    from ci_matrix.agent.guard.container_watch import ContainerWatch
    from ci_matrix.agent.guard.device_work import DeviceSigns, DeviceWork
    from ci_matrix.agent.guard.resume.sessions import Sessions
    from ci_matrix.agent.guard.sampler import EarlierSteps, Sampler
    from ci_matrix.agent.guard.wheels import WheelWatch

_log = logging.getLogger(__name__)

_TICK = 0.5  # seconds between looks at the output, unless the limits are short
_STACK_SECONDS = 10
_LEAST_TOOL_SECONDS, _MOST_TOOL_SECONDS = 5, 60  # for a vendor's tool; between them, the stall limit
_REST = 300  # times as long as a look took, where the limits allow it, so that looking takes 0.3% of a core
_WHEELS_REST, _LONGEST_WHEELS_REST = 500, 3  # likewise, and in seconds


class Supervisor:
    """Looks at the command in a loop, tells the observer what it sees, and asks the judge.

    Whatever could block runs in a task, one at a time, so that signals are forwarded and `timeout` holds.
    """

    def __init__(
        self,
        command: GuardedCommand,
        output: Output,
        limits: Limits,
        heartbeat: Heartbeat,
        shim: Shim | None,
        job: JobState | None = None,
        sessions: Sessions | None = None,
    ) -> None:
        self.sessions = sessions
        self.command, self.output, self.limits, self.shim = command, output, limits, shim
        self.errors = output.errors
        self.started, self.started_on_the_clock = time.monotonic(), time.time()
        self.observer = Observer(limits, self.started)
        self.judge = self.observer.judge
        self.tree = procfs.Tree(command.pid, command.witness.pids)
        self.sampler: Sampler | None = None
        self.wheels: WheelWatch | None = None
        self._heartbeat, self._job, self._step_began = heartbeat, job, steps.step_began()
        self._reader = OutputReader(limits.progress)
        self._containers: ContainerWatch | None = None
        self._devices: DeviceWork | None = None
        self._earlier_steps: EarlierSteps | None = None
        self._task: Task[Any] | None = None
        self._use_result: Callable[[Any], None] = lambda result: None
        self._sample_at = self._sampled_at = self._asked_devices_at = self.started
        has_wheels = job and job.kind and not job.image_on_host
        self._check_wheels_at = self.started if has_wheels else float("inf")
        self._processes: Sequence[Process] = ()  # of the last sample
        self._unconfirmed: list[float] | None = None  # beside a monitor, the times of new text that may be its own
        self._mismatch: Finding | None = None
        self._noted: set[str] = set()

    def watch(self, until_cancelled: bool) -> Finding | None:
        """Watches until there is a finding, and returns it: `hung`, a wheel's `mismatch`, or `ok` for a note.

        Returns None when the command has ended, when a test's process has died, or with `until_cancelled`, when the
        command is being cancelled.
        """
        interval = self.observer.interval
        tick = min(interval, _TICK)
        # A look that ends this many seconds late was held up by a pause, which must not use up a short limit.
        too_late = min(max(self.observer.shortest_limit / 2, 1), 2)
        look_at = time.monotonic() + tick
        while self.command.code is None and not (until_cancelled and self.command.cancelled_by):
            self.command.wait(max(look_at - time.monotonic(), 0), reaps_all=self._task is None)
            now, began = time.monotonic(), time.thread_time()
            if now < look_at or self.command.code is not None:
                continue
            has_looked = False
            with self.errors.caught("watching the command"):
                self._look(now)
                has_looked = True
            now = time.monotonic()
            if not has_looked or now - look_at > too_late:  # or it was suspended, and the command with it
                self.judge.restart_limits(now)
            with self.errors.caught("judging the command"):
                if self._mismatch:
                    return self._mismatch
                if self.sessions and self.sessions.dead():
                    return None
                event = self._verdict(now) or self._note(now)
                if event:
                    self.settle(1)
                    self.command.wait(0, reaps_all=self._task is None)
                    return event if self.command.code is None else None
            rest = min((time.thread_time() - began) * _REST, interval, self._longest_rest(now))
            look_at = now + max(tick, rest)  # not from a new reading, which would hide a pause since the last
        self.settle(0)
        return None if self.command.cancelled_by else self._mismatch

    def settle(self, seconds: float) -> None:
        """Waits up to `seconds` for the running task, and uses its result. If it failed, the limits start again."""
        if self._task and self._task.has_ended(seconds):
            task, self._task = self._task, None
            with self.errors.caught("judging a sample"):
                if task.result is not None:
                    self._use_result(task.result)
                    return
            self.judge.restart_limits(time.monotonic())

    def containers(self) -> ContainerWatch | None:
        """Returns the watch of the step's containers, with its latest calls, or None while it has called no engine."""
        calls = self.shim.new_calls() if self.shim else []
        if self.shim and calls:
            from ci_matrix.agent.guard.container_watch import ContainerWatch

            self._containers = self._containers or ContainerWatch(self.shim.mark, self.output, self.limits.longest_turn)
            self._containers.note(calls)
        return self._containers

    def _longest_rest(self, now: float) -> float:
        """Returns the seconds after which something is due that must not wait for a cheaper moment."""
        until_wheels = 0 if self._task else self._check_wheels_at - now
        if self.sessions and self.sessions.are_testing:  # one whose test has died waits for the guard
            return 0
        return min(until_wheels, self.limits.timeout / 50, self.limits.github_timeout / 50)

    def _verdict(self, now: float) -> Finding | None:
        """Returns the judge's hang, if there is one, and prints its notice of one that is near."""
        observed = self.observer.observed(now)
        stop = self.judge.verdict(now, observed)
        stops = "the test" if self.sessions and self.sessions.resumable() else "the command"
        notice = None if stop else self.judge.notice(now, observed, stops)
        is_about_a_hang = notice or (stop and stop.rule in HANG_LIMITS)
        if is_about_a_hang and steps.is_in_background(self._step_began):
            self.judge.limits = self.limits.without_hang_limits()
            stop, notice = None, "this step runs in the background, so it is not stopped for being quiet"
        if notice:
            self.output.say(2, log_line(f"ci-matrix guard: note: {notice}") + "\n", 0.1)
        return stop

    def _note(self, now: float) -> Finding | None:
        """Returns a note that is due, on a command that is left to go on. Each kind comes once in a step."""
        due, ran = [], now - self.started
        if reason := self.judge.long_silence(now):
            due.append(Finding.of("long-silence", Verdict.OK, reason))
        if ran >= self.limits.last_look_at and self.limits.github_timeout < self.limits.timeout:
            left = format_duration(max(self.limits.github_timeout - ran, 0))
            reason = f"GitHub's timeout-minutes will end this step in about {left}"
            due.append(Finding.of("near-timeout", Verdict.OK, reason))
        for note in due:
            if note.rule not in self._noted:
                self._noted.add(note.rule)
                return note
        return None

    def _look(self, now: float) -> None:
        """Reads the heartbeat and the new output, and starts the next task that is due."""
        self._heartbeat.touch_outer()
        if self._heartbeat.was_touched():
            self._saw_unread_progress(now)
        if self.sessions:
            self._ask_pytest(self.sessions, now)
        self.read_screen(now)
        sampled_at = self._sampled_at
        self.settle(0)
        if self._sampled_at != sampled_at:  # a slow sample is due again as it ends, and would take every turn
            self._look_closer(now)
        if not self._task and now >= self._sample_at:
            self._start("sampling the processes", self._sample, self._saw_sample)
        self._look_closer(now)

    @property
    def printed_counts(self) -> Counts | None:
        """Returns the counts of tests in all the summaries on the screen. One in a file may be there as well."""
        by_source = self._reader.progress.counts
        counts = [by_source[stream] for stream in self.output.streams if stream in by_source]
        return sum(counts, Counts()) if counts else None

    def read_screen(self, now: float) -> None:
        """Judges the output that has come since the last call."""
        for stream in self.output.streams:
            writes, has_gap = stream.take()
            if writes:
                text = self._reader.read(stream, writes, has_gap, self._is_pressing(now))
                self._saw_screen(text, stream.last_write_at)
            if stream.is_blocked:
                self.judge.restart_limits(now)

    def _ask_pytest(self, sessions: Sessions, now: float) -> None:
        """Takes the start and the end of tests and sessions from the plug-in, in place of guesses from the screen."""
        for session in sessions.look():
            self._saw_unread_progress(now)
            if session.summary and not session.is_program and not sessions.are_testing:
                self.observer.saw_summary(session.summary, session.changed_at)  # the program may have more to do
        ended = (session.summary for session in sessions.living if session.is_program)
        self.observer.exiting_after = None if sessions.are_testing else next(ended, None)

    def _look_closer(self, now: float) -> None:
        """Starts a check of the wheels, the devices or the stacks, if one is due and no task is running."""
        if not self._task and now >= self._check_wheels_at:
            self._check_wheels_at = float("inf")  # until this check has ended well
            self._start("checking the wheels in use", self._check_wheels, self._saw_wheels)
        if not self._task and self.observer.wants_devices(now):
            self._start("asking the devices", self._ask_devices, functools.partial(self._saw_devices, now))
        pids = () if self._task else self.observer.wants_stacks(now)
        if pids:
            from ci_matrix.agent.guard.stacks import sample_stacks

            testers = self._processes if self.observer.summary else ()
            read = functools.partial(sample_stacks, pids, _STACK_SECONDS, testers)
            self._start("reading stacks", read, functools.partial(self.observer.saw_stacks, now))

    def _start(self, doing: str, function: Callable[[], object], use_result: Callable[[Any], None]) -> None:
        self._task, self._use_result = Task(self.errors, doing, function), use_result
        self.settle(0.1)

    def _is_pressing(self, now: float) -> bool:
        """Says whether the command has been quiet for so long that a flood is worth searching for progress."""
        return self.judge.quiet_for(now) >= self.observer.interval * 2

    def _sample(self) -> Sample:
        """Samples the command's processes, and once it has been quiet for long, those of earlier steps too."""
        from ci_matrix.agent.guard.sampler import EarlierSteps, Sampler  # a short step does not pay for it

        now, turn = time.monotonic(), self.limits.longest_turn
        self.sampler = self.sampler or Sampler(self.tree, self.started_on_the_clock, turn, self.output, self.containers)
        is_quiet = self.judge.quiet_for(self._sampled_at) >= self.observer.interval  # files show only in a sample
        seen = self.sampler.look(is_quiet, not self.limits.progress)
        if seen.is_deadlocked or not job_identity(os.environ) or not self.observer.has_been_quiet(now):
            return seen
        began = time.thread_time()
        self._earlier_steps = self._earlier_steps or EarlierSteps(self._heartbeat if self._job else None, turn)
        signs = [*seen.signs, *self._earlier_steps.look()]
        return seen._replace(signs=signs, cost=seen.cost + time.thread_time() - began)

    def _saw_sample(self, seen: Sample) -> None:
        """Passes a sample on to the observer, with the text that it found in files, and sets the time of the next."""
        began, at, clock_offset = time.thread_time(), seen.at, time.time() - time.monotonic()
        self._confirm_screen(seen)
        if self.sessions:
            self.sessions.unresumed.saw_processes(seen.processes or ())
            seen = seen._replace(signs=[sign for sign in seen.signs if not self.sessions.explains(sign)])
        for change, text in self._reader.read_files(seen.changes, at, self._is_pressing(at)):
            written_at = min(max(change.at - clock_offset, self._sampled_at), time.monotonic())
            if text:
                self._saw_text(text, written_at)
            else:
                self._saw_unread_progress(written_at, is_asked_for=False)
        if seen.has_unread_output and not self.limits.progress:
            self.judge.saw(Sign(Activity.WORK, "output that the guard cannot read keeps growing"), at)
            self.observer.saw_it_go_on(self._sampled_at)
        self.observer.saw_sample(seen)
        self._processes = seen.processes or ()
        _log.debug(
            "%d processes, %d files written, unread output: %s, no progress for %.1f s, spared %.1f s ago, signs: %s",
            *(len(self._processes), len(seen.changes), seen.has_unread_output, self.judge.quiet_for(at)),
            *(at - self.judge.spared_at, [sign.what for sign in seen.signs]),
        )
        rest = min((seen.cost + time.thread_time() - began) * _REST, self.observer.shortest_limit / 8, 30)
        self._sampled_at, self._sample_at = at, at + max(self.observer.interval * 0.95, rest)

    def _ask_devices(self) -> DeviceSigns:
        from ci_matrix.agent.guard.device_work import DeviceWork

        seconds = min(max(self.limits.stall, _LEAST_TOOL_SECONDS), _MOST_TOOL_SECONDS)
        self._devices = self._devices or DeviceWork(self._job.kind if self._job else None, seconds)
        return self._devices.look(self._processes, continues=self._asked_devices_at > self.judge.spared_at)

    def _saw_devices(self, began: float, look: DeviceSigns) -> None:
        _log.debug("the devices: %s", look)
        self._asked_devices_at = began
        if look.has_tool:
            self.observer.saw_devices(began, time.monotonic(), look.signs, look.has_answered)
        else:
            self.observer.saw_no_devices()

    def _check_wheels(self) -> tuple[Finding | None, float]:
        """Returns the mismatch of a wheel in use, if there is one, and the seconds until the next check."""
        from ci_matrix.agent.guard.wheels import WheelWatch
        from ci_matrix.agent.recheck import load_baseline

        if not self.wheels:
            baseline = load_baseline(self._job) if self._job else None
            if not baseline:
                return None, float("inf")
            self.wheels = WheelWatch(baseline)
        began = time.thread_time()
        own, others = self.tree.members(), self.wheels.other_steps.members()
        rest = min((time.thread_time() - began) * _WHEELS_REST, _LONGEST_WHEELS_REST)
        return self.wheels.look(own, others), rest

    def _saw_wheels(self, result: tuple[Finding | None, float]) -> None:
        mismatch, rest = result
        self._mismatch = mismatch if self._job and self._job.preflight == "enforce" else None
        self._check_wheels_at = time.monotonic() + max(rest, _TICK / 2)

    def _saw_unread_progress(self, at: float, is_asked_for: bool = True) -> None:
        """Notes progress that is no text: the heartbeat, which `is_asked_for`, a binary file, or a file's new name.

        Where the user has said what progress looks like, the last two only earn the busy limit.
        """
        self.judge.saw(PROGRESS if is_asked_for or not self.limits.progress else REPEAT, at)
        self.observer.saw_it_go_on(at)

    def _saw_screen(self, text: TextSigns, at: float) -> None:
        """Notes text on the screen. Beside a monitor, it is progress only once a sample shows that the job wrote."""
        if text.is_progress and self._unconfirmed is not None and not self.limits.progress:
            self._unconfirmed.append(at)
            text.is_progress = False
        if text.summary and self.sessions and not self._are_tests_running:
            self.sessions.unresumed.saw_summary(text.summary)
        self._saw_text(text, at)

    @property
    def _are_tests_running(self) -> bool:
        return self._reader.progress.are_tests_running or bool(self.sessions and self.sessions.are_testing)

    def _confirm_screen(self, seen: Sample) -> None:
        """Counts the new text beside a monitor as progress, if the sample shows that the job has written too."""
        times = self._unconfirmed or []
        if times and seen.has_job_written:
            self.judge.saw(PROGRESS, max(times))
        self._unconfirmed = [at for at in times if at > seen.at] if seen.has_monitors else None

    def _saw_text(self, text: TextSigns, at: float) -> None:
        if text.is_progress or not self.limits.progress:
            self.judge.saw(PROGRESS if text.is_progress else REPEAT, at)
        if text.goes_on:
            self.observer.saw_it_go_on(at)
        if text.summary and not self._are_tests_running:
            self.observer.saw_summary(text.summary, at)
