"""Examines the jobs of one run, samples first, since reading every row of a large matrix would spend the quota.

GitHub's list of jobs already shows which rows ended alike. Once a few of those have been read and agree,
the rest are taken to have the same cause, until they are read too.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from enum import IntEnum
from typing import NamedTuple

from ci_matrix.core.findings import Verdict
from ci_matrix.core.labels import label_set
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.model import MARKED, Cause, JobResult
from ci_matrix.github.model import Job, Run
from ci_matrix.github.reader import StoredRecord, records_by_job

_JOBS_ALWAYS_READ, _JOBS_READ_AT_MOST = 20, 60  # of one run
_JOBS_ALWAYS_READ_AGAIN = 8  # more of them, by each later sweep
_SAMPLES = 3
_SAMPLES_OF_A_VALUE = 2  # where rows disagree, and one axis tells them apart
_FEW_VALUES = 8  # an axis with more counts shards, not images or hosts
_FAIL_FAST_DELAY = timedelta(minutes=6)  # GitHub gives a cancelled job five minutes to end
_RUNNER = -1  # the axis that is not a word of the job's name


class RowState(IntEnum):
    """What came of reading a job that has ended. The values are stored in commit statuses, so they must not change."""

    UNREAD = 0
    AS_LISTED = 1  # it has the verdict that the list of jobs alone gives, and that one is not marked
    NEWS = 2  # it has another, which the sweep that read it has dealt with
    UNANSWERED = 3  # some of its evidence could not be read


class _Ending(NamedTuple):
    """How a job ended, as far as lists tell. Jobs with equal endings can stand for one another."""

    listed: Hashable  # its conclusion, step, pool and rough duration; None where fail-fast cancelled it
    recorded: Verdict | None = None  # a marked verdict in the name of one of its records


_FAIL_FAST = _Ending(None)


class Examination:
    """Reads one run's jobs a job at a time, so that a command can share its requests among many runs."""

    def __init__(
        self,
        examiner: Examiner,
        run: Run,
        jobs: Sequence[Job],
        *,
        green_logs: bool = False,
        read_before: Mapping[int, RowState] | None = None,
    ) -> None:
        """With `green_logs`, a pass that had no preflight is read too, since the device may never have started.

        `read_before` is what earlier sweeps made of the run's jobs, by id, if they began to read it.
        """
        self.newly_marked: list[JobResult] = []
        self.requests = self.requests_for_unmarked = 0  # spent on reading its jobs
        self.states = dict(read_before or {})
        self.is_resumed = read_before is not None
        self._examiner, self._reader, self._run = examiner, examiner.reader, run
        self._jobs = [job for job in jobs if job.conclusion != "skipped"]
        self._records, self._has_records = self._list_records()
        self._endings = {job.id: self._ending(job) for job in self._jobs}
        self._alike = {
            ending: AlikeRows([job for job in self._jobs if self._endings[job.id] == ending], ending == _FAIL_FAST)
            for ending in set(self._endings.values())
        }
        self._results = {job.id: self._by_list_alone(job) for job in self._jobs if self._is_plain_pass(job, green_logs)}
        self._unread: list[Job] = []  # in the order of reading
        self._jobs_read = 0
        for job in _reading_order(
            [job for job in self._jobs if job.id not in self._results], self._endings, examiner.now
        ):
            if result := self._as_read_before(job):
                self._keep(job, result)
            else:
                self._unread.append(job)
        # A job that was marked while it ran comes first, and one that could not be read must not hold up the rest.
        self._unread.sort(key=lambda job: (job.id in self.states, not self._was_marked_while_running(job)))

    def read_sample(self, *, alike_too: bool = False) -> bool:
        """Reads one more sample, and says whether there was one. With `alike_too`, agreeing samples do not stop it."""
        return self._read(next((job for job in self._unread if self._is_worth_sampling(job, alike_too)), None))

    def read_beyond_samples(self) -> bool:
        """Reads one more of the jobs that may hide a cause of their own, and says whether there was one."""
        return self._read(next(filter(self._must_be_read, self._unread), None))

    def results(self) -> list[JobResult]:
        """Returns a result for every job that was not skipped, read or not."""
        results = [self._results.get(job.id) or self._unread_result(job) for job in self._jobs]
        if self.unread_results():
            results = [self._as_its_issue_has_it(job, result) for job, result in zip(self._jobs, results, strict=True)]
        return results if self._has_records else [replace(result, is_complete=False) for result in results]

    def unread_results(self) -> list[JobResult]:
        """Returns the results of the jobs that have yet to be read."""
        return [self._unread_result(job) for job in self._unread if self._must_be_read(job)]

    @property
    def is_worth_remembering(self) -> bool:
        """Says whether later sweeps need to know which of its jobs were read, since reading them again is costly."""
        is_costly = len(self.states) > _JOBS_ALWAYS_READ or bool(self.unread_results())
        return self.is_resumed or (is_large(self._jobs) and is_costly)

    @property
    def has_untried_jobs(self) -> bool:
        return any(self._must_be_read(job) and job.id not in self.states for job in self._unread)

    @property
    def leaves_jobs_out(self) -> bool:
        """Says whether a job was skipped or called off, so that how it went before is still the latest news of it."""
        told = set()
        for job in self._jobs:
            cause = self._results[job.id].cause if job.id in self._results else self._inferred(job)
            # A row that was not read says nothing, and its earlier nights would be sampled no better.
            if not cause or cause.verdict in MARKED:
                told.add(job.id)
        jobs = self._reader.jobs(self._run)
        return not jobs or any(job.conclusion in ("skipped", "cancelled") and job.id not in told for job in jobs)

    def _list_records(self) -> tuple[dict[int, list[StoredRecord]], bool]:
        """Returns each job's records by its id, and whether their list was answered."""
        failures, stored = self._reader.failures, []
        unanswered = failures.unanswered
        with failures.attempt(f"list the artifacts of run {self._run.id}", optional=True):
            stored = self._reader.records(self._run)
        return records_by_job([*self._reader.jobs(self._run), *self._jobs], stored), failures.unanswered == unanswered

    def _ending(self, job: Job) -> _Ending:
        recorded = next((each.name.verdict for each in self._records[job.id] if each.name.verdict in MARKED), None)
        others = self._reader.jobs_of_all_attempts(self._run)
        if job.conclusion == "cancelled" and any(ended_just_after(job, other) for other in others):
            return _Ending(None, recorded)
        step = next((step.name for step in job.steps if step.conclusion not in ("success", "skipped")), None)
        duration = int(2 * math.log2(max(job.seconds(self._examiner.now) or 0, 0) / 60 + 1))
        return _Ending((job.conclusion, step, label_set(job.labels), bool(job.began), duration), recorded)

    def _is_plain_pass(self, job: Job, green_logs: bool) -> bool:
        is_doubted = self._endings[job.id].recorded if self._records[job.id] else green_logs
        return job.conclusion == "success" and (job.is_hosted or not is_doubted) and not self._recalled(job)

    def _is_worth_sampling(self, job: Job, alike_too: bool) -> bool:
        if not job.finished:
            return True
        if self.is_resumed:
            return self._jobs_read < _JOBS_ALWAYS_READ_AGAIN and self._must_be_read(job)
        if self._jobs_read >= (_JOBS_READ_AT_MOST if alike_too else _JOBS_ALWAYS_READ):
            return False
        is_wanted_anyway = alike_too and self._jobs_read < _JOBS_ALWAYS_READ and self._endings[job.id] != _FAIL_FAST
        return is_wanted_anyway or not self._inferred(job)

    def _must_be_read(self, job: Job) -> bool:
        """Says whether samples cannot stand for a job. They can for a pass or a fail-fast row, if none is marked."""
        if job.conclusion != "success" and self._endings[job.id] != _FAIL_FAST:
            return True
        inferred = self._inferred(job)
        return not inferred or inferred.verdict in MARKED

    def _read(self, job: Job | None) -> bool:
        if not job:
            return False
        budget, failures = self._reader.budget, self._reader.failures
        spent_before, setbacks = budget.spent, failures.setbacks
        is_fail_fast = self._endings[job.id] in (_FAIL_FAST, _Ending(None, Verdict.DRIFT))
        result = self._examiner.examine(self._run, job, self._records[job.id], is_fail_fast=is_fail_fast)
        self._unread.remove(job)
        self._keep(job, result)
        if job.finished:
            self._jobs_read += 1
            if not self._has_records or failures.setbacks > setbacks:
                self.states[job.id] = RowState.UNANSWERED
            elif result.verdict in MARKED or result.verdict is not self._by_list_alone(job).verdict:
                self.states[job.id] = RowState.NEWS
            else:
                self.states[job.id] = RowState.AS_LISTED
        self.requests += budget.spent - spent_before
        if result.verdict not in MARKED:
            self.requests_for_unmarked += budget.spent - spent_before
        elif job.execution not in self._examiner.recalled:
            self.newly_marked.append(result)
        return True

    def _keep(self, job: Job, result: JobResult) -> None:
        self._results[job.id] = result
        if result.is_complete:
            self._alike[self._endings[job.id]].add(job, result.cause)

    def _as_read_before(self, job: Job) -> JobResult | None:
        """Returns the result of a job that an earlier sweep has read."""
        state, recalled = self.states.get(job.id), self._recalled(job)
        if recalled and (not recalled.is_inferred or state is RowState.NEWS):
            return self._with_cause(job, recalled.cause)
        if state is RowState.AS_LISTED:
            return self._by_list_alone(job)
        if state is RowState.NEWS:  # no issue that was read holds it, so nothing may be concluded of it now
            return replace(self._by_list_alone(job), is_complete=False)
        return None

    def _unread_result(self, job: Job) -> JobResult:
        inferred = self._inferred(job)
        if inferred and inferred.verdict in MARKED:
            return replace(self._with_cause(job, inferred), is_inferred=True)
        # Other rows' samples are not enough to lift this one's own mark.
        is_complete = inferred is not None and not self._was_marked_while_running(job)
        return replace(self._by_list_alone(job), is_complete=is_complete)

    def _as_its_issue_has_it(self, job: Job, result: JobResult) -> JobResult:
        """Keeps a job as inferred if reading has only borne that out, so that its issue is edited once, at the end."""
        recalled = self._recalled(job)
        is_borne_out = recalled and recalled.is_inferred and recalled.cause.key == result.cause.key
        return replace(result, is_inferred=True) if is_borne_out else result

    def _inferred(self, job: Job) -> Cause | None:
        """Returns the cause that an unread job is taken to have: by an earlier sweep's samples, or else by these."""
        if not job.finished:
            return None
        recalled = self._recalled(job)
        return recalled.cause if recalled else self._alike[self._endings[job.id]].inferred(job)

    def _recalled(self, job: Job) -> JobResult | None:
        """Returns what an issue holds of how the job ended."""
        recalled = self._examiner.recalled.get(job.execution)
        return recalled if job.finished and recalled and recalled.ended else None

    def _was_marked_while_running(self, job: Job) -> bool:
        return job.execution in self._examiner.recalled and not self._recalled(job)

    def _by_list_alone(self, job: Job) -> JobResult:
        return self._examiner.by_list_alone(self._run, job, self._records[job.id])

    def _with_cause(self, job: Job, cause: Cause) -> JobResult:
        return JobResult.of_job(self._run, job, cause, self._examiner.now, self._records[job.id])


class AlikeRows:
    """The jobs of a run that have one ending, and what reading some of them has shown."""

    def __init__(self, jobs: Sequence[Job], is_fail_fast: bool = False) -> None:
        self._is_fail_fast = is_fail_fast
        self._values = {job.id: _values(job) for job in jobs}
        seen: dict[int, set[str]] = defaultdict(set)
        for values in self._values.values():
            for axis, value in values.items():
                seen[axis].add(value)
        self._axes = [axis for axis, values in seen.items() if len(values) <= _FEW_VALUES]
        self._samples: list[tuple[Job, Cause]] = []

    def add(self, job: Job, cause: Cause) -> None:
        self._samples.append((job, cause))

    def inferred(self, job: Job) -> Cause | None:
        """Returns the cause that the samples agree on for a job that was not read, or None while they do not."""
        samples = self._samples_for(job)
        if not samples or len({_marked_key(cause) for _, cause in samples}) > 1:
            return None
        other, cause = max(samples, key=lambda sample: sample[1].suspected)  # it is no surer than any of them
        # The faults of one or two runners say nothing of the rows on another.
        runners = {each.runner_name for each, _ in samples}
        if cause.verdict is Verdict.RUNNER_FAULT and job.runner_name not in runners and len(runners) < _SAMPLES:
            return None
        return replace(cause, sure=False, lines=(f"not read: it ended like {other.name}",))

    def _samples_for(self, job: Job) -> list[tuple[Job, Cause]]:
        samples = self._samples
        if len(samples) < _SAMPLES:
            return []
        if self._is_fail_fast:  # any that reached their time limit ran longest, and so were read first
            return samples[-_SAMPLES:]
        if not all(self._sharing(job, axis) for axis in self._axes):
            return []
        if len({_marked_key(cause) for _, cause in samples}) == 1:
            return samples
        groups = [self._sharing(job, axis) for axis in {*self._axes, _RUNNER} if self._tells_causes_apart(axis)]
        return [each for group in groups if len(group) >= _SAMPLES_OF_A_VALUE for each in group]

    def _sharing(self, job: Job, axis: int) -> list[tuple[Job, Cause]]:
        """Returns the samples that have the job's value on this axis."""
        value = self._values[job.id].get(axis)
        return [(other, cause) for other, cause in self._samples if self._values[other.id].get(axis) == value]

    def _tells_causes_apart(self, axis: int) -> bool:
        pairs = {(self._values[job.id].get(axis), _marked_key(cause)) for job, cause in self._samples}
        return len(pairs) == len({value for value, _ in pairs})


def is_large(jobs: Sequence[Job]) -> bool:
    """Says whether a run has so many jobs that a sweep may have to leave some of them unread."""
    return len(jobs) > _JOBS_ALWAYS_READ


def ended_just_after(job: Job, other: Job) -> bool:
    """Says whether the job ended as it would if the other's failure had cancelled it."""
    if other.conclusion != "failure" or not job.completed_at or not other.completed_at:
        return False
    return timedelta() <= job.completed_at - other.completed_at <= _FAIL_FAST_DELAY


def _reading_order(jobs: Sequence[Job], endings: Mapping[int, _Ending], now: datetime) -> list[Job]:
    """Puts the most unlike jobs first: one of each ending, then one of each runner, and the longest among equals."""
    jobs = sorted(jobs, key=lambda job: (job.conclusion == "success", -(job.seconds(now) or 0), job.execution))
    jobs = _interleaved(jobs, {job.id: (endings[job.id], job.runner_name) for job in jobs})
    return _interleaved(jobs, endings)


def _interleaved(jobs: Sequence[Job], groups: Mapping[int, Hashable]) -> list[Job]:
    """Returns the first job of each group, then the second of each, and so on."""
    seen: Counter[Hashable] = Counter()
    places = {}
    for job in jobs:
        places[job.id] = seen[groups[job.id]]
        seen[groups[job.id]] += 1
    return sorted(jobs, key=lambda job: places[job.id])


def _values(job: Job) -> dict[int, str]:
    """Returns a row's value on each axis. GitHub gives no matrix values, but the words of its name hold them."""
    return {_RUNNER: job.runner_name, **dict(enumerate(re.findall(r"[\w.]+", job.name)))}


def _marked_key(cause: Cause) -> str | None:
    return cause.key if cause.verdict in MARKED else None
