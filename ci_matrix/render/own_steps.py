"""Writes the steps that render adds to a job: the action before the user's steps, and the run record after them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ci_matrix.core.errors import Problem
from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan, Route
from ci_matrix.project.model import AcceleratorJob, Runner
from ci_matrix.project.schema import limits_in
from ci_matrix.project.workflow_syntax import (
    is_in_background,
    leaves_steps_running,
    split_expressions,
    steps_of,
    ungrouped,
)
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.actions import CHECKOUT, UPLOAD, own_action, pin_of
from ci_matrix.render.guarded_steps import names_by_script, without_secrets
from ci_matrix.render.placement import image_of, per_row
from ci_matrix.render.yaml_text import Entries, Flow, Placed, comments_of, entries, put
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import software_of_image

DEFAULT_JOB_MINUTES = 360  # GitHub's own, written out so that the guard can take evidence before it

_FETCH_ID, _PREFLIGHT_ID, _FINISH_ID = "ci-matrix-fetch", "ci-matrix", "ci-matrix-finish"
# A folder of its own: the job's checkout may come later, be of another repository, or not exist.
_FOLDER = ".ci-matrix"
_FINISH = (
    'if [ -e "${CI_MATRIX_HOME:-/none}/bin" ]; then "$CI_MATRIX_HOME/bin/ci-matrix" finish; '
    'else echo "::warning::ci-matrix did not start, so nothing was checked or guarded. See its first step."; fi'
)
_REPAIR_COMMAND = re.compile(r"(?<![\w-])(?:chown|chmod|setfacl|rm +-\w*r\w*|git +clean|-delete)(?![\w-])")
_REPAIR_ACTION = re.compile(r"chown|clean|owner|permission", re.IGNORECASE)
_SET_BY_THE_RUN = re.compile(r"\b(?:inputs|vars|client_payload)\b", re.IGNORECASE)
# Past these, a workflow would be more fleet than job. Drift is then judged against like machines, or not at all.
_MOST_NAMES, _MOST_HOSTS = 64, 12


class OwnSteps:
    """Makes ci-matrix's steps for each target of a plan. `cells` are the rows of one target."""

    def __init__(self, plan: Plan) -> None:
        self._project, self._fleet, self._branches = plan.project, plan.fleet, plan.branches
        self._action = own_action(plan.project)
        self._checkout, self._upload = pin_of(plan.project, CHECKOUT), pin_of(plan.project, UPLOAD)
        self._runners_for = cache(self._describe_runners)  # many jobs of a large fleet share a `runs-on`

    def must_fetch(self, job: AcceleratorJob) -> bool:
        """Says whether render adds a checkout of the action, which one that is kept in this repository needs."""
        return self._action.is_local and not job.action_step

    def position(self, job: AcceleratorJob) -> int:
        """Returns how many of the job's steps come before ours.

        A local action is fetched into the workspace. So where a job repairs the workspace for its own checkout,
        ours follow that repair.
        """
        items = job.node.items_at("steps")
        if job.action_step in items:
            return items.index(job.action_step)
        if not self.must_fetch(job):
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
        head, inputs = {"name": "Preflight", "id": _PREFLIGHT_ID}, self._inputs(cells)
        if step := job.action_step:
            tree, typed = entries(step), entries(step.get("with"))
            kept = {name: typed[name] for name in cells[0].target.step_inputs}
            put(tree, "with", kept | {name: value for name, value in inputs.items() if name not in kept})
            return [Placed(tree, step, step, above=comments)]
        if not self._action.is_local:
            return [Placed({**head, "uses": self._action.placed, "with": inputs}, above=comments)]
        path = self._action.uses.removeprefix("./")
        folder = f"{_FOLDER}/{path}".rstrip("/")
        fetch = {
            "name": "Fetch ci-matrix",
            "id": _FETCH_ID,
            "continue-on-error": True,
            "uses": self._checkout.placed,
            "with": Flow({"path": _FOLDER, "sparse-checkout": path or "ci_matrix", "persist-credentials": False}),
        }
        preflight = {
            **head,
            # hashFiles looks where the runner does, which in Kubernetes mode is not where the job's files are.
            # Under act it needs node in the job's image, and finds nothing without.
            "if": f"steps.{_FETCH_ID}.outcome == 'success' && (env.ACT || hashFiles('{folder}/action.y*ml'))",
            "uses": replace(self._action, uses=f"./{folder}").placed,
            "env": Flow(CI_MATRIX_CLEAR=_FOLDER),
            "with": inputs,
        }
        return [fetch, Placed(preflight, above=comments)]

    def closing(self, cell: Cell) -> list[Entries]:
        """Returns the steps that finish the run record and upload it, unless the job has its own."""
        job = cell.job
        if job.has_finish_step:
            return []
        # The runner would wait for background steps in any case, but only once the record had told how the job ended.
        steps: list[Entries] = [{"wait-all": None}] if leaves_steps_running(job.node) else []
        # Where the job's container failed to start, these steps would only add errors that hide that one.
        first_id = _FETCH_ID if self._action.is_local else _PREFLIGHT_ID
        started = "env.CI_MATRIX_HOME" if job.action_step else f"steps.{first_id}.outcome != 'skipped'"
        finish: Entries = {"name": "Finish the run record", "id": _FINISH_ID, "if": f"always() && {started}"}
        if not (self._action.is_local or job.action_step or UPLOAD in self._project.settings.pins):
            return [*steps, {**finish, "uses": self._action.placed, "with": Flow(finish=True)}]
        # The user's default shell may be Python, and their default folder may not exist.
        finish |= {"env": Flow(CI_MATRIX_GUARD="off", CI_MATRIX_JOB_STATUS="${{ job.status }}"), "shell": "sh"}
        if any(owner.get("defaults", "run", "working-directory") for owner in (job.node, cell.workflow.node)):
            finish["working-directory"] = "."
        steps += [{**finish, "run": _FINISH}, self._upload_step("Upload the run record and any evidence", "")]
        if cell.target.keys.profile or (job.action_step and job.action_step.get("with", "profile")):
            steps.append(self._upload_step("Upload the profile", "profile-"))
        return steps

    def _upload_step(self, name: str, prefix: str) -> Entries:
        output = f"steps.{_FINISH_ID}.outputs.{prefix}"
        return {
            "name": name,
            "if": f"always() && {output}artifact",
            "continue-on-error": True,
            "uses": self._upload.placed,
            "with": Flow(name=f"${{{{ {output}artifact }}}}", path=f"${{{{ {output}path }}}}"),
        }

    def _inputs(self, cells: Sequence[Cell]) -> Entries:
        """Returns the action's inputs: what the job needs, and the guard's limits. Defaults are left out."""
        job, keys = cells[0].job, cells[0].target.keys
        minutes = job.node.text_at("timeout-minutes") or str(DEFAULT_JOB_MINUTES)
        inputs = {
            "guard-steps": "all",
            "image": without_secrets(image_of(cells), cells[0]),  # it goes into the run record
            "software": keys.software or per_row(cells, _software_beyond_the_name),
            "devices": keys.devices,
            "model": keys.model,
            "preflight": None if keys.preflight == "enforce" else keys.preflight,
            **limits_in(keys),
            "job-timeout-minutes": minutes if minutes.startswith("${{") or re.fullmatch("[0-9.]+", minutes) else None,
            "target": None if job.is_split else keys.name,
            "profile": keys.profile,
            "settings": keys.settings,
            "upload-output": keys.upload_output,
            "plan": self._plan_input(cells),
        }
        return {name: _as_typed(value) for name, value in inputs.items() if value}

    def _plan_input(self, cells: Sequence[Cell]) -> str:
        """Returns what preflight must know of the project as one line of JSON, since the runner reads no YAML."""
        keys, needs = cells[0].target.keys, cells[0].needs
        kinds = {cell.needs.software and cell.needs.software.kind for cell in cells}
        rules = [
            {**vars(rule), "software": str(rule.software), "host": list(map(str, rule.host))}
            for rule in self._project.team_rules
            if None in kinds or rule.software.kind in kinds
        ]
        requires = {"driver": list(map(str, needs.driver)), "firmware": list(map(str, needs.firmware))}
        traces = self._project.settings.traces.model_dump(by_alias=True, exclude_defaults=True)
        routes = frozenset(route for cell in cells for route in self._branches[cell].values())
        parts = {
            "container": None if keys.container else False,
            "requires": requires if needs.driver or needs.firmware else None,
            "traces": traces if keys.profile and "url-prefix" in traces else None,
            "compatibility": rules or None,
            "runners": self._runners_for(routes) or None,
            "steps": names_by_script(cells[0].job.node) or None,
            "upload-v3": self._upload.is_v3 or None,
        }
        plan = {name: part for name, part in parts.items() if part is not None}
        # GitHub would evaluate `${{` in a reason; JSON can spell it another way.
        return json.dumps(plan).replace("${{", "$\\u007b{") if plan else ""

    def _describe_runners(self, routes: frozenset[Route]) -> list[dict[str, Any]]:
        """Lists the recorded hosts that a job can land on, by which preflight sees drift. Like ones share an entry."""
        runners: set[Runner] = set()
        for route in routes:
            runners.update(self._fleet.matching(route.runs_on) if route.runs_on else self._fleet.runners)
        alike: dict[tuple[Host, str | None], list[Runner]] = {}
        for runner in sorted(runners, key=lambda runner: runner.name):
            alike.setdefault((runner.host, runner.maintenance), []).append(runner)
        described = []
        for (host, maintenance), group in alike.items():
            entry = {**vars(host), "maintenance": maintenance}
            if maintenance or len(runners) <= _MOST_NAMES:
                entry = {"names": [r.name for r in group], "match": [r.match for r in group if r.match], **entry}
            elif len(alike) > _MOST_HOSTS:
                continue
            described.append({key: value for key, value in entry.items() if value not in (None, [])})
        return described


def clashing_steps(job: AcceleratorJob) -> Iterator[Problem]:
    """Yields a problem for each step of a job that leaves no room for ours."""
    our_ids = (_FINISH_ID,) if job.action_step else (_FETCH_ID, _PREFLIGHT_ID, _FINISH_ID)
    for step in steps_of(job.node):
        if step.text_at("id") in our_ids:
            yield step.problem(f"the step id {step.text_at('id')!r} is one that render adds", "choose another")
    if job.action_step and job.action_step not in job.node.items_at("steps"):
        yield job.action_step.problem("ci-matrix's action is in a `parallel:` group", "put it before the group")


def _checks_out(step: Node) -> bool:
    return (step.text_at("uses") or "").lower().startswith(CHECKOUT)


def _repairs_workspace(step: Node) -> bool:
    return bool(_REPAIR_COMMAND.search(step.text_at("run") or "") or _REPAIR_ACTION.search(step.text_at("uses") or ""))


def _software_beyond_the_name(cell: Cell) -> str:
    """Returns a cell's software, unless preflight can read it from the image's name."""
    if not cell.image:
        return str(cell.needs.software or _started_software(cell) or "")
    is_in_the_name = cell.image.reference and software_of_image(cell.image.reference) == cell.needs.software
    return "" if is_in_the_name else str(cell.needs.software or "")


def _started_software(cell: Cell) -> Software | None:
    """Returns the release in the containers that the steps start, which preflight cannot look into.

    Preflight stops a job on it, so it must be the same in every run: one release, which no input can change.
    """
    releases: set[Software | None] = set()
    for variant in cell.variants:
        started = [each for each in variant.requirements if not each.wheel]
        if not started or any(each.doubt or each.seen_on or not (each.image and each.has_release) for each in started):
            return None
        releases.update(each.software for each in started)
    env = cell.workflow.node.get("env")
    if len(releases) != 1 or _reads_inputs(cell.job.node) or (env and _reads_inputs(env)):
        return None
    return releases.pop()


def _reads_inputs(owner: Node) -> bool:
    """Says whether an expression within a node reads something that can be set for one run."""
    expressions = (inside for node in owner.walk() for _, inside in split_expressions(node.text or "") if inside)
    return any(map(_SET_BY_THE_RUN.search, expressions))


def _as_typed(value: object) -> object:
    """Returns a whole number or `true` as such, so that it is written without quotes."""
    if value == "true":
        return True
    return int(value) if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,8}", value) else value
