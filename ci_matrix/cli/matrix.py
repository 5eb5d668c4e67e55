"""The `matrix` command, which shows which job can run on which runner."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings, show_table
from ci_matrix.core.findings import exit_code
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan, Route, make_plan, routing_findings
from ci_matrix.project.load import require_project
from ci_matrix.workflows.expressions import is_known
from ci_matrix.workflows.runners import name_some

_MOST_NAMES = 20  # in JSON, for each cell; a job's outputs are limited to 1 MB


@click.command("matrix")
@directory_option
@format_option
@strict_option
def command(output_format: str, strict: bool) -> None:
    """Show which job can run on which runner.

    The JSON has `include`, with an entry for each cell that can run, ready for fromJSON.
    """
    plan = make_plan(require_project(Path()))
    findings = routing_findings(plan)
    if output_format != "json":
        _show_cells(plan)
    include = [_entry(cell, route) for cell, route in plan.routes.items() if not route.is_refused]
    show_findings(findings, output_format, include=include)
    sys.exit(exit_code(findings, strict=strict))


def _show_cells(plan: Plan) -> None:
    if not plan.routes:
        say("No job in workflows/ has an `accelerator:` block.")
        return
    runners = {route: _runners(route) for route in set(plan.routes.values())}
    rows = [
        (f"{Path(cell.workflow.file).stem}: {cell.title}", _software(cell) or "unknown", runners[route])
        for cell, route in plan.routes.items()
    ]
    show_table(("Cell", "Software", "Runners"), rows)


def _software(cell: Cell) -> str:
    found = (each.software for own in cell.requirements.values() for each in own)
    return ", ".join(dict.fromkeys(map(str, filter(None, found))))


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
        "software": str(cell.needs.software or _software(cell)) or None,
        "devices": cell.needs.devices,
        "runs-on": route.runs_on and route.runs_on.to_value(),
        "runners": [runner.name for runner in route.reached[:_MOST_NAMES]],
        "verdict": route.verdict,
    }
    return {key: value for key, value in entry.items() if value is not None}
