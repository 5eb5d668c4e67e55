"""Finds hand-written workflows on disk, and surveys each within its own repository."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from ci_matrix.adopt.survey import FoundJob, Survey
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.plan.fleet import Fleet
from ci_matrix.project.load import yaml_files
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node, read_yaml

GITHUB_WORKFLOWS = Path(".github/workflows")


def read_workflows(paths: Iterable[Path], problems: list[Problem]) -> Iterator[Node]:
    """A folder stands for its .github/workflows, or else for its own files. Other YAML is passed over."""
    files: list[Path] = []
    for path in paths:
        folder = path / GITHUB_WORKFLOWS if (path / GITHUB_WORKFLOWS).is_dir() else path
        files += yaml_files(folder) if folder.is_dir() else [path]
    for file in dict.fromkeys(files):
        try:
            node = read_yaml(file, _shown(file))
        except BadInputError as error:
            problems += error.problems
        else:
            if node.entries_at("jobs"):
                yield node


class Surveyor:
    def __init__(self, project: Project) -> None:
        self.fleet = Fleet(project.runners)
        self._survey = cache(lambda root: Survey(self.fleet, project.images, cache(partial(_read, root))))

    def jobs(self, workflow: Node) -> list[FoundJob]:
        return self._survey(Path(workflow.source.name.rpartition(".github/")[0])).jobs(workflow)

    def all_jobs(self, workflows: Iterable[Node]) -> list[FoundJob]:
        """A reusable workflow's jobs are taken as its callers run them, where it has any here."""
        found = [(workflow, job) for workflow in workflows for job in self.jobs(workflow)]
        called = {(job.workflow.source.name, job.id) for workflow, job in found if job.workflow is not workflow}
        return [
            job
            for workflow, job in found
            if job.workflow is not workflow
            or (workflow.source.name, job.id) not in called
            or len(workflow.entries_at("on")) > 1
        ]


def _read(root: Path, path: str) -> str | None:
    with contextlib.suppress(BadInputError, ValueError):
        if os.path.isfile(root / path):  # noqa: PTH113 (a name that is too long is no error here)
            return read_text(root / path, MAX_BYTES)
    return None


def _shown(file: Path) -> str:
    """GitHub places an annotation only by a path from the repository's root."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
