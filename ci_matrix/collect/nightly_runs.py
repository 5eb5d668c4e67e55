"""Lists the nightly runs of the last nights, however many other runs the repository has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import takewhile

from ci_matrix.collect.failures import PartialFailures
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import UnreachableError
from ci_matrix.github.model import Run
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.render.files import WATCHDOG_FILE

_LONGEST_LIST = 1000  # GitHub ends a filtered list there
_PUNCTUAL = timedelta(days=1)


def nightly_runs(
    github: GitHub, keys: WatchdogKeys, failures: PartialFailures, since: datetime, now: datetime
) -> list[Run]:
    """Gives the scheduled runs, and those of `watchdog.include` on the default branch, newest first."""

    def is_shown(path: str) -> bool:
        return not path.endswith(f"/{WATCHDOG_FILE}") and not keys.excludes(path)

    def is_nightly(run: Run) -> bool:
        is_included = keys.includes(run.path) and run.is_trusted(github.repository.default_branch)
        return run.created_at >= since and is_shown(run.path) and (run.event == "schedule" or is_included)

    until = now + timedelta(days=1)  # this machine's clock may be behind
    try:
        listed = list(_one_list(github, None, since, until, event="schedule"))
        is_cut = len(listed) == _LONGEST_LIST
    except UnreachableError:  # each workflow's own list holds the same
        listed, is_cut = [], True
    sizes = Counter(run.workflow_id for run in listed)
    workflows = []
    with failures.attempt("list the workflows, and so find all their nightly runs"):
        workflows = github.workflows() if is_cut or keys.include else []
    # A workflow that runs every few minutes comes last, so that it cannot use up the others' requests.
    for workflow in sorted((each for each in workflows if is_shown(each.path)), key=lambda each: sizes[each.id]):
        with failures.attempt(f"list the runs of {workflow.path}"):
            if keys.includes(workflow.path):
                listed += _all_lists(github, workflow.id, since, until, branch=github.repository.default_branch)
            elif is_cut:
                listed += _all_lists(github, workflow.id, since, until, event="schedule")
    latest = {run.workflow_id: run for run in sorted(filter(is_nightly, listed), key=lambda run: run.created_at)}
    # Filtered lists can be days out of date, so only one with no filter can show that a workflow has stopped.
    for run in (run for run in latest.values() if now - run.created_at > _PUNCTUAL):
        with failures.attempt(f"list the runs of {run.path}"):
            listed += github.runs(run.workflow_id)
    runs = {run.id: run for run in listed if is_nightly(run)}
    return sorted(runs.values(), key=lambda run: (run.created_at, run.id), reverse=True)


def _all_lists(github: GitHub, workflow_id: int, since: datetime, until: datetime, **filters: str) -> Iterator[Run]:
    """Where GitHub has cut a list off, it asks for another that ends where that one did."""
    while True:
        listed = list(_one_list(github, workflow_id, since, until, **filters))
        yield from listed
        if len(listed) < _LONGEST_LIST or listed[-1].created_at >= until:
            return
        until = listed[-1].created_at


def _one_list(
    github: GitHub, workflow_id: int | None, since: datetime, until: datetime, **filters: str
) -> Iterator[Run]:
    created = "..".join(f"{time:%Y-%m-%dT%H:%M:%SZ}" for time in (since, until))
    listed = github.runs(workflow_id, pages=_LONGEST_LIST // 100, created=created, **filters)
    return takewhile(lambda run: run.created_at >= since, listed)
