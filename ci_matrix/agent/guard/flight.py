"""NCCL's flight-recorder dumps, where PyTorch has written them or has been set up to."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path
from typing import Iterator, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.environment import initial_variables

_FILE_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_PIPE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_USUAL_PREFIXES = ("/tmp/nccl_trace_rank_", "~/.cache/torch/nccl_trace_rank_", "~/.cache/torch/comm_lib_trace_rank_")
_TORCHTITAN = ("comm_trace*/*", "*/comm_trace*/*", "*/*/comm_trace*/*")
_DUMP_SECONDS = 3
_MOST_BYTES = 30_000_000


def flight_dumps(pids: Sequence[int], since: float, may_ask: bool) -> dict[str, bytes]:
    """By file name. They are pickles: copied, and never loaded. `since` keeps out an earlier run's."""
    places: set[tuple[Path, str]] = {_pattern(Path(os.path.expanduser(prefix))) for prefix in _USUAL_PREFIXES}  # noqa: PTH111
    pipes = set()
    for pid in pids:
        folder = Path(procfs.link(pid, "cwd") or ".")
        found = initial_variables(pid)
        places |= {(folder, pattern) for pattern in _TORCHTITAN if folder.parent != folder}
        places |= {_pattern(folder / found[name]) for name in _FILE_VARIABLES if found.get(name)}
        pipes |= {_pattern(folder / found[_PIPE_VARIABLE])} if found.get(_PIPE_VARIABLE) else set()
    if may_ask and sum(map(_ask_for_dump, _matches(pipes))):
        time.sleep(_DUMP_SECONDS)
    dumps: dict[str, bytes] = {}
    for path in _matches(places):
        with contextlib.suppress(OSError):
            facts, room = path.stat(), _MOST_BYTES - sum(map(len, dumps.values()))
            if stat.S_ISREG(facts.st_mode) and facts.st_mtime >= since and facts.st_size <= room:
                dumps[path.name] = path.read_bytes()
    return dumps


def _pattern(prefix: Path) -> tuple[Path, str]:
    return prefix.parent, f"{prefix.name}[0-9]*"


def _matches(places: set[tuple[Path, str]]) -> Iterator[Path]:
    for folder, pattern in sorted(places):
        with contextlib.suppress(OSError, ValueError):
            yield from sorted(folder.glob(pattern))


def _ask_for_dump(pipe: Path) -> bool:
    with contextlib.suppress(OSError):
        if pipe.is_fifo():
            with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
                return bool(file.write(b"1\n"))
    return False
