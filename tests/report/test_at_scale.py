"""The page of a large repository, read from the stand-in for GitHub and opened in Chromium."""

import re

import pytest

from tests.support import job_logs
from tests.support.cli import ci_matrix, write_files
from tests.support.github_server import GitHubServer
from tests.support.records import busy_month, night

pytestmark = pytest.mark.system

TIMED_OUT = ["The job has exceeded the maximum execution time of 5h0m0s"]
FIRST_TEXT = "headings => headings.map(heading => heading.firstChild.textContent)"


@pytest.fixture
def hub():
    with GitHubServer(over_http=False) as server:
        server.check_replies = False
        yield server


@pytest.fixture
def report(show, hub, tmp_path):
    def opened(**options):
        done = ci_matrix(tmp_path, "report", "--out", "site", env=hub.env)
        assert done.code == 0, done.err
        page = show(tmp_path / "site/index.html", **options)
        page.said = done.out + done.err
        return page

    return opened


def run(workflow, days_ago, **fields):
    """It starts at this time of day, so that it falls on that very date."""
    return workflow.run(hours_ago=24 * days_ago, **fields)


def titles(page, section):
    return [text.strip() for text in page.locator(f"#{section} h4").evaluate_all(FIRST_TEXT)]


def signs(page, title):
    cell = page.locator(".cell", has=page.locator("h4", has_text=title))
    return "".join(cell.locator(".nights > *").all_text_contents())


def test_with_over_a_thousand_runs_every_workflow_has_all_its_nights(hub, report):
    smoke, nightly = hub.workflow("smoke"), hub.workflow("nightly")
    for number in range(30 * 48):
        smoke.run(hours_ago=number / 2).job("ping", minutes=1)
    for day in range(35):
        run(nightly, day).job("tests", "failure" if day == 29 else "success")
    page = report()
    assert (signs(page, "smoke"), signs(page, "nightly")) == ("✓" * 30, "✕" + "✓" * 29)
    assert "last few runs were taken of smoke" in page.inner_text("body") and not page.locator("#incomplete").count()


def test_a_quota_that_ends_early_still_shows_thirty_nights_and_says_what_it_left(hub, report):
    for number in range(12):
        workflow = hub.workflow(f"w{number:02}")
        for day in range(30):
            is_red = day == 2 * number
            run(workflow, day).job("tests", *["cancelled"] * is_red, annotations=TIMED_OUT * is_red).record(night(0))
    hub.quota = 300
    page = report()
    for number in range(12):
        assert re.fullmatch(f"[✓○]{{{29 - 2 * number}}}H[✓○]*", signs(page, f"w{number:02}"))
    assert titles(page, "broken") == ["w00 / tests"] and len(titles(page, "passing")) == 11
    unread = page.locator(".nights .unread[href*='/actions/runs/']").count()
    told = f"the jobs of {unread} runs, of which {unread} passed, from "
    assert unread and told in page.inner_text("#incomplete") and told in page.said
    assert 100 <= hub.quota < 105 and "HL-225" in page.inner_text("#runners")


def test_a_large_red_matrix_leaves_requests_for_the_other_workflows(hub, report):
    small, large = hub.workflow("small"), hub.workflow("large")
    small.run(hours_ago=5).job("tests", "cancelled", annotations=TIMED_OUT)
    matrix = large.run(hours_ago=3)
    for row in range(250):
        matrix.job(f"tests ({row})", "failure", minutes=row + 1, log="FAILED test_a.py::test_a")
    hub.quota = 150
    page = report()
    assert signs(page, "small").strip("·") == "H"
    assert re.search(r"why 2\d\d jobs did not pass", page.inner_text("#incomplete"))
    assert "and the cause was not read" in page.inner_text("#broken")


def test_a_cell_that_has_stopped_running_is_not_passing(hub, report):
    nightly, dead, weekly = map(hub.workflow, ("nightly", "dead", "weekly"))
    others = [hub.workflow(f"other-{number}") for number in range(5)]
    for day in range(30):
        tonight = run(nightly, day)
        tonight.job("kept")
        tonight.job("skipped", "success" if day >= 4 else "skipped")
        if day >= 10:
            tonight.job("removed")
        for workflow in [*others, *[dead] * (day >= 3), *[weekly] * (day % 7 == 6)]:
            run(workflow, day).job()
    hub.quota = 230  # too little to list every run
    page = report()
    assert titles(page, "stopped") == ["dead / tests", "nightly / skipped", "nightly / removed"]
    assert {"nightly / kept", "weekly / tests"} < set(titles(page, "passing"))
    assert signs(page, "removed") == "✓" * 20 + "·" * 10


def test_a_run_that_failed_before_any_job_started_is_not_passing(hub, report):
    workflow = hub.workflow()
    run(workflow, 1).job()
    for each in (workflow, hub.workflow("new")):
        run(each, 0, status="completed", conclusion="startup_failure")
    page = report()
    assert sorted(titles(page, "broken")) == ["new / new", "nightly / tests"]
    assert signs(page, "tests").endswith("✓✕")


def test_a_stale_list_does_not_make_a_workflow_look_stopped(hub, report):
    workflow = hub.workflow()
    for day in range(10):
        run(workflow, day).job().run.indexed = day > 3
    assert titles(report(), "passing") == ["nightly / tests"]


def test_the_watchdogs_include_and_exclude_hold(hub, report, tmp_path):
    write_files(tmp_path, {"ci-matrix.yaml": "watchdog: {include: [called.yml], exclude: [chore.yml]}"})
    called = hub.workflow("called")
    run(called, 1, event="workflow_dispatch").job()
    run(called, 0, event="workflow_dispatch", head_branch="side").job("tests", "failure")
    run(called, 0, event="pull_request", fork="else/fleet").job("tests", "failure")
    for name, event in (("chore", "schedule"), ("ci-matrix-watchdog", "schedule"), ("manual", "workflow_dispatch")):
        run(hub.workflow(name), 0, event=event).job()
    page = report()
    assert page.locator(".cell").count() == 1 and titles(page, "passing") == ["called / tests"]


@pytest.mark.parametrize("ref", ["main", "refs/heads/release/1.2"])
def test_a_ref_after_a_runs_path_is_no_part_of_its_files_name(hub, report, tmp_path, ref):
    write_files(tmp_path, {"ci-matrix.yaml": "watchdog: {exclude: [chore.yml]}"})
    for workflow in map(hub.workflow, ("nightly", "tests@night", "chore", "ci-matrix-watchdog")):
        run(workflow, 0, path=f"{workflow['path']}@{ref}").job()
    assert sorted(titles(report(), "passing")) == ["nightly / tests", "tests@night / tests"]


def test_a_run_whose_jobs_github_withholds_is_shown_as_not_read(hub, report):
    workflow = hub.workflow()
    run(workflow, 1).job()
    for each in (workflow, hub.workflow("hidden")):
        hub.fail(f"GET .*/runs/{run(each, 0).job('tests', 'failure').run['id']}/jobs", 404)
    page = report()
    assert signs(page, "tests").endswith("✓?") and titles(page, "unsettled") == ["nightly / tests"]
    assert "404" in page.text_content("#incomplete") and "any job of hidden;" in page.inner_text("#incomplete")


def test_two_hundred_cells_lead_with_their_causes_and_fold_what_is_green(hub, report):
    busy_month(hub, nights=3)
    page = report(width=360, height=740)
    assert page.locator("nav a").all_inner_texts() == ["41 broken, by 4 causes", "159 passing"]
    causes = [
        (each.locator(".badge").first.inner_text(), each.locator(".cell").count())
        for each in page.locator(".cause").all()
    ]
    assert causes == [("M mismatch", 25), ("F runner-fault", 12), ("H hung", 3), ("✕ failed", 1)]
    assert page.locator(".cell:visible").count() == 1 and page.locator(".cause").first.bounding_box()["y"] < 500
    assert page.locator("#passing").bounding_box()["y"] < 3 * 740
    page.click("#passing .more > summary")
    assert page.locator("#passing .cell:visible").count() == 159
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_cells_latest_green_night_is_not_passed_if_its_device_never_started(hub, report):
    unused = job_logs.green("UserWarning: The NVIDIA driver on your system is too old\n=== 90 skipped in 2s ===")
    workflow = hub.workflow()
    for day in range(3):
        latest = run(workflow, day)
        latest.job("skips", log=unused)
        latest.job("works", log=job_logs.green("=== 90 passed in 2s ==="))
        latest.job("guarded").record(night(1))
    page = report()
    assert signs(page, "skips").count("✓") == 2 and signs(page, "works").count("✓") == 3
    assert sum(request.path.endswith("/logs") for request in hub.requests) == 2
