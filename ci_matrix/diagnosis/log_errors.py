"""One error in a log, with what its line tells: which rank printed it, and whether it was raised or only logged."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis import look_alikes
from ci_matrix.diagnosis.log_windows import MARGIN, Window, shown
from ci_matrix.diagnosis.messages import DeviceState, Message, Role, vendor_patterns
from ci_matrix.diagnosis.model import Cause
from ci_matrix.vendors.registry import VENDORS

EXCEPTION = "exception"
EXCEPTION_WORDS = {
    b"error": re.compile(rb"Error: "),
    b"exception": re.compile(rb"Exception: "),
    b"what": re.compile(rb"what\(\): "),
}

# As PyTorch, torchrun, Open MPI and vLLM mark a rank's lines.
_RANK = re.compile(rb"\[(?:rank|default|\d+,)[ :=]?(\d{1,6})\]|\(Worker_TP(\d{1,6})|\(VllmWorker rank=(\d{1,6})", re.I)
_EXCEPTION_START = re.compile(rb"(?:^ {0,2}|[\])|]:? +|^#\d+ [\d.]+ )((?:[a-z_]\w{0,60}\.){0,9}(?:[A-Z]\w{0,60})?)$")
_RAISED = re.compile(rb"\w(?:Error|Exception): |\bwhat\(\): |Check failed|panicked at|terminate called")
_WARN = b"".join(rb"(?<!%s)" % text for text in vendor_patterns("warns_of_errors")) + rb"\bWARN(?:ING)?\b"
_WARNING = re.compile(
    b"|".join([_WARN, rb"[Ww]arning: |\[[Ww]arning\]|(?:^|\[)W\d* |\bDEBUG\b", *vendor_patterns("informs")])
)
_GOES_ON = re.compile(rb"(?i)\bretrying\b|\bwill retry\b|\btrying (?:again|port|the next)|\bfalling back\b")
_INFORMATION = re.compile(rb"(?i:\b(?:info|note|notice|skip\w*|disabl\w+|ignor\w+|instead)\b)|(?:^|\[)I\d* ")
_TOOL = re.compile("|".join(filter(None, (vendor.rules.tool for vendor in VENDORS.values()))).encode(), re.I)
_TOOL_REACH = 400  # bytes, from a vendor's tool in a script to its answer
_DOUBT_REACH = 2000  # bytes, from an error to the end of the details below it
_DOUBT = "; the job itself may have caused this"
_DOUBT_FIX = "add the action's preflight, which asks the machine before the job's own steps run"


class JobPhase(Enum):
    """Where in the job a line stands."""

    WORK = auto()  # up to the end of the first step that failed
    SHOWING_LOGS = auto()  # a later step that prints a server's or the kernel's log
    LATER = auto()
    POST = auto()  # the actions' own clean-up


@dataclass(frozen=True)
class LoggedError:
    diagnosis: Cause
    role: Role
    stage: JobPhase
    rank: int | None = None
    raised: bool = False
    is_warning: bool = False
    is_often_caught: bool = False  # a notice that was raised, such as a download that may have been tried again
    has_exact_fix: bool = False
    device: DeviceState | None = None
    outlasts_tests: bool = False  # tests that pass after it ran without the device

    @property
    def line(self) -> int:
        return self.diagnosis.line or 0


class Tone(NamedTuple):
    """How a line tells of its message."""

    role: Role
    raised: bool
    is_warning: bool


def tone_of(message: Message, window: Window, start: int) -> Tone:
    before = window.before(start)
    line = before + window.after(start)
    # PyTorch only warns when the device cannot start.
    is_warning = message.device is not DeviceState.NEVER_STARTED and bool(
        _WARNING.search(before) or _GOES_ON.search(line)
    )
    if is_warning:
        return Tone(Role.SYMPTOM if message.role is Role.SYMPTOM else Role.NOTICE, raised=False, is_warning=True)
    raised = bool(_RAISED.search(line))
    return Tone(Role.ERROR if message.role is Role.NOTICE and raised else message.role, raised, is_warning=False)


def is_aside(line: bytes) -> bool:
    """Whether a program only warns or informs with this line, and goes on."""
    return bool(_WARNING.search(line) or _GOES_ON.search(line) or _INFORMATION.search(line))


def error_of_message(
    message: Message, tone: Tone, window: Window, span: tuple[int, int], stage: JobPhase
) -> LoggedError:
    start, end = span
    role, diagnosis = tone.role, diagnosis_of(message, window.line_number(start), window.quote(start, end))
    if may_be_self_inflicted(message, window, span):
        role, diagnosis = Role.VAGUE if role is Role.PROOF else role, doubted(diagnosis, message)
    is_tools_answer = bool(_TOOL.search(window.text, max(start - _TOOL_REACH, 0), end))
    if message.device is DeviceState.NEVER_STARTED:
        outlasts = message.verdict is Verdict.MISMATCH or is_tools_answer or look_alikes.is_warning(window, start)
    else:
        outlasts = message.device is DeviceState.ABSENT and role is Role.ERROR and is_tools_answer
    return LoggedError(
        diagnosis,
        role,
        stage,
        _rank(window.before(start)),
        tone.raised,
        tone.is_warning,
        is_often_caught=message.role is Role.NOTICE,
        has_exact_fix=bool(message.lookup),
        device=message.device,
        outlasts_tests=outlasts,
    )


def may_be_self_inflicted(message: Message, window: Window, span: tuple[int, int]) -> bool:
    start, end = max(span[0] - MARGIN, 0), span[1] + _DOUBT_REACH
    return bool(message.unless and re.search(message.unless.encode(), window.text[start:end]))


def doubted(diagnosis: Cause, message: Message) -> Cause:
    return replace(diagnosis, verdict=Verdict.FAILED, reason=message.reason + _DOUBT, fix=_DOUBT_FIX, unsettled=True)


def error_of_exception(window: Window, place: int, stage: JobPhase) -> LoggedError | None:
    """An exception that holds no known message. `place` is where one of `EXCEPTION_WORDS` starts."""
    before, after = window.before(place), window.after(place)
    start = _EXCEPTION_START.search(before[-300:])
    if not start or _WARNING.search(before) or (not start[1] and after.startswith(b"Error")):
        return None
    text = shown(start[1] + after)
    diagnosis = Cause(
        Verdict.FAILED,
        EXCEPTION,
        text,
        "read the traceback above this line",
        window.quote(place, place),
        window.line_number(place),
        cause=f"{EXCEPTION}:{text.partition(':')[0]}",
    )
    return LoggedError(diagnosis, Role.VAGUE, stage, _rank(before), raised=True)


def diagnosis_of(message: Message, line: int | None, lines: tuple[str, ...]) -> Cause:
    # Two errors that a library's list leaves to the code have only their rule in common.
    cause = f"{message.rule}:{message.code}" if message.code and message.role is Role.VAGUE else ""
    return Cause(
        message.verdict, message.rule, message.reason, message.fix, lines, line, cause, unsettled=message.unsettled
    )


def _rank(before: bytes) -> int | None:
    match = _RANK.search(before)
    return int(match[match.lastindex or 0]) if match else None
