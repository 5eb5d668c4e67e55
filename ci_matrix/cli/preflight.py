"""Defines `ci-matrix preflight`, which makes the action's check from a terminal."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from ci_matrix.agent.preflight import Request, TrackedHost, check, declared_software
from ci_matrix.agent.probe import runner_name
from ci_matrix.agent.workflow_commands import host_line
from ci_matrix.cli.options import directory_option, format_option, software_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.findings import exit_code
from ci_matrix.core.serialization import serialize
from ci_matrix.project.load import load_project
from ci_matrix.vendors.model import Needs, Software


@click.command("preflight")
@click.option("--image", metavar="REF", help="An image, or its alias in ci-matrix.yaml.")
@software_option
@click.option("--devices", metavar="N", type=click.IntRange(min=1), help="How many devices the job needs.")
@click.option("--model", help="The device model that the job needs, such as H100.")
@directory_option
@format_option
@strict_option
def command(
    image: str | None,
    software: Software | None,
    devices: int | None,
    model: str | None,
    output_format: str,
    strict: bool,
) -> None:
    """Check the machine that this runs on.

    With no image or software, the software that is installed here is checked. In a project, the runner
    file named by RUNNER_NAME, or else by the host's name, is compared with the machine.
    """
    project = load_project(Path(), workflows=False)
    resolved = project.images.resolve(image) if image else None
    request = Request(
        runner=runner_name(os.environ),
        needs=Needs(declared_software(software, resolved.software if resolved else None), devices, model),
        image=(resolved.reference or image) if resolved else None,
        team_rules=project.team_rules,
        fleet=tuple(
            TrackedHost(runner.host, (runner.name,), (runner.match,) if runner.match else (), runner.maintenance)
            for runner in project.runners
        ),
        steps_follow=False,
    )
    outcome = check(request)
    show_findings(outcome.findings, output_format, host=serialize(outcome.host))
    if outcome.healthy_host and output_format != "json" and os.environ.get("GITHUB_ACTIONS"):
        say(host_line(outcome.healthy_host, outcome.software))
    sys.exit(exit_code(outcome.findings, strict=strict))
