"""The guard's limits: from flags, else the step's variables, else the job's defaults."""

from __future__ import annotations

import math
import re
from typing import Callable, Mapping, NamedTuple, TypeVar

from ci_matrix.agent.guard.options import ON_HANG
from ci_matrix.agent.job import limit_variable
from ci_matrix.core.durations import OFF, parse_duration
from ci_matrix.core.errors import BadInputError, Problem

T = TypeVar("T")

_STALL = 15 * 60.0
_STEP_MINUTES = "CI_MATRIX_STEP_MINUTES"


class Limits(NamedTuple):
    """In seconds."""

    stall: float = _STALL
    busy: float = 4 * _STALL
    exit: float = 2 * 60.0
    timeout: float = OFF
    progress: re.Pattern[str] | None = None
    on_hang: str = "stop"


def resolve_limits(
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    job_limits: Mapping[str, str],
    job_seconds_left: float = OFF,
) -> Limits:
    def setting(name: str, parse: Callable[[str], T], default: T) -> T:
        variable = limit_variable(name)
        sources = {
            f"--{name}": flags.get(name),
            variable: environ.get(variable) or None,  # an expression may come out empty
            f"the action's {name}": job_limits.get(name) or None,
        }
        for source, text in sources.items():
            if text is not None:
                return _parsed(source, text, parse)
        return default

    usual = Limits()
    stall = setting("stall-timeout", parse_duration, usual.stall)
    step_seconds = _parsed(_STEP_MINUTES, environ.get(_STEP_MINUTES) or "inf", _parse_minutes)
    return Limits(
        stall,
        setting("busy-timeout", parse_duration, 4 * stall),
        setting("exit-timeout", parse_duration, usual.exit),
        min(
            setting("timeout", parse_duration, OFF), _less_margin(step_seconds, 90), _less_margin(job_seconds_left, 180)
        ),
        setting("progress", _parse_pattern, None),
        setting("on-hang", parse_on_hang, usual.on_hang),
    )


def for_clean_up(limits: Limits, seconds: float) -> Limits:
    """A step that runs after preflight has stopped its job is stopped after that long, whatever `on-hang` says."""
    kept = limits if limits.on_hang == "stop" else Limits(OFF, OFF, OFF)
    return kept._replace(timeout=min(kept.timeout, seconds))


def parse_on_hang(text: str) -> str:
    """The ValueError reads `cause; fix`."""
    choice = text.strip().lower()
    if choice not in ON_HANG:
        raise ValueError(f"{text!r} is not something to do on a hang; write {' or '.join(ON_HANG)}")
    return choice


def _less_margin(seconds: float, margin: float) -> float:
    """Time to collect evidence and stop, and for a job to upload it. A short limit keeps most of its length.

    Past the job's end, GitHub is running `always()` steps, which have a limit of its own.
    """
    return seconds - min(margin, seconds / 4) if seconds > 0 else OFF


def _parsed(source: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInputError(Problem.from_error(error, source)) from None


def _parse_minutes(text: str) -> float:
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not minutes >= 0:
        raise ValueError(f"{text!r} is not a number of minutes; give the step's timeout-minutes")
    return minutes * 60


def _parse_pattern(text: str) -> re.Pattern[str] | None:
    if text == "off":
        return None
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression ({error}); write one in Python's syntax") from None
