"""Judges a job by the clock: whether it has run, or waited in the queue, for too long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import median

from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.evidence import Evidence
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github.model import Job, RegisteredRunner
from ci_matrix.workflows.runners import name_some

# Seconds. A cold cache can add half an hour of healthy compiling to any job, however short.
OVERRUN = 45 * 60
QUEUE_LIMIT = 2 * 3600
QUEUE_EXPIRY = 24 * 3600 - 300  # GitHub gives up after a day
ENOUGH_PASSES = 3

_QUEUE_FIX = "bring a runner with those labels back online, or correct the job's runs-on"
_IDLE_FIX = "check that the runners' group is open to this repository and workflow, or restart their service"
_UNSEEN_FIX = "set CI_MATRIX_RUNNER_TOKEN to a token that may list runners"
OVERDUE_FIX = (
    "compare the host with the image (`ci-matrix check-firmware`), and run the step under "
    "`ci-matrix guard` to learn where it waits"
)


def patience(earlier: Sequence[float]) -> float:
    """The seconds after which a job that passed in these times is overdue: two hours, for one of 40 minutes."""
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


def stuck_in_queue(evidence: Evidence, now: datetime) -> Cause | None:
    job = evidence.job
    if job.began or job.conclusion == "skipped":
        return None
    waited = format_duration(seconds_queued(job, now))
    if job.finished and seconds_queued(job, now) >= QUEUE_EXPIRY:
        return no_runner(job, "queue-expired", f"it expired after {waited} in the queue")
    if job.status == "queued" and seconds_unserved(evidence, now) >= QUEUE_LIMIT:
        return _waiting(job, waited, evidence.runners)
    return None


def _waiting(job: Job, waited: str, runners: Sequence[RegisteredRunner] | None) -> Cause:
    """Says what is seen of a queued job's runners. Where nothing is, that it is stuck is only suspected."""
    stuck = no_runner(job, "queue-waiting", f"it has waited {waited} in the queue")
    if runners is None:
        reason, fix = unseen_runners(job.labels, waited)
        return replace(stuck, reason=reason, fix=fix, suspected=True)
    if not runners:
        fix = "register such a runner, open its group to this repository and workflow, or correct the job's runs-on"
        return replace(stuck, reason=f"{stuck.reason}, and GitHub lists no such runner that is open to it", fix=fix)
    online = [runner for runner in runners if runner.serves(job.labels)]
    names = sorted(runner.name for runner in online or runners)
    seen = f"{name_some(names)} {'is' if len(names) == 1 else 'are'} {'online and idle' if online else 'offline'}"
    return replace(stuck, reason=f"{stuck.reason}, and {seen}", fix=_IDLE_FIX if online else _QUEUE_FIX)


def unseen_runners(labels: Sequence[str], waited: str) -> tuple[str, str]:
    """Gives the reason and the fix for a job that waits for runners that cannot be seen."""
    why = "the runners cannot be seen, and may be busy with another repository"
    look = "see whether such a runner is online"
    reason = f"it may be stuck after {waited} (suspected: {why}); it waits for one {_wanted(labels)}"
    return reason, f"{look}, or {_UNSEEN_FIX}"


def by_the_clock(times: str, *, has_ended: bool) -> str:
    """Gives the reason for a job against which nothing speaks but its `times`."""
    return f"it may {'have' if has_ended else 'be'} hung (suspected by the clock alone): {times}"


def _wanted(labels: Sequence[str]) -> str:
    return f"with the labels {', '.join(labels)}" if labels else "of its group"


def no_runner(job: Job, rule: str, what: str) -> Cause:
    reason = f"no runner {_wanted(job.labels)} took the job: {what}"
    labels = ",".join(sorted(label.lower() for label in job.labels))
    return Cause(Verdict.STUCK_IN_QUEUE, rule, reason, _QUEUE_FIX, cause=f"no-runner:{labels}")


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
    return Cause(Verdict.HUNG, "overdue", reason, OVERDUE_FIX, tuple(lines), suspected=True)


def progress(evidence: Evidence, now: datetime) -> str:
    job, seconds = evidence.job, evidence.job.seconds(now)
    if seconds is None:
        held_by = {"waiting": "an approval", "pending": "its concurrency group"}.get(job.status, "a runner")
        return f"it has waited {format_duration(max(seconds_queued(job, now), 0))} for {held_by}"
    usual = f", and usually takes {format_duration(median(evidence.earlier))}" if evidence.earlier else ""
    return f"it has run for {format_duration(max(seconds, 0))}{usual}"
