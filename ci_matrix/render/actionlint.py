"""actionlint calls a runner label unknown until its configuration declares it."""

from __future__ import annotations

import contextlib
import re
from fnmatch import fnmatchcase

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.fleet.routing import Plan
from ci_matrix.project.fields import is_computed
from ci_matrix.project.yaml_edit import scalar
from ci_matrix.project.yaml_nodes import read_yaml

_BUILT_IN = re.compile(
    r"self-hosted|linux|macos|windows|x64|arm|arm64|(?:ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-arm)?",
    re.IGNORECASE,
)
_FILES = (".github/actionlint.yaml", ".github/actionlint.yml")


def undeclared_labels(plan: Plan) -> list[Finding]:
    declared: list[str] = []
    for name in _FILES:
        with contextlib.suppress(BadInputError):  # it is actionlint's file to judge
            labels = read_yaml(plan.project.root / name, name).get("self-hosted-runner", "labels")
            declared += labels.texts() if labels else []
    routes = {route for cell, route in plan.routes.items() if cell.runs_on}
    used = {label for route in routes if route.runs_on for label in route.runs_on.labels}
    control = plan.project.settings.control_runs_on
    used |= {label for label in control.labels if not is_computed(label)} if control else set()
    missing = [
        scalar(label, in_flow=True)
        for label in sorted(used)
        if not _BUILT_IN.fullmatch(label) and not any(fnmatchcase(label, pattern) for pattern in declared)
    ]
    if not missing:
        return []
    fix = f"in {_FILES[0]}, write: self-hosted-runner: {{labels: [{', '.join(missing)}]}}"
    return [Finding("actionlint-labels", Level.NOTE, Verdict.OK, "actionlint needs your runners' labels declared", fix)]
