"""The runner files that `sync` writes."""

from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.core.labels import pool_pattern
from tests.support.cli import ci_matrix, write_files
from tests.support.synced import H100, OPAQUE, make_log, night, observed, runner_files

MODEL = "NVIDIA H100 80GB HBM3"


def test_a_machine_gets_a_file_with_its_last_versions_and_all_that_jobs_asked_of_it(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    night(flow, 1, labels=["self-hosted", "large"], log=make_log("535.54.03"))
    night(flow)["runner_group_name"] = "Lab: west"
    hub.sync()
    facts = {"kind": "cuda", "model": MODEL, "devices": "2", "driver": "550.90.07", "group": "Lab: west"}
    assert runner_files(tmp_path) == {"gpu-1": {**facts, "labels": ["self-hosted", "h100", "large"]}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "# R4\nkind: cuda\ndriver: '535.54.03'  # ask Ops\nssh: ci@gpu-1\nlabels:\n  - large  # big\n  - H100\n",
            "# R4\nkind: cuda\ndriver: '550.90.07'  # ask Ops\nssh: ci@gpu-1\nlabels:\n  - large  # big\n  - H100\n"
            f"  - self-hosted\nmodel: {MODEL}\ndevices: 2\n",
        ),
        (
            "\ufeffkind: cuda\r\nmodel: H100\r\ndevices: 8\r\nlabels: [h100]  #\r\n",
            "\ufeffkind: cuda\r\nmodel: H100\r\ndevices: 8\r\nlabels: [h100, self-hosted]  #\r\ndriver: 550.90.07\r\n",
        ),
        (
            "{kind: cuda, model: H100, devices: 2, labels: h100}",
            "{kind: cuda, model: H100, devices: 2, labels: [h100, self-hosted], driver: 550.90.07}",
        ),
    ],
    ids=range(3),
)
def test_a_file_keeps_its_comments_keys_and_layout(hub, tmp_path, before, after):
    write_files(tmp_path, {"runners/GPU-1.yml": before.encode()})
    night(hub.workflow(text=OPAQUE))
    hub.sync()
    assert (tmp_path / "runners/GPU-1.yml").read_bytes() == after.encode()
    assert "Nothing has changed" in hub.sync().out


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("gpu-7fk2x-runner-q9zl4", "gpu-?????-runner-?????"),
        ("arc-h100-runner-abcde", "arc-h100-runner-?????"),
        ("deployment-8bx2z-kq7vw", "deployment-?????-?????"),
        ("i-07a31c088bbb395f9", "i-*"),
        ("ip-10-0-39-17", "ip-*"),
        ("mi300x-20240115", None),
        ("runs-on--i-0a1b2c3d4e5f--1735689600", "runs-on--i-*"),
        ("ci-123e4567-e89b-12d3-a456-426614174000", "ci-*"),
        ("3f2a9c1b7d4e", "[0-9a-f]" * 12 + "*"),
        *((name, None) for name in ("gpu-1", "runner-x", "dgx-h100-02", "mi300x-node04", "gaudi2b", "ci-runner-00012")),
        *(
            (name, None)
            for name in (
                "rtx4090",
                "a100x8-west",
                "g4dn-2xlarge",
                "8xh100",
                "l40sx4",
                "lab-dgx24",
                "r12n04",
                "My Runner",
            )
        ),
    ],
)
def test_which_names_are_those_of_short_lived_runners(name, pattern):
    assert pool_pattern(name) == pattern


@given(st.text("ab19x-_.[]*? ", min_size=1, max_size=30))
def test_a_pools_pattern_answers_to_the_name_that_it_came_from(name):
    assert fnmatchcase(name, pool_pattern(name) or "*")


def test_pools_whose_machines_are_named_alike_are_told_apart_by_their_labels(hub, tmp_path):
    run = hub.workflow(text=OPAQUE).run()
    for number, (label, model) in enumerate([("l4", "NVIDIA L4"), ("h100", MODEL), ("l4", "NVIDIA L4")]):
        run.job(f"tests ({number})", runner=f"i-07a31c088bbb395f{number}", labels=[label], log=make_log(model=model))
    assert "pool-differs" not in hub.sync().out
    files = {name: (file["match"], file["model"]) for name, file in runner_files(tmp_path).items()}
    assert files == {"h100": ("i-*", MODEL), "l4": ("i-*", "NVIDIA L4")}
    assert "Nothing has changed" in hub.sync().out


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ("a3f1c9e07b2d", "dgx-h100-node01", ["gpu"]),
        ("i-07a31c088bbb395f9", "i-dgx", ["gpu", "big"]),
        ("w-a100x4", "w-h100x8", ["gpu"]),
    ],
)
def test_a_machine_is_not_taken_into_a_pool_that_its_name_only_resembles(hub, tmp_path, first, second, labels):
    run = hub.workflow(text=OPAQUE).run()
    run.job("tests (a)", runner=first, labels=["gpu"], log=make_log())
    run.job("tests (b)", runner=second, labels=labels, log=make_log("580.65.06"))
    hub.sync()
    assert runner_files(tmp_path)[second]["driver"] == "580.65.06" and len(runner_files(tmp_path)) == 2
    assert "Nothing has changed" in hub.sync().out


def test_a_pool_of_two_models_is_recorded_as_the_older_whichever_ran_last(hub, tmp_path):
    flow, recorded = hub.workflow(text=OPAQUE), []
    for day, model in zip((3, 2, 1, 0), ["NVIDIA A100", "Tesla V100"] * 2, strict=True):
        night(flow, day, runner=f"lab-7fk2x-runner-q9zl{day}", log=make_log(model=model))
        hub.sync()
        recorded.append(runner_files(tmp_path)["h100"]["model"])
    assert recorded[1:] == ["Tesla V100"] * 3


def test_runners_that_each_take_one_job_are_a_pool_whatever_their_names(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    for day, ending in enumerate(["aeiou", "queue", "audio"]):
        night(flow, day, runner=f"gpu-{ending}")
    hub.sync()
    assert [file["match"] for file in runner_files(tmp_path).values()] == ["gpu-?????"]


@pytest.mark.parametrize(
    ("drivers", "recorded", "level"),
    [
        (["580.65.06", "550.90.07", "580.65.06"], "550.90.07", "warning"),
        (["580.65.06", "550.90.07"], "580.65.06", "note"),
    ],
    ids=["mixed", "upgraded"],
)
def test_a_pool_whose_hosts_differ_is_named_and_recorded_as_its_oldest(hub, tmp_path, drivers, recorded, level):
    flow = hub.workflow(text=OPAQUE)
    for day, driver in enumerate(drivers):
        night(flow, day, runner=f"lab-7fk2x-runner-q9zl{day}", log=make_log(driver))
    (finding,) = hub.sync("--format", "json").json["findings"]
    assert (finding["rule"], finding["level"]) == ("pool-differs", level)
    assert all(driver in finding["message"] for driver in drivers)
    assert runner_files(tmp_path)["h100"]["driver"] == recorded


def test_a_pool_has_as_many_devices_as_its_smallest_pod_since_preflight_stops_a_job_with_fewer(hub, tmp_path):
    flow = hub.workflow(text=OPAQUE)
    for day, devices in enumerate([8, 1]):
        night(flow, day, runner=f"lab-7fk2x-runner-q9zl{day}", log=make_log(devices=devices))
    hub.sync()
    assert runner_files(tmp_path)["h100"]["devices"] == "1"


def test_a_pool_is_given_to_the_file_whose_match_answers_to_it(hub, tmp_path):
    write_files(tmp_path, {"runners/ours.yaml": "kind: cuda\nmatch: lab-*\nlabels: [other]"})
    night(hub.workflow(text=OPAQUE), runner="lab-7fk2x-runner-q9zl4")
    hub.sync()
    assert [(name, file["match"], file["driver"]) for name, file in runner_files(tmp_path).items()] == [
        ("ours", "lab-*", "550.90.07")
    ]


def test_the_file_that_init_wrote_for_some_labels_is_filled_in(hub, tmp_path):
    night(hub.workflow(text=OPAQUE.replace("${{ vars.RUNNER }}", "[self-hosted, h100]")))
    ci_matrix(write_files(tmp_path, hub.files), "init")
    hub.sync()
    assert [(name, file["match"]) for name, file in runner_files(tmp_path).items()] == [("h100", "gpu-1")]


@pytest.mark.parametrize("label", ["x7k2p", "gpu-{run}", "{word}"])
def test_a_label_that_is_made_for_each_run_changes_no_file(hub, tmp_path, label):
    flow = hub.workflow(text=OPAQUE)
    for day in (1, 0):
        job = night(flow, day, runner=f"ip-10-0-0-{day}")
        job["labels"] = [label.format(run=job["run_id"], word=["abcde", "queue"][day]).replace("x7", f"x{day}")]
        out = hub.sync().out
    assert "Nothing has changed" in out and len(runner_files(tmp_path)) == 1
    assert ci_matrix(tmp_path, "audit", "--format", "json").json["compared"] == 1


@pytest.mark.parametrize("name", ["../../evil", "a: b # [x]", ".hidden", "né ${{ secrets.X }}", "x" * 300])
def test_a_runners_name_stays_text_and_inside_the_folder(hub, tmp_path, name):
    night(hub.workflow(text=OPAQUE), runner=name)
    out = hub.sync().out
    assert len(runner_files(tmp_path)) == 1 or "[not-recorded]" in out
    assert ci_matrix(tmp_path, "audit").code == 0 and "wrote" not in hub.sync().out
    assert {path.name for path in tmp_path.iterdir()} <= {".github", "runners", "ci-matrix.observed.json"}


@pytest.mark.parametrize(
    "log",
    [
        make_log(model='x", ssh: evil #'),
        make_log(model="${{ secrets.X }}"),
        make_log(before='ci-matrix host: {"kind": "cuda", "model": "a\\nssh: evil", "driver": "1\\nssh: evil"}'),
        make_log(before='ci-matrix host: {"kind": "evil", "driver": "550.1"}'),
        make_log() + make_log("999.99"),
    ],
    ids=range(5),
)
def test_hostile_text_in_a_log_gives_a_note_and_never_a_broken_file(hub, tmp_path, log):
    night(hub.workflow(text=OPAQUE), log=log)
    assert "[not-recorded]" in hub.sync().out
    written = str(runner_files(tmp_path))
    assert "evil" not in written and "secrets" not in written and "999" not in written
    assert ci_matrix(tmp_path, "audit").code == 0 and observed(tmp_path)


def test_a_file_of_another_kind_is_not_given_the_hosts_versions(hub, tmp_path):
    write_files(tmp_path, {"runners/gpu-1.yaml": "kind: rocm\nlabels: [self-hosted, h100]"})
    night(hub.workflow(text=OPAQUE))
    assert "its jobs show a cuda host, and its file says rocm" in hub.sync().out
    assert runner_files(tmp_path) == {"gpu-1": {"kind": "rocm", "labels": list(H100)}}


def test_repositories_can_share_a_folder_of_runners(hub, tmp_path):
    write_files(tmp_path, {"ci-matrix.yaml": "runners-dir: fleet/hosts"})
    assert "ci-matrix.yaml:1: " in ci_matrix(tmp_path, "runners").err
    night(hub.workflow(text=OPAQUE))
    assert "wrote fleet/hosts/gpu-1.yaml" in hub.sync().out
    write_files(tmp_path, {"other/ci-matrix.yaml": "runners-dir: ../fleet/hosts"})
    assert ci_matrix(tmp_path / "other", "runners", "--format", "json").json["runners"][0]["driver"] == "550.90.07"
