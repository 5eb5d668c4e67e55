"""All that is known about one job, from which its diagnosis follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from ci_matrix.core.findings import Finding
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github.model import Annotation, Job, RegisteredRunner
from ci_matrix.records.record import Record


@dataclass(frozen=True)
class Evidence:
    """All but the job is optional, and is read only where it can change the verdict."""

    job: Job
    annotations: Sequence[Annotation] = ()
    record: Record | None = None
    log: Cause | None = None  # by the log alone
    misfit: Finding | None = None  # the workflow's image against the runner's file
    earlier: Sequence[float] = ()  # how many seconds the job took on nights when it passed
    served_at: datetime | None = None  # when a runner with its labels was last seen at work
    runners: Sequence[RegisteredRunner] | None = None  # those with its labels; None where they cannot be seen
