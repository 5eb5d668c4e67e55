"""`ci-matrix report`"""

from __future__ import annotations

from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, repo_option
from ci_matrix.cli.output import count, say, show_findings, with_progress
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding
from ci_matrix.history.job_runs import JobRun, from_records, trusted
from ci_matrix.history.nights_view import NIGHTS
from ci_matrix.history.report import fleet_page
from ci_matrix.history.saved_records import read_folder
from ci_matrix.project.load import load_project


@click.command("report")
@click.option(
    "--out",
    metavar="DIR",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where index.html goes.",
)
@click.option(
    "--records",
    "--from",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Read downloaded records instead of GitHub.",
)
@repo_option
@directory_option
def command(out: Path, records: Path | None, repo: str | None) -> None:
    """Write a static page of the fleet and its last 30 nights."""
    project = load_project(Path())
    title, runs, gaps = _from_folder(records) if records else _from_github(repo)
    show_findings(gaps, "text")
    if not any(run.started for run in runs):
        cause = f"{records} holds no run record of the default branch" if records else "no scheduled run was found"
        raise CannotTellError(Problem(cause, "let a nightly run first; `gh run download` fetches its records"))
    write_all({out / "index.html": fleet_page(runs, project, title, gaps).encode()})
    say(f"wrote {out / 'index.html'}, from {count(len(runs), 'job')}")


def _from_folder(folder: Path) -> tuple[str, list[JobRun], list[Finding]]:
    records, skipped = read_folder(folder)
    runs = trusted(from_records(records))
    return (runs and runs[-1].record.job.repository) or "Nightlies", runs, skipped


def _from_github(repository: str | None) -> tuple[str, list[JobRun], list[Finding]]:
    from ci_matrix.agent.record import now
    from ci_matrix.github.client import connect
    from ci_matrix.history.from_github import History
    from ci_matrix.watchdog.archive import Archive
    from ci_matrix.watchdog.gaps import Gaps

    github, gaps = connect(repository), Gaps()
    runs = History(Archive(github), gaps, now()).nights(
        NIGHTS, lambda runs: with_progress(runs, len(runs), "Reading GitHub")
    )
    return github.name, runs, gaps.findings()
