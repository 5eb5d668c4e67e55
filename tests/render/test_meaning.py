"""A rendered job means what its source does: its locks, its result and its devices."""

import pytest

from tests.support.cli import write_files
from tests.support.projects import project, rendered_jobs, simple_job, workflow

TARGETS = "{targets: [{image: stable}, {image: next}, {image: cuda}]}"
PER_BRANCH = "${{ github.workflow }}-${{ github.ref }}"
GAUDI = "-e OMPI_MCA_btl_vader_single_copy_mechanism=none --cap-add=sys_nice --ipc=host"


def with_groups(folder, ours, theirs, where=".github/workflows", accelerator=TARGETS):
    other = f"name: other\non: push\njobs:\n  a:\n    runs-on: x\n    concurrency: {theirs}\n    steps: [{{run: a}}]\n"
    project(folder, simple_job(accelerator, f"concurrency:\n  group: {ours}"), runners={})
    return list(rendered_jobs(write_files(folder, {f"{where}/other.yml": other})).values())


@pytest.mark.parametrize(
    ("ours", "theirs", "where"),
    [
        ("rack-4", "rack-4", ".github/workflows"),
        ("rack-4", "{group: RACK-4}", "workflows"),
        ("rack-${{ vars.RACK }}", "rack-4", ".github/workflows"),
        ("rack-4", "rack-${{ inputs.rack }}", ".github/workflows"),
        ("${{ vars.LOCK }}", "${{vars.LOCK}}", ".github/workflows"),
    ],
)
def test_a_shared_group_keeps_its_name_and_the_targets_take_turns(tmp_path, ours, theirs, where):
    jobs = with_groups(tmp_path, ours, theirs, where)
    assert [job["concurrency"]["group"] for job in jobs] == [ours] * 3
    assert [job.get("needs") for job in jobs] == [None, ["tests--stable"], ["tests--stable", "tests--next"]]
    assert jobs[1]["if"] == "${{ (!cancelled()) && (needs.tests--stable.result != 'cancelled') }}"


@pytest.mark.parametrize(("ours", "theirs"), [("rack-4", "rack-5"), (PER_BRANCH, PER_BRANCH), ("a", "${{ vars.A }}")])
def test_targets_run_side_by_side_in_a_group_of_the_jobs_own(tmp_path, ours, theirs):
    jobs = with_groups(tmp_path, ours, theirs)
    assert [job["concurrency"]["group"] for job in jobs] == [f"{ours}-{name}" for name in ("stable", "next", "cuda")]
    assert not any("needs" in job for job in jobs)


def test_one_target_keeps_the_jobs_group(tmp_path):
    assert with_groups(tmp_path, "a", "b", accelerator="{image: next}")[0]["concurrency"] == {"group": "a"}


def test_a_job_runs_after_a_skipped_target_however_it_spells_its_needs(tmp_path):
    split = simple_job("{targets: [{image: stable, events: push}, {image: next}]}")
    text = workflow(split, on="push") + "\n  report: {needs: TESTS, runs-on: ubuntu-latest, steps: [{run: a}]}\n"
    jobs = rendered_jobs(project(tmp_path, runners={}, text=text))
    assert jobs["report"]["if"] == "${{ !cancelled() && needs.TESTS.result == 'success' }}"


def test_the_aggregate_does_not_start_in_a_cancelled_run(tmp_path):
    jobs = rendered_jobs(project(tmp_path, runners={}, text=workflow(simple_job(TARGETS), on="push")))
    assert jobs["tests"]["if"].startswith("${{ !cancelled() && (")


@pytest.mark.parametrize(
    ("own", "accelerator", "expected"),
    [
        ("--shm-size 8g", "image: cuda", "--gpus all --ipc=host --shm-size 8g"),
        ("--ipc private", "image: cuda", "--gpus all --ipc private"),
        ("--gpus '\"device=0,1\"'  --init", "image: cuda", "--gpus '\"device=0,1\"'  --init"),
        ("--gpus 1 --shm-size 8g", "software: cuda 12.4, options: --init", "--gpus 1 --init"),
        ("--gpus 1 --shm-size 8g", "options: --init", "--gpus 1 --init"),
        ("--gpus 1", "image: cuda, options: --gpus=2", "--gpus=2"),
        (
            "--device /dev/kfd --group-add render -v a:b",
            "options: --init",
            "--device /dev/kfd --group-add render --init",
        ),
        ("--gpus all --init", "image: next", f"--runtime=habana -e HABANA_VISIBLE_DEVICES=all {GAUDI} --init"),
        ("--device /dev/kfd --device /dev/dri --group-add video", "image: cuda", "--gpus all --ipc=host"),
        ("--runtime=habana --init", "image: cuda", "--gpus all --ipc=host --init"),
        (
            "--init",
            "image: next, options: --env HABANA_VISIBLE_DEVICES=0",
            f"--runtime=habana {GAUDI} --env HABANA_VISIBLE_DEVICES=0",
        ),
        ("${{ vars.OPTIONS }}", "image: cuda", "${{ vars.OPTIONS }}"),
    ],
)
def test_a_container_keeps_its_way_to_the_devices(tmp_path, own, accelerator, expected):
    job = simple_job(f"{{{accelerator}}}", f"container:\n  image: acme/own\n  options: {own}")
    assert rendered_jobs(project(tmp_path, job, runners={}))["tests"]["container"]["options"] == expected


def test_where_devices_are_named_one_by_one_a_job_gets_those_that_every_runner_has(tmp_path):
    runners = {f"npu-{n}": f"kind: ascend\nlabels: [self-hosted, gaudi2]\ndevices: {n}" for n in (2, 8)}
    job = rendered_jobs(project(tmp_path, simple_job("{image: acme/npu, software: ascend 9.0}"), runners))["tests"]
    assert "/dev/davinci1 " in job["container"]["options"] and "/dev/davinci2" not in job["container"]["options"]
