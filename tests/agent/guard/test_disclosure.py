"""What of a hang's evidence may leave the machine. tests/agent/test_no_leak.py has whole jobs."""

import pytest

from ci_matrix.agent.guard import disclosure
from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.outside import OutsideEvidence, OutsideProcess
from ci_matrix.agent.guard.procfs import parse_stat
from ci_matrix.agent.guard.progress import Progress


@pytest.mark.parametrize(
    ("parameters", "shown"),
    [
        ("[fp16-cuda]", "[fp16-cuda]"),
        ("[violet-fp16]", "[...]"),
        ("[a-long-value-th]", "[...]"),
        ("[an-argument]", "[...]"),
        (f"[{'x' * 400}]", "[...]"),
    ],
)
def test_a_tests_parameters_are_hidden_where_a_variable_or_an_argument_filled_them(parameters, shown):
    test = f"test_a.py::test_a{parameters}"
    variables = {"PYTEST_CURRENT_TEST": test, "A": "cuda", "B": "violet", "C": "https://a-long-value-that-was-cut"}
    evidence = HangEvidence(variables={1: variables}, commands={1: f"pytest --licence=an-argument '{test}'"})
    assert disclosure.test_names(evidence, has_summary=False) == f"test_a.py::test_a{shown}"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tests/a.py::TestA::test_b[violet] ", "tests/a.py::TestA::test_b"),
        ("tests/a.py::test_b,token=violet", "tests/a.py::test_b"),
        ("[ RUN      ] Gemm/Half.Large/3", "Gemm/Half.Large/3"),
        ("    Start 4: all-reduce", "all-reduce"),
        ("Start 4: https://ci:violet@host now", None),
    ],
)
def test_of_the_output_only_a_tests_name_is_taken(line, name):
    assert disclosure.test_names(HangEvidence(output=line), has_summary=False) == name


@pytest.mark.parametrize(
    "text",
    [
        "test result: ok. 3 passed; violet\n",
        "[  PASSED  ] 4 tests. violet\n",
        "100% tests passed, 0 tests failed out of 3 violet\n",
    ],
)
def test_of_a_summary_only_the_counts_are_taken(text):
    summary = Progress().read("screen", [text]).summary
    assert summary and "violet" not in summary


def test_a_title_that_a_process_gave_itself_is_cut_to_its_program():
    assert parse_stat(b"7 (npm exec violet) S 1" + b" 0" * 48).name == "npm"


def test_typed_facts_have_no_command_of_a_container_and_no_log_that_is_named_like_a_dump():
    outside = OutsideEvidence(processes=[OutsideProcess("container a", 1, "curl", "curl violet", {"A": "violet"})])
    typed = disclosure.typed_facts(HangEvidence(outside=outside, flight={"rank_0": b"\x80\x02}.", "rank_1": b"violet"}))
    assert "violet" not in repr(typed) and "curl" in repr(typed) and list(typed.flight) == ["rank_0"]
