"""Remembers in commit statuses what earlier sweeps have read, so that each goes on where the last one stopped.

A marked job is remembered by its issue, but an ordinary failure has none. So where reading again would be costly:
- one status has an address that ends in a short hash of each run that is settled;
- a large run has a status whose address ends in what came of each of its jobs, in the order of their ids.
"""

from __future__ import annotations

import base64
import contextlib
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from ci_matrix.agent.record import short_hash
from ci_matrix.diagnosis.sampling import RowState
from ci_matrix.github.model import Job, Run, Status
from ci_matrix.watchdog.statuses import Statuses

CONTEXT = "ci-matrix / watchdog"

_WORTH_A_STATUS = 20  # requests that each later sweep is spared
_COMMITS_SEARCHED = 3
_TOKEN_LENGTH, _MOST_TOKENS = 6, 250


class Ledger:
    """What earlier sweeps have read, and what this one will leave for the next."""

    def __init__(self, statuses: Statuses, settings: object, runs: Iterable[Run]) -> None:
        """What was settled under other `settings` is read again. The status is on a commit of the newest `runs`."""
        self._statuses, self._settings = statuses, settings
        runs = sorted(runs, key=lambda run: run.order, reverse=True)
        self._commits = list(dict.fromkeys(run.head_sha for run in runs))[:_COMMITS_SEARCHED]
        self._page = runs[0].html_url if runs else ""
        self._settled: dict[str, int] = {}  # by token, with the requests that it would take to read each again
        self._rows: list[tuple[Run, Sequence[Job], Mapping[int, RowState]]] = []

    # Whole runs

    def has_settled(self, run: Run, *, and_earlier: bool = False) -> bool:
        """Says whether a run has been dealt with, and with `and_earlier`, all that ended before it in its workflow."""
        token, (_, stored) = self._token(run, and_earlier), self._stored
        if token in stored:
            self._settled[token] = 0
        return token in self._settled

    def settle(self, run: Run, requests: int, *, and_earlier: bool = False) -> None:
        self._settled.setdefault(self._token(run, and_earlier), requests)

    def save_runs(self) -> None:
        """Writes what is settled. It must be the sweep's last write, since it says that all the others were made."""
        is_moving = 0 in self._settled.values() and self._stored[0] != self._commits[0]
        if sum(self._settled.values()) < _WORTH_A_STATUS and not is_moving:
            return
        _, stored = self._stored
        tokens = sorted(self._settled, key=lambda token: token not in stored)[:_MOST_TOKENS]
        if self._commits and (is_moving or not stored.issuperset(tokens)):
            description = "Not a test result: it notes which runs the watchdog need not read again"
            address = f"{self._page}#{''.join(tokens)}"
            status = Status(context=CONTEXT, state="success", description=description, target_url=address)
            self._statuses.set(self._commits[0], status)

    @cached_property
    def _stored(self) -> tuple[str | None, frozenset[str]]:
        """Returns the commit that has the status, and the tokens in it."""
        for sha in self._commits:
            if (note := self._note(sha, CONTEXT)) is not None:
                return sha, frozenset(re.findall("." * _TOKEN_LENGTH, note))
        return None, frozenset()

    def _token(self, run: Run, and_earlier: bool) -> str:
        state = (run.id, run.run_attempt, run.status, run.conclusion, str(run.updated_at))
        return short_hash([self._settings, state, and_earlier])[:_TOKEN_LENGTH]

    # The rows of a large run

    def has_begun(self, run: Run) -> bool:
        """Says whether an earlier sweep has read a part of the run."""
        return self._note(run.head_sha, _context_of(run)) is not None

    def rows_read(self, run: Run, jobs: Sequence[Job]) -> dict[int, RowState] | None:
        """Returns what earlier sweeps made of the run's jobs, by id, or None if they left no note that fits."""
        return unpack_rows(self._note(run.head_sha, _context_of(run)) or "", jobs)

    def note_rows(self, run: Run, jobs: Sequence[Job], states: Mapping[int, RowState]) -> None:
        self._rows.append((run, jobs, states))

    def save_rows(self, *, are_marks_made: bool) -> None:
        """Writes what has changed. A row with news stays unread unless the sweep's marks were made."""
        for run, jobs, states in self._rows:
            stored = self.rows_read(run, jobs)
            if not are_marks_made:
                states = {**(stored or {}), **{key: state for key, state in states.items() if state != RowState.NEWS}}
            if states != stored and self._statuses.of_commit(run.head_sha) is not None:
                description = "Not a test result: it notes which jobs of this run the watchdog has read"
                address = f"{run.html_url}#{pack_rows(states, jobs)}"
                status = Status(context=_context_of(run), state="success", description=description, target_url=address)
                self._statuses.set(run.head_sha, status)

    def _note(self, sha: str, context: str) -> str | None:
        """Returns the end of a status's address, or None if there is no such status."""
        status = (self._statuses.of_commit(sha) or {}).get(context)
        return status.target_url.partition("#")[2] if status else None


def pack_rows(states: Mapping[int, RowState], jobs: Sequence[Job]) -> str:
    """Returns the states as short text for an address, after a hash of the ids that they belong to."""
    ids = sorted(job.id for job in jobs)
    packed = zlib.compress(bytes(states.get(number, RowState.UNREAD) for number in ids), 9)
    return f"{short_hash(ids)}.{base64.urlsafe_b64encode(packed).decode()}"


def unpack_rows(text: str, jobs: Sequence[Job]) -> dict[int, RowState] | None:
    """Reverses `pack_rows`. Jobs that the run has gained since have higher ids, and are unread."""
    ids_hash, _, packed = text.partition(".")
    with contextlib.suppress(ValueError, zlib.error):
        states = zlib.decompressobj().decompress(base64.urlsafe_b64decode(packed), len(jobs) + 1)
        ids = sorted(job.id for job in jobs)[: len(states)]
        if short_hash(ids) == ids_hash:
            return {number: RowState(state) for number, state in zip(ids, states, strict=True) if state}
    return None


def _context_of(run: Run) -> str:
    return f"{CONTEXT} / run {run.id}"
