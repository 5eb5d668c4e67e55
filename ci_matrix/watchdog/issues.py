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
from ci_matrix.watchdog.markers import Marker, read_marker, read_untold, with_untold, without_unmasked_text
from ci_matrix.watchdog.writer import Writer

LABEL = "ci-matrix"

_WORKFLOW_BOT = "github-actions[bot]"


@dataclass(frozen=True)
class IssueEvent:
    """An issue that a sweep opened, reopened or closed."""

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
        self.is_unanswered = False  # they are there, and a later sweep may read them
        self.events: list[IssueEvent] = []
        self._latest: dict[int, Issue] = {}  # by number: each as this sweep last read or wrote it

    def load(self) -> None:
        github, unanswered = self._github, self._writer.failures.unanswered
        if github.repository.has_issues:
            with self._writer.attempt("read the issues"):
                me = github.login() or _WORKFLOW_BOT
                # By label for an app, whose name is not known here; by author where the label was removed.
                listed = [*github.issues(pages=10, labels=LABEL), *github.issues(pages=3, creator=me)]
                ours = sorted({issue.number: issue for issue in listed if _is_ours(issue, me)}.items())
                issues = (self._cleaned(issue) for _, issue in ours)
                self.tracked = [TrackedIssue(issue, marker) for issue in issues if (marker := read_marker(issue.body))]
                self._latest = {each.issue.number: each.issue for each in self.tracked}
                self.is_readable = True
        self.is_unanswered = not self.is_readable and self._writer.failures.unanswered > unanswered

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

    def take_untold(self) -> list[IssueEvent]:
        """Returns the news that earlier sweeps could not send. Its note is removed first, so none is sent twice."""
        events = []
        for holder in (each.issue for each in self.tracked):
            news = read_untold(holder.body)
            if news and self._set_untold(holder.number, (), f"take the unsent news out of issue {holder.number}"):
                issues = ((self._latest.get(number), action) for number, action in news)
                events += [_event(action, issue, read_marker(issue.body)) for issue, action in issues if issue]
        return events

    def keep_untold(self, events: Sequence[IssueEvent]) -> None:
        """Notes news that could not be sent, in the issue that the last of it is about."""
        numbers = {issue.html_url: number for number, issue in self._latest.items()}
        news = [(numbers[event.url], event.action) for event in events]
        holder = news[-1][0]
        kept = read_untold(self._latest[holder].body)  # which this sweep failed to take out
        self._set_untold(holder, [*kept, *news], f"keep the unsent news in issue {holder}")

    def _set_untold(self, number: int, news: Sequence[tuple[int, str]], what: str) -> bool:
        body = with_untold(self._latest[number].body, news)

        def save() -> None:
            self._latest[number] = self._github.save_issue(number, body=body)

        return body == self._latest[number].body or self._writer.write(what, save, is_mark=False)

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
        self._latest[saved[-1].number] = saved[-1]
        if verb != "update":
            self.events.append(_event(verb, saved[-1], marker))
        return saved[-1]

    def _cannot_open(self, change: IssueChange) -> None:
        self._writer.has_failed = True
        if not self._github.repository.has_issues:
            what = f"open the issue {wording.issue_title(change.marker)!r}"
            self._writer.failures.add("issues-off", what, "issues are turned off", "turn the repository's issues on")


def _event(action: str, issue: Issue, marker: Marker | None) -> IssueEvent:
    if not marker:
        return IssueEvent(action, issue.title, issue.html_url)
    reason = marker.hits[0].reason if marker.hits else ""
    is_withdrawn = marker.is_withdrawn and action == "close"
    return IssueEvent(action, issue.title, issue.html_url, reason, marker.is_suspected, is_withdrawn)


def _is_ours(issue: Issue, me: str) -> bool:
    """Anyone can paste a marker into an issue of their own."""
    is_an_apps = issue.author_type == "Bot" and any(label.name == LABEL for label in issue.labels)
    return (issue.author or "").lower() == me.lower() or is_an_apps
