"""`ci-matrix watchdog`"""

from __future__ import annotations

import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

import click

from ci_matrix.agent.announce import add_summary
from ci_matrix.agent.facts import job_facts
from ci_matrix.agent.record import now
from ci_matrix.cli.options import directory_option, format_option, repo_option
from ci_matrix.cli.output import error_findings, say, show_findings, show_table
from ci_matrix.core.errors import BadInputError, CannotTellError
from ci_matrix.core.findings import Level
from ci_matrix.github.client import connect
from ci_matrix.project.load import load_project
from ci_matrix.watchdog.outcome import watch
from ci_matrix.watchdog.wording import summary


@click.command("watchdog")
@repo_option
@click.option("--dry-run", is_flag=True, help="Judge and report, but write nothing to GitHub.")
@click.option("--cancel", is_flag=True, help="Cancel a run whose unfinished jobs are all hung.")
@directory_option
@format_option
def command(repo: str | None, dry_run: bool, cancel: bool, output_format: str) -> None:
    """Mark hung, mismatched, stuck and missing nightlies, in one sweep.

    It reads GITHUB_TOKEN, GITHUB_API_URL and GITHUB_REPOSITORY.
    """
    github = connect(repo)
    project, unread = None, []
    try:
        project = load_project(Path(), workflows=False)
    except BadInputError as error:  # a slip in one runner file must not leave the nights unwatched
        unread = [replace(finding, level=Level.WARNING) for finding in error_findings(error)]
    outcome = watch(
        github,
        project,
        now(),
        own_path=job_facts(os.environ, None, None).workflow_file or "",
        cancel=cancel or bool(project and project.settings.watchdog.cancel),
        dry_run=dry_run,
    )
    gaps, entries = [*unread, *outcome.gaps], outcome.entries
    add_summary(summary([(e.verdict, e.workflow, e.name, e.url, e.reason) for e in entries], gaps, outcome.done))
    if output_format != "json":
        show_table(("Verdict", "Job", "Why"), [(e.verdict, f"{e.workflow} / {e.name}", e.reason) for e in entries])
        for deed in outcome.done if entries or outcome.done else ["No scheduled run was found."]:
            say(deed)
    jobs = list(map(asdict, entries))
    show_findings([*outcome.problems, *gaps], output_format, verdict=outcome.verdict, jobs=jobs, actions=outcome.done)
    sys.exit(0 if outcome.is_complete else CannotTellError.exit_code)
