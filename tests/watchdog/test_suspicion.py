"""What is only suspected is worded so, and is withdrawn when its job refutes it."""

import base64
import json
import re
import zlib
from dataclasses import replace

import pytest

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import Cause
from ci_matrix.diagnosis.sampling import AlikeRows
from ci_matrix.github import budget
from ci_matrix.watchdog.occurrences import read_marker
from ci_matrix.watchdog.statuses import LEDGER
from tests.support.cli import ci_matrix
from tests.support.github_server import RUNNER_TOKEN
from tests.support.github_state import ago
from tests.support.records import night
from tests.watchdog import plain_data
from tests.watchdog.nights import LOST, TEST_FAILURE, TIMEOUT, asked_for, states, timed_out, verdicts

TITLE = "ci-matrix: hung: nightly / tests"
WHY = {"in_progress": "suspected by the clock alone", "queued": "suspected: the runners cannot be seen"}
EITHER_SUSPICION = pytest.mark.parametrize("state", WHY)


@pytest.fixture(autouse=True)
def _no_requests_to_spare(monkeypatch):
    monkeypatch.setattr(budget, "QUIET_NIGHT", 0)
    monkeypatch.setattr(budget, "LATER_SWEEP", 0)


@pytest.fixture
def workflow(hub):
    """Its runs take so long for another job's sake that no green one looks slow."""
    workflow = hub.workflow()
    for job in workflow.nights(40, 40, 40):
        job.run.job("long", minutes=200, runner="runner-long", labels=["other"])
    return workflow


def leads(hub):
    marks = (each for each in hub.statuses if each["context"] != LEDGER)
    return [f"{each['state']} {each['description'].partition(':')[0]}" for each in marks]


def nights(hub):
    return read_marker(hub.issues[0]["body"]).nights


def assert_is_at_rest(hub):
    assert not {"hung", "stuck-in-queue"} & set(verdicts(hub.sweep())) and hub.writes == []


@EITHER_SUSPICION
def test_every_channel_says_that_it_only_suspects_and_why(hub, workflow, tmp_path, state):
    hub.env |= {"CI_MATRIX_SLACK_WEBHOOK": hub.slack_url, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    job = workflow.run().job("tests", state)
    report = hub.sweep()
    (issue,), (status,), (message,) = hub.issues, hub.statuses, hub.slack_messages
    assert ci_matrix(tmp_path, "report", "--out", "site", env=hub.env).code == 0
    page = (tmp_path / "site/index.html").read_text()
    texts = [issue["body"], status["description"], message["text"], (tmp_path / "summary").read_text(), page]
    texts += [report["findings"][0]["message"], ci_matrix(tmp_path, "explain", job["html_url"], env=hub.env).out]
    for text in texts:
        assert WHY[state] in text and "took the job" not in text and "back online" not in text
    assert issue["title"].endswith(" (suspected)") and leads(hub) == [f"failure {report['verdict']}, suspected"]
    assert f"{report['verdict']} (suspected)</span></td>" in page
    assert ("CI_MATRIX_RUNNER_TOKEN" in report["findings"][0]["fix"]) == (state == "queued")
    explained = ci_matrix(tmp_path, "explain", job["html_url"], "--format", "json", env=hub.env).json
    assert report["jobs"][0]["suspected"] and report["issues"][0]["suspected"] and explained["jobs"][0]["suspected"]
    hub.sweep()
    assert hub.writes == []


@pytest.mark.parametrize(
    ("runner", "refused", "seen"),
    [
        ({"status": "offline"}, None, "runner-x is offline"),
        ({}, None, "runner-x is online and idle"),
        ({"labels": ["h100"]}, None, "GitHub lists no such runner"),
        ({"labels": ["h100"]}, ("GET /orgs", 404), "GitHub lists no such runner"),
        ({"status": "offline"}, ("GET /orgs", 403), "runner-x is offline"),
        ({"labels": ["h100"]}, ("GET /orgs", 403), None),
        ({}, ("GET .*/runners", 403), None),
        ({}, ("GET .*/runners", 502), None),
    ],
)
def test_with_a_token_it_says_what_is_seen_of_the_runners(hub, tmp_path, runner, refused, seen):
    job = hub.workflow().run().job("tests", "queued")
    hub.runner(**runner)
    hub.env["CI_MATRIX_RUNNER_TOKEN"] = RUNNER_TOKEN
    if refused:
        hub.fail(*refused)
    for report in (hub.sweep(), ci_matrix(tmp_path, "explain", job["html_url"], "--format", "json", env=hub.env).json):
        (found,) = report["jobs"]
        assert found["suspected"] == (not seen) and (seen or WHY["queued"]) in found["reason"]
    assert read_marker(hub.issues[0]["body"]).is_suspected == (not seen)


def test_a_token_that_is_set_later_proves_the_outage(hub):
    hub.workflow().run().job("tests", "queued")
    hub.runner(status="offline")
    hub.sweep()
    hub.env["CI_MATRIX_RUNNER_TOKEN"] = RUNNER_TOKEN
    hub.sweep()
    assert leads(hub) == ["failure stuck-in-queue, suspected", "failure stuck-in-queue"]
    assert "suspected" not in hub.issues[0]["title"] + hub.issues[0]["body"]


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize(("note", "title"), [(TIMEOUT, TITLE), (LOST, "ci-matrix: runner-fault: runner-x")])
def test_proof_takes_the_suspicion_out_of_the_words_and_of_our_own_title(hub, workflow, note, title, is_renamed):
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    if is_renamed:
        title = hub.issues[0]["title"] = "ci-matrix: it is the firmware (suspected)"
    job.become("cancelled", minutes=175, annotations=[note])
    report = hub.sweep()
    assert [(issue["title"], issue["state"]) for issue in hub.issues] == [(title, "open")]
    assert leads(hub)[-1] == f"failure {report['verdict']}" and "**Fix**" in hub.issues[0]["body"]
    assert "suspected)**" not in hub.issues[0]["body"] and not report["jobs"][0]["suspected"]


def test_a_cancelled_job_stays_suspected_and_a_later_pass_does_not_withdraw_that(hub, workflow):
    job = workflow.run(hours_ago=9).job("tests", "in_progress")
    hub.sweep()
    job.become("cancelled", minutes=175)
    hub.sweep()
    assert "may have hung" in hub.issues[0]["body"] and hub.sweep()["jobs"][0]["suspected"]
    workflow.run().job()
    hub.sweep()
    assert (states(hub), hub.issues[0]["title"], len(nights(hub))) == (["closed"], f"{TITLE} (suspected)", 1)
    assert leads(hub) == ["failure hung, suspected", "success passed"]


@EITHER_SUSPICION
def test_a_pass_withdraws_the_mark(hub, workflow, state):
    hub.env["CI_MATRIX_SLACK_WEBHOOK"] = hub.slack_url
    job = workflow.run().job("tests", state)
    hub.sweep()
    job.become("success", minutes=175)
    (event,) = hub.sweep()["issues"]
    (issue,) = hub.issues
    assert issue["state"] == "closed" and issue["title"].endswith(" (suspicion withdrawn)") and nights(hub) == ()
    assert "false alarm" in issue["body"] and not re.search("hung|stuck|It was:|Fix", issue["body"].partition("\n")[2])
    assert leads(hub)[1:] == ["success withdrawn"] and "false alarm" in hub.statuses[-1]["description"]
    assert event["withdrawn"] and "Withdrawn as a false alarm: " in hub.slack_messages[-1]["text"]
    assert_is_at_rest(hub)


@EITHER_SUSPICION
@pytest.mark.parametrize("issue", ["open", "closed", "off"])
@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("later", [None, "success", "failure"])
def test_a_green_run_is_read_again_for_its_suspicion(hub, workflow, monkeypatch, state, issue, is_settled, later):
    monkeypatch.setattr("ci_matrix.watchdog.statuses._WORTH_A_STATUS", 1 if is_settled else 1000)
    hub.has_issues = issue != "off"
    job = workflow.run(hours_ago=9, sha="b" * 40).job("tests", state)
    hub.sweep()
    assert any(each["context"] == LEDGER for each in hub.statuses) == (is_settled and hub.has_issues)
    for each in hub.issues:
        each["state"] = issue
    job.become("success", minutes=175)
    if later:
        workflow.run(sha="c" * 40).job("tests", later, log=TEST_FAILURE)
    hub.sweep()
    assert leads(hub)[1:] == ["success withdrawn"] and "open" not in states(hub)
    assert issue != "open" or nights(hub) == ()
    assert_is_at_rest(hub)


@pytest.mark.parametrize("has_issues", [True, False])
@pytest.mark.parametrize("becomes", ["in_progress", "failure"])
def test_a_queued_job_need_only_start(hub, workflow, has_issues, becomes):
    hub.has_issues, job = has_issues, workflow.run().job("tests", "queued")
    hub.sweep()
    job.run.start = ago(hours=0.5)
    job.become(becomes, minutes=10, log=TEST_FAILURE)
    hub.sweep()
    assert leads(hub)[1:] == ["success withdrawn"] and states(hub) == ["closed"] * has_issues
    assert_is_at_rest(hub)


def test_a_job_that_hangs_once_it_has_started_is_marked_again(hub, workflow):
    job = workflow.run().job("tests", "queued")
    hub.sweep()
    job.become("cancelled", annotations=[TIMEOUT])
    hub.sweep()
    assert leads(hub)[1:] == ["failure hung"] and sorted(states(hub)) == ["closed", "open"]


def test_a_green_job_in_which_the_guard_stopped_a_step_is_no_false_alarm(hub, workflow):
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    job.become("success", minutes=175).record(night(1, "hung"))
    hub.sweep()
    assert (leads(hub)[1:], states(hub), hub.issues[0]["title"]) == (["failure hung"], ["open"], TITLE)


@pytest.mark.parametrize("is_same_night", [False, True], ids=["on another night", "on the same night"])
def test_proven_occurrences_of_the_issue_stand(hub, is_same_night):
    workflow = hub.workflow()
    workflow.run(hours_ago=75).job("tests (b)")
    proven = timed_out(workflow, 3 if is_same_night else 27, "tests (a)")
    run = proven.run if is_same_night else workflow.run().job("tests (a)", "skipped").run
    job = run.job("tests (b)", "in_progress")
    hub.sweep()
    (issue,) = hub.issues
    assert issue["title"] == TITLE and "\n**hung**: " in issue["body"] and "**hung (suspected)**" in issue["body"]
    assert len(nights(hub)) == (1 if is_same_night else 2)
    job.become("success", minutes=175)
    hub.sweep()
    assert (issue["state"], issue["title"], nights(hub)) == ("open", TITLE, (proven.run.start.date(),))
    assert "tests (b)" not in issue["body"].partition("### Withdrawn as false alarms")[0].replace("\\", "")
    assert leads(hub)[2:] == ["success withdrawn"]


@pytest.mark.parametrize("sha", ["a" * 40, "b" * 40], ids=["on the same commit", "on another"])
def test_a_later_proven_hang_of_the_same_job_keeps_its_mark(hub, workflow, sha):
    job = workflow.run(hours_ago=9).job("tests", "in_progress")
    hub.sweep()
    workflow.run(sha=sha).job("tests", "cancelled", annotations=[TIMEOUT])
    hub.sweep()
    job.become("success", minutes=530)
    hub.sweep()
    assert leads(hub)[1:] == ["failure hung", *["success withdrawn"] * (sha != job["head_sha"])]
    assert (states(hub), hub.issues[0]["title"]) == (["open"], TITLE)


def test_a_suspicion_does_not_say_that_a_proven_hang_came_again(hub, workflow):
    proven = timed_out(workflow, 9)
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    assert hub.issues[0]["title"] == TITLE and "happened again" not in hub.issues[0]["body"]
    job.become("success", minutes=175)
    hub.sweep()
    assert (states(hub), hub.issues[0]["title"], nights(hub)) == (["closed"], TITLE, (proven.run.start.date(),))
    assert "it has passed since" in hub.issues[0]["body"]


def test_a_withdrawn_issue_reopens_without_its_night(hub):
    workflow = hub.workflow()
    workflow.run(hours_ago=75).job()
    job = workflow.run(hours_ago=27).job("tests", "in_progress")
    hub.sweep()
    job.become("success", minutes=175)
    hub.sweep()
    proven = timed_out(workflow)
    hub.sweep()
    assert (states(hub), hub.issues[0]["title"], nights(hub)) == (["open"], TITLE, (proven.run.start.date(),))


@EITHER_SUSPICION
def test_an_earlier_releases_occurrence_reads_as_a_suspicion(hub, workflow, state):
    job = workflow.run().job("tests", state)
    hub.sweep()
    (issue,) = hub.issues
    stored = json.loads(zlib.decompress(base64.b64decode(issue["body"].split()[3])))
    del stored["version"], stored["title"], stored["hits"][0]["suspected"]
    stored["hits"][0]["reason"] = {"queued": "no runner took the job", "in_progress": "it is still running"}[state]
    packed = base64.b64encode(zlib.compress(json.dumps(stored).encode())).decode()
    issue.update(title=issue["title"].removesuffix(" (suspected)"), body=f"<!-- ci-matrix 2 {packed} -->")
    hub.sweep()
    assert issue["title"].endswith(" (suspected)") and WHY[state] in issue["body"]
    assert "took the job" not in issue["body"]
    job.become("success", minutes=175)
    hub.sweep()
    assert issue["title"].endswith(" (suspicion withdrawn)") and nights(hub) == ()


@pytest.mark.parametrize("has_issues", [True, False])
def test_a_red_run_behind_a_green_one_is_read_even_on_a_costly_night(hub, workflow, monkeypatch, has_issues):
    hub.has_issues, job = has_issues, workflow.run(hours_ago=9, sha="b" * 40).job("tests", "in_progress")
    hub.sweep()
    monkeypatch.setattr(budget, "BAD_NIGHT", 0)
    job.become("success", minutes=175).run.job("lint", "failure", log=TEST_FAILURE)
    workflow.run(sha="c" * 40).job("lint", "failure", log=TEST_FAILURE).run.job()
    hub.sweep()
    assert leads(hub)[1:] == ["success withdrawn"] and (not has_issues or nights(hub) == ())


def test_without_issues_a_run_that_goes_on_is_read_for_its_suspicion(hub, workflow, monkeypatch):
    monkeypatch.setattr(budget, "QUIET_NIGHT", 100)
    hub.has_issues, run = False, workflow.run(hours_ago=1.9)
    for earlier in [each for each in hub.runs.values() if each is not run]:
        earlier.job("short", minutes=10)
    job = run.job("short", "in_progress")
    run.job("long", "in_progress")
    hub.sweep()
    monkeypatch.setattr(budget, "QUIET_NIGHT", 0)
    job.become("success", minutes=110)
    hub.sweep()
    assert leads(hub) == ["failure hung, suspected", "success withdrawn"]


def test_an_issue_is_withdrawn_where_no_status_could_be_set(hub, workflow, monkeypatch):
    job = workflow.run(hours_ago=9).job("tests", "in_progress")
    hub.fail("POST .*/statuses", 403)
    hub.sweep()
    monkeypatch.setattr(budget, "BAD_NIGHT", 0)
    job.become("success", minutes=175)
    workflow.run().job()
    hub.sweep()
    assert hub.issues[0]["title"].endswith(" (suspicion withdrawn)")


def test_a_job_that_could_not_be_read_withdraws_nothing(hub, workflow):
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    job.become("success", minutes=175)
    hub.fail("GET .*/annotations", 502)
    hub.sweep(code=3)
    assert (leads(hub), states(hub)) == (["failure hung, suspected"], ["open"])


def test_proof_that_comes_after_a_withdrawal_reopens_the_issue(hub, workflow):
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    job.become("success", minutes=175)
    hub.sweep()
    job.record(night(1, "hung"))
    hub.sweep()
    assert (states(hub), hub.issues[0]["title"], leads(hub)[-1]) == (["open"], TITLE, "failure hung")


def test_a_withdrawn_run_of_an_issue_that_a_person_closed_is_left_in_peace(hub, workflow):
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    hub.issues[0]["state"] = "closed"
    job.become("success", minutes=175)
    hub.sweep()
    assert_is_at_rest(hub)
    assert not asked_for(hub, "/jobs")


def test_rows_that_were_not_read_are_no_surer_than_their_samples():
    rows = [plain_data.job(f"tests ({row})") for row in range(12)]
    alike, proven = AlikeRows(rows), Cause(Verdict.HUNG, "job-timeout", "reason")
    for row, diagnosis in zip(rows, (proven, replace(proven, rule="overdue", suspected=True), proven), strict=False):
        alike.add(row, diagnosis)
    assert alike.inferred(rows[-1]).suspected


def test_an_issue_that_a_person_reopens_is_withdrawn_though_its_green_run_is_settled(hub, workflow, monkeypatch):
    monkeypatch.setattr("ci_matrix.watchdog.statuses._WORTH_A_STATUS", 1)
    job = workflow.run().job("tests", "in_progress")
    hub.sweep()
    job.become("success", minutes=260)
    for state in ("closed", "open"):
        hub.issues[0]["state"] = state
        hub.sweep()
    assert states(hub) == ["closed"] and hub.issues[0]["title"].endswith(" (suspicion withdrawn)")
