"""`ci-matrix import` turns workflows, or a TOML job list, into files of workflows/."""

from __future__ import annotations

from pathlib import Path

import click

from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.core.files import write_all
from ci_matrix.project.load import load_project
from ci_matrix.render.importing import import_files


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@directory_option
def command(files: tuple[Path, ...]) -> None:
    """Turn workflows, or a TOML job list, into files in workflows/."""
    project = load_project(Path(), workflows=False)
    sources = import_files(files, project)
    write_all({source.path: source.data for source in sources})
    for source in sources:
        jobs = ", ".join(source.jobs)
        blocks = f"accelerator jobs: {jobs}" if jobs else "no job of it got an `accelerator:` block"
        say(f"wrote {source.path} ({blocks})")
        for note in source.notes:
            say(f"  inferred: {note}")
    replaces = any(Path(project.settings.output, source.path.name).exists() for source in sources)
    say(f"Next: ci-matrix render{' --force    # it replaces the originals with rendered files' if replaces else ''}")
