"""The inputs of the action in a rendered job: what the job needs, and what preflight must know of the project."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Plan
from ci_matrix.project.model import Runner
from ci_matrix.project.schema import LimitKeys
from ci_matrix.project.workflow import LIMIT_KEYS
from ci_matrix.render.container import image_of
from ci_matrix.render.per_row import per_row
from ci_matrix.render.pins import UPLOAD, pin_of
from ci_matrix.render.secrets import without_secrets
from ci_matrix.render.step_names import names_by_script
from ci_matrix.render.yaml_text import Entries
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import software_of_image
from ci_matrix.workflows.expressions import split

DEFAULT_JOB_MINUTES = 360  # GitHub's own, written out so that the guard can take evidence before it

# Past these, a workflow would be more fleet than job. Drift is then judged against like machines, or not at all.
_MOST_NAMES, _MOST_HOSTS = 64, 12
_SET_BY_THE_RUN = re.compile(r"\b(?:inputs|vars|client_payload)\b", re.IGNORECASE)


class ActionInputs:
    """Remembers the runners of each `runs-on`, since many jobs of a large fleet share one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._runners: dict[object, list[dict[str, Any]]] = {}

    def of(self, cells: Sequence[Cell]) -> Entries:
        """`cells` are the rows of one target."""
        job, keys = cells[0].job, cells[0].target.keys
        minutes = job.node.text_at("timeout-minutes") or str(DEFAULT_JOB_MINUTES)
        inputs = {
            "guard-steps": "all",
            "image": without_secrets(image_of(cells), cells[0]),  # it goes into the run record
            "software": keys.software or per_row(cells, _software_beyond_the_name),
            "devices": keys.devices,
            "model": keys.model,
            "preflight": None if keys.preflight == "enforce" else keys.preflight,
            **limits_of(keys),
            "job-timeout-minutes": minutes if re.fullmatch(r"[0-9.]+|\$\{\{.*", minutes, re.DOTALL) else None,
            "target": None if job.is_split else keys.name,
            "profile": keys.profile,
            "settings": keys.settings,
            "upload-output": keys.upload_output,
            "plan": self._plan_input(cells),
        }
        return {name: _number_or_text(value) for name, value in inputs.items() if value}

    def _plan_input(self, cells: Sequence[Cell]) -> str:
        """Preflight reads no YAML, so it gets the project's files as one line of JSON, for agent/inputs.py."""
        project, keys, needs = self._plan.project, cells[0].target.keys, cells[0].needs
        kinds = {cell.needs.software and cell.needs.software.kind for cell in cells}
        rules = [
            {**vars(rule), "software": str(rule.software), "host": list(map(str, rule.host))}
            for rule in project.team_rules
            if None in kinds or rule.software.kind in kinds
        ]
        requires = {"driver": list(map(str, needs.driver)), "firmware": list(map(str, needs.firmware))}
        traces = project.settings.traces.model_dump(by_alias=True, exclude_defaults=True)
        parts = {
            "container": None if keys.container else False,
            "requires": requires if needs.driver or needs.firmware else None,
            "traces": traces if keys.profile and "url-prefix" in traces else None,
            "compatibility": rules or None,
            "runners": self._runners_of(cells) or None,
            "steps": names_by_script(cells[0].job.node) or None,
            "upload-v3": pin_of(project, UPLOAD).is_v3 or None,
        }
        plan = {name: part for name, part in parts.items() if part is not None}
        # GitHub would evaluate `${{` in a reason; JSON can spell it another way.
        return json.dumps(plan).replace("${{", "$\\u007b{") if plan else ""

    def _runners_of(self, cells: Sequence[Cell]) -> list[dict[str, Any]]:
        fleet, selectors = self._plan.fleet, frozenset(cell.selector for cell in cells)
        if selectors not in self._runners:
            matching = {r for each in selectors for r in (fleet.matching(each) if each else fleet.runners)}
            self._runners[selectors] = _runner_entries(sorted(matching, key=lambda runner: runner.name))
        return self._runners[selectors]


def limits_of(keys: LimitKeys) -> dict[str, str]:
    """The guard's limits that a target or a step sets, by their keys."""
    return {name: text for name in LIMIT_KEYS if (text := getattr(keys, name.replace("-", "_")))}


def _software_beyond_the_name(cell: Cell) -> str:
    if not cell.image:
        return str(cell.needs.software or _started_software(cell) or "")
    is_told = cell.image.reference and software_of_image(cell.image.reference) == cell.needs.software
    return "" if is_told or not cell.needs.software else str(cell.needs.software)


def _started_software(cell: Cell) -> Software | None:
    """The release in the containers that the steps start, which preflight cannot look into.

    Preflight stops a job on it, so it must be the same in every run: one release, which no input can change.
    """
    started = [[use for use in site.uses if not use.wheel] for site in cell.sites]
    if not all(started) or any(use.doubt or not (use.image and use.has_release) for uses in started for use in uses):
        return None
    owners = filter(None, (cell.job.node, cell.workflow.node.get("env")))
    expressions = (inside or "" for owner in owners for node in owner.walk() for _, inside in split(node.text or ""))
    releases = {use.software for uses in started for use in uses}
    return releases.pop() if len(releases) == 1 and not any(map(_SET_BY_THE_RUN.search, expressions)) else None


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
