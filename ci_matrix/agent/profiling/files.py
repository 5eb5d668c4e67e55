"""Tells a profile's files apart, and labels each with its rank and iteration."""

from __future__ import annotations

import contextlib
import gzip
import os
import pickle
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

TRACE, SNAPSHOT, FLIGHT_DUMP, COMPILE = "trace", "memory snapshot", "flight recorder dump", "compile log"
TLPARSE_FOLDER, DIFFS_FOLDER, EARLIER_FOLDER = "tlparse", "graph-diffs", "earlier"
RUN_FOLDER = re.compile(r"(?:^|/)(run-([0-9]{1,4})-[\w-]{0,40})/")  # a job's profile has one for each step

# These are matched against a path. torchtitan's folders have changed names, so a trace is known by its file's.
_NAMES = {
    TRACE: re.compile(r"(?:trace[^/]{0,200}\.json(?:\.gz)?|\.pftrace|\.perfetto-trace)$"),
    SNAPSHOT: re.compile(r"(?:mem(?:ory)?[_-]?snapshot.{0,500}|/(?:dump_)?snapshot[^/]{0,50})\.pickle$"),
    FLIGHT_DUMP: re.compile(r"/comm_traces?/"),
    COMPILE: re.compile(r"/dedicated_log_torch_trace_[^/]{0,200}\.log$"),
}
_HEADER_BYTES = 1 << 18  # the process groups of thousands of ranks come before the first event
_GZIP = b"\x1f\x8b"
_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[\s*\{[^{}]{0,500}"ph"\s*:')
_MESH_GROUP = re.compile(r'"pg_desc": ?"mesh_(\w{1,20})"[^{}]{0,200}?"pg_size": ?([0-9]{1,9})')


@dataclass(frozen=True)
class ProfileFile:
    kind: str
    path: Path
    rank: int | None
    iteration: int | None
    run: int | None = None

    def __str__(self) -> str:
        numbers = (f"{name} {n}" for name, n in (("iteration", self.iteration), ("rank", self.rank)) if n is not None)
        return " ".join([self.kind, *numbers])


@dataclass(frozen=True)
class TraceHeader:
    """What a Chrome trace says of itself before its events."""

    rank: int | None
    world_size: int | None
    host: str | None
    pid: int | None
    mesh: dict[str, int] = field(default_factory=dict)  # the sizes of a device mesh's named dimensions


def kind_of(path: Path, name: str) -> str | None:
    """Goes by `name`, the path within the searched folder. A file under any other name is looked into."""
    kind = next((kind for kind, pattern in _NAMES.items() if pattern.search(f"/{name}")), None)
    return kind or (TRACE if read_header(path) else None)


def is_what_its_name_says(kind: str, path: Path) -> bool:
    """Says whether a file begins as its kind does, and so is no log that is only named like a trace or a dump."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(1)
        if not start or kind == COMPILE or path.suffix in (".pftrace", ".perfetto-trace"):
            return True
        return bool(read_header(path)) if kind == TRACE else start == pickle.PROTO
    return False


def read_header(path: Path) -> TraceHeader | None:
    """Reads only the start of a file, which can be gigabytes long. Returns None if it is no Chrome trace."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
            is_json = file.peek(100).lstrip().startswith((b"{", b"["))
            text = file.read(_HEADER_BYTES).decode(errors="replace") if is_json else ""
    except (OSError, EOFError, zlib.error):
        return None
    if not _EVENTS.search(text) and '"distributedInfo"' not in text:
        return None
    distributed = "".join(re.findall(r'"distributedInfo"\s*:\s*\{[^{}]{0,500}', text)[:1])
    host = re.search(r'"host_name"\s*:\s*"([^"]{1,255})"', text)
    return TraceHeader(
        _json_number("rank", distributed),
        _json_number("world_size", distributed),
        host[1] if host else None,
        _json_number("pid", text),
        {name: int(size) for name, size in _MESH_GROUP.findall(text)},
    )


def profile_files(folder: Path) -> list[ProfileFile]:
    """Lists each run's traces first, by iteration and rank. A trace whose name starts with its rank is not opened."""
    kinds = list(_NAMES)
    return sorted(_walk(folder), key=lambda f: (f.run or 0, kinds.index(f.kind), f.iteration or 0, f.rank or 0, f.path))


def _walk(top: Path) -> Iterator[ProfileFile]:
    for folder, subfolders, names in os.walk(top):
        skipped = (TLPARSE_FOLDER, DIFFS_FOLDER, EARLIER_FOLDER if Path(folder) == top else "")
        subfolders[:] = [name for name in subfolders if name not in skipped and name[0] != "."]
        for path in filter(Path.is_file, (Path(folder, name) for name in names)):
            name = f"{top.absolute().name}/{path.relative_to(top).as_posix()}"
            kind = kind_of(path, name)
            if kind:
                yield labelled(kind, path, name)


def labelled(kind: str, path: Path, name: str) -> ProfileFile:
    """Reads a file's run, rank and iteration from `name`, its path within the profile."""
    run = RUN_FOLDER.search(name)
    name = name[run.end() :] if run else name  # a step's name may have numbers of its own
    # Elsewhere in a path, as in `lora_rank8`, the word may mean something else, so the trace's own word wins.
    header = read_header(path) if kind == TRACE and not re.match("rank[_-]?[0-9]", path.name) else None
    rank = header.rank if header and header.rank is not None else _last_number("rank", name)
    iteration = _last_number("(?:iteration|step)", name)
    return ProfileFile(kind, path, rank, iteration, int(run[2]) if run else None)


def _last_number(word: str, path: str) -> int | None:
    found = re.findall(rf"{word}[_-]?([0-9]{{1,9}})(?![a-z0-9])", path)
    return int(found[-1]) if found else None


def _json_number(key: str, text: str) -> int | None:
    found = re.search(rf'"{key}"\s*:\s*([0-9]{{1,9}})\b', text)
    return int(found[1]) if found else None
