"""One file of workflows/, as the workflow that GitHub runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan
from ci_matrix.project.model import AcceleratorJob, Target, Workflow
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.concurrency import SharedGroups, give_own_group
from ci_matrix.render.conditions import aggregate, condition_of, jobs_after_skips, wants_aggregate
from ci_matrix.render.control import control_runs_on
from ci_matrix.render.job import target_job
from ci_matrix.render.notes import Notes
from ci_matrix.render.own_steps import OwnSteps
from ci_matrix.render.yaml_text import Entries, Placed, comments_of, entries, put, write

_AFTER_IF = ("runs-on", "uses", "timeout-minutes", "strategy", "container", "env", "steps")


class WorkflowWriter:
    def __init__(self, plan: Plan, hand_written: Iterable[Node]) -> None:
        self.notes = Notes()
        self._plan, self._own = plan, OwnSteps(plan)
        self._groups = SharedGroups(chain((workflow.node for workflow in plan.project.workflows), hand_written))
        self._cells: dict[Target, list[Cell]] = {}
        for cell in plan.routes:
            self._cells.setdefault(cell.target, []).append(cell)

    def text(self, workflow: Workflow) -> str:
        after_skips = jobs_after_skips(workflow)
        jobs: Entries = {}
        for job in workflow.jobs:
            if not job.targets or job.calls_workflow:
                jobs[job.id] = _passed_through(job, job.id in after_skips)
                continue
            targets = self._target_jobs(workflow, job, job.id in after_skips)
            jobs |= targets
            if job.is_split and wants_aggregate(workflow, job):
                jobs[job.id] = aggregate(job, list(targets), control_runs_on(self._plan.project))
        root = entries(workflow.node)
        put(root, "jobs", jobs)
        return write(root, workflow.node)

    def _target_jobs(self, workflow: Workflow, job: AcceleratorJob, follows_skips: bool) -> Entries:
        take_turns = job.is_split and self._groups.is_shared(workflow.node, job.node)
        jobs: Entries = {}
        for target in job.targets:
            cells, earlier = self._cells[target], list(jobs) if take_turns else []
            tree = target_job(cells, self._plan.routes, self._own, self.notes)
            if job.is_split and not take_turns:
                give_own_group(tree, job.node, cells[0].name)
            if earlier:
                put(tree, "needs", (*job.needs, *earlier), before=("if", *_AFTER_IF))
            if condition := condition_of(job, target.keys.events, follows_skips, earlier):
                put(tree, "if", condition, before=_AFTER_IF)
            jobs[cells[0].job_id] = Placed(tree, above=[""]) if jobs else Placed(tree, job.key, job.node)
        return jobs


def _passed_through(job: AcceleratorJob, follows_skips: bool) -> Placed:
    placed = Placed(job.node, job.key, job.node)
    condition = condition_of(job, (), follows_skips)
    if not condition and not job.targets:
        return placed
    tree = entries(job.node)
    if condition:
        put(tree, "if", condition, before=_AFTER_IF)
    comments = comments_of(*job.node.entries["accelerator"]) if tree.pop("accelerator", None) else []
    return replace(placed, value=tree, above=comments)
