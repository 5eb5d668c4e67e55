"""Audits the accelerator jobs of hand-written workflows: whether their software fits, and what would end a hang.

It reads no file and asks no server.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from ci_matrix.agent.steps import IN_PARALLEL
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.core.words import name_some
from ci_matrix.fleet.registries import Inspection
from ci_matrix.fleet.routing import (
    MOST_FINDINGS,
    OBSERVED,
    Route,
    Router,
    in_maintenance,
    observed_notes,
    untracked_runner,
)
from ci_matrix.project.workflow_syntax import can_have_scripts, is_computed, step_minutes_problem, steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import TeamRule
from ci_matrix.workflows.analyser import FoundJob, JobVariant
from ci_matrix.workflows.guarding import (
    WRAPPED_PREFIX,
    is_guarded,
    runs_on_windows,
    steps_taken_for_background,
    unguarded_steps,
)
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.requirements import Requirement
from ci_matrix.workflows.runners import Fleet

# The same words about another job tell nothing new.
_ONCE_IN_A_FILE = ("unresolved", "unknown-release", "inspect", "unjudged-package")
SAID_ONCE = ("no-timeout", "no-hang-protection")  # a repository has these in nearly all of its jobs, or in none
_LEVELS = (Level.ERROR, Level.WARNING, Level.NOTE)
_MAX_JOB_MINUTES = 5 * 24 * 60  # on a self-hosted runner
_STATE_IT = "run `ci-matrix sync`, give ci-matrix's action its `software`, or let preflight check it at run time"
_RECORD = "give `ci-matrix check-firmware NAME --from FILE --update` the output of each runner's tool"
_GUARD = "add ci-matrix's action as the first step, or run `ci-matrix hook install` on the runners"


class Obstacle(Enum):
    """Why a job was not compared."""

    NO_RUNNER_FILE = "no runner file matches its labels"
    NO_VERSIONS = "its runners' files have no versions"
    UNTOLD_IMAGE = "its image's name tells no release"
    UNPINNED_TORCH = "its torch is not pinned"
    UNTOLD_WHEEL = "its wheel's version and index tell no release"
    NO_SOFTWARE = "it was not seen to use an image or install a wheel"
    COMPUTED_SOFTWARE = "only the run can tell its software"
    COMPUTED_RUNNER = "only the run can tell its runner"


@dataclass(frozen=True)
class JobCoverage:
    """Whether a job was compared with a runner, and is guarded."""

    file: str
    line: int
    id: str
    verdict: Verdict  # of its software on its runners: the worst of its rows and branches
    obstacle: Obstacle | None  # None once any of its rows or branches was compared
    cure: str | None  # a change that is enough to have it compared
    is_guarded: bool
    can_be_guarded: bool

    def to_json(self) -> dict[str, Any]:
        entry = {"file": self.file, "line": self.line, "id": self.id, "verdict": self.verdict}
        reason = {"reason": self.obstacle.value} if self.obstacle else {}
        return {**entry, "compared": not self.obstacle, "guarded": self.is_guarded, **reason}


@dataclass(frozen=True)
class Audit:
    groups: list[list[Finding]]  # like findings together, errors first
    jobs: list[JobCoverage]

    @property
    def findings(self) -> list[Finding]:
        return [finding for group in self.groups for finding in group]

    @property
    def totals(self) -> dict[str, int]:
        compared = sum(not job.obstacle for job in self.jobs)
        return {"compared": compared, "guarded": sum(job.is_guarded for job in self.jobs)}

    @property
    def of_software(self) -> list[Finding]:
        """Returns what is or may be wrong with the jobs' software, and where that was observed."""
        found = (each for each in self.findings if each.rule not in (*SAID_ONCE, "invalid-timeout", "unguarded-step"))
        return [each for each in found if each.verdict in (Verdict.MISMATCH, Verdict.WARN) or each.rule == OBSERVED]

    def next_step(self, *, is_synced: bool) -> str | None:
        """Returns the next thing to do, as a sentence. It gives a number only where that one change is enough."""
        left = [job for job in self.jobs if job.obstacle]
        if left and not is_synced:
            return (
                f"For the {len(left):,} not compared, `ci-matrix sync` looks in recent runs for runners and software."
            )
        changes = Counter(("compare", job.cure) for job in left if job.cure)
        changes["guard", _GUARD] = sum(job.can_be_guarded and not job.is_guarded for job in self.jobs)
        (verb, change), number = max(changes.items(), key=lambda pair: (pair[0][0] == "compare", pair[1]))
        return f"To {verb} {number:,} more, {change}." if number else None


def audit(
    jobs: Sequence[FoundJob], fleet: Fleet, team_rules: Sequence[TeamRule], inspected: Mapping[str, Inspection]
) -> Audit:
    """Returns the findings of these jobs, and how far each was covered."""
    router = Router(fleet, team_rules)
    findings: dict[Finding, Finding] = {}
    coverage = []
    for job in jobs:
        comparisons = [_Comparison(job, variant, router, inspected) for variant in dict.fromkeys(job.variants)]
        coverage.append(_coverage(job, comparisons))
        if "accelerator" in job.node.entries:  # a source for render, which checks it
            continue
        notes = [(Place.at(job.key), note) for note in observed_notes(job.id, job.variants)]
        compared = (each for one in comparisons for each in one.findings())
        for place, finding in (*_hang_findings(job), *compared, *notes):
            if not place.ignores(finding.rule):
                placed = replace(finding, file=place.source.name, line=place.line)
                findings.setdefault(replace(placed, line=None) if finding.rule in _ONCE_IN_A_FILE else placed, placed)
    return Audit(_grouped(findings.values()), coverage)


def _coverage(job: FoundJob, comparisons: Sequence[_Comparison]) -> JobCoverage:
    obstacles = {one.obstacle for one in comparisons}
    return JobCoverage(
        file=job.workflow.source.name,
        line=job.key.line,
        id=job.id,
        verdict=worst(one.route.verdict for one in comparisons),
        obstacle=None if None in obstacles else next(each for each in Obstacle if each in obstacles),
        cure=next(filter(None, (one.cure for one in comparisons)), None),
        is_guarded=is_guarded(job.workflow, job.node) or ("accelerator" in job.node.entries and _can_be_guarded(job)),
        can_be_guarded=_can_be_guarded(job),
    )


def _grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups the findings that have one rule, one reason and one fix. What is wrong comes before what is unknown."""

    def order(one: Finding) -> tuple[object, ...]:
        return _LEVELS.index(one.level), one.rule in SAID_ONCE, one.verdict is Verdict.UNKNOWN, one.file, one.line

    groups: dict[object, list[Finding]] = {}
    for each in sorted(findings, key=order):
        groups.setdefault((each.level, each.rule, each.evidence, each.fix), []).append(each)
    return list(groups.values())


# Software against runners


class _Comparison:
    """Compares one variant of a job with the runners that could take it, as routing would with no label to add."""

    def __init__(self, job: FoundJob, variant: JobVariant, router: Router, inspected: Mapping[str, Inspection]) -> None:
        self._job, self._selector, self._router, self._inspected = job, variant.selector, router, inspected
        self._named, self._unjudged = variant.requirements, variant.unjudged
        self._requirements = tuple(
            inspected[each.image].applied_to(each) if each.image and each.image in inspected else each
            for each in self._named
        )
        self._runners = router.fleet.matching(variant.selector) if variant.selector else ()

    @property
    def route(self) -> Route:
        return self._router.route(self._selector, self._requirements or (Requirement(),), False)

    @property
    def obstacle(self) -> Obstacle | None:
        """Returns what kept the software from being compared with a runner's versions."""
        if not self._selector:
            return Obstacle.COMPUTED_RUNNER
        if not self._runners:
            return Obstacle.NO_RUNNER_FILE
        if not any(one.has_release for one in self._requirements):
            if any(one.unpinned for one in self._requirements):
                return Obstacle.UNPINNED_TORCH
            if any(one.wheel and one.software for one in self._requirements):
                return Obstacle.UNTOLD_WHEEL
            if any(one.image and "$" not in one.image for one in self._requirements):
                return Obstacle.UNTOLD_IMAGE
            return Obstacle.COMPUTED_SOFTWARE if self._requirements else Obstacle.NO_SOFTWARE
        return None if self._has_versions or self.route.is_refused else Obstacle.NO_VERSIONS

    @property
    def cure(self) -> str | None:
        """Returns a change that removes its obstacle, unless another stands behind that."""
        if self.obstacle is Obstacle.NO_VERSIONS:
            return _RECORD
        return "pin torch" if self.obstacle is Obstacle.UNPINNED_TORCH and self._has_versions else None

    @property
    def _has_versions(self) -> bool:
        return any(runner.host.has_versions for runner in self._runners)

    def findings(self) -> Iterator[tuple[Place, Finding]]:
        yield from self._of_the_runner()
        for package in self._unjudged:
            message = (
                f"{package} is made for an accelerator, and which release it needs is not known, so it was not judged"
            )
            yield Place.at(self._job.key), Finding("unjudged-package", Level.NOTE, Verdict.UNKNOWN, message)
        for named, requirement in zip(self._named, self._requirements, strict=True):
            inspection = self._inspected.get(requirement.image or "")
            own = (inspection and inspection.judgement(named.software)) or requirement.unpinned or _untold(requirement)
            misfits = list(self._misfits(requirement))
            for finding in [own, *misfits] if own else misfits:
                yield requirement.place or Place.at(self._job.key), replace(finding, image=requirement.image)

    def _of_the_runner(self) -> Iterator[tuple[Place, Finding]]:
        """Yields the findings about where the job runs. Those that only say what was not covered are notes."""
        job, fleet = self._job, self._router.fleet
        node = job.node.get("uses") or job.node.get("runs-on") or job.key
        place = Place.at(node)
        if job.calls_workflow and not (self._selector and self._requirements):
            yield (
                place,
                _unresolved(f"the workflow {node.text}", "run `ci-matrix sync`, or audit that file with these runners"),
            )
        elif not self._selector:
            typed = " ".join(each.text for each in node.walk() if each.text and is_computed(each.text))
            yield place, _unresolved(f"the runs-on {typed}", "run `ci-matrix sync`, or let preflight check the machine")
        elif fleet.runners and not self._runners:
            yield place, replace(untracked_runner(job.id, self._selector, fleet), level=Level.NOTE)
        elif self._runners and not self._requirements:
            message = f"on {self._selector}, {job.id} was not seen to use an image or install a wheel to compare"
            yield Place.at(job.key), Finding("unknown-software", Level.NOTE, Verdict.UNKNOWN, message, _STATE_IT)
        if resting := self.route.in_maintenance:
            yield place, replace(in_maintenance(job.id, resting), level=Level.NOTE)

    def _misfits(self, requirement: Requirement) -> Iterator[Finding]:
        found = [
            pair
            for verdicts in ([Verdict.MISMATCH], [Verdict.WARN, Verdict.UNKNOWN])
            for pair in self._router.findings_on(self._runners, [requirement], *verdicts).items()
        ]
        for (_, finding), runners in found[:MOST_FINDINGS]:
            is_said_for_any_runner = finding.rule == "unknown-software" or finding == requirement.unpinned
            if not is_said_for_any_runner:
                message = f"on {name_some(runners)}, which could take the job: {finding.message}"
                message += f" ({requirement.title})" if requirement.wheel or requirement.seen_on else ""
                yield replace(finding, message=message, runner=runners[0].name)


def _untold(requirement: Requirement) -> Finding | None:
    """Returns the finding that a release cannot be told, if that is so and matters."""
    if requirement.has_release or requirement.is_release_known_elsewhere:
        return None
    kind = requirement.software.kind if requirement.software else "accelerator"
    if "$" in requirement.title:
        return _unresolved(requirement.title, _STATE_IT)
    if requirement.wheel and requirement.wheel.is_unknown:
        return _unresolved(f"the index or build of {requirement.title}", _STATE_IT)
    if requirement.image:
        message = f"the {kind} release in {requirement.image} cannot be told from its name"
        fix = "run `ci-matrix audit --inspect`, or record its `software:` under `images:` in ci-matrix.yaml"
    else:
        message = f"the {kind} release of {requirement.title or 'the software that the job states'} cannot be told"
        fix = "name a build that has its release in its version or index, or let preflight check it at run time"
    return Finding.of("unknown-release", Verdict.UNKNOWN, message, fix)


def _unresolved(what: str, fix: str) -> Finding:
    message = f"{' '.join(what.split())[:300]} could not be resolved, so it was not checked"
    return Finding.of("unresolved", Verdict.UNKNOWN, message, fix)


# Hangs


def _hang_findings(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    if not job.calls_workflow:
        yield from _timeouts(job)
        yield from _guard(job)


def _can_be_guarded(job: FoundJob) -> bool:
    """Says whether the job has steps that the guard can wrap: `run:` steps or local actions, and not on Windows."""
    is_windows = runs_on_windows(job.workflow, job.node, (variant.selector for variant in job.variants))
    return not is_windows and any(map(can_have_scripts, steps_of(job.node)))


def _timeouts(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    steps, node = steps_of(job.node), job.node.get("timeout-minutes")
    text = (node.text if node else None) or ""
    scripts = [step for step in steps if "run" in step.entries]
    if not node and not (scripts and all("timeout-minutes" in step.entries for step in scripts)):
        message = f"{job.id} has no timeout-minutes, so a hang can hold its runner for 6 hours"
        yield _warning(job.key, "no-timeout", message, "add timeout-minutes, at about twice the job's usual time")
    is_valid = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) and 0 < float(text) <= _MAX_JOB_MINUTES
    if node and not is_valid and not is_computed(text):
        message = f"a job's timeout-minutes is a number from 1 to {_MAX_JOB_MINUTES} on GitHub, not {text!r}"
        yield _warning(node, "invalid-timeout", message, "write a plain number of minutes")
    for step in steps:
        if problem := step_minutes_problem(step):
            yield _warning(step.entries["timeout-minutes"][1], "invalid-timeout", problem.cause, problem.fix)


def _guard(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    if _can_be_guarded(job) and not is_guarded(job.workflow, job.node):
        message = f"nothing in {job.id} notices a hang before a time limit does, or saves its stacks"
        fix = "add ci-matrix's action as its first step, or `ci-matrix import` this file"
        yield _warning(job.key, "no-hang-protection", message, fix)
    for step, cause in unguarded_steps(job.workflow, job.node):
        fix = f"start its shell with `{WRAPPED_PREFIX}`, or set CI_MATRIX_GUARD to off in its env to accept that"
        yield _warning(step, "unguarded-step", f"this step is not guarded: {cause}", fix)
    for step in steps_taken_for_background(job.node):
        message = "the guard takes this parallel step for one in the background, and lets it hang until `timeout`"
        yield _warning(step, "unguarded-step", message, f'set {IN_PARALLEL} to "true" in its env')


def _warning(node: Node, rule: str, message: str, fix: str) -> tuple[Place, Finding]:
    return Place.at(node), Finding.of(rule, Verdict.WARN, message, fix)
