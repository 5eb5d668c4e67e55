"""Writes to GitHub what is not there yet. Each write follows a read, so a repeated sweep marks nothing twice."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from ci_matrix.agent.record import Record
from ci_matrix.core.findings import Verdict
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import Issue, Run, Status
from ci_matrix.watchdog import wording
from ci_matrix.watchdog.archive import Archive
from ci_matrix.watchdog.gaps import Gaps
from ci_matrix.watchdog.problems import Marker, Trouble, is_over, is_to_be_cancelled, troubles_of
from ci_matrix.watchdog.sweep import Watched

LABEL = "ci-matrix"

_WORKFLOW_BOT = "github-actions[bot]"
_NEW_ISSUES = 20  # in one sweep; when a whole lab is down, more would help nobody


class Marks:
    def __init__(self, archive: Archive, gaps: Gaps, dry_run: bool) -> None:
        self.done: list[str] = []
        self._archive, self._github, self._gaps, self._dry_run = archive, archive.github, gaps, dry_run
        self._issues: dict[str, tuple[Issue, Marker]] | None = None  # None where they cannot be read
        self._new_issues = 0
        self.statuses = cache(self._read_statuses)

    def load_issues(self) -> set[int]:
        """Gives the workflows that have an open one."""
        github = self._github
        if github.repository.has_issues:
            with self._gaps.attempt("read the issues", optional=True):
                me = github.login() or _WORKFLOW_BOT
                # By label for an app, whose name is not known here; by author where the label was removed.
                listed = [*github.issues(pages=10, labels=LABEL), *github.issues(pages=3, creator=me)]
                ours = (issue for issue in listed if _is_ours(issue, me))
                marked = (
                    (issue, Marker.of(issue.body))
                    for issue in sorted(ours, key=lambda i: (i.state == "open", i.number))
                )
                self._issues = {marker.key: (issue, marker) for issue, marker in marked if marker}
        return {marker.workflow for issue, marker in (self._issues or {}).values() if issue.state == "open"}

    def mark(self, every: Sequence[Watched], existing: Collection[int], cancel: bool) -> None:
        """`existing` are the ids of all the repository's workflows."""
        current: set[str] = set()
        for watched in every:
            troubles = list(troubles_of(watched))
            current.update(trouble.marker.key for trouble in troubles)
            runs = [run for run in watched.examined if cancel and is_to_be_cancelled(run, watched.cases)]
            cancelled = {run.id for run in runs if self._cancel(watched, run)}
            for trouble in troubles:
                self._keep_issue(trouble, cancelled)
            self._keep_statuses(watched, troubles, cancelled)
        by_id = {watched.workflow.id: watched for watched in every}
        for key, (issue, marker) in (self._issues or {}).items():
            known = by_id.get(marker.workflow)
            is_gone = marker.workflow not in existing
            if issue.state == "open" and key not in current and (is_gone or (known and is_over(marker, known))):
                body = wording.recovered_body(issue.body, known)
                self._write(
                    f"close issue {issue.number}",
                    partial(self._github.save_issue, issue.number, state="closed", body=body),
                )

    def _cancel(self, watched: Watched, run: Run) -> bool:
        urls = {case.url for case in watched.cases if case.run.id == run.id and not case.job.finished}
        statuses = (self.statuses(run.head_sha) or {}).values()
        was_asked = any(
            s.target_url in urls and wording.CANCEL_ASKED in s.description.partition(":")[0] for s in statuses
        )
        was_asked |= any(
            m.cancelled == run.id and m.at == int(run.began.timestamp()) for _, m in (self._issues or {}).values()
        )

        def cancel() -> None:
            try:
                self._github.cancel(run, force=was_asked)
            except RefusedError as error:
                if error.status != 409:  # it has just ended, or is of the kind that only force ends
                    raise

        return self._write(f"{'force-cancel' if was_asked else 'cancel'} run {run.id}", cancel) or was_asked

    def _keep_issue(self, trouble: Trouble, cancelled: Collection[int]) -> None:
        title, marker = wording.issue_title(trouble), trouble.marker
        if self._issues is None:
            if not self._github.repository.has_issues:
                self._gaps.add(
                    "issues-off",
                    f"open the issue {title!r}",
                    "issues are turned off",
                    "turn the repository's issues on",
                )
            return
        issue, old = self._issues.get(marker.key, (None, None))
        asked = [case.run.id for case in trouble.cases if case.run.id in cancelled]
        marker.cancelled = asked[0] if asked else old.cancelled if old and old.at == marker.at else 0
        if issue and old and (marker.at < old.at or marker == old or (issue.state != "open" and marker.at == old.at)):
            return
        self._new_issues += not issue
        if not issue and self._new_issues > _NEW_ISSUES:
            self._gaps.add(
                "too-many-issues",
                f"open the issue {title!r}",
                f"a sweep opens only {_NEW_ISSUES}",
                "the next sweep goes on",
            )
            return
        fields = {"title": title, "body": wording.issue_body(trouble, marker, self._comparison(trouble))}
        if issue:
            deed = f"{'update' if issue.state == 'open' else 'reopen'} issue {issue.number}"
            self._write(deed, partial(self._github.save_issue, issue.number, state="open", body=fields["body"]))
        else:
            self._write(f"open the issue {title!r}", partial(self._github.save_issue, None, labels=[LABEL], **fields))

    def _comparison(self, trouble: Trouble) -> tuple[Run, Record, Record] | None:
        case = next((case for case in trouble.cases if case.records), None)
        if case and self._github.transport.remaining > 100:
            with self._gaps.attempt(f"compare {case.job.name} with its last good run", optional=True):
                good = self._archive.last_good(case.run, case.records[0].name.cell)
                return good and (*good, self._archive.download(case.records[0]))
        return None

    def _keep_statuses(self, watched: Watched, troubles: Sequence[Trouble], cancelled: Collection[int]) -> None:
        """A pass is written only over a failure of ours: several nights can share a commit."""
        passes = sorted(
            (c for c in watched.cases if c.ruling.verdict is Verdict.PASSED and c.sure), key=lambda c: c.run.began
        )
        marked = sorted((case for trouble in troubles for case in trouble.cases), key=lambda c: c.run.began)
        wanted: dict[tuple[str, str], Status] = {}
        for case in (*passes, *marked):
            status = wording.status_of(watched, case, case.run.id in cancelled and case.ruling.stalled)
            wanted[case.run.head_sha, status.context.lower()] = status
        for (sha, context), status in wanted.items():
            present = self.statuses(sha)
            old = present.get(context) if present else None
            if present is not None and (old or status.state != "success") and not (old and _says_the_same(old, status)):
                self._write(
                    f"set the status {status.context!r} to {status.state}",
                    partial(self._github.set_status, sha, status),
                )

    def _read_statuses(self, sha: str) -> dict[str, Status] | None:
        with self._gaps.attempt("read the commit statuses", optional=True):
            return self._github.statuses(sha)
        return None

    def _write(self, deed: str, write: Callable[[], object]) -> bool:
        with self._gaps.attempt(deed, is_write=True):
            if not self._dry_run:
                write()
            self.done.append(f"{'would' if self._dry_run else 'did'} {deed}")
            return True
        return False


def _is_ours(issue: Issue, me: str) -> bool:
    """Anyone can paste a marker into an issue of their own."""
    is_an_apps = issue.author_type == "Bot" and any(label.name == LABEL for label in issue.labels)
    return (issue.author or "").lower() == me.lower() or is_an_apps


def _says_the_same(old: Status, new: Status) -> bool:
    """A reason can hold a time that changes from sweep to sweep, so only the words before it count."""
    if old.state == new.state == "success":
        return True
    leads = old.description.partition(":")[0], new.description.partition(":")[0]
    return (old.state, old.target_url) == (new.state, new.target_url) and leads[0].startswith(leads[1])
