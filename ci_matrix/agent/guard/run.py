"""Runs one command under the guard, from its flags to its exit code.

The command starts with its output relayed, and a `Supervisor` watches it. If it hangs, a `Reporter` gathers evidence,
stops it and publishes the report. However it ends, its step is recorded.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Collection, Mapping, Sequence

from ci_matrix.agent.guard import FLAGS
from ci_matrix.agent.guard.command import (
    HEARTBEAT_VARIABLE,
    UNKILLABLE,
    GuardedCommand,
    Heartbeat,
    command_environment,
    exec_unguarded,
    exit_like,
    hold_signals,
    release_signals,
    stop_all,
)
from ci_matrix.agent.guard.containers import Shim, install_shim
from ci_matrix.agent.guard.errors import Errors
from ci_matrix.agent.guard.progress import OutputReader
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.job import CLEAN_UP_SECONDS, JobState, current_job, is_in_a_job
from ci_matrix.agent.record import Step, now
from ci_matrix.agent.steps import after_step, name_step, script_of
from ci_matrix.agent.test_reports.search import find_written
from ci_matrix.core.durations import OFF
from ci_matrix.core.errors import CiMatrixError
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import resolve_limits

if TYPE_CHECKING:
    from ci_matrix.agent.guard.hang import Reporter
    from ci_matrix.agent.guard.resume.losses import Losses
    from ci_matrix.agent.guard.resume.sessions import Sessions
    from ci_matrix.agent.profiling.step import TrainingStep
    from ci_matrix.agent.pythons import PythonUse
    from ci_matrix.agent.redact import Redactor

_log = logging.getLogger(__name__)

STOPPED = 124  # as timeout(1)
_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell
_READ_EVERY = 0.2  # seconds, so that a flood from the background is not held up
# Seconds for finding JUnit files, to which a twentieth of the step's own time is added.
_LEAST_SEARCH, _SEARCH_AFTER_TESTS, _LONGEST_SEARCH = 0.1, 3, 30
_SHORT_STEP = 1.0  # seconds, within which a step does not pay for the code that reports a hang


def main(argv: list[str]) -> int:
    """Parses the flags of the `ci-matrix guard` that the action provides, and guards the command after them."""
    import argparse

    parser = argparse.ArgumentParser("ci-matrix guard", allow_abbrev=False)
    for name, (metavar, explanation) in FLAGS.items():
        if metavar:
            parser.add_argument(f"--{name}", dest=name, metavar=metavar, help=explanation)
        else:
            parser.add_argument(f"--{name}", dest=name, action="store_const", const="true", help=explanation)
    parser.add_argument("--verbose", action="store_true", help="Say on stderr what the guard sees.")  # see __main__
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    flags = vars(parser.parse_args(argv))
    command = flags.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("give the command to run, after --")
    return guard(command, flags)


def guard(argv: Sequence[str], flags: Mapping[str, str | None]) -> int:
    """Runs the command under the guard, and returns the exit code. `flags` holds texts by the names in FLAGS.

    If the guard fails before the command has started, the command runs unguarded.
    """
    run = None
    try:
        run = GuardedRun(argv, flags)
        return run.run()
    except Exception as error:
        if isinstance(error, CiMatrixError) or (run and run.has_started):
            raise
        from ci_matrix.agent.debugging import report_crash

        what = "ci-matrix guard: guard-error: the command runs unguarded, after an unexpected error"
        report_crash(error, what, may_quote=False)
    return exec_unguarded(argv)


class GuardedRun:
    """Takes one command from its start to its exit code and its record."""

    def __init__(self, argv: Sequence[str], flags: Mapping[str, str | None]) -> None:
        job = current_job()
        seconds_left = job.deadline - time.time() if job and job.deadline else OFF
        limits = resolve_limits(flags, os.environ, job.limits if job else {}, seconds_left)
        if job and job.stopped_by:
            limits = limits.for_clean_up(CLEAN_UP_SECONDS)
        self._argv, self._name, self._limits, self._job = argv, name_step(argv, job), limits, job
        _log.debug("guarding %s under %s", self._name, limits)
        self._evidence_folder = flags.get("evidence")
        self._errors = Errors()
        self._training = _training_step(argv, flags.get("profile"), job)
        self._output = Output(self._errors, self._training.keep_output if self._training else None)
        self._heartbeat = Heartbeat(job.home if job else None)
        self._first_step = Step(self._name.name, Verdict.FAILED, now(), number=self._name.number)
        self.has_started = False  # the command, which must never run twice
        self._made_reporter: Reporter | None = None
        self._supervisor: Supervisor
        self._sessions: Sessions | None = None  # these two under `resume-tests`
        self._losses: Losses | None = None

    def run(self) -> int:
        """Returns the exit code, or dies of the signal that killed the command."""
        try:
            code = self._run()
        finally:
            self._heartbeat.remove()
            if self._sessions:
                self._sessions.remove()
        return exit_like(code)

    def _run(self) -> int:
        """Starts the command, watches it, stops it if need be, and records the step."""
        mask = hold_signals()
        environ, shim = self._environment()
        outputs = self._output.write_ends
        self.has_started = True
        try:
            command = GuardedCommand(self._argv, environ, outputs, mask)
        except OSError as error:
            self._say(f"cannot run {self._argv[0]}: {error.strerror}; check its name, PATH and permissions")
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            return self._finish(replace(self._first_step, exit_code=code))
        self._output.start()
        with self._errors.caught("following the training"):
            if self._training:
                self._training.watch(command.pid)
        sessions = self._sessions
        self._supervisor = Supervisor(command, self._output, self._limits, self._heartbeat, shim, self._job, sessions)
        if sessions:
            from ci_matrix.agent.guard.resume.losses import Losses

            self._losses = Losses(self._supervisor, sessions, self._reporter)
        with self._errors.caught("preparing to report a hang"):
            _load_reporter_soon()

        stop = self._watch()

        step = self._step()
        if stop and stop.verdict is Verdict.HUNG:
            step = self._stop_hang(step, stop)
        elif stop and stop.rule == UNKILLABLE:  # a lost test's, which has been reported
            stop_all(self._supervisor.tree.members, command.wait, self._limits.grace, patience=1)
            self._output.close(1)
            step = replace(step, exit_code=STOPPED)
        elif stop:
            with self._errors.caught("stopping the job for a wheel"):
                self._reporter.stop_job(stop)
            step = replace(step, verdict=stop.verdict, exit_code=1)
        command.witness.close()
        if not stop:
            step = self._end_by_itself(step)
        with self._errors.caught("keeping pytest's results"):
            if self._losses:
                step = self._losses.finish(step, was_cut_short=bool(stop or command.cancelled_by))
        wheels = self._supervisor.wheels
        return self._finish(step, list(wheels.uses.values()) if wheels else ())

    def _watch(self) -> Finding | None:
        """Watches the command until it ends, or returns the hang or the wheel's mismatch for which it must be stopped.

        A cancel, a note, a lost test and a hang under `on-hang: warn` are reported on the way, and the watch goes on.
        """
        command = self._supervisor.command
        will_be_killed = is_in_a_job(self._job)
        awaits_cancel = will_be_killed or bool(self._evidence_folder)  # in a terminal, Ctrl-C needs no report
        while True:
            stop = self._supervisor.watch(until_cancelled=awaits_cancel)
            if awaits_cancel and command.cancelled_by:
                awaits_cancel = False
                self._save_known_results()
                with self._errors.caught("reporting a cancel"):
                    self._reporter.cancelled(will_be_killed, lambda: self._record(self._step()))
            elif stop and stop.verdict is Verdict.OK:
                if stop.rule == "near-timeout":
                    self._save_known_results()
                with self._errors.caught("taking a note's evidence"):
                    self._reporter.note(stop)
            elif stop and stop.verdict is Verdict.HUNG and self._limits.on_hang == "warn":
                with self._errors.caught("reporting a hang"):
                    self._reporter.warn(stop)
                    self._record(self._step())
            elif self._losses and command.code is None and self._losses.can_resume_after(stop):
                fault = self._losses.lose_a_test(stop)
                if fault:
                    return fault
                self._record(self._step())
            elif stop or command.code is not None:
                return stop

    def _save_known_results(self) -> None:
        with self._errors.caught("keeping pytest's results"):
            if self._sessions:
                self._sessions.save_known_results()

    def _stop_hang(self, step: Step, stop: Finding) -> Step:
        """Takes the evidence, stops the command and reports the hang. If that fails, the command is still stopped."""
        stopped = replace(step, verdict=Verdict.HUNG, exit_code=STOPPED)
        with self._errors.caught("reporting a hang"):
            self._reporter.stop(stop)
            return stopped
        stop_all(self._supervisor.tree.members, self._supervisor.command.wait, grace=1)
        self._say(f"{Verdict.HUNG}: {stop.message}")
        return stopped

    def _end_by_itself(self, step: Step) -> Step:
        """Passes on the last output of a command that has ended, and returns its step with the final exit code."""
        release_signals()
        self._output.close()
        self._output.hand_over(self._background_reader())
        command, write_error = self._supervisor.command, self._output.streams[0].error
        code = command.code or 0
        if write_error:  # alone, the command would have been told of it, and most commands then fail
            self._say(f"the command's output could not be written: {write_error.strerror}")
            code = code or 1
        has_failed = code and not command.cancelled_by
        return replace(step, verdict=Verdict.FAILED if has_failed else step.verdict, exit_code=code)

    def _background_reader(self) -> Callable[[bytes], None]:
        """Returns a function that reads the output of a process which the step leaves running.

        It touches the heartbeat on progress, since a later step may be waiting for that process.
        """
        reader, read_at = OutputReader(None), -_READ_EVERY

        def read(data: bytes) -> None:
            nonlocal read_at
            if self._job and time.monotonic() >= read_at + _READ_EVERY:
                read_at = time.monotonic()
                if reader.read(None, [data], has_gap=False, is_pressing=False).is_progress:
                    self._heartbeat.touch()

        return read

    def _finish(self, step: Step, uses: Collection[PythonUse] = ()) -> int:
        """Records the step, runs the checks after it, and returns the exit code.

        Neither a full disk nor a fault of the guard's changes that code.
        """
        with self._errors.caught("keeping the step's record"):
            self._record(step)
            if self._job and self._job.upload_output:
                self._job.add_masks(self._output.masks)
            if self._training:
                self._training.finish(self._reported(step), self._redactor())
        with self._errors.caught("recording the step's tests"):
            step = self._with_tests(step)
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

    def _with_tests(self, step: Step) -> Step:
        """Records the tests that the command has reported, and returns the step with their counts.

        The hook uploads no record, and a step may have removed ci-matrix's files.
        """
        job = self._job
        if not job or job.kept_by_hook or step.seconds is None or not step.started_at or not Path(__file__).exists():
            return step
        sessions = [journal.session for journal in self._sessions.journals] if self._sessions else []
        if HEARTBEAT_VARIABLE in os.environ and not sessions:  # the step's own guard will find the same
            return step
        self._supervisor.read_screen(time.monotonic())
        printed = self._supervisor.printed_counts
        script = script_of(self._argv)
        tops = [".", *(os.environ.get(name) for name in ("GITHUB_WORKSPACE", "RUNNER_TEMP"))]
        named = f"{script} {os.environ.get('PYTEST_ADDOPTS', '')} {os.environ.get('GTEST_OUTPUT', '')}"
        seconds = min(_LEAST_SEARCH + step.seconds / 20 + (_SEARCH_AFTER_TESTS if printed else 0), _LONGEST_SEARCH)
        written = find_written(filter(None, tops), named, step.started_at.timestamp(), seconds)
        if not (sessions or written.files or printed):
            return step
        from ci_matrix.agent.test_reports.collect import record_tests

        counts = record_tests(job, self._reported(step), sessions, written, printed, script, self._redactor())
        step = replace(step, tests=counts)
        self._record(step)
        return step

    def _environment(self) -> tuple[dict[str, str], Shim | None]:
        """Returns the command's variables, and the shim. Without one, an engine's client counts as a remote one."""
        environ = {**command_environment(), HEARTBEAT_VARIABLE: str(self._heartbeat.path)}
        environ.update(self._training.variables if self._training else {})
        with self._errors.caught("preparing to resume tests"):
            if self._limits.resume_tests:
                from ci_matrix.agent.guard.resume.sessions import Sessions

                self._sessions = Sessions(self._argv, environ, self._job)
                environ.update(self._sessions.variables or {})
        with self._errors.caught("preparing to watch containers"), contextlib.suppress(OSError):
            installed = install_shim(environ, self._job)
            if installed:
                shim, variables = installed
                return {**environ, **variables}, shim
        return environ, None

    def _step(self) -> Step:
        """Returns the step as it stands now, without what has been reported of it."""
        supervisor, at = self._supervisor, time.monotonic()
        code = supervisor.command.code
        if code == 0:
            verdict = Verdict.PASSED
        elif supervisor.command.cancelled_by:
            verdict = Verdict.CANCELLED
        else:
            verdict = Verdict.UNKNOWN if code is None else Verdict.FAILED
        return replace(
            self._first_step,
            verdict=verdict,
            seconds=round(at - supervisor.started, 2),
            exit_code=code,
            longest_gap_seconds=round(supervisor.judge.longest_gap(at), 2),
            stall_timeout_seconds=self._limits.stall,
            busy_timeout_seconds=self._limits.busy,
            lost_tests=self._losses.lost_tests() if self._losses else [],
        )

    def _reported(self, step: Step) -> Step:
        """Returns the step with the findings and the evidence of its reports, if there were any."""
        return self._made_reporter.added_to(step) if self._made_reporter else step

    def _record(self, step: Step) -> None:
        if self._job:
            self._job.add_step(self._reported(step))

    @property
    def _reporter(self) -> Reporter:
        from ci_matrix.agent.guard.hang import Reporter

        if not self._made_reporter:
            name = str(self._name)
            self._made_reporter = Reporter(self._supervisor, name, self._job, self._evidence_folder, self._redactor)
        return self._made_reporter

    def _redactor(self, *environments: Mapping[str, str]) -> Redactor:
        """Returns a redactor of the job's masked values, and of the secrets in our variables and in `environments`."""
        from ci_matrix.agent.redact import Redactor, masked_values

        with self._output.lock:
            raw = [*self._output.masks, *(self._job.masks() if self._job else ())]
        return Redactor(os.environ, masked_values(raw), environments)

    def _say(self, message: str) -> None:
        self._output.say(2, log_line(f"ci-matrix guard: {message}") + "\n", 5)


def _training_step(argv: Sequence[str], folder: str | None, job: JobState | None) -> TrainingStep | None:
    """Returns what collects the step's profile and settings. Most steps keep neither, and do not pay for the import."""
    is_within_a_step = bool(job) and HEARTBEAT_VARIABLE in os.environ  # whose own guard follows the training
    is_asked_by_job = bool(job and (job.profile or job.settings)) and not is_within_a_step
    if not folder and not is_asked_by_job:
        return None
    from ci_matrix.agent.profiling.step import TrainingStep

    return TrainingStep(argv, folder, job)


def _load_reporter_soon() -> None:
    """Imports the code that reports a hang, from a timer.

    By the time of a hang the command may have removed the guard's files, and a cancel leaves no time to load them.
    """

    def load() -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("ci_matrix.agent.guard.hang")

    timer = threading.Timer(_SHORT_STEP, load)
    timer.daemon = True
    timer.start()
