"""Findings as text, as JSON and as GitHub's annotations."""

from __future__ import annotations

import json
from typing import Any, Callable, Sequence

from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.core.findings import Finding, Level, worst

FORMATS = ("text", "json", "github")

_ANNOTATION = {Level.NOTE: "notice", Level.WARNING: "warning", Level.ERROR: "error"}


def as_text(finding: Finding, paint: Callable[[str], str] = str) -> str:
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    head = f"{log_line(place)}: " if place else ""
    head += f"{paint(finding.verdict.value)}: {log_line(finding.message)} [{finding.rule}]"
    return "\n  ".join([head, *map(log_line, _details(finding))])


def as_annotation(finding: Finding) -> str:
    return workflow_command(
        _ANNOTATION[finding.level],
        "\n".join([finding.message, *_details(finding)]),
        file=finding.file,
        line=finding.line,
        title=f"ci-matrix: {finding.verdict} ({finding.rule})",
    )


def as_json(findings: Sequence[Finding], **extra: Any) -> str:
    """The one JSON object of a judging command. `extra` adds keys, or replaces `verdict`."""
    report = {
        "verdict": worst(finding.verdict for finding in findings),
        "findings": [finding.to_json() for finding in findings],
        **extra,
    }
    # The runner reads "##[" anywhere in a log line as a command; JSON can spell it another way.
    return json.dumps(report, indent=2).replace("##[", "##\\u005b")


def _details(finding: Finding) -> list[str]:
    return [f"{label}: {text}" for label, text in (("why", finding.evidence), ("fix", finding.fix)) if text]
