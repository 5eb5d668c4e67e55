"""Watches how a command launches its training: the ranks' world size, their flags, and the paths that they name."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from pathlib import Path
from typing import Iterable, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.environment import initial_variables
from ci_matrix.agent.pythons import interpreter_path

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


class Launch:
    def __init__(self, argv: Sequence[str]) -> None:
        self.pids: set[int] = set()
        self.commands = {tuple(argv): None}  # in the order in which they were first seen
        self.working_folders: set[str] = set()
        self.output_variables = _output_variables(dict(os.environ))  # their values, which may name folders
        self._world_sizes: dict[str, set[int]] = {name: set() for name in _WORLD_SIZES}
        self._pythons: dict[bool, str] = {}  # the last interpreter that was seen, by whether it was a rank's
        self._seen: set[tuple[int, bytes]] = set()
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        """Looks from a thread of its own, since the guard's samples can be further apart than a short run lasts."""
        self._thread = threading.Thread(target=self._watch, args=(pid,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread:
            self._thread.join(2)  # reading a process that is stuck in a driver can block

    @property
    def flags(self) -> dict[str, str]:
        """Those of all the commands, with `_` for `-`. A switch has "", and a flag of several values is left out."""
        values: dict[str, set[str]] = {}
        for line in self._lines():
            for name, value in _flags(line):
                values.setdefault(name, set()).update([] if "$" in value else [value])
        return {name: min(found) for name, found in values.items() if len(found) == 1}

    @property
    def python(self) -> str | None:
        """Names a rank's interpreter, or else the last that was started."""
        return self._pythons.get(True) or self._pythons.get(False)

    def world_size(self, from_traces: Iterable[int] = ()) -> int | None:
        """The surest source that has one decides. It is unknown where launches of several sizes were seen."""
        asked = {size for line in self._lines() for size in _sizes_asked_for(line)}
        of_the_job = {size for size in [_count(os.environ.get("WORLD_SIZE"))] if size}
        sizes = next(filter(None, (set(from_traces), *self._world_sizes.values(), asked, of_the_job)), set())
        return min(sizes) if len(sizes) == 1 else None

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
        self.pids.add(pid)
        command = procfs.read(pid, "cmdline")
        if not command or (pid, command) in self._seen or len(self._seen) >= _MOST_COMMANDS:
            return
        self._seen.add((pid, command))
        words = tuple(os.fsdecode(command).rstrip("\0").split("\0"))
        self.commands[words] = None
        folder = procfs.link(pid, "cwd") or "."
        self.working_folders.add(folder)
        environ = initial_variables(pid)
        self.output_variables |= _output_variables(environ)
        python = interpreter_path(words[0], folder, environ)
        if python:
            self._pythons[any(rank in environ for rank in _WORLD_SIZES.values())] = python
        for name, rank in _WORLD_SIZES.items():
            # A cluster may give the whole job these two, and mean its number of nodes.
            is_inherited = all(environ.get(each) == os.environ.get(each) for each in (name, rank, "LOCAL_RANK"))
            size = _count(environ.get(name))
            if size and rank in environ and not is_inherited:
                self._world_sizes[name].add(size)

    def named_file(self, *flags: str) -> Path | None:
        """Finds the file that one of these flags names, from any of the commands' working folders."""
        given = self.flags
        folders = [".", *sorted(self.working_folders)]
        paths = [Path(folder, given[flag]) for flag in flags if flag in given for folder in folders]
        missing = (path for path in paths if path.suffix in (".json", ".toml"))  # not the word after a switch
        return next(filter(os.path.isfile, paths), None) or next(missing, None)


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
