"""Whether a CUDA release has code for a GPU.

Compiled code runs on GPUs of the same major capability and an equal or higher minor. PTX is compiled as it loads, for
any later GPU. So a GPU that is newer than a toolkit is only in doubt, unless the build is known to hold no PTX.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Version, format_version, numbers
from ci_matrix.vendors.cuda.judging import RULES, is_model
from ci_matrix.vendors.model import Host, Software

_ARCHITECTURES, _BUILDS = RULES.compatibility["architectures"], RULES.compatibility["torch_builds"]
_FIRST_RELEASE = {numbers(capability): numbers(first) for capability, first in _ARCHITECTURES["first_release"].items()}


def capability_of(host: Host) -> str | None:
    """A probed capability wins over a model's name."""
    named = (capability for capability, pattern in _ARCHITECTURES["by_model"].items() if is_model(host.model, pattern))
    return host.capability or next(named, None)


def judge_architecture(software: Software, host: Host) -> Finding | None:
    capability = numbers(capability_of(host))
    if len(capability) != 2:
        return None
    gpu = f"its {host.model or 'GPU'} has compute capability {format_version(capability)}"
    found = (
        _dropped_by_toolkit(software, capability, gpu)
        or _missing_from_torch(software, capability, gpu)
        or _newer_than_toolkit(software, capability, gpu)
    )
    return replace(found, subject="capability", actual=format_version(capability)) if found else None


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
    dropped_in = numbers(build.get("dropped_in_torch", {}).get(format_version(capability)))
    if dropped_in:
        torch = numbers(".".join(software.torch.split(".")[:2]))
        if torch and torch < dropped_in:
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
        return Finding.of(
            "cuda-architecture", Verdict.UNKNOWN, message, "once it has passed, say so under `compatibility:`"
        )
    message = f"{gpu}, which is newer than {software}: only programs that carry PTX can run"
    fix = f"use cuda {format_version(min(firsts))} or later on this GPU"
    return Finding.of("cuda-architecture", Verdict.WARN, message, fix, evidence=_ARCHITECTURES["newer_source"])


def _has_code(targets: Iterable[Version], capability: Version) -> bool:
    return any(target[0] == capability[0] and target <= capability for target in targets)
