"""One job's verdict, from whatever is known about it. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from statistics import median

from ci_matrix.agent.record import Record
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.github.model import Annotation, Job
from ci_matrix.watchdog.logs import LogVerdict
from ci_matrix.watchdog.messages import ending_of

MARKED = frozenset({Verdict.HUNG, Verdict.MISMATCH, Verdict.DRIFT, Verdict.RUNNER_FAULT, Verdict.STUCK_IN_QUEUE})

# Seconds. A cold cache can add half an hour of healthy compiling to any job, however short.
OVERRUN = 45 * 60
QUEUE_LIMIT = 2 * 3600
QUEUE_EXPIRY = 24 * 3600 - 300  # GitHub gives up after a day
ENOUGH_PASSES = 3

_OWN_TITLE = re.compile(r"ci-matrix: (hung|mismatch|runner-fault|drift) \(([\w-]{1,60})\)")
_QUEUE_FIX = "bring a runner with those labels back online, or correct the job's runs-on"
_OVERDUE_FIX = (
    "compare the host with the image (`ci-matrix check-firmware`), and run the step under "
    "`ci-matrix guard` to learn where it waits"
)


@dataclass(frozen=True)
class Evidence:
    """All but the job is optional, and is read only where it can change the verdict."""

    job: Job
    annotations: Sequence[Annotation] = ()
    record: Record | None = None
    log: LogVerdict | None = None
    misfit: Finding | None = None  # the workflow's image against the runner's file
    earlier: Sequence[float] = ()  # how many seconds the job took on nights when it passed
    served_at: datetime | None = None  # when a runner with its labels was last seen at work


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    rule: str
    reason: str
    fix: str = ""
    lines: tuple[str, ...] = ()  # what shows it
    stalled: bool = False  # still on its runner, and hung, even where the verdict names a cause


def judge_job(evidence: Evidence, now: datetime) -> Ruling:
    overdue = _overdue(evidence, now)
    recorded = list(_from_record(evidence.record)) if evidence.record else []
    signs = [*recorded, *_from_outside(evidence, now), *filter(None, [overdue])]
    if not signs:
        return _plain(evidence, now)
    # What was measured on the machine outranks a guess from a message.
    measured = [sign for sign in recorded if sign.verdict in (Verdict.MISMATCH, Verdict.RUNNER_FAULT)]
    verdict = worst(sign.verdict for sign in measured or signs)
    cause = next(sign for sign in signs if sign.verdict is verdict)
    others = [f"also: {sign.reason}" for sign in signs if sign.reason != cause.reason]
    stalled = overdue is not None and not evidence.job.finished
    return replace(cause, lines=(*cause.lines, *dict.fromkeys(others)), stalled=stalled)


def patience(earlier: Sequence[float]) -> float:
    """The seconds after which a job that passed in these times is hung: two hours, for one of 40 minutes."""
    factor = 3 if len(earlier) >= ENOUGH_PASSES else 4
    return max(factor * median(earlier), least_patience(earlier))


def least_patience(earlier: Sequence[float]) -> float:
    """What `patience` is at least, whatever other passes are found."""
    longest = max(earlier, default=0)
    return max(1.5 * longest, longest + OVERRUN)


def seconds_unserved(evidence: Evidence, now: datetime) -> float:
    """Waiting behind a busy runner is not being stuck."""
    job = evidence.job
    since = max(filter(None, [job.created_at or job.started_at, evidence.served_at]), default=now)
    return (now - since).total_seconds()


def seconds_queued(job: Job, now: datetime) -> float:
    """Of a job that no runner has taken."""
    return ((job.completed_at or now) - (job.created_at or job.started_at or now)).total_seconds()


def _from_record(record: Record) -> Iterator[Ruling]:
    if record.preflight in MARKED:
        yield _recorded(record.preflight, "preflight", record.findings)
    for step in record.steps:
        if step.verdict in MARKED and step.verdict is not record.preflight:
            yield _recorded(step.verdict, "the guard", step.findings, (f"step: {step.name}", *step.lines))
    told = {record.preflight, *(step.verdict for step in record.steps)}
    if record.verdict in MARKED - told:
        yield _recorded(record.verdict, "the run record", record.findings)


def _recorded(verdict: Verdict, who: str, findings: Sequence[Finding], lines: Sequence[str] = ()) -> Ruling:
    found = [finding for finding in findings if finding.verdict is verdict]
    if not found:
        return Ruling(verdict, "run-record", f"{who} says {verdict}", "read the job's log", tuple(lines))
    first = _from_finding(found[0])
    return replace(first, lines=(*first.lines, *(finding.message for finding in found[1:]), *lines))


def _from_finding(finding: Finding) -> Ruling:
    lines = (finding.evidence,) if finding.evidence else ()
    return Ruling(finding.verdict, finding.rule, finding.message, finding.fix, lines)


def _from_outside(evidence: Evidence, now: datetime) -> Iterator[Ruling]:
    job, record = evidence.job, evidence.record
    endings = [ruling for note in evidence.annotations if (ruling := _from_annotation(note, job))]
    yield from (ending for ending in endings if ending.verdict in MARKED)
    # A runner file can be out of date: a live check, or a pass, is believed before it.
    checked_live = record is not None and record.preflight is not Verdict.UNKNOWN
    if evidence.misfit and not checked_live and job.conclusion != "success":
        yield _from_finding(evidence.misfit)
    for sign in evidence.log.signs if evidence.log else ():
        if sign.verdict in MARKED:
            yield Ruling(sign.verdict, sign.rule, sign.reason, sign.fix, sign.lines)
    if job.conclusion == "timed_out":
        yield Ruling(Verdict.HUNG, "job-timeout", "GitHub ended the job at its time limit", _OVERDUE_FIX)
    if job.began or job.conclusion == "skipped" or any(end.rule == "superseded" for end in endings):
        return
    waited = format_duration(seconds_queued(job, now))
    if job.finished and seconds_queued(job, now) >= QUEUE_EXPIRY:
        yield _stuck(job, "queue-expired", f"it expired after {waited} in the queue")
    elif job.status == "queued" and seconds_unserved(evidence, now) >= QUEUE_LIMIT:
        yield _stuck(job, "queue-waiting", f"it has waited {waited} in the queue")


def _from_annotation(note: Annotation, job: Job) -> Ruling | None:
    if own := _OWN_TITLE.fullmatch(note.title):
        reason, *details = note.message.split("\n")
        fix = next((line.removeprefix("fix: ") for line in details if line.startswith("fix: ")), "")
        lines = tuple(line for line in details if not line.startswith("fix: "))
        is_verdict = note.annotation_level == "failure" or own[1] == Verdict.DRIFT
        return Ruling(Verdict(own[1]), own[2], reason, fix, lines) if is_verdict else None
    ending = ending_of(note.message) if note.annotation_level != "notice" else None
    if not ending:
        return None
    if ending.verdict is Verdict.STUCK_IN_QUEUE:
        return replace(_stuck(job, ending.rule, "GitHub gave up waiting"), lines=(note.message,))
    return Ruling(ending.verdict, ending.rule, ending.reason, ending.fix, (note.message,))


def _stuck(job: Job, rule: str, what: str) -> Ruling:
    wanted = f"with the labels {', '.join(job.labels)}" if job.labels else "of its group"
    return Ruling(Verdict.STUCK_IN_QUEUE, rule, f"no runner {wanted} took the job: {what}", _QUEUE_FIX)


def _overdue(evidence: Evidence, now: datetime) -> Ruling | None:
    """Also for a job that was cancelled by then, as someone who notices a hang will do."""
    job, earlier = evidence.job, evidence.earlier
    seconds = job.seconds(now)
    if job.conclusion not in (None, "cancelled") or not seconds or not earlier or seconds <= patience(earlier):
        return None
    what = "it was cancelled after" if job.finished else "it is still running after"
    reason = f"{what} {format_duration(seconds)}, and usually takes {format_duration(median(earlier))}"
    lines = [f"earlier passes took {', '.join(map(format_duration, sorted(earlier)))}"]
    lines += [
        f"in the step {step.name!r} since {step.started_at:%Y-%m-%d %H:%M %Z}"
        for step in job.steps
        if step.started_at and (step.status == "in_progress" or step.conclusion == "cancelled")
    ]
    return Ruling(Verdict.HUNG, "overdue", reason, _OVERDUE_FIX, tuple(lines))


def _plain(evidence: Evidence, now: datetime) -> Ruling:
    job = evidence.job
    if not job.finished:
        return Ruling(Verdict.RUNNING, "running", _progress(evidence, now))
    if job.conclusion in ("success", "neutral"):
        return Ruling(Verdict.PASSED, "passed", "the job passed")
    if job.conclusion == "skipped":
        return Ruling(Verdict.CANCELLED, "skipped", "the job was skipped")
    if job.conclusion in ("cancelled", "stale"):
        endings = filter(None, (_from_annotation(note, job) for note in evidence.annotations))
        return next(endings, Ruling(Verdict.CANCELLED, "cancelled", "it was cancelled"))
    if evidence.log and evidence.log.verdict is Verdict.FAILED:
        sign = evidence.log.cause
        return Ruling(Verdict.FAILED, sign.rule, sign.reason, sign.fix, sign.lines)
    step = next((f"the step {step.name!r}" for step in job.steps if step.conclusion == "failure"), "the job")
    return Ruling(Verdict.FAILED, "failed", f"{step} failed", "start with the first error in the log")


def _progress(evidence: Evidence, now: datetime) -> str:
    job, seconds = evidence.job, evidence.job.seconds(now)
    if seconds is None:
        held_by = {"waiting": "an approval", "pending": "its concurrency group"}.get(job.status, "a runner")
        return f"it has waited {format_duration(max(seconds_queued(job, now), 0))} for {held_by}"
    usual = f", and usually takes {format_duration(median(evidence.earlier))}" if evidence.earlier else ""
    return f"it has run for {format_duration(max(seconds, 0))}{usual}"
