"""What a device is doing at one moment, from which the guard tells whether it works."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable

from ci_matrix.vendors.reading import Device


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
