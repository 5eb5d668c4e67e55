"""Each condition for cancelling, retrying and relabelling, taken away in turn."""

import pytest

from ci_matrix.github.model import Label, RegisteredRunner
from ci_matrix.watchdog import actions, quarantine
from ci_matrix.watchdog.occurrences import Action
from tests.watchdog.plain_data import NOW, before, case, job, occurrence, run, watched

HUNG = {"verdict": "hung", "stalled": True, "earlier": (60, 60, 60)}


def is_cancelled(its_run=None, *, is_guarded=False, other=None, **facts):
    its_run = its_run or run(conclusion=None)
    cases = [case(its_run, job(conclusion=None), is_guarded=is_guarded, **HUNG | facts)]
    cases += [case(its_run, other, "running")] if other else []
    return actions.is_to_be_cancelled(its_run, watched(*cases))


@pytest.mark.parametrize(
    ("facts", "cancels"),
    [
        ({}, True),
        ({"other": job("done")}, True),
        ({"other": job("going", None)}, False),
        ({"stalled": False}, False),
        ({"is_complete": False}, False),
        ({"earlier": (60, 60)}, False),
        ({"its_run": run(conclusion=None, event="workflow_dispatch")}, False),
        ({"its_run": run()}, False),
        ({"is_guarded": True}, False),
        ({"is_guarded": None}, False),
        ({"is_guarded": None, "verdict": "mismatch", "sure": True}, True),
        ({"is_guarded": True, "sure": True}, False),
        ({"is_guarded": True, "verdict": "mismatch"}, False),
        ({"is_guarded": True, "verdict": "mismatch", "sure": True}, True),
        ({"is_guarded": True, "verdict": "runner-fault", "sure": True}, True),
    ],
)
def test_cancelling(facts, cancels):
    assert is_cancelled(**facts) is cancels


def test_a_run_between_two_jobs_is_not_cancelled():
    going = run(conclusion=None)
    assert not actions.is_to_be_cancelled(going, watched(case(going, job(), "failed")))


def is_retried(*, run_ended="failure", job_ended="failure", attempts=(), also=(), **facts):
    lost = job(conclusion=job_ended)
    each = watched(case(run(conclusion=run_ended), lost, "runner-fault"), case(run(30), job(hours=30), "failed"))
    occurrences = [
        occurrence(**{"verdict": "runner-fault", "execution": lost.execution, "run_id": each.runs[0].id} | facts),
        *also,
    ]
    return actions.jobs_to_retry(each, occurrences, [lost, *attempts], NOW) == [lost]


@pytest.mark.parametrize(
    ("facts", "retries"),
    [
        ({"hours": 24}, True),
        ({"hours": 25}, False),
        ({"verdict": "hung"}, False),
        ({"execution": "another"}, False),
        ({"actions": {Action.RETRY: ""}}, False),
        ({"run_ended": None}, False),
        ({"run_ended": "cancelled"}, False),
        ({"run_ended": "cancelled", "actions": {Action.CANCEL: ""}}, True),
        ({"run_ended": "cancelled", "also": [occurrence(name="of another run", actions={Action.CANCEL: ""})]}, False),
        ({"job_ended": "success"}, False),
        ({"attempts": [job(hours=5)]}, False),
        ({"attempts": [job(hours=5, runner=""), job("other")]}, True),
        ({"is_inferred": True}, False),
        ({"is_inferred": True, "also": [occurrence("runner-fault", name="read")]}, True),
    ],
)
def test_retrying(facts, retries):
    assert is_retried(**facts) is retries


def ended(conclusion, hours, until, runner="x"):
    return job("other", conclusion, hours, runner).model_copy(update={"completed_at": before(until)})


ROW = (ended("cancelled", 3, 2), "cancelled", True)


@pytest.mark.parametrize(
    ("others", "is_all"),
    [
        ([ROW, (ended("success", 3, 1), "passed", True)], True),
        ([(ended("cancelled", 3, 2), "cancelled", False)], False),
        ([(ended("cancelled", 3, 2), "hung", True)], False),
        ([(ended("cancelled", 3, 1), "cancelled", True)], False),
        ([ROW, (ended("failure", 2, 1), "failed", True)], False),
        ([ROW, (ended("failure", 2, 1, "GitHub Actions 2"), "failed", True)], True),
        ([ROW, (ended("failure", 3, 1, "GitHub Actions 2"), "failed", True)], False),
        ([(ended("failure", 2, 1, "GitHub Actions 2"), "failed", True)], False),
    ],
)
def test_which_jobs_only_fell_with_a_lost_one(others, is_all):
    its_run, lost = run(), ended("failure", 3, 2)
    cases = [case(its_run, other, verdict, is_complete=was_read) for other, verdict, was_read in others]
    assert actions.is_all_that_failed([lost], watched(case(its_run, lost, "runner-fault"), *cases)) is is_all


@pytest.mark.parametrize(
    ("facts", "is_trusted", "quarantines"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"sure": False}, True, False),
        ({"verdict": "mismatch"}, True, False),
        ({"rule": "runner-lost"}, True, False),
        ({"hours": 25}, True, False),
        ({"runner_is_back": True}, True, False),
        ({"actions": {Action.QUARANTINE: ""}}, True, False),
        ({"actions": {Action.SPARE: ""}}, True, False),
    ],
)
def test_quarantining(facts, is_trusted, quarantines):
    fault = occurrence(**{"verdict": "runner-fault", "sure": True} | facts)
    assert actions.calls_for_quarantine(fault, is_trusted, NOW) is quarantines


def runner(name, *labels):
    default = Label(name="self-hosted", type="read-only")
    return RegisteredRunner(
        id=ord(name), name=name, status="online", labels=(default, *(Label(name=each) for each in labels))
    )


@pytest.mark.parametrize(
    ("others", "faulty", "asked", "reason"),
    [
        ([runner("y", "GPU", "big")], (), ["gpu"], ""),
        ([runner("y", "gpu"), runner("z", "big")], (), ["gpu"], ""),
        ([runner("y", "gpu"), runner("z", "big")], (), ["gpu", "big"], "online with gpu and big"),
        ([runner("y", "gpu")], (), ["gpu"], "online with big"),
        ([runner("Y", "gpu", "big")], ["y"], ["gpu"], "online with gpu"),
        ([], (), ["gpu"], "online with gpu"),
        ([runner("y", "gpu", "big")], (), ["self-hosted"], "would not keep the job away"),
    ],
)
def test_sparing(others, faulty, asked, reason):
    broken = runner("x", "gpu", "big", "quarantined-old")
    given = quarantine.reason_to_spare(broken, others, faulty, asked)
    assert given.endswith(reason) and bool(given) == bool(reason)


def test_labels_are_renamed_once_and_only_ours_are_restored():
    half_done = runner("x", "quarantined-gpu", "big", "quarantined-")
    assert quarantine.is_quarantined(half_done) and not quarantine.is_quarantined(runner("x", "a-rather-long-label"))
    assert quarantine.quarantined_labels(half_done)[:2] == ["quarantined-gpu", "quarantined-big"]
    assert quarantine.released_labels(half_done) == ["gpu", "big", "quarantined-"]
