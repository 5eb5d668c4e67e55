"""Judging a job by its log, in one pass and in bounded memory.

A known message counts only if the job did not get over it: one that is followed by passing tests or by a
green ending is kept as `survived`. A mismatch counts even then, since tests can pass without the device.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile

from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict, worst
from ci_matrix.watchdog import look_alikes
from ci_matrix.watchdog.log_silence import Silence
from ci_matrix.watchdog.log_windows import MARGIN, Window, shown, unstamped, windows, word_test
from ci_matrix.watchdog.messages import TOOL_MESSAGES, Message, ending_of

# A job's timeout looks like any other cancel in its log. Healthy compiles are silent for half an hour.
_SILENCE_OF_A_HANG = 3600
_SILENCE_WORTH_TELLING = 300
_SUMMARY_TO_END = 20  # lines; a test summary further up says nothing of how the log ends

_RUNNER_LINE = re.compile(rb"##\[(?:group\]Run |error\])")
_POST_STEP = re.compile(rb"Post job cleanup\.")
_LAST_LINE = re.compile(rb"Cleaning up orphan processes")
_SECTION = re.compile(rb"=== (PASSES|XFAILURES|FAILURES|ERRORS|warnings summary|short test summary info) ===")
_PYTEST_SUMMARY = re.compile(
    rb" in (?:(?<=passed in )|(?<=failed in )|(?<=skipped in )|(?<=selected in )|(?<=warning in )"
    rb"|(?<=warnings in )|(?<=error in )|(?<=errors in )|(?<=rerun in ))[0-9.]+ ?s"
)
_CTEST_SUMMARY = re.compile(rb"% tests passed, (\d{1,9}) tests? failed out of (\d{1,9})")
_UNITTEST_SUMMARY = re.compile(rb"Ran (\d{1,9}) tests? in [0-9.]+s\r?\n[^\n]{0,99}\n[^\n]{0,99}?(OK|FAILED)\b")
_COUNT = re.compile(rb"\b(\d{1,9}) (passed|failed|error|skipped)")
_OWN_VERDICT = re.compile(rb"ci-matrix (guard|preflight): (hung|mismatch|runner-fault|drift): ")


@dataclass(frozen=True)
class Sign:
    """Something that the log shows, with the lines that show it."""

    rule: str
    verdict: Verdict
    reason: str
    fix: str = ""
    line: int | None = None
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class LogVerdict:
    signs: tuple[Sign, ...]  # never empty; the deciding one is first
    survived: tuple[Sign, ...] = ()  # messages that decide nothing

    @property
    def cause(self) -> Sign:
        return self.signs[0]

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict


def judge_log(chunks: Iterable[bytes], failed: bool | None = None) -> LogVerdict:
    """`failed` is GitHub's word on the job, where it is known; else the log's own ending is read."""
    reader = _Reader()
    for window in windows(chunks):
        reader.read(window)
    return reader.conclude(failed)


_Handler = Callable[[Window, re.Match[bytes]], None]


class _Reader:
    def __init__(self) -> None:
        # The first sign of each rule, by what has become of it.
        self.open: dict[str, Sign] = {}
        self.counted: dict[str, Sign] = {}
        self.survived: dict[str, Sign] = {}
        self.device_absent: set[str] = set()
        self.failure: Sign | None = None
        self.success: Sign | None = None
        self.step_failed = self.job_ended = self.mostly_skipped = self.among_passes = False
        self.cancel_seen = False
        self.echo_end = 0
        self.silence = Silence()
        self.last_line = 0

    def read(self, window: Window) -> None:
        events = [
            (match, handler)
            for pattern, text, handler in self._searches(window.text)
            for match in pattern.finditer(text, window.start)
            if match.start() < window.end
        ]
        for match, handler in sorted(events, key=lambda event: event[0].start()):
            if match.start() >= self.echo_end:
                handler(window, match)
        self.last_line = window.line_number(window.end)
        self.echo_end -= window.end - MARGIN
        self.silence.leave(window)

    def _searches(self, text: bytes) -> Iterator[tuple[re.Pattern[bytes], bytes, _Handler]]:
        """Looking for a word is many times faster than a pattern, and most text lacks the word."""
        lowered = text.lower()
        holds = word_test(lowered)
        for word, pattern, handler in (
            (b"##[", _RUNNER_LINE, self._on_runner_line),
            (b"in", _PYTEST_SUMMARY, self._on_pytest_summary),
            (b"===", _SECTION, self._on_section),
            (b"passed,", _CTEST_SUMMARY, self._on_ctest_summary),
            (b"ran", _UNITTEST_SUMMARY, self._on_unittest_summary),
            (b"ci-matrix", _OWN_VERDICT, self._on_own_verdict),
            (b"orphan", _LAST_LINE, self._on_job_end),
            (b"cleanup.", _POST_STEP, self._on_job_end),
        ):
            if holds(word):
                yield pattern, text, handler
        for message in TOOL_MESSAGES:
            for phrase in message.phrases:
                if all(map(holds, phrase.words)):
                    yield phrase.pattern, lowered, partial(self._on_message, message)

    def _on_message(self, message: Message, window: Window, match: re.Match[bytes]) -> None:
        if message.rule in self.open or message.rule in self.counted:
            return
        start, end = match.span()
        if look_alikes.is_mention(window, start, end):
            return
        on_purpose = self.among_passes or look_alikes.is_from_passing_test(window, start, end)
        if on_purpose and not (message.verdict is Verdict.MISMATCH and look_alikes.is_warning(window, start)):
            return
        if message.device_absent:
            self.device_absent.add(message.rule)
        sign = _sign(message, window.line_number(start), window.quote(start, end))
        (self.counted if message.verdict is Verdict.MISMATCH else self.open)[message.rule] = sign

    def _on_own_verdict(self, window: Window, match: re.Match[bytes]) -> None:
        rule, verdict = f"{match[1].decode()}-{match[2].decode()}", Verdict(match[2].decode())
        start, end = match.span()
        if rule in self.open or rule in self.counted or self.among_passes:
            return
        if look_alikes.is_mention(window, start, end) or look_alikes.is_from_passing_test(window, start, end):
            return
        below = map(shown, window.text[end : end + 4000].split(b"\n")[1:4])
        details = tuple(takewhile(lambda text: text.startswith(("why: ", "fix: ")), below))
        fix = next((text[5:] for text in details if text.startswith("fix: ")), "")
        lines = window.quote(start, end) + tuple(text for text in details if text.startswith("why: "))
        sign = Sign(rule, verdict, shown(window.after(end)), fix, window.line_number(start), lines)
        kept = {Verdict.DRIFT: self.survived, Verdict.MISMATCH: self.counted}.get(verdict, self.open)
        kept.setdefault(rule, sign)

    def _on_runner_line(self, window: Window, match: re.Match[bytes]) -> None:
        place = match.start()
        if window.before(place):
            return
        if match[0] == b"##[error]":
            self._on_error(window, place)
        elif length := look_alikes.echo_length(window, place):
            self.echo_end = place + length
            self.among_passes = False
            if not self.failure:  # `nvidia-smi || true` passes, and the device is still gone
                self._outlive(rule for rule in self.open if rule not in self.device_absent)

    def _on_error(self, window: Window, place: int) -> None:
        text = shown(window.after(place))
        ending = ending_of(text)
        line = window.line_number(place)
        if ending and ending.verdict is Verdict.CANCELLED:
            if not self.cancel_seen:
                self.counted[ending.rule] = self._cancel(ending, window, place)
            self.cancel_seen = True
        elif ending:
            self.counted.setdefault(ending.rule, _sign(ending, line, (text,)))
        if not self.failure:
            reason = "a step failed, with no sign of a hang, a mismatch or a fault of the machine"
            self.failure = _failure(reason, line, (*_lines_above(window, place), text))
        self.step_failed = True
        self._count_open()

    def _cancel(self, ending: Message, window: Window, place: int) -> Sign:
        sign = _sign(ending, window.line_number(place), window.quote(place, place))
        seconds, last_line = self.silence.before(window, place)
        if seconds < _SILENCE_WORTH_TELLING:
            return sign
        reason = f"it was cancelled, or timed out, after {format_duration(seconds)} without progress"
        sign = replace(sign, reason=reason, lines=(last_line, *sign.lines))
        if seconds < _SILENCE_OF_A_HANG:
            return sign
        fix = "compare host and image with `ci-matrix check-firmware`; `ci-matrix guard` shows where it waits"
        return replace(sign, rule="silent-until-cancelled", verdict=Verdict.HUNG, fix=fix)

    def _on_job_end(self, window: Window, match: re.Match[bytes]) -> None:
        self.job_ended = self.job_ended or not window.before(match.start())

    def _on_section(self, window: Window, match: re.Match[bytes]) -> None:
        self.among_passes = match[1] in (b"PASSES", b"XFAILURES")

    def _on_pytest_summary(self, window: Window, match: re.Match[bytes]) -> None:
        counts = {word: int(count) for count, word in _COUNT.findall(window.before(match.start()))}
        if counts:
            self.mostly_skipped = counts.get(b"skipped", 0) > counts.get(b"passed", 0)
            self._on_summary(window, match, failed=bool(counts.get(b"failed") or counts.get(b"error")))

    def _on_ctest_summary(self, window: Window, match: re.Match[bytes]) -> None:
        self.mostly_skipped = False
        self._on_summary(window, match, failed=int(match[1]) > 0)

    def _on_unittest_summary(self, window: Window, match: re.Match[bytes]) -> None:
        skipped = re.search(rb"skipped=(\d{1,9})", window.after(match.end()))
        self.mostly_skipped = bool(skipped and 2 * int(skipped[1]) > int(match[1]))
        self._on_summary(window, match, failed=match[2] == b"FAILED")

    def _on_summary(self, window: Window, match: re.Match[bytes], *, failed: bool) -> None:
        self.among_passes = False
        line, lines = window.line_number(match.start()), window.quote(*match.span())
        if not failed:
            self.success = Sign("passed", Verdict.PASSED, "the tests passed", "", line, lines)
            if self.mostly_skipped:  # as tests are when they find no device
                self.counted |= {rule: self.open.pop(rule) for rule in self.device_absent & set(self.open)}
            self._outlive(self.open)
            return
        if not self.failure:
            named = (text for text in _lines_above(window, match.start()) if text.startswith(("FAILED", "ERROR")))
            reason = "tests failed, with no sign of a hang, a mismatch or a fault of the machine"
            self.failure = _failure(reason, line, (*named, *lines))
        self._count_open()

    def _outlive(self, rules: Iterable[str]) -> None:
        for rule in list(rules):
            self.survived.setdefault(rule, self.open.pop(rule))

    def _count_open(self) -> None:
        self.counted |= self.open
        self.open = {}

    def conclude(self, failed: bool | None) -> LogVerdict:
        green = (self.job_ended and not self.step_failed) if failed is None else not failed
        self._count_open()
        signs = sorted(self.counted.values(), key=lambda sign: sign.line or 0)
        if green:
            absent = self.device_absent if self.mostly_skipped else set()
            signs = [sign for sign in signs if sign.verdict is Verdict.MISMATCH or sign.rule in absent]
        survived = [sign for sign in (self.counted | self.survived).values() if sign not in signs]
        signs = signs or [self._plain_ending(green, failed)]
        verdict = worst(sign.verdict for sign in signs)
        # ci-matrix's own word is the most exact; after it, the earliest message is the nearest to the cause.
        signs.sort(key=lambda sign: (sign.verdict is not verdict, not sign.rule.startswith(("guard-", "preflight-"))))
        return LogVerdict(tuple(signs), tuple(sorted(survived, key=lambda sign: sign.line or 0)))

    def _plain_ending(self, green: bool, failed: bool | None) -> Sign:
        if green:
            return self.success or Sign("passed", Verdict.PASSED, "the job ended without an error")
        if self.failure or failed:
            return self.failure or _failure("the job failed, and its log does not show why", None, ())
        if self.success and self.last_line - (self.success.line or 0) <= _SUMMARY_TO_END:
            return self.success
        reason = "the log holds no known message, and does not show how the job ended"
        return Sign("no-ending", Verdict.UNKNOWN, reason, "give the whole log, once the job has ended")


def _sign(message: Message, line: int, lines: tuple[str, ...]) -> Sign:
    return Sign(message.rule, message.verdict, message.reason, message.fix, line, lines)


def _failure(reason: str, line: int | None, lines: tuple[str, ...]) -> Sign:
    return Sign("failed", Verdict.FAILED, reason, "start with the first error in the log", line, lines)


def _lines_above(window: Window, place: int) -> list[str]:
    nearest = takewhile(lambda line: not unstamped(line).startswith(b"##[end"), window.lines_before(place))
    return [text for text in map(shown, islice(nearest, 4)) if text][::-1]
