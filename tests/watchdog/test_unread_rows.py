"""A run with more red rows than one sweep can read."""

import pytest

from ci_matrix.diagnosis.sampling import RowState
from ci_matrix.github.model import Job
from ci_matrix.watchdog.occurrences import read_marker
from ci_matrix.watchdog.statuses import pack_rows, unpack_rows
from tests.watchdog.nights import OFF_THE_BUS, TEST_FAILURE, TIMEOUT, asked_for, rules, states, verdicts

ROWS = 200


@pytest.fixture(autouse=True)
def _quick(hub):
    hub.check_replies = False


def red_matrix(workflow, hours_ago=3, **odd_one):
    """The rows end alike. The last is a little shorter than the others, so it is read last."""
    run = workflow.run(hours_ago=hours_ago)
    for row in range(ROWS - 1):
        run.job(f"tests ({row})", "failure", log=TEST_FAILURE)
    return run.job("tests (odd)", "failure", **{"minutes": 39, "log": TEST_FAILURE} | odd_one)


def sweep_until_read(hub):
    """Returns the last report, and the ids of the jobs whose logs each sweep asked for."""
    logs = []
    for count in range(30):
        hub.quota = 1000
        report = hub.sweep()
        logs.append([int(request.path.split("/")[-2]) for request in asked_for(hub, "/logs")])
        assert len(hub.requests) <= (60 if count else 300)
        if not {"too-many-logs", "not-reached"} & set(rules(report)):
            return report, logs
    pytest.fail("the rows were never all read")


def marks(hub):
    latest = {status["context"]: status for status in hub.statuses}
    return {name: each["description"].partition(":")[0] for name, each in latest.items() if each["state"] == "failure"}


def test_one_fault_among_200_failed_rows_is_marked_and_each_row_is_read_once(hub):
    odd = red_matrix(hub.workflow())
    odd.log = OFF_THE_BUS
    report, logs = sweep_until_read(hub)
    assert sorted(job for sweep in logs for job in sweep) == [job["id"] for job in odd.run.jobs]
    assert odd["id"] in logs[-1] and 2 < len(logs) <= 8
    assert sorted(verdicts(report)) == ["failed"] * (ROWS - 1) + ["runner-fault"]
    assert states(hub) == ["open"] and marks(hub) == {"ci-matrix / nightly / tests (odd)": "runner-fault"}
    assert hub.sweep()["verdict"] == "runner-fault" and asked_for(hub, "/logs") == hub.writes == []


def test_a_sweep_says_how_many_rows_it_has_left(hub):
    red_matrix(hub.workflow())
    (note,) = hub.sweep()["findings"]
    assert f"read {ROWS - len(asked_for(hub, '/logs'))} of the jobs" in note["message"]


@pytest.mark.parametrize("lacking", ["issues", "Slack"])
def test_the_reading_goes_on_where_issues_are_off_or_slack_is_down(hub, lacking):
    hub.has_issues, hub.env["CI_MATRIX_SLACK_WEBHOOK"] = lacking != "issues", hub.slack_url
    hub.fail("POST /services", 500)
    odd = red_matrix(hub.workflow())
    odd.run.job("first", "cancelled", minutes=300, annotations=[TIMEOUT])
    odd.log = OFF_THE_BUS
    report, _ = sweep_until_read(hub)
    assert {"hung", "runner-fault"} <= set(verdicts(report))


def test_an_earlier_night_is_read_to_its_end_after_the_next_has_come(hub):
    workflow = hub.workflow()
    red_matrix(workflow, 9).log = OFF_THE_BUS
    hub.sweep()
    red_matrix(workflow)
    sweep_until_read(hub)
    assert states(hub) == ["open"]


def test_a_green_night_on_another_runner_does_not_end_the_reading(hub):
    workflow = hub.workflow()
    odd = red_matrix(workflow, 9, log=OFF_THE_BUS)
    hub.sweep()
    assert hub.issues == []
    green = workflow.run()
    for job in odd.run.jobs:
        green.job(job["name"], runner="runner-y")
    sweep_until_read(hub)
    assert states(hub) == ["open"] and "runner-x" in hub.issues[0]["title"]


def test_a_log_that_is_not_there_just_after_its_job_is_asked_for_again(hub):
    run = hub.workflow().run(hours_ago=0.75)
    jobs = [run.job(f"tests ({row})", "failure", log=OFF_THE_BUS if row == 7 else TEST_FAILURE) for row in range(40)]
    hub.fail(f"GET .*/jobs/{jobs[7]['id']}/logs", 404)
    assert "not-reached" in rules(hub.sweep()) and hub.issues == []
    hub.heal()
    hub.sweep()
    assert states(hub) == ["open"]


def test_rows_of_a_run_that_goes_on_are_read_once_and_so_are_those_that_it_gains(hub):
    run = red_matrix(hub.workflow(), 0.7).run
    run.job("soak", "in_progress")
    sweep_until_read(hub)
    late = run.job("late", "failure", log=OFF_THE_BUS)
    assert sweep_until_read(hub)[1] == [[late["id"]]] and states(hub) == ["open"]


def test_rows_whose_logs_fail_hold_up_no_others_and_are_read_when_they_can_be(hub):
    odd = red_matrix(hub.workflow())
    odd.log = OFF_THE_BUS
    hub.sweep()
    read = {request.path.split("/")[-2] for request in asked_for(hub, "/logs")}
    failing = [job for job in odd.run.jobs[:-1] if str(job["id"]) not in read][:30]
    failing[0].log = OFF_THE_BUS
    hub.fail(f"GET .*/jobs/({'|'.join(str(job['id']) for job in failing)})/logs", 502)
    for _ in range(10):
        hub.sweep(code=None)
    assert len(marks(hub)) == 1
    hub.heal()
    sweep_until_read(hub)
    assert len(marks(hub)) == 2


def test_a_fault_whose_issue_was_refused_is_read_again(hub):
    red_matrix(hub.workflow()).log = OFF_THE_BUS
    hub.fail("POST .*/issues", 403)
    sweep_until_read(hub)
    hub.heal()
    hub.sweep()
    assert states(hub) == ["open"]


def test_a_row_that_was_read_keeps_its_mark_while_the_issues_cannot_be_read(hub):
    red_matrix(hub.workflow(), minutes=41).log = OFF_THE_BUS
    hub.sweep()
    hub.fail("GET .*/issues", 502)
    hub.sweep(code=3)
    assert list(marks(hub).values()) == ["runner-fault"]


def test_a_row_that_was_suspected_while_it_ran_is_read_before_the_others(hub):
    workflow = hub.workflow()
    workflow.nights(10, name="tests (odd)")
    odd = red_matrix(workflow).become("in_progress")
    hub.sweep()
    odd.become("failure", minutes=39, annotations=["The action has timed out."])
    hub.sweep()
    assert states(hub) == ["open"] and list(marks(hub).values()) == ["hung"]


def timed_out_matrix(hub, **odd_one):
    odd = red_matrix(hub.workflow(), **odd_one)
    for job in odd.run.jobs[:-1]:
        job.become("failure", annotations=["The action has timed out."], log=TEST_FAILURE)
    assert verdicts(hub.sweep()) == ["hung"] * ROWS
    return odd


@pytest.mark.parametrize("first_issue", ["open", "closed"])
def test_a_fault_among_rows_that_were_taken_for_hung_gets_its_own_issue(hub, first_issue):
    timed_out_matrix(hub).log = OFF_THE_BUS
    hub.issues[0]["state"] = first_issue
    sweep_until_read(hub)
    assert sorted(verdicts(hub.sweep())) == ["hung"] * (ROWS - 1) + ["runner-fault"]
    assert states(hub) == [first_issue, "open"] and "runner-fault" in hub.issues[1]["title"]


def test_a_row_that_was_taken_for_hung_is_cleared_and_the_issue_is_edited_once(hub):
    odd, writes = timed_out_matrix(hub), []
    hub.before_reply = lambda request: writes.extend([request] * (request.verb == "PATCH"))
    report, _ = sweep_until_read(hub)
    assert [job["verdict"] for job in report["jobs"] if job["job_id"] == odd["id"]] == ["failed"]
    standing = [hit for hit in read_marker(hub.issues[0]["body"]).occurrences if not hit.outcome]
    assert len(standing) == ROWS - 1 and not any(hit.is_inferred for hit in standing) and len(writes) == 1


JOBS = [Job(id=number) for number in (7, 5, 6)]
NOTE = pack_rows({5: RowState.NEWS, 7: RowState.AS_LISTED}, JOBS)


@pytest.mark.parametrize(
    ("text", "jobs", "fits"),
    [
        (NOTE, JOBS, True),
        (NOTE, [*JOBS, Job(id=8)], True),
        (NOTE, [*JOBS, Job(id=4)], False),
        (NOTE, JOBS[1:], False),
        (NOTE[:14], JOBS, False),
        ("", JOBS, False),
        ("é.é", JOBS, False),
    ],
)
def test_a_note_counts_only_for_the_jobs_that_it_was_made_of(text, jobs, fits):
    assert unpack_rows(text, jobs) == ({5: RowState.NEWS, 7: RowState.AS_LISTED} if fits else None)
