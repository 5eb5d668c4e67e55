"""Renders a routed project in memory: each file of workflows/ as the workflow that GitHub runs.

A workflow is copied as typed, but for its accelerator jobs. Each target of one becomes a job, which gets its runner and
container (placement.py), ci-matrix's steps (own_steps.py), and the guard (guarded_steps.py). Where there are several
targets, split_jobs.py keeps the meaning of `if`, `needs` and `concurrency`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan
from ci_matrix.project.load import SETTINGS_FILE, WORKFLOWS
from ci_matrix.project.model import AcceleratorJob, Project, Target, Workflow
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render import placement, split_jobs
from ci_matrix.render.actions import action_copy
from ci_matrix.render.guarded_steps import guarded_steps, secret_variables, unguarded_steps
from ci_matrix.render.output import WATCHDOG_FILE, hand_written, output_path, with_header
from ci_matrix.render.own_steps import DEFAULT_JOB_MINUTES, OwnSteps, clashing_steps
from ci_matrix.render.prerequisites import fetch_warnings, kubernetes_notes
from ci_matrix.render.watchdog import watchdog_workflow
from ci_matrix.render.yaml_text import Entries, Flow, Placed, comments_of, entries, put, write
from ci_matrix.workflows.guarding import runs_on_windows

MAX_WORKFLOW_BYTES = 512_000  # GitHub starts no run of a larger file, and does not say so

# A key that render adds goes before the first of these, which is where a person would write it.
_AFTER_IF = ("runs-on", "uses", "timeout-minutes", "strategy", "container", "env", "steps")
_AFTER_RUNS_ON = ("accelerator", "strategy", "container", "services", "env", "defaults", "steps")


def render(plan: Plan) -> tuple[dict[str, bytes], list[Finding]]:
    """Returns every rendered file by its path from the project's root, and render's own warnings.

    It raises on what GitHub would reject or silently drop.
    """
    project = plan.project
    _check_output_folder(project)
    renderer = _Renderer(plan)
    files = {output_path(project, workflow): renderer.workflow(workflow) for workflow in project.workflows}
    # A job is rendered once for each target, so the same thing can be said of it several times.
    if renderer.problems:
        raise BadInputError(*dict.fromkeys(renderer.problems))
    if project.settings.watchdog.enabled:
        files[f"{project.settings.output}/{WATCHDOG_FILE}"] = with_header(SETTINGS_FILE, watchdog_workflow(project))
    if files:
        files |= action_copy(project)
    return files, list(dict.fromkeys(renderer.findings))


def _check_output_folder(project: Project) -> None:
    root, output, node = project.root, project.settings.output, project.settings_node.get("output")
    if (root / output).resolve() in [(root / name).resolve() for name in (WORKFLOWS, project.settings.runners_dir, "")]:
        cause, fix = f"the output folder {output} is where the project's own files are", "choose another folder"
        raise BadInputError(node.problem(cause, fix) if node else Problem(cause, fix))


class _Renderer:
    """Renders a plan's workflows, and collects what there is to say of them. `cells` are the rows of one target."""

    def __init__(self, plan: Plan) -> None:
        self.findings: list[Finding] = []
        self.problems: list[Problem] = []
        self._project, self._routes, self._own_steps = plan.project, plan.routes, OwnSteps(plan)
        self._cells: dict[Target, list[Cell]] = {}
        for cell in plan.routes:
            self._cells.setdefault(cell.target, []).append(cell)

    @cached_property
    def _groups(self) -> dict[Node, split_jobs.GroupName]:
        """Reads the repository's other workflows on first use, since few projects split a job that has a group."""
        sources = [workflow.node for workflow in self._project.workflows]
        return split_jobs.concurrency_groups([*sources, *hand_written(self._project)])

    def workflow(self, workflow: Workflow) -> bytes:
        after_skips = split_jobs.jobs_after_skips(workflow)
        jobs: Entries = {}
        for job in workflow.jobs:
            if not job.targets or job.calls_workflow:
                jobs[job.id] = _passed_through(job, job.id in after_skips)
                continue
            targets = self._target_jobs(job, job.id in after_skips)
            jobs |= targets
            if split_jobs.needs_aggregate(workflow, job):
                jobs[job.id] = split_jobs.aggregate(job, list(targets), placement.control_runs_on(self._project))
        root = entries(workflow.node)
        put(root, "jobs", jobs)
        data = with_header(workflow.file, write(root, workflow.node))
        if len(data) > MAX_WORKFLOW_BYTES:
            cause = f"it renders to {len(data):,} bytes, and GitHub ignores a workflow of over {MAX_WORKFLOW_BYTES:,}"
            self.problems.append(workflow.node.problem(cause, "split it, or use fewer targets"))
        if PurePosixPath(workflow.file).name == WATCHDOG_FILE:
            self.problems.append(workflow.node.problem("the watchdog's workflow has this name", "rename the file"))
        return data

    def _target_jobs(self, job: AcceleratorJob, follows_skips: bool) -> Entries:
        """Returns a job for each target, by its id. The first keeps the comments of the source's job."""
        take_turns = (
            job.is_split and "concurrency" in job.node.entries and split_jobs.shares_group(job.node, self._groups)
        )
        jobs: Entries = {}
        for target in job.targets:
            cells = self._cells[target]
            tree = self._target_job(cells)
            if job.is_split and not take_turns:
                split_jobs.give_own_group(tree, job.node, cells[0].name)
            earlier = list(jobs) if take_turns else []
            if earlier:
                put(tree, "needs", (*job.needs, *earlier), before=("if", *_AFTER_IF))
            if condition := split_jobs.condition_of(job, target.keys.events, follows_skips, earlier):
                put(tree, "if", condition, before=_AFTER_IF)
            jobs[cells[0].job_id] = Placed(tree, above=[""]) if jobs else Placed(tree, job.key, job.node)
        return jobs

    def _target_job(self, cells: Sequence[Cell]) -> Entries:
        cell, job = cells[0], cells[0].job
        tree = entries(job.node)
        if job.is_split:
            if name := job.node.text_at("name"):
                put(tree, "name", f"{name.strip()} ({cell.name})")
            self.findings += split_jobs.artifact_warnings(job)
        put(tree, "runs-on", placement.runs_on(cells, self._routes), before=_AFTER_RUNS_ON)
        if not job.node.text_at("timeout-minutes"):
            put(tree, "timeout-minutes", DEFAULT_JOB_MINUTES, before=_AFTER_RUNS_ON)
        container = placement.container(cells, self._routes)
        if container is None:
            tree.pop("container", None)
        else:
            put(tree, "container", container, before=("services", "env", "defaults", "steps"))
        self._add_env(tree, cells)
        del tree["accelerator"]
        selectors = [selector for each in cells for selector in each.requirements]
        if runs_on_windows(cell.workflow.node, job.node, selectors):
            message = f"{cell.job_id} runs on Windows, so it is routed, but gets neither preflight nor the guard"
            fix = "limit its steps with timeout-minutes"
            self.findings.append(cell.target.node.finding("unguarded-job", Verdict.WARN, message, fix))
            put(tree, "steps", unguarded_steps(job.node.items_at("steps")))
        else:
            self._add_steps(tree, cells)
        if container is not None:
            self.findings += kubernetes_notes(cells, self._routes, self._own_steps.must_fetch(job))
        return tree

    def _add_env(self, tree: Entries, cells: Sequence[Cell]) -> None:
        cell = cells[0]
        added: dict[str, Any] = dict(cell.target.env)
        if cell.job.is_split:
            added["CI_MATRIX_TARGET"] = cell.name
        if not cell.target.keys.container and (image := placement.image_of(cells)):
            added["CI_MATRIX_IMAGE"] = image
        own = cell.job.node.get("env")
        if own and own.text:
            if added:
                cause = "this job's env is one expression, to which a target's variables cannot be added"
                self.problems.append(own.problem(cause, "write it as a map"))
            return
        if cell.target.keys.upload_output and (secrets := secret_variables(cell)):
            added["CI_MATRIX_SECRETS"] = " ".join(secrets)
        if added:
            merged = entries(own)
            for name, value in added.items():
                put(merged, name, value)
            is_short = list(merged) == ["CI_MATRIX_SECRETS"] and not own
            put(tree, "env", Flow(merged) if is_short else merged, before=("defaults", "steps"))

    def _add_steps(self, tree: Entries, cells: Sequence[Cell]) -> None:
        """Puts ci-matrix's steps around the job's own, and the guard on those between."""
        cell, job, own = cells[0], cells[0].job, self._own_steps
        self.problems += clashing_steps(job)
        if own.must_fetch(job):
            self.findings += fetch_warnings(cell)
        first = own.position(job)
        steps, shell = guarded_steps(cell, first, "container" in tree, self.findings)
        if shell:
            defaults, run = entries(job.node.get("defaults")), entries(job.node.get("defaults", "run"))
            put(run, "shell", shell)
            put(defaults, "run", run)
            put(tree, "defaults", defaults if "defaults" in tree else Flow(run=Flow(run)), before=("steps",))
        later = steps[first + 1 :] if job.action_step else steps[first:]  # the opening holds the job's own step
        put(tree, "steps", [*steps[:first], *own.opening(cells), *later, *own.closing(cell)])


def _passed_through(job: AcceleratorJob, follows_skips: bool) -> Placed:
    """Returns a job that render does not place: as typed, less its `accelerator:` block, and with any new `if:`."""
    condition = split_jobs.condition_of(job, (), follows_skips)
    if not condition and not job.targets:
        return Placed(job.node, job.key, job.node)
    tree = entries(job.node)
    if condition:
        put(tree, "if", condition, before=_AFTER_IF)
    comments = comments_of(*job.node.entries["accelerator"]) if tree.pop("accelerator", None) else []
    return Placed(tree, job.key, job.node, above=comments)
