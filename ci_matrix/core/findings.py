"""The one finding type that every judging command reports, and the verdicts that it carries."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any, Iterable, Tuple

DeviceIndices = Tuple[str, ...]  # named, so that Python 3.8 can read it back from a file
FACTS = ("software", "subject", "expected", "actual", "test", "place")


class Verdict(str, Enum):
    """What a check found or how a job ended, from best to worst."""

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


UNFIT = frozenset({Verdict.MISMATCH, Verdict.RUNNER_FAULT})  # the machine is broken, or does not fit the job


class Level(str, Enum):
    """What a finding does to the exit code: errors fail, warnings fail under `--strict`, notes never."""

    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value


_RANK = {verdict: rank for rank, verdict in enumerate(Verdict)}


def rank(verdict: Verdict) -> int:
    """Returns a number that is higher for a worse verdict."""
    return _RANK[verdict]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_RANK.__getitem__, default=Verdict.OK)


def level_of(verdict: Verdict) -> Level:
    """Returns the usual level of a verdict. Preflight lowers drift to a warning."""
    if _RANK[verdict] < _RANK[Verdict.WARN]:
        return Level.NOTE
    return Level.WARNING if verdict in (Verdict.WARN, Verdict.UNKNOWN) else Level.ERROR


@dataclass(frozen=True)
class Finding:
    """One result of a check. The message is for people; code compares the other fields and never reads it."""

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
    software: str | None = None  # the release that was judged, such as `gaudi 1.20.0`
    subject: str | None = None  # what of the host it is about: driver, firmware, model, devices, kind or capability
    expected: str | None = None  # what the job needs of that, or what the runner file says
    actual: str | None = None  # what the host has
    test: str | None = None  # the id of the test that hung or died
    place: str | None = None  # the file and the function of the user's own code in which it hung
    devices: DeviceIndices | None = None  # those that a fault is about; None for the whole machine

    @property
    def facts(self) -> dict[str, str]:
        """Returns what it compared, or where it hung. Findings with equal facts have one cause, whoever made them."""
        return {name: getattr(self, name) for name in FACTS if getattr(self, name)}

    @classmethod
    def of(cls, rule: str, verdict: Verdict, message: str, fix: str = "", **details: Any) -> Finding:
        """Returns a finding at its verdict's usual level."""
        return cls(rule, level_of(verdict), verdict, message, fix, **details)

    def with_verdict(self, verdict: Verdict, **changes: Any) -> Finding:
        """Returns it with another verdict, and that verdict's level, which `replace` would not change."""
        return replace(self, verdict=verdict, level=level_of(verdict), **changes)

    def on_runner(self, runner: str, **changes: Any) -> Finding:
        """Returns it as a finding about a runner, whose name then opens its message."""
        return replace(self, message=f"{runner}: {self.message}", runner=runner, **changes)

    def without_runner(self) -> Finding:
        """Returns it as it was before `on_runner`."""
        name = f"{self.runner}: "
        message = self.message[len(name) :] if self.message.startswith(name) else self.message
        return replace(self, message=message, runner=None)

    def as_warning(self) -> Finding:
        """Returns it with its verdict, at a level that stops and fails nothing."""
        return replace(self, level=Level.WARNING) if self.level is Level.ERROR else self

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def exit_code(findings: Iterable[Finding], *, strict: bool = False) -> int:
    """Returns 1 if a finding is an error or, when `strict`, a warning."""
    failing = (Level.ERROR, Level.WARNING) if strict else (Level.ERROR,)
    return int(any(finding.level in failing for finding in findings))
