"""What becomes of bytes that the guard can count, but not read."""

import pytest

from ci_matrix.agent.guard.descriptors import Descriptors
from ci_matrix.agent.guard.hidden_output import FileChange
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.transfers import Transfer, Writes, transfers_between

PIPE = 77
INTO_THE_PIPE = Descriptors(standard_outputs={PIPE}, written_pipes={PIPE})
FROM_STDIN = Descriptors(stdin=PIPE, read_pipes={PIPE})
TALKS = Descriptors(sockets={5})


def moved(pid, parent=9, name="python", read=0, written=0, stored=0):
    return Transfer(Process(pid, parent, name=name), read, written, written, stored)


def in_a_file(size, is_rewritten=False):
    return [FileChange((0, 0), 0, size, b"", is_rewritten)]


def progress(held, *samples):
    """Each sample holds what moved, then the bytes on the screen, then the changes of files."""
    writes = Writes()
    filled = ((*sample, *(0, ())[len(sample) - 1 :]) for sample in samples)
    return [int(writes.account(each, held, screen, changes).is_output) for each, screen, changes in filled]


def test_what_a_pipeline_holds_back_is_output_and_what_it_passes_on_is_judged_where_it_arrives():
    held = {1: INTO_THE_PIPE, 2: FROM_STDIN}
    kept = ([moved(1, written=40), moved(2, read=40)],)
    passed = ([moved(1, written=40), moved(2, read=40, written=40)], 40)
    filtered = ([moved(1, written=40), moved(2, read=40, written=10)], 10)
    quiet, unread = ([moved(1), moved(2, read=40)],), ([moved(1, written=40), moved(2)],)
    samples = kept, quiet, kept, quiet, unread, passed, passed, filtered, filtered
    assert progress(held, *samples) == [0, 0, 1, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("writer", "reader", "reader_name", "parents", "expected"),
    [
        (INTO_THE_PIPE, Descriptors(read_pipes={PIPE}), "bash", (2, 9), 1),  # $(...)
        (INTO_THE_PIPE, FROM_STDIN, "tail", (9, 1), 1),  # > >(tail)
        (Descriptors(written_pipes={PIPE}), FROM_STDIN, "tail", (9, 9), 1),
        (INTO_THE_PIPE, Descriptors(read_pipes={PIPE}), "python", (2, 9), 0),  # it captures its child's output
        (Descriptors(written_pipes={PIPE}), FROM_STDIN, "python", (9, 1), 0),  # it feeds its own worker
        (TALKS, FROM_STDIN, "tail", (9, 9), 0),
    ],
)
def test_a_shells_pipes_count_and_a_programs_inner_ones_do_not(writer, reader, reader_name, parents, expected):
    sample = ([moved(1, parents[0], written=40), moved(2, parents[1], reader_name, read=40), moved(3)],)
    assert progress({1: writer, 2: reader}, sample, sample) == [0, expected]


@pytest.mark.parametrize(
    ("writer", "reader", "passed_on", "is_captured"),
    [
        (INTO_THE_PIPE, Descriptors(read_pipes={PIPE}), 0, True),
        (Descriptors(other_outputs={"socket:[5]"}), TALKS, 0, True),
        (INTO_THE_PIPE, Descriptors(read_pipes={PIPE}), 40, False),
        (INTO_THE_PIPE, TALKS, 0, False),
        (Descriptors(written_pipes={PIPE}), Descriptors(read_pipes={PIPE}), 0, False),  # a worker's replies
    ],
)
def test_standard_output_that_an_ancestor_reads_and_keeps_is_captured(writer, reader, passed_on, is_captured):
    writes, sample = Writes(), [moved(1, 2, written=40), moved(2, read=40, written=passed_on)]
    found = [writes.account(sample, {1: writer, 2: reader}, passed_on, ()).captured for _ in range(2)]
    assert list(map(bool, found)) == [False, is_captured]


def test_a_pipe_whose_writer_is_the_readers_own_process_is_an_inner_one():
    sample = ([moved(1, read=99, written=40), moved(2, read=0)],)
    assert progress({1: Descriptors(stdin=PIPE, read_pipes={PIPE}, written_pipes={PIPE})}, sample, sample) == [0, 0]


@pytest.mark.parametrize(
    ("holds", "read", "screen", "changes", "expected"),
    [
        (Descriptors(), 0, 0, (), 1),
        (Descriptors(), 0, 30, (), 1),
        (Descriptors(discards_output=True), 9, 0, (), 1),
        (Descriptors(), 9, 0, (), 0),
        (Descriptors(), 0, 20, in_a_file(30), 0),
        (Descriptors(), 0, 0, [*in_a_file(1), *in_a_file(9, is_rewritten=True)], 0),
        (TALKS, 0, 0, (), 0),
        (Descriptors(written_pipes={PIPE}), 0, 0, (), 0),
        (Descriptors(has_other_channels=True), 0, 0, (), 0),
    ],
)
def test_a_process_with_no_one_to_talk_to_writes_output(holds, read, screen, changes, expected):
    sample = [moved(1, read=read, written=100)], screen, changes
    assert progress({1: holds}, sample, sample) == [0, expected]


def test_bytes_that_turn_up_a_sample_later_were_not_hidden():
    hidden, shown, quiet = ([moved(1, written=40)],), ([moved(1)], 40), ([moved(1)],)
    assert progress({1: Descriptors()}, hidden, shown, hidden, quiet, hidden, quiet) == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("written", "stored", "screen", "changes", "expected"),
    [
        (40, 4096, 0, (), 1),
        (0, 1_100_000, 0, (), 1),  # through a memory map
        (0, 4096, 0, (), 0),
        (40, 4096, 40, (), 0),
        (90, 4096, 0, in_a_file(40), 0),
        (0, 3_000_000, 0, in_a_file(1_000_000), 0),
        (0, 3_100_000, 0, in_a_file(1_000_000), 1),
    ],
)
def test_bytes_that_reach_a_disk_in_no_known_file_are_output(written, stored, screen, changes, expected):
    assert progress({1: TALKS}, ([moved(1, written=written, stored=stored)], screen, changes)) == [expected]


def test_a_known_files_pages_may_be_counted_a_sample_late():
    late = ([moved(1, written=40, stored=4096)],)
    assert progress({1: TALKS}, ([moved(1)], 0, in_a_file(40)), late, late) == [0, 0, 1]


@pytest.mark.parametrize(("screen", "talker"), [(0, 2), (50, None)])
def test_other_bytes_are_talk(screen, talker):
    unread = Writes().account([moved(1, written=10), moved(2, written=40)], {}, screen, ())
    assert not unread.is_output and (unread.talker and unread.talker.pid) == talker


def test_the_bytes_of_processes_that_have_ended_are_counted_once():
    shell = Process(1, read=5, written=100, written_itself=100, stored=10)
    child, grandchild = Process(2, 1, written=20, stored=20), Process(3, 2, written=30, stored=30)
    orphan, circle = Process(4, 99, written=1000), Process(5, 5, written=1000)
    later = shell._replace(read=8, written=161, written_itself=104, stored=67, children_faults=1)
    assert transfers_between([shell, child, grandchild, orphan, circle], [later]) == [Transfer(later, 3, 11, 4, 7)]


def test_any_thread_counts_as_the_process_but_a_new_process_may_be_one_turn_of_a_poll():
    now = [Process(1, written=9), Process(2, written=9)]
    assert [each[1:] for each in transfers_between([Process(1)], now)] == [(0, 9, 9, 0), (0, 9, 0, 0)]


def test_counters_that_fall_show_nothing():
    before, now = Process(1, written=9, written_itself=9, stored=9), Process(1, children_faults=1)
    assert transfers_between([before], [now]) == [Transfer(now, 0, 0, 0, 0)]
