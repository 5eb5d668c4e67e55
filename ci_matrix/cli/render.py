"""`ci-matrix render` writes the workflows, or checks that they are up to date."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.findings import exit_code
from ci_matrix.fleet.audit import audit
from ci_matrix.project.load import load_project, require_project
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.render.actions import ACTION_COPY
from ci_matrix.render.changes import Change, apply_changes, compare_with_disk, notes_on_new_actions, stale_findings
from ci_matrix.render.output import hand_written_jobs
from ci_matrix.render.pull_pins import differ_only_in_pins, pulled_sources
from ci_matrix.workflows.runners import Fleet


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
    findings += audit(hand_written_jobs(project), Fleet.of(project), project.team_rules, {}).of_software
    if changes is None:
        show_findings(findings, output_format, changed=[])
        say("Nothing was written.", err=True)
        sys.exit(1)
    if check:
        findings += stale_findings(changes, only_pins=differ_only_in_pins(project, changes))
        lines = [line for change in changes if not change.is_in_action_copy for line in change.diff()]
    else:
        edits = {name: saved_like(Path(name), text) for name, text in sources.items()}
        apply_changes(project.root, changes, edits, force=force)
        lines = [*_what_was_written(changes, list(sources)), *notes_on_new_actions(project, changes)]
    if output_format != "json":
        for line in lines if changes or sources else ["The rendered workflows are up to date."]:
            say(line)
    show_findings(findings, output_format, changed=[*sources, *(change.path for change in changes)])
    sys.exit(exit_code(findings, strict=strict))


def _what_was_written(changes: list[Change], sources: list[str]) -> list[str]:
    """Returns a line for each file, and one for the whole of the action's copy."""
    lines = [f"updated {name}" for name in sources]
    lines += [f"{'wrote' if each.new else 'removed'} {each.path}" for each in changes if not each.is_in_action_copy]
    copied = [change for change in changes if change.is_in_action_copy]
    if any(change.new is not None for change in copied):
        lines.append(f"wrote {ACTION_COPY}/ (the action; commit it too)")
    elif copied:
        lines.append(f"removed files in {ACTION_COPY}/")
    return lines
