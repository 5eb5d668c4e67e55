"""What samples, stacks and readings come to, with the real judge. The clock is made up, so hours cost nothing."""

import pytest

from ci_matrix.agent.guard.judge import Observer, PrintedSummary
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.signs import PROGRESS, REPEAT, Activity, Sample, Sign
from ci_matrix.agent.guard.stacks import Frame, Stack, StackSample, Thread
from ci_matrix.core.durations import OFF
from ci_matrix.core.limits import Limits

IN_A_COLLECTIVE = Frame("/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce")
IN_A_KERNEL = Frame("/site-packages/torch/cuda/__init__.py", 9, "synchronize")
EXITING = Frame("/lib/python3.11/threading.py", 9, "_shutdown")
STALLED, BUSY = ("stall-timeout", 15), ("busy-timeout", 60)
SUMMARY_AT = 63
TRAFFIC, DEVICE_WORK = Sign(Activity.POLL, "data keeps moving"), Sign(Activity.WORK, "readings move")


def idle(now):
    return [Process(1)]


def spinning(now):
    return [Process(1, name="python", executable="python", cpu=now)]


def lingering(now, **more):
    """It prints a summary, and stays."""
    return [Process(1, written_itself=int(now > SUMMARY_AT), **more)]


def peek(*frames, is_in_a_test=False):
    return StackSample({1: Stack(1, (Thread("MainThread", frames, True),)) if frames else None}, is_in_a_test)


def without_devices(limits):
    observer = Observer(limits, 0)
    observer.saw_no_devices()
    return observer


def verdict(observer, now):
    return observer.judge.verdict(now, observer.observed(now))


class Night:
    """Tells an observer what a supervisor would. Each argument but `signs` is a function of the time."""

    def __init__(self, processes, stacks=lambda now: peek(), output=None, signs=(), devices=None, **limits):
        self.observer = Observer(Limits(**limits), 0) if devices else without_devices(Limits(**limits))
        self.now, self.notices, self.peeks, self.asked = 0, [], [], []
        self._processes, self._stacks, self._signs, self._devices = processes, stacks, signs, devices
        self._output = output or (lambda observer, now: None)

    def next_stop(self, hours=2):
        observer = self.observer
        while self.now < hours * 3600:
            now = self.now = self.now + observer.interval
            self._output(observer, now)
            observer.saw_sample(Sample(now, self._processes(now), self._signs))
            if observer.wants_devices(now):
                self.asked.append(now)
                observer.saw_devices(now, now, self._devices(now), has_answered=True)
            if observer.wants_stacks(now):
                self.peeks.append(now)
                observer.saw_stacks(now, self._stacks(now))
            self.stop = verdict(observer, now)
            if self.stop:
                return self.stop.rule, round(now / 60)
            self.notices += filter(None, [observer.judge.notice(now, observer.observed(now))])
        return None


def summary(observer, now):
    if now - observer.interval <= SUMMARY_AT < now:
        observer.judge.saw(PROGRESS, SUMMARY_AT)
        observer.saw_summary("3 passed in 1s", SUMMARY_AT)


def repeats(observer, now):
    observer.judge.saw(REPEAT, now)


@pytest.mark.parametrize(
    ("night", "expected", "reason"),
    [
        (Night(idle), STALLED, "no progress for 15m6s, and the processes are idle"),
        (Night(spinning), BUSY, "and python keeps using the CPU"),
        (Night(spinning, lambda now: peek(IN_A_COLLECTIVE)), STALLED, "stay in a known wait"),
        (Night(spinning, lambda now: peek(IN_A_KERNEL)), BUSY, "CPU"),
        (Night(lambda now: [Process(1, children_faults=int(now))]), BUSY, "only polls"),
        (Night(lambda now: None), BUSY, "cannot be read"),
        (Night(idle, output=repeats), BUSY, "only repeats itself"),
        (Night(spinning, lambda now: peek(IN_A_COLLECTIVE), repeats), BUSY, "only repeats itself"),
        (Night(lingering, output=summary), ("exit-timeout", 3), "hang at exit"),
        (
            Night(idle, output=lambda observer, now: observer.judge.saw(PROGRESS, now), timeout=600),
            ("timeout", 10),
            "overall",
        ),
    ],
)
def test_the_default_limits(night, expected, reason):
    assert night.next_stop() == expected and reason in night.stop.message


def test_limits_that_are_off_never_fire_and_are_never_mentioned():
    night = Night(idle, stall=OFF, busy=OFF, exit=OFF)
    assert night.next_stop() is None and not night.notices


def test_idle_processes_are_not_said_to_work():
    night = Night(idle, stall=OFF)
    assert night.next_stop() == BUSY and night.stop.message == "no progress for 1h"


@pytest.mark.parametrize(
    "night",
    [
        Night(idle, output=lambda observer, now: observer.judge.saw(PROGRESS, min(now, 1200))),
        Night(idle, output=lambda observer, now: observer.judge.saw(REPEAT, min(now, 1200))),
        Night(idle, output=lambda observer, now: observer.judge.restart_limits(min(now, 1200))),
        Night(lambda now: spinning(min(now, 1200))),
        Night(lambda now: [Process(1, new_input=int(1e7 * min(now, 1200)))]),
        Night(spinning, lambda now: peek(IN_A_COLLECTIVE._replace(variables=min(now, 1200)))),
    ],
)
def test_the_stall_limit_counts_from_the_last_sign_of_life(night):
    assert night.next_stop() in (("stall-timeout", 35), ("stall-timeout", 36))


@pytest.mark.parametrize(
    "stacks",
    [
        lambda now: peek(IN_A_COLLECTIVE, Frame("train.py", int(now), "main")),
        lambda now: peek(IN_A_COLLECTIVE._replace(variables=int(now))),
        lambda now: peek(IN_A_KERNEL if now % 600 < 60 else IN_A_COLLECTIVE),
        lambda now: StackSample({**peek(IN_A_COLLECTIVE).stacks, 2: None}),
        lambda now: StackSample({}),
    ],
)
def test_a_known_wait_counts_only_while_every_stack_stays_put(stacks):
    assert Night(spinning, stacks).next_stop() in (BUSY, None)


@pytest.mark.parametrize(("peeks", "is_stopped"), [((0, 1000), False), ((0, 1, 2), False), ((0, 1, 1000), True)])
def test_a_wait_must_have_been_seen_often_and_for_the_whole_limit(peeks, is_stopped):
    observer = without_devices(Limits())
    for now in range(0, 1001, 100):
        observer.saw_sample(Sample(now, spinning(now)))
    for now in peeks:
        observer.saw_stacks(now, peek(IN_A_COLLECTIVE))
    assert bool(verdict(observer, 1000)) == is_stopped


def test_a_known_wait_does_not_count_beside_another_sign_of_work():
    observer = without_devices(Limits())
    for now in range(0, 1001, 100):
        observer.saw_sample(Sample(now, spinning(now), [TRAFFIC] * (now == 500)))
        observer.saw_stacks(now, peek(IN_A_COLLECTIVE))
    assert verdict(observer, 1000) is None


def test_stacks_are_read_rarely_and_only_of_silent_processes_that_use_the_cpu():
    talking = Night(spinning, output=lambda observer, now: observer.judge.saw(PROGRESS, now - observer.interval))
    nights = [talking, Night(idle), Night(spinning), Night(spinning, lambda now: peek(IN_A_COLLECTIVE))]
    for night in nights:
        night.next_stop(hours=0.1)
    assert [len(night.peeks) for night in nights] == [0, 0, 10, 30]


def test_time_that_no_sample_covered_is_not_idleness():
    observer = without_devices(Limits())
    for now in range(5):
        observer.saw_sample(Sample(1000 + now, idle(now)))
    assert verdict(observer, 3600) is None and verdict(observer, 3615).rule == "busy-timeout"


def test_idleness_counts_from_the_first_sample():
    observer = without_devices(Limits(stall=10))
    for now in range(100, 111):
        assert verdict(observer, now) is None
        observer.saw_sample(Sample(now, idle(now)))
    assert verdict(observer, 110).rule == "stall-timeout"


@pytest.mark.parametrize("night", [Night(idle, output=summary), Night(lingering, output=summary, exit=OFF)])
def test_a_summary_whose_author_has_gone_or_whose_limit_is_off_leaves_the_stall_limit(night):
    assert night.next_stop() == ("stall-timeout", 16)


@pytest.mark.parametrize(("at", "limit"), [(SUMMARY_AT + 20, "stall-timeout"), (SUMMARY_AT, "exit-timeout")])
def test_a_later_write_shows_that_a_summary_was_not_the_last_word(at, limit):
    def output(observer, now):
        summary(observer, now)
        if now > SUMMARY_AT + 20:
            observer.saw_it_go_on(at)

    assert Night(lingering, output=output).next_stop()[0] == limit


def test_the_summary_of_an_inner_run_does_not_start_the_exit_limit():
    night = Night(lingering, lambda now: peek(is_in_a_test=True), summary)
    assert night.next_stop() == ("stall-timeout", 16) and night.observer.summary is None


def test_the_exit_limit_waits_for_a_look_at_the_authors():
    assert Night(lingering, lambda now: StackSample({}), summary).next_stop() == ("stall-timeout", 16)


@pytest.mark.parametrize(("seconds", "limit"), [(55, "exit-timeout"), (68, "stall-timeout"), (9000, "busy-timeout")])
def test_work_after_a_summary_ends_the_exit_limit_unless_it_is_as_brief_as_a_teardown(seconds, limit):
    def processes(now):
        return lingering(now, cpu=min(max(now - SUMMARY_AT, 0), seconds))

    assert Night(processes, lambda now: peek(EXITING), summary).next_stop()[0] == limit


def test_a_summary_is_judged_by_samples_from_before_and_after_it_and_its_authors_are_looked_at_once():
    observer = without_devices(Limits())
    observer.saw_summary("an earlier one", 0)
    for now, processes in ((1, None), (2, None), (60, lingering(60)), (64, lingering(64))):
        observer.saw_sample(Sample(now, processes))
    observer.saw_summary("3 passed in 1s", 1.5)
    observer.saw_summary("3 passed in 1s", SUMMARY_AT)
    observer.saw_sample(Sample(SUMMARY_AT, lingering(64)))
    observer.saw_stacks(SUMMARY_AT, peek())
    assert observer.wants_stacks(SUMMARY_AT) == ()
    observer.saw_sample(Sample(70, lingering(70)))
    assert observer.wants_stacks(70) == (1,)
    observer.saw_stacks(70, peek())
    assert observer.wants_stacks(70) == ()


@pytest.mark.parametrize(("lead", "authors"), [(0.001, (1,)), (0.2, (1,)), (0.3, ())])
def test_a_sample_begun_just_before_a_summary_may_already_count_it(lead, authors):
    observer = without_devices(Limits())
    observer.saw_sample(Sample(5, [Process(1)]))
    observer.saw_sample(Sample(10 - lead, [Process(1, written_itself=31)]))
    observer.saw_summary("3 passed in 1s", 10)
    observer.saw_sample(Sample(15, [Process(1, written_itself=31)]))
    assert observer.wants_stacks(15) == authors


def test_what_was_printed_one_sample_before_a_summary_makes_no_author():
    assert Night(lambda now: [Process(1, written_itself=int(now >= 60))], output=summary).next_stop()[1] == 16


@pytest.mark.parametrize(
    ("runnable", "is_stopped"), [((), True), ((9,), True), ((8,), True), ((6, 9), True), ((8, 9), False)]
)
def test_a_process_that_has_just_begun_to_wait_for_a_core_is_not_idle(runnable, is_stopped):
    observer = without_devices(Limits(stall=9))
    for now in range(10):
        observer.saw_sample(Sample(now, [Process(1, is_runnable=now in runnable)]))
    assert bool(verdict(observer, 9)) == is_stopped


def test_a_spinner_that_is_always_runnable_is_still_judged_by_its_stack():
    night = Night(lambda now: [Process(1, cpu=now, is_runnable=True)], lambda now: peek(IN_A_COLLECTIVE))
    assert night.next_stop() == STALLED


@pytest.mark.parametrize(("on_hang", "act"), [("stop", "stop the command"), ("warn", "report a hang")])
def test_one_line_at_half_a_limit_says_what_is_seen_and_when_the_guard_will_act(on_hang, act):
    night = Night(idle, on_hang=on_hang)
    night.next_stop()
    seen = "no progress for 7m36s, and the processes are idle"
    assert night.notices == [f"{seen}; unless that changes, stall-timeout will {act} in 7m30s"]


def test_a_command_that_is_left_to_go_on_is_reported_once_for_each_hang():
    night = Night(idle, output=lambda observer, now: now == 4200 and observer.judge.saw(PROGRESS, now), timeout=6000)
    assert [night.next_stop() for _ in range(4)] == [STALLED, ("stall-timeout", 85), ("timeout", 100), None]
    assert len(night.notices) == 2 and night.observer.judge.longest_gap(night.now) == 4200


def test_a_process_that_wakes_gets_the_busy_limit_unless_it_stays_in_a_known_wait():
    signs = [Sign(Activity.SIDE_WAKE, pid=1)]
    assert Night(idle, signs=signs).next_stop() == BUSY
    assert Night(idle, lambda now: peek(IN_A_COLLECTIVE), signs=signs).next_stop()[0] == "stall-timeout"


@pytest.mark.parametrize(("activity", "limit"), [(Activity.WAKE, "busy-timeout"), (Activity.SIDE_WAKE, "exit-timeout")])
def test_after_a_summary_only_a_main_thread_that_wakes_may_be_going_on(activity, limit):
    assert Night(lingering, output=summary, signs=[Sign(activity, pid=1)]).next_stop()[0] == limit


@pytest.mark.parametrize(
    ("processes", "may_loop_for_ever", "expected"),
    [(spinning, False, None), (spinning, True, BUSY), (idle, False, BUSY)],
)
def test_stacks_that_move_are_work_only_in_a_bounded_loop_that_computes(processes, may_loop_for_ever, expected):
    def stacks(now):
        return peek(Frame("solve.py", 9, "main", int(now), may_loop_for_ever=may_loop_for_ever))

    assert Night(processes, stacks, signs=[Sign(Activity.WAKE, pid=1)]).next_stop() == expected


@pytest.mark.parametrize(("works_until", "expected"), [(0, STALLED), (3600, ("stall-timeout", 72)), (9000, None)])
def test_a_device_that_works_spares_an_idle_command(works_until, expected):
    assert Night(idle, devices=lambda now: [DEVICE_WORK] * (now < works_until)).next_stop() == expected


def test_the_devices_are_asked_rarely_and_only_of_a_quiet_command():
    talking = Night(idle, output=lambda observer, now: observer.judge.saw(PROGRESS, now - 200), devices=lambda now: [])
    quiet = Night(idle, devices=lambda now: [])
    assert (talking.next_stop(), quiet.next_stop()) == (None, STALLED)
    assert talking.asked == [] and quiet.asked == list(range(228, 907, 60))


@pytest.mark.parametrize(("answers", "is_stopped"), [([True] * 2, False), ([True] * 3, True), ([False], True)])
def test_no_limit_fires_before_the_devices_have_been_seen_flat_or_their_tool_has_failed(answers, is_stopped):
    observer = Observer(Limits(stall=20), 0)
    for now in range(0, 101, 10):
        observer.saw_sample(Sample(now, idle(now)))
    for has_answered in answers:
        observer.saw_devices(30, 35, [], has_answered)
    assert bool(verdict(observer, 100)) == is_stopped


def test_a_look_that_is_stuck_in_a_driver_holds_the_busy_limit_back_only_for_a_while():
    observer = Observer(Limits(), 0)
    assert verdict(observer, 3790) is None and verdict(observer, 3800).rule == "busy-timeout"


# Who may have printed a test summary at second 100, and still lingers.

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
