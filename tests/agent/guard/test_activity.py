"""Whether counters show work. Each case gives the processes at a time; the figures are from real programs."""

import pytest

from ci_matrix.agent.guard.activity import Process, Sample, Work, find_work, has_just_woken


def work_in(processes_at, sign=None):
    return find_work([Sample(now, processes_at(now), sign) for now in range(100, 112, 2)])


def parent(now, **rates):
    """A process whose children keep ending."""
    return [Process(1, children_faults=now, **{name: rate * now for name, rate in rates.items()})]


def taking_turns(now, parents_turns, rests=()):
    """On a crowded machine a parent waits for a core between one child and the next."""
    if now in (*parents_turns, *rests):
        return [Process(1, is_runnable=now in parents_turns)]
    return [Process(1), Process(now, is_runnable=True)]


def pool(now, count, share):
    return [Process(pid, cpu=share * now) for pid in range(count)]


@pytest.mark.parametrize(
    "processes_at",
    [
        lambda now: [],
        lambda now: [Process(1, cpu=0.04 * now, read=400_000 * now, major_faults=8 * now)],
        lambda now: parent(now, children_cpu=0.4, read=6_000_000, written=80_000),
        lambda now: [*parent(now, children_cpu=0.4), Process(2, cpu=0.04 * now)],
        lambda now: pool(now, 64, 0.02),
        lambda now: pool(now, 7, 0.04),
        lambda now: [Process(1, is_runnable=now != 104)],
        lambda now: [Process(1, children_faults=now, is_runnable=now != 104)],
        lambda now: [Process(now, is_runnable=now != 102)],
        lambda now: [Process(now, is_runnable=now != 108)],
        lambda now: taking_turns(now, [104], rests=[106]),
        lambda now: taking_turns(now, [102, 104, 106, 108]),
        lambda now: [Process(1, is_opaque=now == 100)],
        lambda now: [Process(1, is_opaque=now == 110)],
        lambda now: [Process(1, born=now, read=1_000_000 * now)],
    ],
)
def test_what_is_idle_or_only_polling(processes_at):
    assert work_in(processes_at) is None


@pytest.mark.parametrize(
    ("processes_at", "words", "spinners"),
    [
        (lambda now: [Process(1, cpu=0.06 * now), Process(2)], "keeps using the CPU", (1,)),
        (lambda now: [Process(9, cpu=now), *pool(now, 8, 0.04)], "keeps using the CPU", (9,)),
        (lambda now: pool(now, 8, 0.04), "keeps using the CPU", tuple(range(8))),
        (lambda now: [Process(1, is_runnable=True)], "keeps using the CPU", (1,)),
        (lambda now: [Process(1, state="D", is_runnable=True), Process(2, cpu=now)], "waits for a disk", (1, 2)),
        (lambda now: parent(now, children_cpu=0.5), "short-lived processes keep using", ()),
        (lambda now: [Process(now, is_runnable=100 < now < 110)], "short-lived processes keep using", ()),
        (lambda now: taking_turns(now, [104]), "short-lived processes keep using", ()),
        (lambda now: taking_turns(now, [102, 106, 108]), "short-lived processes keep using", ()),
        (lambda now: [Process(1, children_faults=now, is_runnable=now != 110)], "short-lived processes keep using", ()),
        (lambda now: [Process(1, is_runnable=True), Process(now, is_runnable=now == 104)], "keeps using", (1,)),
        (lambda now: parent(now, written=100_000), "short-lived processes keep writing", ()),
        (lambda now: [Process(1, read=500_000 * now)], "keeps reading", ()),
        (lambda now: [Process(1, major_faults=10 * now)], "keeps reading", ()),
        (lambda now: [Process(1, is_opaque=True)], "another user", ()),
        (lambda now: None if now == 100 else [], "cannot be read", ()),
        (lambda now: None if now == 110 else [], "cannot be read", ()),
    ],
)
def test_what_may_be_work(processes_at, words, spinners):
    work = work_in(processes_at)
    assert words in work.what and work.spinners == spinners


def test_a_sample_that_failed_in_between_changes_nothing():
    assert work_in(lambda now: None if now == 104 else [Process(1)]) is None


def test_any_other_sign_outweighs_a_stack():
    assert work_in(lambda now: [Process(1, cpu=now)], "data keeps moving") == Work("data keeps moving")


def test_two_samples_of_idle_processes_show_no_work():
    assert find_work([Sample(now, [Process(1)]) for now in (100, 102)]) is None


def test_one_tick_too_many_does_not_turn_a_poll_into_work():
    assert find_work([Sample(0, [Process(1)]), Sample(0.5, [Process(1, cpu=0.03)])]) is None


@pytest.mark.parametrize(("runnable", "has_woken"), [((4, 5), True), ((4,), False), ((2, 5), False)])
def test_a_process_has_woken_if_it_wanted_a_core_in_both_of_the_last_samples(runnable, has_woken):
    assert has_just_woken([Sample(now, [Process(1, is_runnable=now in runnable)]) for now in range(6)]) == has_woken
