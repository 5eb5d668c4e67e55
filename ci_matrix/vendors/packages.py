"""Looks up what a package from PyPI brings along: a release of torch, or a vendor's software.

scripts/write-packages makes packages.json from the packages' published metadata. For each package, or package and
extra, it lists the releases that bring something else than the one before, and the newest.
"""

from __future__ import annotations

import functools
import json
import math
import re
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from ci_matrix.core.versions import numbers

_VERSION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9}){0,3})(\.\*)?(?:.{0,20}post([0-9]{1,9}))?")


class Dependency(NamedTuple):
    """What a package brings, such as `torch 2.5.1` or `cuda 12`. The version is None where it cannot be told."""

    name: str
    version: str | None = None


def dependency_of(package: str, version: str | None = None, extras: Sequence[str] = ()) -> Dependency | None:
    """Returns what a package brings, or None if it is not listed. `version` is a pin, such as `0.7.3` or `0.7.*`."""
    table = _table()
    releases = next((table[key] for key in (*(f"{package}[{each}]" for each in extras), package) if key in table), None)
    if not releases:
        return None
    wanted, found = _order(version or ""), None
    if wanted and wanted[:2] <= _order(list(releases)[-1])[:2]:  # a later series may bring anything
        found = next(
            (brings for release, brings in reversed(list(releases.items())) if _order(release) <= wanted), None
        )
    return Dependency(*found.split()) if found else Dependency(next(filter(None, releases.values())).split()[0])


@functools.lru_cache(maxsize=None)
def _table() -> Mapping[str, Mapping[str, str | None]]:
    table: dict[str, dict[str, str | None]] = json.loads(Path(__file__).with_suffix(".json").read_bytes())["packages"]
    return table


def _order(version: str) -> tuple[float, ...]:
    """Returns a value by which releases sort. A series, such as `0.7.*`, comes after all that is in it."""
    match = _VERSION.match(version)
    if not match:
        return ()
    padded = (*numbers(match[1]), *[math.inf if match[2] else 0] * 3)[:4]
    return (*padded, int(match[3] or 0))
