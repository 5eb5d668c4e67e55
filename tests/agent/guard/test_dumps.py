"""Stacks that real processes print as they are ended."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard import stacks
from ci_matrix.agent.guard.procfs import Process
from tests.support.programs import python

WAITS_AMONG_THREADS = """
    import faulthandler, signal
    faulthandler.enable()
    for _ in range(16): threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
    {prepare}
    def wait_for_a_peer(): os.write(1, b'.'); os.read(0, 1)
    wait_for_a_peer()
    time.sleep(1000)
"""


def dump_after_its_peer_has_gone(folder, prepare=""):
    command = python(folder, WAITS_AMONG_THREADS.format(prepare=prepare))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log, **pipes) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.stdin.close()
        stacks.abort_for_stack(process.pid, SimpleNamespace(inodes=()), time.monotonic() + 30)
        process.kill()
    return (folder / "log").read_text()


def test_the_main_thread_prints_the_dump_and_so_cannot_leave_its_wait(tmp_path):
    for _ in range(5):
        assert "in wait_for_a_peer" in dump_after_its_peer_has_gone(tmp_path).partition("Current thread")[2]


def test_another_thread_prints_it_where_the_main_one_blocks_the_signal(tmp_path):
    prepare = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGABRT])"
    assert "Current thread" in dump_after_its_peer_has_gone(tmp_path, prepare)


@pytest.mark.parametrize(
    ("seconds_each", "ranks", "last", "order"),
    [
        (0, [2], [], [5, 4, 3, 2, 1]),
        (0, [], [5], [4, 3, 2, 1, 5]),
        (3, [], [], [5, 4, 1, 2, 3]),
        (3, [3], [1], [5, 4, 3, 2, 1]),
    ],
)
def test_children_are_ended_first_until_half_of_the_time_has_gone(monkeypatch, seconds_each, ranks, last, order):
    ended = []
    monkeypatch.setattr(stacks, "time", SimpleNamespace(monotonic=lambda: seconds_each * len(ended)))
    for pid in stacks.in_order_of_ending([Process(pid, born=pid) for pid in (2, 1, 5, 3, 4)], ranks, 10, last):
        ended.append(pid)
    assert ended == order
