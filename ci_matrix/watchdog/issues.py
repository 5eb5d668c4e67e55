"""Keeps one issue for each cause: reads the watchdog's issues, plans what to open, change and close, and does it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property, partial
from typing import Any

from ci_matrix.core.findings import rank
from ci_matrix.diagnosis.grouping import CauseGroup, group_by_cause
from ci_matrix.github.client import GitHub
from ci_matrix.github.model import Issue
from ci_matrix.watchdog import wording
from ci_matrix.watchdog.failing_tests.stored import WorkflowTests
from ci_matrix.watchdog.occurrences import MARKER, OVERFLOW, Marker, Occurrence, Outcome, read_marker
from ci_matrix.watchdog.older_releases import converted
from ci_matrix.watchdog.recovery import awaits_runner, is_over
from ci_matrix.watchdog.writer import Writer

LABEL = "ci-matrix"

NEW_ISSUES = 20  # in one sweep; when a whole lab is down, more would help nobody
_NIGHTS_KEPT, _OCCURRENCES_WITH_EVIDENCE = 60, 3
_WORKFLOW_BOT = "github-actions[bot]"
# The news that Slack has yet to be told. It counts only right behind the marker, where no job's text can stand.
_UNTOLD = re.compile(rf"(?P<marker>{MARKER.pattern})(?:<!-- ci-matrix untold (?P<news>[a-z0-9: ]*) -->)?")
_MOST_UNTOLD = 30  # more than a message lists, and few enough for the room that an issue's body leaves

_Groups = dict[str, list[Occurrence]]  # by their cause's key


@dataclass(frozen=True, eq=False)
class TrackedIssue:
    """An issue of the watchdog's own."""

    issue: Issue
    marker: Marker

    @property
    def is_open(self) -> bool:
        return self.issue.state == "open"

    def new_title(self, marker: Marker) -> str | None:
        """Returns the title that the issue should get with this marker. One that a person has changed stays."""
        is_ours = self.issue.title in wording.issue_titles(self.marker.title)
        title = wording.issue_title(marker)
        return title if is_ours and title != self.issue.title else None


@dataclass(frozen=True)
class IssueChange:
    """One write that the plan calls for."""

    tracked: TrackedIssue | None  # None opens an issue
    marker: Marker
    closes: bool
    is_retired: bool = False  # the issue is no cause's any more
    moved_to: tuple[str, ...] = ()  # the keys of the issues that now hold its occurrences


@dataclass(frozen=True)
class IssueEvent:
    """An issue that a sweep opened, reopened or closed."""

    action: str  # open, reopen or close
    issue: Issue
    marker: Marker

    @property
    def reason(self) -> str:
        return self.marker.occurrences[0].reason if self.marker.occurrences else ""

    @property
    def is_withdrawal(self) -> bool:
        return self.marker.is_withdrawn and self.action == "close"

    def to_json(self) -> dict[str, Any]:
        return {
            "action": self.action,
            "title": self.issue.title,
            "url": self.issue.html_url,
            "reason": self.reason,
            "suspected": self.marker.is_suspected,
            "withdrawn": self.is_withdrawal,
        }


class Issues:
    """The watchdog's issues on GitHub."""

    def __init__(self, github: GitHub, writer: Writer) -> None:
        self._github, self._writer = github, writer
        self.tracked: list[TrackedIssue] = []  # the oldest first
        self.own: list[Issue] = []  # every one that the watchdog opened, those of failing tests too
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
                ours = {issue.number: issue for issue in listed if _is_ours(issue, me)}
                self.own = [ours[number] for number in sorted(ours)]
                for number in (issue.number for issue in self.own if not WorkflowTests.read(issue.body)):
                    issue = converted(ours[number], partial(self._save_masked, number))
                    if marker := read_marker(issue.body):
                        self.tracked.append(TrackedIssue(issue, marker))
                        self._latest[number] = issue
                self.is_readable = True
        self.is_unanswered = not self.is_readable and self._writer.failures.unanswered > unanswered

    @cached_property
    def stored(self) -> dict[str, Occurrence]:
        """Returns what the loaded issues store, by execution. An open issue's word counts before a closed one's."""
        closed_first = sorted(self.tracked, key=lambda tracked: tracked.is_open)
        return {each.execution: each for tracked in closed_first for each in tracked.marker.occurrences}

    @property
    def still_open(self) -> list[Occurrence]:
        return [each for tracked in self.tracked if tracked.is_open for each in tracked.marker.occurrences]

    def apply(self, changes: Sequence[IssueChange], compare: Callable[[Occurrence], str], now: datetime) -> None:
        """Makes the planned changes. `compare` tells how an occurrence differs from its last good run."""
        retired = {change.tracked for change in changes if change.is_retired}
        numbers = {each.marker.key: each.issue.number for each in self.tracked if each.is_open and each not in retired}
        for change in changes:
            marker = change.marker
            if not self.is_readable:
                self._cannot_open(marker)
            elif change.tracked and change.is_retired:
                if all(key in numbers for key in change.moved_to):  # only once its occurrences have arrived
                    body = wording.retired_body(
                        change.tracked.issue.body, marker, [numbers[k] for k in change.moved_to]
                    )
                    self._write("close", change.tracked.issue, change.tracked.marker, state="closed", body=body)
            else:
                if not marker.comparison and not change.closes:
                    marker = marker.changed(comparison=compare(marker.occurrences[0]))
                if issue := self._save(change.tracked, marker, change.closes, now):
                    numbers[marker.key] = issue.number
                else:
                    numbers.pop(marker.key, None)

    def take_untold(self) -> list[IssueEvent]:
        """Returns the news that earlier sweeps could not send. Its note is removed first, so none is sent twice."""
        events = []
        for holder in (each.issue for each in self.tracked):
            news = _read_untold(holder.body)
            if news and self._set_untold(holder.number, (), f"take the unsent news out of issue {holder.number}"):
                for number, action in news:
                    issue = self._latest.get(number)
                    if issue and (marker := read_marker(issue.body)):
                        events.append(IssueEvent(action, issue, marker))
        return events

    def keep_untold(self, events: Sequence[IssueEvent]) -> None:
        """Notes news that could not be sent, in the issue that the last of it is about."""
        news = [(event.issue.number, event.action) for event in events]
        holder = news[-1][0]
        kept = _read_untold(self._latest[holder].body)  # which this sweep failed to take out
        self._set_untold(holder, [*kept, *news], f"keep the unsent news in issue {holder}")

    def _set_untold(self, number: int, news: Sequence[tuple[int, str]], what: str) -> bool:
        listed = " ".join(f"{about}:{action}" for about, action in news[:_MOST_UNTOLD])
        note = f"<!-- ci-matrix untold {listed} -->" if news else ""
        body = _UNTOLD.sub(lambda found: found["marker"] + note, self._latest[number].body, count=1)

        def save() -> None:
            self._latest[number] = self._github.save_issue(number, body=body)

        return body == self._latest[number].body or self._writer.write(what, save, reread_on_failure=False)

    def _save_masked(self, number: int, body: str) -> None:
        save = partial(self._github.save_issue, number, body=body)
        self._writer.write(f"remove a job's unmasked text from issue {number}", save)

    def _save(self, tracked: TrackedIssue | None, marker: Marker, closes: bool, now: datetime) -> Issue | None:
        if marker.key == OVERFLOW.key and not closes:
            cause, fix = f"a sweep opens only {NEW_ISSUES}", "the rest are listed together in one issue"
            self._writer.failures.add("too-many-issues", "give every cause an issue", cause, fix)
        fields = {"body": wording.issue_body(marker, now, self._github.name)}
        if not tracked:
            issue = self._write("open", None, marker, title=wording.issue_title(marker), labels=[LABEL], **fields)
            return self._write("close", issue, marker, state="closed") if issue and closes else issue
        if title := tracked.new_title(marker):
            fields["title"] = title
        if closes:
            return self._write(
                "close" if tracked.is_open else "update", tracked.issue, marker, state="closed", **fields
            )
        return self._write("update" if tracked.is_open else "reopen", tracked.issue, marker, state="open", **fields)

    def _write(self, verb: str, issue: Issue | None, marker: Marker, **fields: Any) -> Issue | None:
        saved = self.save(verb, issue, **fields)
        if saved and verb != "update":
            self.events.append(IssueEvent(verb, saved, marker))
        return saved

    def save(self, verb: str, issue: Issue | None, **fields: Any) -> Issue | None:
        """Returns the issue as it was saved, or None where that failed. In a dry run a new one has the number 0."""
        saved = issue or Issue(number=0, title=fields["title"])

        def save() -> None:
            nonlocal saved
            saved = self._github.save_issue(saved.number or None, **fields)

        what = f"{verb} issue {saved.number}" if saved.number else f"{verb} the issue {saved.title!r}"
        if not self._writer.write(what, save):
            return None
        self._latest[saved.number] = saved
        return saved

    def _cannot_open(self, marker: Marker) -> None:
        self._writer.has_failed = True
        if not self._github.repository.has_issues:
            what = f"open the issue {wording.issue_title(marker)!r}"
            self._writer.failures.add("issues-off", what, "issues are turned off", "turn the repository's issues on")


def _is_ours(issue: Issue, me: str) -> bool:
    """Says whether the watchdog opened an issue. Anyone can paste a marker into one of their own."""
    is_an_apps = issue.author_type == "Bot" and any(label.name == LABEL for label in issue.labels)
    return (issue.author or "").lower() == me.lower() or is_an_apps


def _read_untold(body: str) -> list[tuple[int, str]]:
    """Returns issues' numbers, each with `open`, `reopen` or `close`."""
    found = _UNTOLD.search(body)
    news = re.findall("([0-9]{1,9}):(open|reopen|close)", (found and found["news"]) or "")
    return [(int(number), action) for number, action in news]


# The plan, which is pure


def plan(
    tracked: Sequence[TrackedIssue],
    found: Sequence[Occurrence],
    update: Callable[[Occurrence], Occurrence],
    now: datetime,
) -> list[IssueChange]:
    """Returns the changes after which each cause has exactly one issue.

    `found` are this sweep's occurrences. `update` adds to a stored one what has become of it.
    """
    opened = [each for each in tracked if each.is_open]
    stored = [update(occurrence) for each in opened for occurrence in each.marker.occurrences]
    going_on, new = _joined(stored, found, now)
    occurrences = sorted([*going_on, *new], key=lambda each: (-rank(each.verdict), each.at, each.execution))
    groups: _Groups = defaultdict(list)
    titles = {OVERFLOW.key: OVERFLOW.title}
    causes = group_by_cause([each.result for each in occurrences], {each.marker.key for each in opened})
    for occurrence, cause in zip(occurrences, causes, strict=True):
        groups[cause.key].append(occurrence)
        titles.setdefault(cause.key, cause.title)
    # An issue that was closed stays closed until its cause strikes again.
    closed = [each.marker for each in tracked if not each.is_open]
    told = {each.execution for each in new if any(marker.holds(each) for marker in closed)}
    groups = {key: group for key, group in groups.items() if any(each.execution not in told for each in group)}
    homes = _homes(groups, tracked)
    _overflow(groups, homes, tracked)
    retired = [each for each in opened if each not in homes.values()]

    changes = []
    for key, group in groups.items():
        home = homes.get(key)
        absorbed = [each.marker for each in retired if _shares_any(each.marker, group)]
        marker = _marker(CauseGroup(key, titles[key]), group, home.marker if home else None, absorbed, now)
        closes = is_over(marker.occurrences, now)
        if not home or home.marker != marker or home.is_open == closes or home.new_title(marker):
            changes.append(IssueChange(home, marker, closes))
    for each in retired:
        moved_to = tuple(key for key, group in groups.items() if _shares_any(each.marker, group))
        changes.append(IssueChange(each, each.marker.changed(occurrences=()), True, is_retired=True, moved_to=moved_to))
    return changes


def _joined(
    stored: Sequence[Occurrence], found: Sequence[Occurrence], now: datetime
) -> tuple[list[Occurrence], list[Occurrence]]:
    """Returns the stored occurrences with this sweep's news of them, and the new ones that are worth an issue."""
    going_on = {each.execution: each for each in stored}
    new = []
    for each in found:
        if each.execution in going_on:
            going_on[each.execution] = _merged(going_on[each.execution], each)
        elif _is_worth_an_issue(each, now):
            old = next((old for old in stored if old.execution in going_on and old.is_same_as(each)), None)
            if old:
                del going_on[old.execution]
                going_on[each.execution] = each.changed(actions=old.actions | each.actions)
            else:
                new.append(each)
    return list(going_on.values()), new


def _is_worth_an_issue(found: Occurrence, now: datetime) -> bool:
    """Says whether to tell of an occurrence. One whose job has passed since is worth it in two cases.

    A re-run that passes hides the first attempt on GitHub, and a pass on another runner does not mend a faulty one.
    """
    return (not found.outcome or found.was_run_again or awaits_runner(found, now)) and not found.is_long_ago(now)


def _merged(old: Occurrence, new: Occurrence) -> Occurrence:
    """Keeps the old words unless there is news. A time in the reason that has only grown is not worth an edit."""
    if (old.cause.key, old.rule, old.fix, old.ended) != (new.cause.key, new.rule, new.fix, new.ended):
        kept = new
    elif old.is_inferred and not new.is_inferred:
        kept = old.changed(is_inferred=False, lines=())  # they only said that it was not read
    else:
        kept = old
    return kept.changed(actions=old.actions | new.actions, was_run_again=new.was_run_again, is_guarded=new.is_guarded)


def _homes(groups: _Groups, tracked: Sequence[TrackedIssue]) -> dict[str, TrackedIssue]:
    """Finds each cause's issue: its own, or else one that held some of it. An open one is preferred to a closed."""
    homes: dict[str, TrackedIssue] = {}

    def is_own(marker: Marker, key: str) -> bool:
        return marker.key == key

    def held_some(marker: Marker, key: str) -> bool:
        return marker.key != OVERFLOW.key and _shares_any(marker, groups[key])

    for is_open in (True, False):
        for fits in (is_own, held_some):
            for key in [key for key in groups if key not in homes]:
                free = (each for each in tracked if each.is_open == is_open and each not in homes.values())
                if home := next((each for each in free if fits(each.marker, key)), None):
                    homes[key] = home
    return homes


def _overflow(groups: _Groups, homes: dict[str, TrackedIssue], tracked: Sequence[TrackedIssue]) -> None:
    """Moves the causes for which there is no room into one issue, where they stay until they strike again."""
    open_first = sorted(tracked, key=lambda each: not each.is_open)
    issue = next((each for each in open_first if each.marker.key == OVERFLOW.key), None)
    held = issue.marker if issue and issue.is_open else Marker(key=OVERFLOW.key)
    homeless = sorted((key for key in groups if key not in homes), key=lambda key: -len(groups[key]))
    new = [key for key in homeless if not all(map(held.holds, groups[key]))]
    own = new if len(new) <= NEW_ISSUES else new[: NEW_ISSUES - 1]
    rest = [occurrence for key in homeless if key not in own for occurrence in groups.pop(key)]
    if rest:
        groups[OVERFLOW.key] = rest
        if issue:
            homes[OVERFLOW.key] = issue


def _shares_any(marker: Marker, group: Sequence[Occurrence]) -> bool:
    jobs = {(each.workflow, each.job_key) for each in group}
    candidates = (own for own in marker.occurrences if (own.workflow, own.job_key) in jobs)
    return any(own.is_same_as(each) for own in candidates for each in group)


def _marker(
    cause: CauseGroup, group: Sequence[Occurrence], old: Marker | None, absorbed: Sequence[Marker], now: datetime
) -> Marker:
    """Returns a cause's marker. `old` is that of its issue, and `absorbed` are those of the issues that join it."""
    kept = sorted(_worth_keeping(group, now), key=_place_in_issue)
    kept[_OCCURRENCES_WITH_EVIDENCE:] = [each.changed(lines=()) for each in kept[_OCCURRENCES_WITH_EVIDENCE:]]
    earlier = [marker for marker in absorbed if marker.key != OVERFLOW.key]
    title, comparison = cause.title, ""
    if old:
        earlier.append(old)
        if old.key == cause.key:
            title = old.title or title
        if old.occurrences and old.occurrences[0].execution == kept[0].execution:
            comparison = old.comparison
    nights = _nights(group, earlier)
    return Marker(key=cause.key, occurrences=tuple(kept), nights=nights, comparison=comparison, title=title).shortened()


def _worth_keeping(group: Sequence[Occurrence], now: datetime) -> list[Occurrence]:
    """Returns the latest occurrence of each job, the first of all, and those that something was done about."""
    group = sorted(group, key=lambda each: (each.at, each.job, each.execution))
    # A suspicion takes the place of nothing that is proven, and of nothing at all while it may yet be withdrawn.
    latest = {each.slot: each.at for each in group if not each.may_be_withdrawn and not each.is_withdrawn}
    latest_proven = {each.slot: each.at for each in group if not each.suspected}
    nights_in_doubt = {each.night for each in group if each.may_be_withdrawn}
    kept = []
    for each in group:
        last = (latest if each.suspected else latest_proven).get(each.slot, each.at)
        is_repeated = each.at < last and each.ended is not None
        is_stale = is_repeated or (each.outcome and each.is_long_ago(now))
        if not is_stale or each is group[0] or each.actions or each.night in nights_in_doubt:
            kept.append(each.changed(outcome=each.outcome or Outcome.AGAIN) if is_repeated else each)
    return kept


def _place_in_issue(each: Occurrence) -> tuple[float, ...]:
    """Puts first what is not over, then what is proven, then the newest."""
    standing = each.is_withdrawn, bool(each.outcome), each.suspected
    return *standing, -each.night.toordinal(), not each.sure, -each.at.timestamp()


def _nights(group: Sequence[Occurrence], earlier: Iterable[Marker]) -> tuple[date, ...]:
    """Returns the nights of a group and of earlier markers. A suspicion's night stays only if the suspicion does."""
    nights = {each.night for each in group if not each.is_withdrawn}
    for marker in earlier:
        nights |= set(marker.nights) - {each.night for each in marker.occurrences if each.may_be_withdrawn}
    return tuple(sorted(nights)[-_NIGHTS_KEPT:])
