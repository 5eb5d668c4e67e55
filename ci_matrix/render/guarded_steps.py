"""Puts the guard around a job's `run:` steps, as a custom shell, so that their scripts stay as typed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ci_matrix.agent.job import LIMIT_NAMES, limit_variable
from ci_matrix.plan.cells import Cell
from ci_matrix.plan.expressions import split
from ci_matrix.project.fields import is_computed
from ci_matrix.project.schema import StepKeys
from ci_matrix.project.workflow import STEP_KEYS
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.notes import Notes
from ci_matrix.render.yaml_text import Entries, Placed, comments_of, entries, put

_GUARD = "ci-matrix guard"
# What GitHub runs for each keyword. A custom shell gets no flags but its own.
_KEYWORD_SHELLS = {"bash": "bash --noprofile --norc -e -o pipefail {0}", "sh": "sh -e {0}", "python": "python {0}"}
# These need the script's file extension, which a custom shell loses.
_UNGUARDABLE = re.compile(r"(?:\S*/)?(?:pwsh|powershell|cmd)\b", re.IGNORECASE)
_SECRET = re.compile(r"\bsecrets\b|\bgithub\.token\b", re.IGNORECASE)


def guarded_steps(cell: Cell, container: Any, notes: Notes) -> list[Placed]:
    """`container` is the rendered job's, which decides the shell of a step that names none."""
    steps = []
    for index, step in enumerate(cell.job.node.items_at("steps")):
        keys = cell.job.step_keys.get(index)
        is_wanted = "run" in step.entries and (not keys or keys.guard)
        shell = _guarded_shell(cell, step, container, notes) if is_wanted else None
        steps.append(_rewritten(step, keys, shell) if shell or keys else Placed(step, step, step))
    return steps


def unguarded_steps(cell: Cell) -> list[Placed]:
    steps = enumerate(cell.job.node.items_at("steps"))
    return [_rewritten(step, cell.job.step_keys.get(index), None) for index, step in steps]


def secret_variables(cell: Cell) -> list[str]:
    """The names of variables that are set from `secrets`, for the guard to keep out of its evidence."""
    job = cell.job.node
    owners = (cell.workflow.node, job, job.get("container"), *job.items_at("steps"))
    variables = [(name, value) for o in owners if o for name, (_, value) in o.entries_at("env").items()]
    variables += cell.target.env.items()
    return sorted({name for name, value in variables if any(_secrets_in(value.text))})


def _guarded_shell(cell: Cell, step: Node, container: Any, notes: Notes) -> str | None:
    defaults = (owner.text_at("defaults", "run", "shell") for owner in (cell.job.node, cell.workflow.node))
    shell = (step.text_at("shell") or next(filter(None, defaults), "")).strip()
    if shell.startswith(_GUARD):
        return shell
    guarded = _KEYWORD_SHELLS.get(shell.lower(), shell) or _default_shell(container)
    if is_computed(shell) or _UNGUARDABLE.match(shell) or "{0}" not in guarded:
        cause = f"the shell {shell!r} cannot be wrapped"
    elif (step.text_at("background") or "false").lower() != "false":
        cause = "a step in the background may well be silent"
    else:
        return f"{_GUARD} -- {guarded}"
    notes.warn("unguarded-step", step, f"this step is not guarded: {cause}", "say `guard: false` to accept that")
    return None


def _default_shell(container: Any) -> str:
    if container is None:
        return "bash -e {0}"
    image = container if isinstance(container, Node) else container.get("image")
    image = image.value if isinstance(image, Placed) else image
    text = image if isinstance(image, str) else (image.text or image.text_at("image")) if image else None
    # An expression may come out empty, and the job then runs on the host. The action knows which it was.
    return "ci-matrix-sh -e {0}" if (text or "").lstrip().startswith("${{") else "sh -e {0}"


def _rewritten(step: Node, keys: StepKeys | None, shell: str | None) -> Placed:
    tree = entries(step)
    ours = [name for name in STEP_KEYS if name in tree]
    comments = [comment for name in ours for comment in comments_of(*step.entries[name])]
    for name in ours:
        del tree[name]
    if shell:
        put(tree, "shell", shell)
        _add_env(tree, step, dict(_guard_variables(step, keys)))
    return Placed(tree, step, step, above=comments)


def _guard_variables(step: Node, keys: StepKeys | None) -> Iterator[tuple[str, Any]]:
    """A `shell:` takes no expressions, so all else travels in `env:`."""
    # With any expression left out: GitHub would fill a secret into it.
    title = step.text_at("name") or (step.text_at("run") or "").strip().partition("\n")[0]
    words = (plain + ("" if inside is None else "...") for plain, inside in split(title))
    yield "CI_MATRIX_STEP", "".join(words).partition("${{")[0][:80].strip() or "run"
    if minutes := step.get("timeout-minutes"):
        yield "CI_MATRIX_STEP_MINUTES", minutes
    for name in LIMIT_NAMES if keys else ():
        if limit := getattr(keys, name.replace("-", "_")):
            yield limit_variable(name), limit
    # A secret that is pasted into the script has no variable by which the guard could know it.
    for number, expression in enumerate(dict.fromkeys(_secrets_in(step.text_at("run"))), 1):
        yield f"CI_MATRIX_SECRET_{number}", f"${{{{ {expression} }}}}"


def _add_env(tree: Entries, step: Node, variables: Entries) -> None:
    own = step.get("env")
    if own and own.text:  # a whole map from an expression cannot be added to
        return
    merged = entries(own)
    for name, value in variables.items():
        merged.setdefault(name, value)
    tree["env"] = replace(tree["env"], value=merged) if own else merged


def _secrets_in(text: str | None) -> Iterator[str]:
    return (inside.strip() for _, inside in split(text or "") if inside and _SECRET.search(inside))
