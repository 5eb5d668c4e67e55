import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.workflows.expressions import UNKNOWN, evaluate, value_of
from ci_matrix.workflows.scopes import matrix_rows
from tests.support.cli import ci_matrix
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import project, rendered_jobs, runner, simple_job

# From the field reports, written out apart from the rules that are under test.
MISMATCHES = {
    "1.18.0": {"1.16.2", "1.17.1"},
    "1.20.0": {"1.16.2", "1.17.1", "1.18.0"},
    "1.21.0": {"1.16.2", "1.17.1", "1.18.0", "1.19.1"},
}
machines = st.tuples(
    st.sampled_from(["1.16.2", "1.17.1", "1.18.0", "1.19.1", "1.21.0", "1.22.0"]),
    st.sets(st.sampled_from("abcD")),
    st.booleans(),
)


@given(
    st.lists(machines, min_size=1, max_size=5),
    st.lists(st.sampled_from(list(MISMATCHES)), min_size=1, max_size=3, unique=True),
)
def test_no_rendered_runs_on_matches_a_mismatched_runner(fleet, releases):
    files = {
        f"r{number}": runner(version, ", ".join(["self-hosted", "gaudi2", *sorted(labels)]), "maintenance: x" * rests)
        for number, (version, labels, rests) in enumerate(fleet)
    }
    image = GAUDI_IMAGE.format("${{ matrix.release }}")
    with tempfile.TemporaryDirectory() as name:
        folder = project(
            Path(name), simple_job(f'{{image: "{image}"}}', f"strategy: {{matrix: {{release: {releases}}}}}"), files
        )
        code, output = ci_matrix(folder, "render").code, folder / ".github/workflows/nightly.yml"
        job = parse_yaml(output.read_text(), "").get("jobs", "tests") if output.exists() else None

    def can_be_routed(release):
        bad = [labels | {""} for version, labels, _ in fleet if version in MISMATCHES[release]]
        return any(labels | {""} > (labels | {""}) & set().union(*bad) for _, labels, _ in fleet)

    assert (code, job is not None) == ((0, True) if all(map(can_be_routed, releases)) else (1, False))
    for row in matrix_rows(job) if job else ():
        wanted = set(value_of(job.get("runs-on"), {"matrix": row})) - {"self-hosted", "gaudi2"}
        reached = {version for version, labels, _ in fleet if wanted <= labels}
        assert reached and not reached & MISMATCHES[row["release"]]


def test_the_label_that_keeps_most_runners_is_chosen(tmp_path):
    new = "self-hosted, gaudi2, "
    project(
        tmp_path,
        runners={"old": runner(), "a": runner("1.19.1", new + "a, many"), "b": runner("1.20.0", new + "b, MANY")},
    )
    assert rendered_jobs(tmp_path)["tests"]["runs-on"] == ["self-hosted", "gaudi2", "many"]


def test_with_no_such_label_render_names_one_to_add(tmp_path):
    result = ci_matrix(project(tmp_path, runners={"old": runner(), "new": runner("1.19.1")}), "render")
    assert result.code == 1 and "add the label gaudi-1.19 to new" in result.out


def test_routing_keeps_off_maintenance_and_small_machines(tmp_path):
    runners = {
        "resting": runner("1.20.0", "self-hosted, gaudi2, big", "maintenance: new fans"),
        "small": runner("1.20.0", "self-hosted, gaudi2, up").replace("devices: 8", "devices: 2"),
        "good": runner("1.20.0", "self-hosted, gaudi2, big, up, both"),
    }
    project(tmp_path, simple_job("{image: next, devices: 4}"), runners)
    assert rendered_jobs(tmp_path)["tests"]["runs-on"][-1] == "both"


def test_a_group_keeps_its_form(tmp_path):
    runners = {"old": runner(labels="x", more="group: lab"), "new": runner("1.19.1", "y", "group: Lab")}
    project(tmp_path, simple_job("{image: next, runs-on: {group: lab}}"), runners)
    assert rendered_jobs(tmp_path)["tests"]["runs-on"] == {"group": "lab", "labels": ["y"]}


@pytest.mark.parametrize(
    ("keys", "code", "rule"),
    [
        ("runs-on: [elsewhere]", 0, "untracked-runner"),
        ("runs-on: '${{ inputs.runner }}'", 0, "computed-runs-on"),
        ("runs-on: '${{ inputs.runner }}', candidates: [gaudi2]", 1, "gaudi-release"),
    ],
)
def test_what_cannot_be_routed_warns(tmp_path, keys, code, rule):
    result = ci_matrix(project(tmp_path, simple_job(f"{{image: next, {keys}}}")), "render", "--format", "json")
    assert (result.code, result.json["findings"][0]["rule"]) == (code, rule)
    assert ci_matrix(tmp_path, "render", "--strict").code == 1


def test_matrix_json_is_ready_for_from_json(tmp_path):
    project(tmp_path, simple_job("{targets: [{image: stable}, {image: next}]}"))
    result = ci_matrix(tmp_path, "matrix", "--format", "json")
    (entry,) = result.json["include"]
    assert (result.code, entry["job"], entry["runs-on"], entry["runners"]) == (
        1,
        "tests--stable",
        ["self-hosted", "gaudi2"],
        ["runner-x"],
    )
    assert "mismatch: runner-x" in ci_matrix(tmp_path, "matrix").out


def test_rows_follow_githubs_include_and_exclude():
    matrix = {"a": [1, 2], "b": ["x", "y"], "exclude": [{"a": 2, "b": "y"}], "include": [{"a": 1, "c": "z"}, {"a": 3}]}
    rows = matrix_rows(parse_yaml(yaml.safe_dump({"strategy": {"matrix": matrix}}), ""))
    assert rows == [{"a": 1, "b": "x", "c": "z"}, {"a": 1, "b": "y", "c": "z"}, {"a": 2, "b": "x"}, {"a": 3}]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("matrix.OS == 'LINUX' && 'a' || 'b'", "a"),
        ("format('{0}-{{x}}', matrix.os)", "linux-{x}"),
        ("fromJSON('[1, 2]')[1]", 2),
        ("matrix.missing || inputs.x", UNKNOWN),
        ("(" * 5000, UNKNOWN),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "other",
)
def test_expressions(expression, value):
    assert evaluate(expression, {"matrix": {"os": "linux"}}) == value
