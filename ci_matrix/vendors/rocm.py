"""AMD ROCm: reads amd-smi and rocm-smi, and judges a release against a driver and a GPU.

Three numberings overlap: ROCm's, the driver's release and its kernel module's.
A runner file's `driver` is a release where it has two parts (6.4) or is 30 or more (30.10.1). Anything
else is the module's version, which is what the tools print: module 6.3.6 is of release 6.0.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import format_version, in_series, numbers, same_series
from ci_matrix.vendors.model import Device, Host, Reading, Selection, Software, Usage, listed_ids
from ci_matrix.vendors.tool_output import (
    amount,
    blocks,
    dig,
    field,
    find,
    json_objects,
    known_faults,
    make_reading,
    memory_errors,
    number,
    objects,
    value,
)
from ci_matrix.vendors.vendor import RECORD_IT, SAY_SO, Rules, Run, Vendor

RULES = Rules.load("rocm")

_MARKS = re.compile(r'AMD-?SMI|MARKET_NAME|amdgpu|ROC[mk]|"card\d|GPU\[\d|"gpu_data"|"asic"')
# `ROCm version` is the tool's own install, and is not read. Nor is the kernel's release, which the tools print for an
# in-kernel driver: a module's version is only numbers, and `6.8.0-45-generic` goes on.
_NUMBERS = r"(\d{1,2}(?:\.\d{1,9}){1,3})"
_VERSION = rf"{_NUMBERS}(?![\w+-]|\.\w)"
_DRIVER_LINES = (
    rf'(?i)amdgpu[ _]version"?: {{0,9}}"?{_VERSION}',
    rf'Driver version"?: {{0,9}}"?{_VERSION}',
    rf"^amdgpu[/,] ?{_NUMBERS}\b.{{0,200}}: installed",
)
# amd-smi with no arguments gives each GPU two rows.
_TABLE_ROWS = re.compile(
    r"^\| [0-9a-f]{4}:[0-9a-f:.]{7} {1,40}([^|\n]{1,60})\|(.{0,200})\n"
    r"\| {1,5}(\d{1,3}) [^|\n]{0,60}\|(?:.{0,80}? (\d{1,9})/(\d{1,9}) ([MG])B)?",
    re.MULTILINE | re.IGNORECASE,
)
_ERROR_COUNT = r"(?:C|N/A) {1,20}(\d{1,12}) {1,40}(?:\d{1,5}/\S{1,5} W|N/A)"  # `UEC`, between temperature and power
_MIB = 2**20
_USAGE_COMMANDS = (
    ("amd-smi", "metric", "--usage", "--power", "--mem-usage", "--json"),
    ("rocm-smi", "--showuse", "--showpower", "--showmeminfo", "vram", "--json"),
)

_RULE = "rocm-driver"
_SUPPORTED: Mapping[str, list[str]] = RULES.compatibility["supported_by_driver"]
_FIRST_OWN_NUMBER = 30  # from here on, driver releases no longer share ROCm's numbers
_ARCHITECTURES = RULES.compatibility["architectures"]
_KNOWN_SERIES = sorted({series for releases in _SUPPORTED.values() for series in releases}, key=numbers)


def probe(run: Run) -> str:
    text = _ask_either_tool(run)
    found = parse(text)
    # A kernel that was built from source has a release that looks like a module's version.
    driver = found and found.devices and found.host.driver
    return text.replace(driver, "N/A") if driver and driver == run("uname", "-r").strip() else text


def _ask_either_tool(run: Run) -> str:
    static = run("amd-smi", "static", "--json")
    found = parse(static)
    if found and found.devices:
        version = "" if found.host.driver else run("amd-smi", "version")
        return "\n".join([static, version, run("amd-smi", "metric", "--mem-usage", "--json")])
    # amd-smi is missing from older releases, and can need a closer driver than ROCm itself does.
    older = run("rocm-smi", "--showdriverversion", "--showproductname", "-v", "--showmeminfo", "vram", "--json")
    return older or static


def parse(text: str) -> Reading | None:
    if not _MARKS.search(text) and not any(known_faults(RULES, text)):
        return None
    devices = [usage.device for usage in _json_usage(text)]
    table = list(_table_devices(text))
    devices += [*(device for device, _ in table), *_static_devices(text), *_rocm_smi_devices(text)]
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    problems = [(device.index, memory_errors(device.index)) for device, errors in table if errors]
    return make_reading(RULES, text, devices, driver, problems)


def read_usage(run: Run) -> list[Usage]:
    """Returns what each GPU is doing. It names no holders: amd-smi often lists a process under every GPU, or none."""
    for command in _USAGE_COMMANDS:
        found = list(_json_usage(run(*command)))
        if any(usage.device.memory_used is not None for usage in found):
            return found
    return []


def _table_devices(text: str) -> Iterator[tuple[Device, int | None]]:
    """Reads amd-smi's table, and gives each device with its count of uncorrected memory errors."""
    firmware = find(r"(?i)^\| (?:VBIOS|IFWI) version: {0,20}(\S{1,80})", text)
    for name, sensors, index, used, total, unit in _TABLE_ROWS.findall(text):
        scale = 1024 if unit == "G" else 1
        memory = (int(used) * scale, int(total) * scale) if unit else (None, None)
        yield Device(index, _model(name), None, firmware, *memory), number(find(_ERROR_COUNT, sensors))


def _static_devices(text: str) -> Iterator[Device]:
    """Reads `amd-smi static` without --json."""
    for index, block in blocks(r"^GPU: (\d{1,3})$", text):
        image = find(r"^ +(?:VBIOS|IFWI):\n(?: {5,}.*\n){0,4}? {5,}PART_NUMBER: (.*)", block)
        driver = find(rf"^ +DRIVER:\n(?: {{5,}}.*\n){{0,4}}? {{5,}}(?:DRIVER_)?VERSION: {_VERSION}", block)
        target = field("TARGET_GRAPHICS_VERSION", block)
        yield Device(index, _model(field("MARKET_NAME", block)), driver, image, capability=target)


def _rocm_smi_devices(text: str) -> Iterator[Device]:
    """Reads rocm-smi without --json."""
    cards: dict[str, dict[str, str]] = {}
    for index, name, fact in re.findall(r"(?m)^GPU\[(\d{1,3})\]\s{0,20}: ([^:\n]{1,80}):(.{0,200})", text):
        cards.setdefault(index, {})[name] = fact
    return (_rocm_smi_usage(index, card).device for index, card in cards.items())


def _json_usage(text: str) -> Iterator[Usage]:
    for document in json_objects(text):
        for gpu in objects(document.get("gpu_data", document)):  # amd-smi 6 prints a bare list
            if isinstance(gpu.get("gpu"), int):
                yield _amd_smi_usage(gpu)
        for name, card in document.items():
            if re.fullmatch(r"card\d{1,3}", name) and isinstance(card, dict):
                yield _rocm_smi_usage(name[len("card") :], card)


def _amd_smi_usage(gpu: dict[str, Any]) -> Usage:
    driver = find(f"^{_VERSION}", value(dig(gpu, "driver", "version") or dig(gpu, "driver", "driver_version")) or "")
    image = gpu.get("ifwi") or gpu.get("vbios")
    device = Device(
        str(gpu["gpu"]),
        _model(dig(gpu, "asic", "market_name")),
        driver,
        value(dig(image, "part_number")) or value(dig(image, "version")),
        number(_figure(gpu.get("mem_usage"), "used_vram")),
        number(dig(gpu, "vram", "size", "value") or _figure(gpu.get("mem_usage"), "total_vram")),
        value(dig(gpu, "asic", "target_graphics_version")),
    )
    utilization = _figure(gpu.get("usage"), "gfx_activity", "gfx_usage")
    return Usage(device, amount(utilization), amount(_figure(gpu.get("power"), "socket_power", "current_power")))


def _figure(section: object, *names: str) -> object:
    """Returns the figure under the first of `names` that is there. ROCm 6.0 has other names, and gives no unit."""
    figure = next((dig(section, name) for name in names if dig(section, name) is not None), None)
    return figure.get("value") if isinstance(figure, dict) else figure


def _rocm_smi_usage(index: str, card: dict[str, Any]) -> Usage:
    facts = {key.lower(): fact for key, fact in card.items()}
    device = Device(
        index,
        _model(facts.get("card series")) or _model(facts.get("device name")),
        firmware=value(facts.get("vbios version")),
        memory_used=number(facts.get("vram total used memory (b)"), _MIB),
        memory_total=number(facts.get("vram total memory (b)"), _MIB),
        capability=value(facts.get("gfx version")),
    )
    power = facts.get("current socket graphics package power (w)") or facts.get("average graphics package power (w)")
    return Usage(device, amount(facts.get("gpu use (%)")), amount(power))


def _model(text: object) -> str | None:
    name = value(text)
    return None if not name or name.startswith("0x") else name


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """Returns how many GPUs the job's variables leave.

    The runtime's variable is applied first, and HIP's to what it left. Neither numbers GPUs as amd-smi does.
    """
    runtime, *of_hip = RULES.process_visibility
    if environ.get(runtime) == "":
        return Selection(runtime, 0, ())
    hip = next((variable for variable in of_hip if listed_ids(variable, environ)), None)
    count, selection = len(devices), None
    for variable in filter(None, (runtime, hip)):
        ids = listed_ids(variable, environ)
        if ids:
            count = sum(not devices or not entry.isdigit() or (number(entry) or 0) < count for entry in ids)
            selection = Selection(variable, count)
    return selection


def same_driver(recorded: str, live: str) -> bool | None:
    if _is_release(recorded) == _is_release(live):
        return same_series(recorded, live)
    releases = _release_of(recorded), _release_of(live)
    return releases[0] == releases[1] if all(releases) else None


def judge(release: str, host: Host) -> Finding:
    """Judges a release of ROCm against the driver, by AMD's table."""
    driver, what = RULES.comparable("driver", host.driver), f"rocm {release}"
    if not driver:
        reason = f"its driver is unknown, so {what} could not be checked (an in-kernel driver has no version)"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, f"if it has AMD's own module, {RECORD_IT}")
    driver_release = _release_of(driver)
    if not driver_release or driver_release not in _SUPPORTED:
        kind = "driver release" if _is_release(driver) else "amdgpu module"
        reason = f"its {kind} {driver} is not in ci-matrix's data of {RULES.updated}, so {what} was not checked"
        fix = f"{SAY_SO}; a driver's release is written in two parts, like 6.4"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix=fix)
    on, evidence = f"its driver {driver}", RULES.compatibility["source"]
    if not _is_release(driver):
        on = f"its amdgpu module {driver} (driver release {driver_release})"
        evidence += f"; {RULES.compatibility['modules_source']}"
    supported = _SUPPORTED[driver_release]
    # A bare major version may be any of its releases.
    possible = {series for series in _KNOWN_SERIES if in_series(numbers(series), numbers(release)[:2])}
    if not possible:
        return RULES.not_in_data(_RULE, release, on)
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
    """Returns a finding if the GPU is newer than the release, which then may have no code for it."""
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
    found = Finding.of("rocm-architecture", verdict, message, fix, evidence=_ARCHITECTURES["source"])
    return replace(found, subject="capability", actual=target)


def release_of_digits(digits: str) -> str | None:
    """Returns the known release that a tag spells without dots: `720` is 7.2.0, but `714` is 7.14."""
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


VENDOR = Vendor(
    RULES,
    judge,
    probe,
    parse,
    same_driver,
    judge_architecture=judge_architecture,
    select_devices=select_devices,
    release_of_digits=release_of_digits,
    known_drivers=tuple(_SUPPORTED),
    read_usage=read_usage,
)
