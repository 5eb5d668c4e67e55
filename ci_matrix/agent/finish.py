"""`ci-matrix finish`, a job's closing step: completes the run record, and names what to upload."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import announce, docker, facts
from ci_matrix.agent.artifacts import PROFILE, artifact_name
from ci_matrix.agent.job import Job, current_job
from ci_matrix.agent.plain import from_plain
from ci_matrix.agent.profile import METRICS_FILE
from ci_matrix.agent.record import FINAL, Record, Scalar, Step, now
from ci_matrix.agent.run_settings import ADDITIONS_VARIABLE, read_settings
from ci_matrix.core.findings import Finding, Verdict, worst

_STATUSES = {"success": Verdict.PASSED, "failure": Verdict.FAILED, "cancelled": Verdict.CANCELLED}


def main(argv: list[str]) -> int:
    """Always 0: the job's result is the tests', whatever becomes of its record."""
    job = current_job()
    if not job:
        return 0
    try:
        record = _final_record(job)
        job.save_record(record)
        announce.set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
        if any(path.is_file() for path in job.profile_folder.rglob("*")):
            name = artifact_name(record, job.nonce, PROFILE)
            announce.set_outputs({"profile-artifact": name, "profile-path": job.profile_folder})
        print(f"ci-matrix finish: the run record says {record.verdict}")
    except Exception as error:
        announce.warn(f"The run record could not be finished: {error}")
    return 0


def final_verdict(status: str | None, stopped_by: Finding | None, steps: Sequence[Step]) -> Verdict:
    """What preflight or the guard found says more than GitHub's status, even under continue-on-error."""
    if stopped_by:
        return stopped_by.verdict
    stops = [step.verdict for step in steps if step.verdict in (Verdict.HUNG, Verdict.RUNNER_FAULT)]
    if stops:
        return worst(stops)
    if status in _STATUSES:
        return _STATUSES[status]
    # With no status, an unguarded step may have failed unseen.
    return Verdict.FAILED if any(step.verdict is Verdict.FAILED for step in steps) else Verdict.UNKNOWN


def _final_record(job: Job) -> Record:
    first, steps = job.record(), job.steps()
    status = os.environ.get("CI_MATRIX_JOB_STATUS", "").lower() or None
    record = replace(
        first,
        stage=FINAL,
        verdict=final_verdict(status, job.stopped_by, steps),
        recorded_at=now(),
        job=replace(first.job, status=status),
        steps=steps,
        metrics=_metrics(job),
        settings=_settings(job),
    )
    if first.image and not first.image_digest:  # steps that start it themselves have pulled it by now
        record = replace(record, image_digest=docker.image_digest(first.image))
    if job.image_on_host:  # this host's Python is not the one that was tested
        return record
    python, packages = facts.python_facts(Path(os.environ.get("GITHUB_WORKSPACE", ".")))
    return replace(record, python=python, packages=packages) if python else record


def _metrics(job: Job) -> dict[str, float]:
    try:
        return from_plain(Record, {"metrics": json.loads((job.profile_folder / METRICS_FILE).read_bytes())}).metrics
    except (OSError, ValueError):
        return {}


def _settings(job: Job) -> dict[str, Scalar]:
    """Read at the end, since a step may have written the configuration."""
    configuration = job.settings and str(Path(os.environ.get("GITHUB_WORKSPACE", "."), job.settings))
    settings, problems = read_settings(configuration, os.environ.get(ADDITIONS_VARIABLE))
    for problem in problems:
        announce.warn(f"Some run settings were not recorded: {problem}")
    return settings
