"""Issues and statuses that release 0.1 wrote are taken over, and never doubled."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from ci_matrix.cli import watchdog
from tests.support import github_state
from tests.watchdog.nights import asked_for, night_of_the_first_release, timed_out


@pytest.fixture
def workflows(hub, monkeypatch):
    left = json.loads(Path(__file__).with_name("first_release.json").read_text())
    swept_at = datetime.fromisoformat(left["swept_at"])
    monkeypatch.setattr(github_state, "ago", lambda **span: swept_at - timedelta(**span))
    monkeypatch.setattr(watchdog, "now", lambda: swept_at + timedelta(minutes=30))
    hub.issues, hub.statuses = left["issues"], left["statuses"]
    return night_of_the_first_release(hub)


def issue(hub, number):
    return hub.issues[number - 1]


def numbers(hub):
    return {each["title"].rpartition(": ")[2].partition(" /")[0]: each["number"] for each in hub.issues}


def test_each_cause_keeps_one_of_its_issues_and_the_others_point_to_it(hub, workflows):
    number, statuses = numbers(hub), len(hub.statuses)
    hub.sweep()
    assert len(hub.issues) == len(number) == 6 and len(hub.statuses) == statuses + 1
    assert hub.statuses[-1]["description"].startswith("hung, suspected: ")
    still_open = {name for name in number if issue(hub, number[name])["state"] == "open"}
    assert still_open == {"unit", "slow", "cancelled", "silent"}
    assert issue(hub, number["unit"])["title"] == "ci-matrix: runner-fault: runner-x"
    assert "models / tests (2)" in issue(hub, number["unit"])["body"]
    assert f"**Continued in** #{number['unit']}" in issue(hub, number["models"])["body"]
    assert "no longer watched" in issue(hub, number["docs"])["body"]
    hub.sweep()
    assert hub.writes == []


def test_an_issue_is_taken_over_from_behind_a_newer_night(hub, workflows):
    number = numbers(hub)
    workflows["unit"].run(hours_ago=1).job("tests (1)", "failure", annotations=["exit code 1"])
    hub.fail("GET .*/actions/runs/[0-9]+/artifacts", 404)
    hub.sweep()
    assert len(hub.issues) == 6 and "unit / tests (1)" in issue(hub, number["unit"])["body"]


def test_a_recovery_closes_it(hub, workflows):
    number = numbers(hub)
    workflows["slow"].run(hours_ago=1).job()
    workflows["silent"].run(hours_ago=1).job()
    hub.sweep()
    assert [issue(hub, number[name])["state"] for name in ("slow", "silent")] == ["closed", "closed"]
    assert "it has passed since" in issue(hub, number["slow"])["body"] and len(hub.issues) == 6


def test_one_that_a_person_closed_stays_closed_until_it_happens_again(hub, workflows):
    slow = issue(hub, numbers(hub)["slow"])
    slow["state"] = "closed"
    hub.sweep()
    assert (slow["state"], len(hub.issues)) == ("closed", 6)
    timed_out(workflows["slow"], 1)
    hub.sweep()
    assert (slow["state"], len(hub.issues)) == ("open", 6)


def test_a_cancel_that_it_asked_for_is_forced(hub, workflows):
    hub.sweep("--cancel")
    assert (len(asked_for(hub, "/cancel")), len(asked_for(hub, "/force-cancel"))) == (0, 1)
