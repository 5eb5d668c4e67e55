"""The files that a workflow refers to: scripts, local actions and other workflows."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.yaml_nodes import Node, Source, parse_yaml
from ci_matrix.software.installer_files import ReadFile


class Repository:
    """Paths start at its root. Each file is read once, and only when it is needed."""

    def __init__(
        self,
        read_file: ReadFile,
        list_workflows: Callable[[], Iterable[str]] = tuple,
        root: str = "",
        sources: Mapping[str, Node] | None = None,
    ) -> None:
        """`root` leads the names that findings show. `sources` stand in for the files at their paths."""
        self._root, self._sources = root, sources or {}
        self.text = cache(lambda path: self._sources[path].source.text if path in self._sources else read_file(path))
        self._list_workflows = cache(lambda: sorted({*list_workflows(), *self._sources}))
        self._yaml = cache(self._parse)
        self.workflows_with = cache(self._workflows_with)

    def source(self, path: str) -> Source | None:
        text = None if path.startswith(("..", "/")) else self.text(path)
        return Source(self._root + path, text) if text else None

    def called_by(self, job: Node) -> Node | None:
        path = _local_path(job)
        return self._yaml(path) if path else None

    def action_of(self, step: Node) -> tuple[str, Node] | None:
        """A local action's folder, and its definition."""
        folder = _local_path(step)
        definitions = (self._yaml(f"{folder}/action.{suffix}".removeprefix("./")) for suffix in ("yml", "yaml"))
        definition = next(filter(None, definitions), None) if folder else None
        return (folder, definition) if folder and definition else None

    def _workflows_with(self, pattern: str) -> list[Node]:
        paths = (path for path in self._list_workflows() if re.search(pattern, self.text(path) or ""))
        return list(filter(None, map(self._yaml, paths)))

    def _parse(self, path: str) -> Node | None:
        if path in self._sources:
            return self._sources[path]
        text = self.text(path)
        with contextlib.suppress(BadInputError):  # it is reported when it is audited itself
            return parse_yaml(text, self._root + path) if text else None
        return None


def _local_path(owner: Node) -> str | None:
    uses = (owner.text_at("uses") or "").strip()
    return posixpath.normpath(uses[2:].lstrip("/")) if uses.startswith(("./", "$/")) and ".." not in uses else None
