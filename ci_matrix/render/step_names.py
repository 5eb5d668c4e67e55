"""Tells the guard the names that a workflow gives its steps, which the runner does not."""

from __future__ import annotations

from ci_matrix.agent.step_scripts import script_key
from ci_matrix.project.fields import is_computed
from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import split


def name_of(step: Node) -> str:
    """Returns a step's `name:`, without its expressions, since GitHub would fill a secret into one."""
    words = (plain + ("" if inside is None else "...") for plain, inside in split(step.text_at("name") or ""))
    return " ".join("".join(words).partition("${{")[0].split())[:80]


def names_by_script(job: Node) -> dict[str, str]:
    """Returns the names of the steps that the guard can know by their scripts, which then need no added line."""
    names: dict[str, set[str]] = {}
    for step in steps_of(job):
        script = step.text_at("run")
        if script and not is_computed(script):
            names.setdefault(script_key(script), set()).add(name_of(step))
    return {key: name for key, (name, *others) in names.items() if name and not others}
