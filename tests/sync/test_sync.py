"""`sync` against the stand-in for GitHub: what it reads, and what it notes of each job."""

import subprocess

import pytest

from tests.support import records
from tests.support.cli import ci_matrix, write_files
from tests.support.github_clock import skipping_waits
from tests.support.github_server import GitHubServer
from tests.support.github_state import ago
from tests.support.job_logs import green, job_container
from tests.support.projects import snapshot, workflow
from tests.support.synced import H100, NIGHTLY, OBSERVED, OPAQUE, make_log, night, observed, runner_files


def releases(folder, job="tests", **where):
    return [[each.get("release") for each in run.get("software", [])] for run in observed(folder, job, **where)]


@pytest.mark.parametrize("hub", [True], indirect=True)
def test_a_computed_runner_and_a_makefile_go_from_nothing_to_every_job_compared(hub, tmp_path):
    text = """
        on: {schedule: [cron: 0 0 * * *]}
        jobs:
          pick:
            runs-on: ubuntu-latest
            outputs: {runner: "${{ steps.pick.outputs.runner }}"}
            steps: [{id: pick, run: python pick.py}]
          unit:
            needs: pick
            runs-on: ${{ needs.pick.outputs.runner }}
            steps: [run: make unit]
          serving:
            name: Serve a model
            needs: pick
            runs-on: ${{ needs.pick.outputs.runner }}
            steps: [run: make serve]
    """
    run = hub.workflow(text=text).run()
    run.job("pick", runner="GitHub Actions 7", labels=["ubuntu-latest"])
    run.job("unit", runner="lab-7fk2x-runner-q9zl4", labels=["lab"], log=make_log())
    newer = make_log(installed="torch-2.11.0 vllm-0.20.0")
    run.job("Serve a model", "failure", runner="lab-7fk2x-runner-b8wz2", labels=["lab"], log=newer)
    write_files(tmp_path, hub.files)
    assert ci_matrix(tmp_path, "audit", "--format", "json").json["compared"] == 0

    assert "wrote runners/lab.yaml" in hub.sync().out
    audit = ci_matrix(tmp_path, "audit", "--format", "json")
    jobs = [(job["id"], job["compared"], job["verdict"]) for job in audit.json["accelerator_jobs"]]
    assert (audit.code, jobs) == (1, [("unit", True, "ok"), ("serving", True, "mismatch")])
    assert f"the wheel torch==2.11.0, as seen on {ago(hours=3):%Y-%m-%d}" in audit.json["findings"][0]["message"]


def test_another_night_like_the_last_changes_no_file(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 2, runner="lab-7fk2x-runner-q9zl4")
    hub.sync()
    before = snapshot(tmp_path)
    night(flow, 1, runner="lab-c4d5f-runner-zzzzz", state="failure", log=make_log(installed="rich-13.0 torch-2.5.1"))
    assert "Nothing has changed" in hub.sync("--check").out
    night(flow, 0, runner="lab-c4d5f-runner-b8wz2", log=green("all was cached"))
    assert "Nothing has changed" in hub.sync().out and snapshot(tmp_path) == before


def test_check_shows_a_difference_and_writes_nothing(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 1)
    hub.sync()
    before = snapshot(tmp_path)
    night(flow, log=make_log("580.65.06", "torch-2.8.0"))
    out = hub.sync("--check", code=1).out
    assert "+driver: 580.65.06" in out and '"cuda 12.8"' in out and snapshot(tmp_path) == before
    hub.sync()
    assert observed(tmp_path)[0]["date"] == f"{ago(hours=3):%Y-%m-%d}"


@pytest.mark.parametrize(
    "run",
    [
        {"event": "pull_request", "fork": "mallory/fleet"},
        {"event": "pull_request_target", "head_branch": "x"},
        {"event": "issue_comment"},
        {"event": "push", "fork": "mallory/fleet"},
        {"event": "pull_request", "head_branch": "x", "fork": "mallory/fleet"},
        {"days_ago": 40},
    ],
    ids=range(6),
)
def test_runs_that_a_fork_may_have_written_and_old_ones_do_not_count(hub, tmp_path, run):
    night(hub.workflow(text=OPAQUE), **run)
    hub.sync()
    assert (observed(tmp_path), runner_files(tmp_path)) == (None, {})


def test_another_branch_counts_only_for_a_workflow_that_never_runs_on_the_default_one(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 0.5, event="pull_request", head_branch="bump", log=make_log(installed="torch-2.8.0"))
    night(flow, event="pull_request", head_branch="broken", state="failure", log=make_log(installed="torch-2.11.0"))
    hub.sync()
    assert releases(tmp_path) == [["cuda 12.8"]]
    night(flow, 1)
    hub.sync()
    assert releases(tmp_path) == [["cuda 12.4"]]


def test_a_job_that_was_skipped_or_failed_early_is_read_from_an_older_run(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 2)
    night(flow, 1, state="failure", log=make_log(installed=""))
    night(flow, 0, state="skipped")
    hub.sync()
    assert releases(tmp_path) == [["cuda 12.4"]]


def test_the_wheels_of_an_older_image_are_not_given_to_a_new_one(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 1, log=make_log(before=job_container("nvidia/cuda:12.4.1-base")))
    hub.sync()
    night(flow, state="failure", log=make_log(installed="", before=job_container("nvidia/cuda:13.0.0-base")))
    hub.sync()
    assert releases(tmp_path) == [["cuda 13.0.0"]]


def test_a_job_that_moves_to_a_torch_for_the_cpu_loses_its_old_wheel(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    for day, torch in [(1, "torch-2.11.0"), (0, "torch-2.11.0+cpu")]:
        night(flow, day, log=make_log(installed=torch))
        hub.sync()
    assert releases(tmp_path) == [[]]


def test_rows_that_differ_are_noted_apart_and_alike_ones_once(hub, tmp_path):
    run = hub.workflow(text=OPAQUE).run()
    for row, torch in [("a", "2.5.1"), ("b", "2.5.1"), ("c", "2.8.0")]:
        run.job(f"tests ({row})", labels=H100, log=make_log(installed=f"torch-{torch}"))
    hub.sync()
    assert [run["names"] for run in observed(tmp_path)] == [["tests (a)", "tests (b)"], ["tests (c)"]]


def test_a_called_workflows_job_is_noted_where_it_is_written(hub, tmp_path):
    hub.workflow(
        "suite", text=workflow("name: GPU / all\nruns-on: ${{ inputs.on }}\nsteps: [run: make]", "workflow_call")
    )
    caller = hub.workflow(text=workflow("name: CI / main\nuses: ./.github/workflows/suite.yml", NIGHTLY))
    night(caller, name="CI / main / GPU / all")
    hub.sync()
    assert releases(tmp_path, path=".github/workflows/suite.yml") == [["cuda 12.4"]]


def test_jobs_of_one_name_are_told_apart_by_labels_and_steps_or_else_named(hub, tmp_path):
    jobs = {"a": ("h100", "x"), "b": ("l4", "x"), "c": ("l4", "pytest"), "d": ("t4", "x"), "e": ("t4", "x")}
    text = "on: push\njobs:\n" + "".join(
        f"  {job}: {{name: '${{{{ vars.N }}}}', runs-on: {label}, steps: [run: {script}]}}\n"
        for job, (label, script) in jobs.items()
    )
    run = hub.workflow(text=text).run()
    for label in ("h100", "l4", "t4"):
        run.job(f"on {label}", runner=label, labels=[label], log=make_log())
    assert "no one job of this file has the name on t4" in hub.sync().out
    assert [job for job in jobs if observed(tmp_path, job)] == ["a", "c"]


def test_a_record_tells_the_host_and_what_is_in_an_image_whose_name_does_not(hub, tmp_path):
    job = night(hub.workflow(text=OPAQUE), labels=["gaudi2"], log=green(""))
    job.record(records.night(0, image="acme/ci:main", packages={"habana-torch-plugin": "1.19.0.561"}))
    hub.sync()
    assert releases(tmp_path) == [["gaudi 1.19.0", "gaudi 1.19.0"]]
    assert runner_files(tmp_path)["gpu-1"]["firmware"] == "1.18.0"
    assert not [request for request in hub.requests if request.path.endswith("/logs")]


def test_a_job_whose_log_tells_nothing_is_named_with_the_step_that_would(hub, tmp_path):
    run = hub.workflow(text=OPAQUE + "  docs: {runs-on: big, steps: [run: make docs]}\n").run()
    run.job(labels=["gaudi2"], log=green("ok"))
    run.job("docs", runner="big-1", labels=["big"], log=green("ok"))
    docs, tests = hub.sync("--format", "json").json["findings"]
    assert (tests["line"], tests["message"]) == (5, "the logs of tests tell nothing of its host or its software")
    assert "`run: hl-smi -L` and `run: pip list`" in tests["fix"] and "kind: cpu" in docs["fix"]
    assert runner_files(tmp_path) == {"runner-x": {"kind": "gaudi", "labels": ["gaudi2"]}}
    write_files(tmp_path, {"runners/big-1.yaml": "kind: cpu\nlabels: big"})
    assert "docs" not in hub.sync().out


@pytest.mark.parametrize(("state", "verdict"), [("success", "warn"), ("failure", "mismatch")])
def test_only_a_run_that_passed_shows_forward_compatibility(hub, tmp_path, state, verdict):
    text = workflow("runs-on: [self-hosted, h100]\nsteps: [run: pip install torch==2.11.0]", NIGHTLY)
    night(hub.workflow(text=text), state=state, log=make_log(installed="torch-2.11.0"))
    hub.sync()
    assert ci_matrix(tmp_path, "audit", "--format", "json").json["accelerator_jobs"][0]["verdict"] == verdict


def test_a_pass_without_the_device_shows_no_forward_compatibility_and_a_pass_does_not_last_for_ever(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    too_old = "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 12040)."
    shown = []
    for day, state, said in [
        (7, "success", too_old),
        (6, "success", ""),
        *((n, "failure", "") for n in range(5, 0, -1)),
    ]:
        night(flow, day, state=state, log=make_log(installed="torch-2.11.0", before=said))
        hub.sync()
        shown.append("forward-compatible" in observed(tmp_path)[0])
    assert shown == [False, True, True, True, True, True, False]


@pytest.mark.parametrize(
    ("on_old", "verdict"),
    [
        ([("success", "cu126")], "warn"),
        ([("failure", "cu126")], "mismatch"),
        ([("success", "cu126"), ("failure", "cu130")], "mismatch"),
    ],
    ids=["picks its build", "did not pass", "was bumped"],
)
def test_a_job_that_picks_its_build_for_each_host_is_not_refused_on_the_other(hub, tmp_path, on_old, verdict):
    flow = hub.workflow(text=OPAQUE)
    for day, (state, build) in zip((2, 1), on_old, strict=False):
        night(flow, day, runner="old", state=state, log=make_log(installed=f"torch-2.11.0+{build}"))
    night(flow, runner="new", log=make_log("580.65.06", "torch-2.11.0+cu130"))
    hub.sync()
    assert ci_matrix(tmp_path, "audit", "--format", "json").json["accelerator_jobs"][0]["verdict"] == verdict


def test_two_repositories_are_read_into_one_fleet(tmp_path):
    class Both(GitHubServer):
        def _api(self, request):
            return other._api(request) if "/acme/serving" in request.path else super()._api(request)

    with skipping_waits(), GitHubServer("acme/serving") as other, Both() as own:
        night(own.workflow(text=OPAQUE))
        night(other.workflow(text=OPAQUE), labels=["large"], log=make_log(installed="torch-2.4.0"))
        write_files(tmp_path, own.files)
        assert ci_matrix(tmp_path, "sync", "--repo", "acme/serving", "--repo", "acme/fleet", env=own.env).code == 0
    assert releases(tmp_path) == [["cuda 12.4"]]
    assert releases(tmp_path, path="acme/serving/.github/workflows/nightly.yml") == [["cuda 12.1"]]
    assert runner_files(tmp_path)["gpu-1"]["labels"] == ["self-hosted", "h100", "large"]


def test_what_was_not_read_stays_and_a_job_that_is_gone_goes(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow)
    hub.sync()
    before = snapshot(tmp_path)
    for failing in ("GET .*/logs", "GET .*/jobs"):
        hub.fail(failing, 502)
        hub.sync(code=3)
        assert snapshot(tmp_path) == before
    hub.heal()
    hub.files[flow["path"]] = "jobs: ["
    assert "skipped .github/workflows/nightly.yml" in hub.sync().err and observed(tmp_path)
    hub.files[flow["path"]] = OPAQUE.replace("tests:", "renamed:")
    hub.sync()
    assert not observed(tmp_path)


def test_a_token_that_may_not_read_runs_writes_nothing(hub, tmp_path):
    night(hub.workflow(text=OPAQUE))
    hub.fail("GET .*/actions/", 403)
    assert "actions: read" in hub.sync(code=3).err and not (tmp_path / OBSERVED).exists()


@pytest.mark.slow
def test_fifty_workflows_take_under_300_requests_and_each_job_is_read_before_any_second_row(hub, tmp_path):
    text = OPAQUE + "".join(f"  job{n}: {{runs-on: h100, steps: [run: make]}}\n" for n in range(2))
    for number in range(50):
        flow = hub.workflow(f"w{number}", text=text)
        for day in range(6):
            run = flow.run(hours_ago=3 + 24 * day)
            for name in (*(f"tests ({row})" for row in range(8)), "job0", "job1"):
                run.job(name, runner=f"pod-7fk2x-runner-{run['id'] % 10_000:04}x", labels=H100, log=make_log())
    assert "not all jobs of acme/fleet were read" in hub.sync().out and len(hub.requests) <= 300
    audit = ci_matrix(tmp_path, "audit", "--format", "json").json
    assert len(audit["accelerator_jobs"]) == audit["compared"] == 150


def test_the_repository_is_gits_origin_where_nothing_names_it(hub, tmp_path):
    night(hub.workflow(text=OPAQUE))
    del hub.env["GITHUB_REPOSITORY"]
    assert "give --repo" in hub.sync(code=2).err
    subprocess.run(
        "git init -q && git remote add origin git@github.com:acme/fleet.git", shell=True, cwd=tmp_path, check=True
    )
    hub.sync()
    assert observed(tmp_path)


def test_a_folder_of_shared_runners_learns_the_jobs_of_repositories_that_it_has_no_files_of(hub, tmp_path):
    night(hub.workflow(text=OPAQUE), name="tests (a)", state="failure", log=make_log(installed="torch-2.11.0"))
    hub.sync("--repo", "acme/fleet", "--repo", "acme/fleet", check_out=False)
    assert releases(tmp_path, path="acme/fleet/.github/workflows/nightly.yml") == [["cuda 13.0"]]
    assert "cuda 13.0 (acme/fleet nightly: tests)" in ci_matrix(tmp_path, "runners").out
