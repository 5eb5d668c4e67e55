"""Reads a job's log in one pass and in bounded memory, and keeps the facts from which its cause is chosen.

An error counts only if the job did not get over it: one that is followed by passing tests, or by a step that passes,
is kept as `survived`. One from starting the device counts even then, since tests can pass without the device.
"""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

from ci_matrix.agent.guard.progress import Repeats
from ci_matrix.agent.record import NAME_START
from ci_matrix.core import test_summaries
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.core.formats import DETAIL_LABELS, read_finding
from ci_matrix.core.test_summaries import Counts
from ci_matrix.diagnosis.logs import error_lines
from ci_matrix.diagnosis.logs.error_lines import LoggedError, Phase
from ci_matrix.diagnosis.logs.messages import DeviceState, Phrase, Role, Words, ending_of, likely_phrases
from ci_matrix.diagnosis.logs.windows import ECHO_COLOUR, MARGIN, Window, shown, time_of, unstamped, windows
from ci_matrix.diagnosis.model import Cause

_log = logging.getLogger(__name__)

NEAR = 40  # lines; a program that printed more than this after an error had got over it

_TESTS_KEPT = 1000
_PHRASE_REACH = 8 << 10  # bytes; no phrase is longer, even when it is wrapped at every word
_WINDOWS_KEPT = 5  # a silence that holds more repeats than these is measured too short
_DETAIL_WIDTH = 1000  # a finding's facts must be read whole

_RUNNER_LINE = re.compile(rb"##\[(?:group\]Run |error\])")
_ECHO_PARTS = re.compile(rb"%s|(?:\n|Z )(?:shell: |with:\r?\n|env:\r?\n)" % re.escape(ECHO_COLOUR))
_SHOWS_LOGS = re.compile(rb"\b(?:cat|tail|logs?|dmesg|journalctl)\b")
_POST_STEP = re.compile(rb"Post job cleanup\.")
_LAST_LINE = re.compile(rb"Cleaning up orphan processes")
_PYTEST_SECTION = re.compile(rb"=== (PASSES|XFAILURES|FAILURES|ERRORS|warnings summary|short test summary info) ===")
_SUMMARIES = {form: re.compile((form.marker + form.below).encode()) for form in test_summaries.FORMS.values()}
_OWN_VERDICT = re.compile(rb"ci-matrix (guard|preflight): (hung|mismatch|runner-fault|drift): ")
# ci-matrix's own upload may fail, and the job goes on. It ends with one error, or else with these words.
_OWN_UPLOAD = re.compile(f"  name: {NAME_START}".encode())
_UPLOADED = re.compile(rb"has been successfully uploaded|No artifacts will be uploaded")


@dataclass
class LogFacts:
    """All that a log shows of how its job ended. What is kept by rule is the first of that rule."""

    passed: bool = False
    errors: list[LoggedError] = field(default_factory=list)  # those that the job did not get over, in order
    survived: dict[str, Cause] = field(default_factory=dict)  # by rule, those that it did
    own_verdicts: dict[str, Cause] = field(default_factory=dict)  # by rule, the guard's and preflight's
    endings: dict[str, Cause] = field(default_factory=dict)  # by rule, GitHub's: a time limit, a cancel, a lost runner
    failure: Cause | None = None  # the first sign that a step or a test run failed
    last_words: Cause | None = None  # what the lines just before that step's end, or the log's end, say
    test_counts: Counts | None = None  # of the first test run that failed
    failed_tests: dict[str, None] = field(default_factory=dict)  # their ids, in order
    success: Cause | None = None  # the last test run that passed
    mostly_skipped: bool = False  # the last test run skipped more tests than it passed
    last_line: int = 0

    @property
    def has_failed_tests(self) -> bool:
        return bool(self.test_counts or self.failed_tests)

    @property
    def was_stopped(self) -> bool:
        """Says whether the guard, preflight or GitHub told how the job ended."""
        return bool(self.own_verdicts or self.endings)

    def errors_in(self, phase: Phase) -> list[LoggedError]:
        return [error for error in self.errors if error.phase is phase]


def read_log(chunks: Iterable[bytes], failed: bool | None) -> LogFacts:
    """Returns what a log shows. `failed` is GitHub's word on the job, or None to go by the log's own ending."""
    reader = _Reader()
    for window in windows(chunks):
        reader.read(window)
    return reader.finish(window, failed)


class _Kind(NamedTuple):
    """What makes errors alike. Only one of each kind is kept, which bounds the memory."""

    rule: str
    role: Role
    phase: Phase
    uncaught: bool  # a known message that was raised, or an exception that has a rank


_Handler = Callable[[Window, re.Match[bytes]], None]


class _Reader:
    """Follows a job through its log. Each `_on_` method is called, in the log's order, for the text that it knows."""

    def __init__(self) -> None:
        self.facts = LogFacts()
        self.pending: dict[_Kind, LoggedError] = {}  # the job may still get over these
        self.counted: dict[_Kind, LoggedError] = {}
        self.phase = Phase.WORK
        self.step_failed = self.job_ended = self.among_passes = self.in_own_upload = False
        self.echo_end = 0  # where the runner's echo of a script ends in this window
        self.known_lines: set[int] = set()  # where this window's lines with a known message start
        self.earlier_windows: deque[Window] = deque(maxlen=_WINDOWS_KEPT)  # nearest first

    def read(self, window: Window) -> None:
        lowered = window.text.lower()
        words = Words(lowered[max(window.start - _PHRASE_REACH, 0) : window.end + _PHRASE_REACH])
        phrases = [
            (match, partial(self._on_phrase, phrase))
            for phrase in likely_phrases(words)
            for match in window.find(phrase.pattern, lowered)
        ]
        self.known_lines = {window.line_start(match.start()) for match, _ in phrases}
        events: list[tuple[re.Match[bytes], _Handler]] = [
            (match, handler)
            for word, pattern, handler in self._searches()
            if word in words
            for match in window.find(pattern, window.text)
        ]
        # Of two phrases that start together, the longer says more.
        for match, handler in sorted(events + phrases, key=lambda event: (event[0].start(), -event[0].end())):
            if match.start() >= self.echo_end:
                handler(window, match)
        self.facts.last_line = window.line_number(window.end)
        self.echo_end -= window.end - MARGIN
        self.earlier_windows.appendleft(window)

    def _searches(self) -> Iterator[tuple[bytes, re.Pattern[bytes], _Handler]]:
        """Yields each pattern with its handler, and with a word or mark without which a text need not be searched."""
        yield b"#", _RUNNER_LINE, self._on_runner_line
        yield b"matrix", _OWN_VERDICT, self._on_own_verdict
        yield b"orphan", _LAST_LINE, self._on_job_end
        yield b"cleanup", _POST_STEP, self._on_job_end
        yield b"uploaded", _UPLOADED, self._on_uploaded
        yield b"=", _PYTEST_SECTION, self._on_pytest_section
        for form, pattern in _SUMMARIES.items():
            yield form.word.encode(), pattern, partial(self._on_summary, form.read_counts)
        for word, pattern in error_lines.FAILED_TEST_MARKERS.items():
            yield word, pattern, self._on_failed_test
        for word, pattern in error_lines.EXCEPTION_MARKERS.items():
            yield word, pattern, self._on_exception

    def finish(self, last: Window, failed: bool | None) -> LogFacts:
        self._count_pending()
        facts = self.facts
        facts.errors = sorted(self.counted.values(), key=lambda error: error.line)
        for error in facts.errors:
            role, phase = error.role.value, error.phase.name
            _log.debug("line %d: %s, as %s in the stage %s", error.line, error.cause.rule, role, phase)
        if failed is not None:
            facts.passed = not failed
        elif self.step_failed or self.job_ended:
            facts.passed = not self.step_failed
        else:
            facts.passed = _ends_with_passing_tests(facts)
        if not facts.passed and not facts.failure:
            facts.last_words = error_lines.read_last_words(last, len(last.text.rstrip()))
            facts.failure = _failure("the job failed, and its log does not show why") if failed else None
        return facts

    # Errors

    def _on_phrase(self, phrase: Phrase, window: Window, match: re.Match[bytes]) -> None:
        matched = [shown(window.text[slice(*match.span(group + 1))]) for group in range(match.re.groups)]
        message = phrase.message(matched)
        if not message or self._holds(_Kind(message.rule, message.role, self.phase, True)):
            return
        start, end = match.span()
        severity = error_lines.severity_of(message, window, start)
        kind = _Kind(message.rule, severity.role, self.phase, severity.raised)
        # A notice matters if it is near the end, and anything else if it came first.
        earlier = self.pending.get(kind)
        is_later_notice = earlier and kind.role is Role.NOTICE and earlier.line < window.line_number(start)
        if self._holds(kind) and not is_later_notice:
            return
        if error_lines.is_mention(window, start, end) or error_lines.is_harmless(message, window, start):
            return
        # PyTorch warns that the device cannot start inside whichever test asks first, and that test may pass.
        never_started = message.device is DeviceState.NEVER_STARTED and error_lines.is_python_warning(window, start)
        if never_started or not self._is_from_passing_test(window, match):
            error = error_lines.error_of_message(message, severity, window, (start, end), self.phase)
            (self.counted if error.outlasts_tests else self.pending)[kind] = error

    def _on_exception(self, window: Window, match: re.Match[bytes]) -> None:
        """Keeps the first that ended a rank. Of the others it keeps the last before a wait: the rest were caught."""
        if window.line_start(match.start()) in self.known_lines or self.phase is not Phase.WORK:
            return
        error = error_lines.error_of_exception(window, match.start())
        if not error or self._is_from_passing_test(window, match):
            return
        kind = _Kind(error.cause.rule, error.role, error.phase, error.rank is not None)
        is_after_wait = any(other.role is Role.WAIT for other in self.pending)
        if not self._holds(kind) or not (kind.uncaught or is_after_wait):
            self.pending[kind] = error

    def _holds(self, kind: _Kind) -> bool:
        return kind in self.pending or kind in self.counted

    def _is_from_passing_test(self, window: Window, match: re.Match[bytes]) -> bool:
        return self.among_passes or error_lines.is_from_passing_test(window, *match.span())

    def _get_over_pending(self, *, keep_device_errors: bool) -> None:
        """Takes it that the job got over the pending errors."""
        for kind, error in list(self.pending.items()):
            if error.device and keep_device_errors:
                continue
            del self.pending[kind]
            if error.is_worth_telling:
                self.facts.survived.setdefault(error.cause.rule, error.cause)

    def _count_pending(self) -> None:
        """Takes it that the job did not get over the pending errors."""
        self.counted, self.pending = self.pending | self.counted, {}

    # Test runs

    def _on_pytest_section(self, window: Window, match: re.Match[bytes]) -> None:
        self.among_passes = match[1] in (b"PASSES", b"XFAILURES")

    def _on_failed_test(self, window: Window, match: re.Match[bytes]) -> None:
        if len(self.facts.failed_tests) >= _TESTS_KEPT or self.among_passes:
            return
        if test := error_lines.failed_test(window.line(match.start())):
            self.facts.failed_tests[test] = None

    def _on_summary(self, read_counts: Callable[[str], Counts | None], window: Window, match: re.Match[bytes]) -> None:
        facts, start = self.facts, match.start()
        counts = read_counts((window.before(start) + match[0]).decode("ascii", "replace"))
        if not counts:
            return
        self.among_passes, facts.mostly_skipped = False, counts.skipped > counts.passed
        line, lines = window.line_number(start), window.quote(*match.span())
        if not counts.failed:
            facts.success = Cause(Verdict.PASSED, "passed", "the tests passed", "", lines, line)
            if not facts.failure:  # they passed when run again
                facts.failed_tests.clear()
            self._get_over_pending(keep_device_errors=facts.mostly_skipped)  # tests skip when they find no device
        elif not facts.test_counts and self.phase is Phase.WORK:
            listed = [text for text in _lines_above(window, start) if text.startswith(("FAILED", "ERROR"))]
            facts.test_counts, facts.failure = counts, _failure("tests failed", line, (*listed, *lines))
            self.phase = Phase.SHOWING_LOGS
        self._count_pending()

    # Steps, and the job's ending

    def _on_runner_line(self, window: Window, match: re.Match[bytes]) -> None:
        place = match.start()
        if window.before(place):
            return
        if match[0] == b"##[error]":
            self._on_step_error(window, place)
        elif echo_end := _echo_end(window, place):
            self._on_step_start(window.text[place:echo_end])
            self.echo_end = echo_end

    def _on_step_start(self, echo: bytes) -> None:
        self.among_passes, self.in_own_upload = False, bool(_OWN_UPLOAD.search(echo))
        if self.facts.failure:
            self.phase = Phase.SHOWING_LOGS if _SHOWS_LOGS.search(echo) else Phase.LATER
        else:  # `nvidia-smi || true` passes, and the device is still gone
            self._get_over_pending(keep_device_errors=True)

    def _on_step_error(self, window: Window, place: int) -> None:
        facts, text, line = self.facts, shown(window.after(place)), window.line_number(place)
        ending = ending_of(text)
        is_tolerated = self.in_own_upload and not ending
        self.in_own_upload = False
        if is_tolerated:
            return
        if ending and ending.rule not in facts.endings:
            cause = ending.as_cause(line, (text,))
            if ending.verdict is Verdict.CANCELLED:
                cause = _judge_cancel(cause, *_silence_before(window, place, self.earlier_windows))
            facts.endings[ending.rule] = cause
        self.step_failed = True
        if not facts.failure:
            reason = "a step failed, with no sign of a hang, a mismatch or a fault of the machine"
            facts.failure = _failure(reason, line, (*_lines_above(window, place), text))
            facts.last_words = error_lines.read_last_words(window, place)
        self._count_pending()

    def _on_own_verdict(self, window: Window, match: re.Match[bytes]) -> None:
        start, end = match.span()
        verdict = Verdict(match[2].decode())
        rule = f"{match[1].decode()}-{verdict}"
        kept = self.facts.survived if verdict is Verdict.DRIFT else self.facts.own_verdicts
        if rule in kept or error_lines.is_mention(window, start, end) or self._is_from_passing_test(window, match):
            return
        below = (shown(line, _DETAIL_WIDTH) for line in window.text[end : end + 4000].split(b"\n")[1:])
        details = islice(takewhile(lambda text: text.startswith(DETAIL_LABELS), below), len(DETAIL_LABELS))
        finding = read_finding(rule, verdict, [shown(window.after(end)), *details])
        lines = (*window.quote(start, end), *(finding.evidence or "").splitlines())
        kept[rule] = replace(Cause.of(finding), lines=lines, line=window.line_number(start))

    def _on_uploaded(self, window: Window, match: re.Match[bytes]) -> None:
        self.in_own_upload = False

    def _on_job_end(self, window: Window, match: re.Match[bytes]) -> None:
        if window.before(match.start()):
            return
        self.job_ended = True
        if self.facts.failure:
            self.phase = Phase.POST


def _ends_with_passing_tests(facts: LogFacts) -> bool:
    """Says whether a log that is not GitHub's shows a pass, which only a summary at its very end can."""
    if not facts.success or facts.failure or facts.was_stopped:
        return False
    summary = facts.success.line or 0
    went_wrong_later = any(error.line > summary for error in facts.errors if error.role is not Role.NOTICE)
    return facts.last_line - summary <= NEAR // 2 and not went_wrong_later


def _echo_end(window: Window, group: int) -> int | None:
    """Returns where the runner's echo of a step ends, given its `##[group]Run`; None for a script's own group."""
    end = window.text.find(b"##[", group + 1, group + MARGIN)
    if end < 0 or not window.text.startswith(b"##[endgroup]", end):
        return None
    title = window.after(group).removeprefix(b"##[group]Run ")
    second_line = window.after(window.text.find(b"\n", group) + 1)
    is_echo = unstamped(second_line) == title or _ECHO_PARTS.search(window.text, group, end)
    return end if is_echo else None


def _failure(reason: str, line: int | None = None, lines: tuple[str, ...] = ()) -> Cause:
    return Cause(Verdict.FAILED, "failed", reason, "start with the first error in the log", lines, line)


def _lines_above(window: Window, place: int) -> list[str]:
    """Returns the step's four lines above this place, without the empty ones."""
    nearest_first = map(shown, islice(window.step_lines_before(place), 4))
    return [text for text in nearest_first if text][::-1]


# The silence before a cancel. A job's time limit looks like any other cancel in its log, so only this tells of a hang.

_SILENCE_OF_A_HANG = 3600  # seconds; healthy compiles are silent for half an hour
_SILENCE_WORTH_TELLING = 300
_DYING = timedelta(seconds=30)  # what is printed this close to a cancel is the answer to its signals
_LINES_READ_FIRST, _LINES_READ = 2000, 50_000


def _judge_cancel(cancel: Cause, silence: float, last_lines: list[str]) -> Cause:
    """Returns the cancel with the seconds of silence before it, and as a hang if those were many."""
    if silence < _SILENCE_WORTH_TELLING:
        return cancel
    reason = f"it was cancelled, or timed out, after {format_duration(silence)} without progress"
    cancel = replace(cancel, reason=reason, lines=(*last_lines, *cancel.lines))
    if silence < _SILENCE_OF_A_HANG:
        return cancel
    fix = "compare host and image with `ci-matrix check-firmware`; `ci-matrix guard` shows where it waits"
    return replace(cancel, rule="silent-until-cancelled", verdict=Verdict.HUNG, fix=fix)


def _silence_before(window: Window, place: int, earlier_windows: Iterable[Window]) -> tuple[float, list[str]]:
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
