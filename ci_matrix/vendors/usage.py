"""What a device is doing at one moment, from which the guard tells whether it works."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable, Iterator

from ci_matrix.vendors.reading import Device, find, table_devices

_PROCESS_ROW = re.compile(r"^\| {0,9}(\d{1,3}) {1,20}(\d{1,10}|N/A) {1,20}\S{1,5} {1,20}(\S{1,200})", re.MULTILINE)


@dataclass(frozen=True)
class Usage:
    """One reading of a device. None is what the tool does not say."""

    device: Device
    utilization: float | None = None  # percent
    power: float | None = None  # watts
    holders: tuple[int, ...] | None = None  # the pids that hold its memory, as the tool numbers them


def amount(text: object, unit: str = "") -> float | None:
    """Reads a cell such as `71.35 W`. To demand its `unit` keeps out a number that was cut short."""
    match = re.fullmatch(rf"([0-9]{{1,9}}(?:\.[0-9]{{1,20}})?) ?{unit}", str(text).strip())
    return float(match[1]) if match else None


def pids(cells: Iterable[object]) -> tuple[int, ...] | None:
    """Gives each pid once. Gives None if a cell holds no pid, since the list would then lack a process."""
    texts = [str(cell).strip() for cell in cells]
    if not all(re.fullmatch(r"[0-9]{1,10}", text) for text in texts):
        return None
    return tuple(dict.fromkeys(map(int, texts)))


def table_usage(text: str) -> Iterator[Usage]:
    """Reads each device's figures from the table that several vendors' tools print alike."""
    for device, rows in table_devices(text):
        if device.memory_used is not None:
            # The fan's percentage comes before the memory, and hl-smi has another after the utilization.
            utilization = find(r"MiB {0,40}\| {0,40}([\d.]{1,9})%", rows)
            yield Usage(device, amount(utilization), amount(find(r" ([\d.]{1,9})W {0,9}/", rows)))


def table_processes(text: str, device: Device) -> list[tuple[str, str]]:
    """Gives the pid and the name in each of a device's rows in the list of processes below that table."""
    return [(pid, name) for index, pid, name in _PROCESS_ROW.findall(text) if index == device.index]
