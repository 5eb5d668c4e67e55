"""Compares dotted version numbers, and holds users' version specifiers as plain bounds that a runner can test."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from typing import Iterable, Tuple

Version = Tuple[int, ...]

_DOTTED = re.compile(r"[0-9]{1,12}(?:\.[0-9]{1,12}){0,7}")
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def parse_version(text: str) -> Version | None:
    """Returns `550.54.14` as numbers, or None for anything but digits and dots."""
    return tuple(map(int, text.split("."))) if _DOTTED.fullmatch(text) else None


def numbers(text: str | None) -> Version:
    """Returns a version as numbers, or no numbers if the text is not one."""
    return parse_version(text or "") or ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def compare(left: Version, right: Version) -> int:
    """Returns -1, 0 or 1 as the left version is lower, equal or higher. Trailing zeros do not count."""
    width = max(len(left), len(right))
    left, right = _padded(left, width), _padded(right, width)
    return (left > right) - (left < right)


def in_series(version: Version, series: Version) -> bool:
    """Says whether a version belongs to a series, as 1.20.1 does to 1.20."""
    return _padded(version, len(series))[: len(series)] == series


def same_series(one: str, other: str) -> bool:
    """Says whether two versions are equal as far as both go, as 1.18 and 1.18.1 are. Other text must be the same."""
    left, right = numbers(one), numbers(other)
    if not left or not right:
        return one.lower() == other.lower()
    return left[: len(right)] == right[: len(left)]


def _padded(version: Version, width: int) -> Version:
    return version + (0,) * (width - len(version))


@dataclass(frozen=True)
class Bound:
    """One comparison, such as `>=1.19.1`, `==1.20.*`, or `==I915_23.10.72` for text with no order."""

    operator: str
    version: str

    def __str__(self) -> str:
        return self.operator + self.version

    @classmethod
    def parse(cls, text: str) -> Bound:
        """Reads back what `str` wrote."""
        sign = text[:2] if text[:2] in COMPARISONS else text[:1]
        if sign not in COMPARISONS:
            raise ValueError(f"{text!r} does not start with one of {' '.join(COMPARISONS)}")
        return cls(sign, text[len(sign) :])

    def admits(self, text: str) -> bool | None:
        """Says whether a version meets the bound, or None where the two cannot be ordered."""
        is_series = self.version.endswith(".*")
        ours = parse_version(self.version[:-2] if is_series else self.version)
        theirs = parse_version(text)
        if ours and theirs and not is_series:
            return bool(COMPARISONS[self.operator](compare(theirs, ours), 0))
        if self.operator not in ("==", "!="):
            return None
        if ours and theirs:
            same = in_series(theirs, ours)
        elif is_series:
            same = text.lower().startswith(self.version[:-1].lower())
        else:
            same = text.lower() == self.version.lower()
        return same == (self.operator == "==")


def satisfies(text: str, bounds: Iterable[Bound]) -> bool | None:
    """Says whether a version meets every bound, or None where that cannot be told."""
    answers = [bound.admits(text) for bound in bounds]
    if False in answers:
        return False
    return None if None in answers else True
