"""Passes the command's output on untouched, and keeps the latest of it for the supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import stat
import threading
import time
from collections import deque
from typing import Callable

from ci_matrix.agent.guard.errors import Errors

_CHUNK = 1 << 18
_MOST_UNREAD = 1 << 20  # bytes
_TAIL = 1 << 16
_BLOCKED_SECONDS = 0.2
_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032
_MASK = b"::add-mask::"
_LONGEST_MASK, _MOST_MASKS = 1 << 14, 1000
# In a flood of small writes, waking for each one slows the writer. A pause lets them gather.
_GATHER_SECONDS, _GATHER_AFTER = 0.002, 50


class Output:
    """Relays the command's stdout and stderr, keeps their end, and prints the guard's own words between them."""

    def __init__(self, errors: Errors, copy: Callable[[bytes], object] | None = None) -> None:
        self.errors = errors
        self.lock = threading.Lock()
        self.size = 0
        self.masks: set[bytes] = set()
        self.diverted: list[bytes] | None = None  # while set, bytes go here and no further
        self.closing, self._close = os.pipe()
        self._copy = copy
        self._tail = bytearray()
        # Two streams that end in one place keep their order only if they share a pipe.
        self.streams = [Stream(1, self)] if _is_same_file(1, 2) else [Stream(1, self), Stream(2, self)]

    @property
    def inodes(self) -> set[int]:
        return {stream.inode for stream in self.streams}

    @property
    def write_ends(self) -> tuple[int, int]:
        """Returns the descriptors that become the command's stdout and stderr.

        A device that refuses all writes is handed on as it is, so that the command fails as it would alone.
        """
        first, last = self.streams[0].write_end, self.streams[-1].write_end
        return 1 if _refuses_writes(1) else first, 2 if _refuses_writes(2) else last

    def say(self, descriptor: int, text: str, seconds: float) -> None:
        """Writes the guard's own words on a fresh line. It waits only for `seconds`, since nobody may be reading."""
        stream = self.streams[min(descriptor, len(self.streams)) - 1]
        data = (b"" if stream.ends_in_newline else b"\n") + text.encode(errors="replace")
        stream.ends_in_newline = True
        printer = threading.Thread(target=write_out, args=(descriptor, data), daemon=True)
        printer.start()
        printer.join(seconds)

    def start(self) -> None:
        for stream in self.streams:
            os.close(stream.write_end)
            stream.thread.start()

    def keep(self, data: bytes) -> None:
        self.size += len(data)
        self._tail += data[-_TAIL:]
        del self._tail[:-_TAIL]
        if self._copy:
            self._copy(data)

    def tail(self) -> str:
        """Returns the end of the output."""
        with self.lock:
            text = self._tail.decode(errors="replace")
        # A secret that was cut in two could not be recognised.
        return text if self.size <= _TAIL else re.sub(r"\A\S*", "", text)

    def close(self, seconds: float | None = None) -> None:
        """Passes on what is left. With no limit, it waits for a slow reader as the command itself would have."""
        os.write(self._close, b"!")
        for stream in self.streams:
            stream.thread.join(seconds)

    def hand_over(self, listen: Callable[[bytes], object]) -> None:
        """Leaves a detached process to relay for a server in the background, which would die of a closed pipe.

        That process also gives each piece of output to `listen`.
        """
        for stream in self.streams:
            with contextlib.suppress(OSError):
                if stream.is_open and os.fork() == 0:
                    _relay_detached(stream, listen)


class Stream:
    """Relays one pipe of the command's to one of the guard's own descriptors, from a thread."""

    def __init__(self, destination: int, output: Output) -> None:
        self.destination = destination
        self.source, self.write_end = os.pipe()
        self.error: OSError | None = None  # why some of the output was lost, unless its reader had gone
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.source, _F_SETPIPE_SZ, _CHUNK)
        self.inode = os.fstat(self.source).st_ino
        self.last_write_at = 0.0
        self._is_writing = False
        self.is_open = True
        self.ends_in_newline = True
        self.thread = threading.Thread(target=self._relay, daemon=True)
        self._output = output
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._has_gap = False
        self._buffer = memoryview(bytearray(max(_CHUNK, _pipe_size(self.source))))
        self._open_line = b""

    @property
    def is_blocked(self) -> bool:
        """Says whether nobody reads the guard's own output, so that the command cannot write either."""
        return self._is_writing and time.monotonic() - self.last_write_at > _BLOCKED_SECONDS

    def take(self) -> tuple[list[bytes], bool]:
        """Returns the writes since the last call, and whether older ones had to be dropped."""
        with self._output.lock:
            taken = list(self._unread), self._has_gap
            self._unread.clear()
            self._unread_bytes, self._has_gap = 0, False
        return taken

    def _relay(self) -> None:
        """Passes output on until the pipe ends, or the guard closes it."""
        waiter = select.poll()
        for descriptor in (self.source, self._output.closing):
            waiter.register(descriptor, select.POLLIN)
        while self.is_open and all(descriptor == self.source for descriptor, _ in waiter.poll()):
            if self._pass_on() < _CHUNK // 16 and len(self._unread) > _GATHER_AFTER:
                time.sleep(_GATHER_SECONDS)
        # One read empties the pipe of all that the command wrote, and a second finds its end. A server
        # that it left behind may write for ever.
        for _ in range(2):
            if self.is_open and any(descriptor == self.source for descriptor, _ in waiter.poll(0)):
                self._pass_on()

    def _pass_on(self) -> int:
        """Relays one read from the pipe, and returns its size."""
        # Not os.read, whose large allocations for small reads leave the heap in pieces.
        data = bytes(self._buffer[: os.readv(self.source, [self._buffer])])
        if data and self._output.diverted is not None:
            self._output.diverted.append(data)
            return len(data)
        with self._output.errors.caught("keeping the output"):
            self._keep(data)
        self._is_writing = True
        error = write_out(self.destination, data)
        if not data or isinstance(error, BrokenPipeError):
            self.is_open = False
            os.close(self.source)  # with the reader gone, the command gets the SIGPIPE that it would have
        elif error:
            self.error = error
        self._is_writing = False
        return len(data)

    def _keep(self, data: bytes) -> None:
        """Keeps the bytes for `take`, and the values that they give to `::add-mask::` for the redactor."""
        if not data:
            return
        self.last_write_at, self.ends_in_newline = time.monotonic(), data.endswith(b"\n")
        text = self._open_line + data
        end = text.rfind(b"\n") + 1
        self._open_line = text[end:][-_LONGEST_MASK:]
        with self._output.lock:
            if _MASK in text and len(self._output.masks) < _MOST_MASKS:
                self._output.masks.update(re.findall(_MASK + rb"([^\r\n]+)", text[:end])[:_MOST_MASKS])
            self._output.keep(data)
            self._unread.append(data)
            self._unread_bytes += len(data)
            while self._unread_bytes > _MOST_UNREAD:
                self._unread_bytes -= len(self._unread.popleft())
                self._has_gap = True


def write_out(descriptor: int, data: bytes) -> OSError | None:
    """Writes all of the bytes, or returns the error that prevented it."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError as error:
            return error
    return None


def _refuses_writes(descriptor: int) -> bool:
    try:
        if stat.S_ISCHR(os.fstat(descriptor).st_mode) and not os.isatty(descriptor):
            os.write(descriptor, b"")
    except OSError:
        return True
    return False


def _relay_detached(stream: Stream, listen: Callable[[bytes], object]) -> None:
    """Relays a stream until its writers have gone, in a forked process that never returns."""
    try:
        os.setsid()
        os.chdir("/")
        os.dup2(stream.source, 0)
        os.dup2(stream.destination, 1)
        os.closerange(2, 1 << 12)
        for data in iter(lambda: os.read(0, _CHUNK), b""):
            write_out(1, data)
            with contextlib.suppress(Exception):  # there is nowhere left to report it, and the server must go on
                listen(data)
    finally:
        os._exit(0)


def _pipe_size(descriptor: int) -> int:
    try:
        return fcntl.fcntl(descriptor, _F_GETPIPE_SZ)
    except OSError:
        return 0


def _is_same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        return False
