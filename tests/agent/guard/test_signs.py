"""What counters show. Each case gives the processes at a time, for an hour."""

import pytest

from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.signs import Activity, ActivityMeter, Sample, Sign

LONGEST_TURN = 900
WORK, POLL, SPIN = Activity.WORK, Activity.POLL, Activity.SPIN


def lasting_signs(processes_at, signs_at=lambda now: ()):
    """Returns those of the second half hour, when nothing is seen for the first time."""
    meter = ActivityMeter(LONGEST_TURN)
    found = [(now, meter.signs(Sample(now, processes_at(now), signs_at(now)))) for now in range(0, 3600, 6)]
    return [sign for now, signs in found if now >= 1800 for sign in signs]


def activities(processes_at):
    return {sign.activity for sign in lasting_signs(processes_at)}


def turns(seconds, rest=0, cpu=0.0, has_new_commands=False, **rates):
    """Returns a shell that runs one program after another."""

    def processes_at(now):
        turn, age = divmod(now, seconds + rest)
        counters = {name: int(rate * age) for name, rate in rates.items()}
        command = 7 + turn * has_new_commands
        child = Process(2 + turn, started=now - age, cpu=cpu, is_runnable=bool(cpu), command=command, **counters)
        return [Process(1, children_faults=turn), *[child] * (age < seconds)]

    return processes_at


@pytest.mark.parametrize(
    ("processes_at", "expected"),
    [
        (lambda now: [], set()),
        (lambda now: [Process(1, cpu=0.04 * now, read=10**7 * now)], set()),
        (lambda now: [Process(1, is_runnable=now % 30 != 0)], set()),
        (lambda now: [Process(1, cpu=0.06 * now), Process(2)], {SPIN}),
        (lambda now: [Process(1, is_runnable=True)], {SPIN}),
        (lambda now: [Process(1, children_faults=now)], {POLL}),
        (lambda now: [Process(1 + now)], {POLL}),
        (lambda now: None, {POLL}),
        (lambda now: [Process(1, memory=30_000 * now)], {WORK}),
        (lambda now: [Process(1, memory=10**6 * (now // 600))], {WORK}),  # in bursts
        (lambda now: [Process(1, memory=10**5 * now if now else 10**10)], {WORK}),  # below an earlier peak
        (lambda now: [Process(1, memory=4096 * (4 * now))], set()),  # a leak
        (lambda now: [Process(1, memory=10**8 * (now % 60))], set()),  # it frees what it takes
        (lambda now: [Process(1, new_input=100_000 * now)], {WORK}),
        (lambda now: [Process(1, new_input=50_000 * now)], set()),
        (lambda now: [Process(1, new_input=10**7 * now, children_faults=now)], {POLL}),  # it is its children's
    ],
)
def test_what_one_process_shows(processes_at, expected):
    assert activities(processes_at) == expected


@pytest.mark.parametrize(
    ("processes_at", "is_work"),
    [
        (turns(12, cpu=1), True),
        (turns(6, cpu=0.01, has_new_commands=True), True),
        (turns(12, rest=12, cpu=1, has_new_commands=True), True),
        (turns(60, rest=60, has_new_commands=True, new_input=10**6), True),
        (turns(1000, rest=600, memory=10**6), True),  # too long for a poll's turn
        (turns(6, cpu=0.01), False),  # a poll with no rest
        (turns(12, rest=12, cpu=1), False),  # a poll that imports torch
        (turns(12, rest=12, cpu=0.1, has_new_commands=True), False),  # a poll that counts its attempts
        (turns(60, rest=60, memory=10**6, new_input=10**6), False),
    ],
)
def test_programs_that_compute_one_after_another_are_told_from_a_poll(processes_at, is_work):
    assert (WORK in activities(processes_at)) == is_work


def test_a_spinner_does_not_make_a_poll_beside_it_look_restless():
    poll = turns(12, rest=12, cpu=1)
    assert activities(lambda now: [*poll(now), Process(10**6, is_runnable=True)]) == {POLL, SPIN}


@pytest.mark.parametrize(("has_new_commands", "is_kept"), [(True, True), (False, False)])
def test_a_client_that_a_poll_starts_again_and_again_is_no_outside_wait(has_new_commands, is_kept):
    def signs_at(now):
        return [Sign(Activity.OUTSIDE_WAIT, pid=2 + now // 60)]

    found = lasting_signs(turns(60, has_new_commands=has_new_commands), signs_at)
    assert any(sign.activity is Activity.OUTSIDE_WAIT for sign in found) == is_kept


@pytest.mark.parametrize("has_made_progress", [False, True])
def test_memory_that_grows_below_an_earlier_peak_counts_once_there_has_been_progress(has_made_progress):
    meter = ActivityMeter(LONGEST_TURN)
    meter.signs(Sample(0, [Process(1, memory=10**10)]))
    if has_made_progress:
        meter.start_again()
    meter.signs(Sample(6, [Process(1, memory=10**8)]))
    assert bool(meter.signs(Sample(12, [Process(1, memory=10**9)]))) == has_made_progress


def test_a_process_that_is_stuck_in_a_driver_is_said_to_be():
    signs = lasting_signs(lambda now: [Process(1, state="D", is_runnable=True, executable="python")])
    assert set(signs) == {Sign(SPIN, "python waits for a disk or a driver", 1)}


def test_one_tick_too_many_does_not_turn_a_poll_into_a_spin():
    meter = ActivityMeter(LONGEST_TURN)
    assert meter.signs(Sample(0, [Process(1)])) == meter.signs(Sample(0.5, [Process(1, cpu=0.03)])) == []
