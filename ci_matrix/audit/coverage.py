"""How many accelerator jobs were compared with a runner and are guarded, and what would cover the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ci_matrix.core.findings import Verdict

_AT_RUN_TIME = "check them at run time, with ci-matrix's action or `ci-matrix hook install`"
_GUARD = "add ci-matrix's action as the first step, or run `ci-matrix hook install` on the runners"


class Obstacle(Enum):
    """Why a job was not compared, and the change that would cover it."""

    NO_RUNNER_FILE = "no runner file matches its labels", "describe the runners: `ci-matrix init` starts their files"
    NO_VERSIONS = "its runners' files have no versions", "record the runners' versions with `check-firmware --update`"
    UNTOLD_IMAGE = "its image's name tells no release", "run `ci-matrix audit --inspect`, and record what it finds"
    UNPINNED_TORCH = "its torch is not pinned", "pin torch"
    UNTOLD_WHEEL = "its wheel's version and index tell no release", _AT_RUN_TIME
    NO_SOFTWARE = "it was not seen to use an image or install a wheel", _AT_RUN_TIME
    COMPUTED_SOFTWARE = "only the run can tell its software", _AT_RUN_TIME
    COMPUTED_RUNNER = "only the run can tell its runner", _AT_RUN_TIME

    def __init__(self, reason: str, change: str) -> None:
        self.reason, self.change = reason, change


@dataclass(frozen=True)
class JobCoverage:
    file: str
    line: int
    id: str
    verdict: Verdict  # of its software on its runners: the worst of its rows and branches
    obstacle: Obstacle | None  # None once any of its rows or branches was compared
    is_guarded: bool
    can_be_guarded: bool

    def to_json(self) -> dict[str, Any]:
        entry = {"file": self.file, "line": self.line, "id": self.id, "verdict": self.verdict}
        reason = {"reason": self.obstacle.reason} if self.obstacle else {}
        return {**entry, "compared": not self.obstacle, "guarded": self.is_guarded, **reason}


def totals(jobs: Sequence[JobCoverage]) -> dict[str, int]:
    return {"compared": sum(not job.obstacle for job in jobs), "guarded": sum(job.is_guarded for job in jobs)}


def best_change(jobs: Sequence[JobCoverage]) -> str | None:
    """The one that covers most jobs, as a sentence. A guarded job is already checked at run time."""
    changes: Counter[tuple[str, str]] = Counter()
    for job in jobs:
        if job.obstacle and job.obstacle.change != _AT_RUN_TIME:
            changes["compare", job.obstacle.change] += 1
        elif job.obstacle and not job.is_guarded:
            changes["cover", job.obstacle.change] += 1
    changes["guard", _GUARD] = sum(job.can_be_guarded and not job.is_guarded for job in jobs)
    (verb, change), number = changes.most_common(1)[0]
    return f"To {verb} {number:,} more, {change}." if number else None
