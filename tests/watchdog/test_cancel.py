"""How a cancel is asked for and remembered. test_decisions.py has when."""

from datetime import timedelta

import pytest

from tests.support.github_state import stamp
from tests.watchdog.nights import TIMEOUT, asked_for, rules


def hanging(hub, name="nightly"):
    workflow = hub.workflow(name)
    workflow.nights(40, 40, 40)
    return workflow.run().job("tests", "in_progress")


def cancels(hub, *flags):
    hub.sweep(*flags)
    return ["/".join(request.path.split("/")[-2:]) for request in asked_for(hub, "cancel")]


@pytest.mark.parametrize("has_issues", [True, False])
def test_a_cancel_is_asked_for_once_and_forced_once(hub, has_issues):
    run, hub.has_issues = hanging(hub)["run_id"], has_issues
    assert [cancels(hub, "--cancel") for _ in range(3)] == [[f"{run}/cancel"], [f"{run}/force-cancel"], []]


def test_the_key_turns_it_on_too(hub):
    workflow = hub.workflow()
    workflow.nights(50, 50, 50)  # it takes all three to call it hung, so the first sweep has all the evidence too
    run = workflow.run().job("tests", "in_progress")["run_id"]
    assert cancels(hub) == []
    hub.settings("cancel: true")
    assert cancels(hub) == [f"{run}/cancel"]


def test_one_runs_cancel_does_not_force_anothers(hub):
    first = hanging(hub, "first")["run_id"]
    hub.sweep("--cancel")
    second = hanging(hub, "second")["run_id"]
    assert cancels(hub, "--cancel") == [f"{first}/force-cancel", f"{second}/cancel"]


def test_a_new_attempt_is_asked_before_it_is_forced(hub):
    job = hanging(hub)
    hub.sweep("--cancel")
    job.become("cancelled", minutes=10, annotations=[TIMEOUT]).run.rerun(hours_ago=2.5).job("tests", "in_progress")
    assert cancels(hub, "--cancel") == [f"{job['run_id']}/cancel"]


@pytest.mark.parametrize(
    ("status", "told", "then"), [(409, [], "force-cancel"), (403, ["missing-permission"], "cancel")]
)
def test_a_cancel_that_github_refuses(hub, status, told, then):
    run = hanging(hub)["run_id"]
    hub.fail("POST .*/cancel", status, times=1)
    assert rules(hub.sweep("--cancel")) == ["overdue", *told]
    assert cancels(hub, "--cancel") == [f"{run}/{then}"]


def with_steps(job, *steps):
    """Each is a name, a conclusion, and the minute of the job at which it began."""
    job["steps"] = [
        {"number": number, "name": name, "status": "completed" if end else "in_progress", "conclusion": end}
        | {"started_at": stamp(job.run.start + timedelta(minutes=minute))}
        for number, (name, end, minute) in enumerate(steps, 1)
    ]


@pytest.mark.parametrize(
    ("earlier", "tonight", "verdict", "is_cancelled"),
    [
        (("Test 1.19", "success", 1), ("Test 1.20", None, 1), "hung", True),
        (("Test", "success", 1), ("Test", None, 130), "hung", True),
        (("Test", "success", 1), ("Test", None, 140), "running", False),
        (("Test", "skipped", 1), ("Test", None, 1), "running", False),
        (("Test", "success", 1), ("Soak", None, 1), "hung", False),
    ],
    ids=["a new version", "long in its step", "has just moved on", "passes that did nothing", "a new step"],
)
def test_earlier_passes_count_only_for_the_step_that_they_ran(hub, earlier, tonight, verdict, is_cancelled):
    workflow = hub.workflow()
    for job in workflow.nights(20, 20, 20):
        with_steps(job, ("Set up job", "success", 0), earlier)
    with_steps(workflow.run(hours_ago=3).job("tests", "in_progress"), ("Set up job", "success", 0), tonight)
    assert (hub.sweep("--cancel")["verdict"], bool(asked_for(hub, "cancel"))) == (verdict, is_cancelled)
