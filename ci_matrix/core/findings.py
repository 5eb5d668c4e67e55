"""The one finding type that every judging command reports, and the verdicts that it carries."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any, Iterable


class Verdict(str, Enum):
    """From best to worst."""

    OK = "ok"
    PASSED = "passed"
    RUNNING = "running"
    CANCELLED = "cancelled"
    WARN = "warn"
    UNKNOWN = "unknown"
    STALE = "stale"
    FAILED = "failed"
    DRIFT = "drift"
    DISABLED = "disabled"
    MISSED = "missed"
    STUCK_IN_QUEUE = "stuck-in-queue"
    HUNG = "hung"
    MISMATCH = "mismatch"
    RUNNER_FAULT = "runner-fault"

    def __str__(self) -> str:
        return self.value


class Level(str, Enum):
    """What a finding does to the exit code: errors fail, warnings fail under `--strict`, notes never."""

    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value


_RANK = {verdict: rank for rank, verdict in enumerate(Verdict)}


def rank(verdict: Verdict) -> int:
    """A worse verdict has a higher rank."""
    return _RANK[verdict]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_RANK.__getitem__, default=Verdict.OK)


def level_of(verdict: Verdict) -> Level:
    """The usual level of a verdict. Preflight lowers drift to a warning."""
    if _RANK[verdict] < _RANK[Verdict.WARN]:
        return Level.NOTE
    return Level.WARNING if verdict in (Verdict.WARN, Verdict.UNKNOWN) else Level.ERROR


@dataclass(frozen=True)
class Finding:
    rule: str
    level: Level
    verdict: Verdict
    message: str
    fix: str = ""
    evidence: str | None = None  # why this is believed: a vendor's rule, a field report, the team's line
    file: str | None = None
    line: int | None = None
    runner: str | None = None
    image: str | None = None

    @classmethod
    def of(cls, rule: str, verdict: Verdict, message: str, fix: str = "", **details: Any) -> Finding:
        """A finding at its verdict's usual level."""
        return cls(rule, level_of(verdict), verdict, message, fix, **details)

    def with_verdict(self, verdict: Verdict, **changes: Any) -> Finding:
        """Use this rather than `replace`, which would leave the old verdict's level."""
        return replace(self, verdict=verdict, level=level_of(verdict), **changes)

    def as_warning(self) -> Finding:
        """Returns it with its verdict, at a level that stops and fails nothing."""
        return replace(self, level=Level.WARNING) if self.level is Level.ERROR else self

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def exit_code(findings: Iterable[Finding], *, strict: bool = False) -> int:
    failing = (Level.ERROR, Level.WARNING) if strict else (Level.ERROR,)
    return int(any(finding.level in failing for finding in findings))
