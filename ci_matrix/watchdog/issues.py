"""Reads the watchdog's issues, and makes the changes that were planned for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Issue
from ci_matrix.watchdog import wording
from ci_matrix.watchdog.hits import Hit
from ci_matrix.watchdog.issue_plan import NEW_ISSUES, OVERFLOW, IssueChange, TrackedIssue
from ci_matrix.watchdog.markers import Marker, read_marker, without_unmasked_text
from ci_matrix.watchdog.writer import Writer

LABEL = "ci-matrix"

_WORKFLOW_BOT = "github-actions[bot]"


@dataclass(frozen=True)
class IssueEvent:
    """An issue that this sweep opened, reopened or closed."""

    action: str  # open, reopen or close
    title: str
    url: str
    reason: str = ""  # of its first hit
    suspected: bool = False
    withdrawn: bool = False


class Issues:
    def __init__(self, github: GitHub, writer: Writer) -> None:
        self._github, self._writer = github, writer
        self.tracked: list[TrackedIssue] = []  # the oldest first
        self.is_readable = False
        self.events: list[IssueEvent] = []

    def load(self) -> None:
        github = self._github
        if github.repository.has_issues:
            with self._writer.attempt("read the issues"):
                me = github.login() or _WORKFLOW_BOT
                # By label for an app, whose name is not known here; by author where the label was removed.
                listed = [*github.issues(pages=10, labels=LABEL), *github.issues(pages=3, creator=me)]
                ours = sorted({issue.number: issue for issue in listed if _is_ours(issue, me)}.items())
                issues = (self._cleaned(issue) for _, issue in ours)
                self.tracked = [TrackedIssue(issue, marker) for issue in issues if (marker := read_marker(issue.body))]
                self.is_readable = True

    def _cleaned(self, issue: Issue) -> Issue:
        """Takes a job's unmasked words out of an open issue. A closed one loses them if it is ever written again."""
        body = without_unmasked_text(issue.body)
        if body != issue.body and issue.state == "open":
            save = partial(self._github.save_issue, issue.number, body=body)
            self._writer.write(f"remove a job's unmasked text from issue {issue.number}", save)
        return issue.model_copy(update={"body": body})

    def hits(self, *, only_open: bool) -> list[Hit]:
        """Gives the stored hits. Where an open issue and a closed one both hold a job, the open one's comes last."""
        tracked = sorted(self.tracked, key=lambda each: each.is_open)
        return [hit for each in tracked if each.is_open or not only_open for hit in each.marker.hits]

    def apply(self, changes: Sequence[IssueChange], compare: Callable[[Hit], str], now: datetime) -> None:
        """`compare` tells how a hit differs from its last good run."""
        numbers = {each.marker.key: each.issue.number for each in self.tracked if each.is_open}
        for change in changes:
            if not self.is_readable:
                self._cannot_open(change)
            elif change.tracked and change.is_retired:
                self._retire(change.tracked, change, [numbers[key] for key in change.moved_to if key in numbers])
            else:
                marker = change.marker
                comparison = marker.comparison or ("" if change.closes else compare(marker.hits[0]))
                marker = marker.model_copy(update={"comparison": comparison})
                if issue := self._save(replace(change, marker=marker), now):
                    numbers[marker.key] = issue.number
                else:
                    numbers.pop(marker.key, None)

    def _save(self, change: IssueChange, now: datetime) -> Issue | None:
        tracked, marker = change.tracked, change.marker
        if marker.key == OVERFLOW.key and not change.closes:
            cause, fix = f"a sweep opens only {NEW_ISSUES}", "the rest are listed together in one issue"
            self._writer.failures.add("too-many-issues", "give every cause an issue", cause, fix)
        fields = {"body": wording.issue_body(marker, now, self._github.name)}
        if not tracked:
            title = wording.issue_title(marker)
            issue = self._write("open", Issue(number=0, title=title), marker, title=title, labels=[LABEL], **fields)
            return self._write("close", issue, marker, state="closed") if issue and change.closes else issue
        if new_title := tracked.new_title(marker):
            fields["title"] = new_title
        verb = "update" if tracked.is_open != change.closes else "close" if change.closes else "reopen"
        return self._write(verb, tracked.issue, marker, state="closed" if change.closes else "open", **fields)

    def _retire(self, tracked: TrackedIssue, change: IssueChange, numbers: Sequence[int]) -> None:
        """Closes an issue whose hits have moved, once they have arrived, or one of the first release that is over."""
        if len(numbers) == len(change.moved_to):
            body = wording.retired_body(tracked.issue.body, change.marker, numbers)
            self._write("close", tracked.issue, tracked.marker, state="closed", body=body)

    def _write(self, verb: str, issue: Issue, marker: Marker, **fields: Any) -> Issue | None:
        saved = [issue]
        what = f"{verb} issue {issue.number}" if issue.number else f"{verb} the issue {issue.title!r}"
        save = partial(self._github.save_issue, issue.number or None, **fields)
        if not self._writer.write(what, lambda: saved.append(save())):
            return None
        if verb != "update":
            title, url, reason = saved[-1].title, saved[-1].html_url, marker.hits[0].reason if marker.hits else ""
            self.events.append(IssueEvent(verb, title, url, reason, marker.is_suspected, marker.is_withdrawn))
        return saved[-1]

    def _cannot_open(self, change: IssueChange) -> None:
        self._writer.has_failed = True
        if not self._github.repository.has_issues:
            what = f"open the issue {wording.issue_title(change.marker)!r}"
            self._writer.failures.add("issues-off", what, "issues are turned off", "turn the repository's issues on")


def _is_ours(issue: Issue, me: str) -> bool:
    """Anyone can paste a marker into an issue of their own."""
    is_an_apps = issue.author_type == "Bot" and any(label.name == LABEL for label in issue.labels)
    return (issue.author or "").lower() == me.lower() or is_an_apps
