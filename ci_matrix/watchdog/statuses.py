"""Keeps a commit status for each marked job. Each write follows a read, so a repeated sweep marks nothing twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial

from ci_matrix.collect.examine import Case
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Run, Status
from ci_matrix.watchdog import wording
from ci_matrix.watchdog.hits import Deed, Hit
from ci_matrix.watchdog.recovery import refutes
from ci_matrix.watchdog.watched import Watched, attempt_began
from ci_matrix.watchdog.writer import Writer

STATUSES_OF_A_RUN = 10  # each is a request; the issue lists all of a matrix's rows
_COSTLY_SWEEP = 290  # requests, after which a job that an issue lists may go without its status


class Statuses:
    def __init__(self, github: GitHub, writer: Writer) -> None:
        self._github, self._writer = github, writer
        self.of_commit = cache(self._read)

    def deeds(self, watched: Watched, case: Case) -> dict[Deed, str]:
        """Reads what was done about a job from its status, which remembers it where there is no issue."""
        status = self._own_mark(watched, case)
        return {deed: "" for deed in Deed if status and deed.value in _lead(status)}

    def has_suspicion(self, run: Run) -> bool:
        """Whether a job of the run is marked as suspected."""
        statuses = (self.of_commit(run.head_sha) or {}).values()
        return any(_suspected_verdict(s) and f"{s.target_url}/".startswith(f"{run.html_url}/") for s in statuses)

    def keep(
        self,
        every: Sequence[Watched],
        hits: Mapping[str, Hit],
        was_marked: Callable[[Case], bool],
        has_issues: bool,
        suspected: Collection[str] = (),
    ) -> None:
        """Marks the `hits`, and writes any other verdict only over a mark of ours.

        `suspected` are the addresses of the jobs that issues hold a suspicion of.
        """
        wanted: dict[tuple[str, str], tuple[int, Status]] = {}  # each with its turn; 0 is never left out
        for watched in every:
            for case in sorted(filter(was_marked, watched.cases), key=attempt_began):
                if self._lifts_mark(watched, case):
                    status = wording.status_of(watched, case, ())
                    wanted[case.run.head_sha, status.context.lower()] = 0, status
            for case in (case for case in watched.cases if was_marked(case) or case.url in suspected):
                if refuted := self._refuted_suspicion(watched, case):
                    status = wording.withdrawal(watched, case, refuted)
                    wanted[case.run.head_sha, status.context.lower()] = 0, status
            for turn, case in _to_mark(watched, hits):
                status = wording.status_of(watched, case, hits[case.job.execution].deeds)
                wanted[case.run.head_sha, status.context.lower()] = turn if has_issues else 0, status
        marks = 0
        for (sha, context), (turn, status) in sorted(wanted.items(), key=lambda item: item[1][0]):
            marks += bool(turn)
            if marks > STATUSES_OF_A_RUN and self._github.transport.requests >= _COSTLY_SWEEP:
                break
            present = self.of_commit(sha)
            if present is not None and _is_news(status, present.get(context)):
                self.set(sha, status)

    def set(self, sha: str, status: Status) -> None:
        write = partial(self._github.set_status, sha, status)
        self._writer.write(f"set the status {status.context!r} to {status.state}", write)

    def _lifts_mark(self, watched: Watched, case: Case) -> bool:
        """A pass lifts any night's mark, since nights can share a commit. Other news lifts only the job's own."""
        verdict = case.diagnosis.verdict
        return (
            case.complete
            and verdict not in MARKED
            and (verdict is Verdict.PASSED or bool(self._own_mark(watched, case)))
        )

    def _refuted_suspicion(self, watched: Watched, case: Case) -> Verdict | None:
        """Gives the verdict that the job's own mark suspects, if the job has since shown that to be false."""
        mark = self._own_mark(watched, case) if case.complete and case.job.began else None
        suspected = _suspected_verdict(mark) if mark else None
        return suspected if suspected and refutes(case, suspected) else None

    def _own_mark(self, watched: Watched, case: Case) -> Status | None:
        status = (self.of_commit(case.run.head_sha) or {}).get(wording.status_context(watched, case).lower())
        return status if status and (status.state, status.target_url) == ("failure", case.url) else None

    def _read(self, sha: str) -> dict[str, Status] | None:
        with self._writer.attempt("read the commit statuses"):
            return self._github.statuses(sha)
        return None


def _to_mark(watched: Watched, hits: Mapping[str, Hit]) -> Iterator[tuple[int, Case]]:
    """Gives each marked job's latest night, numbered from 1 within its run."""
    latest = {case.job.name: case for case in sorted(watched.cases, key=attempt_began) if case.job.execution in hits}
    marked: Counter[int] = Counter()
    for case in latest.values():
        marked[case.run.id] += 1
        if marked[case.run.id] <= STATUSES_OF_A_RUN:
            yield marked[case.run.id], case


def _is_news(new: Status, old: Status | None) -> bool:
    if new.state == "success":
        return old is not None and old.state != "success"
    if not old or (old.state, old.target_url) != (new.state, new.target_url):
        return True
    return not _lead(new) <= _lead(old) or _suspected_verdict(new) != _suspected_verdict(old)


def _suspected_verdict(status: Status) -> Verdict | None:
    lead = _lead(status)
    return next((verdict for verdict in MARKED if {verdict.value, wording.SUSPECTED} <= lead), None)


def _lead(status: Status) -> frozenset[str]:
    """A reason can hold a time that changes from sweep to sweep, so only the words before it count."""
    return frozenset(status.description.partition(":")[0].split(", "))
