"""The jobs that need no accelerator: the watchdog's, and the aggregates."""

import pytest
import yaml

from tests.support.projects import WITH_THE_COPY, project, rendered_jobs, simple_job, workflow
from tests.support.tools import workflow_problems

WATCHDOG = ".github/workflows/ci-matrix-watchdog.yml"


def rendered(folder, setting):
    text = workflow(simple_job("{targets: [{image: stable}, {image: next}]}"), on="push")
    jobs = rendered_jobs(project(folder, runners={}, settings=f"{WITH_THE_COPY}    {setting}\n", text=text))
    return jobs["tests"], yaml.load((folder / WATCHDOG).read_text(), yaml.BaseLoader)


@pytest.mark.parametrize("runs_on", [None, "linux-small", "[self-hosted, linux]", "{group: control, labels: [x64]}"])
def test_they_run_where_the_settings_say(tmp_path, runs_on):
    aggregate, watchdog = rendered(tmp_path, f"control-runs-on: {runs_on}" if runs_on else "")
    assert aggregate["runs-on"] == watchdog["jobs"]["sweep"]["runs-on"] == yaml.safe_load(runs_on or "ubuntu-latest")


@pytest.mark.parametrize(
    ("keys", "actions"),
    [("", "read"), ("cancel: true", "write"), ("retry: true", "write"), ("quarantine: true", "read")],
)
def test_the_watchdog_gets_only_the_rights_that_it_needs(tmp_path, keys, actions):
    sweep = rendered(tmp_path, f"watchdog: {{{keys}}}")[1]["jobs"]["sweep"]
    secrets = ["CI_MATRIX_SLACK_WEBHOOK", "CI_MATRIX_RUNNER_TOKEN"]
    assert sweep["permissions"]["actions"] == actions
    assert sweep["steps"][-1]["env"] == {name: f"${{{{ secrets.{name} }}}}" for name in secrets}


@pytest.mark.system
def test_an_included_workflow_starts_a_sweep(tmp_path):
    assert "workflow_run" not in rendered(tmp_path, "")[1]["on"]
    watchdog = rendered(tmp_path, "watchdog: {include: [night*], retry: true, quarantine: true}")[1]
    assert watchdog["on"]["workflow_run"]["workflows"] == ["nightly"]
    assert workflow_problems(tmp_path / WATCHDOG) == []
