"""Reads each of nvidia-smi's formats into rows, whose keys are the names of `--query-gpu`'s fields."""

from __future__ import annotations

import re
from typing import Dict, Iterator, NamedTuple

from ci_matrix.vendors import reading
from ci_matrix.vendors.cuda.judging import RULES
from ci_matrix.vendors.reading import find, number

Row = Dict[str, str]

ECC_ERRORS, MIG_MODE = "ecc.errors.uncorrected.volatile.total", "mig.mode.current"
DRIVER = r"(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b"
ERROR_CELL = re.compile(RULES.compatibility["cells"]["error"])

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


class Listing(NamedTuple):
    """What one format says of one GPU. Its MIG slices are None where the format does not list them."""

    row: Row
    slices: tuple[str, ...] | None = None


def table(text: str) -> Iterator[Listing]:
    """Reads what nvidia-smi prints with no arguments."""
    slices: dict[str, list[str]] = {}
    _, mig_heading, below = text.rpartition("| MIG devices:")
    for index, memory in re.findall(_TABLE_SLICE, below if mig_heading else "", re.MULTILINE):
        slices.setdefault(index, []).append(f"{memory} MiB" if memory else "of unknown size")
    for device, lines in reading.table_devices(text):
        first, *_, last = lines.split("\n")
        readings = _TABLE_READINGS.search(lines)
        error_for_name = "" if device.model else next(iter(ERROR_CELL.findall(first)), "")
        row = {
            "index": device.index,
            "name": device.model or error_for_name,
            "memory.used": str(device.memory_used),
            "memory.total": str(device.memory_total),
            **dict(zip(("temperature.gpu", "power.draw", "utilization.gpu"), readings.groups() if readings else ())),
            ECC_ERRORS: _last_cell(first),
            MIG_MODE: _last_cell(last),
            "a sensor": min(ERROR_CELL.findall(lines), default=""),  # `ERR!` sorts before a harmless `[N/A]`
        }
        yield Listing(row, tuple(slices.get(device.index, ())) if mig_heading else None)


def _last_cell(line: str) -> str:
    return line.rstrip("| ").rpartition("|")[2].strip()


def csv(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi --query-gpu=... --format=csv`."""
    rows = list(reading.csv_rows(text, ("name", "driver_version", "kmd_version", "memory.used")))
    return map(Listing, rows or _rows_without_header(text))


def _rows_without_header(text: str) -> Iterator[Row]:
    """Reads `--format=csv,noheader`, in which a model and a driver are known by their looks.

    An error may stand in the model's place, in a row that has a driver or as many cells as one with a model.
    """
    found = [(line["name"], line["rest"], find(f", {DRIVER}(?:,|$)", line[0])) for line in _BARE_ROW.finditer(text)]
    widths = {rest.count(", ") for name, rest, _ in found if not name.startswith("[")}
    rows = [(name, rest, driver) for name, rest, driver in found if driver or rest.count(", ") in widths]
    for index, (name, rest, driver) in enumerate(rows):
        others = {f"cell {place} after its name": cell for place, cell in enumerate(rest.split(", "), 1)}
        yield {"index": str(index), "name": name, "driver_version": driver or "", **others}


def short_list(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -L`."""
    for index, name, below in re.findall(_LISTED_GPU, text, re.MULTILINE):
        yield Listing({"index": index, "name": name}, tuple(re.findall(r" MIG (\w[\w.+-]{0,30})", below)))


def query(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -q`."""

    def line(name: str, within: str) -> str:
        return _first(rf"^ {{0,40}}{name} {{0,80}}: (.{{0,200}})", within)

    found = dict(reading.blocks(r"^GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})$", text))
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
            ECC_ERRORS: _total([*counts, line("Total", volatile.partition("Double Bit")[2])]),
            MIG_MODE: line("Current", block.partition("MIG Mode\n")[2]),
        }
        yield Listing(row, tuple(line("Total", each) for each in of_slices) if memory else None)


def xml(text: str) -> Iterator[Listing]:
    """Reads `nvidia-smi -q -x`. It uses no XML parser, since pasted text is seldom a whole document."""

    def element(name: str, within: str) -> str:
        return _first(f"<{name}>([^<]{{0,200}})<", within)

    for index, block in enumerate(dict(reading.blocks(r'<gpu id="([^"]{1,40})"', text)).values()):
        *of_slices, memory = block.split("<fb_memory_usage>")[1:] or [""]
        volatile = block.partition("<volatile>")[2].partition("</volatile>")[0]
        counts = re.findall(r"_uncorrectable\w{0,40}>(\d{1,18})<", volatile)
        row = {
            "index": str(index),
            "name": element("product_name", block),
            "vbios_version": element("vbios_version", block),
            "memory.used": element("used", memory),
            "memory.total": element("total", memory),
            ECC_ERRORS: _total([*counts, element("total", volatile.partition("<double_bit>")[2])]),
            MIG_MODE: element("current_mig", block),
        }
        yield Listing(row, tuple(element("total", each) for each in of_slices) if memory else None)


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1].strip() if match else ""


def _total(counts: list[str]) -> str:
    return str(sum(number(count) or 0 for count in counts))
