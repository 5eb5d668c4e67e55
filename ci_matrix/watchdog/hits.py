"""A hit is one job, or one schedule, that something went wrong with. An issue is the list of a cause's hits. Pure."""

from __future__ import annotations

from datetime import date, datetime, timedelta, timezone
from enum import Enum
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, model_validator

from ci_matrix.agent.redact import Redactor
from ci_matrix.collect.examine import Recalled
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis import timing
from ci_matrix.diagnosis.model import Cause

_redact = Redactor({})

# What went wrong longer ago than this is listed, but no issue is opened for it.
_LONG_AGO = timedelta(days=30)
_LINES_KEPT = 15
# The runner left, which says less about the machine than a fault that was found on it.
_RUNNER_WENT_AWAY = ("runner-lost", "runner-stopped")


class Deed(str, Enum):
    """What was done about a hit. The values are stored in issues and statuses, so they must not change."""

    CANCEL = "cancel requested"
    FORCE_CANCEL = "cancel forced"
    QUARANTINE = "quarantined"
    SPARE = "left in service"
    RETRY = "run again"
    RELEASE = "released"


class Outcome(str, Enum):
    """Why a hit is over. The values are stored in issues, so they must not change."""

    PASSED = "passed"
    STARTED = "started"
    AGAIN = "again"
    OTHER_CAUSE = "other-cause"
    REMOVED = "removed"
    UNWATCHED = "unwatched"
    WITHDRAWN = "withdrawn"  # it was only suspected, and that very job has passed or left the queue


class Hit(BaseModel):
    """It is stored in an issue's marker, so a new field needs a default."""

    model_config = ConfigDict(frozen=True)

    execution: str  # names it among all hits
    workflow: int
    verdict: Verdict
    at: AwareDatetime  # when the job's attempt began, or when the schedule was due
    job_key: str = ""  # a hash of the job's name, which is all that the first release kept
    job: str = ""  # empty for a schedule
    workflow_name: str = ""
    url: str = ""
    run_id: int | None = None
    job_id: int | None = None
    event: str = "schedule"
    runner: str = ""
    runner_id: int | None = None
    runner_group: str = ""
    labels: tuple[str, ...] = ()
    ended: AwareDatetime | None = None
    rule: str = ""
    cause: str = ""  # the diagnosis's key
    reason: str = ""
    fix: str = ""
    lines: tuple[str, ...] = ()
    sure: bool = False
    suspected: bool  # its default is in `_with_suspicion`: one here would keep False from being stored
    is_guarded: bool | None = None
    earlier: tuple[float, ...] = ()
    is_inferred: bool = False  # its job was not read, but ended like others that were
    was_run_again: bool = False
    deeds: dict[Deed, str] = {}  # each with any detail that the issue should tell
    outcome: Outcome | None = None
    runner_is_back: bool = False  # a job has passed on its runner since

    @model_validator(mode="before")
    @classmethod
    def _with_suspicion(cls, data: Any) -> Any:
        """Reads a hit of a release that stored no `suspected`, and that worded its suspicions as facts."""
        if not isinstance(data, dict) or "suspected" in data:
            return data
        if data.get("rule") == "overdue":
            reason = timing.by_the_clock(data.get("reason", ""), has_ended=bool(data.get("ended")))
            return {**data, "suspected": True, "reason": reason}
        if data.get("rule") == "queue-waiting":
            labels = list(map(str, data["labels"])) if isinstance(data.get("labels"), list | tuple) else []
            reason, fix = timing.unseen_runners(labels, f"{format_duration(timing.QUEUE_LIMIT)} or more")
            return {**data, "suspected": True, "reason": reason, "fix": fix}
        return {**data, "suspected": False}

    @property
    def may_be_withdrawn(self) -> bool:
        """Whether it is a suspicion of a job that was still running or waiting when it was last seen."""
        return self.suspected and not self.ended and not self.outcome

    @property
    def is_withdrawn(self) -> bool:
        return self.outcome is Outcome.WITHDRAWN

    @property
    def slot(self) -> tuple[int, str, Verdict]:
        """Is equal for one job that goes wrong in one way on different nights."""
        return self.workflow, self.job_key, self.verdict

    @property
    def night(self) -> date:
        return self.at.astimezone(timezone.utc).date()

    @property
    def subject(self) -> str:
        """The job's name without the values of its matrix row."""
        return self.job.partition(" (")[0]

    @property
    def runner_went_away(self) -> bool:
        return self.rule in _RUNNER_WENT_AWAY

    @property
    def diagnosis(self) -> Cause:
        cause = self.cause.partition(":")[2]
        words = (self.reason, self.fix, self.lines)
        return Cause(self.verdict, self.rule, *words, cause=cause, sure=self.sure, suspected=self.suspected)

    @property
    def recalled(self) -> Recalled:
        return Recalled(self.diagnosis, self.ended is not None, self.earlier, self.is_inferred, self.is_guarded)

    def changed(self, **fields: Any) -> Hit:
        return self.model_copy(update=fields)

    def is_same_as(self, found: Hit) -> bool:
        """Whether `found` is this hit again. A job that was only inferred is not, once it shows a cause of its own."""
        return self.execution == found.execution and not (self.is_inferred and self.cause != found.cause)

    def with_history(self, stored: Hit) -> Hit:
        """Adds what earlier sweeps knew of the same hit."""
        if not stored.is_same_as(self):
            return self
        outcome = None if stored.outcome in (Outcome.AGAIN, Outcome.WITHDRAWN) else stored.outcome
        return self.changed(deeds=stored.deeds, outcome=outcome, runner_is_back=stored.runner_is_back)

    def is_current(self, now: datetime) -> bool:
        return not self.outcome and not self.is_long_ago(now)

    def is_long_ago(self, now: datetime) -> bool:
        return self.is_older_than(now - _LONG_AGO)

    def is_older_than(self, moment: datetime) -> bool:
        return (self.ended or self.at) < moment


def new_hit(diagnosis: Cause, **fields: Any) -> Hit:
    return Hit(
        verdict=diagnosis.verdict,
        rule=diagnosis.rule,
        cause=diagnosis.key,
        reason=quoted(diagnosis.reason),
        fix=quoted(diagnosis.fix),
        lines=tuple(map(quoted, diagnosis.lines[:_LINES_KEPT])),
        sure=diagnosis.sure,
        suspected=diagnosis.suspected,
        **fields,
    )


def quoted(text: str) -> str:
    """Fits text from GitHub for an issue, which outlasts a job's log. A token that GitHub did not know is hidden."""
    return _redact(text[:4096])[:600].encode(errors="replace").decode()
