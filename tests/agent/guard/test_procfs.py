"""Which processes are the command's, and so may be stopped. /proc is made up."""

import contextlib
import itertools
import os
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process

GUARD = os.getpid()
INIT, ELDER, COMMAND, HELPER, CHILD, GRANDCHILD, STRANGER, NEPHEW = range(2**22 + 1, 2**22 + 9)


@pytest.fixture
def table(monkeypatch):
    """The guard's own shell had started `ELDER` before it became the guard."""
    rows = [(INIT, 0, 1), (GUARD, INIT, 2), (ELDER, GUARD, 10), (COMMAND, GUARD, 10), (HELPER, GUARD, 11)]
    rows += [(CHILD, COMMAND, 10), (GRANDCHILD, CHILD, 12), (STRANGER, INIT, 12), (NEPHEW, ELDER, 12)]
    processes = {pid: Process(pid, parent, born=born) for pid, parent, born in rows}

    def scandir(path):
        names = {"self": 0, **{str(pid): process.born for pid, process in processes.items()}, "7": 0}
        return contextlib.nullcontext([SimpleNamespace(name=n, inode=lambda i=i: i) for n, i in names.items()])

    monkeypatch.setattr(procfs, "os", SimpleNamespace(scandir=scandir, getpid=os.getpid, fsdecode=os.fsdecode))
    monkeypatch.setattr(procfs, "stat", processes.get)
    monkeypatch.setattr(procfs, "_executable_name", lambda pid, name: name)
    return processes


def pids(processes):
    return [process.pid for process in processes]


def test_the_tree_holds_what_the_command_started_and_nothing_else(table):
    assert pids(procfs.Tree(COMMAND, [HELPER]).members()) == [COMMAND, CHILD, GRANDCHILD]


def test_an_older_orphan_that_comes_to_the_guard_is_not_the_commands(table):
    table[STRANGER] = Process(STRANGER, GUARD, born=9)
    assert STRANGER not in pids(procfs.Tree(COMMAND).members())


@pytest.mark.parametrize("adopter", [GUARD, INIT], ids=["guard", "init"])
def test_an_orphan_stays_in_the_tree_and_a_zombie_is_listed_apart(table, adopter):
    tree = procfs.Tree(COMMAND, [HELPER])
    tree.members()
    table[CHILD], table[GRANDCHILD] = table[CHILD]._replace(exit_status=0), table[GRANDCHILD]._replace(parent=adopter)
    assert (pids(tree.members()), pids(tree.zombies())) == ([COMMAND, GRANDCHILD], [CHILD])


def test_a_pid_that_is_used_again_is_another_process(table):
    tree = procfs.Tree(COMMAND, [HELPER])
    tree.members()
    table[GRANDCHILD], table[STRANGER] = Process(GRANDCHILD, INIT, born=20), Process(STRANGER, CHILD, born=20)
    assert pids(tree.members()) == [COMMAND, CHILD, STRANGER]


def at_read(table, monkeypatch, changes):
    """Changes the table right after the nth time that the command's own state is read."""
    tree, reads = procfs.Tree(COMMAND, [HELPER]), itertools.count(1)
    del table[CHILD], table[GRANDCHILD]

    def stat(pid):
        process = table.get(pid)
        if pid == COMMAND:
            changes.get(next(reads), lambda: None)()
        return process

    monkeypatch.setattr(procfs, "stat", stat)
    monkeypatch.setattr(procfs, "read", lambda pid, name: b"count: 0\n" * 7)
    return tree, reads


@pytest.mark.parametrize(("starts", "ends"), [(1, None), (None, 1), (1, 2)])
def test_a_child_that_starts_or_ends_during_a_look_does_not_leave_the_tree_asleep(table, monkeypatch, starts, ends):
    def start():
        table[CHILD] = Process(CHILD, COMMAND, state="R", born=20)

    def end():
        del table[CHILD]
        table[COMMAND] = table[COMMAND]._replace(children_faults=90)

    tree, _ = at_read(table, monkeypatch, {starts: start, ends: end})
    if not starts:
        start()
    assert any(process.is_runnable for process in tree.sample())


def test_a_tree_that_sleeps_is_asleep_and_is_soon_read_only_once(table, monkeypatch):
    tree, reads = at_read(table, monkeypatch, {})
    table[CHILD] = Process(CHILD, COMMAND, born=20)
    assert [process.is_runnable for process in tree.sample()] == [False, False]
    before = next(reads)
    tree.sample()
    assert next(reads) == before + 2
