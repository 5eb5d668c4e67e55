"""Makes the fleet page: one HTML file with no script, which loads nothing. Its templates are in page/. Pure."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from pathlib import Path

import jinja2

from ci_matrix.core.escape import one_line, web_address
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.labels import is_github_hosted
from ci_matrix.core.words import name_some
from ci_matrix.diagnosis.grouping import group_by_cause
from ci_matrix.diagnosis.model import TESTS_FAILED, JobResult
from ci_matrix.diagnosis.test_history.comparing import is_explained_by_tests
from ci_matrix.diagnosis.test_history.states import State
from ci_matrix.diagnosis.test_history.suspects import CommitReader, no_commits
from ci_matrix.fleet.cells import cells_of
from ci_matrix.project.model import Project
from ci_matrix.report import cells as frame
from ci_matrix.report.cells import AlikeTests, CellView, Standing, cell_views
from ci_matrix.report.nights import Nightlies, nights_until
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import VENDORS, stated_software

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
_STATE_LOOKS = {
    State.NEW: "bad",
    State.FAILING: "failed",
    State.FLAKY: "warn",
    State.SKIPPED: "neutral",
    State.FIXED: "good",
}
_NOT_OF_NIGHTS = (Verdict.OK, Verdict.WARN)
_LISTED_APART = 12  # runners; past this, like ones share a row
_MOST_COLUMNS = 8


def fleet_page(nightlies: Nightlies, project: Project, now: datetime, read_commits: CommitReader = no_commits) -> str:
    """Returns the page's HTML."""
    results, days = sorted(nightlies.jobs, key=lambda result: result.order), nights_until(nightlies.until)
    recent = [result for result in results if result.started and result.started.date() >= days[0]]
    cells, machines = cell_views(nightlies, recent, read_commits), _machines_of(results, project)
    sections = _sections(cells)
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
    environment.filters.update(name_some=name_some, web_address=web_address)
    environment.globals.update(
        days=days,
        frame=frame,
        tests_failed=TESTS_FAILED,
        state_looks=_STATE_LOOKS,
        look=lambda v: _LOOKS.get(v, _LOOKS[Verdict.UNKNOWN]),
    )
    return environment.get_template("index.html").render(
        nightlies=nightlies,
        now=now,
        cells=cells,
        sections={standing.name.lower(): own for standing, own in sections.items()},
        causes=_causes(sections[Standing.BROKEN]),
        losses=_losses(recent),
        machines=machines,
        tables=_fit_tables(machines, recent, project, wanted),
        legend=[verdict for verdict in _LOOKS if verdict not in _NOT_OF_NIGHTS],
    )


# The cells, and what their bad nights cost


@dataclass(frozen=True)
class CauseView:
    """The cells that one cause keeps red."""

    cells: list[CellView]
    example: JobResult  # the first with the commonest cause
    changed: str | None  # since they last passed, where all their records tell the same
    workflows: list[str]
    runners: list[str]
    last_passed: date | None  # the last day on which any of them did
    tests: list[AlikeTests]  # the example's
    state: State  # the most pressing of those


@dataclass(frozen=True)
class Loss:
    """The accelerator-hours that one verdict has cost."""

    verdict: Verdict
    runs: int
    hours: float
    uncounted: int  # runs whose number of devices is unknown, and is taken as one
    suspected: bool


def _sections(cells: Sequence[CellView]) -> dict[Standing, list[CellView]]:
    sections = {standing: [cell for cell in cells if cell.standing is standing] for standing in Standing}
    sections[Standing.STOPPED].sort(key=lambda cell: cell.latest.day, reverse=True)
    sections[Standing.WARNED].sort(key=lambda cell: not cell.doubts)
    return sections


def _losses(results: Sequence[JobResult]) -> list[Loss]:
    """Adds up the bad runs by their verdicts, and keeps what is only suspected apart."""
    groups: dict[tuple[Verdict, bool], list[JobResult]] = defaultdict(list)
    for result in results:
        if result.went_wrong:
            groups[result.verdict, result.cause.suspected].append(result)
    found = []
    for (verdict, suspected), group in groups.items():
        hours = sum((result.seconds or 0) / 3600 * (_devices(result) or 1) for result in group)
        uncounted = sum(bool(result.seconds and not _devices(result)) for result in group)
        found.append(Loss(verdict, len(group), hours, uncounted, suspected))
    return sorted(found, key=lambda loss: -loss.hours)


def _devices(result: JobResult) -> int:
    return max(result.record.host.devices or 0, 0) if result.record.host else 0


def _causes(broken: Sequence[CellView]) -> list[CauseView]:
    """Puts the fleet's faults before ordinary failures, and among equals the cause that hits most cells."""
    cells = {cell.deciding.result: cell for cell in broken if cell.deciding and cell.deciding.result}
    groups: dict[str, dict[JobResult, CellView]] = defaultdict(dict)
    for (result, cell), group in zip(cells.items(), group_by_cause(list(cells)), strict=True):
        groups[group.key][result] = cell
    views = map(_cause_view, groups.values())
    return sorted(views, key=lambda view: (_urgency(view), -len(view.cells)))


def _urgency(view: CauseView) -> int:
    """Returns a number that is lowest for the fleet's faults, then for new failures, and highest for flaky tests."""
    return list(State).index(view.state) if view.example.verdict is Verdict.FAILED else -1


def _cause_view(cells: dict[JobResult, CellView]) -> CauseView:
    """Returns the view of one cause, from its cells by the results that keep them red."""
    commonest = statistics.mode(result.cause.key for result in cells)
    recorded = (cell.deciding for result, cell in cells.items() if result.record.host or result.record.software)
    changes = {night.changed for night in recorded if night and night.changed}
    example = next(result for result in cells if result.cause.key == commonest)
    firsts = [each.first for each in cells[example].tests]
    return CauseView(
        cells=list(cells.values()),
        example=example,
        changed=changes.pop() if len(changes) == 1 and not is_explained_by_tests(example, firsts) else None,
        tests=cells[example].tests,
        state=next((test.state for test in firsts if test.has_failed), State.FAILING),
        workflows=sorted({result.workflow for result in cells if result.workflow}),
        runners=sorted({result.place for result in cells if result.runner}),
        last_passed=max((cell.last_passed for cell in cells.values() if cell.last_passed), default=None),
    )


# The runners, and the images that they can take


@dataclass(frozen=True)
class Machines:
    """One runner, or several that are alike."""

    names: Sequence[str]
    host: Host | None
    last_seen: datetime | None  # the earliest, of several
    maintenance: str | None = None
    is_from_file: bool = False  # no preflight has seen its host

    @property
    def title(self) -> str:
        return name_some(self.names)

    @property
    def note(self) -> str:
        if self.maintenance:
            return f"in maintenance: {self.maintenance}"
        return "from its runner file" if self.is_from_file else ""


@dataclass(frozen=True)
class FitTable:
    """One vendor's releases against its hosts."""

    kind: str
    releases: list[tuple[Software, list[str]]]  # each with its images
    rows: list[tuple[Machines, list[Finding]]]

    @property
    def upgrades(self) -> list[tuple[Machines, Software, Finding]]:
        return [
            (machines, software, judgement)
            for machines, judgements in self.rows
            for (software, _), judgement in zip(self.releases, judgements, strict=True)
            if judgement.verdict is Verdict.MISMATCH
        ]


def _machines_of(results: Sequence[JobResult], project: Project) -> list[Machines]:
    """Returns the runners. What preflight last saw, in `results` from oldest to newest, wins over a runner file."""
    known = {
        runner.name.lower(): Machines([runner.name], runner.host, None, runner.maintenance, is_from_file=True)
        for runner in project.runners
    }
    for result in results:
        name, host = result.place, result.record.host
        if name and not is_github_hosted(runner_name=result.runner):
            machine = known.get(name.lower()) or Machines([name], None, None)
            if host and host.has_versions:
                machine = replace(machine, host=host, is_from_file=False)
            known[name.lower()] = replace(machine, last_seen=result.started or machine.last_seen)
    machines = [known[name] for name in sorted(known)]
    return machines if len(machines) <= _LISTED_APART else _grouped(machines, by_day=True)


def _fit_tables(
    machines: Sequence[Machines],
    results: Sequence[JobResult],
    project: Project,
    wanted: Iterable[tuple[Software | None, str | None]],
) -> list[FitTable]:
    """Returns a table for each vendor, of the releases that are `wanted` or were seen, each with its image."""
    images: dict[Software, dict[str, None]] = {}
    seen = dict.fromkeys((result.record.software, result.record.image) for result in reversed(results))
    for software, image in (*wanted, *((stated_software(text), image) for text, image in seen)):
        if software and software.release:
            images.setdefault(software, {})
            if image:
                images[software][image] = None
    tables = []
    for kind in VENDORS:
        chosen = [software for software in images if software.kind == kind][:_MOST_COLUMNS]
        releases = [(software, list(images[software])[:3]) for software in sorted(chosen, key=str)]
        hosts = _grouped([each for each in machines if each.host and each.host.kind == kind], by_day=False)
        rows = [
            (each, [judge_software(software, each.host, project.team_rules) for software, _ in releases])
            for each in hosts
            if each.host
        ]
        if releases and rows:
            tables.append(FitTable(kind, releases, rows))
    return tables


def _grouped(machines: Sequence[Machines], by_day: bool) -> list[Machines]:
    """Joins the runners that have the same host, and with `by_day` also the same note and last day."""
    groups: dict[object, list[Machines]] = defaultdict(list)
    for each in machines:
        last_day = each.last_seen and each.last_seen.date()
        groups[(each.host, each.note, last_day) if by_day else each.host].append(each)
    return [
        replace(
            group[0],
            names=[name for each in group for name in each.names],
            last_seen=min((each.last_seen for each in group if each.last_seen), default=None),
        )
        for group in groups.values()
    ]
