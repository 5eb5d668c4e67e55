"""Seven nights of real pytest under the action: one test is flaky, one breaks with a package, and one with a commit."""

import html
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.support import records
from tests.support.action import Job
from tests.support.cli import ci_matrix, write_files
from tests.support.github_clock import skipping_waits
from tests.support.github_server import GitHubServer
from tests.support.github_state import ago

pytestmark = pytest.mark.slow

SUITE = """\
import os
from fastmath import scale
from model import loss

def test_sampling():
    assert os.environ["LUCK"] == "good"

def test_scale():
    assert scale(2) == 4

def test_loss():
    assert loss() < 1

def test_steady():
    pass
"""
FLAKY, BY_PACKAGE, BY_COMMIT = (f"tests/test_model.py::test_{name}" for name in ("sampling", "scale", "loss"))
BAD_LUCK, NEW_FASTMATH, BAD_COMMIT = (1, 3, 6), 4, 6  # nights, from 0


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Dana", "-c", "user.email=dana@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def install(site, name, version, code=""):
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    write_files(site, {f"{name}/__init__.py": code, f"{name}-{version}.dist-info/METADATA": ""})


@pytest.fixture(scope="module", params=["a JUnit file", "the plug-in"])
def week(request, tmp_path_factory):
    """The checkout, each night's record, and the commits."""
    top = tmp_path_factory.mktemp("week")
    checkout, site, nights, commits = top / "checkout", top / "site-packages", [], {}
    write_files(checkout, {"tests/test_model.py": SUITE, "conftest.py": "", "model.py": "loss = lambda: 0.5\n"})
    git(checkout, "init", "-q")
    for number in range(7):
        install(
            site, "fastmath", *(("2.0", "scale = abs") if number >= NEW_FASTMATH else ("1.0", "scale = (2).__mul__"))
        )
        install(site, "aardvark", f"1.{number}")  # which changes every night, and breaks nothing
        title = "Drop the clipping" if number == BAD_COMMIT else f"Edit the notes, part {number}"
        write_files(checkout, {"model.py": "loss = lambda: 7\n"} if number == BAD_COMMIT else {"NOTES": title})
        git(checkout, "add", ".")
        git(checkout, "commit", "-qm", title)
        sha = git(checkout, "rev-parse", "HEAD")
        commits[sha] = title, "Dana"
        folder = shutil.copytree(checkout, top / f"night-{number}")
        facts = {
            "GITHUB_SHA": sha,
            "GITHUB_RUN_ID": str(100 + number),
            "GITHUB_JOB": "tests",
            "GITHUB_WORKFLOW": "nightly",
        }
        job = Job(
            folder, PYTHONPATH=str(site), PYTHONDONTWRITEBYTECODE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **facts
        )
        job.preflight(resume_tests=str(request.param == "the plug-in"))
        report = "--junitxml=out/junit.xml" if request.param == "a JUnit file" else ""
        done = job.plain_step(f"{sys.executable} -m pytest {report}", LUCK="bad" if number in BAD_LUCK else "good")
        record, start = job.finish("failure" if done.returncode else "success"), ago(days=6 - number, hours=1)
        nights.append(replace(record, started_at=start, recorded_at=start + timedelta(minutes=40)))
    return checkout, nights, commits


@pytest.fixture
def hub(week):
    with GitHubServer(over_http=False) as server, skipping_waits():
        server.commits = week[2]
        yield server


def add_night(workflow, number, record):
    run = workflow.run(hours_ago=3 + 24 * (6 - number), sha=record.job.commit)
    run.job("tests", "success" if record.verdict == "passed" else "failure").record(record)
    return run["id"]


def check_explanation(result, run_ids):
    (job,) = result.json["jobs"]
    told = [(test["id"], test["state"], test["since"]) for test in job["tests"]]
    assert told == [(BY_COMMIT, "new", run_ids[6]), (BY_PACKAGE, "failing", run_ids[4]), (FLAKY, "flaky", run_ids[1])]
    by_commit, by_package, flaky = ([each["text"] for each in test["suspects"]] for test in job["tests"])
    assert by_commit[0].endswith("by Dana: Drop the clipping") and not any("fastmath" in text for text in by_commit)
    assert by_package[0].startswith("fastmath went from 1.0 to 2.0") and by_package[1].endswith("notes, part 4")
    assert not flaky and job["fix"] == f"run {BY_COMMIT} alone"


def test_explain_tells_each_test_from_saved_records(week, tmp_path):
    checkout, nights, _ = week
    records.save(tmp_path, *nights)
    check_explanation(ci_matrix(checkout, "explain", tmp_path, "--format", "json"), range(100, 107))
    text = ci_matrix(checkout, "explain", tmp_path).out
    assert f"  new: {BY_COMMIT}\n" in text and "flaky, failed in 3 of 6 runs" in text


def test_explain_tells_the_same_from_github(week, hub, tmp_path):
    workflow = hub.workflow()
    run_ids = [add_night(workflow, number, record) for number, record in enumerate(week[1])]
    check_explanation(ci_matrix(tmp_path, "explain", run_ids[-1], "--format", "json", env=hub.env), run_ids)


def check_story(text):
    """Each test stands under its state, and before its first suspect."""
    parts = [
        "new",
        BY_COMMIT,
        "Drop the clipping",
        "failing",
        BY_PACKAGE,
        "fastmath went from 1.0 to 2.0",
        "flaky",
        FLAKY,
    ]
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL | re.IGNORECASE), text
    firsts = re.findall(r"be the cause:\s*(?:1\. |</p>\s*<ol>\s*<li>)([^\n<]*)", text)
    assert len(firsts) == 2 and "Drop the clipping" in firsts[0] and "fastmath" in firsts[1]


def test_the_page_tells_each_test(week, tmp_path):
    checkout, nights, _ = week
    records.save(tmp_path / "records", *nights)
    assert ci_matrix(checkout, "report", "--records", tmp_path / "records", "--out", tmp_path).code == 0
    check_story(html.unescape((tmp_path / "index.html").read_text().partition("</h3>")[2]))


def test_one_issue_is_kept_and_only_new_failures_notify(week, hub, tmp_path):
    workflow, told = hub.workflow(cron="0 0 30 2 *"), []  # which is never missed
    write_files(tmp_path, {"ci-matrix.yaml": "watchdog: {tests: true}\n"})

    def sweep():
        hub.slack_messages.clear()
        env = {**hub.env, "CI_MATRIX_SLACK_WEBHOOK": hub.slack_url}
        report = ci_matrix(tmp_path, "watchdog", "--format", "json", env=env).json
        said = re.findall(r"tests/\S+", "".join(message["text"] for message in hub.slack_messages))
        return [event["action"] for event in report["issues"]], said

    for number, record in enumerate(week[1]):
        add_night(workflow, number, record)
        told.append(sweep())
        assert sweep() == ([], [])
    quiet = [], []
    opened, closed = (["open"], [FLAKY]), (["close"], [])
    assert told == [quiet, opened, closed, quiet, (["reopen"], [BY_PACKAGE]), quiet, (["comment"], [BY_COMMIT])]
    (issue,), ((_, comment),) = hub.issues, hub.comments
    assert issue["state"] == "open" and BY_COMMIT in comment and FLAKY not in comment
    check_story(issue["body"])
    add_night(workflow, 6.1, week[1][0])
    assert sweep() == closed


def test_a_first_sweep_on_the_last_night_tells_the_same(week, hub, tmp_path):
    workflow = hub.workflow()
    for number, record in enumerate(week[1]):
        add_night(workflow, number, record)
    ci_matrix(write_files(tmp_path, {"ci-matrix.yaml": "watchdog: {tests: true}\n"}), "watchdog", env=hub.env)
    (issue,) = hub.issues
    check_story(issue["body"])
