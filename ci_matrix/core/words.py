"""Puts numbers and lists into words. Pure."""

from __future__ import annotations

from typing import Protocol, Sequence


class Named(Protocol):
    """Anything that has a name, such as a runner."""

    @property
    def name(self) -> str: ...


def count(number: int, noun: str) -> str:
    """Returns a number with its noun: `1 job`, `2 jobs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_some(things: Sequence[Named | str], most: int = 3) -> str:
    """Returns a list like `a, b, c and 4 more`."""
    names = [thing if isinstance(thing, str) else thing.name for thing in things[:most]]
    return ", ".join(names) + (f" and {len(things) - most:,} more" if len(things) > most else "")
