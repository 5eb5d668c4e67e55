"""Says why GitHub gave no answer, and keeps the list of what a command has left undone for that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Finding, Level, Verdict

# The rules of what asking again might settle.
UNANSWERED_RULES = ("not-reached", "rate-limit")

_NAMED = 60  # things, in one finding


class GitHubError(CannotTellError):
    """A request failed. Left uncaught, it ends the command with exit 3."""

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


class PartialFailures:
    """What could not be read or written, so that the rest is done and nothing is passed off as well."""

    def __init__(self) -> None:
        self.unanswered = 0  # attempts that trying again might settle
        self.setbacks = 0  # those, and the ones that a permission would settle
        self._things: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}

    def add(self, rule: str, thing: str, cause: str, fix: str) -> None:
        """Notes something that was left undone. Things with a rule and a fix in common are told together."""
        self._things.setdefault((rule, fix), (cause, {}))[1][thing] = None

    @contextmanager
    def attempt(
        self, thing: str, *, optional: bool = False, is_write: bool = False, may_yet_come: bool = False
    ) -> Iterator[None]:
        """Notes the failure of the code within, and goes on. `thing` completes "could not ...".

        Nobody need hear that something `optional` does not exist, unless it `may_yet_come`.
        """
        try:
            yield
        except RefusedError as error:
            if is_write and error.status != 403:
                self.add("refused", thing, error.cause, error.fix)
            elif error.status == 403 and (optional or is_write):
                self.setbacks += 1
                self.add("missing-permission", thing, error.cause, error.fix)
            elif not optional:
                self.add_unanswered(thing, error)
            elif not error.gone:
                self.add("refused", thing, error.cause, error.fix)
            elif may_yet_come:
                self.setbacks += 1
                self.add("not-reached", thing, "GitHub does not have it yet", "ask again later, as the next sweep does")
        except GitHubError as error:
            self.add_unanswered(thing, error)
        except BadInputError as error:
            self.add("unreadable", thing, error.problems[0].cause, error.problems[0].fix)

    def add_unanswered(self, thing: str, error: GitHubError) -> None:
        rule = "rate-limit" if isinstance(error, QuotaError) else "not-reached"
        self.unanswered += 1
        self.setbacks += 1
        self.add(rule, thing, error.cause, error.fix)

    def findings(self) -> list[Finding]:
        """Returns a warning for each kind of thing that was left undone."""
        findings = []
        for (rule, fix), (cause, things) in self._things.items():
            more = f" and {len(things) - _NAMED} more" if len(things) > _NAMED else ""
            lead = "not reached: could not" if rule in UNANSWERED_RULES else "could not"
            message = f"{lead} {', '.join(list(things)[:_NAMED])}{more} ({cause})"
            findings.append(Finding(rule, Level.WARNING, Verdict.UNKNOWN, message, fix))
        return findings
