"""Steps under `parallel:` and in the background, in what `audit` reads and what `render` writes."""

import pytest
import yaml

from tests.support.cli import ci_matrix
from tests.support.projects import WITH_THE_COPY, project, rendered_jobs, rules_of_render, simple_job
from tests.support.tools import github_parser
from tests.workflows.test_wheels import NEW, audited, verdict

RENDERED = ".github/workflows/nightly.yml"
GROUP = """
  - parallel:  # the suites
      # slow
      - name: Unit
        run: pytest tests/unit
        stall-timeout: 1h
      - run: import lint
        shell: python
      - {run: ./serve, guard: false}
      - uses: actions/cache@v5"""


def job_with(steps, accelerator="{image: next}"):
    return simple_job(accelerator).partition("steps:")[0] + f"steps:{steps}"


def test_a_remote_action_in_a_group_is_awaited_since_it_may_be_a_composite_one(tmp_path):
    steps = "\n  - parallel:\n      - uses: acme/run-tests@v1\n      - run: make docs"
    _, group, _ = rendered_jobs(project(tmp_path, job_with(steps), {}))["tests"]["steps"]
    assert group["parallel"][0] == {"uses": "acme/run-tests@v1", "env": {"CI_MATRIX_PARALLEL": "true"}}


@pytest.mark.system
def test_steps_in_a_group_get_their_limits_shells_and_names(tmp_path):
    preflight, group, _ = rendered_jobs(project(tmp_path, job_with(GROUP), {}))["tests"]["steps"]
    awaited = {"CI_MATRIX_PARALLEL": "true"}
    assert group["parallel"] == [
        {"name": "Unit", "run": "pytest tests/unit", "env": {"CI_MATRIX_STALL_TIMEOUT": "1h", **awaited}},
        {"run": "import lint", "shell": "nice -n 0 python {0}", "env": awaited},
        {"run": "./serve", "env": {"CI_MATRIX_GUARD": "off"}},
        {"uses": "actions/cache@v5", "env": awaited},
    ]
    assert list(yaml.safe_load(preflight["with"]["plan"])["steps"].values()) == ["Unit"]
    assert all(comment in (tmp_path / RENDERED).read_text() for comment in ("# the suites", "# slow"))
    assert github_parser(RENDERED, cwd=tmp_path) == []


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("[{parallel: [{run: a, stall-timout: 1m}]}]", "did you mean 'stall-timeout'"),
        ("[{parallel: [{run: a, timeout-minutes: 999}]}]", "999"),
        ("[{parallel: [{run: a, id: ci-matrix}]}]", "one that render adds"),
        ("[{parallel: [a]}]", "this step is not a map"),
        ("[{parallel: [{run: a}], guard: false}]", "put it on the steps within"),
        ("[{run: a, id: a, background: true}, {wait: a, guard: false}]", "runs nothing"),
    ],
)
def test_a_mistake_in_or_on_a_group_is_refused(tmp_path, steps, said):
    result = ci_matrix(project(tmp_path, job_with(f" {steps}"), {}), "render")
    assert result.code == 2 and said in result.err


def test_the_copy_is_fetched_after_a_repair_that_precedes_a_groups_checkout(tmp_path):
    steps = " [{run: 'sudo chown -R me .'}, {parallel: [{uses: actions/checkout@v4}, {run: a}]}]"
    rendered = rendered_jobs(project(tmp_path, job_with(steps), {}, WITH_THE_COPY))["tests"]["steps"]
    assert [step.get("id") for step in rendered[:4]] == [None, "ci-matrix-fetch", "ci-matrix", None]


def test_the_copy_is_fetched_once_a_repair_in_the_background_is_over(tmp_path):
    steps = " [{run: 'sudo chown -R me .', id: fix, background: true}, {wait: fix}, {uses: actions/checkout@v4}]"
    rendered = rendered_jobs(project(tmp_path, job_with(steps), {}, WITH_THE_COPY))["tests"]["steps"]
    assert [step.get("id") for step in rendered[:3]] == ["fix", None, "ci-matrix-fetch"]


def test_a_background_step_that_sets_a_limit_is_guarded(tmp_path):
    folder = project(tmp_path, job_with(" [{run: a, background: true, timeout: 10m}]"), {})
    assert rendered_jobs(folder)["tests"]["steps"][1]["env"] == {"CI_MATRIX_TIMEOUT": "10m"}
    assert "unguarded-step" not in rules_of_render(folder)


@pytest.mark.parametrize("step", ["run: a", "uses: ./tests"])
@pytest.mark.parametrize(
    ("following", "is_guarded"),
    [("{wait: a}", True), ("{wait-all: }", True), ("{wait: b}", False), ("{cancel: a}", False), ("{run: c}", False)],
)
def test_a_background_step_is_guarded_only_if_the_next_step_waits_for_it(tmp_path, step, following, is_guarded):
    folder = project(tmp_path, job_with(f" [{{{step}, id: a, background: true}}, {following}]"), {})
    assert rendered_jobs(folder)["tests"]["steps"][1].get("env") == (None if is_guarded else {"CI_MATRIX_GUARD": "off"})
    assert ("unguarded-step" not in rules_of_render(folder)) == is_guarded


def test_a_step_that_cannot_be_told_of_its_group_is_named(tmp_path):
    steps = " [{parallel: [{run: a, env: '${{ fromJSON(vars.E) }}'}, {run: b}]}]"
    assert "step-env" in rules_of_render(project(tmp_path, job_with(steps), {}))


def test_a_bump_within_a_group_is_carried_back(tmp_path):
    rendered_jobs(project(tmp_path, job_with(GROUP), {}))
    (tmp_path / RENDERED).write_text((tmp_path / RENDERED).read_text().replace("cache@v5", "cache@v6"))
    rendered_jobs(tmp_path, "--pull-pins")
    assert "actions/cache@v6" in (tmp_path / "workflows/nightly.yml").read_text()


@pytest.mark.system
@pytest.mark.parametrize(
    ("later", "waits"),
    [("{run: c}", True), ("{wait: a}", True), ("{wait: [a, b]}", False), ("{wait: a}, {cancel: b}", False)],
)
def test_the_record_is_finished_once_every_background_step_has_ended(tmp_path, later, waits):
    steps = f" [{{run: a, id: a, background: true}}, {{run: b, id: b, background: true}}, {later}]"
    *_, before_finish, _ = rendered_jobs(project(tmp_path, job_with(steps), {}))["tests"]["steps"]
    assert ("wait-all" in before_finish) == waits
    assert github_parser(RENDERED, cwd=tmp_path) == []


def test_audit_reads_what_a_group_installs(tmp_path):
    steps = f"[{{parallel: [{{run: 'pip install {NEW}'}}, {{run: make}}]}}, {{run: pytest}}]"
    assert verdict(audited(tmp_path, f"runs-on: gpu\nsteps: {steps}")) == "mismatch"
