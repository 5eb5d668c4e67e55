"""Finds workflows on disk, and analyses each within its own repository."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.project.load import yaml_files
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node, read_yaml
from ci_matrix.workflows.analyser import Analyser, FoundJob
from ci_matrix.workflows.repository import Repository
from ci_matrix.workflows.runners import Fleet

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


class LocalAnalyser:
    """For hand-written workflows, which may lie in several repositories."""

    def __init__(self, project: Project) -> None:
        self.fleet = Fleet(project.runners)
        self._analyser = cache(lambda root: Analyser(self.fleet, project.images, _repository(Path(root), root, {})))

    def jobs(self, workflow: Node) -> list[FoundJob]:
        return self._analyser(workflow.source.name.rpartition(".github/")[0]).jobs(workflow)

    def all_jobs(self, workflows: Iterable[Node]) -> list[FoundJob]:
        """Each job comes once, however many workflows call it."""
        found: dict[tuple[str, str], FoundJob] = {}
        for job in (job for workflow in workflows for job in self.jobs(workflow)):
            first = found.get(key := (job.workflow.source.name, job.id), job)
            more = tuple(site for site in job.sites if first is not job and site not in first.sites)
            found[key] = FoundJob(first.workflow, job.id, first.sites + more)
        return list(found.values())


def source_analyser(project: Project, fleet: Fleet) -> Analyser:
    """For the files of workflows/. Each stands for the file that render makes of it."""
    sources = {f"{GITHUB_WORKFLOWS}/{Path(each.file).name}": each.node for each in project.workflows}
    return Analyser(fleet, project.images, _repository(project.root, "", sources))


def _repository(root: Path, shown_root: str, sources: Mapping[str, Node]) -> Repository:
    def read(path: str) -> str | None:
        with contextlib.suppress(BadInputError, ValueError):
            if os.path.isfile(root / path):  # noqa: PTH113 (a name that is too long is no error here)
                return read_text(root / path, MAX_BYTES)
        return None

    def list_workflows() -> list[str]:
        return [f"{GITHUB_WORKFLOWS}/{path.name}" for path in yaml_files(root / GITHUB_WORKFLOWS)]

    return Repository(read, list_workflows, shown_root, sources)


def _shown(file: Path) -> str:
    """GitHub places an annotation only by a path from the repository's root."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
