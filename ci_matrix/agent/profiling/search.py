"""Finds the traces and logs that one command wrote, in its working folder and wherever else it may have put them."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import re
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence

from ci_matrix.agent.profiling.files import TRACE, kind_of, read_header
from ci_matrix.agent.profiling.launch import Launch
from ci_matrix.agent.profiling.links import absolute

_log = logging.getLogger(__name__)

_PATH = re.compile(r"(?<![\w./:$})-])(?:~/|\.\./|/(?!/))[\w.@+=/-]{1,500}")
_SYSTEM_FOLDER = re.compile(r"/(?:bin|boot|dev(?!/shm)|etc|lib\w*|proc|run|sbin|sys|usr)(?:/|$)|/$|.*/site-packages")
_SKIPPED_FOLDERS = (".git", "node_modules", "site-packages", "__pycache__")
_OWN_SECONDS, _OUTSIDE_SECONDS, _ALL_OUTSIDE_SECONDS = 60, 3, 20
_OUTSIDE_DEPTH = 3  # a folder that is deeper, or hidden, is entered only if it changed during the command
_LARGEST_SCRIPT = 1 << 18
_MOST_WORDS = 2000
_CLOCK_TICK = 0.02  # files are stamped from a coarser clock than time.time()


@dataclass
class Found:
    files: dict[Path, str] = field(default_factory=dict)  # each with its kind
    doubtful: list[Path] = field(default_factory=list)  # new traces that another job may have written
    unfinished: list[Path] = field(default_factory=list)  # folders that were too large to search whole


class Search:
    """Takes a file outside the job's folders only on evidence, since other jobs share /tmp and storage."""

    def __init__(self, launch: Launch, since: float, skipped: Collection[Path]) -> None:
        self._launch, self._since = launch, since - _CLOCK_TICK
        self._visited = set(map(_identity, skipped))
        self._links: list[Path] = []
        self._found = Found()

    def run(self, own: Sequence[Path], mentions: Iterable[str], storage: Path | None) -> Found:
        """`own` are the job's folders, and `mentions` are texts that may name others."""
        for folder in own:
            self._found.files.update(self._new_files(folder, _OWN_SECONDS, is_outside=False))
        shared = [Path(tempfile.gettempdir()), *_folders_in([os.environ.get("RUNNER_TEMP", ""), "~/."])]
        shared = [storage, *shared] if storage else shared
        named = [*self._links, *_folders_in([*mentions, *self._launch_texts()])]
        named = sorted(set(named) - set(shared), key=lambda folder: (-len(folder.parts), folder))
        has_python = any("python" in command[0] for command in list(self._launch.commands))
        deadline = time.monotonic() + _ALL_OUTSIDE_SECONDS
        outside: dict[Path, tuple[str, bool]] = {}
        for folder in (*named, *(shared if has_python else ())):
            is_named = folder in named and not any(folder in each.parents for each in shared)
            seconds = min(_OUTSIDE_SECONDS, deadline - time.monotonic())
            outside.update((path, (kind, is_named)) for path, kind in self._new_files(folder, seconds, True))
        self._take_own(outside)
        _log.debug("searched %d folders beside the job's own, and found %d files", len(named), len(self._found.files))
        return self._found

    def _take_own(self, outside: dict[Path, tuple[str, bool]]) -> None:
        """A trace names its process. Other hosts' ranks and other files count beside those, or in a named folder."""
        headers = {path: read_header(path) for path, (kind, _) in outside.items() if kind == TRACE}
        here = {path: h.pid for path, h in headers.items() if h and h.pid and h.host in (None, platform.node())}
        ours = {path for path, pid in here.items() if pid in self._launch.pids}
        neighbours = {path for path, header in headers.items() if path in here and header and header.host} - ours
        folders = {path.parent for path in ours}
        for path, (kind, is_named) in outside.items():
            is_near = path.parent in folders or (is_named and (kind != TRACE or not ours))
            if path in ours or (is_near and path not in neighbours):
                self._found.files[path] = kind
            elif kind == TRACE:
                self._found.doubtful.append(path)

    def _launch_texts(self) -> Iterator[str]:
        """Yields the commands' words, variables and folders, and the scripts and configurations that they name."""
        launch = self._launch
        yield from (*launch.output_variables, *launch.working_folders)
        words = dict.fromkeys(word for command in list(launch.commands) for word in command[1:] or command)
        for word in list(words)[:_MOST_WORDS]:
            yield word
            path = Path(word.rpartition("=")[2])
            with contextlib.suppress(OSError, ValueError):
                if path.is_file() and path.stat().st_size < _LARGEST_SCRIPT and not _SYSTEM_FOLDER.match(str(path)):
                    yield path.read_text(errors="replace")

    def _new_files(self, top: Path, seconds: float, is_outside: bool) -> Iterator[tuple[Path, str]]:
        deadline, waiting = time.monotonic() + seconds, deque([(top, 0)])
        while waiting:
            folder, depth = waiting.popleft()
            identity = _identity(folder)
            if identity in self._visited:
                continue
            self._visited.add(identity)
            for entry in _entries(folder):
                if time.monotonic() > deadline:
                    self._found.unfinished.append(top)
                    return
                path = Path(entry.path)
                with contextlib.suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        kind = self._is_new(entry) and kind_of(path, f"{top.name}/{path.relative_to(top).as_posix()}")
                        yield from [(path, kind)] if kind else []
                    elif not entry.is_dir() or entry.name in _SKIPPED_FOLDERS:
                        continue
                    elif entry.is_symlink():
                        self._links += [] if is_outside else _folders_in([os.path.realpath(path)])
                    elif not is_outside or (depth < _OUTSIDE_DEPTH and entry.name[0] != ".") or self._is_new(entry):
                        waiting.append((path, depth + 1))

    def _is_new(self, entry: os.DirEntry[str]) -> bool:
        changed = entry.stat().st_mtime
        return changed >= (self._since if changed % 1 else int(self._since))  # some file systems keep whole seconds


def _identity(folder: Path) -> object:
    """Links and mounts give one folder several names."""
    with contextlib.suppress(OSError):
        status = folder.stat()
        return status.st_dev, status.st_ino
    return folder


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _folders_in(texts: Iterable[str]) -> list[Path]:
    """Takes the deepest folder that exists of each path, whose end may be a file or a template."""
    names = dict.fromkeys(name for text in texts for name in _PATH.findall(text))
    paths = (absolute(os.path.expanduser(name)) for name in list(names)[:_MOST_WORDS])  # noqa: PTH111 (never raises)
    folders = (next(filter(os.path.isdir, (path, *path.parents))) for path in paths)
    return [folder for folder in dict.fromkeys(folders) if not _SYSTEM_FOLDER.match(str(folder))]
