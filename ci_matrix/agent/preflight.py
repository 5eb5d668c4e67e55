"""Checks that this machine fits a job. `check` looks at the machine, and `judge`, which is pure, weighs what it saw."""

from __future__ import annotations

import logging
import os
import traceback
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, Sequence

from ci_matrix.agent import devices
from ci_matrix.agent.probe import ask_driver, installed_software, probe
from ci_matrix.agent.pythons import Environment, find_environments, judge_wheels
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict, rank, worst
from ci_matrix.core.versions import same_series
from ci_matrix.vendors.fit import find_drift, judge_needs, judge_software, note_slices
from ci_matrix.vendors.model import DriverAnswer, Host, Needs, Reading, Software, TeamRule
from ci_matrix.vendors.registry import VENDORS

ENFORCE, WARN, OFF = "enforce", "warn", "off"  # the modes

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedHost:
    """Holds what runner files say of like machines. With neither names nor globs, it may be any of them."""

    host: Host
    names: tuple[str, ...] = ()
    globs: tuple[str, ...] = ()
    maintenance: str | None = None


@dataclass(frozen=True)
class Request:
    """Holds what a job asks of the machine, and where its software runs."""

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

    @property
    def is_final(self) -> bool:
        """Says whether the software that is installed now is what will run, as in an image or a terminal."""
        return self.in_image or not self.steps_follow

    @property
    def states_its_release(self) -> bool:
        """Says whether the job has chosen its release, by its image or by `software`."""
        return self.in_image or bool(self.needs.software and self.needs.software.release)


@dataclass(frozen=True)
class Observed:
    """Holds all that was read from the machine."""

    reading: Reading | None = None
    driver: DriverAnswer = field(default_factory=DriverAnswer)
    toolkit: Software | None = None  # the vendor's stack, as it is installed outside Python
    environments: Sequence[Environment] = ()
    python_folders: Mapping[str, list[str]] = field(default_factory=dict)  # see find_environments


@dataclass(frozen=True)
class PreflightResult:
    """Holds the findings, worst first, with what was seen and the software that the job was found to run."""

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
    def healthy_host(self) -> Host | None:
        """Returns the host, unless a fault makes its tool's figures doubtful."""
        return self.reading.host if self.reading and not self.reading.is_faulty else None

    @property
    def verdict(self) -> Verdict:
        return worst(finding.verdict for finding in self.findings)

    @property
    def stopped_by(self) -> Finding | None:
        """Returns the first finding that stops the job."""
        return next((finding for finding in self.findings if finding.level is Level.ERROR), None)

    def as_warnings(self) -> PreflightResult:
        """Returns the result with the same verdicts, at a level that stops nothing."""
        return replace(self, findings=[finding.as_warning() for finding in self.findings])


def run_preflight(request: Request, mode: str) -> PreflightResult:
    """Checks the machine for a job, and never raises. Only the mode `enforce` leaves a finding that stops the job."""
    software = request.needs.software
    if mode == OFF:
        message = "preflight is off, so the machine was not checked"
        return PreflightResult([Finding("preflight-off", Level.NOTE, Verdict.UNKNOWN, message)], software=software)
    try:
        result = check(request)
    except Exception as error:  # our own bug is no reason to stop a job, or to leave it unguarded
        print(*map(log_line, traceback.format_exc().splitlines()), sep="\n")
        message = f"preflight itself failed ({type(error).__name__}), so the machine was not checked"
        fix = "report this to ci-matrix, with the step's log"
        return PreflightResult([Finding.of("internal-error", Verdict.UNKNOWN, message, fix)], software=software)
    return result if mode == ENFORCE else result.as_warnings()


def check(request: Request) -> PreflightResult:
    """Reads the vendor's tool, the driver and the installed software, and judges them."""
    named = [request.needs.software, *(entry.host for entry in _runner_files(request))]
    reading = probe(next((each.kind for each in named if each), None))
    toolkit = _find_toolkit(request, reading)
    # A driver that has hung its tool would only hang its library too.
    driver = ask_driver(reading, os.environ) if reading and not reading.timed_out else DriverAnswer()
    folders: dict[str, list[str]] = {}
    environments = find_environments(os.environ, folders) if reading and request.runs_here else []
    observed = Observed(reading, driver, toolkit, environments, folders)
    _LOG.debug("preflight found %s", observed)
    return judge(request, observed, {**os.environ, **(driver.variables or {})})


def _find_toolkit(request: Request, reading: Reading | None) -> Software | None:
    """Returns the toolkit in the job's image or, for a job on the host that names no release, the host's."""
    declared = request.needs.software
    kind = reading.host.kind if reading else None
    if request.in_image:
        return installed_software(declared.kind) if declared else installed_software(kind) or installed_software()
    if reading and request.runs_here and not (declared and declared.release):
        return installed_software(declared.kind if declared else kind)
    return None


def judge(request: Request, observed: Observed, environ: Mapping[str, str]) -> PreflightResult:
    """Returns the findings on a machine, for a job whose programs will have these variables."""
    software, findings = _settle_software(request.needs.software, observed.toolkit)
    entries, reading, driver = _runner_files(request), observed.reading, observed.driver
    if entries and all(entry.maintenance for entry in entries):
        reason = f"it is in maintenance: {entries[0].maintenance}"
        fix = "take it offline on GitHub, or remove `maintenance` from its runner file and render again"
        findings.append(Finding.of("maintenance", Verdict.RUNNER_FAULT, reason, fix))
    if reading is None:
        reason = "no accelerator was found, so nothing was checked"
        fix = "put the vendor's tool on PATH, and pass the devices into the container"
        findings.append(Finding.of("no-accelerator", Verdict.UNKNOWN, reason, fix))
    else:
        host = _jobs_host(request, reading, driver, environ)
        software, of_software = _judge_software(request, software, observed.environments, host)
        findings += [*devices.visible_problems(reading, environ, driver), *of_software, *note_slices(host)]
        if not software or software.kind == host.kind:
            findings += _judge_needs(request.needs, reading, host, environ)
        if driver.problem and (request.runs_here or driver.problem.verdict is not Verdict.MISMATCH):
            findings.append(driver.problem)  # a library that only does not fit is no matter to an image with its own
        findings += _drift(request, reading.host, environ) if entries else [_untracked(request)]
        findings += _held_at_start(reading, request.needs.devices, environ)
        variable = VENDORS[host.kind].rules.hiding_variable(environ)
        if variable and not request.needs.devices:
            findings = [_for_job_without_devices(finding, variable) for finding in findings]
    ranked = sorted(findings, key=lambda finding: -rank(finding.verdict))
    return PreflightResult([about_runner(each, request.runner, request.image) for each in ranked], observed, software)


def about_runner(finding: Finding, runner: str, image: str | None = None) -> Finding:
    """Returns a finding as a job reports it: named for its runner, and with drift as a warning."""
    level = Level.WARNING if finding.verdict is Verdict.DRIFT else finding.level  # an upgrade must not fail every job
    return finding.on_runner(runner, level=level, image=image)


# --- The software ---


def declared_software(stated: Software | None, named: Software | None) -> Software | None:
    """Returns what the user states, or else what the image's name says, which may add the release to a bare `cuda`."""
    if stated and named and stated.kind == named.kind and not stated.release:
        return named
    return stated or named


def _settle_software(declared: Software | None, installed: Software | None) -> tuple[Software | None, list[Finding]]:
    """Returns the toolkit to judge, with a warning if it is not the declared one.

    What is installed wins, since a tag can move and a name can be wrong.
    """
    if not installed or not installed.release:
        return declared or installed, []
    if not declared or not declared.release:
        return installed, []
    if declared.kind == installed.kind and same_series(declared.release, installed.release):
        return installed, []
    reason = f"the image is said to hold {declared}, but holds {installed}, which is what was checked"
    fix = f"set `software: {installed}`, so that checks before the run see the same"
    return installed, [Finding.of("software-differs", Verdict.WARN, reason, fix)]


def _judge_software(
    request: Request, toolkit: Software | None, environments: Sequence[Environment], host: Host
) -> tuple[Software | None, list[Finding]]:
    """Returns what the job runs, and the findings on its wheels and on the toolkit of its image or host."""
    of_toolkit = judge_software(toolkit, host, request.team_rules)
    if toolkit and toolkit.kind != host.kind:
        return toolkit, [of_toolkit]
    on_path = (each.wheels for each in environments if each.is_on_path)
    judged = [pair for wheels in on_path for pair in judge_wheels(wheels, host, request.team_rules, request.is_final)]
    of_wheels = [finding for _, finding in judged]
    wheel = next((wheel.software for wheel, _ in judged if wheel.software.kind == host.kind), None)
    if wheel and not (toolkit and toolkit.release and request.states_its_release):
        return wheel, of_wheels
    if request.in_image and wheel and toolkit and same_series(wheel.release or "", toolkit.release or ""):
        return toolkit, of_wheels  # which say the same as the toolkit's would
    return toolkit, [_with_doubt(of_toolkit, request, host, has_wheel=bool(wheel)), *of_wheels]


def _with_doubt(of_toolkit: Finding, request: Request, host: Host, has_wheel: bool) -> Finding:
    """Lowers the finding on a toolkit where the job may not use that toolkit."""
    if of_toolkit.rule == "unknown-software" and request.runs_here and not request.is_final:
        # A job on the host has installed nothing yet, and its wheels are judged when it has.
        return replace(of_toolkit, level=Level.NOTE)
    is_bundled = VENDORS[host.kind].rules.bundled_in_wheels
    if of_toolkit.verdict is not Verdict.MISMATCH or (request.is_final and not is_bundled):
        return of_toolkit
    if has_wheel and request.in_image:
        message = f"{of_toolkit.message} (but the installed wheels bring their own)"
        return of_toolkit.with_verdict(Verdict.WARN, message=message)
    if not request.states_its_release:
        doubt = "the job's packages may bring their own" if is_bundled else "the job may use another, or an image"
        message = f"{of_toolkit.message} (it is installed on this host, but {doubt})"
        return of_toolkit.with_verdict(Verdict.WARN, message=message, fix="say what the job uses with `software`")
    return of_toolkit


# --- The devices and the driver ---


def _jobs_host(request: Request, reading: Reading, driver: DriverAnswer, environ: Mapping[str, str]) -> Host:
    """Describes the machine as the job's programs will find it."""
    entries = _runner_files(request)
    if not VENDORS[reading.host.kind].rules.tool and len(entries) == 1:
        return entries[0].host  # it cannot be probed, so its runner file is believed
    if request.image_on_host:
        return reading.host  # a container has variables and libraries of its own
    host = devices.visible_host(reading, environ, driver)
    return replace(host, driver_supports=driver.supports) if request.runs_here else host


def _judge_needs(needs: Needs, reading: Reading, host: Host, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Yields the job's unmet needs other than software, and names the variable that leaves it too few devices."""
    selection = devices.selection_of(reading, environ)
    is_narrowed = host.devices is not None and host.devices != reading.host.devices
    for finding in judge_needs(needs, host):
        if selection and is_narrowed and finding.rule == "devices":
            message = f"the job needs {needs.devices} devices, and {selection.variable} leaves it {host.devices}"
            finding = replace(finding, message=message, fix=f"widen {selection.variable}, or lower `devices`")
        yield finding
    if selection and host.devices == 0 and not needs.devices:
        fix = f"unless that is meant, correct or unset {selection.variable}"
        yield Finding.of("devices", Verdict.WARN, f"{selection.variable} hides every device from the job", fix)


def _held_at_start(reading: Reading, needed: int | None, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Warns of memory that is already in use on the job's devices.

    It is never a fault: from here, an earlier job's leftovers look the same as a neighbour at work.
    """
    held = devices.held_devices(reading, environ)
    may_choose = not devices.selection_of(reading, environ)
    has_enough_free = needed and may_choose and len(reading.devices) - len(held) >= needed
    if held and not has_enough_free:
        fix = "unless the machine is shared on purpose, end the process or container that an earlier job left"
        yield Finding.of("memory-held", Verdict.WARN, f"memory is already in use on {devices.name_held(held)}", fix)


def _for_job_without_devices(finding: Finding, variable: str) -> Finding:
    """Lowers an error to a warning, since a job that hides every device does not depend on them."""
    if finding.level is not Level.ERROR or finding.rule == "maintenance" or finding.verdict is Verdict.DRIFT:
        return finding
    message = f"{finding.message}, but {variable} hides every device from this job"
    return finding.with_verdict(Verdict.WARN, message=message)


# --- The runner's file ---


def _runner_files(request: Request) -> list[TrackedHost]:
    """Returns those that can describe this machine: by its exact name, else by a glob, else those for any machine."""
    name, fleet = request.runner.lower(), request.fleet
    return (
        [entry for entry in fleet if name in map(str.lower, entry.names)]
        or [entry for entry in fleet if any(fnmatchcase(name, glob.lower()) for glob in entry.globs)]
        or [entry for entry in fleet if not entry.names and not entry.globs and not entry.maintenance]
    )


def _untracked(request: Request) -> Finding:
    """Returns the warning that this machine has no runner file. A team that keeps none only gets a note."""
    if not request.fleet:
        return Finding.of("untracked-runner", Verdict.OK, "no runner file is known here, so drift is not checked")
    message = "it matches no runner file, so drift and missing devices are not checked"
    fix = "add a runner file of this name, or give one a `match` that covers it, and render again"
    return Finding.of("untracked-runner", Verdict.WARN, message, fix)


def _drift(request: Request, live: Host, environ: Mapping[str, str]) -> list[Finding]:
    """Compares the machine with the closest of the runner files that can describe it."""
    may_be_a_share = devices.may_have_a_share(live.kind, environ, request.in_image)
    has_its_share = may_be_a_share and 0 < (request.needs.devices or 0) <= (live.devices or 0)
    is_part = devices.sees_a_part(environ) or has_its_share
    options = []
    for entry in _runner_files(request):
        found = []
        for finding in find_drift(replace(entry.host, devices=None) if is_part else entry.host, live):
            if finding.rule == "device-missing" and may_be_a_share:
                message = f"{finding.message}, which may be this job's share"
                fix = "if it is meant to have a share of them, say how many with the job's `devices`"
                finding = finding.with_verdict(Verdict.WARN, message=message, fix=fix)
            if finding.rule == "device-missing" and not entry.names and not entry.globs:
                # It may be a smaller machine that nobody has recorded.
                counts = {"subject": "devices", "expected": str(entry.host.devices), "actual": str(live.devices)}
                finding = finding.with_verdict(Verdict.DRIFT, **counts)
            found.append(finding)
        options.append(found)
    return min(options, key=len)
