"""Reads a repository's workflows and the files that they refer to, and points to lines in them."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.project.load import yaml_files
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node, Source, parse_yaml, read_yaml
from ci_matrix.workflows.scripts.calls import ReadFile

GITHUB_WORKFLOWS = Path(".github/workflows")

_IGNORE = re.compile(r"#.{0,200}?\bci-matrix: *ignore(?:\[([^\]]{0,500})\])?")


def read_workflows(paths: Iterable[Path], problems: list[Problem]) -> Iterator[Node]:
    """Yields the workflows at these paths. A folder stands for its .github/workflows, or else for its own files."""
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


def _shown(file: Path) -> str:
    """Returns a file's path from the working folder, as GitHub places an annotation only by a path from the root."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


class Repository:
    """A repository's files, by their paths from its root. Each is read once, and only when it is needed."""

    def __init__(
        self,
        read_file: ReadFile,
        list_workflows: Callable[[], Iterable[str]] = tuple,
        root: str = "",
        sources: Mapping[str, Node] | None = None,
    ) -> None:
        # `root` leads the names that findings show. `sources` stand in for the files at their paths.
        self._root, self._sources = root, sources or {}
        self.text = cache(lambda path: self._sources[path].source.text if path in self._sources else read_file(path))
        self._list_workflows = cache(lambda: sorted({*list_workflows(), *self._sources}))
        self._parsed: dict[str, Node | None] = dict(self._sources)
        self.workflows_with = cache(self._workflows_with)

    def source(self, path: str) -> Source | None:
        text = None if path.startswith(("..", "/")) else self.text(path)
        return Source(self._root + path, text) if text else None

    def adopt(self, workflow: Node) -> Node:
        """Returns the one node for a workflow that was parsed elsewhere, so that what is worked out of it is shared."""
        return self._parsed.setdefault(workflow.source.name.removeprefix(self._root), workflow) or workflow

    def called_by(self, job: Node) -> Node | None:
        """Returns the local workflow that a job calls."""
        path = local_path(job)
        return self._yaml(path) if path else None

    def action_of(self, step: Node) -> tuple[str, Node] | None:
        """Returns the folder and the definition of the local action that a step uses."""
        folder = local_path(step)
        definitions = (self._yaml(f"{folder}/action.{suffix}".removeprefix("./")) for suffix in ("yml", "yaml"))
        definition = next(filter(None, definitions), None) if folder else None
        return (folder, definition) if folder and definition else None

    def _workflows_with(self, pattern: str) -> list[Node]:
        paths = (path for path in self._list_workflows() if re.search(pattern, self.text(path) or ""))
        return list(filter(None, map(self._yaml, paths)))

    def _yaml(self, path: str) -> Node | None:
        if path not in self._parsed:
            text, self._parsed[path] = self.text(path), None
            with contextlib.suppress(BadInputError):  # it is reported when it is audited itself
                self._parsed[path] = parse_yaml(text, self._root + path) if text else None
        return self._parsed[path]


def local_path(owner: Node) -> str | None:
    """Returns the path in this repository that a job or a step `uses`."""
    uses = (owner.text_at("uses") or "").strip()
    return posixpath.normpath(uses[2:].lstrip("/")) if uses.startswith(("./", "$/")) and ".." not in uses else None


def repository_on_disk(root: Path, shown_root: str, sources: Mapping[str, Node]) -> Repository:
    """Returns the repository that is checked out at `root`."""

    def read(path: str) -> str | None:
        with contextlib.suppress(BadInputError, ValueError):
            if os.path.isfile(root / path):  # noqa: PTH113 (a name that is too long is no error here)
                return read_text(root / path, MAX_BYTES)
        return None

    def list_workflows() -> list[str]:
        return [f"{GITHUB_WORKFLOWS}/{path.name}" for path in yaml_files(root / GITHUB_WORKFLOWS)]

    return Repository(read, list_workflows, shown_root, sources)


@dataclass(frozen=True)
class Place:
    """The line that a finding points to. A comment there can silence it."""

    source: Source
    line: int

    @classmethod
    def at(cls, node: Node) -> Place:
        return cls(node.source, node.line)

    @classmethod
    def within(cls, owner: Node | Source, *patterns: str) -> Place:
        """Returns the line of a script or a file that first matches one of the patterns, which are tried in order."""
        if isinstance(owner, Source):
            source, first, text = owner, 1, owner.text
        else:
            node = owner.origin or owner
            source, first, text = node.source, node.line, node.source.text[node.start : node.end]
        lines = [line.partition(" #")[0] if line.lstrip()[:1] != "#" else "" for line in text.split("\n")]
        matching = (n for pattern in patterns for n, line in enumerate(lines) if re.search(pattern, line))
        return cls(source, first + next(matching, 0))

    @property
    def text(self) -> str:
        return _lines(self.source.text)[self.line - 1]

    @property
    def has_comment(self) -> bool:
        return "ci-matrix:" in self.source.text and bool(_IGNORE.search(self.text))

    def ignores(self, rule: str) -> bool:
        """Says whether the line has `# ci-matrix: ignore`, for this rule or for all."""
        comment = self.has_comment and _IGNORE.search(self.text)
        return bool(comment and (comment[1] is None or rule in comment[1].replace(",", " ").split()))


@lru_cache(maxsize=8)
def _lines(text: str) -> list[str]:
    return re.split("[\n\x85\u2028\u2029]", f"{text}\n")
