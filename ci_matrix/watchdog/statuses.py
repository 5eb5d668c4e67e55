"""Keeps the watchdog's commit statuses: a mark for each marked job, and a ledger of what sweeps have read.

A mark is stored in the tags before its description's colon, such as `hung, suspected, cancel requested`. Each write
follows a read, so a repeated sweep marks nothing twice.
"""

from __future__ import annotations

import base64
import contextlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED, JobResult
from ci_matrix.diagnosis.sampling import RowState
from ci_matrix.github import budget
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Job, Run, Status
from ci_matrix.watchdog.occurrences import Action, Occurrence, quoted
from ci_matrix.watchdog.recovery import refutes
from ci_matrix.watchdog.watchlist import Watched
from ci_matrix.watchdog.wording import plain, refutation
from ci_matrix.watchdog.writer import Writer

STATUSES_OF_A_RUN = 10  # each is a request; the issue lists all of a matrix's rows
LEDGER = "ci-matrix / watchdog"  # the context of its status

_SUSPECTED = "suspected"
_TESTS = "tests"  # a token's scope, where that is not whether it stands for earlier runs too
_WORTH_A_STATUS = 20  # requests that each later sweep is spared
_COMMITS_SEARCHED = 3
_TOKEN_LENGTH, _MOST_TOKENS = 6, 250


class Statuses:
    """The commit statuses on GitHub. Each commit's are read once."""

    def __init__(self, github: GitHub, writer: Writer) -> None:
        self._github, self._writer = github, writer
        self.of_commit = cache(self._read)

    def actions(self, result: JobResult) -> dict[Action, str]:
        """Returns what was done about a job, as its status remembers it where there is no issue."""
        status = self._own_mark(result)
        return {action: "" for action in Action if status and action.value in _tags(status)}

    def has_suspicion(self, run: Run) -> bool:
        """Says whether a job of the run is marked as suspected."""
        statuses = (self.of_commit(run.head_sha) or {}).values()
        return any(
            _suspected_verdict(each) and f"{each.target_url}/".startswith(f"{run.html_url}/") for each in statuses
        )

    def keep(
        self,
        every: Sequence[Watched],
        to_mark: Mapping[str, Occurrence],
        was_marked: Callable[[JobResult], bool],
        has_issues: bool,
        suspected: Collection[str] = (),
    ) -> None:
        """Marks the jobs in `to_mark`, and writes any other verdict only over a mark of ours.

        `suspected` are the addresses of the jobs that issues hold a suspicion of.
        """
        wanted: dict[tuple[str, str], tuple[int, Status]] = {}  # each with its turn; 0 is never left out

        def want(result: JobResult, status: Status, turn: int = 0) -> None:
            wanted[result.commit, status.context.lower()] = turn, status

        for watched in every:
            oldest_first = sorted(watched.results, key=lambda result: result.attempt_began)
            for result in oldest_first:
                if was_marked(result) and self._lifts_mark(result):
                    want(result, _status_of(result))
            for result in watched.results:
                if (was_marked(result) or result.url in suspected) and (refuted := self._refuted_suspicion(result)):
                    want(result, _withdrawal(result, refuted))
            for turn, result in _latest_in_turn(each for each in oldest_first if each.execution in to_mark):
                want(result, _status_of(result, to_mark[result.execution].actions), turn if has_issues else 0)
        marks = 0
        for (sha, context), (turn, status) in sorted(wanted.items(), key=lambda item: item[1][0]):
            marks += bool(turn)
            if marks > STATUSES_OF_A_RUN and self._github.budget.spent >= budget.STATUSES:
                break
            present = self.of_commit(sha)
            if present is not None and _is_news(status, present.get(context)):
                self.set(sha, status)

    def set(self, sha: str, status: Status) -> None:
        write = partial(self._github.set_status, sha, status)
        self._writer.write(f"set the status {status.context!r} to {status.state}", write)

    def _lifts_mark(self, result: JobResult) -> bool:
        """Says whether a result replaces a mark. A pass does any night's, since nights can share a commit."""
        if not result.is_complete or result.verdict in MARKED:
            return False
        return result.verdict is Verdict.PASSED or bool(self._own_mark(result))

    def _refuted_suspicion(self, result: JobResult) -> Verdict | None:
        """Returns the verdict that the job's own mark suspects, if the job has since shown that to be false."""
        mark = self._own_mark(result) if result.is_complete and result.has_left_queue else None
        suspected = _suspected_verdict(mark) if mark else None
        return suspected if suspected and refutes(result, suspected) else None

    def _own_mark(self, result: JobResult) -> Status | None:
        status = (self.of_commit(result.commit) or {}).get(_context(result).lower())
        return status if status and (status.state, status.target_url) == ("failure", result.url) else None

    def _read(self, sha: str) -> dict[str, Status] | None:
        with self._writer.attempt("read the commit statuses"):
            return self._github.statuses(sha)
        return None


def _latest_in_turn(oldest_first: Iterable[JobResult]) -> Iterator[tuple[int, JobResult]]:
    """Yields each job's latest result, numbered from 1 within its run, and only the first few of a run."""
    marked: Counter[int | None] = Counter()
    for result in {result.name: result for result in oldest_first}.values():
        marked[result.run_id] += 1
        if marked[result.run_id] <= STATUSES_OF_A_RUN:
            yield marked[result.run_id], result


def _context(result: JobResult) -> str:
    return plain(f"ci-matrix / {result.workflow[:80]} / {quoted(result.name)}")[:250]


def _status_of(result: JobResult, actions: Iterable[Action] = ()) -> Status:
    suspicion = [_SUSPECTED] if result.cause.suspected else []
    tags = ", ".join([result.verdict.value, *suspicion, *(action.value for action in actions)])
    return Status(
        context=_context(result),
        state="success" if result.verdict in (Verdict.PASSED, Verdict.RUNNING) else "failure",
        description=plain(f"{tags}: {quoted(result.cause.reason)}")[:140],
        target_url=result.url,
    )


def _withdrawal(result: JobResult, suspected: Verdict) -> Status:
    """Returns the status that takes the place of a suspicion which its job has refuted."""
    description = f"withdrawn: the suspicion was a false alarm, as {refutation(suspected)}"
    return Status(context=_context(result), state="success", description=description, target_url=result.url)


def _is_news(new: Status, old: Status | None) -> bool:
    """Says whether a status is worth a write. Its reason does not count, since a time in it grows with each sweep."""
    if new.state == "success":
        return old is not None and old.state != "success"
    if not old or (old.state, old.target_url) != (new.state, new.target_url):
        return True
    return not _tags(new) <= _tags(old) or _suspected_verdict(new) != _suspected_verdict(old)


def _suspected_verdict(status: Status) -> Verdict | None:
    tags = _tags(status)
    return next((verdict for verdict in MARKED if {verdict.value, _SUSPECTED} <= tags), None)


def _tags(status: Status) -> frozenset[str]:
    return frozenset(status.description.partition(":")[0].split(", "))


# The ledger


class Ledger:
    """What earlier sweeps have read, so that each goes on where the last one stopped.

    A marked job is remembered by its issue, but an ordinary failure has none. So where reading again would be costly:
    - one status has an address that ends in a short hash of each run that is settled;
    - a large run has a status whose address ends in what came of each of its jobs, in the order of their ids.
    """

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
        return self._holds(self._token(run, and_earlier))

    def settle(self, run: Run, requests: int, *, and_earlier: bool = False) -> None:
        self._settled.setdefault(self._token(run, and_earlier), requests)

    def has_read_tests(self, run: Run) -> bool:
        """Says whether an earlier sweep has found nothing to tell in a run's tests, and so left no issue to say so."""
        return self._holds(self._token(run, _TESTS))

    def note_tests_read(self, run: Run, requests: int) -> None:
        self._settled.setdefault(self._token(run, _TESTS), requests)

    def _holds(self, token: str) -> bool:
        if token in self._stored[1]:
            self._settled[token] = 0
        return token in self._settled

    def save_runs(self) -> None:
        """Writes what is settled. It must be the sweep's last write, since it says that all the others were made."""
        is_moving = 0 in self._settled.values() and self._stored[0] != self._commits[0]
        if sum(self._settled.values()) < _WORTH_A_STATUS and not is_moving:
            return
        _, stored = self._stored
        tokens = sorted(self._settled, key=lambda token: token not in stored)[:_MOST_TOKENS]
        if self._commits and (is_moving or not stored.issuperset(tokens)):
            address = f"{self._page}#{''.join(tokens)}"
            self._write(self._commits[0], LEDGER, "which runs the watchdog need not read again", address)

    @cached_property
    def _stored(self) -> tuple[str | None, frozenset[str]]:
        """Returns the commit that has the status, and the tokens in it."""
        for sha in self._commits:
            if (note := self._note(sha, LEDGER)) is not None:
                return sha, frozenset(re.findall("." * _TOKEN_LENGTH, note))
        return None, frozenset()

    def _token(self, run: Run, scope: bool | str) -> str:
        state = (run.id, run.run_attempt, run.status, run.conclusion, str(run.updated_at))
        return short_hash([self._settings, state, scope])[:_TOKEN_LENGTH]

    # The rows of a large run

    def has_begun(self, run: Run) -> bool:
        """Says whether an earlier sweep has read a part of the run."""
        return self._note(run.head_sha, _rows_context(run)) is not None

    def rows_read(self, run: Run, jobs: Sequence[Job]) -> dict[int, RowState] | None:
        """Returns what earlier sweeps made of the run's jobs, by id, or None if they left no note that fits."""
        return unpack_rows(self._note(run.head_sha, _rows_context(run)) or "", jobs)

    def note_rows(self, run: Run, jobs: Sequence[Job], states: Mapping[int, RowState]) -> None:
        self._rows.append((run, jobs, states))

    def save_rows(self, *, are_marks_made: bool) -> None:
        """Writes what has changed. A row with news stays unread unless the sweep's marks were made."""
        for run, jobs, states in self._rows:
            stored = self.rows_read(run, jobs)
            if not are_marks_made:
                states = {**(stored or {}), **{key: state for key, state in states.items() if state != RowState.NEWS}}
            if states != stored and self._statuses.of_commit(run.head_sha) is not None:
                address = f"{run.html_url}#{pack_rows(states, jobs)}"
                self._write(run.head_sha, _rows_context(run), "which jobs of this run the watchdog has read", address)

    def _write(self, sha: str, context: str, what: str, address: str) -> None:
        description = f"Not a test result: it notes {what}"
        self._statuses.set(sha, Status(context=context, state="success", description=description, target_url=address))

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


def _rows_context(run: Run) -> str:
    return f"{LEDGER} / run {run.id}"
