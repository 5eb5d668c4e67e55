"""What render does on disk."""

import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.render.yaml_text import Placed, entries, items, write
from tests.support.cli import CHECKOUT, ci_matrix, write_files
from tests.support.projects import project, runner, simple_job, snapshot

OUTPUT = ".github/workflows/nightly.yml"
OLD_PIN, NEW_PIN = "3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1", "a" * 40 + " # v8.0.0"


@pytest.fixture
def folder(tmp_path):
    return project(tmp_path, runners={"runner-x": runner("1.19.1")})


def test_the_example_fleet_is_rendered_and_tells_the_deepspeed_story(tmp_path):
    assert ci_matrix(CHECKOUT, "render", "--check").code == 0
    checked = ci_matrix(CHECKOUT, "check-firmware", "runner-x")
    assert checked.code == 1 and all(
        words in checked.out for words in ("does not fit", "field report", "1.19.1, the lowest")
    )
    for name in ("runners", "workflows"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    shutil.copy(CHECKOUT / "ci-matrix.yaml", tmp_path)
    (tmp_path / "runners/runner-y.yaml").unlink()
    before = snapshot(tmp_path)
    assert ci_matrix(tmp_path, "render").code == 1 and snapshot(tmp_path) == before
    write_files(tmp_path, {"runners/runner-x.yaml": before["runners/runner-x.yaml"].replace(b"1.18.0", b"1.19.1")})
    assert ci_matrix(tmp_path, "render").code == ci_matrix(tmp_path, "check-firmware", "runner-x").code == 0


def test_check_prints_a_diff_and_writes_nothing(folder):
    ci_matrix(folder, "render")
    project(folder, simple_job(more="timeout-minutes: 7"), {})
    before, result = snapshot(folder), ci_matrix(folder, "render", "--check")
    assert result.code == 1 and "+    timeout-minutes: 7" in result.out and snapshot(folder) == before


def test_only_force_overwrites_a_file_that_render_did_not_write(folder):
    before = snapshot(write_files(folder, {OUTPUT: "mine"}))
    result = ci_matrix(folder, "render")
    assert result.code == 2 and "--force" in result.err and snapshot(folder) == before
    assert ci_matrix(folder, "render", "--force").code == 0 and "Preflight" in (folder / OUTPUT).read_text()


def test_outputs_whose_source_has_gone_are_removed_and_no_others(folder):
    ci_matrix(folder, "render")
    shutil.copy(folder / OUTPUT, folder / ".github/workflows/my-copy.yml")
    (folder / "workflows/nightly.yml").unlink()
    assert ci_matrix(folder, "render", "--check").code == 1 and ci_matrix(folder, "render").code == 0
    assert sorted(path.name for path in (folder / ".github/workflows").iterdir()) == [
        "ci-matrix-watchdog.yml",
        "my-copy.yml",
    ]


def test_labels_for_actionlint_are_named_until_they_are_declared(folder):
    assert "labels: [gaudi2]" in ci_matrix(folder, "render").out
    write_files(folder, {".github/actionlint.yaml": "self-hosted-runner: {labels: [gaudi*]}"})
    assert "actionlint" not in ci_matrix(folder, "render").out


@pytest.mark.parametrize("settings", [None, "# mine\nwatchdog: {cancel: true}", "{output: .github/workflows}"])
def test_a_bots_bumps_are_carried_back(tmp_path, settings):
    steps = f"\n  - uses: actions/setup-python@v6  # mine\n  - uses: actions/checkout@{OLD_PIN}"
    project(tmp_path, simple_job("{software: gaudi 1.18}") + steps, settings=settings or "")
    if not settings:
        (tmp_path / "ci-matrix.yaml").unlink()
    ci_matrix(tmp_path, "render")
    for path in (tmp_path / ".github").rglob("*.yml"):
        text = path.read_text().replace(OLD_PIN, NEW_PIN).replace("python@v6", "python@v7")
        path.write_text(text.replace("bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0", NEW_PIN))
    bumped = (tmp_path / OUTPUT).read_text()
    assert "--pull-pins" in ci_matrix(tmp_path, "render", "--check").out
    assert ci_matrix(tmp_path, "render", "--pull-pins").code == ci_matrix(tmp_path, "render", "--check").code == 0
    source = (tmp_path / "workflows/nightly.yml").read_text()
    assert "python@v7  # mine" in source and NEW_PIN in source
    assert settings == "{output: .github/workflows}" or (tmp_path / OUTPUT).read_text() == bumped


def test_a_bump_of_ci_matrix_itself_goes_to_the_settings(folder):
    ci_matrix(folder, "render")
    (folder / OUTPUT).write_text((folder / OUTPUT).read_text().replace("ci-matrix@v1", "ci-matrix@v2"))
    ci_matrix(folder, "render", "--pull-pins")
    assert "ci-matrix/watchdog@v2" in (folder / ".github/workflows/ci-matrix-watchdog.yml").read_text()


texts = st.text(alphabet="a 1:#-\n'\"é{,|", max_size=8)
trees = st.recursive(
    texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["on", "a b", "c"]), inner, max_size=3),
)


@given(trees, st.sampled_from([None, "|", ">", '"']), st.sampled_from([None, False, True]), st.integers(0, 4))
def test_any_tree_is_written_back_with_the_same_values(tree, style, is_flow, depth):
    def opened(node, levels):
        if not levels or node.shape == "scalar":
            return node
        if node.shape == "list":
            return [Placed(opened(item.value, levels - 1), item.at, item.was) for item in items(node)]
        return {name: Placed(opened(e.value, levels - 1), e.at, e.was) for name, e in entries(node).items()}

    source = parse_yaml(
        yaml.safe_dump({"a": tree, "b": [tree]}, default_style=style, default_flow_style=is_flow, width=20, indent=4),
        "",
    )
    assert parse_yaml(write(opened(source, depth + 1), source), "").plain() == source.plain()
