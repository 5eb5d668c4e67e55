"""Reads and writes the running step's GITHUB_ENV and GITHUB_PATH, which the runner applies once it has ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from pathlib import Path


def variables_set() -> dict[str, str]:
    variables, lines = {}, iter(_lines_of("GITHUB_ENV"))
    for line in lines:
        entry = re.fullmatch(r"(.+?)(=|<<)(.*)", line)
        if entry:
            name, sign, text = entry.groups()
            variables[name] = text if sign == "=" else "\n".join(itertools.takewhile(text.__ne__, lines))
    return variables


def folders_added() -> list[str]:
    """Lists them in the order that they will have on PATH."""
    return list(filter(None, reversed(_lines_of("GITHUB_PATH"))))


def set_variable(name: str, value: object) -> None:
    """Gives later steps a variable, whose value must be one line."""
    _append("GITHUB_ENV", f"{name}={value}")


def add_folder(folder: Path) -> None:
    """Puts a folder first on the PATH of later steps."""
    _append("GITHUB_PATH", str(folder))


def _append(variable: str, line: str) -> None:
    path = os.environ.get(variable)
    if path:
        with Path(path).open("ab") as file:
            file.write(os.fsencode(f"\n{line}\n"))  # the step, or an earlier hook, may have left its line open


def _lines_of(variable: str) -> list[str]:
    with contextlib.suppress(OSError, KeyError):
        return os.fsdecode(Path(os.environ[variable]).read_bytes()).replace("\0", "").splitlines()
    return []
