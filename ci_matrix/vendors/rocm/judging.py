"""Whether a ROCm release fits a driver and a GPU.

Three numberings overlap: ROCm's, the driver's release and its kernel module's.
A runner file's `driver` is a release where it has two parts (6.4) or is 30 or more (30.10.1). Anything
else is the module's version, which is what the tools print: module 6.3.6 is of release 6.0.
"""

from __future__ import annotations

import re
from typing import Mapping

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import format_version, in_series, numbers, same_series
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.rules import Rules

RULES = Rules.load("rocm")

_RULE = "rocm-driver"
_SUPPORTED: Mapping[str, list[str]] = RULES.compatibility["supported_by_driver"]
_FIRST_OWN_NUMBER = 30  # from here on, driver releases no longer share ROCm's numbers
_ARCHITECTURES = RULES.compatibility["architectures"]
_KNOWN_SERIES = sorted({series for releases in _SUPPORTED.values() for series in releases}, key=numbers)


def same_driver(recorded: str, live: str) -> bool | None:
    if _is_release(recorded) == _is_release(live):
        return same_series(recorded, live)
    releases = _release_of(recorded), _release_of(live)
    return releases[0] == releases[1] if all(releases) else None


def judge(release: str, host: Host) -> Finding:
    driver, what = RULES.comparable("driver", host.driver), f"rocm {release}"
    if not driver:
        reason = f"its driver is unknown, so {what} could not be checked (an in-kernel driver has no version)"
        fix = "if it has AMD's own module, record it with `check-firmware --probe --update`"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix=fix)
    driver_release = _release_of(driver)
    if not driver_release or driver_release not in _SUPPORTED:
        kind = "driver release" if _is_release(driver) else "amdgpu module"
        reason = f"its {kind} {driver} is not in ci-matrix's data of {RULES.updated}, so {what} was not checked"
        fix = "once it has passed, say so under `compatibility:`; a driver's release is written in two parts, like 6.4"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix=fix)
    on, evidence = f"its driver {driver}", RULES.compatibility["source"]
    if not _is_release(driver):
        on = f"its amdgpu module {driver} (driver release {driver_release})"
        evidence += f"; {RULES.compatibility['modules_source']}"
    supported = _SUPPORTED[driver_release]
    # A bare major version may be any of its releases.
    possible = {series for series in _KNOWN_SERIES if in_series(numbers(series), numbers(release)[:2])}
    if not possible:
        reason = f"{what} is not in ci-matrix's data of {RULES.updated}, so it was not checked against {on}"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix="once it has passed, say so under `compatibility:`")
    if possible.issubset(supported):
        return Finding.of(_RULE, Verdict.OK, f"{what} is supported on {on}", evidence=evidence)
    if possible.intersection(supported):
        reason = f"{on} supports only some releases of {what}, and the job's is not known"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix=f"set `software: {what}.N`", evidence=evidence)
    fitting = [name for name, releases in _SUPPORTED.items() if possible.intersection(releases)]
    fix = f"install driver release {fitting[0]} to {fitting[-1]}, or use ROCm {supported[0]} to {supported[-1]}"
    reason = f"AMD does not list {what} for {on}: the pair is untested, but not known to fail"
    return Finding.of(_RULE, Verdict.WARN, reason, evidence=evidence, fix=fix)


def judge_architecture(software: Software, host: Host) -> Finding | None:
    release, targets = numbers(software.release), _ARCHITECTURES["by_target"]
    named = (name for name, facts in targets.items() if re.search(facts["models"], host.model or "", re.IGNORECASE))
    target = host.capability if host.capability in targets else next(named, None)
    if not target or release >= numbers(targets[target]["first_release"])[: len(release)]:
        return None
    first, gpu = targets[target]["first_release"], f"its {host.model or 'GPU'} ({target})"
    if software.torch is not None and release < numbers(targets[target]["first_torch_build"]):
        verdict, message = Verdict.MISMATCH, f"PyTorch's build for {software} has no code for {gpu}"
    else:
        verdict, message = Verdict.WARN, f"{gpu} is newer than {software}, which may have no code for it"
    fix = f"use rocm {first} or later on this GPU"
    return Finding.of(
        "rocm-architecture",
        verdict,
        message,
        fix,
        evidence=_ARCHITECTURES["source"],
        subject="capability",
        actual=target,
    )


def release_of_digits(digits: str) -> str | None:
    """`720` is 7.2.0, but `714` is 7.14: the reading that is a known release wins."""
    width = 2 if digits.startswith("1") else 1
    major, rest = digits[:width], digits[width:]
    if len(rest) < 2:
        return ".".join(filter(None, (major, rest)))
    for minor, patch in ((rest[:2], rest[2:]), (rest[:1], rest[1:])):
        series = f"{major}.{minor}"
        if series in _KNOWN_SERIES and int(patch or 0) <= RULES.compatibility["last_patches"].get(series, 9):
            return f"{series}.{patch}" if patch else series
    return None


def _is_release(driver: str) -> bool:
    return len(numbers(driver)) == 2 or numbers(driver)[0] >= _FIRST_OWN_NUMBER


def _release_of(driver: str) -> str | None:
    if _is_release(driver):
        return format_version(numbers(driver)[:2])
    spelt = re.fullmatch(r"(?:\d+\.){3}(\d\d)(\d\d)\d{4}", driver)  # module 6.19.14.31400100 is of release 31.40
    release: str | None = f"{spelt[1]}.{spelt[2]}" if spelt else RULES.compatibility["driver_by_module"].get(driver)
    return release
