"""Audits the accelerator jobs of hand-written workflows. It reads no file and asks no server."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ci_matrix.audit.comparison import Comparison
from ci_matrix.audit.coverage import JobCoverage, Obstacle
from ci_matrix.audit.hangs import can_be_guarded, hang_findings
from ci_matrix.core.findings import Finding, Level, worst
from ci_matrix.fleet.routing import Router
from ci_matrix.registry.client import Inspection
from ci_matrix.vendors.model import TeamRule
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.guarding import is_guarded
from ci_matrix.workflows.runners import Fleet

_ONCE_IN_A_FILE = ("unresolved", "unknown-release", "inspect")  # the same words about another job tell nothing new
_LEVELS = (Level.ERROR, Level.WARNING, Level.NOTE)


@dataclass(frozen=True)
class Audit:
    groups: list[list[Finding]]  # like findings together, errors first
    jobs: list[JobCoverage]

    @property
    def findings(self) -> list[Finding]:
        return [finding for group in self.groups for finding in group]


def audit(
    jobs: Sequence[FoundJob], fleet: Fleet, team_rules: Sequence[TeamRule], inspected: Mapping[str, Inspection]
) -> Audit:
    router = Router(fleet, team_rules)
    findings: dict[Finding, Finding] = {}
    coverage = []
    for job in jobs:
        comparisons = [Comparison(job, site, router, inspected) for site in dict.fromkeys(job.sites)]
        coverage.append(_coverage(job, comparisons))
        if "accelerator" in job.node.entries:  # a source for render, which checks it
            continue
        for place, finding in (*hang_findings(job), *(each for one in comparisons for each in one.findings())):
            if not place.ignores(finding.rule):
                placed = replace(finding, file=place.source.name, line=place.line)
                findings.setdefault(replace(placed, line=None) if finding.rule in _ONCE_IN_A_FILE else placed, placed)
    return Audit(_grouped(findings.values()), coverage)


def _coverage(job: FoundJob, comparisons: Sequence[Comparison]) -> JobCoverage:
    obstacles = {one.obstacle for one in comparisons}
    return JobCoverage(
        file=job.workflow.source.name,
        line=job.key.line,
        id=job.id,
        verdict=worst(one.route.verdict for one in comparisons),
        obstacle=None if None in obstacles else next(each for each in Obstacle if each in obstacles),
        is_guarded=is_guarded(job.workflow, job.node) or ("accelerator" in job.node.entries and can_be_guarded(job)),
        can_be_guarded=can_be_guarded(job),
    )


def _grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings are alike if they have one rule, one reason and one fix."""
    groups: dict[object, list[Finding]] = {}
    for each in sorted(findings, key=lambda finding: (_LEVELS.index(finding.level), finding.file, finding.line)):
        groups.setdefault((each.level, each.rule, each.evidence, each.fix), []).append(each)
    return list(groups.values())
