"""The fleet page: one HTML file with no script, which loads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from ci_matrix.core.durations import format_duration
from ci_matrix.core.escape import one_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.history import plots
from ci_matrix.history.fleet_view import fit_tables, machines_of
from ci_matrix.history.job_runs import JobRun
from ci_matrix.history.nights_view import cell_views, last_nights, losses
from ci_matrix.plan.cells import cells_of
from ci_matrix.project.model import Project

# Each verdict has a sign of its own, so that colour is never the only clue.
_LOOKS = {
    Verdict.OK: ("✓", "good"),
    Verdict.PASSED: ("✓", "good"),
    Verdict.FAILED: ("✕", "failed"),
    Verdict.HUNG: ("H", "bad"),
    Verdict.MISMATCH: ("M", "bad"),
    Verdict.RUNNER_FAULT: ("F", "bad"),
    Verdict.STUCK_IN_QUEUE: ("Q", "bad"),
    Verdict.DRIFT: ("D", "warn"),
    Verdict.WARN: ("!", "warn"),
    Verdict.RUNNING: ("…", "plain"),
    Verdict.CANCELLED: ("/", "plain"),
    Verdict.UNKNOWN: ("?", "plain"),
}
_NOT_OF_NIGHTS = (Verdict.OK, Verdict.WARN)


def fleet_page(runs: Sequence[JobRun], project: Project, title: str, gaps: Sequence[Finding]) -> str:
    """At least one of `runs` has a start."""
    runs = sorted(runs, key=lambda run: run.order)
    days, recent = last_nights(runs)
    machines = machines_of(runs, project)
    wanted = [(image.software, image.reference) for image in project.images.by_alias.values()]
    wanted += [(cell.needs.software, cell.image.reference if cell.image else None) for cell in cells_of(project)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: one_line(value) if type(value) is str else value,
    )
    environment.filters["duration"] = format_duration
    return environment.get_template("index.html").render(
        title=title,
        gaps=gaps,
        days=days,
        cells=cell_views(days, recent),
        losses=losses(recent),
        machines=machines,
        tables=fit_tables(machines, recent, project, wanted),
        look=lambda verdict: _LOOKS.get(verdict, _LOOKS[Verdict.UNKNOWN]),
        legend=[verdict for verdict in _LOOKS if verdict not in _NOT_OF_NIGHTS],
        frame=plots,
    )
