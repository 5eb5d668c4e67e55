"""Watches how a command launches its training, and afterwards finds the traces and logs that it wrote."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import re
import tempfile
import threading
import time
from collections import deque
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.profiling.profile import TRACE, absolute, kind_of, read_header
from ci_matrix.agent.pythons import interpreter_path

_log = logging.getLogger(__name__)

# Each launcher's variable for the world size, with one that it gives only to a rank.
_WORLD_SIZES = {
    "WORLD_SIZE": "RANK",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_LAUNCHER = re.compile(
    r"\b(?:torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate launch|gaudi_spawn\.py)\s[^;&|\n]{0,2000}"
)
_MPI = re.compile(r"\b(?:mpirun|mpiexec|srun)\s[^;&|\n]{0,500}?(?<!\S)(?:--?np?|--ntasks)[ =]+([0-9]{1,6})(?!\S)")
_FLAG = re.compile(r"""(?<!\S)--([\w.-]{1,80})(?:(?:=| +)(?!--)('[^']{0,500}'|"[^"]{0,500}"|[^\s'";&|]{1,500}))?""")
_OUTPUT_VARIABLE = re.compile(r"TRACE|PROF|SNAPSHOT|DUMP|OUT|LOG|RESULT|ARTIFACT")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds; a rank takes longer than that to import torch
_MOST_COMMANDS = 5000

_PATH = re.compile(r"(?<![\w./:$})-])(?:~/|\.\./|/(?!/))[\w.@+=/-]{1,500}")
_SYSTEM_FOLDER = re.compile(r"/(?:bin|boot|dev(?!/shm)|etc|lib\w*|proc|run|sbin|sys|usr)(?:/|$)|/$|.*/site-packages")
_SKIPPED_FOLDERS = (".git", "node_modules", "site-packages", "__pycache__")
_OWN_SECONDS, _OUTSIDE_SECONDS, _ALL_OUTSIDE_SECONDS = 60, 3, 20
_OUTSIDE_DEPTH = 3  # a folder that is deeper, or hidden, is entered only if it changed during the command
_LARGEST_SCRIPT = 1 << 18
_MOST_WORDS = 2000
_CLOCK_TICK = 0.02  # files are stamped from a coarser clock than time.time()


# --- The launch ---


class Launch:
    """Collects what a command's processes show: the ranks' world size, their flags, and the paths that they name."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.pids: set[int] = set()
        self.commands = {tuple(argv): None}  # in the order in which they were first seen
        self.working_folders: set[str] = set()
        self.output_variables = _output_variables(dict(os.environ))  # their values, which may name folders
        self._world_sizes: dict[str, set[int]] = {name: set() for name in _WORLD_SIZES}
        self._last_python: str | None = None
        self._last_ranks_python: str | None = None
        self._seen: set[tuple[int, bytes]] = set()
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        """Starts to watch a process's tree, from a thread: the guard's samples can be too far apart for a short run."""
        self._thread = threading.Thread(target=self._watch, args=(pid,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread:
            self._thread.join(2)  # reading a process that is stuck in a driver can block

    @property
    def flags(self) -> dict[str, str]:
        """Returns all the commands' flags, with `_` for `-`. A switch has "", and one of several values is left out."""
        values: dict[str, set[str]] = {}
        for line in self._lines():
            for name, value in _flags(line):
                if "$" not in value:
                    values.setdefault(name, set()).add(value)
        return {name: min(found) for name, found in values.items() if len(found) == 1}

    @property
    def python(self) -> str | None:
        """Names a rank's interpreter, or else the last that was started."""
        return self._last_ranks_python or self._last_python

    def world_size(self, from_traces: Iterable[int] = ()) -> int | None:
        """Returns the number of ranks from the surest source that has one, or None if that source saw several."""
        asked = {size for line in self._lines() for size in _sizes_asked_for(line)}
        for sizes in (set(from_traces), *self._world_sizes.values(), asked):
            if sizes:
                return min(sizes) if len(sizes) == 1 else None
        return _count(os.environ.get("WORLD_SIZE"))

    def named_file(self, *flags: str) -> Path | None:
        """Finds the file that one of these flags names, from any of the commands' working folders."""
        given = self.flags
        folders = [".", *sorted(self.working_folders)]
        paths = [Path(folder, given[flag]) for flag in flags if flag in given for folder in folders]
        missing = (path for path in paths if path.suffix in (".json", ".toml"))  # not the word after a switch
        return next(filter(os.path.isfile, paths), None) or next(missing, None)

    def _lines(self) -> list[str]:
        return [_line(command) for command in list(self.commands)]

    def _watch(self, root: int) -> None:
        tree, pause = procfs.Tree(root, ()), _FIRST_PAUSE
        while not self._ended.wait(pause):
            with contextlib.suppress(OSError):
                for process in tree.members():
                    self._look_at(process.pid)
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def _look_at(self, pid: int) -> None:
        """Notes a process's command, folder and variables, once for each program that it runs."""
        self.pids.add(pid)
        command = procfs.read(pid, "cmdline")
        if not command or (pid, command) in self._seen or len(self._seen) >= _MOST_COMMANDS:
            return
        self._seen.add((pid, command))
        words = tuple(os.fsdecode(command).rstrip("\0").split("\0"))
        self.commands[words] = None
        folder = procfs.link(pid, "cwd") or "."
        self.working_folders.add(folder)
        environ = procfs.initial_variables(pid)
        self.output_variables |= _output_variables(environ)
        python = interpreter_path(words[0], folder, environ)
        if python and any(rank in environ for rank in _WORLD_SIZES.values()):
            self._last_ranks_python = python
        elif python:
            self._last_python = python
        for name, rank in _WORLD_SIZES.items():
            # A cluster may give the whole job these two, and mean its number of nodes.
            is_inherited = all(environ.get(each) == os.environ.get(each) for each in (name, rank, "LOCAL_RANK"))
            size = _count(environ.get(name))
            if size and rank in environ and not is_inherited:
                self._world_sizes[name].add(size)


def _output_variables(environ: dict[str, str]) -> set[str]:
    return {value for name, value in environ.items() if _OUTPUT_VARIABLE.search(name) and "GITHUB_" not in name}


def _line(command: Sequence[str]) -> str:
    """Joins a command's words, among which may be a shell's script. A flag's value with spaces is quoted."""
    words = []
    for before, word in zip(("", *command), command):
        flag, value = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"--[\w.-]+=", word) else ("", word)
        is_value = flag or (before.startswith("--") and "=" not in before)
        words.append(f"{flag}'{value}'" if is_value and " " in value and " --" not in value else word)
    return " ".join(words).replace("\\\n", " ")


def _flags(line: str) -> list[tuple[str, str]]:
    return [(name.replace("-", "_"), value.strip("'\"")) for name, value in _FLAG.findall(line)]


def _sizes_asked_for(line: str) -> list[int]:
    """Reads a launcher's own flags, for ranks that cannot be seen, such as those in a container."""
    sizes = []
    for launcher in _LAUNCHER.findall(line):
        flags = dict(_flags(launcher))
        per_node = _count(flags.get("nproc_per_node") or flags.get("num_gpus"))
        nodes = _count(flags.get("nnodes") or flags.get("num_nodes") or (None if "hostfile" in flags else "1"))
        # To other scripts, --world_size often means the number of nodes.
        stated = flags.get("world_size" if launcher.startswith("gaudi_spawn") else "num_processes")
        total = _count(stated) or _slots(flags.get("include", ""))
        sizes.append(per_node * nodes if per_node and nodes else total)
    return list(filter(None, sizes or map(_count, _MPI.findall(line))))


def _slots(include: str) -> int | None:
    """Counts the devices of DeepSpeed's `--include a:0,1@b:2`. A host without a list has all of its own."""
    lists = [host.partition(":")[2] for host in include.split("@")]
    return sum(each.count(",") + 1 for each in lists) if all(re.fullmatch("[0-9,]+", each) for each in lists) else None


def _count(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[1-9][0-9]{0,6}", text) else None


# --- The search for its files ---


class Search:
    """Finds the files that one command wrote, in its working folder and wherever else it may have put them.

    It takes a file outside the job's folders only on evidence, since other jobs share /tmp and storage.
    """

    def __init__(self, launch: Launch, since: float, skipped: Collection[Path]) -> None:
        self._launch, self._since = launch, since - _CLOCK_TICK
        self._visited = set(map(_identity, skipped))
        self._links: list[Path] = []
        self.files: dict[Path, str] = {}  # each with its kind
        self.doubtful: list[Path] = []  # new traces that another job may have written
        self.unfinished: list[Path] = []  # folders that were too large to search whole

    def run(self, own: Sequence[Path], mentions: Iterable[str], storage: Path | None) -> None:
        """Searches the job's `own` folders, then those that the launch or `mentions` name, then the shared ones."""
        for folder in own:
            self.files.update(self._new_files(folder, _OWN_SECONDS, is_outside=False))
        shared = [Path(tempfile.gettempdir()), *_folders_in([os.environ.get("RUNNER_TEMP", ""), "~/."])]
        if storage:
            shared.insert(0, storage)
        named = [*self._links, *_folders_in([*mentions, *self._launch_texts()])]
        named = sorted(set(named) - set(shared), key=lambda folder: (-len(folder.parts), folder))
        has_python = any("python" in command[0] for command in list(self._launch.commands))
        deadline = time.monotonic() + _ALL_OUTSIDE_SECONDS
        outside: dict[Path, tuple[str, bool]] = {}
        for folder in [*named, *shared] if has_python else named:
            is_named = folder in named and not any(folder in each.parents for each in shared)
            seconds = min(_OUTSIDE_SECONDS, deadline - time.monotonic())
            outside.update((path, (kind, is_named)) for path, kind in self._new_files(folder, seconds, True))
        self._take_own(outside)
        _log.debug("searched %d folders beside the job's own, and found %d files", len(named), len(self.files))

    def _take_own(self, outside: dict[Path, tuple[str, bool]]) -> None:
        """Takes the command's own files of those outside, each of which has its kind and whether its folder was named.

        A trace names its process. Other hosts' ranks and other files count beside those, or in a named folder.
        """
        headers = {path: read_header(path) for path, (kind, _) in outside.items() if kind == TRACE}
        here = {path: h.pid for path, h in headers.items() if h and h.pid and h.host in (None, platform.node())}
        ours = {path for path, pid in here.items() if pid in self._launch.pids}
        neighbours = {path for path, header in headers.items() if path in here and header and header.host} - ours
        folders = {path.parent for path in ours}
        for path, (kind, is_named) in outside.items():
            is_near = path.parent in folders or (is_named and (kind != TRACE or not ours))
            if path in ours or (is_near and path not in neighbours):
                self.files[path] = kind
            elif kind == TRACE:
                self.doubtful.append(path)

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
        """Yields each file of a known kind below a folder that has changed since the command began, with its kind."""
        deadline, waiting = time.monotonic() + seconds, deque([(top, 0)])
        while waiting:
            folder, depth = waiting.popleft()
            identity = _identity(folder)
            if identity in self._visited:
                continue
            self._visited.add(identity)
            for entry in _entries(folder):
                if time.monotonic() > deadline:
                    self.unfinished.append(top)
                    return
                path = Path(entry.path)
                with contextlib.suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        kind = self._is_new(entry) and kind_of(path, top)
                        if kind:
                            yield path, kind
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
    """Returns what is the same for all the names that links and mounts give one folder."""
    with contextlib.suppress(OSError):
        status = folder.stat()
        return status.st_dev, status.st_ino
    return folder


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _folders_in(texts: Iterable[str]) -> list[Path]:
    """Returns the deepest existing folder of each path in the texts, whose end may be a file or a template."""
    names = dict.fromkeys(name for text in texts for name in _PATH.findall(text))
    paths = (absolute(os.path.expanduser(name)) for name in list(names)[:_MOST_WORDS])  # noqa: PTH111 (never raises)
    folders = (next(filter(os.path.isdir, (path, *path.parents))) for path in paths)
    return [folder for folder in dict.fromkeys(folders) if not _SYSTEM_FOLDER.match(str(folder))]
