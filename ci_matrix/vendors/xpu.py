"""Intel XPU: inventory, drift and exact pins only."""

from __future__ import annotations

import re
from typing import Any

from ci_matrix.core.findings import Verdict
from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Rules, Run
from ci_matrix.vendors.model import Host, Judgement
from ci_matrix.vendors.reading import Device, Reading, field, number, value

RULES = Rules.beside(__file__)

_MIB = 2**20
_MOST_DEVICES = 64


def probe(run: Run) -> str:
    listing = run("xpu-smi", "discovery", "-j")
    found = parse(listing)
    # The list has neither driver nor firmware.
    devices = found.devices[:_MOST_DEVICES] if found else ()
    return "\n".join([listing, *(run("xpu-smi", "discovery", "-d", device.index, "-j") for device in devices)])


def parse(text: str) -> Reading | None:
    listed: list[Device] = []
    single: list[Device] = []
    for document in reading.json_objects(text):
        listed += filter(None, map(_device, reading.objects(document.get("device_list"))))
        single += filter(None, [_device(document)])
    for index, block in reading.blocks(r"^\| (\d{1,3}) {1,12}(?=\| Device (?:Type|Name):)", text):
        facts = (field(name, block) for name in ("Device Name", "Driver Version", "GFX Firmware Version"))
        device = Device(index, next(facts), next(facts), next(facts))
        (single if device.driver else listed).append(device)
    if not listed and not single and not any(reading.known_faults(RULES, text)):
        return None
    return reading.make_reading(RULES, text, listed + single, is_whole=bool(listed))


def _device(facts: dict[str, Any]) -> Device | None:
    if not re.fullmatch(r"\d{1,3}", str(facts.get("device_id"))) or "device_name" not in facts:
        return None
    total, free = (number(facts.get(f"memory_{name}_size_byte"), _MIB) for name in ("physical", "free"))
    return Device(
        str(facts["device_id"]),
        value(facts["device_name"]),
        value(facts.get("driver_version")),
        value(facts.get("gfx_firmware_version")),
        None if total is None or free is None else total - free,
        total,
    )


def same_driver(recorded: str, live: str) -> bool | None:
    return recorded.lower() == live.lower()


def judge(release: str, host: Host) -> Judgement:
    fix = "pin the driver that works with `requires:`, or say what you have seen under `compatibility:`"
    reason = f"whether xpu {release} fits it cannot be told from versions"
    return Judgement("xpu-driver", Verdict.UNKNOWN, reason, RULES.compatibility["source"], fix)
