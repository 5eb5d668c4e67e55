"""Says what rendered workflows need of GitHub, the runners and the repository, where render cannot see to it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan, Route
from ci_matrix.project.model import Project
from ci_matrix.project.workflow_syntax import is_computed
from ci_matrix.project.yaml_edit import flow_list
from ci_matrix.project.yaml_nodes import read_yaml
from ci_matrix.render.actions import own_action
from ci_matrix.render.output import text_on_disk

# 2.327.1 is the first that the default pins accept, since they run on Node 24.
RUNNER_NOTE = (
    'Jobs need GitHub\'s runner 2.327.1 or later. On an older one they fail in "Set up job": '
    "update it, or use render's copy of the action with older `pins:`."
)

_USE_REMOTE = "set `action: owner/repo@COMMIT`"
_OTHER_USER = re.compile(r"(?<!\S)(?:--user[= ]|-u) *(?![\"']?(?:0|root)\b)\S")
_ACTIONLINT_FILES = (".github/actionlint.yaml", ".github/actionlint.yml")
# Fewer than GitHub hosts: actionlint wants a larger runner, such as ubuntu-24.04-16cores, declared too.
_KNOWN_TO_ACTIONLINT = re.compile(
    r"self-hosted|linux|macos|windows|x64|arm|arm64|(?:ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-arm)?",
    re.IGNORECASE,
)


def access_note(action: str) -> str:
    """Says what a workflow needs in order to use an action of another repository."""
    repository = "/".join(action.partition("@")[0].split("/")[:2])
    return (
        f"If {repository} is private, grant access in its Settings > Actions > General. A public repository can never "
        'use it. Without access, every job fails in "Set up job": remove `action:`, and render keeps a copy here.'
    )


def fetch_warnings(cell: Cell) -> Iterator[Finding]:
    """Yields what can keep a job from fetching an action that is kept in its own repository."""
    job, workflow = cell.job.node, cell.workflow
    permissions = job.get("permissions") or workflow.node.get("permissions")
    if permissions and permissions.shape == "map" and permissions.text_at("contents") not in ("read", "write"):
        message = f"in a private repository, {cell.job.id} lacks the permission to fetch ci-matrix's action"
        yield permissions.finding("permissions", Verdict.WARN, message, f"add `contents: read`, or {_USE_REMOTE}")
    if "workflow_call" in workflow.triggers:
        message = "a caller in another repository would not find ci-matrix's action, which is kept in this one"
        fix = f"if there are such callers, {_USE_REMOTE}"
        yield workflow.node.key("on").finding("reusable-workflow", Verdict.WARN, message, fix)
    options = cell.target.written.get("options") or job.get("container", "options")
    if options and _OTHER_USER.search(options.text or ""):
        message = "unless this user may write in the workspace, ci-matrix cannot be fetched, and the job runs unguarded"
        fix = "run the container as the runner's own user, or as root"
        yield options.finding("container-user", Verdict.WARN, message, fix)


def kubernetes_notes(cells: Sequence[Cell], routes: Mapping[Cell, Route], is_fetched: bool) -> Iterator[Finding]:
    """Yields what a job with a container loses if it lands on a scale set in Kubernetes mode.

    A scale set is known as a pool that lacks the label `self-hosted`. Its mode is known only at run time.
    """
    cell = cells[0]
    fixes = {}  # by what is lost
    if cell.target.keys.image or cell.target.keys.options:
        fixes["ignores the container's options, devices included"] = "ask for the devices in its pod template"
    if is_fetched:
        fixes["finds a local action only on a shared volume"] = _USE_REMOTE
    distinct_routes = dict.fromkeys(routes[each] for each in cells)
    pools = (runner for route in distinct_routes for runner in route.reached if runner.match)
    scale_set = next((pool for pool in pools if "self-hosted" not in map(str.lower, pool.labels)), None)
    if scale_set and fixes:
        message = f"if {scale_set.name} is a scale set in Kubernetes mode, it {', and '.join(fixes)}"
        yield cell.job.key.finding("kubernetes-mode", Verdict.OK, message, ", and ".join(fixes.values()))


def export_ignore_warnings(project: Project) -> Iterator[Finding]:
    """Warns if a local action is `export-ignore`. Without git 2.28, checkout takes an archive, which leaves it out."""
    action = own_action(project)
    if not action.is_local:
        return
    path = PurePosixPath(action.uses, "action.yml")
    for part in (*reversed(path.parents[:-1]), path):
        if place := _export_ignored_at(project.root, part):
            message = f"{part} is export-ignore, so a job with no git 2.28 cannot fetch ci-matrix, and runs unguarded"
            fix = f"remove this line, put git in the job's image, or {_USE_REMOTE}"
            yield Finding.of("export-ignore", Verdict.WARN, message, fix, file=place[0], line=place[1])
            return


def _export_ignored_at(root: Path, path: PurePosixPath) -> tuple[str, int] | None:
    """Returns the file and line that make a path `export-ignore`. As in git, the last line that names it wins."""
    place = None
    for folder in reversed(path.parents):
        file = str(folder / ".gitattributes")
        for number, line in enumerate((text_on_disk(root, file) or "").split("\n"), 1):
            pattern, *attributes = line.split() or ["#"]
            pattern = pattern.rstrip("/").removeprefix("**/")
            name = str(path.relative_to(folder)) if "/" in pattern else path.name
            if pattern.startswith("#") or not fnmatchcase(name, pattern.lstrip("/")):
                continue
            for attribute in attributes:
                if attribute.lstrip("-!") == "export-ignore":
                    place = (file, number) if attribute == "export-ignore" else None
    return place


def actionlint_notes(plan: Plan) -> Iterator[Finding]:
    """Names the runners' labels that actionlint calls unknown, until its configuration declares them."""
    declared: list[str] = []
    for name in _ACTIONLINT_FILES:
        with contextlib.suppress(BadInputError):  # it is actionlint's file to judge
            labels = read_yaml(plan.project.root / name, name).get("self-hosted-runner", "labels")
            declared += labels.texts() if labels else []
    routes = {route for cell, route in plan.routes.items() if cell.runs_on}
    used = {label for route in routes if route.runs_on for label in route.runs_on.labels}
    if control := plan.project.settings.control_runs_on:
        used |= {label for label in control.labels if not is_computed(label)}
    missing = [
        label
        for label in sorted(used)
        if not _KNOWN_TO_ACTIONLINT.fullmatch(label) and not any(fnmatchcase(label, pattern) for pattern in declared)
    ]
    if missing:
        fix = f"in {_ACTIONLINT_FILES[0]}, write: self-hosted-runner: {{labels: {flow_list(missing)}}}"
        yield Finding.of("actionlint-labels", Verdict.OK, "actionlint needs your runners' labels declared", fix)
