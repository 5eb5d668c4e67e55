"""The guard around real pytest and real torch.distributed."""

import sys

import pytest

from tests.support.programs import evidence_text, guarded, without_py_spy

pytestmark = pytest.mark.system

# Importing is silent and slow on a crowded machine.
PATIENT = ("--busy-timeout", "150s", "--stall-timeout", "4s")
TRAINING = """\
import os, time, torch, torch.distributed as dist
def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if rank == 1:
        time.sleep(1000)
    dist.all_reduce(torch.ones(1))
if __name__ == "__main__":
    main(int(os.environ["RANK"])) if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize(("workers", "has_py_spy"), [("0", True), ("0", False), ("2", False)])
def test_the_test_that_hangs_is_named(tmp_path, workers, has_py_spy):
    (tmp_path / "test_it.py").write_text("import time\ndef test_fine(): pass\ndef test_stuck(): time.sleep(1000)\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "xdist", "-n", workers]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **({} if has_py_spy else without_py_spy(tmp_path))}
    run = guarded(tmp_path, command, *PATIENT, "--busy-timeout", "30s", env=env)  # xdist polls
    assert run.code == 124 and "test_it.py::test_stuck" in run.err and "test_it.py:3" in run.err, run.err


def test_a_hang_at_exit_reports_the_tests_own_result_and_stays_red(tmp_path):
    test = "import threading, time\ndef test_leak(): threading.Thread(target=time.sleep, args=(1000,)).start()\n"
    (tmp_path / "test_it.py").write_text(test)
    command = ["sh", "-ec", f"{sys.executable} -m pytest -q | tee log"]
    run = guarded(
        tmp_path,
        command,
        "--stall-timeout",
        "off",
        "--busy-timeout",
        "off",
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert run.code == 124 and "hang at exit" in run.err and "The tests' own result: 1 passed" in run.err


@pytest.mark.parametrize(("launcher", "has_py_spy"), [("variables", True), ("spawn", False)])
def test_the_rank_that_never_joins_is_named_with_its_line(tmp_path, launcher, has_py_spy):
    (tmp_path / "train.py").write_text(TRAINING)
    train = f"{sys.executable} train.py"
    script = train if launcher == "spawn" else f"RANK=0 {train} & RANK=1 {train}"
    env = {"GLOO_SOCKET_IFNAME": "lo", **({} if has_py_spy else without_py_spy(tmp_path))}
    run = guarded(tmp_path, ["sh", "-c", script], *PATIENT, env=env)
    places = [line.strip() for line in run.err.splitlines() if line.startswith("  rank")]
    assert run.code == 124 and places[0].startswith("rank 1: ") and places[0].endswith("train.py:5 in main"), run.err
    assert "all_reduce" in places[1] and "Stack of rank 0" in evidence_text(tmp_path)
