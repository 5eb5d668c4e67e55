"""Intel Gaudi: reads hl-smi, and judges a release against the driver and firmware.

The rules rest on field reports. Intel's own compatibility table has not been read.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Version, compare, format_version, in_series, numbers
from ci_matrix.vendors.model import Device, Host, Reading, Selection, Usage, listed_ids
from ci_matrix.vendors.tool_output import (
    Processes,
    blocks,
    csv_rows,
    field,
    find,
    known_faults,
    make_reading,
    number,
    pids,
    table_devices,
    table_usage,
    value,
)
from ci_matrix.vendors.vendor import SAY_SO, Rules, Run, Vendor

RULES = Rules.load("gaudi")

_RULE = "gaudi-release"
_POLICY = RULES.compatibility["policy"]
# A pair holds from the host's patch in `from`, or else for its whole release.
_PAIRS: Sequence[Mapping[str, Any]] = RULES.compatibility["pairs"]
_NEWEST_RELEASE = numbers(RULES.compatibility["newest_release"])
_RELEASE_WITH_HASH = r"\d\.\d{1,3}\.\d{1,3}-[0-9a-f]{7}"
_MARKS = re.compile(rf"HL-SMI|hl-smi|\bHL-\d{{3}}|hl-gaudi|habanalabs|{_RELEASE_WITH_HASH}\b")
# `hl-1.20.0-fw-58`, with no chip in it, is the version of hl-smi, which an image brings along.
_FIRMWARE = r"hl-gaudi\w{0,4}-(\d[\w.-]{0,60})"


def probe(run: Run) -> str:
    # Only the table has memory in use, and only the list has firmware.
    table = run("hl-smi")
    return f"{table}\n{run('hl-smi', '-L')}" if table else ""


def parse(text: str) -> Reading | None:
    if not _MARKS.search(text):
        return None
    counted = [device for device, _ in table_devices(text)] + list(_csv_devices(text))
    sections = list(blocks(r"^ {0,9}\[(\d{1,3})\] AIP\b", text))
    listed = [_listed_device(index, block) for index, block in sections]
    faults = [fault for index, block in sections for fault in known_faults(RULES, block, index)]
    is_whole = bool(counted) or len({device.index for device in listed}) == number(field("Attached AIPs", text))
    driver = field("Driver Version", text) or find(rf"^({_RELEASE_WITH_HASH})$", text)
    unlisted = [Device(str(index), firmware=version) for index, version in enumerate(_firmwares(text))]
    return make_reading(RULES, text, counted + (listed or unlisted), driver, faults, is_whole)


def _firmwares(text: str) -> list[str]:
    """Returns each device's firmware version in the output of `hl-smi -L`, whole or cut by grep, or of sysfs."""
    return re.findall(rf"\[SPI\].{{0,80}}?{_FIRMWARE}", text) or re.findall(_FIRMWARE, text)[:1]


def _listed_device(index: str, block: str) -> Device:
    return Device(index, field("Product Name", block), firmware=next(iter(_firmwares(block)), None))


def _csv_devices(text: str) -> Iterator[Device]:
    rows = list(csv_rows(text, ("name", "driver_version", "memory.used")))
    for row in rows:
        used, total = number(row.get("memory.used")), number(row.get("memory.total"))
        yield Device(row["index"], value(row.get("name")), value(row.get("driver_version")), None, used, total)
    # With `noheader`, a model and a driver are still known by their looks.
    lines = [] if rows else [line for line in text.split("\n") if re.search(r"(?:^|, )HL-\d{3}\w?(?:,|$)", line)]
    for index, line in enumerate(lines):
        model, driver = find(r"(?:^|, )(HL-\d{3}\w?)\b", line), find(f"({_RELEASE_WITH_HASH})", line)
        yield Device(find(r"^(\d{1,3}),", line) or str(index), model, driver)


def read_usage(run: Run) -> list[Usage]:
    return list(table_usage(run("hl-smi"), _holders))


def _holders(device: Device, processes: Processes) -> tuple[int, ...] | None:
    """Returns the pids that hold a device, or None if they cannot be told.

    `N/A` stands for no process, but also for one of another user or container, which only the memory gives away.
    """
    cells = [pid for pid, _ in processes]
    if cells == ["N/A"] and (device.memory_used or 0) <= RULES.idle_memory_mib:
        return ()
    return pids(cells) or None


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """Returns how many devices the job's variable leaves. It lists module ids, which are not the tool's indices."""
    (variable,) = RULES.process_visibility
    ids = listed_ids(variable, environ)
    return Selection(variable, len(ids)) if ids else None


def judge(release: str, host: Host) -> Finding:
    """Judges a release against the driver, and then against firmware that lags behind the driver."""
    driver, firmware = RULES.comparable("driver", host.driver), RULES.comparable("firmware", host.firmware)
    leading = driver or firmware
    if not leading:
        reason = f"its driver and firmware are unknown, so gaudi {release} could not be checked"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix="record them with `check-firmware --probe --update`")
    part = "driver and firmware" if driver == firmware else "driver" if driver else "firmware"
    judgement = _judge_part(release, part, leading)
    if not driver or not firmware or judgement.verdict is Verdict.MISMATCH:
        return judgement
    # No report isolates the component, so a known-bad pair holds for the firmware too.
    lagging = _judge_part(release, "firmware", firmware)
    is_behind = numbers(firmware)[:2] < numbers(release)[:2]
    if is_behind and lagging.verdict is Verdict.MISMATCH and _known_pair(numbers(release), numbers(firmware)):
        return replace(lagging, subject="firmware", actual=firmware)
    if is_behind and lagging.verdict is not Verdict.OK and judgement.verdict is Verdict.OK:
        reason = f"gaudi {release} fits its driver {driver}, but its firmware {firmware} lags behind"
        evidence = "a field report, not Intel's rule: a host with driver 1.24.1 and firmware 1.21.2 worked"
        return Finding.of(_RULE, Verdict.WARN, reason, evidence=evidence, fix=f"install firmware {driver} when you can")
    return judgement


def _judge_part(release: str, part: str, version: str) -> Finding:
    software, host = numbers(release), numbers(version)
    pair, gap = _known_pair(software, host), software[1] - host[1]
    what, on, fix = f"gaudi {release}", f"its {part} {version}", _fix(software, host)
    if pair and pair["verdict"] == "ok":
        return Finding.of(_RULE, Verdict.OK, f"{what} is known to work on {on}", evidence=pair["evidence"])
    if software[0] != host[0]:
        reason = f"nothing is known of {what} on {on}, another major version"
        return Finding.of(_RULE, Verdict.UNKNOWN, reason, fix=fix)
    if pair or gap >= 2:
        evidence = pair["evidence"] if pair else _POLICY
        return Finding.of(_RULE, Verdict.MISMATCH, f"{what} does not fit {on}", fix, evidence=evidence)
    if gap:
        reason = f"{what} is {'one release newer' if gap > 0 else 'older'} than {on}, which may or may not work"
        return Finding.of(_RULE, Verdict.WARN, reason, evidence=_POLICY, fix=fix)
    if software[:2] > _NEWEST_RELEASE:
        reason = f"{what} matches {on}, but is newer than ci-matrix's data of {RULES.updated}"
        return Finding.of(_RULE, Verdict.WARN, reason, SAY_SO)
    return Finding.of(_RULE, Verdict.OK, f"{what} matches {on}", evidence="image and host are of one release")


def _known_pair(software: Version, host: Version) -> Mapping[str, Any] | None:
    for pair in _PAIRS:
        matches = in_series(software, numbers(pair["software"])) and in_series(host, numbers(pair["host"]))
        if matches and compare(host, numbers(pair.get("from", "0"))) >= 0:
            return pair
    return None


def _fix(software: Version, host: Version) -> str:
    keep_host = f"use a {format_version(host[:2])} image"
    if host[:2] > software[:2]:
        return keep_host
    pairs = (pair for pair in _PAIRS if in_series(software, numbers(pair["software"])))
    lowest = next((pair.get("from", f"{pair['host']}.0") for pair in pairs if pair["verdict"] == "ok"), None)
    if lowest:
        return f"install driver and firmware {lowest}, the lowest version known to work, or {keep_host}"
    return f"install driver and firmware {format_version(software[:2])}.0 or a later patch, or {keep_host}"


def _known_drivers() -> list[str]:
    """Lists each release that the data covers, and the patches from which a newer image is known to work."""
    major, newest = _NEWEST_RELEASE
    patches = (pair["from"] for pair in _PAIRS if "from" in pair)
    return [*(f"{major}.{minor}.0" for minor in range(newest + 1)), *patches]


VENDOR = Vendor(
    RULES, judge, probe, parse, select_devices=select_devices, known_drivers=_known_drivers(), read_usage=read_usage
)
