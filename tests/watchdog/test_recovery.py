"""Each condition for calling an occurrence over, and so for closing its issue."""

import pytest

from ci_matrix.watchdog.occurrences import Action, Outcome
from ci_matrix.watchdog.recovery import Recovery, is_over
from ci_matrix.watchdog.watchlist import Dropped
from tests.watchdog.plain_data import NOW, before, case, compared, job, occurrence, run, watched


def outcome(of, *cases, **workflow):
    found = Recovery([watched(*cases, **workflow)]).updated(of).outcome
    return found and found.value


def night(verdict, conclusion="failure", hours=3, runner="x", labels=("gpu",), **facts):
    return case(run(hours), job("tests", conclusion, hours, runner, labels), verdict, **facts)


@pytest.mark.parametrize(
    ("old", "later", "expected"),
    [
        (occurrence(), night("passed", "success"), "passed"),
        (occurrence(), night("passed", "success", is_complete=False), None),
        (occurrence(), night("passed", "success", hours=12), None),
        (occurrence(), night("passed", "success", hours=9), None),  # another job of the same name and run
        (occurrence(ended=None), night("passed", "success", hours=9), "passed"),  # itself, which was only slow
        (occurrence(ended=None), night("passed", "success", hours=12), None),
        (occurrence(outcome=Outcome.AGAIN), night("passed", "success"), "again"),
        (occurrence(), night("failed"), None),
        (occurrence(), night("hung"), None),
        (occurrence(rule="another"), night("hung"), None),
        (occurrence(), night("runner-fault"), None),
        (occurrence(), night("drift", "success"), "passed"),
        (occurrence(), night("drift"), None),
        (occurrence("drift"), night("drift", "success"), None),
        (occurrence(), night("mismatch"), "other-cause"),
        (occurrence(), night("mismatch", None), None),
        (occurrence("runner-fault"), night("hung"), None),
        (occurrence("mismatch", facts=compared("one")), night("mismatch", "success", facts=compared("one")), None),
        (occurrence("mismatch", facts=compared("one")), night("mismatch", facts=compared("two")), "other-cause"),
        (occurrence("mismatch", rule="another"), night("mismatch", facts=compared("two")), "other-cause"),
        (occurrence("stuck-in-queue"), night("failed"), "started"),
        (occurrence("stuck-in-queue"), night("cancelled", "cancelled", runner=""), None),
    ],
)
def test_what_a_later_night_shows(old, later, expected):
    assert outcome(old, later) == expected


@pytest.mark.parametrize(
    ("is_inferred", "is_own", "verdict", "expected"),
    [
        (True, True, "failed", "other-cause"),
        (True, True, "hung", None),
        (True, False, "failed", None),
        (False, True, "failed", None),
    ],
)
def test_an_inferred_occurrence_is_over_once_its_own_job_is_read_and_not_marked(is_inferred, is_own, verdict, expected):
    read = night(verdict, hours=9)
    assert outcome(occurrence(is_inferred=is_inferred, job_id=read.job.id if is_own else 0), read) == expected


@pytest.mark.parametrize(
    ("old", "expected"),
    [(occurrence(), Outcome.PASSED), (occurrence(workflow=2), None), (occurrence("disabled", name=""), None)],
)
def test_without_the_list_of_workflows_only_a_jobs_own_news_counts(old, expected):
    recovery = Recovery([watched(night("passed", "success"))], knows_every_workflow=False)
    assert recovery.updated(old).outcome is expected


@pytest.mark.parametrize(
    ("verdict", "facts", "own", "expected"),
    [
        ("hung", {}, night("passed", "success", 9), "withdrawn"),
        ("hung", {"job_id": 0}, night("passed", "success", 9), "withdrawn"),  # a partial re-run carried it over
        ("hung", {}, night("unknown", "success", 9), "withdrawn"),
        ("hung", {"suspected": False}, night("passed", "success", 9), "passed"),
        ("hung", {"job_id": 0, "execution": "another"}, night("passed", "success"), "passed"),
        ("hung", {}, night("passed", "success", 9, is_complete=False), None),
        ("hung", {}, night("hung", "success", 9), None),
        ("hung", {}, night("failed", hours=9), "other-cause"),
        ("hung", {}, night("running", None, 9), None),
        ("stuck-in-queue", {"execution": "while queued"}, night("running", None, 9), "withdrawn"),
        ("stuck-in-queue", {"execution": "while queued"}, night("failed", hours=9), "withdrawn"),
        ("stuck-in-queue", {}, night("cancelled", "cancelled", 9, runner=""), None),
    ],
)
def test_only_its_very_job_refutes_a_suspicion(verdict, facts, own, expected):
    suspicion = {"suspected": True, "ended": None, "job_id": own.job.id, "execution": own.job.execution}
    assert outcome(occurrence(verdict, **suspicion | facts), own) == expected


def test_a_job_that_still_hangs_is_not_over_because_a_later_one_passed():
    hanging, passed = night("hung", None, hours=9), night("passed", "success")
    assert outcome(occurrence(execution=hanging.job.execution, ended=None), hanging, passed) is None
    assert outcome(occurrence(), hanging, passed) == "passed"
    assert outcome(occurrence(execution=passed.job.execution, hours=3, ended=None), passed) == "passed"


@pytest.mark.parametrize(
    ("old", "workflow", "expected"),
    [
        (occurrence(workflow=2), {}, "removed"),
        (occurrence(), {"dropped": Dropped.REMOVED}, "removed"),
        (occurrence(), {"dropped": Dropped.EXCLUDED}, "unwatched"),
        (occurrence(), {"state": "disabled_manually"}, "unwatched"),
        (occurrence(), {"has_schedule": False}, None),
        (occurrence("missed", name=""), {"has_schedule": False}, "removed"),
        (occurrence("missed", name=""), {}, None),
        (occurrence("missed", name=""), {"last_scheduled": before(10)}, None),
        (occurrence("missed", name=""), {"last_scheduled": before(9)}, "started"),
        (occurrence("disabled", name=""), {"state": "disabled_inactivity"}, None),
        (occurrence("disabled", name=""), {}, "started"),
    ],
)
def test_what_became_of_its_workflow(old, workflow, expected):
    assert outcome(old, **workflow) == expected


@pytest.mark.parametrize(
    ("its_run", "its_job", "expected"),
    [
        (run(), job("new"), "removed"),
        (run(9), job("new"), None),
        (run(conclusion="cancelled"), job("new"), None),
        (run(event="push"), job("new"), None),
        (run(), job("tests (a)"), None),
        (run(), job("tests"), "removed"),
        (run(), job("tests", "success", runner=""), "removed"),
        (run(), job("tests", "skipped", runner=""), None),
        (run(), job("test", "skipped", runner=""), "removed"),
        (run(), job("tests (${{ matrix.kind }})", "skipped", runner=""), None),
    ],
)
def test_whether_a_job_was_removed(its_run, its_job, expected):
    older, other = case(run(30), job("tests (a)", hours=30), "failed"), case(its_run, job("other"), "failed")
    assert outcome(occurrence(name="tests (a)"), older, other, case(its_run, its_job, "failed")) == expected


def test_a_run_with_no_job_or_an_occurrence_with_no_name_shows_no_removal():
    assert outcome(occurrence(), listed={run(): []}) is None
    assert outcome(occurrence(job=""), case(run(), job("other", "skipped", runner=""), "cancelled")) is None


@pytest.mark.parametrize(
    ("old", "later", "is_back"),
    [
        (occurrence("runner-fault"), night("passed", "success"), True),
        (occurrence("runner-fault"), night("passed", "success", hours=9), True),
        (occurrence("runner-fault", runner_is_back=True), night("failed"), True),
        (occurrence("runner-fault"), night("failed"), False),
        (occurrence("runner-fault"), night("passed", "success", runner="y"), False),
        (occurrence("runner-fault"), night("passed", "success", labels=("cpu",)), False),
        (occurrence("runner-fault"), night("passed", "success", hours=12), False),
        (occurrence("runner-fault", ended=None), night("passed", "success"), False),
        (occurrence("runner-fault", runner=""), night("passed", "success", runner=""), False),
        (occurrence(), night("passed", "success"), False),
    ],
)
def test_whether_a_runner_is_back(old, later, is_back):
    assert Recovery([watched(later)]).updated(old).runner_is_back is is_back


@pytest.mark.parametrize(
    ("facts", "closes"),
    [
        ({}, False),
        ({"hours": 24 * 7}, False),
        ({"hours": 24 * 8}, True),
        ({"runner_is_back": True}, True),
        ({"runner_is_back": True, "outcome": None}, False),
        ({"verdict": "hung"}, True),
        ({"runner": ""}, True),
        ({"rule": "runner-lost"}, True),
        ({"outcome": Outcome.REMOVED}, True),
        ({"hours": 24 * 8, "runner_is_back": True, "actions": {Action.QUARANTINE: ""}}, False),
        ({"actions": {Action.QUARANTINE: "", Action.RELEASE: ""}}, True),
    ],
)
def test_an_issue_waits_for_its_runner(facts, closes):
    fault = occurrence(**{"verdict": "runner-fault", "outcome": Outcome.PASSED} | facts)
    assert is_over([occurrence(outcome=Outcome.PASSED), fault], NOW) is closes


@pytest.mark.parametrize(
    ("hours", "name", "facts", "expected"),
    [
        (3, "tests", {}, None),
        (3, "other", {}, "passed"),
        (3, "tests", {"was_run_again": True}, "passed"),
        (7, "tests", {}, "passed"),
        (6, "tests", {}, "passed"),
    ],
)
def test_a_pass_counts_only_if_no_later_night_of_the_job_is_unread(hours, name, facts, expected):
    unread = case(run(hours), job(name, hours=hours), "failed", is_complete=False, **facts)
    others = case(run(1), job("tests", "skipped", 1, runner=""), "cancelled")
    assert outcome(occurrence(), night("passed", "success", 6), unread, others, unread=[unread.result]) == expected


def test_a_hang_ends_a_mismatch_and_the_jobs_own_failure_does_not():
    assert outcome(occurrence("mismatch"), night("hung")) == "other-cause"
    failed = night("failed", hours=9)
    assert outcome(occurrence("mismatch", execution=failed.job.execution, ended=None), failed) is None


def test_a_runner_of_the_same_name_in_another_group_is_not_back():
    old = occurrence("runner-fault", runner_group="lab")
    assert not Recovery([watched(night("passed", "success"))]).updated(old).runner_is_back
