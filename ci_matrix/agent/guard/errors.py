"""Keeps the guard's own exceptions, which must neither cost a healthy run nor go unreported."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Generic, Iterator, TypeVar

from ci_matrix.core.errors import typed_traceback
from ci_matrix.core.findings import Finding, Verdict

T = TypeVar("T")

ERRORS_FILE = "guard-errors.txt"


class Errors:
    def __init__(self) -> None:
        self._tracebacks: dict[str, str] = {}  # the first for each thing that the guard was doing

    @contextlib.contextmanager
    def caught(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tracebacks.setdefault(doing, typed_traceback(error))

    def text(self) -> str:
        return "".join(f"While {doing}:\n{text}\n" for doing, text in self._tracebacks.copy().items())

    def findings(self) -> list[Finding]:
        return [
            Finding.of(
                "guard-error",
                Verdict.UNKNOWN,
                f"the guard failed while {doing}, and may have missed a hang: {text.splitlines()[-1]}",
                "report it to ci-matrix, with the traceback",
                evidence=text[-2000:],
            )
            for doing, text in self._tracebacks.copy().items()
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
        self._thread.join(max(within, 0))
        return not self._thread.is_alive()
