"""When the judge stops a command. The clock is made up, so hours cost nothing."""

import pytest

from ci_matrix.agent.guard.activity import Process, Sample, Waker
from ci_matrix.agent.guard.judge import Judge
from ci_matrix.agent.guard.limits import Limits
from ci_matrix.agent.guard.stacks import Frame, Peek, Stack, Thread
from ci_matrix.core.durations import OFF

IN_A_COLLECTIVE = Frame("/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce")
IN_A_KERNEL = Frame("/site-packages/torch/cuda/__init__.py", 9, "synchronize")
EXITING = Frame("/lib/python3.11/threading.py", 9, "_shutdown")
STALLED, BUSY = ("stall-timeout", 15), ("busy-timeout", 60)
SUMMARY_AT = 63


def idle(now):
    return [Process(1)]


def spinning(now):
    return [Process(1, name="python", executable="python", cpu=now)]


def lingering(now, **more):
    """It prints a summary, and stays."""
    return [Process(1, written_itself=int(now > SUMMARY_AT), **more)]


def peek(*frames, is_in_a_test=False):
    return Peek({1: Stack(1, (Thread("MainThread", frames, True),)) if frames else None}, is_in_a_test)


class Night:
    """Tells a judge what a supervisor would. Each argument is a function of the time."""

    def __init__(self, processes, stacks=lambda now: peek(), output=lambda judge, now: None, wakers=(), **limits):
        self.judge, self.now = Judge(Limits(**limits), 0), 0
        self.notices, self.peeks, self._wakers = [], [], wakers
        self._processes, self._stacks, self._output = processes, stacks, output

    def next_stop(self, hours=2):
        judge = self.judge
        while self.now < hours * 3600:
            now = self.now = self.now + judge.interval
            self._output(judge, now)
            judge.saw_sample(Sample(now, self._processes(now), wakers=self._wakers))
            if judge.wants_stacks(now):
                self.peeks.append(now)
                judge.saw_stacks(now, self._stacks(now))
            self.stop = judge.verdict(now)
            if self.stop:
                return self.stop.limit, round(now / 60)
            self.notices += filter(None, [judge.notice(now)])
        return None


def summary(judge, now):
    if now - judge.interval <= SUMMARY_AT < now:
        judge.saw_progress(SUMMARY_AT)
        judge.saw_summary("3 passed in 1s", SUMMARY_AT)


def repeats(judge, now):
    judge.saw_repeat(now)


@pytest.mark.parametrize(
    ("night", "expected", "reason"),
    [
        (Night(idle), STALLED, "no progress for 15m6s, and the processes are idle"),
        (Night(spinning), BUSY, "although python keeps using the CPU"),
        (Night(spinning, lambda now: peek(IN_A_COLLECTIVE)), ("stall-timeout", 16), "stay in a known wait"),
        (Night(spinning, lambda now: peek(IN_A_KERNEL)), BUSY, "CPU"),
        (Night(lambda now: [Process(1, read=int(655e3 * now))]), BUSY, "keeps reading"),
        (Night(lambda now: None), BUSY, "cannot be read"),
        (Night(idle, output=repeats), BUSY, "only repeats itself"),
        (Night(spinning, lambda now: peek(IN_A_COLLECTIVE), repeats), BUSY, "only repeats itself"),
        (Night(lingering, output=summary), ("exit-timeout", 3), "hang at exit"),
        (Night(idle, output=lambda judge, now: judge.saw_progress(now), timeout=600), ("timeout", 10), "overall"),
    ],
)
def test_the_default_limits(night, expected, reason):
    assert night.next_stop() == expected and reason in night.stop.reason


def test_limits_that_are_off_never_fire_and_are_never_mentioned():
    night = Night(idle, stall=OFF, busy=OFF, exit=OFF)
    assert night.next_stop() is None and not night.notices


def test_idle_processes_are_not_said_to_work():
    night = Night(idle, stall=OFF)
    assert night.next_stop() == BUSY and night.stop.reason == "no progress for 1h"


@pytest.mark.parametrize(
    "night",
    [
        Night(idle, output=lambda judge, now: judge.saw_progress(min(now, 1200))),
        Night(idle, output=lambda judge, now: judge.saw_repeat(min(now, 1200))),
        Night(idle, output=lambda judge, now: judge.excuse(min(now, 1200))),
        Night(lambda now: spinning(min(now, 1200))),
        Night(lambda now: [Process(1, read=int(1e7 * min(now, 1200)))]),
        Night(spinning, lambda now: peek(IN_A_COLLECTIVE._replace(variables=min(now, 1200)))),
    ],
)
def test_the_stall_limit_counts_from_the_last_sign_of_life(night):
    assert night.next_stop() in (("stall-timeout", 35), ("stall-timeout", 36))


def test_news_that_comes_late_does_not_turn_the_clock_back():
    def output(judge, now):
        judge.saw_repeat(now)
        judge.saw_repeat(0)
        judge.saw_progress(min(now, 600))
        judge.saw_progress(0)

    assert Night(idle, output=output).next_stop() == ("busy-timeout", 70)


@pytest.mark.parametrize(
    "stacks",
    [
        lambda now: peek(IN_A_COLLECTIVE, Frame("train.py", int(now), "main")),
        lambda now: peek(IN_A_COLLECTIVE._replace(variables=int(now))),
        lambda now: peek(IN_A_KERNEL if now % 600 < 60 else IN_A_COLLECTIVE),
        lambda now: Peek({**peek(IN_A_COLLECTIVE).stacks, 2: None}),
        lambda now: Peek({}),
    ],
)
def test_a_known_wait_counts_only_while_every_stack_stays_put(stacks):
    assert Night(spinning, stacks).next_stop() == BUSY


@pytest.mark.parametrize(("peeks", "is_stopped"), [((0, 1000), False), ((0, 1, 2), False), ((0, 1, 1000), True)])
def test_a_wait_must_have_been_seen_often_and_for_the_whole_limit(peeks, is_stopped):
    judge = Judge(Limits(), 0)
    for now in range(0, 1001, 100):
        judge.saw_sample(Sample(now, spinning(now)))
    for now in peeks:
        judge.saw_stacks(now, peek(IN_A_COLLECTIVE))
    assert bool(judge.verdict(1000)) == is_stopped


def test_a_known_wait_does_not_count_beside_another_sign_of_work():
    judge = Judge(Limits(), 0)
    for now in range(0, 1001, 100):
        judge.saw_sample(Sample(now, spinning(now), "data keeps moving" if now == 500 else None))
        judge.saw_stacks(now, peek(IN_A_COLLECTIVE))
    assert judge.verdict(1000) is None


def test_stacks_are_read_rarely_and_only_of_silent_processes_that_use_the_cpu():
    talking = Night(spinning, output=lambda judge, now: judge.saw_progress(now - judge.interval))
    nights = [talking, Night(idle), Night(spinning), Night(spinning, lambda now: peek(IN_A_COLLECTIVE))]
    for night in nights:
        night.next_stop(hours=0.1)
    assert [len(night.peeks) for night in nights] == [0, 0, 10, 28]


def test_time_that_no_sample_covered_is_not_idleness():
    judge = Judge(Limits(), 0)
    for now in range(5):
        judge.saw_sample(Sample(1000 + now, idle(now)))
    assert judge.verdict(3600) is None and judge.verdict(3615).limit == "busy-timeout"


def test_idleness_counts_from_the_first_sample():
    judge = Judge(Limits(stall=10), 0)
    for now in range(100, 111):
        assert judge.verdict(now) is None
        judge.saw_sample(Sample(now, idle(now)))
    assert judge.verdict(110).limit == "stall-timeout"


def test_a_sign_of_work_in_the_first_samples_counts():
    judge = Judge(Limits(stall=10), 0)
    for now in range(1, 19, 3):
        judge.saw_sample(Sample(now, idle(now), "data keeps moving" if now == 7 else None))
    assert judge.verdict(16) is None
    judge.saw_sample(Sample(17, idle(17)))
    assert judge.verdict(17).limit == "stall-timeout"


@pytest.mark.parametrize("night", [Night(idle, output=summary), Night(lingering, output=summary, exit=OFF)])
def test_a_summary_whose_author_has_gone_or_whose_limit_is_off_leaves_the_stall_limit(night):
    assert night.next_stop() == ("stall-timeout", 16)


@pytest.mark.parametrize(("at", "limit"), [(SUMMARY_AT + 20, "stall-timeout"), (SUMMARY_AT, "exit-timeout")])
def test_a_later_write_shows_that_a_summary_was_not_the_last_word(at, limit):
    def output(judge, now):
        summary(judge, now)
        if now > SUMMARY_AT + 20:
            judge.saw_it_go_on(at)

    assert Night(lingering, output=output).next_stop()[0] == limit


def test_the_summary_of_an_inner_run_does_not_start_the_exit_limit():
    night = Night(lingering, lambda now: peek(is_in_a_test=True), summary)
    assert night.next_stop() == ("stall-timeout", 16) and night.judge.summary is None


def test_the_exit_limit_waits_for_a_look_at_the_authors():
    assert Night(lingering, lambda now: Peek({}), summary).next_stop() == ("stall-timeout", 16)


@pytest.mark.parametrize("counter", ["cpu", "read"])
@pytest.mark.parametrize(("seconds", "limit"), [(55, "exit-timeout"), (68, "stall-timeout"), (9000, "busy-timeout")])
def test_work_after_a_summary_ends_the_exit_limit_unless_it_is_as_brief_as_a_teardown(counter, seconds, limit):
    def processes(now):
        return lingering(now, **{counter: 1e7 * min(max(now - SUMMARY_AT, 0), seconds)})

    assert Night(processes, lambda now: peek(EXITING), summary).next_stop()[0] == limit


def test_a_summary_is_judged_by_samples_from_before_and_after_it_and_its_authors_are_looked_at_once():
    judge = Judge(Limits(), 0)
    judge.saw_summary("an earlier one", 0)
    for now, processes in ((1, None), (2, None), (60, lingering(60)), (64, lingering(64))):
        judge.saw_sample(Sample(now, processes))
    judge.saw_summary("3 passed in 1s", 1.5)
    judge.saw_summary("3 passed in 1s", SUMMARY_AT)
    judge.saw_sample(Sample(SUMMARY_AT, lingering(64)))
    judge.saw_stacks(SUMMARY_AT, peek())
    assert judge.wants_stacks(SUMMARY_AT) == ()
    judge.saw_sample(Sample(70, lingering(70)))
    assert judge.wants_stacks(70) == (1,)
    judge.saw_stacks(70, peek())
    assert judge.wants_stacks(70) == ()


@pytest.mark.parametrize(("lead", "authors"), [(0.001, (1,)), (0.2, (1,)), (0.3, ())])
def test_a_sample_begun_just_before_a_summary_may_already_count_it(lead, authors):
    judge = Judge(Limits(), 0)
    judge.saw_sample(Sample(5, [Process(1)]))
    judge.saw_sample(Sample(10 - lead, [Process(1, written_itself=31)]))
    judge.saw_summary("3 passed in 1s", 10)
    judge.saw_sample(Sample(15, [Process(1, written_itself=31)]))
    assert judge.wants_stacks(15) == authors


def test_what_was_printed_one_sample_before_a_summary_makes_no_author():
    assert Night(lambda now: [Process(1, written_itself=int(now >= 60))], output=summary).next_stop()[1] == 16


def test_times_count_from_the_start_of_the_command():
    judge = Judge(Limits(timeout=60), 1000)
    assert (judge.verdict(1059), judge.longest_gap(1059), judge.quiet_for(1059)) == (None, 59, 59)
    assert judge.verdict(1060).reason.startswith("still running after 1m,")


def test_the_notice_is_of_the_limit_that_is_nearest_and_never_follows_the_report():
    early, late = Judge(Limits(stall=100, busy=90), 0), Judge(Limits(stall=50), 0)
    for now in range(0, 61, 10):
        early.saw_sample(Sample(now, idle(now)))
        late.saw_sample(Sample(now, idle(now)))
    assert early.notice(60).endswith("busy-timeout will stop the command in 30s")
    assert late.verdict(60) and late.notice(60) is None


@pytest.mark.parametrize(
    ("runnable", "is_stopped"), [((), True), ((9,), True), ((8,), True), ((6, 9), True), ((8, 9), False)]
)
def test_a_process_that_has_just_begun_to_wait_for_a_core_is_not_idle(runnable, is_stopped):
    judge = Judge(Limits(stall=9), 0)
    for now in range(10):
        judge.saw_sample(Sample(now, [Process(1, is_runnable=now in runnable)]))
    assert bool(judge.verdict(9)) == is_stopped


def test_a_spinner_that_is_always_runnable_is_still_judged_by_its_stack():
    night = Night(lambda now: [Process(1, cpu=now, is_runnable=True)], lambda now: peek(IN_A_COLLECTIVE))
    assert night.next_stop() == ("stall-timeout", 16)


@pytest.mark.parametrize(("on_hang", "act"), [("stop", "stop the command"), ("warn", "report a hang")])
def test_one_line_at_half_a_limit_says_what_is_seen_and_when_the_guard_will_act(on_hang, act):
    night = Night(idle, on_hang=on_hang)
    night.next_stop()
    seen = "no progress for 7m36s, and the processes are idle or only polling"
    assert night.notices == [f"{seen}; unless that changes, stall-timeout will {act} in 7m30s"]


def test_a_command_that_is_left_to_go_on_is_reported_once_for_each_hang():
    night = Night(idle, output=lambda judge, now: now == 4200 and judge.saw_progress(now), timeout=6000)
    assert [night.next_stop() for _ in range(4)] == [STALLED, ("stall-timeout", 85), ("timeout", 100), None]
    assert len(night.notices) == 2 and night.judge.longest_gap(night.now) == 4200


def test_an_idle_python_that_wakes_gets_the_busy_limit_unless_it_stays_in_a_known_wait():
    wakers = [Waker(1, "python", is_main_thread=False)]
    assert Night(idle, wakers=wakers).next_stop() == BUSY
    assert Night(idle, lambda now: peek(IN_A_COLLECTIVE), wakers=wakers).next_stop()[0] == "stall-timeout"


@pytest.mark.parametrize(("is_main_thread", "limit"), [(True, "busy-timeout"), (False, "exit-timeout")])
def test_after_a_summary_only_a_main_thread_that_wakes_may_be_printing(is_main_thread, limit):
    assert Night(lingering, output=summary, wakers=[Waker(1, "python", is_main_thread)]).next_stop()[0] == limit
