"""The stage that a Dockerfile builds: the image that it starts from, and the instructions that follow."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Iterator, Mapping

from ci_matrix.software.shell_words import EXPRESSION, fill_variables
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import software_of_image

_HEREDOC = re.compile(r"(?<![<\w])<<-?[\"']?([A-Za-z_]\w{0,80})")
_LONGEST_VALUE = 1000
_MOST_INSTRUCTIONS = 1000  # that a stage inherits


@dataclass
class Stage:
    base: str  # an argument with neither a value nor a default stays as typed
    variables: dict[str, str] = field(default_factory=dict)  # its ARG and ENV values at the end
    instructions: list[tuple[str, str, Mapping[str, str]]] = field(default_factory=list)  # with their variables


def software_of_dockerfile(text: str) -> Software | None:
    base = base_image(text)
    return software_of_image(base) if base else None


def base_image(text: str) -> str | None:
    return built_stage(text, {}).base or None


def built_stage(text: str, arguments: Mapping[str, str], target: str | None = None) -> Stage:
    """The `target` stage, or else the last, with the instructions of the stages that it is built on."""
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
            stage.instructions.append((keyword, rest, stage.variables))
    return stages.get((target or "").lower(), stage)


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
    text = re.sub(EXPRESSION, lambda match: shlex.quote(match[0]), text[: 10 * _LONGEST_VALUE])
    try:
        return shlex.split(text)
    except ValueError:  # Docker will say what is wrong with it
        return []


def _filled(text: str, values: Mapping[str, str]) -> str:
    return fill_variables(text[:_LONGEST_VALUE], values)[:_LONGEST_VALUE]
