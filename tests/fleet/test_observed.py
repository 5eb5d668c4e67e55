"""How `audit`, `matrix`, `render`, `check-firmware` and `runners` use ci-matrix.observed.json."""

import json

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.projects import rendered_jobs, workflow
from tests.support.synced import OBSERVED, OPAQUE, observed_file

FILE = ".github/workflows/nightly.yml"
OLD, NEW = "nvidia/cuda:12.4.1-base", "nvidia/cuda:13.0.0-base"
OLD_TORCH, NEW_TORCH = {"torch==2.5.1": "cuda 12.4"}, {"torch==2.11.0": "cuda 13.0"}
RUNNERS = {
    "runners/old.yaml": "kind: cuda\nmodel: RTX 4090\ndevices: 2\ndriver: 550.90.07\nlabels: [self-hosted, h100]",
    "runners/new.yaml": "kind: cuda\nmodel: RTX 4090\ndriver: 580.65.06\nlabels: [self-hosted, new]",
}


def audited(folder, job, *runs):
    write_files(folder, {FILE: workflow(job), **RUNNERS, **observed_file(*runs)})
    report = ci_matrix(folder, "audit", "--format", "json").json
    return report["accelerator_jobs"][0]["verdict"], "observed" in [each["rule"] for each in report["findings"]]


@pytest.mark.parametrize(
    ("job", "software", "verdict", "is_used"),
    [
        ("steps: [run: make]", NEW_TORCH, "mismatch", True),
        ("steps: [run: pip install torch]", NEW_TORCH, "mismatch", True),
        ("steps: [run: pip install torch==2.5.1]", NEW_TORCH, "ok", False),
        ("steps: [run: pip install torch==2.11.0+cpu]", NEW_TORCH, "unknown", False),
        ("steps: [run: pip install cupy-cuda12x]", NEW_TORCH, "mismatch", True),
        ("steps: [run: uv pip install torch --torch-backend=auto]", NEW_TORCH, "warn", True),
        ("steps: [run: pip install torch==2.11.0]", OLD_TORCH, "mismatch", False),
        (f"container: {NEW}", {OLD: "cuda 12.4.1", **OLD_TORCH}, "mismatch", False),
        (f"container: {OLD}", {NEW: "cuda 13.0.0", **NEW_TORCH}, "ok", False),
        (f"container: {OLD}", {OLD: "cuda 12.4.1", **NEW_TORCH}, "mismatch", True),
        ("container: ${{ vars.I }}", {NEW: "cuda 13.0.0"}, "mismatch", True),
        ("container: acme/ci:1", {"acme/ci:1": "cuda 13.0"}, "mismatch", True),
        ("container: acme/ci:2", {"acme/ci:1": "cuda 13.0"}, "unknown", False),
        ("steps: [run: make]", {NEW: "cuda 13.0.0"}, "warn", True),
    ],
    ids=range(14),
)
def test_what_was_observed_fills_in_and_the_files_win(tmp_path, job, software, verdict, is_used):
    assert audited(tmp_path, f"runs-on: h100\n{job}", {"software": software}) == (verdict, is_used)


def test_a_bump_is_judged_on_the_runner_that_was_observed_and_new_labels_on_the_software(tmp_path):
    assert (
        audited(tmp_path, f"runs-on: ${{{{ vars.R }}}}\ncontainer: {NEW}", {"software": {OLD: None}})[0] == "mismatch"
    )
    moved = {"labels": ["new"], "software": NEW_TORCH}
    assert audited(tmp_path, "runs-on: h100\nsteps: [run: make]", moved)[0] == "mismatch"


@pytest.mark.parametrize(("names", "verdict"), [(("tests (12.4.1)", "tests (13.0.0)"), "ok"), (("a", "b"), "warn")])
def test_a_row_is_not_refused_for_the_runner_of_another(tmp_path, names, verdict):
    job = "runs-on: ${{ vars[matrix.v] }}\nstrategy: {matrix: {v: [12.4.1, 13.0.0]}}\n"
    job += "container: nvidia/cuda:${{ matrix.v }}"
    assert audited(tmp_path, job, {"names": names[:1]}, {"names": names[1:], "labels": ["new"]})[0] == verdict


@pytest.mark.parametrize(
    ("torch", "driver", "verdict"),
    [("2.15.0", "550.90.07", "warn"), ("2.11.0", "535.54.03", "mismatch")],
)
def test_a_pass_shows_forward_compatibility_only_on_its_driver(tmp_path, torch, driver, verdict):
    files = {
        FILE: workflow(f"runs-on: h100\nsteps: [run: pip install torch=={torch}]"),
        "runners/a.yaml": f"kind: cuda\nmodel: H100\ndriver: {driver}\nlabels: h100",
        **observed_file({"software": NEW_TORCH, "forward-compatible": ["550.90.07"]}),
    }
    assert (
        ci_matrix(write_files(tmp_path, files), "audit", "--format", "json").json["accelerator_jobs"][0]["verdict"]
        == verdict
    )


@pytest.mark.parametrize("command", ["audit", "matrix", "render --check", "check-firmware old"])
def test_each_command_refuses_a_hand_written_job_by_what_was_observed_and_gives_the_date(tmp_path, command):
    write_files(tmp_path, {FILE: OPAQUE, **RUNNERS, **observed_file({"software": NEW_TORCH})})
    result = ci_matrix(tmp_path, *command.split())
    (line,) = (line for line in result.out.splitlines() if line.startswith(f"{FILE}:5: mismatch:"))
    assert result.code == 1 and "(the wheel torch==2.11.0, as seen on 2026-03-04)" in line


def test_a_hand_written_job_is_in_the_matrix_but_not_in_what_is_given_to_fromjson(tmp_path):
    write_files(tmp_path, {FILE: OPAQUE, **RUNNERS, **observed_file({"software": OLD_TORCH})})
    report = ci_matrix(tmp_path, "matrix", "--format", "json").json
    assert (report["include"], report["hand_written"][0]["runners"]) == ([], ["old"])
    assert "nightly: tests  cuda 12.4  ok: old" in ci_matrix(tmp_path, "matrix").out


def test_render_routes_by_what_was_observed_and_holds_only_the_runners_that_can_take_the_job(tmp_path):
    source = workflow("runs-on: self-hosted\naccelerator: {}\nsteps: [run: make]")
    seen = observed_file({"labels": ["self-hosted"], "software": NEW_TORCH})
    write_files(
        tmp_path, {"ci-matrix.yaml": "action: acme/ci-matrix@v1", "workflows/nightly.yml": source, **RUNNERS, **seen}
    )
    job = rendered_jobs(tmp_path)["tests"]
    inputs = job["steps"][0]["with"]
    assert job["runs-on"] == ["self-hosted", "new"] and "software" not in inputs
    assert [each["names"] for each in json.loads(inputs["plan"])["runners"]] == [["new"]]


def test_runners_is_a_table_of_what_each_takes_and_cannot_run(tmp_path):
    text = workflow("runs-on: h100\nsteps: [run: pip install torch==2.5.1]")
    text += f"  next: {{runs-on: self-hosted, container: '{NEW}'}}\n"
    write_files(tmp_path, {FILE: text, **RUNNERS, "runners/docs.yaml": "kind: cpu\nlabels: docs\nmatch: docs-*"})
    assert ci_matrix(tmp_path, "runners").out.splitlines() == [
        "Runner    Devices       Versions          Takes           Cannot run",
        "new       RTX 4090      driver 580.65.06  nightly: next   -",
        "old       2 x RTX 4090  driver 550.90.07  nightly: tests  cuda 13.0.0 (nightly: next)",
        "docs      cpu           -                 -               -",
        "  docs-*",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{\n<<<<<<< HEAD\n"schema": 1}', ":2: "),
        ('{"schema": 2}', "upgrade ci-matrix"),
        ("[]", "is not as `sync` writes it"),
        ("[" * 100_000, "is not as `sync` writes it"),
        (observed_file({"software": {"a==1": "cuda x"}})[OBSERVED], "release is not as"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_refused_with_the_way_to_mend_it(tmp_path, text, said):
    result = ci_matrix(write_files(tmp_path, {FILE: OPAQUE, OBSERVED: text}), "audit")
    assert result.code == 2 and said in result.err and "run `ci-matrix sync`" in result.err
