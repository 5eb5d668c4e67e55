from dataclasses import replace

import pytest

from tests.support import job_logs
from tests.support.cli import write_files
from tests.support.github_server import RUNNER_TOKEN
from tests.support.github_state import ago, stamp
from tests.support.records import night
from tests.watchdog.nights import (
    CHORE,
    TEST_FAILURE,
    TIMEOUT,
    asked_for,
    lost_a_device,
    mismatched,
    states,
    timed_out,
    verdicts,
)


@pytest.mark.parametrize("skipped", ["tests (a)", "tests", "tests (${{ matrix.kind }})"])
def test_a_skipped_job_has_not_recovered(hub, skipped):
    workflow = hub.workflow()
    timed_out(workflow, 9, "tests (a)")
    hub.sweep()
    run = workflow.run()
    run.job("decide")
    run.job(skipped, "skipped")
    hub.sweep()
    assert states(hub) == ["open"] and hub.writes == []


def test_a_green_night_on_which_the_device_never_started_is_no_recovery(hub):
    workflow = hub.workflow()
    log = job_logs.green("UserWarning: The NVIDIA driver on your system is too old\n=== 90 skipped in 2s ===")
    for hours in (9, 3):
        workflow.run(hours_ago=hours).job(log=log)
        hub.sweep()
    assert states(hub) == ["open"]


def test_a_pass_on_another_runner_does_not_mend_a_broken_one(hub):
    workflow = hub.workflow()
    lost_a_device(workflow.run(hours_ago=9))
    for hours, runner, state in ((None, None, "open"), (6, "runner-y", "open"), (3, "runner-x", "closed")):
        if hours:
            workflow.run(hours_ago=hours).job(runner=runner)
        hub.sweep()
        assert states(hub) == [state]


def test_what_died_months_ago_is_only_listed(hub, tmp_path):
    timed_out(hub.workflow("stopped"), 24 * 100)
    hub.workflow("disabled", state="disabled_inactivity", updated_at=stamp(ago(days=90)))
    hub.env["GITHUB_STEP_SUMMARY"] = str(tmp_path / "summary")
    report = hub.sweep()
    assert sorted(verdicts(report)) == ["disabled", "hung", "missed"] and report["findings"] == hub.writes == []
    assert (tmp_path / "summary").read_text().count("long ago") == 3


@pytest.mark.parametrize("has_checkout", [True, False])
def test_a_chore_on_a_hosted_runner_is_left_alone(hub, has_checkout):
    chore = hub.workflow("stale-issues", text=CHORE.replace("0 0 30 2 *", "0 * * * *"))
    hosted = {"labels": ["ubuntu-latest"], "runner": "GitHub Actions 7"}
    for hours in (99, 75, 51):
        chore.run(hours_ago=hours).job(minutes=2, **hosted)
    chore.run(hours_ago=30).job("tests", "in_progress", **hosted)
    if has_checkout:
        hub.check_out()
    assert verdicts(hub.sweep("--cancel")) == hub.writes == []
    hub.settings("include: [stale-issues.yml]")
    assert hub.sweep()["verdict"] == "hung"


def test_a_hosted_job_that_calls_a_self_hosted_one_is_watched(hub):
    hub.workflow("called", text="on: workflow_call\njobs:\n  tests: {runs-on: gpu-8, steps: [{run: pytest}]}\n")
    timed_out(hub.workflow(text=CHORE + "  more: {uses: ./.github/workflows/called.yml}\n"))
    hub.check_out()
    assert "hung" in verdicts(hub.sweep())


def test_an_excluded_workflow_is_dropped_and_its_issue_closed(hub):
    timed_out(hub.workflow("experiment"))
    hub.sweep()
    hub.settings("include: ['*'], exclude: ['exp*']")
    assert verdicts(hub.sweep()) == [] and states(hub) == ["closed"]


@pytest.mark.parametrize("broken", ["ci-matrix.yaml", "runners/x.yaml"])
def test_a_slip_in_a_file_closes_no_issue_and_cancels_nothing_excluded(hub, tmp_path, broken):
    included = hub.workflow("included", text=CHORE)
    timed_out(included)
    excluded = hub.workflow("excluded")
    excluded.nights(40, 40, 40)
    excluded.run().job("tests", "in_progress")
    hub.check_out()
    hub.settings("include: [included.yml], exclude: [excluded.yml]")
    hub.sweep()
    write_files(tmp_path, {broken: "watchdog: ["})
    hub.sweep("--cancel")
    assert states(hub)[0] == "open" and not asked_for(hub, "cancel")


def test_a_sweep_with_no_checkout_keeps_an_included_workflows_issue(hub, tmp_path):
    workflow = hub.workflow(text="on: workflow_dispatch\njobs: {}")
    workflow.run(event="workflow_dispatch").job("tests", "cancelled", annotations=[TIMEOUT])
    hub.settings("include: [nightly.yml]")
    hub.sweep()
    (tmp_path / "ci-matrix.yaml").unlink()
    hub.sweep()
    assert states(hub) == ["open"]


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ({"state": "in_progress"}, "running"),
        ({"state": "success", "minutes": 170}, "running"),
        ({"state": "in_progress", "labels": ["self-hosted", "gaudi2", "large"]}, "running"),
        ({"state": "in_progress", "labels": ["self-hosted"]}, "running"),  # the same machine, by last night's run
        ({"state": "in_progress", "labels": ["gaudi2"], "runner": "runner-y"}, "running"),
        ({"state": "in_progress", "labels": ["self-hosted", "h100"], "runner": "h100-1"}, "stuck-in-queue"),
        ({"state": "success", "minutes": 10}, "stuck-in-queue"),
    ],
)
def test_a_job_behind_pull_requests_is_not_stuck(hub, other, verdict):
    nightly, busy = hub.workflow(), hub.workflow("pr", text="on: pull_request\njobs: {}")
    nightly.nights(40)
    waiting = nightly.run().job("tests", "queued")
    for _ in range(8):
        busy.run(hours_ago=0.5, event="pull_request").job("tests", "queued")
    busy.run(event="pull_request").job("tests", **other)
    assert [job["verdict"] for job in hub.sweep()["jobs"] if job["job_id"] == waiting["id"]] == [verdict]


def test_a_job_behind_an_old_run_that_reads_queued_is_not_stuck(hub):
    hub.check_replies = False
    hub.workflow().run().job("tests", "queued")
    busy = hub.workflow("pr", text="on: pull_request\njobs: {}")
    old = busy.run(hours_ago=4, event="pull_request")
    old.job("tests", "in_progress").run["status"] = "queued"
    for _ in range(100):
        busy.run(hours_ago=1, event="pull_request").job("lint", minutes=1, labels=["ubuntu-latest"], runner="hosted")
    assert verdicts(hub.sweep()) == ["running"]


@pytest.mark.parametrize(
    ("was", "becomes", "status"),
    [("queued", "in_progress", ("success", "withdrawn")), ("in_progress", "failure", ("failure", "failed"))],
)
def test_a_mark_by_the_clock_is_lifted_when_the_job_moves_on(hub, was, becomes, status):
    workflow = hub.workflow()
    workflow.nights(40)
    job = workflow.run().job("tests", was)
    hub.sweep()
    job.run.start = ago(hours=0.5) if was == "queued" else job.run.start
    job.become(becomes, minutes=175, log=TEST_FAILURE)
    hub.sweep()
    assert states(hub) == ["closed"]
    assert [(each["state"], each["description"].partition(":")[0]) for each in hub.statuses[1:]] == [status]
    hub.sweep()
    assert hub.writes == []


@pytest.mark.parametrize(("is_busy", "verdict"), [(True, "running"), (False, "stuck-in-queue")])
def test_a_runner_token_shows_the_work_of_other_repositories(hub, is_busy, verdict):
    hub.workflow().run().job("tests", "queued")
    hub.runner(organisation=True)["busy"] = is_busy
    hub.env["CI_MATRIX_RUNNER_TOKEN"] = RUNNER_TOKEN
    assert verdicts(hub.sweep()) == [verdict]


@pytest.mark.parametrize(
    ("event", "preflight", "passes", "verdict", "cancels"),
    [
        ("schedule", None, 3, "hung", 1),
        ("schedule", None, 2, "hung", 0),
        ("schedule", "passed", 3, "hung", 0),
        ("schedule", "mismatch", 3, "mismatch", 1),
        ("workflow_dispatch", None, 3, "hung", 0),
        ("workflow_dispatch", "passed", 3, "running", 0),
    ],
)
def test_a_long_run_is_cancelled_only_on_sure_evidence(hub, event, preflight, passes, verdict, cancels):
    workflow = hub.workflow(cron="0 0 30 2 *", updated_at=stamp(ago(days=1)))
    workflow.nights(*[40] * passes)
    job = workflow.run(hours_ago=8, event=event).job("tests", "in_progress")
    if preflight:
        job.record(replace(night(1, preflight), stage="preflight", guarded=True))
    assert (hub.sweep("--cancel")["verdict"], len(asked_for(hub, "cancel"))) == (verdict, cancels)


@pytest.mark.parametrize(
    ("event", "conclusion", "state"),
    [
        ("schedule", "success", "closed"),
        ("schedule", "failure", "closed"),
        ("schedule", "cancelled", "open"),
        ("workflow_dispatch", "success", "open"),
    ],
)
def test_an_issue_closes_when_a_whole_night_lacks_its_job(hub, event, conclusion, state):
    workflow = hub.workflow()
    timed_out(workflow, 9, "old name")
    hub.sweep()
    workflow.run(event=event).job("new name", conclusion, log=TEST_FAILURE)
    hub.sweep()
    assert states(hub) == [state]


@pytest.mark.parametrize(
    ("change", "state"),
    [
        (lambda hub, workflow: hub.workflows.pop(workflow["id"]), "closed"),
        (lambda hub, workflow: workflow.update(state="deleted"), "closed"),
        (lambda hub, workflow: workflow.update(state="disabled_manually"), "closed"),
        (lambda hub, workflow: hub.files.pop(workflow["path"]), "closed"),
        (lambda hub, workflow: hub.files.update({workflow["path"]: "on: push\njobs: {}"}), "closed"),
        (lambda hub, workflow: hub.files.update({workflow["path"]: "on: ["}), "open"),
        (lambda hub, workflow: workflow.update(name="renamed"), "open"),
    ],
    ids=["unlisted", "deleted", "disabled", "file gone", "no cron", "a slip in it", "its name"],
)
@pytest.mark.parametrize("has_checkout", [True, False])
def test_an_issue_closes_when_its_workflow_is_gone(hub, change, state, has_checkout):
    hub.workflow("other").run().job()
    workflow = hub.workflow()
    mismatched(workflow.run())
    hub.sweep()
    change(hub, workflow)
    if has_checkout:
        hub.check_out()
    hub.sweep()
    assert states(hub) == [state]


@pytest.mark.parametrize(("request_", "status"), [("GET .*/contents", 403), ("GET .*/jobs", 502), ("GET .*/logs", 502)])
def test_what_could_not_be_read_closes_nothing(hub, request_, status):
    workflow = hub.workflow()
    timed_out(workflow, 40)
    hub.sweep()
    workflow.run(hours_ago=30).job("tests", "failure" if "contents" in request_ else "success")
    hub.fail(request_, status)
    hub.sweep(code=None)
    assert states(hub)[0] == "open"
