"""One job's diagnosis, from its record, its annotations, its log and its times."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.diagnosis import timing
from ci_matrix.diagnosis.evidence import Evidence
from ci_matrix.diagnosis.messages import ending_of
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.diagnosis.settling import settle
from ci_matrix.github.model import Annotation, Job
from ci_matrix.records.record import Record, Step

_OWN_TITLE = re.compile(r"ci-matrix: (hung|mismatch|runner-fault|drift|warn)(?: \(([\w-]{1,60})\))?")
_CUT_SHORT = ("cancelled", "timed_out")
_LONGEST_HALF_STEP = 3600  # seconds; a record is untrusted, and its times must not overflow
_HANG_RULES = ("stall-timeout", "busy-timeout", "exit-timeout")


def judge_job(evidence: Evidence, now: datetime) -> Cause:
    if evidence.log:
        evidence = replace(evidence, log=settle(evidence.log, evidence.record))
    overdue = timing.overdue(evidence, now)
    recorded = list(_from_record(evidence.record, evidence.job)) if evidence.record else []
    found = [*recorded, *_from_outside(evidence, now), *filter(None, [overdue])]
    if not found:
        return _by_conclusion(evidence, now)
    # What was measured on the machine outranks a guess from a message.
    measured = [each for each in recorded if each.verdict in (Verdict.MISMATCH, Verdict.RUNNER_FAULT)]
    verdict = worst(each.verdict for each in measured or found)
    cause = next(each for each in found if each.verdict is verdict)
    in_log = evidence.log.also if evidence.log else ()
    others = [f"also: {each.reason}" for each in (*found, *in_log) if each.reason != cause.reason]
    stalled = overdue is not None and not evidence.job.finished
    return replace(cause, lines=(*cause.lines, *dict.fromkeys(others)), stalled=stalled)


def _from_record(record: Record, job: Job) -> Iterator[Cause]:
    if record.preflight in MARKED:
        yield _recorded(record.preflight, "preflight", record.findings)
    for step in record.steps:
        if step.verdict in MARKED and step.verdict is not record.preflight:
            yield _recorded(step.verdict, "the guard", step.findings, (f"step: {_step_name(step, job)}", *step.lines))
    told = {record.preflight, *(step.verdict for step in record.steps)}
    if record.verdict in MARKED - told:
        yield _recorded(record.verdict, "the run record", record.findings)


def _step_name(step: Step, job: Job) -> str:
    """Names a recorded step as the job's page on GitHub does. The runner does not tell a step its own name."""
    half = timedelta(seconds=min(max(step.seconds or 0, 0) / 2, _LONGEST_HALF_STEP))
    listed = job.step_at(step.started_at + half) if step.started_at else None
    return f"{listed.name} (step {listed.number} of the job)" if listed else step.name


def _recorded(verdict: Verdict, who: str, findings: Sequence[Finding], lines: Sequence[str] = ()) -> Cause:
    found = [finding for finding in findings if finding.verdict is verdict]
    if not found:
        return Cause(verdict, "run-record", f"{who} says {verdict}", "read the job's log", tuple(lines), sure=True)
    first = Cause.of(found[0], sure=True)
    return replace(first, lines=(*first.lines, *(finding.message for finding in found[1:]), *lines))


def _from_outside(evidence: Evidence, now: datetime) -> Iterator[Cause]:
    job, record = evidence.job, evidence.record
    endings = [diagnosis for note in evidence.annotations if (diagnosis := _from_annotation(note, job))]
    if job.conclusion == "timed_out" or any(ending.verdict is Verdict.HUNG for ending in endings):
        # Under `on-hang: warn` the guard only told of the hang, and its words are more exact than GitHub's.
        warned = (ending for ending in endings if ending.verdict is Verdict.WARN and ending.rule in _HANG_RULES)
        yield from (replace(ending, verdict=Verdict.HUNG, sure=False) for ending in warned)
    yield from (ending for ending in endings if ending.verdict in MARKED)
    # A runner file can be out of date: a live check, or a pass, is believed before it.
    checked_live = record is not None and record.preflight is not Verdict.UNKNOWN
    if evidence.misfit and not checked_live and job.conclusion != "success":
        yield Cause.of(evidence.misfit)
    if evidence.log and evidence.log.verdict in MARKED:  # only its first cause: what followed blames nobody
        yield evidence.log
    if job.conclusion == "timed_out":
        yield Cause(Verdict.HUNG, "job-timeout", "GitHub ended the job at its time limit", timing.OVERDUE_FIX)
    if not any(ending.rule == "superseded" for ending in endings):
        yield from filter(None, [timing.stuck_in_queue(evidence, now)])


def _from_annotation(note: Annotation, job: Job) -> Cause | None:
    if own := _OWN_TITLE.fullmatch(note.title):
        reason, *details = note.message.split("\n")
        fix = next((line.removeprefix("fix: ") for line in details if line.startswith("fix: ")), "")
        lines = tuple(line for line in details if not line.startswith("fix: "))
        # Under `warn` the job goes on, so a finding is only its verdict if its end bears that out.
        is_borne_out = job.conclusion in (_CUT_SHORT if own[1] == Verdict.HUNG else (*_CUT_SHORT, "failure"))
        is_verdict = note.annotation_level == "failure" or own[1] == Verdict.DRIFT or is_borne_out
        said = Cause(Verdict(own[1]), own[2] or f"guard-{own[1]}", reason, fix, lines, sure=True)
        return said.keyed_by_versions() if is_verdict else None
    ending = ending_of(note.message) if note.annotation_level != "notice" else None
    if not ending:
        return None
    if ending.verdict is Verdict.STUCK_IN_QUEUE:
        return replace(timing.no_runner(job, ending.rule, "GitHub gave up waiting"), lines=(note.message,))
    return Cause(
        ending.verdict, ending.rule, ending.reason, ending.fix, (note.message,), sure=ending.rule == "runner-lost"
    )


def _by_conclusion(evidence: Evidence, now: datetime) -> Cause:
    """For a job in which nothing points to a hang, a mismatch or the machine."""
    job = evidence.job
    if not job.finished:
        return Cause(Verdict.RUNNING, "running", timing.progress(evidence, now))
    if job.conclusion in ("success", "neutral"):
        is_doubted = evidence.log and evidence.log.rule == "device-unused"
        return evidence.log if evidence.log and is_doubted else Cause(Verdict.PASSED, "passed", "the job passed")
    if job.conclusion == "skipped":
        return Cause(Verdict.CANCELLED, "skipped", "the job was skipped")
    if job.conclusion in ("cancelled", "stale"):
        told = filter(None, (_from_annotation(note, job) for note in evidence.annotations))
        endings = (ending for ending in told if ending.verdict is Verdict.CANCELLED)
        return next(endings, Cause(Verdict.CANCELLED, "cancelled", "it was cancelled"))
    if evidence.log and evidence.log.verdict is Verdict.FAILED:
        return evidence.log
    step = next((f"the step {step.name!r}" for step in job.steps if step.conclusion == "failure"), "the job")
    return Cause(Verdict.FAILED, "failed", f"{step} failed", "start with the first error in the log")
