"""One value for a whole job that is right for each row of its matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ci_matrix.fleet.cells import Cell
from ci_matrix.workflows.expressions import is_known, literal, sole_expression, split

_Path = str
_Scalar = str | float | None


def per_row(cells: Sequence[Cell], value_of: Callable[[Cell], str]) -> str:
    """Plain text where the rows agree, and else an expression that chooses by `matrix`."""
    values = [value_of(cell) for cell in cells]
    if len(set(values)) == 1:
        return values[0]
    rows = [dict(_leaves("matrix", cell.row)) for cell in cells]
    paths = _telling_paths(rows, values)
    conditions: dict[str, dict[str, None]] = {}
    for row, value in zip(rows, values, strict=True):
        tests = [f"{path} == {literal(row.get(path))}" for path in paths]
        conditions.setdefault(value, {})[" && ".join(tests)] = None
    # Last comes what no test can select: the value of a row known only at run time, or one that is falsy.
    unknown = [value for cell, value in zip(cells, values, strict=True) if not is_known(cell.row)]
    fallback = "" if "" in conditions else (unknown or values)[-1]
    choices = [
        f"({' || '.join(tests) or 'false'}) && {as_expression(value)}"
        for value, tests in conditions.items()
        if value != fallback
    ]
    return "${{ " + " || ".join([*choices, as_expression(fallback)]) + " }}"


def as_expression(text: str) -> str:
    """The expression, without braces, that gives what `text` gives."""
    if (expression := sole_expression(text)) is not None:
        return f"({expression.strip()})"
    parts = list(split(text))
    if len(parts) == 1:
        return literal(text)
    template = "".join(
        plain.replace("{", "{{").replace("}", "}}") + ("" if inside is None else f"{{{index}}}")
        for index, (plain, inside) in enumerate(parts)
    )
    return f"format({literal(template)}, {', '.join(inside.strip() for _, inside in parts if inside)})"


def _leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, _Scalar]]:
    if isinstance(value, dict):
        for name, part in value.items():
            is_plain = name.replace("-", "_").isidentifier() and name.isascii()
            yield from _leaves(f"{path}.{name}" if is_plain else f"{path}[{literal(name)}]", part)
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from _leaves(f"{path}[{index}]", part)
    elif is_known(value):
        yield path, value


def _telling_paths(rows: Sequence[dict[_Path, _Scalar]], values: Sequence[str]) -> list[_Path]:
    """As few as still tell apart every two rows whose values differ."""

    def suffice(paths: list[_Path]) -> bool:
        seen: dict[tuple[str, ...], str] = {}
        keys = (tuple(literal(row.get(path)).lower() for path in paths) for row in rows)
        return all(seen.setdefault(key, value) == value for key, value in zip(keys, values, strict=True))

    kept = list({path: None for row in rows for path in row})
    for path in reversed(kept[:]):
        if suffice(fewer := [other for other in kept if other != path]):
            kept = fewer
    return kept
