"""Names a cause that no list of errors holds, from the words with which the job ended.

Each library has its own sentence for a time-out between ranks or for a GPU that it does not support, so these are
known by their kind of words. That is weaker than a listed message: it is tried only on the error that ended the job,
or on the last few lines, and only where no listed message explains the ending.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis import log_errors, look_alikes
from ci_matrix.diagnosis.log_windows import Window, shown, unstamped
from ci_matrix.diagnosis.messages import Message
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.diagnosis.wordings import message_by_wording

LAST_LINES = 8
_REACH = 200  # lines, of which most may be the frames of a stack
_MESSAGE_LINES = 3  # below an exception's first

# These say that something failed, and leave open what.
OPEN_TO_WORDS = ("device-or-code", "device-not-found", "container-setup-failed", "communication-error")
_BUG = re.compile(r"(?:Assertion|Key|Type|Name|Attribute|Index|FileNotFound)Error")
_PASSES_ON = re.compile(
    r"(?i)\b(?:see|look at|check) .{0,30}(?:above|logs?\b)"
    r"|(?:failed to|unable to|could not) (?:initiali[sz]e|start|launch)|(?:initiali[sz]ation|start-?up|launch) failed"
)
_ERROR_LINE = re.compile(r"(?:#\d+ [\d.]+ |\S{1,60} )?(?:E|(?i:error|fatal)) *: \S|Error response from daemon: ")
_FRAME = re.compile(
    rb"\[0x[0-9a-f]+\]|\+ ?0x[0-9a-f]+|\bframe #\d|^\s*(?:@ +|#\d+ +)0x|\] (?:Signal\b|\*\*\* )"
    rb'|File ".*", line \d|Traceback \(most|^(?:\S*[\])]:? )?(?: {4}|[\s=^~*-]*$)'
    # What torchrun adds once a rank has ended.
    rb"|distributed[./]elastic[./]multiprocessing|^ *(?:\S+\.py FAILED|Failures:|<NO_OTHER|Root Cause \(|\[\d+\]:\s*$)"
    rb"|^  (?:time|host|rank|exitcode|error_file|traceback) *: "
)
_EXIT_CODE = re.compile(r"(?i)exit(?:ed with)? (?:code|status)|subprocess-exited-with-error")


def read_last_words(window: Window, place: int) -> Cause | None:
    """What this place's line, and the few above it in the same step, say went wrong."""
    above = window.step_lines_before(place)
    lines = [window.before(place) + window.after(place), *map(unstamped, islice(above, _REACH))]
    numbered = zip(count(window.line_number(place), -1), lines)
    nearest = islice(((number, line) for number, line in numbered if not _FRAME.search(line)), LAST_LINES + 1)
    kept = [each for each in nearest if not look_alikes.is_quoted(each[1]) and not log_errors.is_aside(each[1])][::-1]
    for number, line in kept:
        # A container's error has its cause at the end of a line that is too long to show.
        if message := message_by_wording(line.removeprefix(b"##[error]").decode(errors="replace").strip()):
            named = log_errors.diagnosis_of(message, number, (shown(line),))
            is_doubted = log_errors.may_be_self_inflicted(message, window, (place, place))
            return log_errors.doubted(named, message) if is_doubted else named
    said = [(number, shown(line)) for number, line in kept]
    # Where a tool stops with `error: ...`, the first such line is its own, and the rest are its callers'.
    errors = ((number, text) for number, text in said if _ERROR_LINE.match(text) and not _EXIT_CODE.search(text))
    fix = "read the lines above this one"
    return next((Cause(Verdict.FAILED, "failed", text, fix, (text,), number) for number, text in errors), None)


def reworded(error: Cause) -> Cause:
    """Names an error that ended the job by its words, where they are of a known kind."""
    message = message_by_wording(" ".join(error.lines))
    return _named(message, error) if message else error


def explains(words: Cause, error: Cause) -> bool:
    """Whether the last words name a fault that an error goes on to tell of, or that it only passes on."""
    below = (words.line or 0) - (error.line or 0)
    # A time-out that comes after an error may follow from it.
    if words.verdict not in MARKED or error.verdict in MARKED or (words.verdict is Verdict.HUNG and below > 0):
        return False
    if error.rule != log_errors.EXCEPTION:
        return error.rule in OPEN_TO_WORDS or (error.rule == words.rule and not below)
    return not _BUG.match(error.reason) and (0 <= below <= _MESSAGE_LINES or bool(_PASSES_ON.search(error.reason)))


def of_failed_tests(failure: Cause, lines: Sequence[str]) -> Cause:
    """Names the tests' failure by the errors in pytest's summary, if these are all of one kind."""
    messages = [message_by_wording(line.partition(" - ")[2]) for line in lines if line.startswith(("FAILED", "ERROR"))]
    first = messages[0] if messages else None
    if not first or any(message != first for message in messages):
        return failure
    named = _named(first, failure)
    return replace(named, reason=f"{named.reason}; {failure.reason}")


def _named(message: Message, error: Cause) -> Cause:
    """The lines around it are gone by now, so what they could have put in doubt is doubted."""
    named = log_errors.diagnosis_of(message, error.line, error.lines)
    return log_errors.doubted(named, message) if message.unless else named
