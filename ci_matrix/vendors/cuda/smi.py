"""Runs nvidia-smi, and reads each of its formats."""

from __future__ import annotations

import re
from typing import Iterator

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Run
from ci_matrix.vendors.cuda.judging import RULES
from ci_matrix.vendors.reading import Device, Reading, field, find, number, value
from ci_matrix.vendors.usage import Usage, amount, pids

_BASIC_FIELDS = "index,uuid,name,driver_version,vbios_version,memory.used,memory.total,temperature.gpu"
_NEWER_FIELDS = "compute_cap,ecc.errors.uncorrected.volatile.total,gpu_recovery_action"
_USAGE_FIELDS = "index,uuid,name,memory.used,memory.total,utilization.gpu,power.draw"
_MARKS = re.compile(r"NVIDIA|nvidia|NVSMI|NVML|Tesla|Quadro|vbios_version")
_DRIVER = r"(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b"
# From R610 the driver is the KMD. `NVML library version` is not the loaded driver's, and is left alone.
_DRIVER_LINES = (
    rf"(?i)(?:KMD|Driver) Version {{0,80}}: {{0,9}}{_DRIVER}",
    rf"<(?:kmd|driver)_version>{_DRIVER}",
    rf"NVRM version: .{{0,80}}? {_DRIVER}",
    rf"don't match with driver version {_DRIVER}",
    rf"version {_DRIVER} was detected",
    rf"\A\s{{0,9}}{_DRIVER}$",
)


def probe(run: Run) -> str:
    # An older driver refuses a whole query for one field that it lacks.
    for fields in (f"{_BASIC_FIELDS},{_NEWER_FIELDS}", _BASIC_FIELDS):
        text = run("nvidia-smi", f"--query-gpu={fields}", "--format=csv")
        found = parse(text)
        if not text or (found and (found.host.driver or found.is_faulty)):
            return text
    return run("nvidia-smi")


def parse(text: str) -> Reading | None:
    table, rows = list(reading.table_devices(text)), list(_csv_rows(text))
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    if not (driver or _MARKS.search(text) or any(reading.known_faults(RULES, text))):
        return None
    counted = [device for device, _ in table] + [_csv_device(row) for row in rows]
    counted += [Device(*match) for match in re.findall(r"(?m)^GPU (\d{1,3}): (.{1,80}) \(UUID", text)]
    detailed = [*_query_devices(text), *_xml_devices(text)]
    attached = number(field("Attached GPUs", text) or find(r"<attached_gpus>(\d{1,9})<", text))
    problems = [*_table_errors(table), *_csv_errors(rows)]
    is_whole = bool(counted) or attached == len({device.index for device in detailed})
    return reading.make_reading(RULES, text, counted + detailed, driver, problems, is_whole)


def read_usage(run: Run) -> list[Usage]:
    text = run("nvidia-smi", f"--query-gpu={_USAGE_FIELDS}", "--format=csv")
    rows = [row for row in reading.csv_rows(text, ("memory.used",)) if row["index"].isdigit()]
    if not rows:
        return []
    processes = run("nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv")
    return [
        Usage(
            _csv_device(row),
            amount(row.get("utilization.gpu"), "%"),
            amount(row.get("power.draw"), "W"),
            _holders(processes, value(row.get("uuid"))),
        )
        for row in rows
    ]


def _holders(text: str, uuid: str | None) -> tuple[int, ...] | None:
    # With no process the tool still prints the header, so without it the query has failed.
    if not uuid or "gpu_uuid, pid" not in text:
        return None
    return pids(row.get("pid") for row in reading.csv_rows(text, ("gpu_uuid",)) if row["gpu_uuid"] == uuid)


def _csv_rows(text: str) -> Iterator[dict[str, str]]:
    rows = list(reading.csv_rows(text, ("name", "driver_version", "kmd_version", "memory.used")))
    yield from rows
    # With `noheader`, a model and a driver are still known by their looks.
    lines = () if rows else re.finditer(r"(?m)^(?:\d{1,3}, )?((?:NVIDIA|Tesla|Quadro) [^,\n]{1,60}), .*", text)
    for index, line in enumerate(lines):
        yield {"index": str(index), "name": line[1], "driver_version": find(f", {_DRIVER}(?:,|$)", line[0]) or ""}


def _csv_device(row: dict[str, str]) -> Device:
    drivers = (RULES.comparable("driver", value(row.get(key))) for key in ("kmd_version", "driver_version"))
    return Device(
        row["index"],
        value(row.get("name")),
        next(filter(None, drivers), None),
        value(row.get("vbios_version")),
        number(row.get("memory.used")),
        number(row.get("memory.total")),
        value(row.get("compute_cap")),
        value(row.get("uuid")),
    )


def _query_devices(text: str) -> Iterator[Device]:
    """From `nvidia-smi -q`."""
    found = dict(reading.blocks(r"^GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})$", text))
    for index, block in enumerate(found.values()):
        memory = block.rpartition("FB Memory Usage")[2]  # the GPU's own comes after its MIG devices'
        used, total = number(field("Used", memory)), number(field("Total", memory))
        yield Device(str(index), field("Product Name", block), None, field("VBIOS Version", block), used, total)


def _xml_devices(text: str) -> Iterator[Device]:
    """From `nvidia-smi -q -x`. No XML parser: pasted text is seldom a whole document."""

    def element(name: str, within: str) -> str | None:
        return find(f"<{name}>([^<]{{0,200}})<", within)

    for index, block in enumerate(dict(reading.blocks(r'<gpu id="([^"]{1,40})"', text)).values()):
        memory = block.rpartition("<fb_memory_usage>")[2]
        used, total = number(element("used", memory)), number(element("total", memory))
        yield Device(str(index), element("product_name", block), None, element("vbios_version", block), used, total)


def _table_errors(table: list[tuple[Device, str]]) -> Iterator[tuple[str, Finding]]:
    for device, rows in table:
        if "ERR!" in rows and not device.model:
            fix = "read dmesg on the host for Xid errors, and have its owner reset the GPU"
            yield device.index, Finding.of("device-error", Verdict.RUNNER_FAULT, f"GPU {device.index} reads ERR!", fix)
        elif "ERR!" in rows:
            reason = f"a sensor of GPU {device.index}, such as its fan's, reads ERR!"
            yield device.index, Finding.of("device-warning", Verdict.WARN, reason, fix="tell the host's owner")


def _csv_errors(rows: list[dict[str, str]]) -> Iterator[tuple[str, Finding]]:
    for row in rows:
        index, action = row["index"], value(row.get("gpu_recovery_action"))
        gpu = f"GPU {index}"
        yield from reading.known_faults(RULES, ", ".join(row.values()), index)
        fix = "have the host's owner reset the GPU"
        if action:  # while it is only to be drained, it still works
            verdict = Verdict.WARN if "drain" in action.lower() else Verdict.RUNNER_FAULT
            yield index, Finding.of("device-error", verdict, f"{gpu} asks for the recovery action {action}", fix=fix)
        elif "ERR!" in row.get("name", ""):
            yield index, Finding.of("device-error", Verdict.RUNNER_FAULT, f"{gpu} reads ERR!", fix=fix)
        elif number(row.get("ecc.errors.uncorrected.volatile.total")):
            reason = f"{gpu} has had uncorrected memory errors since the driver was loaded"
            yield index, Finding.of("device-warning", Verdict.WARN, reason, fix=fix)
