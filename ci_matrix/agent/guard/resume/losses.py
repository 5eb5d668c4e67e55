"""Ends a test that has hung or died, frees its device, and tells pytest whether to go on."""

from __future__ import annotations

import re
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import devices, recheck
from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.command import stop_all, thaw
from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.hang import Reporter, survivor_findings
from ci_matrix.agent.guard.ranks import describe_exit
from ci_matrix.agent.guard.report import FIXES, name_tests
from ci_matrix.agent.guard.resume.sessions import Sessions, SessionTest
from ci_matrix.agent.guard.signs import PROGRESS
from ci_matrix.agent.guard.stacks import parse_faulthandler
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.pytest_plugin.journal import CRASH, GIVEN_UP, HANG, POISON, Session, TestLoss
from ci_matrix.agent.record import LostTest, Step
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.limits import TEST_LIMITS, Limits

MOST_HANGS_IN_A_ROW = 3

_TOOL_SECONDS = 10
# For memory to come free: where the vendor's tool says that it is the lost test's, and where it does not say whose.
_OWN_MEMORY_SECONDS, _ANY_MEMORY_SECONDS = 30, 10
_MOST_RECORDED = 1000  # lost tests
_CRASH_FIX = "read the test's failure in pytest's report"
_KILLED_FIX = "look in dmesg on the host for a lack of memory, which is the usual cause"
_POISON_FIX = "run the test alone with launches made synchronous; the faulty kernel may be an earlier test's"
_GIVEN_UP_FIX = "mend that, and run the job again; the JUnit file names the tests that did not run"


def why_give_up(hangs_in_a_row: int, faults: Sequence[Finding], seconds_left: float, start_up: float) -> str | None:
    """Says why the other tests should not run, if there is a reason. A fresh process takes `start_up` seconds."""
    if faults:
        return f"the runner has a fault: {faults[0].message}"
    if hangs_in_a_row >= MOST_HANGS_IN_A_ROW:
        return f"{hangs_in_a_row} tests in a row have hung"
    if seconds_left < 2 * start_up:  # once for the report, and once more to have time for a test
        return "the step's time is nearly out"
    return None


class Losses:
    """Deals with each lost test of a step, and lists them for its record."""

    def __init__(self, supervisor: Supervisor, sessions: Sessions, reporter: Reporter) -> None:
        self._supervisor, self._sessions, self._reporter = supervisor, sessions, reporter
        self._lost: list[tuple[SessionTest, LostTest]] = []
        self._output_size = 0  # at the last loss

    def lost_tests(self) -> list[LostTest]:
        """Returns those that have failed. A crash that was run again and passed, or an expected error, has not."""
        results = ((each.session.results.get(each.test.id), lost) for each, lost in self._lost)
        return [lost for result, lost in results if not result or result.is_failed][:_MOST_RECORDED]

    def can_resume_after(self, stop: Finding | None) -> bool:
        """Says whether what has ended the watch costs only a test: a hang in one, or with no finding, its death."""
        if stop:
            return stop.rule in TEST_LIMITS and bool(self._hung_test())
        return bool(self._sessions.dead())

    def lose_a_test(self, hang: Finding | None) -> Finding | None:
        """Fails the test that hangs or has died. Returns a fault if its process will not end, which stops all."""
        dead, hung = self._sessions.dead(), self._hung_test()
        fault = None
        if dead:
            fault = self._lose_dead(dead)
        elif hung and hang:
            fault = self._lose_hung(hung, hang)
        self._supervisor.judge.saw(PROGRESS, time.monotonic())
        return fault

    def finish(self, step: Step, was_cut_short: bool) -> Step:
        """Keeps the results of sessions that did not end well, and returns the step with its lost tests.

        A hang fails the step as it would have without the plug-in, even where a script drops pytest's exit code.
        """
        self._sessions.finish(was_cut_short)
        self._supervisor.read_screen(time.monotonic())
        for finding in self._sessions.unresumed.findings([journal.session for journal in self._sessions.journals]):
            self._reporter.tell(finding)
        has_hung = any(lost.cause == HANG for _, lost in self._lost)
        code = 1 if has_hung and not step.exit_code else step.exit_code
        return replace(step, lost_tests=self.lost_tests(), exit_code=code)

    def _hung_test(self) -> SessionTest | None:
        """Returns the test to end for a hang: the oldest that can be resumed, unless it waits for another's lock."""
        return min(self._sessions.resumable(), key=lambda each: _waits_for_a_lock(each.test.pid), default=None)

    def _lose_hung(self, hung: SessionTest, hang: Finding) -> Finding | None:
        hang = replace(hang, fix=FIXES[hang.rule])
        fault = self._lose(hung, HANG, hang)
        if hung.session.given_up:  # the other workers' tests have been as quiet, and are not waited for
            for other in [each for each in self._sessions.running() if each.journal is hung.journal]:
                fault = fault or self._lose(other, HANG, hang)
        return fault

    def _lose_dead(self, dead: SessionTest) -> Finding | None:
        """Fails a test whose process has died, or has left since its device was poisoned."""
        if dead.test.poison:
            message = f"its error leaves the device unusable in that process ({dead.test.poison})"
            finding = Finding("poisoned-device", Level.WARNING, Verdict.FAILED, message, _POISON_FIX)
            return self._lose(dead, POISON, finding)
        code = _exit_code(dead)
        message, fix = f"its process {describe_exit(code)}", _KILLED_FIX if code == -signal.SIGKILL else _CRASH_FIX
        return self._lose(dead, CRASH, Finding("test-crashed", Level.WARNING, Verdict.FAILED, message, fix))

    def _lose(self, lost: SessionTest, cause: str, finding: Finding) -> Finding | None:
        """Takes the evidence, ends what is left of the test, reports it, and answers in the journal."""
        seconds = round(time.monotonic() - lost.test.at, 2)
        loss = TestLoss(lost.test.id, lost.test.pid, cause, seconds, finding.message, "the guard has failed")
        fault = None
        with self._supervisor.errors.caught("resuming the tests"):  # pytest waits for an answer, whatever happens
            self._sessions.save_known_results()
            own = self._sessions.processes_of(lost, self._supervisor.tree.members())  # a dump makes orphans of some
            try:
                evidence = self._gather(lost, cause)
            finally:
                survivors = self._stop(lost, {process.key for process in own})
            fault = next(iter(survivor_findings([each for each in survivors if each.pid == lost.test.pid])), None)
            findings = [*survivor_findings(survivors), *self._await_memory(evidence)]
            given_up = lost.session.given_up or self._why_give_up(lost.session, cause, findings)
            if given_up and not lost.session.given_up:
                findings.append(
                    Finding.of("given-up", Verdict.WARN, f"no more tests are run, since {given_up}", _GIVEN_UP_FIX)
                )
                write_all({Path(lost.journal.path + GIVEN_UP): given_up.encode(errors="replace")})
            name = name_tests(evidence, has_summary=False) or "a test"
            self._lost.append((lost, LostTest(name, cause, seconds)))
            named = replace(finding, message=f"{name}: {finding.message}", test=name)
            details = self._reporter.lost_test([named, *findings], evidence)
            loss = loss._replace(text=f"{finding.verdict}: {finding.message}\n{details}", given_up=given_up)
        last = lost.journal.update().running.get(lost.test.pid, lost.test)  # it may have moved on at the last moment
        lost.journal.write("loss", **loss._replace(test=last.id)._asdict())
        lost.journal.update()
        self._output_size = self._supervisor.output.size
        return fault

    def _gather(self, lost: SessionTest, cause: str) -> HangEvidence:
        """Gathers the evidence. A crash's stack is in what Python printed as it died."""
        output, members = self._supervisor.output, self._supervisor.tree.members
        suspended = {process.key for process in members() if process.state == "T"}
        try:
            evidence = self._reporter.evidence_of(lost, may_harm=cause == HANG)
        finally:  # a dump freezes all of the step
            own = {process.key for process in self._sessions.processes_of(lost, members())}
            thaw(each for each in members() if each.key not in suspended | own)
        printed = output.tail()[-(output.size - self._output_size) :] if output.size > self._output_size else ""
        stack = parse_faulthandler(lost.test.pid, printed, of_any_signal=True) if cause == CRASH else None
        evidence.stacks = [stack] if stack else evidence.stacks
        return evidence

    def _stop(self, lost: SessionTest, keys: set[procfs.ProcessKey]) -> Sequence[procfs.Process]:
        """Ends the test's process, all that it started, and the containers to which those are attached."""
        supervisor = self._supervisor

        def left() -> list[procfs.Process]:
            found = self._sessions.processes_of(lost, supervisor.tree.members())
            # One that has ignored SIGTERM may no longer show whose it is, once its parent has gone.
            keys.update(process.key for process in found)
            self._sessions.ended_pids.update((lost.test.pid, *(process.pid for process in found)))
            return [process for process in supervisor.tree.members() if process.key in keys]

        containers = supervisor.containers()
        if containers:
            containers.stop_attached({process.pid for process in left()}, supervisor.limits.grace)
        return stop_all(left, supervisor.command.wait, supervisor.limits.grace)

    def _await_memory(self, evidence: HangEvidence) -> list[Finding]:
        """Waits until the lost test's memory is free. Returns a finding if it is not."""
        began, is_alone = time.monotonic(), len(self._sessions.running()) == 1
        while True:
            held = devices.memory_still_held(evidence.devices, self._sessions.ended_pids, _TOOL_SECONDS)
            is_ours = any(finding.verdict is Verdict.RUNNER_FAULT for finding in held)
            if not held or not (is_ours or is_alone):  # it may well be the other workers'
                return []
            if time.monotonic() - began >= (_OWN_MEMORY_SECONDS if is_ours else _ANY_MEMORY_SECONDS):
                return held

    def _why_give_up(self, session: Session, cause: str, findings: Sequence[Finding]) -> str | None:
        supervisor, baseline = self._supervisor, self._sessions.baseline
        if supervisor.command.cancelled_by:
            return "the step was cancelled"
        problems = recheck.device_problems(baseline, _TOOL_SECONDS) if baseline else []
        faults = [finding for finding in (*findings, *problems) if finding.verdict is Verdict.RUNNER_FAULT]
        hangs = session.hangs_in_a_row + 1 if cause == HANG else 0
        left = _last_moment(supervisor.limits) - (time.monotonic() - supervisor.started)
        return why_give_up(hangs, faults, left, session.start_up_seconds)


def _waits_for_a_lock(pid: int) -> bool:
    return bool(re.search(patterns.LOCK_WAITS, procfs.read(pid, "wchan")))


def _exit_code(dead: SessionTest) -> int | None:
    """Returns how a test's process has ended. The keeper says so of its child, and a worker is still a zombie."""
    process = procfs.stat(dead.test.pid)
    of_zombie = procfs.exit_code(process.exit_status) if process and process.exit_status is not None else None
    return dead.session.exit_codes.get(dead.test.pid, of_zombie)


def _last_moment(limits: Limits) -> float:
    """Returns the step's seconds by which pytest should have written its report."""
    return min(limits.timeout, limits.last_look_at)
