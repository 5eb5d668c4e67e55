"""The image that a Dockerfile's final stage is built on."""

from __future__ import annotations

import re
import shlex
from typing import Iterator, Mapping

from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import software_of_image

_VARIABLE = re.compile(r"\$(?:(\w{1,200})|\{(\w{1,200})(?::?([-+])([^{}]{0,500}))?\})")
_HEREDOC = re.compile(r"(?<![<\w])<<-?[\"']?([A-Za-z_]\w{0,80})")
_LONGEST_VALUE = 1000


def software_of_dockerfile(text: str, arguments: Mapping[str, str] | None = None) -> Software | None:
    base = base_image(text, arguments)
    return software_of_image(base) if base else None


def base_image(text: str, arguments: Mapping[str, str] | None = None) -> str | None:
    """With `arguments`, and else the ARG defaults, filled in. One that has neither stays as typed."""
    values: dict[str, str] = {}
    stages: dict[str, str] = {}
    base = None
    for keyword, rest in _instructions(text):
        if keyword == "arg" and base is None:  # only those before the first FROM can be used in one
            for word in _words(rest):
                name, has_default, default = word.partition("=")
                if name in (arguments or {}) or has_default:
                    values[name] = (arguments or {}).get(name) or _expanded(default, values)
        elif keyword == "from":
            if "${{" in rest:  # a workflow's expression, which has spaces
                rest = re.sub(r"\$\{\{.{0,500}?\}\}", lambda match: shlex.quote(match[0]), rest[:_LONGEST_VALUE])
            words = [word for word in _words(rest) if not word.startswith("--")] or [""]
            base = _expanded(words[0], values)
            base = stages.get(base.lower(), base)
            if len(words) > 2:
                stages[words[2].lower()] = base
    return base or None


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    pieces: list[str] = []
    heredoc_end = None
    for line in map(str.strip, text.splitlines()):
        if heredoc_end:
            heredoc_end = None if line == heredoc_end else heredoc_end
        elif line.endswith("\\") and not line.startswith("#"):
            pieces.append(line[:-1])
        elif line and not line.startswith("#"):
            keyword, *rest = "".join([*pieces, line]).split(None, 1)
            pieces = []
            heredoc = _HEREDOC.search("".join(rest))
            heredoc_end = heredoc[1] if heredoc else None
            yield keyword.lower(), "".join(rest)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text[: 10 * _LONGEST_VALUE])
    except ValueError:  # Docker will say what is wrong with it
        return []


def _expanded(text: str, values: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        value = values.get(match[1] or match[2])
        if match[3] == "-":
            return value or match[4]
        if match[3] == "+":
            return match[4] if value else ""
        return match[0] if value is None else value

    return _VARIABLE.sub(fill, text[:_LONGEST_VALUE])[:_LONGEST_VALUE]
