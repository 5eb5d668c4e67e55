"""Gets the stacks of living Python processes: from py-spy, or by having each print its own as it ends."""

from __future__ import annotations

import contextlib
import linecache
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
from typing import Callable, Collection, Iterator, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.environment import current_test, current_variables, initial_variables
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.stacks import Peek, Stack, parse_faulthandler, parse_py_spy, parse_traceback
from ci_matrix.agent.probe import run_bounded

_AT_ONCE = 8
_ENDING_SECONDS = 2
_MOST_OUTLETS = 64


def spy_on(pids: Sequence[int], seconds: float, *flags: str) -> dict[int, Stack | None]:
    """py-spy pauses a process for a moment, unless the flags have `--nonblocking`."""
    deadline = time.monotonic() + seconds

    def dump(pid: int) -> Stack | None:
        program = procfs.is_python(pid) and _py_spy(pid)
        if not program or time.monotonic() > deadline:
            return None
        command = [program, "dump", "--pid", str(pid), "--json", "--full-filenames", *flags]
        ended = run_bounded(command, deadline - time.monotonic())
        return parse_py_spy(pid, ended.output, _source_lines) if ended.code == 0 else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(zip(pids, pool.map(dump, pids)))


def peek_at(pids: Sequence[int], seconds: float, testers: Sequence[Process]) -> Peek:
    """Looks at processes that may be healthy, and so does not pause them. Any of `testers` may still run a test."""
    stacks = spy_on(pids, seconds, "--nonblocking", "--locals")
    is_in_a_test = bool(testers) and (
        any(stack and stack.is_in_a_test for stack in stacks.values())
        or any(current_test(current_variables(pid)) for pid in pids if procfs.is_python(pid))
        or any(map(_runs_its_own_test, testers))
    )
    return Peek(stacks, is_in_a_test)


def sleeps_in_an_event_loop(pid: int) -> bool:
    return bool(re.search(patterns.EVENT_WAITS, procfs.read(pid, "wchan")))


def in_order_of_ending(
    processes: Sequence[Process], ranks: Collection[int], deadline: float, last: Collection[int] = ()
) -> Iterator[int]:
    """Workers often ask to be killed when their parent dies, so the youngest go first.

    Once half of the time has gone, the rest goes to those that tell most: ranks, and then the oldest.
    """
    left = [process.pid for process in sorted(processes, key=lambda process: (process.born, process.pid))]
    halfway = (time.monotonic() + deadline) / 2
    while left:
        if time.monotonic() < halfway:
            pid = min(reversed(left), key=lambda pid: pid in last)
        else:
            pid = min(left, key=lambda pid: (pid in last, pid not in ranks))
        left.remove(pid)
        yield pid


def abort_for_stack(pid: int, output: Output, deadline: float) -> Stack | None:
    """Ends a frozen process, whose faulthandler then prints its threads."""
    return parse_faulthandler(pid, _last_words(pid, signal.SIGABRT, output, deadline))


def interrupt_for_task(pid: int, output: Output, deadline: float) -> Stack | None:
    """Ends a frozen event loop. No stack shows a waiting task, but `asyncio.run` prints where it cancelled its own."""
    return parse_traceback(pid, _last_words(pid, signal.SIGINT, output, deadline))


def catch_dump(output: Output, pids: Sequence[int], cause: Callable[[Callable[[], None]], object]) -> str:
    """Gives what the processes write while `cause` runs, and keeps it off the screen.

    `cause` is given a function to call while it waits, which empties the pipes whose readers are frozen.
    """
    with contextlib.ExitStack() as stack:
        outlets = [descriptor for pid in pids for descriptor in _outlets(pid, output, stack)]
        diverted: list[bytes] = []
        elsewhere: list[list[bytes]] = [[] for _ in outlets]

        def drain() -> None:
            for descriptor, pieces in zip(outlets, elsewhere):
                with contextlib.suppress(OSError):
                    pieces.append(os.read(descriptor, 1 << 18))

        output.diverted = diverted
        stack.callback(setattr, output, "diverted", None)
        cause(drain)
        time.sleep(0.05)  # for the relay to catch up
        drain()
        return b"\n".join(b"".join(pieces) for pieces in (diverted, *elsewhere)).decode(errors="replace")


def _runs_its_own_test(process: Process) -> bool:
    """A shard does. A process that a test has started or forked, and left behind, only inherits that test's name."""
    pid = process.pid
    test = not process.is_fork and procfs.is_python(pid) and current_test(current_variables(pid))
    return bool(test) and test != current_test(initial_variables(pid))


def _last_words(pid: int, number: int, output: Output, deadline: float) -> str:
    """Only one process runs at a time, so that dumps do not mix."""
    deadline = min(deadline, time.monotonic() + _ENDING_SECONDS)

    def end(drain: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))  # a rank's core is many gigabytes
        with contextlib.suppress(OSError):
            if not _signal_main_thread(pid, number):
                os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)
        while procfs.state(pid) not in "ZX" and time.monotonic() < deadline:
            time.sleep(0.005)
            drain()

    is_handled = time.monotonic() < deadline and procfs.has_signal(pid, "SigCgt", number)
    return catch_dump(output, [pid], end) if is_handled else ""


def _signal_main_thread(pid: int, number: int) -> bool:
    """If another thread took the signal, the main one could leave its wait for a peer that has just been ended."""
    if procfs.state(pid) != "T" or procfs.has_signal(pid, "SigBlk", number):  # it could not answer
        return False
    try:
        import ctypes

        return bool(ctypes.CDLL(None).tgkill(pid, pid, number) == 0)
    except (ImportError, OSError, AttributeError):  # glibc has it since 2.30
        return False


def _py_spy(pid: int) -> str | None:
    """Looks on PATH, and in the environment of the process's Python and of ours."""
    beside = [Path(program).parent for program in (procfs.first_argument(pid), sys.executable)]
    folders = [os.environ.get("PATH", ""), *(str(folder) for folder in beside if folder.is_absolute())]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def _source_lines(file: str) -> Sequence[str]:
    return linecache.getlines(file) if Path(file).is_file() else ()


def _outlets(pid: int, output: Output, stack: contextlib.ExitStack) -> Iterator[int]:
    """Opens the other places where a dump may go: a log file, a pipe to a frozen `tee`, or pytest's copy of stderr."""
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
