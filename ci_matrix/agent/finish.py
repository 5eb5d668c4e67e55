"""Ends a job, as `ci-matrix finish`: stops abandoned steps, completes the run record, and names what to upload."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import docker, recheck, steps, workflow_commands
from ci_matrix.agent.job import JobState, current_job
from ci_matrix.agent.own_metrics import METRICS_VARIABLE, read_own_metrics
from ci_matrix.agent.profiling.metrics import Metrics
from ci_matrix.agent.profiling.profile import METRICS_FILE, NO_COMPILE_LOG, NO_TRACE, save_metrics
from ci_matrix.agent.profiling.settings import ADDITIONS_VARIABLE, read_settings
from ci_matrix.agent.pythons import python_facts
from ci_matrix.agent.record import FINAL, PROFILE, Record, Step, artifact_name, now
from ci_matrix.agent.redact import Redactor, masked_values
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.core.test_results import combined
from ci_matrix.vendors.wheels import normalise_name

_STATUSES = {"success": Verdict.PASSED, "failure": Verdict.FAILED, "cancelled": Verdict.CANCELLED}
_CAUSES = (Verdict.HUNG, Verdict.MISMATCH, Verdict.RUNNER_FAULT)
# upload-artifact refuses characters that NTFS lacks, and bytes that are not UTF-8, by which Node cannot name a file.
_REFUSED_IN_NAMES = re.compile('[":<>|*?\r\n\udc80-\udcff]')


def main(argv: list[str]) -> int:
    """Ends the job, and returns 0: the job's result is the tests', whatever becomes of its record."""
    job = current_job()
    if not job:
        return 0
    try:
        status = os.environ.get("CI_MATRIX_JOB_STATUS", "").lower() or None
        _interrupt_guards(job, status)
        steps.show_unguarded_steps(job)
        record = _with_tests(_with_own_metrics(_with_training(_final_record(job, status), job), job), job)
        job.forget_masks()
        job.save_record(record)
        if job.can_upload:
            _offer_artifacts(job, record)
        print(f"ci-matrix finish: the run record says {record.verdict}")
    except Exception as error:
        workflow_commands.warn(f"The run record could not be finished: {error}")
    return 0


def _interrupt_guards(job: JobState, status: str | None) -> None:
    """Stops the steps that a cancel or their own timeout did not reach in a job container, and prints their reports."""
    before = job.steps()
    if steps.interrupt_abandoned(job, status):
        print("ci-matrix finish: a step still runs in the background; it is left alone, and is not in the run record")
    for step in job.steps():
        if step not in before:  # the runner no longer listens to that step
            name = steps.StepName(step.name, step.number)
            print(log_line(f"ci-matrix finish: {name} was still running, and was stopped"))
            steps.show_evidence(job, step, with_report=True)


# --- The verdict ---


def _final_record(job: JobState, status: str | None) -> Record:
    """Completes preflight's record with the steps, the job's verdict, and the Python that the job ended with."""
    first, guarded = job.record(), job.steps()
    blamed = []
    if status == "failure" and not job.stopped_by:
        guarded = [_blame_its_wheel(step) for step in guarded]
        has_failed_unguarded = all(step.verdict is Verdict.PASSED for step in guarded)
        baseline = recheck.load_baseline(job)
        if has_failed_unguarded and baseline:
            blamed = recheck.wheels_to_blame(job, baseline)
    record = replace(
        first,
        stage=FINAL,
        verdict=_final_verdict(status, blamed[0] if blamed else job.stopped_by, guarded),
        findings=[*first.findings, *blamed],
        recorded_at=now(),
        job=replace(first.job, status=status),
        steps=guarded,
        unguarded=list(steps.unguarded_steps(job).values()),
    )
    if first.image and not first.image_digest:  # steps that start it themselves have pulled it by now
        record = replace(record, image_digest=docker.image_digest(first.image))
    if job.image_on_host:  # this host's Python is not the one that was tested
        return record
    python, packages = python_facts(_workspace())
    return replace(record, python=python, packages=packages) if python else record


def _blame_its_wheel(step: Step) -> Step:
    """Makes a wheel that cannot run the verdict of a step that went wrong on it, now that the job has failed too."""
    has_wrong_wheel = any(finding.verdict is Verdict.MISMATCH for finding in step.findings)
    has_gone_wrong = step.verdict in (Verdict.FAILED, Verdict.HUNG)
    return replace(step, verdict=Verdict.MISMATCH) if has_wrong_wheel and has_gone_wrong else step


def _final_verdict(status: str | None, cause: Finding | None, guarded: Sequence[Step]) -> Verdict:
    """Returns the job's verdict. What preflight or a guard found wins over GitHub's status, even a `success`."""
    if cause:
        return cause.verdict
    stops = [step.verdict for step in guarded if step.verdict in _CAUSES]
    if stops:
        return worst(stops)
    if status in _STATUSES:
        return _STATUSES[status]
    # With no status, an unguarded step may have failed unseen.
    return Verdict.FAILED if any(step.verdict is Verdict.FAILED for step in guarded) else Verdict.UNKNOWN


def _workspace() -> Path:
    return Path(os.environ.get("GITHUB_WORKSPACE", "."))


# --- The tests, and the job's own numbers ---


def _with_tests(record: Record, job: JobState) -> Record:
    """Adds the steps' tests. Of the names in a failure's frames, only those of installed packages are kept."""
    runs = job.tests()
    if not runs:
        return record
    tests = combined(runs, record.verdict is Verdict.PASSED)
    packages = {
        test: [name for name in dict.fromkeys(map(normalise_name, modules)) if name in record.packages]
        for test, modules in tests.packages.items()
    }
    return replace(record, tests=replace(tests, packages={test: names for test, names in packages.items() if names}))


def _with_own_metrics(record: Record, job: JobState) -> Record:
    """Adds the numbers that the job has written. They win over those that were read from its training's output."""
    path = Path(os.environ.get(METRICS_VARIABLE) or Path(job.home, "metrics.json"))
    own, problems = read_own_metrics(path, Redactor(os.environ, masked_values(job.masks())))
    for problem in problems:
        workflow_commands.warn(f"Some metrics were not recorded: {problem}")
    values = {**record.metrics, **{name: float(text) for name, text in record.non_finite_metrics.items()}, **own}
    metrics = Metrics(last=values)
    return replace(record, metrics=metrics.finite, non_finite_metrics=metrics.non_finite)


# --- The training ---


def _with_training(record: Record, job: JobState) -> Record:
    """Adds one run's metrics, settings and packages, and warns of whatever was asked for and not collected."""
    run = _main_run(job.training_runs())
    # The configuration is read at the end, since a step may have written it.
    configuration = str(_workspace() / job.settings) if job.settings else None
    settings, problems = read_settings(configuration, os.environ.get(ADDITIONS_VARIABLE), run.settings)
    for problem in problems:
        workflow_commands.warn(f"Some run settings were not recorded: {problem}")
    if job.profile:
        save_metrics(job.profile_folder, run)
        _warn_of_empty_profile(record, job)
    record = replace(record, metrics=run.metrics, non_finite_metrics=run.non_finite_metrics, settings=settings)
    return replace(record, python=run.python, packages=run.packages) if "torch" in run.packages else record


def _main_run(runs: Sequence[Record]) -> Record:
    """Returns the last run whose loss ended as nan or inf, else the last with metrics, else the last with settings."""
    return max(
        reversed(runs),
        key=lambda run: ("loss" in run.non_finite_metrics, bool(run.metrics), bool(run.settings)),
        default=Record(),
    )


def _warn_of_empty_profile(record: Record, job: JobState) -> None:
    # A compile log that is withheld leaves its folder.
    has_files = any(path.name != METRICS_FILE for path in job.profile_folder.glob("run-*/*"))
    if job.stopped_by or has_files:
        return
    if record.steps:
        reason = f"{NO_TRACE}. Also, {NO_COMPILE_LOG}"
    else:
        fix = "leave `guard-steps` at `all`, or give the training step the guard's `shell:`"
        reason = f"no step ran under the guard; {fix}"
    message = f"The profile has no trace or compile log: {reason}."
    workflow_commands.warn(message)
    workflow_commands.add_summary(f"### The profile is empty\n\n{message}\n")


# --- The uploads ---


def _offer_artifacts(job: JobState, record: Record) -> None:
    """Sets the outputs that tell the next steps what to upload."""
    rename_for_upload(job.artifact_folder)
    workflow_commands.set_outputs({"artifact": artifact_name(record, job.nonce), "path": job.artifact_folder})
    if any(path.is_file() for path in job.profile_folder.rglob("*")):
        rename_for_upload(job.profile_folder)
        name = artifact_name(record, job.nonce, PROFILE)
        workflow_commands.set_outputs({"profile-artifact": name, "profile-path": job.profile_folder})


def rename_for_upload(top: Path) -> None:
    """Puts `-` for each refused character in the names below a folder, since one such name fails the whole upload."""
    for folder, subfolders, files in os.walk(top, topdown=False):
        for name in filter(_REFUSED_IN_NAMES.search, sorted([*subfolders, *files])):
            _rename(Path(folder, name), _REFUSED_IN_NAMES.sub("-", name))


def _rename(path: Path, name: str) -> None:
    """Renames a file. A name that is taken gets a number, before the endings that tell its kind."""
    stem, dot, endings = name.partition(".")
    names = itertools.chain([name], (f"{stem}~{number}{dot}{endings}" for number in itertools.count(2)))
    path.rename(next(place for place in map(path.with_name, names) if not os.path.lexists(place)))
