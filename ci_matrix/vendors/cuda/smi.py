"""Runs nvidia-smi, and makes one reading of whatever formats its output has."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Sequence

from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Run
from ci_matrix.vendors.cuda import smi_formats
from ci_matrix.vendors.cuda.health import answer, judge_row, without_slices
from ci_matrix.vendors.cuda.judging import RULES
from ci_matrix.vendors.cuda.smi_formats import DRIVER, ECC_ERRORS, MIG_MODE, Listing, Row
from ci_matrix.vendors.reading import Device, Reading, field, find, number, value
from ci_matrix.vendors.usage import Usage, amount, pids

_FIELDS = (
    *("index", "uuid", "name", "driver_version", "vbios_version", "memory.used", "memory.total", "temperature.gpu"),
    *("compute_cap", ECC_ERRORS, MIG_MODE, "gpu_recovery_action"),
)
_USAGE_FIELDS = "index,uuid,name,memory.used,memory.total,utilization.gpu,power.draw"
_MARKS = re.compile(r"NVIDIA|nvidia|NVSMI|NVML|Tesla|Quadro|vbios_version|\(nvgpu\)")
# From R610 the driver is the KMD. `NVML library version` is not the loaded driver's, and is left alone.
_DRIVER_LINES = (
    rf"(?i)(?:KMD|Driver) Version {{0,80}}: {{0,9}}{DRIVER}",
    r"NVIDIA-SMI (540\.\d\.\d) {1,40}Driver Version: N/A",  # a Jetson's tool is of its driver's version
    rf"<(?:kmd|driver)_version>{DRIVER}",
    rf"NVRM version: .{{0,80}}? {DRIVER}",
    rf"don't match with driver version {DRIVER}",
    rf"version {DRIVER} was detected",
    rf"\A\s{{0,9}}{DRIVER}$",
)


def probe(run: Run) -> str:
    text = _query(run, _FIELDS)
    found = parse(text)
    if text and not (found and (found.host.driver or found.is_faulty)):
        return run("nvidia-smi")
    has_mig = any(row.get(MIG_MODE) == "Enabled" for row, _ in smi_formats.csv(text))
    return f"{text}\n{run('nvidia-smi', '-L')}" if has_mig else text


def _query(run: Run, fields: Sequence[str]) -> str:
    """Asks for those of the fields that the tool knows. It refuses a whole query for one that it does not."""
    text = run("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv")
    refused = find(r'Field "([^"]{1,80})" is not a valid field', text)
    return _query(run, [name for name in fields if name != refused]) if refused in fields else text


def parse(text: str) -> Reading | None:
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    if not (driver or _MARKS.search(text) or any(reading.known_faults(RULES, text))):
        return None
    counted = [*smi_formats.table(text), *smi_formats.csv(text), *smi_formats.short_list(text)]
    detailed = [*smi_formats.query(text), *smi_formats.xml(text)]
    attached = number(field("Attached GPUs", text) or find(r"<attached_gpus>(\d{1,9})<", text))
    is_whole = bool(counted) or attached == len({row["index"] for row, _ in detailed})
    rows, slices = [row for row, _ in counted + detailed], _slices(counted + detailed)
    problems = [(row["index"], problem) for row in rows for problem in judge_row(row)]
    problems += [(index, without_slices(index)) for index, own in slices.items() if not own]
    # The memory in use on a split GPU is that of every slice, those of other jobs too.
    devices = [replace(device, memory_used=None) if device.index in slices else device for device in map(_device, rows)]
    found = reading.make_reading(RULES, text, devices, driver, problems, is_whole)
    every_slice = tuple(each for own in slices.values() for each in own)
    return replace(found, host=replace(found.host, slices=every_slice or None))


def _slices(listings: Sequence[Listing]) -> dict[str, tuple[str, ...]]:
    """Returns the slices of each GPU that is split by MIG, where the text lists them."""
    split = {row["index"] for row, slices in listings if slices or row.get(MIG_MODE) == "Enabled"}
    return {row["index"]: slices for row, slices in listings if row["index"] in split and slices is not None}


def read_usage(run: Run) -> list[Usage]:
    text = run("nvidia-smi", f"--query-gpu={_USAGE_FIELDS}", "--format=csv")
    rows = [row for row in reading.csv_rows(text, ("memory.used",)) if row["index"].isdigit()]
    if not rows:
        return []
    processes = run("nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv")
    return [
        Usage(
            _device(row),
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


def _device(row: Row) -> Device:
    drivers = (RULES.comparable("driver", answer(row, key)) for key in ("kmd_version", "driver_version"))
    return Device(
        row["index"],
        answer(row, "name"),
        next(filter(None, drivers), None),
        answer(row, "vbios_version"),
        number(row.get("memory.used")),
        number(row.get("memory.total")),
        answer(row, "compute_cap"),
        answer(row, "uuid"),
    )
