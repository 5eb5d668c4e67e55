"""Knows a profile's folder: what kind each file is, where a run's files go, and how a browser reaches them."""

from __future__ import annotations

import contextlib
import filecmp
import gzip
import itertools
import json
import os
import pickle
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable
from urllib.parse import quote

from ci_matrix.agent.record import RECORD_FILE, Record
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import write_all

TRACE, SNAPSHOT, FLIGHT_DUMP, COMPILE = "trace", "memory snapshot", "flight recorder dump", "compile log"
TLPARSE_FOLDER, DIFFS_FOLDER, EARLIER_FOLDER = "tlparse", "graph-diffs", "earlier"
LOG_FILE, METRICS_FILE = "output.log", "metrics.json"
PERFETTO = "https://ui.perfetto.dev"
# Perfetto's own site may fetch from this one local address, and else only over HTTPS.
LOCAL_ADDRESS = ("127.0.0.1", 9001)
LOCAL_URL = "http://{}:{}".format(*LOCAL_ADDRESS)
NO_TRACE = (
    "no profiler trace was written; run torch.profiler for at least one active step, and export its trace "
    "below the working folder"
)
NO_COMPILE_LOG = (
    "no compile log was written: torch.compile did not run, or TORCH_TRACE did not reach it, as in a container "
    "that the step starts"
)

_RUN_FOLDER = re.compile(r"/run-([0-9]{1,4})-[\w-]{0,40}/")  # a job's profile has one for each step
_INDEX_FILE = ".ci-matrix-files"  # what the last run left, since the folder may also hold the user's own files
_OWN_NAMES = (LOG_FILE, METRICS_FILE, RECORD_FILE, DIFFS_FOLDER, TLPARSE_FOLDER)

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


# --- Telling its files apart ---


@dataclass(frozen=True)
class ProfileFile:
    """Describes a trace, a memory snapshot, a flight recorder's dump or a compile log."""

    kind: str
    path: Path
    rank: int | None
    iteration: int | None
    run: int | None = None

    def __str__(self) -> str:
        numbers = (f"{name} {n}" for name, n in (("iteration", self.iteration), ("rank", self.rank)) if n is not None)
        return " ".join([self.kind, *numbers])

    def order(self) -> tuple[int, int, int, int, Path]:
        """Returns the key that sorts files by run, kind, iteration and rank, with traces as the first kind."""
        return self.run or 0, list(_NAMES).index(self.kind), self.iteration or 0, self.rank or 0, self.path


@dataclass(frozen=True)
class TraceHeader:
    """Holds what a Chrome trace says of itself before its events."""

    rank: int | None
    world_size: int | None
    host: str | None
    pid: int | None
    mesh: dict[str, int] = field(default_factory=dict)  # the sizes of a device mesh's named dimensions


def kind_of(path: Path, top: Path) -> str | None:
    """Returns a file's kind by its path within the searched folder `top`, or by its start if it is a trace."""
    name = _name_below(top, path)
    kind = next((kind for kind, pattern in _NAMES.items() if pattern.search(name)), None)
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
    """Returns a Chrome trace's header, or None for any other file. It reads only the start of what may be gigabytes."""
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


def profile_files(top: Path) -> list[ProfileFile]:
    """Lists the files of a profile, in order."""
    found = []
    for folder, subfolders, names in os.walk(top):
        skipped = [TLPARSE_FOLDER, DIFFS_FOLDER, *([EARLIER_FOLDER] if Path(folder) == top else [])]
        subfolders[:] = [name for name in subfolders if name not in skipped and name[0] != "."]
        for path in filter(Path.is_file, (Path(folder, name) for name in names)):
            kind = kind_of(path, top)
            if kind:
                found.append(describe_file(kind, path, top))
    return sorted(found, key=ProfileFile.order)


def describe_file(kind: str, path: Path, top: Path) -> ProfileFile:
    """Returns a file with the run, rank and iteration that its path within the profile `top` tells."""
    name = _name_below(top, path)
    run = _RUN_FOLDER.search(name)
    name = name[run.end() :] if run else name  # a step's name may have numbers of its own
    # Elsewhere in a path, as in `lora_rank8`, the word may mean something else, so the trace's own word wins.
    header = read_header(path) if kind == TRACE and not re.match("rank[_-]?[0-9]", path.name) else None
    rank = header.rank if header and header.rank is not None else _last_number("rank", name)
    iteration = _last_number("(?:iteration|step)", name)
    return ProfileFile(kind, path, rank, iteration, int(run[1]) if run else None)


def _name_below(top: Path, path: Path) -> str:
    """Returns a path from the folder `top` on. The folders above that say nothing of the file."""
    return f"/{top.absolute().name}/{path.relative_to(top).as_posix()}"


def _last_number(word: str, path: str) -> int | None:
    found = re.findall(rf"{word}[_-]?([0-9]{{1,9}})(?![a-z0-9])", path)
    return int(found[-1]) if found else None


def _json_number(key: str, text: str) -> int | None:
    found = re.search(rf'"{key}"\s*:\s*([0-9]{{1,9}})\b', text)
    return int(found[1]) if found else None


# --- Keeping one run's files apart from another's ---


def new_run_folder(profile: Path, step: str) -> Path:
    """Makes the folder for one step of a job, such as `run-2-train`."""
    profile.mkdir(parents=True, exist_ok=True)
    words = "-".join(re.findall("[a-z0-9]+", step.lower()))[:40]
    return _new_folder(profile, f"run-{{}}-{words}", len(list(profile.glob("run-*"))) + 1)


def find_copies(profile: Path, found: Iterable[Path]) -> dict[Path, ProfileFile]:
    """Returns the found files that are copies of the profile's traces, each with its original.

    No two runs write a trace alike, since it names their process.
    """
    headers = {path: read_header(path) for path in found}
    traces = [path for path, header in headers.items() if header and header.pid]
    kept = [file for file in profile_files(profile) if file.kind == TRACE] if traces else []
    alike = ((new, old) for new in traces for old in kept if new.name == old.path.name)
    return {new: old for new, old in alike if filecmp.cmp(new, old.path, shallow=False)}


def set_aside_last_run(folder: Path) -> None:
    """Moves what an earlier run left in a reused folder to `earlier/1`, `earlier/2` and so on."""
    paths = [path for path in _last_runs_files(folder) if path.exists()]
    if not paths:
        return
    (folder / EARLIER_FOLDER).mkdir(exist_ok=True)
    earlier = _new_folder(folder / EARLIER_FOLDER, "{}", 1)
    for path in paths:
        place = earlier / path.relative_to(folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)


def write_index(folder: Path, files: Iterable[Path]) -> None:
    """Saves which files this run has left, so that the next can set them aside."""
    (folder / _INDEX_FILE).write_text(json.dumps([str(path.relative_to(folder)) for path in files]))


def _last_runs_files(folder: Path) -> list[Path]:
    try:
        listed = [absolute(folder / name) for name in json.loads((folder / _INDEX_FILE).read_bytes())]
    except (OSError, ValueError, TypeError):
        # The first release wrote no index. A folder that holds the working folder is no profile's alone.
        if not (folder / LOG_FILE).exists() or folder in (Path.cwd(), *Path.cwd().parents):
            return [folder / RECORD_FILE]  # which this run would overwrite
        listed = [file.path for file in profile_files(folder)]
    return [*(folder / name for name in _OWN_NAMES), *(path for path in listed if folder in path.parents)]


def _new_folder(parent: Path, name: str, first: int) -> Path:
    """Makes the folder `name` with the first free number in its `{}`, for which steps side by side may race."""
    for number in itertools.count(first):
        with contextlib.suppress(FileExistsError):
            (parent / name.format(number)).mkdir()
            break
    return parent / name.format(number)


def save_metrics(folder: Path, run: Record) -> None:
    """Writes a run's metrics into a folder, unless the training has left a file of that name there itself."""
    if (run.metrics or run.non_finite_metrics) and not (folder / METRICS_FILE).exists():
        with contextlib.suppress(BadInputError):  # the record has them too
            text = json.dumps({**run.metrics, **run.non_finite_metrics}, indent=1)
            write_all({folder / METRICS_FILE: f"{text}\n".encode()})


# --- Links ---


@dataclass(frozen=True)
class Storage:
    """Holds a folder, and the address at which it is served."""

    folder: Path
    address: str
    perfetto: str

    def link(self, path: Path, kind: str) -> str | None:
        """Returns a link that opens a trace in Perfetto or downloads another file; None outside the folder."""
        path, folder = absolute(path), absolute(self.folder)
        if folder not in path.parents:
            return None
        url = f"{self.address}/{quote(os.fsencode(path.relative_to(folder)))}"
        can_fetch = url.startswith(("https://", f"{LOCAL_URL}/")) or self.perfetto.startswith("http://")
        return f"{self.perfetto}/#!/?url={quote(url, safe=':/')}" if kind == TRACE and can_fetch else url


def absolute(path: Path | str) -> Path:
    """Returns an absolute path without `..`. It follows no link, since storage is often mounted behind one."""
    return Path("/", os.path.abspath(path).lstrip("/"))  # noqa: PTH100 (POSIX keeps a leading `//` apart from `/`)
