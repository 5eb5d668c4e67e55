"""`resume-tests` with real xdist, pytest-cov, pytest-timeout, rerunfailures and torch.distributed."""

import sys

import pytest

from tests.support.programs import without_py_spy
from tests.support.pytests import CRASH, HANG, POISON, PYTEST, outcomes_in, run, run_pytest, write_suite
from tests.support.tools import OLDEST_PYTHON, TOOLS

pytestmark = pytest.mark.slow

XDIST = ("-p", "xdist", "-n")
RERUNS = ("-p", "pytest_rerunfailures", "--reruns=1")
each_trouble = pytest.mark.parametrize("trouble", [HANG, CRASH, POISON], ids=["hang", "crash", "poison"])
NOTE_THE_WORKER = "print(os.environ['PYTEST_XDIST_WORKER'], file=open('workers', 'a'), flush=True)"


@each_trouble
def test_only_the_troubled_worker_is_replaced(tmp_path, trouble):
    start = "subprocess.run('sleep 999 & echo $! > orphan-$PYTEST_XDIST_WORKER', shell=True); "
    write_suite(tmp_path, start + trouble, *[NOTE_THE_WORKER] * 7, "assert 1 == 2")
    done = run_pytest(tmp_path, *XDIST, "2", flags=["--busy-timeout", "off"], env=without_py_spy(tmp_path))
    assert (done.code, done.summary, len(done.ran)) == (1, "2 failed, 7 passed", 9)
    assert done.outcomes == ["failure", *["passed"] * 7, "failure"] and done.out.count("replacing crashed") == 1
    assert trouble.partition("(")[0].replace("ctypes.", "") in done.failure("test_0")
    (orphan,) = tmp_path.glob("orphan-*")
    assert not (tmp_path / "/proc" / orphan.read_text().strip()).exists()


def test_what_another_worker_has_started_lives_on(tmp_path):
    wait = "[time.sleep(0.1) for _ in iter(lambda: os.path.exists('{}'), True)]; "
    start = "subprocess.run('sleep 999 & echo $! > new; mv new server', shell=True); "
    is_alive = "time.sleep(4); os.kill(int(open('server').read()), signal.SIGKILL)"
    write_suite(tmp_path, wait.format("server") + CRASH, start + is_alive)
    assert run_pytest(tmp_path, *XDIST, "2", flags=["--stall-timeout", "30s"]).outcomes == ["failure", "passed"]


@pytest.mark.parametrize("dist", ["load", "loadfile", "loadscope", "loadgroup", "worksteal"])
def test_each_test_runs_once_however_they_are_distributed_and_however_many_die(tmp_path, dist):
    write_suite(tmp_path, "pass", CRASH, POISON, CRASH, CRASH, "pass", POISON, CRASH)
    for name in "ajz":
        (tmp_path / f"test_{name}.py").write_text(f"def test_{name}(): pass")
    done = run_pytest(tmp_path, *XDIST, "1", "--dist", dist, flags=["--stall-timeout", "20s"])
    assert (done.summary, len(done.outcomes), len(done.ran)) == ("6 failed, 5 passed", 11, 8)


def test_a_lost_test_of_a_group_has_its_own_report(tmp_path):
    write_suite(tmp_path, HANG, "pass", before="pytestmark = pytest.mark.xdist_group('gpu')")
    done = run_pytest(tmp_path, *XDIST, "1", "--dist", "loadgroup")
    assert done.outcomes == ["failure", "passed"] and "in wait_in_native_code" in done.out


def test_where_each_worker_runs_every_test_none_is_replaced(tmp_path):
    write_suite(tmp_path, "raise RuntimeError(ILLEGAL)", "raise RuntimeError(ILLEGAL)", "pass")
    done = run_pytest(tmp_path, *XDIST, "2", "--dist", "each", flags=["--stall-timeout", "20s"])
    assert done.summary == "4 failed, 2 passed" and "could not be resumed, since under `--dist each`" in done.err


@each_trouble
def test_maxfail_counts_a_workers_lost_test(tmp_path, trouble):
    write_suite(tmp_path, trouble, "pass", "pass")
    done = run_pytest(tmp_path, *XDIST, "1", "-x")
    assert (done.ran, done.outcomes) == (["test_0"], ["failure"]) and "stopping after 1 failures" in done.out


def test_workers_give_up_together(tmp_path):
    write_suite(tmp_path, *[HANG] * 9)
    done = run_pytest(tmp_path, *XDIST, "2", flags=["--stall-timeout", "1s"])
    assert done.code == 1 and 3 <= len(done.ran) <= 4
    assert sorted(done.outcomes) == ["failure"] * len(done.ran) + ["skipped"] * (9 - len(done.ran))


def test_the_worker_that_holds_a_lock_is_ended_and_not_one_that_has_waited_longer_for_it(tmp_path):
    lock = "import fcntl; file = open('lock', 'w'); fcntl.flock(file, fcntl.LOCK_EX); open('held', 'w'); "
    wait = "[time.sleep(0.1) for _ in iter(lambda: os.path.exists('{}'), True)]; "
    write_suite(tmp_path, "open('began', 'w'); " + wait.format("held") + lock, wait.format("began") + lock + HANG)
    (tmp_path / "conftest.py").write_text(
        "import os, time\ndef pytest_runtestloop():\n    if os.getenv('PYTEST_XDIST_WORKER') == 'gw1': time.sleep(1)"
    )
    assert run_pytest(tmp_path, *XDIST, "2").outcomes == ["passed", "failure"]


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("how", [[*PYTEST, "-p", "pytest_cov", "--cov=."], [sys.executable, "-m", "coverage", "run"]])
def test_coverage_is_the_same(tmp_path, workers, how):
    write_suite(tmp_path, "pass", "assert True or launch_a_bad_kernel()")
    command = [*how, *(() if "--cov=." in how else PYTEST[1:]), *XDIST, workers]
    reports = []
    for resumes in (False, True):
        assert run(tmp_path, command, "--stall-timeout", "60s", resumes=resumes).code == 0
        reports.append(run(tmp_path, [sys.executable, "-m", "coverage", "report", "-m"], resumes=False).out)
    assert reports[0] == reports[1] and ("test_it.py" in reports[0] or workers != "0")


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout_costs_one_test_by_either_method(tmp_path, method):
    write_suite(tmp_path, "time.sleep(99)", "pass")
    timeout = ("-p", "pytest_timeout", "--timeout=1", f"--timeout-method={method}")
    assert run_pytest(tmp_path, *timeout, flags=["--stall-timeout", "30s"]).outcomes == ["failure", "passed"]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_reruns_are_counted_once_and_a_hang_is_not_run_again(tmp_path, workers):
    write_suite(tmp_path, "assert open('ran').read().count('test_0') == 2", HANG, "pass")
    done = run_pytest(tmp_path, *XDIST, workers, *RERUNS)
    assert (done.summary, done.ran) == ("1 failed, 2 passed, 1 rerun", ["test_0", "test_0", "test_1", "test_2"])


def test_a_workers_crash_that_passes_when_it_is_run_again_leaves_the_step_green(tmp_path):
    write_suite(tmp_path, f"if open('ran').read().count('test_0') == 1: {CRASH}", "pass")
    done = run_pytest(tmp_path, *XDIST, "1", *RERUNS)
    assert (done.code, done.summary) == (0, "2 passed, 1 rerun")


def test_subtests_are_replayed(tmp_path):
    before = f"""
        def test_parts(subtests):
            for number in range(3):
                with subtests.test(number=number): assert number != 1
        def test_parts_and_a_crash(subtests):
            with subtests.test(): pass
            {CRASH}
    """
    write_suite(tmp_path, "pass", before=before)
    done = run_pytest(tmp_path, "-q")
    assert done.summary == "3 failed, 1 passed, 3 subtests passed" and "SUBFAILED(number=" in done.out


@pytest.mark.system
def test_the_oldest_pytest_on_the_oldest_python(tmp_path):
    write_suite(tmp_path, "assert pytest.version_tuple[:2] == (7, 0)", HANG, CRASH, POISON, "pytest.skip()", "pass")
    done = run(tmp_path, [str(OLDEST_PYTHON), *PYTEST[1:]], env={"PYTHONPATH": str(TOOLS / "pytest7")})
    assert (done.summary, done.outcomes[:4]) == ("3 failed, 2 passed, 1 skipped", ["passed", *["failure"] * 3])


# Importing is silent and slow on a crowded machine.
PATIENT = ("--busy-timeout", "150s", "--stall-timeout", "4s")
DISTRIBUTED = """\
import os, pytest, torch, torch.distributed as dist
def reduce(rank, store, deadlocks):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    if deadlocks and rank == 1:
        dist.recv(torch.ones(1), src=0)
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.system
def test_two_ranks_that_deadlock_cost_one_test(tmp_path):
    tests = """
@pytest.mark.parametrize("deadlocks", [True, False])
def test_reduce(tmp_path, deadlocks):
    torch.multiprocessing.spawn(reduce, (tmp_path / "store", deadlocks), nprocs=2)
"""
    (tmp_path / "test_it.py").write_text(DISTRIBUTED + tests)
    done = run_pytest(tmp_path, flags=PATIENT, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert outcomes_in(tmp_path / "junit.xml") == [("test_reduce[True]", "failure"), ("test_reduce[False]", "passed")]
    stacks = done.failure("test_reduce[True]")
    assert done.code == 1 and "rank 1: " in stacks and "in recv" in stacks and "in all_reduce" in stacks


@pytest.mark.system
def test_under_torchrun_nothing_is_resumed_and_the_results_are_kept(tmp_path):
    tests = """
def test_0(): assert False
def test_1(): reduce(int(os.environ["RANK"]), os.path.abspath("store"), deadlocks=True)
def test_2(): pass
"""
    (tmp_path / "test_it.py").write_text(DISTRIBUTED + tests)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = run(tmp_path, [*torchrun, "--master-port=29641", *PYTEST[1:]], *PATIENT, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.code, done.outcomes) == (124, ["failure", "error", "skipped"]) and "each rank runs" in done.err
