"""Dotted numbers, and the plain bounds in which users' specifiers reach the runner."""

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
    """`550.54.14` as numbers; None for anything but digits and dots."""
    return tuple(map(int, text.split("."))) if _DOTTED.fullmatch(text) else None


def numbers(text: str | None) -> Version:
    """For text that has been checked; anything else has no parts."""
    return parse_version(text or "") or ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def compare(left: Version, right: Version) -> int:
    """-1, 0 or 1, part by part. Trailing zeros do not count: 1.20 equals 1.20.0."""
    width = max(len(left), len(right))
    left, right = _padded(left, width), _padded(right, width)
    return (left > right) - (left < right)


def in_series(version: Version, series: Version) -> bool:
    """Whether 1.20.1 belongs to 1.20."""
    return _padded(version, len(series))[: len(series)] == series


def same_series(one: str, other: str) -> bool | None:
    """Equal as far as both go: 1.18 and 1.18.1 are. Text with no order must be the same text."""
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
        """The inverse of `str`."""
        sign = text[:2] if text[:2] in COMPARISONS else text[:1]
        if sign not in COMPARISONS:
            raise ValueError(f"{text!r} does not start with one of {' '.join(COMPARISONS)}")
        return cls(sign, text[len(sign) :])

    def admits(self, text: str) -> bool | None:
        """None where the two cannot be ordered."""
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
    answers = [bound.admits(text) for bound in bounds]
    if False in answers:
        return False
    return None if None in answers else True
