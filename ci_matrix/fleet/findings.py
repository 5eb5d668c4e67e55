"""The findings of routing. Like runners and like cells share a finding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan, Route, RouteKind, RunnersByFinding
from ci_matrix.fleet.wants import Want
from ci_matrix.project.model import Runner, Target
from ci_matrix.workflows.runners import Fleet, Selector, name_some

MOST_FINDINGS = 10  # of one job's software on its runners; `check-firmware --all` has the rest


def routing_findings(plan: Plan) -> list[Finding]:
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
    fix = "describe the runner in runners/NAME.yaml, with all of its labels and its group"
    return Finding.of("untracked-runner", Verdict.UNKNOWN, message, fix)


def in_maintenance(subject: str, runners: Sequence[Runner]) -> Finding:
    message = f"{subject} can still land on {name_some(runners)}, in maintenance ({runners[0].maintenance})"
    fix = "take the runner offline on GitHub, or give a working runner a label that it lacks"
    return Finding.of("maintenance", Verdict.WARN, message, fix, runner=runners[0].name)


class _RouteFindings:
    """Those of the cells of one target that share a route."""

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
        yield from self._judged(route.doubts, f"{self.title} on")
        for want in self.cell.wants[self.selector]:
            if (unpinned := want.unpinned) and not (want.silenced_at and want.silenced_at.ignores(unpinned.rule)):
                yield self._placed(replace(unpinned, message=f"{self.title}: {unpinned.message}"), want)
        if route.in_maintenance:
            finding = in_maintenance(self.title, route.in_maintenance)
            yield self._placed(replace(finding, message=f"{finding.message}, where preflight will stop it"))

    def _computed(self) -> Finding:
        if self.cell.job.calls_workflow:
            message = f"{self.title} calls a workflow that chooses its own runners, so nothing is checked"
        else:
            message = f"{self.title} has a runs-on that is computed at run time, so only preflight checks it"
        fix = "add `candidates:` with the labels of the runners that it can land on"
        return self._placed(Finding.of("computed-runs-on", Verdict.UNKNOWN, message, fix))

    def _untracked(self) -> Finding:
        assert self.selector
        finding = untracked_runner(self.title, self.selector, self.fleet)
        comfort = "" if self.cell.job.calls_workflow else "; preflight still checks the machine"
        return self._placed(replace(finding, message=finding.message + comfort))

    def _inseparable(self) -> Finding:
        route = self.route
        (want, misfit), unfit = next(iter(route.misfits.items()))
        message = (
            f"{self.title} fits {name_some(route.reached)} but could land on {name_some(route.avoided)}, "
            f"and nothing keeps it off. On {name_some(unfit)}: {self._about(want, misfit)}"
        )
        if self.cell.runs_on and not self.cell.job.calls_workflow:
            where = route.reached[0].file if len(route.reached) == 1 else "their runner files"
            fix = f"add the label {self._new_label()} to {name_some(route.reached)}, on GitHub and in {where}"
        else:
            fix = "send the job only to runners that fit, and list their labels in `candidates:`"
        fix += f"; or, on {name_some(unfit)}, {misfit.fix}"
        finding = Finding.of("no-separating-label", Verdict.MISMATCH, message, fix, evidence=misfit.evidence)
        return self._placed(replace(finding, runner=unfit[0].name), want)

    def _new_label(self) -> str:
        """A name that says what the fitting runners have in common."""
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
        reasons = [self._about(want, misfit) for want, misfit in route.misfits]
        reasons += [f"in maintenance: {r.maintenance}" for r in route.avoided if r.maintenance]
        message = (
            f"{self.title} gets the label {route.label}, which keeps it on {name_some(route.reached)} "
            f"and off {name_some(route.avoided)}"
        )
        return self._placed(
            Finding.of("routed", Verdict.OK, message, evidence=reasons[0], runner=route.avoided[0].name)
        )

    def _judged(self, found: RunnersByFinding, lead: str) -> Iterator[Finding]:
        by_runner = ((want, finding, runners) for (want, finding), runners in found.items() if finding != want.unpinned)
        for want, finding, runners in itertools.islice(by_runner, MOST_FINDINGS):
            message = f"{lead} {name_some(runners)}: {self._about(want, finding)}"
            yield self._placed(replace(finding, message=message, runner=runners[0].name), want)

    def _about(self, want: Want, finding: Finding) -> str:
        """It names what it is about, unless that is the target's own image."""
        is_own = not want.title or (self.cell.image and self.cell.image.reference == want.image and not want.wheel)
        return finding.message if is_own else f"{finding.message} ({want.title})"

    def _placed(self, finding: Finding, want: Want | None = None) -> Finding:
        # Routes are shared, so an equal want may be another job's, which has its own line.
        own = next((each for each in self.cell.wants[self.selector] if each == want), None)
        place = (own and own.place) or self.cell.place
        image = want.image if want else self.cell.image.reference if self.cell.image else None
        return replace(finding, file=place.source.name, line=place.line, image=image)
