"""Remembers which rows of a large run have been read, so that each sweep goes on where the last one stopped.

The run gets one commit status, whose address ends in what came of each of its jobs, in the order of their ids.
"""

from __future__ import annotations

import base64
import contextlib
import zlib
from collections.abc import Mapping, Sequence

from ci_matrix.collect.sampling import RowState
from ci_matrix.github.model import Job, Run, Status
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.ledger import CONTEXT
from ci_matrix.watchdog.statuses import Statuses


class RowsRead:
    def __init__(self, statuses: Statuses) -> None:
        self._statuses = statuses
        self._noted: list[tuple[Run, Sequence[Job], Mapping[int, RowState]]] = []

    def has_begun(self, run: Run) -> bool:
        """Whether an earlier sweep has read a part of the run."""
        return self._status(run) is not None

    def of(self, run: Run, jobs: Sequence[Job]) -> dict[int, RowState] | None:
        """Returns what earlier sweeps made of the run's jobs, by id, or None if they left no note that fits."""
        status = self._status(run)
        return unpack(status.target_url.partition("#")[2], jobs) if status else None

    def note(self, run: Run, jobs: Sequence[Job], states: Mapping[int, RowState]) -> None:
        self._noted.append((run, jobs, states))

    def save(self, *, are_marks_made: bool) -> None:
        """Writes what has changed. A row with news stays unread unless the sweep's marks were made."""
        for run, jobs, states in self._noted:
            stored = self.of(run, jobs)
            if not are_marks_made:
                states = {**(stored or {}), **{key: state for key, state in states.items() if state != RowState.NEWS}}
            if states != stored and self._statuses.of_commit(run.head_sha) is not None:
                description = "Not a test result: it notes which jobs of this run the watchdog has read"
                address = f"{run.html_url}#{pack(states, jobs)}"
                status = Status(context=_context(run), state="success", description=description, target_url=address)
                self._statuses.set(run.head_sha, status)

    def _status(self, run: Run) -> Status | None:
        return (self._statuses.of_commit(run.head_sha) or {}).get(_context(run))


def pack(states: Mapping[int, RowState], jobs: Sequence[Job]) -> str:
    """Returns the states as short text for an address, after a hash of the ids that they belong to."""
    ids = sorted(job.id for job in jobs)
    packed = zlib.compress(bytes(states.get(number, RowState.UNREAD) for number in ids), 9)
    return f"{short_hash(ids)}.{base64.urlsafe_b64encode(packed).decode()}"


def unpack(text: str, jobs: Sequence[Job]) -> dict[int, RowState] | None:
    """Reverses `pack`. Jobs that the run has gained since have higher ids, and are unread."""
    ids_hash, _, packed = text.partition(".")
    with contextlib.suppress(ValueError, zlib.error):
        states = zlib.decompressobj().decompress(base64.urlsafe_b64decode(packed), len(jobs) + 1)
        ids = sorted(job.id for job in jobs)[: len(states)]
        if short_hash(ids) == ids_hash:
            return {number: RowState(state) for number, state in zip(ids, states, strict=True) if state}
    return None


def _context(run: Run) -> str:
    return f"{CONTEXT} / run {run.id}"
