"""Finds how the rendered files differ from those on disk, and writes the difference."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.project.load import yaml_files
from ci_matrix.project.model import Project
from ci_matrix.render.action_copy import ARCHIVE, MANIFEST, copied_files, same_archive
from ci_matrix.render.disk import bytes_on_disk, text_on_disk
from ci_matrix.render.files import is_rendered
from ci_matrix.render.pins import ACTION_COPY


@dataclass(frozen=True)
class Change:
    path: str
    old: str | None  # None for a new file
    new: bytes | None  # None for one that goes
    is_ours: bool

    @property
    def is_in_action_copy(self) -> bool:
        return self.path.startswith(f"{ACTION_COPY}/")

    def diff(self) -> Iterator[str]:
        old, new = (self.old or "").split("\n"), (self.new or b"").decode().split("\n")
        return difflib.unified_diff(old, new, f"a/{self.path}", f"b/{self.path}", lineterm="")


def find_changes(project: Project, files: Mapping[str, bytes]) -> list[Change]:
    root, output = project.root, project.settings.output
    copied = copied_files(root)
    present = [f"{output}/{path.name}" for path in yaml_files(root / output)]
    changes = []
    for path in dict.fromkeys([*files, *present, *sorted(copied, key=lambda name: (name == MANIFEST, name))]):
        old, new = text_on_disk(root, path), files.get(path)
        is_ours = old is None or path in copied or is_rendered(path, old)
        if new is None:
            differs = old is not None and is_ours
        elif path == ARCHIVE:
            differs = not same_archive(bytes_on_disk(root, path) or b"", new)
        else:
            differs = old != new.decode()
        if differs:
            changes.append(Change(path, old, new, is_ours))
    return changes


def refuse_to_overwrite(changes: list[Change]) -> None:
    cause = "render did not write this file, and would overwrite it"
    problems = [
        Problem(cause, "run `ci-matrix render --force` to replace it", c.path, 1) for c in changes if not c.is_ours
    ]
    if problems:
        raise BadInputError(*problems)


def apply_changes(root: Path, changes: list[Change], sources: Mapping[str, bytes]) -> None:
    """`sources` are edits to the project's own files, which are saved with the rest or not at all."""
    written = {**sources, **{change.path: change.new for change in changes if change.new is not None}}
    write_all({root / path: data for path, data in written.items()})
    for change in changes:
        if change.new is None:
            _remove(root, change)


def _remove(root: Path, change: Change) -> None:
    try:
        (root / change.path).unlink()
    except OSError as error:
        raise BadInputError(Problem(f"cannot remove it: {error.strerror}", "remove it by hand", change.path)) from None
    with contextlib.suppress(OSError):  # stops at the first folder that is not empty
        for folder in Path(change.path).parents:
            if folder.is_relative_to(ACTION_COPY):
                (root / folder).rmdir()
