"""Stacks and ranks: what is read from py-spy, what real processes print as they are ended, and who is the culprit."""

import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard import stacks
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.ranks import Rank, Roster, absences, group_stacks, name_group, rank_of
from ci_matrix.agent.guard.stacks import Frame, Stack, Thread, parse_py_spy
from tests.support.programs import python

C10D = "/site-packages/torch/distributed/distributed_c10d.py"
MAIN = Frame("t.py", 5, "main")
IN_A_COLLECTIVE = (Frame(C10D, 9, "all_reduce"), MAIN)
IN_A_KERNEL = (Frame("/site-packages/torch/cuda/__init__.py", 9, "synchronize"), MAIN)
SOURCE = """\
while True:
    def barrier(self):
        while not self.done:
            if self.is_late(
            ):
# a comment
                pass
        for item in items:
            add(item)
for step in range(9):
    barrier()
barrier()
""".splitlines(keepends=True)


def spied(*threads):
    """Each thread holds whether it is running, and then its frames as file, line and name."""
    listed = [
        {
            "os_thread_id": 7 + index,
            "thread_name": None,
            "active": is_running,
            "frames": [dict(zip(("filename", "line", "name", "locals"), frame)) for frame in frames],
        }
        for index, (is_running, *frames) in enumerate(threads)
    ]
    return parse_py_spy(7, json.dumps(listed[::-1]), lambda file: SOURCE)


@pytest.mark.parametrize(
    ("frames", "is_a_wait"),
    [
        ([(C10D, 1, "barrier")], True),
        ([("/torch/utils/file_baton.py", 1, "FileBaton.wait")], True),
        ([("a.py", 3, "Group.barrier")], True),
        ([("a.py", 7, "step_barrier")], True),
        ([("a.py", 1, "one"), ("a.py", 1, "two"), ("a.py", 3, "barrier")], True),
        ([("a.py", 1, "one"), ("a.py", 1, "two"), ("a.py", 1, "three"), ("a.py", 3, "barrier")], False),
        ([("a.py", 9, "step_barrier")], False),
        ([("a.py", 3, "train")], False),
        ([("a.py", 0, "barrier")], False),
    ],
)
def test_a_name_is_a_wait_only_in_a_while_loop(frames, is_a_wait):
    assert bool(spied((True, *frames)).wait) == is_a_wait


@pytest.mark.parametrize(
    ("line", "caller", "is_a_wait"),
    [(11, "<module>", False), (1, "<module>", False), (12, "<module>", True), (9, "main", True)],
)
def test_a_wait_in_a_modules_loop_may_be_another_one_each_time(line, caller, is_a_wait):
    assert bool(spied((True, (C10D, 1, "barrier"), ("a.py", line, caller))).wait) == is_a_wait


@pytest.mark.parametrize("is_running", [False, True])
def test_a_wait_is_none_while_another_thread_runs(is_running):
    assert bool(spied((is_running, ("a.py", 1, "train")), (True, (C10D, 1, "barrier"))).wait) != is_running


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ([("a.py", 1, "add"), ("a.py", 11, "<module>")], [("a.py", 12, "<module>")], True),
        (
            [("a.py", 9, "main", [{"name": "i", "repr": "1"}])],
            [("a.py", 9, "main", [{"name": "i", "repr": "2"}])],
            True,
        ),
        ([("a.py", 9, "main")], [("a.py", 9, "main")], False),
        ([("a.py", 4, "wait")], [("a.py", 7, "wait")], False),  # in a `while` loop
        ([("a.py", 9, "check"), ("a.py", 4, "wait")], [("a.py", 8, "check"), ("a.py", 4, "wait")], False),
    ],
)
def test_a_stack_has_moved_on_only_outside_any_loop_that_may_be_a_spin(before, now, expected):
    assert spied((True, *now)).has_moved_on_from(spied((True, *before))) == expected
    assert not spied((False, *now)).has_moved_on_from(spied((True, *before)))


def test_a_wait_is_the_same_on_any_of_its_lines_until_a_caller_or_a_variable_moves():
    def wait(line=3, caller=1, step="1", helper=()):
        variables = [{"name": "step", "repr": step}]
        return spied((True, *helper, ("a.py", line, "barrier"), ("a.py", caller, "main", variables))).wait

    assert wait() == wait(line=7) == wait(helper=[("a.py", 1, "is_late")])
    assert wait() != wait(caller=2) and wait() != wait(step="2")


@pytest.mark.parametrize("text", ["", "Permission denied", "[]", "[{}]", "3"])
def test_what_is_no_dump_gives_no_stack(text):
    assert parse_py_spy(7, text) is None


def test_a_stack_shows_whether_a_test_runs_and_whether_python_is_exiting():
    exiting = spied((False, ("a.py", 1, "join"), ("/lib/threading.py", 1, "_shutdown")))
    testing = spied((False, ("a.py", 1, "main")), (False, ("/_pytest/runner.py", 1, "call")))
    assert (exiting.is_exiting, exiting.is_in_a_test) == (True, False)
    assert (testing.is_exiting, testing.is_in_a_test) == (False, True)


@pytest.mark.parametrize(("odd", "names"), [({2}, ["rank 2", "ranks 0, 1, 3-5"]), (range(5), ["ranks 0-4", "rank 5"])])
def test_the_ranks_that_are_not_waiting_come_first(odd, names):
    threads = [Thread("MainThread", IN_A_KERNEL if rank in odd else IN_A_COLLECTIVE) for rank in range(6)]
    assert (
        list(map(name_group, group_stacks([Stack(10 + rank, (each,), rank) for rank, each in enumerate(threads)])))
        == names
    )


def test_a_worker_in_a_test_comes_before_a_younger_one_that_is_idle():
    places = {1: Frame("test_a.py", 4, "test_waits"), 2: Frame("<string>", 8, "<module>")}
    stacks = [Stack(pid, (Thread("MainThread", (frame,)),)) for pid, frame in places.items()]
    assert list(map(name_group, group_stacks(stacks))) == ["process 1", "process 2"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "first"}, None),
        ({"RANK": "1"}, Rank(1)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}, Rank(1, range(4))),
        ({"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}, Rank(9, range(8, 16))),
    ],
)
def test_a_rank_knows_which_peers_belong_on_its_machine(variables, expected):
    assert rank_of(variables) == expected


def missing(started, living, zombies=(), has_ranks=True, waiting=()):
    """Process 10 is rank 0 of three."""

    def processes(pids):
        return [Process(pid, parent=1, name="python") for pid in pids]

    def rank(pid):
        return Rank(pid - 10, range(3)) if has_ranks else None

    roster = Roster(rank)
    roster.update(processes(started), (), 1)
    roster.update(processes(living), [each._replace(exit_status=signal.SIGKILL) for each in processes(zombies)], 2)
    ranks = {pid: rank(pid) for pid in living if has_ranks}
    return "; ".join(absences(processes(living), ranks, roster.ended.values(), waiting))


def test_a_rank_that_has_died_or_never_started_is_named():
    everyone, others = (10, 11, 12), (10, 12)
    assert missing(everyone, everyone) == ""
    assert missing(everyone, others) == "rank 1 (pid 11) has died or ended, while ranks 0, 2 did not"
    assert missing(everyone, others, [11]).startswith("rank 1 (pid 11) has died, killed by SIGKILL")
    assert missing(others, others).startswith("rank 1 never started")


def test_a_worker_that_has_ended_is_named_only_if_it_failed_or_its_siblings_wait():
    arguments = (10, 11, 12), (10, 12)
    assert missing(*arguments, has_ranks=False) == ""
    assert missing(*arguments, has_ranks=False, waiting=[10]).startswith("worker 1 of 3 (pid 11")
    assert "killed by SIGKILL" in missing(*arguments, [11], has_ranks=False)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ((9, 9), ["process 11 (engine) has died, killed by SIGKILL, and its parent has not noticed"]),
        ((9,), []),
        ((9, 9, None), []),
        ((0, 0), []),
        ((signal.SIGTERM, signal.SIGTERM), []),
    ],
)
def test_an_only_child_is_named_if_it_has_crashed_and_stays_a_zombie(statuses, expected):
    roster, parent = Roster(lambda pid: None), [Process(10, name="python")]
    for at, status in enumerate(statuses):
        roster.update(parent, [Process(11, 10, executable="engine", exit_status=status)] * (status is not None), at)
    assert list(absences(parent, {}, roster.ended.values(), ())) == expected


@pytest.mark.parametrize(
    ("beside", "left", "is_named"), [("sleep", "curl", True), ("sleep", "pytest", False), ("make", "curl", False)]
)
def test_a_server_that_has_ended_is_named_while_its_script_only_polls(beside, left, is_named):
    roster, shell = Roster(lambda pid: None), Process(10, name="bash")
    living = [shell, Process(13, 10, name=left)]
    roster.update([shell, Process(11, 10, name="vllm", executable="vllm"), Process(12, 10, name=beside)], (), 1)
    roster.update(living, (), 2)
    named = ["process 11 (vllm) has died or ended in the background, and the script goes on waiting"]
    assert list(absences(living, {}, roster.ended.values(), ())) == named * is_named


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
