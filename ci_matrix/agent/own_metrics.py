"""Reads the numbers that a job has written to CI_MATRIX_METRICS_FILE."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Callable, Iterator

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text

METRICS_VARIABLE = "CI_MATRIX_METRICS_FILE"

_LARGEST_FILE, _MOST_METRICS, _DEEPEST = 1_000_000, 100, 4
_MOST_PROBLEMS = 5
_NAME = r"\w[\w ./%@()=,:+\[\]-]{0,79}"
_LARGEST = 2.0**63  # a record holds no more


def read_own_metrics(path: Path, redact: Callable[[str], str]) -> tuple[dict[str, float], list[Problem]]:
    """Returns the numbers by their names, and what is wrong with the file. No problem quotes it.

    Steps may append an object each, and the last value of a name counts. `{"a": {"b": 1}}` has the name `a.b`.
    """
    values: dict[str, Any] = {}
    problems: list[Problem] = []
    try:
        for found in _documents(read_text(path, _LARGEST_FILE, METRICS_VARIABLE) if path.exists() else ""):
            if isinstance(found, Problem):
                problems.append(found)
            else:
                values.update(_flattened(found, "", _DEEPEST))
    except BadInputError as error:
        problems += error.problems
    numbers = {
        name: value
        for name, value in values.items()
        if type(value) is float and not _LARGEST <= abs(value) < float("inf")
        if re.fullmatch(_NAME, name) and redact(name) == name
    }
    if len(numbers) < len(values):
        cause = f"{len(values) - len(numbers)} of its values are not numbers, or their names are not plain"
        problems.append(Problem(cause, "write numbers without quotes, under names like latency_ms", METRICS_VARIABLE))
    if len(numbers) > _MOST_METRICS:
        problems.append(Problem(f"only its first {_MOST_METRICS} numbers are kept", "write fewer", METRICS_VARIABLE))
    return dict(list(numbers.items())[:_MOST_METRICS]), problems


def _documents(text: str) -> Iterator[dict[str, Any] | Problem]:
    """Yields the JSON objects that stand one after another in a text. After a bad one, it goes on at a line's `{`."""
    decoder, start, bad = json.JSONDecoder(parse_int=float), re.compile(r"\S").search(text), 0
    while start and bad < _MOST_PROBLEMS:
        document, cause = None, "it is not a JSON object of numbers"
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            cause = f"it is not JSON ({error.msg}, in line {error.lineno})"
        except RecursionError:
            cause = "it is nested too deeply"
        if isinstance(document, dict):
            yield document
            start = re.compile(r"\S").search(text, end)
        else:
            line, bad = text.count("\n", 0, start.start()) + 1, bad + 1
            yield Problem(cause, 'write a JSON object, such as {"latency_ms": 41.5}', METRICS_VARIABLE, line)
            start = re.compile(r"(?m)^{").search(text, start.end())


def _flattened(document: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict) and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, value
