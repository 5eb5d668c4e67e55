"""Intel XPU: inventory, drift and exact pins only."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Run, Vendor
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.reading import Device, Reading, field, find, number, value
from ci_matrix.vendors.rules import Rules
from ci_matrix.vendors.visibility import Selection, listed_ids

RULES = Rules.load("xpu")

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
    states: list[tuple[str, str]] = []
    for document in reading.json_objects(text):
        entries = reading.objects(document.get("device_list"))
        listed += filter(None, map(_device, entries))
        single += filter(None, [_device(document)])
        states += [(str(facts.get("device_id")), str(facts.get("device_state"))) for facts in (*entries, document)]
    for index, block in reading.blocks(r"^\| (\d{1,3}) {1,12}(?=\| Device (?:Type|Name):)", text):
        facts = (field(name, block) for name in ("Device Name", "Driver Version", "GFX Firmware Version"))
        device = Device(index, next(facts), next(facts), next(facts))
        (single if device.driver else listed).append(device)
        states.append((index, field("Device State", block) or ""))
    # From 2.0, xpu-smi with no arguments prints a table like nvidia-smi's.
    driver = find(r"XPU-SMI .{0,80}?(?:Driver|KMD)(?: Version)?: {0,9}(\S{1,80})", text)
    listed += [device for device, _ in reading.table_devices(text) if "XPU-SMI" in text]
    if not (listed or single or driver or any(reading.known_faults(RULES, text))):
        return None
    faults = [
        fault for index, state in states for fault in reading.known_faults(RULES, f"Device State: {state}", index)
    ]
    return reading.make_reading(RULES, text, listed + single, driver, faults, is_whole=bool(listed))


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


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """The mask numbers tiles, so its numbers are the tool's only where each GPU has one tile."""
    (variable,) = RULES.process_visibility
    ids = listed_ids(variable, environ)
    if not ids:
        return None
    has_tiles = any(re.search(RULES.compatibility["two_tiles"], device.model or "") for device in devices)
    return Selection(variable, len(ids), None if has_tiles else tuple(entry.partition(".")[0] for entry in ids))


def same_driver(recorded: str, live: str) -> bool | None:
    return recorded.lower() == live.lower()


def judge(release: str, host: Host) -> Finding:
    fix = "pin the driver that works with `requires:`, or say what you have seen under `compatibility:`"
    reason = f"whether xpu {release} fits it cannot be told from versions"
    return Finding.of("xpu-driver", Verdict.UNKNOWN, reason, evidence=RULES.compatibility["source"], fix=fix)


VENDOR = Vendor(RULES, judge, probe, parse, same_driver, select_devices=select_devices)
