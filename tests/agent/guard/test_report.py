"""What a report says of the evidence, and what of that may leave the machine. test_no_leak.py has whole jobs."""

import sys

import pytest

from ci_matrix.agent.guard.evidence import ContainerProcess, HangEvidence
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.progress import Progress
from ci_matrix.agent.guard.report import Report, name_tests, typed_facts
from ci_matrix.core.findings import Finding, Verdict
from tests.support.programs import guarded


def facts(evidence, limit="stall-timeout"):
    test = name_tests(evidence, has_summary=True)
    return Report([Finding.of(limit, Verdict.HUNG, "", "")], "step", "3 passed", test, evidence).facts


def test_a_process_that_is_suspended_or_stuck_in_a_driver_is_named():
    processes = [Process(pid, executable="python", state=state) for pid, state in enumerate("STD", 1)]
    found = facts(HangEvidence(processes=processes, kernel_waits={3: "os_acquire_rwlock_write"}))
    assert [text for label, text in found if label == "Blocked"] == [
        "process 2 (python) is stopped by a signal",
        "process 3 (python) waits for a disk or a driver, in os_acquire_rwlock_write",
    ]


@pytest.mark.parametrize(("limit", "result"), [("exit-timeout", "3 passed"), ("stall-timeout", None)])
def test_the_tests_result_stands_beside_a_test_only_in_a_hang_at_exit(limit, result):
    found = dict(facts(HangEvidence(variables={2: {"PYTEST_CURRENT_TEST": "test_a.py::test_a (call)"}}), limit))
    assert (found.get("The tests' own result"), found["Test"]) == (result, "test_a.py::test_a")


@pytest.mark.parametrize(
    ("parameters", "shown"),
    [
        ("[fp16-cuda]", "[fp16-cuda]"),
        ("[violet-fp16]", "[...]"),
        ("[Qwen/Qwen2.5-7B-Instruct-attention_dtype0-4096]", "[Qwen/Qwen2.5-7B-Instruct-attention_dtype0-4096]"),
        ("[Basic Y2k6WnE5QmFzaWMx]", "[...]"),
        ("[abcd-efgh-ijkl]", "[...]"),
        ("[an-argument]", "[...]"),
    ],
)
def test_a_tests_parameters_are_shown_only_where_its_own_file_explains_them(parameters, shown):
    test = f"test_a.py::test_a{parameters}"
    variables = {"PYTEST_CURRENT_TEST": test, "A": "cuda", "B": "violet"}
    evidence = HangEvidence(variables={1: variables}, commands={1: f"pytest --licence=an-argument '{test}'"})
    evidence.test_sources[test] = 'MODELS = ["Qwen/Qwen2.5-7B-Instruct"]\ndef test_a(model, attention_dtype, size):'
    assert name_tests(evidence, has_summary=False) == f"test_a.py::test_a{shown}"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tests/a.py::TestA::test_b[violet] ", "tests/a.py::TestA::test_b"),
        ("tests/a.py::test_b,token=violet", "tests/a.py::test_b"),
        ("fetching build/job.py::violet", None),
        ("[ RUN      ] Keys/Api.Login/violet_and_otter", None),
        ("[ RUN      ] Gemm/Half.Large/3", "Gemm/Half.Large/3"),
        ("    Start 4: all-reduce", "all-reduce"),
        ("Start 4: https://ci:violet@host now", None),
    ],
)
def test_of_the_output_only_a_tests_name_is_taken(line, name):
    assert name_tests(HangEvidence(output=line, variables={1: {"KEY": "violet_and_otter"}}), has_summary=False) == name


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


def test_a_real_tests_parameters_are_read_against_its_file(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import pytest, time\n@pytest.mark.parametrize('model', ['acme/large-language-model'])\n"
        "def test_a(model): time.sleep(99)"
    )
    run = guarded(tmp_path, [sys.executable, "-m", "pytest"], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "test_a.py::test_a[acme/large-language-model]" in run.err


def test_typed_facts_have_no_command_of_a_container_and_no_log_that_is_named_like_a_dump():
    containers = [ContainerProcess("container a", 1, "curl", "curl violet", {"A": "violet"})]
    typed = typed_facts(HangEvidence(in_containers=containers, flight={"rank_0": b"\x80\x02}.", "rank_1": b"violet"}))
    assert "violet" not in repr(typed) and "curl" in repr(typed) and list(typed.flight) == ["rank_0"]
