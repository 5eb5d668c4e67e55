"""Intel XPU: reads xpu-smi. Versions do not tell what fits, so it has only inventory, drift and exact pins."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import Device, Host, Reading, Selection, Usage, listed_ids
from ci_matrix.vendors.tool_output import (
    Processes,
    amount,
    blocks,
    csv_rows,
    field,
    find,
    json_objects,
    known_faults,
    make_reading,
    number,
    objects,
    pids,
    table_devices,
    table_usage,
    value,
)
from ci_matrix.vendors.vendor import Rules, Run, Vendor

RULES = Rules.load("xpu")

_MIB = 2**20
_MOST_DEVICES = 64
_USAGE_METRICS = "0,1,18"  # utilization, power and memory in use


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
    for document in json_objects(text):
        entries = objects(document.get("device_list"))
        listed += filter(None, map(_device, entries))
        single += filter(None, [_device(document)])
        states += [(str(facts.get("device_id")), str(facts.get("device_state"))) for facts in (*entries, document)]
    for index, block in blocks(r"^\| (\d{1,3}) {1,12}(?=\| Device (?:Type|Name):)", text):
        facts = (field(name, block) for name in ("Device Name", "Driver Version", "GFX Firmware Version"))
        device = Device(index, next(facts), next(facts), next(facts))
        (single if device.driver else listed).append(device)
        states.append((index, field("Device State", block) or ""))
    # From 2.0, xpu-smi with no arguments prints a table like nvidia-smi's.
    driver = find(r"XPU-SMI .{0,80}?(?:Driver|KMD)(?: Version)?: {0,9}(\S{1,80})", text)
    listed += [device for device, _ in table_devices(text)] if "XPU-SMI" in text else []
    if not (listed or single or driver or any(known_faults(RULES, text))):
        return None
    faults = [fault for index, state in states for fault in known_faults(RULES, f"Device State: {state}", index)]
    return make_reading(RULES, text, listed + single, driver, faults, is_whole=bool(listed))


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


def read_usage(run: Run) -> list[Usage]:
    """Takes one sample of every device, which lasts a second. The tool lists itself as a holder, and is left out."""
    dump = run("xpu-smi", "dump", "-d", "-1", "-m", _USAGE_METRICS, "-n", "1")
    rows = [row for row in csv_rows(dump, ("GPU Power (W)",)) if row.get("DeviceId", "").isdigit()]
    if rows:
        return _dumped_usage(run, rows)
    table = run("xpu-smi") if dump else ""  # 2.0 refuses those options, and has it all in its table
    return list(table_usage(table, _table_holders))


def _dumped_usage(run: Run, rows: list[dict[str, str]]) -> list[Usage]:
    listing = parse(run("xpu-smi", "discovery", "-j"))  # `select_devices` needs the models
    listed = {device.index: device for device in listing.devices} if listing else {}
    processes = next(json_objects(run("xpu-smi", "ps", "-j")), {}).get("device_util_by_proc_list")
    found = []
    for row in rows:
        index = row["DeviceId"]
        used = find(r"^(\d{1,9})\.", row.get("GPU Memory Used (MiB)", ""))  # without its decimals it was cut short
        device = replace(listed.get(index, Device(index)), memory_used=number(used))
        utilization = row.get("GPU Utilization (%)") or row.get("Average % utilization of all GPU Engines")
        found.append(Usage(device, amount(utilization), amount(row["GPU Power (W)"]), _json_holders(processes, device)))
    return found


def _json_holders(processes: object, device: Device) -> tuple[int, ...] | None:
    if not isinstance(processes, list):
        return None
    of_device = (process for process in objects(processes) if str(process.get("device_id")) == device.index)
    return pids(process.get("process_id") for process in of_device if process.get("process_name") != RULES.tool)


def _table_holders(device: Device, processes: Processes) -> tuple[int, ...] | None:
    return pids(pid for pid, name in processes if name != RULES.tool) if processes else None


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """Returns the devices that the job's mask leaves. It numbers tiles, of which some GPUs have two."""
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


VENDOR = Vendor(RULES, judge, probe, parse, same_driver, select_devices=select_devices, read_usage=read_usage)
