"""Where the guard's limits come from."""

import pytest

from ci_matrix.core.durations import OFF
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.limits import LIMITS, Limits, resolve_limits


def test_the_defaults_hold_where_a_setting_is_empty():
    limits = resolve_limits({}, {"CI_MATRIX_STALL_TIMEOUT": "", "CI_MATRIX_STEP_MINUTES": ""}, {"exit-timeout": ""})
    assert limits == Limits() == (900, 3600, 120, OFF, None, "stop", False, OFF)


def test_a_flag_wins_over_the_step_which_wins_over_the_job():
    job = {"stall-timeout": "1m", "exit-timeout": "1m", "timeout": "9h", "progress": "^ok", "on-hang": " Warn"}
    step = {"CI_MATRIX_STALL_TIMEOUT": "2m", "CI_MATRIX_EXIT_TIMEOUT": "2s"}
    limits = resolve_limits({"exit-timeout": "3s"}, step, job)
    assert limits[:4] == (120, 480, 3, 9 * 3600) and limits.progress.search("a\nok") and limits.on_hang == "warn"
    assert resolve_limits({"progress": "off"}, {}, job).progress is None


@pytest.mark.parametrize(
    ("minutes", "job_left", "expected"),
    [("10", OFF, 540), ("", 3600, 3540), ("1", 3600, 45), ("0", OFF, OFF), ("", -5, OFF), ("", 0.4, 0.3)],
)
def test_githubs_own_limits_bring_a_last_look_and_no_stop(minutes, job_left, expected):
    limits = resolve_limits({}, {"CI_MATRIX_STEP_MINUTES": minutes}, {}, job_left)
    assert (limits.timeout, limits.last_look_at) == (OFF, pytest.approx(expected))


@pytest.mark.parametrize(
    ("variable", "text"), [("STEP_MINUTES", "-1"), ("STEP_MINUTES", "soon"), ("PROGRESS", "("), ("ON_HANG", "kill")]
)
def test_a_bad_setting_is_named(variable, text):
    with pytest.raises(BadInputError, match=f"CI_MATRIX_{variable}"):
        resolve_limits({}, {f"CI_MATRIX_{variable}": text}, {})


def test_clean_up_may_stall_only_briefly_and_no_limit_that_only_warned_starts_to_stop():
    assert Limits().for_clean_up(120) == Limits(stall=120)
    assert Limits(stall=5, timeout=60).for_clean_up(120) == Limits(stall=5, timeout=60)
    assert Limits(stall=5, timeout=60, on_hang="warn").for_clean_up(120) == Limits(120, OFF, OFF)


def test_each_row_of_the_table_has_its_field_with_its_default():
    assert all(getattr(Limits(), limit.field) == limit.default for limit in LIMITS.values())
