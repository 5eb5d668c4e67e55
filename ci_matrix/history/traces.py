"""A profile's files by their names alone, and links to them that can work."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ci_matrix.agent.profile import COMPILE_LOG, SNAPSHOT, TRACE

PROFILER_TRACE, MEMORY_SNAPSHOT, COMPILE = "trace", "memory snapshot", "compile log"
TLPARSE_FOLDER, DIFFS_FOLDER = "tlparse", "graph-diffs"
# Perfetto's own site may fetch from this one local address, and else only over HTTPS.
LOCAL_ADDRESS = ("127.0.0.1", 9001)

_KINDS = {PROFILER_TRACE: TRACE, MEMORY_SNAPSHOT: SNAPSHOT, COMPILE: COMPILE_LOG}


@dataclass(frozen=True)
class ProfileFile:
    kind: str
    path: Path
    rank: int | None
    iteration: int | None

    def __str__(self) -> str:
        numbers = (f"{name} {n}" for name, n in (("iteration", self.iteration), ("rank", self.rank)) if n is not None)
        return " ".join([self.kind, *numbers])


@dataclass(frozen=True)
class Storage:
    """A folder, and the address at which it is served."""

    folder: Path
    address: str
    perfetto: str

    def link(self, file: ProfileFile) -> str | None:
        path = Path(os.path.abspath(file.path))  # noqa: PTH100 (a link to a mount must stay one)
        if not path.is_relative_to(self.folder):
            return None
        url = f"{self.address}/{quote(os.fsencode(path.relative_to(self.folder)))}"
        can_fetch = url.startswith(("https://", "http://{}:{}/".format(*LOCAL_ADDRESS))) or self.perfetto.startswith(
            "http://"
        )
        return f"{self.perfetto}/#!/?url={quote(url, safe=':/')}" if file.kind == PROFILER_TRACE and can_fetch else url


def profile_files(folder: Path) -> list[ProfileFile]:
    """Traces first, by iteration and rank. None is opened."""
    return sorted(_walk(folder), key=lambda f: (list(_KINDS).index(f.kind), f.iteration or 0, f.rank or 0, f.path))


def _walk(top: Path) -> Iterator[ProfileFile]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name not in (TLPARSE_FOLDER, DIFFS_FOLDER) and name[0] != "."]
        for path in (Path(folder, name) for name in names):
            inside = f"{top.absolute().name}/{path.relative_to(top).as_posix()}"
            kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(inside)), None)
            if kind and path.is_file():
                yield ProfileFile(kind, path, _last_number("rank", inside), _last_number("(?:iteration|step)", inside))


def _last_number(word: str, path: str) -> int | None:
    found = re.findall(rf"{word}[_-]?([0-9]{{1,9}})(?![a-z0-9])", path)
    return int(found[-1]) if found else None
