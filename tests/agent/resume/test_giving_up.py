"""When no fresh process runs the other tests, the JUnit file still has what is known, and names what did not run."""

import shlex
import signal
import time

import pytest

from ci_matrix.agent.guard.resume.losses import why_give_up
from ci_matrix.core.findings import Finding, Verdict
from tests.support.machines import nvidia_csv, path_with, script
from tests.support.pytests import CRASH, HANG, POISON, PYTEST, finish, run, run_pytest, start, write_suite

FAULT = Finding.of("device-missing", Verdict.RUNNER_FAULT, "device 1 has gone")
H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("hangs", "faults", "seconds_left", "reason"),
    [
        (2, [], 21, None),
        (3, [], 999, "3 tests in a row have hung"),
        (0, [FAULT], 999, "the runner has a fault: device 1 has gone"),
        (0, [], 19, "the step's time is nearly out"),
    ],
)
def test_the_reasons(hangs, faults, seconds_left, reason):
    assert why_give_up(hangs, faults, seconds_left, start_up=10) == reason


@pytest.mark.slow
def test_after_three_hangs_in_a_row(tmp_path):
    write_suite(tmp_path, HANG, "pass", HANG, HANG, "pytest.skip()", HANG, "pass")
    done = run_pytest(tmp_path, flags=["--stall-timeout", "1s"])
    assert done.outcomes == ["failure", "passed", "failure", "failure", "skipped", "failure", "skipped"]
    assert done.code == 1 and "not run: 3 tests in a row have hung" in done.failure("test_6")
    assert "test_6" not in done.ran and "no more tests are run" in done.err


@pytest.mark.slow
@pytest.mark.parametrize(("breaks", "last"), [(True, "skipped"), (False, "passed")])
def test_when_a_device_has_broken_since_the_start(tmp_path, breaks, last):
    (tmp_path / "broken").write_text(script(nvidia_csv("550.120", [H100])))
    lose_a_device = "pathlib.Path(__import__('shutil').which('nvidia-smi')).write_text(open('broken').read()); "
    write_suite(tmp_path, (lose_a_device if breaks else "") + POISON, "pass")
    done = run_pytest(
        tmp_path, env={"PATH": path_with(tmp_path, {"nvidia-smi": script(nvidia_csv("550.120", [H100] * 2))})}
    )
    assert (done.code, done.outcomes, "device 1 has gone" in done.err) == (1, ["failure", last], breaks)


@pytest.mark.slow
def test_the_next_test_waits_until_the_devices_memory_is_free(tmp_path):
    for name, used in (("idle", 0), ("held", 70000)):
        (tmp_path / name).write_text(script(nvidia_csv("550.120", [H100], used=used)))
    tool = f"""#!/bin/sh
        if [ "$(date +%s)" -lt "$(cat {tmp_path}/until 2>/dev/null || echo 0)" ]; then state=held; else state=idle; fi
        exec sh {tmp_path}/$state "$@"
"""
    hold = "pathlib.Path('until').write_text(str(int(time.time()) + 6)); "
    write_suite(tmp_path, hold + CRASH, "assert time.time() >= int(open('until').read())")
    done = run_pytest(tmp_path, env={"PATH": path_with(tmp_path, {"nvidia-smi": tool})})
    assert done.outcomes == ["failure", "passed"]


@pytest.mark.slow
def test_when_the_time_is_nearly_out(tmp_path):
    write_suite(tmp_path, f"time.sleep(3); {CRASH}", "pass")
    done = run_pytest(tmp_path, flags=["--stall-timeout", "off"], env={"CI_MATRIX_STEP_MINUTES": "0.06"})
    assert done.outcomes == ["failure", "skipped"] and "time is nearly out" in done.failure("test_1")


@pytest.mark.slow
def test_at_the_overall_limit(tmp_path):
    write_suite(tmp_path, "assert 1 == 2", "time.sleep(999)", "pass")
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    done = run_pytest(tmp_path, "--continue-on-collection-errors", flags=["--stall-timeout", "off", "--timeout", "6s"])
    assert "no_such_module" in done.failure("test_broken") and done.code == 124
    assert done.outcomes == ["failure", "error", "skipped", "error"] and done.ran == ["test_0", "test_1"]


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "wait", "in_a_script"),
    [
        (signal.SIGINT, "time.sleep(999)", False),
        (signal.SIGTERM, "time.sleep(999)", False),
        (signal.SIGINT, HANG, True),
    ],
    ids=["pytest writes it", "pytest dies", "pytest never hears"],
)
def test_on_a_cancel(tmp_path, number, wait, in_a_script):
    write_suite(tmp_path, "pass", "assert 1 == 2", CRASH, f"open('waiting', 'w'); {wait}", "pass")
    command = ["bash", "-c", f"{shlex.join(PYTEST)}; true"] if in_a_script else PYTEST
    process = start(tmp_path, command, "--stall-timeout", "off", env={"GITHUB_ACTIONS": "true"})
    wait_for(tmp_path / "waiting")
    process.send_signal(number)
    done = finish(tmp_path, process)
    assert done.outcomes == ["passed", "failure", "failure", "error", "skipped"] and len(done.ran) == 4
    assert "assert 1 == 2" in done.failure("test_1") and "not run: pytest was cut short" in done.failure("test_4")


@pytest.mark.slow
def test_ranks_that_each_run_pytest_are_not_resumed_and_the_worst_results_are_kept(tmp_path):
    write_suite(tmp_path, "assert os.environ['RANK'] == '0'", HANG, "pass")
    rank = f"WORLD_SIZE=2 {shlex.join(PYTEST)}"
    done = run(
        tmp_path, ["sh", "-c", f"RANK=1 {rank} & until grep -qs test_1 ran; do sleep 0.1; done; RANK=0 {rank}; wait"]
    )
    assert (done.code, done.outcomes) == (124, ["failure", "error", "skipped"]) and "test_2" not in done.ran
    assert "each rank runs a pytest of its own" in done.err and "ranks 0, 1: " in done.err


@pytest.mark.slow
def test_a_session_that_ended_by_itself_keeps_its_file_as_it_is_when_the_step_is_stopped_later(tmp_path):
    write_suite(tmp_path, "assert False", "pass")
    done = run(tmp_path, ["sh", "-c", f"{shlex.join(PYTEST)} -x; sleep 999"])
    assert (done.code, done.outcomes) == (124, ["failure"])


@pytest.mark.slow
def test_a_script_whose_own_timeout_kills_pytest_gets_the_file_and_a_later_session_replaces_it(tmp_path):
    write_suite(tmp_path, "pass", "os.kill(os.getppid(), signal.SIGTERM); time.sleep(99)")
    wait = "until [ -e junit.xml ]; do sleep 0.1; done"
    done = run(tmp_path, ["sh", "-c", f"{shlex.join(PYTEST)}; {wait}; {shlex.join(PYTEST)} -k test_0"])
    assert (done.code, done.outcomes) == (0, ["passed"])


@pytest.mark.slow
def test_a_lone_rank_is_resumed(tmp_path):
    write_suite(tmp_path, CRASH, "pass")
    assert run_pytest(tmp_path, env={"RANK": "0", "WORLD_SIZE": "1"}).outcomes == ["failure", "passed"]
