"""Durations as people write them: `90s`, `15m`, `1h30m`, or `off`."""

from __future__ import annotations

import math
import re

from ci_matrix.core.errors import InvalidValueError

OFF = math.inf  # a limit that is off is one that is never reached

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?) ?"
)


def parse_duration(text: str) -> float:
    """Returns a duration in seconds, or OFF."""
    spelling = text.strip().lower()
    if spelling == "off":
        return OFF
    # A bare number is refused: GitHub's limits are minutes and timeout(1)'s are seconds.
    if spelling.isdecimal() and spelling.strip("0"):
        raise InvalidValueError(f"the duration {text!r} has no unit", f"write {spelling}m or {spelling}s")
    if not spelling or _PART.sub("", spelling):
        raise InvalidValueError(f"{text!r} is not a duration", "write it like 90s, 15m or 1h30m, or off")
    seconds = sum(float(count) * _SECONDS[unit[0]] for count, unit in _PART.findall(spelling))
    if not seconds:
        raise InvalidValueError(f"the duration {text!r} is zero", "write off to turn a limit off")
    return seconds


def format_duration(seconds: float) -> str:
    """Returns a duration in its two largest units, such as `1h30m`, which `parse_duration` can read back."""
    if seconds == OFF:
        return "off"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m")) if hours else ((minutes, "m"), (rest, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count)
