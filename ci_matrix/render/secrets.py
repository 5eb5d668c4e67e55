"""Finds where a job's secrets are, so that render hands none to the action as a fact."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ci_matrix.fleet.cells import Cell
from ci_matrix.project.steps import steps_of
from ci_matrix.workflows.expressions import split

_SECRET = re.compile(r"\bsecrets\b|\bgithub\.token\b", re.IGNORECASE)


def secrets_in(text: str | None) -> Iterator[str]:
    """Yields each expression of the text that reads a secret."""
    return (inside.strip() for _, inside in split(text or "") if inside and _SECRET.search(inside))


def secret_variables(cell: Cell) -> list[str]:
    """Returns the names of the variables that are set from `secrets`."""
    job = cell.job.node
    owners = (cell.workflow.node, job, job.get("container"), *steps_of(job))
    variables = [(name, value) for o in owners if o for name, (_, value) in o.entries_at("env").items()]
    variables += cell.target.env.items()
    return sorted({name for name, value in variables if any(secrets_in(value.text))})


def without_secrets(text: str, cell: Cell) -> str:
    """Puts the word `secret` in place of each expression that reads one, or a variable that holds one."""
    if "${{" not in text:
        return text
    names = set(secret_variables(cell))

    def shown(expression: str) -> str:
        is_secret = _SECRET.search(expression) or not names.isdisjoint(re.findall(r"[\w-]+", expression))
        return "secret" if is_secret else f"${{{{{expression}}}}}"

    return "".join(plain + ("" if inside is None else shown(inside)) for plain, inside in split(text))
