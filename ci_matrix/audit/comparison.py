"""Compares a hand-written job's software with the runners that could take it, as routing would with no label to add."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ci_matrix.audit.coverage import Obstacle
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.fleet.findings import MOST_FINDINGS, in_maintenance, untracked_runner
from ci_matrix.fleet.routing import Route, Router
from ci_matrix.fleet.wants import Want, wants_of
from ci_matrix.project.fields import is_computed
from ci_matrix.registry.client import Inspection
from ci_matrix.vendors.model import Needs
from ci_matrix.workflows.analyser import FoundJob, Site
from ci_matrix.workflows.places import Place
from ci_matrix.workflows.runners import name_some

_STATE_IT = "give ci-matrix's action its `software`, or let preflight check it at run time"


class Comparison:
    """That of one site of a job."""

    def __init__(self, job: FoundJob, site: Site, router: Router, inspected: Mapping[str, Inspection]) -> None:
        self._job, self._selector, self._router, self._inspected = job, site.selector, router, inspected
        self._named = wants_of(site)
        self._wants = tuple(
            inspected[w.image].applied_to(w) if w.image and w.image in inspected else w for w in self._named
        )
        self._runners = router.fleet.matching(site.selector) if site.selector else ()

    @property
    def route(self) -> Route:
        return self._router.route(self._selector, self._wants or (Want(Needs(), None),), False)

    @property
    def obstacle(self) -> Obstacle | None:
        """What kept the software from being compared with a runner's versions."""
        if not self._selector:
            return Obstacle.COMPUTED_RUNNER
        if not self._runners:
            return Obstacle.NO_RUNNER_FILE
        if not any(want.has_release for want in self._wants):
            if any(want.unpinned for want in self._wants):
                return Obstacle.UNPINNED_TORCH
            if any(want.wheel and want.needs.software for want in self._wants):
                return Obstacle.UNTOLD_WHEEL
            if any(want.image and "$" not in want.image for want in self._wants):
                return Obstacle.UNTOLD_IMAGE
            return Obstacle.COMPUTED_SOFTWARE if self._wants else Obstacle.NO_SOFTWARE
        has_versions = any(runner.host.driver or runner.host.firmware for runner in self._runners)
        return None if has_versions or self.route.is_refused else Obstacle.NO_VERSIONS

    def findings(self) -> Iterator[tuple[Place, Finding]]:
        yield from self._of_the_runner()
        for named, want in zip(self._named, self._wants, strict=True):
            assert isinstance(want.place, Place)
            inspection = self._inspected.get(want.image or "")
            finding = (inspection and inspection.judgement(named.needs.software)) or want.unpinned or _untold(want)
            for each in (*filter(None, [finding]), *self._misfits(want)):
                yield want.place, replace(each, image=want.image)

    def _of_the_runner(self) -> Iterator[tuple[Place, Finding]]:
        """Those that only say what was not covered are notes, which `--strict` lets pass."""
        job, fleet = self._job, self._router.fleet
        node = job.node.get("uses") or job.node.get("runs-on") or job.key
        place = Place.at(node)
        if job.calls_workflow and not (self._selector and self._wants):
            yield place, _unresolved(f"the workflow {node.text}", "audit that file, with this project's runners/")
        elif not self._selector:
            typed = " ".join(each.text for each in node.walk() if each.text and is_computed(each.text))
            yield place, _unresolved(f"the runs-on {typed}", "let preflight check the machine at run time")
        elif fleet.runners and not self._runners:
            yield place, replace(untracked_runner(job.id, self._selector, fleet), level=Level.NOTE)
        elif self._runners and not self._wants:
            message = f"{job.id} was not seen to use an image or install a wheel, so nothing was compared"
            yield Place.at(job.key), Finding("unknown-software", Level.NOTE, Verdict.UNKNOWN, message, _STATE_IT)
        if resting := self.route.in_maintenance:
            yield place, replace(in_maintenance(job.id, resting), level=Level.NOTE)

    def _misfits(self, want: Want) -> Iterator[Finding]:
        found = [
            pair
            for verdicts in ([Verdict.MISMATCH], [Verdict.WARN, Verdict.UNKNOWN])
            for pair in self._router.findings_on(self._runners, [want], *verdicts).items()
        ]
        for (_, finding), runners in found[:MOST_FINDINGS]:
            if finding.rule != "unknown-software" and finding != want.unpinned:  # those are said once, for any runner
                message = f"on {name_some(runners)}, which could take the job: {finding.message}"
                message += f" ({want.title})" if want.wheel else ""
                yield replace(finding, message=message, runner=runners[0].name)


def _untold(want: Want) -> Finding | None:
    if want.has_release or want.may_be_untold:
        return None
    kind = want.needs.software.kind if want.needs.software else "accelerator"
    if "$" in want.title:
        return _unresolved(want.title, _STATE_IT)
    if want.wheel and want.wheel.is_unknown:
        return _unresolved(f"the index or build of {want.title}", _STATE_IT)
    if want.image:
        message = f"the {kind} release in {want.image} cannot be told from its name"
        fix = "run `ci-matrix audit --inspect`, or record its `software:` under `images:` in ci-matrix.yaml"
    else:
        message = f"the {kind} release of {want.title or 'the software that the job states'} cannot be told"
        fix = "name a build that has its release in its version or index, or let preflight check it at run time"
    return Finding.of("unknown-release", Verdict.UNKNOWN, message, fix)


def _unresolved(what: str, fix: str) -> Finding:
    message = f"{' '.join(what.split())[:300]} could not be resolved, so it was not checked"
    return Finding.of("unresolved", Verdict.UNKNOWN, message, fix)
