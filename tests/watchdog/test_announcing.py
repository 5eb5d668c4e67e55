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
