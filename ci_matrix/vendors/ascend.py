"""Huawei Ascend: reads npu-smi, and judges a release of CANN against the driver.

A device is a chip, of which a card can hold two. Versions are not all numbers: `25.0.rc1.1` is a released driver,
and `8.1.RC1` a released CANN.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import Device, Host, Reading, Selection, Usage, listed_ids
from ci_matrix.vendors.tool_output import amount, field, find, known_faults, make_reading, pids, value
from ci_matrix.vendors.vendor import Rules, Run, Vendor

RULES = Rules.load("ascend")

_PAIRS = RULES.compatibility["drivers_by_release"]
_KNOWN_DRIVERS = sorted({driver for pair in _PAIRS.values() for driver in pair["supported"]})
_MARKS = re.compile(r"npu-smi|Hugepages-Usage|ascendhal_version|NPU ID {0,80}:|Ascend driver")
# The banner has the tool's version first, and then the driver's.
_DRIVER_LINES = (
    r"npu-smi \S{1,40} {1,120}Version: {0,9}(\S{1,40})",
    r"^Version=(\S{1,40})",
    r"Software Version {0,80}: (\S{1,40})",
)
# A chip has two rows. Rows of the process table differ in the second cell, which holds a number there.
_CHIP = re.compile(
    r"^\| {0,5}(?P<card>\d{1,3}) {1,12}(?:\| {0,5})?(?P<name>\w[\w-]{2,40}) {0,40}"
    r"\| {0,9}(?P<health>[A-Za-z]{2,12}) {0,40}\|(?P<sensors>.{0,200})\n"
    r"\| {0,5}(?P<chip>\d{0,3}) {0,12}(?P<id>\d{0,3}) {0,40}\|(?P<usage>.{0,200})",
    re.MULTILINE,
)
_PROCESS = re.compile(r"^\| {0,5}(\d{1,3}) {1,12}(\d{0,3}) {0,40}\| {0,9}(\d{1,10}) {0,40}\|", re.MULTILINE)


def probe(run: Run) -> str:
    table = run("npu-smi", "info")
    chip = _CHIP.search(table)
    if not chip:
        return table
    # The firmware takes a command for each card, and cards are flashed together, so only the first is asked.
    board = run("npu-smi", "info", "-t", "board", "-i", chip["card"])
    return f"{table}\n{board}" if field("Firmware Version", board) else table


def parse(text: str) -> Reading | None:
    if not _MARKS.search(text) and not any(known_faults(RULES, text)):
        return None
    chips = _chips(text)
    problems = [pair for device, chip in chips for pair in _health(device.index, chip["health"])]
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    found = make_reading(RULES, text, [device for device, _ in chips], driver, problems)
    firmware = RULES.comparable("firmware", field("Firmware Version", text))
    return replace(found, host=replace(found.host, firmware=firmware))


def read_usage(run: Run) -> list[Usage]:
    table = run("npu-smi", "info")
    return [
        Usage(device, _first_figure(chip["usage"]), _first_figure(chip["sensors"]), _holders(table, chip))
        for device, chip in _chips(table)
        if re.search(r"/ {0,9}\d{1,9} {0,80}\|\s*$", chip["usage"])  # a row that is cut short lacks its HBM
    ]


def _first_figure(row: str) -> float | None:
    """Reads the figure that starts a row's last cell. The second chip of a card has `-` for its power."""
    return amount(find(r"(?:^|\|) {0,9}([^|\s]{1,20}) [^|]{0,200}\|\s*$", row))


def _holders(table: str, chip: re.Match[str]) -> tuple[int, ...] | None:
    """Returns the pids that hold a chip, or None if the list of processes does not name its card, as on some boards."""
    of_card = [(number, pid) for card, number, pid in _PROCESS.findall(table) if card == chip["card"]]
    if not of_card and f"No running processes found in NPU {chip['card']} " not in table:
        return None
    return pids(pid for number, pid in of_card if number in ("", chip["chip"]))


def _chips(text: str) -> list[tuple[Device, re.Match[str]]]:
    """Returns each chip once, with its two rows."""
    chips = {(chip["card"], chip["chip"]): chip for chip in _CHIP.finditer(text)}.values()
    devices = [_device(chip) for chip in chips]
    if len({device.index for device in devices}) < len(devices):  # an older tool gives chips no number of their own
        devices = [replace(device, index=str(position)) for position, device in enumerate(devices)]
    return list(zip(devices, chips))


def _device(chip: re.Match[str]) -> Device:
    """Returns the device in a chip's rows. HBM is the last column, on chips that have it."""
    amounts = re.findall(r"(\d{1,9}) {0,9}/ {0,9}(\d{1,9})", chip["usage"])
    used, total = map(int, amounts[-1]) if amounts else (None, None)
    return Device(chip["id"] or chip["card"], value(chip["name"]), memory_used=used, memory_total=total)


def _health(index: str, health: str) -> Iterator[tuple[str, Finding]]:
    """Yields the finding on a chip that is not healthy. Only `Critical` is a fault: working 310B4s show `Alarm`."""
    message = f"the health of NPU {index} is {health}"
    fix = "run `npu-smi info -t health` on the host, and tell its owner"
    if health.lower() == "critical":
        yield index, Finding.of("device-error", Verdict.RUNNER_FAULT, message, fix)
    elif health.lower() != "ok":
        yield index, Finding.of("device-warning", Verdict.WARN, message, fix)


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """Returns the chips that the job's variable leaves. It numbers them from 0, whatever their cards' numbers."""
    (variable,) = RULES.process_visibility
    ids = listed_ids(variable, environ)
    if not ids:
        return None
    indices = tuple(device.index for position, device in enumerate(devices) if str(position) in ids)
    return Selection(variable, len(ids), indices if len(indices) == len(ids) else None)


def same_driver(recorded: str, live: str) -> bool | None:
    return _starts_with(recorded, live) or _starts_with(live, recorded)


def judge(release: str, host: Host) -> Finding:
    driver, what = RULES.comparable("driver", host.driver), f"ascend {release}"
    if not driver:
        return RULES.driver_unknown("ascend-driver", release)
    row: Mapping[str, list[str]] = next((row for series, row in _PAIRS.items() if _starts_with(release, series)), {})
    evidence = RULES.compatibility["source"]
    if any(_starts_with(driver, series) for series in row.get("supported", ())):
        return Finding.of("ascend-driver", Verdict.OK, f"{what} is supported on its driver {driver}", evidence=evidence)
    if any(_starts_with(driver, series) for series in row.get("unsupported", ())):
        fix = f"install driver {row['supported'][0]} or later, or use an earlier CANN"
        message = f"{what} does not fit its driver {driver}"
        return Finding.of("ascend-driver", Verdict.MISMATCH, message, fix, evidence=evidence)
    return RULES.not_in_data("ascend-driver", release, f"its driver {driver}")


def _starts_with(version: str, series: str) -> bool:
    parts = re.split("[.-]", series.lower())
    return re.split("[.-]", version.lower())[: len(parts)] == parts


VENDOR = Vendor(
    RULES,
    judge,
    probe,
    parse,
    same_driver,
    select_devices=select_devices,
    known_drivers=_KNOWN_DRIVERS,
    read_usage=read_usage,
)
