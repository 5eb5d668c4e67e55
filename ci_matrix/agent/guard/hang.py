"""Acts on a hang, a cancel or a note: gathers evidence, may stop the command, and says what it found."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, Sequence

from ci_matrix.agent.devices import memory_still_held
from ci_matrix.agent.guard.command import UNKILLABLE, stop_all
from ci_matrix.agent.guard.containers import unmarked_work
from ci_matrix.agent.guard.errors import Task
from ci_matrix.agent.guard.evidence import HangEvidence, gather
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.report import FIXES, SUGGESTION, Report, name_place, name_tests, redacted, typed_facts
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.job import JobState, is_in_a_job, keeps_output
from ci_matrix.agent.record import Step
from ci_matrix.agent.redact import Redactor
from ci_matrix.agent.workflow_commands import add_summary, show_step_findings, summary_lines
from ci_matrix.core.durations import format_duration
from ci_matrix.core.escape import log_line, strip_ansi
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.core.formats import as_annotation
from ci_matrix.core.limits import TEST_LIMITS

if TYPE_CHECKING:
    from ci_matrix.agent.guard.resume.sessions import SessionTest

_EVIDENCE_SECONDS = 30
_HARMLESS_SECONDS = 10  # signals wait meanwhile
_CONTAINER_SECONDS = 30  # for containers to end, beyond the grace
_DRAIN_SECONDS = 2
# On a cancel, GitHub's runner sends SIGINT, then SIGTERM after 7.5 seconds, and kills 2.5 seconds later.
_CANCEL_EVIDENCE_SECONDS, _CANCEL_PATIENCE, _CANCEL_GRACE = 2.0, 6.5, 1.0
_CLEAN_UP_FIX = "mend what stopped the job: after that, a step may stall for two minutes at most"
_CANCEL_FIX = "if timeout-minutes did it, raise that, or lower the guard's limits if the command hung"
_MOST_WARNINGS = 10  # in the record
_MOST_DEATHS_REPORTED = 10  # of tests; later ones get a line each, since a whole suite may crash
_ERRORS_FILE = "guard-errors.txt"
_PRINT_SECONDS = 5


class Reporter:
    """Acts on one command's hangs, cancel and notes, and keeps what its step's record must say of them."""

    def __init__(
        self,
        supervisor: Supervisor,
        name: str,
        job: JobState | None,
        folder: str | None,
        redactor: Callable[..., Redactor],
    ) -> None:
        """Takes the `folder` of `--evidence`. `redactor` is given more environments, whose secrets it also hides."""
        self._supervisor, self._name, self._redactor = supervisor, name, redactor
        self._job, self._kind = job, job.kind if job else None
        self._folders = _EvidenceFolders(folder, job)
        self._findings: list[Finding] = []
        self._lines: list[str] = []
        self._reports = 0

    def added_to(self, step: Step) -> Step:
        """Returns the step with all that has been reported of it."""
        stops = [finding.verdict for finding in self._findings if finding.level is Level.ERROR]
        verdict = worst(stops) if stops else step.verdict
        return replace(step, verdict=verdict, findings=self._findings, lines=self._lines, evidence=self._folders.inside)

    def stop(self, hang: Finding) -> None:
        """Gathers the evidence of a hang, stops the command, and publishes the report.

        Whether a device has broken is judged after that, by `recheck`, so the report does not wait for the driver.
        """
        limits = self._supervisor.limits
        seconds = self._evidence_seconds
        evidence = self._gather(seconds, may_harm=True)
        is_clean_up = self._job and self._job.stopped_by and hang.rule == "stall-timeout"
        fix = _CLEAN_UP_FIX if is_clean_up else FIXES[hang.rule]
        if hang.rule in TEST_LIMITS and evidence.is_in_one_pytest and not limits.resume_tests:
            fix = f"{fix}. {SUGGESTION}"
        is_one_tests = hang.rule in TEST_LIMITS and len(evidence.running_tests) == 1
        test = name_tests(evidence, has_summary=False) if is_one_tests else None
        workspace = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("PWD", "")
        # A step that has only run out of time may be anywhere.
        place = None if hang.rule == "timeout" else name_place(evidence, workspace)
        findings = [replace(hang, fix=fix, test=test, place=place)]
        findings += self._stop_all(limits.grace)
        with self._supervisor.errors.caught("asking the devices"):
            stopped = {process.pid for process in evidence.processes}
            findings += memory_still_held(evidence.devices, stopped, seconds / 3)
        self._supervisor.output.close(_DRAIN_SECONDS)
        self._publish(findings, evidence)

    def evidence_of(self, lost: SessionTest, may_harm: bool) -> HangEvidence:
        """Gathers the evidence of one test, and of no other process."""
        return self._gather(self._evidence_seconds, may_harm, lost)

    def lost_test(self, findings: Sequence[Finding], evidence: HangEvidence) -> str:
        """Reports a test that has hung or died, after which pytest goes on. Returns the details for its failure."""
        if findings[0].verdict is Verdict.HUNG or findings[1:] or self._reports < _MOST_DEATHS_REPORTED:
            report = self._publish(findings, evidence)
        else:
            report = Report(findings, self._name, None, findings[0].test, typed_facts(evidence))
            self._supervisor.output.say(2, log_line(f"ci-matrix guard: failed: {findings[0].message}") + "\n", 1)
        return "\n".join([*report.fact_lines, *report.stacks])

    def tell(self, finding: Finding) -> None:
        """Says what the guard could not do for the command. It is no alarm, so there is no annotation."""
        self._findings.append(finding)
        add_summary("\n".join(["", *summary_lines([finding]), ""]))
        lines = (f"ci-matrix guard: note: {finding.message}", f"  Fix: {finding.fix}")
        self._supervisor.output.say(2, "".join(f"{log_line(line)}\n" for line in lines), 1)

    def stop_job(self, mismatch: Finding) -> None:
        """Stops a command whose tests or training have started on a wheel that cannot run, and with it the job."""
        self._findings += [mismatch, *self._stop_all(_CANCEL_GRACE)]
        self._supervisor.output.close(_DRAIN_SECONDS)
        if self._job:
            self._job.stop(mismatch)
        show_step_findings(self._findings)

    def note(self, note: Finding) -> None:
        """Says where a command stands that is left to go on. It is no alarm, so there is no annotation."""
        report, where = self._save([note], self._gather(_HARMLESS_SECONDS, may_harm=False), note.rule)
        self._findings.append(note)
        self._supervisor.output.say(2, report.as_text(where), 1)

    def warn(self, hang: Finding) -> None:
        """Reports a hang under `on-hang: warn`, without pausing or signalling any process."""
        message = f"the command looks hung, and is left to go on since on-hang is warn: {hang.message}"
        del self._findings[_MOST_WARNINGS - 1 :]
        finding = hang.with_verdict(Verdict.WARN, message=message, fix=FIXES[hang.rule])
        self._publish([finding], self._gather(_HARMLESS_SECONDS, may_harm=False))

    def cancelled(self, will_be_killed: bool, checkpoint: Callable[[], None]) -> None:
        """Saves what can be had before the command hears of the cancel, and more once it has had its time to end."""
        supervisor, began = self._supervisor, time.monotonic()
        quiet = format_duration(supervisor.judge.quiet_for(began))
        message = f"the command was cancelled from outside, {quiet} after its last progress"
        findings = [Finding.of("guard-cancelled", Verdict.CANCELLED, message, _CANCEL_FIX)]
        evidence = self._gather(_CANCEL_EVIDENCE_SECONDS, may_harm=False)
        self._save(findings, evidence)
        checkpoint()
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
        """Reports the guard's own failures, and saves their tracebacks."""
        errors = self._supervisor.errors
        findings, files = errors.findings(), {_ERRORS_FILE: errors.text().encode(errors="replace")}
        self._findings += findings
        where = self._folders.save(files, files)
        for finding in findings:
            line = f"ci-matrix guard: guard-error: {finding.message}; {finding.fix}: {where or 'it could not be saved'}"
            self._supervisor.output.say(2, f"{log_line(line)}\n", 1)

    @property
    def _evidence_seconds(self) -> float:
        return min(_EVIDENCE_SECONDS, max(self._supervisor.limits.timeout / 6, 8))

    def _gather(self, seconds: float, may_harm: bool, only: SessionTest | None = None) -> HangEvidence:
        self._supervisor.settle(seconds / 10)
        with self._supervisor.errors.caught("gathering evidence"):
            return gather(self._supervisor, self._kind, seconds, may_harm, only)
        return HangEvidence()

    def _stop_all(self, grace: float) -> list[Finding]:
        """Ends the step's work in containers and then its processes. Returns a finding on what would not end."""
        supervisor = self._supervisor

        def stop_containers() -> list[Finding]:
            unmarked, watch = unmarked_work(supervisor.tree.members(), supervisor.shim), supervisor.containers()
            return [*unmarked, *watch.stop(grace)] if watch else unmarked

        containers = Task(supervisor.errors, "stopping containers", stop_containers)
        containers.has_ended(grace + _CONTAINER_SECONDS)
        survivors = stop_all(supervisor.tree.members, supervisor.command.wait, grace)
        supervisor.command.wait(0)
        return [*survivor_findings(survivors), *(containers.result or ())]

    def _save(self, findings: Sequence[Finding], evidence: HangEvidence, note: str = "") -> tuple[Report, str | None]:
        """Saves the evidence, a note's in a folder of its name. Returns the report, and where the files are."""
        result = self._supervisor.observer.tests_result
        tests = name_tests(evidence, has_summary=bool(result))
        redact = self._redactor(*evidence.environments)
        typed = Report(findings, self._name, result, tests, typed_facts(evidence))
        whole = Report(findings, self._name, result, tests, redacted(evidence, redact))
        first_hang = next((finding for finding in self._findings if finding.verdict is Verdict.HUNG), findings[0])
        if not note and first_hang is findings[0]:  # which is the step's cause
            self._lines = typed.fact_lines
        saved = whole if keeps_output(self._job) else typed
        subfolder = note or (f"report-{self._reports + 1}" if self._reports else "")
        where = self._folders.save(saved.files, whole.files, subfolder)
        return typed if is_in_a_job(self._job) else whole, where

    def _publish(self, findings: Sequence[Finding], evidence: HangEvidence) -> Report:
        """Saves the evidence, and tells the job's summary, the log and GitHub's annotations of it."""
        self._findings += findings
        report, where = self._save(findings, evidence)
        self._reports += 1
        add_summary(report.as_summary(where))
        self._supervisor.output.say(2, report.as_text(where), _PRINT_SECONDS)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            lines = [f"ci-matrix guard: {finding.verdict}: {finding.message}" for finding in report.findings]
            whole = replace(report.findings[0], message="\n".join([*lines, *report.lines]))
            self._supervisor.output.say(1, f"{as_annotation(whole, with_facts=True)}\n", _PRINT_SECONDS)
        return report


def survivor_findings(survivors: Sequence[Process]) -> list[Finding]:
    """Returns a fault of the runner if there are processes that SIGKILL did not end."""
    if not survivors:
        return []
    listing = ", ".join(f"{process.program} (pid {process.pid}, state {process.state})" for process in survivors[:8])
    fix = "state D means a stuck driver, and the host needs a reboot; otherwise end it as its owner"
    return [Finding.of(UNKILLABLE, Verdict.RUNNER_FAULT, f"a process would not die: {listing}", fix)]


class _EvidenceFolders:
    """Saves evidence in the folder that the user named, the job's artifact and the hook's, or else a temporary one."""

    def __init__(self, named: str | None, job: JobState | None) -> None:
        self.inside: str | None = None  # the job's artifact, once something has been saved there
        self._named, self._job = named, job
        self._temporary: str | None = None

    def save(self, files: Mapping[str, bytes], whole: Mapping[str, bytes], subfolder: str = "") -> str | None:
        """Saves the files, and returns where they went in words, or None if they could not be saved.

        `files` may be uploaded. `whole` takes their place in the hook's folder, which stays on the machine.
        """
        places = []
        if self._named and _write(files, Path(self._named, subfolder)):
            places.append(str(Path(self._named, subfolder)))
        if self._job:
            inside = self.inside or f"evidence/step-{len(self._job.steps()) + 1}"
            if _write(files, self._job.artifact_folder / inside / subfolder):
                self.inside = inside
                places.append(self._job.evidence_place(str(Path(inside, subfolder))))
            if self._job.hook_evidence_folder:
                _write(whole, self._job.hook_evidence_folder / Path(inside).name / subfolder)
        if not places:
            with contextlib.suppress(OSError):
                self._temporary = self._temporary or tempfile.mkdtemp(prefix="ci-matrix-evidence-")
                folder = Path(self._temporary, subfolder)
                if _write(files, folder):
                    places.append(str(folder))
        return " and ".join(places) or None


def _write(files: Mapping[str, bytes], folder: Path) -> bool:
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError:
        return False
    return True
