"""Runs nvidia-smi, reads each of its formats into rows, and judges each GPU by its row.

A row's keys are the names of `--query-gpu`'s fields.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Dict, Iterator, NamedTuple, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.cuda.compatibility import RULES
from ci_matrix.vendors.model import Device, Reading, Usage
from ci_matrix.vendors.tool_output import (
    amount,
    blocks,
    csv_rows,
    field,
    find,
    known_faults,
    make_reading,
    memory_errors,
    number,
    pids,
    table_devices,
    value,
)
from ci_matrix.vendors.vendor import Run

Row = Dict[str, str]

_ECC_ERRORS, _MIG_MODE = "ecc.errors.uncorrected.volatile.total", "mig.mode.current"
_FIELDS = (
    *("index", "uuid", "name", "driver_version", "vbios_version", "memory.used", "memory.total", "temperature.gpu"),
    *("compute_cap", _ECC_ERRORS, _MIG_MODE, "gpu_recovery_action"),
)
_USAGE_FIELDS = "index,uuid,name,memory.used,memory.total,utilization.gpu,power.draw"
_MARKS = re.compile(r"NVIDIA|nvidia|NVSMI|NVML|Tesla|Quadro|vbios_version|\(nvgpu\)")
_DRIVER = r"(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b"
# From R610 the driver is the KMD. `NVML library version` is not the loaded driver's, and is left alone.
_DRIVER_LINES = (
    rf"(?i)(?:KMD|Driver) Version {{0,80}}: {{0,9}}{_DRIVER}",
    r"NVIDIA-SMI (540\.\d\.\d) {1,40}Driver Version: N/A",  # a Jetson's tool is of its driver's version
    rf"<(?:kmd|driver)_version>{_DRIVER}",
    rf"NVRM version: .{{0,80}}? {_DRIVER}",
    rf"don't match with driver version {_DRIVER}",
    rf"version {_DRIVER} was detected",
    rf"\A\s{{0,9}}{_DRIVER}$",
)
_BARE_ROW = re.compile(
    r"^(?:\d{1,3}, )?(?P<name>(?:NVIDIA|Tesla|Quadro) [^,\n]{1,60}|\[[A-Z][A-Za-z /]{2,60}\]), (?P<rest>.*)",
    re.MULTILINE,
)
# The second line of a GPU in the table, which starts with its fan.
_TABLE_READINGS = re.compile(
    r"\| {0,9}\S{1,5} {1,9}(\S{1,5}) {1,9}\S{1,5} {1,40}(\S{1,9}) {0,9}/.{0,120}\| {0,20}(\S{1,5}) "
)
_LISTED_GPU = r"^GPU (\d{1,3}): (.{1,80}) \(UUID.*\n?((?: {1,9}MIG .*\n?){0,64})"
_TABLE_SLICE = r"^\| {1,5}(\d{1,3})(?: {1,5}\d{1,3}){3} {0,5}\| {0,40}(?:\d{1,9}MiB / {0,9}(\d{1,9})MiB)?"

_CELLS = RULES.compatibility["cells"]
_ERROR_CELL, _NOT_OFFERED, _NOT_ASKED = (re.compile(_CELLS[name]) for name in ("error", "not_offered", "not_asked"))
_SENSORS = ("temperature.", "utilization.", "power.draw")  # the driver may remember other fields of a GPU that is dead
_RESET = "have the host's owner reset the GPU"


def probe(run: Run) -> str:
    text = _query(run, _FIELDS)
    found = parse(text)
    if text and not (found and (found.host.driver or found.is_faulty)):
        return run("nvidia-smi")
    has_mig = any(row.get(_MIG_MODE) == "Enabled" for row, _ in _read_csv(text))
    return f"{text}\n{run('nvidia-smi', '-L')}" if has_mig else text


def _query(run: Run, fields: Sequence[str]) -> str:
    """Asks for those of the fields that the tool knows. It refuses a whole query for one that it does not."""
    text = run("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv")
    refused = find(r'Field "([^"]{1,80})" is not a valid field', text)
    return _query(run, [name for name in fields if name != refused]) if refused in fields else text


def parse(text: str) -> Reading | None:
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    if not (driver or _MARKS.search(text) or any(known_faults(RULES, text))):
        return None
    counted = [*_read_table(text), *_read_csv(text), *_read_short_list(text)]
    detailed = [*_read_long_list(text), *_read_xml(text)]
    attached = number(field("Attached GPUs", text) or find(r"<attached_gpus>(\d{1,9})<", text))
    is_whole = bool(counted) or attached == len({row["index"] for row, _ in detailed})
    rows, slices = [row for row, _ in counted + detailed], _slices(counted + detailed)
    problems = [(row["index"], problem) for row in rows for problem in _judge_row(row)]
    problems += [(index, _without_slices(index)) for index, own in slices.items() if not own]
    # The memory in use on a split GPU is that of every slice, those of other jobs too.
    devices = [replace(device, memory_used=None) if device.index in slices else device for device in map(_device, rows)]
    found = make_reading(RULES, text, devices, driver, problems, is_whole)
    every_slice = tuple(each for own in slices.values() for each in own)
    return replace(found, host=replace(found.host, slices=every_slice or None))


def _slices(listings: Sequence[Listing]) -> dict[str, tuple[str, ...]]:
    """Returns the slices of each GPU that is split by MIG, where the text lists them."""
    split = {row["index"] for row, slices in listings if slices or row.get(_MIG_MODE) == "Enabled"}
    return {row["index"]: slices for row, slices in listings if row["index"] in split and slices is not None}


def read_usage(run: Run) -> list[Usage]:
    text = run("nvidia-smi", f"--query-gpu={_USAGE_FIELDS}", "--format=csv")
    rows = [row for row in csv_rows(text, ("memory.used",)) if row["index"].isdigit()]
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
    return pids(row.get("pid") for row in csv_rows(text, ("gpu_uuid",)) if row["gpu_uuid"] == uuid)


def _device(row: Row) -> Device:
    drivers = (RULES.comparable("driver", _answer(row, key)) for key in ("kmd_version", "driver_version"))
    return Device(
        row["index"],
        _answer(row, "name"),
        next(filter(None, drivers), None),
        _answer(row, "vbios_version"),
        number(row.get("memory.used")),
        number(row.get("memory.total")),
        _answer(row, "compute_cap"),
        _answer(row, "uuid"),
    )


class Listing(NamedTuple):
    """What one format says of one GPU. Its MIG slices are None where the format does not list them."""

    row: Row
    slices: tuple[str, ...] | None = None


def _read_table(text: str) -> Iterator[Listing]:
    """Reads what nvidia-smi prints with no arguments."""
    slices: dict[str, list[str]] = {}
    _, mig_heading, below = text.rpartition("| MIG devices:")
    for index, memory in re.findall(_TABLE_SLICE, below if mig_heading else "", re.MULTILINE):
        slices.setdefault(index, []).append(f"{memory} MiB" if memory else "of unknown size")
    for device, lines in table_devices(text):
        first, *_, last = lines.split("\n")
        readings = _TABLE_READINGS.search(lines)
        error_for_name = "" if device.model else next(iter(_ERROR_CELL.findall(first)), "")
        row = {
            "index": device.index,
            "name": device.model or error_for_name,
            "memory.used": str(device.memory_used),
            "memory.total": str(device.memory_total),
            **dict(zip(("temperature.gpu", "power.draw", "utilization.gpu"), readings.groups() if readings else ())),
            _ECC_ERRORS: _last_cell(first),
            _MIG_MODE: _last_cell(last),
            "a sensor": min(_ERROR_CELL.findall(lines), default=""),  # `ERR!` sorts before a harmless `[N/A]`
        }
        yield Listing(row, tuple(slices.get(device.index, ())) if mig_heading else None)


def _last_cell(line: str) -> str:
    return line.rstrip("| ").rpartition("|")[2].strip()


def _read_csv(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi --query-gpu=... --format=csv`."""
    rows = list(csv_rows(text, ("name", "driver_version", "kmd_version", "memory.used")))
    return map(Listing, rows or _rows_without_header(text))


def _rows_without_header(text: str) -> Iterator[Row]:
    """Reads `--format=csv,noheader`, in which a model and a driver are known by their looks.

    An error may stand in the model's place, in a row that has a driver or as many cells as one with a model.
    """
    found = [(line["name"], line["rest"], find(f", {_DRIVER}(?:,|$)", line[0])) for line in _BARE_ROW.finditer(text)]
    widths = {rest.count(", ") for name, rest, _ in found if not name.startswith("[")}
    rows = [(name, rest, driver) for name, rest, driver in found if driver or rest.count(", ") in widths]
    for index, (name, rest, driver) in enumerate(rows):
        others = {f"cell {place} after its name": cell for place, cell in enumerate(rest.split(", "), 1)}
        yield {"index": str(index), "name": name, "driver_version": driver or "", **others}


def _read_short_list(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -L`."""
    for index, name, below in re.findall(_LISTED_GPU, text, re.MULTILINE):
        yield Listing({"index": index, "name": name}, tuple(re.findall(r" MIG (\w[\w.+-]{0,30})", below)))


def _read_long_list(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -q`."""

    def line(name: str, within: str) -> str:
        return _first(rf"^ {{0,40}}{name} {{0,80}}: (.{{0,200}})", within)

    found = dict(blocks(r"^GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})$", text))
    for index, block in enumerate(found.values()):
        *of_slices, memory = block.split("FB Memory Usage")[1:] or [""]  # the GPU's own comes after its slices'
        volatile = block.rpartition(" Volatile\n")[2].partition(" Aggregate\n")[0] if " Aggregate\n" in block else ""
        counts = re.findall(r"Uncorrectable[\w -]{0,80}: (\d{1,18})", volatile)
        row = {
            "index": str(index),
            "name": line("Product Name", block),
            "vbios_version": line("VBIOS Version", block),
            "memory.used": line("Used", memory),
            "memory.total": line("Total", memory),
            _ECC_ERRORS: _total([*counts, line("Total", volatile.partition("Double Bit")[2])]),
            _MIG_MODE: line("Current", block.partition("MIG Mode\n")[2]),
        }
        yield Listing(row, tuple(line("Total", each) for each in of_slices) if memory else None)


def _read_xml(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -q -x`. It uses no XML parser, since pasted text is seldom a whole document."""

    def element(name: str, within: str) -> str:
        return _first(f"<{name}>([^<]{{0,200}})<", within)

    for index, block in enumerate(dict(blocks(r'<gpu id="([^"]{1,40})"', text)).values()):
        *of_slices, memory = block.split("<fb_memory_usage>")[1:] or [""]
        volatile = block.partition("<volatile>")[2].partition("</volatile>")[0]
        counts = re.findall(r"_uncorrectable\w{0,40}>(\d{1,18})<", volatile)
        row = {
            "index": str(index),
            "name": element("product_name", block),
            "vbios_version": element("vbios_version", block),
            "memory.used": element("used", memory),
            "memory.total": element("total", memory),
            _ECC_ERRORS: _total([*counts, element("total", volatile.partition("<double_bit>")[2])]),
            _MIG_MODE: element("current_mig", block),
        }
        yield Listing(row, tuple(element("total", each) for each in of_slices) if memory else None)


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1].strip() if match else ""


def _total(counts: list[str]) -> str:
    return str(sum(number(count) or 0 for count in counts))


def _answer(row: Row, field: str) -> str | None:
    """Returns a cell, or None where it holds an error or no value."""
    cell = row.get(field, "")
    return None if _ERROR_CELL.fullmatch(cell) else value(cell)


def _judge_row(row: Row) -> Iterator[Finding]:
    """Yields what is wrong with one GPU. One that fails every call still has a row, and the tool still exits 0."""
    gpu = f"GPU {row['index']}"
    errors = {
        field: cell for field, cell in row.items() if _ERROR_CELL.fullmatch(cell) and not _NOT_OFFERED.fullmatch(cell)
    }
    if errors:
        known = [fault for _, fault in known_faults(RULES, ", ".join(errors.values()))]
        yield from known or _unanswered(gpu, row, errors)
    action = _answer(row, "gpu_recovery_action")
    if action:  # while it is only to be drained, it still works
        verdict = Verdict.WARN if "drain" in action.lower() else Verdict.RUNNER_FAULT
        yield Finding.of("device-error", verdict, f"{gpu} asks for the recovery action {action}", _RESET)
    elif number(row.get(_ECC_ERRORS)):
        yield memory_errors(row["index"])


def _without_slices(index: str) -> Finding:
    message = f"GPU {index} is in MIG mode with no instance, so nothing can run on it"
    fix = "have the host's owner create instances with `nvidia-smi mig`, or turn MIG off"
    return Finding.of("device-warning", Verdict.WARN, message, fix)


def _unanswered(gpu: str, row: Row, errors: Row) -> Iterator[Finding]:
    """Yields the finding on a GPU whose cells hold errors.

    It is broken if it cannot tell its name, or if several readings fail and no sensor answers.
    """
    failed = [field for field, cell in errors.items() if not _NOT_ASKED.fullmatch(cell)]
    failed_readings = [field for field in failed if field.startswith(("memory.", *_SENSORS))]
    has_a_sensor = any(_answer(row, field) for field in row if field.startswith(_SENSORS))
    if "name" in failed or (len(failed_readings) > 1 and not has_a_sensor):
        fix = f"read dmesg on the host for Xid errors, and {_RESET}"
        yield Finding.of("device-error", Verdict.RUNNER_FAULT, f"{gpu} reads {errors[failed[0]]}", fix)
    elif failed:
        message = f"{gpu} reads {errors[failed[0]]} for {failed[0]}"
        yield Finding.of("device-warning", Verdict.WARN, message, "tell the host's owner")
    elif "name" in errors:
        message, fix = f"{gpu} was not checked, since it reads {errors['name']}", "run nvidia-smi there to see why"
        yield Finding.of("unreadable-output", Verdict.UNKNOWN, message, fix)
