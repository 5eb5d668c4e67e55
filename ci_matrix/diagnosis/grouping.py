"""Decides which results have one cause, and so share an issue, or a heading on the fleet page. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.core.labels import pool_labels
from ci_matrix.diagnosis.model import COMPARED, HUNG_PLACE, JobResult, without_row

# The runner left, which says less about the machine than a fault that was found on it.
RUNNER_WENT_AWAY = ("runner-lost", "runner-stopped")

# So many runners of a pool, or schedules of a repository, do not fail in the same way by chance.
_NO_COINCIDENCE = 3
# Shards that all hang on one broken driver do so in as many tests.
_HANGS_OF_ONE_JOB = 5

_Pool = frozenset[str]


class CauseGroup(NamedTuple):
    """Names the results that have one cause."""

    key: str  # the same from night to night; issues store it, so it must not change
    title: str


def group_by_cause(results: Sequence[JobResult], open_keys: Collection[str] = ()) -> list[CauseGroup]:
    """Returns the group of each result.

    Each has a narrow group, such as its runner's. Three of those join in a wide one, such as their pool's. So does any
    whose wide group is among `open_keys`, since an open issue goes on collecting. Hangs in different tests or
    places stay apart, unless one job has many.
    """
    stuck = {pool_labels(each.labels) for each in results if each.verdict is Verdict.STUCK_IN_QUEUE}
    troubled = stuck | {pool_labels(each.labels) for each in results if each.verdict is Verdict.RUNNER_FAULT}
    narrow = [_narrow(each, stuck) for each in results]
    wide = [_wide(each, stuck, troubled) or own for each, own in zip(results, narrow, strict=True)]
    members: dict[str, set[str]] = defaultdict(set)
    for own, shared in zip(narrow, wide, strict=True):
        members[shared.key].add(own.key)

    def joins(result: JobResult, key: str) -> bool:
        if result.verdict is Verdict.HUNG:
            return len(members[key]) >= _HANGS_OF_ONE_JOB
        return len(members[key]) >= _NO_COINCIDENCE or key in members[key] or key in open_keys

    return [shared if joins(each, shared.key) else own for each, own, shared in zip(results, narrow, wide, strict=True)]


def _narrow(result: JobResult, stuck: Collection[_Pool]) -> CauseGroup:
    cause = result.cause
    if cause.verdict is Verdict.STUCK_IN_QUEUE:
        return _outage(result, _widest_pool(result, stuck))
    if cause.verdict is Verdict.RUNNER_FAULT and result.runner:  # a dying machine fails in many ways
        return _group(result, result.place, "runner", (result.place if result.node else result.runner).lower())
    if cause.verdict in COMPARED:
        # Where no version is named, as in most logs, only the pool tells one host from another.
        facts = dict(cause.facts)
        names_a_version = "software" in facts or facts.get("subject") in ("driver", "firmware")
        pool = [] if names_a_version else sorted(pool_labels(result.labels))
        return _group(result, cause.reason, cause.key, *pool)
    workflow = result.workflow_id or result.workflow  # a saved record has no id
    if cause.verdict is Verdict.FAILED:
        # A test or an exception is one cause everywhere, but unrelated workflows can meet one rule.
        return _group(result, cause.reason, cause.key, None if cause.detail else workflow)
    if cause.hung_in:
        # Any project's scripts have a `main`, so a place is one cause only within a workflow.
        return _group(result, cause.hung_in, cause.key, *([workflow] if cause.detail.startswith(HUNG_PLACE) else []))
    return _of_job(result)


def _of_job(result: JobResult) -> CauseGroup:
    """Returns the group of a job's rows and shards, which are taken to share a cause where nothing says more."""
    job, workflow = without_row(result.name), result.workflow_id or result.workflow
    title = f"{result.workflow} / {job}" if result.workflow and job else result.workflow or job
    return _group(result, title, result.verdict, workflow, re.sub(r"(?<![^\W_])\d+", "0", job))


def _wide(result: JobResult, stuck: Collection[_Pool], troubled: Collection[_Pool]) -> CauseGroup | None:
    cause = result.cause
    if cause.verdict in (Verdict.MISSED, Verdict.DISABLED):
        return _group(result, "several workflows", cause.verdict)
    if cause.verdict is Verdict.HUNG:
        return _of_job(result)
    if cause.verdict is not Verdict.RUNNER_FAULT:
        return None
    if cause.rule in RUNNER_WENT_AWAY:
        has_stuck_jobs = any(pool <= pool_labels(result.labels) for pool in stuck)
        return _outage(result, _widest_pool(result, stuck if has_stuck_jobs else troubled))
    pool = sorted(_widest_pool(result, troubled))
    return _group(result, f"{cause.rule} on several runners of [{', '.join(pool)}]", cause.key, *pool)


def _outage(result: JobResult, pool: _Pool) -> CauseGroup:
    labels = sorted(pool)
    return _group(result, f"the runners of [{', '.join(labels)}]" if labels else "a runner group", "pool", *labels)


def _widest_pool(result: JobResult, pools: Collection[_Pool]) -> _Pool:
    """Returns the widest of these pools that holds the job's: if no `a100` works, no `a100, large` does either."""
    own = pool_labels(result.labels)
    holding = (pool for pool in pools if pool and pool <= own)
    return min(holding, key=lambda pool: (len(pool), sorted(pool)), default=own)


def _group(result: JobResult, title: str, *key: object) -> CauseGroup:
    return CauseGroup(short_hash(key), f"{result.verdict}: {title}")
