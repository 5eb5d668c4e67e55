"""Real programs that work in silence or wait for something outside, each beside the hang that looks most like it.

A healthy one outlasts the busy limit. They mostly wait, so several run at once.
"""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.machines import path_with
from tests.support.programs import environment, evidence_text, guarded, python

pytestmark = pytest.mark.slow

LIMITS = ("--stall-timeout", "3s", "--busy-timeout", "4s", "--timeout", "40s")
LONG = 7  # seconds
DEADLOCK = "$PYTHON -c 'import threading; threading.Event().wait()'"
# Device N works while the file `working-N` is there, and else runs a kernel that waits.
NVIDIA_SMI = """#!/bin/sh
case $1 in --query-compute-apps*) echo "gpu_uuid, pid"; cat holders 2>/dev/null; exit ;; esac
while :; do
  case $2 in *noheader*) ;; *) echo "index, uuid, name, memory.used [MiB], utilization.gpu [%], power.draw [W]" ;; esac
  for n in 0 1; do
    noise=$(od -An -N1 -tu1 /dev/urandom); [ -e "working-$n" ] && watts=$((300 + noise)) || watts=99.$((noise))
    case $2 in *noheader*) echo "$n,$$.$((noise))" ;; *) echo "$n, GPU-$n, H100, 18000 MiB, 100 %, $watts W" ;; esac
  done
  [ "${3:-}" = -l ] || exit; sleep 0.3
done
"""
MONITOR = "nvidia-smi --query-gpu=power.draw --format=csv,noheader,nounits"
COUNTS = f"import time\nfor n in range({LONG * 4}): print('step', n, flush=True); time.sleep(0.25)"
LOCKS = "import fcntl, time\nfile = open('gpu.lock', 'w+')\n"


def run_all(tmp_path, cases, has_device=False, limits=LIMITS):
    """Each case is a script, or a script that runs outside the guard and one that runs under it."""

    def run(name):
        folder = tmp_path / str(list(cases).index(name))
        folder.mkdir()
        *outside, script = [cases[name]] if isinstance(cases[name], str) else cases[name]
        env = {"PYTHON": sys.executable, "PATH": path_with(folder, {"nvidia-smi": NVIDIA_SMI} if has_device else {})}
        for client in ("srun", "ssh"):
            shutil.copy("/bin/sleep", folder / client)
        (folder / "counts.py").write_text(COUNTS)
        options = {"cwd": folder, "env": environment(**env), "start_new_session": True, "stdout": subprocess.PIPE}
        others = [subprocess.Popen(["bash", "-c", f"{each}; exec sleep 60"], **options) for each in outside]
        for other in others:
            other.stdout.readline()  # it is ready
        done = guarded(folder, ["bash", "-ec", script], *limits, env=env)
        for other in others:
            os.killpg(other.pid, signal.SIGKILL)
            other.communicate()
        return done

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(cases, pool.map(run, cases)))


def assert_spared(runs):
    assert {name: run.err for name, run in runs.items() if run.code or "guard-error" in run.err} == {}


def assert_stopped(runs):
    assert {name: run.err for name, run in runs.items() if run.code != 124 or "overall limit" in run.err} == {}


def in_python(code):
    return f"$PYTHON - <<'END'\n{code}\nEND"


def test_silent_work_is_left_alone(tmp_path):
    cases = {
        "memory grows": in_python(
            f"import time\nkept = []\nfor _ in range({LONG * 10}): kept.append(b'x' * 200_000); time.sleep(0.1)"
        ),
        "reads on": "truncate -s 1G data\n"
        + in_python(
            f"import time\nfile = open('data', 'rb')\nfor _ in range({LONG * 10}): file.read(1 << 18); time.sleep(0.1)"
        ),
        "captured output": in_python(
            "import subprocess, sys\nsubprocess.run([sys.executable, 'counts.py'], capture_output=True)"
        ),
        "reads many files": f"truncate -s 500K $(seq {LONG * 50})\n"
        + in_python(f"import time\nfor n in range({LONG * 50}): open(str(n + 1), 'rb').read(); time.sleep(0.02)"),
        "a pipeline that holds back": "$PYTHON counts.py | tail -n 1",
        "one program after another": f"for _ in $(seq {LONG}); do timeout 1 sh -c 'while :; do :; done' || true; done",
    }
    runs = run_all(tmp_path, cases)
    assert_spared(runs)
    assert max(run.err.count("so it is left to go on") for run in runs.values()) == 1


def test_a_poll_is_stopped_however_much_it_reads_or_captures(tmp_path):
    cases = {
        "in a shell": "until ls ready 2>/dev/null; do sleep 0.2; done",
        "that starts Python": "until $PYTHON -c 'import unittest, asyncio; exit(1)'; do sleep 1; done",
        "that captures": in_python(
            "import subprocess, time\nwhile subprocess.run(['ls', 'up'], capture_output=True).stderr: time.sleep(0.1)"
        ),
        # It must be seen twice with the log open. After one quick read() that takes luck, or a longer limit than here.
        "that reads a log again": "seq 200000 > server.log\n"
        + in_python("import time\nwhile not any('ready' in line for line in open('server.log')): time.sleep(0.1)"),
        "through a client": "while ./ssh 0.5; do sleep 0.2; done",
        "whose heartbeat is passed on": in_python(
            "import subprocess\n"
            "beats = subprocess.Popen('while sleep 0.2; do echo alive; done', shell=True, stdout=subprocess.PIPE)\n"
            "for line in beats.stdout: print(line.decode(), end='', flush=True)"
        ),
    }
    runs = run_all(tmp_path, cases)
    assert_stopped(runs)
    assert all("raise busy-timeout" in run.err for run in runs.values())


def test_a_wait_for_something_outside_is_left_alone(tmp_path):
    holder = f"flock gpu.lock sh -c 'echo; sleep {LONG}'"
    cases = {
        "a client": f"./srun {LONG}",
        "a client in a pipeline": f"./srun {LONG} | $PYTHON -c 'import sys; sys.stdin.read()'",
        "clients in the background": f"./srun {LONG} & ./srun 1 & wait",
        "a client that a poll waits for": f"./srun {LONG} & while kill -0 $! 2>/dev/null; do sleep 0.3; done",
        "a client whose log is followed": f"touch log; ./srun {LONG} >log & tail -f --pid=$! log",
        "a program's client": in_python(f"import subprocess\nsubprocess.run(['./ssh', '{LONG}'], capture_output=True)"),
        "flock": (holder, "exec 9>gpu.lock; flock 9"),
        "lockf": (
            in_python(f"{LOCKS}fcntl.lockf(file, fcntl.LOCK_SH); print(flush=True); time.sleep({LONG})") + "\ntrue",
            in_python(f"{LOCKS}fcntl.lockf(file, fcntl.LOCK_EX)"),
        ),
        "a lock that is tried again": (holder, "exec 9>gpu.lock; until flock -n 9; do sleep 0.2; done"),
    }
    assert_spared(run_all(tmp_path, cases))


def test_tries_for_a_lock_spare_the_poll_that_keeps_step_with_them_and_no_other(tmp_path):
    # Every guard on the machine sees these tries, so they are too slow to keep step with another test's poll.
    waits = ("flock gpu.lock sh -c 'echo; sleep 18'", "until flock -n gpu.lock true; do sleep 2; done")
    hangs = in_python("import time\nfor _ in range(360): time.sleep(0.05)")
    limits = ("--stall-timeout", "6s", "--busy-timeout", "13s", "--exit-timeout", "2s")
    runs = run_all(tmp_path, {"waits": waits, "hangs": hangs}, limits=limits)
    assert {name: run.code for name, run in runs.items()} == {"waits": 0, "hangs": 124}


def test_what_only_looks_like_an_outside_wait_is_stopped(tmp_path):
    cases = {
        "beside a client": f"./ssh 600 & {DEADLOCK}",
        "beside a client that has detached": "(./ssh 600 &); sleep 600",
        "with a client of its own": in_python(
            "import subprocess, threading\nsubprocess.Popen(['./ssh', '600'])\nthreading.Event().wait()"
        ),
        "polling beside a tunnel": "cp $(which sh) ssh; ./ssh -c 'sleep 600; :' -N & while sleep 0.3; do :; done",
        "on its own lock": "exec 8>own.lock; flock 8; flock own.lock true",
        "with the lock that others wait for": ("echo; sleep 1; flock gpu.lock true", "flock gpu.lock sleep 600"),
    }
    assert_stopped(run_all(tmp_path, cases))


def test_a_reply_from_outside_is_waited_for_after_the_summary_but_not_for_ever(tmp_path):
    server = in_python(
        "import socket, time\nserver = socket.socket(socket.AF_UNIX); server.bind('results'); server.listen()\n"
        "print(flush=True); peer = server.accept()[0]; time.sleep(600)"
    )
    upload = "import socket, threading\npeer = socket.socket(socket.AF_UNIX); peer.connect('results')\n"
    upload += "print('===== 12 passed in 3.21s =====', flush=True)\n"
    waits = {"reply": "peer.recv(2)", "thread": "threading.Event().wait()"}
    cases = {name: (f"{server}\ntrue", in_python(upload + wait)) for name, wait in waits.items()}
    runs = run_all(tmp_path, cases, limits=("--stall-timeout", "10s", "--busy-timeout", "40s", "--exit-timeout", "4s"))
    assert "raise stall-timeout" in runs["reply"].err and "hung: hang at exit" in runs["thread"].err


def test_a_device_whose_readings_move_spares_the_step_that_may_use_it(tmp_path):
    spared = {
        "it works": f"touch working-1; sleep {LONG}",
        "new lines beside a monitor": f"{MONITOR} -l & $PYTHON counts.py; kill $!",
        "new lines in a file beside a monitor": f"{MONITOR} -l >gpu.csv & $PYTHON counts.py >log; kill $!",
    }
    runs = run_all(tmp_path, spared, has_device=True)
    assert_spared(runs)
    assert "but the readings of device 1 move" in runs["it works"].err


def test_neither_flat_readings_nor_a_neighbours_nor_a_monitors_lines_spare_a_hang(tmp_path):
    cases = {
        "flat at 100%": DEADLOCK,
        "a hidden device works": f"touch working-1; CUDA_VISIBLE_DEVICES=0 {DEADLOCK}",
        "a neighbour works": ('touch working-1; echo "GPU-1, $$" >holders; echo', DEADLOCK),
        "a monitor on the screen": f"{MONITOR} -l & {DEADLOCK}",
        "a monitor's file": f"{MONITOR} -l >gpu.csv & {DEADLOCK}",
        "a monitor's pipeline": f"{MONITOR} -l | tee gpu.csv & {DEADLOCK}",
        "a loop around a monitor": f"while sleep 0.02; do {MONITOR} >>gpu.csv; done & {DEADLOCK}",
    }
    assert_stopped(run_all(tmp_path, cases, has_device=True))


def test_stacks_that_move_through_a_bounded_loop_are_work_and_the_note_has_them(tmp_path):
    body = f"""
        def solve(end):
            for iteration in range(10**12):
                if time.time() > end:
                    return
        solve(time.time() + {LONG})
    """
    run = guarded(tmp_path, python(tmp_path, body), *LIMITS)
    assert run.code == 0 and "but its stacks move" in run.err and "in solve" in run.err, run.err
    assert "in solve" in evidence_text(tmp_path) and (tmp_path / "evidence/long-silence/report.txt").exists()
