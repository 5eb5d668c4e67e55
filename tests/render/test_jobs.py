import json

import pytest

from tests.support.cli import ci_matrix
from tests.support.projects import SETTINGS, project, rendered_jobs, runner, simple_job, workflow
from tests.support.tools import workflow_problems

NEW = {"runner-x": runner("1.19.1")}
EVERYTHING = """\
# The first comment
name: nightly
on: {pull_request: , schedule: [{cron: "23 0 * * *"}]}
permissions: {contents: read}
defaults: {run: {working-directory: src}}
jobs:
  tests:
    name: Tests  # beside the name
    runs-on: [self-hosted, gaudi2]
    if: github.repository == 'acme/project'
    concurrency: {group: gpu}
    strategy:
      matrix:
        python: [3.10, "3.11"]
    env: {MODE: 0755, FLAG: yes}
    accelerator:
      # inside the block
      env: {A: block, B: block}
      stall-timeout: 5m
      targets:
        - {image: next, env: {B: target}, requires: {driver: ">=1.19.1"}, profile: true}
        - {image: cuda, runs-on: h100, options: --gpus 2, events: [schedule], preflight: warn}
        - {name: host, image: next, container: false}
    steps:
      - &hello
        run: |
          echo "${{ matrix.python }}"  # in the script
      - {run: make, shell: bash, busy-timeout: 3h, timeout-minutes: 200}
      - run: ./serve
        guard: false  # it is silent
  report:
    needs: tests
    runs-on: ubuntu-latest
    steps: [*hello]
# The last comment
""".replace('"${{ matrix.python }}"', "hello")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = project(
        tmp_path_factory.mktemp("everything"), runners=NEW, text=EVERYTHING, settings=SETTINGS.replace("action:", "#")
    )
    return folder, rendered_jobs(folder)


def step(job, **having):
    return next(each for each in job["steps"] if having.items() <= each.items())


@pytest.mark.system
def test_actionlint_githubs_parser_and_zizmor_find_nothing(everything):
    files = sorted((everything[0] / ".github/workflows").iterdir())
    assert len(files) == 2 and workflow_problems(*files) == []


def test_what_the_user_typed_is_kept(everything):
    text = (everything[0] / ".github/workflows/nightly.yml").read_text()
    comments = [
        "The first comment",
        "beside the name",
        "inside the block",
        "in the script",
        "it is silent",
        "The last comment",
    ]
    for typed in [*comments, "on: {pull_request: ,", '[3.10, "3.11"]', "MODE: 0755", "FLAG: yes"]:
        assert typed in text


def test_each_target_is_a_job_and_the_id_stays_as_an_aggregate(everything):
    jobs = everything[1]
    assert list(jobs) == ["tests--next", "tests--cuda", "tests--host", "tests", "report"]
    assert [job["name"] for job in list(jobs.values())[:4]] == ["Tests (next)", "Tests (cuda)", "Tests (host)", "Tests"]
    assert jobs["tests"]["needs"] == list(jobs)[:3]
    assert jobs["tests--next"]["concurrency"] != jobs["tests--cuda"]["concurrency"]
    assert (
        jobs["tests--cuda"]["if"] == "${{ (github.event_name == 'schedule') && (github.repository == 'acme/project') }}"
    )
    assert jobs["report"]["if"] == "${{ !cancelled() && needs.tests.result == 'success' }}"
    assert jobs["report"]["steps"] == [{"run": "echo hello  # in the script\n"}]


def test_target_keys(everything):
    gaudi, cuda, host = list(everything[1].values())[:3]
    assert gaudi["env"] == {"MODE": "0755", "FLAG": "yes", "A": "block", "B": "target", "CI_MATRIX_TARGET": "next"}
    assert gaudi["timeout-minutes"] == "360" and "--runtime=habana" in gaudi["container"]["options"]
    assert cuda["container"] == {"image": "ghcr.io/acme/ci:main", "options": "--ipc=host --gpus 2"}
    assert "container" not in host and "1.20.0" in host["env"]["CI_MATRIX_IMAGE"]
    inputs = step(gaudi, name="Preflight")["with"]
    assert (inputs["stall-timeout"], json.loads(inputs["plan"])["requires"]["driver"]) == ("5m", [">=1.19.1"])
    assert {"software": "cuda 12.4", "preflight": "warn"}.items() <= step(cuda, name="Preflight")["with"].items()


def test_only_steps_with_limits_of_their_own_are_rewritten(everything):
    gaudi = everything[1]["tests--next"]
    assert step(gaudi, name="Preflight")["with"]["guard-steps"] == "all"
    assert {"run": "echo hello  # in the script\n"} in gaudi["steps"]
    make = step(gaudi, run="make")
    assert make["shell"] == "bash"
    assert make["env"] == {"CI_MATRIX_STEP_MINUTES": "200", "CI_MATRIX_BUSY_TIMEOUT": "3h"}
    assert step(gaudi, run="./serve") == {"run": "./serve", "env": {"CI_MATRIX_GUARD": "off"}}


def test_an_empty_block_adopts_a_job_as_it_is(tmp_path):
    container = "container: {image: 'nvidia/cuda:12.4.1-devel', options: --init}"
    jobs = rendered_jobs(project(tmp_path, simple_job("{}", container), runners={}))
    assert list(jobs) == ["tests"] and jobs["tests"]["container"] == {
        "image": "nvidia/cuda:12.4.1-devel",
        "options": "--init",
    }
    assert jobs["tests"]["steps"][0]["uses"] == "acme/ci-matrix@v1" and "permissions" not in jobs["tests"]


def test_aliases_in_a_matrix_become_references(tmp_path):
    job = simple_job("{image: '${{ matrix.image }}'}", "strategy: {matrix: {n: [1, 2], image: [stable, next]}}")
    image = rendered_jobs(project(tmp_path, job, NEW))["tests"]["container"]["image"]
    assert (
        image.startswith("${{ (matrix.image == 'stable') && 'vault.habana.ai/gaudi-docker/1.18.0/")
        and "1.20.0" in image
    )


def test_a_call_of_a_reusable_workflow_is_only_checked(tmp_path):
    call = "uses: ./.github/workflows/other.yml\naccelerator: {image: next, runs-on: gaudi2}"
    assert ci_matrix(project(tmp_path, call), "render").code == 1
    assert rendered_jobs(project(tmp_path, call, NEW)) == {"tests": {"uses": "./.github/workflows/other.yml"}}


def test_pwsh_is_left_unguarded_and_render_says_so(tmp_path):
    project(tmp_path, simple_job(more="defaults: {run: {shell: pwsh}}"), NEW)
    assert "shell" not in step(rendered_jobs(tmp_path)["tests"], run="echo the tests ran")
    assert "[unguarded-step]" in ci_matrix(tmp_path, "render").out


@pytest.mark.parametrize("uploads", [False, True])
def test_secrets_are_named_to_the_guard_only_where_output_is_uploaded(tmp_path, uploads):
    steps = "\n  - run: login ${{ secrets.A }}\n    env: {LICENCE: '${{ secrets.B }}'}"
    job = rendered_jobs(project(tmp_path, simple_job(f"{{image: next, upload-output: {uploads}}}") + steps, NEW))[
        "tests"
    ]
    copied = {"CI_MATRIX_SECRET_1": "${{ secrets.A }}"} if uploads else {}
    assert step(job, run="login ${{ secrets.A }}")["env"] == {"LICENCE": "${{ secrets.B }}", **copied}
    told = job.get("env", {}).get("CI_MATRIX_SECRETS"), step(job, name="Preflight")["with"].get("upload-output")
    assert told == (("LICENCE", "true") if uploads else (None, None))


@pytest.mark.parametrize(
    ("registry", "told"),
    [("${{ secrets.REGISTRY }}", "secret"), ("${{ env.HIDDEN }}", "secret"), ("${{ vars.OPEN }}", "${{ vars.OPEN }}")],
)
def test_a_secret_in_an_images_name_is_not_handed_to_the_record(tmp_path, registry, told):
    target = f"{{image: '{registry}/ci:cuda12.4', container: false}}"
    job = rendered_jobs(project(tmp_path, simple_job(target, "env: {HIDDEN: '${{ secrets.A }}'}"), {}))["tests"]
    assert step(job, name="Preflight")["with"]["image"] == f"{told}/ci:cuda12.4"
    assert job["env"]["CI_MATRIX_IMAGE"] == f"{registry}/ci:cuda12.4"


def test_a_reason_stays_text_in_the_workflow(tmp_path):
    reason = "a: '${{ secrets.X }}' \" $(id) #"
    runners = {"runner-x": runner("1.19.1", more=f"maintenance: {json.dumps(reason)}")}
    plan = step(
        rendered_jobs(project(tmp_path, runners=runners, text=workflow(simple_job())))["tests"], name="Preflight"
    )["with"]["plan"]
    assert "${{" not in plan and json.loads(plan)["runners"][0]["maintenance"] == reason
