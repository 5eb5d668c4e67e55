"""Does this machine fit the job? `check` looks at the machine, and `judge` is pure."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, Sequence

from ci_matrix.agent.devices import held_devices, name_held, sees_a_part, shares_machine
from ci_matrix.agent.probe import installed_software, probe
from ci_matrix.core.findings import Finding, Level, Verdict, level_of, worst
from ci_matrix.core.versions import same_series
from ci_matrix.vendors.fit import find_drift, judge_fit
from ci_matrix.vendors.model import Host, Judgement, Needs, Software, TeamRule
from ci_matrix.vendors.reading import Reading

# PyTorch's wheels bring these stacks along, so a bare host's own copy may never be loaded.
_BUNDLED_IN_WHEELS = ("cuda", "rocm")


@dataclass(frozen=True)
class Tracked:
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
    fleet: tuple[Tracked, ...] = ()


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    reading: Reading | None = None
    software: Software | None = None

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


def check(request: Request) -> Outcome:
    declared = request.needs.software
    kinds = [known.kind for known in (declared, *(entry.host for entry in _entries(request))) if known]
    reading = probe(kinds[0] if kinds else None)
    installed = None
    if request.in_image:
        kind = declared.kind if declared else reading.host.kind if reading else None
        installed = installed_software(kind) or (None if declared else installed_software())
    elif reading and not (request.image or request.image_on_host or (declared and declared.release)):
        installed = installed_software(declared.kind if declared else reading.host.kind)
    return judge(request, reading, installed, os.environ)


def judge(request: Request, reading: Reading | None, installed: Software | None, environ: Mapping[str, str]) -> Outcome:
    software, judgements = _settle_software(request.needs.software, installed)
    entries = _entries(request)
    if entries and all(entry.maintenance for entry in entries):
        reason = f"it is in maintenance: {entries[0].maintenance}"
        fix = "take it offline on GitHub, or remove `maintenance` from its runner file and render again"
        judgements.append(Judgement("maintenance", Verdict.RUNNER_FAULT, reason, fix=fix))
    if reading is None:
        reason = "no accelerator was found, so nothing was checked"
        fix = "put the vendor's tool on PATH, and pass the devices into the container"
        judgements.append(Judgement("no-accelerator", Verdict.UNKNOWN, reason, fix=fix))
    else:
        fit = judge_fit(replace(request.needs, software=software), reading.host, request.team_rules)
        if software and not request.needs.software and not request.in_image:
            fit[0] = _doubt_host_software(fit[0], software)
        judgements += [*reading.problems, *fit, *_drift(entries, reading.host, environ)]
        judgements += _held_at_start(reading, request.needs.devices, environ)
    ranked = sorted(judgements, key=lambda judgement: -list(Verdict).index(judgement.verdict))
    return Outcome([_finding(judgement, request) for judgement in ranked], reading, software)


def _finding(judgement: Judgement, request: Request) -> Finding:
    # Upgrading a host must not break every pull request.
    level = Level.WARNING if judgement.verdict is Verdict.DRIFT else level_of(judgement.verdict)
    return Finding(
        judgement.rule,
        level,
        judgement.verdict,
        f"{request.runner}: {judgement.reason}",
        judgement.fix,
        judgement.evidence,
        runner=request.runner,
        image=request.image,
    )


def _entries(request: Request) -> list[Tracked]:
    """Those that can describe this machine. An exact name wins over a glob."""
    name, fleet = request.runner.lower(), request.fleet
    return (
        [entry for entry in fleet if name in map(str.lower, entry.names)]
        or [entry for entry in fleet if any(fnmatchcase(name, glob.lower()) for glob in entry.globs)]
        or [entry for entry in fleet if not entry.names and not entry.globs and not entry.maintenance]
    )


def _settle_software(declared: Software | None, installed: Software | None) -> tuple[Software | None, list[Judgement]]:
    """What is installed wins, since a tag can move and a name can be wrong."""
    if not installed or not installed.release:
        return declared or installed, []
    if not declared or not declared.release:
        return installed, []
    if declared.kind == installed.kind and same_series(declared.release, installed.release):
        return installed, []
    reason = f"the image is said to hold {declared}, but holds {installed}, which is what was checked"
    fix = f"set `software: {installed}`, so that checks before the run see the same"
    return installed, [Judgement("software-differs", Verdict.WARN, reason, fix=fix)]


def _doubt_host_software(judgement: Judgement, software: Software) -> Judgement:
    if judgement.verdict is not Verdict.MISMATCH or software.kind not in _BUNDLED_IN_WHEELS:
        return judgement
    reason = f"{judgement.reason} (it is installed on this host, but the job's packages may bring their own)"
    return replace(judgement, verdict=Verdict.WARN, reason=reason, fix="say what the job uses with `software`")


def _drift(entries: Sequence[Tracked], live: Host, environ: Mapping[str, str]) -> list[Judgement]:
    """Against the closest of the entries."""
    options = []
    for entry in entries:
        found = find_drift(replace(entry.host, devices=None) if sees_a_part(environ) else entry.host, live)
        if not entry.names and not entry.globs:
            # It may be a smaller machine that nobody has recorded.
            found = [replace(judgement, verdict=Verdict.DRIFT) for judgement in found]
        options.append(found)
    return min(options, key=len, default=[])


def _held_at_start(reading: Reading, needed: int | None, environ: Mapping[str, str]) -> Iterator[Judgement]:
    """Never a fault: from here, an earlier job's leftovers look the same as a neighbour at work."""
    held = held_devices(reading, environ)
    if held and not (needed and len(reading.devices) - len(held) >= needed and not shares_machine(environ)):
        fix = "unless the machine is shared on purpose, end the process or container that an earlier job left"
        yield Judgement("memory-held", Verdict.WARN, f"memory is already in use on {name_held(held)}", fix=fix)
