"""Whether a CUDA release runs on a driver: backward, minor-version and forward compatibility."""

from __future__ import annotations

import re

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Version, compare, format_version, in_series, numbers
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.rules import Rules

RULES = Rules.load("cuda")

_RULE = "cuda-driver"
_DRIVERS, _MINOR, _FORWARD = (RULES.compatibility[name] for name in ("drivers", "minor_version", "forward"))
_JETSON = RULES.compatibility["jetson"]
_MINOR_VERSION_LIMITS = "most programs run, but new features and compiling PTX do not"
_SHIPPED = {numbers(release): driver for release, driver in _DRIVERS["by_release"].items()}


def judge(release: str, host: Host) -> Finding:
    software, driver = numbers(release), RULES.comparable("driver", host.driver)
    if host.driver_supports:
        return _judge_by_library(release, host.driver_supports, driver)
    if not driver:
        reason = f"its driver is unknown, so cuda {release} could not be checked"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix="record it with `check-firmware --probe --update`")
    what, on = f"cuda {release}", f"its driver {driver}"
    needed, floor = _driver_for(software), _MINOR["by_major"].get(str(software[0]))
    if needed and _reaches(driver, needed):
        return Finding.of(_RULE, Verdict.OK, f"{what} runs on {on}", evidence=_DRIVERS["source"])
    if any(software[:2] <= own for own in _jetson_releases(driver)):
        return Finding.of(_RULE, Verdict.OK, f"{what} runs on {on}", evidence=_JETSON["source"])
    if floor and not _reaches(driver, floor):
        return _judge_forward(release, floor, driver, host.model)
    if not needed or not floor:
        reason = f"ci-matrix's data of {RULES.updated} does not say whether {what} runs on {on}"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix="once it has passed, say so under `compatibility:`")
    if len(software) == 1:
        reason = f"{on} runs {what} in full only up to some minor version, and the job's is not known"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, evidence=_MINOR["source"], fix=f"set `software: {what}.N`")
    reason = f"{what} is newer than {on}: {_MINOR_VERSION_LIMITS}"
    return Finding.of(_RULE, Verdict.WARN, reason, evidence=_MINOR["source"], fix=_install(needed))


def _judge_by_library(release: str, supports: str, driver: str | None) -> Finding:
    """libcuda's own answer is final, since it is cuda-compat's wherever that is in use."""
    software, library = numbers(release)[:2], numbers(supports)
    on = f"its driver {driver or ''}".strip() + f", whose library supports up to cuda {supports}"
    evidence = "cuDriverGetVersion, with libcuda loaded as the job's steps load it"
    if software <= library:
        return Finding.of(_RULE, Verdict.OK, f"cuda {release} runs on {on}", evidence=evidence)
    fix = _install(_driver_for(software))
    if software[0] == library[0]:
        message = f"cuda {release} is newer than {on}: {_MINOR_VERSION_LIMITS}"
        return Finding.of(_RULE, Verdict.WARN, message, fix, evidence=evidence)
    message = f"cuda {release} does not fit {on}"
    return Finding.of(_RULE, Verdict.MISMATCH, message, f"{fix}, or use cuda {library[0]}", evidence=evidence)


def _install(driver: str | None) -> str:
    return f"install driver {driver} or later" if driver else "install the driver that NVIDIA names for it"


def newest_release_for(driver: str) -> str | None:
    """What nvidia-smi calls `CUDA Version`. None for a driver outside the data."""
    branch = numbers(driver)[0]
    releases = [release for release, first in _SHIPPED.items() if numbers(first)[0] <= branch]
    is_known = releases and branch <= numbers(_SHIPPED[max(_SHIPPED)])[0]
    return format_version(max(releases + _jetson_releases(driver))) if is_known else None


def _jetson_releases(driver: str) -> list[Version]:
    """Lists the releases that a Jetson's driver runs, which are later than its number suggests."""
    of_series = (each for each in _JETSON["drivers"] if in_series(numbers(driver), numbers(each["series"])))
    return [numbers(each["release"]) for each in of_series if _reaches(driver, each["from"])]


def _driver_for(software: Version) -> str | None:
    """The first that is sure to run it in full: the one that ships with it, or with the next in the data."""
    series = software[:2] if len(software) > 1 else max((r for r in _SHIPPED if r[0] <= software[0]), default=())
    later = [release for release in _SHIPPED if release >= series and release[0] >= software[0]]
    return _SHIPPED[min(later)] if later else None


def _reaches(driver: str, needed: str) -> bool:
    """A runner file that gives only the branch, such as 550, is compared by branch."""
    return compare(numbers(driver), numbers(needed)[: len(numbers(driver))]) >= 0


def _judge_forward(release: str, floor: str, driver: str, model: str | None) -> Finding:
    """Judges a driver that is older than the release's major version, which only cuda-compat can bridge."""
    needs, fix = f"cuda {release} needs driver {floor} or later", _install(_driver_for(numbers(release)))
    oldest = _FORWARD["oldest_branch_by_major"].get(str(numbers(release)[0]))
    lacks = is_model(model, _FORWARD["lacks"])
    if lacks or (oldest and not _reaches(driver, oldest)):
        why = f"{model} has no forward compatibility" if lacks else f"forward compatibility starts at branch {oldest}"
        verdict, fix = Verdict.MISMATCH, f"{fix}, or use an older CUDA"
        message = f"{needs}, and does not fit its driver {driver}; {why}"
    else:
        message = f"{needs}, so only forward compatibility can run it on its driver {driver}"
        if is_model(model, _FORWARD["has"]):
            verdict = Verdict.WARN
            message += f"; {model} has that, if the job loads a cuda-compat that accepts this driver's branch"
        else:
            verdict, fix = Verdict.UNKNOWN, fix if model else f"{fix}, or record `model`"
            message += f", and it is not known whether {model or 'its GPU'} has that"
    return Finding.of(_RULE, verdict, message, fix, evidence=_FORWARD["source"])


def is_model(model: str | None, pattern: str) -> bool:
    return bool(re.search(pattern, model or "", re.IGNORECASE))
