"""Which Pythons may have printed into a buffer that the guard cannot read."""

import os
import subprocess
import sys
import time

import pytest

from ci_matrix.agent.guard.activity import Process, Waker
from ci_matrix.agent.guard.containers import inside
from ci_matrix.agent.guard.wakeups import Python, Wakeups, read_pythons
from tests.support.programs import environment

POLLS, BLOCKED = "while True: time.sleep(0.02)", "time.sleep(99)"
POLLS_IN_A_THREAD = f"threading.Thread(target=exec, args=({POLLS!r}, globals())).start()"


def from_the_host(pid):
    processes = [Process(pid, name="python")]
    return processes, read_pythons(processes)


def from_inside_a_container(pid):
    looked = subprocess.run(["sh", "-c", inside.LOOK, "sh", f"MARK_{os.getpid()}"], capture_output=True)
    view = inside.read_view(looked.stdout.decode(errors="replace"))
    return view.own, view.pythons


@pytest.mark.parametrize("look", [from_the_host, from_inside_a_container])
@pytest.mark.parametrize(
    ("flags", "variables", "body", "main_threads"),
    [
        ([], {}, POLLS, [True]),
        ([], {}, POLLS_IN_A_THREAD, [False]),
        ([], {}, BLOCKED, []),
        (["-Bu"], {}, POLLS, []),
        ([], {"PYTHONUNBUFFERED": "1"}, POLLS, []),
        ([], {"PYTHONUNBUFFERED": ""}, POLLS, [True]),
    ],
)
def test_a_real_python_is_seen_to_wake_unless_it_is_blocked_or_unbuffered(look, flags, variables, body, main_threads):
    command = [sys.executable, *flags, "-c", f"import os, threading, time\nos.write(1, b'!')\n{body}"]
    env, wakeups = environment(**variables, **{f"MARK_{os.getpid()}": "1"}), Wakeups()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
        child.stdout.read(1)
        for _ in range(3):  # by the second look, it has gone to sleep
            time.sleep(0.5)
            wakers = wakeups.wakers(*look(child.pid))
        child.kill()
    assert [waker.is_main_thread for waker in wakers] == main_threads


def status(*threads):
    return "".join(f"Name:\t{name}\nPid:\t{tid}\nvoluntary_ctxt_switches:\t{count}\n" for name, tid, count in threads)


@pytest.mark.parametrize(("program", "count"), [("python3.12", 0), ("python3.14", 1), ("python", 1)])
def test_a_librarys_named_thread_does_not_count_where_python_names_none(program, count):
    wakeups = Wakeups()
    for polls in (5, 6):
        threads = status(("python", 1, 3), ("cuda-EvtHandlr", 2, polls))
        wakers = wakeups.wakers([Process(1)], {1: Python(program, [], {}, threads)})
    assert len(wakers) == count


@pytest.mark.parametrize(("variables", "wakers"), [({"RANK": "0"}, []), ({}, [Waker(1, "python", True)])])
def test_a_launcher_that_polls_its_ranks_does_not_count(variables, wakers):
    wakeups, child = Wakeups(), Python("python3.12", [], variables, status(("python", 2, 3)))
    for polls in (5, 6):
        pythons = {1: Python("python3.12", [], {}, status(("python", 1, polls))), 2: child}
        found = wakeups.wakers([Process(1, executable="python"), Process(2, parent=1)], pythons)
    assert found == wakers


def test_where_the_kernel_counts_nothing_it_may_have_woken():
    assert Wakeups().wakers([Process(1)], {1: Python("python3.12", [], {}, status(("python", 1, 0)))})
