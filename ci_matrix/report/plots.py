"""The geometry of the page's small plots. Pure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 360, 130
LEFT, RIGHT, TOP, BOTTOM = 52, 352, 18, 110


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    is_good: bool


@dataclass(frozen=True)
class Plot:
    title: str
    points: list[Point]
    low: str
    high: str


def x_of(night: int, nights: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (night + 0.5) / nights, 1)


def plot(
    title: str,
    values: Sequence[tuple[int, float, str, bool]],
    nights: int,
    show: Callable[[float], str],
    from_zero: bool = False,
) -> Plot:
    """Each value has its night's number before it, and its date and whether the job passed after it."""
    low, high = 0 if from_zero else min(v for _, v, _, _ in values), max(v for _, v, _, _ in values)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * ((value - low) / (high - low) if high > low else 0.5), 1)

    points = [
        Point(x_of(night, nights), y_of(value), f"{day}: {show(value)}", good) for night, value, day, good in values
    ]
    return Plot(title, points, show(low), show(high))
