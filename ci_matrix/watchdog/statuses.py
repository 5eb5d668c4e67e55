"""Keeps a commit status for each marked job. Each write follows a read, so a repeated sweep marks nothing twice.

A status stores its mark in the tags before its description's colon, such as `hung, suspected, cancel requested`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED, JobResult
from ci_matrix.github import budget
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Run, Status
from ci_matrix.watchdog.occurrences import Action, Occurrence, quoted
from ci_matrix.watchdog.recovery import refutes
from ci_matrix.watchdog.watchlist import Watched
from ci_matrix.watchdog.wording import plain, refutation
from ci_matrix.watchdog.writer import Writer

STATUSES_OF_A_RUN = 10  # each is a request; the issue lists all of a matrix's rows

_SUSPECTED = "suspected"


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
