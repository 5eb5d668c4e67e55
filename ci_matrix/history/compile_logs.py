"""PyTorch's compile logs: what each graph pass changed, in one pass over a log of any size, and tlparse."""

from __future__ import annotations

import difflib
import json
import re
import shutil
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import md5
from pathlib import Path
from typing import IO

from ci_matrix.agent.probe import run_bounded
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import write_all
from ci_matrix.vendors.reading import dig

_LONGEST_LINE = 1 << 20
_LARGEST_GRAPH, _MOST_LINES = 8 << 20, 50_000
_MOST_PENDING = 100_000
_TLPARSE_SECONDS = 1800
_POST_GRAD = b"inductor_post_grad_graph"  # the one `after` that PyTorch names otherwise
_PASS = re.compile(r"(before|after)_(.{1,200})")


@dataclass(frozen=True)
class _Dump:
    """Where a graph lies in the log. It is read again only to be compared."""

    start: int
    end: int
    checksum: str


@dataclass
class Passes:
    diffs: list[tuple[str, Path]] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def diff_passes(log: Path, folder: Path) -> Passes:
    """Writes a `.diff` into the folder for each pass that changed its graph."""
    passes = Passes()
    pending: defaultdict[tuple[str, str], deque[_Dump]] = defaultdict(deque)
    try:
        for stale in folder.glob("*.diff"):
            stale.unlink()
        with log.open("rb") as scanned, log.open("rb") as file:
            for side, name, compilation, dump in _dumps(scanned, passes.warnings):
                waiting = pending[name, compilation]
                if side == "before" and len(pending) + len(waiting) < _MOST_PENDING:
                    waiting.append(dump)
                elif side == "after" and waiting:  # a pass that runs twice is paired by order
                    _compare(name, waiting.popleft(), dump, file, folder, passes)
                if not waiting:
                    del pending[name, compilation]
    except OSError as error:
        raise BadInputError(Problem(f"cannot read it: {error.strerror}", "check its permissions", str(log))) from None
    if pending:
        names = ", ".join(list(dict.fromkeys(name for name, _ in pending))[:5])
        passes.warnings.append(f"it has no graph from after {names}, as when a log is cut off")
    return passes


def tlparse_program() -> str | None:
    return shutil.which("tlparse") or shutil.which("tlparse", path=Path(sys.executable).parent)


def run_tlparse(program: str, log: Path, folder: Path) -> str | None:
    """What went wrong, if anything. `--overwrite` deletes the folder, which is named after the log."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return error.strerror
    ended = run_bounded(
        [program, str(log.absolute()), "-o", str(folder.absolute()), "--no-browser", "--overwrite"], _TLPARSE_SECONDS
    )
    if ended.code == 0 and (folder / "index.html").is_file():
        return None
    return (
        "it ran out of time"
        if ended.code is None
        else (ended.output.strip().splitlines() or ["it said nothing"])[-1][:300]
    )


def _dumps(file: IO[bytes], warnings: list[str]) -> Iterator[tuple[str, str, str, _Dump]]:
    """A record is one line, and its payload the tab-indented lines below it."""
    position, is_line_start = 0, True
    opened: tuple[str, str, str, int, str] | None = None
    while line := file.readline(_LONGEST_LINE):
        if is_line_start and line[0] != ord("\t"):
            if opened:
                yield (*opened[:3], _Dump(opened[3], position, opened[4]))
            opened = (
                _opening(line, position + len(line))
                if b'"before_' in line or b'"after_' in line or _POST_GRAD in line
                else None
            )
        position, is_line_start = position + len(line), line.endswith(b"\n")
    last = opened and _Dump(opened[3], position, opened[4])
    if not is_line_start or (last and not _is_whole(file, last)):
        warnings.append("it is cut off; what it holds up to there was read")
    elif opened and last:
        yield (*opened[:3], last)


def _opening(line: bytes, start: int) -> tuple[str, str, str, int, str] | None:
    try:
        record = json.loads(line.partition(b"] ")[2])
    except (ValueError, RecursionError):
        return None
    name = str(dig(record, "artifact", "name"))
    found = _PASS.fullmatch("after_post_grad_graph" if name.encode() == _POST_GRAD else name)
    compilation = repr([dig(record, key) for key in ("rank", "frame_id", "frame_compile_id", "attempt")])[:200]
    return found and (found[1], found[2], compilation, start, str(dig(record, "has_payload"))[:64])


def _lines(file: IO[bytes], dump: _Dump) -> list[str]:
    file.seek(dump.start)
    text = file.read(dump.end - dump.start).decode(errors="replace").replace("\r\n", "\n")
    return [line.removeprefix("\t") + "\n" for line in text.split("\n")[:-1]]


def _is_whole(file: IO[bytes], dump: _Dump) -> bool:
    """A log can be cut at the end of a line, which only the record's checksum shows."""
    if dump.end - dump.start > _LARGEST_GRAPH or not re.fullmatch("[0-9a-f]{32}", dump.checksum):
        return dump.end > dump.start
    payload = "".join(_lines(file, dump))
    return dump.checksum in (md5(text.encode(), usedforsecurity=False).hexdigest() for text in (payload, payload[:-1]))


def _compare(name: str, before: _Dump, after: _Dump, file: IO[bytes], folder: Path, passes: Passes) -> None:
    if max(dump.end - dump.start for dump in (before, after)) > _LARGEST_GRAPH:
        passes.warnings.append(
            f"the graphs of {name} are over the limit of {_LARGEST_GRAPH:,} bytes, and were not compared"
        )
        return
    old, new = _lines(file, before), _lines(file, after)
    if old == new:
        passes.unchanged.append(name)
        return
    path = (
        folder
        / f"{len(passes.diffs) + len(passes.unchanged) + 1:03}_{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:100]}.diff"
    )
    write_all({path: "".join(_diff(old, new, path.stem.partition("_")[2])).encode()})
    passes.diffs.append((name, path))


def _diff(old: Sequence[str], new: Sequence[str], name: str) -> Iterator[str]:
    if max(len(old), len(new)) <= _MOST_LINES:
        return difflib.unified_diff(old, new, f"before_{name}", f"after_{name}")
    # difflib's time can grow with the square of this, so the whole graph is shown as replaced.
    head = f"--- before_{name}\n+++ after_{name}\n@@ -1,{len(old)} +1,{len(new)} @@\n"
    return iter([head, *(f"-{line}" for line in old), *(f"+{line}" for line in new)])
