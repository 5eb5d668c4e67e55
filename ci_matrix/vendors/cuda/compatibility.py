"""Judges CUDA software against a host: its release against the driver and the GPU, and an image's own requirements."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Bound, Version, compare, format_version, in_series, numbers, parse_version
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.vendor import SAY_SO, Rules

RULES = Rules.load("cuda")

_RULE = "cuda-driver"
_DRIVERS, _MINOR, _FORWARD = (RULES.compatibility[name] for name in ("drivers", "minor_version", "forward"))
_JETSON = RULES.compatibility["jetson"]
_MINOR_VERSION_LIMITS = "most programs run, but new features and compiling PTX do not"
_SHIPPED = {numbers(release): driver for release, driver in _DRIVERS["by_release"].items()}

_ARCHITECTURES, _BUILDS = RULES.compatibility["architectures"], RULES.compatibility["torch_builds"]
_FIRST_RELEASE = {numbers(capability): numbers(first) for capability, first in _ARCHITECTURES["first_release"].items()}

_TERM = re.compile(r"([A-Za-z]{1,20})(!=|<=|>=|=|<|>)(.{1,80})")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # Go's ParseBool
_EVIDENCE = "the NVIDIA container runtime refuses to start such an image; hosts that use CDI may not check"


def judge(release: str, host: Host) -> Finding:
    """Judges a CUDA release against the driver: backward, minor-version and forward compatibility."""
    software, driver = numbers(release), RULES.comparable("driver", host.driver)
    if host.driver_supports:
        return _judge_by_library(release, host.driver_supports, driver)
    if not driver:
        return RULES.driver_unknown(_RULE, release)
    what, on = f"cuda {release}", f"its driver {driver}"
    needed, floor = _driver_for(software), _MINOR["by_major"].get(str(software[0]))
    if needed and _reaches(driver, needed):
        return Finding.of(_RULE, Verdict.OK, f"{what} runs on {on}", evidence=_DRIVERS["source"])
    if any(software[:2] <= own for own in _jetson_releases(driver)):
        return Finding.of(_RULE, Verdict.OK, f"{what} runs on {on}", evidence=_JETSON["source"])
    if floor and not _reaches(driver, floor):
        return _judge_forward(release, floor, driver, host.model)
    if not needed or not floor:
        return RULES.not_in_data(_RULE, release, on)
    if len(software) == 1:
        reason = f"{on} runs {what} in full only up to some minor version, and the job's is not known"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, evidence=_MINOR["source"], fix=f"set `software: {what}.N`")
    reason = f"{what} is newer than {on}: {_MINOR_VERSION_LIMITS}"
    return Finding.of(_RULE, Verdict.WARN, reason, evidence=_MINOR["source"], fix=_upgrade_for(release, driver))


def _judge_by_library(release: str, supports: str, driver: str | None) -> Finding:
    """Judges a release by libcuda's own answer. That is final, since it is cuda-compat's wherever that is in use."""
    software, library = numbers(release)[:2], numbers(supports)
    on = f"its driver {driver or ''}".strip() + f", whose library supports up to cuda {supports}"
    evidence = "cuDriverGetVersion, with libcuda loaded as the job's steps load it"
    if software <= library:
        return Finding.of(_RULE, Verdict.OK, f"cuda {release} runs on {on}", evidence=evidence)
    fix = _upgrade_for(release, driver)
    if software[0] == library[0]:
        message = f"cuda {release} is newer than {on}: {_MINOR_VERSION_LIMITS}"
        return Finding.of(_RULE, Verdict.WARN, message, fix, evidence=evidence)
    message = f"cuda {release} does not fit {on}"
    return Finding.of(_RULE, Verdict.MISMATCH, message, f"{fix}, or use cuda {library[0]}", evidence=evidence)


def _upgrade_for(release: str, present: str | None) -> str:
    """Says what to install for a release. A bare major version needs only the driver of its first release."""
    if any(in_series(numbers(present), numbers(each["series"])) for each in _JETSON["drivers"]) and "." in (
        present or ""
    ):
        return f"install a JetPack that has cuda {release}"  # a Jetson takes no desktop driver
    driver = _driver_for((*numbers(release), 0)[:2])
    return f"install driver {driver} or later" if driver else "install the driver that NVIDIA names for it"


def newest_release_for(driver: str) -> str | None:
    """Returns what nvidia-smi calls a driver's `CUDA Version`, or None for a driver outside the data."""
    branch = numbers(driver)[0]
    releases = [release for release, first in _SHIPPED.items() if numbers(first)[0] <= branch]
    is_known = releases and branch <= numbers(_SHIPPED[max(_SHIPPED)])[0]
    return format_version(max(releases + _jetson_releases(driver))) if is_known else None


def _jetson_releases(driver: str) -> list[Version]:
    """Lists the releases that a Jetson's driver runs, which are later than its number suggests."""
    of_series = (each for each in _JETSON["drivers"] if in_series(numbers(driver), numbers(each["series"])))
    return [numbers(each["release"]) for each in of_series if _reaches(driver, each["from"])]


def _driver_for(software: Version) -> str | None:
    """Returns the first driver that is sure to run a release in full: its own, or that of the next in the data."""
    series = software[:2] if len(software) > 1 else max((r for r in _SHIPPED if r[0] <= software[0]), default=())
    later = [release for release in _SHIPPED if release >= series and release[0] >= software[0]]
    return _SHIPPED[min(later)] if later else None


def _reaches(driver: str, needed: str) -> bool:
    """Says whether a driver is the needed one or later. One that is given only as a branch, 550, is compared so."""
    return compare(numbers(driver), numbers(needed)[: len(numbers(driver))]) >= 0


def _judge_forward(release: str, floor: str, driver: str, model: str | None) -> Finding:
    """Judges a driver that is older than the release's major version, which only cuda-compat can bridge."""
    needs, fix = f"cuda {release} needs driver {floor} or later", _upgrade_for(release, driver)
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


def judge_without_compat(release: str, host: Host) -> Finding | None:
    """Returns the mismatch of a release of a newer major version than the driver's, for a job with no cuda-compat."""
    driver, floor = RULES.comparable("driver", host.driver), _MINOR["by_major"].get(release.partition(".")[0])
    if not driver or not floor or _reaches(driver, floor):
        return None
    message = (
        f"cuda {release} needs driver {floor} or later, and does not fit its driver {driver}; "
        "nothing shows that the job has forward compatibility"
    )
    fix = f"{_upgrade_for(release, driver)}, use an older CUDA, or install cuda-compat and load it"
    return Finding.of(_RULE, Verdict.MISMATCH, message, fix, evidence=_FORWARD["source"])


def is_model(model: str | None, pattern: str) -> bool:
    return bool(re.search(pattern, model or "", re.IGNORECASE))


def capability_of(host: Host) -> str | None:
    """Returns the GPU's compute capability, as it was probed, or else by its model's name."""
    named = (capability for capability, pattern in _ARCHITECTURES["by_model"].items() if is_model(host.model, pattern))
    return host.capability or next(named, None)


def judge_architecture(software: Software, host: Host) -> Finding | None:
    """Returns a finding if the software may have no code for the GPU.

    Compiled code runs on GPUs of the same major capability and an equal or higher minor. PTX is compiled as it loads,
    for any later GPU. So a GPU that is newer than a toolkit is only in doubt, unless the build is known to hold no PTX.
    """
    capability = numbers(capability_of(host))
    if len(capability) != 2:
        return None
    gpu = f"its {host.model or 'GPU'} has compute capability {format_version(capability)}"
    if software.code:
        found = _missing_from_library(software.code, capability, gpu)
    else:
        found = (
            _dropped_by_toolkit(software, capability, gpu)
            or _missing_from_torch(software, capability, gpu)
            or _newer_than_toolkit(software, capability, gpu)
        )
    return replace(found, subject="capability", actual=format_version(capability)) if found else None


def _missing_from_library(code: Sequence[str], capability: Version, gpu: str) -> Finding | None:
    if any(_runs_on(name, capability) for name in code):
        return None
    listed = ", ".join(sorted(code, key=lambda name: (len(name), name)))
    message, evidence = f"its library has no code for the GPU: {gpu}", f"the library itself lists {listed}"
    fix = "use a build that has code for this GPU; no driver helps"
    return Finding.of("cuda-architecture", Verdict.MISMATCH, message, fix, evidence=evidence)


def _runs_on(code: str, capability: Version) -> bool:
    """Says whether code that nvcc calls `sm_86`, `compute_90` (PTX) or `sm_90a` (for that one only) runs on a GPU."""
    form, _, digits = code.partition("_")
    target = divmod(int(digits.rstrip("a")), 10)
    if code.endswith("a"):
        return target == capability
    return target <= capability if form == "compute" else _has_code([target], capability)


def _dropped_by_toolkit(software: Software, capability: Version, gpu: str) -> Finding | None:
    major = numbers(software.release)[0]
    floors = [floor for since, floor in _ARCHITECTURES["floor_by_major"].items() if int(since) <= major]
    if not floors or capability >= numbers(floors[-1]):
        return None
    message = f"{software} needs compute capability {floors[-1]}, and {gpu}"
    fix = "use an earlier major version of CUDA on this GPU; no driver helps"
    return Finding.of("cuda-architecture", Verdict.MISMATCH, message, fix, evidence=_ARCHITECTURES["source"])


def _missing_from_torch(software: Software, capability: Version, gpu: str) -> Finding | None:
    build = _BUILDS["by_release"].get(format_version(numbers(software.release)[:2]))
    if software.torch is None or not build or _has_code(map(numbers, build["code"]), capability):
        return None
    is_newer = capability > numbers(build["code"][-1])
    is_certain = not (is_newer and build.get("may_have_ptx"))
    first_and_last = build.get("only_in_torch", {}).get(format_version(capability))
    if first_and_last:
        torch = numbers(".".join(software.torch.split(".")[:2]))
        if numbers(first_and_last[0]) <= torch <= numbers(first_and_last[1]):
            return None
        is_certain = bool(torch)
    message = f"PyTorch's build for {software} {'has' if is_certain else 'may have'} no code for it: {gpu}"
    fitting = (
        name for name, other in _BUILDS["by_release"].items() if _has_code(map(numbers, other["code"]), capability)
    )
    releases = sorted(fitting, key=numbers)
    advice = f"cuda {releases[0 if is_newer else -1]}" if releases else "this GPU"
    verdict = Verdict.MISMATCH if is_certain else Verdict.WARN
    fix = f"use a build of PyTorch for {advice}; no driver helps"
    return Finding.of("cuda-architecture", verdict, message, fix, evidence=_BUILDS["source"])


def _newer_than_toolkit(software: Software, capability: Version, gpu: str) -> Finding | None:
    release = numbers(software.release)[:2]
    targets = [target for target, first in _FIRST_RELEASE.items() if first[: len(release)] <= release]
    if capability < min(_FIRST_RELEASE) or _has_code(targets, capability):
        return None
    firsts = [first for target, first in _FIRST_RELEASE.items() if _has_code([target], capability)]
    if not firsts:
        message = f"{gpu}, which is not in ci-matrix's data of {RULES.updated}, so {software} may have no code for it"
        return Finding.of("cuda-architecture", Verdict.UNKNOWN, message, SAY_SO)
    message = f"{gpu}, which is newer than {software}: only programs that carry PTX can run"
    fix = f"use cuda {format_version(min(firsts))} or later on this GPU"
    return Finding.of("cuda-architecture", Verdict.WARN, message, fix, evidence=_ARCHITECTURES["newer_source"])


def _has_code(targets: Iterable[Version], capability: Version) -> bool:
    return any(target[0] == capability[0] and target <= capability for target in targets)


class _InvalidTermError(Exception):
    pass


def judge_requirements(environment: Mapping[str, str], host: Host) -> list[Finding]:
    """Returns a finding for each of an image's `NVIDIA_REQUIRE_*` variables that the host may not meet.

    One that is met gives none, since that proves little: NGC's images say `cuda>=9.0` whatever they hold.
    """
    driver = RULES.comparable("driver", host.driver)
    if not driver or environment.get("NVIDIA_DISABLE_REQUIRE") in _TRUE:
        return []
    facts = {"cuda": newest_release_for(driver), "driver": driver, "arch": capability_of(host)}
    judged = (_judge_requirement(name, text, facts, host) for name, text in _requirements(environment).items())
    return [finding for finding in judged if finding]


def _judge_requirement(name: str, text: str, facts: Mapping[str, str | None], host: Host) -> Finding | None:
    rule = "nvidia-require"
    try:
        is_met = evaluate(text, facts, _brands(host.model))
    except _InvalidTermError as error:
        reason = f"the image's {name} has the term {str(error)[:80]!r}, which the container runtime refuses"
        return Finding.of(rule, Verdict.MISMATCH, reason, "correct the image", evidence=_EVIDENCE)
    if is_met:
        return None
    first = text.split()[0][:80]
    wanted = f"the image's {name} ({first}, or what else it lists)"
    if is_met is None:
        reason = f"whether it meets {wanted} depends on what its runner file does not say"
        return Finding.of(rule, Verdict.UNKNOWN, reason, fix="record its `model`")
    reason = f"its driver {facts['driver']} does not meet {wanted}"
    fix = "install a driver that it lists, or set NVIDIA_DISABLE_REQUIRE=1 in the container"
    return Finding.of(rule, Verdict.MISMATCH, reason, fix, evidence=_EVIDENCE, expected=first)


def evaluate(text: str, facts: Mapping[str, str | None], brands: tuple[str, ...]) -> bool | None:
    """Evaluates one variable as libnvidia-container does: a space is OR, and a comma is AND.

    Returns None where the runner file cannot settle it. `brands` are those that the GPU may have, if that is known.
    """
    answers = {_evaluate_as(text, facts, brand) for brand in brands or (None,)}
    return answers.pop() if len(answers) == 1 else None


def _evaluate_as(text: str, facts: Mapping[str, str | None], brand: str | None) -> bool | None:
    answer: bool | None = not text.split()
    for group in text.split():
        holds: bool | None = True
        for term in filter(None, group.split(",")):
            value = _term(term, facts, brand)
            if value is False:
                holds = False
                break
            holds = holds and value
        if holds:
            return True
        if holds is None:
            answer = None
    return answer


def _term(term: str, facts: Mapping[str, str | None], brand: str | None) -> bool | None:
    match = _TERM.fullmatch(term)
    key, sign, wanted = (match[1].lower(), match[2], match[3]) if match else ("", "", "")
    if key == "brand" and sign in ("=", "!="):
        return None if brand is None else (brand == wanted.lower()) == (sign == "=")
    if key not in facts or not parse_version(wanted):
        raise _InvalidTermError(term)
    fact = facts[key]
    return Bound("==" if sign == "=" else sign, wanted).admits(fact) if fact else None


def _requirements(environment: Mapping[str, str]) -> dict[str, str]:
    found = {
        name: text
        for name, text in environment.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }
    version = re.match(r"\d{1,2}\.\d{1,2}", environment.get("CUDA_VERSION", ""))
    if version and "NVIDIA_REQUIRE_CUDA" not in found:
        found["CUDA_VERSION"] = f"cuda>={version[0]}"
    return found


def _brands(model: str | None) -> tuple[str, ...]:
    """Returns the brands that a GPU may have. NVML's are not documented, so each likely one must give one answer."""
    if is_model(model, _FORWARD["has"]):
        return ("nvidia", "tesla")
    if is_model(model, "titan"):
        return ("titan", "titanrtx")
    return ("geforce", "geforcertx") if is_model(model, _FORWARD["lacks"]) else ()
