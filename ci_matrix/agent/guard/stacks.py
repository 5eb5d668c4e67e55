"""Reads Python stacks from py-spy, faulthandler and tracebacks, and finds the odd one. This module is pure."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns

_WAIT_DEPTH = 3  # a wait's loop calls helpers
MAIN_THREAD = "MainThread"
TASK = "asyncio task"  # the name of what stands among the threads for one


class Frame(NamedTuple):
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
        return bool(re.search(pattern, f"{self.file}:{self.name}"))

    def as_test_id(self) -> str:
        return f"{self.file}::{self.function.replace('.', '::')}"


class Thread(NamedTuple):
    name: str
    frames: tuple[Frame, ...]  # the innermost first
    is_running: bool = False
    native: tuple[str, ...] = ()  # the calls below the innermost frame, the innermost first

    @property
    def own_frame(self) -> Frame | None:
        """The innermost that is not a library's."""
        return next((frame for frame in self.frames if not re.search(patterns.LIBRARY_FILES, frame.file)), None)


class Stack(NamedTuple):
    pid: int
    threads: tuple[Thread, ...]  # a waiting task first, and then the main thread
    rank: int | None = None

    @property
    def thread(self) -> Thread:
        """The first, unless another runs the test."""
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
        """This is a guess, which may order a report but not shorten a limit."""
        waits = (patterns.KNOWN_WAITS, patterns.NAMED_WAITS, patterns.PEER_WAITS)
        return any(frame.matches(pattern) for frame in self.frames[:_WAIT_DEPTH] for pattern in waits)

    @property
    def wait(self) -> tuple[Frame, ...] | None:
        """Its known wait and the calls that led there, unless some thread is running anything else."""
        waits = [_wait(thread.frames) for thread in self.threads]
        if any(thread.is_running and not wait for thread, wait in zip(self.threads, waits)):
            return None
        return next(filter(None, waits), None)

    def with_task_of(self, other: Stack) -> Stack:
        return self._replace(threads=(*(thread for thread in other.threads if thread.name == TASK), *self.threads))


class Peek(NamedTuple):
    """What a look at running processes showed."""

    stacks: Mapping[int, Stack | None]
    is_in_a_test: bool = False


def has_moved_on(before: Stack | None, now: Stack | None) -> bool:
    """Says whether a running thread has got further. A change shows that only outside any loop that may be a spin."""
    earlier = {thread.name: thread.frames for thread in before.threads} if before else {}
    for thread in (thread for thread in (now.threads if now else ()) if thread.is_running):
        for old, new in zip(reversed(earlier.get(thread.name, ())), reversed(thread.frames)):
            is_same_call = (old.file, old.function) == (new.file, new.function)
            if is_same_call and (old.may_loop_for_ever or new.may_loop_for_ever):
                break
            if old != new:
                return True
    return False


def _wait(frames: tuple[Frame, ...]) -> tuple[Frame, ...] | None:
    if any(frame.may_have_moved for frame in frames):
        return None
    for depth, frame in enumerate(frames[:_WAIT_DEPTH]):
        if frame.is_polling or frame.matches(patterns.KNOWN_WAITS):
            return (frame._replace(line=0), *frames[depth + 1 :])  # a loop has several lines
    return None


def _test_frame(frames: tuple[Frame, ...]) -> Frame | None:
    tests = (f for f in reversed(frames) if f.name.startswith("test") and "test" in f.file.rpartition("/")[2])
    return next((frame for frame in tests if "/_pytest/" not in frame.file), None)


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


def parse_py_spy(pid: int, text: str, source_of: Callable[[str], Sequence[str]] = lambda file: ()) -> Stack | None:
    """Reads the output of `py-spy dump --json`. `source_of` gives the lines of a file."""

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


def parse_faulthandler(pid: int, text: str) -> Stack | None:
    """Reads the last fatal dump in the text, which lists the main thread last."""
    _, found, dump = text.rpartition("Fatal Python error: Aborted")
    blocks = _blocks(dump, ("Thread 0x", "Current thread 0x", "Stack (")) if found else []
    threads = tuple(
        Thread(f"thread {number}" if number else MAIN_THREAD, frames) for number, frames in enumerate(reversed(blocks))
    )
    return Stack(pid, threads) if threads else None


def parse_traceback(pid: int, text: str) -> Stack | None:
    """Reads what an interrupted Python printed. Since 3.11, that starts with where its task was cancelled."""
    cancelled, _, rest = text.rpartition("asyncio.exceptions.CancelledError")
    parts = ((TASK, cancelled, 0), (MAIN_THREAD, rest.rpartition("KeyboardInterrupt")[0], -1))
    found = ((name, _blocks(part, ("Traceback (most",)), index) for name, part, index in parts)
    threads = tuple(Thread(name, blocks[index][::-1]) for name, blocks, index in found if blocks)
    return Stack(pid, threads) if threads else None


def _blocks(text: str, headings: tuple[str, ...]) -> list[tuple[Frame, ...]]:
    blocks: list[list[Frame]] = []
    for line in text.splitlines():
        frame = re.fullmatch(r'  File "([^"]*)", line (\d{1,9}|\?\?\?),? in ([\w.<>\\?]+(?: [\w<>]+>)?).*', line)
        if line.startswith(headings):
            blocks.append([])
        elif frame and blocks:
            blocks[-1].append(Frame(frame[1], int(frame[2].strip("?") or 0), frame[3]))
    return [tuple(frames) for frames in blocks if frames]


def with_ranks(stacks: Sequence[Stack], ranks: Mapping[int, int], parents: Mapping[int, int]) -> list[Stack]:
    """torch.multiprocessing sets no variable, but starts its ranks in order."""
    spawned = {stack.pid for stack in stacks if any(f.matches(patterns.RANK_SPAWNERS) for f in stack.threads[0].frames)}
    in_order = sorted(pid for pid in spawned if parents.get(pid) not in spawned)
    known = ranks if len(ranks) > 1 else {**ranks, **{pid: rank for rank, pid in enumerate(in_order)}}
    return [stack._replace(rank=known.get(stack.pid)) for stack in stacks]


def group(stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Processes that stand at the same place, the likeliest culprit first.

    Ranks come before launchers and helpers. Among ranks, those that are not waiting for a peer come first,
    then the fewest, then those in a test, and then the youngest.
    """
    groups: dict[object, list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: (stack.rank or 0, stack.pid)):
        place = stack.wait if stack.wait and _wait(stack.frames) else stack.frames
        groups.setdefault((stack.rank is None, place), []).append(stack)

    def oddness(members: list[Stack]) -> tuple[object, ...]:
        first = members[0]
        waits = any(frame.matches(patterns.CHILD_WAITS) for frame in first.frames[:_WAIT_DEPTH]), first.waits_for_a_peer
        return first.rank is None, not first.thread.own_frame, waits, len(members), not first.test, -first.pid

    return sorted(groups.values(), key=oddness)


def name_group(members: Sequence[Stack]) -> str:
    """`rank 1`, `ranks 0, 2-7` or `processes 41, 42`."""
    if members[0].rank is None:
        return f"process{'es' * (len(members) > 1)} {_ranges([stack.pid for stack in members])}"
    return name_ranks({stack.rank or 0 for stack in members})


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_ranges(sorted(ranks))}"


def _ranges(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
