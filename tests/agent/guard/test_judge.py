"""The table of limits: which sign starts which limit again."""

import pytest

from ci_matrix.agent.guard.judge import Judge, ObservedPeriods, Period
from ci_matrix.agent.guard.signs import PROGRESS, REPEAT, Activity, Sign
from ci_matrix.core.durations import OFF
from ci_matrix.core.limits import Limits

EXIT, STALL, BUSY, TIMEOUT = ("exit-timeout", 2), ("stall-timeout", 15), ("busy-timeout", 60), ("timeout", 300)


def observed(now, in_a_known_wait=False, have_tests_ended=False):
    return ObservedPeriods(Period(0, now), now, Period(0, now) if in_a_known_wait else None, have_tests_ended)


def first_stop(activity, until=300, **state):
    """Returns the limit that stops a command which shows one sign each minute, and the minute."""
    judge = Judge(Limits(timeout=300 * 60), 0)
    for minute in range(1, 301):
        if activity and minute <= until:
            judge.saw(Sign(activity, "it does so"), 60 * minute)
        if stop := judge.verdict(60 * minute, observed(60 * minute, **state)):
            return stop.rule, minute
    return None


@pytest.mark.parametrize(
    ("activity", "usually", "in_a_known_wait", "after_its_tests"),
    [
        (Activity.PROGRESS, TIMEOUT, TIMEOUT, TIMEOUT),
        (Activity.WORK, TIMEOUT, TIMEOUT, TIMEOUT),
        (Activity.OUTSIDE_WAIT, TIMEOUT, TIMEOUT, TIMEOUT),
        (Activity.POLL, BUSY, BUSY, BUSY),
        (Activity.REPEAT, BUSY, BUSY, BUSY),
        (Activity.SPIN, BUSY, STALL, BUSY),
        (Activity.WAKE, BUSY, STALL, BUSY),
        (Activity.SIDE_WAKE, BUSY, STALL, EXIT),
        (Activity.AWAITED_REPLY, STALL, STALL, STALL),
        (None, STALL, STALL, EXIT),
    ],
)
def test_each_sign_earns_its_limit(activity, usually, in_a_known_wait, after_its_tests):
    assert first_stop(activity) == usually
    assert first_stop(activity, in_a_known_wait=True) == in_a_known_wait
    assert first_stop(activity, have_tests_ended=True) == after_its_tests


@pytest.mark.parametrize("activity", [Activity.PROGRESS, Activity.WORK, Activity.OUTSIDE_WAIT])
def test_a_hang_after_hours_of_work_gets_the_usual_limit(activity):
    assert first_stop(activity, until=200) == ("stall-timeout", 215)


def test_time_that_nobody_observed_counts_toward_no_limit():
    judge = Judge(Limits(), 0)
    assert judge.verdict(9000, ObservedPeriods(Period(0, 899), 3599)) is None
    assert judge.verdict(9000, ObservedPeriods(Period(8500, 9000), 3599, Period(0, 899))) is None


def test_news_that_comes_late_does_not_turn_the_clock_back():
    judge = Judge(Limits(), 0)
    for at in (600, 0):
        judge.saw(PROGRESS, at)
        judge.restart_limits(at)
    assert judge.verdict(1499, observed(1499)) is None


def test_the_reason_is_the_plainest_sign_since_the_command_was_last_spared():
    judge = Judge(Limits(stall=OFF), 0)
    judge.saw(Sign(Activity.POLL, "it polls"), 5)
    judge.saw(Sign(Activity.WORK, "it reads"), 10)
    judge.saw(Sign(Activity.WAKE, "it wakes"), 3000)
    assert judge.notice(3000, observed(3000)).startswith("no progress for 50m, and it wakes; unless")
    judge.saw(REPEAT, 3001)
    assert judge.verdict(3610, observed(3610)).message.endswith("and the output only repeats itself")


@pytest.mark.parametrize(
    ("activity", "at", "is_noted"),
    [(Activity.WORK, 3600, True), (Activity.OUTSIDE_WAIT, 3600, True), (Activity.WORK, 3599, False)]
    + [(activity, 3600, False) for activity in (Activity.PROGRESS, Activity.SPIN)],
)
def test_a_command_that_is_spared_for_a_whole_busy_limit_is_worth_a_note(activity, at, is_noted):
    judge = Judge(Limits(), 0)
    judge.saw(Sign(activity, "it reads"), at)
    assert judge.long_silence(3600) == (
        "no progress for 1h, but it reads, so it is left to go on" if is_noted else None
    )


def test_times_count_from_the_start_of_the_command_and_work_ends_a_gap():
    judge = Judge(Limits(timeout=60), 1000)
    judge.saw(Sign(Activity.WORK), 1040)
    nothing = ObservedPeriods(Period(1000, 1000), 1000)
    assert (judge.verdict(1059, nothing), judge.longest_gap(1059), judge.quiet_for(1059)) == (None, 40, 59)
    assert judge.verdict(1060, nothing).message.startswith("still running after 1m,")


def test_the_notice_is_of_the_limit_that_is_nearest_and_never_follows_the_report():
    early, late = Judge(Limits(stall=100, busy=90), 0), Judge(Limits(stall=50), 0)
    assert early.notice(60, observed(60)).endswith("busy-timeout will stop the command in 30s")
    assert early.notice(61, observed(61)) is None
    assert late.verdict(60, observed(60)) and late.notice(60, observed(60)) is None
