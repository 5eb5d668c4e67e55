"""Takes one line of output apart: what it says without its times, ids and readings, and the numbers that may climb.

A number counts as part of what a line says unless its own form, or the name right beside it, shows that it is none.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

from ci_matrix.agent.guard import patterns

_HEAD, _TAIL = 1500, 500  # of a longer line, only the ends are read
_BLANK = "~"
_MOST_POSITIONS = 8
_SCALES = {letter: 1000.0**power for power, letter in enumerate("kmgt", 1)}
# Letters from a private range of Unicode, so that no pattern takes the digits of a name for a time or an id.
_AS_NAME = {ord("0") + digit: 0xE000 + digit for digit in range(10)}


class Position(NamedTuple):
    """A number that may be on its way to a total, which is infinite where the line states none."""

    value: float
    total: float = math.inf
    is_reading: bool = False  # it stands among resource readings, so it counts only while it has never fallen


class Gist(NamedTuple):
    text: str  # two lines with the same text say the same
    stem: str  # the same for all the lines in which a position is to be followed
    positions: list[Position]
    is_notice: bool  # it tells of waiting or of resources


def shorten(line: str) -> str:
    return line if len(line) <= _HEAD + _TAIL else line[:_HEAD] + line[-_TAIL:]


def without_numbers(line: str) -> str:
    return re.sub(r"\d+(?:[.,]\d+)*", _BLANK, line)


def is_wait(line: str) -> bool:
    return bool(re.search(patterns.WAITS, line) or re.search(patterns.POLLS, line))


def table_fields(line: str) -> list[str]:
    return line.replace(" [", "[").replace(",", " ").replace("|", " ").lstrip("# ").split()


def is_monitor_header(line: str) -> bool:
    """Whether it heads a well-known monitor's table, or one whose columns are all times, devices and resources."""
    if re.search(patterns.MONITOR_HEADERS, line):
        return True
    names = [] if re.search(r"\d", line) else table_fields(line)
    resources = [name for name in names if re.search(patterns.RESOURCES, name)]
    others = [name for name in names if name not in resources and not re.match(patterns.INDEX_COLUMNS, name)]
    return len(names) > 1 and bool(resources) and not others


@functools.lru_cache(maxsize=256)  # a program that waits prints the same few lines
def gist_of(line: str) -> Gist:
    waits = is_wait(line)
    text, monitors = re.subn(patterns.MONITOR_OUTPUT, lambda output: without_numbers(output.group()), line)
    text = re.sub(patterns.SPINNERS, "", text)
    text = re.sub(patterns.CASE_NAMES, lambda name: name.group().translate(_AS_NAME), text)
    text = re.sub(patterns.CLOCKS, _BLANK, text)
    if not waits and re.search(patterns.PASSES, text) and not re.search(patterns.COUNTS, text):
        return Gist(_tidy(text), "", [], False)
    text = re.sub(patterns.IDS, _BLANK, text)
    positions: list[Position] = []
    bare = _without_readings(text, positions)
    is_notice = waits or bool(monitors) or bare != text
    counts = list(re.finditer(patterns.COUNTS, bare))[:_MOST_POSITIONS]
    positions += [_position(count) for count in counts]
    if counts:  # beside a position, only the position tells: the rate of a stuck bar goes on falling
        bare = re.sub(patterns.RATES, _BLANK, bare)
    if waits or not re.search(patterns.TIMINGS, bare):
        bare = re.sub(patterns.DURATIONS, _BLANK, bare)
    bare = re.sub(patterns.ATTEMPTS, _BLANK, bare)
    if waits:
        bare = re.sub(patterns.WAIT_COUNTS, _BLANK, bare)
    # A loss beside a position changes from line to line, and a device's number does not. A new bar has `?`.
    stem = re.sub(r"\d+\.\d+|\?", _BLANK, re.sub(patterns.COUNTS, _BLANK, re.sub(patterns.BARS, "", bare)))
    return Gist(_tidy(bare), _tidy(stem), positions, is_notice and not counts)


def _without_readings(text: str, positions: list[Position]) -> str:
    """Adds to `positions` the readings that could be a share of the work after all."""
    is_monitor = bool(re.search(patterns.MONITOR_UNITS, text))
    if not is_monitor and not re.search(patterns.RESOURCES, text):
        return text

    def blank(reading: re.Match[str]) -> str:
        label = re.search(patterns.LABEL, text[max(reading.start() - 40, 0) : reading.start()])
        is_named = is_monitor or bool(label and re.search(patterns.RESOURCES, label.group()))
        is_share = reading["unit"] == "%"
        if is_share and label and not is_named and not re.match(patterns.NAMED_AFTER, text[reading.end() :]):
            return reading.group()  # a result, such as an accuracy
        if (is_share or reading["total"] or not is_named) and len(positions) < _MOST_POSITIONS:
            positions.append(_position(reading)._replace(is_reading=True))
        return _BLANK

    return re.sub(patterns.NAMED_READINGS, _BLANK, re.sub(patterns.READINGS, blank, text))


def _position(found: re.Match[str]) -> Position:
    parts = found.groupdict()

    def number(digits: str, unit: str | None) -> float:
        return float(digits.replace(",", "")) * _SCALES.get((unit or " ")[0].lower(), 1)

    unit = parts["unit"]
    value = number(parts["value"], parts.get("own_unit") or unit)
    return Position(value, number(parts["total"], unit) if parts["total"] else 100 if unit == "%" else math.inf)


def _tidy(text: str) -> str:
    """Columns shift as their numbers widen, and `59s` becomes `1m 0s`."""
    return re.sub(r" ?~[ ~]*", _BLANK, " ".join(text.split()))
