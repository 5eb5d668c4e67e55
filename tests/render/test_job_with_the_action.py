"""A job that used the action before it was imported keeps that step, and gets no second."""

import pytest

from tests.support.cli import ci_matrix
from tests.support.projects import SETTINGS, WITH_THE_COPY, project, rendered_jobs, rules_of_render
from tests.support.tools import github_parser

START = "{uses: acme/ci-matrix@v0, id: ci-matrix, with: {preflight: warn, on-hang: warn, software: gaudi 1.18.0}}"
FINISH = "{uses: acme/ci-matrix@v0, if: always(), with: {finish: true}}"


def job(steps, accelerator="{}"):
    return f"runs-on: [self-hosted, gaudi2]\ntimeout-minutes: 90\naccelerator: {accelerator}\nsteps: [{steps}]"


@pytest.mark.parametrize("settings", [SETTINGS, WITH_THE_COPY], ids=["remote", "copy"])
def test_its_steps_and_their_inputs_stay(tmp_path, settings):
    folder = project(tmp_path, job(f"{START}, {{run: pytest}}, {FINISH}"), settings=settings)
    start, tests, finish = rendered_jobs(folder)["tests"]["steps"]
    assert (start["uses"], start["id"], tests) == ("acme/ci-matrix@v0", "ci-matrix", {"run": "pytest"})
    assert finish == {"uses": "acme/ci-matrix@v0", "if": "always()", "with": {"finish": "true"}}
    assert "runner-x" in start["with"].pop("plan")
    assert start["with"] == {
        "preflight": "warn",
        "on-hang": "warn",
        "software": "gaudi 1.18.0",
        "guard-steps": "all",
        "job-timeout-minutes": "90",
    }


@pytest.mark.system
def test_one_with_no_finish_gets_it(tmp_path):
    _, _, finish, upload = rendered_jobs(project(tmp_path, job(f"{START}, {{run: pytest}}")))["tests"]["steps"]
    assert finish["if"] == "always() && env.CI_MATRIX_HOME" and upload["uses"].startswith("actions/upload-artifact@")
    assert github_parser(".github/workflows/nightly.yml", cwd=tmp_path) == []


def test_the_software_that_it_states_is_routed(tmp_path):
    step = "{uses: acme/ci-matrix@v0, with: {software: gaudi 1.20.0}}"
    result = ci_matrix(project(tmp_path, job(f"{step}, {{run: pytest}}")), "render")
    assert result.code == 1 and "gaudi 1.20.0 does not fit" in result.out


def test_a_key_of_the_target_replaces_the_input(tmp_path):
    folder = project(tmp_path, job(f"{START}, {{run: pytest}}", "{image: next, preflight: enforce}"), {})
    inputs = rendered_jobs(folder)["tests"]["steps"][0]["with"]
    assert "/1.20.0/" in inputs["image"] and inputs["on-hang"] == "warn"
    assert inputs.keys().isdisjoint({"preflight", "software"})


def test_a_step_before_it_is_said_to_be_unguarded(tmp_path):
    folder = project(tmp_path, job(f"{{run: ./clean}}, {START}, {{run: pytest}}"))
    assert rendered_jobs(folder)["tests"]["steps"][0] == {"run": "./clean"}
    assert "unguarded-step" in rules_of_render(folder)


def test_it_is_refused_in_a_group(tmp_path):
    result = ci_matrix(project(tmp_path, job(f"{{parallel: [{START}, {{run: pytest}}]}}")), "render")
    assert result.code == 2 and "put it before the group" in result.err


@pytest.mark.parametrize("uses", ["./.github/actions/generate-ci-matrix", "acme/ci-matrix-report@v1"])
def test_another_action_with_a_like_name_is_left_alone_and_the_job_gets_ours(tmp_path, uses):
    other = f"{{uses: {uses}, with: {{software: gaudi 1.20.0}}}}"
    start, kept, *_ = rendered_jobs(project(tmp_path, job(f"{other}, {{run: pytest}}")))["tests"]["steps"]
    assert start["uses"] == "acme/ci-matrix@v1" and "software" not in start["with"]
    assert kept == {"uses": uses, "with": {"software": "gaudi 1.20.0"}}


def test_it_is_known_under_the_name_that_the_settings_give(tmp_path):
    steps = "{uses: acme/nightly-guard@v0, with: {preflight: warn}}, {run: pytest}"
    folder = project(tmp_path, job(steps), settings=SETTINGS.replace("ci-matrix@", "nightly-guard@"))
    start = rendered_jobs(folder)["tests"]["steps"][0]
    assert (start["uses"], start["with"]["preflight"]) == ("acme/nightly-guard@v0", "warn")
