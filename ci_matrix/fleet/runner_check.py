"""Checks runners against all the software that could be sent to them, and records their live versions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.findings import Finding, Level, Verdict, exit_code, level_of, worst
from ci_matrix.core.words import name_some
from ci_matrix.fleet.cells import Cell, cells_of
from ci_matrix.fleet.overview import unrendered_jobs
from ci_matrix.fleet.runner_files import facts_to_record, updated_text
from ci_matrix.fleet.upgrade import Upgrade, advice_for_all, effects
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.yaml_edit import saved_like
from ci_matrix.vendors.fit import find_drift, is_cut_short, note_slices
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.requirements import Requirement
from ci_matrix.workflows.runners import Fleet, Selector

RequirementsByRunner = dict[Runner, tuple[Requirement, ...]]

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
        """Returns the host as it is now. Live versions are never mixed with recorded ones, which may be stale."""
        recorded = self.runner.host
        if not self.live or self.live.kind != recorded.kind:
            return self.live or recorded
        model, whole = self.live.model, recorded.model
        is_its_start = model and whole and is_cut_short(model) and whole.startswith(model.rstrip(". "))
        return replace(self.live, model=whole if is_its_start or not model else model)

    @property
    def has_versions(self) -> bool:
        return not self.failure and self.host.has_versions

    @property
    def is_faulty(self) -> bool:
        return any(level_of(problem.verdict) is Level.ERROR for problem in self.problems)


@dataclass(frozen=True)
class Checked:
    """The result of checking some runners."""

    findings: list[Finding]
    verdicts: dict[Runner, Verdict]
    could_tell: bool

    def exit_code(self, notes: Sequence[Finding], *, strict: bool) -> int:
        """Returns the command's exit code. An error wins over "could not tell", which wins over a warning."""
        findings = [*self.findings, *notes]
        if self.could_tell:
            return exit_code(findings, strict=strict)
        return exit_code(findings) or CannotTellError.exit_code


def requirements_by_runner(project: Project, hand_written: Iterable[FoundJob] = ()) -> RequirementsByRunner:
    """Returns what could be sent to each runner: by workflows/, by these jobs, and by other repositories."""
    sent = [
        (selector, _placed_at_alias(requirement, cell))
        for cell in cells_of(project)
        for selector, requirements in cell.requirements.items()
        for requirement in requirements
    ]
    sent += [(job.selector, each) for job in unrendered_jobs(project, hand_written) for each in job.requirements]
    return _by_runner(project.runners, sent)


def _placed_at_alias(requirement: Requirement, cell: Cell) -> Requirement:
    """Points an image that has an alias to where the alias is defined, since that is where it is bumped."""
    if cell.image and cell.image.node and requirement.image == cell.image.reference:
        return replace(requirement, place=Place.at(cell.image.node))
    return requirement


def _by_runner(runners: Sequence[Runner], sent: Iterable[tuple[Selector | None, Requirement]]) -> RequirementsByRunner:
    """Returns each runner's requirements, less devices and model, which routing judges. Like runners share a tuple."""
    by_selector: dict[Selector, dict[Requirement, None]] = {}
    for selector, requirement in sent:
        if selector:
            by_selector.setdefault(selector, {}).setdefault(replace(requirement, devices=None, model=None))
    fleet = Fleet(runners)
    selectors: dict[Runner, list[Selector]] = {runner: [] for runner in runners}
    for selector in by_selector:
        for runner in fleet.matching(selector):
            selectors[runner].append(selector)
    shared = {
        own: tuple({requirement: None for selector in own for requirement in by_selector[selector]})
        for own in set(map(tuple, selectors.values()))
    }
    return {runner: shared[tuple(own)] for runner, own in selectors.items()}


def planned(observations: Sequence[Observation], upgrade: Upgrade) -> tuple[list[Observation], list[Finding]]:
    """Returns the runners that the upgrade is meant for, as if they had it, and a note of the others."""
    kinds = upgrade.kinds_meant([one.host for one in observations])
    others = [one.runner for one in observations if one.host.kind not in kinds]
    message = f"{name_some(others)}: not checked, since {upgrade} is taken to be for {' and '.join(sorted(kinds))}"
    note = Finding.of("upgrade-other-vendor", Verdict.OK, message, "if it is meant for these, name them")
    return [replace(one, upgrade=upgrade) for one in observations if one.host.kind in kinds], [note] if others else []


def check_runners(
    observations: Sequence[Observation],
    requirements: RequirementsByRunner,
    team_rules: Sequence[TeamRule],
) -> Checked:
    """Judges each runner against what it could be sent."""
    alike: dict[object, list[Observation]] = {}
    for one in observations:
        key = (one.runner.host, one.source, one.live, one.problems, one.failure, id(requirements[one.runner]))
        alike.setdefault(key, []).append(one)
    said: dict[tuple[Requirement | None, object, Finding], list[Runner]] = {}  # by place too
    verdicts: dict[Runner, Verdict] = {}
    for group in alike.values():
        runners = [one.runner for one in group]
        judgements = list(_judgements(group[0], requirements[runners[0]], team_rules))
        verdicts |= dict.fromkeys(runners, worst(judgement.verdict for _, judgement in judgements))
        for requirement, judgement in judgements:
            said.setdefault((requirement, requirement and requirement.place, judgement), []).extend(runners)
    findings = [
        _finding(requirement, judgement, some)
        for (requirement, _, judgement), runners in said.items()
        for some in ([runners] if len(runners) >= _FEWEST_GROUPED else [[runner] for runner in runners])
    ]
    # A runner that no image is sent to, and that nobody has looked at, leaves nothing to compare.
    asked = [one for one in observations if requirements[one.runner] or one.live or one.failure]
    return Checked(findings, verdicts, bool(asked) and all(one.has_versions for one in asked))


def _judgements(
    one: Observation, requirements: Sequence[Requirement], team_rules: Sequence[TeamRule]
) -> Iterator[tuple[Requirement | None, Finding]]:
    if one.failure:
        yield None, Finding.of("unreachable", Verdict.UNKNOWN, one.failure.cause, fix=one.failure.fix)
        return
    drift = find_drift(one.runner.host, one.live) if one.live else []
    yield from ((None, judgement) for judgement in (*one.problems, *drift, *note_slices(one.host)))
    host = one.host
    if one.upgrade:
        yield None, Finding.of("versions", Verdict.OK, f"judged as if it had {one.upgrade.on(one.present_host)}")
        yield from effects(one.upgrade, one.present_host, requirements, team_rules)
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
    if not requirements:
        reason = "no job with an image or a wheel matches its labels, so none was checked"
        fix = "name one with --image or --software, or run `ci-matrix sync`"
        yield None, Finding.of("no-image", Verdict.OK if one.live else Verdict.UNKNOWN, reason, fix)
    judged = [
        (requirement, judgement) for requirement in requirements for judgement in requirement.judge(host, team_rules)
    ]
    is_advised = not one.upgrade and any(_is_about_versions(judgement) for _, judgement in judged)
    advice = advice_for_all(host, requirements, team_rules) if is_advised else ""
    for requirement, judgement in judged:
        if advice and _is_about_versions(judgement):
            yield requirement, replace(judgement, fix=f"{judgement.fix}; {advice}")
        elif one.has_versions or judgement.verdict is not Verdict.UNKNOWN:
            yield requirement, judgement


def how_to_get_versions(kind: str) -> str:
    """Names the commands whose output holds a host's driver and firmware."""
    commands = " or ".join(f"`{command}`" for command in VENDORS[kind].rules.version_commands)
    return f"give --from what {commands} prints" if commands else "write them in its runner file"


def _is_about_versions(judgement: Finding) -> bool:
    return judgement.verdict is Verdict.MISMATCH and judgement.rule != "other-vendor"


def _finding(requirement: Requirement | None, judgement: Finding, runners: Sequence[Runner]) -> Finding:
    first, image = runners[0], requirement.image if requirement else None
    place = requirement and requirement.place
    file, line = (place.source.name, place.line) if place else (first.file, first.line_of("driver"))
    about = f" ({requirement.title})" if requirement and requirement.title else ""
    message = f"{name_some(runners)}: {judgement.message}{about}"
    return replace(judgement, message=message, file=file, line=line, runner=first.name, image=image)


# Recording live versions in runner files, for `--update`


def updated_runners(observations: list[Observation]) -> tuple[list[Observation], dict[Path, bytes], list[Finding]]:
    """Returns the observations as they stand after the update, the files to write, and what was recorded."""
    contents, after, findings = {}, [], []
    for one in observations:
        runner, live = one.runner, one.live
        if live and (one.is_faulty or live.kind != runner.host.kind):
            message = "nothing was recorded, since the machine is faulty or of another kind"
            findings.append(_update_finding(runner, Verdict.WARN, message))
        elif live and (facts := facts_to_record(runner.host, live)):
            contents[Path(runner.file)] = saved_like(Path(runner.file), updated_text(runner, facts))
            recorded = ", ".join(f"{name} {fact}" for name, fact in facts.items())
            findings.append(_update_finding(runner, Verdict.OK, f"recorded {recorded}"))
            if "driver" in facts and runner.host.firmware and not live.firmware:
                message = f"its firmware is still recorded as {runner.host.firmware}, as {one.source} does not give it"
                fix = "if that has changed too, use --probe, or edit the file"
                findings.append(_update_finding(runner, Verdict.WARN, message, fix))
            runner = replace(runner, host=replace(runner.host, **{name: getattr(live, name) for name in facts}))
        after.append(replace(one, runner=runner))
    return after, contents, findings


def _update_finding(runner: Runner, verdict: Verdict, message: str, fix: str = "") -> Finding:
    return Finding.of("update", verdict, message, fix).on_runner(runner.name, file=runner.file, line=1)
