"""Lists every accelerator job with its route, whoever wrote its workflow, and what each runner takes of them. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from ci_matrix.fleet.routing import Plan, Route, Router
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.observed import is_own_workflow
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.observed_rows import observed_requirements, selector_of
from ci_matrix.workflows.requirements import Requirement
from ci_matrix.workflows.runners import Fleet, Selector


@dataclass(frozen=True)
class RoutedJob:
    """A job, or some of its rows, with where it can go."""

    workflow: str  # its file
    name: str
    selector: Selector | None
    requirements: tuple[Requirement, ...]
    route: Route

    @property
    def title(self) -> str:
        repository, is_another, _ = self.workflow.partition("/.github/")
        return f"{f'{repository} ' if is_another else ''}{PurePosixPath(self.workflow).stem}: {self.name}"

    @property
    def software(self) -> str:
        return list_software(self.requirements)


def list_software(requirements: Iterable[Requirement]) -> str:
    """Returns a list like `cuda 12.4, cuda 12.8`."""
    return ", ".join(dict.fromkeys(str(each.software) for each in requirements if each.software))


def cell_jobs(plan: Plan) -> Iterator[RoutedJob]:
    """Yields the cells of workflows/: one job for each place where a cell can land."""
    for cell, branches in plan.branches.items():
        for selector, route in branches.items():
            yield RoutedJob(cell.workflow.file, cell.title, selector, cell.requirements[selector], route)


def other_jobs(project: Project, hand_written: Iterable[FoundJob]) -> list[RoutedJob]:
    """Returns the jobs that render does not write, each with its route."""
    router = Router(Fleet.of(project), project.team_rules)
    return [
        RoutedJob(*job, router.route(job.selector, job.requirements or (Requirement(),), False))
        for job in dict.fromkeys(unrendered_jobs(project, hand_written))
    ]


class UnrenderedJob(NamedTuple):
    """One way in which a job that render does not write can run."""

    workflow: str
    name: str
    selector: Selector | None
    requirements: tuple[Requirement, ...]


def unrendered_jobs(project: Project, hand_written: Iterable[FoundJob]) -> Iterator[UnrenderedJob]:
    """Yields these jobs, and then those that `sync` saw in other repositories."""
    for job in hand_written:
        for variant in job.variants:
            yield UnrenderedJob(job.workflow.source.name, job.id, variant.selector, variant.requirements)
    of_others = {path: jobs for path, jobs in (project.observed or {}).items() if not is_own_workflow(path)}
    for path, jobs in of_others.items():
        for name, runs in jobs.items():
            for run in (run for run in runs if run.kind or run.software):
                yield UnrenderedJob(path, name, selector_of(run), tuple(observed_requirements(run, project.images)))


@dataclass
class RunnerUse:
    """What one runner is sent."""

    takes: list[str] = field(default_factory=list)  # the jobs' titles
    cannot_run: list[str] = field(default_factory=list)  # such as `cuda 13.0 (nightly: tests)`


def runner_uses(runners: Sequence[Runner], jobs: Iterable[RoutedJob]) -> dict[Runner, RunnerUse]:
    """Returns, for each runner, the jobs that it can take, and those that ask for its labels and do not fit it."""
    takes: dict[Runner, dict[str, None]] = {runner: {} for runner in runners}
    cannot_run: dict[Runner, dict[str, None]] = {runner: {} for runner in runners}
    # A job's rows count once.
    for title, route in dict.fromkeys((job.title.partition(" (")[0], job.route) for job in jobs):
        for runner in route.reached:
            takes[runner][title] = None
        for (requirement, finding), some in route.misfits.items():
            for runner in some:
                cannot_run[runner][f"{finding.software or finding.subject or requirement.title} ({title})"] = None
    return {runner: RunnerUse(list(takes[runner]), list(cannot_run[runner])) for runner in runners}
