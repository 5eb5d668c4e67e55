"""One file of workflows/, as the workflow that GitHub runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ci_matrix.plan.cells import Cell
from ci_matrix.plan.routing import Route
from ci_matrix.project.model import Job, Target, Workflow
from ci_matrix.render.conditions import aggregate, condition_of, jobs_after_skips, wants_aggregate
from ci_matrix.render.job import target_job
from ci_matrix.render.notes import Notes
from ci_matrix.render.own_steps import OwnSteps
from ci_matrix.render.yaml_text import Entries, Placed, comments_of, entries, put, write

_AFTER_IF = ("runs-on", "uses", "timeout-minutes", "strategy", "container", "env", "steps")


def workflow_text(
    workflow: Workflow,
    cells: Mapping[Target, Sequence[Cell]],
    routes: Mapping[Cell, Route],
    own: OwnSteps,
    notes: Notes,
) -> str:
    after_skips = jobs_after_skips(workflow)
    jobs: Entries = {}
    for job in workflow.jobs:
        placed = Placed(job.node, job.key, job.node)
        if not job.targets or job.calls_workflow:
            jobs[job.id] = _passed_through(job, placed, job.id in after_skips)
            continue
        for number, target in enumerate(job.targets):
            tree = target_job(cells[target], routes, own, notes)
            if condition := condition_of(job, target.keys.events, job.id in after_skips):
                put(tree, "if", condition, before=_AFTER_IF)
            jobs[cells[target][0].job_id] = Placed(tree, above=[""]) if number else replace(placed, value=tree)
        if job.is_split and wants_aggregate(workflow, job):
            jobs[job.id] = aggregate(job, [cells[target][0].job_id for target in job.targets])
    root = entries(workflow.node)
    put(root, "jobs", jobs)
    return write(root, workflow.node)


def _passed_through(job: Job, placed: Placed, follows_skips: bool) -> Placed:
    condition = condition_of(job, (), follows_skips)
    if not condition and not job.targets:
        return placed
    tree = entries(job.node)
    if condition:
        put(tree, "if", condition, before=_AFTER_IF)
    comments = comments_of(*job.node.entries["accelerator"]) if tree.pop("accelerator", None) else []
    return replace(placed, value=tree, above=comments)
