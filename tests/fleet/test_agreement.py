"""`audit` on a workflow and `render --check` on its import give each job the same verdict."""

import pytest

from tests.support.agreement import verdicts
from tests.support.cli import ci_matrix, write_files
from tests.support.projects import project, simple_job, workflow

FILE = ".github/workflows/nightly.yml"
FITS, TOO_NEW = "nvidia/cuda:12.4.1-base", "nvidia/cuda:13.0.0-base"
RUNNERS = {
    "runners/old.yaml": "kind: cuda\nmodel: RTX 4090\nlabels: [gpu, old]\ndriver: 570.86.15",
    "runners/new.yaml": "kind: cuda\nmodel: RTX 4090\nlabels: [gpu, new]\ndriver: 580.65.06",
}
WORKFLOW = f"""
    on: {{push: , workflow_dispatch: {{inputs: {{big: {{type: boolean}}}}}}}}
    jobs:
      lint: {{runs-on: ubuntu-latest, steps: [{{run: pip install torch==2.11.0}}]}}
      image: {{runs-on: old, container: "{TOO_NEW}", steps: [{{run: a}}]}}
      routed: {{runs-on: gpu, container: "{TOO_NEW}", steps: [{{run: a}}]}}
      wheel: {{runs-on: old, container: "{FITS}", steps: [{{run: pip install -r r.txt}}]}}
      wheel-fits: {{runs-on: new, container: "python:3.12", steps: [{{run: pip install -r r.txt}}]}}
      unpinned: {{runs-on: new, steps: [{{run: pip install torch}}]}}
      doubtful: {{runs-on: old, steps: [{{run: test -e a && pip install -r r.txt}}]}}
      built: {{runs-on: old, steps: [{{run: docker build -t ci . && docker run --privileged ci}}]}}
      two-images: {{runs-on: old, steps: [{{run: "docker run --gpus 1 {FITS}; docker run --gpus 1 {TOO_NEW}"}}]}}
      branches: {{runs-on: "${{{{ inputs.big && 'old' || 'new' }}}}", container: "{TOO_NEW}", steps: [{{run: a}}]}}
      paired:
        runs-on: ${{{{ inputs.big && 'new' || 'old' }}}}
        container: ${{{{ inputs.big && '{TOO_NEW}' || '{FITS}' }}}}
        steps: [{{run: a}}]
      partly-hosted:
        strategy: {{matrix: {{on: [ubuntu-latest, new]}}}}
        runs-on: ${{{{ matrix.on }}}}
        steps: [{{run: pip install -r r.txt}}]
      computed: {{runs-on: "${{{{ vars.R || 'new' }}}}", container: "{FITS}", steps: [{{run: a}}]}}
      untracked: {{runs-on: h100, container: "{FITS}", steps: [{{run: a}}]}}
      bare: {{runs-on: old, steps: [{{run: a}}]}}
      remote:
        uses: a/b/.github/workflows/c.yml@v1
        with: {{runner: old, gpu-arch-type: cuda, gpu-arch-version: "13.0"}}
"""
EXPECTED = {
    "mismatch": "image routed wheel built two-images branches remote",
    "ok": "wheel-fits paired partly-hosted",
    "warn": "unpinned doubtful",
    "unknown": "computed untracked bare",
}


def test_each_kind_of_job(tmp_path):
    write_files(tmp_path, {FILE: WORKFLOW, "r.txt": "torch==2.11.0", "Dockerfile": f"FROM {TOO_NEW}", **RUNNERS})
    expected = {job: (verdict, verdict) for verdict, jobs in EXPECTED.items() for job in jobs.split()}
    assert verdicts(tmp_path, FILE) == expected


@pytest.mark.parametrize("command", ["render --check", "matrix", "check-firmware old"])
@pytest.mark.parametrize("block", ["{}", f"{{image: '{FITS}'}}", "{software: cuda 12.4, devices: 1}"])
def test_a_bumped_wheel_fails_each_check_at_its_line(tmp_path, command, block):
    job = f"runs-on: old\naccelerator: {block}\nsteps: [{{run: pip install -r r.txt}}]"
    write_files(tmp_path, {"workflows/a.yml": workflow(job), "r.txt": "numpy\ntorch==2.11.0", **RUNNERS})
    result = ci_matrix(tmp_path, *command.split(), "--format", "json")
    errors = [(each["file"], each["line"]) for each in result.json["findings"] if each["verdict"] == "mismatch"]
    assert (result.code, errors) == (1, [("r.txt", 2)])


def test_a_release_that_an_import_recorded_does_not_hide_a_later_bump(tmp_path):
    job = "runs-on: old\naccelerator: {container: false, software: cuda 12.4}\n"
    job += "steps: [{run: docker build -t ci . && docker run --privileged ci}]"
    write_files(tmp_path, {"workflows/a.yml": workflow(job), "Dockerfile": f"FROM {TOO_NEW}", **RUNNERS})
    assert ci_matrix(tmp_path, "matrix").code == 1


def test_stated_software_stands_for_the_jobs_container(tmp_path):
    project(tmp_path, simple_job("{software: gaudi 1.18.0}", f"container: {TOO_NEW}"))
    assert ci_matrix(tmp_path, "matrix", "--format", "json").json["verdict"] == "ok"
