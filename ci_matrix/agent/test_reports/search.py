"""Finds the XML files that a step wrote. This runs after every step, so it is quick and imports little."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from pathlib import Path
from typing import Iterable, NamedTuple

from ci_matrix.agent.probe import run_bounded

_NOT_SEARCHED = {".git", "node_modules", "site-packages", "dist-packages", "__pycache__"}
_CLOCK_TICK = 0.02  # seconds by which the clock of files can lag
_GIT_SECONDS = 10
_FILES_AT_ONCE = 500  # on one command line


class XmlSearch(NamedTuple):
    """Holds what a search has found."""

    files: list[Path]  # in the order in which they were written
    folders: list[str]  # all that were searched, the shallowest first
    is_whole: bool  # False if the time ran out


def find_written(tops: Iterable[str], script: str, since: float, seconds: float) -> XmlSearch:
    """Returns the XML files that have changed `since` a time, below the folders or at a path that the script names."""
    deadline = time.monotonic() + seconds
    waiting = deque(map(os.path.realpath, tops))
    folders: dict[str, None] = {}
    paths = [os.path.expandvars(word) for word in re.findall(r"""[^\s"'=:]+""", script) if word.endswith(".xml")]
    while waiting and time.monotonic() < deadline:
        folder = waiting.popleft()
        if folder in folders:  # one top may lie in another
            continue
        folders[folder] = None
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting += [] if entry.name in _NOT_SEARCHED or _is_a_tests_own(entry.path) else [entry.path]
                elif entry.name.endswith(".xml"):
                    paths.append(entry.path)
    times = {}
    for path in map(Path, paths):
        with contextlib.suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_mtime >= since - _CLOCK_TICK:
                times[path.resolve()] = path.stat().st_mtime_ns
    return XmlSearch(sorted(times, key=lambda path: (times[path], path)), list(folders), not waiting)


def _is_a_tests_own(folder: str) -> bool:
    """Says whether pytest made the folder for a test's files. It numbers those, and links the last as `current`."""
    return folder[-1].isdigit() and os.path.islink(f"{folder.rstrip('0123456789')}current")  # noqa: PTH114


def checked_out(files: Iterable[Path]) -> set[Path]:
    """Returns those of the files that git has put there, and nothing has changed. They are a project's test data."""
    by_repository: dict[Path, list[str]] = {}
    for file in files:
        top = next((folder for folder in file.parents if os.path.exists(folder / ".git")), None)  # noqa: PTH110
        if top:
            by_repository.setdefault(top, []).append(str(file.relative_to(top)))
    found: set[Path] = set()
    for top, names in by_repository.items():
        for start in range(0, len(names), _FILES_AT_ONCE):
            some = names[start : start + _FILES_AT_ONCE]
            found.update(top / name for name in _listed(top, "--cached", some) - _listed(top, "--modified", some))
    return found


def _listed(top: Path, which: str, names: list[str]) -> set[str]:
    answer = run_bounded(
        ["git", "-C", str(top), "--literal-pathspecs", "ls-files", "-z", which, "--", *names], _GIT_SECONDS
    )
    return set(answer.output.split("\0")) & set(names)
