"""The fleet page: one HTML file with no script, which loads nothing."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

import jinja2

from ci_matrix.collect.nightlies import Nightlies, nights_until
from ci_matrix.core.escape import one_line
from ci_matrix.core.findings import Verdict
from ci_matrix.fleet.cells import cells_of
from ci_matrix.project.model import Project
from ci_matrix.report import plots
from ci_matrix.report.cell_view import cell_views
from ci_matrix.report.fleet_view import fit_tables, machines_of
from ci_matrix.report.overview import losses, overview
from ci_matrix.workflows.runners import name_some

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
    Verdict.RUNNING: ("…", "neutral"),
    Verdict.CANCELLED: ("/", "neutral"),
    Verdict.UNKNOWN: ("?", "neutral"),
}
_NOT_OF_NIGHTS = (Verdict.OK, Verdict.WARN)


def fleet_page(nightlies: Nightlies, project: Project, now: datetime) -> str:
    runs, days = sorted(nightlies.jobs, key=lambda run: run.order), nights_until(nightlies.until)
    recent = [run for run in runs if run.started and run.started.date() >= days[0]]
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
    environment.filters["name_some"] = name_some
    environment.globals.update(days=days, frame=plots, look=lambda v: _LOOKS.get(v, _LOOKS[Verdict.UNKNOWN]))
    return environment.get_template("index.html").render(
        nightlies=nightlies,
        now=now,
        overview=overview(cell_views(nightlies, recent)),
        losses=losses(recent),
        machines=machines,
        tables=fit_tables(machines, recent, project, wanted),
        legend=[verdict for verdict in _LOOKS if verdict not in _NOT_OF_NIGHTS],
    )
