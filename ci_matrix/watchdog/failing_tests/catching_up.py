"""Reads the nights of one workflow that its issue does not hold yet, a job at a time and as far as requests allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import UNFIT
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.model import PASSED, JobResult, without_row
from ci_matrix.diagnosis.test_history.comparing import compare_tests
from ci_matrix.diagnosis.test_history.reading import TestReader, commits_on_github
from ci_matrix.diagnosis.test_history.states import failed_tests
from ci_matrix.diagnosis.test_history.suspects import Commits
from ci_matrix.github.model import Job, Run
from ci_matrix.watchdog.failing_tests.stored import StoredJob, WorkflowTests, in_order
from ci_matrix.watchdog.recovery import may_stand_for
from ci_matrix.watchdog.watchlist import Watched

_RUNS = 8  # that are looked back on
_SAMPLES = 3  # of the jobs that failed at one step; if those name no test, the rest are not read
_PASSES_READ = 8  # of the run's other jobs, to tell what a failure follows


class CatchUp:
    """Brings what is stored of one workflow's tests up to its latest run that has ended."""

    def __init__(
        self, examiner: Examiner, watched: Watched, old: WorkflowTests, may_go_on: Callable[[], bool], is_thorough: bool
    ) -> None:
        """`may_go_on` says whether there are requests to spare. Unless it `is_thorough`, it reads only what it must."""
        self._examiner, self._reader, self._tests = examiner, examiner.reader, TestReader(examiner)
        self._watched, self._old, self._may_go_on, self._is_thorough = watched, old, may_go_on, is_thorough
        self._run = latest_ended(watched)
        self._stored = {job.key: job for job in old.jobs}
        # A row that was only listed, or inferred from others, has not had its log read.
        self._examined = {each.execution: each for each in watched.results if each.is_complete and each.cause.tests}
        self._is_whole = True

    def result(self) -> WorkflowTests:
        """Returns what the issue is to store. Raises GitHubError if a run's jobs cannot be listed."""
        run, fresh = self._run, dict(self._fresh_nights())
        cells = {}
        for key, nights in fresh.items():
            job = self._stored.setdefault(key, StoredJob(key=key))
            ids = {*(test.id for test in job.tests), *(test for night in nights for test in failed_tests(night))}
            recalled = [night.result(nights[-1], ids) for night in job.apart_from(nights)]
            cells[nights[-1]] = sorted([*recalled, *nights[:-1]], key=in_order)
        others = self._passes() if any(map(failed_tests, cells)) else []
        for (key, nights), tests in zip(fresh.items(), compare_tests(cells, others, self._commits), strict=True):
            self._stored[key] = self._stored[key].updated(nights, cells[nights[-1]], tests)
        jobs = tuple(job for job in self._stored.values() if job.tests and not self._is_removed(job))
        mark = run.id, run.run_attempt
        progress = {"judged": mark, "begun": None} if self._is_whole else {"begun": mark}
        return self._old.changed(jobs=jobs, **progress).shortened()

    def _fresh_nights(self) -> Iterator[tuple[str, list[JobResult]]]:
        """Yields the key and the unread nights of each job that has failed, now or of late."""
        jobs = self._tests.ended_jobs(self._run)
        failed = (job for job in jobs if job.conclusion == "failure" and not job.is_hosted)
        red, last_attempts = {job.name for job in failed if not self._is_marked(job)}, {job.name: job for job in jobs}
        steps_with_tests: set[str | None] = set()
        without_tests: Counter[str | None] = Counter()  # by the step that failed
        for job in sorted(last_attempts.values(), key=lambda job: job.execution not in self._examined):
            stored = self._stored.get(short_hash(job.name))
            step = job.failed_step.name if job.failed_step else None
            may_have_tests = (
                job.execution in self._examined or step in steps_with_tests or without_tests[step] < _SAMPLES
            )
            is_due = (
                not stored.has_read(self._run.id, job.run_attempt) if stored else job.name in red and may_have_tests
            )
            if not is_due:
                continue
            nights = self._nights_of(job.name, stored) if self._may_go_on() else None
            if nights is None:
                self._is_whole = False
            elif nights:
                steps_with_tests.add(step)
                yield short_hash(job.name), nights
            else:
                without_tests[step] += 1

    def _nights_of(self, name: str, stored: StoredJob | None) -> list[JobResult] | None:
        """Returns a job's nights since those that are stored, oldest first, or None if one could not be read."""
        nights = self._read(self._run, name)
        if not stored and not any(map(failed_tests, nights)):
            return [] if all(night.is_complete for night in nights) else None
        for run in self._earlier_runs():
            if stored and stored.has_read(run.id, run.run_attempt):
                break
            # A green run may have left the job out, so it is not taken to have mended a test.
            is_green = run.conclusion == "success" and run.run_attempt == 1 and not (stored and stored.has_failures)
            if is_green and not self._is_to_compare(nights[0], stored):
                nights.insert(0, JobResult.of_run(run, name, PASSED))
            elif self._may_go_on():
                nights[:0] = self._read(run, name)
            else:
                break
            if run.id <= (self._old.judged or (0, 0))[0]:  # no test of this job had failed by then
                break
        nights[:0] = self._read_again(stored, nights[0]) if stored else []
        if not all(night.is_complete for night in nights):
            return None
        return [replace(night, cell=nights[-1].cell) for night in nights]

    def _read_again(self, stored: StoredJob, first: JobResult) -> list[JobResult]:
        """Returns the stored night before a new failure, whole. The issue keeps no records, and only so many tests."""
        is_cut = bool(stored.unlisted) and self._may_go_on()
        last = next((night for night in reversed(stored.nights) if night.ran_the_rest or is_cut), None)
        if last and (is_cut or self._is_to_compare(first, stored)):
            with self._reader.failures.attempt(f"read the last pass of {first.name}", optional=True):
                listed = next((run for run in self._watched.runs if run.id == last.run_id), None)
                again = self._read(listed or self._reader.run(last.run_id), first.name)
                return [each for each in again if (each.record.tests or each.cause.tests) and each.order < first.order]
        return []

    def _is_to_compare(self, night: JobResult, stored: StoredJob | None) -> bool:
        """Says whether a test has broken on a night with a record, so that the record before it is wanted too."""
        broken = {test.id for test in stored.tests if test.is_broken} if stored else set()
        return not broken.issuperset(failed_tests(night)) and bool(night.stored_records) and self._may_go_on()

    def _read(self, run: Run, name: str) -> list[JobResult]:
        jobs = (job for job in self._tests.ended_jobs(run) if job.name == name)
        return [self._tests.read(run, job, self._examined.get(job.execution)) for job in jobs]

    def _earlier_runs(self) -> list[Run]:
        """Returns the nightlies before the latest, newest first. A sweep may have listed only a few of them."""
        runs = self._watched.runs
        if self._is_thorough and len(runs) < _RUNS and not any(self._old.judged == (r.id, r.run_attempt) for r in runs):
            self._reader.list_runs(self._run.workflow_id, event="schedule")
            scheduled = (run for run in self._reader.known_runs(self._run.workflow_id) if run.event == "schedule")
            runs = list(dict.fromkeys([*runs, *scheduled]))
        earlier = (run for run in runs if run.finished and run.order < self._run.order and run.conclusion != "skipped")
        return sorted(earlier, key=lambda run: run.order, reverse=True)[: _RUNS - 1]

    def _passes(self) -> list[JobResult]:
        """Returns some jobs of the run that passed: other rows of the red jobs first, and one of each runner first."""
        jobs = self._tests.ended_jobs(self._run)
        rows = {without_row(job.name) for job in jobs if job.conclusion == "failure"}
        passed = [job for job in jobs if job.conclusion == "success" and not job.is_hosted]
        firsts = {job.runner_name: job for job in reversed(passed)}.values()
        passed.sort(key=lambda job: (without_row(job.name) not in rows, job not in firsts))
        return [
            self._tests.read(self._run, job) for job in passed[:_PASSES_READ] if self._is_thorough and self._may_go_on()
        ]

    def _commits(self, old: str, new: str) -> Commits:
        return commits_on_github(self._reader, old, new) if self._is_thorough and self._may_go_on() else Commits()

    def _is_marked(self, job: Job) -> bool:
        """Says whether the machine or its versions failed the job, which has an issue of its own."""
        results = (*self._watched.results, self._examiner.recalled.get(job.execution))
        own = (each for each in results if each and job.id == each.job_id)
        return any(each.verdict in UNFIT for each in own)

    def _is_removed(self, stored: StoredJob) -> bool:
        """Says whether a whole scheduled run has neither the job, nor a skipped one that may stand for it."""
        jobs = self._reader.jobs(self._run)
        if not jobs or self._run.event != "schedule" or self._run.conclusion not in ("success", "failure"):
            return False
        return not any(short_hash(job.name) == stored.key or may_stand_for(job, stored.name) for job in jobs)


def latest_ended(watched: Watched) -> Run:
    """Returns the workflow's latest night that has ended. To run an earlier one again does not make it later."""
    return max((run for run in watched.runs if run.finished), key=lambda run: run.order)
