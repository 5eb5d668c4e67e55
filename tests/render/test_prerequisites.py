"""What render says that workflows need of GitHub, and what it tells a job on Enterprise Server."""

import json

import pytest

from tests.support.cli import ci_matrix
from tests.support.projects import SETTINGS, WITH_THE_COPY, project, rendered_jobs

RUNNER, ACCESS = "runner 2.327.1 or later", "If acme/ci-matrix is private"


def needs(folder):
    said = " ".join(ci_matrix(folder, "render").out.split())
    return [need for need in (RUNNER, ACCESS) if need in said]


def test_each_need_is_said_when_a_workflow_first_has_it(tmp_path):
    assert needs(project(tmp_path, runners={}, settings=WITH_THE_COPY)) == [RUNNER]
    assert needs(project(tmp_path, runners={}, settings=SETTINGS)) == [RUNNER, ACCESS]
    assert needs(project(tmp_path, runners={}, settings=SETTINGS.replace("@v1", "@v2"))) == []


def test_older_pins_need_no_newer_runner(tmp_path):
    pins = "    pins: {actions/checkout: v4, actions/upload-artifact: v4}\n"
    assert needs(project(tmp_path, runners={}, settings=WITH_THE_COPY + pins)) == []


@pytest.mark.parametrize(("pin", "is_v3"), [("v3", True), (f"{'a1' * 20} # v3.2.2", True), ("v4", None), ("v30", None)])
def test_a_job_is_told_that_its_upload_works_on_enterprise_server(tmp_path, pin, is_v3):
    settings = f"{SETTINGS}    pins:\n      actions/upload-artifact: {pin}\n"
    inputs = rendered_jobs(project(tmp_path, runners={}, settings=settings))["tests"]["steps"][0]["with"]
    assert json.loads(inputs.get("plan", "{}")).get("upload-v3") is is_v3
