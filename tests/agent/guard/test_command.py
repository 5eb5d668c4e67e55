"""Ending processes. Each test signals only the children that it has started."""

import signal
import subprocess
import time

import pytest

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.command import freeze, stop_all
from ci_matrix.agent.guard.hang import survivor_findings
from ci_matrix.agent.guard.procfs import Process

STUCK = Process(2**22 + 1, name="python", state="D")  # above any real pid


@pytest.fixture
def start():
    children = []

    def started(trap):
        script = f"trap '{trap}' TERM; echo; read line"
        children.append(subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        children[-1].stdout.readline()
        return children[-1]

    yield started
    for child in children:
        child.kill()
        child.communicate()


def members(child):
    return lambda: [Process(child.pid, state=procfs.state(child.pid))] if child.poll() is None else []


def test_a_frozen_process_is_woken_and_has_time_to_clean_up(start):
    child = start("sleep 0.1; exit 7")
    freeze(members(child))
    assert procfs.state(child.pid) == "T"
    began = time.monotonic()
    assert not stop_all(members(child), time.sleep, grace=8) and child.returncode == 7
    assert time.monotonic() < began + 8


def test_a_process_that_ignores_the_request_is_killed(start):
    child = start("")
    assert not stop_all(members(child), time.sleep, grace=0.01) and child.returncode == -signal.SIGKILL


def test_a_process_that_will_not_die_is_a_fault_and_is_not_waited_for():
    (finding,) = survivor_findings(stop_all(lambda: [STUCK], time.sleep, grace=0, patience=0.05))
    assert finding.verdict == "runner-fault" and "state D" in finding.message
    assert survivor_findings([]) == []


def test_a_process_that_is_stuck_in_a_driver_does_not_hold_up_a_freeze():
    looks = []
    freeze(lambda: looks.append("look") or [STUCK])
    assert len(looks) == 1


def test_the_guard_reaps_its_children_while_it_waits_for_them_to_end():
    living = [STUCK]
    assert not stop_all(living.copy, lambda seconds: living.clear(), grace=0, patience=1)
