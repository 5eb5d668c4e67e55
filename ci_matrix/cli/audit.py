"""`ci-matrix audit`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ci_matrix.adopt.audit import audit
from ci_matrix.adopt.workflow_files import GITHUB_WORKFLOWS, Surveyor, read_workflows
from ci_matrix.cli.inspection import inspect_all
from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import count, error_findings, say, show_findings, with_progress
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import exit_code
from ci_matrix.project.load import load_project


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
    if not workflows:
        cause = f"no workflow was found in {', '.join(map(str, paths or [GITHUB_WORKFLOWS]))}"
        raise (
            BadInputError(*problems)
            if problems
            else CannotTellError(Problem(cause, "give a repository, or its workflows' files"))
        )
    surveyor = Surveyor(project)
    jobs = surveyor.all_jobs(with_progress(workflows, len(workflows), "Auditing"))
    images = (use.reference for job in jobs for site in job.sites for use in site.images)
    findings = audit(jobs, surveyor.fleet, project.team_rules, inspect_all(images) if inspect else {})
    listed = {(job.workflow.source.name, job.id): job.key.line for job in jobs}
    for problem in problems:
        say(str(problem), err=True)
    unread = error_findings(BadInputError(*problems)) if output_format != "text" else []
    found = [{"file": file, "line": line, "id": name} for (file, name), line in listed.items()]
    show_findings([*unread, *findings], output_format, accelerator_jobs=found)
    if output_format != "json":
        say(
            f"{count(len(listed), 'accelerator job')} in {count(len(workflows), 'workflow')}: "
            f"{count(len(findings), 'finding')}."
        )
        if listed and not project.runners:
            say("To compare their images with your machines too, run `ci-matrix init`.")
    sys.exit(BadInputError.exit_code if problems else exit_code(findings, strict=strict))
