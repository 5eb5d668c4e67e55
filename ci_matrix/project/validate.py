"""Checks a node against its keys, and says each of pydantic's errors as file, line, cause and fix."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from ci_matrix.core.errors import Problem
from ci_matrix.project.fields import choose_from
from ci_matrix.project.schema import Keys
from ci_matrix.project.yaml_nodes import Node

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

K = TypeVar("K", bound=Keys)

# By the first word of pydantic's error type: what was expected, and how to write it.
_EXPECTED = {
    "string": ("text of 1 to 4,096 characters", "write one value, in quotes if it holds signs"),
    "int": ("a whole number", "write it like 8"),
    "greater": ("a whole number", "write it like 8"),
    "bool": ("true or false", "write one of the two"),
    "tuple": ("a list", "write it like [a, b], or with a '- ' before each item"),
    "dict": ("a map", "write `key: value` lines, with a space after the colon"),
    "model": ("a map", "write `key: value` lines, with a space after the colon"),
}


def validate(keys: type[K], node: Node, problems: list[Problem], only: Sequence[str] = ()) -> K | None:
    """The typed keys, or None with all that is wrong added to `problems`. `only` picks from a larger map."""
    data = {name: node.entries[name][1].plain() for name in only} if only else node.plain()
    try:
        return keys.model_validate(_without_empty_keys({} if data is None else data, keys))
    except ValidationError as error:
        problems += [_problem(details, keys, node) for details in error.errors(include_url=False)]
        return None


def key_names(keys: type[Keys]) -> list[str]:
    return [name.replace("_", "-") for name in keys.model_fields]


def _without_empty_keys(data: Any, keys: type[Keys]) -> Any:
    """`driver:` with nothing after it says what a missing `driver` says."""
    if not isinstance(data, dict):
        return data
    return {name: value for name, value in data.items() if value not in (None, "") or name not in key_names(keys)}


def _problem(details: ErrorDetails, keys: type[Keys], root: Node) -> Problem:
    path, kind = details["loc"], details["type"]
    key, node = _locate(root, path)
    name = next((part for part in reversed(path) if isinstance(part, str)), None)
    if kind == "extra_forbidden":
        known = key_names(_keys_at(keys, path[:-1]))
        return key.problem(f"unknown key {name!r}", choose_from(str(name), known))
    if kind == "missing":
        hint = _keys_at(keys, path[:-1]).model_fields[str(name)].description
        return node.problem(f"{name!r} is missing", f"add it ({str(hint).rstrip('.')})")
    if kind == "value_error":
        return (key if path[-1:] == ("[key]",) else node).problem_from(details["ctx"]["error"])
    expected, fix = _EXPECTED.get(kind.split("_")[0], ("something else", details["msg"]))
    found = f"a {node.shape}" if node.shape != "scalar" else repr(node.text[:60]) if node.text else "nothing"
    return key.problem(f"expected {expected}{f' for {name!r}' if name else ''}, found {found}", fix)


def _locate(node: Node, path: Sequence[int | str]) -> tuple[Node, Node]:
    """The last key and value on the path that the file really has; short forms have fewer levels."""
    key = node
    for part in path:
        if isinstance(part, int) and part < len(node.items):
            key = node = node.items[part]
        elif part in node.entries:
            key, node = node.entries[str(part)]
    return key, node


def _keys_at(keys: type[Keys], path: Sequence[int | str]) -> type[Keys]:
    is_free_name = False  # such as an image's alias
    for part in path:
        field = None if is_free_name else keys.model_fields.get(str(part).replace("-", "_"))
        is_free_name = field is not None and typing.get_origin(field.annotation) is dict
        if field:
            keys = next(_keys_within(field.annotation), keys)
    return keys


def _keys_within(annotation: Any) -> Iterator[type[Keys]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Keys):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _keys_within(argument)
