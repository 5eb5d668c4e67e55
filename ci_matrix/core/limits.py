"""Holds the one table of the guard's limits, and finds their values for a step.

A row of LIMITS is at once a flag, a step's variable, an input of the action and a key in `workflows/`.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Mapping, NamedTuple, TypeVar

from ci_matrix.core.durations import OFF, parse_duration
from ci_matrix.core.errors import BadInputError, InvalidValueError, Problem

T = TypeVar("T")

ON_HANG_CHOICES = ("stop", "warn")

_STALL_SECONDS = 15 * 60.0
_BUSY_FACTOR = 4  # unless it is set, the busy limit is this many times the stall limit
_LAST_LOOK_SECONDS = 60.0
_GRACE_SECONDS = 5
_STEP_MINUTES = "CI_MATRIX_STEP_MINUTES"


def parse_on_hang(text: str) -> str:
    """Returns `stop` or `warn`, however it was capitalised."""
    choice = text.strip().lower()
    if choice not in ON_HANG_CHOICES:
        raise InvalidValueError(f"{text!r} is not something to do on a hang", f"write {' or '.join(ON_HANG_CHOICES)}")
    return choice


def _parse_switch(text: str) -> bool:
    if text.strip().lower() not in ("true", "false"):
        raise InvalidValueError(f"{text!r} is neither true nor false", "write one of those")
    return text.strip().lower() == "true"


def _parse_pattern(text: str) -> re.Pattern[str] | None:
    if text == "off":
        return None
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        cause = f"{text!r} is not a regular expression ({error})"
        raise InvalidValueError(cause, "write one in Python's syntax") from None


class Limit(NamedTuple):
    """Describes one setting of the guard, as users write it."""

    name: str
    field: str  # of `Limits`, which holds its value
    default: Any
    parse: Callable[[str], Any]  # it raises InvalidValueError
    metavar: str  # empty for a switch, whose flag takes no value and means `true`
    help: str

    @property
    def variable(self) -> str:
        """Returns the variable by which a step sets it, such as CI_MATRIX_STALL_TIMEOUT."""
        return f"CI_MATRIX_{self.name.upper().replace('-', '_')}"


# fmt: off
_TABLE = (
    Limit("stall-timeout", "stall", _STALL_SECONDS, parse_duration, "DURATION",
          "No progress while blocked or in a known wait. Default 15m; or off."),
    Limit("busy-timeout", "busy", _BUSY_FACTOR * _STALL_SECONDS, parse_duration, "DURATION",
          "No progress while it spins, polls or repeats. Default 4 x stall; or off."),
    Limit("exit-timeout", "exit", 2 * 60.0, parse_duration, "DURATION",
          "No exit after a test summary. Default 2m; or off."),
    Limit("timeout", "timeout", OFF, parse_duration, "DURATION",
          "The overall limit. Default off."),
    Limit("progress", "progress", None, _parse_pattern, "REGEX",
          "Only output that matches this is progress."),
    Limit("on-hang", "on_hang", "stop", parse_on_hang, "stop|warn",
          "With warn, a hang is reported and the command goes on. Default stop."),
    Limit("resume-tests", "resume_tests", False, _parse_switch, "",
          "A hang, a crash or a poisoned device fails one pytest test, and the rest run."),
)
# fmt: on
LIMITS = {limit.name: limit for limit in _TABLE}

# The limits that find a hang. A finding's rule is the name of the limit that fired.
TEST_LIMITS = ("stall-timeout", "busy-timeout")  # those that can fire within a test
HANG_LIMITS = (*TEST_LIMITS, "exit-timeout")


class Limits(NamedTuple):
    """Holds the values under which one step runs. Times are in seconds."""

    stall: float = LIMITS["stall-timeout"].default
    busy: float = LIMITS["busy-timeout"].default
    exit: float = LIMITS["exit-timeout"].default
    timeout: float = LIMITS["timeout"].default
    progress: re.Pattern[str] | None = LIMITS["progress"].default
    on_hang: str = LIMITS["on-hang"].default
    resume_tests: bool = LIMITS["resume-tests"].default
    github_timeout: float = OFF  # when GitHub will end the step or its job; the guard never stops it for that

    @property
    def longest_turn(self) -> float:
        """Returns the longest that one turn of a polling loop is taken to last."""
        return min(self.stall, self.busy, _STALL_SECONDS)

    @property
    def last_look_at(self) -> float:
        """Returns when evidence is taken: shortly before GitHub's limit, which may leave no time for it."""
        return self.github_timeout - min(_LAST_LOOK_SECONDS, self.github_timeout / 4)

    @property
    def grace(self) -> float:
        """Returns the seconds that a hung process gets between SIGTERM and SIGKILL."""
        return max(min(_GRACE_SECONDS, self.stall / 2, self.timeout / 10), 1)

    def without_hang_limits(self) -> Limits:
        """Returns these limits with each of HANG_LIMITS off."""
        return self._replace(stall=OFF, busy=OFF, exit=OFF)

    def for_clean_up(self, seconds: float) -> Limits:
        """Returns the limits of a step in a stopped job, which may stall for `seconds`, whatever `on-hang` says."""
        kept = self
        if self.on_hang != "stop":  # a limit that only warned must not start to stop
            kept = self.without_hang_limits()._replace(timeout=OFF, on_hang="stop")
        return kept._replace(stall=min(kept.stall, seconds))


def resolve_limits(
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    job_limits: Mapping[str, str],
    job_seconds_left: float = OFF,
) -> Limits:
    """Returns a step's limits: each from its flag, else the step's variable, else the action's input, else its default.

    `flags` and `job_limits` hold texts by the limits' names. A text that cannot be read raises BadInputError.
    """
    values: dict[str, Any] = {}
    for name, limit in LIMITS.items():
        sources = {
            f"--{name}": flags.get(name),
            limit.variable: environ.get(limit.variable) or None,  # an expression may come out empty
            f"the action's {name}": job_limits.get(name) or None,
        }
        for source, text in sources.items():
            if text is not None:
                values[limit.field] = _parsed(source, text, limit.parse)
                break
    values.setdefault("busy", _BUSY_FACTOR * values.get("stall", _STALL_SECONDS))
    step_seconds = _parsed(_STEP_MINUTES, environ.get(_STEP_MINUTES) or "inf", _parse_minutes)
    # Past the job's end, GitHub is running `always()` steps, which have a limit of its own.
    github_timeout = min((seconds for seconds in (step_seconds, job_seconds_left) if seconds > 0), default=OFF)
    return Limits(**values, github_timeout=github_timeout)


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
