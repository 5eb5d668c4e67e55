"""`ci-matrix watchdog`"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ci_matrix.agent.job import job_facts
from ci_matrix.agent.record import now
from ci_matrix.agent.workflow_commands import add_summary, set_outputs
from ci_matrix.cli.options import directory_option, format_option, repo_option
from ci_matrix.cli.output import error_findings, say, show_findings, show_table
from ci_matrix.core.errors import BadInputError, CannotTellError
from ci_matrix.core.findings import Level
from ci_matrix.core.formats import as_json
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.github.client import connect
from ci_matrix.project.load import load_project, load_settings
from ci_matrix.watchdog.sweep import Sweep
from ci_matrix.watchdog.wording import NOTHING_WATCHED, step_summary

_OUTPUT_LIMIT = 120_000  # characters: a later step gets it in a variable, which Linux limits to 128 KiB


@click.command("watchdog")
@repo_option
@click.option("--dry-run", is_flag=True, help="Judge and report, but write nothing to GitHub.")
@click.option("--cancel", is_flag=True, help="Cancel a scheduled run whose unfinished jobs are all surely hung.")
@directory_option
@format_option
def command(repo: str | None, dry_run: bool, cancel: bool, output_format: str) -> None:
    """Mark hung, mismatched, stuck and missing nightlies, in one sweep.

    It reads GITHUB_TOKEN, GITHUB_API_URL and GITHUB_REPOSITORY, and where they are set CI_MATRIX_RUNNER_TOKEN and
    CI_MATRIX_SLACK_WEBHOOK.
    """
    github = connect(repo)
    project, settings, unread = None, None, []
    try:
        settings = load_settings(Path()).watchdog
        project = load_project(Path(), workflows=False)
    except BadInputError as error:  # a slip in one runner file must not leave the nights unwatched
        unread = [replace(finding, level=Level.WARNING) for finding in error_findings(error)]
    own_path = job_facts(os.environ, None, None).workflow_file or ""
    summary = Sweep(github, project, settings, now(), own_path=own_path, cancel=cancel, dry_run=dry_run).run()
    failures, results = [*unread, *summary.failures], summary.results
    add_summary(step_summary(results, failures, summary.done))
    if output_format != "json":
        rows = [(each.verdict, f"{each.workflow} / {each.name}", each.cause.reason) for each in results]
        show_table(("Verdict", "Job", "Why"), rows)
        for line in summary.done if results or summary.done else [NOTHING_WATCHED]:
            say(line)
    findings = [*summary.problems, *failures]
    details: dict[str, Any] = {
        "verdict": summary.verdict,
        "jobs": list(map(_job_as_json, results)),
        "actions": summary.done,
        "issues": [event.to_json() for event in summary.issues],
    }
    set_outputs({"json": _fitting_an_output(json.loads(as_json(findings, **details)))})
    show_findings(findings, output_format, **details)
    sys.exit(0 if summary.is_complete else CannotTellError.exit_code)


def _job_as_json(result: JobResult) -> dict[str, Any]:
    return {
        "workflow": result.workflow,
        "run_id": result.run_id,
        "job_id": result.job_id,
        "name": result.name,
        "verdict": result.verdict,
        "reason": result.cause.reason,
        "url": result.url,
        "suspected": result.cause.suspected,
    }


def _fitting_an_output(report: dict[str, Any]) -> str:
    """Returns the report as JSON that fits. The longest list gives way first, from its least important end."""
    while len(text := json.dumps(report)) > _OUTPUT_LIMIT:
        longest = max(("findings", "jobs", "actions", "issues"), key=lambda key: len(json.dumps(report[key])))
        report |= {longest: report[longest][: len(report[longest]) // 2], "truncated": True}
    return text
