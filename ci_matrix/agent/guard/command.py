"""Runs the guarded command as a child of this process, forwards signals to it, and ends as it ended."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Callable, Iterable, Mapping, NoReturn, Sequence

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.job import PASTED_SECRET

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CANCELS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_IGNORE_SIGPIPE = "CI_MATRIX_IGNORE_SIGPIPE"  # from launcher.sh, since Python ignores it whatever it inherited
_DELIVERY_SECONDS = 0.02  # for a signal to reach all of a group


def hold_signals() -> Iterable[int]:
    """Keeps signals for `Command.wait`, in this thread and all later ones. Gives those that were blocked before."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


class _Witness:
    """An idle process in the guard's group, which blocks signals, so that they stay pending where they can be seen.

    A signal does not say whether it was sent to the guard or to its whole group, and the command must get it once.
    """

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def has_got(self, number: int) -> bool:
        time.sleep(_DELIVERY_SECONDS)
        if not self._process or not procfs.has_signal(self._process.pid, "ShdPnd", number):
            return False
        self.close()
        self._start()
        return True

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None
        self.pids.clear()

    def _start(self) -> None:
        with contextlib.suppress(OSError):  # without one, every signal is forwarded
            nowhere = subprocess.DEVNULL
            cat = shutil.which("cat", path=os.defpath) or "cat"
            self._process = subprocess.Popen([cat], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, cwd="/")
            self.pids.add(self._process.pid)


class GuardedCommand:
    """It stays in the guard's process group, so that it can read the terminal.

    Only `wait` reaps, for the command and for the orphans that come to the guard: two reapers would race.
    """

    def __init__(
        self, argv: Sequence[str], environ: Mapping[str, str], outlets: tuple[int, int], mask: Iterable[int]
    ) -> None:
        """`mask` is what `hold_signals` gave."""
        prctl = _prctl()
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a child that leaves its session is then still ours to find
        inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, its exit code would be lost

        def in_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be forwarded
            signal.signal(signal.SIGCHLD, inherited)
            _restore_sigpipe()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._process = subprocess.Popen(
            argv, env=environ, stdout=outlets[0], stderr=outlets[1], close_fds=False, preexec_fn=in_child
        )
        self.pid = self._process.pid
        self.witness = _Witness()
        self.cancelled_by: int | None = None  # the first signal that asked it to end
        self._unforwarded: list[int] = []

    @property
    def code(self) -> int | None:
        """Negative for a signal; None while it runs."""
        return self._process.returncode

    def wait(self, seconds: float, reaps_all: bool = True) -> None:
        """Returns early when a child ends or a signal comes. The next call forwards it, so evidence can come first.

        While another thread runs a program, only the command may be reaped.
        """
        while self._unforwarded:
            number = self._unforwarded.pop(0)
            if self.code is None:
                with contextlib.suppress(OSError):
                    os.kill(self.pid, number)
        received = signal.sigtimedwait(_AWAITED, seconds)
        if received and received.si_signo in _FORWARDED:
            number = received.si_signo
            self.cancelled_by = self.cancelled_by or (number if number in _CANCELS else None)
            if not (self.witness.has_got(number) and self._is_in_our_group()):
                self._unforwarded.append(number)
        with contextlib.suppress(ChildProcessError):
            for pid, status in iter(lambda: os.waitpid(-1 if reaps_all else self.pid, os.WNOHANG), (0, 0)):
                if pid == self.pid:
                    self._process.returncode = exit_code(status)

    def _is_in_our_group(self) -> bool:
        return self.code is not None or os.getpgid(self.pid) == os.getpgrp()


def become(argv: Sequence[str]) -> NoReturn:
    """Replaces the guard with the command, which then runs unguarded."""
    _restore_sigpipe()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores this one too
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    os.execvpe(argv[0], list(argv), _without_our_variables())


def _restore_sigpipe() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN if _IGNORE_SIGPIPE in os.environ else signal.SIG_DFL)


def exit_code(status: int) -> int:
    """Turns a status of `waitpid` into an exit code, which is negative for a signal."""
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def command_environment() -> dict[str, str]:
    """Returns the step's own variables, and the one that gives a stack without py-spy."""
    return {"PYTHONFAULTHANDLER": "1", **_without_our_variables()}


def _without_our_variables() -> dict[str, str]:
    own = (PASTED_SECRET, _IGNORE_SIGPIPE)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with contextlib.suppress(OSError):  # Python sets LC_CTYPE for itself in the C locale
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        environ.pop("LC_CTYPE", None)
        environ.update(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry.startswith(b"LC_CTYPE="))
    return environ


def release_signals() -> None:
    """Once the command has ended, a signal is meant for the guard."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)


def end_like(code: int) -> int:
    """Dies of the signal that the command died of, so that the guard's parent sees no difference."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code


def _prctl() -> Callable[[int, int], object]:
    try:
        import ctypes

        call = ctypes.CDLL(None).prctl
    except (ImportError, OSError, AttributeError):  # orphans are then known only if a sample saw them first
        return lambda option, value: None
    return lambda option, value: call(option, ctypes.c_ulong(value), 0, 0, 0)
