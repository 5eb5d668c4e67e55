"""Chooses which rows of a large matrix to read, since reading all of them would spend the hour's quota. Pure.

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

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.github.model import Job, label_set

FAIL_FAST = "cancelled by fail-fast"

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


def ending(job: Job, jobs: Sequence[Job], now: datetime) -> Hashable:
    """Is equal for jobs that ended in the same way, in the same step and pool, after about the same time."""
    if job.conclusion == "cancelled" and any(ended_just_after(job, other) for other in jobs):
        return FAIL_FAST
    step = next((step.name for step in job.steps if step.conclusion not in ("success", "skipped")), None)
    duration = int(2 * math.log2(max(job.seconds(now) or 0, 0) / 60 + 1))
    return job.conclusion, step, label_set(job.labels), bool(job.began), duration


def reading_order(jobs: Sequence[Job], endings: Mapping[int, Hashable], now: datetime) -> list[Job]:
    """Puts the most unlike jobs first: one of each ending, then one of each runner, and the longest among equals."""
    jobs = sorted(jobs, key=lambda job: (job.conclusion == "success", -(job.seconds(now) or 0), job.execution))
    jobs = _interleaved(jobs, {job.id: (endings[job.id], job.runner_name) for job in jobs})
    return _interleaved(jobs, endings)


class AlikeRows:
    """The jobs of a run that have one ending, and what reading some of them has shown."""

    def __init__(self, jobs: Sequence[Job], their_ending: Hashable) -> None:
        self._is_fail_fast = their_ending == FAIL_FAST
        self._values = {job.id: _values(job) for job in jobs}
        seen: dict[int, set[str]] = defaultdict(set)
        for values in self._values.values():
            for axis, value in values.items():
                seen[axis].add(value)
        self._axes = [axis for axis, values in seen.items() if len(values) <= _FEW_VALUES]
        self._samples: list[tuple[Job, Cause]] = []

    def add(self, job: Job, diagnosis: Cause) -> None:
        self._samples.append((job, diagnosis))

    def inferred(self, job: Job) -> Cause | None:
        """Gives the diagnosis that the samples agree on for a job that was not read, or None while they do not."""
        samples = self._samples_for(job)
        if not samples or len({_cause(diagnosis) for _, diagnosis in samples}) > 1:
            return None
        other, diagnosis = max(samples, key=lambda sample: sample[1].suspected)  # it is no surer than any of them
        # The faults of one or two runners say nothing of the rows on another.
        runners = {each.runner_name for each, _ in samples}
        if diagnosis.verdict is Verdict.RUNNER_FAULT and job.runner_name not in runners and len(runners) < _SAMPLES:
            return None
        return replace(diagnosis, sure=False, lines=(f"not read: it ended like {other.name}",))

    def _samples_for(self, job: Job) -> list[tuple[Job, Cause]]:
        samples = self._samples
        if len(samples) < _SAMPLES:
            return []
        if self._is_fail_fast:  # any that reached their time limit ran longest, and so were read first
            return samples[-_SAMPLES:]
        if not all(self._sharing(job, axis) for axis in self._axes):
            return []
        if len({_cause(diagnosis) for _, diagnosis in samples}) == 1:
            return samples
        groups = [self._sharing(job, axis) for axis in {*self._axes, _RUNNER} if self._tells_causes_apart(axis)]
        return [each for group in groups if len(group) >= _SAMPLES_OF_A_VALUE for each in group]

    def _sharing(self, job: Job, axis: int) -> list[tuple[Job, Cause]]:
        value = self._values[job.id].get(axis)
        return [(other, diagnosis) for other, diagnosis in self._samples if self._values[other.id].get(axis) == value]

    def _tells_causes_apart(self, axis: int) -> bool:
        pairs = {(self._values[job.id].get(axis), _cause(diagnosis)) for job, diagnosis in self._samples}
        return len(pairs) == len({value for value, _ in pairs})


def _values(job: Job) -> dict[int, str]:
    """GitHub gives no matrix values, but a row's name holds them, each in its own place."""
    return {_RUNNER: job.runner_name, **dict(enumerate(re.findall(r"[\w.]+", job.name)))}


def _cause(diagnosis: Cause) -> str | None:
    return diagnosis.key if diagnosis.verdict in MARKED else None


def ended_just_after(job: Job, other: Job) -> bool:
    """Whether the job ended as it would if the other's failure had cancelled it."""
    if other.conclusion != "failure" or not job.completed_at or not other.completed_at:
        return False
    return timedelta() <= job.completed_at - other.completed_at <= _FAIL_FAST_DELAY


def _interleaved(jobs: Sequence[Job], groups: Mapping[int, Hashable]) -> list[Job]:
    seen: Counter[Hashable] = Counter()
    places = {}
    for job in jobs:
        places[job.id] = seen[groups[job.id]]
        seen[groups[job.id]] += 1
    return sorted(jobs, key=lambda job: places[job.id])
