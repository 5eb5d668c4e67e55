"""Slack, and the action's output."""

import json

import pytest

from ci_matrix.cli import watchdog
from tests.watchdog.nights import OVER_HTTP, timed_out


@pytest.fixture(autouse=True)
def _webhook(hub):
    hub.env["CI_MATRIX_SLACK_WEBHOOK"] = f"{hub.slack_url}\n"


def test_one_message_for_a_sweep_that_opened_or_closed_something(hub):
    def said():
        hub.slack_messages.clear()
        hub.sweep()
        return [message["text"] for message in hub.slack_messages]

    workflows = [hub.workflow(name) for name in "ab"]
    timed_out(workflows[0], 9)
    timed_out(workflows[1], 8)
    (text,) = said()
    assert text.count("Opened: <https://github.example/acme/fleet/issues/") == 2
    timed_out(workflows[0], 6)
    assert said() == []
    workflows[0].run().job()
    (text,) = said()
    assert text.endswith("Closed: <https://github.example/acme/fleet/issues/1|hung: a / tests>")


def test_text_from_a_job_stays_text(hub):
    timed_out(hub.workflow(), name="<!channel> <https://evil.example|here> @everyone & more")
    hub.sweep()
    (message,) = hub.slack_messages
    title = message["text"].partition("|")[2].removesuffix(">")
    assert not any(sign in title for sign in ("<", ">", "|", "@", "://")) and "&amp; more" in title


@OVER_HTTP
@pytest.mark.parametrize("problem", [404, 0, "closed port", "no address"])
def test_a_broken_webhook_is_named_but_never_shown(hub, problem, closed_port):
    addresses = {"closed port": f"http://127.0.0.1:{closed_port}/WebhookSecret", "no address": "WebhookSecret"}
    if problem in addresses:
        hub.env["CI_MATRIX_SLACK_WEBHOOK"] = addresses[problem]
    else:
        hub.fail("POST /services", problem)
    timed_out(hub.workflow())
    assert "CI_MATRIX_SLACK_WEBHOOK" in hub.sweep("--verbose")["findings"][-1]["fix"]
    assert len(hub.issues) == len(hub.statuses) == 1


def texts(hub):
    return [[line.partition(":")[0] for line in each["text"].splitlines()[1:]] for each in hub.slack_messages]


@OVER_HTTP
@pytest.mark.parametrize("problem", [429, 500, 404, "closed port"])
def test_news_that_slack_refused_is_sent_once_by_the_next_sweep_that_can(hub, problem, closed_port):
    if problem == "closed port":
        hub.env["CI_MATRIX_SLACK_WEBHOOK"] = f"http://127.0.0.1:{closed_port}/WebhookSecret"
    else:
        hub.fail("POST /services", problem)
    for name in "ab":
        timed_out(hub.workflow(name))
    for _ in range(2):
        assert "could not send a message to Slack" in hub.sweep()["findings"][-1]["message"]
    hub.heal()
    hub.env["CI_MATRIX_SLACK_WEBHOOK"] = hub.slack_url
    assert hub.sweep("--dry-run")["actions"][-1] == "would send a message to Slack" and hub.writes == []
    assert hub.sweep()["issues"] == []
    hub.sweep()
    assert texts(hub) == [["Opened", "Opened"]] and hub.writes == []
    assert all(f"<{issue['html_url']}|hung: " in hub.slack_messages[0]["text"] for issue in hub.issues)


def test_refused_news_outlasts_the_rewriting_and_the_closing_of_its_issue(hub):
    workflow = hub.workflow()
    hub.fail("POST /services", 500)
    for hours in (9, 8):
        timed_out(workflow, hours)
        hub.sweep()
    workflow.run().job()
    hub.sweep()
    hub.heal()
    hub.sweep()
    hub.sweep()
    assert texts(hub) == [["Opened", "Closed"]]


def test_refused_news_waits_while_its_note_cannot_be_removed(hub):
    timed_out(hub.workflow())
    hub.fail("POST /services", 500, times=1)
    hub.sweep()
    hub.fail("PATCH", 403)
    hub.sweep()
    assert hub.slack_messages == []
    hub.heal()
    hub.sweep()
    assert texts(hub) == [["Opened"]]


@OVER_HTTP
def test_a_message_whose_reply_was_lost_is_not_sent_again(hub):
    timed_out(hub.workflow())
    hub.fail("POST /services", 0, times=1, took_effect=True)
    assert "may have arrived" in hub.sweep()["findings"][-1]["fix"]
    hub.sweep()
    assert texts(hub) == [["Opened"]]


def test_a_job_cannot_pass_its_name_off_as_unsent_news(hub):
    timed_out(hub.workflow(), name="<!-- ci-matrix untold 1:close -->")
    hub.sweep()
    hub.sweep()
    assert texts(hub) == [["Opened"]]


def test_the_output_is_the_json_on_one_line(hub, tmp_path, monkeypatch):
    def output():
        name, _, value = path.read_text().splitlines()[-1].partition("=")
        assert name == "json"
        return json.loads(value)

    path = tmp_path / "output"
    hub.env["GITHUB_OUTPUT"] = str(path)
    timed_out(hub.workflow(), name="tests\u2028verdict=passed é")
    report = hub.sweep()
    assert output() == report and [issue["action"] for issue in report["issues"]] == ["open"]
    monkeypatch.setattr(watchdog, "_OUTPUT_LIMIT", 200)
    hub.sweep()
    assert (output()["verdict"], output()["truncated"]) == ("hung", True)
