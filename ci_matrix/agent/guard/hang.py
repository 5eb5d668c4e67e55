"""Acts on a hang, a cancel or a note: gathers evidence, may stop the command, and says what it found."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Callable, Collection, Iterator, Sequence

from ci_matrix.agent import announce
from ci_matrix.agent.devices import held_devices, is_without_devices, name_held
from ci_matrix.agent.guard import disclosure
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.errors import ERRORS_FILE, Task
from ci_matrix.agent.guard.evidence import HangEvidence, gather
from ci_matrix.agent.guard.judge import Stop
from ci_matrix.agent.guard.publish import EvidenceFolders, tell
from ci_matrix.agent.guard.report import FIXES, Report, make_report
from ci_matrix.agent.guard.stop import stop_all
from ci_matrix.agent.guard.supervisor import Note, Supervisor
from ci_matrix.agent.job import JobState, is_in_a_job, keeps_output
from ci_matrix.agent.probe import read_usage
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
_CLEAN_UP_FIX = "mend what stopped the job: after that, a step may stall for two minutes at most"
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

    def stop(self, stop: Stop) -> None:
        limits = self._supervisor.limits
        seconds = min(_EVIDENCE_SECONDS, max(limits.timeout / 6, 8))
        evidence = self._gather(seconds, may_harm=True)
        is_clean_up = self._job and self._job.stopped_by and stop.limit == "stall-timeout"
        findings = [
            Finding.of(stop.limit, Verdict.HUNG, stop.reason, _CLEAN_UP_FIX if is_clean_up else FIXES[stop.limit])
        ]
        findings += self._stop_all(max(min(_GRACE_SECONDS, limits.stall / 2, limits.timeout / 10), 1))
        with self._supervisor.errors.caught("asking the devices"):
            findings += _device_findings(evidence.devices, {process.pid for process in evidence.processes}, seconds / 3)
        self._supervisor.output.close(_DRAIN_SECONDS)
        self._publish(findings, evidence)

    def stop_job(self, mismatch: Finding) -> None:
        """Stops a command whose tests or training have started on a wheel that cannot run, and with it the job."""
        self._findings += [mismatch, *self._stop_all(_CANCEL_GRACE)]
        self._supervisor.output.close(_DRAIN_SECONDS)
        if self._job:
            self._job.stop(mismatch)
        announce.show_after_step(self._findings)

    def note(self, note: Note) -> None:
        """Says where a command stands that is left to go on. It is no alarm, so there is no annotation."""
        finding = Finding.of(note.rule, Verdict.OK, note.message)
        report, where = self._save([finding], self._gather(_HARMLESS_SECONDS, may_harm=False), note.rule)
        self._findings.append(finding)
        self._supervisor.output.say(2, report.as_text(where), 1)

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

    def _save(self, findings: Sequence[Finding], evidence: HangEvidence, note: str = "") -> tuple[Report, str | None]:
        """Saves the evidence, a note's in a folder of its name. Returns the report, and where the files are."""
        summary = self._supervisor.observer.summary
        subject = (
            findings,
            self._name,
            summary.text if summary else None,
            disclosure.test_names(evidence, bool(summary)),
        )
        typed = make_report(*subject, disclosure.typed_facts(evidence))
        whole = make_report(*subject, disclosure.redacted(evidence, self._redactor(*evidence.environments)))
        self._lines = self._lines if note else typed.fact_lines
        saved = whole if keeps_output(self._job) else typed
        subfolder = note or (f"report-{self._reports + 1}" if self._reports else "")
        where = self._folders.save(saved.evidence_files, whole.evidence_files, subfolder)
        return typed if is_in_a_job(self._job) else whole, where

    def _publish(self, findings: Sequence[Finding], evidence: HangEvidence) -> None:
        self._findings += findings
        report, where = self._save(findings, evidence)
        self._reports += 1
        tell(report, where, self._supervisor.output)


def _cancel_finding(quiet: float) -> Finding:
    message = f"the command was cancelled from outside, {format_duration(quiet)} after its last progress"
    fix = "if timeout-minutes did it, raise that, or lower the guard's limits if the command hung"
    return Finding.of("guard-cancelled", Verdict.CANCELLED, message, fix)


def survivor_findings(survivors: Sequence[Process]) -> list[Finding]:
    if not survivors:
        return []
    listing = ", ".join(f"{process.program} (pid {process.pid}, state {process.state})" for process in survivors[:8])
    fix = "state D means a stuck driver, and the host needs a reboot; otherwise end it as its owner"
    return [Finding.of("unkillable-process", Verdict.RUNNER_FAULT, f"a process would not die: {listing}", fix)]


def _device_findings(during: Reading | None, stopped: Collection[int], seconds: float) -> Iterator[Finding]:
    """Yields the devices' faults, and tells of memory that stays held. A tool that is slow in a hang proves nothing."""
    if not during or is_without_devices(during, os.environ):
        return
    for problem in during.problems:
        if problem.rule in ("device-missing", "device-error") and problem.verdict is Verdict.RUNNER_FAULT:
            yield Finding(problem.rule, Level.ERROR, problem.verdict, problem.message, problem.fix, problem.evidence)
    if held_devices(during, os.environ) and _memory_held(during, stopped, seconds):
        time.sleep(_RELEASE_SECONDS)
        yield from filter(None, [_memory_held(during, stopped, seconds)])


def _memory_held(during: Reading, stopped: Collection[int], seconds: float) -> Finding | None:
    """It is a fault only if the tool says that one of the command's processes holds it."""
    _, usages = read_usage(during.host.kind, seconds) or ("", [])
    held = held_devices(replace(during, devices=tuple(usage.device for usage in usages)), os.environ)
    ours = [usage.device for usage in usages if usage.device in held and set(usage.holders or ()) & set(stopped)]
    unknown = [usage.device for usage in usages if usage.device in held and not usage.holders]
    if ours:
        message = f"after the command was stopped, one of its processes still holds memory on {name_held(ours)}"
        return Finding.of("memory-held", Verdict.RUNNER_FAULT, message, "have the host's owner reset the device")
    if unknown:
        message = f"memory is in use on {name_held(unknown)}, and the tool does not say whose it is"
        return Finding.of(
            "memory-held", Verdict.WARN, message, "unless it is another step's or job's, end what holds it"
        )
    return None
