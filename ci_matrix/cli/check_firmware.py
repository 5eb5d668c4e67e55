"""The `check-firmware` command, which checks runners against all that could be sent to them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, repo_option, software_option, strict_option
from ci_matrix.cli.output import show_findings, with_progress
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.registries import inspect_requirements
from ci_matrix.fleet.runner_check import (
    Observation,
    check_runners,
    planned,
    requirements_by_runner,
    updated_runners,
)
from ci_matrix.fleet.runner_files import RUNNER_NAME, new_runner_text
from ci_matrix.fleet.upgrade import Upgrade
from ci_matrix.project.load import load_project
from ci_matrix.project.model import Project, Runner, unknown_alias
from ci_matrix.project.schema import choose_from
from ci_matrix.render.output import hand_written_jobs
from ci_matrix.render.stubs import name_for
from ci_matrix.vendors.model import Software
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.requirements import Requirement
from ci_matrix.workflows.runners import Selector


@click.command("check-firmware")
@click.argument("names", metavar="RUNNER...", nargs=-1)
@click.option("--all", "every_runner", is_flag=True, help="Check every runner that has a file.")
@click.option("--image", "images", metavar="REF", multiple=True, help="Check this image or alias instead.")
@software_option
@click.option("--probe", is_flag=True, help="Ask the machine: over its `ssh`, or else this one.")
@click.option("--from", "output", metavar="FILE", help="Read the vendor tool's saved output; - is stdin.")
@click.option("--github", is_flag=True, help="Read the runner's last preflight from GitHub.")
@click.option("--update", is_flag=True, help="Record the live versions in the runner file, or in a new one.")
@click.option("--driver", metavar="V", help="Say what this driver would unblock and break. Writes nothing.")
@click.option("--firmware", metavar="V", help="The same for firmware.")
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
    driver: str | None,
    firmware: str | None,
    inspect: bool,
    repo: str | None,
    output_format: str,
    strict: bool,
) -> None:
    """Check runners against every image and wheel that a job could send them."""
    sources = probe + bool(output) + github
    if bool(names) == every_runner:
        raise click.UsageError("name the runners to check, or give --all")
    if sources > 1 or (update and not sources):
        raise click.UsageError("give one of --probe, --from and --github, to say where live versions come from")
    upgrade = None if driver is None and firmware is None else Upgrade(driver, firmware)
    if upgrade and update:
        raise click.UsageError("--driver and --firmware only plan an upgrade; leave out --update")
    load = partial(load_project, Path(), workflows=not (images or software), adds_runners=update)
    project, new = load(), None
    asked = _asked(project, images, software)
    notes: list[Finding] = []
    if update and not github and len(names) == 1 and _is_new(project, names[0]):
        new, created = _create_file(project, names[0], output)
        project, notes = load(), [created]
    runners = _named(project, names) if names else _all(project)
    if output and len(runners) > 1:
        raise click.UsageError("--from describes one machine; name one runner")
    requirements = (
        dict.fromkeys(runners, asked) if asked else requirements_by_runner(project, hand_written_jobs(project))
    )
    if inspect:
        requirements, inspected = inspect_requirements({each: requirements[each] for each in runners}, with_progress)
        notes += inspected
    observations = [new(runners[0])] if new else _observations(runners, probe, output, github, repo)
    if update:
        observations, contents, recorded = updated_runners(observations)
        write_all(contents)
        requirements = {one.runner: requirements[runner] for one, runner in zip(observations, runners, strict=True)}
        notes += recorded
    if upgrade:
        observations, left_out = planned(observations, upgrade)
        notes += left_out
    checked = check_runners(observations, requirements, project.team_rules)
    findings = [*checked.findings, *notes]
    listed = [
        {"name": one.runner.name, "verdict": checked.verdicts[one.runner], "source": one.source, **vars(one.host)}
        for one in observations
    ]
    show_findings(findings, output_format, runners=listed)
    sys.exit(checked.exit_code(notes, strict=strict))


def _all(project: Project) -> list[Runner]:
    if not project.runners:
        raise CannotTellError(
            Problem(
                f"there is no runner in {project.settings.runners_dir}/",
                "run `ci-matrix sync` or `ci-matrix init`, or give -C DIR",
            )
        )
    return list(project.runners)


def _is_new(project: Project, name: str) -> bool:
    """Says whether a runner of this name has no file, and could have one."""
    has_file = any(runner.answers_to(name) for runner in project.all_runners)
    return not has_file and bool(RUNNER_NAME.fullmatch(name))


def _create_file(project: Project, name: str, output: str | None) -> tuple[Callable[[Runner], Observation], Finding]:
    """Writes a new runner's file. Returns what was observed, for the runner once it is loaded, and a finding.

    No tool knows a runner's labels. It gets those of a job that asks for it by this name, or else the name itself.
    """
    from ci_matrix.diagnosis import observations

    source, reading = observations.of_new_runner(output)
    asked = (variant.selector for job in hand_written_jobs(project) for variant in job.variants)
    named = (each for each in asked if each and name.lower() in (name_for(each), *map(str.lower, each.labels)))
    selector, file = next(named, Selector(("self-hosted", name))), project.runner_file(name)
    write_all({Path(file): new_runner_text(reading.host, selector).encode()})
    message, fix = f"wrote {file}, for a runner with {selector}", "add the other labels that it has on GitHub"
    observe = partial(Observation, source=source, live=reading.host, problems=reading.problems, is_pasted=bool(output))
    return observe, Finding.of("update", Verdict.OK, message, fix).on_runner(name, file=file, line=1)


def _named(project: Project, names: Sequence[str]) -> list[Runner]:
    found = {name: project.runner_named(name) for name in names}
    known = [runner.name for runner in project.runners]
    problems = [
        Problem(
            f"there is no runner {name!r}{' with an accelerator' if project.cpu_runners else ''}",
            choose_from(name, known)
            if known
            else f"give --update with --probe or --from, to write {project.runner_file(name)}",
        )
        for name, runner in found.items()
        if not runner
    ]
    if problems:
        raise BadInputError(*problems)
    return list(dict.fromkeys(filter(None, found.values())))


def _asked(project: Project, names: Sequence[str], software: Software | None) -> tuple[Requirement, ...]:
    """Returns what `--image` and `--software` ask to have checked."""
    for name in names:
        if problem := unknown_alias(name, project.images.by_alias):
            raise BadInputError(problem)
    images = [project.images.resolve(name) for name in names]
    if not images:
        return (Requirement(software),) if software else ()
    return tuple(
        Requirement(
            software or image.software, image=image.reference, place=Place.at(image.node) if image.node else None
        )
        for image in images
    )


def _observations(
    runners: list[Runner], probe: bool, output: str | None, github: bool, repo: str | None
) -> list[Observation]:
    if not (probe or output or github):
        return [Observation(runner) for runner in runners]
    from ci_matrix.diagnosis import observations

    if output:
        return [observations.from_output(runners[0], output)]
    if probe:
        return observations.probed(runners, with_progress)
    return observations.from_github(runners, repo, with_progress)
