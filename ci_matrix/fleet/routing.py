"""Sends each cell only where it can run.

`runs-on` is an AND of labels with no NOT, so the only way to keep a job off a runner is to ask for a label
that the runner lacks.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, cached_property

from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.fleet.cells import Cell, cells_of
from ci_matrix.fleet.wants import Want
from ci_matrix.project.model import Project, Runner
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.workflows.runners import Fleet, Selector

RunnersByFinding = Mapping[tuple[Want, Finding], Sequence[Runner]]


class RouteKind(Enum):
    ROUTED = auto()
    COMPUTED = auto()  # only the run can tell where it goes
    UNTRACKED = auto()  # no runner file matches
    NONE_FITS = auto()
    INSEPARABLE = auto()  # some fit, and no label keeps it off the others


@dataclass(frozen=True, eq=False)
class Route:
    outcome: RouteKind
    runs_on: Selector | None = None  # with the added label
    label: str | None = None
    reached: tuple[Runner, ...] = ()  # those that may get the job; for INSEPARABLE, those that should
    avoided: tuple[Runner, ...] = ()  # those that match, and do not fit or are in maintenance
    doubts: RunnersByFinding = field(default_factory=dict)  # warnings and unknowns, of `reached`
    misfits: RunnersByFinding = field(default_factory=dict)  # mismatches, of `avoided`
    in_maintenance: tuple[Runner, ...] = ()  # those that are still among `reached`

    @property
    def is_refused(self) -> bool:
        return self.outcome in (RouteKind.NONE_FITS, RouteKind.INSEPARABLE)

    def runners_by_verdict(self) -> dict[str, list[Runner]]:
        """Every runner that matches, under its worst verdict or under `maintenance`."""
        verdicts: dict[Runner, list[Verdict]] = {runner: [] for runner in (*self.reached, *self.avoided)}
        for (_, finding), runners in {**self.doubts, **self.misfits}.items():
            for runner in runners:
                verdicts[runner].append(finding.verdict)
        groups: dict[str, list[Runner]] = {}
        for runner, own in verdicts.items():
            groups.setdefault("maintenance" if runner.maintenance else worst(own), []).append(runner)
        return groups

    @property
    def verdict(self) -> Verdict:
        if self.outcome is not RouteKind.ROUTED:
            return Verdict.MISMATCH if self.is_refused else Verdict.UNKNOWN
        doubts = [finding.verdict for _, finding in self.doubts]
        return worst([*doubts, Verdict.WARN] if self.in_maintenance else doubts)


@dataclass(frozen=True, eq=False)
class Plan:
    project: Project
    fleet: Fleet
    branches: Mapping[Cell, Mapping[Selector | None, Route]]  # a computed `runs-on` can have several

    @cached_property
    def routes(self) -> Mapping[Cell, Route]:
        """Each cell's worst. One branch of a computed `runs-on` is not where the cell runs, so it has no `runs_on`."""
        routes = {}
        for cell, branches in self.branches.items():
            verdict = worst(route.verdict for route in branches.values())
            route = next(route for route in branches.values() if route.verdict is verdict)
            routes[cell] = route if cell.selector else replace(route, runs_on=None)
        return routes

    @property
    def is_refused(self) -> bool:
        return any(route.is_refused for route in self.routes.values())


def make_plan(project: Project) -> Plan:
    router = Router(Fleet(project.runners), project.team_rules)
    branches = {}
    for cell in cells_of(project, router.fleet):
        # A called workflow chooses its own runners, and an expression cannot safely be added to.
        can_add_label = cell.runs_on is not None and not cell.job.calls_workflow
        branches[cell] = {each: router.route(each, wants, can_add_label) for each, wants in cell.wants.items()}
    return Plan(project, router.fleet, branches)


class Router:
    """Remembers its answers: a large fleet has few kinds of host, and many jobs ask for the same."""

    def __init__(self, fleet: Fleet, team_rules: Sequence[TeamRule]) -> None:
        self.fleet = fleet
        self.route = cache(self._route)
        self._judge = cache(lambda want, host: want.judge(host, team_rules))

    def _route(self, selector: Selector | None, wants: tuple[Want, ...], can_add_label: bool) -> Route:
        if not wants:  # a row or a branch that uses no accelerator
            return Route(RouteKind.ROUTED, selector)
        if selector is None:
            return Route(RouteKind.COMPUTED)
        matching = self.fleet.matching(selector)
        if not matching:
            return Route(RouteKind.UNTRACKED, selector)
        misfits = self.findings_on(matching, wants, Verdict.MISMATCH)
        unfit = {runner for runners in misfits.values() for runner in runners}
        fitting = tuple(runner for runner in matching if runner not in unfit)
        if not fitting:
            return Route(RouteKind.NONE_FITS, selector, avoided=matching, misfits=misfits)
        working = tuple(runner for runner in fitting if not runner.maintenance)
        label = None
        if can_add_label and len(working) < len(matching):
            label = self._choose_label(wants, working, set(matching) - set(working))
            if unfit and not label:  # a runner in maintenance is only to be avoided where that can be done
                label = self._choose_label(wants, working, unfit) or self._choose_label(wants, fitting, unfit)
        if unfit and not label:
            avoided = tuple(runner for runner in matching if runner in unfit)
            return Route(RouteKind.INSEPARABLE, selector, None, working or fitting, avoided, misfits=misfits)
        runs_on = replace(selector, labels=(*selector.labels, label)) if label else selector
        reached = self.fleet.matching(runs_on)
        kept = set(reached)
        return Route(
            RouteKind.ROUTED,
            runs_on,
            label,
            reached,
            avoided=tuple(r for r in matching if r not in kept and (r in unfit or r.maintenance)),
            doubts=self.findings_on(reached, wants, Verdict.WARN, Verdict.UNKNOWN),
            misfits=misfits,
            in_maintenance=tuple(runner for runner in reached if runner.maintenance),
        )

    def _choose_label(self, wants: Sequence[Want], wanted: Sequence[Runner], unwanted: set[Runner]) -> str | None:
        """Of the labels that no unwanted runner has: the one that keeps most runners, then most sure ones."""
        barred = {label.lower() for runner in unwanted for label in runner.labels}
        kept: Counter[str] = Counter()
        sure: Counter[str] = Counter()
        spelling: dict[str, str] = {}
        for runner in wanted:
            is_sure = all(each.verdict is Verdict.OK for want in wants for each in self._judge(want, runner.host))
            for key, label in {label.lower(): label for label in runner.labels}.items():
                if key not in barred:
                    spelling.setdefault(key, label)
                    kept[key] += 1
                    sure[key] += is_sure
        return spelling[min(kept, key=lambda key: (-kept[key], -sure[key], key))] if kept else None

    def findings_on(self, runners: Sequence[Runner], wants: Sequence[Want], *verdicts: Verdict) -> RunnersByFinding:
        """The findings with one of these verdicts. Like runners share each."""
        by_host: dict[Host, list[Runner]] = {}
        for runner in runners:
            by_host.setdefault(runner.host, []).append(runner)
        found: dict[tuple[Want, Finding], list[Runner]] = {}
        for want, (host, alike) in itertools.product(wants, by_host.items()):
            for finding in self._judge(want, host):
                if finding.verdict in verdicts:
                    found.setdefault((want, finding), []).extend(alike)
        return found
