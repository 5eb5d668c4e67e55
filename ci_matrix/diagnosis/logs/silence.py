"""Measures the silence before a cancel. In a log a time limit looks like any cancel, so only this tells of a hang."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice

from ci_matrix.agent.guard.progress import Repeats
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.logs.windows import MARGIN, Window, shown, time_of, unstamped
from ci_matrix.diagnosis.model import Cause

_SILENCE_OF_A_HANG = 3600  # seconds, in any job
_SILENCE_OF_A_SHORT_JOB, _MOST_OF_THE_JOB = 900, 0.75  # a hang too, if it lasts this long and fills this share
# A build, or a step that has only begun, can be silent for half an hour.
_WARMS_UP = re.compile(r"(?i)^##\[|\b(?:build|compil|link)(?:ing)?\b|\b(?:ninja|nvcc|hipcc)\b")
_SILENCE_WORTH_TELLING = 300
_DYING = timedelta(seconds=30)  # what is printed this close to a cancel is the answer to its signals
_LINES_READ_FIRST, _LINES_READ = 2000, 50_000


def judge_cancel(cancel: Cause, job_seconds: float, silence: float, last_lines: list[str]) -> Cause:
    """Returns the cancel with the seconds of silence before it, and as a hang if those were many for this job."""
    if silence < _SILENCE_WORTH_TELLING:
        return cancel
    reason = f"it was cancelled, or timed out, after {format_duration(silence)} without progress"
    cancel = replace(cancel, reason=reason, lines=(*last_lines, *cancel.lines))
    is_most_of_the_job = silence >= max(_SILENCE_OF_A_SHORT_JOB, _MOST_OF_THE_JOB * job_seconds)
    may_be_warming_up = len(last_lines) < 2 or any(map(_WARMS_UP.search, last_lines))
    if silence < _SILENCE_OF_A_HANG and (not is_most_of_the_job or may_be_warming_up):
        return cancel
    fix = "compare host and image with `ci-matrix check-firmware`; `ci-matrix guard` shows where it waits"
    return replace(cancel, rule="silent-until-cancelled", verdict=Verdict.HUNG, fix=fix)


def silence_before(window: Window, place: int, earlier_windows: Iterable[Window]) -> tuple[float, list[str]]:
    """Returns the seconds since the last new line, and the last two such. A log without stamps has no silences."""
    now = time_of(window.text[window.line_start(place) : place])
    if not now:
        return 0, []
    above = chain(window.lines_before(place), *(old.lines_before(old.end - MARGIN) for old in earlier_windows))
    nearest_first = (line for line in above if now - (time_of(line) or now) > _DYING)
    lines = list(islice(nearest_first, _LINES_READ_FIRST))
    new = _last_new_lines(lines)
    if not new:
        return 0, []
    if new[-1] in lines[-_LINES_READ_FIRST // 2 :]:  # it may seem new only because reading began there
        new = _last_new_lines([*lines, *islice(nearest_first, _LINES_READ)]) or new
    return (now - (time_of(new[-1]) or now)).total_seconds(), list(map(shown, new))


def _last_new_lines(nearest_first: list[bytes]) -> list[bytes]:
    """Returns the last two lines that the guard would take for progress: the last is often a notice that repeats."""
    repeats = Repeats()
    oldest_first = reversed(nearest_first)
    return [line for line in oldest_first if repeats.is_new(unstamped(line).decode(errors="replace").rstrip())][-2:]
