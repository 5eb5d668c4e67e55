"""Warnings for where GitHub's runner would not do what a rendered job asks, and render cannot help it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Route
from ci_matrix.project.model import Project
from ci_matrix.render.disk import text_on_disk
from ci_matrix.render.notes import Notes
from ci_matrix.render.pins import own_action

_USE_REMOTE = "set `action: owner/repo@COMMIT`"
_OTHER_USER = re.compile(r"(?<!\S)(?:--user[= ]|-u) *(?![\"']?(?:0|root)\b)\S")


def warn_of_fetching(cell: Cell, notes: Notes) -> None:
    """Names what can keep a job from fetching an action that is kept in its own repository."""
    job, workflow = cell.job.node, cell.workflow
    permissions = job.get("permissions") or workflow.node.get("permissions")
    if permissions and permissions.shape == "map" and permissions.text_at("contents") not in ("read", "write"):
        message = f"in a private repository, {cell.job.id} lacks the permission to fetch ci-matrix's action"
        notes.warn("permissions", permissions, message, f"add `contents: read`, or {_USE_REMOTE}")
    if "workflow_call" in workflow.triggers:
        message = "a caller in another repository would not find ci-matrix's action, which is kept in this one"
        fix = f"if there are such callers, {_USE_REMOTE}"
        notes.warn("reusable-workflow", workflow.node.entries["on"][0], message, fix)
    options = cell.target.written.get("options") or job.get("container", "options")
    if options and _OTHER_USER.search(options.text or ""):
        message = "unless this user may write in the workspace, ci-matrix cannot be fetched, and the job runs unguarded"
        notes.warn("container-user", options, message, "run the container as the runner's own user, or as root")


def warn_of_kubernetes(cells: Sequence[Cell], routes: Mapping[Cell, Route], is_local: bool, notes: Notes) -> None:
    """A scale set is known as a pool that lacks the label `self-hosted`. Its mode is known only at run time."""
    cell = cells[0]
    pools = (runner for route in {routes[c]: None for c in cells} for runner in route.reached if runner.match)
    pool = next((runner for runner in pools if "self-hosted" not in map(str.lower, runner.labels)), None)
    has_options = cell.target.keys.image or cell.target.keys.options
    losses = ["ignores the container's options, devices included"] * bool(has_options)
    losses += ["finds a local action only on a shared volume"] * is_local
    if pool and losses:
        message = f"if {pool.name} is a scale set in Kubernetes mode, it {', and '.join(losses)}"
        fixes = ["ask for the devices in its pod template"] * bool(has_options) + [_USE_REMOTE] * is_local
        notes.warn("kubernetes-mode", cell.job.key, message, ", and ".join(fixes), Verdict.OK)


def export_ignored(project: Project) -> Iterator[Finding]:
    """Without git 2.28 on the machine, checkout takes an archive, which leaves out what is `export-ignore`."""
    uses = own_action(project).uses
    path = PurePosixPath(uses, "action.yml")
    for part in (*reversed(path.parents[:-1]), path) if uses.startswith(".") else ():
        *_, (file, line, is_ignored) = [("", 0, False), *_export_rules(project, part)]
        if is_ignored:
            message = f"{part} is export-ignore, so a job with no git 2.28 cannot fetch ci-matrix, and runs unguarded"
            fix = f"remove this line, put git in the job's image, or {_USE_REMOTE}"
            yield Finding.of("export-ignore", Verdict.WARN, message, fix, file=file, line=line)
            return


def _export_rules(project: Project, path: PurePosixPath) -> Iterator[tuple[str, int, bool]]:
    """The lines that set or unset the attribute for a path, in git's order, in which the last one wins."""
    for folder in reversed(path.parents):
        file = str(folder / ".gitattributes")
        for number, line in enumerate((text_on_disk(project.root, file) or "").split("\n"), 1):
            pattern, *attributes = line.split() or ["#"]
            pattern = pattern.rstrip("/").removeprefix("**/")
            name = str(path.relative_to(folder)) if "/" in pattern else path.name
            is_match = not pattern.startswith("#") and fnmatchcase(name, pattern.lstrip("/"))
            for attribute in attributes if is_match else ():
                if attribute.lstrip("-!") == "export-ignore":
                    yield file, number, attribute == "export-ignore"
