"""The rows of a job's own matrix, as GitHub expands them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import UNKNOWN, Partial, is_known, to_text, value_of

Row = dict[str, Any]

MAX_ROWS = 256  # GitHub's limit
_MAX_COMBINATIONS = 20_000  # before `exclude`


def matrix_rows(job: Node, contexts: Mapping[str, Any] | None = None) -> list[Row]:
    """One empty row for a job with no matrix. A value, or a row, that only the run can tell is UNKNOWN."""
    strategy = job.get("strategy")
    node = job.get("strategy", "matrix")
    if node is None:
        return [Partial() if strategy and strategy.text else {}]
    matrix = value_of(node, contexts or {})
    if not isinstance(matrix, dict):
        return [Partial()]
    includes = matrix.get("include") or []
    includes_are_known = isinstance(includes, list) and all(isinstance(extra, dict) for extra in includes)
    excludes = matrix.get("exclude")
    dimensions = {
        name: values if isinstance(values, list) else [UNKNOWN]
        for name, values in matrix.items()
        if name not in ("include", "exclude")
    }
    count = math.prod(map(len, dimensions.values()))
    if count > _MAX_COMBINATIONS or (includes_are_known and len(includes) > _MAX_COMBINATIONS // 10):
        raise _too_large(node, count)
    rows = _combinations(dimensions, excludes if isinstance(excludes, list) else [])
    if len(rows) <= MAX_ROWS and includes_are_known:
        rows += _include(rows, includes, dimensions)
    if len(rows) > MAX_ROWS and is_known(excludes):
        raise _too_large(node, len(rows))
    if not includes_are_known or len(rows) > MAX_ROWS:  # the run may add keys to any row, and add rows
        return [*map(Partial, rows[:MAX_ROWS]), Partial()]
    return rows or [{}]


def describe(row: Row) -> str:
    return ", ".join(f"{name}: {_shown(value)}" for name, value in row.items())


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{describe(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return "?" if value is UNKNOWN else to_text(value)


def _combinations(dimensions: dict[str, list[Any]], excludes: list[Any]) -> list[Row]:
    products = itertools.product(*dimensions.values()) if dimensions else ()
    rows = (dict(zip(dimensions, values, strict=True)) for values in products)
    return [row for row in rows if not any(_covers(exclude, row) for exclude in excludes)]


def _covers(pattern: Any, value: Any) -> bool:
    if isinstance(pattern, dict) and isinstance(value, dict):
        return all(name in value and _covers(part, value[name]) for name, part in pattern.items())
    return is_known([pattern, value]) and _shown(pattern).lower() == _shown(value).lower()


def _include(rows: list[Row], includes: list[Row], dimensions: Mapping[str, object]) -> list[Row]:
    """Adds each entry to the rows whose own values it leaves alone, and returns those that fit none."""
    new_rows = []
    for extra in includes:
        own = {name: value for name, value in extra.items() if name in dimensions}
        fitting = [row for row in rows if _covers(own, row)]
        for row in fitting:
            row.update({name: value for name, value in extra.items() if name not in own})
        if not fitting:
            new_rows.append(extra)
    return new_rows


def _too_large(node: Node, count: int) -> BadInputError:
    cause = f"this matrix makes {count:,} jobs, and GitHub allows {MAX_ROWS}"
    return BadInputError(node.problem(cause, "split the job, or drop some values"))
