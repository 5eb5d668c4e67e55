"""Artifacts' names, which say enough for a reader to choose what to download."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ci_matrix.core.findings import Verdict
from ci_matrix.records.record import FINAL, PREFLIGHT, Record, short_hash

PROFILE = "profile"  # an artifact of traces, with no record in it

NAME_START = rf"ci-matrix\.({PREFLIGHT}|{FINAL}|{PROFILE})\."  # a pattern
_NAME = re.compile(
    rf"{NAME_START}({'|'.join(verdict.value for verdict in Verdict)})"
    r"\.([A-Za-z0-9_-]{1,80})\.([0-9a-f]{8})\.([0-9]{1,4})\.(?:job([0-9]{1,18})|x[0-9a-f]{1,16})"
)


@dataclass(frozen=True)
class ArtifactName:
    stage: str
    verdict: Verdict
    cell: str
    runner_key: str
    attempt: int
    check_run_id: int | None


def runner_key(runner: str | None) -> str:
    """Stands for a runner's name, which can be long and hold any character."""
    return short_hash((runner or "").lower())


def artifact_name(record: Record, nonce: str = "0", stage: str | None = None) -> str:
    """`ci-matrix.STAGE.VERDICT.CELL.RUNNER.ATTEMPT.JOB`.

    Two calls of one reusable workflow are alike in all but the check run's id. Where GitHub does not
    give that, `nonce`, the job's own random hex digits, keeps them apart.
    """
    job = f"job{record.job.check_run_id}" if record.job.check_run_id else f"x{nonce}"
    parts = (stage or record.stage, record.verdict, record.cell, runner_key(record.runner))
    return ".".join(map(str, ("ci-matrix", *parts, record.job.attempt or 1, job)))


def parse_artifact_name(name: str) -> ArtifactName | None:
    """None for someone else's artifact."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    stage, verdict, cell, runner, attempt, job = match.groups()
    return ArtifactName(stage, Verdict(verdict), cell, runner, int(attempt), int(job) if job else None)
