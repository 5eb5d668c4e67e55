"""`ci-matrix finish`, a job's closing step: completes the run record, and names what to upload."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import announce, docker, facts, recheck, step_scripts, steps
from ci_matrix.agent.baseline import load_baseline
from ci_matrix.agent.job import JobState, current_job
from ci_matrix.agent.profiling.job import with_training
from ci_matrix.agent.step_scripts import StepName
from ci_matrix.agent.uploads import rename_for_upload
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.records.artifacts import PROFILE, artifact_name
from ci_matrix.records.record import FINAL, Record, Step, now

_STATUSES = {"success": Verdict.PASSED, "failure": Verdict.FAILED, "cancelled": Verdict.CANCELLED}
_CAUSES = (Verdict.HUNG, Verdict.MISMATCH, Verdict.RUNNER_FAULT)


def main(argv: list[str]) -> int:
    """Always 0: the job's result is the tests', whatever becomes of its record."""
    job = current_job()
    if not job:
        return 0
    try:
        status = os.environ.get("CI_MATRIX_JOB_STATUS", "").lower() or None
        _interrupt_guards(job, status)
        announce.show_unguarded(step_scripts.newly_unguarded(job))
        record = with_training(_final_record(job, status), job)
        job.forget_masks()
        job.save_record(record)
        if job.can_upload:
            _offer_artifacts(job, record)
        print(f"ci-matrix finish: the run record says {record.verdict}")
    except Exception as error:
        announce.warn(f"The run record could not be finished: {error}")
    return 0


def _offer_artifacts(job: JobState, record: Record) -> None:
    """Sets the outputs that tell the next steps what to upload."""
    rename_for_upload(job.artifact_folder)
    announce.set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
    if any(path.is_file() for path in job.profile_folder.rglob("*")):
        rename_for_upload(job.profile_folder)
        name = artifact_name(record, job.nonce, PROFILE)
        announce.set_outputs({"profile-artifact": name, "profile-path": job.profile_folder})


def final_verdict(status: str | None, stopped_by: Finding | None, guarded: Sequence[Step]) -> Verdict:
    """What preflight or the guard found says more than GitHub's status, even under continue-on-error."""
    if stopped_by:
        return stopped_by.verdict
    stops = [step.verdict for step in guarded if step.verdict in _CAUSES]
    if stops:
        return worst(stops)
    if status in _STATUSES:
        return _STATUSES[status]
    # With no status, an unguarded step may have failed unseen.
    return Verdict.FAILED if any(step.verdict is Verdict.FAILED for step in guarded) else Verdict.UNKNOWN


def _with_its_wheel(step: Step) -> Step:
    """Makes a wheel that cannot run the verdict of a step that went wrong on it, now that the job has failed too."""
    is_blamed = any(finding.verdict is Verdict.MISMATCH for finding in step.findings)
    has_gone_wrong = step.verdict in (Verdict.FAILED, Verdict.HUNG)
    return replace(step, verdict=Verdict.MISMATCH) if is_blamed and has_gone_wrong else step


def _interrupt_guards(job: JobState, status: str | None) -> None:
    """A cancel or a step's timeout does not reach into a job container, so its guard hears of it from here."""
    before = job.steps()
    if steps.interrupt_abandoned(job, status):
        print("ci-matrix finish: a step still runs in the background; it is left alone, and is not in the run record")
    for step in job.steps():
        if step not in before:  # the runner no longer listens to that step
            print(log_line(f"ci-matrix finish: {StepName(step.name, step.number)} was still running, and was stopped"))
            steps.show_evidence(job, step, with_report=True)


def _final_record(job: JobState, status: str | None) -> Record:
    first, guarded = job.record(), job.steps()
    causes = []
    if status == "failure" and not job.stopped_by:
        guarded = [_with_its_wheel(step) for step in guarded]
        has_failed_unguarded = all(step.verdict is Verdict.PASSED for step in guarded)
        if has_failed_unguarded and (baseline := load_baseline(job)):
            causes = recheck.wheels_to_blame(job, baseline)
    record = replace(
        first,
        stage=FINAL,
        verdict=final_verdict(status, job.stopped_by or next(iter(causes), None), guarded),
        findings=[*first.findings, *causes],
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
