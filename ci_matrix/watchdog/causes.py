"""Decides which hits have one cause, and so share one issue. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_matrix.core.findings import Verdict
from ci_matrix.github.model import pool_labels
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.hits import Hit

# So many runners of a pool, or schedules of a repository, do not fail in the same way by chance.
_NO_COINCIDENCE = 3


class IssueKey(NamedTuple):
    key: str  # the same from night to night
    title: str


def causes_of(hits: Sequence[Hit], open_keys: Collection[str]) -> list[IssueKey]:
    """Gives each hit's cause. `open_keys` are those that have an open issue, which goes on collecting its hits."""
    pools = {pool_labels(hit.labels) for hit in hits if hit.verdict in (Verdict.STUCK_IN_QUEUE, Verdict.RUNNER_FAULT)}
    stuck = {pool_labels(hit.labels) for hit in hits if hit.verdict is Verdict.STUCK_IN_QUEUE}
    narrow = [_narrow(hit, stuck) for hit in hits]
    wide = [_wide(hit, stuck, pools) or own for hit, own in zip(hits, narrow, strict=True)]
    members: dict[str, set[str]] = defaultdict(set)
    for own, shared in zip(narrow, wide, strict=True):
        members[shared.key].add(own.key)
    joined = {key for key, own in members.items() if len(own) >= _NO_COINCIDENCE or key in own or key in open_keys}
    return [shared if shared.key in joined else own for own, shared in zip(narrow, wide, strict=True)]


def first_release_key(hit: Hit) -> str:
    """Gives the key of the issue that the first release would have opened for the hit."""
    return short_hash([hit.workflow, hit.subject, hit.verdict])


def _narrow(hit: Hit, stuck: Collection[frozenset[str]]) -> IssueKey:
    if hit.verdict is Verdict.STUCK_IN_QUEUE:
        return _outage(hit, _pool(hit, stuck))
    if hit.verdict is Verdict.RUNNER_FAULT and hit.runner:  # a dying machine fails in many ways
        return _cause(hit, hit.runner, "runner", hit.runner.lower())
    if hit.verdict in (Verdict.MISMATCH, Verdict.DRIFT):
        # A log's message may name no version, and then only the pool tells one host from another.
        pool = [] if re.search(r"\d\.\d", hit.cause) else sorted(pool_labels(hit.labels))
        return _cause(hit, hit.reason, hit.cause, *pool)
    # Nothing says why a job hung, so only the rows and shards of one job are taken to share a cause.
    title = " / ".join(filter(None, (hit.workflow_name, hit.subject)))
    return _cause(hit, title, hit.verdict, hit.workflow, re.sub(r"(?<![^\W_])\d+", "0", hit.subject))


def _wide(hit: Hit, stuck: Collection[frozenset[str]], pools: Collection[frozenset[str]]) -> IssueKey | None:
    if hit.verdict in (Verdict.MISSED, Verdict.DISABLED):
        return _cause(hit, "several workflows", hit.verdict)
    if hit.verdict is not Verdict.RUNNER_FAULT:
        return None
    if hit.runner_went_away:
        return _outage(hit, _pool(hit, stuck if any(each <= pool_labels(hit.labels) for each in stuck) else pools))
    pool = sorted(_pool(hit, pools))
    return _cause(hit, f"{hit.rule} on several runners of [{', '.join(pool)}]", hit.cause, *pool)


def _outage(hit: Hit, pool: frozenset[str]) -> IssueKey:
    labels = sorted(pool)
    return _cause(hit, f"the runners of [{', '.join(labels)}]" if labels else "a runner group", "pool", *labels)


def _pool(hit: Hit, pools: Collection[frozenset[str]]) -> frozenset[str]:
    """Where no runner with the label a100 works, none with a100 and large does either."""
    own = pool_labels(hit.labels)
    return min((pool for pool in pools if pool and pool <= own), key=lambda p: (len(p), sorted(p)), default=own)


def _cause(hit: Hit, title: str, *key: object) -> IssueKey:
    return IssueKey(short_hash(key), f"{hit.verdict}: {title}")
