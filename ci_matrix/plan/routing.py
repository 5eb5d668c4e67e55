"""Sends each cell only where it can run.

`runs-on` is an AND of labels with no NOT, so the only way to keep a job off a runner is to ask for a label
that the runner lacks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ci_matrix.core.findings import Verdict, worst
from ci_matrix.plan.cells import Cell, cells_of
from ci_matrix.plan.fleet import Fleet, Selector
from ci_matrix.project.model import Project, Runner
from ci_matrix.vendors.fit import judge_fit
from ci_matrix.vendors.model import Host, Judgement, Needs, TeamRule


class Outcome(Enum):
    ROUTED = auto()
    COMPUTED = auto()  # only the run can tell where it goes
    UNTRACKED = auto()  # no runner file matches
    NONE_FITS = auto()
    INSEPARABLE = auto()  # some fit, and no label keeps it off the others


@dataclass(frozen=True, eq=False)
class Route:
    outcome: Outcome
    runs_on: Selector | None = None  # with the added label
    label: str | None = None
    reached: tuple[Runner, ...] = ()  # those that may get the job; for INSEPARABLE, those that should
    avoided: tuple[Runner, ...] = ()  # those that match, and do not fit or are in maintenance
    doubts: Mapping[Judgement, Sequence[Runner]] = field(default_factory=dict)  # warnings and unknowns, of `reached`
    misfits: Mapping[Judgement, Sequence[Runner]] = field(default_factory=dict)  # mismatches, of `avoided`
    resting: tuple[Runner, ...] = ()  # in maintenance, and still among `reached`

    @property
    def is_refused(self) -> bool:
        return self.outcome in (Outcome.NONE_FITS, Outcome.INSEPARABLE)

    @property
    def verdict(self) -> Verdict:
        if self.outcome is not Outcome.ROUTED:
            return Verdict.MISMATCH if self.is_refused else Verdict.UNKNOWN
        doubts = [judgement.verdict for judgement in self.doubts]
        return worst([*doubts, Verdict.WARN] if self.resting else doubts)


@dataclass(frozen=True, eq=False)
class Plan:
    project: Project
    fleet: Fleet
    routes: Mapping[Cell, Route]

    @property
    def is_refused(self) -> bool:
        return any(route.is_refused for route in self.routes.values())


def make_plan(project: Project) -> Plan:
    router = _Router(Fleet(project.runners), project.team_rules)
    return Plan(project, router.fleet, {cell: router.route(cell) for cell in cells_of(project)})


class _Router:
    """Remembers its answers: a large fleet has few kinds of host, and many jobs ask for the same."""

    def __init__(self, fleet: Fleet, team_rules: Sequence[TeamRule]) -> None:
        self.fleet = fleet
        self._team_rules = team_rules
        self._routes: dict[tuple[Selector, Needs, bool], Route] = {}
        self._judgements: dict[tuple[Needs, Host], list[Judgement]] = {}

    def route(self, cell: Cell) -> Route:
        if cell.selector is None:
            return Route(Outcome.COMPUTED)
        # A called workflow chooses its own runners, and an expression cannot safely be added to.
        key = (cell.selector, cell.needs, cell.runs_on is not None and not cell.job.calls_workflow)
        if key not in self._routes:
            self._routes[key] = self._route(*key)
        return self._routes[key]

    def _route(self, selector: Selector, needs: Needs, can_add_label: bool) -> Route:
        matching = self.fleet.matching(selector)
        if not matching:
            return Route(Outcome.UNTRACKED, selector)
        misfits = self._having(matching, needs, (Verdict.MISMATCH,))
        unfit = {runner for runners in misfits.values() for runner in runners}
        fitting = tuple(runner for runner in matching if runner not in unfit)
        if not fitting:
            return Route(Outcome.NONE_FITS, selector, avoided=matching, misfits=misfits)
        working = tuple(runner for runner in fitting if not runner.maintenance)
        label = None
        if can_add_label and len(working) < len(matching):
            label = self._choose_label(needs, working, set(matching) - set(working))
            if unfit and not label:  # a runner in maintenance is only to be avoided where that can be done
                label = self._choose_label(needs, working, unfit) or self._choose_label(needs, fitting, unfit)
        if unfit and not label:
            avoided = tuple(runner for runner in matching if runner in unfit)
            return Route(Outcome.INSEPARABLE, selector, None, working or fitting, avoided, misfits=misfits)
        runs_on = replace(selector, labels=(*selector.labels, label)) if label else selector
        reached = self.fleet.matching(runs_on)
        kept = set(reached)
        return Route(
            Outcome.ROUTED,
            runs_on,
            label,
            reached,
            avoided=tuple(r for r in matching if r not in kept and (r in unfit or r.maintenance)),
            doubts=self._having(reached, needs, (Verdict.WARN, Verdict.UNKNOWN)),
            misfits=misfits,
            resting=tuple(runner for runner in reached if runner.maintenance),
        )

    def _choose_label(self, needs: Needs, wanted: Sequence[Runner], unwanted: set[Runner]) -> str | None:
        """Of the labels that no unwanted runner has: the one that keeps most runners, then most sure ones."""
        barred = {label.lower() for runner in unwanted for label in runner.labels}
        kept: Counter[str] = Counter()
        sure: Counter[str] = Counter()
        spelling: dict[str, str] = {}
        for runner in wanted:
            is_sure = all(j.verdict is Verdict.OK for j in self._judge(needs, runner.host))
            for key, label in {label.lower(): label for label in runner.labels}.items():
                if key not in barred:
                    spelling.setdefault(key, label)
                    kept[key] += 1
                    sure[key] += is_sure
        return spelling[min(kept, key=lambda key: (-kept[key], -sure[key], key))] if kept else None

    def _having(
        self, runners: Sequence[Runner], needs: Needs, verdicts: tuple[Verdict, ...]
    ) -> dict[Judgement, list[Runner]]:
        by_host: dict[Host, list[Runner]] = {}
        for runner in runners:
            by_host.setdefault(runner.host, []).append(runner)
        found: dict[Judgement, list[Runner]] = {}
        for host, alike in by_host.items():
            for judgement in self._judge(needs, host):
                if judgement.verdict in verdicts:
                    found.setdefault(judgement, []).extend(alike)
        return found

    def _judge(self, needs: Needs, host: Host) -> list[Judgement]:
        if (needs, host) not in self._judgements:
            self._judgements[needs, host] = judge_fit(needs, host, self._team_rules)
        return self._judgements[needs, host]
