"""Does this machine fit the job? `check` looks at the machine, and `judge` is pure."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, Sequence

from ci_matrix.agent import devices
from ci_matrix.agent.probe import ask_driver, installed_software, probe
from ci_matrix.agent.pythons import Environment, find_environments
from ci_matrix.agent.wheel_fit import judge_wheels
from ci_matrix.core.findings import Finding, Level, Verdict, rank, worst
from ci_matrix.core.versions import same_series
from ci_matrix.vendors.fit import find_drift, judge_needs, judge_software, note_slices
from ci_matrix.vendors.model import DriverAnswer, Host, Needs, Software, TeamRule
from ci_matrix.vendors.reading import Reading
from ci_matrix.vendors.registry import VENDORS

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedHost:
    """What runner files say of like machines. With neither names nor globs, it may be any of them."""

    host: Host
    names: tuple[str, ...] = ()
    globs: tuple[str, ...] = ()
    maintenance: str | None = None


@dataclass(frozen=True)
class Request:
    runner: str
    needs: Needs = field(default_factory=Needs)
    image: str | None = None
    in_image: bool = False  # this process runs inside the image under test
    image_on_host: bool = False  # the steps start the image themselves, so what is installed here is not it
    team_rules: tuple[TeamRule, ...] = ()
    fleet: tuple[TrackedHost, ...] = ()
    steps_follow: bool = True  # which may install other software; false in a terminal

    @property
    def runs_here(self) -> bool:
        """Says whether the job's programs get the packages and libraries that this process can see."""
        return self.in_image or not (self.image or self.image_on_host)


@dataclass(frozen=True)
class Observed:
    """All that was read from the machine."""

    reading: Reading | None = None
    driver: DriverAnswer = field(default_factory=DriverAnswer)
    toolkit: Software | None = None  # the vendor's stack, as it is installed outside Python
    environments: Sequence[Environment] = ()
    python_folders: Mapping[str, list[str]] = field(default_factory=dict)  # see find_environments


@dataclass(frozen=True)
class PreflightResult:
    findings: list[Finding]
    observed: Observed = field(default_factory=Observed)
    software: Software | None = None

    @property
    def reading(self) -> Reading | None:
        return self.observed.reading

    @property
    def host(self) -> Host | None:
        return self.reading.host if self.reading else None

    @property
    def verdict(self) -> Verdict:
        return worst(finding.verdict for finding in self.findings)

    @property
    def stopped_by(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.level is Level.ERROR), None)


def declared_software(stated: Software | None, named: Software | None) -> Software | None:
    """What the user states wins over the image's name, which may still add the release to a bare `cuda`."""
    if stated and named and stated.kind == named.kind and not stated.release:
        return named
    return stated or named


def check(request: Request) -> PreflightResult:
    declared = request.needs.software
    kinds = [known.kind for known in (declared, *(entry.host for entry in _entries(request))) if known]
    reading = probe(kinds[0] if kinds else None)
    toolkit = None
    if request.in_image:
        kind = declared.kind if declared else reading.host.kind if reading else None
        toolkit = installed_software(kind) or (None if declared else installed_software())
    elif reading and request.runs_here and not (declared and declared.release):
        toolkit = installed_software(declared.kind if declared else reading.host.kind)
    # A driver that has hung its tool would only hang its library too.
    driver = ask_driver(reading, os.environ) if reading and not reading.timed_out else DriverAnswer()
    folders: dict[str, list[str]] = {}
    environments = find_environments(os.environ, folders) if reading and request.runs_here else []
    observed = Observed(reading, driver, toolkit, environments, folders)
    _LOG.debug("preflight found %s", observed)
    return judge(request, observed, {**os.environ, **(driver.variables or {})})


def judge(request: Request, observed: Observed, environ: Mapping[str, str]) -> PreflightResult:
    software, findings = _settle_software(request.needs.software, observed.toolkit)
    entries, reading = _entries(request), observed.reading
    if entries and all(entry.maintenance for entry in entries):
        reason = f"it is in maintenance: {entries[0].maintenance}"
        fix = "take it offline on GitHub, or remove `maintenance` from its runner file and render again"
        findings.append(Finding.of("maintenance", Verdict.RUNNER_FAULT, reason, fix=fix))
    if reading is None:
        reason = "no accelerator was found, so nothing was checked"
        fix = "put the vendor's tool on PATH, and pass the devices into the container"
        findings.append(Finding.of("no-accelerator", Verdict.UNKNOWN, reason, fix=fix))
    else:
        host = _jobs_host(request, reading, observed.driver, environ)
        software, of_software = _judge_software(request, software, observed.environments, host)
        findings += [*devices.visible_problems(reading, environ, observed.driver), *of_software, *note_slices(host)]
        if not software or software.kind == host.kind:
            findings += _judge_needs(request.needs, reading, host, environ)
        findings += _driver_problems(request, observed.driver)
        findings += _drift(request, reading.host, environ) if entries else [_untracked(request)]
        findings += _held_at_start(reading, request.needs.devices, environ)
        variable = VENDORS[host.kind].rules.hiding_variable(environ)
        if variable and not request.needs.devices:
            findings = [_without_devices(finding, variable) for finding in findings]
    ranked = sorted(findings, key=lambda finding: -rank(finding.verdict))
    return PreflightResult([about_runner(each, request.runner, request.image) for each in ranked], observed, software)


def _without_devices(finding: Finding, variable: str) -> Finding:
    if finding.level is not Level.ERROR or finding.rule == "maintenance" or finding.verdict is Verdict.DRIFT:
        return finding
    return finding.with_verdict(
        Verdict.WARN, message=f"{finding.message}, but {variable} hides every device from this job"
    )


def about_runner(finding: Finding, runner: str, image: str | None = None) -> Finding:
    level = Level.WARNING if finding.verdict is Verdict.DRIFT else finding.level  # an upgrade must not fail every job
    return finding.on_runner(runner, level=level, image=image)


def _jobs_host(request: Request, reading: Reading, driver: DriverAnswer, environ: Mapping[str, str]) -> Host:
    """Describes the machine as the job's programs will find it."""
    entries = _entries(request)
    if not VENDORS[reading.host.kind].rules.tool and len(entries) == 1:
        return entries[0].host  # it cannot be probed, so its runner file is believed
    if request.image_on_host:
        return reading.host  # a container has variables and libraries of its own
    host = devices.visible_host(reading, environ, driver)
    return replace(host, driver_supports=driver.supports) if request.runs_here else host


def _judge_software(
    request: Request, toolkit: Software | None, environments: Sequence[Environment], host: Host
) -> tuple[Software | None, list[Finding]]:
    """Gives what the job runs, and the findings on its wheels and on the toolkit of its image or host."""
    is_in_use = request.in_image or not request.steps_follow
    on_path = (each.wheels for each in environments if each.is_on_path)
    judged = [pair for wheels in on_path for pair in judge_wheels(wheels, host, request.team_rules, is_in_use)]
    findings = [finding for _, finding in judged]
    of_toolkit = judge_software(toolkit, host, request.team_rules)
    if of_toolkit.rule == "unknown-software" and request.steps_follow and request.runs_here and not request.in_image:
        # A job on the host has installed nothing yet, and its wheels are judged when it has.
        of_toolkit = replace(of_toolkit, level=Level.NOTE)
    wheel = next((wheel.software for wheel, _ in judged if wheel.software.kind == host.kind), None)
    is_stated = request.in_image or bool(request.needs.software and request.needs.software.release)
    if toolkit and toolkit.kind != host.kind:
        return toolkit, [of_toolkit]
    if wheel and not (toolkit and toolkit.release and is_stated):
        return wheel, findings
    is_bundled = VENDORS[host.kind].rules.bundled_in_wheels
    if of_toolkit.verdict is Verdict.MISMATCH and (is_bundled or not is_in_use):
        if wheel and request.in_image:
            doubt = "but the installed wheels bring their own"
            of_toolkit = of_toolkit.with_verdict(Verdict.WARN, message=f"{of_toolkit.message} ({doubt})")
        elif not is_stated:
            doubt = "the job's packages may bring their own" if is_bundled else "the job may use another, or an image"
            message = f"{of_toolkit.message} (it is installed on this host, but {doubt})"
            of_toolkit = of_toolkit.with_verdict(
                Verdict.WARN, message=message, fix="say what the job uses with `software`"
            )
    is_said = request.in_image and wheel and toolkit and same_series(wheel.release or "", toolkit.release or "")
    return toolkit, findings if is_said else [of_toolkit, *findings]


def _judge_needs(needs: Needs, reading: Reading, host: Host, environ: Mapping[str, str]) -> Iterator[Finding]:
    selection = devices.selection_of(reading, environ)
    is_narrowed = selection and host.devices is not None and host.devices != reading.host.devices
    for finding in judge_needs(needs, host):
        if selection and is_narrowed and finding.rule == "devices":
            message = f"the job needs {needs.devices} devices, and {selection.variable} leaves it {host.devices}"
            finding = replace(finding, message=message, fix=f"widen {selection.variable}, or lower `devices`")
        yield finding
    if selection and host.devices == 0 and not needs.devices:
        message = f"{selection.variable} hides every device from the job"
        yield Finding.of(
            "devices", Verdict.WARN, message, f"unless that is meant, correct or unset {selection.variable}"
        )


def _driver_problems(request: Request, driver: DriverAnswer) -> Iterator[Finding]:
    """A library that does not fit is nothing to a job whose image brings its own."""
    if driver.problem and (request.runs_here or driver.problem.verdict is not Verdict.MISMATCH):
        yield driver.problem


def _untracked(request: Request) -> Finding:
    """A team that keeps no runner files only gets a note."""
    if not request.fleet:
        return Finding.of("untracked-runner", Verdict.OK, "no runner file is known here, so drift is not checked")
    message = "it matches no runner file, so drift and missing devices are not checked"
    fix = "add a runner file of this name, or give one a `match` that covers it, and render again"
    return Finding.of("untracked-runner", Verdict.WARN, message, fix)


def _entries(request: Request) -> list[TrackedHost]:
    """Those that can describe this machine. An exact name wins over a glob."""
    name, fleet = request.runner.lower(), request.fleet
    return (
        [entry for entry in fleet if name in map(str.lower, entry.names)]
        or [entry for entry in fleet if any(fnmatchcase(name, glob.lower()) for glob in entry.globs)]
        or [entry for entry in fleet if not entry.names and not entry.globs and not entry.maintenance]
    )


def _settle_software(declared: Software | None, installed: Software | None) -> tuple[Software | None, list[Finding]]:
    """What is installed wins, since a tag can move and a name can be wrong."""
    if not installed or not installed.release:
        return declared or installed, []
    if not declared or not declared.release:
        return installed, []
    if declared.kind == installed.kind and same_series(declared.release, installed.release):
        return installed, []
    reason = f"the image is said to hold {declared}, but holds {installed}, which is what was checked"
    fix = f"set `software: {installed}`, so that checks before the run see the same"
    return installed, [Finding.of("software-differs", Verdict.WARN, reason, fix=fix)]


def _drift(request: Request, live: Host, environ: Mapping[str, str]) -> list[Finding]:
    """Compares the machine with the closest of the entries that can describe it."""
    may_be_a_share = devices.may_have_a_share(live.kind, environ, request.in_image)
    has_its_share = may_be_a_share and 0 < (request.needs.devices or 0) <= (live.devices or 0)
    is_part = devices.sees_a_part(environ) or has_its_share
    options = []
    for entry in _entries(request):
        found = find_drift(replace(entry.host, devices=None) if is_part else entry.host, live)
        if may_be_a_share:
            found = [_as_a_share(each) if each.rule == "device-missing" else each for each in found]
        if not entry.names and not entry.globs:
            # It may be a smaller machine that nobody has recorded.
            found = [judgement.with_verdict(Verdict.DRIFT) for judgement in found]
        options.append(found)
    return min(options, key=len)


def _as_a_share(missing: Finding) -> Finding:
    fix = "if it is meant to have a share of them, say how many with the job's `devices`"
    return missing.with_verdict(Verdict.WARN, message=f"{missing.message}, which may be this job's share", fix=fix)


def _held_at_start(reading: Reading, needed: int | None, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Never a fault: from here, an earlier job's leftovers look the same as a neighbour at work."""
    held = devices.held_devices(reading, environ)
    has_enough_free = (
        needed and len(reading.devices) - len(held) >= needed and not devices.selection_of(reading, environ)
    )
    if held and not has_enough_free:
        fix = "unless the machine is shared on purpose, end the process or container that an earlier job left"
        yield Finding.of("memory-held", Verdict.WARN, f"memory is already in use on {devices.name_held(held)}", fix=fix)
