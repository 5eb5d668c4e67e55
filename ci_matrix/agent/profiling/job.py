"""Gathers what a job's steps learnt about their training runs into the job's one record."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import replace
from pathlib import Path

from ci_matrix.agent import announce
from ci_matrix.agent.job import JobState
from ci_matrix.agent.profiling.folder import METRICS_FILE
from ci_matrix.agent.profiling.summary import NO_COMPILE_LOG, NO_TRACE
from ci_matrix.agent.run_settings import ADDITIONS_VARIABLE, read_settings
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.records.record import RECORD_LIMIT, Record, dump_record, read_record

COMPILED_MARK = "compiled"  # in the job's home, once a step has written a compile log that stays out of the profile
_RUNS_FOLDER = "training"  # in the job's home, with a partial record from each step that trained


def add_run(job: JobState, run: Record) -> None:
    if run != Record():
        write_all({Path(job.home, _RUNS_FOLDER, f"{time.time_ns()}-{os.getpid()}.json"): dump_record(run)})


def with_training(record: Record, job: JobState) -> Record:
    """Adds one run's metrics, settings and packages, and warns of whatever was asked for and not collected."""
    run = _main_run(job)
    # The configuration is read at the end, since a step may have written it.
    configuration = job.settings and str(Path(os.environ.get("GITHUB_WORKSPACE", "."), job.settings))
    settings, problems = read_settings(configuration, os.environ.get(ADDITIONS_VARIABLE), run.settings)
    for problem in problems:
        announce.warn(f"Some run settings were not recorded: {problem}")
    if job.profile:
        save_metrics(job.profile_folder, run)
        _warn_if_empty(record, job)
    record = replace(record, metrics=run.metrics, non_finite_metrics=run.non_finite_metrics, settings=settings)
    return replace(record, python=run.python, packages=run.packages) if "torch" in run.packages else record


def save_metrics(folder: Path, run: Record) -> None:
    """A training that writes to the profile's folder may have a file of this name, which stays."""
    if (run.metrics or run.non_finite_metrics) and not (folder / METRICS_FILE).exists():
        with contextlib.suppress(BadInputError):  # the record has them too
            text = json.dumps({**run.metrics, **run.non_finite_metrics}, indent=1)
            write_all({folder / METRICS_FILE: f"{text}\n".encode()})


def _main_run(job: JobState) -> Record:
    """Takes the last run that printed metrics, unless an earlier one ended with a loss that is not finite."""
    runs = [Record()]
    for path in sorted(Path(job.home, _RUNS_FOLDER).glob("[0-9]*.json")):
        with contextlib.suppress(BadInputError):
            runs.append(read_record(read_bytes(path, RECORD_LIMIT)))
    return max(
        reversed(runs), key=lambda run: ("loss" in run.non_finite_metrics, bool(run.metrics), bool(run.settings))
    )


def _warn_if_empty(record: Record, job: JobState) -> None:
    if (
        job.stopped_by
        or Path(job.home, COMPILED_MARK).exists()
        or any(path.name != METRICS_FILE for path in job.profile_folder.glob("run-*/*"))
    ):
        return
    unguarded = (
        "no step ran under the guard; leave `guard-steps` at `all`, or give the training step the guard's `shell:`"
    )
    reason = f"{NO_TRACE}. Also, {NO_COMPILE_LOG}" if record.steps else unguarded
    message = f"The profile has no trace or compile log: {reason}."
    announce.warn(message)
    announce.add_summary(f"### The profile is empty\n\n{message}\n")
