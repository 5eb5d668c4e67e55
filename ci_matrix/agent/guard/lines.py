"""The gist of one line of output: what is left without its clocks, ids and resource readings."""

from __future__ import annotations

import re
from typing import NamedTuple

from ci_matrix.agent.guard import patterns

_HEAD, _TAIL = 1500, 500  # of a longer line, only the ends are read
_BLANK = "~"
_NUMBERS = r"\d+(?:[.,]\d+)*"


class Gist(NamedTuple):
    text: str
    is_notice: bool  # it tells of waiting or of resources, not of work


def shorten(line: str) -> str:
    return line if len(line) <= _HEAD + _TAIL else line[:_HEAD] + line[-_TAIL:]


def without_numbers(line: str) -> str:
    return re.sub(_NUMBERS, _BLANK, line)


def is_wait(line: str) -> bool:
    return bool(re.search(patterns.WAITS, line) or re.search(patterns.POLLS, line))


def gist_of(line: str) -> Gist:
    """Two lines with one gist say the same. A number counts as news unless a rule says that it is none."""
    if re.search(patterns.MONITOR_LINES, line):
        return Gist(_tidy(without_numbers(line)), True)
    waits = is_wait(line)
    text = re.sub(patterns.SPINNERS, "", line)
    if waits or not re.search(patterns.TIMINGS, text):
        text = re.sub(patterns.DURATIONS, _BLANK, re.sub(patterns.CLOCKS, _BLANK, text))
    else:
        text = re.sub(patterns.CLOCKS, _keep_timing, text)
    text = re.sub(patterns.ATTEMPTS, _BLANK, re.sub(patterns.IDS, _BLANK, text))
    counters = re.findall(patterns.COUNTERS, text)
    if waits:
        # A poll's query holds a new token each time.
        return Gist(_tidy(without_numbers(re.sub(r"\?\S+", "", text)) + " ".join(counters)), not counters)
    if counters or re.search(patterns.POSITIONS, text):
        text = re.sub(patterns.RATES, _BLANK, text)  # beside a position, only the position tells
    bare = _without_readings(text)
    return Gist(_tidy(bare + " ".join(counters)), bare != text and not counters)


def _keep_timing(clock: re.Match[str]) -> str:
    return clock.group() if clock.group().lower().startswith(("time", "latency")) else _BLANK


def _without_readings(text: str) -> str:
    if re.search(patterns.TRANSFERS, text):
        return text
    if re.search(patterns.RESOURCES, text) or re.search(patterns.MONITOR_UNITS, text):
        return re.sub(patterns.NAMED_READINGS, _BLANK, re.sub(patterns.READINGS, _BLANK, text))
    return text


def _tidy(text: str) -> str:
    """Columns shift as their numbers widen, and `59s` becomes `1m 0s`."""
    return re.sub(r" ?~[ ~]*", _BLANK, " ".join(text.split()))
