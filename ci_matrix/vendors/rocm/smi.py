"""Runs amd-smi or rocm-smi, and reads each of their formats."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, Sequence

from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Run
from ci_matrix.vendors.reading import Device, Reading, dig, field, find, number, value
from ci_matrix.vendors.rocm.judging import RULES
from ci_matrix.vendors.usage import Usage, amount
from ci_matrix.vendors.visibility import Selection, listed_ids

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
    if not _MARKS.search(text) and not any(reading.known_faults(RULES, text)):
        return None
    devices = [usage.device for usage in _json_usage(text)]
    table = list(_table_devices(text))
    devices += [*(device for device, _ in table), *_static_devices(text), *_rocm_smi_devices(text)]
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    problems = [(device.index, reading.memory_errors(device.index)) for device, errors in table if errors]
    return reading.make_reading(RULES, text, devices, driver, problems)


def read_usage(run: Run) -> list[Usage]:
    """Gives no holders, since many releases of amd-smi list a process under every GPU, or under none."""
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
    for index, block in reading.blocks(r"^GPU: (\d{1,3})$", text):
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
    for document in reading.json_objects(text):
        for gpu in reading.objects(document.get("gpu_data", document)):  # amd-smi 6 prints a bare list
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
    """Gives the figure under the first of `names` that is there. ROCm 6.0 has other names, and gives no unit."""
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
    """The runtime's variable is applied first, and HIP's to what it left. Neither numbers GPUs as amd-smi does."""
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
