"""Reads a TOML list of GPU jobs. Its tool is not public, so what its keys mean is inferred."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.escape import one_line
from ci_matrix.project.fields import choose_from

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_JOBS = 256
_DEEPEST = 64
_DEBRIS = re.compile(
    r"\s*(?:\d+|\d+ lines.*|\|.*|[\d.]+ ?[KM]i?B|Raw|Blame|Copy|History|Permalink|TOML|```\w*|<.*>)\s*"
)
# Each key's type, and how to write it.
_KEYS: dict[str, tuple[type, str]] = {
    "name": (str, '"my-job"'),
    "command": (str, '"bash run.sh"'),
    "gpus": (int, "4"),
    "gpu_model": (str, '"H20"'),
    "hosts": (list, '["host0"]'),
    "artifacts": (list, '["out/results"]'),
    "env": (dict, '{TP = "4"}'),
}


@dataclass(frozen=True)
class ListedJob:
    name: str
    command: str
    gpus: int | None
    gpu_model: str | None
    hosts: list[str]
    artifacts: list[str]
    env: dict[str, str]


def read_job_list(text: str, file: str) -> list[ListedJob]:
    document, lines = _parsed(text, file), text.split("\n")
    tables = document.get("jobs")
    if document.get("version", 1) not in (1, "1"):
        raise BadInputError(
            Problem("only `version = 1` of a job list is known", "check the file", file, _line_of("version", lines, 0))
        )
    if (
        not isinstance(tables, list)
        or not 0 < len(tables) <= _MOST_JOBS
        or not all(isinstance(t, dict) for t in tables)
    ):
        raise BadInputError(
            Problem(f"a job list has 1 to {_MOST_JOBS} [[jobs]] tables", "write one for each job", file, 1)
        )
    starts = [number for number, line in enumerate(lines) if re.match(r"\s*\[\[\s*jobs\s*\]\]", line)]
    problems = [
        Problem(f"unknown key {key!r}", "a job list has only `version` and [[jobs]]", file, _line_of(key, lines, 0))
        for key in document
        if key not in ("version", "jobs")
    ]
    for table, start in zip(tables, [*starts, *[0] * len(tables)], strict=False):
        problems += [Problem(cause, fix, file, _line_of(key, lines, start)) for key, cause, fix in _faults(table)]
    if problems:
        raise BadInputError(*problems)
    return [
        ListedJob(
            table["name"],
            table["command"],
            table.get("gpus"),
            table.get("gpu_model"),
            table.get("hosts", []),
            table.get("artifacts", []),
            {
                name: str(value).lower() if isinstance(value, bool) else str(value)
                for name, value in table.get("env", {}).items()
            },
        )
        for table in tables
    ]


class _TypedNumber(str):
    """A float as it was typed: 3.10 is not 3.1."""


def _parsed(text: str, file: str) -> dict[str, Any]:
    if dotted := re.search(rf"(?m)^\[{{0,2}}(?:[\w\"' -]{{1,200}}\.){{{_DEEPEST}}}", text):
        cause, line = f"nesting is deeper than the limit of {_DEEPEST}", text.count("\n", 0, dotted.start()) + 1
        raise BadInputError(Problem(cause, "flatten it", file, line))
    try:
        return tomllib.loads(text, parse_float=_TypedNumber)
    except RecursionError:
        raise BadInputError(Problem("it is nested too deeply to be a job list", "flatten it", file, 1)) from None
    except ValueError as error:
        lines = text.rstrip("\n").split("\n")
        found = re.search(r"at line (\d+)", str(error))
        number = min(int(found[1]), len(lines)) if found else len(lines)
        if _DEBRIS.fullmatch(lines[number - 1][:200]):
            cause = f"{lines[number - 1].strip()[:40]!r} is not TOML, and looks like debris from a web page"
            raise BadInputError(Problem(cause, "download the raw file, or delete such lines", file, number)) from None
        cause = f"not valid TOML: {str(error).partition(' (at ')[0]}"
        has_no_break = "\xa0" in lines[number - 1]
        fix = "replace the no-break space with a plain one" if has_no_break else "check the quotes and brackets here"
        raise BadInputError(Problem(cause, fix, file, number)) from None


def _faults(table: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each with the key whose line to name."""
    for key in ("name", "command"):
        if key not in table:
            yield "", f"this job has no {key!r}", f"add {key} = {_KEYS[key][1]}"
    for key, value in table.items():
        if key not in _KEYS:
            yield key, f"unknown key {key!r}", choose_from(key, _KEYS)
        elif type(value) is not _KEYS[key][0] or not _is_sound(key, value):
            yield key, f"{key!r} does not hold what it should", f"write it like {key} = {_KEYS[key][1]}"


def _is_sound(key: str, value: Any) -> bool:
    if key == "env":
        return all(re.fullmatch(r"[^\s=$]+", name) and isinstance(text, str | int) for name, text in value.items())
    if key == "gpus":
        return bool(0 <= value < 10**6)
    if key == "command":
        return bool(value.strip())
    if key == "name":  # only ever shown, so it may hold any script's spaces and joiners
        return bool(value.strip()) and "\t" not in value and one_line(value) == value
    texts = value if isinstance(value, list) else [value]
    is_label = key in ("hosts", "gpu_model")
    return all(
        isinstance(t, str) and t.strip() and t.isprintable() and not (is_label and re.search("[$,]", t)) for t in texts
    )


def _line_of(key: str, lines: list[str], start: int) -> int:
    pattern = re.compile(rf"\s*(?:\[(?:jobs\.)?)?[\"']?{re.escape(key)}[\"']?\s*[=\]]")
    return 1 + next((number for number in range(start, len(lines)) if key and pattern.match(lines[number])), start)
