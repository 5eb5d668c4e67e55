"""Whose tries for a lock the kernel has told of."""

import pytest

from ci_matrix.agent.guard.waits import LockRetries


def spared(wakes, tries):
    """Each letter is a sample: `w` where the process woke, and the name of a lock that was tried."""
    retries = LockRetries()
    samples = (([1] * (wake == "w"), set(lock) - {"."}) for wake, lock in zip(wakes, tries))
    return "".join("S" if retries.are_in_step([1], woken, tried) else "." for woken, tried in samples)


@pytest.mark.parametrize(
    ("wakes", "tries", "expected"),
    [
        ("wwwwww", "aaaaaa", "..SSSS"),
        ("w...w...w...w", "a...a...a...a", "........S...S"),
        ("ww..ww..ww..", "a...a...a...", "........S..."),  # each turn spans two samples
        ("wwwwww", "aaa...", "..S..."),
    ],
)
def test_a_process_that_tries_as_it_wakes_waits_for_the_lock(wakes, tries, expected):
    assert spared(wakes, tries) == expected


@pytest.mark.parametrize(
    ("wakes", "tries"),
    [("wwwwwwwwwwwww", "a..a..a..a..a"), ("......", "aaaaaa"), ("w.w.w.w.", ".a.a.a.a"), ("wwwwww", "abcabc")],
)
def test_tries_at_other_times_or_for_other_locks_are_a_neighbours(wakes, tries):
    assert "S" not in spared(wakes, tries)
