"""AMD ROCm. Three numberings overlap: ROCm's, the driver's release and its kernel module's.

A runner file's `driver` is a release where it has two parts (6.4) or is 30 or more (30.10.1). Anything
else is the module's version, which is what the tools print: module 6.3.6 is of release 6.0.
"""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import format_version, numbers, same_series
from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Rules, Run
from ci_matrix.vendors.model import Host, Judgement
from ci_matrix.vendors.reading import Device, Reading, dig, find, number, value

RULES = Rules.beside(__file__)

_RULE = "rocm-driver"
_SUPPORTED: Mapping[str, list[str]] = RULES.compatibility["supported_by_driver"]
_FIRST_OWN_NUMBER = 30  # from here on, driver releases no longer share ROCm's numbers
_MARKS = re.compile(r'AMDSMI|amdgpu|ROC[mk]|"card\d|"gpu_data"|"asic"')
# `ROCm version` is the tool's own install, and an in-kernel driver prints `Linuxversion...`: neither is read.
_VERSION = r"(\d{1,2}(?:\.\d{1,9}){1,3})\b"
_DRIVER_LINES = (
    rf'amdgpu[ _]version"?: {{0,9}}"?{_VERSION}',
    rf'Driver version"?: {{0,9}}"?{_VERSION}',
    rf"^amdgpu[/,] ?{_VERSION}.{{0,200}}: installed",
)
_MIB = 2**20


def probe(run: Run) -> str:
    static = run("amd-smi", "static", "--json")
    found = parse(static)
    if found and found.devices:
        version = "" if found.host.driver else run("amd-smi", "version")
        return "\n".join([static, version, run("amd-smi", "metric", "--mem-usage", "--json")])
    # amd-smi is missing from older releases, and can need a closer driver than ROCm itself does.
    older = run("rocm-smi", "--showdriverversion", "--showproductname", "-v", "--showmeminfo", "vram", "--json")
    return older or static


def parse(text: str) -> Reading | None:
    if not _MARKS.search(text) and not any(reading.known_faults(RULES, text)):
        return None
    devices = [device for document in reading.json_objects(text) for device in _devices(document)]
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    return reading.make_reading(RULES, text, devices, driver)


def _devices(document: dict[str, Any]) -> Iterator[Device]:
    for gpu in reading.objects(document.get("gpu_data", document)):  # amd-smi 6 prints a bare list
        if isinstance(gpu.get("gpu"), int):
            driver = value(dig(gpu, "driver", "version") or dig(gpu, "driver", "driver_version"))
            image = gpu.get("ifwi") or gpu.get("vbios")
            yield Device(
                str(gpu["gpu"]),
                _model(dig(gpu, "asic", "market_name")),
                RULES.comparable("driver", driver),
                value(dig(image, "part_number")) or value(dig(image, "version")),
                number(dig(gpu, "mem_usage", "used_vram", "value")),
                number(dig(gpu, "vram", "size", "value")),
            )
    for name, card in document.items():  # rocm-smi
        if re.fullmatch(r"card\d{1,3}", name) and isinstance(card, dict):
            facts = {key.lower(): fact for key, fact in card.items()}
            yield Device(
                name[len("card") :],
                _model(facts.get("card series")) or _model(facts.get("device name")),
                firmware=value(facts.get("vbios version")),
                memory_used=number(facts.get("vram total used memory (b)"), _MIB),
                memory_total=number(facts.get("vram total memory (b)"), _MIB),
            )


def _model(text: object) -> str | None:
    name = value(text)
    return None if not name or name.startswith("0x") else name


def same_driver(recorded: str, live: str) -> bool | None:
    if _is_release(recorded) == _is_release(live):
        return same_series(recorded, live)
    releases = _release_of(recorded), _release_of(live)
    return releases[0] == releases[1] if all(releases) else None


def judge(release: str, host: Host) -> Judgement:
    driver, series = RULES.comparable("driver", host.driver), format_version(numbers(release)[:2])
    what = f"rocm {release}"
    if not driver:
        reason = f"its driver is unknown, so {what} could not be checked (an in-kernel driver has no version)"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, fix="record it with `check-firmware --probe --update`")
    driver_release = _release_of(driver)
    if not driver_release or driver_release not in _SUPPORTED:
        kind = "driver release" if _is_release(driver) else "amdgpu module"
        reason = f"its {kind} {driver} is not in ci-matrix's data of {RULES.updated}, so {what} was not checked"
        fix = "once it has passed, say so under `compatibility:`; a driver's release is written in two parts, like 6.4"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, fix=fix)
    on, evidence = f"its driver {driver}", RULES.compatibility["source"]
    if not _is_release(driver):
        on = f"its amdgpu module {driver} (driver release {driver_release})"
        evidence += f"; {RULES.compatibility['modules_source']}"
    supported = _SUPPORTED[driver_release]
    if series in supported:
        return Judgement(_RULE, Verdict.OK, f"{what} is supported on {on}", evidence)
    fitting = [name for name, releases in _SUPPORTED.items() if series in releases]
    if not fitting:
        reason = f"{what} is not in ci-matrix's data of {RULES.updated}, so it was not checked against {on}"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, fix="once it has passed, say so under `compatibility:`")
    fix = f"install driver release {fitting[0]} to {fitting[-1]}, or use ROCm {supported[0]} to {supported[-1]}"
    return Judgement(_RULE, Verdict.MISMATCH, f"{what} does not fit {on}", evidence, fix)


def _is_release(driver: str) -> bool:
    return len(numbers(driver)) == 2 or numbers(driver)[0] >= _FIRST_OWN_NUMBER


def _release_of(driver: str) -> str | None:
    if _is_release(driver):
        return format_version(numbers(driver)[:2])
    release: str | None = RULES.compatibility["driver_by_module"].get(driver)
    return release
