"""One target of an accelerator job, as a job of the rendered workflow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ci_matrix.plan.cells import Cell
from ci_matrix.plan.routing import Route
from ci_matrix.render import container as placement
from ci_matrix.render.guarded_steps import guarded_steps, secret_variables, unguarded_steps
from ci_matrix.render.notes import Notes
from ci_matrix.render.own_steps import DEFAULT_JOB_MINUTES, FINISH_ID, PREFLIGHT_ID, OwnSteps
from ci_matrix.render.yaml_text import Entries, entries, put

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
    container = placement.container(cells)
    if container is None:
        tree.pop("container", None)
    else:
        put(tree, "container", container, before=("services", "env", "defaults", "steps"))
    _add_env(tree, cells, notes)
    del tree["accelerator"]
    if any("windows" in label.lower() for each in cells if each.runs_on for label in each.runs_on.labels):
        message = f"{cell.job_id} runs on Windows, so it is routed, but gets neither preflight nor the guard"
        notes.warn("unguarded-job", cell.target.node, message, "limit its steps with timeout-minutes")
        put(tree, "steps", unguarded_steps(cell))
    else:
        _check_fit_for_own_steps(cell, own, notes)
        put(tree, "steps", [*own.opening(cells), *guarded_steps(cell, container, notes), *own.closing(cell)])
    return tree


def _tell_apart(tree: Entries, cell: Cell, notes: Notes) -> None:
    """Whatever the targets of one job would otherwise share."""
    node = cell.job.node
    if name := node.text_at("name"):
        put(tree, "name", f"{name.strip()} ({cell.name})")
    # In one group, the targets would cancel each other.
    if group := node.text_at("concurrency"):
        put(tree, "concurrency", f"{group.strip()}-{cell.name}")
    elif group := node.text_at("concurrency", "group"):
        concurrency = entries(node.get("concurrency"))
        put(concurrency, "group", f"{group.strip()}-{cell.name}")
        put(tree, "concurrency", concurrency)
    for step in node.items_at("steps"):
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
    if secrets := secret_variables(cell):
        added["CI_MATRIX_SECRETS"] = " ".join(secrets)
    if added:
        merged = entries(own)
        for name, value in added.items():
            put(merged, name, value)
        put(tree, "env", merged, before=("defaults", "steps"))


def _check_fit_for_own_steps(cell: Cell, own: OwnSteps, notes: Notes) -> None:
    job, workflow = cell.job.node, cell.workflow
    for step in job.items_at("steps"):
        if step.text_at("id") in (PREFLIGHT_ID, FINISH_ID):
            notes.refuse(step, f"the step id {step.text_at('id')!r} is one that render adds", "choose another")
    if not own.need_checkout:
        return
    permissions = job.get("permissions") or workflow.node.get("permissions")
    if permissions and permissions.shape == "map" and permissions.text_at("contents") not in ("read", "write"):
        message = f"in a private repository, {cell.job.id} lacks the permission to fetch ci-matrix's action"
        notes.warn("permissions", permissions, message, "add `contents: read`, or set `action: owner/repo@COMMIT`")
    if "workflow_call" in workflow.triggers:
        message = "a caller in another repository would not find ci-matrix's action, which is kept in this one"
        notes.warn(
            "reusable-workflow",
            workflow.node.entries["on"][0],
            message,
            "if there are such callers, set `action: owner/repo@COMMIT`",
        )
