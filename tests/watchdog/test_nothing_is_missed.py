import pytest

from tests.support import job_logs
from tests.support.github_state import ago
from tests.watchdog.nights import (
    CHORE,
    OFF_THE_BUS,
    TEST_FAILURE,
    TIMEOUT,
    mismatched,
    rules,
    states,
    timed_out,
    verdicts,
)

DISPATCHED = "on: workflow_dispatch\njobs:\n  tests: {runs-on: [self-hosted, gaudi2], steps: [{run: pytest}]}\n"


def test_a_hung_run_among_queued_ones(hub):
    workflow = hub.workflow()
    workflow.nights(40, 40, 40)
    for hours in range(1, 12):
        run = workflow.run(hours_ago=hours)
        run.job("tests", "in_progress" if hours == 6 else "queued")
        run["status"] = "queued"
    assert sorted(set(verdicts(hub.sweep())) - {"passed"}) == ["hung", "running"] and len(hub.issues) == 1


@pytest.mark.parametrize("newer_runs", [1, 4])
def test_a_timeout_behind_runs_that_skip_the_job(hub, newer_runs):
    workflow = hub.workflow()
    timed_out(workflow, 9, "soak")
    for hours in range(1, newer_runs + 1):
        run = workflow.run(hours_ago=hours)
        run.job("quick")
        run.job("soak", "skipped")
    assert hub.sweep()["verdict"] == "hung" and states(hub) == ["open"]


def test_a_timeout_behind_an_ordinary_failure(hub):
    workflow = hub.workflow()
    timed_out(workflow, 9)
    workflow.run().job("tests", "failure", log=TEST_FAILURE)
    assert verdicts(hub.sweep()) == ["hung", "failed"] and states(hub) == ["open"]


def test_a_timeout_that_a_later_night_got_past_is_no_news(hub):
    workflow = hub.workflow()
    timed_out(workflow, 27)
    workflow.run(hours_ago=9).job()
    workflow.run().job("tests", "failure", log=TEST_FAILURE)
    assert verdicts(hub.sweep()) == ["failed"] and hub.writes == []


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_hang_before_a_passing_rerun_leaves_a_trace(hub, is_partial):
    job = timed_out(hub.workflow())
    job.run.job("other")
    job.run.rerun(hours_ago=1, only=[job] * is_partial).job()
    report = hub.sweep()
    assert report["verdict"] == "passed" and verdicts(report).count("hung") == 1
    assert [finding["level"] for finding in report["findings"]] == ["warning"]
    assert states(hub) == ["closed"] and "it passed when it was run again" in hub.issues[0]["body"]
    assert hub.statuses == []
    assert verdicts(hub.sweep()) == verdicts(report) and hub.writes == []


def test_a_large_matrix_leaves_requests_for_the_other_workflows(hub):
    hub.check_replies = False
    run = hub.workflow("large").run()
    for row in range(250):
        run.job(f"tests ({row})", "failure", minutes=1 + row, runner=f"runner-{row}", log=TEST_FAILURE)
    for number in range(5):
        timed_out(hub.workflow(f"small-{number}"))
    hub.quota = 60
    hub.sweep(code=3)
    assert len(hub.issues) == 5


def test_each_cause_in_a_large_matrix_is_found_and_keeps_to_its_own_rows(hub):
    hub.check_replies = False
    run, releases = hub.workflow().run(), ("1.18.0", "1.19.0", "1.20.0", "1.21.0", "1.22.0")
    for release in releases:
        for shard in range(50):
            if release in releases[3:]:
                mismatched(run, f"tests ({release}, {shard})", release)
            else:
                log = OFF_THE_BUS if release == releases[0] else TEST_FAILURE
                run.job(f"tests ({release}, {shard})", "failure", minutes=1, log=log)
    found = {(job["name"][7:13], job["verdict"]) for job in hub.sweep()["jobs"]}
    assert found == set(zip(releases, ("runner-fault", "failed", "failed", "mismatch", "mismatch"), strict=True))
    assert len(hub.issues) == 3 and len(hub.requests) < 250
    assert all("not read; it ended like the others" in issue["body"] for issue in hub.issues)


def test_a_timeout_among_rows_that_fail_fast_cancelled(hub):
    run = hub.workflow().run()
    run.job("tests (first)", "failure", minutes=100, log=TEST_FAILURE)
    for row in range(30):
        run.job(f"tests ({row})", "cancelled", minutes=101, log=job_logs.red(""))
    run.job("tests (slow)", "cancelled", minutes=102, annotations=[TIMEOUT])
    assert verdicts(hub.sweep()).count("hung") == 1


@pytest.mark.parametrize("event", ["workflow_dispatch", "repository_dispatch", "workflow_run"])
def test_a_nightly_with_no_cron_is_watched_once_it_is_included(hub, event):
    workflow = hub.workflow("gaudi-nightly", text=DISPATCHED)
    workflow.run(event=event).job("tests", "cancelled", annotations=[TIMEOUT])
    workflow.run(event="pull_request", hours_ago=1).job("other", "cancelled", annotations=[TIMEOUT])
    assert verdicts(hub.sweep()) == []
    hub.settings("include: ['gaudi-*.yml']")
    assert verdicts(hub.sweep()) == ["hung"] and states(hub) == ["open"]


def test_including_a_called_workflow_includes_its_caller(hub):
    hub.workflow("called", text=DISPATCHED.replace("workflow_dispatch", "workflow_call"))
    caller = hub.workflow("caller", text="on: workflow_dispatch\njobs:\n  a: {uses: ./.github/workflows/called.yml}\n")
    caller.run(event="workflow_dispatch").job("a / tests", "cancelled", annotations=[TIMEOUT])
    hub.check_out()
    hub.settings("include: [called.yml]")
    report = hub.sweep()
    assert (verdicts(report), rules(report)) == (["hung"], ["job-timeout"])


def test_an_included_workflow_is_found_behind_busier_ones(hub):
    hub.check_replies = False
    hub.workflow("rare", text=CHORE).run(event="push", hours_ago=9).job("tests", "cancelled", annotations=[TIMEOUT])
    busy = hub.workflow("busy", text="on: push\njobs: {}")
    for _ in range(100):
        busy.run(hours_ago=1, event="push")
    hub.settings("include: [rare.yml]")
    assert "hung" in verdicts(hub.sweep())


def test_an_included_workflow_that_never_ran_is_named(hub):
    hub.workflow(text=DISPATCHED)
    hub.settings("include: [nightly.yml]")
    assert rules(hub.sweep()) == ["no-runs"]


@pytest.mark.parametrize(
    ("warned_of", "conclusion", "verdict"),
    [
        ("runner-fault", "failure", "runner-fault"),
        ("mismatch", "cancelled", "mismatch"),
        ("mismatch", "success", "passed"),
        ("hung", "cancelled", "hung"),
        ("hung", "failure", "failed"),
    ],
)
def test_what_the_hook_only_warned_of_counts_if_the_jobs_end_bears_it_out(hub, warned_of, conclusion, verdict):
    warning = {"annotation_level": "warning", "title": f"ci-matrix: {warned_of} (a-rule)", "message": "it was seen"}
    hub.workflow().run().job("tests", conclusion, annotations=[warning])
    assert verdicts(hub.sweep()) == [verdict]


@pytest.mark.parametrize(("is_private", "days", "warnings"), [(False, 50, 1), (False, 49, 0), (True, 70, 0)])
def test_it_warns_before_github_disables_an_idle_repositorys_schedules(hub, is_private, days, warnings):
    hub.private, hub.pushed_at = is_private, ago(days=days)
    hub.workflow().run().job()
    assert rules(hub.sweep()) == ["schedules-ending"] * warnings


def test_a_workflow_that_the_repositorys_lists_do_not_reach(hub):
    timed_out(hub.workflow())
    hub.fail(r"GET /repos/acme/fleet/actions/runs\?", 404)
    assert hub.sweep()["verdict"] == "hung"
