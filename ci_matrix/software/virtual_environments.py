"""Which of a job's Python environments a command installs into.

An environment is named by its absolute folder, or by conda's name for it. The empty name is whichever comes first on
`PATH`, which may be any of the others.
"""

from __future__ import annotations

import posixpath
import re
from typing import Callable, Mapping, Sequence

CONDA = ("conda", "mamba", "micromamba")
ACTIVE = "VIRTUAL_ENV"  # the variable that stands for the active environment, conda's too

_PROGRAM = re.compile(r"(.{1,300})/bin/(?:pip|python)[\d.]*")
_SYSTEM = ("/", "/usr", "/usr/local", "/opt/conda")


def activated_by(words: Sequence[str], absolute: Callable[[str], str]) -> str | None:
    """The environment that is active after this command, if it changes that."""
    tool, arguments = posixpath.basename(words[0]), list(words[1:])
    if tool == "deactivate" or (tool in CONDA and arguments[:1] == ["deactivate"]):
        return ""
    if tool in (*CONDA, "source", ".") and arguments and posixpath.basename(arguments[0]) == "activate":
        return _named(arguments[1] if arguments[1:] else re.sub("(?:bin/)?activate$", "", arguments[0]), absolute)
    return None


def environment_of(words: Sequence[str], variables: Mapping[str, str], absolute: Callable[[str], str]) -> str:
    """`words` are those of a pip, uv or conda command."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    tools, after = [posixpath.basename(part) for part in parts], dict(zip(parts, parts[1:]))
    if program := next(filter(None, map(_PROGRAM.fullmatch, parts)), None):
        return _named(f"{program[1]}/", absolute)
    if set(tools) & set(CONDA):
        name = next(filter(None, map(after.get, ("-n", "--name", "-p", "--prefix"))), "")
        return _named(name, absolute) if name or "create" in parts else variables.get(ACTIVE, "")
    if "uv" not in tools:
        return variables.get(ACTIVE, "")
    if "pip" not in tools:
        return absolute(variables.get("UV_PROJECT_ENVIRONMENT") or ".venv")
    if python := after.get("--python") or after.get("-p"):
        return _named(f"{python}/", absolute) if re.match(r"[./$]|\w*env", python) else ""
    return variables.get(ACTIVE) or (
        "" if "--system" in parts or "UV_SYSTEM_PYTHON" in variables else absolute(".venv")
    )


def is_same(one: str, other: str) -> bool | None:
    """None where only the run can tell."""
    if one == other:
        return True
    return False if one and other and "$" not in one + other else None


def _named(text: str, absolute: Callable[[str], str]) -> str:
    name = re.sub(r".*/envs/", "", absolute(text)) if "/" in text else text
    return "" if name in (*_SYSTEM, "base") else name
