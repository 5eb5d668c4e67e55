"""The guarded command as a child of this process: its start, its signals and its end."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ci_matrix.agent.redact import PASTED_SECRET

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_FROM_A_TERMINAL = 0x80  # SI_KERNEL


class Command:
    """It stays in the guard's process group, so that it can read the terminal.

    Only `wait` reaps, for the command and for the orphans that come to the guard: two reapers would race.
    """

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], stdout: int, stderr: int) -> None:
        prctl = _prctl()
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a child that leaves its session is then still ours to find
        inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, its exit code would be lost
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

        def in_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be forwarded
            signal.signal(signal.SIGCHLD, inherited)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._process = subprocess.Popen(
            argv, env=environ, stdout=stdout, stderr=stderr, close_fds=False, preexec_fn=in_child
        )
        self.pid = self._process.pid
        self.was_interrupted = False

    @property
    def code(self) -> int | None:
        """Negative for a signal; None while it runs."""
        return self._process.returncode

    def wait(self, seconds: float) -> None:
        """Returns early on a signal, which it forwards, or when a child ends."""
        received = signal.sigtimedwait(_AWAITED, seconds)
        if received and received.si_signo in _FORWARDED:
            self.was_interrupted |= received.si_signo in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            # A terminal sends its keys' signals to the whole group.
            is_shared = received.si_code == _FROM_A_TERMINAL and received.si_signo != signal.SIGHUP
            if self.code is None and not is_shared:
                with contextlib.suppress(OSError):
                    os.kill(self.pid, received.si_signo)
        with contextlib.suppress(ChildProcessError):
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == self.pid:
                    is_signal = os.WIFSIGNALED(status)
                    self._process.returncode = -os.WTERMSIG(status) if is_signal else os.WEXITSTATUS(status)


def command_environment() -> dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if not name.startswith(PASTED_SECRET)}
    with contextlib.suppress(OSError):  # Python sets LC_CTYPE for itself in the C locale
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        environ.pop("LC_CTYPE", None)
        environ.update(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry.startswith(b"LC_CTYPE="))
    # Prints must arrive as they are made, and a stack must be had without py-spy.
    return {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **environ}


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
