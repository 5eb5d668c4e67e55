"""Works out what ci-matrix.observed.json should say, from the jobs that were read and what it says now. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timezone

from ci_matrix.core.labels import pool_pattern
from ci_matrix.project.observed import ObservedJobs, ObservedRun, Origin
from ci_matrix.sync.reading import Execution
from ci_matrix.sync.sighting import Sighting
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import VENDORS, kind_hinted, stated_software

_RUNS_WITHOUT_A_REPEAT = 3  # after which a label that looks like any other is taken to be made for its run
_FAILED_RUNS = 3  # with no pass among them, after which an earlier pass no longer shows forward compatibility

HostOf = Callable[[Execution], Host | None]


def with_lasting_labels(executions: Sequence[Execution], written: str) -> list[Execution]:
    """Returns the executions, with one lasting label in place of those that a job makes up for each run.

    An action that starts a cloud machine does that. `written` is the text of the workflows, which has no such label.
    """
    runs_of_label: dict[str, set[int]] = defaultdict(set)
    for one in executions:
        for label in one.labels:
            runs_of_label[label].add(one.run.id)
    new = {label for label, runs in runs_of_label.items() if len(runs) == 1 and label not in written}
    runs_with_new: dict[object, set[int]] = defaultdict(set)
    for one in executions:
        runs_with_new[one.key].update([one.run.id] if new.intersection(one.labels) else [])

    def lasting(one: Execution) -> Iterator[str]:
        never_repeats = len(runs_with_new[one.key]) >= _RUNS_WITHOUT_A_REPEAT
        stem = one.workflow.rpartition("/")[2].rpartition(".")[0]
        for label in one.labels:
            is_made_up = label in new and (never_repeats or _looks_random(label, one))
            yield f"started-by-{stem}-for-{one.job_id}" if is_made_up else label

    return [replace(one, labels=tuple(dict.fromkeys(lasting(one)))) for one in executions]


def _looks_random(label: str, one: Execution) -> bool:
    """Says whether a label holds a long number or hash, or is like `x7k2p`, as one word that finds a new machine is."""
    if re.search(r"(?=[a-f]*[0-9])[0-9a-f]{8}", label):
        return True
    name = one.job.runner_name
    finds_new_machine = len(one.labels) == 1 and len(label) == 5 and pool_pattern(name) and label not in name
    is_word = re.fullmatch(r"[a-z0-9]{5,}", label) and not kind_hinted("label", label)
    return bool(is_word and (finds_new_machine or re.search(r"[0-9][a-z]", label)))


def observed_jobs(executions: Sequence[Execution], before: ObservedJobs, host_of: HostOf) -> ObservedJobs:
    """Returns `before`, with what has changed since. A job that was not read keeps its entry.

    `host_of` gives the recorded host of a job whose own log does not show it.
    """
    by_job: dict[tuple[str, str], list[Execution]] = defaultdict(list)
    for one in sorted(executions, key=lambda one: (one.run.order, one.job.id), reverse=True):
        if one.job_id:
            by_job[one.workflow, one.job_id].append(one)
    workflows = {path: dict(jobs) for path, jobs in before.items()}
    for (path, job_id), own in by_job.items():
        if runs := _runs_of_job(own, before.get(path, {}).get(job_id, ()), host_of):
            workflows.setdefault(path, {})[job_id] = runs
    return workflows


def _runs_of_job(
    executions: Sequence[Execution], before: Sequence[ObservedRun], host_of: HostOf
) -> tuple[ObservedRun, ...]:
    """Returns one entry for each way in which the rows of the job's latest run ran. `executions` are newest first."""
    by_name: dict[str, list[Execution]] = defaultdict(list)
    for one in executions:
        by_name[one.job.name].append(one)
    alike: dict[object, list[ObservedRun]] = defaultdict(list)
    for name, own in sorted(by_name.items()):
        if own[0].run is executions[0].run and (run := _run_of_row(name, own, before, host_of)):
            alike[_facts(run)].append(run)
    has_passed = any(one.has_passed for one in executions)
    keeps_failing = not has_passed and len({one.run.id for one in executions}) >= _FAILED_RUNS
    runs = []
    for facts, same in alike.items():
        earlier = [run for run in before if _facts(run) == facts]
        drivers = {each for run in (*same, *earlier) for each in run.forward_compatible}
        changes = {
            "date": min(run.date for run in earlier) if earlier else max(run.date for run in same),
            "forward_compatible": () if keeps_failing else tuple(sorted(drivers)),
            "differs_by_host": any(run.differs_by_host for run in same),
            "names": tuple(name for run in same for name in run.names) if len(alike) > 1 else (),
        }
        runs.append(same[0].model_copy(update=changes))
    return tuple(runs)


def _facts(run: ObservedRun) -> object:
    return run.place, run.kind, run.software


def _run_of_row(
    name: str, executions: Sequence[Execution], before: Sequence[ObservedRun], host_of: HostOf
) -> ObservedRun | None:
    """Returns how one row last ran. What a job did not get far enough to show is taken from earlier nights."""
    latest = executions[0]
    run = ObservedRun(
        date=latest.began.astimezone(timezone.utc).date(),
        labels=latest.labels,
        group=None if latest.labels else latest.job.runner_group_name or None,
        names=(name,),
    )
    earlier = next((each for each in before if name in each.names or not each.names), None)
    if not latest.sighting:
        return earlier and earlier.model_copy(update={"names": (name,)})
    seen = latest.sighting
    older = [each.sighting for each in executions[1:] if each.sighting and not latest.has_passed]
    is_same_place = bool(earlier and earlier.place == run.place)
    for other in (*older, *([Sighting(software=earlier.software)] if earlier and is_same_place else [])):
        # A cached environment or image prints nothing. But with another image, the old wheels are gone.
        if not seen.has_wheels and seen.images <= other.images and (other.has_wheels or not seen.software):
            seen = other
    kind = next(
        (each.host.kind for each in executions if each.host), earlier.kind if earlier and is_same_place else None
    )
    drivers = [driver for each in executions if (driver := _forward_compatible_driver(each, seen, host_of))]
    facts = {"kind": kind, "software": seen.software, "forward_compatible": tuple(drivers)}
    return run.model_copy(update={**facts, "differs_by_host": _differs_by_host(executions)})


def _differs_by_host(executions: Sequence[Execution]) -> bool:
    """Says whether a row last passed with other wheels on another runner and driver, as one that picks its build does.

    A bump that has reached only one of the two looks the same, until the job next runs on the other.
    """
    last_on_driver = {one.host.driver: one for one in reversed(executions) if one.host and one.host.driver}
    latest = executions[0]
    if not (latest.has_passed and latest in last_on_driver.values() and _wheel_releases(latest)):
        return False
    elsewhere = (one for one in last_on_driver.values() if one.job.runner_name != latest.job.runner_name)
    return any(one.has_passed and _wheel_releases(one) - _wheel_releases(latest) for one in elsewhere)


def _wheel_releases(one: Execution) -> set[str | None]:
    return {each.release for each in (one.sighting.software if one.sighting else ()) if each.origin is Origin.WHEEL}


def _forward_compatible_driver(one: Execution, seen: Sighting, host_of: HostOf) -> str | None:
    """Returns the host's driver if the job passed on it with these wheels, which only forward compatibility can run."""
    if not (one.has_passed and one.sighting and one.sighting.software == seen.software) or one.sighting.is_refused:
        return None
    host = one.host if one.host and one.host.driver else host_of(one)
    if not host:
        return None
    wheels = (stated_software(each.release) for each in seen.software if each.origin is Origin.WHEEL)
    releases = (wheel.release for wheel in wheels if wheel and wheel.release and wheel.kind == host.kind)
    return host.driver if any(VENDORS[host.kind].judge_without_compat(each, host) for each in releases) else None
