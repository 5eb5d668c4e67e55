"""A runner loses a device, is quarantined, its job is run again, and one issue tells it all."""

import itertools
import json

import pytest

from ci_matrix.github.transport import Transport
from tests.support.cli import ci_matrix
from tests.support.github_server import RUNNER_TOKEN, GitHubServer
from tests.watchdog.nights import lost_a_device, states


def begin(hub):
    hub.env |= {"CI_MATRIX_RUNNER_TOKEN": RUNNER_TOKEN, "CI_MATRIX_SLACK_WEBHOOK": hub.slack_url}
    hub.runner("runner-y")
    return hub.runner("runner-x"), lost_a_device(hub.workflow().run())


@pytest.fixture(autouse=True)
def _settings(hub):
    hub.settings("quarantine: true, retry: true")


def test_the_story(hub, tmp_path):
    runner, job = begin(hub)
    hub.sweep()
    assert [write.path.rpartition("/")[2] for write in hub.writes[:3]] == ["labels", "rerun", "issues"]
    assert runner.custom_labels == ["quarantined-gaudi2"]
    job.run.latest_jobs[0].become("success", minutes=0, runner="runner-y")
    hub.sweep()
    (issue,) = hub.issues
    undo = "ci-matrix quarantine runner-x --release --repo acme/fleet"
    told = ("7 of 8 devices answer", job["html_url"], "has quarantined", undo, "it passed when it was run again")
    assert issue["state"] == "open" and all(words in issue["body"] for words in told)
    assert hub.statuses[-1]["state"] == "success"
    hub.sweep()
    assert hub.writes == []

    assert ci_matrix(tmp_path, *undo.split()[1:], env=hub.env).code == 0
    hub.sweep()
    assert runner.custom_labels == ["gaudi2"] and states(hub) == ["closed"] and "has been released" in issue["body"]
    hub.sweep()
    assert hub.writes == [] and len(hub.slack_messages) == 2


def test_by_default_it_only_tells(hub):
    begin(hub)
    hub.settings("")
    hub.sweep()
    assert [write.path.split("/")[4] for write in hub.writes] == ["issues", "statuses"]


def test_a_dry_run_does_none_of_it(hub):
    begin(hub)
    actions = hub.sweep("--dry-run")["actions"]
    assert [action.split()[1] for action in actions] == ["quarantine", "run", "open", "send", "set"]
    assert all(action.startswith("would ") for action in actions) and hub.writes == hub.slack_messages == []


@pytest.mark.parametrize(
    ("lacking", "named", "quarantined", "attempts"),
    [
        ("the token", "CI_MATRIX_RUNNER_TOKEN is not set", False, 2),
        ("PUT", "Administration: write", False, 2),
        ("POST .*/rerun", "actions: write", True, 1),
    ],
)
def test_what_is_lacking_is_named_and_the_rest_is_done(hub, lacking, named, quarantined, attempts):
    runner, job = begin(hub)
    hub.fail(lacking, 403)
    if lacking == "the token":
        hub.env["CI_MATRIX_RUNNER_TOKEN"] = ""
    assert named in json.dumps(hub.sweep()["findings"])
    assert (runner.custom_labels != ["gaudi2"], job.run["run_attempt"]) == (quarantined, attempts)
    assert len(hub.issues) == len(hub.statuses) == len(hub.slack_messages) == 1
    assert ("has quarantined" in hub.issues[0]["body"]) == quarantined


def test_no_retry_while_the_quarantine_is_in_doubt(hub):
    _, job = begin(hub)
    hub.fail("PUT", 502, times=1)
    hub.sweep(code=3)
    assert job.run["run_attempt"] == 1
    hub.sweep()
    assert job.run["run_attempt"] == 2


def test_a_sweep_that_is_cut_off_after_any_request_does_nothing_twice(tmp_path, monkeypatch):
    send = Transport._send
    for last in itertools.count(1):
        with GitHubServer(over_http=False) as hub:
            hub.check_replies = False
            runner, job = begin(hub)

            def send_and_die(*arguments, hub=hub, last=last):
                response = send(*arguments)
                if len(hub.requests) == last:
                    raise SystemExit(137)
                return response

            monkeypatch.setattr(Transport, "_send", send_and_die)
            codes = [ci_matrix(tmp_path, "watchdog", env=hub.env).code for _ in range(2)]
            writes = [write.path.rpartition("/")[2] for write in hub.writes]
            assert [writes.count(name) for name in ("labels", "rerun", "issues")] == [1, 1, 1], last
            assert len(hub.statuses) == 1 and len(hub.slack_messages) <= 1, last
            assert "has quarantined" in hub.issues[0]["body"] and "again" in hub.issues[0]["body"].rpartition("\n")[0]
            assert (runner.custom_labels, job.run["run_attempt"]) == (["quarantined-gaudi2"], 2)
            if codes[0] != 137:
                break
    assert last > 15
