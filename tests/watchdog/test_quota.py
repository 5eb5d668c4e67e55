"""What a sweep does not read. benchmarks/watchdog_requests.py has the figures for a whole bad night."""

from dataclasses import replace

import pytest

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.github import budget
from tests.support import job_logs
from tests.support.records import night
from tests.watchdog.nights import TEST_FAILURE, TIMEOUT, asked_for, rules, states, timed_out, verdicts


@pytest.fixture(autouse=True)
def _quick(hub):
    hub.check_replies = False


def red_workflows(hub, count=8, **run):
    workflows = [hub.workflow(f"w{number}") for number in range(count)]
    for workflow in workflows:
        workflow.run(**run).job("tests", "failure", log=TEST_FAILURE)
    return workflows


def test_rows_that_fail_fast_cancelled_cost_no_logs(hub):
    run = hub.workflow().run()
    run.job("tests (0)", "failure", minutes=60, log=TEST_FAILURE)
    for row in range(1, 250):
        run.job(f"tests ({row})", "cancelled", minutes=61, runner=f"runner-{row % 40}", log=job_logs.red(""))
    report = hub.sweep()
    assert len(asked_for(hub, "/logs")) == 1 and len(hub.requests) < 25
    assert verdicts(report).count("cancelled") == 249 and report["findings"] == []


def drifted(job, stage):
    finding = Finding.of("driver-drift", Verdict.DRIFT, "its driver is 1.19.1, and its file says 1.18.0", "update it")
    record = night(1, "drift", preflight=Verdict.DRIFT, findings=[finding], runner=job["runner_name"])
    job.record(replace(record, stage=stage))


def test_nor_do_they_on_a_host_that_has_drifted(hub):
    run = hub.workflow().run()
    run.job("tests (0)", "failure", minutes=60, log=TEST_FAILURE)
    for row in range(1, 40):
        drifted(run.job(f"tests ({row})", "cancelled", minutes=61, log=job_logs.red("")), "final")
    report = hub.sweep()
    assert len(asked_for(hub, "/logs")) == 1 and verdicts(report).count("cancelled") == 39
    assert [issue["title"].split(":")[1] for issue in hub.issues] == [" drift"]


def test_the_records_of_running_rows_are_read_once(hub):
    run = hub.workflow().run(hours_ago=0.2)
    for row in range(30):
        drifted(run.job(f"tests ({row})", "in_progress", runner=f"runner-{row}"), "preflight")
    first = hub.sweep()
    assert verdicts(first) == ["drift"] * 30
    assert hub.sweep()["jobs"] == first["jobs"] and asked_for(hub, "/zip") == hub.writes == []


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_row_that_was_known_to_have_drifted_can_still_hang(hub, has_ended):
    job = hub.workflow().run(hours_ago=0.2).job("tests", "in_progress")
    drifted(job, "preflight")
    assert verdicts(hub.sweep()) == ["drift"]
    if has_ended:
        job.become("cancelled", minutes=10, annotations=[TIMEOUT])
    else:
        job.record(night(1, "hung"))
    assert verdicts(hub.sweep()) == ["hung"]


def test_a_marked_job_is_not_read_again(hub):
    timed_out(hub.workflow())
    first = hub.sweep()
    assert hub.sweep()["jobs"] == first["jobs"] and asked_for(hub, "/annotations") == asked_for(hub, "/logs") == []


def test_a_red_night_is_read_once_and_what_follows_it_is_still_seen(hub):
    workflows = red_workflows(hub, hours_ago=9)
    hung = timed_out(hub.workflow("hangs"), 9)
    first = hub.sweep()
    second = hub.sweep()
    assert asked_for(hub, "/jobs") == hub.writes == []
    assert (verdicts(second), second["findings"]) == (verdicts(first), first["findings"])
    workflows[0].run(sha="b" * 40).job("tests", "cancelled", annotations=[TIMEOUT])
    hung.run.rerun(hours_ago=1).job()
    hub.sweep()
    assert len(asked_for(hub, "/jobs")) == 2 and states(hub) == ["closed", "open"]
    assert hub.statuses[-1]["sha"] == "b" * 40  # the note has moved to the newest commit
    hub.sweep()
    assert len(asked_for(hub, "/jobs")) <= 2 and hub.writes == []


@pytest.mark.parametrize(
    ("request_", "status"), [("POST .*/issues", 502), ("POST .*/issues", 403), ("GET .*/annotations", 403)]
)
def test_nothing_is_settled_before_it_is_marked(hub, request_, status):
    red_workflows(hub)
    timed_out(hub.workflow("hangs"))
    hub.fail(request_, status)
    hub.sweep(code=None)
    hub.heal()
    hub.sweep()
    assert states(hub) == ["open"]


def test_running_jobs_come_first(hub):
    red_workflows(hub, 12)
    last = hub.workflow("last")
    last.nights(40)
    last.run().job("tests", "in_progress")
    hub.quota = 24
    assert "hung" in verdicts(hub.sweep(code=3)) and len(hub.issues) == 1


def test_a_night_too_large_for_one_sweep_is_finished_by_the_next(hub, monkeypatch):
    monkeypatch.setattr(budget, "SWEEP_LIMIT", 70)
    monkeypatch.setattr(budget, "BAD_NIGHT", 30)
    for number in range(8):
        run = hub.workflow(f"w{number}").run()
        for name in "abcde":
            run.job(name, "failure", log=TEST_FAILURE)
    assert "rate-limit" in rules(hub.sweep(code=3)) and len(hub.requests) <= 70
    assert hub.sweep()["findings"] == []


def test_older_runs_that_had_to_wait_are_read_by_the_next_sweep(hub, monkeypatch):
    monkeypatch.setattr(budget, "BAD_NIGHT", 30)
    workflows = red_workflows(hub)
    for run in list(hub.runs.values()):
        run.job("soak", "skipped")
    timed_out(workflows[0], 9, "soak")
    assert rules(hub.sweep()) == ["not-reached"] and hub.issues == []
    assert hub.sweep()["verdict"] == "hung" and len(asked_for(hub, "/jobs")) == 2  # of that workflow alone


def test_marked_runs_that_go_on_are_read_in_turn_and_when_they_change(hub, monkeypatch):
    monkeypatch.setattr(budget, "LATER_SWEEP", 15)
    jobs = [hub.workflow(f"w{number}").run().job("tests", "queued") for number in range(22)]
    hub.check_out()
    hub.sweep()
    assert verdicts(hub.sweep()) == ["stuck-in-queue"] * 22 and 0 < len(asked_for(hub, "/jobs")) < 10
    for job in jobs:
        job.become("success")
    hub.sweep()
    assert states(hub) == ["closed"]


def test_a_matrix_that_has_timed_out_for_nights_is_read_once(hub):
    workflow = hub.workflow()
    for hours in (75, 51, 27, 3):
        run = workflow.run(hours_ago=hours)
        for row in range(30):
            run.job(f"tests ({row})", "cancelled", annotations=[TIMEOUT])
    read = []
    for _ in range(8):
        hub.sweep()
        read += [request.path for request in asked_for(hub, "/annotations")]
    assert len(read) == len(set(read)) == 4 * 30
    assert verdicts(hub.sweep()) == ["hung"] * 30 and asked_for(hub, "/annotations") == []


@pytest.mark.parametrize(("has_issues", "marked"), [(True, 10), (False, 16)])
def test_on_a_costly_night_statuses_give_way_to_issues_and_runs_take_turns(hub, monkeypatch, has_issues, marked):
    monkeypatch.setattr(budget, "STATUSES", 20)
    hub.has_issues, mended = has_issues, hub.workflow("mended")
    timed_out(mended, 9)
    hub.sweep()
    mended.run().job()
    for number in range(8):
        timed_out(hub.workflow(f"w{number}"), name="a").run.job("b", "cancelled", annotations=[TIMEOUT])
    hub.sweep()
    latest = {status["context"]: status["state"] for status in hub.statuses}
    assert list(latest.values()).count("failure") == marked and latest["ci-matrix / mended / tests"] == "success"
    assert all(f"ci-matrix / w{number} / a" in latest for number in range(8))


def test_statuses_do_not_give_way_to_issues_that_were_refused(hub, monkeypatch):
    monkeypatch.setattr(budget, "STATUSES", 0)
    for number in range(11):
        timed_out(hub.workflow(f"w{number}"))
    hub.fail("POST .*/issues", 403)
    hub.sweep()
    assert len(hub.statuses) == 11


def test_a_job_that_the_last_run_skipped_is_shown_as_it_last_ran(hub):
    workflow = hub.workflow()
    workflow.run(hours_ago=15).job("soak", "failure", log=TEST_FAILURE)
    workflow.run(hours_ago=9).job("soak")
    workflow.run().job("tests").run.job("soak", "skipped")
    assert verdicts(hub.sweep()) == ["passed", "passed"]
