"""Reads the lines of a log that may tell of an error.

A known message, or an exception, becomes a `LoggedError` with what its line shows: which rank printed it, and whether
it was raised or only logged. The same words in a script, in source code or in a passing test's output are no error.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, islice, pairwise
from typing import NamedTuple

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.logs.messages import DeviceState, Message, Role, message_by_wording, vendor_patterns
from ci_matrix.diagnosis.logs.windows import ECHO_COLOUR, MARGIN, Window, shown, unstamped
from ci_matrix.diagnosis.model import MARKED, UNEXPLAINED, Cause
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.tool_output import known_faults

EXCEPTION = "exception"  # the rule of an exception that holds no known message


class Phase(Enum):
    """Where in the job a line stands."""

    WORK = auto()  # up to the end of the first step that failed
    SHOWING_LOGS = auto()  # a later step that prints a server's or the kernel's log
    LATER = auto()
    POST = auto()  # the actions' own clean-up


@dataclass(frozen=True)
class LoggedError:
    """One error in a log, with the facts by which it is weighed against the others."""

    cause: Cause  # what to report, if this error is why the job failed
    role: Role
    phase: Phase
    rank: int | None = None
    raised: bool = False
    exception: str = ""  # the type of an exception that holds no known message
    text: str = ""  # that exception's message, or a library's own text for an error code
    is_warning: bool = False
    is_often_caught: bool = False  # a notice that was raised, such as a download that may have been tried again
    has_exact_fix: bool = False
    device: DeviceState | None = None
    outlasts_tests: bool = False  # tests that pass after it ran without the device

    @property
    def line(self) -> int:
        return self.cause.line or 0

    @property
    def is_failure(self) -> bool:
        """Says whether something failed here. A warning has not, and a symptom follows from another error."""
        return self.role is not Role.SYMPTOM and not self.is_warning

    @property
    def is_worth_telling(self) -> bool:
        """Says whether it deserves a note where it is not the cause."""
        return self.role is not Role.SYMPTOM and not self.exception


# Known messages and exceptions

# Where an exception may stand, by a word that the text must hold.
EXCEPTION_MARKERS = {
    b"error": re.compile(rb"Error: "),
    b"exception": re.compile(rb"Exception: "),
    b"what": re.compile(rb"what\(\): "),
}
_EXCEPTION_START = re.compile(rb"(?:^ {0,2}|[\])|]:? +|^#\d+ [\d.]+ )((?:[a-z_]\w{0,60}\.){0,9}(?:[A-Z]\w{0,60})?)$")
TRACEBACK = re.compile(rb"Traceback \(most recent call last\):")
_UNMARKED_EXCEPTION = re.compile(rb"(?!.*(?:Error|Exception): |KeyboardInterrupt|SystemExit)(?:\w+\.)*[A-Z]\w+(?:: |$)")
_LINE = re.compile(rb"[^\n]+")
_RAISED = re.compile(rb"\w(?:Error|Exception): |\bwhat\(\): |Check failed|panicked at|terminate called")
# As PyTorch, torchrun, Open MPI and vLLM mark a rank's lines.
_RANK = re.compile(rb"\[(?:rank|default|\d+,)[ :=]?(\d{1,6})\]|\(Worker_TP(\d{1,6})|\(VllmWorker rank=(\d{1,6})", re.I)
_WARN = "".join(f"(?<!{text})" for text in vendor_patterns("warns_of_errors")) + r"\bWARN(?:ING)?\b"
_WARNING = re.compile(
    "|".join([_WARN, r"[Ww]arning: |\[[Ww]arning\]|(?:^|\[)W\d* |\bDEBUG\b", *vendor_patterns("informs")]).encode()
)
_PYTHON_WARNING = re.compile(rb"[a-z]Warning: ")
_GOES_ON = re.compile(
    rb"(?i)\bretrying\b|\bwill retry\b|\btrying (?:again|port|the next|(?:a |the )?fallback)|\bfalling back\b"
)
_RETRIES = re.compile(rb"(?i)\W*(?:retrying|trying again)\b")
_TOOL = re.compile("|".join(vendor.rules.tool for vendor in VENDORS.values() if vendor.rules.tool).encode(), re.I)
_TOOL_REACH = 400  # bytes, from a vendor's tool in a script to its answer
_DETAILS_REACH = 2000  # bytes, from an error to the end of the details below it


class Severity(NamedTuple):
    """A message's role on one line, where a warning lowers it and an exception raises it."""

    role: Role
    raised: bool = False
    is_warning: bool = False


def severity_of(message: Message, window: Window, start: int) -> Severity:
    """Returns how gravely the line at this place tells of the message."""
    before, line = window.before(start), window.line(start)
    # PyTorch only warns when the device cannot start.
    if message.device is not DeviceState.NEVER_STARTED and (_WARNING.search(before) or _GOES_ON.search(line)):
        return Severity(Role.SYMPTOM if message.role is Role.SYMPTOM else Role.NOTICE, is_warning=True)
    raised = bool(_RAISED.search(line))
    return Severity(Role.ERROR if message.role is Role.NOTICE and raised else message.role, raised)


def error_of_message(
    message: Message, severity: Severity, window: Window, span: tuple[int, int], phase: Phase
) -> LoggedError:
    """Returns the error for a known message that stands at this span."""
    start, end = span
    message = _as_preflight_has_it(message, shown(window.line(start), _DETAILS_REACH))
    self_inflicted = _may_be_self_inflicted(message, window, start, end)
    role = Role.VAGUE if self_inflicted and severity.role is Role.PROOF else severity.role
    is_tools_answer = bool(_TOOL.search(window.text, max(start - _TOOL_REACH, 0), end))
    if message.device is DeviceState.NEVER_STARTED:
        outlasts_tests = message.verdict is Verdict.MISMATCH or is_tools_answer or is_python_warning(window, start)
    else:
        outlasts_tests = message.device is DeviceState.ABSENT and role is Role.ERROR and is_tools_answer
    return LoggedError(
        message.as_cause(window.line_number(start), window.quote(start, end), self_inflicted=self_inflicted),
        role,
        phase,
        _rank(window.before(start)),
        severity.raised,
        text=message.code_text,
        is_warning=severity.is_warning,
        is_often_caught=message.role is Role.NOTICE,
        has_exact_fix=bool(message.lookup),
        device=message.device,
        outlasts_tests=outlasts_tests,
    )


def _as_preflight_has_it(message: Message, line: str) -> Message:
    """Gives a message the verdict that preflight gives its line. The vendors' `faults` say who must act, for both."""
    fault = next((fault for vendor in VENDORS.values() for _, fault in known_faults(vendor.rules, line)), None)
    if fault and fault.verdict in MARKED and fault.verdict is not message.verdict:
        return Message(fault.rule, fault.verdict, fault.message, fault.fix, message.role, message.device)
    return message


def error_of_exception(window: Window, place: int) -> LoggedError | None:
    """Returns the error for an exception that holds no known message, if one has its marker at this place."""
    before, after = window.before(place), window.after(place)
    start = _EXCEPTION_START.search(before[-300:])
    if not start or _WARNING.search(before) or (not start[1] and after.startswith(b"Error")):
        return None
    traceback = window.text.rfind(b"Traceback (most", max(place - _DETAILS_REACH, 0), place)
    if traceback > 0 and _is_ignored(window, traceback):
        return None
    return _raised(shown(start[1] + after), window, place)


def error_of_traceback(window: Window, place: int) -> LoggedError | None:
    """Returns the error for the traceback that starts here, if its exception has no marker, as a bare assertion's."""
    indent, end = len(window.before(place)), window.text.find(b"\n", place)
    for line in islice(_LINE.finditer(window.text, end + 1), _STACK_REACH) if end > 0 else ():
        text = unstamped(line[0])[indent:].rstrip()
        if not text.startswith(b" "):
            is_ignored = _is_ignored(window, place)
            is_new = _UNMARKED_EXCEPTION.match(text) and not is_ignored and not _WARNING.search(window.before(place))
            return _raised(shown(text), window, line.end() - len(text) - line[0].endswith(b"\r")) if is_new else None
    return None


def _is_ignored(window: Window, traceback: int) -> bool:
    """Says whether Python has passed over the exception whose traceback starts here, as it does while it exits."""
    return b"Exception ignored " in next(window.lines_before(traceback), b"")


def _raised(whole: str, window: Window, place: int) -> LoggedError:
    exception, _, text = whole.partition(":")
    fix, lines = "read the traceback above this line", window.quote(place, place)
    cause = Cause(Verdict.FAILED, EXCEPTION, whole, fix, lines, window.line_number(place), f"{EXCEPTION}:{exception}")
    return LoggedError(
        cause, Role.VAGUE, Phase.WORK, _rank(window.before(place)), raised=True, exception=exception, text=text
    )


def is_python_warning(window: Window, start: int) -> bool:
    """Says whether the words at this place are in the text of one of Python's warnings."""
    return bool(_PYTHON_WARNING.search(window.before(start)))


def _may_be_self_inflicted(message: Message, window: Window, start: int, end: int) -> bool:
    return bool(message.unless) and _is_nearby(message.unless, window, start, end)


def lacks_second_sign(message: Message, window: Window, start: int, end: int) -> bool:
    """Says whether the message at this span is a weak sign, and nothing nearby bears it out."""
    return bool(message.second_sign) and not _is_nearby(message.second_sign, window, start, end)


def _is_nearby(pattern: str, window: Window, start: int, end: int) -> bool:
    return bool(re.compile(pattern.encode()).search(window.text, max(start - MARGIN, 0), end + _DETAILS_REACH))


def _rank(before: bytes) -> int | None:
    match = _RANK.search(before)
    return int(match[match.lastindex or 0]) if match else None


# The same words, where no tool meant them

# A rank, a worker, a build stage or a service, as launchers put them before each line.
_PREFIX = rb"(?:\[[^\]]{1,40}\](?:<std...>)?:? ?|\([^)]{1,60}\) |#\d+ [\d.]+ |[\w.-]{1,40} +\| ){0,3}"
_STATEMENT = (
    rb"(?:(?:raise|assert|if|elif|with|return|echo|printf) |(?:self\.assert\w+|print|pytest\.\w+)\(|\w+ = |@)"
    rb"[^\"']*[\"']|(?:\w+=)?[rfb]?[\"'][^\"']*$"
)
# What may stand on the line before the words.
_MENTION = re.compile(
    b"|".join(
        [
            rb"^" + re.escape(ECHO_COLOUR),
            rb"^(?:##\[group\]Run |(?:##)?\[command\]|##\[debug\]|HEAD is now at )",
            rb"^%s(?:\+{1,9} [^+]|\$ |[>E]? *(?:#|//) )" % _PREFIX,  # `set -x`, a prompt, a comment
            rb"^%s(?:>? {3,}|\xe2\x94\x82[^\xe2]{0,9}(?:\xe2\x9d\xb1)? *\d+ (?:\xe2\x94\x82| )*)(?:%s)"
            % (_PREFIX, _STATEMENT),  # source code in a traceback
            rb"^%s(?:echo|printf|if|raise|assert) [^\"']*[\"']" % _PREFIX,
            rb"^\w+ += b?[\"']",  # an argument's value in pytest's traceback
            rb"^%s *\d+ \| |:\d+(?::\d+)?: (?:warning|note): |\(\d+\): warning" % _PREFIX,  # a compiler quotes code
            rb"(?:[=!]=|\bcase|\breturn|\bexcept|#define) +[\w.:]*$",  # an error's name in code
            *map(str.encode, vendor_patterns("quotes")),
            rb"\b[Tt]est(?:_\w{0,200})?$",
            rb"\b[ef]?grep +[-\"']",
            rb"\bassert (?:not )?b?[\"'][^\"']*$",
            rb"\b(?:match=|[Rr]egex: |[Pp]attern )r?[\"'][^\"']*$",
            rb"(?:::|\b)[Tt]est\w{0,200}\[(?:[^\[\]]|\[[^\[\]]*\])*$",  # a parameter in a test's name
            rb"^ *(?:\xe2\x9c[\x93\x94]|ok \d+ |=== RUN |--- PASS: |\[ +(?:RUN|OK) +\] )",
        ]
    )
)
_PASSED_ON_THE_LINE = re.compile(rb"\.\.\. (?:ok|skipped.*|  Passed +[\d.]+ sec)$")
# The next of these after a message says whose it is. xdist and -rA put PASSED before a name instead.
_TEST_EDGE = re.compile(
    rb"(?P<passed>(?:PASSED|XFAIL)\b(?! \S+::)|\[       OK \]|--- PASS: |(?:\n|Z )ok\r?\n)"
    rb"|\.py::|FAIL|SKIPPED|(?:\n|Z )ERROR\r?\n|\[ RUN  |=== | \.\.\. |##\[group\]"
)
_TEST_START = re.compile(rb"\.py::|\[ RUN  |=== RUN | \.\.\. ")
_TEST_REACH = 1 << 13


def is_mention(window: Window, start: int, end: int) -> bool:
    """Says whether the words at this span stand in a command, in source code or in a test's name."""
    return bool(_MENTION.search(window.before(start)) or _PASSED_ON_THE_LINE.search(window.after(end)))


def is_harmless(message: Message, window: Window, start: int) -> bool:
    """Says whether the line at this place holds what the message lists as `harmless`, or is tried again below."""
    below = window.text[start : start + _DETAILS_REACH].split(b"\n", 2)[1:2]
    if (
        message.role is Role.NOTICE
        and message.verdict is Verdict.FAILED
        and any(map(_RETRIES.match, map(unstamped, below)))
    ):
        return True
    return bool(message.harmless and re.search(message.harmless.encode(), window.line(start)))


def is_from_passing_test(window: Window, start: int, end: int) -> bool:
    """Says whether a test printed the words at this span between its name and its PASSED."""
    edge = _TEST_EDGE.search(window.text, end, end + _TEST_REACH)
    return bool(edge and edge["passed"] and _TEST_START.search(window.text, max(start - _TEST_REACH, 0), start))


# The ids of failed tests

# Where a line may name a failed test, by a word that the text must hold.
FAILED_TEST_MARKERS = {
    b"failed": re.compile(rb"FAILED"),
    b"fail": re.compile(rb"FAIL: "),
    b"error": re.compile(rb"ERROR(?: \S{1,300}::|: test)"),
    b"*": re.compile(rb"\*\*\*(?:Failed|Exception|Timeout)"),
}
_TEST_ID = rb"[^\s:]{1,300}::[^\s\[]{1,300}(?:\[.{0,300}?\](?= |$))?"
_FAILED_TEST = re.compile(
    b"|".join(
        [
            rb"(?:^|\] )(?:FAILED|ERROR) (?:\[[\d.]+s\] )?(%s)" % _TEST_ID,  # pytest's summary, and xdist
            rb"^(%s) (?:FAILED|ERROR)" % _TEST_ID,
            rb"^(?:FAIL|ERROR): test\w* \(([\w.]+\.test\w*)\)",  # unittest
            rb"^(?:FAIL|ERROR): (test\w* \([\w.]+\))",
            rb"^(?:\d+: )?\[  FAILED  \] ([\w/]+\.[\w/]+)",  # GoogleTest
            rb"^ *(?:\d+/\d+ )?Test +#\d+: (\S+) \.* *\*\*\*",  # CTest
            rb"^test (\S+) \.\.\. FAILED",  # Cargo
            rb"^ *--- FAIL: (\S+)",  # Go
        ]
    )
)


def failed_test(line: bytes) -> str | None:
    """Returns the id of the test that this line says has failed."""
    match = _FAILED_TEST.search(line)
    return shown(match[match.lastindex or 0]) if match else None


# The last words of a step, which may name a cause that no phrase does

LAST_LINES = 8
_STACK_REACH = 200  # lines, of which most may be the frames of a stack
_FRAME = re.compile(
    rb"\[0x[0-9a-f]+\]|\+ ?0x[0-9a-f]+|\bframe #\d|^\s*(?:@ +|#\d+ +)0x|\] (?:Signal\b|\*\*\* )"
    rb'|File ".*", line \d|Traceback \(most|^(?:\S*[\])]:? )?(?: {4}|[\s=^~*-]*$)'
    # What torchrun adds once a rank has ended.
    rb"|distributed[./]elastic[./]multiprocessing|^ *(?:\S+\.py FAILED|Failures:|<NO_OTHER|Root Cause \(|\[\d+\]:\s*$)"
    rb"|^  (?:time|host|rank|exitcode|error_file|traceback) *: "
)
_CODE_OR_TEST = re.compile(rb'^%s *(?:File "|at |raise |assert )|\.py::|^ {4}' % _PREFIX)
_INFORMATION = re.compile(rb"(?i:\b(?:info|note|notice|skip\w*|disabl\w+|ignor\w+|instead)\b)|(?:^|\[)I\d* ")
_NO_ERROR = (_MENTION, _CODE_OR_TEST, _WARNING, _GOES_ON, _INFORMATION)  # such a line only quotes, warns or informs
_ERROR_LINE = re.compile(r"(?:#\d+ [\d.]+ |\S{1,60} )?(?:E|(?i:error|fatal)) *: \S|Error response from daemon: ")
_EXIT_CODE = re.compile(r"(?i)exit(?:ed with)? (?:code|status)|subprocess-exited-with-error")
_QUOTED_REACH = 40  # lines
_ONLY_PASSES_ON = re.compile(
    rf"{_EXIT_CODE.pattern}|^g?make(?:\[\d+\])?: |^##\[|^npm (?:ERR!|error) +(?:code|errno|A comp)"
)
_SPEAKS_OF_AN_ERROR = re.compile(
    r"(?i)(?<!\b0 )(?<!\bno )(?<![\w/.-])(?:errors?|fail(?:ed|ures?)?|fatal|cannot|could not|unable to"
    r"|not found|no such|denied|invalid)\b(?![/_-]|\.\w|[:=]? *0\b)"
)


def read_last_words(window: Window, place: int) -> Cause | None:
    """Returns what this place's line, and the few above it in the same step, say went wrong.

    That is a known kind of sentence, or else a tool's own `error: ...` line, which has the rule `failed`.
    """
    lines = _last_lines(window, place, LAST_LINES)
    for number, line in lines:
        # A container's error has its cause at the end of a line that is too long to show.
        if message := message_by_wording(line.removeprefix(b"##[error]").decode(errors="replace").strip()):
            self_inflicted = _may_be_self_inflicted(message, window, place, place)
            return message.as_cause(number, (shown(line),), self_inflicted=self_inflicted)
    # The first such line is the tool's own, and the rest are its callers'.
    for number, line in lines:
        text = shown(line)
        if _ERROR_LINE.match(text) and not _EXIT_CODE.search(text):
            return Cause(Verdict.FAILED, UNEXPLAINED, text, "read the lines above this one", (text,), number)
    return None


def likeliest_error(window: Window, place: int) -> tuple[int, str, bool] | None:
    """Returns the number and the text of the line to quote for a step that failed here, and whether it is an error.

    That is the first of the last lines to speak of one, since the rest are its callers', or else the very last line.
    """
    lines = [each for each in last_lines(window, place, _QUOTED_REACH) if not _ONLY_PASSES_ON.search(each[1])]
    if window.line(place).startswith(b"##[error]") and lines and lines[-1][0] == window.line_number(place):
        return *lines[-1], True
    for among in (lines[-LAST_LINES:], lines):
        if error := next((each for each in among if _SPEAKS_OF_AN_ERROR.search(each[1])), None):
            return *error, True
    return (*lines[-1], False) if lines else None


def last_lines(window: Window, place: int, most: int) -> list[tuple[int, str]]:
    """Returns those of a step's last lines that may tell of an error, as they are shown and with their numbers."""
    return [(number, shown(line)) for number, line in _last_lines(window, place, most) if shown(line)]


def _last_lines(window: Window, place: int, most: int) -> list[tuple[int, bytes]]:
    """Returns those of a step's last lines that may tell of an error, with their numbers. A stack does not count."""
    lines = [window.line(place), *map(unstamped, islice(window.step_lines_before(place), most + _STACK_REACH))]
    # A line that is followed by a retry has not ended anything.
    lines[1:] = [b"" if _RETRIES.match(below) else line for below, line in pairwise(lines)]
    numbered = zip(count(window.line_number(place), -1), lines)
    nearest = [(number, line) for number, line in numbered if not _FRAME.search(line)][: most + 1]
    return [(number, line) for number, line in reversed(nearest) if not any(each.search(line) for each in _NO_ERROR)]
