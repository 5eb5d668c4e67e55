import re

import pytest

from ci_matrix.core.test_summaries import FORMS, Counts, is_result_line, is_session_start, summary_in


@pytest.mark.parametrize(
    ("line", "summary"),
    [
        ("===== 1 failed, 3 passed in 0.12s =====", "1 failed, 3 passed in 0.12s"),
        ("9 subtests passed, 1 xfailed in 65.10s (0:01:05)", "9 subtests passed, 1 xfailed in 65.10s (0:01:05)"),
        ("== 2 deselected in 1.00 seconds ==", "2 deselected in 1.00 seconds"),
        ("no tests ran in 0.01s", "no tests ran in 0.01s"),
        ("  Ran 1 test in 0.1s", "Ran 1 test in 0.1s"),
        ("89% tests passed, 1 tests failed out of 9 secret", "89% tests passed, 1 tests failed out of 9"),
        ("[  FAILED  ] 2 tests, listed below:", "[  FAILED  ] 2 tests"),
        ("test result: ok. 3 passed; 0 failed; secret", "test result: ok. 3 passed; 0 failed"),
        ("expected '3 passed in 0.12s'", None),
        ("3 passed in 0.12s, and more", None),
        ("Ran 1 test in 0.1s of 9", None),
        ("[  FAILED  ] Scan.Long (3 ms)", None),
    ],
)
def test_a_summary_starts_its_line_and_holds_nothing_else(line, summary):
    assert summary_in(line) == summary


@pytest.mark.parametrize(
    ("runner", "text", "counts"),
    [
        ("pytest", "== 1 failed, 8 passed, 3 skipped, 1 xfailed, 2 errors in 3.10s ==", (9, 3, 3)),
        ("pytest", "1 failed, 2 flaky, 1 warning in 1s", (0, 1, 0)),
        ("pytest", "2 warnings in 1s", None),
        ("pytest", "no tests ran in 1s", (0, 0, 0)),
        ("unittest", "Ran 9 tests in 0.1s\n\nOK (skipped=2)", (7, 0, 2)),
        ("unittest", "Ran 9 tests in 0.1s\r\n\r\nFAILED (failures=1, errors=2, expected failures=4)\r\n", (6, 3, 0)),
        ("unittest", "Ran 9 tests in 0.1s\n\nFAILED (unexpected successes=1)", (8, 1, 0)),
        ("ctest", "89% tests passed, 1 tests failed out of 9", (8, 1, 0)),
        ("cargo", "test result: FAILED. 2 passed; 1 failed; 5 ignored; 0 measured", (2, 1, 0)),
        ("GoogleTest", "[  PASSED  ] 3 tests.", (3, 0, 0)),
        (
            "GoogleTest",
            "[  PASSED  ] 3 tests.\n[  SKIPPED ] 1 test, listed below:\n[  SKIPPED ] A.b\n[  FAILED  ] 2 tests, listed",
            (3, 2, 1),
        ),
    ],
)
@pytest.mark.parametrize("prefix", ["", "#14 52.1 "])
def test_tests_are_counted_behind_any_prefix(runner, text, counts, prefix):
    form, text = FORMS[runner], prefix + text.replace("\n", "\n" + prefix)
    assert form.word in text.lower().split()
    assert form.read_counts(text[: re.search(form.marker + form.below, text).end()]) == (counts and Counts(*counts))


def test_the_lines_around_a_summary():
    assert is_session_start("== test session starts ==") and not is_session_start("# == test session starts ==")
    assert all(map(is_result_line, ["OK", "FAILED (errors=1, expected failures=2)"]))
    assert not any(map(is_result_line, ["OKAY", "FAILED (token=abc)", "not OK"]))
