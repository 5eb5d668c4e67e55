"""Rendered and hand-written workflows under act. Its containers are slow, so most run on Runner.Worker instead."""

import pytest

from tests.support.act import ACTION, run_workflow
from tests.support.cli import write_files
from tests.support.machines import GAUDI_IMAGE, gaudi
from tests.support.projects import WITH_THE_COPY, project, rendered_jobs, runner, simple_job, workflow

pytestmark = pytest.mark.system

NIGHTLY, NEXT = ".github/workflows/nightly.yml", GAUDI_IMAGE.format("1.20.0")
# act gives a container's options to Podman, which has no `habana` runtime.
OWN_CONTAINER = "container: {image: replaced, options: -e HABANA_VISIBLE_DEVICES=all}"
AFTERWARDS = """
  - {name: After a failure, if: failure(), guard: false, run: "true"}
  - {name: Always, if: always(), run: "true"}"""


def rendered(folder, job, settings=WITH_THE_COPY):
    rendered_jobs(project(folder, job, {"runner-x": runner("1.19.1")}, settings))
    return folder


@pytest.mark.parametrize("driver", ["1.19.1", "1.18.0"])
def test_only_a_fitting_machine_reaches_the_tests(tmp_path, driver):
    job = simple_job("{image: next, container: false}")
    run = run_workflow(rendered(tmp_path, job + AFTERWARDS), NIGHTLY, tools=gaudi(driver))
    fits = driver == "1.19.1"
    assert (run.code == 0, "echo the tests ran" in run.steps) == (fits, fits), run.log
    assert run.steps["Always"] == "success"
    assert (run.record("preflight").verdict, run.record().verdict) == (
        ("ok", "passed") if fits else ("mismatch", "mismatch")
    )
    assert fits or "1.19.1, the lowest version" in run.summary


def test_a_hung_step_in_a_container_fails_with_its_evidence(tmp_path):
    hang = "\n  - {name: Hang, run: 'import time; time.sleep(1000)', shell: python, stall-timeout: 2s}"
    folder = rendered(tmp_path, simple_job("{image: next}", OWN_CONTAINER) + hang + AFTERWARDS)
    run = run_workflow(folder, NIGHTLY, tools=gaudi("1.19.1"), images=[NEXT])
    assert (run.steps["Hang"], run.steps["After a failure"], run.record().verdict) == ("failure", "success", "hung"), (
        run.log
    )
    (artifact,) = (files for name, files in run.artifacts.items() if ".final.hung." in name)
    (evidence,) = (step.evidence for step in run.record().steps if step.name == "Hang")
    assert b" in <module>" in artifact[f"{evidence}/stacks.txt"] and "### Hung" in run.summary


def test_the_aggregate_fails_if_a_target_does(tmp_path):
    targets = "{container: false, targets: [{image: next}, {name: big, image: next, runs-on: [other], devices: 16}]}"
    project(tmp_path, runners={"runner-x": runner("1.19.1")}, text=workflow(simple_job(targets), on="push"))
    rendered_jobs(tmp_path)
    run = run_workflow(tmp_path, NIGHTLY, event="push", tools=gaudi("1.19.1"))
    assert run.jobs == {"tests--next": "success", "tests--big": "failure", "tests": "failure"}, run.log


def test_one_step_of_the_action_in_a_hand_written_workflow(tmp_path):
    job = f"""
        runs-on: self-hosted
        steps:
          - id: preflight
            uses: {ACTION}
            with: {{software: gaudi 1.20.0, stall-timeout: 2s}}
          - run: echo the verdict is ${{{{ steps.preflight.outputs.verdict }}}}; sleep 1000
            shell: ci-matrix guard -- bash -e {{0}}
          - if: always()
            uses: {ACTION}
            with: {{finish: true}}
    """
    run = run_workflow(write_files(tmp_path, {NIGHTLY: workflow(job)}), NIGHTLY, tools=gaudi("1.19.1"))
    assert "the verdict is ok" in run.log and run.record().verdict == "hung", run.log
    assert run.record().steps[0].name == "run step 1"
