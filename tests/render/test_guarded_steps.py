"""The steps that `guard-steps: all` would miss, and what GitHub's runner would do otherwise than a job asks."""

import json

import pytest

from ci_matrix.agent.steps import script_key
from tests.support.cli import write_files
from tests.support.projects import SETTINGS, WITH_THE_COPY, project, rendered_jobs, rules_of_render, simple_job

CHECKOUT = "{uses: actions/checkout@v4}"


def rendered(folder, *steps, more="", accelerator="{image: next}", settings=SETTINGS, runners=None):
    job = simple_job(accelerator, more).partition("steps:")[0] + f"steps: [{', '.join(steps)}]"
    return rendered_jobs(project(folder, job, runners or {}, settings))["tests"]


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("bash", "bash"),
        ("sh -x {0}", "sh -x {0}"),
        ("bash -el {0}", "nice -n 0 bash -el {0}"),  # in a container
        ("python", "nice -n 0 python {0}"),
        ("/bin/bash -e {0}", "nice -n 0 /bin/bash -e {0}"),
        ("ci-matrix guard -- sh {0}", "ci-matrix guard -- sh {0}"),
    ],
)
def test_only_a_shell_that_the_action_would_miss_is_led_to_the_guard(tmp_path, shell, expected):
    assert rendered(tmp_path, f"{{run: a, shell: '{shell}'}}")["steps"][1] == {"run": "a", "shell": expected}


def test_many_missed_steps_share_a_default_shell(tmp_path):
    job = rendered(tmp_path, *["{run: a}"] * 4, more="defaults: {run: {shell: python, working-directory: src}}")
    assert job["defaults"]["run"] == {"shell": "nice -n 0 python {0}", "working-directory": "src"}
    assert job["steps"][1:5] == [{"run": "a"}] * 4


def test_a_step_that_opts_out_is_not_put_under_a_default(tmp_path):
    job = rendered(tmp_path, *["{run: a}"] * 4, "{run: b, guard: false}", more="defaults: {run: {shell: python}}")
    assert job["defaults"]["run"]["shell"] == "python" and "shell" not in job["steps"][5]


@pytest.mark.parametrize(
    ("runs_on", "step", "is_windows"),
    [
        ("[self-hosted, Windows]", "{run: a}", True),
        ("\"${{ vars.A == 1 && 'windows-gpu' || 'linux-gpu' }}\"", "{run: a}", True),
        ("'${{ vars.RUNNER }}'", "{run: a, shell: cmd}", True),
        ("'${{ vars.RUNNER }}'", "{run: a, shell: cmd, if: runner.os == 'Windows'}", False),
        ("'${{ vars.RUNNER }}'", "{run: a, shell: pwsh}", False),
    ],
)
def test_a_job_on_windows_gets_no_step_that_needs_sh(tmp_path, runs_on, step, is_windows):
    job = rendered(tmp_path, step, accelerator=f"{{runs-on: {runs_on}}}")
    assert (len(job["steps"]) == 1, "unguarded-job" in rules_of_render(tmp_path)) == (is_windows, is_windows)


def test_a_step_in_the_background_is_left_alone(tmp_path):
    assert rendered(tmp_path, "{run: a, background: true}")["steps"][1]["env"] == {"CI_MATRIX_GUARD": "off"}
    assert "unguarded-step" in rules_of_render(tmp_path)


def test_limits_that_cannot_reach_the_guard_are_named(tmp_path):
    rendered(tmp_path, "{run: a, timeout: 1m, env: '${{ fromJSON(vars.ENV) }}'}")
    assert "step-env" in rules_of_render(tmp_path)


@pytest.mark.parametrize(
    ("container", "path", "is_warned"),
    [
        ("true", "/opt/bin:/usr/bin:/usr/sbin", True),
        ("true", "/opt/bin:/usr/sbin:/bin", False),
        ("false", "/opt", False),
    ],
)
def test_a_steps_own_path_is_left_as_it_is_with_a_warning_where_it_hides_the_guard(
    tmp_path, container, path, is_warned
):
    job = rendered(
        tmp_path, f"{{run: a, env: {{PATH: '{path}'}}}}", accelerator=f"{{image: next, container: {container}}}"
    )
    assert (job["steps"][1]["env"], "step-path" in rules_of_render(tmp_path)) == ({"PATH": path}, is_warned)


def test_the_guard_is_told_each_steps_name_and_never_its_script(tmp_path):
    steps = [
        "{name: Build, run: make}",
        "{run: pytest, timeout: 1m}",
        "{name: 'Log in as ${{ secrets.A }}', run: 'login ${{ secrets.B }}'}",
        "{name: First, run: sync}",
        "{name: Second, run: sync}",
    ]
    preflight, *steps, _ = rendered(tmp_path, *steps)["steps"]
    assert json.loads(preflight["with"]["plan"])["steps"] == {script_key("make"): "Build"}
    assert [step.get("env", {}).get("CI_MATRIX_STEP") for step in steps] == [
        None,
        None,
        "Log in as ...",
        "First",
        "Second",
    ]


@pytest.mark.parametrize(
    ("steps", "settings", "position"),
    [
        (["{run: env}", "{run: sudo chown -R me .}", "{run: env}", CHECKOUT], WITH_THE_COPY, 2),
        (["{uses: acme/clean-workspace@v1}", CHECKOUT], WITH_THE_COPY, 1),
        (["{run: env}", CHECKOUT, "{run: rm -rf build}"], WITH_THE_COPY, 0),
        (["{run: rm -rf build && pytest}"], WITH_THE_COPY, 0),
        (["{run: sudo chown -R me .}", CHECKOUT], SETTINGS, 0),
    ],
)
def test_the_copy_is_fetched_after_the_jobs_repair_of_its_workspace(tmp_path, steps, settings, position):
    ids = [step.get("id", "") for step in rendered(tmp_path, *steps, settings=settings)["steps"]]
    assert next(index for index, name in enumerate(ids) if name.startswith("ci-matrix")) == position


@pytest.mark.parametrize(("options", "is_warned"), [("--user 1000", True), ("-u=ci", True), ("--user root", False)])
@pytest.mark.parametrize("settings", [SETTINGS, WITH_THE_COPY])
def test_another_user_may_not_be_able_to_fetch_the_copy(tmp_path, options, is_warned, settings):
    rendered(tmp_path, "{run: a}", more=f"container: {{image: a, options: {options}}}", settings=settings)
    assert ("container-user" in rules_of_render(tmp_path)) == (is_warned and settings == WITH_THE_COPY)


@pytest.mark.parametrize(("labels", "is_warned"), [("pool", True), ("self-hosted, pool", False)])
def test_a_scale_set_may_ignore_the_containers_options(tmp_path, labels, is_warned):
    pool = {"pool": f"kind: gaudi\nmatch: pool-*\nlabels: [{labels}]"}
    rendered(tmp_path, "{run: a}", accelerator="{image: next, runs-on: pool}", runners=pool)
    assert ("kubernetes-mode" in rules_of_render(tmp_path)) == is_warned


@pytest.mark.parametrize(
    ("files", "is_warned"),
    [
        ({".gitattributes": "/.github export-ignore"}, True),
        ({".gitattributes": ".* export-ignore"}, True),
        ({".github/.gitattributes": "actions/ export-ignore"}, True),
        ({".gitattributes": ".* export-ignore\n.github -export-ignore"}, False),
        ({".gitattributes": "# .github export-ignore\n.github/workflows export-ignore\n.github text"}, False),
        ({".gitattributes": ".github/** export-ignore"}, True),
        ({".gitattributes": "*.yml export-ignore"}, False),  # the copy's own attributes undo it
    ],
)
def test_an_archive_of_the_repository_may_lack_the_copy(tmp_path, files, is_warned):
    rendered(write_files(tmp_path, files), "{run: a}", settings=WITH_THE_COPY)
    assert ("export-ignore" in rules_of_render(tmp_path)) == is_warned
