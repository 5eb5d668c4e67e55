"""The `matrix` command, which shows which job can run on which runner."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings, show_table
from ci_matrix.core.findings import exit_code
from ci_matrix.core.words import name_some
from ci_matrix.fleet.audit import audit
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.overview import RoutedJob, cell_jobs, list_software, other_jobs
from ci_matrix.fleet.routing import Route, make_plan, routing_findings
from ci_matrix.project.load import require_project
from ci_matrix.render.output import hand_written_jobs
from ci_matrix.workflows.expressions import is_known

_MOST_NAMES = 20  # in JSON, for each cell; a job's outputs are limited to 1 MB


@click.command("matrix")
@directory_option
@format_option
@strict_option
def command(output_format: str, strict: bool) -> None:
    """Show which job can run on which runner.

    The JSON has `include`, with an entry for each cell of workflows/ that can run, ready for fromJSON.
    """
    project = require_project(Path())
    plan, jobs = make_plan(project), hand_written_jobs(project)
    findings = [*routing_findings(plan), *audit(jobs, plan.fleet, project.team_rules, {}).of_software]
    others = other_jobs(project, jobs)
    if output_format != "json":
        _show_jobs([*cell_jobs(plan), *others])
    include = [_entry(cell, route) for cell, route in plan.routes.items() if not route.is_refused]
    show_findings(findings, output_format, include=include, hand_written=list(map(_other_entry, others)))
    sys.exit(exit_code(findings, strict=strict))


def _show_jobs(jobs: Sequence[RoutedJob]) -> None:
    if not jobs:
        say("No job in workflows/ has an `accelerator:` block, and no other workflow was seen to use an accelerator.")
        return
    runners = {route: _runners(route) for route in {job.route for job in jobs}}
    rows = [(job.title, job.software or "unknown", runners[job.route]) for job in jobs]
    show_table(("Cell", "Software", "Runners"), list(dict.fromkeys(rows)))


def _runners(route: Route) -> str:
    """Returns a route's runners, with a line for each verdict."""
    groups = route.runners_by_verdict()
    return "\n".join(f"{verdict}: {name_some(group)}" for verdict, group in groups.items()) or "unknown"


def _entry(cell: Cell, route: Route) -> dict[str, Any]:
    entry = {
        "workflow": cell.workflow.file,
        "job": cell.job_id,
        "target": cell.name,
        "matrix": {name: value for name, value in cell.row.items() if is_known(value)},
        "image": cell.image and cell.image.reference,
        "software": str(
            cell.needs.software or list_software(each for own in cell.requirements.values() for each in own)
        )
        or None,
        "devices": cell.needs.devices,
        "runs-on": route.runs_on and route.runs_on.to_value(),
        "runners": [runner.name for runner in route.reached[:_MOST_NAMES]],
        "verdict": route.verdict,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _other_entry(job: RoutedJob) -> dict[str, Any]:
    entry = {
        "workflow": job.workflow,
        "job": job.name,
        "software": job.software or None,
        "runs-on": job.selector and job.selector.to_value(),
        "runners": [runner.name for runner in job.route.reached[:_MOST_NAMES]],
        "verdict": job.route.verdict,
    }
    return {key: value for key, value in entry.items() if value is not None}
