import pytest
import yaml

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import snapshot, workflow
from tests.support.round_trip import losses

SHAPES = """\
# A licence
---
name: 'nightly'
on:
    push:
    schedule:
    - cron: '0 3 * * *'   # UTC
defaults:
    run:
        shell: bash -l {0}

jobs:
    lint: {runs-on: ubuntu-latest, steps: [{run: ruff}]}

    # the real ones
    tests:
        name: "Tests ${{ matrix.py }}"
        runs-on:
        - self-hosted
        - h100  # big
        strategy: {matrix: {py: [3.10, 3.9]}}
        outputs:
            result: ${{ steps.main.outputs.result }}
        steps: &steps
        -   # before the first key
            id: main
            env:
                A: 1e3
            run: >-
                pytest
                tests

        # between steps
        - {run: 'echo "é"', shell: python}
        - run: |+
            echo kept

    again: {runs-on: mi300, steps: *steps}
    last:
        runs-on: {group: gaudi-pool}
        steps:
        - run: |
            docker run --runtime=habana IMAGE""".replace("IMAGE", GAUDI_IMAGE.format("1.20.0"))
JOB_LIST = """\
version = 1
[[jobs]]
name = "allreduce tp4"
gpus = 4
gpu_model = "H20"
hosts = ["host0"]
command = "cd /srv && timeout --signal=TERM --kill-after=30s 1020 bash run.sh '${{ x }}'"
artifacts = ["out/a", "out/b"]
[jobs.env]
TP = "04"
PY = 3.10
ROOT = "/data/out/a"
"""


@pytest.mark.system
def test_import_and_render_lose_nothing(tmp_path):
    write_files(tmp_path, {"nightly.yml": SHAPES})
    assert losses(tmp_path / "nightly.yml", tmp_path / "project") == []
    jobs = yaml.safe_load((tmp_path / "project/workflows/nightly.yml").read_text())["jobs"]
    blocks = [job.get("accelerator") for job in jobs.values()]
    assert blocks == [None, {"resume-tests": True}, {"resume-tests": True}, {"container": False}]


@pytest.mark.parametrize(
    ("script", "resumes"),
    [
        ("cd tests && timeout 1h .venv/bin/pytest -x", True),
        ("python3 -X dev -m pytest", True),
        ("uv run --extra test pytest", True),
        ("coverage run -m pytest", True),
        ("bash ci/test.sh", True),
        ("pip install pytest; pytest --version; echo pytest", False),
        ("conda run -n ci pip install pytest", False),
        ("ssh gpu-box python -m pytest", False),
        ("docker run --gpus all nvidia/cuda:12.4.1-base-ubuntu22.04 python -m pytest", False),
    ],
)
def test_a_job_that_runs_pytest_is_resumed(tmp_path, script, resumes):
    files = {
        ".github/workflows/a.yml": workflow(f"runs-on: h100\nsteps: [{{run: '{script}'}}]"),
        "ci/test.sh": "pytest",
    }
    ci_matrix(write_files(tmp_path, files), "import", ".github/workflows/a.yml")
    ci_matrix(tmp_path, "render", "--force")
    for path in ("workflows/a.yml", ".github/workflows/a.yml"):
        assert ("resume-tests: true" in (tmp_path / path).read_text()) is resumes


def test_a_listed_job_that_runs_pytest_is_resumed(tmp_path):
    write_files(tmp_path, {"a.toml": '[[jobs]]\nname = "a"\ncommand = "pytest"\n[[jobs]]\nname = "b"\ncommand = "x"'})
    assert [job["accelerator"] for job in imported_jobs(tmp_path, "a.toml").values()] == [{"resume-tests": True}, {}]


@pytest.mark.system
def test_the_comparison_sees_a_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("ci_matrix.render.guarded_steps._KEYWORD_SHELLS", {"python": "sh {0}"})
    write_files(tmp_path, {"nightly.yml": SHAPES})
    assert "/jobs/tests/steps/1/shell differs" in losses(tmp_path / "nightly.yml", tmp_path / "project")


def test_import_overwrites_no_other_source(tmp_path):
    before = snapshot(write_files(tmp_path, {"a.yml": SHAPES, "b.yml": SHAPES, "workflows/b.yml": "mine"}))
    assert ci_matrix(tmp_path, "import", "a.yml", "b.yml").code == 2 and snapshot(tmp_path) == before


def test_init_writes_stubs_with_unknown_versions_and_overwrites_nothing(tmp_path):
    short = workflow("runs-on: h100\nsteps: [{run: a}]")
    write_files(
        tmp_path, {".github/workflows/a.yml": SHAPES, ".github/workflows/b.yml": short, "ci-matrix.yml": "# mine"}
    )
    assert "ci-matrix check-firmware h100 --probe --update" in ci_matrix(tmp_path, "init").out
    stubs = {path.stem: yaml.safe_load(path.read_text()) for path in (tmp_path / "runners").iterdir()}
    assert stubs == {
        "h100": {"kind": "cuda", "labels": ["self-hosted", "h100"]},
        "mi300": {"kind": "rocm", "labels": ["mi300"]},
        "gaudi-pool": {"kind": "gaudi", "group": "gaudi-pool"},
    }
    before = snapshot(tmp_path)
    assert ci_matrix(tmp_path, "init").code == 0 and snapshot(tmp_path) == before and "ci-matrix.yaml" not in before


def imported_jobs(folder, *args):
    result = ci_matrix(folder, "import", *args)
    assert result.code == 0 and "inferred" in result.out, result.err
    return yaml.safe_load(next(folder.glob("workflows/*.yml")).read_text())["jobs"]


def test_a_job_list(tmp_path):
    job = imported_jobs(write_files(tmp_path, {"jobs.toml": JOB_LIST}), "jobs.toml")["allreduce-tp4"]
    assert (job["name"], job["runs-on"], job["timeout-minutes"]) == ("allreduce tp4", ["self-hosted", "host0"], 28)
    assert job["accelerator"] == {"devices": 4, "model": "H20"}
    assert job["env"] == {"TP": "04", "PY": "3.10", "ROOT": "/data/out/a"}
    assert (
        job["steps"][0]["run"].endswith("'${{ '${{' }} x }}'")
        and job["steps"][1]["with"]["path"] == "/data/out/a\n/srv/out/b\n"
    )


def test_a_job_list_may_quote_its_version(tmp_path):
    write_files(tmp_path, {"jobs.toml": 'version = "1"\n[[jobs]]\nname = "a"\ncommand = "true"\n'})
    assert list(imported_jobs(tmp_path, "jobs.toml")) == ["a"]


def test_an_h200_is_not_an_h20(tmp_path):
    write_files(
        tmp_path, {"jobs.toml": JOB_LIST, "runners/host0.yaml": "kind: cuda\nmodel: H200\ndevices: 8\nlabels: [lab]"}
    )
    assert imported_jobs(tmp_path, "jobs.toml")["allreduce-tp4"]["runs-on"] == ["lab"]
    assert ci_matrix(tmp_path, "render").code == 1


def test_the_sample_job_list_imports_and_renders(tmp_path, samples):
    assert len(imported_jobs(tmp_path, samples / "fleet-jobs.toml")) == 3 and ci_matrix(tmp_path, "render").code == 0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("68 lines\n|\n" + JOB_LIST, "1: '68 lines' is not TOML, and looks like debris from a web page"),
        (JOB_LIST.replace("gpus", "gpu"), "4: unknown key 'gpu'; did you mean 'gpus'?"),
        (JOB_LIST.replace("= 4", '= "4"'), "4: 'gpus' does not hold what it should"),
        (JOB_LIST.replace("version = 1", "version = 2"), "1: only `version = 1`"),
        (JOB_LIST.replace("= 4", "=\xa04"), "4: not valid TOML: Invalid value; replace the no-break space"),
        ('[[jobs]]\nname = "a\u202e"\ncommand = "b"', "2: 'name' does not hold"),
        ('[[jobs]]\nname = "a"\ncommand = "b"\nhosts = ["host0\u200b"]', "4: 'hosts' does not hold"),
        ("a = " + "[" * 50_000, "1: it is nested too deeply"),
        ("a." * 500_000 + "a = 1", "1: nesting is deeper"),
    ],
    ids=range(9),
)
def test_a_bad_job_list(tmp_path, text, said):
    result = ci_matrix(write_files(tmp_path, {"jobs.toml": text}), "import", "jobs.toml")
    assert result.code == 2 and result.err.startswith(f"jobs.toml:{said}") and not (tmp_path / "workflows").exists()


@pytest.mark.parametrize(
    ("name", "job_id"),
    [("caf\xe9 8", "cafe-8"), ("cafe\u0301 8", "cafe-8"), ("测试", "job"), ("a \U0001f469\u200d\U0001f52c", "a")],
)
def test_a_listed_job_keeps_its_name_in_any_script(tmp_path, name, job_id):
    write_files(tmp_path, {"jobs.toml": f'[[jobs]]\nname = "{name}"\ncommand = "true"\n'})
    assert imported_jobs(tmp_path, "jobs.toml")[job_id]["name"] == name
