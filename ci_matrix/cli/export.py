"""Defines `ci-matrix export`."""

from __future__ import annotations

from pathlib import Path

import click

from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.diagnosis.saved_records import read_saved
from ci_matrix.profiling.exports import BACK_ENDS, choose_back_ends, export_of, send_all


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
    back_ends = choose_back_ends(wanted)
    for line in send_all(export_of(read_saved(record), out, project, join), back_ends):
        say(line)
