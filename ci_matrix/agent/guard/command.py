"""Starts the guarded command, forwards signals to it, stops it, and ends the guard as it ended."""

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
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.job import PASTED_SECRET

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CANCELS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_IGNORE_SIGPIPE = "CI_MATRIX_IGNORE_SIGPIPE"  # from launcher.sh, since Python ignores it whatever it inherited
_OF_THE_PLUGIN = "CI_MATRIX_PYTEST"  # how its variables begin; those of a guard around this one do not hold here
_DELIVERY_SECONDS = 0.02  # for a signal to reach all of a group

KILL_SECONDS = 10  # freeing a device's memory takes a few
UNKILLABLE = "unkillable-process"  # the rule for one that outlasts that
_FREEZE_SECONDS = 1
_POLL_SECONDS = 0.05

HEARTBEAT_VARIABLE = "CI_MATRIX_HEARTBEAT"

_HEARTBEAT_PREFIX = "ci-matrix-heartbeat-"


def hold_signals() -> Iterable[int]:
    """Blocks signals for `GuardedCommand.wait`, in this thread and all later ones. Returns those blocked before."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


class GuardedCommand:
    """Starts the command, forwards signals to it, and collects its exit code.

    It stays in the guard's process group, so that it can read the terminal. Only `wait` reaps, for the command and
    for the orphans that come to the guard: two reapers would race.
    """

    def __init__(
        self, argv: Sequence[str], environ: Mapping[str, str], outputs: tuple[int, int], mask: Iterable[int]
    ) -> None:
        """Starts it, with `outputs` as its stdout and stderr. `mask` is what `hold_signals` returned."""
        prctl = procfs.c_function("prctl")  # without it, orphans are known only if a sample saw them first
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a child that leaves its session is then still ours to find
        inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, its exit code would be lost

        def in_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # the one signal that cannot be forwarded
            signal.signal(signal.SIGCHLD, inherited)
            _restore_sigpipe()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._process = subprocess.Popen(
            argv, env=environ, stdout=outputs[0], stderr=outputs[1], close_fds=False, preexec_fn=in_child
        )
        self.pid = self._process.pid
        self.witness = _Witness()
        self.cancelled_by: int | None = None  # the first signal that asked it to end
        self._unforwarded: list[int] = []

    @property
    def code(self) -> int | None:
        """Returns its exit code, which is negative for a signal, or None while it runs."""
        return self._process.returncode

    def wait(self, seconds: float, reaps_all: bool = True) -> None:
        """Waits up to `seconds`, until a child ends or a signal comes.

        The next call forwards that signal, so that evidence can be taken first. `reaps_all` must be false while
        another thread runs a program.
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
            while True:
                pid, status = os.waitpid(-1 if reaps_all else self.pid, os.WNOHANG)
                if not pid:
                    break
                if pid == self.pid:
                    self._process.returncode = procfs.exit_code(status)

    def _is_in_our_group(self) -> bool:
        return self.code is not None or os.getpgid(self.pid) == os.getpgrp()


class _Witness:
    """Tells whether a signal was sent to the guard alone or to its whole group, so that the command gets it once.

    It is an idle process in the guard's group that blocks signals, which then stay pending where they can be seen.
    """

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def has_got(self, number: int) -> bool:
        """Says whether the signal has reached the witness too. If so, a fresh witness takes its place."""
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


def _restore_sigpipe() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN if _IGNORE_SIGPIPE in os.environ else signal.SIG_DFL)


def exec_unguarded(argv: Sequence[str]) -> NoReturn:
    """Replaces the guard with the command, which then runs unguarded."""
    _restore_sigpipe()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores this one too
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    os.execvpe(argv[0], list(argv), _without_our_variables())


# What the command is given


def command_environment() -> dict[str, str]:
    """Returns the step's own variables, and the one that gives a stack without py-spy."""
    return {"PYTHONFAULTHANDLER": "1", **_without_our_variables()}


def _without_our_variables() -> dict[str, str]:
    own = (PASTED_SECRET, _IGNORE_SIGPIPE, _OF_THE_PLUGIN)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with contextlib.suppress(OSError):  # Python sets LC_CTYPE for itself in the C locale
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        environ.pop("LC_CTYPE", None)
        environ.update(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry.startswith(b"LC_CTYPE="))
    return environ


class Heartbeat:
    """Keeps the file that a command can touch to show progress."""

    def __init__(self, folder: str | None) -> None:
        self._outer = os.environ.get(HEARTBEAT_VARIABLE)
        self.path = Path(folder or os.environ.get("TMPDIR") or "/tmp", f"{_HEARTBEAT_PREFIX}{os.urandom(8).hex()}")
        self.path = self.path.absolute()
        self.touch()
        self._touched = _changed_at(self.path)

    def was_touched(self) -> bool:
        """Says whether the file was touched since the last call."""
        before, self._touched = self._touched, _changed_at(self.path)
        return self._touched not in (before, None)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            self.path.touch()

    def others(self) -> set[tuple[str, int | None]]:
        """Returns the name and the time of each heartbeat that another step of the job has in the same folder."""
        paths = set(self.path.parent.glob(f"{_HEARTBEAT_PREFIX}*")) - {self.path, Path(self._outer or self.path)}
        return {(path.name, _changed_at(path)) for path in paths}

    def touch_outer(self) -> None:
        """Touches the heartbeat of a guard around this one, since the inner limits are the ones that were meant."""
        if self._outer:
            with contextlib.suppress(OSError):
                os.utime(self._outer)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None


# Ending


def stop_all(
    members: Callable[[], Sequence[Process]],
    wait: Callable[[float], None],
    grace: float,
    patience: float = KILL_SECONDS,
) -> Sequence[Process]:
    """Sends SIGTERM, and SIGKILL after `grace` seconds. Returns those that are still there after `patience` more.

    `members` is asked anew each time, since they may still be forking.
    """
    living = members()
    _send(living, signal.SIGTERM)
    _send(living, signal.SIGCONT)
    kill_at = time.monotonic() + grace
    while living and time.monotonic() < kill_at + patience:
        if time.monotonic() >= kill_at:
            _send(living, signal.SIGKILL)
        wait(_POLL_SECONDS)
        living = members()
    return living


def freeze(members: Callable[[], Sequence[Process]]) -> None:
    """Suspends all of the processes, and any that they start meanwhile."""
    deadline = time.monotonic() + _FREEZE_SECONDS
    while time.monotonic() < deadline:
        moving = [process for process in members() if process.state not in "TtDZ"]
        if not moving:
            return
        _send(moving, signal.SIGSTOP)
        time.sleep(_POLL_SECONDS / 5)


def thaw(processes: Iterable[Process]) -> None:
    """Lets those of the processes go on that `freeze` has suspended."""
    _send((process for process in processes if process.state == "T"), signal.SIGCONT)


def _send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)


def release_signals() -> None:
    """Lets signals reach the guard itself again, once the command has ended."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)


def exit_like(code: int) -> int:
    """Returns the command's exit code, or dies of the same signal, so that the guard's parent sees no difference."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
