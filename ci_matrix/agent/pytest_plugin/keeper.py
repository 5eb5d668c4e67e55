"""Keeps a session going when the process that runs its tests dies.

The process that was started as pytest becomes the keeper. It forks before any plug-in or `conftest.py` is loaded, and
then only waits, so the shell still waits for the same process. When its child dies in a test, it forks another.
"""

from __future__ import annotations

import array
import contextlib
import os
import posix
import random
import select
import signal
import socket
import stat
import sys
import time
from pathlib import Path
from typing import Mapping, NoReturn

from .journal import Journal, PluginSettings

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_CANCELS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_AWAITED = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGSTOP}
_DELIVERY_SECONDS = 0.05  # for a signal to reach all of a group
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/pts/", "/dev/console")
_CAPTURED_BYTES = 1 << 16


def obstacle(settings: PluginSettings, environ: Mapping[str, str]) -> str | None:
    """Says why this process must not be forked and resumed, if there is a reason."""
    sizes = [environ[name] for name in settings.size_variables if name in environ]
    if any(name in environ for name in settings.rank_variables) and sizes[:1] != ["1"]:
        return "each rank runs a pytest of its own, and the others would not follow"
    # A fork has none of these, or must not use them.
    threads = len(list(Path("/proc/self/task").iterdir()))
    held = {"threads": threads > 1, "children": _has_children(), "a device": _has_device()}
    what = " and ".join(name for name, has in held.items() if has)
    return f"the program already had {what} when it called pytest" if what else None


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_device() -> bool:
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.is_char_device() and not os.readlink(descriptor).startswith(_PLAIN_DEVICES):
                return True
    return False


class Keeper:
    """Forks the process that runs the tests, passes signals on to it, and ends as it does."""

    def __init__(self, journal: Journal, guard: int) -> None:
        import ctypes  # which a Python may have been built without

        self._journal, self._guard = journal, guard
        self._prctl = ctypes.CDLL(None).prctl
        self._from_tester, self._to_keeper = socket.socketpair(type=socket.SOCK_DGRAM)
        self._signalled_at: dict[int, float] = {}
        self._witness = 0  # its pid

    def fork(self) -> None:
        """Returns in each process that is to run tests. In the keeper itself it never returns."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()  # or each child would print it
        mask, seed = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED), random.getstate()
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit code would be lost
        try:
            self._keep()
        finally:
            random.setstate(seed)  # a fork seeds it anew
            signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def share_captured_output(self) -> None:
        """Hands the keeper the files in which pytest captures stdout and stderr, so that they outlast a lost test."""
        with contextlib.suppress(OSError):
            self._to_keeper.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [1, 2]))])

    def close(self) -> None:
        self._from_tester.close()
        self._to_keeper.close()

    def _keep(self) -> None:
        """Forks one child after another, for as long as each dies in a test. It returns only in a child."""
        pid = self._fork_child()
        if not pid:
            return
        code = 1
        try:
            self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that the guard can tell whose the orphans are
            self._start_witness()
            while pid:
                code = self._wait(pid)
                if not self._resumes(pid, code):
                    break
                pid = self._fork_child()
        finally:
            if pid:  # whatever went wrong, the keeper must not go on to run the tests too
                self._exit(code)

    def _fork_child(self) -> int:
        """Forks a process that dies with the keeper, since SIGKILL is the one signal that cannot be passed on."""
        keeper, pid = os.getpid(), os.fork()
        if not pid:
            self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            if os.getppid() != keeper:
                posix._exit(1)
        return pid

    def _start_witness(self) -> None:
        """Forks a process that reports its signals. One that reaches it too was sent to all, and is not passed on."""
        self._witnessed, report = os.pipe()
        with contextlib.suppress(OSError):  # without one, every signal is passed on
            self._witness = self._fork_child()
            while not self._witness:
                os.write(report, bytes([signal.sigwait(_AWAITED)]))
        self._journal.write("session", helpers=[os.getpid(), self._witness])

    def _wait(self, child: int) -> int:
        """Passes signals on until the child has ended, and returns its exit code, which is negative for a signal."""
        while True:
            number = signal.sigwait(_AWAITED)
            if number != signal.SIGCHLD:
                self._signalled_at[number] = time.monotonic()
                if not self._was_witnessed(number):
                    os.kill(child, number)
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == child:
                    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _was_witnessed(self, number: int) -> bool:
        while select.select([self._witnessed], [], [], _DELIVERY_SECONDS)[0]:
            if os.read(self._witnessed, 1)[0] == number:
                return True
        return False

    def _resumes(self, child: int, code: int) -> bool:
        """Says whether the child died in a test, and not since someone meant to end pytest. If so, awaits the guard."""
        test = None if self._journal.has_ended() else self._journal.update().test_of(child)
        if not test:
            return False
        time.sleep(_DELIVERY_SECONDS)
        lately = {*signal.sigpending(), *(number for number, at in self._signalled_at.items() if at >= test.at)}
        if lately & {*_CANCELS, -code}:
            return False
        self._journal.write("died", self._captured_output(), pid=child, code=code)
        self._journal.await_loss(test, self._guard)
        cancels = signal.sigpending() & _CANCELS
        if cancels:
            self._exit(-min(cancels))
        return bool(self._journal.session.pid)

    def _captured_output(self) -> list[tuple[str, str]]:
        """Returns the end of what pytest had captured in the child that died, as a report's sections."""
        descriptors, sections = array.array("i"), []
        with contextlib.suppress(OSError):
            _, control, _, _ = self._from_tester.recvmsg(1, socket.CMSG_SPACE(8), socket.MSG_DONTWAIT)
            descriptors.frombytes(b"".join(data for _, _, data in control))
        for name, descriptor in zip(("stdout", "stderr"), descriptors):
            file = os.fstat(descriptor)
            if stat.S_ISREG(file.st_mode) and file.st_size:
                data = os.pread(descriptor, _CAPTURED_BYTES, max(file.st_size - _CAPTURED_BYTES, 0))
                sections.append((f"Captured {name} call", data.decode(errors="replace")))
            os.close(descriptor)
        return sections

    def _exit(self, code: int) -> NoReturn:
        """Exits with a child's code, or dies of its signal. Exit handlers are the child's to run, as coverage's is."""
        with contextlib.suppress(OSError):
            if self._witness and os.waitpid(self._witness, os.WNOHANG) == (0, 0):
                os.kill(self._witness, signal.SIGKILL)
                os.waitpid(self._witness, 0)
        if code < 0:
            self._prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # the child's core is the one to keep
            with contextlib.suppress(OSError):
                signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
            os.kill(os.getpid(), -code)
        posix._exit(code if code >= 0 else 128 - code)  # coverage can replace os._exit, to save its data
