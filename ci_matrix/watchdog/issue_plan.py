"""Decides which issues to open, change and close, so that each cause has exactly one. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from ci_matrix.core.findings import rank
from ci_matrix.github.model import Issue
from ci_matrix.watchdog import wording
from ci_matrix.watchdog.causes import IssueKey, causes_of, first_release_key
from ci_matrix.watchdog.hits import Hit, Outcome
from ci_matrix.watchdog.markers import Marker, fitting
from ci_matrix.watchdog.recovery import awaits_runner, is_over

NEW_ISSUES = 20  # in one sweep; when a whole lab is down, more would help nobody
OVERFLOW = IssueKey("overflow", "more went wrong than can have an issue each")

_NIGHTS_KEPT, _HITS_WITH_EVIDENCE = 60, 3


@dataclass(frozen=True, eq=False)
class TrackedIssue:
    """An issue of the watchdog's own."""

    issue: Issue
    marker: Marker

    @property
    def is_open(self) -> bool:
        return self.issue.state == "open"

    def new_title(self, marker: Marker) -> str | None:
        """Gives the title that the issue should get with this marker. One that a person has changed stays."""
        old = self.marker
        if not old.title and old.key != marker.key:  # an earlier release named it, after a cause that it did not keep
            is_ours = self.issue.title.startswith(wording.TITLE_START)
        else:
            is_ours = self.issue.title in wording.issue_titles(old.title or marker.title)
        title = wording.issue_title(marker)
        return title if is_ours and title != self.issue.title else None


@dataclass(frozen=True)
class IssueChange:
    tracked: TrackedIssue | None  # None opens an issue
    marker: Marker
    closes: bool
    is_retired: bool = False  # the issue is no cause's any more
    moved_to: tuple[str, ...] = ()  # the keys of the issues that now hold its hits


def plan(
    tracked: Sequence[TrackedIssue], found: Sequence[Hit], update: Callable[[Hit], Hit], now: datetime
) -> list[IssueChange]:
    """`found` are this sweep's hits. `update` adds to a stored hit what has become of it."""
    opened = [each for each in tracked if each.is_open]
    stored = {hit.execution: update(hit) for t in opened if not t.marker.is_first_release for hit in t.marker.hits}
    news = {hit.execution: hit for hit in found if hit.execution in stored or is_news(hit, now)}
    hits = [_merged(stored.get(execution), news.get(execution)) for execution in stored | news]
    groups: dict[str, list[Hit]] = defaultdict(list)
    titles = {OVERFLOW.key: OVERFLOW.title}
    hits.sort(key=lambda hit: (-rank(hit.verdict), hit.at, hit.execution))
    for hit, cause in zip(hits, causes_of(hits, {each.marker.key for each in opened}), strict=True):
        groups[cause.key].append(hit)
        titles.setdefault(cause.key, cause.title)
    closed = [each.marker for each in tracked if not each.is_open]
    for key, group in list(groups.items()):
        # An issue that was closed stays closed until its cause strikes again.
        if all(hit.execution not in stored and any(marker.holds(hit) for marker in closed) for hit in group):
            del groups[key]
    homes = _homes(groups, tracked)
    _overflow(groups, homes, tracked)

    changes = []
    for key, group in groups.items():
        home = homes.get(key)
        absorbed = [t.marker for t in opened if t not in homes.values() and _shares_hits(t.marker, group)]
        marker = _marker(key, group, home.marker if home else None, absorbed, now)
        closes = is_over(marker.hits, now)
        titled = marker.model_copy(update={"title": marker.title or titles[key]})
        if not home or home.marker != marker or home.is_open == closes or home.new_title(titled):
            changes.append(IssueChange(home, titled, closes))
    for each in (each for each in opened if each not in homes.values()):
        moved_to = tuple(key for key, group in groups.items() if _shares_hits(each.marker, group))
        left = tuple(map(update, each.marker.hits)) if each.marker.is_first_release else ()
        if moved_to or is_over(left, now):
            marker = each.marker.model_copy(update={"hits": left})
            changes.append(IssueChange(each, marker, closes=True, is_retired=True, moved_to=moved_to))
    return changes


def is_news(hit: Hit, now: datetime) -> bool:
    """Whether a hit is worth an issue. One whose job has passed since is, in two cases.

    A re-run that passes hides the first attempt on GitHub, and a pass on another runner does not mend a faulty one.
    """
    return (not hit.outcome or hit.was_run_again or awaits_runner(hit, now)) and not hit.is_long_ago(now)


def _merged(old: Hit | None, new: Hit | None) -> Hit:
    """A reason can hold a time that grows from sweep to sweep, which is not worth an edit."""
    if old and new:
        is_same = (old.cause, old.rule, old.fix, old.ended) == (new.cause, new.rule, new.fix, new.ended)
        has_been_read = old.is_inferred and not new.is_inferred
        kept = old if is_same else new
        if is_same and has_been_read:
            kept = old.changed(is_inferred=False, lines=())  # they only said that it was not read
        return kept.changed(deeds=old.deeds | new.deeds, was_run_again=new.was_run_again, is_guarded=new.is_guarded)
    return next(filter(None, (old, new)))


def _homes(groups: dict[str, list[Hit]], tracked: Sequence[TrackedIssue]) -> dict[str, TrackedIssue]:
    """Finds each cause's issue: its own, or else one that its hits were in. An open one is preferred to a closed."""
    homes: dict[str, TrackedIssue] = {}

    def is_own(marker: Marker, key: str) -> bool:
        return marker.key == key

    def held_its_hits(marker: Marker, key: str) -> bool:
        return marker.key != OVERFLOW.key and _shares_hits(marker, groups[key])

    for is_open in (True, False):
        for fits in (is_own, held_its_hits):
            for key in [key for key in groups if key not in homes]:
                free = (each for each in tracked if each.is_open == is_open and each not in homes.values())
                if home := next((each for each in free if fits(each.marker, key)), None):
                    homes[key] = home
    return homes


def _overflow(groups: dict[str, list[Hit]], homes: dict[str, TrackedIssue], tracked: Sequence[TrackedIssue]) -> None:
    """Moves the causes for which there is no room into one issue, where they stay until they strike again."""
    issue = next((t for t in sorted(tracked, key=lambda t: not t.is_open) if t.marker.key == OVERFLOW.key), None)
    held = issue.marker if issue and issue.is_open else Marker(key=OVERFLOW.key)
    homeless = sorted((key for key in groups if key not in homes), key=lambda key: -len(groups[key]))
    new = [key for key in homeless if not all(map(held.holds, groups[key]))]
    own = new if len(new) <= NEW_ISSUES else new[: NEW_ISSUES - 1]
    rest = [hit for key in homeless if key not in own for hit in groups.pop(key)]
    if rest:
        groups[OVERFLOW.key] = rest
        homes.update({OVERFLOW.key: issue} if issue else {})


def _shares_hits(marker: Marker, hits: Iterable[Hit]) -> bool:
    if marker.is_first_release:
        return any(first_release_key(hit) == marker.key for hit in hits)
    own = {hit.execution: hit for hit in marker.hits}
    return any(hit.execution in own and own[hit.execution].is_same_as(hit) for hit in hits)


def _marker(key: str, hits: Sequence[Hit], old: Marker | None, absorbed: Sequence[Marker], now: datetime) -> Marker:
    """Keeps the latest hit of each job, the first of all, and those that something was done about."""
    hits = sorted(hits, key=lambda hit: (hit.at, hit.job, hit.execution))
    # A suspicion takes the place of no proven hit, and of none at all while it may yet be withdrawn.
    latest = {hit.slot: hit.at for hit in hits if not hit.may_be_withdrawn and not hit.is_withdrawn}
    latest_proven = {hit.slot: hit.at for hit in hits if not hit.suspected}
    nights_in_doubt = {hit.night for hit in hits if hit.may_be_withdrawn}
    kept = []
    for hit in hits:
        last = (latest if hit.suspected else latest_proven).get(hit.slot, hit.at)
        is_repeated = hit.at < last and hit.ended is not None
        is_stale = is_repeated or (hit.outcome and hit.is_long_ago(now))
        if not is_stale or hit is hits[0] or hit.deeds or hit.night in nights_in_doubt:
            kept.append(hit.changed(outcome=hit.outcome or Outcome.AGAIN) if is_repeated else hit)
    kept.sort(key=_place_in_issue)
    kept[_HITS_WITH_EVIDENCE:] = [hit.changed(lines=()) for hit in kept[_HITS_WITH_EVIDENCE:]]
    earlier = filter(None, (old, *(marker for marker in absorbed if marker.key != OVERFLOW.key)))
    comparison = old.comparison if old and old.hits and old.hits[0].execution == kept[0].execution else ""
    title = old.title if old and old.key == key else ""
    return fitting(Marker(key=key, hits=tuple(kept), nights=_nights(hits, earlier), comparison=comparison, title=title))


def _place_in_issue(hit: Hit) -> tuple[float, ...]:
    """Puts first what is not over, then what is proven, then the newest."""
    return hit.is_withdrawn, bool(hit.outcome), hit.suspected, -hit.night.toordinal(), not hit.sure, -hit.at.timestamp()


def _nights(hits: Sequence[Hit], earlier: Iterable[Marker]) -> tuple[date, ...]:
    """Gives the nights of these hits and of earlier markers. A suspicion's night stays only if the suspicion does."""
    nights = {hit.night for hit in hits if not hit.is_withdrawn}
    for marker in earlier:
        nights |= set(marker.nights) - {hit.night for hit in marker.hits if hit.may_be_withdrawn}
    return tuple(sorted(nights)[-_NIGHTS_KEPT:])
