"""Chooses, among all that a log shows, the one cause: the first error, not what followed from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ci_matrix.core.findings import Verdict, worst
from ci_matrix.diagnosis.last_words import OPEN_TO_WORDS, explains, of_failed_tests, reworded
from ci_matrix.diagnosis.log_errors import EXCEPTION, JobPhase, LoggedError
from ci_matrix.diagnosis.log_tests import Tally
from ci_matrix.diagnosis.messages import DeviceState, Role
from ci_matrix.diagnosis.model import MARKED, Cause

NEAR = 40  # lines; a program that printed more than this after an error had got over it

_NAMED = (Role.PROOF, Role.ERROR, Role.WAIT)
_TESTS_NAMED = 3
_LAST_LINES = 5  # lines
_UNEXPLAINED = (EXCEPTION, "module-missing")  # their own words may say more
_COLLECTIVE_TIMEOUT = "collective-timeout"
_CRASH = "crash"  # what was printed just before one says more than the crash does


@dataclass(frozen=True)
class FailedJob:
    """What the log of a job that did not pass shows. The errors are in order, and none was got over."""

    errors: Sequence[LoggedError]
    endings: Sequence[Cause]  # the runner's, the guard's or preflight's word on how it ended
    failure: Cause | None  # the first sign that a step or a test run failed
    summary: Tally | None  # of that test run
    tests: Sequence[str]  # the ids of those that failed
    last_line: int
    last_words: Cause | None  # what the lines just before that failure, or before the log's end, say


def first_cause(job: FailedJob) -> Cause | None:
    """Gives None where the log does not show that anything went wrong."""
    named = _named_error(job)
    if named:  # the warning that came before the error may know the remedy
        exact = (e.diagnosis.fix for e in job.errors if e.has_exact_fix and e.diagnosis.rule == named.diagnosis.rule)
        named = replace(named, diagnosis=replace(named.diagnosis, fix=next(exact, named.diagnosis.fix)))
    if not job.endings:
        error = _told(named) if named else _unnamed_cause(job)
        # Of a test run, the last words are those of one test among many.
        words = None if job.summary or job.tests else job.last_words
        return words if error and words and explains(words, error) else error
    marked = [_told(named)] if named and named.diagnosis.verdict in MARKED else []
    found = sorted([*marked, *job.endings], key=lambda each: not each.rule.startswith(("guard-", "preflight-")))
    verdict = worst(each.verdict for each in found)
    cause = next(each for each in found if each.verdict is verdict)
    before = named or next((error for error in job.errors if _may_hang_a_job(error, cause)), None)
    if verdict is Verdict.HUNG and before and not marked and before.line < (cause.line or 0):
        # The job did hold its runner until it was ended, so the verdict stays; the error says why.
        first = _told(before)
        return replace(cause, reason=f"{cause.reason}; before that, {first.reason}", lines=(*first.lines, *cause.lines))
    return cause


def without_device(errors: Sequence[LoggedError], *, mostly_skipped: bool) -> Cause | None:
    """For a green log: the error that shows that the work ran, or was skipped, without the device."""
    shown = [e for e in errors if e.device is DeviceState.NEVER_STARTED or (e.device and mostly_skipped)]
    sure = [error for error in shown if error.role in _NAMED and error.diagnosis.verdict in MARKED]
    if sure:
        return min(sure, key=lambda error: error.role is not Role.PROOF).diagnosis
    # What is left is as it should be on a machine that has no device, and the log does not say which this is.
    if shown := shown if mostly_skipped else [error for error in errors if error.outlasts_tests]:
        reason = f"{'most tests were skipped' if mostly_skipped else 'the job passed'}, and no device was found"
        fix = "if this job is meant to use one, add the action's preflight, which asks the machine itself"
        return replace(shown[0].diagnosis, verdict=Verdict.UNKNOWN, rule="device-unused", reason=reason, fix=fix)
    return None


def _named_error(job: FailedJob) -> LoggedError | None:
    own = [error for error in job.errors if error.stage is JobPhase.WORK]
    named = [error for error in own if error.role in _NAMED]
    first = next((error for error in named if not _was_caught(error, named)), None)
    if first and first.role is Role.WAIT:
        first = next((error for error in own if _was_waited_for(error, first)), first)
    elif first and first.diagnosis.verdict is Verdict.FAILED:
        first = next((error for error in own if _timed_out_before(error, first)), first)
    is_ordinary = bool(job.summary or job.tests) or any(error.diagnosis.rule == EXCEPTION for error in own)
    if not first and not is_ordinary:
        first = next((e for e in job.errors if e.stage is JobPhase.SHOWING_LOGS and e.role in _NAMED), None)
    if first and first.role is Role.PROOF:
        return first
    is_open = _leaves_room(_told(first)) if first else not is_ordinary or any(e.diagnosis.unsettled for e in own)
    # A tool that is asked afterwards may tell of last week. What a program raised is of this job.
    proofs = (error for error in job.errors if error.role is Role.PROOF and error.stage is not JobPhase.POST)
    return next((proof for proof in proofs if is_open or proof.raised), first)


def _may_hang_a_job(error: LoggedError, hang: Cause) -> bool:
    """A rank that has ended leaves its peers waiting, and so may a device or a network that fails just before."""
    is_last = (hang.line or 0) - error.line <= NEAR and not error.is_warning
    return (error.raised and error.rank is not None) or (is_last and _leaves_room(error.diagnosis))


def _was_caught(error: LoggedError, named: Sequence[LoggedError]) -> bool:
    """A program that logs a failed download and hangs much later did not hang because of the download."""
    later = (other for other in named if other.line - error.line > NEAR and not other.is_often_caught)
    return error.is_often_caught and error.rank is None and error.diagnosis.verdict is Verdict.FAILED and any(later)


def _leaves_room(error: Cause) -> bool:
    """Whether the machine, or its versions, could be behind it."""
    return error.verdict is not Verdict.FAILED or error.unsettled


def _was_waited_for(error: LoggedError, wait: LoggedError) -> bool:
    """PyTorch marks only an uncaught exception with its rank. One without a rank may have been caught and logged."""
    if error.role is not Role.VAGUE or error.line >= wait.line:
        return False
    if error.rank is not None and error.raised:
        return error.rank != wait.rank and "time" not in error.diagnosis.reason.partition(":")[2].lower()
    return wait.line - error.line <= NEAR and error.diagnosis.rule in (EXCEPTION, _CRASH)


def _timed_out_before(error: LoggedError, later: LoggedError) -> bool:
    """A rank that gives up waiting, in words that no list holds, often fails again as it shuts down."""
    was_uncaught = error.rank is not None or later.line - error.line <= NEAR
    is_earlier_exception = error.diagnosis.rule == EXCEPTION and error.line < later.line
    return is_earlier_exception and was_uncaught and reworded(error.diagnosis).verdict is Verdict.HUNG


def _unnamed_cause(job: FailedJob) -> Cause | None:
    end = (job.failure and job.failure.line) or job.last_line
    own = [error for error in job.errors if error.stage is JobPhase.WORK]
    vague = [e for e in own if e.role is Role.VAGUE and ((e.raised and job.failure) or end - e.line <= NEAR)]
    known = [error for error in vague if error.diagnosis.rule != EXCEPTION]
    doubted = [error for error in own if error.role is Role.NOTICE and error.diagnosis.verdict is Verdict.MISMATCH]
    if doubted and known and known[0].diagnosis.unsettled:  # the warning came true
        return _told(doubted[0])
    if job.failure and (job.summary or job.tests):
        none_passed = job.summary is not None and job.summary.passed <= 0
        notices = [e for e in own if e.role is Role.NOTICE and e.diagnosis.verdict in MARKED and none_passed]
        return next(map(_told, known + notices), of_failed_tests(_tests_failed(job), job.failure.lines))
    notices = [
        error
        for error in own
        if error.role is Role.NOTICE and (end - error.line <= NEAR or error.diagnosis.verdict is Verdict.MISMATCH)
    ]
    symptoms = [error for error in own if error.role is Role.SYMPTOM]
    worded = job.last_words if job.last_words and job.last_words.rule != "failed" else None
    if not job.failure:  # the log may be of a job that is still going on
        last = [error for error in notices if not error.is_warning and end - error.line <= _LAST_LINES]
        return next(map(_told, known + last), worded)
    errors = [error for error in vague if error.diagnosis.rule != _CRASH]
    # An image warns that it has no device in steps that need none too, so the warning alone blames no machine.
    notices = [error for error in notices if not (error.is_warning and error.device is DeviceState.ABSENT)]
    if worded:  # it says more than a crash or a lost peer does
        return next(map(_told, errors + notices), worded)
    return next(map(_told, errors + notices + vague + symptoms), job.last_words or job.failure)


def _tests_failed(job: FailedJob) -> Cause:
    count = max(job.summary.failed if job.summary else 0, len(job.tests))
    names = ", ".join(job.tests[:_TESTS_NAMED]) + (f" and {count - _TESTS_NAMED} more" if count > _TESTS_NAMED else "")
    reason = f"{count} test{'s' * (count != 1)} failed" + (f": {names}" if job.tests else "")
    return Cause(
        Verdict.FAILED,
        "tests-failed",
        reason,
        f"run {job.tests[0]} alone" if job.tests else "start with the first failure in the log",
        job.failure.lines if job.failure else (),
        job.failure.line if job.failure else None,
        cause=f"tests-failed:{min(job.tests, default='')}",
    )


def _told(error: LoggedError) -> Cause:
    """A rank that waited is not the one to look at, so it is not named."""
    told = reworded(error.diagnosis) if error.diagnosis.rule in _UNEXPLAINED else error.diagnosis
    if told.rule in OPEN_TO_WORDS and (worded := reworded(told)).verdict in MARKED:
        told = worded
    has_waited = error.role in (Role.WAIT, Role.SYMPTOM) or told.rule == _COLLECTIVE_TIMEOUT
    return told if error.rank is None or has_waited else replace(told, reason=f"on rank {error.rank}, {told.reason}")
