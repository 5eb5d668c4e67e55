"""Printing findings and errors in the format that was asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from ci_matrix.core.errors import CiMatrixError
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.formats import as_annotation, as_json, as_text

_COLOURS = {Level.NOTE: "green", Level.WARNING: "yellow", Level.ERROR: "red"}


def say(line: str = "", *, err: bool = False) -> None:
    """Prints one line, which may hold other people's text."""
    click.echo(log_line(line), err=err)


def show_findings(findings: Sequence[Finding], output_format: str, **extra_json: Any) -> None:
    if output_format == "json":
        click.echo(as_json(findings, **extra_json))
        return
    for finding in findings:
        if output_format == "github":
            click.echo(as_annotation(finding))
        else:
            paint = partial(click.style, fg=_COLOURS[finding.level], bold=True)
            click.echo(as_text(finding, paint), color=False if os.environ.get("NO_COLOR") else None)


def show_error(error: CiMatrixError, output_format: str) -> None:
    for problem in error.problems:
        say(str(problem), err=True)
    if output_format != "text":
        findings = [
            Finding(error.rule, Level.ERROR, Verdict.UNKNOWN, p.cause, p.fix, file=p.file, line=p.line)
            for p in error.problems
        ]
        show_findings(findings, output_format)
