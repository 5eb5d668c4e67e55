"""One target of an accelerator job, as a job of the rendered workflow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Route
from ci_matrix.project.steps import steps_of
from ci_matrix.render import container as placement
from ci_matrix.render.action_inputs import DEFAULT_JOB_MINUTES
from ci_matrix.render.guarded_steps import guarded_steps, unguarded_steps
from ci_matrix.render.notes import Notes
from ci_matrix.render.own_steps import FETCH_ID, FINISH_ID, PREFLIGHT_ID, OwnSteps
from ci_matrix.render.pitfalls import warn_of_fetching, warn_of_kubernetes
from ci_matrix.render.secrets import secret_variables
from ci_matrix.render.yaml_text import Entries, Flow, entries, put
from ci_matrix.workflows.guarding import runs_on_windows

_LATE_KEYS = ("strategy", "container", "services", "env", "defaults", "steps")


def target_job(cells: Sequence[Cell], routes: Mapping[Cell, Route], own: OwnSteps, notes: Notes) -> Entries:
    """`cells` are the rows of one target."""
    cell = cells[0]
    node = cell.job.node
    tree = entries(node)
    if cell.job.is_split:
        _tell_apart(tree, cell, notes)
    put(tree, "runs-on", placement.runs_on(cells, routes), before=("accelerator", *_LATE_KEYS))
    if not node.text_at("timeout-minutes"):
        put(tree, "timeout-minutes", DEFAULT_JOB_MINUTES, before=("accelerator", *_LATE_KEYS))
    container = placement.container(cells, routes)
    if container is None:
        tree.pop("container", None)
    else:
        put(tree, "container", container, before=("services", "env", "defaults", "steps"))
    _add_env(tree, cells, notes)
    del tree["accelerator"]
    if runs_on_windows(cell.workflow.node, node, [selector for each in cells for selector in each.wants]):
        message = f"{cell.job_id} runs on Windows, so it is routed, but gets neither preflight nor the guard"
        notes.warn("unguarded-job", cell.target.node, message, "limit its steps with timeout-minutes")
        put(tree, "steps", unguarded_steps(cell))
    else:
        _add_own_steps(tree, cells, own, notes)
    if container is not None:
        warn_of_kubernetes(cells, routes, own.need_checkout(cell.job), notes)
    return tree


def _tell_apart(tree: Entries, cell: Cell, notes: Notes) -> None:
    """Whatever the targets of one job would otherwise share."""
    node = cell.job.node
    if name := node.text_at("name"):
        put(tree, "name", f"{name.strip()} ({cell.name})")
    for step in steps_of(node):
        is_upload = (step.text_at("uses") or "").startswith("actions/upload-artifact@")
        artifact = step.text_at("with", "name") or ""
        if is_upload and not any(word in artifact for word in ("env.", "github.job", "steps.", "runner.name")):
            message = "each target uploads this artifact under one name, and GitHub takes only the first"
            notes.warn("artifact-name", step, message, "put ${{ env.CI_MATRIX_TARGET }} in its name")


def _add_env(tree: Entries, cells: Sequence[Cell], notes: Notes) -> None:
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
            notes.refuse(own, cause, "write it as a map")
        return
    if cell.target.keys.upload_output and (secrets := secret_variables(cell)):
        added["CI_MATRIX_SECRETS"] = " ".join(secrets)
    if added:
        merged = entries(own)
        for name, value in added.items():
            put(merged, name, value)
        is_short = list(merged) == ["CI_MATRIX_SECRETS"] and not own
        put(tree, "env", Flow(merged) if is_short else merged, before=("defaults", "steps"))


def _add_own_steps(tree: Entries, cells: Sequence[Cell], own: OwnSteps, notes: Notes) -> None:
    cell, job = cells[0], cells[0].job.node
    use = cell.job.action_use
    for step in steps_of(job):
        if step.text_at("id") in ((FINISH_ID,) if use else (FETCH_ID, PREFLIGHT_ID, FINISH_ID)):
            notes.refuse(step, f"the step id {step.text_at('id')!r} is one that render adds", "choose another")
    if use and use.start not in job.items_at("steps"):
        notes.refuse(use.start, "ci-matrix's action is in a `parallel:` group", "put it before the group")
    if own.need_checkout(cell.job):
        warn_of_fetching(cell, notes)
    first = own.position(cell.job)
    steps, shell = guarded_steps(cell, first, "container" in tree, notes)
    if shell:
        defaults, run = entries(job.get("defaults")), entries(job.get("defaults", "run"))
        put(run, "shell", shell)
        put(defaults, "run", run)
        put(tree, "defaults", defaults if job.get("defaults") else Flow(run=Flow(shell=shell)), before=("steps",))
    later = steps[first + 1 if use else first :]  # the opening holds the job's own step
    put(tree, "steps", [*steps[:first], *own.opening(cells), *later, *own.closing(cell)])
