"""Where the jobs that need no accelerator run: the watchdog and the aggregates."""

from __future__ import annotations

from ci_matrix.project.model import Project
from ci_matrix.render.yaml_text import Entries


def control_runs_on(project: Project) -> str | tuple[str, ...] | Entries:
    runs_on = project.settings.control_runs_on
    labels = runs_on.labels if runs_on else ()
    if runs_on and runs_on.group:
        return {"group": runs_on.group, **({"labels": labels} if labels else {})}
    return labels if len(labels) > 1 else next(iter(labels), "ubuntu-latest")
