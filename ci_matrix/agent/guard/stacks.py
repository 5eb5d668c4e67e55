"""Takes the stacks of Python processes: from py-spy, or by having each print its own as it ends."""

from __future__ import annotations

import contextlib
import itertools
import json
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
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.procfs import Process, initial_variables
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.probe import run_bounded

_WAIT_DEPTH = 3  # a wait's loop calls helpers
MAIN_THREAD = "MainThread"
TASK = "asyncio task"  # the name of what stands among the threads for one

_AT_ONCE = 8  # runs of py-spy
_ENDING_SECONDS = 2  # for a process to print its stack and end
_MOST_OUTPUTS = 64

_C_LIBRARIES = ("/libc.so", "/libc-", "/ld-musl")
_DATA_BYTES = 1 << 17  # of each of the library's two areas of data
_ALIGNMENT = 16  # of what `malloc` gives
_MOST_VARIABLES, _LONGEST_VARIABLE = 2048, 4096
CURRENT_TEST = "PYTEST_CURRENT_TEST"


class Frame(NamedTuple):
    """Holds one call on a stack."""

    file: str
    line: int
    function: str  # with its class, where the source of the stack gives that
    variables: int = 0  # a hash of its local ones, where they were read
    is_polling: bool = False  # it is named like a wait, and stands in a `while` loop
    may_have_moved: bool = False  # it stands in a module's loop, whose variables are globals, which are not read
    may_loop_for_ever: bool = False  # it stands in a loop with no fixed end, or its source cannot be read

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    def matches(self, pattern: str) -> bool:
        """Says whether the pattern is found in FILE:FUNCTION, where the function's name is without its class."""
        return bool(re.search(pattern, f"{self.file}:{self.name}"))

    def as_test_id(self) -> str:
        return f"{self.file}::{self.function.replace('.', '::')}"


class Thread(NamedTuple):
    """Holds the stack of one thread."""

    name: str
    frames: tuple[Frame, ...]  # the innermost first
    is_running: bool = False
    native: tuple[str, ...] = ()  # the calls below the innermost frame, the innermost first

    @property
    def own_frame(self) -> Frame | None:
        """Returns the innermost frame that is not a library's."""
        return next((frame for frame in self.frames if not re.search(patterns.LIBRARY_FILES, frame.file)), None)

    @property
    def wait(self) -> tuple[Frame, ...] | None:
        """Returns the known wait in which it stands and the calls that led there, or None."""
        if any(frame.may_have_moved for frame in self.frames):
            return None
        for depth, frame in enumerate(self.frames[:_WAIT_DEPTH]):
            if frame.is_polling or frame.matches(patterns.KNOWN_WAITS):
                return (frame._replace(line=0), *self.frames[depth + 1 :])  # a loop has several lines
        return None


class Stack(NamedTuple):
    """Holds the stacks of all the threads of one process."""

    pid: int
    threads: tuple[Thread, ...]  # a waiting task first, and then the main thread
    rank: int | None = None

    @property
    def thread(self) -> Thread:
        """Returns the thread that tells most: the one that runs the test, or else the first."""
        return next((thread for thread in self.threads if _test_frame(thread.frames)), self.threads[0])

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.thread.frames

    @property
    def test(self) -> Frame | None:
        return _test_frame(self.frames)

    @property
    def is_in_a_test(self) -> bool:
        return any(frame.matches(patterns.TEST_RUNNERS) for thread in self.threads for frame in thread.frames)

    @property
    def is_exiting(self) -> bool:
        return any(frame.matches(patterns.EXIT_WAITS) for frame in self.frames)

    @property
    def waits_for_a_peer(self) -> bool:
        """Says whether it seems to wait for another process. This guess may order a report, but not shorten a limit."""
        waits = (patterns.KNOWN_WAITS, patterns.NAMED_WAITS, patterns.PEER_WAITS)
        return any(frame.matches(pattern) for frame in self.frames[:_WAIT_DEPTH] for pattern in waits)

    @property
    def waits_for_a_child(self) -> bool:
        return any(frame.matches(patterns.CHILD_WAITS) for frame in self.frames[:_WAIT_DEPTH])

    @property
    def wait(self) -> tuple[Frame, ...] | None:
        """Returns the first known wait among its threads, unless some thread is running anything else."""
        if any(thread.is_running and not thread.wait for thread in self.threads):
            return None
        return next((thread.wait for thread in self.threads if thread.wait), None)

    def has_moved_on_from(self, before: Stack | None) -> bool:
        """Says whether a running thread has got further. A change within a loop that may be a spin does not count."""
        earlier = {thread.name: thread.frames for thread in before.threads} if before else {}
        for thread in (thread for thread in self.threads if thread.is_running):
            for old, new in zip(reversed(earlier.get(thread.name, ())), reversed(thread.frames)):
                is_same_call = (old.file, old.function) == (new.file, new.function)
                if is_same_call and (old.may_loop_for_ever or new.may_loop_for_ever):
                    break
                if old != new:
                    return True
        return False

    def with_task_of(self, other: Stack) -> Stack:
        """Returns this stack with the other's waiting asyncio task before its threads."""
        return self._replace(threads=(*(thread for thread in other.threads if thread.name == TASK), *self.threads))


class StackSample(NamedTuple):
    """Holds the stacks of running processes at one moment, by pid."""

    stacks: Mapping[int, Stack | None]
    is_in_a_test: bool = False


def _test_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """Returns the outermost frame that is a test's own function."""
    tests = (f for f in reversed(frames) if f.name.startswith("test") and "test" in f.file.rpartition("/")[2])
    return next((frame for frame in tests if "/_pytest/" not in frame.file), None)


# From py-spy


def sample_stacks(pids: Sequence[int], seconds: float, testers: Sequence[Process]) -> StackSample:
    """Returns the stacks of processes that may be healthy, and so does not pause them.

    If there are `testers`, it also says whether any of all these processes still runs a test.
    """
    stacks = read_with_py_spy(pids, seconds, "--nonblocking", "--locals")
    is_in_a_test = bool(testers) and (
        any(stack and stack.is_in_a_test for stack in stacks.values())
        or any(current_test(current_variables(pid)) for pid in pids if procfs.is_python(pid))
        or any(map(_runs_its_own_test, testers))
    )
    return StackSample(stacks, is_in_a_test)


def read_with_py_spy(pids: Sequence[int], seconds: float, *flags: str) -> dict[int, Stack | None]:
    """Returns py-spy's stack of each process, or None for it. py-spy pauses a process, unless told `--nonblocking`."""
    deadline = time.monotonic() + seconds

    def dump(pid: int) -> Stack | None:
        program = procfs.is_python(pid) and _find_py_spy(pid)
        if not program or time.monotonic() > deadline:
            return None
        command = [program, "dump", "--pid", str(pid), "--json", "--full-filenames", *flags]
        ended = run_bounded(command, deadline - time.monotonic())
        return parse_py_spy(pid, ended.output, _source_lines) if ended.code == 0 else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(zip(pids, pool.map(dump, pids)))


def _find_py_spy(pid: int) -> str | None:
    """Returns the path of py-spy: on PATH, or beside the process's Python or ours."""
    beside = [Path(program).parent for program in (procfs.first_argument(pid), sys.executable)]
    folders = [os.environ.get("PATH", ""), *(str(folder) for folder in beside if folder.is_absolute())]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def _source_lines(file: str) -> Sequence[str]:
    return linecache.getlines(file) if Path(file).is_file() else ()


def parse_py_spy(pid: int, text: str, source_of: Callable[[str], Sequence[str]] = lambda file: ()) -> Stack | None:
    """Parses the output of `py-spy dump --json`. `source_of` returns the lines of a file."""

    def frame_of(found: Mapping[str, Any]) -> Frame:
        variables = tuple((each["name"], each["repr"]) for each in found.get("locals") or ())
        frame = Frame(found["filename"], found["line"], found["name"], hash(variables) if variables else 0)
        is_named, is_module = frame.matches(patterns.NAMED_WAITS), frame.function == "<module>"
        source = source_of(frame.file)
        loops = list(_loops_around(source, frame.line))
        is_endless = any(re.match(patterns.ENDLESS_LOOPS, loop) for loop in loops)
        return frame._replace(
            is_polling=is_named and is_endless,
            may_have_moved=is_module and bool(loops),
            may_loop_for_ever=is_endless or not (source or frame.file.startswith("<frozen")),
        )

    def thread_of(found: Mapping[str, Any]) -> Thread:
        native = itertools.takewhile(lambda frame: frame.get("module"), found["frames"])
        return Thread(
            found["thread_name"] or f"thread {found['os_thread_id']}",
            tuple(frame_of(frame) for frame in found["frames"] if not frame.get("module")),
            found["active"],
            tuple(f"{f['name']} ({f['module'].rpartition('/')[2]})" for f in native if not f["name"].startswith("0x")),
        )

    try:
        listed = sorted(json.loads(text), key=lambda t: t["os_thread_id"] != pid and t["thread_name"] != MAIN_THREAD)
        threads = tuple(thread for thread in map(thread_of, listed) if thread.frames)
    except (ValueError, LookupError, TypeError):
        return None
    return Stack(pid, threads) if threads else None


def _loops_around(lines: Sequence[str], number: int) -> Iterator[str]:
    """Yields the first line of each loop that a line of a source file begins, or lies in within its function."""
    indent = float("inf")
    for line in reversed(lines[:number]):
        code = line.lstrip()
        if code[:1] not in "#)" and len(line) - len(code) < indent:
            indent = len(line) - len(code)
            if re.match(r"(?:async )?def\b", code):
                return
            yield from re.findall(r"^(?:for|while)\b.*", code)


# From a process that is ended for it


def in_order_of_ending(
    processes: Collection[Process], ranks: Collection[int], deadline: float, last: Collection[int] = ()
) -> Iterator[int]:
    """Yields the pids in the order in which to end the processes for their stacks, with those in `last` at the end.

    Workers often ask to be killed when their parent dies, so the youngest go first. Once half of the time has gone,
    the rest goes to those that tell most: ranks, and then the oldest.
    """
    left = [process.pid for process in sorted(processes, key=lambda process: process.start_order)]
    halfway = (time.monotonic() + deadline) / 2
    while left:
        if time.monotonic() < halfway:
            pid = min(reversed(left), key=lambda pid: pid in last)
        else:
            pid = min(left, key=lambda pid: (pid in last, pid not in ranks))
        left.remove(pid)
        yield pid


def abort_for_stack(pid: int, output: Output, deadline: float) -> Stack | None:
    """Ends a frozen process, and returns the stack that its faulthandler prints."""
    return parse_faulthandler(pid, _last_words(pid, signal.SIGABRT, output, deadline))


def interrupt_for_task(pid: int, output: Output, deadline: float) -> Stack | None:
    """Ends a frozen event loop, and returns where its task waited. No stack shows that, but `asyncio.run` prints it."""
    return parse_traceback(pid, _last_words(pid, signal.SIGINT, output, deadline))


def catch_dump(output: Output, pids: Sequence[int], cause: Callable[[Callable[[], None]], object]) -> str:
    """Returns what the processes write while `cause` runs, and keeps it off the screen.

    `cause` is given a function to call while it waits, which empties the pipes whose readers are frozen.
    """
    with contextlib.ExitStack() as stack:
        outputs = [descriptor for pid in pids for descriptor in _other_outputs(pid, output, stack)]
        diverted: list[bytes] = []
        elsewhere: list[list[bytes]] = [[] for _ in outputs]

        def drain() -> None:
            for descriptor, pieces in zip(outputs, elsewhere):
                with contextlib.suppress(OSError):
                    pieces.append(os.read(descriptor, 1 << 18))

        output.diverted = diverted
        stack.callback(setattr, output, "diverted", None)
        cause(drain)
        time.sleep(0.05)  # for the relay to catch up
        drain()
        return b"\n".join(b"".join(pieces) for pieces in (diverted, *elsewhere)).decode(errors="replace")


def _last_words(pid: int, number: int, output: Output, deadline: float) -> str:
    """Sends a signal to a frozen process, and returns what it prints as it ends. Its peers stay frozen meanwhile."""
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
    """Sends the signal to the main thread itself, and says whether it could.

    If another thread took it, the main one could leave its wait for a peer that has just been ended.
    """
    if procfs.state(pid) != "T" or procfs.has_signal(pid, "SigBlk", number):  # it could not answer
        return False
    return procfs.c_function("tgkill")(pid, pid, number) == 0  # glibc has it since 2.30


def _other_outputs(pid: int, output: Output, stack: contextlib.ExitStack) -> Iterator[int]:
    """Opens the other places where a dump may go: a log file, a pipe to a frozen `tee`, or pytest's copy of stderr."""
    for name in sorted(procfs.entries(pid, "fd"), key=int)[:_MOST_OUTPUTS]:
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


def parse_faulthandler(pid: int, text: str, *, of_any_signal: bool = False) -> Stack | None:
    """Parses the last dump of an abort in the text, which lists the main thread last."""
    _, found, dump = text.rpartition("Fatal Python error: " + ("" if of_any_signal else "Aborted"))
    blocks = _blocks(dump, ("Thread 0x", "Current thread 0x", "Stack (")) if found else []
    threads = tuple(
        Thread(f"thread {number}" if number else MAIN_THREAD, frames) for number, frames in enumerate(reversed(blocks))
    )
    return Stack(pid, threads) if threads else None


def parse_traceback(pid: int, text: str) -> Stack | None:
    """Parses what an interrupted Python printed. Since 3.11, that starts with where its task was cancelled."""
    cancelled, _, rest = text.rpartition("asyncio.exceptions.CancelledError")
    of_task = _blocks(cancelled, ("Traceback (most",))
    of_main_thread = _blocks(rest.rpartition("KeyboardInterrupt")[0], ("Traceback (most",))
    threads = []
    if of_task:
        threads.append(Thread(TASK, of_task[0][::-1]))
    if of_main_thread:
        threads.append(Thread(MAIN_THREAD, of_main_thread[-1][::-1]))
    return Stack(pid, tuple(threads)) if threads else None


def _blocks(text: str, headings: tuple[str, ...]) -> list[tuple[Frame, ...]]:
    """Returns the frames below each line that starts with one of the headings."""
    blocks: list[list[Frame]] = []
    for line in text.splitlines():
        frame = re.fullmatch(r'  File "([^"]*)", line (\d{1,9}|\?\?\?),? in ([\w.<>\\?]+(?: [\w<>]+>)?).*', line)
        if line.startswith(headings):
            blocks.append([])
        elif frame and blocks:
            blocks[-1].append(Frame(frame[1], int(frame[2].strip("?") or 0), frame[3]))
    return [tuple(frames) for frames in blocks if frames]


# The running test


def current_test(variables: dict[str, str]) -> str | None:
    """Returns pytest's id of the running test, unless that is a test which runs the guard itself."""
    test = variables.get(CURRENT_TEST)
    return test.replace(" (call)", "") if test and test != os.environ.get(CURRENT_TEST) else None


def _runs_its_own_test(process: Process) -> bool:
    """Says whether a process has begun a test itself, as a shard does. What a test starts only inherits its name."""
    pid = process.pid
    test = not process.is_fork and procfs.is_python(pid) and current_test(current_variables(pid))
    return bool(test) and test != current_test(initial_variables(pid))


def current_variables(pid: int) -> dict[str, str]:
    """Returns a process's variables as they are now, or its initial ones where its memory may not be read.

    /proc/PID/environ has only those that it started with. The rest are in its memory, which an ancestor may read
    without pausing it, even where py-spy may not.
    """
    with contextlib.suppress(OSError), Path(f"/proc/{pid}/mem").open("rb", buffering=0) as file:
        entries = _assignments(pid, file.fileno())
        if entries:
            return procfs.parse_variables(map(os.fsdecode, entries))
    return initial_variables(pid)


def _assignments(pid: int, memory: int) -> list[bytes]:
    """Returns each NAME=VALUE of the list that `setenv` keeps, which is known by its pointers to initial variables."""
    bounds = procfs.read(pid, "stat").rpartition(b") ")[2].split()[47:49]
    initial = range(*map(int, bounds)) if len(bounds) == 2 else range(0)
    for area in _library_data(pid):
        for address in {word for word in _words(memory, area.start, len(area) // 8) if word % _ALIGNMENT == 0}:
            if address not in initial and any(word in initial for word in _words(memory, address, 4)):
                pointers = itertools.takewhile(bool, _words(memory, address, _MOST_VARIABLES))
                entries = [_read_memory(memory, pointer, _LONGEST_VARIABLE).partition(b"\0")[0] for pointer in pointers]
                # The list that the process started with stays on its stack.
                if abs(address - initial.start) > 1 << 23 and entries and all(b"=" in entry for entry in entries):
                    return entries
    return []


def _library_data(pid: int) -> Iterator[range]:
    """Yields the areas of memory that hold the C library's data: its own, and the nameless one after it."""
    lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    for line, following in zip(lines, lines[1:]):
        if " rw" in line and any(name in line for name in _C_LIBRARIES):
            for area in (line, following):
                yield range(*(int(address, 16) for address in area.split()[0].split("-")))[:_DATA_BYTES]


def _words(memory: int, address: int, count: int) -> list[int]:
    data = _read_memory(memory, address, count * 8)
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _read_memory(memory: int, address: int, size: int) -> bytes:
    try:
        return os.pread(memory, size, address)
    except (OSError, OverflowError):
        return b""
