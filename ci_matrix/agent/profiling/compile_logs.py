"""Reads PyTorch's compile logs, of any size, for what each graph pass changed, and runs tlparse on them."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
import re
import shutil
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator, List, Sequence

from ci_matrix.agent.probe import run_bounded
from ci_matrix.agent.profiling.profile import DIFFS_FOLDER, TLPARSE_FOLDER
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.vendors.tool_output import dig

_LONGEST_LINE = 1 << 20
_LARGEST_GRAPH, _MOST_LINES = 8 << 20, 50_000
_MOST_PENDING = 100_000
_TLPARSE_SECONDS = 1800
_POST_GRAD = b"inductor_post_grad_graph"  # the one `after` that PyTorch names otherwise
_CACHE_HIT = re.compile(rb'"name": "(?:fx_graph|aotautograd)_cache_hit"')
_WARM_CACHE = (
    "graphs came from a warm compile cache, so their passes did not run; "
    "set TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 to see them"
)
_PASS = re.compile(r"(before|after)_(.{1,200})")
_TEXT_IN_A_GRAPH = re.compile(
    r"""(?P<type>: "\w{1,20}\[[^"\n]{0,500}")|(?P<string>'(?:\\.|[^'\\\n])*'?|"(?:\\.|[^"\\\n])*"?)|#.*"""
)

_Filter = Callable[[List[str]], List[str]]  # takes a graph's lines, and gives those to show


@dataclass(frozen=True)
class _Dump:
    """Says which graph a record of the log holds, and where. The graph is read again only to be compared."""

    side: str  # before or after
    name: str  # of the pass
    compilation: str
    checksum: str
    start: int
    end: int = 0


@dataclass
class Passes:
    """Holds what one compile log says of its graph passes."""

    diffs: list[tuple[str, Path]] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    report: Path | None = None  # tlparse's


def read_compile_log(log: Path, profile: Path, tlparse: str | None, seconds: float = _TLPARSE_SECONDS) -> Passes:
    """Writes the log's diffs into the profile's folder, and tlparse's report if that takes at most `seconds`."""
    passes = diff_passes(log, profile / DIFFS_FOLDER / _name_of(log, profile))
    if tlparse:
        folder = profile / TLPARSE_FOLDER / _name_of(log, profile)
        failure = _run_tlparse(tlparse, log, folder, seconds)
        if failure:
            passes.warnings.append(f"tlparse failed: {failure}")
        else:
            passes.report = folder / "index.html"
    return passes


def read_withheld_log(log: Path, place: Path, profile: Path) -> Passes:
    """Writes the diffs of a log that stays out of the profile, where it would have had that `place`."""
    return diff_passes(log, profile / DIFFS_FOLDER / _name_of(place, profile), _operations)


def _name_of(log: Path, profile: Path) -> str:
    return "-".join(["log", *log.relative_to(profile).with_suffix("").parts]).replace("dedicated_log_torch_trace_", "")


def _operations(graph: list[str]) -> list[str]:
    """Returns a graph's lines without comments, which quote the program, and with no string but the tensors' types."""

    def without_text(found: re.Match[str]) -> str:
        return "'...'" if found["string"] else found["type"] or ""

    lines = (_TEXT_IN_A_GRAPH.sub(without_text, line) for line in graph)
    return [line for line in lines if line.strip()]


def tally(names: Iterable[str]) -> str:
    """Names each once, as in `fuse (2 times), cse`."""
    return ", ".join(name if times == 1 else f"{name} ({times} times)" for name, times in Counter(names).items())


def diff_passes(log: Path, folder: Path, shown: _Filter = list) -> Passes:
    """Writes a `.diff` into the folder for each pass that changed its graph."""
    passes = Passes()
    pending: defaultdict[tuple[str, str], deque[_Dump]] = defaultdict(deque)
    try:
        for stale in folder.glob("*.diff"):
            stale.unlink()
        with log.open("rb") as scanned, log.open("rb") as file:
            for dump in _dumps(scanned, passes.warnings):
                waiting = pending[dump.name, dump.compilation]
                if dump.side == "before" and len(pending) + len(waiting) < _MOST_PENDING:
                    waiting.append(dump)
                elif dump.side == "after" and waiting:  # a pass that runs twice is paired by order
                    _compare(waiting.popleft(), dump, file, folder, passes, shown)
                if not waiting:
                    del pending[dump.name, dump.compilation]
    except OSError as error:
        raise BadInputError(Problem(f"cannot read it: {error.strerror}", "check its permissions", str(log))) from None
    if pending:
        names = ", ".join(list(dict.fromkeys(name for name, _ in pending))[:5])
        passes.warnings.append(f"it has no graph from after {names}, as when a log is cut off")
    if not (passes.diffs or passes.unchanged or passes.warnings):
        passes.warnings.append("it holds no graph passes, which only the inductor back end logs")
    return passes


def tlparse_program(python: str | None = None) -> str | None:
    """Finds tlparse on PATH, or else beside an interpreter, whose environment need not be activated."""
    folders = os.pathsep.join(str(Path(each).parent) for each in (python, sys.executable) if each)
    return shutil.which("tlparse") or shutil.which("tlparse", path=folders)


def _run_tlparse(program: str, log: Path, folder: Path, seconds: float) -> str | None:
    """Runs tlparse, and returns what went wrong. `--overwrite` deletes the folder, which is named after the log."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return error.strerror
    ended = run_bounded(
        [program, str(log.absolute()), "-o", str(folder.absolute()), "--no-browser", "--overwrite"], seconds
    )
    if ended.code == 0 and (folder / "index.html").is_file():
        return None
    if ended.code is None:
        return "it ran out of time"
    return (ended.output.strip().splitlines() or ["it said nothing"])[-1][:300]


def _dumps(file: IO[bytes], warnings: list[str]) -> Iterator[_Dump]:
    """Yields each graph in a log. A record is a line, with its payload indented below."""
    position, is_line_start = 0, True
    opened: _Dump | None = None
    while line := file.readline(_LONGEST_LINE):
        if is_line_start and line[0] != ord("\t"):
            if opened:
                yield replace(opened, end=position)
            if b"_cache_hit" in line and _CACHE_HIT.search(line) and _WARM_CACHE not in warnings:
                warnings.append(_WARM_CACHE)
            may_open = b'"before_' in line or b'"after_' in line or _POST_GRAD in line  # quicker than reading its JSON
            opened = _dump_opened_by(line, position + len(line)) if may_open else None
        position, is_line_start = position + len(line), line.endswith(b"\n")
    last = replace(opened, end=position) if opened else None
    if not is_line_start or (last and not _is_whole(file, last)):
        warnings.append("it is cut off; what it holds up to there was read")
    elif last:
        yield last


def _dump_opened_by(line: bytes, start: int) -> _Dump | None:
    """Returns the graph that starts below a record's line, or None if the record is of something else."""
    try:
        record = json.loads(line.partition(b"] ")[2])
    except (ValueError, RecursionError):
        return None
    name = str(dig(record, "artifact", "name"))
    found = _PASS.fullmatch("after_post_grad_graph" if name.encode() == _POST_GRAD else name)
    compilation = repr([dig(record, key) for key in ("rank", "frame_id", "frame_compile_id", "attempt")])[:200]
    return _Dump(found[1], found[2], compilation, str(dig(record, "has_payload"))[:64], start) if found else None


def _lines(file: IO[bytes], dump: _Dump) -> list[str]:
    file.seek(dump.start)
    text = file.read(dump.end - dump.start).decode(errors="replace").replace("\r\n", "\n")
    return [line[1:] + "\n" for line in text.split("\n")[:-1]]


def _is_whole(file: IO[bytes], dump: _Dump) -> bool:
    """Says whether a graph is all there. A log can be cut at the end of a line, which only the checksum shows."""
    if dump.end - dump.start > _LARGEST_GRAPH or not re.fullmatch("[0-9a-f]{32}", dump.checksum):
        return dump.end > dump.start
    payload = "".join(_lines(file, dump))
    return dump.checksum in (
        hashlib.new("md5", text.encode(), usedforsecurity=False).hexdigest() for text in (payload, payload[:-1])
    )


def _compare(before: _Dump, after: _Dump, file: IO[bytes], folder: Path, passes: Passes, shown: _Filter) -> None:
    """Adds a pass to `passes`, and writes its diff if it changed the graph."""
    name = before.name
    if max(dump.end - dump.start for dump in (before, after)) > _LARGEST_GRAPH:
        passes.warnings.append(
            f"the graphs of {name} are over the limit of {_LARGEST_GRAPH:,} bytes, and were not compared"
        )
        return
    old, new = shown(_lines(file, before)), shown(_lines(file, after))
    if old == new:
        passes.unchanged.append(name)
        return
    number, plain_name = len(passes.diffs) + len(passes.unchanged) + 1, re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100]
    path = folder / f"{number:03}_{plain_name}.diff"
    write_all({path: "".join(_diff(old, new, plain_name)).encode()})
    passes.diffs.append((name, path))


def _diff(old: Sequence[str], new: Sequence[str], name: str) -> Iterator[str]:
    if max(len(old), len(new)) <= _MOST_LINES:
        return difflib.unified_diff(old, new, f"before_{name}", f"after_{name}")
    # difflib's time can grow with the square of this, so the whole graph is shown as replaced.
    head = f"--- before_{name}\n+++ after_{name}\n@@ -1,{len(old)} +1,{len(new)} @@\n"
    return iter([head, *(f"-{line}" for line in old), *(f"+{line}" for line in new)])
