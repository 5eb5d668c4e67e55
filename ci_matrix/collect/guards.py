"""Finds out whether a job is under a guard that would stop it if it hung. A record alone does not prove that."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.sources import Sources
from ci_matrix.github.model import Job, Run
from ci_matrix.github.records import StoredRecord
from ci_matrix.project.fields import is_computed
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.records.record import Record
from ci_matrix.workflows.guarding import action_step, commands_naming_the_guard

_RECORDS_OF_A_RUN = 10  # in one sweep, since each is a request
_ONLY_WARNS = re.compile(r"--on-hang[ =]warn")


class Guards:
    def __init__(self, archive: Archive, sources: Sources, failures: PartialFailures) -> None:
        self._archive, self._sources, self._failures = archive, sources, failures
        self._answers: dict[int, list[tuple[Job, bool | None]]] = defaultdict(list)  # by run

    def is_guarded(self, run: Run, job: Job, records: Sequence[StoredRecord]) -> bool | None:
        """Asks the job's record, and then its workflow's file. Gives None where neither tells."""
        if not records:
            has_sign = any("ci-matrix" in step.name for step in job.steps)
            return self._by_file(run, job, is_older_action=False) if has_sign else False
        answers = self._answers[run.id]
        if len(answers) >= _RECORDS_OF_A_RUN:
            # The other rows of its matrix are enough to spare a job, but not to cancel it.
            rows = {answer for other, answer in answers if _without_row(other) == _without_row(job)}
            return True if rows == {True} else None
        record = self._download(job, records)
        answer = record.guarded if record else None
        if answer is None:
            answer = self._by_file(run, job, is_older_action=record is not None)
        answers.append((job, answer))
        return answer

    def _download(self, job: Job, records: Sequence[StoredRecord]) -> Record | None:
        with self._failures.attempt(f"read the run record of {job.name}", optional=True):
            return self._archive.download(records[-1])  # preflight's, which holds no evidence and so is small
        return None

    def _by_file(self, run: Run, job: Job, *, is_older_action: bool) -> bool | None:
        """Where several of the file's jobs could have this name, all must agree."""
        answers: set[bool | None] = set()
        with self._failures.attempt(f"read {run.path}", optional=True):
            named = self._sources.written_as(run, job)
            answers = {is_guarded_in_file(*found, is_older_action=is_older_action) for found in named}
        return answers.pop() if len(answers) == 1 else None


def is_guarded_in_file(workflow: Node, job: Node, *, is_older_action: bool) -> bool | None:
    """Says whether the job's steps are under a guard that stops a hang, or None where its text does not tell.

    An action whose record lacks `guarded` is older, and guards every step only where it is told to. A newer one does
    so by default, so where its age is unknown, a missing `guard-steps` tells nothing.
    """
    action = action_step(job)
    on_hang = (action and action.text_at("with", "on-hang")) or "stop"
    guard_steps = (action and action.text_at("with", "guard-steps")) or ("named" if is_older_action else "")
    named = commands_naming_the_guard(workflow, job)
    if is_computed(on_hang):
        return None
    if on_hang == "warn":
        return False
    if guard_steps == "all" or not all(map(_ONLY_WARNS.search, named)):
        return True
    return False if action and guard_steps == "named" else None


def _without_row(job: Job) -> str:
    return job.name.partition(" (")[0]
