"""Reads what the vendors' tools print alike: tables, CSV, JSON and known faults. Each vendor's parser builds on it."""

from __future__ import annotations

import csv
import itertools
import json
import re
import textwrap
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

from ci_matrix.core.escape import strip_ansi
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import Device, Host, Reading, Usage
from ci_matrix.vendors.vendor import Rules

MAX_OUTPUT = 16_000_000  # bytes

Processes = Sequence[Tuple[str, str]]  # each one's pid and name, as a table gives them

_LONGEST_LINE = 200_000  # JSON for eight devices comes on one line
_MOST_DOCUMENTS = 200
_MOST_DEVICES = 128
# GitHub's time stamp, after the job and step names that `gh run view --log` adds.
_LOG_PREFIX = re.compile(r"(?:[^\t]{0,200}\t[^\t]{0,200}\t)?\ufeff?\d{4}-\d\d-\d\dT[\d:.]{8,20}Z ?")
# What a job's log only quotes: the runner's echo of a script, a shell's trace, and a line that starts with a test's id.
_QUOTED = re.compile(
    r"^(?:##\[group\]Run .*\n(?:(?!##\[).*\n){0,2000}?shell: |\+{1,9} |\S{1,300}\.py::).*", re.MULTILINE
)
# What the cells of some columns look like. That tells a row from a log's next line, which may have as many commas.
_CELL_SHAPES = {
    "index": re.compile(r"\d+"),
    "name": re.compile(r"\D.*"),
    **dict.fromkeys(("memory.used", "memory.total"), re.compile(r"\d[\d.]* ?(?:[KMG]i?B)?")),
    **dict.fromkeys(("driver_version", "kmd_version"), re.compile(r"\d+\.\d\S*")),
}
_LONE_NAME = re.compile(r"NVIDIA|Tesla|Quadro|GeForce|TITAN|GRID|HL-|[A-Z]\d|\[|\w+ \(nvgpu\)")  # a column by itself
# A no-break space, or what is left of one that was not saved as UTF-8. The tools print neither.
_PASTED_SPACE = re.compile("[\xa0\ufffd]")
_BEFORE_TABLE = re.compile(r"^[ \t>]{1,40}(?=\||\+[-=]{3})", re.MULTILINE)
_NOT_A_VALUE = re.compile(r"|n/?a|unknown|none|err!|\[.*\]", re.IGNORECASE)
_JSON_OPENING = re.compile(r"^[ \t]{0,20}(?:\{|\[(?=\s{0,80}\{))", re.MULTILINE)
_MEMORY = re.compile(r"(\d{1,9}) ?MiB {0,9}/ {0,9}(\d{1,9}) ?MiB")
# The second cell starts with the bus id, which a GPU inside a system on a chip lacks.
_TABLE_ROW = re.compile(r"\| {0,5}(\d{1,3}) {1,5}([^\s\d][^|]{0,60})\| {0,9}(?:[0-9A-Fa-f]{4,8}:|N/A )[^|]{0,40}\|")
_REST_OF_NAME = re.compile(r"\| {4,9}(\S[^|]{0,60})\| {1,80}\| {1,80}\|")
_THIRD_ROW = re.compile(r"\| {1,80}\| {1,80}\|[^|]{1,40}\|")

_PROCESS_ROW = re.compile(r"^\| {0,9}(\d{1,3}) {1,20}(\d{1,10}|N/A) {1,20}\S{1,5} {1,20}(\S{1,200})", re.MULTILINE)


def tool_output(text: str) -> str:
    """Returns the text as the tool wrote it, where it was pasted from a job's log, indented or quoted."""
    lines = []
    for line in strip_ansi(text).splitlines():
        prefix = _LOG_PREFIX.match(line)
        lines.append(line[prefix.end() if prefix else 0 :][:_LONGEST_LINE].rstrip())
    spaced = _PASTED_SPACE.sub(" ", "\n".join(lines))
    return _BEFORE_TABLE.sub("", _QUOTED.sub("", textwrap.dedent(spaced)))


def make_reading(
    rules: Rules,
    text: str,
    devices: Iterable[Device],
    driver: str | None = None,
    device_problems: Iterable[tuple[str, Finding]] = (),
    is_whole: bool = True,
) -> Reading:
    """Joins what a parser found into one reading, with the faults that the text tells of.

    `is_whole` is false where the text shows only some of the devices, so that their number is unknown.
    """
    merged = _merged(devices)
    host = Host(
        kind=rules.kind,
        model=commonest(device.model for device in largest(merged)),
        devices=len(merged) if merged and is_whole else None,
        driver=rules.comparable("driver", driver or commonest(device.driver for device in merged)),
        firmware=rules.comparable("firmware", commonest(device.firmware for device in merged)),
        capability=commonest(device.capability for device in largest(merged)),
    )
    faults = sorted(known_faults(rules, text), key=lambda fault: bool(fault[0]))  # the whole machine's come first
    problems = _said_once([*faults, *device_problems])
    return Reading(host, merged, (*problems, *_disagreements(rules, merged)))


def _said_once(faults: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Returns one finding for each fault, with the devices that have it. Its evidence is the last line that told."""
    devices: dict[Finding, dict[str, None]] = {}
    evidence = {}
    for index, fault in faults:
        bare = replace(fault, evidence=None)
        devices.setdefault(bare, {})[index] = None
        evidence[bare] = fault.evidence
    return [
        replace(fault, evidence=evidence[fault], devices=tuple(filter(None, indices)) or None)
        for fault, indices in devices.items()
    ]


def known_faults(rules: Rules, text: str, index: str = "") -> Iterator[tuple[str, Finding]]:
    """Yields the faults that the text tells of. For each line, the first of the rules' patterns that matches wins.

    Each comes with its device's index, or "" for the whole machine. `index` says that the text is one device's.
    """
    explained = set()
    for fault in rules.faults:
        for match in itertools.islice(re.finditer(fault["pattern"], text, re.IGNORECASE), _MOST_DEVICES):
            start = text.rfind("\n", 0, match.start()) + 1
            if start in explained:
                continue
            explained.add(start)
            line = text[start : match.end() + 300].partition("\n")[0].strip()[:300]
            verdict, evidence = Verdict(fault["verdict"]), f"the tool said: {line}"
            finding = Finding.of(fault["rule"], verdict, fault["reason"], fault["fix"], evidence=evidence)
            yield match.groupdict().get("device") or index, finding


def value(text: object) -> str | None:
    """Returns a cell's text, or None for the ways in which tools say that they do not know."""
    cell = text.strip()[:200] if isinstance(text, str) else ""
    return None if _NOT_A_VALUE.fullmatch(cell) else cell


def find(pattern: str, text: str) -> str | None:
    """Returns the first group of the pattern's first match, as a `value`."""
    match = re.search(pattern, text, re.MULTILINE)
    return value(match[1]) if match else None


def field(name: str, text: str) -> str | None:
    """Returns the value on a line such as `Product Name   : HL-225`. `name` is a pattern."""
    return find(rf"(?:^|\|)[ \t]{{0,40}}{name}[ \t]{{0,80}}:([^|\n]{{0,300}})", text)


def number(text: object, unit: int = 1) -> int | None:
    """Returns the whole number that the text starts with, divided by `unit`."""
    match = re.match(r"[0-9]{1,18}", str(text).strip())
    return int(match[0]) // unit if match else None


def blocks(heading: str, text: str) -> Iterator[tuple[str, str]]:
    """Splits the text at a heading that has one group. Yields that group, and the text up to the next heading."""
    parts = re.split(heading, text, flags=re.MULTILINE)
    return zip(parts[1::2], parts[2::2])


def table_devices(text: str) -> Iterator[tuple[Device, str]]:
    """Reads the table that several vendors' tools print alike, and gives each device with its rows."""
    lines = [*text.split("\n"), ""]
    for position, line in enumerate(lines):
        row = _TABLE_ROW.search(line)
        if row:
            name = row[2].strip().rpartition(" ")[0].strip()  # the cell ends with the persistence mode
            for last in range(position + 1, min(position + 4, len(lines))):
                below = lines[last]
                rest = _REST_OF_NAME.fullmatch(below)  # a long name can be wrapped
                if not rest:
                    break
                name += f" {rest[1].strip()}"
            memory = _MEMORY.search(below)
            used, total = map(int, memory.groups()) if memory else (None, None)
            rows = [line, below, *filter(_THIRD_ROW.fullmatch, lines[last + 1 : last + 2])]
            yield Device(row[1], value(name), memory_used=used, memory_total=total), "\n".join(rows)


def csv_rows(text: str, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yields the rows below each header that names one of `columns`. Units are dropped from the names."""
    header: list[str] = []
    position = 0
    for line in text.replace("\0", "").splitlines():
        if not header and not any(name in line for name in columns):
            continue
        cells = next(csv.reader([line[:100_000]], skipinitialspace=True, quoting=csv.QUOTE_NONE), [])
        names = [cell.partition(" [")[0].strip() for cell in cells]
        if any(name in columns for name in names):
            header, position = names, 0
        elif header and len(cells) == len(header) and _is_a_row(header, cells):
            yield {"index": str(position), **dict(zip(header, cells))}
            position += 1
        elif len(header) == 1:
            header = []


def _is_a_row(header: Sequence[str], cells: Sequence[str]) -> bool:
    if header == ["name"]:
        return bool(_LONE_NAME.match(cells[0]))
    shaped = ((_CELL_SHAPES[name], cell) for name, cell in zip(header, cells) if name in _CELL_SHAPES and value(cell))
    return all(shape.fullmatch(cell.strip()) for shape, cell in shaped)


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """Yields the JSON objects that start a line, also inside a list. Tools print warnings around their JSON."""
    position = 0
    for _ in range(_MOST_DOCUMENTS):
        opening = _JSON_OPENING.search(text, position)
        if not opening:
            return
        try:
            document, position = json.JSONDecoder().raw_decode(text, opening.end() - 1)
        except (ValueError, RecursionError):
            position = opening.end()
        else:
            yield from objects(document)


def objects(plain: object) -> list[dict[str, Any]]:
    """Returns the dicts in a list, or the value itself if it is a dict."""
    return [item for item in (plain if isinstance(plain, list) else [plain]) if isinstance(item, dict)]


def dig(plain: Any, *path: str) -> Any:
    """Returns the value at a path of keys in nested dicts, or None."""
    for key in path:
        plain = plain.get(key) if isinstance(plain, dict) else None
    return plain


def _merged(devices: Iterable[Device]) -> tuple[Device, ...]:
    """Joins what several commands said of the same devices. A whole name wins over one that a table cut short."""
    by_index: dict[str, Device] = {}
    for device in devices:
        earlier = by_index.get(device.index, device)
        known = {name: fact for name, fact in vars(device).items() if fact is not None}
        if earlier.model and "..." in (device.model or ""):
            del known["model"]
        by_index[device.index] = replace(earlier, **known)
    return tuple(by_index.values())


def memory_errors(index: str) -> Finding:
    """Returns the finding on a GPU whose count of uncorrected errors is above zero."""
    message = f"GPU {index} has had uncorrected memory errors since the driver was loaded"
    return Finding.of("device-warning", Verdict.WARN, message, "have the host's owner reset the GPU")


def largest(devices: Sequence[Device]) -> list[Device]:
    """Returns the devices with most memory. A job works on those, and not on the display card beside them."""
    most_memory = max((device.memory_total or 0 for device in devices), default=0)
    return [device for device in devices if (device.memory_total or most_memory) == most_memory]


def commonest(values: Iterable[str | None]) -> str | None:
    counts = Counter(filter(None, values))
    return counts.most_common(1)[0][0] if counts else None


def _disagreements(rules: Rules, devices: Sequence[Device]) -> Iterator[Finding]:
    """Yields a finding for each fact in which a machine's devices differ."""
    for name in ("model", "driver", "firmware"):
        groups: dict[str, list[str]] = {}
        for device in devices:
            fact = getattr(device, name)
            if fact:
                groups.setdefault(fact, []).append(device.index)
        if len(groups) > 1:
            is_fault = rules.devices_must_agree or name == "driver"
            listing = "; ".join(f"{fact} on {', '.join(on[:16])}" for fact, on in list(groups.items())[:8])
            yield Finding.of(
                "devices-disagree",
                Verdict.RUNNER_FAULT if is_fault else Verdict.WARN,
                f"its devices disagree in {name}: {listing}",
                fix="give the job like devices" if name == "model" else f"install one {name} on all of them",
            )


def amount(text: object, unit: str = "") -> float | None:
    """Reads a cell such as `71.35 W`. Giving its `unit` keeps out a number that was cut short."""
    match = re.fullmatch(rf"([0-9]{{1,9}}(?:\.[0-9]{{1,20}})?) ?{unit}", str(text).strip())
    return float(match[1]) if match else None


def pids(cells: Iterable[object]) -> tuple[int, ...] | None:
    """Returns each pid once. Returns None if a cell holds no pid, since the list would then lack a process."""
    texts = [str(cell).strip() for cell in cells]
    if not all(re.fullmatch(r"[0-9]{1,10}", text) for text in texts):
        return None
    return tuple(dict.fromkeys(map(int, texts)))


def table_usage(text: str, holders: Callable[[Device, Processes], tuple[int, ...] | None]) -> Iterator[Usage]:
    """Reads each device's figures from the table that several vendors' tools print alike.

    `holders` tells which pids hold a device, from its rows in the list of processes below that table.
    """
    for device, rows in table_devices(text):
        if device.memory_used is not None:
            # The fan's percentage comes before the memory, and hl-smi has another after the utilization.
            utilization = find(r"MiB {0,40}\| {0,40}([\d.]{1,9})%", rows)
            power = find(r" ([\d.]{1,9})W {0,9}/", rows)
            processes = [(pid, name) for index, pid, name in _PROCESS_ROW.findall(text) if index == device.index]
            yield Usage(device, amount(utilization), amount(power), holders(device, processes))
