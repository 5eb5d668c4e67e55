"""What routing has to say, in words. Like runners and like cells share a finding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict, level_of
from ci_matrix.plan.cells import Cell
from ci_matrix.plan.fleet import Fleet, name_some
from ci_matrix.plan.routing import Outcome, Plan, Route
from ci_matrix.project.model import Runner
from ci_matrix.vendors.model import Judgement

_MOST_JUDGEMENTS = 10  # of one cell; `check-firmware --all` has the rest


def routing_findings(plan: Plan) -> list[Finding]:
    alike: dict[object, list[Cell]] = {}
    for cell, route in plan.routes.items():
        alike.setdefault((cell.target, cell.image, route.outcome, cell.selector and route), []).append(cell)
    return [
        finding for cells in alike.values() for finding in _Speaker(cells, plan.routes[cells[0]], plan.fleet).findings()
    ]


class _Speaker:
    """Speaks for the cells of one target that share an image and a route."""

    def __init__(self, cells: Sequence[Cell], route: Route, fleet: Fleet) -> None:
        self.cell, self.route, self.fleet = cells[0], route, fleet
        self.title = self.cell.title if len(cells) == 1 else f"{self.cell.job_id} ({len(cells)} rows)"

    def findings(self) -> Iterator[Finding]:
        route = self.route
        if route.outcome is Outcome.COMPUTED:
            yield self._computed()
        elif route.outcome is Outcome.UNTRACKED:
            yield self._untracked()
        elif route.outcome is Outcome.NONE_FITS:
            yield from self._judged(route.misfits, f"{self.title} has no runner that fits. On")
        elif route.outcome is Outcome.INSEPARABLE:
            yield self._inseparable()
        if route.label:
            yield self._routed()
        yield from self._judged(route.doubts, f"{self.title} on")
        if route.resting:
            message = (
                f"{self.title} can still land on {name_some(route.resting)}, in maintenance "
                f"({route.resting[0].maintenance}), where preflight will stop it"
            )
            fix = "take the runner offline on GitHub, or give a working runner a label that it lacks"
            yield self._finding("maintenance", Verdict.WARN, message, fix, runners=route.resting)

    def _computed(self) -> Finding:
        if self.cell.job.calls_workflow:
            message = f"{self.title} calls a workflow that chooses its own runners, so nothing is checked"
        else:
            message = f"{self.title} has a runs-on that is computed at run time, so only preflight checks it"
        fix = "add `candidates:` with the labels of the runners that it can land on"
        return self._finding("computed-runs-on", Verdict.UNKNOWN, message, fix)

    def _untracked(self) -> Finding:
        assert self.cell.selector
        message = f"{self.title} runs on {self.cell.selector}, which matches no tracked runner"
        if self.fleet.runners and (labels := self.fleet.unknown_labels(self.cell.selector)):
            message += f" (none has the label {', '.join(labels)})"
        if not self.cell.job.calls_workflow:
            message += "; preflight still checks the machine"
        fix = "describe the runner in runners/NAME.yaml, with all of its labels and its group"
        return self._finding("untracked-runner", Verdict.UNKNOWN, message, fix)

    def _inseparable(self) -> Finding:
        route = self.route
        judgement, unfit = next(iter(route.misfits.items()))
        message = (
            f"{self.title} fits {name_some(route.reached)} but could land on {name_some(route.avoided)}, "
            f"and nothing keeps it off. On {name_some(unfit)}: {judgement.reason}"
        )
        if self.cell.runs_on and not self.cell.job.calls_workflow:
            where = route.reached[0].file if len(route.reached) == 1 else "their runner files"
            fix = f"add the label {self._new_label()} to {name_some(route.reached)}, on GitHub and in {where}"
        else:
            fix = "send the job only to runners that fit, and list their labels in `candidates:`"
        fix += f"; or, on {name_some(unfit)}, {judgement.fix}"
        return self._finding("no-separating-label", Verdict.MISMATCH, message, fix, judgement.evidence, unfit)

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
        reasons = [judgement.reason for judgement in route.misfits]
        reasons += [f"in maintenance: {r.maintenance}" for r in route.avoided if r.maintenance]
        message = (
            f"{self.title} gets the label {route.label}, which keeps it on {name_some(route.reached)} "
            f"and off {name_some(route.avoided)}"
        )
        return self._finding("routed", Verdict.OK, message, "", reasons[0], route.avoided)

    def _judged(self, judgements: Mapping[Judgement, Sequence[Runner]], lead: str) -> Iterator[Finding]:
        for judgement, runners in list(judgements.items())[:_MOST_JUDGEMENTS]:
            message = f"{lead} {name_some(runners)}: {judgement.reason}"
            yield self._finding(judgement.rule, judgement.verdict, message, judgement.fix, judgement.evidence, runners)

    def _finding(
        self,
        rule: str,
        verdict: Verdict,
        message: str,
        fix: str,
        evidence: str | None = None,
        runners: Sequence[Runner] = (),
    ) -> Finding:
        place, image = self.cell.place, self.cell.image
        return Finding(
            rule,
            level_of(verdict),
            verdict,
            message,
            fix,
            evidence,
            file=place.source.name,
            line=place.line,
            runner=runners[0].name if runners else None,
            image=image.reference if image else None,
        )
