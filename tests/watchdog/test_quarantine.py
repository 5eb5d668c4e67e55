import json

import pytest

from tests.support.cli import ci_matrix
from tests.support.github_server import RUNNER_TOKEN
from tests.watchdog.nights import LOST, OFF_THE_BUS, asked_for, lost_a_device, mismatched, states, timed_out

LABELS = ["gaudi2", "Rack 7"]
RENAMED = ["quarantined-gaudi2", "quarantined-Rack 7"]


@pytest.fixture
def quarantine(hub, tmp_path):
    hub.env["CI_MATRIX_RUNNER_TOKEN"] = RUNNER_TOKEN
    return lambda *arguments: ci_matrix(tmp_path, "quarantine", *arguments, env=hub.env)


@pytest.fixture
def faulty(hub, quarantine):
    """One of two runners, under a watchdog that may quarantine."""
    hub.settings("quarantine: true")
    hub.runner("runner-y", LABELS)
    return hub.runner("runner-x", LABELS)


@pytest.mark.parametrize("organisation", [False, True])
def test_the_command_renames_the_labels_and_release_restores_them(hub, quarantine, organisation):
    runner = hub.runner("Runner-X", LABELS, organisation=organisation)
    hub.fail("GET /repos/.*/runners" if organisation else "GET /orgs/", 403)
    for flags, labels in (((), RENAMED), (("--release",), LABELS)):
        for writes in (1, 0):
            hub.requests.clear()
            result = quarantine("runner-x", *flags)
            assert (result.code, runner.custom_labels, len(hub.writes)) == (0, labels, writes)
        assert "nothing was changed" in result.out


@pytest.mark.parametrize("took_effect", [False, True])
def test_release_is_exact_after_an_interruption(hub, quarantine, took_effect):
    runner = hub.runner("runner-x", LABELS)
    hub.fail("PUT", 0, times=1, took_effect=took_effect)
    assert quarantine("runner-x").code == 3
    assert quarantine("runner-x", "--release").code == 0 and runner.custom_labels == LABELS


def test_release_keeps_a_label_that_was_added_meanwhile(hub, quarantine):
    runner = hub.runner("runner-x", [*RENAMED, "debug", "gaudi2"])
    quarantine("runner-x", "--release")
    assert runner.custom_labels == [*LABELS, "debug"]


@pytest.mark.parametrize(
    ("name", "fault", "code", "words"),
    [
        ("runner-z", None, 2, "runner-x"),
        ("bare", None, 2, "only GitHub's default labels"),
        ("runner-x", "PUT", 3, "Administration: write"),
        ("runner-x", "GET", 3, "CI_MATRIX_RUNNER_TOKEN"),
        ("runner-z", "GET /orgs", 3, "Self-hosted runners: write"),
    ],
)
def test_the_command_says_why_it_cannot(hub, quarantine, name, fault, code, words):
    runner, _ = hub.runner("runner-x", LABELS), hub.runner("bare", [])
    if fault:
        hub.fail(fault, 403)
    result = quarantine(name)
    assert (result.code, runner.custom_labels) == (code, LABELS) and words in result.err


def test_the_command_needs_its_own_token(hub, tmp_path):
    result = ci_matrix(tmp_path, "quarantine", "runner-x", env=hub.env)
    assert result.code == 2 and "CI_MATRIX_RUNNER_TOKEN is not set" in result.err and hub.requests == []


HOOK = {"annotation_level": "failure", "title": "ci-matrix: runner-fault (device-count)", "message": "7 of 8 answer"}


@pytest.mark.parametrize(
    ("go_wrong", "labels"),
    [
        (lambda w: lost_a_device(w.run()), RENAMED),
        (lambda w: w.run().job("tests", "failure", annotations=[LOST]), LABELS),
        (lambda w: w.run().job("tests", "failure", annotations=[HOOK]), RENAMED),
        (lambda w: w.run().job("tests", "failure", log=OFF_THE_BUS), LABELS),
        (lambda w: mismatched(w.run()), LABELS),
        (timed_out, LABELS),
        (lambda w: lost_a_device(w.run(hours_ago=26)), LABELS),
        (lambda w: w.run(event="workflow_run").job("tests", "failure", annotations=[HOOK]), LABELS),
        (lambda w: w.run(event="push", fork="else/fleet").job("tests", "failure", annotations=[HOOK]), LABELS),
        (lambda w: (lost_a_device(w.run(hours_ago=5)), w.run().job()), LABELS),
    ],
    ids=["record", "lost", "hook", "log", "mismatch", "hang", "yesterday", "after a fork's", "a fork's", "mended"],
)
def test_a_sweep_quarantines_only_on_a_sure_fault(hub, faulty, go_wrong, labels):
    hub.settings("quarantine: true, include: [nightly.yml]")
    go_wrong(hub.workflow())
    hub.sweep()
    assert faulty.custom_labels == labels


def test_it_is_off_by_default(hub, faulty):
    hub.settings("")
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert faulty.custom_labels == LABELS and asked_for(hub, "rerun") == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda hub, other: other.update(status="offline"),
        lambda hub, other: other.set_labels(RENAMED),
        lambda hub, other: other.set_labels(["gaudi2"]),
        lambda hub, other: lost_a_device(hub.workflow("second").run(), runner="runner-y"),
        lambda hub, other: hub.workflow("second").run().job("tests", "failure", runner="runner-y", log=OFF_THE_BUS),
    ],
    ids=["offline", "quarantined", "lacks a label", "faulty too", "suspect"],
)
def test_the_last_healthy_runner_of_a_label_stays(hub, faulty, spoil):
    lost_a_device(hub.workflow().run())
    spoil(hub, hub.runners[0])
    hub.sweep()
    assert asked_for(hub, "/labels") == [] and "no other healthy runner" in json.dumps(hub.issues)


@pytest.mark.parametrize("has_issues", [True, False])
def test_a_released_runner_is_not_taken_again_for_the_same_fault(hub, faulty, quarantine, has_issues):
    hub.has_issues = has_issues
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert faulty.custom_labels == RENAMED
    quarantine("runner-x", "--release")
    hub.sweep()
    assert faulty.custom_labels == LABELS and states(hub) == ["open"] * has_issues


def test_a_runner_that_github_no_longer_lists(hub, faulty):
    lost_a_device(hub.workflow().run(), runner="ephemeral-7")
    hub.sweep()
    assert asked_for(hub, "/labels") == [] and "no longer lists it" in hub.issues[0]["body"]


def test_the_issue_stays_open_for_as_long_as_the_runner_is_out_of_service(hub, faulty):
    workflow = hub.workflow()
    lost_a_device(workflow.run(hours_ago=1))
    taken_before = workflow.run(hours_ago=0.5).job("tests", "in_progress")
    hub.sweep()
    taken_before.become("success", minutes=20)
    hub.sweep()
    assert faulty.custom_labels == RENAMED and states(hub) == ["open"]


def test_each_runners_issue_tells_only_what_was_done_to_it(hub, faulty):
    hub.runner("runner-z", ["h100"])
    lost_a_device(hub.workflow("first").run())
    lost_a_device(hub.workflow("second").run(), runner="runner-z", labels=["h100"])
    hub.sweep()
    told = {each["title"][-1]: ("has quarantined" in each["body"], "left in" in each["body"]) for each in hub.issues}
    assert told == {"x": (True, False), "z": (False, True)}


def test_a_runner_that_has_passed_since_its_fault_counts_as_healthy(hub, faulty):
    other = hub.workflow("other")
    other.run(hours_ago=9).job("tests", "failure", runner="runner-y", log=OFF_THE_BUS)
    hub.sweep()
    other.run().job(runner="runner-y")
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert faulty.custom_labels == RENAMED


def test_a_runner_with_only_default_labels_is_not_said_to_be_quarantined(hub, faulty):
    faulty.set_labels([])
    lost_a_device(hub.workflow().run(), labels=["self-hosted"])
    hub.sweep()
    assert asked_for(hub, "/labels") == [] and "left in service" in hub.issues[0]["body"]


def test_a_runner_that_a_person_has_quarantined_is_left_as_it_is(hub, faulty):
    faulty.set_labels(RENAMED)
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert asked_for(hub, "/labels") == [] and "--release" in hub.issues[0]["body"]


def test_a_quarantined_runner_that_is_removed_is_not_waited_for(hub, faulty):
    workflow = hub.workflow()
    lost_a_device(workflow.run(hours_ago=9))
    hub.sweep()
    hub.runners.remove(faulty)
    workflow.run().job(runner="runner-y")
    hub.sweep()
    assert states(hub) == ["closed"]


def test_a_runner_that_was_never_quarantined_is_not_taken_for_released(hub, faulty):
    workflow = hub.workflow()
    workflow.run(hours_ago=9).job("tests", "failure", log=OFF_THE_BUS)
    hub.sweep()
    workflow.run().job(runner="runner-y")
    hub.sweep()
    assert states(hub) == ["open"] and "What was done" not in hub.issues[0]["body"]


def test_a_faulty_runner_is_not_healthy_because_its_job_was_renamed(hub, faulty):
    renamed = hub.workflow("renamed")
    lost_a_device(renamed.run(hours_ago=5), "old name", runner="runner-y")
    renamed.run().job("new name", runner="runner-z")
    lost_a_device(hub.workflow().run())
    hub.sweep()
    assert faulty.custom_labels == LABELS
