"""What `init` does to keep an adoption small."""

import json

import pytest
import yaml

from ci_matrix.render.stubs import action_of
from tests.support.cli import ci_matrix, write_files
from tests.support.projects import snapshot, workflow

COMMIT = "0123456789abcdef" * 2 + "01234567"
GIT = {"vcs_info": {"vcs": "git", "commit_id": COMMIT, "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("url", "more", "place"),
    [
        ("https://github.com/acme/ci-matrix", GIT, "acme/ci-matrix"),
        ("https://github.com/acme/ci.matrix.git/", GIT, "acme/ci.matrix"),
        ("ssh://git@github.com/acme/ci-matrix.git", GIT, "acme/ci-matrix"),
        ("https://me:${TOKEN}@github.com/acme/ci-matrix", GIT, "acme/ci-matrix"),
        ("https://github.com/acme/tools", {**GIT, "subdirectory": "ci/matrix/"}, "acme/tools/ci/matrix"),
        (f"https://github.com/acme/ci-matrix/archive/{COMMIT}.zip", {"archive_info": {}}, "acme/ci-matrix"),
        ("https://github.com/acme/ci-matrix/archive/refs/heads/main.zip", {"archive_info": {}}, None),
        ("https://gitlab.com/acme/ci-matrix", GIT, None),
        ("https://github.com.example.org/acme/ci-matrix", GIT, None),
        ("file:///src/github.com/acme/ci-matrix", GIT, None),
        ("file:///src/ci-matrix", {"dir_info": {"editable": True}}, None),
    ],
)
def test_only_a_commit_on_github_is_an_action(url, more, place):
    assert action_of(json.dumps({"url": url, **more})) == (place and f"{place}@{COMMIT}")


@pytest.fixture
def installed_from_github(tmp_path_factory, monkeypatch):
    files = {
        "ci_matrix-1.dist-info/METADATA": "Name: ci-matrix\nVersion: 1\n",
        "ci_matrix-1.dist-info/direct_url.json": json.dumps({"url": "https://github.com/acme/ci-matrix", **GIT}),
    }
    monkeypatch.syspath_prepend(write_files(tmp_path_factory.mktemp("site"), files))


def test_init_writes_the_action_and_says_so(tmp_path, installed_from_github):
    said = ci_matrix(tmp_path, "init").out
    assert f"says `action: acme/ci-matrix@{COMMIT}`" in said
    assert "If acme/ci-matrix is private" in said and "runner 2.327.1 or later" in said
    settings = yaml.safe_load((tmp_path / "ci-matrix.yaml").read_text())
    assert settings == {"action": f"acme/ci-matrix@{COMMIT}", "watchdog": {"tests": True}}
    assert "action:" not in ci_matrix(tmp_path, "init").out


def test_settings_that_are_there_get_only_a_hint(tmp_path, installed_from_github):
    out = ci_matrix(write_files(tmp_path, {"ci-matrix.yaml": "# mine"}), "init").out
    assert f"add `action: acme/ci-matrix@{COMMIT}`" in out and (tmp_path / "ci-matrix.yaml").read_text() == "# mine"


def test_another_installation_names_no_action(tmp_path):
    assert "action:" not in ci_matrix(tmp_path, "init").out + (tmp_path / "ci-matrix.yaml").read_text()


NIGHTLY = "{schedule: [cron: 0 0 * * *]}"


def test_only_scheduled_accelerator_workflows_are_suggested_for_import(tmp_path):
    files = {
        ".github/workflows/a-pull.yml": workflow("runs-on: h100\nsteps: [run: pytest]", "pull_request"),
        ".github/workflows/b-links.yml": workflow("runs-on: ubuntu-latest\nsteps: [run: pytest]", NIGHTLY),
        ".github/workflows/c-night.yml": workflow("runs-on: h100\nsteps: [run: pytest]", NIGHTLY),
    }
    assert "ci-matrix import .github/workflows/c-night.yml    #" in ci_matrix(write_files(tmp_path, files), "init").out


def test_a_named_workflow_gets_only_its_own_runners(tmp_path):
    files = {
        f".github/workflows/{name}.yml": workflow(f"runs-on: {name}\nsteps: [{{run: a}}]", NIGHTLY)
        for name in ("h100", "mi300")
    }
    write_files(tmp_path, files)
    assert ci_matrix(tmp_path, "init", "h100.yml").code == 2 and set(snapshot(tmp_path)) == set(files)
    assert "import .github/workflows/h100.yml " in ci_matrix(tmp_path, "init", ".github/workflows/h100.yml").out
    assert set(snapshot(tmp_path)) == {*files, "ci-matrix.yaml", "runners/h100.yaml"}


@pytest.mark.parametrize(("label", "has_probe"), [("h100", True), ("ascend-910b", True), ("tpu", False)])
def test_a_probe_is_suggested_only_for_a_kind_that_has_one(tmp_path, label, has_probe):
    job = f"on: push\njobs:\n  test:\n    runs-on: [self-hosted, {label}]\n    steps: [run: pytest]\n"
    first, again = (ci_matrix(write_files(tmp_path, {".github/workflows/a.yml": job}), "init").out for _ in range(2))
    assert f"wrote runners/{label}.yaml" in first
    assert ("--probe" in first, "--probe" in again) == (has_probe, has_probe)
