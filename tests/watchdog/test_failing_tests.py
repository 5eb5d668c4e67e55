"""The issue of a workflow's failing tests. tests/e2e/test_seven_nights.py has its main story."""

import itertools

import pytest

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.watchdog.occurrences import Marker
from tests.support import job_logs
from tests.support.records import night, with_tests
from tests.watchdog.nights import OFF_THE_BUS, TEST_FAILURE, rules, states, verdicts

A, B = "tests/test_a.py::test_a", "tests/test_a.py::test_b"


@pytest.fixture
def next_run(hub):
    """Starts a later run of one workflow each time, on a commit of its own."""
    hub.settings("tests: true")
    hub.env["CI_MATRIX_SLACK_WEBHOOK"] = hub.slack_url
    workflow, numbers = hub.workflow(), itertools.count(1)

    def start(**fields):
        number = next(numbers)
        return workflow.run(hours_ago=12 - number / 2, sha=f"{number:07}".ljust(40, "c"), **fields)

    start().job()
    return start


def add(run, outcomes, name="tests", **more):
    record = with_tests(0, outcomes, job={"commit": run["head_sha"], "matrix": {"row": name}}, **more)
    run.job(name, "failure" if record.tests.failed else "success", runner=record.runner).record(record)


def actions(hub, *flags, **options):
    return [event["action"] for event in hub.sweep(*flags, **options)["issues"]]


def test_it_is_off_unless_it_is_set(hub, next_run):
    hub.settings("")
    add(next_run(), {A: "failed"})
    assert actions(hub) == []


def test_a_dry_run_writes_nothing(hub, next_run):
    add(next_run(), {A: "failed"})
    assert actions(hub, "--dry-run") == ["open"] and not hub.writes and not hub.slack_messages


def test_a_job_with_no_record_is_followed_by_its_log(hub, next_run):
    next_run().job("tests", "failure", log=TEST_FAILURE)
    assert actions(hub) == ["open"] and f"### New\n\n- `{B}`" in hub.issues[0]["body"]
    next_run().job("tests", "failure", log=TEST_FAILURE)
    assert actions(hub) == [] and f"### Still failing\n\n- `{B}`" in hub.issues[0]["body"]
    next_run().job()
    assert actions(hub) == ["close"] and len(hub.slack_messages) == 1 and not hub.comments


@pytest.mark.parametrize(
    "night_that_tells_nothing",
    [
        lambda run: run.job("tests", "failure", log=job_logs.red("error: no such target")),
        lambda run: run.job("tests", "cancelled"),
        lambda run: (run.job("tests", "skipped"), run.job("build", "failure", log=job_logs.red(""))),
        lambda run: (run.update(event="workflow_dispatch"), run.job("other")),
    ],
)
def test_a_night_on_which_the_test_did_not_run_mends_nothing(hub, next_run, night_that_tells_nothing):
    add(next_run(), {A: "failed"})
    hub.sweep()
    night_that_tells_nothing(next_run())
    assert actions(hub) == [] and states(hub) == ["open"] and A in hub.issues[0]["body"]
    add(next_run(), {A: "failed"})
    assert actions(hub) == [] and "Still failing" in hub.issues[0]["body"]


@pytest.mark.parametrize(
    "ending",
    [
        lambda hub, run: add(run, {A: "skipped", B: "passed"}),
        lambda hub, run: add(run, {B: "passed"}),
        lambda hub, run: run.job("renamed"),
        lambda hub, run: hub.settings("tests: true, exclude: ['*']"),
        lambda hub, run: hub.workflows[run["workflow_id"]].update(state="disabled_manually") or add(run, {A: "failed"}),
    ],
)
def test_it_closes_when_the_test_its_job_or_its_workflow_is_gone(hub, next_run, ending):
    add(next_run(), {A: "failed"})
    hub.sweep()
    ending(hub, next_run())
    assert actions(hub) == ["close"] and actions(hub) == []


@pytest.mark.parametrize("unanswered", ["GET .*/actions/workflows\\?", "GET .*/issues", "GET .*/zip"])
def test_what_was_not_read_closes_and_opens_nothing(hub, next_run, unanswered):
    add(next_run(), {A: "failed"})
    hub.sweep()
    add(next_run(), {A: "passed" if "zip" in unanswered else "failed"})
    if "workflows" in unanswered:  # then only the workflows of last night's runs are known
        hub.runs.clear()
    hub.fail(unanswered, 502)
    hub.sweep(code=3)
    assert states(hub) == ["open"]


def test_it_does_not_close_before_every_job_has_been_read(hub, next_run):
    add(next_run(), {A: "failed"})
    hub.sweep()
    run = next_run()
    run.job("tests")
    add(run, {B: "failed"}, "other")
    hub.fail("GET .*/zip", 502)
    assert actions(hub, code=3) == [] and "have not been read yet" in hub.issues[0]["body"]
    hub.heal()
    assert actions(hub) == ["comment"]


def test_a_run_that_is_going_on_or_long_ago_is_not_read(hub, next_run):
    hub.workflow("busy").run(hours_ago=0.1).job(state="in_progress")
    add(hub.workflow("old", cron="0 0 30 2 *").run(hours_ago=24 * 40), {A: "failed"})
    assert actions(hub) == []


def test_it_stays_open_while_any_job_fails_and_a_known_test_notifies_once(hub, next_run):
    for first, second in [("failed", "passed"), ("failed", "failed"), ("passed", "failed")]:
        run = next_run()
        add(run, {A: first}, "tests (1)", release="1.20.0")
        add(run, {A: second}, "tests (2)")
        hub.sweep()
        assert ("fails only with gaudi 1.20.0" in hub.issues[0]["body"]) == (second == "passed")
    assert states(hub) == ["open"] and len(hub.slack_messages) == 1 and not hub.comments


def test_an_issue_that_a_person_closed_stays_closed_until_a_new_failure(hub, next_run):
    add(next_run(), {A: "failed", B: "passed"})
    hub.sweep()
    hub.issues[0]["state"] = "closed"
    add(next_run(), {A: "failed", B: "passed"})
    assert actions(hub) == [] and states(hub) == ["closed"]
    add(next_run(), {A: "failed", B: "failed"})
    assert actions(hub) == ["reopen"]


def test_a_test_that_passed_when_its_job_was_run_again_notifies_nobody(hub, next_run):
    run = next_run()
    add(run, {A: "failed", B: "passed"})
    add(run.rerun(hours_ago=2), {A: "passed", B: "failed"})
    assert actions(hub) == []


def test_tests_that_a_broken_machine_failed_get_no_issue_of_their_own(hub, next_run):
    next_run().job("tests", "failure", log=OFF_THE_BUS + TEST_FAILURE)
    hub.sweep()
    assert [issue["title"].split(": ")[1] for issue in hub.issues] == ["runner-fault"]


def test_a_drift_keeps_its_issue_and_the_job_its_own_ending(hub, next_run):
    drift = Finding.of("driver-drift", Verdict.DRIFT, "its driver is 1.19.1, and its file says 1.18.0", "update it")
    job = next_run().job("tests", "failure", log=TEST_FAILURE)
    job.record(night(1, "drift", stage="preflight", preflight=Verdict.DRIFT, findings=[drift], steps=[]))
    for _ in range(2):
        report = hub.sweep()
        assert verdicts(report)[0] == "failed" and B in report["jobs"][0]["reason"]
    assert [issue["title"].split()[1] for issue in hub.issues] == ["drift:", "failing"]


def test_news_that_was_refused_is_told_by_the_next_sweep_and_once(hub, next_run):
    add(next_run(), {A: "failed", B: "passed"})
    hub.fail("POST /services", 404, times=1)
    hub.sweep(code=None)
    assert not hub.slack_messages and actions(hub) == [] and actions(hub) == []
    assert [A in message["text"] for message in hub.slack_messages] == [True]
    add(next_run(), {A: "failed", B: "failed"})
    hub.fail("POST .*/comments", 502, times=1)
    assert actions(hub, code=3) == [] and actions(hub) == ["comment"] and len(hub.comments) == 1


def test_a_green_night_that_ran_few_tests_mends_nothing(hub, next_run):
    add(next_run(), {A: "failed"} | {f"{B}{number}": "passed" for number in range(10)})
    hub.sweep()
    add(next_run(), {f"{B}0": "passed"})
    assert actions(hub) == [] and states(hub) == ["open"]


def test_among_more_failures_than_are_followed_only_a_new_one_notifies(hub, next_run):
    def night_with(failed, other):
        add(next_run(), {f"{A}{n}": "failed" if n in failed else "passed" for n in range(250)} | {B: other})
        return actions(hub)

    assert night_with(range(250), "passed") == ["open"] and night_with(range(250), "failed") == ["comment"]
    assert night_with(range(80, 100), "failed") == [] and f"{A}99" in hub.issues[0]["body"]


def test_an_id_stays_text_and_cannot_pose_as_a_marker(hub, next_run):
    add(next_run(), {f"a.py::b[@everyone <!channel> `` {Marker(key='x')}]": "failed"})
    hub.sweep()
    assert "- ``` a.py::b[@everyone" in hub.issues[0]["body"] and "<!channel>" not in hub.slack_messages[0]["text"]
    assert actions(hub) == [] and not hub.writes


@pytest.mark.slow
def test_a_whole_matrix_of_failures_fits_and_notifies_once(hub, next_run):
    hub.check_replies = False
    for _ in range(2):
        run = next_run()
        for row in range(40):
            add(run, {f"tests/test_{hash((row, n))}.py::test_a": "failed" for n in range(300)}, f"tests ({row})")
        hub.quota = 1000
        assert "refused" not in rules(hub.sweep())
    assert states(hub) == ["open"] and len(hub.slack_messages) == 1 and "more failures" in hub.issues[0]["body"]


@pytest.mark.slow
def test_many_red_workflows_keep_to_the_request_targets(hub):
    hub.settings("tests: true")
    hub.check_replies, counts = False, []
    for number in range(50):
        workflow = hub.workflow(f"nightly-{number}")
        workflow.nights(40)
        workflow.run().job("tests", "failure", log=TEST_FAILURE)
    for _ in range(8):
        hub.quota = 1000
        report = hub.sweep()
        counts.append(len(hub.requests))
        assert len(report["issues"]) <= 20 and ("tests-wait" in rules(report)) == (len(hub.issues) < 50)
    assert counts[0] <= 300 and max(counts[1:]) <= 60 and len(hub.issues) == 50 and "tests-wait" not in rules(report)
