"""Python stacks from living processes: by py-spy, and where that cannot be had, by faulthandler."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import shutil
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.stacks import Stack, parse_faulthandler, parse_py_spy
from ci_matrix.agent.probe import run_bounded

_AT_ONCE = 8
_ABORT_SECONDS = 2
_MOST_OUTLETS = 64


def is_python(pid: int) -> bool:
    program = Path(procfs.link(pid, "exe") or procfs.command_line(pid).partition(" ")[0]).name
    return bool(re.fullmatch(patterns.PYTHONS, program.replace(" (deleted)", "")))


def spy_on(pids: Sequence[int], seconds: float, pause: bool = True) -> dict[int, Stack | None]:
    """A run that may still be healthy is never paused."""
    deadline = time.monotonic() + seconds

    def dump(pid: int) -> Stack | None:
        program = is_python(pid) and _py_spy(pid)
        if not program or time.monotonic() > deadline:
            return None
        flags = ["--json", "--full-filenames", *([] if pause else ["--nonblocking"])]
        ended = run_bounded([program, "dump", "--pid", str(pid), *flags], deadline - time.monotonic())
        return parse_py_spy(pid, ended.output) if ended.code == 0 else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(zip(pids, pool.map(dump, pids)))


def abort_for_stack(pid: int, output: Output, deadline: float) -> Stack | None:
    """Ends a process that has been frozen, along with all the others: one at a time, so dumps do not mix."""
    caught = re.search(rb"SigCgt:\s*(\w+)", procfs.read(pid, "status"))
    if not caught or not int(caught[1], 16) >> (signal.SIGABRT - 1) & 1:
        return None
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        outlets = list(_outlets(pid, output, stack))
        diverted: list[bytes] = []
        output.diverted = diverted
        stack.callback(setattr, output, "diverted", None)
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))  # a rank's core is many gigabytes
        os.kill(pid, signal.SIGABRT)
        os.kill(pid, signal.SIGCONT)
        elsewhere, deadline = b"", min(deadline, time.monotonic() + _ABORT_SECONDS)
        for _ in iter(lambda: procfs.state(pid) in "ZX" or time.monotonic() > deadline, True):
            time.sleep(0.005)
            elsewhere += b"".join(map(_available, outlets))
        time.sleep(0.02)  # for the relay to catch up
        text = b"".join([*diverted, elsewhere, *map(_available, outlets)])
        return parse_faulthandler(pid, text.decode(errors="replace"))
    return None


def launcher_ranks(pythons: Sequence[Process]) -> dict[int, int]:
    """From the launcher's variables. A rank's own workers inherit them, and are not ranks."""
    found = {process.pid: procfs.variables(process.pid, patterns.RANK_VARIABLES) for process in pythons}
    ranks = {}
    for process in pythons:
        own = found[process.pid]
        text = next((own[name] for name in patterns.RANK_VARIABLES if name in own), "")
        if re.fullmatch("[0-9]{1,9}", text) and own != found.get(process.parent):
            ranks[process.pid] = int(text)
    return ranks


def _py_spy(pid: int) -> str | None:
    """On PATH, or in the environment of the process's Python or of ours."""
    beside = [Path(program).parent for program in (procfs.command_line(pid).partition(" ")[0], sys.executable)]
    folders = [os.environ.get("PATH", ""), *(str(folder) for folder in beside if folder.is_absolute())]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def _outlets(pid: int, output: Output, stack: contextlib.ExitStack) -> Iterator[int]:
    """Where else its dump may go: a log file, a pipe to a frozen `tee`, or pytest's copy of stderr."""
    for name in sorted(procfs.entries(pid, "fd"), key=int)[:_MOST_OUTLETS]:
        path = Path(f"/proc/{pid}/fd/{name}")
        with contextlib.suppress(OSError):
            target = path.stat()
            is_file, is_pipe = stat.S_ISREG(target.st_mode), stat.S_ISFIFO(target.st_mode)
            if path.lstat().st_mode & stat.S_IWUSR and (is_file or (is_pipe and target.st_ino not in output.inodes)):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                if is_file:
                    os.lseek(descriptor, 0, os.SEEK_END)
                yield descriptor


def _available(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 18)
    except OSError:
        return b""
