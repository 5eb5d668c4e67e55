"""Rendered jobs on GitHub's own runner."""

import shutil

import pytest

from tests.support.machines import GAUDI_IMAGE, gaudi
from tests.support.projects import SETTINGS, WITH_THE_COPY, project, rendered_jobs, runner, simple_job
from tests.support.worker import Image, run_job

pytestmark = pytest.mark.system

NIGHTLY = ".github/workflows/nightly.yml"
ON_THE_HOST = "{image: next, container: false}"
# The job's own way to its devices, since this engine has no `habana` runtime.
OWN_CONTAINER = "container: {image: replaced, options: -e HABANA_VISIBLE_DEVICES=all}"
CLEAN_UP = "\n  - {name: Clean up, if: always(), run: 'true'}"


def rendered(folder, job, settings=WITH_THE_COPY):
    rendered_jobs(project(folder, job, {"runner-x": runner("1.19.1")}, settings))
    return folder


def run(folder, driver="1.19.1"):
    return run_job(folder / NIGHTLY, project=folder, tools=gaudi(driver))


def test_the_copy_guards_a_job_in_a_container_and_steps_keep_their_own_settings(tmp_path):
    steps = """
  - {name: Workspace, run: 'test -z "$(ls -A)"'}
  - {name: Path, run: 'import os; assert os.getenv("PATH") == "/a:/bin"', shell: 'python3 {0}', env: {PATH: '/a:/bin'}}
  - {name: Hang, run: "python3 -c 'import time; time.sleep(1000)'", stall-timeout: 2s}"""
    job = run(rendered(tmp_path, simple_job("{image: next}", OWN_CONTAINER) + steps + CLEAN_UP))
    outcomes = [job.steps[name] for name in ("Workspace", "Path", "Hang", "Clean up")]
    assert outcomes == ["success", "success", "failure", "success"], job.log
    record = job.record()
    assert (record.verdict, job.left_running) == ("hung", [])
    assert [step.verdict for step in record.steps if step.name == "Hang"] == ["hung"]


@pytest.mark.parametrize(
    ("source", "settings"),
    [(simple_job(ON_THE_HOST), SETTINGS), (simple_job("{image: next}", OWN_CONTAINER), WITH_THE_COPY)],
    ids=["the action, on the host", "the copy, in a container"],
)
def test_a_mismatch_stops_the_job_and_its_clean_up_runs(tmp_path, source, settings):
    job = run(rendered(tmp_path, source + CLEAN_UP, settings), driver="1.18.0")
    assert (job.conclusion, job.steps["Clean up"], job.record().verdict) == ("failure", "success", "mismatch"), job.log
    assert "the tests ran" not in job.log and "1.19.1, the lowest version" in job.summary


def test_a_job_that_has_the_action_keeps_its_warn_and_gets_a_final_record(tmp_path):
    own_step = "steps:\n  - {uses: acme/ci-matrix@v1, with: {preflight: warn}}"
    job = run(rendered(tmp_path, simple_job(ON_THE_HOST).replace("steps:", own_step), SETTINGS), driver="1.18.0")
    assert (job.conclusion, job.record().stage) == ("success", "final"), job.log
    assert "the tests ran" in job.log and "1.19.1, the lowest version" in job.summary


def test_an_image_without_python_still_runs_its_steps(tmp_path):
    folder = rendered(tmp_path, simple_job("{image: next}", OWN_CONTAINER))
    job = run_job(folder / NIGHTLY, project=folder, images={GAUDI_IMAGE.format("1.20.0"): Image(python=False)})
    assert job.conclusion == "success" and "the tests ran" in job.log and "no Python 3.8" in job.log, job.log


def test_a_job_that_cannot_fetch_the_copy_runs_and_says_so(tmp_path):
    shutil.rmtree(rendered(tmp_path, simple_job(ON_THE_HOST)) / ".github/actions")
    job = run(tmp_path)
    assert job.conclusion == "success" and "the tests ran" in job.log, job.log
    assert any("nothing was checked or guarded" in each["message"] for each in job.annotations)


def test_a_container_that_does_not_start_is_the_only_error(tmp_path):
    job = run(rendered(tmp_path, simple_job("{image: next, options: --no-such-option}", OWN_CONTAINER)))
    assert job.conclusion == "failure" and list(job.steps.values()).count("failure") == 1, job.log
