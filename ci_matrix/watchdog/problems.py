"""From judged jobs to problems, each worth one issue, and whether an earlier one is over. Pure."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.github.model import Run
from ci_matrix.watchdog.examine import Case
from ci_matrix.watchdog.judge import MARKED, Ruling
from ci_matrix.watchdog.schedules import is_meant
from ci_matrix.watchdog.sweep import Watched

_MARKER = re.compile(r"<!-- ci-matrix (\{[^\n]{1,8000}\}) -->")


class Marker(BaseModel):
    """All the state that the watchdog keeps: an issue's first line."""

    key: str
    workflow: int
    verdict: Verdict
    at: int  # when it last happened: the start of that run, or the tick, in seconds
    jobs: list[str] = []  # hashes of their names
    shape: str = ""  # changes when the issue has something new to say
    cancelled: int = 0  # the run that was asked to cancel

    def __str__(self) -> str:
        return f"<!-- ci-matrix {json.dumps(self.model_dump(mode='json'))} -->"

    @classmethod
    def of(cls, body: str) -> Marker | None:
        found = _MARKER.match(body)
        try:
            return cls.model_validate_json(found[1]) if found else None
        except ValidationError:
            return None


@dataclass(frozen=True)
class Trouble:
    """One problem: the rows of one job that share a verdict, or a schedule."""

    watched: Watched
    subject: str
    ruling: Ruling
    cases: Sequence[Case] = ()

    @property
    def marker(self) -> Marker:
        workflow, due = self.watched.workflow.id, self.watched.due
        return Marker(
            key=short_hash([workflow, self.subject, self.ruling.verdict]),
            workflow=workflow,
            verdict=self.ruling.verdict,
            at=_time(self.cases[0].run) if self.cases else int(due.timestamp()) if due else 0,
            jobs=sorted({short_hash(case.job.name) for case in self.cases})[:256],
            shape=short_hash(sorted((case.job.id, case.ruling.rule) for case in self.cases)),
        )


def troubles_of(watched: Watched) -> Iterator[Trouble]:
    if watched.schedule and not is_meant(watched.workflow.state):
        yield Trouble(watched, "", watched.schedule)
    groups: dict[tuple[str, Verdict], list[Case]] = {}
    for case in sorted(watched.cases, key=lambda case: case.run.began, reverse=True):
        if case.ruling.verdict in MARKED and not _is_outdated(case, watched):
            group = groups.setdefault((case.job.name.partition(" (")[0], case.ruling.verdict), [])
            group += [case] if not group or group[0].run.id == case.run.id else []
    for (subject, _), cases in groups.items():
        yield Trouble(watched, subject, cases[0].ruling, cases)


def is_over(marker: Marker, watched: Watched) -> bool:
    """Only on evidence: a night that failed early, or was not read, proves nothing."""
    if is_meant(watched.workflow.state):
        return True
    if marker.verdict is Verdict.DISABLED:
        return watched.workflow.state == "active"
    if marker.verdict is Verdict.MISSED:
        return bool(watched.last_scheduled and watched.last_scheduled.timestamp() >= marker.at)
    later = [case for case in watched.cases if _time(case.run) >= marker.at]
    settled = {short_hash(case.job.name) for case in later if _settles(case, marker.verdict)}
    # A job that a green night no longer has was renamed or removed.
    is_green = any(
        run.conclusion == "success" and run.event == "schedule" and _time(run) > marker.at for run in watched.examined
    )
    present = {short_hash(case.job.name) for case in later}
    return all(job in settled or (is_green and job not in present) for job in marker.jobs)


def is_to_be_cancelled(run: Run, cases: Sequence[Case]) -> bool:
    """GitHub cancels whole runs, so every job that has not ended must be hung."""
    unfinished = [case for case in cases if case.run.id == run.id and not case.job.finished]
    return not run.finished and bool(unfinished) and all(case.ruling.stalled and case.sure for case in unfinished)


def _is_outdated(case: Case, watched: Watched) -> bool:
    """A job that still holds its runner, or its place in the queue, is a problem whatever came after."""
    later = (other for other in watched.cases if other.job.name == case.job.name and other.run.began > case.run.began)
    return case.job.finished and any(_settles(other, case.ruling.verdict) for other in later)


def _settles(case: Case, verdict: Verdict) -> bool:
    now = case.ruling.verdict
    if now is verdict or not case.sure:
        return False
    if verdict is Verdict.STUCK_IN_QUEUE:
        return bool(case.job.began)
    # Another verdict on a job that ran has an issue of its own.
    return now is Verdict.PASSED or (case.job.finished and bool(case.job.began) and now in MARKED)


def _time(run: Run) -> int:
    return int(run.began.timestamp())
