"""Reads the stage that a Dockerfile builds: the image that it starts from, and the instructions that follow."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from ci_matrix.project.workflow_syntax import replace_expressions
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import software_of_image

_VARIABLE = re.compile(r"\$(\w{1,100})|\$\{(\w{1,100})(?::?([-+?])((?:[^{}]|\{[^{}]{0,99}\}){0,500}))?\}")
_HEREDOC = re.compile(r"(?<!\S)\d?<<-?[\"']?([A-Za-z_]\w{0,80})")
_LONGEST_VALUE = 1000
_MOST_INSTRUCTIONS = 1000  # that a stage inherits


@dataclass
class Stage:
    """One stage of a Dockerfile. The text of a `run` instruction is a shell script."""

    base: str  # an argument with neither a value nor a default stays as typed
    variables: dict[str, str] = field(default_factory=dict)  # its ARG and ENV values at the end
    instructions: list[tuple[str, str, Mapping[str, str]]] = field(default_factory=list)  # with their variables


def software_of_dockerfile(text: str) -> Software | None:
    """Returns the software of the image that the final stage starts from."""
    base = base_image(text)
    return software_of_image(base) if base else None


def base_image(text: str) -> str | None:
    return built_stage(text, {}).base or None


def built_stage(text: str, arguments: Mapping[str, str], target: str | None = None) -> Stage:
    """Returns the `target` stage, or else the last, with the instructions of the stages that it is built on."""
    preamble = stage = Stage("")
    stages: dict[str, Stage] = {}
    for keyword, rest in _instructions(text):
        if keyword == "from":
            words = [word for word in _words(rest) if not word.startswith("--")] or [""]
            base = _filled(words[0], preamble.variables)
            parent = stages.get(base.lower(), Stage(base))
            stage = Stage(parent.base, dict(parent.variables), parent.instructions[:_MOST_INSTRUCTIONS])
            stages.update({name.lower(): stage for name in words[2:3]})
        elif keyword in ("arg", "env") and len(stage.variables) < _MOST_INSTRUCTIONS:
            given = {**preamble.variables, **arguments} if stage is not preamble else arguments
            stage.variables = {**stage.variables, **_declared(keyword, _words(rest), stage.variables, given)}
        else:
            stage.instructions.append((keyword, _script(rest) if keyword == "run" else rest, stage.variables))
    return stages.get((target or "").lower(), stage)


def fill_variables(text: str, variables: Mapping[str, str]) -> str:
    """Fills in `$A`, `${A:-default}` and `${A:+other}`, as Docker and Compose do. An unknown one stays as typed."""

    def fill(match: re.Match[str]) -> str:
        value, sign, operand = variables.get(match[1] or match[2]), match[3], match[4]
        if sign == "-" and not value:
            return fill_variables(operand, variables)
        if sign == "+" and "$" not in (value or ""):
            return fill_variables(operand, variables) if value else ""
        return match[0] if value is None or sign == "+" else value[:_LONGEST_VALUE]

    return _VARIABLE.sub(fill, text, count=100)


def _script(run: str) -> str:
    """Returns what a `RUN` runs as a shell script, also where it is a list in JSON or a here-document."""
    script = re.sub(r"^(?:--\S+\s+)*", "", run)
    if script.startswith("["):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            return shlex.join(json.loads(script))
    return f"sh {script}" if script.startswith("<<") else script


def _declared(keyword: str, words: list[str], known: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    if keyword == "env" and words and "=" not in words[0]:
        words = [f"{words[0]}={' '.join(words[1:])}"]
    values = {}
    for name, has_default, default in (word.partition("=") for word in words):
        if keyword == "arg" and given.get(name):
            values[name] = given[name]
        elif has_default:
            values[name] = _filled(default, known)
    return values


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    pieces: list[str] = []
    lines = map(str.strip, text.splitlines())
    for line in lines:
        if line.endswith("\\") and not line.startswith("#"):
            pieces.append(line[:-1])
        elif line and not line.startswith("#"):
            keyword, *after = "".join([*pieces, line]).split(None, 1)
            pieces, rest = [], "".join(after)
            if heredoc := _HEREDOC.search(rest):
                body = "\n".join(iter(lambda: next(lines, heredoc[1]), heredoc[1]))
                rest = f"{rest}\n{body}\n{heredoc[1]}"
            yield keyword.lower(), rest


@lru_cache(maxsize=1024)  # each row of a matrix builds from the same file
def _words(text: str) -> list[str]:
    # A workflow's expression has spaces, and is still one word.
    text = replace_expressions(text[: 10 * _LONGEST_VALUE], lambda inside: shlex.quote("${{" + inside + "}}"))
    try:
        return shlex.split(text)
    except ValueError:  # Docker will say what is wrong with it
        return []


def _filled(text: str, values: Mapping[str, str]) -> str:
    return fill_variables(text[:_LONGEST_VALUE], values)[:_LONGEST_VALUE]
