"""Prints findings, tables and errors in the format that was asked for."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import click

from ci_matrix.core.errors import CiMatrixError
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.formats import as_annotation, as_json, as_text

T = TypeVar("T")

_LONG_LIST = 20
_WIDEST_COLUMN = 70
_COLOURS = {Level.NOTE: "green", Level.WARNING: "yellow", Level.ERROR: "red"}


def say(line: str = "", *, err: bool = False) -> None:
    """Prints one line, which may hold other people's text."""
    click.echo(log_line(line), err=err)


def show_findings(findings: Sequence[Finding], output_format: str, **extra_json: Any) -> None:
    if output_format == "json":
        click.echo(as_json(findings, **extra_json))
        return
    explained: set[tuple[str | None, str]] = set()
    for finding in findings:
        details = finding.evidence, finding.fix
        if output_format == "github":
            click.echo(as_annotation(finding))
            continue
        # In a long list, the same reason and fix are given once.
        is_repeat = len(findings) > _LONG_LIST and details in explained
        explained.add(details)
        paint = partial(click.style, fg=_COLOURS[finding.level], bold=True)
        text = as_text(replace(finding, evidence=None, fix="") if is_repeat else finding, paint)
        click.echo(text, color=False if os.environ.get("NO_COLOR") else None)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table whose cells may have several lines. rich's would take seconds for a large fleet."""
    lines = [
        line for row in (headings, *rows) for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")
    ]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def with_progress(items: Iterable[T], total: int, what: str) -> Iterable[T]:
    """Yields the items, and shows a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, what, total, console=Console(stderr=True), transient=True)


def show_error(error: CiMatrixError, output_format: str) -> None:
    for problem in error.problems:
        say(str(problem), err=True)
    if output_format != "text":
        show_findings(error_findings(error), output_format)


def error_findings(error: CiMatrixError) -> list[Finding]:
    return [
        Finding(error.rule, Level.ERROR, Verdict.UNKNOWN, p.cause, p.fix, file=p.file, line=p.line)
        for p in error.problems
    ]
