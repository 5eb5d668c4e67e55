"""Real pytest under `guard --resume-tests`: one test fails, the others run, and the result is that of one session."""

import os
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ci_matrix.agent.guard import procfs
from tests.support.programs import without_py_spy
from tests.support.pytests import CRASH, HANG, POISON, PYTEST, TROUBLES, run, run_pytest, write_suite

pytestmark = pytest.mark.slow

PLACES = {
    "hang in Python": "in test_2",
    "hang in native code": "in wait_in_native_code",
    "hang in a child": "in serve",
    "segmentation fault": "in string_at",
    "abort": "killed by SIGABRT",
    "SIGKILL": "killed by SIGKILL",
    "poisoned device": "illegal memory access",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_costs_one_test(tmp_path, trouble):
    write_suite(tmp_path, "pass", "assert 1 == 2", TROUBLES[trouble], "pytest.skip('no reason')", "pass")
    done = run_pytest(tmp_path, "-v", env=without_py_spy(tmp_path))
    assert (done.code, done.summary) == (1, "2 failed, 2 passed, 1 skipped")
    assert done.outcomes == ["passed", "failure", "failure", "skipped", "passed"]
    assert done.ran == [f"test_{number}" for number in range(5)]
    assert PLACES[trouble] in done.failure("test_2") and "assert 1 == 2" in done.failure("test_1")
    assert done.out.count("test session starts") == done.out.count("::test_0 PASSED") == 1
    assert done.out.count("::test_2 FAILED") == 1 and "test_it.py::test_2: " in done.err


def test_several_troubles_each_cost_one_test_whose_failure_has_its_output(tmp_path):
    write_suite(tmp_path, f"print('loading'); {HANG}", "os.write(2, b'GPU fault'); os._exit(0)", POISON, "pass", CRASH)
    done = run_pytest(tmp_path, "-o", "junit_logging=all")
    assert (done.code, done.summary) == (1, "4 failed, 1 passed")
    assert "Captured stdout call" in done.out and "\nloading\n" in done.out and "\nGPU fault\n" in done.out
    assert "exit code 0" in done.failure("test_1") and "in wait_in_native_code" in done.failure("test_0")


def test_what_earlier_tests_left_is_kept(tmp_path):
    before = """
        import warnings
        def test_first(record_property, tmp_path):
            record_property("speed", 3); warnings.warn("old"); (tmp_path / "trace").touch(); time.sleep(2)
            __import__("logging").warning("from the first")
        @pytest.mark.xfail(reason="known")
        def test_known(): assert False
    """
    write_suite(tmp_path, CRASH, "pass", before=before + "\n")
    (tmp_path / "test_later.py").write_text("def test_last(tmp_path): pass\ndef test_left_out(): pass\n")
    options = ("--basetemp=base", "--log-file=log", "-o", "junit_family=xunit1", "-k", "not left_out")
    done = run_pytest(tmp_path, *options, flags=["--stall-timeout", "20s"])
    assert done.summary == "1 failed, 3 passed, 1 deselected, 1 xfailed, 1 warning" and "UserWarning: old" in done.out
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert suite.find(".//property").attrib == {"name": "speed", "value": "3"} and float(suite.get("time")) > 2
    assert float(done.out.rpartition(" in ")[2].partition("s")[0]) > 2 and list(tmp_path.glob("base/*/trace"))
    assert pytest.version_tuple < (8, 1) or "from the first" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("fixture", "outcome", "summary"),
    [(f"{CRASH}; yield", "failure", "1 failed, 1 passed"), (f"yield; {CRASH}", "error", "2 passed, 1 error")],
    ids=["setup", "teardown"],
)
def test_a_crash_in_a_fixture_is_its_tests(tmp_path, fixture, outcome, summary):
    write_suite(tmp_path, "pass", before=f"@pytest.fixture\ndef bad(): {fixture}\ndef test_bad(bad): pass")
    done = run_pytest(tmp_path)
    assert (done.code, done.outcomes, done.summary) == (1, ["passed", outcome], summary)


@pytest.mark.parametrize("trouble", [HANG, CRASH, POISON], ids=["hang", "crash", "poison"])
@pytest.mark.parametrize(("flag", "ran"), [("-x", 1), ("--maxfail=2", 3)])
def test_maxfail_counts_a_lost_test(tmp_path, trouble, flag, ran):
    write_suite(tmp_path, trouble, "pass", "assert False", "pass")
    done = run_pytest(tmp_path, flag)
    assert (done.code, len(done.ran), len(done.outcomes)) == (1, ran, ran) and "stopping after" in done.out


def test_all_that_a_lost_test_started_is_ended_before_the_next_and_nothing_else(tmp_path):
    stubborn = "subprocess.Popen(['sh', '-c', 'trap \"\" TERM; sleep 999 & echo $! > orphan'], start_new_session=True)"
    gone = "assert not os.path.exists('/proc/' + open('orphan').read().strip())"
    alive = "assert ') S' in open('/proc/%s/stat' % open('server').read().strip()).read()"
    start = f"{stubborn}.wait(); "
    write_suite(tmp_path, start + CRASH, gone, start + HANG, gone, alive)
    script = f"sleep 999 & echo $! > server; {shlex.join(PYTEST)} | cat; kill $!"
    done = run(tmp_path, ["sh", "-c", script], env=without_py_spy(tmp_path))
    assert done.outcomes == ["failure", "passed", "failure", "passed", "passed"]
    assert "wait_in_native_code" in done.failure("test_2") and "Missing" not in done.err


@pytest.mark.parametrize(("trouble", "code"), [(HANG, 1), (CRASH, 0)], ids=["hang", "crash"])
def test_only_a_hang_fails_a_step_whose_script_drops_pytests_code(tmp_path, trouble, code):
    write_suite(tmp_path, trouble, "pass")
    done = run(tmp_path, ["sh", "-c", f"{shlex.join(PYTEST)} || true"])
    assert (done.code, done.outcomes) == (code, ["failure", "passed"])


def test_fixtures_are_torn_down_after_a_poisoned_device_and_set_up_again(tmp_path):
    before = """
        @pytest.fixture(scope="session", autouse=True)
        def server():
            print("up", file=open("server", "a"), flush=True)
            yield
            print("down", file=open("server", "a"), flush=True)
        @pytest.mark.xfail(raises=RuntimeError)
        def test_expected(): launch_a_bad_kernel()
    """
    write_suite(tmp_path, "pytest.skip(ILLEGAL)", "assert len('illegal memory access') == 0 * int('x')", before=before)
    done = run_pytest(tmp_path)
    assert done.summary == "1 failed, 1 skipped, 1 xfailed"
    assert (tmp_path / "server").read_text().split() == ["up", "down"] * 2


def test_tests_keep_the_first_order_and_run_once_though_each_collection_differs(tmp_path):
    shuffle = "import random\ndef pytest_collection_modifyitems(items): random.SystemRandom().shuffle(items)"
    (tmp_path / "conftest.py").write_text(shuffle)
    write_suite(tmp_path, CRASH, CRASH, *["pass"] * 6)
    done = run_pytest(tmp_path)
    assert (done.ran, done.summary) == ([f"test_{number}" for number in range(8)], "2 failed, 6 passed")


def test_a_random_parameter_runs_once_and_a_test_that_has_gone_is_named(tmp_path):
    test = "import os, pytest\n@pytest.mark.parametrize('seed', [os.getpid()])\ndef test_seeded(seed): pass\n"
    (tmp_path / "test_a.py").write_text(test)
    (tmp_path / "test_y.py").write_text(test)
    (tmp_path / "test_z.py").write_text("import os\nglobals()[f'test_{os.path.exists(\"ran\")}'] = lambda: None\n")
    write_suite(tmp_path, CRASH)
    done = run_pytest(tmp_path, "-rs")
    assert done.summary == "1 failed, 2 passed, 1 skipped" and "not collected again" in done.failure("test_False")


def test_results_are_kept_where_the_fresh_process_dies_as_it_starts(tmp_path):
    (tmp_path / "conftest.py").write_text("import os\nif os.path.exists('ran'): os._exit(9)")
    write_suite(tmp_path, "assert False", CRASH, "pass")
    done = run_pytest(tmp_path)
    assert (done.code, done.outcomes) == (9, ["failure", "failure", "skipped"])


def test_a_program_that_calls_pytest_goes_on_once_after_each_session(tmp_path):
    write_suite(tmp_path, CRASH, "pass")
    program = "import pytest; print('start'); print('codes', [int(pytest.main(['-qq'])) for _ in range(2)])"
    done = run(tmp_path, [sys.executable, "-c", program])
    assert (done.code, done.out.count("start\n"), done.out.count("codes [1, 1]"), len(done.ran)) == (0, 1, 1, 4)


@pytest.mark.parametrize(
    ("start", "named"),
    [
        ("threading.Thread(target=time.sleep, args=(99,), daemon=True).start()", "threads"),
        ("child = subprocess.Popen(['true'])", "children"),
        ("device = open('/dev/full')", "a device"),
    ],
)
def test_a_program_that_must_not_be_forked_keeps_its_process_and_its_results(tmp_path, start, named):
    write_suite(tmp_path, "assert os.getpid() == int(os.environ['PID'])", CRASH, "pass")
    program = f"import os, pytest, subprocess, threading, time; os.environ['PID'] = str(os.getpid()); {start}"
    done = run(tmp_path, [sys.executable, "-c", f"{program}; pytest.main(['--junitxml=junit.xml'])"])
    assert (done.code, done.outcomes) == (-11, ["passed", "error", "skipped"])
    assert f"could not be resumed, since the program already had {named} when" in done.err


def test_under_on_hang_warn_a_hang_is_left_to_go_on(tmp_path):
    write_suite(tmp_path, "time.sleep(7)", CRASH, "pass")
    done = run_pytest(tmp_path, flags=["--on-hang", "warn"])
    assert done.outcomes == ["passed", "failure", "passed"] and "looks hung" in done.err


def test_a_hang_in_collection_stops_the_step(tmp_path):
    write_suite(tmp_path, "pass", before=HANG)
    done = run_pytest(tmp_path)
    assert done.code == 124 and done.err.count("Stack of") == 1 and "wait_in_native_code" in done.err


# The guard asks pytest


def test_a_summary_that_a_test_prints_does_not_end_the_tests(tmp_path):
    write_suite(tmp_path, "print('\\n===== 3 passed in 0.1s =====', flush=True); time.sleep(5)")
    done = run_pytest(tmp_path, "-qs", flags=["--stall-timeout", "30s", "--exit-timeout", "1s"])
    assert (done.code, done.err) == (0, "")


def test_tests_that_print_nothing_are_progress(tmp_path):
    write_suite(tmp_path, *["time.sleep(0.7)"] * 8)
    done = run(tmp_path, ["sh", "-c", f"{shlex.join(PYTEST)} > /dev/null"], "--progress", "never printed")
    assert (done.code, done.outcomes) == (0, ["passed"] * 8)


def test_a_hang_at_exit_is_known_with_no_summary_on_the_screen(tmp_path):
    write_suite(tmp_path, "threading.Thread(target=time.sleep, args=(999,)).start()")
    done = run_pytest(tmp_path, "-qq", flags=["--stall-timeout", "off", "--busy-timeout", "off"])
    assert done.code == 124 and "hang at exit" in done.err and "The tests' own result: 1 passed" in done.err


def test_without_the_flag_nothing_is_loaded_and_a_hangs_report_suggests_it(tmp_path):
    write_suite(tmp_path, "assert 'PYTHONPATH' not in os.environ and 'ci_matrix' not in str(sys.modules)", HANG)
    done = run_pytest(tmp_path, resumes=False)
    assert done.code == 124 and "test_it.py ." in done.out and "With `resume-tests: true`" in done.err


def test_the_journals_are_removed_and_no_process_is_left(tmp_path):
    write_suite(tmp_path, CRASH, "pass")
    (tmp_path / "temp").mkdir()
    run_pytest(tmp_path, env={"TMPDIR": str(tmp_path / "temp")})
    folders = {Path(procfs.link(pid, "cwd")) for pid in procfs.list_processes() if pid != os.getpid()}
    assert not list(tmp_path.glob("temp/ci-matrix-pytest*")) and tmp_path not in folders
