"""Talks to GitHub's runner from a step: log lines, annotations, the summary, outputs, and later steps' variables."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from ci_matrix.core.escape import log_line, markdown_text, one_line, workflow_command
from ci_matrix.core.findings import Finding, Level
from ci_matrix.core.formats import as_annotation, as_text
from ci_matrix.vendors.model import Host, Software

HOST_LINE = "ci-matrix host: "  # and then a JSON object, from which `sync` learns the host of a job that has no record

# --- The log, the summary and the step's outputs ---


def warn(message: str) -> None:
    """Prints a warning as an annotation."""
    print(workflow_command("warning", message, title="ci-matrix"))


def show_findings(findings: Iterable[Finding]) -> None:
    """Prints each finding as a line of the log and, unless it is a note, as an annotation."""
    for finding in findings:
        # A job's log drops an annotation's title, so `explain` reads the verdict from this line.
        print(f"ci-matrix preflight: {as_text(finding, with_facts=True)}")
        if finding.level is not Level.NOTE:
            print(as_annotation(finding, with_facts=True))


def host_line(host: Host, software: Software | None = None) -> str:
    """Returns the line that tells a log's reader what preflight found."""
    facts = {name: getattr(host, name) for name in ("kind", "model", "devices", "driver", "firmware")}
    facts["software"] = software and str(software)
    return log_line(HOST_LINE + json.dumps({name: fact for name, fact in facts.items() if fact}))


def show_step_findings(findings: Sequence[Finding]) -> None:
    """Adds what a guard has found, but for notes, to the summary and the log.

    It prints on stderr, since the command's stdout may be going to a file or a pipe.
    """
    findings = [finding for finding in findings if finding.level is not Level.NOTE]
    if not findings:
        return
    add_summary("\n".join(["### Checked in a step", "", *summary_lines(findings), ""]))
    with contextlib.suppress(OSError), contextlib.redirect_stdout(sys.stderr):
        print()  # the step may have ended within a line
        show_findings(findings)


def summary_lines(findings: Iterable[Finding]) -> Iterator[str]:
    """Yields findings as a Markdown list, with the fix and the evidence of each that is more than a note."""
    for finding in findings:
        yield f"- **{finding.verdict}**: {markdown_text(finding.message)}"
        if finding.level is not Level.NOTE:
            details = (("Fix", finding.fix), ("Why", finding.evidence))
            yield from (f"  - {label}: {markdown_text(text)}" for label, text in details if text)


def table_lines(cells: Mapping[str, str]) -> list[str]:
    """Returns a Markdown table of one row, whose cells are given by their titles."""
    return [f"| {' | '.join(row)} |" for row in (cells.keys(), ["---"] * len(cells), cells.values())]


def add_summary(markdown: str) -> None:
    """Adds to the step's summary. A full disk costs the text, and not the job."""
    with contextlib.suppress(OSError):
        _append("GITHUB_STEP_SUMMARY", _utf8(markdown))


def set_outputs(outputs: Mapping[str, object]) -> None:
    """Sets the step's outputs. A full disk costs them, and not the job."""
    lines = (f"{name}={one_line(str(value))}\n" for name, value in outputs.items())
    with contextlib.suppress(OSError):
        _append("GITHUB_OUTPUT", _utf8("".join(lines)))


# --- GITHUB_ENV and GITHUB_PATH, which the runner applies once the step has ended ---


def set_variable(name: str, value: object) -> None:
    """Gives later steps a variable, whose value must be one line."""
    _append_line("GITHUB_ENV", f"{name}={value}")


def add_to_path(folder: Path) -> None:
    """Puts a folder first on the PATH of later steps."""
    _append_line("GITHUB_PATH", str(folder))


def variables_set() -> dict[str, str]:
    """Returns the variables that this step has given to later ones, as `NAME=value` or `NAME<<END`."""
    variables, lines = {}, iter(_read_lines("GITHUB_ENV"))
    for line in lines:
        entry = re.fullmatch(r"(.+?)(=|<<)(.*)", line)
        if entry:
            name, sign, text = entry.groups()
            variables[name] = text if sign == "=" else _text_up_to(text, lines)
    return variables


def folders_added() -> list[str]:
    """Returns the folders that this step has added to PATH, in the order that they will have there."""
    return [folder for folder in reversed(_read_lines("GITHUB_PATH")) if folder]


def next_steps_environment() -> dict[str, str]:
    """Returns this step's environment with what it has given to later steps."""
    environ = {**os.environ, **variables_set()}
    return {**environ, "PATH": ":".join([*folders_added(), environ.get("PATH", "")])}


def _text_up_to(delimiter: str, lines: Iterator[str]) -> str:
    return "\n".join(itertools.takewhile(lambda line: line != delimiter, lines))


def _read_lines(variable: str) -> list[str]:
    with contextlib.suppress(OSError, KeyError):
        return os.fsdecode(Path(os.environ[variable]).read_bytes()).replace("\0", "").splitlines()
    return []


def _append_line(variable: str, line: str) -> None:
    _append(variable, os.fsencode(f"\n{line}\n"))  # the step, or an earlier hook, may have left its line open


def _append(variable: str, data: bytes) -> None:
    """Appends to the file that one of the runner's variables names, if it is set."""
    path = os.environ.get(variable)
    if path:
        with Path(path).open("ab") as file:
            file.write(data)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
