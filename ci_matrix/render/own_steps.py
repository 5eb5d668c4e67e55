"""The steps that render adds: preflight before the user's, and the run record after them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ci_matrix.agent.job import LIMIT_NAMES
from ci_matrix.plan.cells import Cell
from ci_matrix.plan.routing import Plan
from ci_matrix.project.model import Runner
from ci_matrix.render.container import image_of
from ci_matrix.render.per_row import per_row
from ci_matrix.render.pins import CHECKOUT, UPLOAD, own_action, pin_of
from ci_matrix.render.yaml_text import Entries, Placed, comments_of
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import software_of_image

PREFLIGHT_ID, FINISH_ID = "ci-matrix", "ci-matrix-finish"
DEFAULT_JOB_MINUTES = 360  # GitHub's own, written out so that the guard can end a step before it

_FOLDER = ".ci-matrix"
# Past these, a workflow would be more fleet than job. Drift is then judged against like machines, or not at all.
_MOST_NAMES, _MOST_HOSTS = 64, 12


class OwnSteps:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._action = own_action(plan.project)
        self._checkout, self._upload = pin_of(plan.project, CHECKOUT), pin_of(plan.project, UPLOAD)
        self._fleet_lines: dict[object, list[str]] = {}

    @property
    def need_checkout(self) -> bool:
        return self._action.uses.startswith(".")

    def opening(self, cells: Sequence[Cell]) -> list[Any]:
        path = self._action.uses.removeprefix("./")
        uses = f"./{_FOLDER}/{path}".rstrip("/") if self.need_checkout else self._action.uses
        action = replace(self._action, uses=uses)
        step = {"name": "Preflight", "id": PREFLIGHT_ID, "uses": action.placed, "with": self._inputs(cells)}
        preflight = Placed(step, above=comments_of(*cells[0].job.node.entries["accelerator"]))
        if not self.need_checkout:
            return [preflight]
        # A folder of its own: the job's checkout may come later, be of another repository, or not exist.
        where = {"path": _FOLDER, "sparse-checkout": path or "ci_matrix", "persist-credentials": False}
        return [
            {"name": "Fetch ci-matrix", "uses": self._checkout.placed, "with": where},
            preflight,
            _script(cells[0], {"name": "Clear ci-matrix from the workspace", "if": "always()"}, f"rm -rf {_FOLDER}"),
        ]

    def closing(self, cell: Cell) -> list[Any]:
        finish = {
            "name": "Finish the run record",
            "id": FINISH_ID,
            "if": "always()",
            "env": {"CI_MATRIX_JOB_STATUS": "${{ job.status }}"},
        }
        return [
            _script(cell, finish, '[ -z "${CI_MATRIX_HOME:-}" ] || "$CI_MATRIX_HOME/bin/ci-matrix" finish'),
            self._uploading("Upload the run record and any evidence", ""),
            *([self._uploading("Upload the profile", "profile-")] if cell.target.keys.profile else []),
        ]

    def _uploading(self, name: str, prefix: str) -> Entries:
        output = f"steps.{FINISH_ID}.outputs.{prefix}"
        return {
            "name": name,
            "if": f"always() && {output}artifact",
            "continue-on-error": True,
            "uses": self._upload.placed,
            "with": {"name": f"${{{{ {output}artifact }}}}", "path": f"${{{{ {output}path }}}}"},
        }

    def _inputs(self, cells: Sequence[Cell]) -> Entries:
        job, keys = cells[0].job, cells[0].target.keys
        minutes = job.node.text_at("timeout-minutes") or str(DEFAULT_JOB_MINUTES)
        inputs = {
            "image": image_of(cells),
            "software": keys.software or per_row(cells, _software_beyond_the_name),
            "devices": keys.devices,
            "model": keys.model,
            "preflight": None if keys.preflight == "enforce" else keys.preflight,
            **{name: getattr(keys, name.replace("-", "_")) for name in LIMIT_NAMES},
            "job-timeout-minutes": minutes if re.fullmatch(r"[0-9.]+|\$\{\{.*", minutes, re.DOTALL) else None,
            "target": None if job.is_split else keys.name,
            "profile": keys.profile,
            "settings": keys.settings,
            "plan": self._plan_input(cells),
        }
        return {name: _number_or_text(value) for name, value in inputs.items() if value}

    def _plan_input(self, cells: Sequence[Cell]) -> str:
        """What preflight needs of the project's files, since it reads no YAML. agent/inputs.py reads this."""
        keys, needs = cells[0].target.keys, cells[0].needs
        kinds = {cell.needs.software and cell.needs.software.kind for cell in cells}
        rules = [
            {
                "software": str(rule.software),
                "host": list(map(str, rule.host)),
                "verdict": rule.verdict,
                "reason": rule.reason,
                "source": rule.source,
            }
            for rule in self._plan.project.team_rules
            if None in kinds or rule.software.kind in kinds
        ]
        requires = {"driver": list(map(str, needs.driver)), "firmware": list(map(str, needs.firmware))}
        parts = {
            "container": "" if keys.container else "false",
            "requires": _json(requires) if needs.driver or needs.firmware else "",
            "compatibility": _json_list(list(map(_json, rules))),
            "runners": _json_list(self._runner_lines(cells)),
        }
        body = ",\n ".join(f'"{name}": {text}' for name, text in parts.items() if text)
        return f"{{{body}}}\n" if body else ""

    def _runner_lines(self, cells: Sequence[Cell]) -> list[str]:
        fleet, selectors = self._plan.fleet, frozenset(cell.selector for cell in cells)
        if selectors not in self._fleet_lines:
            matching = {r for each in selectors for r in (fleet.matching(each) if each else fleet.runners)}
            entries = _runner_entries(sorted(matching, key=lambda runner: runner.name))
            self._fleet_lines[selectors] = list(map(_json, entries))
        return self._fleet_lines[selectors]


def _script(cell: Cell, head: Entries, script: str) -> Entries:
    """The user's default folder may not exist yet, and their default shell may be Python."""
    owners = (cell.job.node, cell.workflow.node)
    has_default = any(owner.get("defaults", "run", "working-directory") for owner in owners)
    return {**head, "shell": "sh", **({"working-directory": "."} if has_default else {}), "run": script}


def _software_beyond_the_name(cell: Cell) -> str:
    reference = cell.image and cell.image.reference
    is_told = reference and software_of_image(reference) == cell.needs.software
    return "" if is_told or not cell.needs.software else str(cell.needs.software)


def _number_or_text(value: object) -> object:
    return int(value) if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,8}", value) else value


def _runner_entries(runners: Sequence[Runner]) -> list[dict[str, Any]]:
    alike: dict[tuple[Host, str | None], list[Runner]] = {}
    for runner in runners:
        alike.setdefault((runner.host, runner.maintenance), []).append(runner)
    entries = []
    for (host, maintenance), group in alike.items():
        is_named = maintenance or len(runners) <= _MOST_NAMES
        if is_named or len(alike) <= _MOST_HOSTS:
            names = {"names": [r.name for r in group], "match": [r.match for r in group if r.match]}
            entry = {**(names if is_named else {}), **vars(host), "maintenance": maintenance}
            entries.append({key: value for key, value in entry.items() if value not in (None, [])})
    return entries


def _json(value: object) -> str:
    # GitHub would evaluate `${{` in a reason; JSON can spell it another way.
    return json.dumps(value).replace("${{", "$\\u007b{")


def _json_list(lines: Sequence[str]) -> str:
    return "[" + ",".join(f"\n  {line}" for line in lines) + "]" if lines else ""
