"""ci-matrix as users get it: from a wheel, from a git URL, and through pre-commit."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.act import commit, run_workflow
from tests.support.cli import CHECKOUT, write_files
from tests.support.machines import GAUDI_IMAGE, gaudi, hl_list, hl_table
from tests.support.projects import project, runner, workflow
from tests.support.records import night, save
from tests.support.tools import run, tool

pytestmark = pytest.mark.system

FILE = ".github/workflows/nightly.yml"
HAND_WRITTEN = workflow(
    f"runs-on: [self-hosted, gaudi2]\nsteps:\n  - run: 'docker run --privileged {GAUDI_IMAGE.format('1.20.0')}'"
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("ci-matrix")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    commit(folder)
    return folder


def files_under(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_users_first_hour(repository, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)  # by way of the sdist
    python, pip = tmp_path / "venv/bin/python", (sys.executable, "-m", "pip")
    run(*pip, "--python", python, "install", "--no-compile", *tmp_path.glob("*.whl"))
    run(*pip, "install", "--no-compile", "--no-deps", "--target", tmp_path / "from-git", f"git+file://{repository}")
    (package,) = tmp_path.glob("venv/lib/*/site-packages/ci_matrix")
    assert files_under(tmp_path / "from-git/ci_matrix") == files_under(package)
    folder = write_files(tmp_path / "project", {FILE: HAND_WRITTEN})

    def ci_matrix(*args, stdin=None):
        done = subprocess.run(
            [tmp_path / "venv/bin/ci-matrix", *args],
            cwd=folder,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in done.stderr and "an unexpected error" not in done.stderr, done.stderr
        return done.returncode, done.stdout + done.stderr

    def record(version):
        return ci_matrix(
            "check-firmware",
            "gaudi2",
            "--from",
            "-",
            "--update",
            stdin=hl_table(version) + hl_list(version, [version] * 8),
        )[0]

    assert [ci_matrix("audit")[0], ci_matrix("init")[0], record("1.18.0"), ci_matrix("audit")[0]] == [0, 0, 1, 1]
    assert [
        ci_matrix("import", FILE)[0],
        ci_matrix("render", "--force")[0],
        record("1.19.1"),
        ci_matrix("render", "--force")[0],
    ] == [0, 1, 0, 0]
    copy = folder / ".github/actions/ci-matrix"
    assert zipfile.Path(copy / "ci_matrix.zip", "ci_matrix/rules.yaml").exists()
    assert (copy / "watchdog/action.yml").exists()
    tools = {**gaudi("1.19.1"), "docker": "#!/bin/sh\n"}
    assert run_workflow(folder, FILE, tools=tools).record().verdict == "passed"
    (saved,) = save(tmp_path, night(0))
    assert ci_matrix("report", "--records", saved.parent, "--out", "site")[0] == 0
    assert ci_matrix("export", saved, "--to", "wandb") == (
        2,
        f"wandb needs a library that is not installed; run: {python} -m pip install 'wandb>=0.32'\n",
    )


def test_the_hooks_under_real_pre_commit(repository, tmp_path):
    revision = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    hooks = "[{id: ci-matrix-audit}, {id: ci-matrix-render}]"
    config = f"repos: [{{repo: '{repository}', rev: '{revision}', hooks: {hooks}}}]"
    folder = write_files(
        project(tmp_path / "project"), {".pre-commit-config.yaml": config, ".github/workflows/mine.yml": HAND_WRITTEN}
    )

    def outcomes():
        commit(folder)
        env = {**os.environ, "PRE_COMMIT_HOME": str(tmp_path / "cache")}
        done = subprocess.run(
            [tool("pre-commit"), "run", "--all-files"], cwd=folder, env=env, capture_output=True, text=True, timeout=240
        )
        return [line.rpartition(".")[2] for line in done.stdout.splitlines() if "....." in line]

    assert outcomes() == ["Failed", "Failed"]
    run(
        sys.executable,
        "-m",
        "ci_matrix",
        "render",
        cwd=write_files(folder, {"runners/runner-x.yaml": runner("1.19.1")}),
    )
    assert outcomes() == ["Passed", "Passed"]
