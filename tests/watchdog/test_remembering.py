"""What a sweep makes of what earlier sweeps left on GitHub."""

import pytest

from ci_matrix.github import budget
from tests.support.github_server import RUNNER_TOKEN
from tests.watchdog.nights import asked_for, lost_a_device, timed_out


@pytest.mark.parametrize("has_issues", [True, False])
def test_a_released_runner_is_not_quarantined_again_for_the_same_fault(hub, has_issues):
    hub.has_issues, hub.env["CI_MATRIX_RUNNER_TOKEN"] = has_issues, RUNNER_TOKEN
    hub.settings("quarantine: true")
    runner, _ = hub.runner("runner-x"), hub.runner("runner-y")
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert runner.custom_labels == ["quarantined-gaudi2"]
    runner.set_labels(["gaudi2"])
    for issue in hub.issues:
        issue["state"] = "closed"
        hub.statuses.clear()  # so that the issue alone remembers
    hub.sweep()
    assert runner.custom_labels == ["gaudi2"]


def test_an_issue_that_a_person_closed_costs_no_more_reading(hub):
    workflow = hub.workflow()
    timed_out(workflow, 9)
    hub.sweep()
    hub.issues[0]["state"] = "closed"
    assert hub.sweep()["verdict"] == "hung" and asked_for(hub, "/annotations") == hub.writes == []


@pytest.mark.parametrize("issue", ["open", "closed", "off"])
def test_a_pass_lifts_the_mark_whatever_became_of_the_issue(hub, issue):
    hub.has_issues, workflow = issue != "off", hub.workflow()
    timed_out(workflow, 9)
    hub.sweep()
    for each in hub.issues:
        each["state"] = issue
    workflow.run().job()
    hub.sweep()
    assert [status["state"] for status in hub.statuses] == ["failure", "success"]


def test_an_earlier_pass_on_the_same_commit_lifts_no_mark(hub):
    workflow = hub.workflow()
    timed_out(workflow, 9)
    hub.sweep()
    run = workflow.run(hours_ago=30)
    run.job().run.job("other", "failure")
    hub.sweep()
    assert [status["state"] for status in hub.statuses] == ["failure"]


def test_once_an_issue_is_over_green_runs_are_not_read(hub, monkeypatch):
    monkeypatch.setattr(budget, "QUIET_NIGHT", 0)  # as in a repository with no requests to spare
    workflow = hub.workflow()
    timed_out(workflow, 24 * 9)
    hub.sweep()
    workflow.run().job()
    hub.sweep()
    hub.sweep()
    assert asked_for(hub, "/jobs") == []
