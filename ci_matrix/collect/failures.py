"""What could not be read or written, so that the rest is done and nothing is passed off as well."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.github.errors import GitHubError, QuotaError, RefusedError

_NAMED = 60  # things, in one finding


class PartialFailures:
    def __init__(self) -> None:
        self.unanswered = 0  # attempts that trying again might settle
        self.setbacks = 0  # those, and the ones that a permission would settle
        self._things: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}

    def add(self, rule: str, thing: str, cause: str, fix: str) -> None:
        """Things that have a rule and a fix in common are told together."""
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
        findings = []
        for (rule, fix), (cause, things) in self._things.items():
            more = f" and {len(things) - _NAMED} more" if len(things) > _NAMED else ""
            lead = "not reached: could not" if rule in ("not-reached", "rate-limit") else "could not"
            message = f"{lead} {', '.join(list(things)[:_NAMED])}{more} ({cause})"
            findings.append(Finding(rule, Level.WARNING, Verdict.UNKNOWN, message, fix))
        return findings
