"""What earlier releases recorded of a job's own words is never published, and is taken out of open issues."""

import json
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from ci_matrix.agent.record import read_record
from ci_matrix.cli import watchdog
from ci_matrix.watchdog.occurrences import read_marker
from ci_matrix.watchdog.older_releases import without_unmasked_text
from tests.support import github_state
from tests.support.cli import ci_matrix
from tests.watchdog.nights import RELEASED, night_of_the_second_release

RECORDS = RELEASED / "b518029/records"
GUARDED, SLOW = 0, 1  # the issues that it wrote
HUNG = read_record((RECORDS / "hung.json").read_bytes())


def all_text(issue):
    return f"{issue['title']} {issue['body']} {read_marker(issue['body'])!r}"


@pytest.fixture
def workflows(hub, monkeypatch):
    left = json.loads((RELEASED / "b518029/issues.json").read_text())
    swept_at = datetime.fromisoformat(left["swept_at"])
    monkeypatch.setattr(github_state, "ago", lambda **span: swept_at - timedelta(**span))
    monkeypatch.setattr(watchdog, "now", lambda: swept_at + timedelta(minutes=30))
    hub.issues, hub.statuses = left["issues"], left["statuses"]
    assert "PRIVATE" in hub.issues[GUARDED]["body"] and "PRIVATE" in repr(read_marker(hub.issues[GUARDED]["body"]))
    return night_of_the_second_release(hub)


def test_it_is_removed_once_from_an_open_issue_and_its_marker_and_other_issues_are_left_alone(hub, workflows):
    untouched = dict(hub.issues[SLOW])
    report = hub.sweep()
    assert [issue["state"] for issue in hub.issues] == ["open", "open"] and hub.issues[SLOW] == untouched
    assert (
        "PRIVATE" not in all_text(hub.issues[GUARDED]) + str(report)
        and "guarded / tests" in hub.issues[GUARDED]["body"]
    )
    hub.sweep()
    assert hub.writes == []


def test_a_dry_run_changes_no_issue_and_shows_none_of_it(hub, workflows):
    assert "PRIVATE" not in str(hub.sweep("--dry-run")) and hub.writes == []


def test_a_closed_issue_is_not_written_until_it_is_reopened_without_it(hub, workflows):
    hub.issues[GUARDED]["state"] = "closed"
    assert "PRIVATE" not in str(hub.sweep()) and hub.writes == []
    workflows["guarded"].run(hours_ago=1).job("tests", "failure").record(HUNG)
    hub.sweep()
    assert hub.issues[GUARDED]["state"] == "open" and "PRIVATE" not in all_text(hub.issues[GUARDED])


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_it_is_removed_from_an_issue_of_the_first_release_also_after_an_edit_in_a_browser(line_end):
    body = json.loads((RELEASED / "7a4290c/issues.json").read_text())["issues"][0]["body"]
    quoting = body.replace("```text\n", "````text\nstep: echo PRIVATE\n```\nPRIVATE\n").replace(
        "server.\n```", "\n````"
    )
    cleaned = without_unmasked_text(quoting.replace("\n", line_end))
    assert "PRIVATE" not in cleaned and cleaned.endswith("until this happens again.")
    assert cleaned.splitlines()[0] == body.splitlines()[0] and without_unmasked_text(body) == body


def test_no_reader_shows_it_from_an_old_record(hub, tmp_path):
    run = hub.workflow().run()
    run.job("tests", "failure").record(HUNG)
    shown = str(hub.sweep()) + all_text(hub.issues[0]) + str(hub.statuses)
    for source in (str(run["id"]), str(RECORDS)):
        shown += ci_matrix(tmp_path, "explain", source, env=hub.env).out
    for source in ([], ["--records", str(RECORDS)]):
        assert ci_matrix(tmp_path, "report", "--out", "site", *source, env=hub.env).code == 0
        shown += (tmp_path / "site/index.html").read_text()
    assert "PRIVATE" not in shown and shown.count("idle or only polling") >= 5


def test_a_new_records_facts_stay_in_its_issue_and_its_step_is_named_as_on_github(hub):
    run = hub.workflow().run()
    step = replace(HUNG.steps[0], name="run step 1", number=1, lines=["Test: a.py::test_a"], started_at=run.start)
    run.job("tests", "failure").record(replace(HUNG, steps=[step]))
    for _ in range(2):
        hub.sweep()
    assert "step: Run pytest (step 1 of the job)\nTest: a.py::test_a" in hub.issues[0]["body"] and hub.writes == []
