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
from datetime import datetime, timedelta
from functools import partial
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from ci_matrix.agent.record import NAME_START
from ci_matrix.core import test_summaries
from ci_matrix.core.findings import Verdict
from ci_matrix.core.formats import DETAIL_LABELS, read_finding
from ci_matrix.core.test_summaries import Counts
from ci_matrix.diagnosis.logs import error_lines
from ci_matrix.diagnosis.logs.error_lines import LoggedError, Phase
from ci_matrix.diagnosis.logs.messages import DeviceState, Phrase, Role, Words, ending_of, likely_phrases
from ci_matrix.diagnosis.logs.script_endings import script_ending
from ci_matrix.diagnosis.logs.silence import judge_cancel, silence_before
from ci_matrix.diagnosis.logs.steps import LoggedStep, got_past
from ci_matrix.diagnosis.logs.windows import ECHO_COLOUR, MARGIN, Window, shown, time_of, unstamped, windows
from ci_matrix.diagnosis.model import UNEXPLAINED, Cause

_log = logging.getLogger(__name__)

NEAR = 40  # lines; a program that printed more than this after an error had got over it

_TESTS_KEPT = 1000
_PHRASE_REACH = 8 << 10  # bytes; no phrase is longer, even when it is wrapped at every word
_WINDOWS_KEPT = 5  # a silence that holds more repeats than these is measured too short
_DETAIL_WIDTH = 1000  # a finding's facts must be read whole

_MOST_FAILED_STEPS = 8
_SCRIPTS_ENDING = 150  # lines; a script tidies up and sends its news after it has said how it went
_CLOCKS_APART = timedelta(seconds=1)  # GitHub lists whole seconds

_STEP_START, _EXITED = b"##[group]Run ", "Process completed with exit code"
_PYTEST_STOPPED = re.compile(rb"!!! (?:stopping after|Interrupted|KeyboardInterrupt|xdist\.dsession\.Interrupted)")
_RUNNER_LINE = re.compile(rb"##\[(?:group\]Run |error\])")
_ECHO_PARTS = re.compile(rb"%s|(?:\n|Z )(?:shell: |with:\r?\n|env:\r?\n)" % re.escape(ECHO_COLOUR))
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
    counts: Counts | None = None  # of all the test runs
    has_listed_failures: bool = False  # as a test run does once it has ended
    left_tests_out: bool = False  # a test run was stopped early
    failed_step: LoggedStep | None = None  # the first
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


def read_log(chunks: Iterable[bytes], failed: bool | None, failed_at: datetime | None = None) -> LogFacts:
    """Returns what a log shows, from after the last failed step that the job got past.

    `failed` is GitHub's word on the job, or None to go by the log's own ending. `failed_at` is when the step ended
    that GitHub lists as failed.
    """
    scanner = _Scanner()
    for window in windows(chunks):
        scanner.read(window)
    readings = [reader.finish(window, failed) for reader in scanner.readers]
    listed = (
        place for place, each in enumerate(readings) if each.failed_step and _ends_at(each.failed_step, failed_at)
    )
    start = next(listed, None)
    if start is None:
        start = len(list(takewhile(lambda pair: got_past(*pair), pairwise(readings))))
    facts = readings[start]
    for earlier in reversed(readings[:start]):
        told = [error.cause for error in earlier.errors_in(Phase.WORK) if error.is_worth_telling]
        for cause in (*earlier.survived.values(), *(told or filter(None, [earlier.last_words or earlier.failure]))):
            facts.survived.setdefault(cause.rule, cause)
    return facts


def _ends_at(step: LoggedStep, moment: datetime | None) -> bool:
    return bool(moment and step.ended and abs(step.ended - moment.replace(tzinfo=None)) <= _CLOCKS_APART)


class _Kind(NamedTuple):
    """What makes errors alike. Only one of each kind is kept, which bounds the memory."""

    rule: str
    role: Role
    phase: Phase
    uncaught: bool  # a known message that was raised, or an exception that has a rank


_Handler = Callable[["_Reader", Window, re.Match[bytes]], None]


class _Scanner:
    """Finds the texts that matter in each window, and tells its readers of them in the log's order.

    The first reader reads the whole log. Another starts after each step that fails, in case the job got past it.
    """

    def __init__(self) -> None:
        self._earlier_windows: deque[Window] = deque(maxlen=_WINDOWS_KEPT)  # nearest first
        self.readers = [_Reader(self._earlier_windows, None)]
        self._echo_end = 0  # where the runner's echo of a script ends in this window

    def read(self, window: Window) -> None:
        lowered = window.text.lower()
        words = Words(lowered[max(window.start - _PHRASE_REACH, 0) : window.end + _PHRASE_REACH])
        phrases = [
            (match, partial(_Reader.on_phrase, phrase=phrase))
            for phrase in likely_phrases(words)
            for match in window.find(phrase.pattern, lowered)
        ]
        known_lines = {window.line_start(match.start()) for match, _ in phrases}
        events: list[tuple[re.Match[bytes], _Handler]] = [
            (match, handler)
            for word, pattern, handler in _searches()
            if word in words
            for match in window.find(pattern, window.text)
            if handler is not _Reader.on_exception or window.line_start(match.start()) not in known_lines
        ]
        if not window.start:
            self.readers[0].began = time_of(window.text)
        # Of two phrases that start together, the longer says more.
        for match, handler in sorted(events + phrases, key=lambda event: (event[0].start(), -event[0].end())):
            if match.start() < self._echo_end:
                continue
            if match[0] == _STEP_START:
                self._on_step_start(window, match.start())
                continue
            for reader in self.readers:
                handler(reader, window, match)
        self._echo_end -= window.end - MARGIN
        self._earlier_windows.appendleft(window)

    def _on_step_start(self, window: Window, place: int) -> None:
        echo_end = None if window.before(place) else _echo_end(window, place)
        if not echo_end:
            return
        self._echo_end, last = echo_end, self.readers[-1]
        if last.facts.failed_step and len(self.readers) < _MOST_FAILED_STEPS:
            self.readers.append(_Reader(self._earlier_windows, last.began))
        for reader in self.readers:
            reader.on_step_start(LoggedStep(window.text[place:echo_end], _time_at(window, place)))


def _searches() -> Iterator[tuple[bytes, re.Pattern[bytes], _Handler]]:
    """Yields each pattern with its handler, and with a word or mark without which a text need not be searched."""
    yield b"#", _RUNNER_LINE, _Reader.on_step_error
    yield b"matrix", _OWN_VERDICT, _Reader.on_own_verdict
    yield b"orphan", _LAST_LINE, _Reader.on_job_end
    yield b"cleanup", _POST_STEP, _Reader.on_job_end
    yield b"uploaded", _UPLOADED, _Reader.on_uploaded
    yield b"=", _PYTEST_SECTION, _Reader.on_pytest_section
    yield b"!", _PYTEST_STOPPED, _Reader.on_pytest_stopped
    for form, pattern in _SUMMARIES.items():
        yield form.word.encode(), pattern, partial(_Reader.on_summary, read_counts=form.read_counts)
    for word, pattern in error_lines.FAILED_TEST_MARKERS.items():
        yield word, pattern, _Reader.on_failed_test
    yield b"traceback", error_lines.TRACEBACK, _Reader.on_exception
    for word, pattern in error_lines.EXCEPTION_MARKERS.items():
        yield word, pattern, _Reader.on_exception


class _Reader:
    """Follows a job through its log. Each `on_` method is called, in the log's order, for the text that it knows."""

    def __init__(self, earlier_windows: Iterable[Window], began: datetime | None) -> None:
        self.facts = LogFacts()
        self.began = began  # the job
        self.pending: dict[_Kind, LoggedError] = {}  # the job may still get over these
        self.counted: dict[_Kind, LoggedError] = {}
        self.phase, self.step = Phase.WORK, LoggedStep()
        self.job_ended = self.among_passes = self.in_own_upload = False
        self._earlier_windows = earlier_windows

    def finish(self, last: Window, failed: bool | None) -> LogFacts:
        self._count_pending()
        facts, end = self.facts, len(last.text.rstrip())
        facts.last_line = last.line_number(last.end)
        facts.errors = sorted(self.counted.values(), key=lambda error: error.line)
        for error in facts.errors:
            role, phase = error.role.value, error.phase.name
            _log.debug("line %d: %s, as %s in the stage %s", error.line, error.cause.rule, role, phase)
        if failed is not None:
            facts.passed = not failed
        elif facts.failed_step or self.job_ended:
            facts.passed = not facts.failed_step
        else:
            facts.passed = _ends_with_passing_tests(facts)
        if facts.passed or facts.failure:
            return facts
        facts.last_words = error_lines.read_last_words(last, end)
        exception = max((error.line for error in facts.errors if error.exception), default=None)
        said = script_ending(error_lines.last_lines(last, end, _SCRIPTS_ENDING), facts.last_line, exception)
        if said and said.has_failed:
            facts.failure = _failure(said.text, said.line, (said.text,))
            facts.last_words = facts.last_words or error_lines.read_last_words(last, last.place_of(said.line))
        elif failed:
            facts.failure = _quoting(last, end, "the job")
        elif said and not facts.was_stopped and not any(error.role is not Role.NOTICE for error in facts.errors):
            facts.passed = True
            facts.success = Cause(
                Verdict.PASSED, "passed", "its script says that it passed", "", (said.text,), said.line
            )
        return facts

    # Errors

    def on_phrase(self, window: Window, match: re.Match[bytes], phrase: Phrase) -> None:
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
        if error_lines.lacks_second_sign(message, window, start, end):
            return
        # PyTorch warns that the device cannot start inside whichever test asks first, and that test may pass.
        never_started = message.device is DeviceState.NEVER_STARTED and error_lines.is_python_warning(window, start)
        if never_started or not self._is_from_passing_test(window, match):
            error = error_lines.error_of_message(message, severity, window, (start, end), self.phase)
            (self.counted if error.outlasts_tests else self.pending)[kind] = error

    def on_exception(self, window: Window, match: re.Match[bytes]) -> None:
        """Keeps the first that ended a rank. Of the others it keeps the last before a wait: the rest were caught."""
        if self.phase is not Phase.WORK:
            return
        read = error_lines.error_of_traceback if match.re is error_lines.TRACEBACK else error_lines.error_of_exception
        error = read(window, match.start())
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

    def on_pytest_section(self, window: Window, match: re.Match[bytes]) -> None:
        self.among_passes = match[1] in (b"PASSES", b"XFAILURES")

    def on_pytest_stopped(self, window: Window, match: re.Match[bytes]) -> None:
        self.facts.left_tests_out = True

    def on_failed_test(self, window: Window, match: re.Match[bytes]) -> None:
        if len(self.facts.failed_tests) >= _TESTS_KEPT or self.among_passes:
            return
        if test := error_lines.failed_test(window.line(match.start())):
            self.facts.failed_tests[test] = None
            self.facts.has_listed_failures |= not window.before(match.start())

    def on_summary(self, window: Window, match: re.Match[bytes], read_counts: Callable[[str], Counts | None]) -> None:
        facts, start = self.facts, match.start()
        counts = read_counts((window.before(start) + match[0]).decode("ascii", "replace"))
        if not counts:
            return
        self.among_passes, facts.mostly_skipped = False, counts.skipped > counts.passed
        if self.phase is Phase.WORK or not self.step.shows_logs:
            facts.counts = counts + (facts.counts or Counts())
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

    def on_step_start(self, step: LoggedStep) -> None:
        self.step, self.among_passes, self.in_own_upload = step, False, bool(_OWN_UPLOAD.search(step.echo))
        if self.facts.failure:
            self.phase = Phase.SHOWING_LOGS if step.shows_logs else Phase.LATER
        else:  # `nvidia-smi || true` passes, and the device is still gone
            self._get_over_pending(keep_device_errors=True)

    def on_step_error(self, window: Window, match: re.Match[bytes]) -> None:
        place = match.start()
        if window.before(place):
            return
        facts, text, line = self.facts, shown(window.after(place)), window.line_number(place)
        ending = ending_of(text)
        is_tolerated = self.in_own_upload and not ending
        self.in_own_upload = False
        if is_tolerated:
            return
        self.step.ended = _time_at(window, place)
        self.step.has_exited |= text.startswith(_EXITED)
        facts.failed_step = facts.failed_step or self.step
        if ending and ending.rule not in facts.endings:
            cause = ending.as_cause(line, (text,))
            if ending.verdict is Verdict.CANCELLED:
                seconds = (self.step.ended - self.began).total_seconds() if self.step.ended and self.began else 0
                cause = judge_cancel(cause, seconds, *silence_before(window, place, self._earlier_windows))
            facts.endings[ending.rule] = cause
        self.step.is_decisive = facts.has_failed_tests or facts.was_stopped
        if not facts.failure:
            facts.failure = _quoting(window, place, "a step")
            facts.last_words = error_lines.read_last_words(window, place)
        self._count_pending()

    def on_own_verdict(self, window: Window, match: re.Match[bytes]) -> None:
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

    def on_uploaded(self, window: Window, match: re.Match[bytes]) -> None:
        self.in_own_upload = False

    def on_job_end(self, window: Window, match: re.Match[bytes]) -> None:
        if window.before(match.start()):
            return
        self.job_ended, self.step = True, LoggedStep()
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
    return Cause(Verdict.FAILED, UNEXPLAINED, reason, "start with the first error in the log", lines, line)


def _quoting(window: Window, place: int, what: str) -> Cause:
    """Returns the failure of a step or a job that has ended at this place, in the words likeliest to tell of it."""
    lines = tuple(text for text in (*_lines_above(window, place), shown(window.line(place))) if text)
    quoted = error_lines.likeliest_error(window, place)
    if not quoted:
        return _failure(f"{what} failed, and printed nothing that shows why", window.line_number(place), lines)
    number, text, is_an_error = quoted
    reason = text if is_an_error else f"{what} failed after: {text}"
    return _failure(reason, number, lines if text in lines else (text, *lines[-1:]))


def _time_at(window: Window, place: int) -> datetime | None:
    return time_of(window.text[window.line_start(place) : place])


def _lines_above(window: Window, place: int) -> list[str]:
    """Returns the step's four lines above this place, without the empty ones."""
    nearest_first = map(shown, islice(window.step_lines_before(place), 4))
    return [text for text in nearest_first if text][::-1]
