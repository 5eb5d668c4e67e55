"""The action's step, after setup.sh: runs preflight, and leaves the job's state and its first record."""

from __future__ import annotations

import os
import platform
import traceback
from dataclasses import replace
from datetime import datetime

from ci_matrix import __version__
from ci_matrix.agent import announce, docker, facts
from ci_matrix.agent.artifacts import artifact_name
from ci_matrix.agent.inputs import ENFORCE, OFF, Inputs, read_inputs
from ci_matrix.agent.job import HOME_VARIABLE, Job
from ci_matrix.agent.preflight import Outcome, check
from ci_matrix.agent.record import PREFLIGHT, DeviceFacts, Record, now
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.core.findings import Finding, Level, Verdict

STOP_JOB = 78  # setup.sh takes any other failure for our own bug, which must not stop a job


def main(argv: list[str]) -> int:
    started = now()
    container_id = os.environ.get("CI_MATRIX_CONTAINER_ID")
    image, digest = docker.container_image(container_id) if container_id else (None, None)
    try:
        inputs = read_inputs(os.environ, facts.runner_name(os.environ), image)
    except BadInputError as error:
        for problem in error.problems:
            print(workflow_command("error", str(problem), title="ci-matrix: bad input"))
        announce.set_outputs({"verdict": Verdict.UNKNOWN})
        return STOP_JOB

    outcome = _outcome(inputs)
    announce.show_findings(outcome.findings)
    announce.set_outputs({"verdict": outcome.verdict})
    record = _first_record(inputs, outcome, started, digest if inputs.request.in_image else None)
    job = _job(inputs, outcome, record, started)
    announce.add_summary(announce.preflight_summary(record, stopped=bool(job.stopped_by)))
    try:
        job.save()
        job.save_record(record)
    except BadInputError as error:
        announce.warn(f"There will be no run record: {error}")
    else:
        announce.set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
    return STOP_JOB if job.stopped_by else 0


def _outcome(inputs: Inputs) -> Outcome:
    software = inputs.request.needs.software
    if inputs.mode == OFF:
        message = "preflight is off, so the machine was not checked"
        return Outcome([Finding("preflight-off", Level.NOTE, Verdict.UNKNOWN, message)], software=software)
    try:
        outcome = check(inputs.request)
    except Exception as error:  # our own bug is no reason to stop a job, or to leave it unguarded
        print(*map(log_line, traceback.format_exc().splitlines()), sep="\n")
        message = f"preflight itself failed ({type(error).__name__}), so the machine was not checked"
        fix = "report this to ci-matrix, with the step's log"
        return Outcome([Finding("internal-error", Level.WARNING, Verdict.UNKNOWN, message, fix)], None, software)
    if inputs.mode == ENFORCE:
        return outcome
    lowered = [replace(f, level=Level.WARNING) if f.level is Level.ERROR else f for f in outcome.findings]
    return replace(outcome, findings=lowered)


def _first_record(inputs: Inputs, outcome: Outcome, started: datetime, digest: str | None) -> Record:
    request, reading = inputs.request, outcome.reading
    python, packages = (None, {}) if request.image_on_host else facts.python_facts()
    return Record(
        stage=PREFLIGHT,
        verdict=outcome.verdict,
        preflight=outcome.verdict,
        started_at=started,
        recorded_at=now(),
        job=facts.job_facts(os.environ, inputs.target, inputs.job_minutes),
        runner=request.runner,
        kernel=platform.release(),
        host=outcome.host,
        devices=[
            DeviceFacts(device.index, device.model, device.firmware, device.memory_used, device.memory_total)
            for device in (reading.devices if reading else ())
        ],
        image=request.image,
        image_digest=docker.pinned_digest(request.image or "") or digest,
        software=str(outcome.software) if outcome.software else None,
        python=python,
        packages=packages,
        findings=outcome.findings,
        agent_version=__version__,
    )


def _job(inputs: Inputs, outcome: Outcome, record: Record, started: datetime) -> Job:
    return Job(
        home=os.environ[HOME_VARIABLE],
        limits=inputs.limits,
        deadline=facts.job_deadline(os.environ, inputs.job_minutes, started.timestamp()),
        stopped_by=outcome.stopped_by,
        kind=record.host.kind if record.host else None,
        profile=inputs.profile,
        settings=inputs.settings,
        image_on_host=inputs.request.image_on_host,
        nonce=os.urandom(4).hex(),
    )
