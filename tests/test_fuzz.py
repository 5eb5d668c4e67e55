"""Every parser that the project wrote, on scrambled and on repetitive input. benchmarks/parsers.py times them."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.agent.record import read_record
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.serialization import serialize
from ci_matrix.diagnosis.history import compare_latest
from ci_matrix.diagnosis.saved_records import results_of
from ci_matrix.project.load import load_project
from ci_matrix.report.html import fleet_page
from ci_matrix.report.nights import Nightlies
from tests.support.cli import CHECKOUT, ci_matrix, write_files
from tests.support.parsers import PARSERS
from tests.support.records import night

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["${{ matrix.a }}", "${{", "cuda 12", "1.20", "hung"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["image", "labels", "group", "run", "kind", "include", "a"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


def with_one_value_replaced(data, document):
    keys = list(document) if isinstance(document, dict) else range(len(document)) if isinstance(document, list) else ()
    if not keys or data.draw(st.integers(0, 5)) == 0:
        return data.draw(values)
    key, changed = data.draw(st.sampled_from(keys)), document.copy()
    changed[key] = with_one_value_replaced(data, document[key])
    return changed


@pytest.mark.parametrize("name", PARSERS)
@given(st.data())
def test_a_parser_answers_or_names_the_fault(name, data):
    parser = PARSERS[name]
    pieces = st.sampled_from([*parser.pieces, parser.sample]) | st.text(max_size=3)
    cut = data.draw(st.integers(0, len(parser.sample)))
    with contextlib.suppress(*parser.errors):
        parser.parse(parser.sample[:cut] + "".join(data.draw(st.lists(pieces, max_size=8))) + parser.sample[cut:])


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_reads_its_own_sample(name):
    assert PARSERS[name].parse(PARSERS[name].sample)


@given(st.data())
def test_any_record_that_is_read_can_be_explained_and_shown(data):
    plain = {"schema": 1, **serialize(night(1, "mismatch", metrics={"loss": 1.0}))}
    with contextlib.suppress(BadInputError):
        runs = results_of([night(0), read_record(json.dumps(with_one_value_replaced(data, plain)).encode())])
        assert all(each.to_json() for each in compare_latest(runs, runs))
        until = max(run.started for run in runs if run.started)
        assert fleet_page(Nightlies("", runs, until), load_project(CHECKOUT / "tests"), until).endswith("</html>")


WORKFLOW = {
    "on": {"schedule": [{"cron": "1 1 * * *"}], "workflow_dispatch": {"inputs": {"a": {"default": "b"}}}},
    "jobs": {
        "a": {
            "runs-on": ["h100"],
            "strategy": {"matrix": {"a": ["x"]}},
            "container": {"image": "a/b:cuda12.4"},
            "env": {"A": "b"},
            "accelerator": {"targets": [{"name": "a", "devices": 1}, {"image": "a/b:c", "events": ["schedule"]}]},
            "steps": [{"run": "docker run a/b", "env": {"A": "b"}, "shell": "sh"}],
        },
        "b": {"needs": "a", "if": "x", "uses": "./.github/workflows/a.yml", "with": {"runner": "gpu"}},
    },
}


@pytest.mark.parametrize("command", ["render", "audit workflows", "import workflows/a.yml", "check-firmware --all"])
@given(st.data())
def test_no_workflow_gives_a_traceback(tmp_path_factory, command, data):
    text = json.dumps(with_one_value_replaced(data, WORKFLOW))
    files = {
        "workflows/a.yml": text,
        ".github/workflows/a.yml": text,
        "runners/a.yaml": "{kind: cuda, labels: h100}",
        "ci-matrix.yaml": "{action: ./, output: out}",
    }
    assert ci_matrix(write_files(tmp_path_factory.mktemp("fuzz"), files), *command.split()).code in (0, 1, 2, 3)
