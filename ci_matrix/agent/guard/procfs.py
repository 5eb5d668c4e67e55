"""Reads the command's processes from /proc. Any of them may end while it is being read."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import time
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Tuple

from ci_matrix.agent.guard import patterns

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_THREADS = 64
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags

ProcessKey = Tuple[int, int]  # a pid, and when that process was born


class Process(NamedTuple):
    """Holds what one reading of /proc says of a process."""

    pid: int
    parent: int = 0
    name: str = ""  # as it calls itself, which may be with its arguments; for messages, see `program`
    state: str = "S"
    born: int = 0  # in the kernel's ticks; with the pid, it tells one process from any other
    started: float = 0.0  # on the samples' clock, and a little off at each reading, so only `born` orders two
    cpu: float = 0.0  # seconds
    children_faults: int = 0  # rises with each child that it has waited for, however brief
    memory: int = 0  # resident bytes
    threads: int = 1
    is_fork: bool = False  # it still runs the program of the process that forked it
    is_runnable: bool = False  # a thread has a core, waits for one or for a disk, or ran during the look
    read: int = 0  # bytes, its ended children's included
    new_input: int = 0  # bytes that it has not read before: from a disk or a connection, or further into a file
    written: int = 0
    written_itself: int = 0  # by its main thread
    stored: int = 0  # bytes of files that it has changed on a disk, its ended children's included
    is_opaque: bool = False  # those counters are not ours to read, as under `sudo`
    exit_status: int | None = None  # as `waitpid` gives it, while the process is a zombie
    executable: str = ""  # the name of a file that it is known to run
    script: str = ""  # the name of the file that it interprets; like `name`, it is not for messages
    command: int = 0  # a hash of its arguments, or 0 where they are unknown
    ignores_interrupt: bool = False  # as what a shell puts in the background does
    catches_abort: bool = False  # as a Python with faulthandler does

    @property
    def program(self) -> str:
        """Returns its name for a message. Its own `name` will not do, since a job can put anything there."""
        return self.executable or "a program"

    @property
    def names(self) -> set[str]:
        """Returns the names by which a table may know it, since many tools are scripts that `env` starts."""
        return {self.name, self.script}

    @property
    def key(self) -> ProcessKey:
        return self.pid, self.born

    @property
    def start_order(self) -> tuple[int, int]:
        """Returns a value that is lower for a process that started earlier."""
        return self.born, self.pid

    @property
    def has_readable_memory(self) -> bool:
        """Says whether a read of its arguments or variables will return. A stuck driver may lock its memory."""
        return self.state in "RS"


class Tree:
    """Finds all of the processes that the command started, and no others. `helpers` are the guard's own children."""

    def __init__(self, root: int | None, helpers: Collection[int] = ()) -> None:
        self.root = root
        first = stat(root) if root else None
        self._birth = first.start_order if first else (0, root or 0)
        self._helpers = helpers
        self._known: dict[ProcessKey, Process] = {}
        self._sampled: dict[ProcessKey, Process] = {}
        self._strangers: dict[int, int] = {}  # they need no second look

    def members(self) -> list[Process]:
        """Returns the living processes, parents first."""
        children: dict[int, list[Process]] = {}
        found = []
        for process in self._candidates():
            if process.key in self._known or self._is_root(process):
                found.append(process)
            else:
                children.setdefault(process.parent, []).append(process)
        for process in found:  # it grows
            found += children.pop(process.pid, ())
        found = [process._replace(executable=self._executable(process)) for process in found]
        self._known = {process.key: process for process in found}
        return sorted((p for p in found if p.exit_status is None), key=lambda p: p.start_order)

    def zombies(self) -> list[Process]:
        """Returns the processes that had ended at the last look, and that no parent had yet waited for."""
        return [process for process in self._known.values() if process.exit_status is not None]

    def sample(self) -> list[Process]:
        """Returns the living processes, with their commands and their counters of input and output."""
        members, earlier = self.members(), self._sampled
        seems_asleep = not any(process.state in "RD" for process in members)
        if seems_asleep and _marks(members) != _marks(earlier.values()):
            members = self._look_again(_marks(members))
        sampled = {}
        for process in members:
            before = earlier.get(process.key)
            sampled[process.key] = _with_counters(_with_command(process, before), before)
        self._sampled = sampled
        return list(sampled.values())

    def _executable(self, process: Process) -> str:
        known = self._known.get(process.key)
        if known and known.executable and known.name == process.name:
            return known.executable
        return _executable_name(process.pid, process.name)

    def _look_again(self, first: set[object]) -> list[Process]:
        """Returns the members once more, and marks as runnable whatever has changed since the `first` look.

        While /proc is read, one child may end and the next begin, so that a busy tree seems asleep. Each process is
        read a third time, since a child that the second look listed may have ended after its parent was read.
        """
        return [p._replace(is_runnable=not _marks([stat(p.pid)]) <= first) for p in self.members()]

    def _is_root(self, process: Process) -> bool:
        return process.parent == os.getpid()

    def _candidates(self) -> Iterator[Process]:
        """Yields the processes that may be the command's. One that is known to be a stranger is not read again."""
        listed = list_processes()
        strangers = self._strangers = dict(self._strangers.items() & listed.items())
        guard, known = os.getpid(), {pid for pid, _ in self._known}
        for pid in sorted(listed.keys() - strangers.keys() - {guard, *self._helpers}):
            process = stat(pid)
            if not process:
                continue
            is_older = process.born < self._birth[0] or (process.parent == guard and process.start_order < self._birth)
            is_engines = process.name in patterns.CONTAINER_KEEPERS
            if is_older or is_engines or (process.parent in strangers and pid not in known):
                strangers[pid] = listed[pid]
            else:
                yield process


def ancestors(pid: int, parents: Mapping[int, int]) -> Iterator[int]:
    """Yields a process's parent, that one's parent, and so on."""
    for _ in parents:  # a pid that was used again could make a circle
        if pid not in parents:
            return
        pid = parents[pid]
        yield pid


def with_descendants(pids: set[int], processes: Collection[Process]) -> set[int]:
    found = set(pids)
    while pids:
        pids = {process.pid for process in processes if process.parent in pids} - found
        found |= pids
    return found


def list_processes() -> dict[int, int]:
    """Returns the inode of each pid's folder, which tells when a pid has been used again."""
    with os.scandir("/proc") as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def _executable_name(pid: int, own_name: str) -> str:
    """Returns the name of the file that a process runs.

    It can give itself any name, so `own_name` counts only if a program has it, as `sh` and BusyBox's do.
    """
    folder, _, file = executable_path(pid).rpartition("/")
    paths = (f"{each}/{own_name}" for each in (folder, "/usr/bin", "/bin"))
    return own_name if any(map(os.path.isfile, paths)) else file


def executable_path(pid: int) -> str:
    return link(pid, "exe").replace(" (deleted)", "")


def _marks(processes: Iterable[Process | None]) -> set[object]:
    """Returns what changes when a process starts, wakes, ends or waits for a child."""
    return {process and (process.key, process.state, process.children_faults) for process in processes}


def _with_command(process: Process, before: Process | None) -> Process:
    """Returns the process with what its arguments tell: its script, and a hash of them."""
    if before and before.command and (before.name, before.is_fork) == (process.name, process.is_fork):
        return process._replace(script=before.script, command=before.command)
    words = arguments(process.pid) if process.has_readable_memory else []
    is_interpreter = process.name in patterns.SHELLS or re.fullmatch(patterns.PYTHONS, process.name)
    script = words[1].rpartition("/")[2] if is_interpreter and words[1:] else ""
    return process._replace(script=script, command=hash(tuple(words)) if words else 0)


def _with_counters(process: Process, before: Process | None) -> Process:
    """Returns the process with its counters from /proc/PID/io, and with whether it wants a core."""
    pid, is_runnable = process.pid, process.is_runnable or process.state in "RD"
    counts = [int(count) for count in read(pid, "io").split()[1::2]]
    if len(counts) < 7:
        # One that is ending has no counters either, and keeps those that it had.
        last = before if before and state(pid) in "ZX" else process
        return last._replace(is_runnable=is_runnable, is_opaque=state(pid) not in "ZX")
    rchar, wchar, _, _, read_bytes, write_bytes, cancelled_write_bytes = counts[:7]
    is_alone = process.threads == 1 and not process.children_faults
    has_run = before is not None and (before.cpu, before.children_faults) != (process.cpu, process.children_faults)
    return process._replace(
        written_itself=wchar if is_alone else _written_by_main_thread(pid),
        is_runnable=is_runnable or (has_run and process.threads > 1 and _has_runnable_thread(pid)),
        read=rchar,
        new_input=read_bytes,
        written=wchar,
        stored=write_bytes - cancelled_write_bytes,
    )


def _written_by_main_thread(pid: int) -> int:
    words = read(pid, f"task/{pid}/io").split()
    return int(words[3]) if len(words) > 3 else 0


def read(pid: int, name: str) -> bytes:
    """Returns the start of /proc/PID/NAME, or nothing if it cannot be read."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 18 if name in ("environ", "cmdline") else 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def link(pid: int, name: str) -> str:
    """Returns where /proc/PID/NAME leads, or "" if it cannot be read."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def entries(pid: int, folder: str) -> list[str]:
    """Returns the names in /proc/PID/FOLDER, or none if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{pid}/{folder}")  # noqa: PTH208 - a Path for each of 1,000 descriptors is slow
    return []


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline")).split("\0")[:-1]


def initial_variables(pid: int) -> dict[str, str]:
    """Returns the variables with which a process started."""
    return parse_variables(os.fsdecode(read(pid, "environ")).split("\0"))


def parse_variables(assignments: Iterable[str]) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in assignments if each)


def first_argument(pid: int) -> str:
    return os.fsdecode(read(pid, "cmdline").partition(b"\0")[0])


def is_python(pid: int) -> bool:
    return bool(re.fullmatch(patterns.PYTHONS, (executable_path(pid) or first_argument(pid)).rpartition("/")[2]))


def command_line(pid: int) -> str:
    words = read(pid, "cmdline").rstrip(b"\0").decode(errors="replace").split("\0")
    return shlex.join(words) if len(words) > 1 else words[0]  # a process that has renamed itself has one word


def state(pid: int) -> str:
    """Returns the letter of a process's state, which is X for one that has gone."""
    process = stat(pid)
    return process.state if process else "X"


def has_signal(pid: int, field: str, number: int) -> bool:
    """Says whether a mask in the process's status, such as `SigCgt` for the caught ones, holds the signal."""
    mask = read(pid, "status").partition(f"\n{field}:".encode())[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def stat(pid: int) -> Process | None:
    return parse_stat(read(pid, "stat"))


def parse_stat(text: bytes) -> Process | None:
    """Parses the text of /proc/PID/stat, which is empty for a process that has gone."""
    head, _, rest = text.rpartition(b") ")
    fields = rest.split()
    if len(fields) < 32:
        return None
    born = int(fields[19])
    return Process(
        int(head.partition(b" ")[0]),
        parent=int(fields[1]),
        name=head.partition(b"(")[2].decode(errors="replace"),
        state=fields[0].decode(),
        born=born,
        started=born / _TICKS - (time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()),
        cpu=(int(fields[11]) + int(fields[12])) / _TICKS,
        children_faults=int(fields[8]),
        memory=int(fields[21]) * _PAGE,
        ignores_interrupt=bool(int(fields[30]) >> (signal.SIGINT - 1) & 1),
        catches_abort=bool(int(fields[31]) >> (signal.SIGABRT - 1) & 1),
        threads=int(fields[17]),
        is_fork=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        # A process whose main thread alone has ended also reads as a zombie.
        exit_status=int(fields[-1]) if fields[0] in b"ZX" and int(fields[17]) <= 1 else None,
    )


def exit_code(status: int) -> int:
    """Turns a status of `waitpid` into an exit code, which is negative for a signal."""
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _has_runnable_thread(pid: int) -> bool:
    stats = (read(pid, f"task/{thread}/stat") for thread in entries(pid, "task")[:_MOST_THREADS])
    return any(stat.rpartition(b") ")[2][:1] in (b"R", b"D") for stat in stats)


def c_function(name: str) -> Callable[..., int]:
    """Returns a function of the C library. Where there is none, it returns one that fails with -1."""
    try:
        import ctypes

        return ctypes.CDLL(None)[name]
    except (ImportError, OSError, AttributeError):
        return lambda *arguments: -1
