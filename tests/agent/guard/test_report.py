"""What a report's first lines say of the evidence."""

import pytest

from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.report import make_report, name_tests
from ci_matrix.core.findings import Finding, Verdict


def facts(evidence, limit="stall-timeout"):
    test = name_tests(evidence, has_summary=True)
    return make_report([Finding.of(limit, Verdict.HUNG, "", "")], "step", "3 passed", test, evidence).facts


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
