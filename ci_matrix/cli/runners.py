"""The `runners` command, which shows the fleet as a table."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ci_matrix.cli.options import directory_option, format_option
from ci_matrix.cli.output import show_findings, show_table
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.serialization import serialize
from ci_matrix.fleet.overview import RunnerUse, cell_jobs, other_jobs, runner_uses
from ci_matrix.fleet.routing import make_plan
from ci_matrix.project.load import load_project
from ci_matrix.project.model import Runner
from ci_matrix.project.schema import CPU
from ci_matrix.render.output import hand_written_jobs

_MOST_LINES = 5  # in one cell of the table


@click.command("runners")
@directory_option
@format_option
def command(output_format: str) -> None:
    """Show the fleet: each runner's devices and versions, the jobs that it takes, and what it cannot run."""
    project = load_project(Path())
    runners = project.all_runners
    if not runners:
        cause = f"there is no runner in {project.settings.runners_dir}/"
        raise CannotTellError(Problem(cause, "run `ci-matrix sync`, or give -C DIR"))
    uses = runner_uses(runners, [*cell_jobs(make_plan(project)), *other_jobs(project, hand_written_jobs(project))])
    if output_format == "json":
        show_findings([], output_format, runners=[_entry(runner, use) for runner, use in uses.items()])
    else:
        rows = [_row(runner, use) for runner, use in uses.items()]
        show_table(("Runner", "Devices", "Versions", "Takes", "Cannot run"), rows)


def _row(runner: Runner, use: RunnerUse) -> tuple[str, ...]:
    host = runner.host
    name = [runner.name, runner.match and f"  {runner.match}", runner.maintenance and "  in maintenance"]
    devices = f"{host.devices} x {host.model or host.kind}" if host.devices else host.model or host.kind
    versions = [f"{what} {version}" for what in ("driver", "firmware") if (version := getattr(host, what))]
    unknown = "-" if host.kind == CPU else "unknown"
    return (
        "\n".join(filter(None, name)),
        devices,
        "\n".join(versions) or unknown,
        _cell(use.takes),
        _cell(use.cannot_run),
    )


def _cell(lines: list[str]) -> str:
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1:,} more"]
    return "\n".join(lines) or "-"


def _entry(runner: Runner, use: RunnerUse) -> dict[str, Any]:
    described = {
        "labels": runner.labels,
        "group": runner.group,
        "match": runner.match,
        "maintenance": runner.maintenance,
    }
    known = {key: value for key, value in described.items() if value is not None}
    return {"name": runner.name, "file": runner.file, **serialize(runner.host), **known, **vars(use)}
