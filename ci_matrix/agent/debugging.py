"""Writes what a user can send when something looks wrong: the log of `--verbose`, and the traceback of a crash."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import shlex
import sys
import tempfile
import traceback
from typing import Iterator

from ci_matrix import __version__
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.errors import CannotTellError, typed_traceback
from ci_matrix.core.escape import log_line

# Only this package's logger is turned on, since those of HTTP libraries print addresses and headers.
_log = logging.getLogger("ci_matrix")
_CRASH = "ci-matrix stopped on an unexpected error"


class _SafeFormatter(logging.Formatter):
    """Redacts and escapes log messages, which may quote a secret or a command to GitHub's runner."""

    def __init__(self) -> None:
        super().__init__("%(relativeCreated)6d ms %(name)s: %(message)s")
        self._redact = Redactor(os.environ)

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(log_line, self._redact(super().format(record)).splitlines()))


@contextlib.contextmanager
def verbose_log() -> Iterator[None]:
    """Prints the package's debug messages on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter())
    handlers, level = _log.handlers, _log.level
    _log.handlers = [handler]
    _log.setLevel(logging.DEBUG)
    _log.debug("%s", _versions())
    try:
        yield
    finally:
        _log.handlers = handlers
        _log.setLevel(level)


def report_crash(error: Exception, what: str = _CRASH, *, may_quote: bool = True) -> int:
    """Saves the traceback of an unexpected error, says where it is, and returns the exit code.

    Without `may_quote`, the error's message is not printed, since it could hold a job's own text.
    """
    redact = Redactor(os.environ)
    frames = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    report = redact(f"{_versions()}\narguments: {shlex.join(sys.argv[1:])}\n\n{frames}")
    summary = f"{what} ({redact(repr(error))[:300] if may_quote else type(error).__name__})"
    try:
        with tempfile.NamedTemporaryFile(prefix="ci-matrix-crash-", suffix=".log", delete=False) as file:
            file.write(report.encode(errors="backslashreplace"))
        lines = [f"{summary}; its traceback is in {file.name}: attach that file to a bug report"]
    except OSError:
        lines = [f"{summary}; its traceback could not be saved, so here it is:", *typed_traceback(error).splitlines()]
    print(*map(log_line, lines), sep="\n", file=sys.stderr, flush=True)
    return CannotTellError.exit_code


def _versions() -> str:
    return f"ci-matrix {__version__}, Python {platform.python_version()}, {sys.platform}"
