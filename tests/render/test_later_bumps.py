"""Import copies no release, so render, check-firmware and preflight all follow what the job runs today."""

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import SETTINGS, rendered_jobs, runner, workflow

FILE, SOURCE = ".github/workflows/nightly.yml", "workflows/nightly.yml"
OLD, NEW = GAUDI_IMAGE.format("1.18.0"), GAUDI_IMAGE.format("1.20.0")


def imported(folder, steps, on="push"):
    files = {
        "Dockerfile": f"FROM {OLD}",
        "ci/test.sh": f"docker run --privileged {OLD} pytest",
        "runners/x.yaml": runner(),
    }
    text = workflow(f"runs-on: [self-hosted, gaudi2]\nsteps: [{steps}]", on)
    write_files(folder, {**files, FILE: text, "ci-matrix.yaml": SETTINGS})
    assert ci_matrix(folder, "import", FILE).code == 0
    return folder


def told_to_preflight(folder):
    return rendered_jobs(folder, "--force")["tests"]["steps"][0]["with"].get("software")


@pytest.mark.parametrize(
    ("script", "bumped"),
    [
        (f"docker run --privileged {OLD} pytest", SOURCE),
        ("docker build -t ci . && docker run --privileged ci pytest", "Dockerfile"),
        ("bash ci/test.sh", "ci/test.sh"),
    ],
)
def test_a_bump_after_import_is_seen(tmp_path, script, bumped):
    assert told_to_preflight(imported(tmp_path, f"{{run: '{script}'}}")) == "gaudi 1.18.0"
    write_files(tmp_path, {bumped: (tmp_path / bumped).read_text().replace(OLD, NEW)})
    for command in (["render"], ["render", "--check"], ["check-firmware", "x"]):
        result = ci_matrix(tmp_path, *command)
        assert result.code == 1 and "gaudi 1.20.0 does not fit" in result.out
    write_files(tmp_path, {"runners/x.yaml": runner("1.20.0")})
    assert told_to_preflight(tmp_path) == "gaudi 1.20.0"


@pytest.mark.parametrize(
    "steps",
    [
        f"{{run: 'docker run --privileged {OLD} a; docker run --privileged {GAUDI_IMAGE.format('1.18.1')} b'}}",
        f"{{run: 'docker run --privileged {OLD} a; docker run --privileged --runtime=habana acme/other b'}}",
        "{run: 'docker run --privileged ${{ inputs.image }} pytest'}",
        "{run: docker build -t ci . && ./unreadable}",
    ],
)
def test_preflight_is_told_no_release_that_may_not_be_what_runs(tmp_path, steps):
    on = f"{{workflow_dispatch: {{inputs: {{image: {{default: '{OLD}'}}}}}}}}"
    assert told_to_preflight(imported(tmp_path, steps, on)) is None


def test_a_wheel_is_checked_where_it_is_installed(tmp_path):
    imported(tmp_path, "{run: pip install torch==2.8.0}")
    write_files(
        tmp_path, {"runners/x.yaml": "kind: cuda\nmodel: RTX 4090\nlabels: [self-hosted, gaudi2]\ndriver: 570.26"}
    )
    assert told_to_preflight(tmp_path) is None
    write_files(tmp_path, {SOURCE: (tmp_path / SOURCE).read_text().replace("2.8.0", "2.11.0")})
    for command in (["render"], ["check-firmware", "x"]):
        result = ci_matrix(tmp_path, *command)
        assert result.code == 1 and "(the wheel torch==2.11.0)" in result.out
    assert "would unblock cuda 13.0" in ci_matrix(tmp_path, "check-firmware", "x", "--driver", "580.65.06").out
