"""Holds what issues store: each `Occurrence` of a cause, in a `Marker` at the top of the issue. Pure.

GitHub so keeps all of the watchdog's state. A new field needs a default, and a stored name or value must not change.
"""

from __future__ import annotations

import base64
import contextlib
import json
import re
import zlib
from datetime import date, datetime, timedelta, timezone
from enum import Enum
from typing import Any, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from ci_matrix.agent.record import short_hash
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.grouping import RUNNER_WENT_AWAY, CauseGroup
from ci_matrix.diagnosis.model import Cause, JobResult

_COMMENT = "<!-- ci-matrix {kind} {packed} -->"
_OF_A_CAUSE, _PACKED = "2", "([A-Za-z0-9+/=]+)"
MARKER = re.compile(_COMMENT.format(kind=_OF_A_CAUSE, packed=_PACKED))
VERSION = 3  # of what is packed in it
OVERFLOW = CauseGroup("overflow", "more went wrong than can have an issue each")

LONG_AGO = timedelta(days=30)  # what went wrong before that is listed, but gets no issue
_LINES_KEPT = 15
LONGEST_MARKER = 36_000  # characters, of the 65,536 that an issue may have
_UNPACKED_LIMIT = 4 << 20

_redact = Redactor({})
_Self = TypeVar("_Self", bound="Stored")


class Action(str, Enum):
    """What was done about an occurrence. Commit statuses store the values too."""

    CANCEL = "cancel requested"
    FORCE_CANCEL = "cancel forced"
    QUARANTINE = "quarantined"
    SPARE = "left in service"
    RETRY = "run again"
    RELEASE = "released"


class Outcome(str, Enum):
    """Why an occurrence is over."""

    PASSED = "passed"
    STARTED = "started"
    AGAIN = "again"
    OTHER_CAUSE = "other-cause"
    REMOVED = "removed"
    UNWATCHED = "unwatched"
    WITHDRAWN = "withdrawn"  # it was only suspected, and that very job has passed or left the queue


class Stored(BaseModel):
    """Something that a marker holds."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    def changed(self: _Self, **fields: Any) -> _Self:
        return self.model_copy(update=fields)


class Occurrence(Stored):
    """The stored form of a `JobResult` with a marked verdict, with what was done about it and what became of it."""

    execution: str  # names it among all occurrences
    workflow: int
    verdict: Verdict
    at: AwareDatetime  # when the job's attempt began, or when the schedule was due
    job: str = ""  # empty for a schedule
    job_key: str = ""  # a hash of the job's whole name, of which `job` may hide a part
    workflow_name: str = ""
    url: str = ""
    run_id: int | None = None
    job_id: int | None = None
    event: str = "schedule"
    runner: str = ""
    runner_id: int | None = None
    runner_group: str = ""
    node: str = ""
    labels: tuple[str, ...] = ()
    ended: AwareDatetime | None = None
    is_guarded: bool | None = None
    earlier: tuple[float, ...] = ()
    is_inferred: bool = False
    was_run_again: bool = False

    # Its cause
    rule: str = ""
    detail: str = ""
    facts: tuple[tuple[str, str], ...] = ()
    reason: str = ""
    fix: str = ""
    lines: tuple[str, ...] = ()
    sure: bool = False
    suspected: bool = False
    ending: tuple[Verdict, str] | None = None  # of a drift: the job's own failure or cancel, with its reason

    # Its history. Each action has any detail that the issue should tell.
    actions: dict[Action, str] = Field(default={}, validation_alias="deeds", serialization_alias="deeds")
    outcome: Outcome | None = None
    runner_is_back: bool = False  # a job has passed on its runner since

    @classmethod
    def of(cls, result: JobResult) -> Occurrence:
        """Returns the stored form. A field that is not set here takes the result's or the cause's of its name."""
        cause = result.cause
        own = {
            "workflow": result.workflow_id,
            "workflow_name": result.workflow,
            "at": result.attempt_began,
            "job": quoted(result.name),
            "job_key": result.name and short_hash(result.name),
            "reason": quoted(cause.reason),
            "fix": quoted(cause.fix),
            "ending": next(
                ((each.verdict, quoted(each.reason)) for each in cause.also if cause.verdict is Verdict.DRIFT), None
            ),
            "lines": [quoted(line) for line in cause.lines[:_LINES_KEPT]],
        }
        return cls.model_validate(vars(result) | vars(cause) | own)

    @property
    def cause(self) -> Cause:
        words = (self.rule, self.reason, self.fix, self.lines)
        ending = (Cause(self.ending[0], self.ending[0].value, self.ending[1]),) if self.ending else ()
        return Cause(
            self.verdict,
            *words,
            detail=self.detail,
            facts=self.facts,
            sure=self.sure,
            suspected=self.suspected,
            also=ending,
        )

    @property
    def result(self) -> JobResult:
        """Returns as much of its result as it takes to list it, to group it and not to read its job again."""
        return JobResult(
            self.job,
            self.cause,
            workflow=self.workflow_name,
            workflow_id=self.workflow,
            cell=f"{self.workflow} {self.job}",
            run_id=self.run_id,
            job_id=self.job_id,
            url=self.url,
            runner=self.runner,
            node=self.node,
            labels=self.labels,
            attempt_began=self.at,
            ended=self.ended,
            is_inferred=self.is_inferred,
            is_guarded=self.is_guarded,
            earlier=self.earlier,
        )

    @property
    def slot(self) -> tuple[int, str, Verdict]:
        """Returns a value that is equal for one job that goes wrong in one way on different nights."""
        return self.workflow, self.job_key, self.verdict

    @property
    def night(self) -> date:
        return self.at.astimezone(timezone.utc).date()

    @property
    def runner_went_away(self) -> bool:
        return self.rule in RUNNER_WENT_AWAY

    @property
    def may_be_withdrawn(self) -> bool:
        """Says whether it is a suspicion of a job that was still running or waiting when it was last seen."""
        return self.suspected and not self.ended and not self.outcome

    @property
    def is_withdrawn(self) -> bool:
        return self.outcome is Outcome.WITHDRAWN

    def is_same_as(self, found: Occurrence) -> bool:
        """Says whether `found` is this again. A job that was only inferred is not, once it shows a cause of its own."""
        if self.execution == found.execution:
            return not self.is_inferred or self.cause.key == found.cause.key
        # An execution is named after the job's start, which GitHub can correct.
        is_same_job = self.job_id == found.job_id if self.job_id else self.at == found.at
        return is_same_job and self.slot == found.slot

    def with_history(self, stored: Occurrence) -> Occurrence:
        """Adds what earlier sweeps knew of the same occurrence."""
        if not stored.is_same_as(self):
            return self
        outcome = None if stored.outcome in (Outcome.AGAIN, Outcome.WITHDRAWN) else stored.outcome
        return self.changed(actions=stored.actions, outcome=outcome, runner_is_back=stored.runner_is_back)

    def is_current(self, now: datetime) -> bool:
        return not self.outcome and not self.is_long_ago(now)

    def is_long_ago(self, now: datetime) -> bool:
        return self.is_older_than(now - LONG_AGO)

    def is_older_than(self, moment: datetime) -> bool:
        return (self.ended or self.at) < moment


class Marker(Stored):
    """All that an issue stores of its cause. As text it is the comment on the issue's first line."""

    key: str  # that of its cause's group
    # Those that are not over come first, the newest first.
    occurrences: tuple[Occurrence, ...] = Field(default=(), validation_alias="hits", serialization_alias="hits")
    nights: tuple[date, ...] = ()
    comparison: str = ""  # of the first occurrence with its last good run, in Markdown
    title: str = ""  # its cause's, as the issue was last named

    def __str__(self) -> str:
        return pack_marker({"version": VERSION, **self.model_dump(mode="json", by_alias=True, exclude_defaults=True)})

    @property
    def is_withdrawn(self) -> bool:
        return bool(self.occurrences) and all(each.is_withdrawn for each in self.occurrences)

    @property
    def is_suspected(self) -> bool:
        """Says whether nothing is proven: of the occurrences that are not over, or where all are, of any."""
        counted = [each for each in self.occurrences if not each.outcome] or self.occurrences
        return bool(counted) and all(each.suspected for each in counted)

    def holds(self, found: Occurrence) -> bool:
        """Says whether it tells of this occurrence, or of the same on a later night."""
        standing = (own for own in self.occurrences if not own.is_withdrawn)
        return any(
            own.is_same_as(found) if own.execution == found.execution else own.slot == found.slot and own.at >= found.at
            for own in standing
        )

    def shortened(self) -> Marker:
        """Returns it with as many of its first occurrences as fit into an issue."""
        marker = self
        while len(str(marker)) > LONGEST_MARKER and len(marker.occurrences) > 1:
            marker = marker.changed(occurrences=marker.occurrences[: len(marker.occurrences) * 3 // 4])
        return marker


def read_marker(body: str) -> Marker | None:
    """Returns the marker in an issue's body, or None if there is none that can be read."""
    with contextlib.suppress(ValueError):
        return Marker.model_validate(unpack_marker(body))
    return None


def pack_marker(fields: dict[str, Any], kind: str = _OF_A_CAUSE) -> str:
    """Returns the comment. It is compressed to fit a full matrix, and so that no job's name can end it."""
    packed = zlib.compress(json.dumps(fields, separators=(",", ":")).encode(), 9)
    return _COMMENT.format(kind=kind, packed=base64.b64encode(packed).decode())


def unpack_marker(body: str, kind: str = _OF_A_CAUSE) -> Any:
    """Returns the plain data in an issue's comment, or None."""
    if found := re.search(_COMMENT.format(kind=kind, packed=_PACKED), body):
        with contextlib.suppress(ValueError, RecursionError, zlib.error):
            return json.loads(zlib.decompressobj().decompress(base64.b64decode(found[1]), _UNPACKED_LIMIT))
    return None


def quoted(text: str) -> str:
    """Fits text from GitHub for an issue, which outlasts a job's log. A token that GitHub did not know is hidden."""
    return _redact(text[:4096])[:600].encode(errors="replace").decode()
