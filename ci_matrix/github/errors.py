"""Why GitHub gave no answer. Left uncaught, each ends the command with exit 3."""

from __future__ import annotations

from ci_matrix.core.errors import CannotTellError, Problem


class GitHubError(CannotTellError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(Problem(cause, fix))
        self.cause, self.fix = cause, fix


class RefusedError(GitHubError):
    """GitHub said no, and would say it again. Nothing was written."""

    def __init__(self, cause: str, fix: str, status: int) -> None:
        super().__init__(cause, fix)
        self.status = status

    @property
    def gone(self) -> bool:
        return self.status in (404, 410)


class UnreachableError(GitHubError):
    """No usable answer came. A write may have taken effect all the same."""


class QuotaError(GitHubError):
    """The token's requests, or the time allowed for them, have run out."""
