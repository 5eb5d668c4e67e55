"""`ci-matrix render`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.findings import Finding, Level, Verdict, exit_code
from ci_matrix.plan.findings import routing_findings
from ci_matrix.plan.routing import make_plan
from ci_matrix.project.load import load_project, require_project
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.render.actionlint import undeclared_labels
from ci_matrix.render.changes import Change, apply_changes, find_changes, refuse_to_overwrite
from ci_matrix.render.files import render
from ci_matrix.render.pins import ACTION_COPY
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
    findings, changes = _rendered(project)
    sources = pulled_sources(project, changes or []) if pull_pins else {}
    if sources:
        findings, changes = _rendered(load_project(project.root, unsaved=sources))
    if changes is None:
        show_findings(findings, output_format, changed=[])
        say("Nothing was written.", err=True)
        sys.exit(1)
    if check:
        findings += _stale_findings(project, changes)
    else:
        if not force:
            refuse_to_overwrite(changes)
        apply_changes(project.root, changes, {name: saved_like(Path(name), text) for name, text in sources.items()})
    if output_format != "json":
        _show_changes(changes, list(sources), check)
    show_findings(findings, output_format, changed=[*sources, *(change.path for change in changes)])
    sys.exit(exit_code(findings, strict=strict))


def _rendered(project: Project) -> tuple[list[Finding], list[Change] | None]:
    """No changes where routing refuses."""
    plan = make_plan(project)
    rendered = render(plan)
    findings = [*routing_findings(plan), *rendered.findings]
    if plan.is_refused:
        return findings, None
    return [*findings, *undeclared_labels(plan)], find_changes(project, rendered.files)


def _stale_findings(project: Project, changes: list[Change]) -> list[Finding]:
    fix = "run `ci-matrix render`, and commit the result"
    if changes and _differ_only_in_pins(project, changes):
        fix = "only actions' versions differ: to keep those of this file, run `ci-matrix render --pull-pins`"
    findings = []
    for change in changes:
        if change.is_in_action_copy:
            message, path = "this copy of the action is not of this ci-matrix", f"{ACTION_COPY}/action.yml"
        elif change.new is None:
            message, path = "its source has gone", change.path
        else:
            message, path = ("it is missing" if change.old is None else "it is not what render writes", change.path)
        advice = fix if change.is_ours else "render did not write it; run `ci-matrix render --force` to replace it"
        findings.append(Finding("stale-output", Level.ERROR, Verdict.STALE, message, advice, file=path, line=1))
    return list(dict.fromkeys(findings))


def _differ_only_in_pins(project: Project, changes: list[Change]) -> bool:
    def without_pins(text: str) -> list[str]:
        return [line.partition("uses:")[0] for line in text.split("\n")]

    is_alike = all(c.old and c.new and without_pins(c.old) == without_pins(c.new.decode()) for c in changes)
    return is_alike and bool(pulled_sources(project, changes))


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
