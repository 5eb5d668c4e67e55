"""`ci-matrix check-firmware`"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, repo_option, software_option, strict_option
from ci_matrix.cli.output import show_findings
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Level, Verdict, exit_code
from ci_matrix.plan.runner_check import Sighting, Want, check_runners, wants_by_runner
from ci_matrix.project.fields import choose_from
from ci_matrix.project.load import RUNNERS, load_project
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.runner_update import facts_to_record, updated_text
from ci_matrix.project.workflow import unknown_alias
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.vendors.model import Needs, Software


@click.command("check-firmware")
@click.argument("names", metavar="RUNNER...", nargs=-1)
@click.option("--all", "every_runner", is_flag=True, help="Check every runner in runners/.")
@click.option("--image", "images", metavar="REF", multiple=True, help="Check this image or alias instead.")
@software_option
@click.option("--probe", is_flag=True, help="Ask the machine: over its `ssh`, or else this one.")
@click.option("--from", "output", metavar="FILE", help="Read the vendor tool's saved output; - is stdin.")
@click.option("--github", is_flag=True, help="Read the runner's last preflight from GitHub.")
@click.option("--update", is_flag=True, help="Record the live versions in the runner file.")
@click.option("--inspect", is_flag=True, help="Ask each image's registry what is in it.")
@repo_option
@directory_option
@format_option
@strict_option
def command(
    names: tuple[str, ...],
    every_runner: bool,
    images: tuple[str, ...],
    software: Software | None,
    probe: bool,
    output: str | None,
    github: bool,
    update: bool,
    inspect: bool,
    repo: str | None,
    output_format: str,
    strict: bool,
) -> None:
    """Check runners against every image whose target matches them."""
    sources = probe + bool(output) + github
    if bool(names) == every_runner:
        raise click.UsageError("name the runners to check, or give --all")
    if sources > 1 or (update and not sources):
        raise click.UsageError("give one of --probe, --from and --github, to say where live versions come from")
    project = load_project(Path(), workflows=not (images or software))
    runners = _named(project, names) if names else _all(project)
    if output and len(runners) > 1:
        raise click.UsageError("--from describes one machine; name one runner")
    asked = _asked(project, images, software)
    wants = dict.fromkeys(runners, asked) if asked else wants_by_runner(project)
    notes: list[Finding] = []
    if inspect:
        from ci_matrix.cli.inspection import inspected_wants

        wants, notes = inspected_wants({runner: wants[runner] for runner in runners})
    sightings = _sightings(runners, probe, output, github, repo)
    if update:
        sightings, recorded = _record(sightings)
        wants |= {one.runner: wants[runner] for one, runner in zip(sightings, runners, strict=True)}
        notes += recorded
    checked = check_runners(sightings, wants, project.team_rules)
    findings = [*checked.findings, *notes]
    listed = [
        {"name": one.runner.name, "verdict": checked.verdicts[one.runner], "source": one.source, **vars(one.host)}
        for one in sightings
    ]
    show_findings(findings, output_format, runners=listed)
    sys.exit(
        exit_code(findings) or (exit_code(findings, strict=strict) if checked.could_tell else CannotTellError.exit_code)
    )


def _all(project: Project) -> list[Runner]:
    if not project.runners:
        raise CannotTellError(Problem(f"there is no runner in {RUNNERS}/", "run `ci-matrix init`, or give -C DIR"))
    return list(project.runners)


def _named(project: Project, names: Sequence[str]) -> list[Runner]:
    found = {name: project.runner_named(name) for name in names}
    known = [runner.name for runner in project.runners]
    problems = [
        Problem(
            f"there is no runner {name!r}",
            choose_from(name, known) if known else f"describe it in {RUNNERS}/{name}.yaml",
        )
        for name, runner in found.items()
        if not runner
    ]
    if problems:
        raise BadInputError(*problems)
    return list(dict.fromkeys(filter(None, found.values())))


def _asked(project: Project, names: Sequence[str], software: Software | None) -> tuple[Want, ...]:
    for name in names:
        if problem := unknown_alias(name, project.images.by_alias):
            raise BadInputError(problem)
    images = [project.images.resolve(name) for name in names]
    if images:
        return tuple(Want(Needs(software or image.software), image.reference, image.node) for image in images)
    return (Want(Needs(software), None),) if software else ()


def _sightings(
    runners: list[Runner], probe: bool, output: str | None, github: bool, repo: str | None
) -> list[Sighting]:
    if not (probe or output or github):
        return [Sighting(runner) for runner in runners]
    from ci_matrix.cli import sightings

    if output:
        return [sightings.from_output(runners[0], output)]
    return sightings.probed(runners) if probe else sightings.from_github(runners, repo)


def _record(sightings: list[Sighting]) -> tuple[list[Sighting], list[Finding]]:
    """Writes the runner files, and gives the sightings as they stand afterwards."""
    contents, after, findings = {}, [], []

    def say(runner: Runner, verdict: Verdict, message: str, fix: str = "") -> None:
        level = Level.NOTE if verdict is Verdict.OK else Level.WARNING
        findings.append(
            Finding(
                "update", level, verdict, f"{runner.name}: {message}", fix, file=runner.file, line=1, runner=runner.name
            )
        )

    for one in sightings:
        runner, live = one.runner, one.live
        if live and (one.is_faulty or live.kind != runner.host.kind):
            say(runner, Verdict.WARN, "nothing was recorded, since the machine is faulty or of another kind")
        elif live and (facts := facts_to_record(runner.host, live)):
            contents[Path(runner.file)] = saved_like(Path(runner.file), updated_text(runner, facts))
            say(runner, Verdict.OK, "recorded " + ", ".join(f"{name} {fact}" for name, fact in facts.items()))
            if "driver" in facts and runner.host.firmware and not live.firmware:
                message = f"its firmware is still recorded as {runner.host.firmware}, as {one.source} does not give it"
                say(runner, Verdict.WARN, message, "if that has changed too, use --probe, or edit the file")
            changes = {name: getattr(live, name) for name in facts}
            runner = replace(runner, host=replace(runner.host, **changes))
        after.append(replace(one, runner=runner))
    write_all(contents)
    return after, findings
