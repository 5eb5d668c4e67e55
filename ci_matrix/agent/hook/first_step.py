"""The hook's check of a job's software, at its first step, where the job's container can be seen from inside."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Sequence

from ci_matrix.agent import announce, docker, facts, recheck
from ci_matrix.agent.inputs import read_inputs
from ci_matrix.agent.job import HOME_VARIABLE, STOP_JOB, current_job
from ci_matrix.agent.preflight import PreflightResult
from ci_matrix.agent.start import run_preflight
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.registry import VENDORS


def main(argv: list[str]) -> int:
    """Prints nothing for a job that fits, whose output must be what it is without the hook."""
    job = current_job()
    if not job or job.stopped_by or os.environ.get(HOME_VARIABLE):  # the action has checked, as the job wants it
        return 0
    in_container = os.environ.get("RUNNER_TEMP") == "/__w/_temp"
    container_id = docker.own_container() if in_container else None
    image = docker.container_image(container_id)[0] if container_id else None
    inputs = read_inputs({"CI_MATRIX_IN_CONTAINER": "1" if in_container else ""}, facts.runner_name(os.environ), image)
    outcome = run_preflight(inputs.request, job.preflight)
    is_hidden = bool(job.kind and VENDORS[job.kind].rules.hiding_variable(os.environ))
    faults = [job.stops_unless_hidden] if job.stops_unless_hidden and not is_hidden else []
    outcome_here = replace(outcome, findings=[*faults, *([] if is_hidden else of_the_software(outcome))])
    announce.show_findings(outcome_here.findings)
    # A job that was given no devices must not be told, after a failed step, that they are missing.
    kind = outcome.host.kind if outcome.host and outcome.verdict is not Verdict.RUNNER_FAULT else None
    replace(job, stopped_by=outcome_here.stopped_by, kind=kind).save()
    recheck.remember(job, inputs.request, outcome)
    return STOP_JOB if outcome_here.stopped_by else 0


def of_the_software(outcome: PreflightResult) -> list[Finding]:
    """Leaves out what was judged on the host. A job that hides the devices, or cannot reach them, may need none."""
    problems: Sequence[Finding] = outcome.reading.problems if outcome.reading else ()
    of_the_machine = {"memory-held", "devices", *(problem.rule for problem in problems)}
    return [
        f for f in outcome.findings if f.verdict in (Verdict.WARN, Verdict.MISMATCH) and f.rule not in of_the_machine
    ]
