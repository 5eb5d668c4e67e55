"""Runs preflight, and leaves the job's state and its first record.

launcher.sh calls this from the action's step or, in an image without Python, from the first step that has one.
"""

from __future__ import annotations

import contextlib
import os
import platform
import traceback
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ci_matrix import __version__
from ci_matrix.agent import announce, docker, facts, file_commands, recheck
from ci_matrix.agent.inputs import ENFORCE, OFF, WARN, Inputs, read_inputs
from ci_matrix.agent.job import STOP_JOB, JobState, job_home, read_job, runner_temp
from ci_matrix.agent.preflight import PreflightResult, Request, check
from ci_matrix.agent.programs import add_bash_env, save_own_bash_env
from ci_matrix.agent.uploads import is_enterprise_server
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.records.artifacts import artifact_name
from ci_matrix.records.record import PREFLIGHT, DeviceFacts, Record, now

_NO_UPLOADS = (
    "upload-artifact refuses GitHub Enterprise Server, so no run record, evidence or profile is uploaded; "
    "a hang's stacks are in this log"
)


def main(argv: list[str]) -> int:
    """The argument says which step this is: `action`, a later `step`, or `finish`."""
    started, home, (caller,) = now(), job_home(), argv
    assert home
    os.environ.update(_saved_inputs(home))
    set_outputs = announce.set_outputs if caller == "action" else lambda outputs: None  # they would be another step's
    container_id = os.environ.get("CI_MATRIX_CONTAINER_ID")
    image, digest = docker.container_image(container_id) if container_id else (None, None)
    try:
        inputs = read_inputs(os.environ, facts.runner_name(os.environ), image)
    except BadInputError as error:
        for problem in error.problems:
            print(workflow_command("error", str(problem), title="ci-matrix: bad input"))
        set_outputs({"verdict": Verdict.UNKNOWN})
        return STOP_JOB

    if caller == "finish" and inputs.mode == ENFORCE:  # there is nothing left to stop
        inputs = replace(inputs, mode=WARN)
    outcome = run_preflight(inputs.request, inputs.mode)
    announce.show_findings(outcome.findings)
    set_outputs({"verdict": outcome.verdict})
    record = _first_record(inputs, outcome, started, digest if inputs.request.in_image else None)
    earlier = read_job(home)  # the job may have used the action before
    job = _job(home, earlier, inputs, outcome, record, started)
    announce.add_summary(announce.preflight_summary(record, stopped=bool(job.stopped_by)))
    if not job.stopped_by and caller != "finish":
        announce.add_summary(announce.guarding_summary(job.guards_all))
    if not job.can_upload and not earlier:
        print(f"ci-matrix: {_NO_UPLOADS}")
    try:
        job.save()
        job.save_record(record)
        recheck.remember(job, inputs.request, outcome)
        _reach_bash_steps(job)
    except BadInputError as error:
        announce.warn(f"There will be no run record: {error}")
    else:
        if not is_enterprise_server(os.environ):  # this upload is the action's own, whatever the job has pinned
            set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
    return STOP_JOB if job.stopped_by else 0


def _reach_bash_steps(job: JobState) -> None:
    """Sets BASH_ENV in a job container, where no link stands in for bash."""
    home = Path(job.home)
    if job.guards_all and (home / "in-container").exists():
        save_own_bash_env(home, os.environ.get("BASH_ENV"))
        bash_env = add_bash_env(home)
        with contextlib.suppress(OSError):  # the steps that it would have reached are then named as unguarded
            file_commands.set_variable("BASH_ENV", bash_env)


def _saved_inputs(home: Path) -> dict[str, str]:
    saved = {path.name: os.fsdecode(path.read_bytes()) for path in (home / "inputs").iterdir()}
    return {**saved, "CI_MATRIX_IN_CONTAINER": "1" if (home / "in-container").exists() else ""}


def run_preflight(request: Request, mode: str) -> PreflightResult:
    """Only `enforce` leaves a finding that stops the job."""
    software = request.needs.software
    if mode == OFF:
        message = "preflight is off, so the machine was not checked"
        return PreflightResult([Finding("preflight-off", Level.NOTE, Verdict.UNKNOWN, message)], software=software)
    try:
        outcome = check(request)
    except Exception as error:  # our own bug is no reason to stop a job, or to leave it unguarded
        print(*map(log_line, traceback.format_exc().splitlines()), sep="\n")
        message = f"preflight itself failed ({type(error).__name__}), so the machine was not checked"
        fix = "report this to ci-matrix, with the step's log"
        return PreflightResult(
            [Finding("internal-error", Level.WARNING, Verdict.UNKNOWN, message, fix)], software=software
        )
    if mode == ENFORCE:
        return outcome
    return replace(outcome, findings=[finding.as_warning() for finding in outcome.findings])


def _first_record(inputs: Inputs, outcome: PreflightResult, started: datetime, digest: str | None) -> Record:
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
        guarded=inputs.guards_all and inputs.limits.get("on-hang", "stop") == "stop",
        agent_version=__version__,
    )


def _job(
    home: Path, earlier: JobState | None, inputs: Inputs, outcome: PreflightResult, record: Record, started: datetime
) -> JobState:
    nonce = os.urandom(4).hex()
    # The runner cannot clear what an earlier job's container wrote as root, which this job must not upload.
    unused_name = f"ci-matrix-{nonce}" if (runner_temp() / "ci-matrix").exists() else "ci-matrix"
    return JobState(
        home=str(home),
        limits=inputs.limits,
        deadline=facts.job_deadline(os.environ, inputs.job_minutes, started.timestamp()),
        stopped_by=outcome.stopped_by,
        preflight=inputs.mode,
        kind=record.host.kind if record.host else None,
        profile=inputs.profile,
        settings=inputs.settings,
        traces=inputs.traces,
        image_on_host=inputs.request.image_on_host,
        upload_output=inputs.upload_output,
        step_names=inputs.step_names,
        temp_name=earlier.temp_name if earlier else unused_name,
        nonce=nonce,
        can_upload=inputs.uploads_with_v3 or not is_enterprise_server(os.environ),
    )
