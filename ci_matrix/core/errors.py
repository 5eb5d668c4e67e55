"""The few ways in which a command can fail. Each has an exit code, and is caught once, in `main`."""

from __future__ import annotations

import traceback
from dataclasses import dataclass


class InvalidValueError(ValueError):
    """A value is wrong. The caller knows where it was written, and makes a `Problem` of it."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}")
        self.cause, self.fix = cause, fix


@dataclass(frozen=True)
class Problem:
    """One thing wrong with the input, and what to do about it."""

    cause: str
    fix: str
    file: str | None = None
    line: int | None = None

    @classmethod
    def from_error(cls, error: Exception, file: str | None = None, line: int | None = None) -> Problem:
        """Returns the problem that a check raised, at the place of the value."""
        if isinstance(error, InvalidValueError):
            return cls(error.cause, error.fix, file, line)
        return cls(str(error), "correct it", file, line)

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        return f"{place}: {self.cause}; {self.fix}" if place else f"{self.cause}; {self.fix}"


class CiMatrixError(Exception):
    """A command cannot go on. It holds one or more problems to show."""

    exit_code: int
    rule: str

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


class BadInputError(CiMatrixError):
    """Bad usage or a bad file. Nothing was written."""

    exit_code = 2
    rule = "bad-input"


class CannotTellError(CiMatrixError):
    """There was nothing to check, or a machine or GitHub could not be reached."""

    exit_code = 3
    rule = "cannot-tell"


def typed_traceback(error: BaseException) -> str:
    """Returns an error's frames and type. Its message is left out, since that can quote a job's own text."""
    return f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}\n"
