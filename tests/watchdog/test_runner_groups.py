"""Quarantine and the check for busy runners, among groups, runners of one name and scale sets."""

import json

import pytest

from tests.support.cli import ci_matrix
from tests.support.github_server import RUNNER_TOKEN
from tests.watchdog.nights import OFF_THE_BUS, TEST_FAILURE, asked_for, lost_a_device, rules, states

IN_SERVICE, PULLED = ["gaudi2"], ["quarantined-gaudi2"]
NIGHTLY = "acme/fleet/.github/workflows/nightly.yml@refs/heads/main"
GROUPS = {
    "lab": {},
    "other": {},
    "closed": {"is_open": False},
    "releases": {"restricted_to_workflows": True, "selected_workflows": [NIGHTLY.replace("nightly", "release")]},
    "nightlies": {"restricted_to_workflows": True, "selected_workflows": [NIGHTLY]},
    "enterprise": {"inherited": True},
}


@pytest.fixture(autouse=True)
def groups(hub):
    """The organisation's groups, by name. None stands for the repository's own runners."""
    hub.env["CI_MATRIX_RUNNER_TOKEN"] = RUNNER_TOKEN
    hub.settings("quarantine: true")
    return {None: None} | {name: hub.group(name, **facts) for name, facts in GROUPS.items()}


def fault_on(hub, runner):
    return lost_a_device(hub.workflow().run(), runner=runner["name"]).ran_on(runner)


def hide_groups_of_runners(hub):
    for runner in hub.runners:
        del runner["runner_group_id"]  # GitHub's description does not require it


@pytest.mark.parametrize("is_group_listed", [True, False])
@pytest.mark.parametrize(
    ("own", "others", "labels"),
    [
        ("lab", "lab", PULLED),
        ("lab", "closed", IN_SERVICE),
        ("lab", "other", IN_SERVICE),
        ("lab", None, IN_SERVICE),
        (None, "lab", PULLED),
        (None, "enterprise", PULLED),
        (None, "closed", IN_SERVICE),
        (None, "releases", IN_SERVICE),
    ],
)
def test_a_runner_is_pulled_only_if_another_can_surely_stand_in(hub, groups, own, others, labels, is_group_listed):
    faulty = hub.runner("runner-x", group=groups[own])
    hub.runner("runner-y", group=groups[others])
    if not is_group_listed:
        hide_groups_of_runners(hub)
    fault_on(hub, faulty)
    hub.sweep()
    assert faulty.custom_labels == labels
    assert ("no other healthy runner" in hub.issues[0]["body"]) == (labels == IN_SERVICE)


@pytest.mark.parametrize("own", [None, "lab"])
def test_where_the_groups_are_refused_the_runner_stays_and_its_issue_says_why(hub, groups, own):
    faulty, _ = hub.runner("runner-x", group=groups[own]), hub.runner("runner-y", group=groups["lab"])
    hide_groups_of_runners(hub)
    fault_on(hub, faulty)
    hub.fail("GET .*/runner-groups", 403)
    hub.sweep()
    assert faulty.custom_labels == IN_SERVICE and "Self-hosted runners" in hub.issues[0]["body"].replace("\\", "")


@pytest.mark.parametrize(
    "failing", ["GET .*/runner-groups", "GET /orgs/.*/runners", "GET /repos/.*/runners", "GET .*/issues"]
)
def test_a_list_that_got_no_answer_leaves_the_decision_to_the_next_sweep(hub, groups, failing):
    faulty, _ = hub.runner("runner-x"), hub.runner("runner-y", group=groups["lab"])
    fault_on(hub, faulty)
    hub.fail(failing, 502)
    assert "quarantine" in json.dumps(hub.sweep(code=3)["findings"]) and faulty.custom_labels == IN_SERVICE
    hub.heal()
    hub.sweep()
    assert faulty.custom_labels == PULLED


@pytest.mark.parametrize("unread", ["runs/{run}/jobs", "jobs/{job}/logs"])
@pytest.mark.parametrize(("log", "labels"), [(OFF_THE_BUS, IN_SERVICE), (TEST_FAILURE, PULLED)], ids=["faulty", "well"])
def test_a_runner_whose_red_job_is_not_read_stands_in_for_none_until_it_is(hub, unread, log, labels):
    faulty, _ = hub.runner("runner-x"), hub.runner("runner-y")
    fault_on(hub, faulty)
    job = hub.workflow("other").run().job("tests", "failure", runner="runner-y", log=log)
    hub.fail("GET .*/" + unread.format(run=job["run_id"], job=job["id"]), 502)
    assert "quarantine runner-x" in json.dumps(hub.sweep(code=3)["findings"]) and faulty.custom_labels == IN_SERVICE
    hub.heal()
    hub.sweep()
    assert faulty.custom_labels == labels


def test_a_runner_that_has_passed_since_its_unread_job_can_stand_in(hub):
    faulty, _ = hub.runner("runner-x"), hub.runner("runner-y")
    fault_on(hub, faulty).run.job("more", runner="runner-y")
    job = hub.workflow("other").run(hours_ago=5).job("tests", "failure", runner="runner-y")
    hub.fail(f"GET .*/jobs/{job['id']}/logs", 502)
    hub.sweep(code=3)
    assert faulty.custom_labels == PULLED


@pytest.fixture
def twins(hub, groups):
    """The repository's runner-x and the organisation's, each with another runner beside it."""
    hub.runner("runner-y"), hub.runner("runner-z", group=groups["lab"])
    return hub.runner("runner-x"), hub.runner("runner-x", group=groups["lab"], id=77)


@pytest.mark.parametrize("which", [0, 1])
def test_of_two_runners_of_one_name_the_faulty_one_is_pulled_and_released(hub, tmp_path, twins, which):
    job = fault_on(hub, twins[which])
    hub.sweep()
    assert (twins[which].custom_labels, twins[1 - which].custom_labels) == (PULLED, IN_SERVICE)
    hub.workflows[job.run["workflow_id"]].run(hours_ago=1).job(runner="runner-y")
    hub.sweep()
    assert states(hub) == ["open"]
    assert ci_matrix(tmp_path, "quarantine", "runner-x", "--release", env=hub.env).code == 0
    hub.sweep()
    assert twins[which].custom_labels == IN_SERVICE and states(hub) == ["closed"]


@pytest.mark.parametrize(("passes_on", "state"), [(0, "open"), (1, "closed")])
def test_a_pass_on_another_runner_of_its_name_does_not_clear_a_faulty_one(hub, twins, passes_on, state):
    hub.settings("")
    job = fault_on(hub, twins[1])
    hub.sweep()
    hub.workflows[job.run["workflow_id"]].run(hours_ago=1).job().ran_on(twins[passes_on])
    hub.sweep()
    assert states(hub) == [state]


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda job, twins: job.update(runner_id=99), "no longer lists it"),
        (lambda job, twins: job.update(runner_id=None), "does not give its id"),
        (lambda job, twins: twins[1].update(id=twins[0]["id"]), "each have a runner of its name and id"),
    ],
    ids=["registered anew", "no id", "one id too"],
)
def test_a_runner_that_may_not_be_the_jobs_is_not_pulled(hub, twins, spoil, why):
    spoil(fault_on(hub, twins[0]), twins)
    hub.sweep()
    assert asked_for(hub, "/labels") == [] and why in hub.issues[0]["body"]


def test_a_namesake_is_not_pulled_for_a_runner_that_the_token_cannot_see(hub, twins):
    fault_on(hub, twins[1])
    hub.fail("GET /orgs", 403)
    assert "Self-hosted runners: write" in json.dumps(hub.sweep()["findings"]) and asked_for(hub, "/labels") == []


def test_the_command_asks_which_of_two_runners_of_one_name_is_meant(hub, tmp_path, twins):
    result = ci_matrix(tmp_path, "quarantine", "runner-x", env=hub.env)
    assert result.code == 2 and "the organisation's runner-x has the id 77" in result.err and hub.writes == []
    assert ci_matrix(tmp_path, "quarantine", "77", env=hub.env).code == 0
    assert [runner.custom_labels for runner in twins] == [IN_SERVICE, PULLED]


def test_the_command_pulls_no_namesake_while_a_list_gets_no_answer(hub, tmp_path, twins):
    hub.fail("GET /orgs", 502)
    assert ci_matrix(tmp_path, "quarantine", "runner-x", env=hub.env).code == 3 and hub.writes == []


def test_the_command_takes_a_number_for_a_name_before_an_id(hub, tmp_path, twins):
    named = hub.runner("77")
    ci_matrix(tmp_path, "quarantine", "77", env=hub.env)
    assert (named.custom_labels, twins[1].custom_labels) == (PULLED, IN_SERVICE)


@pytest.mark.parametrize(("own", "failing", "status"), [("lab", "GET .*/runner-groups", 403), (None, "GET /orgs", 502)])
def test_a_runner_whose_stand_in_is_seen_is_pulled_whatever_else_fails(hub, groups, own, failing, status):
    faulty, _ = hub.runner("runner-x", group=groups[own]), hub.runner("runner-y", group=groups[own])
    fault_on(hub, faulty)
    hub.fail(failing, status)
    hub.sweep()
    assert faulty.custom_labels == PULLED


def waiting(hub, labels=("self-hosted", "gaudi2"), group=None):
    """A job that has been in the queue for three hours."""
    workflow = hub.workflow()
    runs_on = json.dumps({"labels": list(labels)} | ({"group": group} if group else {}))
    hub.files[workflow["path"]] = hub.files[workflow["path"]].replace("[self-hosted, gaudi2]", runs_on)
    return workflow.run().job("tests", "queued", labels=labels)


def judged(report):
    (job,) = report["jobs"]
    return "suspected" if job["suspected"] else job["verdict"]


@pytest.mark.parametrize(
    ("asked", "busy_in", "expected"),
    [
        (None, "lab", "running"),
        (None, "enterprise", "running"),
        (None, "nightlies", "running"),
        (None, "closed", "stuck-in-queue"),
        (None, "releases", "stuck-in-queue"),
        ("Lab", "lab", "running"),
        ("org/lab", "lab", "running"),
        ("lab", "other", "stuck-in-queue"),
        ("lab", None, "stuck-in-queue"),
        ("${{ inputs.group }}", "other", "running"),
    ],
)
def test_only_a_busy_runner_that_is_open_to_a_job_excuses_its_wait(hub, groups, asked, busy_in, expected):
    waiting(hub, group=asked)
    hub.runner("ours", group=groups["lab"], status="offline")
    hub.runner("busy", group=groups[busy_in], busy=True)
    report = hub.sweep()
    assert judged(report) == expected and ("ours is offline" in report["jobs"][0]["reason"]) == (expected != "running")


@pytest.mark.parametrize(
    ("runner", "expected"),
    [
        ({"busy": True}, "running"),
        ({"busy": True, "labels": None}, "running"),
        ({"status": "offline"}, "stuck-in-queue"),
    ],
)
def test_a_job_that_asks_for_a_group_alone_is_judged_by_its_runners(hub, groups, runner, expected):
    waiting(hub, labels=(), group="lab")
    hub.runner(group=groups["lab"], **runner), hub.runner("elsewhere", group=groups["other"], busy=True)
    assert judged(hub.sweep()) == expected


def test_a_job_with_no_labels_whose_group_is_computed_is_only_suspected(hub, groups):
    waiting(hub, labels=(), group="${{ inputs.group }}")
    hub.runner(group=groups["other"], status="offline")
    assert judged(hub.sweep()) == "suspected"


@pytest.mark.parametrize("status", [403, 404, 502])
def test_where_the_groups_fail_a_busy_runner_may_be_open_to_the_job_and_that_is_said(hub, groups, status):
    waiting(hub)
    hub.runner(group=groups["closed"], busy=True)
    hub.fail("GET .*/runner-groups", status)
    report = hub.sweep()
    assert judged(report) == "running" and rules(report) == ["not-reached"]


def test_a_job_is_only_suspected_while_a_list_that_may_hold_its_runner_gets_no_answer(hub, groups):
    waiting(hub)
    hub.runner("old", status="offline"), hub.runner(group=groups["lab"], busy=True)
    hub.fail("GET /orgs/.*/runners", 502)
    assert [job["suspected"] for job in hub.sweep()["jobs"]] == [True]


def test_a_token_for_the_organisation_alone_still_tells_its_groups_apart(hub, groups):
    waiting(hub)
    hub.runner("ours", group=groups["lab"], status="offline"), hub.runner(group=groups["closed"], busy=True)
    hub.fail("GET /repos/.*/runners", 403)
    assert judged(hub.sweep()) == "stuck-in-queue"


@pytest.mark.parametrize(
    ("labels", "runner", "group", "expected"),
    [
        (["arc-gpu"], "arc-gpu-x7k2p-runner-9fj4d", "lab", "running"),
        (["arc-large"], "arc-large-runner-9fj4d", "lab", "running"),
        (["arc-gpu"], "arc-cpu-x7k2p-runner-9fj4d", "lab", "suspected"),
        (["arc-gpu"], None, None, "suspected"),
        (["self-hosted", "gpu"], "arc-x7k2p-runner-9fj4d", "lab", "suspected"),
        (["self-hosted", "gpu"], "arc-x7k2p-runner-9fj4d", "closed", "stuck-in-queue"),
    ],
)
def test_a_scale_set_is_not_taken_for_no_runner(hub, groups, labels, runner, group, expected):
    waiting(hub, labels)
    if runner:
        hub.runner(runner, None, group=groups[group], busy=True)
    report = hub.sweep()
    assert judged(report) == expected and ("not-reached" in rules(report)) == (expected == "suspected")
    assert ("no such runner" in report["jobs"][0]["reason"]) == (expected == "stuck-in-queue")


@pytest.mark.parametrize("labels", [("self-hosted", "gaudi2"), ()])
@pytest.mark.parametrize(("busy_in", "expected"), [("lab", "running"), ("other", "suspected")])
def test_without_a_token_only_work_in_the_jobs_own_group_excuses_its_wait(hub, groups, labels, busy_in, expected):
    del hub.env["CI_MATRIX_RUNNER_TOKEN"]
    waiting(hub, labels, group="lab")
    other = hub.workflow("pr", text="on: pull_request\njobs: {}").run(event="pull_request")
    other.job("tests", "in_progress").ran_on(hub.runner(group=groups[busy_in]))
    assert judged(hub.sweep()) == expected
