"""Judges a job's log: chooses, among all that it shows, the first error and not what followed from it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from ci_matrix.core.findings import Verdict, rank
from ci_matrix.diagnosis.logs.error_lines import EXCEPTION, LoggedError, Phase
from ci_matrix.diagnosis.logs.messages import DeviceState, Message, Role, message_by_wording, message_of_rule
from ci_matrix.diagnosis.logs.reader import NEAR, LogFacts, read_log
from ci_matrix.diagnosis.model import MARKED, UNEXPLAINED, Cause, failed_tests_cause, is_open_to_record, no_test_ran

_DECISIVE = (Role.PROOF, Role.ERROR, Role.WAIT)  # an error in such a role is a cause by itself
_CRASH = "crash"  # what was printed just before one says more than the crash does
# These rules say that something failed, and leave open what.
_OPEN_RULES = ("device-or-code", "device-not-found", "container-setup-failed", "communication-error")
_BUGS = {f"{name}Error" for name in ("Assertion", "Key", "Type", "Name", "Attribute", "Index", "FileNotFound")}
# An exception with such a message only passes on an earlier error.
_PASSES_ON = re.compile(
    r"(?i)\b(?:see|look at|check) .{0,30}(?:above|logs?\b)"
    r"|(?:failed to|unable to|could not) (?:initiali[sz]e|start|launch)|(?:initiali[sz]ation|start-?up|launch) failed"
)
_WAITED_TOO = re.compile(r"(?i)time[ds]?[ _-]?out|time[ _-]limit|\bin time\b|\btimer\b|\bwait.{0,40}\btime\b")
_MESSAGE_LINES = 3  # how far an exception's message goes below its first line
# Lines, from an exception to the end of a log that has no ending, in which a script may still tidy up.
_EXCEPTION_REACH = 100
_NOTICE_REACH = 5  # likewise, from a notice
# Exit codes: timeout(1)'s, and a shell's for a signal.
_TIMED_OUT, _TIMEOUT_RULE, _INTERRUPTED = 124, "test-timeout", (130, 143)
_DIED: dict[int | None, str] = {134: _CRASH, 135: _CRASH, 137: "killed", 139: _CRASH}

_NO_ENDING = Cause(
    Verdict.UNKNOWN,
    "no-ending",
    "the log holds no known message, and does not show how the job ended",
    "give the whole log once the job has ended, or say how it ended with --exit-code",
)


def judge_log(
    chunks: Iterable[bytes], failed: bool | None = None, failed_at: datetime | None = None, exit_code: int | None = None
) -> Cause:
    """Returns how a job ended and why, with the other errors in its log.

    `failed` is GitHub's word on the job. Where that is not known, the log's own ending is read, unless an
    `exit_code` tells it. `failed_at` is when the step ended that GitHub lists as failed.
    """
    log = read_log(chunks, failed if exit_code is None else exit_code != 0, failed_at)
    if exit_code == _TIMED_OUT:
        log.endings.setdefault(_TIMEOUT_RULE, _of_exit_code(_TIMEOUT_RULE, log))
    elif exit_code in _INTERRUPTED and not _decisive_error(log):
        log.endings.setdefault("cancelled", _of_exit_code("cancelled", log))
    seen = [error.cause for error in log.errors if error.is_worth_telling]
    seen += [*log.own_verdicts.values(), *log.endings.values()]
    if log.passed:
        cause = _cause_of_pass(log)
        seen += [_cause_of_tests(log, log.failure)] if log.failure and log.test_counts else []
        return replace(cause, counts=log.counts, survived=_others(cause, [*seen, *log.survived.values()]))
    cause = _cause_of_ending(log) if log.was_stopped else _cause_of_failure(log)
    if (rule := _DIED.get(exit_code)) and cause.rule == UNEXPLAINED:
        cause = _of_exit_code(rule, log)
    also = _others(cause, seen)
    told = {other.rule for other in also}
    survived = _others(cause, [each for each in log.survived.values() if each.rule not in told])
    tests = tuple(log.failed_tests)
    is_whole = bool(log.counts and 0 < log.counts.failed <= len(tests)) and not (log.left_tests_out or log.was_stopped)
    cause = replace(cause, tests=tests, counts=log.counts, names_every_failure=is_whole)
    return replace(cause, also=also, survived=survived, unsettled=is_open_to_record(cause))


def _of_exit_code(rule: str, log: LogFacts) -> Cause:
    """Returns the cause that an exit code names, with the lines that the job ended on."""
    line, lines = (log.failure.line, log.failure.lines) if log.failure else (None, ())
    return message_of_rule(rule).as_cause(line, lines)


def _others(cause: Cause, seen: Iterable[Cause]) -> tuple[Cause, ...]:
    """Returns what to tell beside the cause: the first of each other rule, and only one for each line."""
    kept = [cause]
    for each in sorted(seen, key=lambda each: each.line or 0):
        if all(each.rule != other.rule and each.line != other.line for other in kept):
            kept.append(each)
    return tuple(kept[1:])


# A job that passed


def _cause_of_pass(log: LogFacts) -> Cause:
    """Returns `passed`, unless the log shows that the work ran, or was skipped, without the device."""
    for said in log.own_verdicts.values():
        if said.verdict is Verdict.MISMATCH:
            return said
    signs = [e for e in log.errors if e.device is DeviceState.NEVER_STARTED or (e.device and log.mostly_skipped)]
    sure = [error for error in signs if error.role in _DECISIVE and error.cause.verdict in MARKED]
    if sure:
        return next((error for error in sure if error.role is Role.PROOF), sure[0]).cause
    # What is left is as it should be on a machine that has no device, and the log does not say which this is.
    unsure = signs if log.mostly_skipped else [error for error in log.errors if error.outlasts_tests]
    if unsure:
        reason = f"{'most tests were skipped' if log.mostly_skipped else 'the job passed'}, and no device was found"
        fix = "if this job is meant to use one, add the action's preflight, which asks the machine itself"
        return replace(unsure[0].cause, verdict=Verdict.UNKNOWN, rule="device-unused", reason=reason, fix=fix)
    if log.counts and log.counts.all_skipped and log.success:
        return replace(no_test_ran(log.counts), lines=log.success.lines, line=log.success.line)
    return log.success or Cause(Verdict.PASSED, "passed", "the job ended without an error")


# A job that GitHub, the guard or preflight ended


def _cause_of_ending(log: LogFacts) -> Cause:
    """Returns the worst of the endings and a fault in the log. Of equals, ci-matrix's own is the most exact."""
    error = _decisive_error(log)
    faults = [_cause_of(error)] if error and error.cause.verdict in MARKED else []
    cause = max([*log.own_verdicts.values(), *faults, *log.endings.values()], key=lambda each: rank(each.verdict))
    if cause.verdict is not Verdict.HUNG or faults:
        return cause
    error = error or next((each for each in log.errors if _may_hang_a_job(each, cause)), None)
    if not error or error.line >= (cause.line or 0):
        return cause
    # The job did hold its runner until it was ended, so the verdict stays; the error says why.
    first = _cause_of(error)
    return replace(cause, reason=f"{cause.reason}; before that, {first.reason}", lines=(*first.lines, *cause.lines))


def _may_hang_a_job(error: LoggedError, hang: Cause) -> bool:
    """Says whether it ended a rank, whose peers then wait, or is a device's or network's failure just before a hang."""
    ended_a_rank = error.raised and error.rank is not None
    is_last = (hang.line or 0) - error.line <= NEAR and not error.is_warning
    return ended_a_rank or (is_last and _may_be_the_machine(error.cause))


# A job that failed by itself, or whose log has no ending


def _cause_of_failure(log: LogFacts) -> Cause:
    """Returns the cause that the best error names, or else the failed tests, the last words or the failed step."""
    if error := _decisive_error(log) or _weaker_error(log):
        # Of a test run, the last words are those of one test among many.
        if log.last_words and not log.has_failed_tests and _explains(log.last_words, error):
            return log.last_words
        return _cause_of(error)
    if not log.failure:
        return _known_last_words(log) or _without_ending(log)
    if log.has_failed_tests:
        return _cause_of_tests(log, log.failure)
    return log.last_words or log.failure


def _without_ending(log: LogFacts) -> Cause:
    """Returns the cause for a log that stops short. An exception at its end is a failure, and an earlier one a hint."""
    of_tests = failed_tests_cause(list(log.failed_tests)) if log.failed_tests else None
    if of_tests and log.has_listed_failures:
        return of_tests
    errors = [error for error in log.errors if error.is_failure]
    if errors and errors[-1].exception and log.last_line - errors[-1].line <= _EXCEPTION_REACH:
        return _cause_of(errors[-1])
    likeliest = of_tests or (errors[-1].cause if errors else log.last_words)
    if not likeliest:
        return _NO_ENDING
    reason = f"the log does not show how the job ended; its likeliest error: {likeliest.reason}"
    return replace(_NO_ENDING, reason=reason, lines=likeliest.lines, line=likeliest.line)


def _decisive_error(log: LogFacts) -> LoggedError | None:
    """Returns the first error that is a cause by itself, or a later word of the driver that explains it."""
    work = log.errors_in(Phase.WORK)
    first = _first_decisive(work)
    is_ordinary = log.has_failed_tests or any(error.exception for error in work)
    if not first and not is_ordinary:
        first = next((error for error in log.errors_in(Phase.SHOWING_LOGS) if error.role in _DECISIVE), None)
    if first:
        is_open = _may_be_the_machine(_cause_of(first))
    else:
        is_open = not is_ordinary or any(error.cause.unsettled for error in work)
    if not first or first.role is not Role.PROOF:
        # A tool that is asked afterwards may tell of last week. What a program raised is of this job.
        proofs = (error for error in log.errors if error.role is Role.PROOF and error.phase is not Phase.POST)
        first = next((proof for proof in proofs if is_open or proof.raised), first)
    return _with_exact_fix(first, log.errors) if first else None


def _first_decisive(errors: Sequence[LoggedError]) -> LoggedError | None:
    """Returns the first decisive error that was not caught, or the vaguer one from which it followed."""
    decisive = [error for error in errors if error.role in _DECISIVE]
    first = next((error for error in decisive if not _was_caught(error, decisive)), None)
    if first and first.role is Role.WAIT:
        return next((error for error in errors if _was_waited_for(error, first)), first)
    if first and first.cause.verdict is Verdict.FAILED:
        return next((error for error in errors if _timed_out_before(error, first)), first)
    return first


def _was_caught(error: LoggedError, decisive: Sequence[LoggedError]) -> bool:
    """Says whether the program went on after it. One that hangs long after a failed download has another cause."""
    may_be_caught = error.is_often_caught and error.rank is None and error.cause.verdict is Verdict.FAILED
    return may_be_caught and any(other.line - error.line > NEAR and not other.is_often_caught for other in decisive)


def _was_waited_for(error: LoggedError, wait: LoggedError) -> bool:
    """Says whether an earlier error ended the rank for which another then waited in vain."""
    if error.role is not Role.VAGUE or error.line >= wait.line:
        return False
    # PyTorch marks only an uncaught exception with its rank. One without a rank may have been caught and logged.
    if error.rank is not None and error.raised:
        return error.rank != wait.rank and not _WAITED_TOO.search(error.text)
    return wait.line - error.line <= NEAR and error.cause.rule in (EXCEPTION, _CRASH)


def _timed_out_before(error: LoggedError, later: LoggedError) -> bool:
    """Says whether an earlier exception is a time-out. A rank that gives up waiting often fails again as it ends."""
    was_uncaught = error.rank is not None or later.line - error.line <= NEAR
    if not error.exception or error.line >= later.line or not was_uncaught:
        return False
    return _by_wording(error.cause).verdict is Verdict.HUNG


def _with_exact_fix(error: LoggedError, errors: Sequence[LoggedError]) -> LoggedError:
    """Gives an error the fix of another of its rule that knows the exact one, as the warning before it often does."""
    for other in errors:
        if other.has_exact_fix and other.cause.rule == error.cause.rule:
            return replace(error, cause=replace(error.cause, fix=other.cause.fix))
    return error


def _weaker_error(log: LogFacts) -> LoggedError | None:
    """Returns the best of the vague errors, notices and symptoms, unless the failed tests or last words say more."""
    end = (log.failure and log.failure.line) or log.last_line
    work = log.errors_in(Phase.WORK)
    vague = [e for e in work if e.role is Role.VAGUE and ((e.raised and log.failure) or end - e.line <= NEAR)]
    known = [error for error in vague if not error.exception]
    notices = [error for error in work if error.role is Role.NOTICE]
    mismatches = [notice for notice in notices if notice.cause.verdict is Verdict.MISMATCH]
    if mismatches and known and known[0].cause.unsettled:  # the warning came true
        return mismatches[0]
    if not log.failure:  # the job may still be going on
        ranked = known + [notice for notice in notices if not notice.is_warning and end - notice.line <= _NOTICE_REACH]
    elif log.has_failed_tests:
        none_passed = log.test_counts is not None and log.test_counts.passed <= 0
        ranked = known + [notice for notice in notices if none_passed and notice.cause.verdict in MARKED]
    else:
        ranked = [error for error in vague if error.cause.rule != _CRASH]
        ranked += [notice for notice in notices if _may_have_failed_the_step(notice, end)]
        if not _known_last_words(log):  # those say more than a crash or a lost peer does
            ranked += vague + [error for error in work if error.role is Role.SYMPTOM]
    return ranked[0] if ranked else None


def _may_have_failed_the_step(notice: LoggedError, end: int) -> bool:
    # An image warns that it has no device in steps that need none too, so the warning alone blames no machine.
    if notice.is_warning and notice.device is DeviceState.ABSENT:
        return False
    return end - notice.line <= NEAR or notice.cause.verdict is Verdict.MISMATCH


def _known_last_words(log: LogFacts) -> Cause | None:
    """Returns the last words if they are a known kind of sentence, and not just some tool's `error:` line."""
    return log.last_words if log.last_words and log.last_words.rule != UNEXPLAINED else None


def _explains(last_words: Cause, error: LoggedError) -> bool:
    """Says whether the last words name a fault that the error leaves open, goes on to tell of, or only passes on."""
    cause = _cause_of(error)
    below = (last_words.line or 0) - error.line
    if last_words.verdict not in MARKED or cause.verdict in MARKED:
        return False
    if last_words.verdict is Verdict.HUNG and below > 0:  # a time-out that comes after an error may follow from it
        return False
    if cause.rule != EXCEPTION:
        return cause.rule in _OPEN_RULES or (cause.rule == last_words.rule and below == 0)
    return error.exception not in _BUGS and (0 <= below <= _MESSAGE_LINES or bool(_PASSES_ON.search(error.text)))


def _may_be_the_machine(cause: Cause) -> bool:
    """Says whether the machine, or its versions, could be behind it."""
    return cause.verdict is not Verdict.FAILED or cause.unsettled


# Putting the cause into words


def _cause_of(error: LoggedError) -> Cause:
    """Returns the cause to report for an error: with its rank, and by its wording where that says more."""
    cause = error.cause
    is_unexplained = cause.rule in (EXCEPTION, "module-missing")
    if is_unexplained or (cause.rule in _OPEN_RULES and _by_wording(cause).verdict in MARKED):
        cause = _by_wording(cause)
    # A rank that waited is not the one to look at.
    has_waited = error.role in (Role.WAIT, Role.SYMPTOM) or cause.rule == "collective-timeout"
    if error.rank is None or has_waited:
        return cause
    return replace(cause, reason=f"on rank {error.rank}, {cause.reason}")


def _cause_of_tests(log: LogFacts, failure: Cause) -> Cause:
    """Returns the cause for failed tests. If the errors in pytest's summary are all of one kind, it is that kind."""
    of_tests = failed_tests_cause(list(log.failed_tests), log.test_counts)
    listed = [line.partition(" - ")[2] for line in failure.lines if line.startswith(("FAILED", "ERROR"))]
    messages = [message_by_wording(error) for error in listed]
    if messages and messages[0] and all(message == messages[0] for message in messages):
        cause = _renamed(failure, messages[0])
        return replace(cause, reason=f"{cause.reason}; {of_tests.reason}")
    return replace(of_tests, lines=failure.lines, line=failure.line)


def _by_wording(cause: Cause) -> Cause:
    """Returns the cause that its lines name, if they are a known kind of sentence, or else the cause as it is."""
    message = message_by_wording(" ".join(cause.lines))
    return _renamed(cause, message) if message else cause


def _renamed(cause: Cause, message: Message) -> Cause:
    # The lines around it are gone by now, so whatever they could have put in doubt is doubted.
    return message.as_cause(cause.line, cause.lines, self_inflicted=bool(message.unless))
