"""The devices that a variable such as CUDA_VISIBLE_DEVICES leaves to a program. The vendors' tools ignore these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping


@dataclass(frozen=True)
class Selection:
    """None is unknown: a variable need not number the devices as the tool does."""

    variable: str
    count: int | None = None
    indices: tuple[str, ...] | None = None  # as the tool numbers them


def listed_ids(variable: str, environ: Mapping[str, str]) -> list[str]:
    """Gives each entry of a variable's list once, and none where the variable selects nothing in particular."""
    entries = (entry.strip() for entry in environ.get(variable, "").split(","))
    return [entry for entry in dict.fromkeys(entries) if entry not in ("", "all", "void")]
