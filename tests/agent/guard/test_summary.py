"""Who may have printed a test summary at second 100, and still lingers."""

import pytest

from ci_matrix.agent.guard.judge import PrintedSummary
from ci_matrix.agent.guard.procfs import Process

SHELL = Process(1, name="bash")
PYTEST = Process(2, parent=1, name="pytest", written_itself=10)
AUTHOR = PYTEST._replace(written_itself=50)
SHARD, WORKER = Process(3, parent=1, name="pytest"), Process(4, parent=2, name="python")
TEE = Process(5, parent=1, name="tee")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([SHELL, PYTEST], [SHELL, AUTHOR]),
        ([SHELL], [SHELL, AUTHOR._replace(started=99.99)]),
        ([PYTEST, TEE], [AUTHOR, TEE._replace(written_itself=40)]),
        ([PYTEST, SHARD], [AUTHOR, SHARD]),
        ([PYTEST, TEE], [AUTHOR]),
        ([PYTEST, WORKER, Process(6, parent=4)], [AUTHOR]),
        ([SHARD], [AUTHOR]),
        ([PYTEST], [AUTHOR, WORKER._replace(born=9993, started=99.93)]),
        # Of one tick, though two readings of the clocks have put the shell a little after its child.
        ([], [SHELL._replace(born=9998, started=99.980001), AUTHOR._replace(born=9998, started=99.98)]),
    ],
)
def test_the_author_lingers(before, now):
    assert [process.pid for process in PrintedSummary("", 100, before).lingering_authors(now)] == [AUTHOR.pid]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([SHELL, PYTEST], [SHELL._replace(written_itself=9)]),
        ([PYTEST], [PYTEST]),
        ([], [AUTHOR._replace(started=101)]),
        ([PYTEST], [AUTHOR, Process(7, name="sleep", born=9997, started=99.97)]),
        ([SHELL, PYTEST, SHARD], [SHELL, AUTHOR]),
        ([PYTEST, SHARD, TEE], [AUTHOR, Process(8, written_itself=1)]),
        ([SHELL, PYTEST, SHARD], [AUTHOR]),
    ],
)
def test_the_author_may_have_ended_or_the_script_has_moved_on(before, now):
    assert PrintedSummary("", 100, before).lingering_authors(now) == []


def test_what_the_guard_reads_a_moment_later_may_have_come_with_the_summary():
    assert [PrintedSummary("", 100, ()).is_before(at) for at in (100, 100.04, 100.06)] == [False, False, True]
