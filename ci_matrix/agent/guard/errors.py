"""Keeps the guard's own failures, an exception or a call that blocks, from costing a healthy run."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Generic, Iterator, TypeVar

from ci_matrix.core.errors import typed_traceback
from ci_matrix.core.findings import Finding, Verdict

T = TypeVar("T")


class Errors:
    """Keeps the first exception of each thing that the guard failed at."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[str, str]] = {}  # the type's name and the traceback, by what it was doing

    @contextlib.contextmanager
    def caught(self, doing: str) -> Iterator[None]:
        """Keeps an exception of the block, in place of raising it. `doing` completes "the guard failed while"."""
        try:
            yield
        except Exception as error:
            self._failures.setdefault(doing, (type(error).__name__, typed_traceback(error)))

    def text(self) -> str:
        return "".join(f"While {doing}:\n{traceback}\n" for doing, (_, traceback) in self._failures.copy().items())

    def findings(self) -> list[Finding]:
        """Returns a `guard-error` finding for each failure."""
        return [
            Finding.of(
                "guard-error",
                Verdict.UNKNOWN,
                f"the guard failed while {doing}, and may have missed a hang: {kind}",
                "report it to ci-matrix, with the traceback",
                evidence=traceback[-2000:],
            )
            for doing, (kind, traceback) in self._failures.copy().items()
        ]


class Task(Generic[T]):
    """Runs a function in a thread that can be left behind, since even a `stat` blocks on a stuck driver or mount."""

    def __init__(self, errors: Errors, doing: str, function: Callable[[], T]) -> None:
        self.result: T | None = None  # it stays None if the function fails

        def run() -> None:
            with errors.caught(doing):
                self.result = function()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def has_ended(self, within: float = 0) -> bool:
        """Waits up to `within` seconds, and says whether the function has ended."""
        self._thread.join(max(within, 0))
        return not self._thread.is_alive()
