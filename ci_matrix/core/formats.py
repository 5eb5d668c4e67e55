"""Writes findings as text, as JSON and as GitHub's annotations, and reads back those that a job printed."""

from __future__ import annotations

import json
import re
from typing import Any, Callable, Sequence

from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.core.findings import FACTS, Finding, Level, Verdict, worst

FORMATS = ("text", "json", "github")
DETAIL_LABELS = ("why: ", "fix: ", "facts: ")  # these start the lines below a finding's message

_ANNOTATION = {Level.NOTE: "notice", Level.WARNING: "warning", Level.ERROR: "error"}
_TITLE = re.compile(r"ci-matrix: (hung|mismatch|runner-fault|drift|warn)(?: \(([\w-]{1,60})\))?")
LONGEST_FACT = 200


def as_text(finding: Finding, paint: Callable[[str], str] = str, *, with_facts: bool = False) -> str:
    """Returns `file:line: verdict: message [rule]`, with the details on indented lines below.

    `with_facts` is for a job's log, from which `read_finding` takes it back.
    """
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    head = f"{log_line(place)}: " if place else ""
    head += f"{paint(finding.verdict.value)}: {log_line(finding.message)} [{finding.rule}]"
    return "\n  ".join([head, *map(log_line, _details(finding, with_facts))])


def as_annotation(finding: Finding, *, with_facts: bool = False) -> str:
    """Returns the workflow command that makes GitHub show the finding."""
    return workflow_command(
        _ANNOTATION[finding.level],
        "\n".join([finding.message, *_details(finding, with_facts)]),
        file=finding.file,
        line=finding.line,
        title=f"ci-matrix: {finding.verdict} ({finding.rule})",
    )


def as_json(findings: Sequence[Finding], **extra: Any) -> str:
    """Returns the one JSON object of a judging command. `extra` adds keys, or replaces `verdict`."""
    report = {
        "verdict": worst(finding.verdict for finding in findings),
        "findings": [finding.to_json() for finding in findings],
        **extra,
    }
    # The runner reads "##[" anywhere in a log line as a command; JSON can spell it another way.
    return json.dumps(report, indent=2).replace("##[", "##\\u005b")


def read_annotation(title: str, text: str) -> Finding | None:
    """Returns the finding that `as_annotation` wrote in a job, or None for anyone else's annotation."""
    own = _TITLE.fullmatch(title)
    if not own:
        return None
    verdict, rule = own.groups()
    return read_finding(rule or f"guard-{verdict}", Verdict(verdict), text.split("\n"))


def read_finding(rule: str, verdict: Verdict, lines: Sequence[str]) -> Finding:
    """Returns a finding from its message and the lines below it. Those that are no fix and no facts are evidence."""
    message, *details = lines
    fix, facts, evidence = "", {}, []
    for line in details:
        label, _, text = line.partition(": ")
        if label == "fix":
            fix = fix or text
        elif label == "facts":
            facts = _read_facts(text)
        else:
            evidence.append(line)
    return Finding.of(rule, verdict, message, fix, evidence="\n".join(evidence) or None, **facts)


def _read_facts(text: str) -> dict[str, str]:
    """Returns the facts in a JSON object. A job can print anything, so whatever else it holds is dropped."""
    try:
        written = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(written, dict):
        return {}
    return {name: log_line(written[name][:LONGEST_FACT]) for name in FACTS if isinstance(written.get(name), str)}


def _details(finding: Finding, with_facts: bool) -> list[str]:
    # Only these are grouped by their facts.
    needs_facts = with_facts and finding.verdict in (Verdict.MISMATCH, Verdict.DRIFT, Verdict.HUNG)
    facts = json.dumps(finding.facts) if needs_facts and finding.facts else None
    return [label + text for label, text in zip(DETAIL_LABELS, (finding.evidence, finding.fix, facts)) if text]
