"""Python stacks: reading them from py-spy and faulthandler, and finding the odd one. Pure."""

from __future__ import annotations

import json
import re
from typing import Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns

_WAIT_DEPTH = 3  # a wait's loop calls helpers


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    def matches(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.file}:{self.function}"))


class Thread(NamedTuple):
    name: str
    frames: tuple[Frame, ...]  # the innermost first
    is_running: bool = False


class Stack(NamedTuple):
    pid: int
    threads: tuple[Thread, ...]  # the main one first
    rank: int | None = None

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The main thread's, unless another runs the test."""
        return next((t.frames for t in self.threads if _test_frame(t.frames)), self.threads[0].frames)

    @property
    def own_frame(self) -> Frame | None:
        """The innermost that is not a library's."""
        return next((f for f in self.frames if not re.search(patterns.LIBRARY_FILES, f.file)), None)

    @property
    def test(self) -> Frame | None:
        return _test_frame(self.frames)

    @property
    def is_exiting(self) -> bool:
        return any(frame.matches(patterns.EXIT_WAITS) for frame in self.frames)

    @property
    def wait(self) -> tuple[Frame, ...] | None:
        """Its known wait and the calls that led there, unless some thread is running anything else."""
        waits = [_wait(thread.frames) for thread in self.threads]
        if any(thread.is_running and not wait for thread, wait in zip(self.threads, waits)):
            return None
        return next(filter(None, waits), None)


def _wait(frames: tuple[Frame, ...]) -> tuple[Frame, ...] | None:
    for depth, frame in enumerate(frames[:_WAIT_DEPTH]):
        if frame.matches(patterns.KNOWN_WAITS):
            return (frame._replace(line=0), *frames[depth + 1 :])  # a loop has several lines
    return None


def _test_frame(frames: tuple[Frame, ...]) -> Frame | None:
    tests = (f for f in reversed(frames) if f.function.startswith("test") and "test" in f.file.rpartition("/")[2])
    return next((frame for frame in tests if "/_pytest/" not in frame.file), None)


def parse_py_spy(pid: int, text: str) -> Stack | None:
    """From `py-spy dump --json`."""
    try:
        listed = sorted(json.loads(text), key=lambda t: t["os_thread_id"] != pid and t["thread_name"] != "MainThread")
        threads = tuple(
            Thread(
                thread["thread_name"] or f"thread {thread['os_thread_id']}",
                tuple(Frame(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]),
                thread["active"],
            )
            for thread in listed
            if thread["frames"]
        )
    except (ValueError, LookupError, TypeError):
        return None
    return Stack(pid, threads) if threads else None


def parse_faulthandler(pid: int, text: str) -> Stack | None:
    """From the last fatal dump in the text. It lists the main thread last."""
    _, found, dump = text.rpartition("Fatal Python error: Aborted")
    blocks: list[list[Frame]] = []
    for line in dump.splitlines() if found else ():
        frame = re.fullmatch(r'  File "([^"]*)", line (\d{1,9}|\?\?\?) in (.*)', line)
        if line.startswith(("Thread 0x", "Current thread 0x", "Stack (")):
            blocks.append([])
        elif frame and blocks:
            blocks[-1].append(Frame(frame[1], int(frame[2].strip("?") or 0), frame[3]))
    threads = tuple(
        Thread(f"thread {number}" if number else "MainThread", tuple(frames))
        for number, frames in enumerate(filter(None, reversed(blocks)))
    )
    return Stack(pid, threads) if threads else None


def with_ranks(stacks: Sequence[Stack], ranks: Mapping[int, int], parents: Mapping[int, int]) -> list[Stack]:
    """torch.multiprocessing sets no variable, but starts its ranks in order."""
    spawned = {stack.pid for stack in stacks if any(f.matches(patterns.RANK_SPAWNERS) for f in stack.threads[0].frames)}
    in_order = sorted(pid for pid in spawned if parents.get(pid) not in spawned)
    known = ranks if len(ranks) > 1 else {**ranks, **{pid: rank for rank, pid in enumerate(in_order)}}
    return [stack._replace(rank=known.get(stack.pid)) for stack in stacks]


def group(stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Processes that stand at the same place, the likeliest culprit first.

    Ranks come before launchers and helpers. Among ranks, those that are not waiting for a peer come first,
    and then the fewest.
    """
    groups: dict[object, list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: (stack.rank or 0, stack.pid)):
        place = stack.wait if stack.wait and _wait(stack.frames) else stack.frames
        groups.setdefault((stack.rank is None, place), []).append(stack)

    def oddness(members: list[Stack]) -> tuple[object, ...]:
        first = members[0]
        # Of the rest, the youngest is what its parents are waiting for.
        return first.rank is None, not first.own_frame, bool(_wait(first.frames)), len(members), -first.pid

    return sorted(groups.values(), key=oddness)


def name_group(members: Sequence[Stack]) -> str:
    """`rank 1`, `ranks 0, 2-7` or `processes 41, 42`."""
    if members[0].rank is None:
        return f"process{'es' * (len(members) > 1)} {_ranges([stack.pid for stack in members])}"
    ranks = sorted({stack.rank or 0 for stack in members})
    return f"rank{'s' * (len(ranks) > 1)} {_ranges(ranks)}"


def _ranges(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
