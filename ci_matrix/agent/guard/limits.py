"""The guard's limits: from flags, else the step's variables, else the job's defaults."""

from __future__ import annotations

import math
import re
from typing import Callable, Mapping, NamedTuple, TypeVar

from ci_matrix.agent.guard.options import ON_HANG
from ci_matrix.agent.job import limit_variable
from ci_matrix.core.durations import OFF, parse_duration
from ci_matrix.core.errors import BadInputError, InvalidValueError, Problem

T = TypeVar("T")

_STALL = 15 * 60.0
_LAST_LOOK = 60.0
_STEP_MINUTES = "CI_MATRIX_STEP_MINUTES"


class Limits(NamedTuple):
    """In seconds."""

    stall: float = _STALL
    busy: float = 4 * _STALL
    exit: float = 2 * 60.0
    timeout: float = OFF
    progress: re.Pattern[str] | None = None
    on_hang: str = "stop"
    github_timeout: float = OFF  # when GitHub will end the step or its job; the guard never stops it for that

    @property
    def longest_turn(self) -> float:
        """How long one turn of a poll is taken to last at most."""
        return min(self.stall, self.busy, _STALL)

    @property
    def last_look_at(self) -> float:
        """When evidence is taken, shortly before GitHub's limit, which may leave no time for it."""
        return self.github_timeout - min(_LAST_LOOK, self.github_timeout / 4)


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
        setting("timeout", parse_duration, OFF),
        setting("progress", _parse_pattern, None),
        setting("on-hang", parse_on_hang, usual.on_hang),
        # Past the job's end, GitHub is running `always()` steps, which have a limit of its own.
        min((seconds for seconds in (step_seconds, job_seconds_left) if seconds > 0), default=OFF),
    )


def for_clean_up(limits: Limits, seconds: float) -> Limits:
    """Returns the limits of a step that runs in a stopped job. It may stall that long, whatever `on-hang` says."""
    kept = limits if limits.on_hang == "stop" else without_hang_limits(limits)._replace(timeout=OFF, on_hang="stop")
    return kept._replace(stall=min(kept.stall, seconds))


def without_hang_limits(limits: Limits) -> Limits:
    return limits._replace(stall=OFF, busy=OFF, exit=OFF)


def parse_on_hang(text: str) -> str:
    choice = text.strip().lower()
    if choice not in ON_HANG:
        raise InvalidValueError(f"{text!r} is not something to do on a hang", f"write {' or '.join(ON_HANG)}")
    return choice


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
        raise InvalidValueError(f"{text!r} is not a number of minutes", "give the step's timeout-minutes")
    return minutes * 60


def _parse_pattern(text: str) -> re.Pattern[str] | None:
    if text == "off":
        return None
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidValueError(
            f"{text!r} is not a regular expression ({error})", "write one in Python's syntax"
        ) from None
