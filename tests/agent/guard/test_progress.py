"""Text as it arrives, in pieces and in floods: whether it is progress, and whether the tests have ended."""

import re

import pytest

from ci_matrix.agent.guard.progress import OutputReader, Progress

SUMMARY, SESSION = "===== 3 passed in 0.12s =====\n", "===== test session starts =====\n"
WARNING = b"UserWarning: this is deprecated\n"


def news(writes, pattern=None):
    progress = Progress(pattern and re.compile(pattern))
    return [int(progress.read("screen", [write]).is_progress) for write in writes]


@pytest.mark.parametrize("mark", [".", "u", "B", "✓", ". ", "\x1b[32m.\x1b[0m"])
def test_any_growing_row_of_marks_is_progress(mark):
    assert all(news(["tests/test_a.py ", *[mark] * 9]))


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        (["." * 72 + "\n"] * 3, [1, 1, 1]),
        (["-" * 72 + "\n"] * 3, [1, 0, 0]),
        (["." * 72 + "\r"] * 3, [1, 0, 0]),
        (["\r", "." * 72 + "\n"] * 2, [0, 1, 0, 0]),
        ([".", "\n"] * 3, [1, 1, 1, 0, 1, 0]),
        (["\r."] * 4, [1, 1, 0, 0]),
        (["Waiting for the server", ".", ". ", "up"], [1, 0, 0, 1]),
        (["done:", " 1", " 2", " 2"], [1, 1, 1, 0]),
        (["\r4/10", " [00:01]", " [00:02]", " 5/10"], [1, 1, 1, 1]),
        (["\rbusy", "!", "\rbusy", "!"], [1, 1, 0, 0]),
        (["\n", "  ", " \n"], [0, 0, 0]),
        (["alive\n", "\x1b[31malive\x1b[0m\r\n", "alive\x1b[1A", "alive\b\b"], [1, 0, 0, 0]),
        (["one\ntwo\n", "three\ntwo\ntwo\n"], [1, 1]),
        (["10:00:01 alive\n10:00:02 ali", "ve\n10:00:", "03 alive\n"], [1, 0, 0]),
        (["alive\n", "load", "ing\n"], [1, 1, 1]),
        ([SUMMARY] * 2, [1, 1]),
    ],
)
def test_pieces_of_lines(writes, expected):
    assert news(writes) == expected


def test_only_the_users_pattern_counts_and_each_match_counts_once():
    assert news(["step 1\n", "ok\n", "ok\nother\n", "ok", " and", " ok"], "ok") == [0, 1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SUMMARY, "3 passed in 0.12s"),
        ("1 failed, 9 subtests passed in 65.10s (0:01:05)\n", "1 failed, 9 subtests passed in 65.10s (0:01:05)"),
        ("Ran 3 tests in 0.1s\n\nFAILED (errors=1)\n", "Ran 3 tests in 0.1s: FAILED (errors=1)"),
        ("[  PASSED  ] 4 tests.\n", "[  PASSED  ] 4 tests."),
        (f"{SUMMARY}Exception ignored in: <x>\n  File 'a.py'\n  del\nsys:1: ResourceWarning\n", "3 passed in 0.12s"),
        (f"{SUMMARY}building the docs\n", None),
        (f"{SUMMARY}  building the docs\n", None),
        (f"{SUMMARY}UserWarning: x\nbuilding", None),
        (f"{SUMMARY}UserWarning: x\n+ make docs\n", None),
        ("OK\n", None),
        ("expected '3 passed in 0.12s'\n", None),
    ],
)
def test_a_summary_counts_if_only_warnings_follow_it(text, expected):
    assert Progress().read("screen", [text]).summary == expected


@pytest.mark.parametrize(("text", "goes_on"), [("sys:1: ResourceWarning\n", False), ("uploading\n", True)])
def test_whether_later_text_goes_on(text, goes_on):
    assert Progress().read("screen", [text]).goes_on == goes_on


def test_tests_run_until_every_session_that_began_has_ended():
    progress, running = Progress(), []
    texts = ("a", SUMMARY), ("a", SESSION * 2), ("b", SESSION), ("a", SUMMARY), ("b", SUMMARY), ("a", SUMMARY)
    for source, text in texts:
        progress.read(source, [text])
        running.append(progress.are_tests_running)
    assert running == [False, True, True, True, True, False]


def test_a_new_files_name_is_judged_like_a_line():
    progress, names = Progress(), ("case-1.done", "case-2.done", "beat-10:42:07", "beat-10:42:08")
    assert [progress.is_new_name(name) for name in names] == [True, True, True, False]


@pytest.mark.parametrize("warnings", [1, 100, 600, 5000])
@pytest.mark.parametrize("pattern", [None, re.compile("^step")])
def test_a_rare_step_is_found_among_warnings_before_time_runs_out(warnings, pattern):
    listener, noise = OutputReader(pattern and re.compile(pattern.pattern, re.MULTILINE)), WARNING * warnings
    floods = [[noise, b"step %d\n" % step, noise] for step in range(3)] + [[noise, noise]] * 3
    heard = [listener.read("screen", writes, False, True).is_progress for writes in floods]
    assert heard[:3] == [True] * 3 and not heard[-1]


@pytest.mark.parametrize("has_gap", [False, True])
def test_the_end_of_a_flood_is_always_read(has_gap):
    listener = OutputReader(None)
    heard = [listener.read("screen", [WARNING * 5000, b"step %d\n" % step], has_gap, False) for step in (1, 2)]
    assert all(each.is_progress and each.goes_on for each in heard)
    assert listener.read("screen", [WARNING * 5000, SUMMARY.encode()], has_gap, False).summary


def test_a_line_that_was_cut_by_unread_text_is_not_new():
    listener = OutputReader(None)
    heard = [listener.read("screen", [WARNING * 90 + WARNING[:cut]], False, False).is_progress for cut in range(3, 9)]
    assert not any(heard[1:])


@pytest.mark.parametrize(
    ("warnings", "has_gap", "is_running"), [(99, False, True), (5000, False, False), (1, True, False)]
)
def test_a_session_is_followed_unless_so_much_went_unread_that_it_may_have_ended(warnings, has_gap, is_running):
    listener = OutputReader(None)
    listener.read("screen", [SESSION.encode(), WARNING * 99], False, False)
    listener.read("screen", [WARNING * warnings], has_gap, False)
    assert listener.progress.are_tests_running == is_running


def test_an_open_line_that_comes_back_with_another_time_is_not_new():
    progress = Progress()
    heard = [progress.read(source, [f"10:00:0{source} alive"]).is_progress for source in range(3)]
    assert heard == [True, False, False]


def test_a_little_text_is_read_whole_and_a_flood_is_searched_once_it_is_pressing():
    listener, patterned = OutputReader(None), OutputReader(re.compile("step 7$", re.MULTILINE))
    listener.read("screen", [WARNING], False, False)
    assert listener.read("screen", [WARNING, b"step 1\n", WARNING * 40], False, False).is_progress
    assert listener.read("screen", [WARNING, b"step 2\n", *[WARNING * 20] * 300], False, True).is_progress
    heard = patterned.read("screen", [b"step 7\nstep 8\n", WARNING * 5000], False, True)
    assert heard.is_progress and heard.goes_on


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_an_endless_line_is_read_at_its_end(ending):
    listener = OutputReader(None)
    assert all(
        listener.read("screen", [b"z " * 9000 + word + ending], False, False).is_progress for word in (b"x", b"y")
    )


@pytest.mark.parametrize("is_pressing", [False, True])
def test_a_session_among_many_writes_is_counted_once(is_pressing):
    listener = OutputReader(None)
    listener.read("screen", [WARNING, SESSION.encode(), *[WARNING] * 300], False, is_pressing)
    assert listener.progress.are_tests_running
    listener.read("screen", [SUMMARY.encode()], False, False)
    assert not listener.progress.are_tests_running
