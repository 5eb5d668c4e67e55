"""Reads a job's log in one pass and in bounded memory, and keeps what could be the cause of its ending.

An error counts only if the job did not get over it: one that is followed by passing tests, or by a step that passes,
is kept as `survived`. One from starting the device counts even then, since tests can pass without the device.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis import log_errors, log_tests, look_alikes
from ci_matrix.diagnosis.first_cause import NEAR, FailedJob, first_cause, without_device
from ci_matrix.diagnosis.last_words import read_last_words
from ci_matrix.diagnosis.log_errors import JobPhase, LoggedError
from ci_matrix.diagnosis.log_silence import Silence
from ci_matrix.diagnosis.log_windows import MARGIN, Window, shown, windows
from ci_matrix.diagnosis.messages import DeviceState, Meaning, Role, ending_of, message_of, tool_index
from ci_matrix.diagnosis.model import Cause
from ci_matrix.diagnosis.phrases import Words
from ci_matrix.diagnosis.settling import is_open_to_record
from ci_matrix.records.artifacts import NAME_START

_log = logging.getLogger(__name__)

_TESTS_KEPT = 1000
_MATCH_REACH = 8 << 10  # bytes; no message is longer, even when it is wrapped at every word

_RUNNER_LINE = re.compile(rb"##\[(?:group\]Run |error\])")
_POST_STEP = re.compile(rb"Post job cleanup\.")
_LAST_LINE = re.compile(rb"Cleaning up orphan processes")
_SECTION = re.compile(rb"=== (PASSES|XFAILURES|FAILURES|ERRORS|warnings summary|short test summary info) ===")
_OWN_VERDICT = re.compile(rb"ci-matrix (guard|preflight): (hung|mismatch|runner-fault|drift): ")
# ci-matrix's own upload may fail, and the job goes on. It ends with one error, or else with these words.
_OWN_UPLOAD = re.compile(f"  name: {NAME_START}".encode())
_UPLOADED = re.compile(rb"has been successfully uploaded|No artifacts will be uploaded")
_SHOWS_LOGS = re.compile(rb"\b(?:cat|tail|logs?|dmesg|journalctl)\b")

_Handler = Callable[[Window, re.Match[bytes]], None]
_Key = tuple[str, Role, JobPhase, bool]


def judge_log(chunks: Iterable[bytes], failed: bool | None = None) -> Cause:
    """`failed` is GitHub's word on the job, where it is known; else the log's own ending is read."""
    reader = _Reader()
    for window in windows(chunks):
        reader.read(window)
    return reader.conclude(failed, window)


class _Reader:
    def __init__(self) -> None:
        # One error of each kind, by what has become of it.
        self.open: dict[_Key, LoggedError] = {}
        self.counted: dict[_Key, LoggedError] = {}
        self.survived: dict[str, Cause] = {}
        self.endings: dict[str, Cause] = {}
        self.failure: Cause | None = None
        self.last_words: Cause | None = None
        self.success: Cause | None = None
        self.summary: log_tests.Tally | None = None  # of the first test run that failed
        self.failed_tests: dict[str, None] = {}
        self.stage = JobPhase.WORK
        self.step_failed = self.job_ended = self.mostly_skipped = self.among_passes = self.in_own_upload = False
        self.echo_end = self.last_line = 0
        self.known_lines: set[int] = set()  # where this window's lines with a known message start
        self.silence = Silence()

    def read(self, window: Window) -> None:
        lowered = window.text.lower()
        words = Words(lowered[max(window.start - _MATCH_REACH, 0) : window.end + _MATCH_REACH])
        messages = [
            (match, partial(self._on_message, meaning))
            for phrase, meaning in tool_index().candidates(words)
            for match in window.find(phrase.pattern, lowered)
        ]
        self.known_lines = {window.line_start(match.start()) for match, _ in messages}
        events: list[tuple[re.Match[bytes], _Handler]] = [
            (match, handler)
            for word, pattern, handler in self._searches()
            if word in words
            for match in window.find(pattern, window.text)
        ]
        # Of two phrases that start together, the longer says more.
        for match, handler in sorted(events + messages, key=lambda event: (event[0].start(), -event[0].end())):
            if match.start() >= self.echo_end:
                handler(window, match)
        self.last_line = window.line_number(window.end)
        self.echo_end -= window.end - MARGIN
        self.silence.leave(window)

    def _searches(self) -> Iterator[tuple[bytes, re.Pattern[bytes], _Handler]]:
        """Each pattern comes with a word or a mark of it, since most text lacks that and need not be searched."""
        yield b"#", _RUNNER_LINE, self._on_runner_line
        yield b"matrix", _OWN_VERDICT, self._on_own_verdict
        yield b"orphan", _LAST_LINE, self._on_job_end
        yield b"cleanup", _POST_STEP, self._on_job_end
        yield b"uploaded", _UPLOADED, self._on_uploaded
        yield b"=", _SECTION, self._on_section
        yield from ((word, pattern, partial(self._on_summary, read)) for word, pattern, read in log_tests.SUMMARIES)
        yield from ((word, pattern, self._on_failed_test) for word, pattern in log_tests.FAILURE_WORDS.items())
        yield from ((word, pattern, self._on_exception) for word, pattern in log_errors.EXCEPTION_WORDS.items())

    def _on_message(self, meaning: Meaning, window: Window, match: re.Match[bytes]) -> None:
        matched = [shown(window.text[slice(*match.span(group + 1))]) for group in range(match.re.groups)]
        message = message_of(meaning, matched)
        if not message or self._holds((message.rule, message.role, self.stage, True)):
            return
        start, end = match.span()
        tone = log_errors.tone_of(message, window, start)
        key = message.rule, tone.role, self.stage, tone.raised
        # A notice matters if it is near the end, and anything else if it came first.
        earlier = self.open.get(key)
        if self._holds(key) and not (earlier and tone.role is Role.NOTICE and earlier.line < window.line_number(start)):
            return
        if look_alikes.is_mention(window, start, end) or look_alikes.is_harmless(window, start, message.harmless):
            return
        # PyTorch warns that the device cannot start inside whichever test asks first, and that test may pass.
        is_start_up_warning = message.device is DeviceState.NEVER_STARTED and look_alikes.is_warning(window, start)
        if is_start_up_warning or not self._is_expected(window, match):
            error = log_errors.error_of_message(message, tone, window, (start, end), self.stage)
            (self.counted if error.outlasts_tests else self.open)[key] = error

    def _on_exception(self, window: Window, match: re.Match[bytes]) -> None:
        """Keeps the first that ended a rank. Of the others it keeps the last, since those before were caught."""
        if window.line_start(match.start()) in self.known_lines or self.stage is not JobPhase.WORK:
            return
        error = log_errors.error_of_exception(window, match.start(), self.stage)
        if error and not self._is_expected(window, match):
            key = log_errors.EXCEPTION, error.role, self.stage, error.rank is not None
            if not self._holds(key) or (error.rank is None and not any(each[1] is Role.WAIT for each in self.open)):
                self.open[key] = error

    def _holds(self, key: _Key) -> bool:
        return key in self.open or key in self.counted

    def _is_expected(self, window: Window, match: re.Match[bytes]) -> bool:
        return self.among_passes or look_alikes.is_from_passing_test(window, *match.span())

    def _on_own_verdict(self, window: Window, match: re.Match[bytes]) -> None:
        rule, verdict = f"{match[1].decode()}-{match[2].decode()}", Verdict(match[2].decode())
        start, end = match.span()
        if rule in self.endings or look_alikes.is_mention(window, start, end) or self._is_expected(window, match):
            return
        below = map(shown, window.text[end : end + 4000].split(b"\n")[1:4])
        details = tuple(takewhile(lambda text: text.startswith(("why: ", "fix: ")), below))
        fix = next((text[5:] for text in details if text.startswith("fix: ")), "")
        lines = window.quote(start, end) + tuple(text for text in details if text.startswith("why: "))
        said = Cause(verdict, rule, shown(window.after(end)), fix, lines, window.line_number(start))
        (self.survived if verdict is Verdict.DRIFT else self.endings).setdefault(rule, said.keyed_by_versions())

    def _on_runner_line(self, window: Window, match: re.Match[bytes]) -> None:
        place = match.start()
        if window.before(place):
            return
        if match[0] == b"##[error]":
            self._on_error(window, place)
        elif length := look_alikes.echo_length(window, place):
            self.echo_end, self.among_passes = place + length, False
            self.in_own_upload = bool(_OWN_UPLOAD.search(window.text, place, self.echo_end))
            if self.failure:
                shows_logs = _SHOWS_LOGS.search(window.text, place, self.echo_end)
                self.stage = JobPhase.SHOWING_LOGS if shows_logs else JobPhase.LATER
            else:  # `nvidia-smi || true` passes, and the device is still gone
                self._outlive(lambda error: not error.device)

    def _on_error(self, window: Window, place: int) -> None:
        text, line = shown(window.after(place)), window.line_number(place)
        ending = ending_of(text)
        is_tolerated, self.in_own_upload = self.in_own_upload and not ending, False
        if is_tolerated:
            return
        if ending and ending.rule not in self.endings:
            said = log_errors.diagnosis_of(ending, line, (text,))
            is_cancel = ending.verdict is Verdict.CANCELLED
            self.endings[ending.rule] = self.silence.judge_cancel(said, window, place) if is_cancel else said
        self.step_failed = True
        if not self.failure:
            reason = "a step failed, with no sign of a hang, a mismatch or a fault of the machine"
            self.failure = _failure(reason, line, (*_lines_above(window, place), text))
            self.last_words = read_last_words(window, place)
        self._count_open()

    def _on_job_end(self, window: Window, match: re.Match[bytes]) -> None:
        if not window.before(match.start()):
            self.job_ended = True
            self.stage = JobPhase.POST if self.failure else self.stage

    def _on_uploaded(self, window: Window, match: re.Match[bytes]) -> None:
        self.in_own_upload = False

    def _on_section(self, window: Window, match: re.Match[bytes]) -> None:
        self.among_passes = match[1] in (b"PASSES", b"XFAILURES")

    def _on_failed_test(self, window: Window, match: re.Match[bytes]) -> None:
        if len(self.failed_tests) < _TESTS_KEPT and not self.among_passes:
            test = log_tests.failed_test(window.before(match.start()) + window.after(match.start()))
            self.failed_tests.update({test: None} if test else {})

    def _on_summary(self, read: log_tests.ReadSummary, window: Window, match: re.Match[bytes]) -> None:
        if not (summary := read(window, match)):
            return
        self.among_passes, self.mostly_skipped = False, summary.skipped > summary.passed
        line, lines = window.line_number(match.start()), window.quote(*match.span())
        if not summary.failed:
            self.success = Cause(Verdict.PASSED, "passed", "the tests passed", "", lines, line)
            self.failed_tests = self.failed_tests if self.failure else {}  # they passed when run again
            # Tests are skipped when they find no device.
            self._outlive(lambda error: not (error.device and self.mostly_skipped))
        elif not self.summary and self.stage is JobPhase.WORK:
            named = (text for text in _lines_above(window, match.start()) if text.startswith(("FAILED", "ERROR")))
            self.summary, self.failure = summary, _failure("tests failed", line, (*named, *lines))
            self.stage = JobPhase.SHOWING_LOGS
        self._count_open()

    def _outlive(self, is_outlived: Callable[[LoggedError], bool]) -> None:
        for key in [key for key, error in self.open.items() if is_outlived(error)]:
            if _is_worth_telling(error := self.open.pop(key)):
                self.survived.setdefault(error.diagnosis.rule, error.diagnosis)

    def _count_open(self) -> None:
        self.counted, self.open = self.open | self.counted, {}

    def conclude(self, failed: bool | None, last: Window) -> Cause:
        self._count_open()
        errors = sorted(self.counted.values(), key=lambda error: error.line)
        for error in errors:
            _log.debug(
                "line %d: %s, as %s in the stage %s",
                error.line,
                error.diagnosis.rule,
                error.role.value,
                error.stage.name,
            )
        seen = [*(error.diagnosis for error in errors if _is_worth_telling(error)), *self.endings.values()]
        if self._is_green(failed, errors):
            cause = self._green_cause(errors)
            return replace(cause, survived=_others(cause, [*seen, *self.survived.values()]))
        failure = self.failure or (_failure("the job failed, and its log does not show why") if failed else None)
        tests = tuple(self.failed_tests)
        endings = list(self.endings.values())
        words = self.last_words if self.failure else read_last_words(last, len(last.text.rstrip()))
        job = FailedJob(errors, endings, failure, self.summary, tests, self.last_line, words)
        cause = first_cause(job) or _NO_ENDING
        also, unsettled = _others(cause, seen), is_open_to_record(cause)
        survived = (each for each in self.survived.values() if each.rule not in {other.rule for other in also})
        return replace(cause, also=also, survived=_others(cause, survived), tests=tests, unsettled=unsettled)

    def _is_green(self, failed: bool | None, errors: list[LoggedError]) -> bool:
        if failed is not None or self.step_failed or self.job_ended:
            return not (self.step_failed if failed is None else failed)
        # This is not GitHub's log, so only a summary at its very end tells.
        summary = (self.success and self.success.line) or 0
        went_on = any(error.line > summary for error in errors if error.role is not Role.NOTICE)
        return bool(summary) and self.last_line - summary <= NEAR // 2 and not (self.failure or self.endings or went_on)

    def _green_cause(self, errors: list[LoggedError]) -> Cause:
        own = (each for each in self.endings.values() if each.verdict is Verdict.MISMATCH)
        passed = self.success or Cause(Verdict.PASSED, "passed", "the job ended without an error")
        return next(own, None) or without_device(errors, mostly_skipped=self.mostly_skipped) or passed


_NO_ENDING = Cause(
    Verdict.UNKNOWN,
    "no-ending",
    "the log holds no known message, and does not show how the job ended",
    "give the whole log, once the job has ended",
)


def _is_worth_telling(error: LoggedError) -> bool:
    return error.role is not Role.SYMPTOM and error.diagnosis.rule != log_errors.EXCEPTION


def _others(cause: Cause, seen: Iterable[Cause]) -> tuple[Cause, ...]:
    """The first of each other rule, and one for each line."""
    kept = [cause]
    for each in sorted(seen, key=lambda each: each.line or 0):
        if all(each.rule != other.rule and each.line != other.line for other in kept):
            kept.append(each)
    return tuple(kept[1:])


def _failure(reason: str, line: int | None = None, lines: tuple[str, ...] = ()) -> Cause:
    return Cause(Verdict.FAILED, "failed", reason, "start with the first error in the log", lines, line)


def _lines_above(window: Window, place: int) -> list[str]:
    nearest = window.step_lines_before(place)
    return [text for text in map(shown, islice(nearest, 4)) if text][::-1]
