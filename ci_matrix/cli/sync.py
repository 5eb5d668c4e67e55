"""The `sync` command, which writes runner files and ci-matrix.observed.json from recent runs on GitHub."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ci_matrix.agent.probe import run_bounded
from ci_matrix.agent.record import now
from ci_matrix.cli.options import directory_option, format_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Verdict, exit_code
from ci_matrix.core.words import count
from ci_matrix.github.client import connect
from ci_matrix.github.reader import RunReader
from ci_matrix.project.load import load_project
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.render.changes import Change
from ci_matrix.render.output import text_on_disk
from ci_matrix.sync.syncing import sync
from ci_matrix.workflows.repository import GITHUB_WORKFLOWS, read_workflows


@click.command("sync")
@click.option(
    "--repo",
    "repositories",
    metavar="OWNER/NAME",
    multiple=True,
    help="Read this repository; give it once for each. Default: GITHUB_REPOSITORY, or git's origin.",
)
@click.option("--check", is_flag=True, help="Print a diff and write nothing. Exit 1 if a file would change.")
@directory_option
@format_option
@strict_option
def command(repositories: tuple[str, ...], check: bool, output_format: str, strict: bool) -> None:
    """Learn each job's runner and software from its recent runs on GitHub.

    It writes the runner files and ci-matrix.observed.json. It needs GITHUB_TOKEN, and only reads with it.
    """
    project = load_project(Path(), workflows=False, adds_runners=True)
    readers = [RunReader(connect(name)) for name in _own_first(repositories)]
    problems: list[Problem] = []
    workflows = list(read_workflows(filter(Path.is_dir, [GITHUB_WORKFLOWS]), problems))
    for problem in problems:
        say(f"skipped {problem}", err=True)
    synced = sync(project, workflows, readers, now())
    old = {path: text_on_disk(project.root, path) for path in synced.texts}
    changes = [Change(path, old[path], text.encode(), True) for path, text in synced.texts.items() if text != old[path]]
    findings = synced.findings
    if check:
        lines = [line for change in changes for line in change.diff()]
        findings += [_stale(change) for change in changes]
    else:
        write_all({Path(each.path): saved_like(Path(each.path), synced.texts[each.path]) for each in changes})
        lines = [f"{'wrote' if change.old is None else 'updated'} {change.path}" for change in changes]
    for line in lines if output_format != "json" else ():
        say(line)
    requests = sum(reader.budget.spent for reader in readers)
    show_findings(findings, output_format, changed=[change.path for change in changes], requests=requests)
    if output_format != "json":
        read = (
            f"Read {count(synced.jobs, 'job')} on {count(synced.runners, 'runner')}, in {count(requests, 'request')}."
        )
        say(f"{read} {'Nothing has changed.' if not changes else '' if check else 'Next: `ci-matrix audit`.'}".strip())
    is_incomplete = any(reader.failures.setbacks for reader in readers)
    sys.exit(exit_code(findings, strict=strict) or (CannotTellError.exit_code if is_incomplete else 0))


def _stale(change: Change) -> Finding:
    message, fix = "it is not what recent runs show", "run `ci-matrix sync`, and commit the result"
    return Finding.of("stale-observations", Verdict.STALE, message, fix, file=change.path, line=1)


def _own_first(named: Sequence[str]) -> list[str]:
    """Returns each repository once. That of this checkout comes first, or else the first that was named."""
    own = os.environ.get("GITHUB_REPOSITORY", "").strip() or _origin()
    distinct = {name.lower(): name for name in named or [own]}
    return sorted(distinct.values(), key=lambda name: name.lower() != own.lower())


def _origin() -> str:
    """Returns OWNER/NAME from the address that this checkout was cloned from, or nothing."""
    ended = run_bounded(["git", "config", "--get", "remote.origin.url"], 10)
    found = re.fullmatch(r"(?:\w+://[^/]+/|[^/]+:)([\w-]+/[\w.-]+?)(?:\.git)?/?", ended.output.strip())
    return found[1] if found else ""
