"""`ci-matrix init` starts a project from the workflows that a repository has, and says what to do next."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.project.load import SETTINGS_FILE, load_project
from ci_matrix.project.model import Project
from ci_matrix.project.workflow_syntax import triggers_of
from ci_matrix.render.output import is_rendered
from ci_matrix.render.prerequisites import RUNNER_NOTE, access_note
from ci_matrix.render.stubs import installed_action, runner_stubs, settings_stub
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.workflows.analyser import LocalAnalyser
from ci_matrix.workflows.repository import GITHUB_WORKFLOWS, read_workflows

_FILES_NAMED = 3


@click.command("init")
@click.argument("paths", metavar="[WORKFLOW...]", nargs=-1, type=click.Path(path_type=Path))
@directory_option
def command(paths: tuple[Path, ...]) -> None:
    """Start a project from these workflows, or from all that are here. It overwrites nothing."""
    project = load_project(Path(), workflows=False, adds_runners=True)
    problems: list[Problem] = []
    analyser = LocalAnalyser(project)
    default_paths = [GITHUB_WORKFLOWS] if GITHUB_WORKFLOWS.is_dir() else []
    jobs = analyser.all_jobs(read_workflows(paths or default_paths, problems))
    if paths and problems:
        raise BadInputError(*problems)
    action = None if project.settings.action else installed_action()
    files = {} if Path(project.settings_node.source.name).exists() else {SETTINGS_FILE: settings_stub(action)}
    stubs, unclear = runner_stubs(jobs, project)
    files |= {project.runner_file(name): text for name, text in stubs.items()}
    notes = [f"skipped {problem}" for problem in problems]
    notes += [
        f"The vendor of {each} cannot be told; describe its runner in {project.runner_file('NAME')}."
        for each in unclear
    ]
    notes += _notes_on_settings(action, is_written=SETTINGS_FILE in files)
    if not paths and len(stubs) > 1:
        notes.append(
            "Each runner file is optional. For a smaller start, `ci-matrix init WORKFLOW` writes only its own."
        )
    write_all({Path(name): text.encode() for name, text in files.items()})
    for line in [*(f"wrote {name}" for name in files), *notes] or ["There was nothing to add."]:
        say(line)
    with_stubs = load_project(Path(), workflows=False, adds_runners=True)
    hosts = {runner.name: runner.host for runner in with_stubs.runners}
    names = [*(runner.name for runner in project.runners), *stubs]
    unknown = [name for name in names if name in hosts and _awaits_probe(hosts[name])]
    sources = (job.workflow.source for job in jobs if "schedule" in triggers_of(job.workflow))
    workflows = dict.fromkeys(source.name for source in sources if not is_rendered(source.name, source.text))
    _say_what_is_next(project, unknown, bool(names), list(workflows))


def _awaits_probe(host: Host) -> bool:
    """Says whether a host's versions are unknown and can be probed. A kind with no rules has no probe either."""
    return not host.has_versions and bool(VENDORS[host.kind].rules.compatibility)


def _notes_on_settings(action: str | None, *, is_written: bool) -> list[str]:
    if not action:
        return [RUNNER_NOTE] if is_written else []
    if not is_written:
        return [f"To keep no copy of ci-matrix in this repository, add `action: {action}` to {SETTINGS_FILE}."]
    return [
        f"{SETTINGS_FILE} says `action: {action}`, which is where this ci-matrix was installed from.",
        access_note(action),
        RUNNER_NOTE,
    ]


def _say_what_is_next(project: Project, unknown: list[str], has_runners: bool, workflows: list[str]) -> None:
    say("Next:")
    if not has_runners:
        file = project.runner_file("NAME")
        say(f"  Describe a runner in {file}, with `kind: cuda` and `labels: [self-hosted, h100]`, say.")
    if unknown or not has_runners:
        name = shlex.quote(unknown[0]) if unknown else "NAME"
        say("  ci-matrix sync    # reads the runners' versions from recent runs on GitHub; or, for one runner:")
        say(f"  ci-matrix check-firmware {name} --probe --update    # on the runner, or with `ssh:` in its file")
        say(f"  ci-matrix check-firmware {name} --from FILE --update    # or from its tool's output, or a job's log")
    say("  ci-matrix audit")
    if workflows:
        files = shlex.join(workflows[:_FILES_NAMED])
        say(f"  ci-matrix import {files}    # if you want preflight and the guard rendered in")
