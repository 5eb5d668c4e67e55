"""Runners against the images that may be sent to them, before routing keeps any away."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ci_matrix.core.errors import Problem
from ci_matrix.core.findings import Finding, Level, Verdict, level_of, worst
from ci_matrix.plan.cells import cells_of
from ci_matrix.plan.fleet import Fleet, Selector, name_some
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.cuda_require import judge_requirements
from ci_matrix.vendors.fit import find_drift, judge_fit
from ci_matrix.vendors.model import Host, Judgement, Needs, TeamRule

_FEWEST_GROUPED = 4  # like runners share a finding from here on


@dataclass(frozen=True)
class Want:
    """An image, or bare software, that a runner may be asked to run."""

    needs: Needs
    image: str | None
    place: Node | None = field(default=None, compare=False)
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)  # the image's, if inspected

    def judge(self, host: Host, team_rules: Sequence[TeamRule]) -> list[Judgement]:
        fit, refusals = judge_fit(self.needs, host, team_rules), judge_requirements(self.environment, host)
        return fit if fit[0].rule == "team-rule" else [*fit, *refusals]


@dataclass(frozen=True)
class Sighting:
    """What is known of a runner, and from where."""

    runner: Runner
    source: str = "its runner file"
    live: Host | None = None
    problems: tuple[Judgement, ...] = ()
    failure: Problem | None = None  # why nothing live is known

    @property
    def host(self) -> Host:
        """Live versions are never mixed with recorded ones, which may be stale."""
        recorded = self.runner.host
        if not self.live or self.live.kind != recorded.kind:
            return self.live or recorded
        return replace(self.live, model=self.live.model or recorded.model)

    @property
    def has_versions(self) -> bool:
        return not self.failure and bool(self.host.driver or self.host.firmware)

    @property
    def is_faulty(self) -> bool:
        return any(level_of(problem.verdict) is Level.ERROR for problem in self.problems)


@dataclass(frozen=True)
class Checked:
    findings: list[Finding]
    verdicts: dict[Runner, Verdict]
    could_tell: bool


def wants_by_runner(project: Project) -> dict[Runner, tuple[Want, ...]]:
    """Like runners share one tuple. Devices and model are left out: those are routing's to judge."""
    by_selector: dict[Selector, dict[Want, None]] = {}
    for cell in cells_of(project):
        if cell.selector:
            image = cell.image
            place = (image and image.node) or cell.place
            want = Want(replace(cell.needs, devices=None, model=None), image.reference if image else None, place)
            by_selector.setdefault(cell.selector, {}).setdefault(want)
    fleet = Fleet(project.runners)
    selectors: dict[Runner, list[Selector]] = {runner: [] for runner in project.runners}
    for selector in by_selector:
        for runner in fleet.matching(selector):
            selectors[runner].append(selector)
    shared = {
        own: tuple({want: None for selector in own for want in by_selector[selector]})
        for own in set(map(tuple, selectors.values()))
    }
    return {runner: shared[tuple(own)] for runner, own in selectors.items()}


def check_runners(
    sightings: Sequence[Sighting], wants: Mapping[Runner, tuple[Want, ...]], team_rules: Sequence[TeamRule]
) -> Checked:
    alike: dict[object, list[Sighting]] = {}
    for one in sightings:
        key = (one.runner.host, one.source, one.live, one.problems, one.failure, id(wants[one.runner]))
        alike.setdefault(key, []).append(one)
    said: dict[tuple[Want | None, Judgement], list[Runner]] = {}
    verdicts: dict[Runner, Verdict] = {}
    for group in alike.values():
        runners = [one.runner for one in group]
        judgements = list(_judgements(group[0], wants[runners[0]], team_rules))
        verdicts |= dict.fromkeys(runners, worst(judgement.verdict for _, judgement in judgements))
        for pair in judgements:
            said.setdefault(pair, []).extend(runners)
    findings = [
        _finding(want, judgement, some)
        for (want, judgement), runners in said.items()
        for some in ([runners] if len(runners) >= _FEWEST_GROUPED else [[runner] for runner in runners])
    ]
    # A runner that no image is sent to, and that nobody has looked at, leaves nothing to compare.
    asked = [one for one in sightings if wants[one.runner] or one.live or one.failure]
    return Checked(findings, verdicts, bool(asked) and all(one.has_versions for one in asked))


def _judgements(
    one: Sighting, wants: Sequence[Want], team_rules: Sequence[TeamRule]
) -> Iterator[tuple[Want | None, Judgement]]:
    if one.failure:
        yield None, Judgement("unreachable", Verdict.UNKNOWN, one.failure.cause, fix=one.failure.fix)
        return
    drift = find_drift(one.runner.host, one.live) if one.live else []
    yield from ((None, judgement) for judgement in (*one.problems, *drift))
    host = one.host
    if one.has_versions:
        versions = f"driver {host.driver or 'unknown'}, firmware {host.firmware or 'unknown'}"
        caveat = "" if one.live else "; the machine was not asked"
        yield None, Judgement("versions", Verdict.OK, f"{versions}, from {one.source}{caveat}")
    elif one.is_faulty:
        return
    else:
        reason = f"{one.source} gives no driver or firmware version"
        fix = "read them from the machine with --probe, or from its tool's whole output with --from, and --update"
        yield None, Judgement("no-versions", Verdict.UNKNOWN, reason, fix=fix)
    if not wants:
        reason = "no target in workflows/ matches its labels, so no image was checked"
        yield (
            None,
            Judgement(
                "no-image",
                Verdict.OK if one.live else Verdict.UNKNOWN,
                reason,
                fix="name one with --image or --software; `ci-matrix audit` checks those of hand-written workflows",
            ),
        )
    for want in wants:
        for judgement in want.judge(host, team_rules):
            if one.has_versions or judgement.verdict is not Verdict.UNKNOWN:
                yield want, judgement


def _finding(want: Want | None, judgement: Judgement, runners: Sequence[Runner]) -> Finding:
    first, image = runners[0], want.image if want else None
    file, line = (
        (want.place.source.name, want.place.line) if want and want.place else (first.file, first.line_of("driver"))
    )
    return Finding(
        judgement.rule,
        level_of(judgement.verdict),
        judgement.verdict,
        f"{name_some(runners)}: {judgement.reason}" + (f" (the image {image})" if image else ""),
        judgement.fix,
        judgement.evidence,
        file=file,
        line=line,
        runner=first.name,
        image=image,
    )
