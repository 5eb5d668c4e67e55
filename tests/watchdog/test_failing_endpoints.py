"""One endpoint fails or is rate limited, and the rest of the work is still done."""

import itertools

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.github_state import ago
from tests.support.projects import project, runner
from tests.support.records import night
from tests.watchdog.nights import OVER_HTTP, TEST_FAILURE, TIMEOUT, asked_for, rules, states, timed_out, verdicts

SECONDARY = "You have exceeded a secondary rate limit. Please wait a few minutes before you try again."


def large_run(hub, rows=130):
    """Its last row timed out."""
    run = hub.workflow().run()
    for row in range(rows - 1):
        run.job(f"tests ({row})")
    run.job("tests (last)", "cancelled", annotations=[TIMEOUT])
    return run


def pages(hub):
    return [(int(each.query["per_page"]), int(each.query["page"])) for each in asked_for(hub, "/jobs")]


def notes(report):
    return " ".join(finding["message"] for finding in report["findings"])


def times_of_requests(hub, clock):
    times = []
    hub.before_reply = lambda request: times.append((clock.now, request))
    return times


@OVER_HTTP
@pytest.mark.parametrize("status", [502, 504, 0])
def test_a_job_list_that_fails_at_100_a_page_is_read_in_smaller_ones(hub, status):
    large_run(hub)
    hub.fail("GET .*/jobs.*per_page=100", status)
    assert sorted(verdicts(hub.sweep())) == ["hung"] + ["passed"] * 129
    assert pages(hub) == [(100, 1), (50, 1), (50, 2), (50, 3)]


def test_no_job_is_lost_or_doubled_when_the_size_changes_on_later_pages(hub):
    hub.check_replies = False
    run = large_run(hub, 203)
    for size, page in ((100, 2), (50, 4), (25, 8)):
        hub.fail(rf"GET .*/jobs(?=.*\bpage={page}\b).*per_page={size}\b", 502)
    assert sorted(job["job_id"] for job in hub.sweep()["jobs"]) == [job["id"] for job in run.jobs]
    assert pages(hub)[:8] == [(100, 1), (100, 2), (50, 3), (50, 4), (25, 7), (25, 8), (10, 18), (10, 19)]


@pytest.mark.parametrize("command", ["explain", "report"])
def test_every_reader_asks_for_smaller_pages_and_learns_their_size_once(hub, tmp_path, command):
    hub.check_replies = False
    run = large_run(hub)
    hub.workflows[run["workflow_id"]].nights(40, 40)
    hub.fail("GET .*/jobs.*per_page=(100|50)", 502)
    arguments = [run["html_url"]] if command == "explain" else ["--out", "site"]
    result = ci_matrix(project(tmp_path), command, *arguments, env=hub.env)
    assert "tests (last)" in (result.out if command == "explain" else (tmp_path / "site/index.html").read_text())
    assert [size for size, _ in pages(hub)] == [100, 50] + [25] * 8 and "502" not in result.out + result.err


def test_job_lists_that_fail_at_every_size_do_not_silence_another_workflow(hub):
    for number in range(6):
        hub.fail(f"GET .*/runs/{timed_out(hub.workflow(f'w{number}')).run['id']}/jobs", 502)
    timed_out(hub.workflow("last"))
    report = hub.sweep(code=3)
    assert verdicts(report) == ["hung"] and states(hub) == ["open"] and len(hub.statuses) == 1
    assert all(f"of w{number}" in notes(report) for number in range(6))


@pytest.mark.parametrize(
    ("endpoint", "named", "issues", "statuses"),
    [
        ("GET .*/logs", "read the log of", 6, 6),
        ("GET /blobs", "read the log of", 6, 6),
        ("GET .*/artifacts", "artifacts", 6, 6),
        (r"GET .*/actions/runs\?", "list the scheduled runs", 6, 6),
        (r"GET .*/actions/runs\?.*status=in_progress", "list the running runs", 6, 6),
        (r"GET .*/actions/workflows\?", "list the workflows", 6, 6),
        (".*/status", "commit statuses", 6, 0),
        ("POST .*/statuses", "set the status", 6, 0),
        ("GET .*/issues", "read the issues", 0, 6),
        ("POST .*/issues", "open the issue", 0, 6),
    ],
)
def test_a_failing_endpoint_is_named_and_the_rest_is_marked(hub, endpoint, named, issues, statuses):
    for number in range(6):
        run = hub.workflow(f"w{number}").run()
        run.job("tests", "cancelled", minutes=300, annotations=[TIMEOUT], log=TEST_FAILURE)
    hub.fail(endpoint, 502)
    report = hub.sweep(code=3)
    marks = sorted(status["context"] for status in hub.statuses if status["state"] == "failure")
    assert verdicts(report) == ["hung"] * 6 and named in notes(report)
    assert (len(hub.issues), marks) == (issues, [f"ci-matrix / w{number} / tests" for number in range(statuses)])


def test_an_endpoint_that_fails_slowly_cannot_use_up_the_sweeps_time(hub, clock):
    for number in range(60):
        timed_out(hub.workflow(f"w{number}"))
    hub.check_replies = False
    hub.fail("GET .*/logs", 504)
    hub.before_reply = lambda request: clock.sleep(15 * request.path.endswith("/logs"))
    assert verdicts(hub.sweep(code=3)) == ["hung"] * 60 and len(asked_for(hub, "/logs")) == 16


def test_an_endpoint_that_keeps_failing_is_tried_once_for_each_job(hub):
    for number in range(10):
        timed_out(hub.workflow(f"w{number}"))
    hub.fail("GET .*/logs", 502)
    hub.sweep(code=3)
    assert len(asked_for(hub, "/logs")) == 3 * 3 + 7


def test_without_the_list_of_workflows_no_issue_is_closed_as_gone_and_no_idle_workflow_is_marked(hub):
    timed_out(hub.workflow("weekly", cron="0 0 30 2 *"), 24 * 3)
    hub.workflow("off", state="disabled_inactivity", updated_at=ago(hours=1).isoformat()).run().job()
    hub.sweep()
    timed_out(hub.workflow("turned-off", state="disabled_manually"), 24 * 2)
    hub.fail(r"GET .*/actions/workflows\?", 502)
    hub.sweep(code=3)
    assert states(hub) == ["open", "open"] and hub.writes == []


def test_a_called_workflow_that_cannot_be_fetched_leaves_its_caller_watched(hub):
    text = 'on:\n  schedule: [{cron: "0 0 30 2 *"}]\njobs:\n  tests: {uses: ./.github/workflows/absent.yml}\n'
    timed_out(hub.workflow(text=text))
    hub.check_out()
    hub.fail("GET .*/contents", 502)
    assert verdicts(hub.sweep(code=3)) == ["hung"]


def test_a_night_is_not_called_missed_while_the_age_of_its_cron_cannot_be_read(hub):
    hub.changed_at[hub.workflow()["path"]] = ago(hours=5)
    hub.fail(r"GET .*/commits\?", 502)
    assert hub.sweep(code=3)["verdict"] == "unknown" and hub.issues == []


@pytest.mark.parametrize(
    ("minutes", "failing", "verdict"),
    [((41, 40, 40, 40), 0, "hung"), ((41, 40, 40, 40), 1, "hung"), ((170, 40, 40, 40), 0, "running")],
)
def test_an_earlier_night_that_cannot_be_listed_hides_no_hang_and_makes_none(hub, minutes, failing, verdict):
    workflow = hub.workflow()
    hub.fail(f"GET .*/runs/{workflow.nights(*minutes)[failing].run['id']}/jobs", 502)
    job = workflow.run().job("tests", "in_progress")
    assert [each["verdict"] for each in hub.sweep("--cancel", code=3)["jobs"] if each["job_id"] == job["id"]] == [
        verdict
    ]
    assert asked_for(hub, "/cancel") == []


def test_explain_finds_the_last_good_night_behind_one_that_cannot_be_listed(hub, tmp_path):
    workflow = hub.workflow()
    unlisted, good = workflow.nights(40, 40)
    hub.fail(f"GET .*/runs/{unlisted.run['id']}/jobs", 502)
    result = ci_matrix(tmp_path, "explain", timed_out(workflow)["html_url"], env=hub.env)
    assert good["html_url"] in result.out and f"earlier run {unlisted.run['id']}" in result.out + result.err


def test_report_asks_each_workflow_where_the_repositorys_runs_cannot_be_listed(hub, tmp_path):
    timed_out(hub.workflow())
    hub.fail(r"GET .*/actions/runs\?", 502)
    assert "from 1 job" in ci_matrix(project(tmp_path), "report", "--out", "site", env=hub.env).out


def test_check_firmware_asks_each_run_where_the_repositorys_artifacts_cannot_be_listed(hub, tmp_path):
    hub.workflow().run().job().record(night(1, driver="1.19.1"))
    hub.fail(r"GET .*/actions/artifacts\?", 502)
    assert "1.19.1" in ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--github", env=hub.env).out


def test_check_firmware_reads_one_runner_although_anothers_record_fails(hub, tmp_path):
    run = hub.workflow().run()
    run.job("a").record(night(1, driver="1.19.1"))
    failing = run.job("b", runner="runner-y").record(night(1, driver="1.21.0", runner="runner-y"))
    hub.fail(f"GET .*/artifacts/{failing['id']}/zip", 502)
    folder = write_files(project(tmp_path), {"runners/runner-y.yaml": runner()})
    result = ci_matrix(folder, "check-firmware", "--all", "--github", env=hub.env)
    assert result.code and "1.19.1" in result.out and "502" in result.out + result.err


@OVER_HTTP
@pytest.mark.parametrize("request_", ["GET .*/jobs", "POST .*/issues"])
@pytest.mark.parametrize(
    ("status", "headers", "refusals", "waits"),
    [
        (403, {}, 1, [60]),
        (429, {}, 1, [60]),
        (403, {}, 2, [60, 120]),
        (403, {"Retry-After": "150"}, 1, [150]),
        (429, {"Retry-After": "7"}, 2, [7, 7]),
    ],
)
def test_a_secondary_rate_limit_is_waited_out(hub, clock, request_, status, headers, refusals, waits):
    timed_out(hub.workflow())
    hub.fail(request_, status, times=refusals, headers=headers, message=SECONDARY)
    times = times_of_requests(hub, clock)
    assert rules(hub.sweep()) == ["job-timeout"] and len(hub.issues) == len(hub.statuses) == 1
    verb, ending = request_.split(" .*")
    tries = [at for at, request in times if request.verb == verb and request.path.endswith(ending)]
    assert [later - at for at, later in itertools.pairwise(tries)] == waits


def test_an_endpoint_that_stays_limited_is_given_up_and_the_rest_is_marked(hub):
    for name in "ab":
        timed_out(hub.workflow(name))
    hub.fail("GET .*/logs", 429)
    assert "rate-limit" in rules(hub.sweep(code=3)) and len(hub.issues) == 2 and len(asked_for(hub, "/logs")) == 3


def test_a_wait_that_would_outlast_the_sweep_is_not_begun_and_nothing_is_sent_meanwhile(hub, clock):
    timed_out(hub.workflow())
    hub.fail("GET .*/logs", 429, headers={"Retry-After": "3600"})
    assert "rate-limit" in rules(hub.sweep(code=3))
    assert clock.now == 0 and hub.requests[-1].path.endswith("/logs")


def test_a_wait_that_would_outlast_the_reading_is_kept_before_the_marking(hub, clock):
    timed_out(hub.workflow())
    hub.fail("GET .*/logs", 429, times=1, headers={"Retry-After": "120"})
    hub.before_reply = lambda request: clock.sleep(11 * 60 * request.path.endswith("/annotations"))
    hub.sweep(code=3)
    assert len(asked_for(hub, "/logs")) == len(hub.issues) == 1 and 13 * 60 <= clock.now < 14 * 60


def test_no_wait_for_a_write_passes_the_sweeps_end(hub, clock):
    timed_out(hub.workflow())
    hub.fail("POST .*/issues", 403, message=SECONDARY)
    hub.before_reply = lambda request: clock.sleep(17.5 * 60 * (request.verb == "POST"))
    hub.sweep(code=3)
    assert len(hub.writes) == 1 and clock.now < 18 * 60


def test_reading_ends_after_twelve_minutes_and_what_was_read_is_marked(hub, clock):
    for name in "abc":
        timed_out(hub.workflow(name))
    hub.before_reply = lambda request: clock.sleep(7 * 60 * request.path.endswith("/logs"))
    assert "rate-limit" in rules(hub.sweep(code=3)) and len(hub.issues) == len(asked_for(hub, "/annotations")) == 2


def test_a_command_with_no_deadline_waits_five_minutes_at_most(hub, clock, tmp_path):
    job = timed_out(hub.workflow())
    hub.fail("GET", 429, headers={"Retry-After": "200"})
    assert ci_matrix(tmp_path, "explain", job["html_url"], env=hub.env).code == 3 and clock.now == 200


def test_writes_are_a_second_apart(hub, clock):
    for name in "ab":
        timed_out(hub.workflow(name))
    times = times_of_requests(hub, clock)
    hub.sweep()
    assert [at for at, request in times if request.verb != "GET"] == [0, 1, 2, 3]


@pytest.mark.parametrize("unread", ["runs/{run}/jobs", "jobs/{job}/logs"])
@pytest.mark.parametrize(("red_hours_ago", "state"), [(3, "open"), (9, "closed")])
def test_a_pass_closes_nothing_while_a_later_red_night_is_not_read(hub, unread, red_hours_ago, state):
    workflow = hub.workflow()
    timed_out(workflow, 12)
    hub.sweep()
    workflow.run(hours_ago=6).job()
    job = workflow.run(hours_ago=red_hours_ago).job("tests", "failure")
    hub.fail("GET .*/" + unread.format(run=job["run_id"], job=job["id"]), 502)
    hub.sweep(code=None)
    assert states(hub) == [state]
