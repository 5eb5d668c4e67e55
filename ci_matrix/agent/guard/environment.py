"""Reads a process's variables as they are now, such as the test that pytest is running.

/proc/PID/environ has only those that it started with. The rest are in its memory, which an ancestor may read
without pausing it, even where py-spy may not.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Iterator

from ci_matrix.agent.guard import procfs

_C_LIBRARIES = ("/libc.so", "/libc-", "/ld-musl")
_DATA_BYTES = 1 << 17  # of each of the library's two areas of data
_ALIGNMENT = 16  # of what `malloc` gives
_MOST_VARIABLES, _LONGEST = 2048, 4096
CURRENT_TEST = "PYTEST_CURRENT_TEST"


def initial_variables(pid: int) -> dict[str, str]:
    return _by_name(procfs.read(pid, "environ").split(b"\0"))


def current_variables(pid: int) -> dict[str, str]:
    """Gives the initial ones where the process has set none, or its memory may not be read."""
    with contextlib.suppress(OSError), Path(f"/proc/{pid}/mem").open("rb", buffering=0) as file:
        entries = _entries(pid, file.fileno())
        if entries:
            return _by_name(entries)
    return initial_variables(pid)


def current_test(variables: dict[str, str]) -> str | None:
    """Gives pytest's id of the test, unless that is a test which runs the guard itself."""
    test = variables.get(CURRENT_TEST)
    return test.replace(" (call)", "") if test and test != os.environ.get(CURRENT_TEST) else None


def _entries(pid: int, memory: int) -> list[bytes]:
    """`setenv` keeps the address of its list. That list is known by its pointers to the initial variables."""
    bounds = procfs.read(pid, "stat").rpartition(b") ")[2].split()[47:49]
    initial = range(*map(int, bounds)) if len(bounds) == 2 else range(0)
    for area in _library_data(pid):
        for address in {word for word in _words(memory, area.start, len(area) // 8) if word % _ALIGNMENT == 0}:
            if address not in initial and any(word in initial for word in _words(memory, address, 4)):
                pointers = itertools.takewhile(bool, _words(memory, address, _MOST_VARIABLES))
                entries = [_read(memory, pointer, _LONGEST).partition(b"\0")[0] for pointer in pointers]
                # The list that the process started with stays on its stack.
                if abs(address - initial.start) > 1 << 23 and entries and all(b"=" in entry for entry in entries):
                    return entries
    return []


def _library_data(pid: int) -> Iterator[range]:
    """Gives the C library's data, and the nameless area after it."""
    lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    for line, following in zip(lines, lines[1:]):
        if " rw" in line and any(name in line for name in _C_LIBRARIES):
            for area in (line, following):
                yield range(*(int(address, 16) for address in area.split()[0].split("-")))[:_DATA_BYTES]


def _words(memory: int, address: int, count: int) -> list[int]:
    data = _read(memory, address, count * 8)
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _read(memory: int, address: int, size: int) -> bytes:
    try:
        return os.pread(memory, size, address)
    except (OSError, OverflowError):
        return b""


def _by_name(entries: list[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry)
