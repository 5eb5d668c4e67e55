"""What the guard does about a hang or a cancel: it gathers evidence, may stop the command, and says what it found."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Callable, Iterator, Sequence

from ci_matrix.agent.devices import held_devices, name_held
from ci_matrix.agent.guard import disclosure
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.errors import ERRORS_FILE, Task
from ci_matrix.agent.guard.evidence import HangEvidence, gather
from ci_matrix.agent.guard.judge import Stop
from ci_matrix.agent.guard.publish import EvidenceFolders, tell
from ci_matrix.agent.guard.report import FIXES, Report, make_report
from ci_matrix.agent.guard.stop import stop_all
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.job import JobState, is_in_a_job, keeps_output
from ci_matrix.agent.probe import probe
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.durations import format_duration
from ci_matrix.core.escape import log_line, strip_ansi
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.records.record import Step
from ci_matrix.vendors.reading import Reading

_EVIDENCE_SECONDS = 30
_HARMLESS_SECONDS = 10  # signals wait meanwhile
_GRACE_SECONDS = 5
_OUTSIDE_SECONDS = 30  # for containers to end, beyond the grace
_RELEASE_SECONDS = 2  # for a driver to take a dead process's memory back
_DRAIN_SECONDS = 2
# On a cancel, GitHub's runner sends SIGINT, then SIGTERM after 7.5 seconds, and kills 2.5 seconds later.
_CANCEL_EVIDENCE_SECONDS, _CANCEL_PATIENCE, _CANCEL_GRACE = 2.0, 6.5, 1.0
_MOST_WARNINGS = 10  # in the record


class Reporter:
    """Acts for one command, and keeps what its step's record must say of that."""

    def __init__(
        self,
        supervisor: Supervisor,
        name: str,
        job: JobState | None,
        folder: str | None,
        redactor: Callable[..., Redactor],
    ) -> None:
        """`redactor` is given further environments, whose secrets it also hides."""
        self._supervisor, self._name, self._redactor = supervisor, name, redactor
        self._job, self._kind = job, job.kind if job else None
        self._folders = EvidenceFolders(folder, job)
        self._findings: list[Finding] = []
        self._lines: list[str] = []
        self._reports = 0

    def added_to(self, step: Step) -> Step:
        stops = [finding.verdict for finding in self._findings if finding.level is Level.ERROR]
        verdict = worst(stops) if stops else step.verdict
        return replace(step, verdict=verdict, findings=self._findings, lines=self._lines, evidence=self._folders.inside)

    def stop(self, stop: Stop, at_start: Reading | None) -> None:
        limits = self._supervisor.limits
        # It must fit into the margin before GitHub's limit.
        seconds = min(_EVIDENCE_SECONDS, max(limits.timeout / 6, 8))
        evidence = self._gather(seconds, may_harm=True)
        findings = [Finding.of(stop.limit, Verdict.HUNG, stop.reason, FIXES[stop.limit])]
        findings += self._stop_all(max(min(_GRACE_SECONDS, limits.stall / 2, limits.timeout / 10), 1))
        with self._supervisor.errors.caught("asking the devices"):
            findings += _device_findings(evidence.devices, at_start, seconds / 3)
        self._supervisor.output.close(_DRAIN_SECONDS)
        self._publish(findings, evidence)

    def warn(self, stop: Stop) -> None:
        message = f"the command looks hung, and is left to go on since on-hang is warn: {stop.reason}"
        del self._findings[_MOST_WARNINGS - 1 :]
        finding = Finding.of(stop.limit, Verdict.WARN, message, FIXES[stop.limit])
        self._publish([finding], self._gather(_HARMLESS_SECONDS, may_harm=False))

    def cancelled(self, will_be_killed: bool, checkpoint: Callable[[], None]) -> None:
        """Saves what can be had before the command hears of the cancel, and more once it has had its time to end."""
        supervisor, began = self._supervisor, time.monotonic()
        finding = _cancel_finding(supervisor.judge.quiet_for(began))
        evidence = self._gather(_CANCEL_EVIDENCE_SECONDS, may_harm=False)
        self._save([finding], evidence)
        checkpoint()
        findings = [finding]
        while supervisor.command.code is None and time.monotonic() < began + _CANCEL_PATIENCE:
            supervisor.command.wait(0.05)
        if will_be_killed and supervisor.limits.on_hang == "stop":
            if not evidence.stacks:
                evidence.stacks = self._gather(_CANCEL_EVIDENCE_SECONDS, may_harm=True).stacks
                self._save(findings, evidence)
            findings += self._stop_all(_CANCEL_GRACE)
        time.sleep(0.05)  # for the relay to catch up
        evidence.output = strip_ansi(supervisor.output.tail())  # an interrupted Python says where it was
        self._publish(findings, evidence)

    def own_errors(self) -> None:
        errors = self._supervisor.errors
        findings, files = errors.findings(), {ERRORS_FILE: errors.text().encode(errors="replace")}
        self._findings += findings
        where = self._folders.save(files, files)
        for finding in findings:
            line = f"ci-matrix guard: guard-error: {finding.message}; {finding.fix}: {where or 'it could not be saved'}"
            self._supervisor.output.say(2, f"{log_line(line)}\n", 1)

    def _gather(self, seconds: float, may_harm: bool) -> HangEvidence:
        self._supervisor.settle(seconds / 10)
        with self._supervisor.errors.caught("gathering evidence"):
            return gather(self._supervisor, self._kind, seconds, may_harm)
        return HangEvidence()

    def _stop_all(self, grace: float) -> list[Finding]:
        supervisor = self._supervisor
        outside = Task(supervisor.errors, "stopping containers", lambda: supervisor.outside.stop(grace))
        outside.has_ended(grace + _OUTSIDE_SECONDS)
        survivors = stop_all(supervisor.tree.members, supervisor.command.wait, grace)
        supervisor.command.wait(0)
        return [*survivor_findings(survivors), *(outside.result or ())]

    def _save(self, findings: Sequence[Finding], evidence: HangEvidence) -> tuple[Report, str | None]:
        """Saves the evidence. Returns the report to announce, and where the files are."""
        summary = self._supervisor.judge.summary
        subject = (
            findings,
            self._name,
            summary.text if summary else None,
            disclosure.test_names(evidence, bool(summary)),
        )
        typed = make_report(*subject, disclosure.typed_facts(evidence))
        whole = make_report(*subject, disclosure.redacted(evidence, self._redactor(*evidence.environments)))
        self._lines = typed.fact_lines
        saved = whole if keeps_output(self._job) else typed
        subfolder = f"report-{self._reports + 1}" if self._reports else ""
        where = self._folders.save(saved.evidence_files, whole.evidence_files, subfolder)
        return typed if is_in_a_job(self._job) else whole, where

    def _publish(self, findings: Sequence[Finding], evidence: HangEvidence) -> None:
        self._findings += findings
        report, where = self._save(findings, evidence)
        self._reports += 1
        tell(report, where, self._supervisor.output)


def _cancel_finding(quiet: float) -> Finding:
    message = f"the command was cancelled from outside, {format_duration(quiet)} after its last progress"
    fix = "if GitHub's timeout-minutes did it, give the action job-timeout-minutes, so that the guard acts first"
    return Finding.of("guard-cancelled", Verdict.CANCELLED, message, fix)


def survivor_findings(survivors: Sequence[Process]) -> list[Finding]:
    if not survivors:
        return []
    listing = ", ".join(f"{process.program} (pid {process.pid}, state {process.state})" for process in survivors[:8])
    fix = "state D means a stuck driver, and the host needs a reboot; otherwise end it as its owner"
    return [Finding.of("unkillable-process", Verdict.RUNNER_FAULT, f"a process would not die: {listing}", fix)]


def _device_findings(during: Reading | None, at_start: Reading | None, seconds: float) -> Iterator[Finding]:
    """A tool that is slow during a hang proves nothing, and memory in use before the command is not its."""
    if not during:
        return
    for problem in during.problems:
        if problem.rule in ("device-missing", "device-error") and problem.verdict is Verdict.RUNNER_FAULT:
            yield Finding(problem.rule, Level.ERROR, problem.verdict, problem.message, problem.fix, problem.evidence)
    held = held_devices(during, os.environ, at_start)
    for pause in (0, _RELEASE_SECONDS):
        if held:
            time.sleep(pause)
            after = probe(during.host.kind, seconds)
            held = held_devices(after, os.environ, at_start) if after else []
    if held:
        verdict = Verdict.RUNNER_FAULT if at_start and at_start.devices else Verdict.WARN
        message = f"after the command was stopped, memory is still held on {name_held(held)}"
        fix = "end the container or process that holds it, or have the host's owner reset the device"
        yield Finding.of("memory-held", verdict, message, fix)
