"""Reads one run from GitHub for `explain`, with the earlier runs and records that its jobs are compared with."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ci_matrix.agent.record import now
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.findings import Finding
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.history import JobHistory, compare
from ci_matrix.diagnosis.model import MARKED, NIGHTS, PASSED, JobResult, without_row
from ci_matrix.diagnosis.sampling import Examination
from ci_matrix.diagnosis.test_history.comparing import compare_tests
from ci_matrix.diagnosis.test_history.reading import TestReader, commits_on_github
from ci_matrix.diagnosis.test_history.states import failed_tests
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github.client import connect
from ci_matrix.github.model import Run
from ci_matrix.github.reader import RunReader, records_by_job
from ci_matrix.project.load import load_project

_RUN = re.compile(
    r"(?:https?://[^/]+/(?P<repository>[^/]+/[^/]+)/actions/runs/)?(?P<run>[0-9]{1,18})"
    r"(?:/attempts/(?P<attempt>[0-9]{1,4}))?(?:/jobs?/(?P<job>[0-9]{1,18}))?/?(?:[?#].*)?"
)
_EARLIER_RUNS = 6
_READS_FOR_TESTS, _FEWEST_NIGHTS = 300, 3  # records and logs of earlier nights: in all, and of each job
_PASSES_READ = 30  # of one run; only its record tells whether a job has metrics, and each costs a request


def explain_run(name: str, repository: str | None) -> tuple[list[JobHistory], list[Finding]]:
    """Explains the run or job that an id or an address names. Also returns a warning for what could not be read."""
    found = _RUN.fullmatch(name)
    if not found:
        raise BadInputError(Problem(f"{name!r} names no run", "give its id, or an address with /actions/runs/ID"))
    run_id, attempt, job_id = (int(found[group] or 0) for group in ("run", "attempt", "job"))
    reader, project = RunReader(connect(found["repository"] or repository)), None
    with contextlib.suppress(BadInputError):  # runner files only add to what can be told
        project = load_project(Path(), workflows=False)
    if job_id:
        attempt = reader.github.job(job_id).run_attempt
    run = reader.run(run_id)
    if attempt and attempt != run.run_attempt:
        run = reader.run(run_id, attempt)
    examiner = Examiner(reader, WorkflowFiles(reader, project), now())
    return _compared(examiner, run, _examine(examiner, run, job_id or None)), reader.failures.findings()


def _compared(examiner: Examiner, run: Run, results: Sequence[JobResult]) -> list[JobHistory]:
    """Compares each of a run's results with its earlier nights."""
    reader, test_reader = examiner.reader, TestReader(examiner)
    has_trouble = any(result.conclusion != "success" or result.verdict in MARKED for result in results)
    runs = [run, *_list_earlier_jobs(reader, run)] if has_trouble else [run]
    listed = [examiner.by_list_alone(each, job) for each in runs for job in reader.jobs(each)]
    passes_to_read = [result for result in results if result.passed and result.stored_records][:_PASSES_READ]
    results = [
        result.with_record(reader.first_readable(result.stored_records[:1], result.name))
        if not result.passed or result in passes_to_read
        else result
        for result in results
    ]
    testing = [result for result in results if result.test_counts or failed_tests(result)]
    nights = min(max(_READS_FOR_TESTS // max(len(testing), 1), _FEWEST_NIGHTS), NIGHTS)
    cells: dict[JobResult, Sequence[JobResult]] = dict.fromkeys(results, ())
    for result in sorted(testing, key=lambda result: result.passed)[: _READS_FOR_TESTS // nights]:
        cells[result] = _nights_of_tests(test_reader, reader, run, result, nights)
    others = _other_jobs(test_reader, run, results) if any(map(failed_tests, results)) else []
    histories = []
    for own, tests in zip(results, compare_tests(cells, others, partial(commits_on_github, reader)), strict=True):
        passes = _recorded_passes(reader, run, own) if own.record.metrics else [old for old in cells[own] if old.passed]
        if not own.passed and not passes and (good := _last_good(reader, runs, listed, own)):
            passes = [good]
        histories.append(compare(own, passes, [other for other in listed if other.job_id != own.job_id], tests))
    return histories


def _nights_of_tests(tests: TestReader, reader: RunReader, run: Run, result: JobResult, count: int) -> list[JobResult]:
    """Returns the job's earlier attempts and nights with their tests, oldest first.

    Of the logs of nights that passed, only a few are read, for the usual number of tests.
    """
    nights: list[JobResult] = []
    cell = result.stored_records[0].name.cell if result.stored_records else None
    with reader.failures.attempt(f"read the earlier nights of {result.name}", optional=True):
        before = [each for each in _runs_before(reader, run) if each.conclusion != "skipped"]
        for earlier in [run, *before[:count]]:
            jobs = [job for job in tests.ended_jobs(earlier) if job.execution != result.execution]
            # A job's name can hold what changed, such as its image; a record's cell does not.
            same = [job for job in jobs if job.name == result.name] or [
                job
                for job in jobs
                if earlier is not run and cell and any(each.name.cell == cell for each in tests.stored(earlier, job))
            ]
            green_log = result.passed and len(nights) < _FEWEST_NIGHTS
            nights[:0] = [replace(tests.read(earlier, job, green_log=green_log), cell=result.cell) for job in same]
    return nights


def _other_jobs(tests: TestReader, run: Run, results: Sequence[JobResult]) -> list[JobResult]:
    """Returns the run's jobs that were not asked about, with their tests. The rows of the same job come first."""
    asked, rows = {result.name for result in results}, {without_row(result.name) for result in results}
    others = [job for job in tests.ended_jobs(run) if job.name not in asked and not job.is_hosted]
    return [
        tests.read(run, job) for job in sorted(others, key=lambda job: without_row(job.name) not in rows)[:_PASSES_READ]
    ]


def _examine(examiner: Examiner, run: Run, job_id: int | None) -> list[JobResult]:
    jobs = [job for job in examiner.reader.jobs(run) if job_id in (None, job.id)]
    examination = Examination(examiner, run, jobs, green_logs=True)
    while examination.read_sample(alike_too=True):
        pass
    if any(not each.is_inferred and each.conclusion != "success" for each in examination.unread_results()):
        cause, fix = "only samples of a large run's jobs are read", "run `ci-matrix explain JOB`"
        examiner.reader.failures.add("too-many-logs", f"read every job of run {run.id}", cause, fix)
    return examination.results()


def _runs_before(reader: RunReader, run: Run) -> list[Run]:
    event = run.event if run.event in ("push", "workflow_dispatch") else "schedule"
    return [other for other in reader.runs_of(run.workflow_id, event) if other.order < run.order]


def _list_earlier_jobs(reader: RunReader, run: Run) -> list[Run]:
    """Lists the jobs of the nearest few runs and of the last green one. Returns the runs for which that worked."""
    listed = []
    with reader.failures.attempt("read the earlier runs"):
        earlier = _runs_before(reader, run)
        green = [other for other in earlier if other.conclusion == "success"]
        for other in dict.fromkeys([*earlier[:_EARLIER_RUNS], *green[:1]]):
            with reader.failures.attempt(f"read the earlier run {other.id}"):
                reader.jobs(other)
                listed.append(other)
    return listed


def _recorded_passes(reader: RunReader, run: Run, result: JobResult) -> list[JobResult]:
    """Returns the nights on which the job's cell passed, with their records, oldest first."""
    passes = []
    with reader.failures.attempt(f"read the earlier nights of {result.name}", optional=True):
        for earlier in _runs_before(reader, run)[:NIGHTS]:
            if stored := reader.record_of_pass(earlier, result.stored_records[0].name.cell):
                record = reader.first_readable([stored], result.name)
                passes.append(JobResult.of_run(earlier, result.name, PASSED).with_record(record))
    return passes[::-1]


def _last_good(
    reader: RunReader, runs: Sequence[Run], listed: Sequence[JobResult], result: JobResult
) -> JobResult | None:
    """Returns the job's last pass. `runs` are its own and then earlier ones, and `listed` are their jobs."""
    passes = (each for each in listed if each.passed and each.name == result.name and each.run_id != result.run_id)
    good = next(passes, None)
    with reader.failures.attempt(f"read the last good run of {result.name}", optional=True):
        if good and good.job_id:
            run = next(run for run in runs if run.id == good.run_id)
            stored = records_by_job(reader.jobs(run), reader.records(run))[good.job_id]
            return good.with_record(reader.first_readable(stored[:1], good.name))
        # A job's name can hold what changed, such as its image; a record's cell does not.
        if result.stored_records and (found := reader.last_good(runs[0], result.stored_records[0].name.cell)):
            run, record = found
            return JobResult.of_run(run, result.name, PASSED).with_record(record)
    return good
