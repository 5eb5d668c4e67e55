"""Tells which of a log's failed steps ended the job. Pure.

A log does not say whether a step may fail, as under `continue-on-error`, nor whether a later one runs whatever came
before, as under `if: always()`. So the first failure stands, unless the job shows that it went on with its work.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from ci_matrix.diagnosis.logs.error_lines import Phase
from ci_matrix.diagnosis.model import MARKED

if TYPE_CHECKING:
    from ci_matrix.diagnosis.logs.reader import LogFacts

_ACTION = re.compile(
    rb"##\[group\]Run (?:[\w.-]+/\S+@\S+|\./\S*|docker://\S+)\s*\n(?![^\n]*\x1b\[36;1m)(?!(?s:.*)shell: )"
)
_BESIDE_THE_WORK = re.compile(rb"##\[group\]Run \S*(?:upload|artifact|cache|codecov|report|comment|slack)", re.I)
_SHOWS_LOGS = re.compile(rb"\b(?:cat|tail|logs?|dmesg|journalctl)\b")
_TIDIES_UP = re.compile(
    rb"##\[group\]Run [^\n]*(?:report|upload|summar|publish|notif|slack|collect|coverage|clean|teardown|-smi"
    rb"|\b(?:cat|tail|logs?|dmesg|rm|kill|stop|down|zip|tar|exit)\b)",
    re.I,
)
_OF_THE_SET_UP = ("download-", "dependency-", "port-")  # rules that a job is often allowed to get past
_FOLLOWS = ("module-missing", "FileNotFoundError")  # what a step that was skipped would have prevented
_LONG_STEP, _REAL_WORK = 10, 60  # seconds


@dataclass
class LoggedStep:
    """One step, as the runner has echoed it."""

    echo: bytes = b""  # empty before the first step, and in a log that is not GitHub's
    began: datetime | None = None
    ended: datetime | None = None  # with its last error
    has_exited: bool = False  # the runner has told its exit code, as it does for each script that fails
    is_decisive: bool = False  # its tests failed, or the guard, preflight or GitHub ended it

    @property
    def is_script(self) -> bool:
        return bool(self.echo) and not _ACTION.match(self.echo)

    @property
    def is_beside_the_work(self) -> bool:
        """Says whether it is an action that stores or tells something, which jobs are often allowed to do without."""
        return not self.is_script and bool(_BESIDE_THE_WORK.match(self.echo))

    @property
    def shows_logs(self) -> bool:
        return bool(_SHOWS_LOGS.search(self.echo))

    @property
    def seconds(self) -> float:
        return (self.ended - self.began).total_seconds() if self.began and self.ended else 0


def got_past(first: LogFacts, rest: LogFacts) -> bool:
    """Says whether a job got past its `first` failed step. `rest` is what the log shows from the next step on."""
    step, later = first.failed_step, rest.failed_step
    if not step or step.is_decisive:
        return False
    if step.is_script and not step.has_exited:  # it only printed an annotation
        return bool(later) or rest.passed
    if not later:
        return step.is_beside_the_work and rest.passed and bool(rest.success)
    ran_tests = bool(rest.counts and rest.counts.passed > rest.counts.skipped)
    if ran_tests:
        return True
    is_work = later.is_script and (later.seconds >= _REAL_WORK or not _TIDIES_UP.match(later.echo))
    errors = [error for error in first.errors_in(Phase.WORK) if error.is_failure]
    if not is_work or (any(error.cause.verdict in MARKED for error in errors) and not step.is_beside_the_work):
        return False
    if not step.is_beside_the_work and not all(error.cause.rule.startswith(_OF_THE_SET_UP) for error in errors):
        return later.seconds >= max(_REAL_WORK, step.seconds)
    own = (error for error in rest.errors_in(Phase.WORK) if error.is_failure)
    has_own_error = any(error.cause.rule not in _FOLLOWS and error.exception not in _FOLLOWS for error in own)
    has_worked = later.seconds >= max(_LONG_STEP, step.seconds) or rest.has_failed_tests
    return step.is_beside_the_work or has_worked or (has_own_error and step.is_script)
