"""Sends each cell only where it can run, and says what it did or why it could not.

`runs-on` is an AND of labels with no NOT, so the only way to keep a job off a runner is to ask for a label
that the runner lacks.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, cached_property

from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.core.words import name_some
from ci_matrix.fleet.cells import Cell, cells_of
from ci_matrix.project.model import Project, Runner, Target
from ci_matrix.project.observed import OBSERVED_FILE
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.workflows.analyser import JobVariant
from ci_matrix.workflows.requirements import Requirement
from ci_matrix.workflows.runners import Fleet, Selector

RunnersByFinding = Mapping[tuple[Requirement, Finding], Sequence[Runner]]

MOST_FINDINGS = 10  # of one job's software on its runners; `check-firmware --all` has the rest
OBSERVED = "observed"  # the rule of the note that a verdict rests on an earlier run


class RouteKind(Enum):
    ROUTED = auto()
    COMPUTED = auto()  # only the run can tell where it goes
    UNTRACKED = auto()  # no runner file matches
    NONE_FITS = auto()
    INSEPARABLE = auto()  # some fit, and no label keeps it off the others


@dataclass(frozen=True, eq=False)
class Route:
    """Where some requirements can go, among the runners of one `runs-on`."""

    outcome: RouteKind
    runs_on: Selector | None = None  # with the added label
    label: str | None = None
    reached: tuple[Runner, ...] = ()  # those that may get the job; for INSEPARABLE, those that should
    avoided: tuple[Runner, ...] = ()  # those that match, and do not fit or are in maintenance
    warnings: RunnersByFinding = field(default_factory=dict)  # warnings and unknowns, of `reached`
    misfits: RunnersByFinding = field(default_factory=dict)  # mismatches, of `avoided`
    in_maintenance: tuple[Runner, ...] = ()  # those that are still among `reached`

    @property
    def is_refused(self) -> bool:
        return self.outcome in (RouteKind.NONE_FITS, RouteKind.INSEPARABLE)

    def runners_by_verdict(self) -> dict[str, list[Runner]]:
        """Returns every runner that matches, under its worst verdict or under `maintenance`."""
        verdicts: dict[Runner, list[Verdict]] = {runner: [] for runner in (*self.reached, *self.avoided)}
        for (_, finding), runners in {**self.warnings, **self.misfits}.items():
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
        warnings = [finding.verdict for _, finding in self.warnings]
        return worst([*warnings, Verdict.WARN] if self.in_maintenance else warnings)


@dataclass(frozen=True, eq=False)
class Plan:
    """The routes of all the project's cells."""

    project: Project
    fleet: Fleet
    branches: Mapping[Cell, Mapping[Selector | None, Route]]  # a computed `runs-on` can have several

    @cached_property
    def routes(self) -> Mapping[Cell, Route]:
        """Returns each cell's worst route. That of one branch of a computed `runs-on` has no `runs_on`."""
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
    """Routes every cell of the project."""
    router = Router(Fleet.of(project), project.team_rules)
    branches = {}
    for cell in cells_of(project, router.fleet):
        # A called workflow chooses its own runners, and an expression cannot safely be added to.
        can_add_label = cell.runs_on is not None and not cell.job.calls_workflow
        branches[cell] = {where: router.route(where, own, can_add_label) for where, own in cell.requirements.items()}
    return Plan(project, router.fleet, branches)


class Router:
    """Finds routes, and remembers them: a large fleet has few kinds of host, and many jobs ask for the same."""

    def __init__(self, fleet: Fleet, team_rules: Sequence[TeamRule]) -> None:
        self.fleet = fleet
        self.route = cache(self._route)
        self._judge = cache(lambda requirement, host: requirement.judge(host, team_rules))

    def _route(self, selector: Selector | None, requirements: tuple[Requirement, ...], can_add_label: bool) -> Route:
        if not requirements:  # a row or a branch that uses no accelerator
            return Route(RouteKind.ROUTED, selector)
        if selector is None:
            return Route(RouteKind.COMPUTED)
        matching = self.fleet.matching(selector)
        if not matching:
            return Route(RouteKind.UNTRACKED, selector)
        misfits = self.findings_on(matching, requirements, Verdict.MISMATCH)
        unfit = {runner for runners in misfits.values() for runner in runners}
        fitting = tuple(runner for runner in matching if runner not in unfit)
        if not fitting:
            return Route(RouteKind.NONE_FITS, selector, avoided=matching, misfits=misfits)
        working = tuple(runner for runner in fitting if not runner.maintenance)
        label = None
        if can_add_label and len(working) < len(matching):
            label = self._choose_label(requirements, working, set(matching) - set(working))
            if unfit and not label:  # a runner in maintenance is only to be avoided where that can be done
                label = self._choose_label(requirements, working, unfit) or self._choose_label(
                    requirements, fitting, unfit
                )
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
            warnings=self.findings_on(reached, requirements, Verdict.WARN, Verdict.UNKNOWN),
            misfits=misfits,
            in_maintenance=tuple(runner for runner in reached if runner.maintenance),
        )

    def _choose_label(
        self, requirements: Sequence[Requirement], wanted: Sequence[Runner], unwanted: set[Runner]
    ) -> str | None:
        """Returns, of the labels that no unwanted runner has, the one that keeps most runners, then most sure ones."""
        barred = {label.lower() for runner in unwanted for label in runner.labels}
        kept: Counter[str] = Counter()
        sure: Counter[str] = Counter()
        spelling: dict[str, str] = {}
        for runner in wanted:
            findings = (finding for each in requirements for finding in self._judge(each, runner.host))
            is_sure = all(finding.verdict is Verdict.OK for finding in findings)
            for key, label in {label.lower(): label for label in runner.labels}.items():
                if key not in barred:
                    spelling.setdefault(key, label)
                    kept[key] += 1
                    sure[key] += is_sure
        return spelling[min(kept, key=lambda key: (-kept[key], -sure[key], key))] if kept else None

    def findings_on(
        self, runners: Sequence[Runner], requirements: Sequence[Requirement], *verdicts: Verdict
    ) -> RunnersByFinding:
        """Returns the findings with one of these verdicts. Like runners share each."""
        by_host: dict[Host, list[Runner]] = {}
        for runner in runners:
            by_host.setdefault(runner.host, []).append(runner)
        found: dict[tuple[Requirement, Finding], list[Runner]] = {}
        for requirement, (host, alike) in itertools.product(requirements, by_host.items()):
            for finding in self._judge(requirement, host):
                if finding.verdict in verdicts:
                    found.setdefault((requirement, finding), []).extend(alike)
        return found


# What routing says. Like runners and like cells share a finding.


def routing_findings(plan: Plan) -> list[Finding]:
    """Returns what there is to say of each route."""
    alike: dict[tuple[Target, Selector | None, Route], list[Cell]] = {}
    for cell, branches in plan.branches.items():
        for selector, route in branches.items():
            alike.setdefault((cell.target, selector, route), []).append(cell)
    groups = (_RouteFindings(cells, selector, route, plan.fleet) for (_, selector, route), cells in alike.items())
    return list(dict.fromkeys(finding for group in groups for finding in group.findings()))


def untracked_runner(subject: str, selector: Selector, fleet: Fleet) -> Finding:
    message = f"{subject} runs on {selector}, which matches no tracked runner"
    if fleet.runners and (labels := fleet.unknown_labels(selector)):
        message += f" (none has the label {', '.join(labels)})"
    fix = "run `ci-matrix sync`, or describe the runner in a file, with all of its labels and its group"
    return Finding.of("untracked-runner", Verdict.UNKNOWN, message, fix)


def observed_notes(subject: str, variants: Sequence[JobVariant]) -> Iterator[Finding]:
    """Yields a note, with the date, if a run has told what the files do not of these variants of a job."""
    seen = {f"the runner {each.selector}": each.seen_on for each in variants if each.seen_on}
    requirements = (each for variant in variants for each in variant.requirements)
    seen |= {str(each.software): each.seen_on for each in requirements if each.seen_on and each.software}
    if seen:
        message = f"{subject} was observed on {max(seen.values())} with {name_some(list(seen), 5)}"
        yield Finding.of(
            OBSERVED, Verdict.OK, message, evidence=f"the files do not tell that, and {OBSERVED_FILE} does"
        )


def in_maintenance(subject: str, runners: Sequence[Runner]) -> Finding:
    message = f"{subject} can still land on {name_some(runners)}, in maintenance ({runners[0].maintenance})"
    fix = "take the runner offline on GitHub, or give a working runner a label that it lacks"
    return Finding.of("maintenance", Verdict.WARN, message, fix, runner=runners[0].name)


class _RouteFindings:
    """The findings of the cells of one target that share a route."""

    def __init__(self, cells: Sequence[Cell], selector: Selector | None, route: Route, fleet: Fleet) -> None:
        self.cell, self.selector, self.route, self.fleet = cells[0], selector, route, fleet
        self.title = self.cell.title if len(cells) == 1 else f"{self.cell.job_id} ({len(cells)} rows)"

    def findings(self) -> Iterator[Finding]:
        route = self.route
        if route.outcome is RouteKind.COMPUTED:
            yield self._computed()
        elif route.outcome is RouteKind.UNTRACKED:
            yield self._untracked()
        elif route.outcome is RouteKind.NONE_FITS:
            yield from self._judged(route.misfits, f"{self.title} has no runner that fits. On")
        elif route.outcome is RouteKind.INSEPARABLE:
            yield self._inseparable()
        if route.label:
            yield self._routed()
        yield from map(self._placed, observed_notes(self.title, self.cell.variants))
        yield from self._judged(route.warnings, f"{self.title} on")
        for requirement in self.cell.requirements[self.selector]:
            if (unpinned := requirement.unpinned) and not requirement.silences(unpinned):
                yield self._placed(replace(unpinned, message=f"{self.title}: {unpinned.message}"), requirement)
        if route.in_maintenance:
            finding = in_maintenance(self.title, route.in_maintenance)
            yield self._placed(replace(finding, message=f"{finding.message}, where preflight will stop it"))

    def _computed(self) -> Finding:
        if self.cell.job.calls_workflow:
            message = f"{self.title} calls a workflow that chooses its own runners, so nothing is checked"
        else:
            message = f"{self.title} has a runs-on that is computed at run time, so only preflight checks it"
        fix = "run `ci-matrix sync`, or add `candidates:` with the labels of the runners that it can land on"
        return self._placed(Finding.of("computed-runs-on", Verdict.UNKNOWN, message, fix))

    def _untracked(self) -> Finding:
        assert self.selector
        finding = untracked_runner(self.title, self.selector, self.fleet)
        comfort = "" if self.cell.job.calls_workflow else "; preflight still checks the machine"
        return self._placed(replace(finding, message=finding.message + comfort))

    def _inseparable(self) -> Finding:
        route = self.route
        (requirement, misfit), unfit = next(iter(route.misfits.items()))
        message = (
            f"{self.title} fits {name_some(route.reached)} but could land on {name_some(route.avoided)}, "
            f"and nothing keeps it off. On {name_some(unfit)}: {self._about(requirement, misfit)}"
        )
        if self.cell.runs_on and not self.cell.job.calls_workflow:
            where = route.reached[0].file if len(route.reached) == 1 else "their runner files"
            fix = f"add the label {self._new_label()} to {name_some(route.reached)}, on GitHub and in {where}"
        else:
            fix = "send the job only to runners that fit, and list their labels in `candidates:`"
        fix += f"; or, on {name_some(unfit)}, {misfit.fix}"
        finding = Finding.of("no-separating-label", Verdict.MISMATCH, message, fix, evidence=misfit.evidence)
        return self._placed(replace(finding, runner=unfit[0].name), requirement)

    def _new_label(self) -> str:
        """Returns a name that says what the fitting runners have in common."""
        hosts = [runner.host for runner in self.route.reached]
        series = [(host.driver or "").split(".")[:2] for host in hosts]
        common = next(series[0][:n] for n in (2, 1, 0) if all(s[:n] == series[0][:n] for s in series))
        label = f"{hosts[0].kind}-{'.'.join(common)}"
        is_shared = any(
            label in map(str.lower, runner.labels) or (runner.host.driver or "").split(".")[: len(common)] == common
            for runner in self.route.avoided
        )
        if not is_shared:
            return label
        taken = {label.lower() for runner in self.route.avoided for label in runner.labels}
        label = f"fits-{self.cell.name}"
        while label.lower() in taken:
            label += "-too"
        return label

    def _routed(self) -> Finding:
        route = self.route
        reasons = [self._about(requirement, misfit) for requirement, misfit in route.misfits]
        reasons += [f"in maintenance: {r.maintenance}" for r in route.avoided if r.maintenance]
        message = (
            f"{self.title} gets the label {route.label}, which keeps it on {name_some(route.reached)} "
            f"and off {name_some(route.avoided)}"
        )
        return self._placed(
            Finding.of("routed", Verdict.OK, message, evidence=reasons[0], runner=route.avoided[0].name)
        )

    def _judged(self, found: RunnersByFinding, lead: str) -> Iterator[Finding]:
        by_runner = ((one, finding, runners) for (one, finding), runners in found.items() if finding != one.unpinned)
        for requirement, finding, runners in itertools.islice(by_runner, MOST_FINDINGS):
            message = f"{lead} {name_some(runners)}: {self._about(requirement, finding)}"
            yield self._placed(replace(finding, message=message, runner=runners[0].name), requirement)

    def _about(self, requirement: Requirement, finding: Finding) -> str:
        """Returns a finding's message with what it is about, unless that is the target's own image."""
        is_written_image = requirement.image == self.cell.needs.image and not (requirement.wheel or requirement.seen_on)
        is_own = not requirement.title or is_written_image
        return finding.message if is_own else f"{finding.message} ({requirement.title})"

    def _placed(self, finding: Finding, requirement: Requirement | None = None) -> Finding:
        # Routes are shared, so an equal requirement may be another job's, which has its own line.
        own = next((each for each in self.cell.requirements[self.selector] if each == requirement), None)
        place = (own and own.place) or self.cell.place
        image = (requirement or self.cell.needs).image
        return replace(finding, file=place.source.name, line=place.line, image=image)
