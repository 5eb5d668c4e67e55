"""`ci-matrix export`"""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import click

from ci_matrix.agent.redact import Redactor
from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.history.exports import BACK_ENDS, export_of
from ci_matrix.history.saved_records import read_saved
from ci_matrix.project.fields import choose_from


@click.command("export")
@click.argument("record", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "wanted",
    metavar="BACKEND",
    required=True,
    multiple=True,
    help=f"{', '.join(BACK_ENDS)}. Give it again for several.",
)
@click.option(
    "--out",
    metavar="PATH",
    type=click.Path(path_type=Path),
    help="The folder for what is written here, or the .csv file.",
)
@click.option("--project", help="The tracker's project.")
@click.option(
    "--join", metavar="ID", help="An existing run: W&B's id, Comet's key, or a folder under --out for TensorBoard."
)
@directory_option
def command(record: Path, wanted: tuple[str, ...], out: Path | None, project: str | None, join: str | None) -> None:
    """Send a run record's settings, versions and verdict to a tracker."""
    names = list(dict.fromkeys(name.strip().lower() for text in wanted for name in text.split(",")))
    if unknown := [name for name in names if name not in BACK_ENDS]:
        raise BadInputError(*(Problem(f"{name!r} is not a back end", choose_from(name, BACK_ENDS)) for name in unknown))
    export = export_of(read_saved(record), out, project, join)
    problems, missing = [], 0
    for name in names:
        back_end = BACK_ENDS[name]
        if back_end.module and not importlib.util.find_spec(back_end.module):
            install = shlex.join([sys.executable, "-m", "pip", "install", back_end.requirement])
            problems.append(Problem(f"{name} needs a library that is not installed", f"run: {install}"))
            missing += 1
            continue
        try:
            say(f"{name}: sent to {back_end.send(export)}")
        except Exception as error:  # each library has errors of its own, and one must not stop the others
            cause = Redactor(os.environ)(f"{name} failed: {type(error).__name__}: {error}")[:600]
            problems.append(Problem(cause, "check its log-in and settings, and export again"))
    if problems:
        raise (BadInputError if missing == len(names) else CannotTellError)(*problems)
