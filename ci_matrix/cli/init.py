"""`ci-matrix init`"""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ci_matrix.adopt.stubs import SETTINGS_STUB, runner_stub, stub_path, untracked_selectors
from ci_matrix.adopt.workflow_files import GITHUB_WORKFLOWS, Surveyor, read_workflows
from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.core.errors import Problem
from ci_matrix.core.files import write_all
from ci_matrix.project.load import SETTINGS_FILE, load_project
from ci_matrix.render.files import is_rendered

_FILES_NAMED = 3


@click.command("init")
@directory_option
def command() -> None:
    """Start a project from the workflows that are here. It overwrites nothing."""
    project = load_project(Path(), workflows=False)
    problems: list[Problem] = []
    surveyor = Surveyor(project)
    jobs = surveyor.all_jobs(read_workflows(filter(Path.is_dir, [GITHUB_WORKFLOWS]), problems))
    notes = [f"skipped {problem}" for problem in problems]
    files = {} if Path(project.settings_node.source.name).exists() else {SETTINGS_FILE: SETTINGS_STUB}
    unknown = [runner.name for runner in project.runners if not (runner.host.driver or runner.host.firmware)]
    taken = {runner.name.lower() for runner in project.runners}
    for selector, kind in untracked_selectors(jobs, surveyor.fleet).items():
        if not kind:
            notes.append(f"The vendor of {selector} cannot be told; describe its runner in {stub_path('NAME')}.")
            continue
        name, text = runner_stub(selector, kind, taken)
        taken.add(name)
        unknown.append(name)
        files[stub_path(name)] = text
    write_all({Path(name): text.encode() for name, text in files.items()})
    for line in [*(f"wrote {name}" for name in files), *notes] or ["There was nothing to add."]:
        say(line)
    sources = (job.workflow.source for job in jobs)
    _say_what_is_next(
        unknown, bool(taken), list(dict.fromkeys(s.name for s in sources if not is_rendered(s.name, s.text)))
    )


def _say_what_is_next(unknown: list[str], has_runners: bool, workflows: list[str]) -> None:
    say("Next:")
    if not has_runners:
        say(f"  Describe a runner in {stub_path('NAME')}, with `kind: cuda` and `labels: [self-hosted, h100]`, say.")
    if unknown or not has_runners:
        name = shlex.quote(unknown[0]) if unknown else "NAME"
        say(f"  ci-matrix check-firmware {name} --probe --update    # on the runner, or with `ssh:` in its file")
        say(f"  ci-matrix check-firmware {name} --from FILE --update    # or from its tool's output, or a job's log")
    say("  ci-matrix audit")
    if workflows:
        say(
            f"  ci-matrix import {shlex.join(workflows[:_FILES_NAMED])}"
            f"    # if you want preflight and the guard rendered in"
        )
