"""`ci-matrix render`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.findings import exit_code
from ci_matrix.project.load import load_project, require_project
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.render.changes import Change, apply_changes, refuse_to_overwrite
from ci_matrix.render.check import compare_with_disk, stale_findings
from ci_matrix.render.pins import ACTION_COPY
from ci_matrix.render.prerequisites import notes_on_new_actions
from ci_matrix.render.pull_pins import pulled_sources


@click.command("render")
@click.option("--check", is_flag=True, help="Print a diff and write nothing. Exit 1 if anything is stale.")
@click.option("--force", is_flag=True, help="Overwrite files that render did not write.")
@click.option("--pull-pins", is_flag=True, help="First carry a bot's action bumps back to the sources.")
@directory_option
@format_option
@strict_option
def command(check: bool, force: bool, pull_pins: bool, output_format: str, strict: bool) -> None:
    """Write the workflows, with each job routed to runners that fit."""
    if check and pull_pins:
        raise click.UsageError("--pull-pins edits the sources, and --check writes nothing; give one of them")
    project = require_project(Path())
    findings, changes = compare_with_disk(project)
    sources = pulled_sources(project, changes or []) if pull_pins else {}
    if sources:
        findings, changes = compare_with_disk(load_project(project.root, unsaved=sources))
    if changes is None:
        show_findings(findings, output_format, changed=[])
        say("Nothing was written.", err=True)
        sys.exit(1)
    if check:
        findings += stale_findings(project, changes)
    else:
        if not force:
            refuse_to_overwrite(changes)
        apply_changes(project.root, changes, {name: saved_like(Path(name), text) for name, text in sources.items()})
    if output_format != "json":
        _show_changes(changes, list(sources), check)
        for note in () if check else notes_on_new_actions(project, changes):
            say(note)
    show_findings(findings, output_format, changed=[*sources, *(change.path for change in changes)])
    sys.exit(exit_code(findings, strict=strict))


def _show_changes(changes: list[Change], sources: list[str], check: bool) -> None:
    for name in sources:
        say(f"updated {name}")
    for change in changes:
        if not change.is_in_action_copy:
            for line in change.diff() if check else [f"{'wrote' if change.new else 'removed'} {change.path}"]:
                say(line)
    if not check and (copied := [change for change in changes if change.is_in_action_copy]):
        is_kept = any(change.new is not None for change in copied)
        say(f"wrote {ACTION_COPY}/ (the action; commit it too)" if is_kept else f"removed files in {ACTION_COPY}/")
    if not changes and not sources:
        say("The rendered workflows are up to date.")
