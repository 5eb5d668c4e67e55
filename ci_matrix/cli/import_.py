"""`ci-matrix import`"""

from __future__ import annotations

from pathlib import Path

import click

from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text, write_all
from ci_matrix.importing.from_job_list import import_job_list
from ci_matrix.importing.from_workflow import Imported, import_workflow
from ci_matrix.importing.job_list import read_job_list
from ci_matrix.project.load import WORKFLOWS, YAML_SUFFIXES, load_project
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.project.yaml_nodes import MAX_BYTES, parse_yaml
from ci_matrix.workflows.files import LocalAnalyser


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@directory_option
def command(files: tuple[Path, ...]) -> None:
    """Turn workflows, or a TOML job list, into files in workflows/."""
    project = load_project(Path(), workflows=False)
    analyser = LocalAnalyser(project)
    results: dict[Path, tuple[Imported, bytes]] = {}
    problems: list[Problem] = []
    for file in dict.fromkeys(files):
        try:
            destination, imported, data = _imported(file, project, analyser)
            if destination in results or (destination.exists() and read_text(destination, MAX_BYTES) != imported.text):
                raise BadInputError(
                    Problem(f"{destination} is taken by another workflow", "move one of them away", str(file), 1)
                )
            results[destination] = imported, data
        except BadInputError as error:
            problems += error.problems
    if problems:
        raise BadInputError(*problems)
    write_all({destination: data for destination, (_, data) in results.items()})
    for destination, (imported, _) in results.items():
        jobs = ", ".join(imported.jobs)
        blocks = f"accelerator jobs: {jobs}" if jobs else "no job of it got an `accelerator:` block"
        say(f"wrote {destination} ({blocks})")
        for note in imported.notes:
            say(f"  inferred: {note}")
    replaces = any(Path(project.settings.output, destination.name).exists() for destination in results)
    say(f"Next: ci-matrix render{' --force    # it replaces the originals with rendered files' if replaces else ''}")


def _imported(file: Path, project: Project, analyser: LocalAnalyser) -> tuple[Path, Imported, bytes]:
    text = read_text(file, MAX_BYTES)
    if file.suffix.lower() == ".toml":
        imported = import_job_list(file.stem, read_job_list(text, str(file)), project)
        return Path(WORKFLOWS, f"{file.stem}.yml"), imported, imported.text.encode()
    if file.suffix.lower() not in YAML_SUFFIXES:
        raise BadInputError(
            Problem("its name does not say what it is", "give a .yml, .yaml or .toml file", str(file), 1)
        )
    workflow = parse_yaml(text, str(file))
    imported = import_workflow(workflow, analyser.jobs(workflow))
    return Path(WORKFLOWS, file.name), imported, saved_like(file, imported.text)
