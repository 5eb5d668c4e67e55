"""Which processes sleep and wake, and whose tries for a lock the kernel has told of."""

import os
import subprocess
import sys
import time

import pytest

from ci_matrix.agent.guard import container_watch
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.signs import Activity
from ci_matrix.agent.guard.waits import LockRetries, Wakeups, parse_sleeps, read_sleeps
from tests.support.programs import environment

POLLS, BLOCKED = "while True: time.sleep(0.02)", "time.sleep(99)"
POLLS_IN_A_THREAD = f"threading.Thread(target=exec, args=({POLLS!r}, globals())).start()"


def from_the_host(pid):
    return [Process(pid, name="python")], {pid: read_sleeps(pid)}, ()


def from_inside_a_container(pid):
    looked = subprocess.run(["sh", "-c", container_watch.LOOK, "sh", f"MARK_{os.getpid()}"], capture_output=True)
    view = container_watch.read_view(looked.stdout.decode(errors="replace"))
    return view.own, view.sleeps, view.ranks


@pytest.mark.parametrize("look", [from_the_host, from_inside_a_container])
@pytest.mark.parametrize(
    ("body", "activities"), [(POLLS, [Activity.WAKE]), (POLLS_IN_A_THREAD, [Activity.SIDE_WAKE]), (BLOCKED, [])]
)
def test_a_real_process_is_seen_to_wake_unless_it_is_blocked(look, body, activities):
    command = [sys.executable, "-c", f"import os, threading, time\nos.write(1, b'!')\n{body}"]
    env, wakeups = environment(**{f"MARK_{os.getpid()}": "1"}), Wakeups()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
        child.stdout.read(1)
        for _ in range(3):  # by the second look, it has gone to sleep
            time.sleep(0.5)
            signs = wakeups.signs(*look(child.pid))
        child.kill()
    assert [sign.activity for sign in signs] == activities


def status(*threads):
    return "".join(f"Name:\t{name}\nPid:\t{tid}\nvoluntary_ctxt_switches:\t{count}\n" for name, tid, count in threads)


@pytest.mark.parametrize(("program", "count"), [("python3.12", 0), ("python3.14", 1), ("java", 1)])
def test_a_librarys_named_thread_does_not_count_where_python_names_none(program, count):
    wakeups = Wakeups()
    for polls in (5, 6):
        threads = parse_sleeps(1, program, status(("python", 1, 3), ("cuda-EvtHandlr", 2, polls)))
        signs = wakeups.signs([Process(1)], {1: threads}, ())
    assert len(signs) == count


@pytest.mark.parametrize(("name", "ranks", "count"), [("python", (), 1), ("python", [2], 0), ("tini", (), 0)])
def test_neither_a_launcher_that_polls_its_ranks_nor_plumbing_counts(name, ranks, count):
    wakeups = Wakeups()
    for polls in (5, 6):
        threads = {1: parse_sleeps(1, name, status((name, 1, polls)))}
        signs = wakeups.signs([Process(1, name=name), Process(2, parent=1)], threads, ranks)
    assert len(signs) == count


def test_where_the_kernel_counts_nothing_it_may_have_woken():
    assert Wakeups().signs([Process(1)], {1: parse_sleeps(1, "python3.12", status(("python", 1, 0)))}, ())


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
