"""One guarded command, from its start to its exit code and its record."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Callable, Collection, Mapping, Sequence

from ci_matrix.agent.guard import heartbeat
from ci_matrix.agent.guard.command import GuardedCommand, command_environment, end_like, hold_signals, release_signals
from ci_matrix.agent.guard.containers import Containers
from ci_matrix.agent.guard.errors import Errors
from ci_matrix.agent.guard.judge import Stop
from ci_matrix.agent.guard.listener import Listener
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.stop import stop_all
from ci_matrix.agent.guard.supervisor import Note, Supervisor
from ci_matrix.agent.job import JobState, is_in_a_job
from ci_matrix.agent.step_scripts import StepName
from ci_matrix.agent.steps import after_step
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import Limits
from ci_matrix.records.record import Step, now

if TYPE_CHECKING:
    from ci_matrix.agent.guard.hang import Reporter
    from ci_matrix.agent.profiling.step import TrainingStep
    from ci_matrix.agent.pythons import PythonUse
    from ci_matrix.agent.redact import Redactor

STOPPED = 124  # as timeout(1)
_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell
_LISTEN_EVERY = 0.2  # seconds, so that a flood from the background is not held up
_SHORT_STEP = 1.0  # seconds, within which a step does not pay for the code that reports a hang


class GuardedRun:
    def __init__(
        self, argv: Sequence[str], name: StepName, limits: Limits, job: JobState | None, flags: Mapping[str, str | None]
    ) -> None:
        self._argv, self._name, self._limits, self._job = argv, name, limits, job
        self._evidence_folder = flags.get("evidence")
        self._errors = Errors()
        self._training = _training_step(argv, flags.get("profile"), job)
        self._output = Output(self._errors, self._training.keep_output if self._training else None)
        self._heartbeat = heartbeat.Heartbeat(job.home if job else None)
        self._outside = Containers(self._output, limits.longest_turn)
        self._started_at = now()
        self.has_started = False  # the command, which must never run twice
        self._made_reporter: Reporter | None = None
        self._supervisor: Supervisor

    def run(self) -> int:
        try:
            code = self._run()
        finally:
            self._heartbeat.remove()
        return end_like(code)

    def _run(self) -> int:
        mask = hold_signals()
        environ, inlets = self._environment(), self._output.inlets
        self.has_started = True
        try:
            command = GuardedCommand(self._argv, environ, inlets, mask)
        except OSError as error:
            self._say(f"cannot run {self._argv[0]}: {error.strerror}; check its name, PATH and permissions")
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            return self._finish(replace(self._new_step(), exit_code=code))
        self._output.start()
        with self._errors.caught("following the training"):
            if self._training:
                self._training.watch(command.pid)
        self._supervisor = Supervisor(command, self._output, self._limits, self._heartbeat, self._outside, self._job)
        with self._errors.caught("preparing to report a hang"):
            _load_reporter_soon()
        stop = self._watch()
        step = self._step()
        if stop:
            step = self._stop_hang(step, stop) if isinstance(stop, Stop) else self._stop_on_wheel(step, stop)
        command.witness.close()
        if not stop:
            release_signals()
            self._output.close()
            self._output.hand_over(self._background_listener())
            code = self._own_exit_code()
            has_failed = code and not command.cancelled_by
            step = replace(step, verdict=Verdict.FAILED if has_failed else step.verdict, exit_code=code)
        return self._finish(step, [*self._supervisor.wheels.uses.values()] if self._supervisor.wheels else ())

    def _watch(self) -> Stop | Finding | None:
        """Returns when the command has ended, or must be stopped for a hang or for a wheel that cannot run."""
        command = self._supervisor.command
        will_be_killed = is_in_a_job(self._job)
        awaits_cancel = will_be_killed or bool(self._evidence_folder)  # in a terminal, Ctrl-C needs no report
        while True:
            stop = self._supervisor.watch(until_cancelled=awaits_cancel)
            if awaits_cancel and command.cancelled_by:
                awaits_cancel = False
                with self._errors.caught("reporting a cancel"):
                    self._reporter.cancelled(will_be_killed, lambda: self._record(self._step()))
            elif isinstance(stop, Note):
                with self._errors.caught("taking a note's evidence"):
                    self._reporter.note(stop)
            elif isinstance(stop, Stop) and self._limits.on_hang == "warn":
                with self._errors.caught("reporting a hang"):
                    self._reporter.warn(stop)
                    self._record(self._step())
            else:
                return stop

    def _stop_hang(self, step: Step, stop: Stop) -> Step:
        stopped = replace(step, verdict=Verdict.HUNG, exit_code=STOPPED)
        with self._errors.caught("reporting a hang"):
            self._reporter.stop(stop)
            return stopped
        stop_all(self._supervisor.tree.members, self._supervisor.command.wait, grace=1)
        self._say(f"{Verdict.HUNG}: {stop.reason}")
        return stopped

    def _stop_on_wheel(self, step: Step, mismatch: Finding) -> Step:
        with self._errors.caught("stopping the job for a wheel"):
            self._reporter.stop_job(mismatch)
        return replace(step, verdict=mismatch.verdict, exit_code=1)

    def _background_listener(self) -> Callable[[bytes], None]:
        """Returns what hears a process that the step leaves behind. A later step may wait for it while it gets on."""
        listener, heard_at = Listener(None), -_LISTEN_EVERY

        def listen(data: bytes) -> None:
            nonlocal heard_at
            if self._job and time.monotonic() >= heard_at + _LISTEN_EVERY:
                heard_at = time.monotonic()
                if listener.hear(None, [data], has_gap=False, is_pressing=False).is_progress:
                    self._heartbeat.touch()

        return listen

    def _own_exit_code(self) -> int:
        """Alone, the command would have been told that its output was lost, and most commands then fail."""
        code, error = self._supervisor.command.code or 0, self._output.streams[0].error
        if error:
            self._say(f"the command's output could not be written: {error.strerror}")
        return code or int(bool(error))

    def _finish(self, step: Step, uses: Collection[PythonUse] = ()) -> int:
        """Gives the exit code, which neither a full disk nor a fault of the guard's changes."""
        with self._errors.caught("keeping the step's record"):
            if self._job:
                self._record(step)
            if self._job and self._job.upload_output:
                self._job.add_masks(self._output.masks)
            if self._training:
                self._training.finish(self._reported(step), self._redactor())
        if self._errors.text():
            with contextlib.suppress(Exception):  # there is nowhere left to report it
                self._reporter.own_errors()
                self._record(step)
        if self._job:
            try:
                step = after_step(self._job, self._reported(step), uses)
            except Exception as error:
                self._say(f"guard-error: the guard failed after the step: {type(error).__name__}")
        return step.exit_code or 0

    def _environment(self) -> dict[str, str]:
        environ = {**command_environment(), heartbeat.VARIABLE: str(self._heartbeat.path)}
        environ.update(self._training.variables if self._training else {})
        with self._errors.caught("preparing to watch containers"):
            return self._outside.prepare(environ, self._job)
        return environ

    def _new_step(self) -> Step:
        return Step(self._name.name, Verdict.FAILED, self._started_at, number=self._name.number)

    def _step(self) -> Step:
        supervisor, at = self._supervisor, time.monotonic()
        code, is_cancelled = supervisor.command.code, supervisor.command.cancelled_by
        ending = Verdict.CANCELLED if is_cancelled else Verdict.UNKNOWN if code is None else Verdict.FAILED
        return replace(
            self._new_step(),
            verdict=Verdict.PASSED if code == 0 else ending,
            seconds=round(at - supervisor.started, 2),
            exit_code=code,
            longest_gap_seconds=round(supervisor.judge.longest_gap(at), 2),
            stall_timeout_seconds=self._limits.stall,
            busy_timeout_seconds=self._limits.busy,
        )

    def _reported(self, step: Step) -> Step:
        return self._made_reporter.added_to(step) if self._made_reporter else step

    def _record(self, step: Step) -> None:
        if self._job:
            self._job.add_step(self._reported(step))

    @property
    def _reporter(self) -> Reporter:
        from ci_matrix.agent.guard.hang import Reporter

        if not self._made_reporter:
            arguments = self._supervisor, str(self._name), self._job, self._evidence_folder, self._redactor
            self._made_reporter = Reporter(*arguments)
        return self._made_reporter

    def _redactor(self, *environments: Mapping[str, str]) -> Redactor:
        from ci_matrix.agent.redact import Redactor, masked_values

        with self._output.lock:
            raw = [*self._output.masks, *(self._job.masks() if self._job else ())]
        return Redactor(os.environ, masked_values(raw), environments)

    def _say(self, message: str) -> None:
        self._output.say(2, log_line(f"ci-matrix guard: {message}") + "\n", 5)


def _training_step(argv: Sequence[str], folder: str | None, job: JobState | None) -> TrainingStep | None:
    """Most steps keep neither a profile nor settings, and do not pay for the import."""
    is_within_a_step = bool(job) and heartbeat.VARIABLE in os.environ  # whose own guard follows the training
    if not folder and (is_within_a_step or not (job and (job.profile or job.settings))):
        return None
    from ci_matrix.agent.profiling.step import TrainingStep

    return TrainingStep(argv, folder, job)


def _load_reporter_soon() -> None:
    """By the time of a hang, the command may have removed the guard's files, and a cancel leaves no time to load."""

    def load() -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("ci_matrix.agent.guard.hang")

    timer = threading.Timer(_SHORT_STEP, load)
    timer.daemon = True
    timer.start()
