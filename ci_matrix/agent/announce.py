"""What preflight and finish tell GitHub: log lines, annotations, outputs and the step summary."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from ci_matrix.core.escape import markdown_code, markdown_text, one_line, workflow_command
from ci_matrix.core.findings import Finding, Level
from ci_matrix.core.formats import as_annotation, as_text
from ci_matrix.records.record import Record


def warn(message: str) -> None:
    print(workflow_command("warning", message, title="ci-matrix"))


def show_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        # A job's log drops an annotation's title, so `explain` reads the verdict from this line.
        print(f"ci-matrix preflight: {as_text(finding, with_facts=True)}")
        if finding.level is not Level.NOTE:
            print(as_annotation(finding, with_facts=True))


def show_after_step(findings: Sequence[Finding]) -> None:
    """Tells of what a guard has found. It uses stderr, since the command's stdout may be going to a file or a pipe."""
    findings = [finding for finding in findings if finding.level is not Level.NOTE]
    if not findings:
        return
    add_summary("\n".join(["### Checked in a step", "", *summary_lines(findings), ""]))
    with contextlib.suppress(OSError), contextlib.redirect_stdout(sys.stderr):
        print()  # the step may have ended within a line
        show_findings(findings)


def show_unguarded(findings: Sequence[Finding]) -> None:
    if findings:
        print(*(f"ci-matrix: {as_text(finding)}" for finding in findings), sep="\n", flush=True)
        lines = (f"- {markdown_text(f'{finding.message}; {finding.fix}'.rstrip('; '))}\n" for finding in findings)
        add_summary(f"\n### Steps that ran unguarded\n\n{''.join(lines)}\n")


def set_outputs(outputs: Mapping[str, object]) -> None:
    _append("GITHUB_OUTPUT", "".join(f"{name}={one_line(str(value))}\n" for name, value in outputs.items()))


def add_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def summary_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"- **{finding.verdict}**: {markdown_text(finding.message)}"
        details = (("Fix", finding.fix), ("Why", finding.evidence)) if finding.level is not Level.NOTE else ()
        yield from (f"  - {label}: {markdown_text(text)}" for label, text in details if text)


def preflight_summary(record: Record, stopped: bool) -> str:
    lines = [f"### Preflight: {record.preflight}{', so the tests did not run' if stopped else ''}", ""]
    lines += summary_lines(record.findings)
    host = record.host
    facts = {
        "Runner": record.runner,
        "Devices": host and host.devices and f"{host.devices} x {host.model or host.kind}",
        "Driver": host and host.driver,
        "Firmware": host and host.firmware,
        "Software": record.software,
    }
    cells = [markdown_code(str(fact)) if fact else "unknown" for fact in facts.values()]
    lines += ["", *(f"| {' | '.join(row)} |" for row in (list(facts), ["---"] * len(facts), cells))]
    if record.image:
        lines += ["", f"Image: {markdown_code(record.image)}"]
    return "\n".join([*lines, ""])


def guarding_summary(guards_all: bool) -> str:
    guarded = "`run:` steps in bash or sh" if guards_all else "steps with `shell: ci-matrix guard`"
    return f"\nFrom here on, {guarded} are guarded. JavaScript and Docker actions are not.\n"


def _append(variable: str, text: str) -> None:
    """A full disk costs the note, not the job."""
    path = os.environ.get(variable)
    if path:
        with contextlib.suppress(OSError), Path(path).open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
