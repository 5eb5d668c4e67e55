"""Renders a project in memory, and judges the files on disk against the result."""

from __future__ import annotations

from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.fleet.findings import routing_findings
from ci_matrix.fleet.routing import make_plan
from ci_matrix.project.model import Project
from ci_matrix.render.actionlint import undeclared_labels
from ci_matrix.render.changes import Change, find_changes
from ci_matrix.render.files import render
from ci_matrix.render.pins import ACTION_COPY
from ci_matrix.render.pitfalls import export_ignored
from ci_matrix.render.pull_pins import pulled_sources


def compare_with_disk(project: Project) -> tuple[list[Finding], list[Change] | None]:
    """The changes are None where routing refuses a job, since nothing may then be written."""
    plan = make_plan(project)
    rendered = render(plan)
    findings = [*routing_findings(plan), *rendered.findings]
    if plan.is_refused:
        return findings, None
    findings += export_ignored(project) if rendered.files else ()
    return [*findings, *undeclared_labels(plan)], find_changes(project, rendered.files)


def stale_findings(project: Project, changes: list[Change]) -> list[Finding]:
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

    is_alike = all(
        c.old and c.new and without_pins(c.old) == without_pins(c.new.decode(errors="replace")) for c in changes
    )
    return is_alike and bool(pulled_sources(project, changes))
