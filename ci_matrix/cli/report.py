"""`ci-matrix report`"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from ci_matrix.agent.record import now
from ci_matrix.cli.options import directory_option, repo_option
from ci_matrix.cli.output import say, show_findings, with_progress
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.words import count
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.saved_records import read_folder, results_of, trusted
from ci_matrix.diagnosis.test_history.reading import commits_on_github
from ci_matrix.diagnosis.test_history.suspects import CommitReader, commits_in_checkout
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github.client import connect
from ci_matrix.github.reader import RunReader
from ci_matrix.project.load import load_project
from ci_matrix.project.model import Project
from ci_matrix.report.html import fleet_page
from ci_matrix.report.nights import Nightlies, read_nights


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
    read_commits: CommitReader = commits_in_checkout
    if records:
        nightlies = _from_folder(records)
    else:
        reader = RunReader(connect(repo))
        nightlies, read_commits = _from_github(reader, project), partial(commits_on_github, reader)
    show_findings(nightlies.failures, "text")
    if not any(job.started for job in nightlies.jobs):
        cause = f"{records} holds no run record of the default branch" if records else "no scheduled run was read"
        raise CannotTellError(Problem(cause, "let a nightly run first; `gh run download` fetches its records"))
    write_all({out / "index.html": fleet_page(nightlies, project, now(), read_commits).encode()})
    say(f"wrote {out / 'index.html'}, from {count(len(nightlies.jobs), 'job')}")


def _from_folder(folder: Path) -> Nightlies:
    records, skipped = read_folder(folder)
    jobs = trusted(results_of(records))
    until = max((job.started for job in jobs if job.started), default=now())
    return Nightlies((jobs and jobs[-1].record.job.repository) or "Nightlies", jobs, until, skipped)


def _from_github(reader: RunReader, project: Project) -> Nightlies:
    examiner = Examiner(reader, WorkflowFiles(reader, None), now())
    return read_nights(
        examiner, project.settings.watchdog, lambda each: with_progress(each, len(each), "Reading GitHub")
    )
