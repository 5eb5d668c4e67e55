"""Checks runners against all the software that could be sent to them, before routing keeps any away."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.findings import Finding, Level, Verdict, exit_code, level_of, worst
from ci_matrix.fleet.cells import Cell, cells_of
from ci_matrix.fleet.upgrade import Upgrade, advice_for_all, effects
from ci_matrix.fleet.wants import Want, wants_of
from ci_matrix.project.model import Project, Runner
from ci_matrix.vendors.fit import find_drift, is_cut_short, note_slices
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.runners import Fleet, Selector, name_some

WantsByRunner = dict[Runner, tuple[Want, ...]]

_FEWEST_GROUPED = 4  # like runners share a finding from here on


@dataclass(frozen=True)
class Observation:
    """What is known of a runner, and from where."""

    runner: Runner
    source: str = "its runner file"
    live: Host | None = None
    problems: tuple[Finding, ...] = ()
    failure: Problem | None = None  # why nothing live is known
    upgrade: Upgrade | None = None  # what it is judged as if it had
    is_pasted: bool = False  # someone chose the tool's command, and another may tell more

    @property
    def host(self) -> Host:
        return self.upgrade.applied_to(self.present_host) if self.upgrade else self.present_host

    @property
    def present_host(self) -> Host:
        """Live versions are never mixed with recorded ones, which may be stale."""
        recorded = self.runner.host
        if not self.live or self.live.kind != recorded.kind:
            return self.live or recorded
        model, whole = self.live.model, recorded.model
        is_its_start = model and whole and is_cut_short(model) and whole.startswith(model.rstrip(". "))
        return replace(self.live, model=whole if is_its_start or not model else model)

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

    def exit_code(self, notes: Sequence[Finding], *, strict: bool) -> int:
        """An error wins over "could not tell", which wins over a warning."""
        findings = [*self.findings, *notes]
        if self.could_tell:
            return exit_code(findings, strict=strict)
        return exit_code(findings) or CannotTellError.exit_code


def wants_by_runner(project: Project) -> WantsByRunner:
    """Gives what the targets in workflows/ could send to each runner."""
    sent = (
        (selector, _placed_at_alias(want, cell))
        for cell in cells_of(project)
        for selector, wants in cell.wants.items()
        for want in wants
    )
    return _by_runner(project.runners, sent)


def hand_written_wants(runners: Sequence[Runner], jobs: Iterable[FoundJob]) -> WantsByRunner:
    return _by_runner(runners, ((s.selector, want) for job in jobs for s in job.sites for want in wants_of(s)))


def _placed_at_alias(want: Want, cell: Cell) -> Want:
    """An image that has an alias is bumped where the alias is defined."""
    image = cell.image
    return replace(want, place=image.node) if image and image.node and want.image == image.reference else want


def _by_runner(runners: Sequence[Runner], sent: Iterable[tuple[Selector | None, Want]]) -> WantsByRunner:
    """Like runners share one tuple. Devices and model are left out: those are routing's to judge."""
    by_selector: dict[Selector, dict[Want, None]] = {}
    for selector, want in sent:
        if selector:
            needs = replace(want.needs, devices=None, model=None)
            by_selector.setdefault(selector, {}).setdefault(replace(want, needs=needs))
    fleet = Fleet(runners)
    selectors: dict[Runner, list[Selector]] = {runner: [] for runner in runners}
    for selector in by_selector:
        for runner in fleet.matching(selector):
            selectors[runner].append(selector)
    shared = {
        own: tuple({want: None for selector in own for want in by_selector[selector]})
        for own in set(map(tuple, selectors.values()))
    }
    return {runner: shared[tuple(own)] for runner, own in selectors.items()}


def planned(observations: Sequence[Observation], upgrade: Upgrade) -> tuple[list[Observation], list[Finding]]:
    """Gives the runners that the upgrade is meant for, as if they had it, and a note of the others."""
    kinds = upgrade.kinds_meant([one.host for one in observations])
    others = [one.runner for one in observations if one.host.kind not in kinds]
    message = f"{name_some(others)}: not checked, since {upgrade} is taken to be for {' and '.join(sorted(kinds))}"
    note = Finding.of("upgrade-other-vendor", Verdict.OK, message, "if it is meant for these, name them")
    return [replace(one, upgrade=upgrade) for one in observations if one.host.kind in kinds], [note] if others else []


def check_runners(
    observations: Sequence[Observation], wants: WantsByRunner, others: WantsByRunner, team_rules: Sequence[TeamRule]
) -> Checked:
    """`others` are what hand-written workflows send. `audit` judges those, and here they count only for upgrades."""
    alike: dict[object, list[Observation]] = {}
    for one in observations:
        key = (one.runner.host, one.source, one.live, one.problems, one.failure, id(wants[one.runner]))
        alike.setdefault((key, id(others.get(one.runner))), []).append(one)
    said: dict[tuple[Want | None, object, Finding], list[Runner]] = {}  # like wants may be written in two places
    verdicts: dict[Runner, Verdict] = {}
    for group in alike.values():
        runners = [one.runner for one in group]
        judgements = list(_judgements(group[0], wants[runners[0]], others.get(runners[0], ()), team_rules))
        verdicts |= dict.fromkeys(runners, worst(judgement.verdict for _, judgement in judgements))
        for want, judgement in judgements:
            said.setdefault((want, want and want.place, judgement), []).extend(runners)
    findings = [
        _finding(want, judgement, some)
        for (want, _, judgement), runners in said.items()
        for some in ([runners] if len(runners) >= _FEWEST_GROUPED else [[runner] for runner in runners])
    ]
    # A runner that no image is sent to, and that nobody has looked at, leaves nothing to compare.
    asked = [one for one in observations if wants[one.runner] or one.live or one.failure]
    asked += [one for one in observations if one.upgrade and others.get(one.runner)]
    return Checked(findings, verdicts, bool(asked) and all(one.has_versions for one in asked))


def _judgements(
    one: Observation, own: Sequence[Want], others: Sequence[Want], team_rules: Sequence[TeamRule]
) -> Iterator[tuple[Want | None, Finding]]:
    if one.failure:
        yield None, Finding.of("unreachable", Verdict.UNKNOWN, one.failure.cause, fix=one.failure.fix)
        return
    drift = find_drift(one.runner.host, one.live) if one.live else []
    yield from ((None, judgement) for judgement in (*one.problems, *drift, *note_slices(one.host)))
    host, everything = one.host, list(dict.fromkeys([*own, *others]))
    wants = everything if one.upgrade else own
    if one.upgrade:
        yield None, Finding.of("versions", Verdict.OK, f"judged as if it had {one.upgrade.on(one.present_host)}")
        yield from effects(one.upgrade, one.present_host, wants, team_rules)
    elif one.has_versions:
        versions = f"driver {host.driver or 'unknown'}, firmware {host.firmware or 'unknown'}"
        caveat = "" if one.live else "; the machine was not asked"
        yield None, Finding.of("versions", Verdict.OK, f"{versions}, from {one.source}{caveat}")
        if one.is_pasted and not (host.driver and host.firmware):
            reason = f"{one.source} gives no {'firmware' if host.driver else 'driver'} version"
            yield None, Finding.of("no-versions", Verdict.OK, reason, how_to_get_versions(host.kind))
    elif one.is_faulty:
        return
    else:
        reason = f"{one.source} gives no driver or firmware version"
        fix = f"{how_to_get_versions(host.kind)}, or ask the machine with --probe; --update records them"
        yield None, Finding.of("no-versions", Verdict.UNKNOWN, reason, fix=fix)
    if not wants:
        reason = "no target in workflows/ matches its labels, so no image was checked"
        fix = "name one with --image or --software; `ci-matrix audit` checks those of hand-written workflows"
        yield None, Finding.of("no-image", Verdict.OK if one.live else Verdict.UNKNOWN, reason, fix)
    judged = [(want, judgement) for want in wants for judgement in want.judge(host, team_rules)]
    is_advised = not one.upgrade and any(_is_about_versions(judgement) for _, judgement in judged)
    advice = advice_for_all(host, everything, team_rules) if is_advised else ""
    for want, judgement in judged:
        if advice and _is_about_versions(judgement):
            yield want, replace(judgement, fix=f"{judgement.fix}; {advice}")
        elif one.has_versions or judgement.verdict is not Verdict.UNKNOWN:
            yield want, judgement


def how_to_get_versions(kind: str) -> str:
    """Names the commands whose output holds a host's driver and firmware."""
    commands = " or ".join(f"`{command}`" for command in VENDORS[kind].rules.version_commands)
    return f"give --from what {commands} prints" if commands else "write them in its runner file"


def _is_about_versions(judgement: Finding) -> bool:
    return judgement.verdict is Verdict.MISMATCH and judgement.rule != "other-vendor"


def _finding(want: Want | None, judgement: Finding, runners: Sequence[Runner]) -> Finding:
    first, image = runners[0], want.image if want else None
    place = want and want.place
    file, line = (place.source.name, place.line) if place else (first.file, first.line_of("driver"))
    message = f"{name_some(runners)}: {judgement.message}" + (f" ({want.title})" if want and want.title else "")
    return replace(judgement, message=message, file=file, line=line, runner=first.name, image=image)
