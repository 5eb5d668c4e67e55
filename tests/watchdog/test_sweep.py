"""Real PyGithub against the stand-in for GitHub."""

import json
from dataclasses import replace

import pytest

from ci_matrix.watchdog.occurrences import read_marker
from tests.support import job_logs
from tests.support.cli import ci_matrix, write_files
from tests.support.github_state import ago, stamp, zipped
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import project, runner
from tests.support.records import night
from tests.watchdog.nights import NO_DEVICE, OVER_HTTP, TIMEOUT, rules, timed_out, verdicts


@pytest.mark.parametrize(
    ("conclusion", "message", "runner_name", "verdict"),
    [
        ("cancelled", TIMEOUT, "x", "hung"),
        ("failure", "The job running on runner x has exceeded the maximum execution time of 360 minutes.", "x", "hung"),
        ("failure", "The action 'pytest' has timed out after 45 minutes.", "x", "hung"),
        ("failure", "The action has timed out.", "x", "hung"),
        (
            "cancelled",
            "The job has exceeded the maximum execution time while awaiting a runner for 24h0m0s",
            None,
            "stuck-in-queue",
        ),
        (
            "cancelled",
            "The job was not acquired by Runner of type self-hosted even after multiple attempts",
            None,
            "stuck-in-queue",
        ),
        ("failure", "The self-hosted runner: x lost communication with the server.", "x", "runner-fault"),
        ("failure", "The runner has received a shutdown signal.", "x", "runner-fault"),
        ("cancelled", "Canceling since a higher priority waiting request for G exists", None, "cancelled"),
        ("failure", "Process completed with exit code 1.", "x", "failed"),
    ],
)
def test_every_ending(hub, conclusion, message, runner_name, verdict):
    hub.workflow().run().job("tests", conclusion, runner=runner_name, annotations=[message])
    assert verdicts(hub.sweep()) == [verdict]
    marks = int(verdict not in ("cancelled", "failed"))
    assert (len(hub.issues), len(hub.statuses)) == (marks, marks)
    hub.sweep()
    assert hub.writes == []


@pytest.mark.parametrize(
    ("jobs", "annotations", "expected"),
    [
        ("ttmetal_job_timeout_unresponsive_job", "ttmetal_job_timeout_unresponsive_annotations", {"hung"}),
        ("ttmetal_step_timeout_jobs", "ttmetal_step_timeout_annotations", {"hung"}),
        ("ttmetal_step_timeout_jobs", "ttmetal_lost_runner_annotations", {"runner-fault"}),
        ("tt_12083382635_jobs", None, {"passed", "failed", "cancelled"}),
        ("tt_12084081698_jobs", None, {"passed", "failed"}),
        ("webhook_job_waiting", None, {"running"}),
        ("webhook_job_in_progress", None, {"running"}),
    ],
)
def test_recorded_replies(hub, samples, jobs, annotations, expected):
    def load(name):
        return json.loads((samples / f"github/{name}.json").read_bytes())

    hub.check_replies = False
    recorded, run = load(jobs), hub.workflow().run()
    for each in recorded.get("jobs") or [recorded.get("workflow_job", recorded)]:
        job = run.job("any", "failure")
        kept = {key: job[key] for key in ("id", "run_id", "run_attempt", "check_run_url")}
        job.clear()
        job.update({**each, **kept})
        job.annotations = load(annotations) if annotations else []
    assert set(verdicts(hub.sweep("--dry-run"))) == expected


@pytest.mark.parametrize(
    ("earlier", "verdict"), [((40, 38, 43), "hung"), ((40,), "hung"), ((200, 190, 210), "running"), ((), "running")]
)
def test_170_minutes_are_a_hang_only_for_a_job_that_is_usually_quick(hub, earlier, verdict):
    workflow = hub.workflow()
    workflow.nights(*earlier)
    run = workflow.run(hours_ago=170 / 60)
    job = run.job("tests", "in_progress")
    run["status"] = "queued"  # as GitHub can say while jobs execute
    assert [each["verdict"] for each in hub.sweep()["jobs"] if each["job_id"] == job["id"]] == [verdict]


def test_a_queue_is_stuck_unless_its_runner_is_at_work(hub):
    run = hub.workflow().run()
    run.job("waits", "queued")
    assert "gaudi2" in hub.sweep("--dry-run")["jobs"][0]["reason"] and hub.writes == []
    run.job("works", "in_progress")
    assert verdicts(hub.sweep()) == ["running", "running"]


@OVER_HTTP
def test_a_record_is_read_mid_run_and_compared_with_the_last_good_night(hub):
    workflow = hub.workflow()
    workflow.nights(40)[0].record(night(0))
    workflow.run(hours_ago=0.1).job("tests", "in_progress").record(
        replace(night(1, "mismatch", release="1.20.0"), stage="preflight")
    )
    assert hub.sweep()["verdict"] == "mismatch"
    assert all(
        words in hub.issues[0]["body"] for words in ("runner-x", "install 1.19.1", "from gaudi 1.19.0 to gaudi 1.20.0")
    )


def test_the_workflows_image_against_the_runner_file(hub, tmp_path):
    workflow = hub.workflow()
    hub.files[workflow["path"]] += f"    container: {GAUDI_IMAGE.format('1.20.0')}\n"
    workflow.run(hours_ago=0.2).job("tests", "in_progress")
    write_files(tmp_path, {"runners/runner-x.yaml": runner()})
    assert verdicts(hub.sweep()) == ["mismatch"] and "1.19.1" in hub.issues[0]["body"]


def test_a_green_night_on_which_the_device_never_started(hub):
    hub.workflow().run().job(
        log=job_logs.green("UserWarning: The NVIDIA driver on your system is too old\n=== 90 skipped in 2s ===")
    )
    assert verdicts(hub.sweep()) == verdicts(hub.sweep()) == ["mismatch"] and hub.writes == []


@pytest.mark.parametrize(("late", "expected"), [(12, "passed"), (14, "missed")])
def test_a_schedule_has_grace(hub, late, expected):
    hub.workflow(cron=f"{ago(hours=late):%M %H} * * *").run(hours_ago=late + 23.5).job()
    assert hub.sweep()["verdict"] == expected and len(hub.issues) == (expected == "missed")


def test_a_schedule_is_read_in_its_time_zone(hub):
    workflow = hub.workflow(cron=f"{ago(hours=14 - 9):%M %H} * * *")
    workflow.run(hours_ago=26).job()
    assert hub.sweep("--dry-run")["verdict"] == "passed"
    hub.files[workflow["path"]] = hub.files[workflow["path"]].replace('"\njobs', '"\n      timezone: Asia/Tokyo\njobs')
    assert hub.sweep("--dry-run")["verdict"] == "missed"


def test_neither_a_stale_index_nor_a_new_cron_is_a_missed_night(hub):
    stale = hub.workflow("stale")
    stale.run(hours_ago=99).job()
    stale.run().job().run.indexed = False
    busy = hub.workflow("busy", text="on: push\njobs: {}")
    for _ in range(100):
        busy.run(hours_ago=1, event="push")
    hub.changed_at[hub.workflow("new")["path"]] = ago(hours=5)
    assert hub.sweep()["verdict"] == "passed"


@pytest.mark.parametrize(("state", "issues"), [("disabled_inactivity", 1), ("disabled_manually", 0)])
def test_a_disabled_schedule(hub, state, issues):
    workflow = hub.workflow(state=state, updated_at=stamp(ago(days=2)))
    assert (verdicts(hub.sweep()), len(hub.issues)) == (["disabled"], issues)
    workflow.update(state="active", updated_at=stamp(ago(minutes=1)))
    hub.sweep()
    assert [issue["state"] for issue in hub.issues] == ["closed"] * issues


@OVER_HTTP
def test_the_life_of_an_issue(hub):
    workflow = hub.workflow()

    def after(event):
        event()
        hub.sweep()
        (issue,) = hub.issues
        return issue["state"], len(hub.writes)

    assert after(lambda: timed_out(workflow, 9)) == ("open", 2)
    assert after(lambda: timed_out(workflow, 8)) == ("open", 2)
    assert after(lambda: hub.issues[0].update(state="closed")) == ("closed", 0)
    assert after(lambda: timed_out(workflow, 7)) == ("open", 2)
    assert after(lambda: workflow.run(hours_ago=6).job("tests", "failure")) == ("open", 0)
    assert after(lambda: workflow.run(hours_ago=5).job()) == ("closed", 2)
    assert hub.statuses[-1]["state"] == "success"
    assert after(lambda: None) == ("closed", 0)


def test_a_rerun_that_passes_closes_the_issue(hub):
    job = timed_out(hub.workflow())
    hub.sweep()
    job.run.rerun(hours_ago=1).job()
    assert (hub.sweep()["verdict"], hub.issues[0]["state"]) == ("passed", "closed")
    assert hub.statuses[-1]["state"] == "success"


@OVER_HTTP
def test_the_rows_of_a_matrix_share_an_issue_over_pages(hub):
    run = hub.workflow().run()
    for number in range(120):
        run.job(
            f"tests ({number})",
            "queued" if number > 116 else "success",
            labels=["nobody" if number > 116 else "ubuntu-latest"],
            runner="GitHub Actions 1",
        )
    assert verdicts(hub.sweep()).count("stuck-in-queue") == 3 and (len(hub.issues), len(hub.statuses)) == (1, 3)


def test_cancelling(hub):
    workflow = hub.workflow()
    workflow.nights(40, 40, 40)
    run = workflow.run()
    run.job("tests", "in_progress")
    other = run.job("soak", "in_progress")

    def cancels(*flags):
        hub.sweep(*flags)
        return [write.path.rpartition("/")[2] for write in hub.writes if "cancel" in write.path]

    assert cancels("--cancel") == []
    other.become("success")
    assert cancels() == cancels("--cancel", "--dry-run") == []
    assert (cancels("--cancel"), cancels("--cancel")) == (["cancel"], ["force-cancel"])


@pytest.mark.parametrize("write", ["POST .*/issues", "POST .*/statuses"])
@OVER_HTTP
def test_a_502_after_a_write_that_took_effect_never_marks_twice(hub, write):
    timed_out(hub.workflow())
    hub.fail(write, 502, times=1, took_effect=True)
    hub.sweep(code=3)
    hub.sweep()
    assert (len(hub.issues), len(hub.statuses), hub.writes) == (1, 1, [])


@pytest.mark.parametrize(
    ("request_", "status", "named", "issues", "statuses"),
    [
        ("POST .*/issues", 403, "issues: write", 0, 1),
        ("POST .*/issues", 410, "turned off", 0, 1),
        (".*/status", 403, "statuses: write", 1, 0),
        ("GET .*/annotations", 403, "checks: read", 0, 0),
    ],
)
def test_what_is_lacking_is_named_and_the_rest_is_done(hub, request_, status, named, issues, statuses):
    timed_out(hub.workflow())
    hub.fail(request_, status)
    assert named in json.dumps(hub.sweep()["findings"]) and (len(hub.issues), len(hub.statuses)) == (issues, statuses)


@pytest.mark.parametrize("status", [401, 404, 429, 502, 0])
@OVER_HTTP
def test_github_out_of_reach_is_never_all_well(hub, status):
    hub.fail(".*", status)
    assert hub.sweep(code=3)["verdict"] == "unknown"


@OVER_HTTP
def test_a_closed_port_is_exit_3(hub, closed_port):
    hub.env["GITHUB_API_URL"] = f"http://127.0.0.1:{closed_port}"
    assert rules(hub.sweep(code=3)) == ["cannot-tell"]


@OVER_HTTP
def test_a_short_rate_limit_is_waited_out(hub):
    timed_out(hub.workflow())
    hub.fail("GET .*/jobs", 429, times=1, headers={"Retry-After": "1"})
    assert verdicts(hub.sweep()) == ["hung"]


def test_near_the_quota_it_marks_what_it_has_and_says_what_it_did_not_reach(hub):
    for number in range(10):
        timed_out(hub.workflow(f"w{number}"))
    hub.quota = 30
    report = hub.sweep(code=3)
    assert 0 < len(hub.issues) == verdicts(report).count("hung") < 10 and "w9" in report["findings"][-1]["message"]


def test_a_forks_record_and_a_strangers_marker_count_for_nothing(hub):
    workflow = hub.workflow()
    timed_out(workflow)
    hub.sweep()
    marker = hub.issues.pop()["body"]
    stranger = hub.issue("mine", marker, user={"login": "someone", "type": "User"}, labels=["ci-matrix"])
    workflow.run(hours_ago=1, event="workflow_dispatch", fork="evil/fleet").job().record(night(1, "mismatch"))
    assert verdicts(hub.sweep()) == ["hung"] and len(hub.issues) == 2 and stranger["body"] == marker


@pytest.mark.parametrize(
    "data", [zipped({"record.json": b" " * 50_000_000}), b"[" * 100_000, b"PK\x03\x04cut"], ids=range(3)
)
@OVER_HTTP
def test_a_hostile_record_is_passed_over(hub, data):
    hub.workflow().run().job("tests", "failure").record(night(1, "mismatch")).data = data
    assert rules(hub.sweep()) == ["unreadable"]


def test_hostile_text_stays_text(hub, tmp_path):
    text = "@team [x](https://evil.example) <img src=x> ##[error] \n::stop-commands::x #1 ghp_" + "a" * 36
    bad = night(1, "mismatch")
    hub.workflow().run().job(text, "failure").record(
        replace(bad, findings=[replace(bad.findings[0], message=text, fix=text)])
    )
    summary = tmp_path / "summary"
    out = ci_matrix(tmp_path, "watchdog", env={**hub.env, "GITHUB_STEP_SUMMARY": str(summary)}).out
    assert "##[" not in out and "\n::" not in out and "@" not in hub.issues[0]["title"]
    for markdown in (hub.issues[0]["body"].partition("\n")[2], summary.read_text()):
        outside_code = "".join(markdown.split("`")[::2])
        assert not any(sign in outside_code for sign in ("@team", "evil.example", " <img", "#1"))
    assert "ghp_a" not in hub.issues[0]["body"] + str(read_marker(hub.issues[0]["body"]).occurrences) + str(
        hub.statuses
    )


def test_check_firmware_reads_the_last_preflight(hub, tmp_path):
    workflow = hub.workflow()
    workflow.run().job().record(night(1, driver="1.19.1"))
    workflow.run(hours_ago=1, event="pull_request").job().record(night(2, driver="1.24.0"))
    result = ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--github", "--update", env=hub.env)
    assert result.code == 0 and (tmp_path / "runners/runner-x.yaml").read_text() == runner("1.19.1")


@pytest.mark.parametrize(("image", "code"), [("acme/ci:1", 0), (None, 1)])
def test_check_firmware_does_not_take_a_containers_share_for_missing_devices(hub, tmp_path, image, code):
    record = night(1, driver="1.19.1", image=image)
    hub.workflow().run().job().record(replace(record, host=replace(record.host, devices=1)))
    folder = project(tmp_path)
    (folder / "runners/runner-x.yaml").write_text(runner("1.19.1"))
    assert ci_matrix(folder, "check-firmware", "runner-x", "--github", env=hub.env).code == code


def test_check_firmware_takes_a_pools_latest_preflight_and_passes_strangers_by(hub, tmp_path):
    workflow = hub.workflow()
    for hours, name, driver in ((9, "pod-1", "1.18.0"), (6, "POD-2", "1.19.1"), (3, "other", "1.21.0")):
        workflow.run(hours_ago=hours).job(runner=name).record(night(1, driver=driver, runner=name))
    (project(tmp_path) / "runners/runner-x.yaml").write_text(runner() + "match: pod-*\n")
    report = ci_matrix(tmp_path, "check-firmware", "--all", "--github", "--format", "json", env=hub.env).json
    assert [each["driver"] for each in report["runners"]] == ["1.19.1"]


def test_check_firmware_names_the_runner_of_a_recorded_fault_once(hub, tmp_path):
    hub.workflow().run().job().record(night(1, findings=[NO_DEVICE.on_runner("runner-x")]))
    result = ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--github", env=hub.env)
    assert result.code == 1 and f"runner-fault: runner-x: {NO_DEVICE.message}" in result.out
