"""The one type for how a job ended and why, whether a log, a record or GitHub told it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from ci_matrix.core.findings import Finding, Level, Verdict, level_of

# The verdicts that the watchdog marks. An ordinary failure is the team's own business.
MARKED = frozenset({Verdict.HUNG, Verdict.MISMATCH, Verdict.DRIFT, Verdict.RUNNER_FAULT, Verdict.STUCK_IN_QUEUE})

# One hang is noticed under any of these rules, depending on when it is looked at.
_OUT_OF_TIME = frozenset({"overdue", "job-timeout", "step-timeout", "silent-until-cancelled"})
_VERSION = re.compile(
    r"(?<= )[0-9][0-9.]*(?:-\w+)?(?=[ ,;]|$)"
)  # a word by itself, so not in a runner's or image's name


@dataclass(frozen=True)
class Cause:
    verdict: Verdict
    rule: str
    reason: str
    fix: str = ""
    lines: tuple[str, ...] = ()  # what shows it
    line: int | None = None  # where a log shows it
    cause: str = ""  # for `key`, where the rule alone would join unlike causes or split one
    facts: tuple[tuple[str, str], ...] = ()  # those of ci-matrix's own finding
    sure: bool = False  # measured on the machine, or a lost runner; not read from text or judged by time
    suspected: bool = False  # by the clock alone, or by a wait for runners that cannot be seen; the reason says so
    unsettled: bool = False  # either the code or the machine can cause it, and a run record may tell which
    stalled: bool = False  # still on its runner, and hung, even where the verdict names a cause
    tests: tuple[str, ...] = ()  # the ids of those that failed
    also: tuple[Cause, ...] = ()  # what else went wrong in the log
    survived: tuple[Cause, ...] = ()  # errors in the log that the job got over

    @property
    def key(self) -> str:
        """A name for the cause that is the same across jobs, runners and nights."""
        return f"{self.verdict}:{self.cause or ('out-of-time' if self.rule in _OUT_OF_TIME else self.rule)}"

    def keyed_by_versions(self) -> Cause:
        """For ci-matrix's own findings: one release against one host version is one cause, whoever tells of it."""
        is_of_versions = self.verdict in (Verdict.MISMATCH, Verdict.DRIFT)
        return replace(self, cause=",".join(_VERSION.findall(self.reason))) if is_of_versions else self

    @classmethod
    def of(cls, finding: Finding, *, sure: bool = False) -> Cause:
        lines = (finding.evidence,) if finding.evidence else ()
        facts = tuple(finding.facts.items())
        told = cls(finding.verdict, finding.rule, finding.message, finding.fix, lines, facts=facts, sure=sure)
        return told.keyed_by_versions()

    def finding(self, subject: str = "", **details: Any) -> Finding:
        """An ordinary failure is only a warning here, since it says nothing against the machine."""
        level = Level.WARNING if self.verdict is Verdict.FAILED else level_of(self.verdict)
        message = f"{subject}: {self.reason}" if subject else self.reason
        details.setdefault("evidence", "\n".join(self.lines) or None)
        return Finding(self.rule, level, self.verdict, message, self.fix, **details)
