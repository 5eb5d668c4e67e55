import os
import re

import pytest

from ci_matrix.agent.guard.resume import junit
from ci_matrix.agent.pytest_plugin.journal import Journal
from ci_matrix.agent.pytest_plugin.recorder import sticky_error_in
from ci_matrix.vendors.registry import VENDORS
from tests.support.pytests import outcomes_in

STICKY = [pattern for vendor in VENDORS.values() for pattern in vendor.rules.sticky_errors]


@pytest.fixture
def journal(tmp_path):
    journal = Journal(str(tmp_path / "journal"))
    journal.write("session", pid=1, junit={"path": str(tmp_path / "new/junit.xml"), "prefix": "gpu", "suite": "s"})
    yield journal
    journal.close()


def report(journal, test, outcome, when="call", text=""):
    journal.write("report", test=test, when=when, outcome=outcome, seconds=1, message=text, text=text)


def test_half_an_entry_from_a_killed_process_costs_only_itself(journal, tmp_path):
    with (tmp_path / "journal").open("ab") as file:
        file.write((tmp_path / "journal").read_bytes()[:-9])
    assert not journal.update().running
    journal.write("start", id="b")
    assert journal.update().begun == {"b"} and len(list(journal.entries())) == 2


def test_a_voided_journal_describes_no_session(journal):
    assert journal.update().pid
    journal.void()
    journal.write("start", id="b")
    assert not journal.update().pid and not journal.session.running


def test_any_text_stays_text_in_the_junit_file_under_pytests_names(journal, tmp_path):
    odd = "tests/test_a.py::TestB::test_c[a::b/<&>\x00.py]"
    journal.write("collected", tests=[odd, "t.py::again", "t.py::late", "t.py::never"])
    report(journal, odd, "failed", text="\x1b[31m]]></failure>\x07\ud800")
    for outcome in ("rerun", "passed"):
        report(journal, "t.py::again", outcome)
    report(journal, "t.py::late", "passed")
    report(journal, "t.py::late", "failed", when="teardown")
    junit.write(journal.update())
    assert outcomes_in(tmp_path / "new/junit.xml") == [
        ("test_c[a::b/<&>#x00.py]", "failure"),
        ("again", "passed"),
        ("late", "error"),
        ("never", "skipped"),
    ]
    text = (tmp_path / "new/junit.xml").read_text()
    assert 'classname="gpu.tests.test_a.TestB"' in text and 'tests="4" errors="1" failures="1" skipped="1"' in text


def test_only_a_plain_file_is_replaced(journal, tmp_path):
    journal.write("collected", tests=["t.py::a"])
    (tmp_path / "new").mkdir()
    os.mkfifo(tmp_path / "new/junit.xml")
    junit.write(journal.update())
    assert (tmp_path / "new/junit.xml").is_fifo()


@pytest.mark.parametrize(
    ("text", "is_sticky"),
    [
        ("CUDA error: device-side assert triggered", True),
        ("Triton Error [CUDA]: misaligned address", True),
        ("HIP error: an illegal memory access was encountered", True),
        ("INTERNAL: failed to synchronize: CUDA_ERROR_ILLEGAL_ADDRESS", True),
        ("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)", True),
        ("ACL stream synchronize failed, error code:507035", True),
        ("Synapse detected a device critical error that requires a restart", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("CUDA error: invalid configuration argument", False),
        ("NPU function error: call failed, error code is 507033", False),
        ("assert 507035 == 3", False),
    ],
)
def test_which_errors_leave_a_device_unusable(text, is_sticky):
    wrapper = ValueError("the engine has died")
    wrapper.__cause__ = RuntimeError(text)
    assert bool(sticky_error_in(wrapper, STICKY)) is is_sticky


def test_no_pattern_can_match_a_tests_own_words():
    assert not [pattern for pattern in STICKY if re.search(r"[.*+{^]|\\[^b]", pattern)]
