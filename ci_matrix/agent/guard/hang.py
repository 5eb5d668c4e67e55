"""What the guard does about a hang: gather evidence, stop the command, and say what it found."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

from ci_matrix.agent import announce
from ci_matrix.agent.devices import held_devices, name_held
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.evidence import Evidence, gather
from ci_matrix.agent.guard.judge import Stop
from ci_matrix.agent.guard.relay import Output, write_out
from ci_matrix.agent.guard.report import FIXES, Report, make_report
from ci_matrix.agent.guard.stop import stop_all
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.job import Job
from ci_matrix.agent.probe import probe
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.escape import workflow_command
from ci_matrix.core.findings import Finding, Level, Verdict, level_of
from ci_matrix.vendors.reading import Reading

_EVIDENCE_SECONDS = 30
_GRACE_SECONDS = 5
_RELEASE_SECONDS = 2  # for a driver to take a dead process's memory back
_PRINT_SECONDS = 5


@dataclass(frozen=True)
class Stopped:
    evidence: Evidence
    findings: list[Finding]


def stop_with_evidence(supervisor: Supervisor, stop: Stop, kind: str | None, at_start: Reading | None) -> Stopped:
    limits = supervisor.limits
    seconds = min(_EVIDENCE_SECONDS, max(limits.timeout / 6, 8))  # it must fit into the margin before GitHub's limit
    try:
        evidence = gather(supervisor, kind, seconds)
    except Exception:  # it must be stopped all the same
        evidence = Evidence()
    grace = max(min(_GRACE_SECONDS, limits.stall / 2, limits.timeout / 10), 1)
    survivors = stop_all(supervisor.tree.members, supervisor.command.wait, grace)
    findings = [Finding(stop.limit, Level.ERROR, Verdict.HUNG, stop.reason, FIXES[stop.limit])]
    findings += survivor_findings(survivors)
    findings += _device_findings(evidence.devices, at_start, seconds / 3)
    return Stopped(evidence, findings)


def survivor_findings(survivors: Sequence[Process]) -> list[Finding]:
    if not survivors:
        return []
    listing = ", ".join(f"{process.name} (pid {process.pid}, state {process.state})" for process in survivors[:8])
    fix = "state D means a stuck driver, and the host needs a reboot; otherwise end it as its owner"
    return [
        Finding("unkillable-process", Level.ERROR, Verdict.RUNNER_FAULT, f"a process would not die: {listing}", fix)
    ]


def _device_findings(during: Reading | None, at_start: Reading | None, seconds: float) -> Iterator[Finding]:
    """A tool that is slow during a hang proves nothing, and memory in use before the command is not its."""
    if not during:
        return
    for problem in during.problems:
        if problem.rule in ("device-missing", "device-error") and problem.verdict is Verdict.RUNNER_FAULT:
            yield Finding(problem.rule, Level.ERROR, problem.verdict, problem.reason, problem.fix, problem.evidence)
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
        yield Finding("memory-held", level_of(verdict), verdict, message, fix)


def publish(
    stopped: Stopped, supervisor: Supervisor, step: str, redact: Redactor, folder: Path | None, job: Job | None
) -> tuple[Report, str | None]:
    """Saves the evidence and tells of it. Gives the report, and its folder in the job's artifact."""
    progress = supervisor.listener.progress
    result = progress.summary if progress.is_summary_last else None
    report = make_report(stopped.findings, step, result, stopped.evidence, redact)
    inside = f"evidence/step-{len(job.steps()) + 1}" if job else None
    places = [str(folder)] if folder and _save(report, folder) else []
    if job and inside and _save(report, job.artifact_folder / inside):
        places.append(f"{inside} in the job's ci-matrix artifact")
    if not places:
        with contextlib.suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="ci-matrix-evidence-"))
            places += [str(folder)] if _save(report, folder) else []
    where = " and ".join(places) or None
    announce.add_summary(report.as_summary(where))
    printer = threading.Thread(target=_print, args=(report, where, supervisor.output), daemon=True)
    printer.start()
    printer.join(_PRINT_SECONDS)  # nobody may be reading
    return report, inside


def _save(report: Report, folder: Path) -> bool:
    try:
        for name, data in {"report.txt": report.as_text(".").encode(), **report.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError:
        return False
    return True


def _print(report: Report, where: str | None, output: Output) -> None:
    def start_line(descriptor: int) -> bytes:
        return b"" if output.streams[min(descriptor, len(output.streams)) - 1].ends_in_newline else b"\n"

    write_out(2, start_line(2) + report.as_text(where).encode())
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines = [f"ci-matrix guard: {finding.verdict}: {finding.message}" for finding in report.findings]
        annotation = workflow_command("error", "\n".join([*lines, *report.lines]), title="ci-matrix: hung")
        write_out(1, (start_line(1) if len(output.streams) > 1 else b"") + f"{annotation}\n".encode())
