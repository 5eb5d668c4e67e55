import pytest

from tests.watchdog.nights import OFF_THE_BUS, TEST_FAILURE, lost_a_device, mismatched, timed_out


@pytest.fixture(autouse=True)
def _retry(hub):
    hub.settings("retry: true")


def started_again(hub):
    hub.sweep()
    return sorted(job["name"] for job in hub.jobs.values() if job["status"] == "queued")


@pytest.mark.parametrize(
    ("go_wrong", "names"),
    [
        (lambda w: lost_a_device(w.run()), ["tests"]),
        (lambda w: w.run().job("tests", "failure", log=OFF_THE_BUS), ["tests"]),
        (lambda w: w.run().job("tests", "failure", log=TEST_FAILURE), []),
        (lambda w: mismatched(w.run()), []),
        (timed_out, []),
        (lambda w: lost_a_device(w.run(hours_ago=26)), []),
        (lambda w: (lost_a_device(w.run(hours_ago=5)), w.run(hours_ago=0.1).job("tests", "in_progress")), []),
    ],
    ids=["record", "log", "test failure", "mismatch", "hang", "yesterday", "a newer run"],
)
def test_only_a_job_lost_to_its_runner_is_run_again(hub, go_wrong, names):
    go_wrong(hub.workflow())
    assert started_again(hub) == names


def test_it_waits_for_the_run_to_end(hub):
    run = hub.workflow().run()
    lost_a_device(run)
    other = run.job("other", "in_progress", runner="runner-y")
    assert started_again(hub) == [] and not any("rerun" in write.path for write in hub.writes)
    other.become("success", runner="runner-y")
    assert started_again(hub) == ["tests"]


def test_once_only_and_the_issue_keeps_the_first_failure(hub):
    first = lost_a_device(hub.workflow().run())
    assert started_again(hub) == ["tests"]
    second = first.run.latest_jobs[0].become("failure", minutes=0, log=OFF_THE_BUS)
    assert started_again(hub) == [] and first.run["run_attempt"] == 2
    assert all(job["html_url"] in hub.issues[0]["body"] for job in (first, second))


def test_several_lost_jobs_take_one_request(hub):
    run = hub.workflow().run()
    lost_a_device(run, "a")
    lost_a_device(run, "b")
    run.job("c")
    assert started_again(hub) == ["a", "b"]


def test_beside_a_test_failure_they_go_one_at_a_time(hub):
    run = hub.workflow().run()
    lost_a_device(run, "a")
    lost_a_device(run, "b")
    run.job("c", "failure", log=TEST_FAILURE)
    for name in "ab":
        assert started_again(hub) == [name]
        run.latest_jobs[-1].become("success", minutes=0, runner="runner-y")
    assert started_again(hub) == []


@pytest.mark.parametrize("by_now", [{"run_attempt": 2}, {"status": "queued", "conclusion": None}])
def test_a_stale_list_does_not_start_a_third_attempt(hub, by_now):
    job = lost_a_device(hub.workflow().run())

    def run_again_by_hand(request):
        if request.path.endswith("/zip"):
            job.run.update(by_now)

    hub.before_reply = run_again_by_hand
    hub.sweep()
    assert not any("rerun" in write.path for write in hub.writes)


def test_a_lone_job_is_run_again_by_itself_and_the_issue_says_so(hub):
    job = lost_a_device(hub.workflow().run())
    hub.workflow("never-ran", cron="0 0 30 2 *")
    hub.check_out()
    hub.sweep()
    assert hub.writes[0].path.endswith(f"/jobs/{job['id']}/rerun") and "again, once" in hub.issues[0]["body"]


def test_a_refused_retry_is_not_told_as_done(hub):
    lost_a_device(hub.workflow().run())
    hub.fail("POST .*/rerun", 403, times=1)
    assert started_again(hub) == [] and "again, once" not in hub.issues[0]["body"]
    assert started_again(hub) == ["tests"]


def test_no_retry_while_the_runs_state_is_in_doubt(hub):
    lost_a_device(hub.workflow().run())
    hub.fail(r"GET .*/runs/\d+\?", 502)
    hub.sweep(code=3)
    assert not any("rerun" in write.path for write in hub.writes)


def test_the_rows_that_fail_fast_cancelled_are_run_again_with_the_lost_one(hub):
    run = hub.workflow().run()
    lost_a_device(run, "a")
    run.job("b", "cancelled", minutes=2, runner="runner-y")
    assert started_again(hub) == ["a", "b"]
