"""Compares what a project renders to with the files on disk, and then reports the difference or writes it."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.routing import make_plan, routing_findings
from ci_matrix.project.load import yaml_files
from ci_matrix.project.model import Project
from ci_matrix.render.actions import (
    ACTION_COPY,
    ARCHIVE,
    DEFAULT_PINS,
    MANIFEST,
    copied_files,
    own_action,
    same_archive,
)
from ci_matrix.render.output import bytes_on_disk, is_rendered, text_on_disk
from ci_matrix.render.prerequisites import RUNNER_NOTE, access_note, actionlint_notes, export_ignore_warnings
from ci_matrix.render.workflows import render


@dataclass(frozen=True)
class Change:
    """One file that render would write or remove."""

    path: str
    old: str | None  # None for a new file
    new: bytes | None  # None for one that goes
    is_ours: bool  # it is new, or render wrote what is there

    @property
    def is_in_action_copy(self) -> bool:
        return self.path.startswith(f"{ACTION_COPY}/")

    def diff(self) -> Iterator[str]:
        old, new = (self.old or "").split("\n"), (self.new or b"").decode().split("\n")
        return difflib.unified_diff(old, new, f"a/{self.path}", f"b/{self.path}", lineterm="")


def compare_with_disk(project: Project) -> tuple[list[Finding], list[Change] | None]:
    """Routes and renders a project, and returns the findings and the changes.

    The changes are None where routing refuses a job, since nothing may then be written.
    """
    plan = make_plan(project)
    files, warnings = render(plan)
    findings = [*routing_findings(plan), *warnings]
    if plan.is_refused:
        return findings, None
    if files:
        findings += export_ignore_warnings(project)
    findings += actionlint_notes(plan)
    return findings, _find_changes(project, files)


def _find_changes(project: Project, files: Mapping[str, bytes]) -> list[Change]:
    root, output = project.root, project.settings.output
    present = [f"{output}/{path.name}" for path in yaml_files(root / output)]
    copied = sorted(copied_files(root), key=lambda name: (name == MANIFEST, name))  # the manifest is removed last
    changes = []
    for path in dict.fromkeys([*files, *present, *copied]):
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


def stale_findings(changes: list[Change], *, only_pins: bool) -> list[Finding]:
    """Returns what `render --check` says of the changes. `only_pins` says that `--pull-pins` would settle them."""
    findings = []
    for change in changes:
        path = change.path
        if change.is_in_action_copy:
            message, path = "this copy of the action is not of this ci-matrix", f"{ACTION_COPY}/action.yml"
        elif change.new is None:
            message = "its source has gone"
        else:
            message = "it is missing" if change.old is None else "it is not what render writes"
        if not change.is_ours:
            fix = "render did not write it; run `ci-matrix render --force` to replace it"
        elif only_pins:
            fix = "only actions' versions differ: to keep those of this file, run `ci-matrix render --pull-pins`"
        else:
            fix = "run `ci-matrix render`, and commit the result"
        findings.append(Finding.of("stale-output", Verdict.STALE, message, fix, file=path, line=1))
    return list(dict.fromkeys(findings))


def apply_changes(root: Path, changes: list[Change], sources: Mapping[str, bytes], *, force: bool) -> None:
    """Writes the changes together with `sources`, which are edits to the project's own files: all of them, or none.

    Only with `force` does it replace a file that render did not write.
    """
    cause = "render did not write this file, and would overwrite it"
    fix = "run `ci-matrix render --force` to replace it"
    problems = [Problem(cause, fix, change.path, 1) for change in changes if not change.is_ours]
    if problems and not force:
        raise BadInputError(*problems)
    written = {**sources, **{change.path: change.new for change in changes if change.new is not None}}
    write_all({root / path: data for path, data in written.items()})
    for change in changes:
        if change.new is None:
            _remove(root, change.path)


def _remove(root: Path, path: str) -> None:
    """Removes a file, and the folders of the action's copy that it leaves empty."""
    try:
        (root / path).unlink()
    except OSError as error:
        raise BadInputError(Problem(f"cannot remove it: {error.strerror}", "remove it by hand", path)) from None
    with contextlib.suppress(OSError):  # stops at the first folder that is not empty
        for folder in Path(path).parents:
            if folder.is_relative_to(ACTION_COPY):
                (root / folder).rmdir()


def notes_on_new_actions(project: Project, changes: list[Change]) -> Iterator[str]:
    """Yields a note on each prerequisite of the actions that these changes are the first to bring into a workflow."""
    texts = [(each.old or "", each.new.decode()) for each in changes if each.new and not each.is_in_action_copy]

    def is_new(uses: str) -> bool:
        return any(uses in new and uses not in old for old, new in texts)

    action = own_action(project)
    is_newly_remote = not action.is_local and is_new(action.uses.partition("@")[0])
    if is_newly_remote or any(is_new(pin.uses) for pin in DEFAULT_PINS.values()):
        yield RUNNER_NOTE
    if is_newly_remote:
        yield access_note(action.uses)
