"""The steps that render adds to a job: the action before the user's steps, and the run record after them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan
from ci_matrix.project.model import AcceleratorJob
from ci_matrix.project.steps import is_in_background, leaves_steps_running, ungrouped
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.action_inputs import ActionInputs
from ci_matrix.render.pins import CHECKOUT, UPLOAD, own_action, pin_of
from ci_matrix.render.yaml_text import Entries, Flow, Placed, comments_of, entries, put

FETCH_ID, PREFLIGHT_ID, FINISH_ID = "ci-matrix-fetch", "ci-matrix", "ci-matrix-finish"

# A folder of its own: the job's checkout may come later, be of another repository, or not exist.
_FOLDER = ".ci-matrix"
_FINISH = (
    'if [ -e "${CI_MATRIX_HOME:-/none}/bin" ]; then "$CI_MATRIX_HOME/bin/ci-matrix" finish; '
    'else echo "::warning::ci-matrix did not start, so nothing was checked or guarded. See its first step."; fi'
)
_REPAIR_COMMAND = re.compile(r"(?<![\w-])(?:chown|chmod|setfacl|rm +-\w*r\w*|git +clean|-delete)(?![\w-])")
_REPAIR_ACTION = re.compile(r"chown|clean|owner|permission", re.IGNORECASE)


class OwnSteps:
    def __init__(self, plan: Plan) -> None:
        project = plan.project
        self._inputs = ActionInputs(plan)
        self._action = own_action(project)
        self._checkout, self._upload = pin_of(project, CHECKOUT), pin_of(project, UPLOAD)
        self._has_own_upload = UPLOAD in project.settings.pins

    def need_checkout(self, job: AcceleratorJob) -> bool:
        return self._action.uses.startswith(".") and not job.action_use

    def position(self, job: AcceleratorJob) -> int:
        """How many of the job's steps come before ours.

        A local action is fetched into the workspace. So where a job repairs the workspace for its own checkout,
        ours follow that repair.
        """
        items = job.node.items_at("steps")
        if job.action_use and job.action_use.start in items:
            return items.index(job.action_use.start)
        if not self.need_checkout(job):
            return 0
        checkout = next((n for n, item in enumerate(items) if any(map(_checks_out, ungrouped([item])))), 0)
        position = 0
        for number, item in enumerate(items[:checkout], 1):
            for repair in filter(_repairs_workspace, ungrouped([item])):
                if is_in_background(repair):  # the job has waited for it by its own checkout
                    return checkout
                position = number
        return position

    def opening(self, cells: Sequence[Cell]) -> list[Any]:
        """Returns the steps that start ci-matrix. A job's own step stays, and gets the inputs that it lacks."""
        job = cells[0].job
        comments = comments_of(*job.node.entries["accelerator"])
        head, inputs = {"name": "Preflight", "id": PREFLIGHT_ID}, self._inputs.of(cells)
        if job.action_use:
            step = job.action_use.start
            tree, typed = entries(step), entries(step.get("with"))
            kept = {name: typed[name] for name in cells[0].target.step_inputs}
            put(tree, "with", kept | {name: value for name, value in inputs.items() if name not in kept})
            return [Placed(tree, step, step, above=comments)]
        if not self.need_checkout(job):
            return [Placed({**head, "uses": self._action.placed, "with": inputs}, above=comments)]
        path = self._action.uses.removeprefix("./")
        folder = f"{_FOLDER}/{path}".rstrip("/")
        fetch = {
            "name": "Fetch ci-matrix",
            "id": FETCH_ID,
            "continue-on-error": True,
            "uses": self._checkout.placed,
            "with": Flow({"path": _FOLDER, "sparse-checkout": path or "ci_matrix", "persist-credentials": False}),
        }
        preflight = {
            **head,
            # hashFiles looks where the runner does, which in Kubernetes mode is not where the job's files are.
            # Under act it needs node in the job's image, and finds nothing without.
            "if": f"steps.{FETCH_ID}.outcome == 'success' && (env.ACT || hashFiles('{folder}/action.y*ml'))",
            "uses": replace(self._action, uses=f"./{folder}").placed,
            "env": Flow(CI_MATRIX_CLEAR=_FOLDER),
            "with": inputs,
        }
        return [fetch, Placed(preflight, above=comments)]

    def closing(self, cell: Cell) -> list[Any]:
        if cell.job.action_use and cell.job.action_use.has_finish:
            return []
        # The runner would wait for them in any case, but only once the record had told how the job ended.
        wait = [{"wait-all": None}] if leaves_steps_running(cell.job.node) else []
        return [*wait, *self._finishing(cell)]

    def _finishing(self, cell: Cell) -> list[Any]:
        is_fetched, use = self.need_checkout(cell.job), cell.job.action_use
        # Where the job's container failed to start, these steps would only add errors that hide that one.
        first_id = FETCH_ID if is_fetched else PREFLIGHT_ID
        started = "env.CI_MATRIX_HOME" if use else f"steps.{first_id}.outcome != 'skipped'"
        head = {"name": "Finish the run record", "id": FINISH_ID, "if": f"always() && {started}"}
        if not (is_fetched or use or self._has_own_upload):
            return [{**head, "uses": self._action.placed, "with": Flow(finish=True)}]
        # The user's default folder may not exist, and their default shell may be Python.
        has_folder = any(n.get("defaults", "run", "working-directory") for n in (cell.job.node, cell.workflow.node))
        finish = {
            **head,
            "env": Flow(CI_MATRIX_GUARD="off", CI_MATRIX_JOB_STATUS="${{ job.status }}"),
            "shell": "sh",
            **({"working-directory": "."} if has_folder else {}),
            "run": _FINISH,
        }
        has_profile = cell.target.keys.profile or (use and use.start.get("with", "profile"))
        profile = [self._uploading("Upload the profile", "profile-")] if has_profile else []
        return [finish, self._uploading("Upload the run record and any evidence", ""), *profile]

    def _uploading(self, name: str, prefix: str) -> Entries:
        output = f"steps.{FINISH_ID}.outputs.{prefix}"
        return {
            "name": name,
            "if": f"always() && {output}artifact",
            "continue-on-error": True,
            "uses": self._upload.placed,
            "with": Flow(name=f"${{{{ {output}artifact }}}}", path=f"${{{{ {output}path }}}}"),
        }


def _checks_out(step: Node) -> bool:
    return (step.text_at("uses") or "").lower().startswith(CHECKOUT)


def _repairs_workspace(step: Node) -> bool:
    return bool(_REPAIR_COMMAND.search(step.text_at("run") or "") or _REPAIR_ACTION.search(step.text_at("uses") or ""))
