"""Judges the installed wheels against the machine. Only a wheel that the job uses can stop it. Pure."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.software.installed import Wheel
from ci_matrix.software.wheels import TORCH
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS


def judge_wheels(
    wheels: Sequence[Wheel], host: Host, team_rules: Sequence[TeamRule], is_in_use: bool
) -> Iterator[tuple[Wheel, Finding]]:
    """`wheels` are those of one environment. `is_in_use` is false where the job may yet replace or ignore it."""
    judged = [(wheel, judge_software(wheel.software, host, team_rules)) for wheel in wheels]
    has_one_that_fits = any(w.software.kind == host.kind and f.verdict is not Verdict.MISMATCH for w, f in judged)
    for wheel, finding in judged:
        is_foreign = wheel.software.kind != host.kind
        if is_foreign and (has_one_that_fits or finding.verdict is not Verdict.MISMATCH):
            continue  # it only runs on the CPU, beside what drives the device
        if not is_foreign and not wheel.software.release:
            continue
        evidence = "; ".join(filter(None, (f"it is installed in {wheel.folder}", finding.evidence)))
        finding = replace(finding, message=f"{wheel} is installed: {finding.message}", evidence=evidence)
        if is_foreign:
            finding = replace(finding, fix=f"install a build of {wheel.name} for {host.kind}")
        doubt = _doubt(wheel, is_foreign, has_one_that_fits, is_in_use)
        if doubt and finding.verdict is Verdict.MISMATCH:
            finding = finding.with_verdict(Verdict.WARN, message=f"{finding.message} ({doubt})")
        yield wheel, finding


def runs_on_the_toolkit(wheels: Sequence[Wheel], host: Host) -> bool:
    """Says whether a wheel drives the device through the installed toolkit, and names no release, as torch-npu."""
    has_no_release = any(wheel.software.kind == host.kind and not wheel.software.release for wheel in wheels)
    return has_no_release and not VENDORS[host.kind].rules.bundled_in_wheels


def _doubt(wheel: Wheel, is_foreign: bool, has_one_that_fits: bool, is_in_use: bool) -> str | None:
    if wheel.is_runtime:
        return "it may only be left over from another package"
    if is_foreign and (wheel.is_default_build or wheel.name != TORCH):
        return "it may only have come as another package's dependency"
    if has_one_that_fits and wheel.name != TORCH:
        return "the job may use only the other packages beside it"
    return None if is_in_use else "the job stops only if tests or a training start on it"
