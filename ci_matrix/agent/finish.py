"""`ci-matrix finish`, a job's closing step: completes the run record, and names what to upload."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import announce, docker, facts, step_scripts, steps
from ci_matrix.agent.job import JobState, current_job
from ci_matrix.agent.profiling.job import with_training
from ci_matrix.agent.step_scripts import StepName
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.records.artifacts import PROFILE, artifact_name
from ci_matrix.records.record import FINAL, Record, Step, now

_STATUSES = {"success": Verdict.PASSED, "failure": Verdict.FAILED, "cancelled": Verdict.CANCELLED}


def main(argv: list[str]) -> int:
    """Always 0: the job's result is the tests', whatever becomes of its record."""
    job = current_job()
    if not job:
        return 0
    try:
        _interrupt_guards(job)
        announce.show_unguarded(step_scripts.newly_unguarded(job))
        record = with_training(_final_record(job), job)
        job.forget_masks()
        job.save_record(record)
        announce.set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
        if any(path.is_file() for path in job.profile_folder.rglob("*")):
            name = artifact_name(record, job.nonce, PROFILE)
            announce.set_outputs({"profile-artifact": name, "profile-path": job.profile_folder})
        print(f"ci-matrix finish: the run record says {record.verdict}")
    except Exception as error:
        announce.warn(f"The run record could not be finished: {error}")
    return 0


def final_verdict(status: str | None, stopped_by: Finding | None, guarded: Sequence[Step]) -> Verdict:
    """What preflight or the guard found says more than GitHub's status, even under continue-on-error."""
    if stopped_by:
        return stopped_by.verdict
    stops = [step.verdict for step in guarded if step.verdict in (Verdict.HUNG, Verdict.RUNNER_FAULT)]
    if stops:
        return worst(stops)
    if status in _STATUSES:
        return _STATUSES[status]
    # With no status, an unguarded step may have failed unseen.
    return Verdict.FAILED if any(step.verdict is Verdict.FAILED for step in guarded) else Verdict.UNKNOWN


def _interrupt_guards(job: JobState) -> None:
    """A cancel or a step's timeout does not reach into a job container, so its guard hears of it from here."""
    before = job.steps()
    steps.interrupt_running(job)
    for step in job.steps():
        if step not in before:  # the runner no longer listens to that step
            print(log_line(f"ci-matrix finish: {StepName(step.name, step.number)} was still running, and was stopped"))
            steps.show_evidence(job, step, with_report=True)


def _final_record(job: JobState) -> Record:
    first, guarded = job.record(), job.steps()
    status = os.environ.get("CI_MATRIX_JOB_STATUS", "").lower() or None
    record = replace(
        first,
        stage=FINAL,
        verdict=final_verdict(status, job.stopped_by, guarded),
        recorded_at=now(),
        job=replace(first.job, status=status),
        steps=guarded,
        unguarded=step_scripts.unguarded(job),
    )
    if first.image and not first.image_digest:  # steps that start it themselves have pulled it by now
        record = replace(record, image_digest=docker.image_digest(first.image))
    if job.image_on_host:  # this host's Python is not the one that was tested
        return record
    python, packages = facts.python_facts(Path(os.environ.get("GITHUB_WORKSPACE", ".")))
    return replace(record, python=python, packages=packages) if python else record
