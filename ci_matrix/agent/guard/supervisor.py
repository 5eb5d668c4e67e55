"""Watches a running command, and tells the judge what it sees."""

from __future__ import annotations

import functools
import logging
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.command import GuardedCommand
from ci_matrix.agent.guard.errors import Task
from ci_matrix.agent.guard.heartbeat import Heartbeat
from ci_matrix.agent.guard.judge import Judge, Stop
from ci_matrix.agent.guard.limits import Limits
from ci_matrix.agent.guard.listener import Listener
from ci_matrix.agent.guard.outside import Outside
from ci_matrix.agent.guard.progress import Heard
from ci_matrix.agent.guard.relay import Output
from ci_matrix.core.escape import log_line

if TYPE_CHECKING:
    from ci_matrix.agent.guard.files import FileChange
    from ci_matrix.agent.guard.sampler import Look, Sampler

_log = logging.getLogger(__name__)

_TICK = 0.5  # seconds between looks at the output, unless the limits are short
_PEEK_SECONDS = 10
_REST = 300  # times as long as a look took, where the limits allow it, so that looking takes 0.3% of a core
_FILES_READ = 16  # in each sample


class Supervisor:
    """Whatever could block runs in a task, one at a time, so that signals are forwarded and `timeout` holds."""

    def __init__(
        self, command: GuardedCommand, output: Output, limits: Limits, heartbeat: Heartbeat, outside: Outside
    ) -> None:
        self.command, self.output, self.limits, self.outside = command, output, limits, outside
        self.errors = output.errors
        self.started, self.started_on_the_clock = time.monotonic(), time.time()
        self.judge = Judge(limits, self.started)
        self.tree = procfs.Tree(command.pid, command.witness.pids)
        self.sampler: Sampler | None = None
        self._heartbeat = heartbeat
        self._listener = Listener(limits.progress)
        self._task: Task[Any] | None = None
        self._use_result: Callable[[Any], None] | None = None
        self._sample_at = self._sampled_at = self.started
        self._processes: Sequence[Process] = ()  # of the last sample

    def watch(self, until_cancelled: bool) -> Stop | None:
        """Returns when the command has ended or has hung, or if asked to, when it is being cancelled."""
        tick = min(self.judge.interval, _TICK)
        # A look that ends this many seconds late was held up by a pause, which must not use up a short limit.
        too_late = min(max(self.judge.shortest_limit / 2, 1), 2)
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
                self.judge.excuse(now)
            with self.errors.caught("judging the command"):
                stop = self.judge.verdict(now)
                if stop:
                    self.settle(1)
                    self.command.wait(0)
                    return stop if self.command.code is None else None
                notice = self.judge.notice(now)
                if notice:
                    self.output.say(2, log_line(f"ci-matrix guard: note: {notice}") + "\n", 0.1)
            rest = min((time.thread_time() - began) * _REST, self.judge.interval, self.limits.timeout / 50)
            look_at = now + max(tick, rest)  # not from a new reading, which would hide a pause since the last
        return None

    def wait_for(self, task: Task[Any]) -> None:
        """Takes no sample until the task has ended, since a program that it runs would look like the command's."""
        self._task, self._use_result = task, None

    def settle(self, seconds: float) -> None:
        if self._task and self._task.has_ended(seconds):
            task, self._task = self._task, None
            if not self._use_result:
                return
            with self.errors.caught("judging a sample"):
                if task.result is not None:
                    self._use_result(task.result)
                    return
            self.judge.excuse(time.monotonic())

    def _look(self, now: float) -> None:
        self._heartbeat.touch_outer()
        if self._heartbeat.was_touched():
            self._saw_unread_progress(now)
        for stream in self.output.streams:
            writes, has_gap = stream.take()
            if writes:
                self._heard(self._listener.hear(stream, writes, has_gap, self._is_pressing(now)), stream.last_write_at)
            if stream.is_blocked:
                self.judge.excuse(now)
        sampled_at = self._sampled_at
        self.settle(0)
        if self._sampled_at != sampled_at:  # a slow sample is due again as it ends, and would take every turn
            self._peek(now)
        if not self._task and now >= self._sample_at:
            self._start("sampling the processes", self._sample, self._saw)
        self._peek(now)

    def _peek(self, now: float) -> None:
        pids = () if self._task else self.judge.wants_stacks(now)
        if pids:
            from ci_matrix.agent.guard.dumps import peek_at

            peek = functools.partial(peek_at, pids, _PEEK_SECONDS, self._processes if self.judge.summary else ())
            self._start("reading stacks", peek, functools.partial(self.judge.saw_stacks, now))

    def _start(self, doing: str, function: Callable[[], object], use_result: Callable[[Any], None]) -> None:
        self._task, self._use_result = Task(self.errors, doing, function), use_result
        self.settle(0.1)

    def _is_pressing(self, now: float) -> bool:
        return self.judge.quiet_for(now) >= self.judge.interval * 2

    def _sample(self) -> Look:
        if not self.sampler:
            from ci_matrix.agent.guard.sampler import Sampler  # a short step does not pay for it

            self.sampler = Sampler(self.tree, self.output, self.outside, self.started_on_the_clock)
        return self.sampler.look(self.judge.quiet_for(time.monotonic()) >= self.judge.interval)

    def _saw(self, look: Look) -> None:
        began, at = time.thread_time(), look.sample.at
        self._read(look.changes, at)
        if look.has_unread_output and not self.limits.progress:
            self.judge.saw_progress(at)
            self.judge.saw_it_go_on(self._sampled_at)
        self.judge.saw_sample(look.sample)
        self._processes = look.sample.processes or ()
        _log.debug(
            "%d processes, %d files written, unread output: %s, no progress for %.1f s, other signs of work: %s",
            *(len(self._processes), len(look.changes), look.has_unread_output),
            *(self.judge.quiet_for(at), look.sample.work),
        )
        rest = min((look.cost + time.thread_time() - began) * _REST, self.judge.shortest_limit / 8, 30)
        self._sampled_at, self._sample_at = at, at + max(self.judge.interval * 0.95, rest)

    def _read(self, changes: Sequence[FileChange], now: float) -> None:
        """Text in a file gets the same judgement as text on the screen.

        Of many files, a few are read, in turn. Once one has shown progress, no flood is worth reading.
        """
        progress, offset, has_progress = self._listener.progress, time.time() - time.monotonic(), False
        for index, change in enumerate(sorted(changes, key=lambda change: hash((change.key, now)))):
            at = min(max(change.at - offset, self._sampled_at), time.monotonic())
            has_gap = change.size > len(change.text or b"")
            is_skipped = index >= _FILES_READ or (has_gap and has_progress)
            if change.is_rewritten or is_skipped:
                progress.forget(change.key)
            if change.text is None or (change.new_name and progress.is_new_name(change.new_name)):
                self._saw_unread_progress(at, is_asked_for=False)
            if change.text is not None and not is_skipped:
                heard = self._listener.hear(change.key, [change.text], has_gap, self._is_pressing(now))
                self._heard(heard, at)
                has_progress |= heard.is_progress

    def _saw_unread_progress(self, at: float, is_asked_for: bool = True) -> None:
        """Where the user has said what progress looks like, other bytes only earn the busy limit."""
        (self.judge.saw_progress if is_asked_for or not self.limits.progress else self.judge.saw_repeat)(at)
        self.judge.saw_it_go_on(at)

    def _heard(self, heard: Heard, at: float) -> None:
        if heard.is_progress:
            self.judge.saw_progress(at)
        elif not self.limits.progress:
            self.judge.saw_repeat(at)
        if heard.goes_on:
            self.judge.saw_it_go_on(at)
        if heard.summary and not self._listener.progress.are_tests_running:
            self.judge.saw_summary(heard.summary, at)
