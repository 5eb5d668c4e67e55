"""Weighs one job's record, annotations, log and times, and names its cause. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import median

from ci_matrix.agent.record import FINAL, Record, Step
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import UNFIT, Finding, Verdict, worst
from ci_matrix.core.formats import read_annotation
from ci_matrix.core.limits import HANG_LIMITS
from ci_matrix.core.words import name_some
from ci_matrix.diagnosis.logs.messages import ending_of
from ci_matrix.diagnosis.model import MARKED, NO_DEVICE, OUT_OF_MEMORY, PASSED, UNEXPLAINED, Cause
from ci_matrix.github.model import Annotation, Job, RegisteredRunner

# Seconds. A cold cache can add half an hour of healthy compiling to any job, however short.
OVERRUN = 45 * 60
QUEUE_LIMIT = 2 * 3600
ENOUGH_PASSES = 3

_QUEUE_EXPIRY = 24 * 3600 - 300  # GitHub gives up after a day
_LONGEST_HALF_STEP = 3600  # seconds; a record is untrusted, and its times must not overflow
_CUT_SHORT = ("cancelled", "timed_out")
_CRASHES = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}  # by their numbers on Linux
_DEVICE_TAKEN = ("device-memory-held", "device-busy")
_CANCELLED = Cause(Verdict.CANCELLED, "cancelled", "it was cancelled")
_QUEUE_FIX = "bring a runner with those labels back online, or correct the job's runs-on"
_OVERDUE_FIX = (
    "compare the host with the image (`ci-matrix check-firmware`), and run the step under "
    "`ci-matrix guard` to learn where it waits"
)


@dataclass(frozen=True)
class Evidence:
    """All that is known about one job. Only the job is needed; the rest is read where it can change the verdict."""

    job: Job
    annotations: Sequence[Annotation] = ()
    record: Record | None = None
    log: Cause | None = None  # by the log alone
    misfit: Finding | None = None  # the workflow's image against the runner's file
    earlier: Sequence[float] = ()  # how many seconds the job took on nights when it passed
    served_at: datetime | None = None  # when a runner with its labels was last seen at work
    runners: Sequence[RegisteredRunner] | None = None  # those with its labels; None where they cannot be seen


def judge_job(evidence: Evidence, now: datetime) -> Cause:
    """Returns why a job on GitHub ended as it did, or how it is doing."""
    job, record = evidence.job, evidence.record
    if evidence.log and record:
        evidence = replace(evidence, log=_settled(evidence.log, record))
    recorded = list(_from_record(record, lambda step: _name_on_github(step, job))) if record else []
    outside = list(_from_outside(evidence, now))
    if is_late := overdue(evidence, now):
        outside.append(is_late)
    if not recorded and not outside:
        return _by_conclusion(evidence, now)
    cause = _gravest(recorded, outside, evidence.log.also if evidence.log else ())
    if cause.verdict is Verdict.DRIFT:
        return _beside(_by_conclusion(evidence, now), _gravest(recorded, outside))
    if evidence.log:  # tests may have failed before it hung
        cause = replace(cause, tests=evidence.log.tests)
    return replace(cause, stalled=bool(is_late) and not job.finished)


def judge_record(record: Record) -> Cause:
    """Returns why a job ended as it did, from its record alone."""
    recorded = list(_from_record(record, lambda step: step.name))
    if not recorded:
        return _by_verdict(record)
    cause = _gravest(recorded)
    return _beside(_by_verdict(record), cause) if cause.verdict is Verdict.DRIFT else cause


def _beside(ending: Cause, drift: Cause) -> Cause:
    """Returns the job's own failure or cancel with the drift as a note, or the drift where nothing else went wrong."""
    return replace(ending, drift=drift) if ending.verdict in (Verdict.FAILED, Verdict.CANCELLED) else drift


def _by_verdict(record: Record) -> Cause:
    """Judges a record in which nothing points to a hang, a mismatch or the machine."""
    if record.verdict is Verdict.PASSED:
        return PASSED
    if record.verdict is Verdict.CANCELLED:
        return _CANCELLED
    if record.verdict is Verdict.FAILED:
        step = next((step for step in record.steps if step.verdict is Verdict.FAILED), None)
        return _of_failed_step(step) if step else _failed(None)
    if record.stage == FINAL:
        return Cause(Verdict.UNKNOWN, "no-ending", "its record does not say how the job ended", "read its log")
    reason = "there is only the record from its preflight, which does not show how the job ended"
    return Cause(Verdict.UNKNOWN, "no-ending", reason, "give the run's URL to `ci-matrix explain`")


def _gravest(recorded: Sequence[Cause], outside: Sequence[Cause] = (), also: Sequence[Cause] = ()) -> Cause:
    """Returns the cause that counts, with the others as further lines. What was measured outranks a guess."""
    found = [*recorded, *outside]
    measured = [each for each in recorded if each.verdict in UNFIT]
    verdict = worst(each.verdict for each in measured or found)
    cause = next(each for each in found if each.verdict is verdict)
    _, *others = dict.fromkeys(each.reason for each in (cause, *found, *also))  # no sentence is said twice
    return replace(cause, lines=(*cause.lines, *(f"also: {reason}" for reason in others)))


def _by_conclusion(evidence: Evidence, now: datetime) -> Cause:
    """Judges a job in which nothing points to a hang, a mismatch or the machine."""
    job, log = evidence.job, evidence.log
    if not job.finished:
        return Cause(Verdict.RUNNING, "running", _progress(evidence, now))
    if job.conclusion in ("success", "neutral"):
        return log if log and log.verdict is Verdict.UNKNOWN else replace(PASSED, counts=log.counts if log else None)
    if job.conclusion == "skipped":
        return Cause(Verdict.CANCELLED, "skipped", "the job was skipped")
    if job.conclusion in ("cancelled", "stale"):
        return next((told for told in _from_annotations(evidence) if told.verdict is Verdict.CANCELLED), _CANCELLED)
    if log and log.verdict is Verdict.FAILED:
        return log
    return _failed(job.failed_step.name if job.failed_step else None)


def _of_failed_step(step: Step) -> Cause:
    """Returns the cause for a recorded step that failed. A shell gives 128 and the signal for a program that died."""
    code, failed = step.exit_code or 0, _failed(step.name, step.lines)
    signal = _CRASHES.get(-code if code < 0 else code - 128)
    if not signal:
        return failed
    return replace(
        failed, rule="crash", reason=f"the step {step.name!r} crashed, with {signal}", fix="read the end of its log"
    )


def _failed(step: str | None, lines: Sequence[str] = ()) -> Cause:
    reason = "the job failed" if step is None else f"the step {step!r} failed"
    return Cause(Verdict.FAILED, UNEXPLAINED, reason, "start with the first error in the log", tuple(lines))


# What the job recorded


def _from_record(record: Record, name_of: Callable[[Step], str]) -> Iterator[Cause]:
    if record.preflight in MARKED:
        yield _recorded(record.preflight, "preflight", record.findings)
    for step in record.steps:
        if step.verdict in MARKED and step.verdict is not record.preflight:
            yield _recorded(step.verdict, "the guard", step.findings, (f"step: {name_of(step)}", *step.lines))
    told = {record.preflight, *(step.verdict for step in record.steps)}
    if record.verdict in MARKED - told:
        yield _recorded(record.verdict, "the run record", record.findings)


def _recorded(verdict: Verdict, who: str, findings: Sequence[Finding], lines: Sequence[str] = ()) -> Cause:
    found = [finding for finding in findings if finding.verdict is verdict]
    if not found:
        return Cause(verdict, "run-record", f"{who} says {verdict}", "read the job's log", tuple(lines), sure=True)
    first = Cause.of(found[0], sure=True)
    return replace(first, lines=(*first.lines, *(finding.message for finding in found[1:]), *lines))


def _name_on_github(step: Step, job: Job) -> str:
    """Names a recorded step as the job's page on GitHub does. The runner does not tell a step its own name."""
    half = timedelta(seconds=min(max(step.seconds or 0, 0) / 2, _LONGEST_HALF_STEP))
    listed = job.step_at(step.started_at + half) if step.started_at else None
    return f"{listed.name} (step {listed.number} of the job)" if listed else step.name


def _settled(log: Cause, record: Record) -> Cause:
    """Uses what preflight saw to settle a log's error that either the code or the machine could have caused.

    A device that has gone since preflight needs nothing here: the record then says `runner-fault` itself.
    """
    held = next((finding for finding in record.findings if finding.rule == "memory-held"), None)
    if held and log.rule in (*_DEVICE_TAKEN, OUT_OF_MEMORY):
        reason = f"{log.reason}; before the job began, {held.message}"
        return replace(log, verdict=Verdict.RUNNER_FAULT, rule="device-memory-held", reason=reason, fix=held.fix)
    if record.preflight is not Verdict.OK:
        return log
    if log.rule in _DEVICE_TAKEN:
        reason = "the device was in use, but preflight had found it free when the job began"
        fix = "end the processes of the job's earlier tests before the next begins, and give each rank its own device"
        return replace(log, verdict=Verdict.FAILED, reason=reason, fix=fix)
    # After a guarded step fails, the devices are asked again, and whatever is amiss is among its findings.
    if log.rule == NO_DEVICE and any(step.verdict is Verdict.FAILED and not step.findings for step in record.steps):
        reason = "the program found no device, but the devices were in order before the job and after the step"
        fix = "check the variables that hide devices, and the options with which the job starts its containers"
        return replace(log, verdict=Verdict.FAILED, rule="device-not-found", reason=reason, fix=fix)
    if log.unsettled and log.verdict is Verdict.FAILED and log.rule != OUT_OF_MEMORY:
        reason = f"{log.reason}; preflight had found the devices in order, which points to the code"
        fix = "run the failing test alone; suspect the machine only if it passes on another runner"
        return replace(log, reason=reason, fix=fix)
    return log


# What GitHub and the log tell


def _from_outside(evidence: Evidence, now: datetime) -> Iterator[Cause]:
    job, record = evidence.job, evidence.record
    endings = list(_from_annotations(evidence))
    if job.conclusion == "timed_out" or any(ending.verdict is Verdict.HUNG for ending in endings):
        # Under `on-hang: warn` the guard only told of the hang, and its words are more exact than GitHub's.
        warned = (ending for ending in endings if ending.verdict is Verdict.WARN and ending.rule in HANG_LIMITS)
        yield from (replace(ending, verdict=Verdict.HUNG, sure=False) for ending in warned)
    yield from (ending for ending in endings if ending.verdict in MARKED)
    # A runner file can be out of date: a live check, or a pass, is believed before it.
    checked_live = record is not None and record.preflight is not Verdict.UNKNOWN
    if evidence.misfit and not checked_live and job.conclusion != "success":
        yield Cause.of(evidence.misfit)
    if evidence.log and evidence.log.verdict in MARKED:  # only its first cause: what followed blames nobody
        yield evidence.log
    if job.conclusion == "timed_out":
        yield Cause(Verdict.HUNG, "job-timeout", "GitHub ended the job at its time limit", _OVERDUE_FIX)
    is_superseded = any(ending.rule == "superseded" for ending in endings)
    if not is_superseded and (stuck := stuck_in_queue(evidence, now)):
        yield stuck


def _from_annotations(evidence: Evidence) -> Iterator[Cause]:
    """Yields what ci-matrix's own annotations and GitHub's say of the job's end."""
    job = evidence.job
    for note in evidence.annotations:
        if own := read_annotation(note.title, note.message):
            # Under `warn` the job goes on, so a finding is only its verdict if its end bears that out.
            is_borne_out = job.conclusion in (_CUT_SHORT if own.verdict is Verdict.HUNG else (*_CUT_SHORT, "failure"))
            if note.annotation_level == "failure" or own.verdict is Verdict.DRIFT or is_borne_out:
                yield Cause.of(own, sure=True)
        elif note.annotation_level != "notice" and (ending := ending_of(note.message)):
            if ending.verdict is Verdict.STUCK_IN_QUEUE:
                told = _no_runner(job, ending.rule, "GitHub gave up waiting")
            else:
                told = Cause(ending.verdict, ending.rule, ending.reason, ending.fix, sure=ending.rule == "runner-lost")
            yield replace(told, lines=(note.message,))


# What the clock tells


def overdue(evidence: Evidence, now: datetime) -> Cause | None:
    """Suspects a hang in a job that is far past its usual time, or was by the time that someone cancelled it."""
    job, earlier = evidence.job, evidence.earlier
    seconds = job.seconds(now)
    if job.conclusion not in (None, "cancelled") or not seconds or not earlier or seconds <= patience(earlier):
        return None
    what = "it was cancelled after" if job.finished else "it is still running after"
    times = f"{what} {format_duration(seconds)}, and usually takes {format_duration(median(earlier))}"
    reason = by_the_clock(times, has_ended=job.finished)
    lines = [f"earlier passes took {', '.join(map(format_duration, sorted(earlier)))}"]
    lines += [
        f"in the step {step.name!r} since {step.started_at:%Y-%m-%d %H:%M %Z}"
        for step in job.steps
        if step.started_at and (step.status == "in_progress" or step.conclusion == "cancelled")
    ]
    return Cause(Verdict.HUNG, "overdue", reason, _OVERDUE_FIX, tuple(lines), suspected=True)


def patience(earlier: Sequence[float]) -> float:
    """Returns the seconds after which a job that passed in these times is overdue: two hours, for one of 40 minutes."""
    factor = 3 if len(earlier) >= ENOUGH_PASSES else 4
    return max(factor * median(earlier), least_patience(earlier))


def least_patience(earlier: Sequence[float]) -> float:
    """Returns what `patience` is at least, whatever other passes are found."""
    longest = max(earlier, default=0)
    return max(1.5 * longest, longest + OVERRUN)


def by_the_clock(times: str, *, has_ended: bool) -> str:
    """Returns the reason for a job against which nothing speaks but its `times`."""
    return f"it may {'have' if has_ended else 'be'} hung (suspected by the clock alone): {times}"


def stuck_in_queue(evidence: Evidence, now: datetime) -> Cause | None:
    """Tells of a job that expired in the queue, or has waited too long. Behind a busy runner it is not stuck."""
    job = evidence.job
    if job.began or job.conclusion == "skipped":
        return None
    waited = format_duration(_seconds_queued(job, now))
    if job.finished and _seconds_queued(job, now) >= _QUEUE_EXPIRY:
        return _no_runner(job, "queue-expired", f"it expired after {waited} in the queue")
    last_sign_of_life = max(
        (time for time in (job.created_at or job.started_at, evidence.served_at) if time), default=now
    )
    if job.status == "queued" and (now - last_sign_of_life).total_seconds() >= QUEUE_LIMIT:
        return _waiting(job, waited, evidence.runners)
    return None


def _waiting(job: Job, waited: str, runners: Sequence[RegisteredRunner] | None) -> Cause:
    """Says what is seen of a queued job's runners. Where nothing is, that it is stuck is only suspected."""
    stuck = _no_runner(job, "queue-waiting", f"it has waited {waited} in the queue")
    if runners is None:
        reason, fix = unseen_runners(job.labels, waited)
        return replace(stuck, reason=reason, fix=fix, suspected=True)
    if not runners:
        fix = "register such a runner, open its group to this repository and workflow, or correct the job's runs-on"
        return replace(stuck, reason=f"{stuck.reason}, and GitHub lists no such runner that is open to it", fix=fix)
    online = [runner for runner in runners if runner.serves(job.labels)]
    names = sorted(runner.name for runner in online or runners)
    seen = f"{name_some(names)} {'is' if len(names) == 1 else 'are'} {'online and idle' if online else 'offline'}"
    idle_fix = "check that the runners' group is open to this repository and workflow, or restart their service"
    return replace(stuck, reason=f"{stuck.reason}, and {seen}", fix=idle_fix if online else _QUEUE_FIX)


def unseen_runners(labels: Sequence[str], waited: str) -> tuple[str, str]:
    """Returns the reason and the fix for a job that waits for runners that cannot be seen."""
    why = "the runners cannot be seen, and may be busy with another repository"
    reason = f"it may be stuck after {waited} (suspected: {why}); it waits for one {_wanted(labels)}"
    return reason, "see whether such a runner is online, or set CI_MATRIX_RUNNER_TOKEN to a token that may list runners"


def _no_runner(job: Job, rule: str, what: str) -> Cause:
    reason = f"no runner {_wanted(job.labels)} took the job: {what}"
    labels = ",".join(sorted(label.lower() for label in job.labels))
    return Cause(Verdict.STUCK_IN_QUEUE, rule, reason, _QUEUE_FIX, detail=f"no-runner:{labels}")


def _wanted(labels: Sequence[str]) -> str:
    return f"with the labels {', '.join(labels)}" if labels else "of its group"


def _seconds_queued(job: Job, now: datetime) -> float:
    return ((job.completed_at or now) - (job.created_at or job.started_at or now)).total_seconds()


def _progress(evidence: Evidence, now: datetime) -> str:
    job, seconds = evidence.job, evidence.job.seconds(now)
    if seconds is None:
        held_by = {"waiting": "an approval", "pending": "its concurrency group"}.get(job.status, "a runner")
        return f"it has waited {format_duration(max(_seconds_queued(job, now), 0))} for {held_by}"
    usual = f", and usually takes {format_duration(median(evidence.earlier))}" if evidence.earlier else ""
    return f"it has run for {format_duration(max(seconds, 0))}{usual}"
