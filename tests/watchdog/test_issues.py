"""Which issues are the watchdog's, and how a plan is carried out."""

from types import SimpleNamespace

import pytest

from ci_matrix.github.errors import PartialFailures, RefusedError
from ci_matrix.github.model import Issue, RepositorySettings
from ci_matrix.watchdog.issues import OVERFLOW, IssueChange, Issues
from ci_matrix.watchdog.occurrences import Marker, Outcome
from ci_matrix.watchdog.writer import Writer
from tests.watchdog.plain_data import NOW, occurrence

BOT = {"author": "github-actions[bot]", "author_type": "Bot"}
LABELLED = {"labels": ["ci-matrix"]}


def marker(key="abc", **facts):
    return Marker(key=key, occurrences=(occurrence(name=key),), title=key, **facts)


def issue(number=1, key="abc", **facts):
    return Issue(number=number, body=f"{marker(key)}\ntext", **BOT | {"title": f"ci-matrix: {key}"} | facts)


def loaded(*present, login=None, has_issues=True, refuses=()):
    """What it writes is in `saved`, by number. `refuses` has such numbers, None for a new one, or "list"."""

    def listed(pages, **filters):
        if "list" in refuses:
            raise RefusedError("no", "ask", 403)
        return list(present)

    def save_issue(number, **fields):
        if number in refuses:
            raise RefusedError("no", "ask", 403)
        issues.saved[number] = fields
        return Issue(number=number or 9, html_url=f"url-{number or 9}")

    settings = RepositorySettings(has_issues=has_issues)
    github = SimpleNamespace(name="a/b", repository=settings, login=lambda: login, issues=listed, save_issue=save_issue)
    writer = Writer(PartialFailures(), dry_run=False)
    issues = Issues(github, writer)
    issues.saved, issues.writer = {}, writer
    issues.load()
    return issues


def apply(issues, *changes):
    """Gives the events, and the rules of what could not be done."""
    issues.apply(changes, lambda each: "compared anew", NOW)
    return [event.action for event in issues.events], [each.rule for each in issues.writer.failures.findings()]


@pytest.mark.parametrize(
    ("facts", "login", "is_ours"),
    [
        ({}, None, True),
        ({"author": "Ada", "author_type": "User"}, "ada", True),
        ({"author": "eve", "author_type": "User"} | LABELLED, None, False),
        ({"author": None, "author_type": None}, None, False),
        ({"author": "app[bot]", "labels": ["bug", "ci-matrix"]}, None, True),
        ({"author": "app[bot]", "labels": ["bug"]}, None, False),
    ],
)
def test_whose_issue_it_is(facts, login, is_ours):
    assert bool(loaded(issue(**facts), Issue(number=2, **BOT), login=login).tracked) is is_ours


def test_an_open_issues_occurrences_come_last():
    issues = loaded(issue(1, "aaa"), issue(2, "bbb", state="closed"))
    assert [each.job for each in issues.still_open] == ["aaa"]
    assert [each.job for each in issues.stored.values()] == ["bbb", "aaa"]


@pytest.mark.parametrize(
    ("state", "closes", "events"),
    [
        (None, False, ["open"]),
        (None, True, ["open", "close"]),
        ("open", False, []),
        ("open", True, ["close"]),
        ("closed", False, ["reopen"]),
        ("closed", True, []),
    ],
)
def test_what_is_news(state, closes, events):
    issues = loaded(*[issue(state=state)] if state else [])
    change = IssueChange(next(iter(issues.tracked), None), marker(), closes)
    assert apply(issues, change) == (events, []) and all(event.issue.html_url for event in issues.events)
    *_, last = issues.saved.values()
    assert last.get("state", "open") == ("closed" if closes else "open") and ("title" in last) == (events == ["open"])


@pytest.mark.parametrize(
    ("comparison", "closes", "shown"), [("", False, "compared anew"), ("as before", False, "as before"), ("", True, "")]
)
def test_a_comparison_is_made_once_and_not_for_what_is_over(comparison, closes, shown):
    issues = loaded()
    apply(issues, IssueChange(None, marker(comparison=comparison), closes))
    assert "".join(text for text in ("compared anew", "as before") if text in issues.saved[None]["body"]) == shown


@pytest.mark.parametrize(
    ("stored", "title", "is_renamed"),
    [
        ("abc", "ci-matrix: abc", True),
        ("abc", "ci-matrix: abc, which Ada looks into", False),
        ("", "ci-matrix: as an earlier release named it", True),
        ("", "Ada looks into it", False),
    ],
)
def test_an_issue_that_takes_a_new_cause_takes_its_title_unless_a_person_named_it(stored, title, is_renamed):
    first_release = '<!-- ci-matrix {"key": "abc", "workflow": 1, "verdict": "hung", "at": 1798303311} -->'
    body = str(Marker(key="abc", title=stored)) if stored else first_release
    issues = loaded(Issue(number=1, title=title, body=body, **BOT))
    apply(issues, IssueChange(issues.tracked[0], marker("def"), False))
    assert issues.saved[1].get("title") == ("ci-matrix: def" if is_renamed else None)


@pytest.mark.parametrize(
    ("state", "is_written", "refuses", "pointer"),
    [
        ("open", False, (), "#2"),
        ("closed", False, (), None),
        ("closed", True, (), "#2"),
        ("open", True, (2,), None),
        (None, True, (), "#9"),
        (None, True, (None,), None),
    ],
)
def test_an_issue_is_retired_only_once_its_occurrences_have_arrived(state, is_written, refuses, pointer):
    issues = loaded(issue(), *[issue(2, "def", state=state)] if state else [], refuses=refuses)
    arrival = IssueChange(issues.tracked[1] if state else None, marker("def"), False)
    apply(
        issues,
        *[arrival] * is_written,
        IssueChange(issues.tracked[0], Marker(key="abc"), True, is_retired=True, moved_to=("def",)),
    )
    assert f"**Continued in** {pointer}," in issues.saved[1]["body"] if pointer else 1 not in issues.saved


def test_a_retired_issue_does_not_point_to_itself():
    issues = loaded(issue(1), issue(2))
    apply(issues, IssueChange(issues.tracked[1], Marker(key="abc"), True, is_retired=True, moved_to=("abc",)))
    assert "**Continued in** #1," in issues.saved[2]["body"]


@pytest.mark.parametrize(
    ("facts", "told"),
    [
        ({"has_issues": False}, "issues-off"),
        ({"refuses": ["list"]}, "missing-permission"),
        ({"refuses": [None]}, "missing-permission"),
    ],
)
def test_without_issues_nothing_is_written_and_the_sweep_is_not_settled(facts, told):
    issues = loaded(**facts)
    assert apply(issues, IssueChange(None, marker(), True)) == ([], [told])
    assert not issues.saved and issues.writer.has_failed


@pytest.mark.parametrize(("outcome", "told"), [(None, ["too-many-issues"]), (Outcome.PASSED, [])])
def test_the_shared_last_issue_is_told_of_while_it_is_open(outcome, told):
    shared = Marker(key=OVERFLOW.key, occurrences=(occurrence(outcome=outcome),))
    assert apply(loaded(), IssueChange(None, shared, bool(outcome)))[1] == told
