"""Watches a running command, and tells the judge what it sees."""

from __future__ import annotations

import time

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.activity import Sample
from ci_matrix.agent.guard.command import Command
from ci_matrix.agent.guard.judge import Judge, Stop
from ci_matrix.agent.guard.limits import Limits
from ci_matrix.agent.guard.listener import Listener
from ci_matrix.agent.guard.relay import Output

_LONGEST_TICK = 0.5  # seconds between looks at the output
_PEEK_SECONDS = 10
_OVERSLEPT = 2.0


class Supervisor:
    def __init__(self, command: Command, output: Output, limits: Limits) -> None:
        self.command, self.output, self.limits = command, output, limits
        self.started = time.monotonic()
        self.judge = Judge(limits, self.started)
        self.listener = Listener(limits.progress)
        self.tree = procfs.Tree(command.pid, output.inodes)
        self._sample_at = self.started
        self._summaries = 0

    def watch(self) -> Stop | None:
        """Until the command ends, or is to be stopped."""
        tick = min(self.judge.interval, _LONGEST_TICK)
        look_at = self.started + tick
        while self.command.code is None:
            self.command.wait(max(look_at - time.monotonic(), 0))
            now = time.monotonic()
            if now < look_at or self.command.code is not None:
                continue
            if now - look_at > _OVERSLEPT:  # suspended, and the command with it
                self.judge.excuse(now)
            try:
                self._look(now)
            except Exception:  # the guard's own fault must not cost a healthy run; only `timeout` then holds
                self.judge.excuse(now)
            stop = self.judge.verdict(now)
            if stop:
                self.command.wait(0)
                return stop if self.command.code is None else None
            look_at = time.monotonic() + tick
        return None

    def _look(self, now: float) -> None:
        self._listen(now)
        if now >= self._sample_at:
            self._sample_at = now + self.judge.interval * 0.95
            self.judge.saw_sample(self._sample(now))
        spinners = self.judge.wants_stacks(now)
        if spinners:
            from ci_matrix.agent.guard.dumps import spy_on

            self.judge.saw_stacks(now, spy_on(spinners, _PEEK_SECONDS, pause=False))

    def _listen(self, now: float) -> None:
        judge, progress = self.judge, self.listener.progress
        is_pressing = judge.quiet_for(now) >= judge.interval * 2
        for stream in self.output.streams:
            if self.listener.hears_progress(stream, is_pressing):
                judge.saw_progress(now)
            elif stream.is_blocked:
                judge.excuse(now)
        if not progress.is_summary_last:
            judge.saw_new_work()
        elif progress.summaries != self._summaries:
            judge.saw_summary(max(stream.last_write_at for stream in self.output.streams))
        self._summaries = progress.summaries

    def _sample(self, now: float) -> Sample:
        try:
            processes = self.tree.sample()
        except OSError:
            return Sample(now, None)
        if self.judge.quiet_for(now) < self.judge.interval:
            return Sample(now, processes or None, self.output.size)
        from ci_matrix.agent.guard.sockets import connections

        return Sample(now, processes or None, self.output.size, connections(p.pid for p in processes))
