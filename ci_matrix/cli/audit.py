"""The `audit` command, which checks hand-written workflows."""

from __future__ import annotations

import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import error_findings, say, show_findings, with_progress
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Finding, Level, exit_code
from ci_matrix.core.words import count, name_some
from ci_matrix.fleet.audit import SAID_ONCE, Audit, audit
from ci_matrix.fleet.registries import inspect_images
from ci_matrix.project.load import load_project
from ci_matrix.workflows.analyser import LocalAnalyser
from ci_matrix.workflows.repository import GITHUB_WORKFLOWS, read_workflows

_SHOWN_OF_A_GROUP = 3


@click.command("audit")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--inspect", is_flag=True, help="Ask each image's registry what is in it.")
@directory_option
@format_option
@strict_option
def command(paths: tuple[Path, ...], inspect: bool, output_format: str, strict: bool) -> None:
    """Check hand-written workflows. It needs no configuration.

    A comment on a finding's line silences it: `# ci-matrix: ignore[RULE]`.
    """
    project = load_project(Path(), workflows=False)
    problems: list[Problem] = []
    workflows = list(read_workflows(paths or filter(Path.is_dir, [GITHUB_WORKFLOWS]), problems))
    if problems and not workflows:
        raise BadInputError(*problems)
    if not workflows:
        cause = f"no workflow was found in {', '.join(map(str, paths or [GITHUB_WORKFLOWS]))}"
        raise CannotTellError(Problem(cause, "give a repository, or its workflows' files"))
    analyser = LocalAnalyser(project)
    jobs = analyser.all_jobs(with_progress(workflows, len(workflows), "Auditing"))
    images = (each.image for job in jobs for variant in job.variants for each in variant.requirements)
    result = audit(jobs, analyser.fleet, project.team_rules, inspect_images(images, with_progress) if inspect else {})
    for problem in problems:
        say(str(problem), err=True)
    if output_format == "text":
        for group in result.groups:
            _show_group(group)
    else:
        findings = [*error_findings(BadInputError(*problems)), *result.findings]
        listed = [job.to_json() for job in result.jobs]
        show_findings(findings, output_format, accelerator_jobs=listed, **result.totals)
    if output_format != "json":
        say(_closing_line(result, len(workflows), is_synced=project.observed is not None))
    sys.exit(BadInputError.exit_code if problems else exit_code(result.findings, strict=strict))


def _show_group(group: list[Finding]) -> None:
    """Shows like findings, with the reason and the fix once, at the end. Most of many warnings are only pointed to."""
    if group[0].rule in SAID_ONCE:
        show_findings(group[:1], "text")
        if others := [f"{Path(each.file or '').name}:{each.line}" for each in group[1:]]:
            say(f"  also in {count(len(others), 'other job')}: {name_some(others)}")
        return
    shown = group if group[0].level is Level.ERROR or len(group) <= _SHOWN_OF_A_GROUP + 1 else group[:_SHOWN_OF_A_GROUP]
    show_findings([*(replace(each, evidence=None, fix="") for each in shown[:-1]), shown[-1]], "text")
    for file, rest in groupby(group[len(shown) :], lambda finding: finding.file):
        say(f"  also: {file}:{', '.join(dict.fromkeys(str(finding.line) for finding in rest))}")


def _closing_line(result: Audit, workflows: int, *, is_synced: bool) -> str:
    found = f"{count(len(result.jobs), 'accelerator job')} in {count(workflows, 'workflow')}"
    line = f"{found}: {count(len(result.findings), 'finding')}"
    if not result.jobs:
        return f"{line}, as nothing was checked. If a job does use an accelerator, run `ci-matrix sync`."
    covered = "{compared:,} compared with a runner, {guarded:,} guarded".format(**result.totals)
    return f"{line}; {covered}. {result.next_step(is_synced=is_synced) or ''}".rstrip()
